//! Keeps shm, in libfabric 1.17, from spinning for ever on a lock whose holder is dead or frozen.
//!
//! Each endpoint's file has a spinlock. Senders take it to post and the owner to make progress, and
//! neither ever gives up. So before any call that takes it, we take a lock of our own that can give up.
//! Ours lies in two bytes of padding in the same cache line, where it costs almost nothing.

use std::cell::Cell;
use std::fs::{self, File};
use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI32, AtomicU16, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::base::address::Address;
use crate::provider::workarounds::layout::{self, Layout};

static LOCK: Layout = Layout::new(
    "smr_region",
    "an shm peer that is frozen or killed may hang every thread that uses its domain",
);

/// How long to wait for a holder that is presumably running. It covers a batch of small messages; while
/// a large one is copied, the caller has better things to do.
const SPIN_LIMIT: Duration = Duration::from_micros(5);
/// Between two looks at the holder, each of which takes the cache line away from it.
const MOST_PAUSES: u32 = 8;
/// How often a holder that keeps us out is checked for being alive.
const LIVENESS_PERIOD: Duration = Duration::from_millis(100);
/// The looks at the queue of commands between two rounds of a spin, which come to about a microsecond.
const LOOKS: usize = 32;
/// The highest process id that Linux gives out.
const HIGHEST_PID: u32 = 1 << 22;

/// The provider's `smr_region`, and the start of the queue of commands that follows it.
#[repr(C)]
struct Header {
    version: u8,
    _before: [u8; 9],
    /// Zero, or the [tag](tag_of) of the process that is inside.
    holder: AtomicU16,
    _between: [u8; 12],
    spinlock: AtomicI32,
    /// Not zero if the provider has something to do.
    signal: AtomicI32,
    _map: usize,
    total_size: usize,
    _counts: [usize; 2],
    offset_of_commands: usize,
    _other_offsets: [usize; 7],
    /// The queue's size and mask. They start a cache line of their own.
    commands: [usize; 2],
    commands_read: AtomicUsize,
    commands_written: AtomicUsize,
}

/// Our own mapping of an endpoint's header.
pub(crate) struct LockGuard {
    header: NonNull<Header>,
    tag: u16,
    /// The value of a spinlock that is free, which depends on the architecture.
    unlocked: i32,
    /// Since when we have been kept out, or when the holder was last found alive.
    refused: Cell<Option<Instant>>,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for LockGuard {}

/// Permission to call the provider, until it is dropped.
pub(crate) struct Pass(NonNull<AtomicU16>);

impl LockGuard {
    /// `None` if the file is not laid out as expected.
    pub(crate) fn open(address: &Address) -> Option<Self> {
        let path = super::file_of(address);
        let file = File::options().read(true).write(true).open(path).ok()?;
        let len = usize::try_from(file.metadata().ok()?.len()).ok()?;
        let (size, none) = (size_of::<Header>(), ptr::null_mut());
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(none, size, rights, MapFlags::SHARED, &file, 0) };
        let guard = Self {
            header: NonNull::new(start.ok()?.cast())?,
            tag: tag_of(std::process::id()),
            unlocked: free_spinlock(),
            refused: Cell::new(None),
        };
        LOCK.verify(|| {
            // SAFETY: any bytes are a number.
            let header = unsafe { layout::read(guard.header.as_ptr())? };
            let [slots, mask] = header.commands;
            let found = (header.version, header.total_size, header.offset_of_commands);
            let has_queue = slots.is_power_of_two() && mask == slots - 1;
            (has_queue && found == (4, len, offset_of!(Header, commands))).then_some(guard)
        })
    }

    /// `None` means that the call must be tried later.
    ///
    /// # Safety
    ///
    /// The pass must be dropped before the guard.
    #[inline]
    pub(crate) unsafe fn pass(&self) -> Option<Pass> {
        (self.try_enter() || self.wait_to_enter()).then(|| {
            self.refused.set(None);
            Pass(self.holder().into())
        })
    }

    /// Whether the provider has something to do.
    #[inline]
    pub(crate) fn is_signalled(&self) -> bool {
        // SAFETY: it is mapped, and the provider uses it only atomically.
        self.has_commands()
            || unsafe { &(*self.header.as_ptr()).signal }.load(Ordering::Acquire) != 0
    }

