//! What a region can be made of.

use std::fmt;
use std::sync::Mutex;

use bytes::Bytes;

use crate::base::error::{Error, Result};
use crate::mem::{Backing, Hmem, Mapping, Span};

/// Memory that was allocated outside this library, such as a mapped file or another library's pool.
///
/// Pass it to [`Domain::register`](crate::Domain::register) to make a [`Region`](crate::Region) of it without
/// a copy. A `Vec<u8>` needs no `ForeignMemory`, because you can register it directly.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let endpoint = local.open().await?;
/// # let domain = endpoint.domain();
/// use fabric_async::{Access, ForeignMemory};
///
/// let mut numbers = vec![1u32, 2, 3];
/// let len = size_of_val(numbers.as_slice());
/// let start = numbers.as_mut_ptr().cast::<u8>();
/// // SAFETY: the vector keeps the bytes in place, and from now on only the region accesses them.
/// let memory = unsafe { ForeignMemory::new(start, len, numbers) };
///
/// let region = domain.register(memory, Access::READ).await?;
/// assert_eq!(region.slice(4..8)?.to_vec(), 2u32.to_ne_bytes());
/// # Ok(()) }
/// ```
pub struct ForeignMemory {
    span: Span,
    writable: bool,
    hmem: Option<Hmem>,
    owner: Box<dyn Send + Sync>,
}

/// The host memory from which a new [`Region`](crate::Region) is made.
///
/// You rarely need to name this type, because [`Domain::register`](crate::Domain::register) accepts
/// everything that converts into it: a length, a `Vec<u8>`, [`Bytes`] or [`ForeignMemory`]. The contents are
/// copied only for a `Bytes` that is not the sole owner of its memory. The memory must not be empty.
///
/// On local, tcp and verbs, the memory of a dropped region is freed as soon as no peer's transfer is using
/// it. Other providers do not report when that is, so the memory stays allocated until every endpoint that
/// was open at the time has closed. While it waits, a region that was made from a length keeps only its
/// address range, and returns its pages to the system at once. A peer's read that had already begun may then
/// get zeros for the remaining bytes.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let endpoint = local.open().await?;
/// # let domain = endpoint.domain();
/// use fabric_async::Access;
///
/// let zeroed = domain.register(3, Access::READ_WRITE).await?;
/// assert_eq!(zeroed.to_vec(), [0, 0, 0]);
///
/// let filled = domain.register(vec![1u8, 2, 3], Access::READ).await?;
/// assert_eq!(filled.to_vec(), [1, 2, 3]);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum RegionMemory {
    /// The library allocates this many bytes, filled with zeros.
    Zeroed(usize),
    /// The region uses memory that you supply.
    Foreign(ForeignMemory),
}

impl ForeignMemory {
    /// Describes `len` bytes of writable memory at `start`, which `owner` keeps alive.
    ///
    /// The library drops `owner` once neither the provider nor a peer can touch the memory. That can be long
    /// after the region has been dropped.
    ///
    /// # Safety
    ///
    /// - Until `owner` is dropped, the range must be initialised, must stay mapped to the same pages, and
    ///   must be valid for reads and writes from any thread.
    /// - While a peer, a transfer or one of the region's methods may be writing to a part of the range, no
    ///   reference to that part may exist. While they may be reading it, no mutable reference may exist.
    /// - A page pool lends its pages as slices. If you give the memory to a pool, nothing else may write to a
    ///   page that is borrowed from the pool, or read a page that is borrowed mutably.
    pub unsafe fn new(start: *mut u8, len: usize, owner: impl Send + 'static) -> Self {
        Self {
            span: Span::new(start, len),
            writable: true,
            hmem: None,
            owner: Box::new(Mutex::new(owner)),
        }
    }

    /// Describes `len` bytes of read-only memory at `start`, which `owner` keeps alive until the library
    /// drops it.
    ///
    /// Registering the memory with [`Access::WRITE`](crate::Access::WRITE), or writing to the resulting
    /// region, returns [`PermissionDenied`](crate::ErrorKind::PermissionDenied).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let endpoint = local.open().await?;
    /// # let domain = endpoint.domain();
    /// use fabric_async::{Access, ForeignMemory};
    ///
    /// static TABLE: [u8; 4] = [1, 2, 3, 4];
    /// // SAFETY: a static lives for ever, nothing writes to it, and no peer gets access.
    /// let memory = unsafe { ForeignMemory::read_only(TABLE.as_ptr(), TABLE.len(), ()) };
    ///
    /// let region = domain.register(memory, Access::empty()).await?;
    /// assert_eq!(region.to_vec(), TABLE);
    /// assert!(region.copy_from(0, &[9]).is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    ///
    /// - Until `owner` is dropped, the range must be initialised, must stay mapped to the same pages, and
    ///   must be valid for reads from any thread.
    /// - While a peer, a transfer or one of the region's methods may be reading a part of the range, no
    ///   mutable reference to that part may exist.
    /// - If you give the memory to a page pool, nothing may write to a page that is borrowed from the pool.
    /// - Not every provider stops a peer from writing. If peers get access, you must be able to trust either
    ///   them or the provider to prevent writes.
    pub unsafe fn read_only(start: *const u8, len: usize, owner: impl Send + 'static) -> Self {
        Self {
            writable: false,
            // SAFETY: passed on from the caller; `writable` keeps every write away.
            ..unsafe { Self::new(start.cast_mut(), len, owner) }
        }
    }

    /// Returns a pointer to the whole range, which is valid for as long as this value exists.
    pub fn as_ptr(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.span.start, self.span.len)
    }

    /// Returns `false` if the memory was described with [`read_only`](Self::read_only), and `true` otherwise.
    pub fn is_writable(&self) -> bool {
        self.writable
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
