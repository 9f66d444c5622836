//! What a region can be made of.

use std::fmt;
use std::sync::Mutex;

use bytes::Bytes;

use crate::base::error::{Error, Result};
use crate::mem::{Backing, Hmem, Mapping, Span};

/// Memory that something else allocated: a mapped file, or another library's pool.
pub struct ForeignMemory {
    span: Span,
    writable: bool,
    hmem: Option<Hmem>,
    owner: Box<dyn Send + Sync>,
}

/// Where a new region's memory comes from. It converts from a length, a `Vec<u8>`, `Bytes` and
/// [`ForeignMemory`]. Only `Bytes` that is shared is copied.
///
/// On tcp and verbs, a dropped region's memory is freed as soon as no peer is in the midst of a transfer with
/// it. Other providers do not show when that is, so there it stays allocated until every endpoint that is open
/// has closed. A region that was made from a length then gives its pages back at once, and keeps only its
/// addresses, so a read that has begun may get zeros for the rest.
#[derive(Debug)]
#[non_exhaustive]
pub enum RegionMemory {
    /// This many new bytes.
    Zeroed(usize),
    /// The user's own.
    Foreign(ForeignMemory),
}

impl ForeignMemory {
    /// Describes `len` bytes at `start`, which `owner` keeps alive. The library drops `owner` once
    /// neither the provider nor a peer can touch them, which can be long after the region is dropped.
    ///
    /// # Safety
    ///
    /// - Until `owner` is dropped, the range must be initialised, mapped to the same pages, and
    ///   valid for reads and writes from any thread.
    /// - While the region's methods, a transfer or a peer may be writing to part of it, no reference
    ///   to that part may exist; while they may be reading it, no mutable one.
    pub unsafe fn new(start: *mut u8, len: usize, owner: impl Send + 'static) -> Self {
        Self {
            span: Span::new(start, len),
            writable: true,
            hmem: None,
            owner: Box::new(Mutex::new(owner)),
        }
    }

    /// Like [`new`](Self::new), for memory that must not be written.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new), except that the range need only be valid for reads. If peers get
    /// access, they or the provider must be trusted to keep to reading.
    pub unsafe fn read_only(start: *const u8, len: usize, owner: impl Send + 'static) -> Self {
        Self {
            writable: false,
            // SAFETY: passed on from the caller; `writable` keeps every write away.
            ..unsafe { Self::new(start.cast_mut(), len, owner) }
        }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new), on the device. Nothing but the provider may follow the region.
    pub(crate) unsafe fn on_device(
        address: u64,
        len: usize,
        hmem: Hmem,
        owner: impl Send + 'static,
    ) -> Self {
        let start = std::ptr::with_exposed_provenance_mut(address as usize);
        Self {
            hmem: Some(hmem),
            // SAFETY: passed on from the caller.
            ..unsafe { Self::new(start, len, owner) }
        }
    }
}

impl From<usize> for RegionMemory {
    fn from(len: usize) -> Self {
        Self::Zeroed(len)
    }
}

impl From<Vec<u8>> for RegionMemory {
    fn from(mut bytes: Vec<u8>) -> Self {
        // SAFETY: moving a `Vec` leaves its bytes in place, and from here on only the region reaches them.
        Self::Foreign(unsafe { ForeignMemory::new(bytes.as_mut_ptr(), bytes.len(), bytes) })
    }
}

impl From<Bytes> for RegionMemory {
    fn from(bytes: Bytes) -> Self {
        // Not every provider stops a peer from writing, so no other handle may see the region (rule 6).
        Vec::from(bytes).into()
    }
}

impl From<ForeignMemory> for RegionMemory {
    fn from(memory: ForeignMemory) -> Self {
        Self::Foreign(memory)
    }
}

impl RegionMemory {
    pub(super) fn take_hmem(&mut self) -> Option<Hmem> {
        match self {
            Self::Zeroed(_) => None,
            Self::Foreign(foreign) => foreign.hmem.take(),
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Zeroed(len) => *len,
            Self::Foreign(foreign) => foreign.span.len,
        }
    }

    /// Gives the range, whether it may be written, and what keeps it alive.
    pub(super) fn obtain(self) -> Result<(Span, bool, Backing)> {
        if self.len() == 0 {
            return Err(Error::invalid("a region cannot be empty"));
        }
        Ok(match self {
            Self::Zeroed(len) => {
                let mapping = Mapping::new(len)?;
                (
                    Span::new(mapping.start(), len),
                    true,
                    Backing::Ours(mapping),
                )
            }
            Self::Foreign(foreign) => {
                let (len, _owner) = (foreign.span.len, foreign.owner);
                (
                    foreign.span,
                    foreign.writable,
                    Backing::Foreign { len, _owner },
                )
            }
        })
    }
}

impl fmt::Debug for ForeignMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForeignMemory")
            .field("len", &self.span.len)
            .field("writable", &self.writable)
            .finish_non_exhaustive()
    }
}
