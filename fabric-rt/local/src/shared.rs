//! Memory that is shared with a peer.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{self, AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::error::{Error, Result};
use crate::span::Span;

/// Atomic words at byte offsets. The loom models put their own in place of a [`Mapping`].
pub(crate) trait Words {
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, offset: usize, value: u64, order: Ordering);
    /// A sequentially consistent fence.
    fn fence(&self);
}

/// A mapped `memfd`. It has no name in any file system, and goes with the last process that has it.
pub(crate) struct Mapping(Span<'static>);

impl Mapping {
    /// Makes `len` zeros, and the descriptor by which a peer maps them.
    pub(crate) fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let file = fs::memfd_create(c"fi_local", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::open(&file, len)?, file))
    }

    /// Maps a peer's file, unless touching it could ever raise `SIGBUS`.
    pub(crate) fn open(file: impl AsFd, len: usize) -> Result<Self> {
        let is_safe = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            && fs::fstat(&file)?.st_size as u64 == len as u64
            && fs::fstatfs(&file)?.f_type as u64 == libc::TMPFS_MAGIC as u64;
        Error::CORRUPT.unless(is_safe)?;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free range, which stays mapped until `self` is dropped.
        unsafe {
            let start = mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, file, 0)?;
            Ok(Self(Span::new(start.cast(), len)))
        }
    }

    #[inline(always)]
    pub(crate) fn span(&self, offset: usize, len: usize) -> Span<'_> {
        (self.0.get(offset, len)).expect("offsets are computed from checked lengths")
    }

    /// Starts to take the cache line for writing, so that a later store does not wait for it.
    #[inline(always)]
    pub(crate) fn prefetch_for_write(&self, offset: usize) {
        let _line = self.0.start().wrapping_add(offset);
        // SAFETY: a prefetch changes nothing and never faults.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned and within the mapping, and an atomic may change at any time (rule 3).
        unsafe { AtomicU64::from_ptr(self.span(offset & !7, 8).start().cast()) }
    }
}

impl Words for Mapping {
    #[inline(always)]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.word(offset).load(order)
    }

    #[inline(always)]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value, order);
    }

    #[inline(always)]
    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64 {
        self.word(offset).swap(value, order)
    }

    #[inline(always)]
    fn fetch_or(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).fetch_or(value, order);
    }

    #[inline(always)]
    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every span of it borrows `self`.
        let _ = unsafe { libc::munmap(self.0.start().cast(), self.0.len()) };
    }
}
