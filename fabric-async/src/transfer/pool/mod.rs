//! A pool of equal pages, and the handing out of them.

mod builder;
mod layout;
mod memory;
mod pages;
mod registration;
mod staging;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Semaphore, SemaphorePermit};

pub use self::builder::PoolBuilder;
use self::layout::Layout;
use self::memory::Memory;
pub use self::pages::Pages;
pub(super) use self::pages::Quarantined;
use self::registration::Registrations;
pub(super) use self::registration::{Registered, Registration, Role, Site, Unproven};
use super::{invalid, part};
use crate::{Annotate, Error, ErrorKind, Result};

/// A pool of equally sized pages in one block of host or device memory. Any number of sessions can use one
/// pool.
///
/// A page can have several *layers*, as the pages of a KV cache do. Each layer of a page has
/// [`page_size`](Self::page_size) bytes.
///
/// The pool registers its memory with a network card or transport when a session first needs that, without
/// blocking the executor. Clones refer to the same pool. The memory is freed once all clones and all
/// allocated pages have been dropped.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::transfer::Pool;
///
/// let pool = Pool::builder(4096, 100).layers(32).build().await?;
/// let mut pages = pool.allocate(10).await?;
/// pages.page_mut(31, 9)?.fill(1);
/// assert_eq!(pool.available(), 90);
/// drop(pages);
/// assert_eq!(pool.available(), 100);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Inner>);

struct Inner {
    layout: Layout,
    registrations: Registrations,
    memory: Arc<Memory>,
    lends_without_revocation: bool,
    /// It has at least as many entries as there are permits.
    free: Mutex<BTreeSet<u32>>,
    permits: Semaphore,
    quarantined: AtomicUsize,
}

impl Pool {
    /// Creates a pool of `pages` zeroed pages in host memory. Each page has one layer of `page_size` bytes.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let pool = fabric_async::transfer::Pool::new(4096, 100).await?;
    /// assert_eq!((pool.page_size(), pool.capacity(), pool.layers()), (4096, 100, 1));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if either number is zero, if there are more
    /// than 2<sup>26</sup> pages, or if the pool would exceed the address space. Returns
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if there is not enough memory.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future frees any memory that it has allocated.
    pub async fn new(page_size: usize, pages: usize) -> Result<Self> {
        Self::builder(page_size, pages).build().await
    }

    /// Returns a builder for a pool of `pages` pages, in which each layer of a page has `page_size` bytes.
    /// Use it for several layers, for a different layout, or for your own memory or a device's.
    pub fn builder(page_size: usize, pages: usize) -> PoolBuilder {
        PoolBuilder::new(page_size, pages)
    }

    /// Allocates `count` pages, and waits if fewer than that are free. Waiting callers are served in order.
    ///
    /// The pages are not cleared, so they contain whatever their last user left in them. They return to the
    /// pool when they are dropped.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let pool = fabric_async::transfer::Pool::new(4096, 4).await?;
    /// let all = pool.allocate(4).await?;
    ///
    /// // This allocation waits until the other task has dropped its pages.
    /// tokio::spawn(async move { drop(all) });
    /// assert_eq!(pool.allocate(3).await?.len(), 3);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `count` exceeds the pool's
    /// [`capacity`](Self::capacity).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no pages are allocated, and the caller loses its place in the queue.
    pub async fn allocate(&self, count: usize) -> Result<Pages> {
        let permits = self.0.permits.acquire_many(self.check_count(count)?).await;
        Ok(self.take_any(permits.expect("the semaphore is never closed")))
    }

    /// Allocates `count` pages if that many are free now, without waiting. The pages are not cleared.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::ErrorKind;
    ///
    /// let pool = fabric_async::transfer::Pool::new(4096, 4).await?;
    /// let _pages = pool.try_allocate(3)?;
    /// assert_eq!(pool.try_allocate(2).unwrap_err().kind(), ErrorKind::WouldBlock);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`WouldBlock`](crate::ErrorKind::WouldBlock) if too few pages are free, or if earlier callers
    /// are waiting for them. Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `count` exceeds the
    /// pool's [`capacity`](Self::capacity).
    pub fn try_allocate(&self, count: usize) -> Result<Pages> {
        Ok(self.take_any(self.try_permits(count)?))
    }

