//! The settings of a pool.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use super::{Inner, Layout, Memory, Pool, Registrations};
use crate::device::{Device, DeviceMemory};
use crate::transfer::invalid;
use crate::{Annotate, RegionMemory, Result, background};

/// A builder for a [`Pool`]. Create it with [`Pool::builder`].
///
/// By default, the pool has one layer and allocates zeroed host memory. The methods
/// [`host_memory`](Self::host_memory), [`device`](Self::device) and [`device_memory`](Self::device_memory)
/// replace each other, so the last call wins.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::transfer::Pool;
///
/// // The pool has 100 pages. Each page has 32 layers of 4096 bytes.
/// let pool = Pool::builder(4096, 100).layers(32).build().await?;
/// assert_eq!((pool.capacity(), pool.layers(), pool.page_size()), (100, 32, 4096));
/// # Ok(()) }
/// ```
#[must_use = "a builder does nothing until `build` is awaited"]
pub struct PoolBuilder {
    page_size: usize,
    pages: usize,
    layers: usize,
    strides: Option<(usize, usize)>,
    /// It is told the length that the layout needs, and may block.
    obtain: Box<dyn FnOnce(usize) -> Result<Memory> + Send>,
    lends_without_revocation: bool,
}

impl PoolBuilder {
    pub(super) fn new(page_size: usize, pages: usize) -> Self {
        Self {
            page_size,
            pages,
            layers: 1,
            strides: None,
            obtain: Box::new(|len| Memory::zeroed(len, None)),
            lends_without_revocation: false,
        }
    }

    /// Sets the number of layers in each page, from 1 to 65,536. The default is 1. The page size is the size
    /// of one layer, so more layers make the pool larger.
    pub fn layers(mut self, layers: usize) -> Self {
        self.layers = layers;
        self
    }

    /// Sets the layout of the memory: layer `l` of page `p` starts at the byte offset `p * page + l * layer`.
    ///
    /// By default, the memory holds layer 0 of every page, then layer 1 of every page, and so on. The two
    /// ends of a transfer can have different strides.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::transfer::Pool;
    ///
    /// // Keep the two layers of each page next to each other.
    /// let pool = Pool::builder(64, 8).layers(2).strides(128, 64).build().await?;
    /// let pages = pool.try_take([0, 1])?;
    /// let start = pages.address(0, 0)?;
    /// assert_eq!(pages.address(1, 0)?, start + 64);
    /// assert_eq!(pages.address(0, 1)?, start + 128);
    /// # Ok(()) }
    /// ```
    pub fn strides(mut self, page: usize, layer: usize) -> Self {
        self.strides = Some((page, layer));
        self
    }

    /// Uses host memory of your own, which can be a `Vec<u8>` or writable
    /// [`ForeignMemory`](crate::ForeignMemory). The memory must be large enough for all pages and layers, and
    /// the pages keep its contents.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::transfer::Pool;
    ///
    /// let pool = Pool::builder(64, 8).host_memory(vec![9_u8; 64 * 8]).build().await?;
    /// assert_eq!(pool.allocate(1).await?.page(0, 0)?, [9; 64]);
    /// # Ok(()) }
    /// ```
    pub fn host_memory(self, memory: impl Into<RegionMemory>) -> Self {
        let memory = memory.into();
        self.obtain(|_| match memory {
            RegionMemory::Zeroed(len) => Memory::zeroed(len, None),
            RegionMemory::Foreign(memory) if memory.is_writable() => Ok(Memory::Host(memory)),
            _ => Err(invalid("the memory of a pool must be writable")),
        })
    }

    /// Allocates the pool on a device. For an NVIDIA GPU, pass a `cuda::Gpu`, which needs the `cuda` feature.
    ///
    /// You cannot borrow pages on a device as slices. Pass
    /// [`Pages::address`](crate::transfer::Pages::address) or
    /// [`Pages::indices`](crate::transfer::Pages::indices) to your kernels instead.
    pub fn device(self, device: impl Device) -> Self {
        self.obtain(move |len| device.allocate(len).map(Memory::Device))
    }

    /// Uses device memory that you have already allocated. The memory must be large enough for all pages and
    /// layers.
    pub fn device_memory(self, memory: DeviceMemory) -> Self {
        self.obtain(|_| Ok(Memory::Device(memory)))
    }

    /// Sets whether peers read this pool directly even on providers that cannot confirm that a key has been
    /// revoked, such as `efa` and `cxi`. The default is `false`, which copies the pages into messages on
    /// those providers.
    ///
    /// Direct reads avoid that copy, but make failures more costly. If a rail fails, the pages that it was
    /// sending stay [quarantined](Pool::quarantined) until all endpoints of the rail's domain have closed. If
    /// you drop the pool, its memory also stays allocated until then.
    pub fn lend_without_revocation(mut self, lends: bool) -> Self {
        self.lends_without_revocation = lends;
        self
    }

    /// Creates the pool. The memory is allocated on another thread, so this does not block the executor.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a size or a count is zero, if there are more
    ///   than 2<sup>26</sup> pages or 65,536 layers, or if the pool would exceed the address space.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the strides make pages overlap, or if your own
    ///   memory is too small or is not writable.
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) if there is not enough memory.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the memory, including memory that you passed to the builder.
    pub async fn build(self) -> Result<Pool> {
        background::unblock(|| self.build_now())
            .await
            .and_then(|pool| pool)
            .during("build a pool")
    }

    pub(super) fn obtain(
        mut self,
        obtain: impl FnOnce(usize) -> Result<Memory> + Send + 'static,
    ) -> Self {
        self.obtain = Box::new(obtain);
        self
    }

    fn build_now(self) -> Result<Pool> {
        let layout = Layout::new(self.page_size, self.pages, self.layers, self.strides)?;
        let memory = (self.obtain)(layout.len)?;
        if memory.len() < layout.len {
            return Err(invalid(format!(
                "the pages need {} bytes, and the memory has {}",
                layout.len,
                memory.len()
            )));
        }
        Ok(Pool(Arc::new(Inner {
            layout,
            registrations: Registrations::default(),
            memory: Arc::new(memory),
            lends_without_revocation: self.lends_without_revocation,
            free: Mutex::new((0..layout.pages).collect()),
            permits: Semaphore::new(self.pages),
            quarantined: AtomicUsize::new(0),
        })))
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("page_size", &self.page_size)
            .field("pages", &self.pages)
            .field("layers", &self.layers)
            .finish_non_exhaustive()
    }
}
