//! All that the threads of a domain take from the system in order to meet: locks, atomics, the clock
//! and descriptors. The loom models put `models/platform.rs` in its place, and run the rest as it is.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use fabric_sys::Library;
use rustix::event::{EventfdFlags, eventfd};

pub(crate) use std::hint::spin_loop;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
pub(crate) use std::sync::{Mutex, MutexGuard};
pub(crate) use std::thread::yield_now;
pub(crate) use std::thread_local;

/// How many times a spinner makes progress between two looks at the clock.
pub(crate) const POLLS_PER_LOOK: usize = 16;

/// `std`'s, with the interface of loom's.
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, work: impl FnOnce(*mut T) -> R) -> R {
        work(self.0.get())
    }
}

/// A descriptor that is readable from when it is signalled until it is cleared.
pub(crate) struct Signal(OwnedFd);

impl Signal {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?))
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub(crate) fn raise(&self) {
        // It fails only if the count is about to overflow, and then it is readable anyway.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

#[inline(always)]
pub(crate) fn now() -> Instant {
    Instant::now()
}

pub(crate) fn spawn(name: String, main: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name).spawn(main).map(drop)
}

/// A descriptor may have been closed meanwhile, which like a signal only ends the wait early.
pub(crate) fn poll(entries: &mut [libc::pollfd], timeout: Option<Duration>) {
    let timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs() as _,
        tv_nsec: timeout.subsec_nanos().into(),
    });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the array has the length given, and the time-out is null or alive.
    unsafe {
        libc::ppoll(
            entries.as_mut_ptr(),
            entries.len() as _,
            timeout,
            ptr::null(),
        )
    };
}

/// # Safety
///
/// As for `fi_fabric`.
pub(crate) unsafe fn open_fabric(
    library: &Library,
    attributes: *mut fabric_sys::fi_fabric_attr,
    out: *mut *mut fabric_sys::fid_fabric,
) -> i32 {
    // SAFETY: passed on from the caller.
    unsafe { (library.fi_fabric)(attributes, out, ptr::null_mut()) }
}