    /// Allocates exactly the pages with these indices, in this order. Use this method if your program has its
    /// own page allocator.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::ErrorKind;
    ///
    /// let pool = fabric_async::transfer::Pool::new(4096, 8).await?;
    /// let pages = pool.try_take([5, 2])?;
    /// assert_eq!(pages.indices(), [5, 2]);
    /// assert_eq!(pool.try_take([2, 3]).unwrap_err().kind(), ErrorKind::WouldBlock);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if an index is out of range or appears twice.
    /// Returns [`WouldBlock`](crate::ErrorKind::WouldBlock) if a page is in use or quarantined, or if earlier
    /// callers of [`allocate`](Self::allocate) are waiting for the free pages. After an error, no page has
    /// been allocated.
    pub fn try_take(&self, indices: impl IntoIterator<Item = usize>) -> Result<Pages> {
        let (mut list, mut set) = (Vec::new(), BTreeSet::new());
        for index in indices {
            list.push(part::index("page", index, self.0.layout.pages).during("take pages")?);
            if !set.insert(index as u32) {
                return Err(invalid(format!("page {index} comes twice")).during("take pages"));
            }
        }
        let mut free = self.free();
        if let Some(index) = set.iter().find(|index| !free.contains(index)) {
            return Err(
                Error::new(ErrorKind::WouldBlock, format!("page {index} is in use"))
                    .during("take pages"),
            );
        }
        self.try_permits(list.len())?.forget();
        set.iter().for_each(|index| _ = free.remove(index));
        Ok(Pages::new(self.clone(), list))
    }

    /// Returns the number of bytes in one layer of one page.
    pub fn page_size(&self) -> usize {
        self.0.layout.page_size
    }

    /// Returns the number of layers in each page.
    pub fn layers(&self) -> usize {
        self.0.layout.layers as usize
    }

    /// Returns the total number of pages, whether or not they are free.
    pub fn capacity(&self) -> usize {
        self.0.layout.pages as usize
    }

    /// Returns the number of pages that are free.
    pub fn available(&self) -> usize {
        self.free().len()
    }

    /// Returns the number of quarantined pages.
    ///
    /// A page is quarantined if its transfer was cancelled or has failed, but a chunk might still access it.
    /// The pool does not reuse the page until that is impossible. If a frozen peer keeps pages in quarantine,
    /// [close](super::Session::close) its session to release them.
    pub fn quarantined(&self) -> usize {
        self.0.quarantined.load(Ordering::Relaxed)
    }

    pub(super) fn lends_without_revocation(&self) -> bool {
        self.0.lends_without_revocation
    }

    pub(super) fn is_on_device(&self) -> bool {
        self.0.memory.device().is_some()
    }

    /// The kernels that have been launched on the pool's device, if there are any.
    pub(super) fn kernels(&self) -> Option<crate::device::Work> {
        self.0.memory.device()?.device().kernels()
    }

    fn check_count(&self, count: usize) -> Result<u32> {
        let capacity = self.0.layout.pages;
        let checked = u32::try_from(count).ok().filter(|&count| count <= capacity);
        checked.ok_or_else(|| {
            invalid(format!("{count} pages exceed the pool's {capacity}")).during("allocate pages")
        })
    }

    fn try_permits(&self, count: usize) -> Result<SemaphorePermit<'_>> {
        self.0
            .permits
            .try_acquire_many(self.check_count(count)?)
            .map_err(|_| {
                let cause =
                    format!("{count} pages are not free, or earlier callers are waiting for them");
                Error::new(ErrorKind::WouldBlock, cause).during("allocate pages")
            })
    }

    /// The lowest ones are the likeliest to be neighbours.
    fn take_any(&self, permits: SemaphorePermit<'_>) -> Pages {
        let mut free = self.free();
        let indices = std::iter::from_fn(|| free.pop_first())
            .take(permits.num_permits())
            .collect();
        permits.forget();
        Pages::new(self.clone(), indices)
    }

    fn give_back(&self, indices: &[u32]) {
        self.free().extend(indices);
        self.0.permits.add_permits(indices.len());
    }

    fn free(&self) -> MutexGuard<'_, BTreeSet<u32>> {
        self.0.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("layout", &self.0.layout)
            .field("available", &self.available())
            .field("quarantined", &self.quarantined())
            .finish_non_exhaustive()
    }
}
