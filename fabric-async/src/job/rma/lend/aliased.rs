//! Pages that are mapped twice: once for slices, and once at a random address for peers.
//!
//! RDMA hardware numbers its keys, so a program can guess one from its own, and a stale one can come up
//! again. A write needs the registered address as well, and no slice gives that away.

use std::ffi::c_void;
use std::ptr;

use crate::process::is_forked_child;
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use crate::{Error, ErrorKind, Result};

/// A forked child has neither mapping.
pub(super) struct AliasedPages {
    lent: *mut c_void,
    registered: *mut c_void,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type never reads or writes it.
unsafe impl Send for AliasedPages {}
// SAFETY: as above.
unsafe impl Sync for AliasedPages {}

impl AliasedPages {
    /// Maps `len` zeroed bytes.
    pub(super) fn new(len: usize) -> Result<Self> {
        let random = getrandom::u64();
        let random = random.map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
        let failed = |error| {
            let cause = format!("cannot map {len} bytes: {error}");
            Error::new(ErrorKind::Exhausted, cause)
        };
        let read_write = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let lent =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, read_write, MapFlags::SHARED) };
        let lent = lent.map_err(failed)?;
        let mut pages = Self {
            lent,
            registered: lent,
            len,
        };
        // Below the first mapping, addresses are valid however many bits they have.
        let hint = ptr::without_provenance_mut(random as usize % lent.addr());
        // SAFETY: a hint replaces nothing, and the alias replaces only the range that was mapped for it.
        // The advice changes no contents.
        unsafe {
            // A child that shared the pages could change the parent's slices.
            if libc::madvise(lent, len, libc::MADV_DONTFORK) != 0 {
                return Err(std::io::Error::last_os_error().into());
            }
            let place = mm::mmap_anonymous(hint, len, ProtFlags::empty(), MapFlags::PRIVATE);
            // If this fails, the kernel may have unmapped the place already, so it is left alone.
            match mm::mremap_fixed(lent, 0, len, MremapFlags::MAYMOVE, place.map_err(failed)?) {
                Ok(alias) => pages.registered = alias,
                Err(error) => {
                    tracing::warn!(%error, "cannot hide the address of memory that peers write")
                }
            }
        }
        Ok(pages)
    }

    #[inline]
    pub(super) fn lent(&self) -> *mut u8 {
        self.lent.cast()
    }

    pub(super) fn registered(&self) -> *mut u8 {
        self.registered.cast()
    }

    /// Gives the pages back. A later write gets fresh ones.
    ///
    /// # Safety
    ///
    /// No reference into the pages may exist.
    pub(super) unsafe fn discard(&self) {
        if !is_forked_child() {
            // SAFETY: the range is ours, and nobody relies on its contents.
            _ = unsafe { libc::madvise(self.registered, self.len, libc::MADV_REMOVE) };
        }
    }
}

impl Drop for AliasedPages {
    fn drop(&mut self) {
        let alias = Some(self.registered).filter(|&alias| alias != self.lent);
        if !is_forked_child() {
            for start in alias.into_iter().chain([self.lent]) {
                // SAFETY: the range is ours, and each slice and region of it kept this value alive.
                _ = unsafe { libc::munmap(start, self.len) };
            }
        }
    }
}