    /// Spins briefly, until a peer has posted something.
    ///
    /// A sender writes to the signal's cache line five times, and each look at it in between costs that
    /// sender a miss. The count of commands is on another line, and is written once.
    #[inline]
    pub(crate) fn await_command(&self) {
        for _ in 0..LOOKS {
            if self.has_commands() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    #[inline]
    fn has_commands(&self) -> bool {
        let header = self.header.as_ptr();
        // SAFETY: they are mapped, and the provider writes each as one aligned word.
        let (read, written) = unsafe { (&(*header).commands_read, &(*header).commands_written) };
        read.load(Ordering::Relaxed) != written.load(Ordering::Relaxed)
    }

    /// Whether a process died inside and left the provider's state half changed. If it died with that
    /// state whole, the way is cleared.
    pub(crate) fn is_wrecked(&self, now: Instant) -> bool {
        if self
            .refused
            .get()
            .is_none_or(|since| now < since + LIVENESS_PERIOD)
        {
            return false;
        }
        self.refused.set(Some(now));
        let tag = self.holder().load(Ordering::Acquire);
        let mut pids = (u32::from(tag).wrapping_sub(1)..=HIGHEST_PID).step_by(u16::MAX.into());
        if tag == 0 || pids.any(is_alive) || self.holder().load(Ordering::Acquire) != tag {
            return false;
        }
        let is_whole = self.is_spinlock_free();
        if is_whole {
            let _ = self
                .holder()
                .compare_exchange(tag, 0, Ordering::AcqRel, Ordering::Relaxed);
        }
        !is_whole
    }

    #[inline]
    fn try_enter(&self) -> bool {
        let holder = self.holder();
        if holder
            .compare_exchange(0, self.tag, Ordering::Acquire, Ordering::Relaxed)
            .is_err()
        {
            return false;
        }
        // Other programs know nothing of us, and the provider also tries a peer's lock during progress.
        let is_free = self.is_spinlock_free();
        if !is_free {
            holder.store(0, Ordering::Release);
        }
        is_free
    }

    #[cold]
    fn wait_to_enter(&self) -> bool {
        if self.refused.get().is_some() {
            return false;
        }
        let mut start = None;
        let mut pauses = 1;
        loop {
            for _ in 0..8 {
                (0..pauses).for_each(|_| std::hint::spin_loop());
                pauses = (pauses * 2).min(MOST_PAUSES);
                if self.holder().load(Ordering::Relaxed) == 0 && self.try_enter() {
                    return true;
                }
            }
            let now = Instant::now();
            if now - *start.get_or_insert(now) > SPIN_LIMIT {
                self.refused.set(start);
                return false;
            }
        }
    }

    #[inline]
    fn is_spinlock_free(&self) -> bool {
        // SAFETY: it is mapped, and the provider uses it only atomically.
        unsafe { &(*self.header.as_ptr()).spinlock }.load(Ordering::Acquire) == self.unlocked
    }

    #[inline]
    fn holder(&self) -> &AtomicU16 {
        // SAFETY: it is mapped, and only this module uses these bytes, atomically.
        unsafe { &(*self.header.as_ptr()).holder }
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no pass outlives it.
        let _ = unsafe { libc::munmap(self.header.as_ptr().cast(), size_of::<Header>()) };
    }
}

impl Drop for Pass {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the guard is still mapped, as its caller promised.
        unsafe { self.0.as_ref() }.store(0, Ordering::Release);
    }
}

fn free_spinlock() -> i32 {
    let mut spinlock: libc::pthread_spinlock_t = 0;
    // SAFETY: it writes one integer, which holds no resources.
    unsafe { libc::pthread_spin_init(&raw mut spinlock, libc::PTHREAD_PROCESS_SHARED) };
    spinlock
}

/// What fits of a process id, and is never zero.
fn tag_of(pid: u32) -> u16 {
    (pid % u32::from(u16::MAX)) as u16 + 1
}

fn is_alive(pid: u32) -> bool {
    let status = match fs::read_to_string(format!("/proc/{pid}/stat")) {
        Ok(status) => status,
        // A lack of descriptors is no death.
        Err(error) => return matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)),
    };
    let state = status
        .rsplit_once(") ")
        .and_then(|(_, rest)| rest.chars().next());
    state.is_some_and(|state| !"ZX".contains(state))
}
