//! Anonymous mappings, whose pages can be given back while their addresses stay reserved.
//!
//! Pages go back through the C library, because that is where the registration caches of providers watch.

use std::fs;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::base::error::{Error, ErrorKind, Result};

/// Whole pages of zeroed memory.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type never reads or writes it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Self::map(len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
    }

    fn map(len: usize, protection: ProtFlags, flags: MapFlags) -> Result<Self> {
        let too_large = || Error::new(ErrorKind::Exhausted, format!("cannot map {len} bytes"));
        let pages = len.max(1).checked_next_multiple_of(page_size());
        let len = pages.ok_or_else(too_large)?;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, flags) }
            .map_err(|error| match error {
                // The process has all its memory locked.
                Errno::AGAIN => {
                    too_large().with_hint("the limit on locked memory (ulimit -l) may be too low")
                }
                _ => Error::from_io("mmap", error),
            })?;
        let start = NonNull::new(start.cast()).ok_or_else(too_large)?;
        Ok(Self { start, len })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Gives the pages back. A later write gets fresh ones.
    ///
    /// # Safety
    ///
    /// No reference into the mapping may exist.
    pub(crate) unsafe fn discard_pages(&self) {
        // SAFETY: the range is ours, and nobody relies on its contents. It fails only on locked
        // pages, which then stay as they are.
        let _ = unsafe { libc::madvise(self.start().cast(), self.len, libc::MADV_DONTNEED) };
    }

    /// Takes over `other` if it adjoins this mapping, and otherwise hands it back.
    pub(crate) fn absorb(&mut self, other: Self) -> Option<Self> {
        if other.start().wrapping_add(other.len) == self.start() {
            self.start = other.start;
        } else if self.start().wrapping_add(self.len) != other.start() {
            return Some(other);
        }
        self.len += other.len;
        std::mem::forget(other);
        None
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whoever lent it out kept this value alive (rules 1 and 2).
        if unsafe { libc::munmap(self.start().cast(), self.len) } != 0 {
            let error = std::io::Error::last_os_error();
            tracing::warn!(%error, "munmap failed");
        }
    }
}

/// Faults pages in, so that pinning them under the domain's lock is quick. It is only an aid.
pub(crate) fn fault_in(start: *mut u8, len: usize, writable: bool) {
    let skew = start.addr() % page_size();
    let advice = match writable {
        true => libc::MADV_POPULATE_WRITE,
        false => libc::MADV_POPULATE_READ,
    };
    // SAFETY: populating changes no contents, and fails cleanly on a range that is not mapped.
    let _ = unsafe { libc::madvise(start.wrapping_sub(skew).cast(), len + skew, advice) };
}

/// Where the excess of an oversized message goes, on providers that mishandle truncation. It is
/// never read, and costs only address space until it is written.
pub(crate) fn overflow_area() -> Option<&'static Mapping> {
    const LARGEST: usize = 16 << 30;
    /// Under a limit, it takes one part in this many.
    const SHARE: usize = 64;
    static AREA: OnceLock<Option<Mapping>> = OnceLock::new();
    let reserve = |len| {
        // Mapped without access first, so that `mlockall` does not fill it.
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let area = Mapping::map(len, ProtFlags::empty(), flags).ok()?;
        let start = area.start().cast();
        // SAFETY: the range is ours and unused.
        unsafe {
            mm::munlock(start, len).ok()?;
            (libc::madvise(start, len, libc::MADV_DONTDUMP) == 0).then_some(())?;
            mm::mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE).ok()?;
        }
        Some(area)
    };
    let choose = || {
        // Where address space is limited or charged in full, the program needs it more than we do.
        let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
        let is_strict = fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode == b"2\n");
        let limit = (limits.into_iter().flatten())
            .chain(is_strict.then_some(LARGEST as u64))
            .min();
        let len = limit.map_or(LARGEST, |limit| LARGEST.min(limit as usize / SHARE));
        (0..8).find_map(|halvings| reserve(len >> halvings))
    };
    AREA.get_or_init(choose).as_ref()
}

/// From libc, because rustix's way of finding it crashes under Valgrind.
pub(crate) fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ffi::{c_int, c_void};

    thread_local! {
        static LAST_UNMAPPED: Cell<usize> = const { Cell::new(0) };
    }

    /// It stands where libfabric's memory monitor puts its hook.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
        LAST_UNMAPPED.set(start.addr());
        // SAFETY: passed on from the caller.
        unsafe { libc::syscall(libc::SYS_munmap, start, len) as c_int }
    }

    #[test]
    fn a_registration_cache_can_see_a_mapping_go() {
        let start = super::Mapping::new(1).unwrap().start().addr();
        assert_eq!(LAST_UNMAPPED.get(), start);
    }
}
