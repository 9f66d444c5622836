//! Pages that have been taken from a pool.

#![allow(unsafe_code)]

use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, slice};

use super::Pool;
use crate::transfer::metrics;
use crate::transfer::part::{self, Part};
use crate::{Annotate, Error, ErrorKind, Result};

/// A list of pages that were allocated from a [`Pool`], with all of their layers or with only one.
///
/// Cloning this value, or taking a [`layer`](Self::layer) or a [`slice`](Self::slice) of it, shares the pages
/// without copying them. A transfer that reads the pages also shares them. You can change a layer only while
/// it is not shared, so you can fill one layer while another is being sent. The pages return to the pool when
/// the last value that shares them is dropped.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// let pool = fabric_async::transfer::Pool::builder(64, 8).layers(2).build().await?;
/// let mut pages = pool.allocate(4).await?;
///
/// // While layer 0 is shared, only layer 1 can be changed.
/// let first = pages.layer(0)?;
/// assert!(pages.page_mut(0, 0).is_err());
/// pages.page_mut(1, 0)?.fill(9);
///
/// drop(first);
/// pages.page_mut(0, 0)?.fill(9);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Pages {
    /// One for each layer here. Every value that has a layer of the allocation holds a clone of that layer's.
    shares: Vec<Arc<()>>,
    allocation: Arc<Allocation>,
    part: Part,
}

struct Allocation {
    pool: Pool,
    indices: Vec<u32>,
    /// The number of [`Quarantined`] values.
    quarantines: AtomicUsize,
}

/// Counts pages as quarantined while it lives.
pub(in crate::transfer) struct Quarantined(Arc<Allocation>);

impl Pages {
    pub(super) fn new(pool: Pool, indices: Vec<u32>) -> Self {
        let part = Part::whole(pool.0.layout.layers, indices.len() as u32);
        Self {
            shares: part.layer_range().map(|_| Arc::new(())).collect(),
            allocation: Arc::new(Allocation {
                pool,
                indices,
                quarantines: AtomicUsize::new(0),
            }),
            part,
        }
    }

    /// Returns the number of pages in this list.
    pub fn len(&self) -> usize {
        self.part.pages as usize
    }

    /// Returns whether this list has no pages.
    pub fn is_empty(&self) -> bool {
        self.part.pages == 0
    }

    /// Returns the number of layers that this value covers in each page.
    pub fn layers(&self) -> usize {
        self.part.layers as usize
    }

    /// Returns the pool from which the pages were allocated.
    pub fn pool(&self) -> &Pool {
        &self.allocation.pool
    }

    /// Returns the index of each page in the pool, in the order of this list. Use these indices to fill the
    /// block table of a GPU kernel.
    pub fn indices(&self) -> &[u32] {
        &self.allocation.indices[self.part.first_page as usize..][..self.len()]
    }

    /// Returns one layer of all the pages, without copying. In the result, that layer has the index 0. You
    /// cannot change the layer while both values exist.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let pool = fabric_async::transfer::Pool::builder(64, 8).layers(4).build().await?;
    /// let mut pages = pool.allocate(2).await?;
    /// pages.page_mut(3, 1)?.fill(7);
    ///
    /// let last = pages.layer(3)?;
    /// assert_eq!((last.len(), last.layers()), (2, 1));
    /// assert_eq!(last.page(0, 1)?, [7; 64]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such layer.
    pub fn layer(&self, layer: usize) -> Result<Self> {
        Ok(self.select(self.whole().layer(layer).during("take a layer")?))
    }

    /// Returns a range of the pages with all of their layers, without copying.
    ///
    /// Sharing is tracked for each layer and not for each page. While both values exist, you therefore cannot
    /// change any page, even outside the range. The slice also keeps the whole original list allocated.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let pool = fabric_async::transfer::Pool::new(64, 8).await?;
    /// let pages = pool.try_take([7, 5, 3, 1])?;
    /// assert_eq!(pages.slice(1..3)?.indices(), [5, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range is reversed, or goes beyond the
    /// last page.
    pub fn slice(&self, pages: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.select(self.whole().slice(pages).during("slice pages")?))
    }

    /// Returns the bytes of one layer of one page. `page` is a position in this list, and not an index in the
    /// pool.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such layer or page. Returns
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the pool is on a device, where you need
    /// [`address`](Self::address) instead.
    pub fn page(&self, layer: usize, page: usize) -> Result<&[u8]> {
        let start = self.host_address(layer, page).during("read a page")?;
        // SAFETY: it is in bounds, and we hold a share of the layer, so nobody can have the only one. A lease that is
        // being written has the only shares of those layers, and does not call this.
        Ok(unsafe { slice::from_raw_parts(start, self.pool().page_size()) })
    }

    /// Returns the bytes of one layer of one page, so that you can change them. `page` is a position in this
    /// list, and not an index in the pool.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let pool = fabric_async::transfer::Pool::new(4096, 8).await?;
    /// let mut pages = pool.allocate(2).await?;
    /// pages.page_mut(0, 1)?[..5].copy_from_slice(b"hello");
    /// assert!(pages.page(0, 1)?.starts_with(b"hello"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`WouldBlock`](crate::ErrorKind::WouldBlock) while the layer is shared with a clone, a slice or a
    ///   transfer.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such layer or page.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the pool is on a device, where you need
    ///   [`address`](Self::address) instead.
    pub fn page_mut(&mut self, layer: usize, page: usize) -> Result<&mut [u8]> {
        let start = self.host_address(layer, page).during("change a page")?;
        self.check_unshared(layer).during("change a page")?;
        // SAFETY: it is in bounds, and ours is the only share. A transfer keeps one until it has proof that it is over.
        Ok(unsafe { slice::from_raw_parts_mut(start, self.pool().page_size()) })
    }

    /// Returns the address of one layer of one page, in host memory or in the device's memory.
    ///
    /// On a device, a lease or a write first waits for the kernels that were launched before it. Do not
    /// launch a kernel that changes a layer while that layer is being transferred.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such layer or page.
    pub fn address(&self, layer: usize, page: usize) -> Result<u64> {
        Ok(self.pool().0.memory.address() + self.offset(layer, page).during("find a page")? as u64)
    }

    fn host_address(&self, layer: usize, page: usize) -> Result<*mut u8> {
        let on_device = || {
            Error::new(
                ErrorKind::Unsupported,
                "the pool is on a device; use `address`",
            )
        };
        Ok(self
            .pool()
            .0
            .memory
            .host()
            .ok_or_else(on_device)?
            .wrapping_add(self.offset(layer, page)?))
    }

    fn offset(&self, layer: usize, page: usize) -> Result<usize> {
        let layer = self.part.first_layer + part::index("layer", layer, self.part.layers)?;
        let page = self.indices()[part::index("page", page, self.part.pages)? as usize];
        Ok(self.pool().0.layout.offset(layer, page))
    }

    pub(in crate::transfer) fn check_unshared(&mut self, layer: usize) -> Result<()> {
        let cause =
            || format!("layer {layer} is shared with a clone of the pages, or with a transfer");
        Arc::get_mut(&mut self.shares[layer])
            .map(drop)
            .ok_or_else(|| Error::new(ErrorKind::WouldBlock, cause()))
    }

    pub(in crate::transfer) fn whole(&self) -> Part {
        Part::whole(self.part.layers, self.part.pages)
    }

    pub(in crate::transfer) fn byte_len(&self) -> usize {
        self.part.byte_len(self.pool().page_size())
    }

    /// `part` must lie within [`whole`](Self::whole).
    pub(in crate::transfer) fn select(&self, part: Part) -> Self {
        assert!(part.page_range().end <= self.part.pages);
        Self {
            shares: self.shares[part.first_layer as usize..][..part.layers as usize].to_vec(),
            allocation: Arc::clone(&self.allocation),
            part: Part {
                first_layer: self.part.first_layer + part.first_layer,
                first_page: self.part.first_page + part.first_page,
                ..part
            },
        }
    }

    /// Where these `bytes` of `part` lie in the pool's memory. Neighbours are merged.
    pub(in crate::transfer) fn runs(&self, part: Part, bytes: Range<usize>) -> Vec<Range<usize>> {
        let (layout, indices) = (
            &self.pool().0.layout,
            &self.indices()[part.first_page as usize..][..part.pages as usize],
        );
        assert!(
            part.layer_range().end <= self.part.layers
                && bytes.end <= part.byte_len(layout.page_size)
        );
        let (mut runs, size) = (Vec::<Range<usize>>::new(), layout.page_size);
        for piece in bytes.start / size..bytes.end.div_ceil(size) {
            let layer = self.part.first_layer + part.first_layer + (piece / indices.len()) as u32;
            let offset = layout.offset(layer, indices[piece % indices.len()]);
            let run = offset + bytes.start.saturating_sub(piece * size)
                ..offset + (bytes.end - piece * size).min(size);
            match runs.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => runs.push(run),
            }
        }
        runs
    }

    /// These bytes of pages that are in host memory, in order.
    pub(in crate::transfer) fn slices(&self, bytes: Range<usize>) -> impl Iterator<Item = &[u8]> {
        self.runs(self.whole(), bytes).into_iter().map(|run| {
            let start = self
                .pool()
                .0
                .memory
                .host()
                .expect("it is host memory")
                .wrapping_add(run.start);
            // SAFETY: as in `page`.
            unsafe { slice::from_raw_parts(start, run.len()) }
        })
    }

    /// One of [`runs`](Self::runs), in host memory.
    ///
    /// # Safety
    ///
    /// Nothing else may read or write those bytes while the slice lives.
    #[allow(clippy::mut_from_ref, reason = "the caller has the bytes to itself")]
    pub(in crate::transfer) unsafe fn run_mut(&self, run: Range<usize>) -> &mut [u8] {
        let start = self
            .pool()
            .0
            .memory
            .host()
            .expect("it is host memory")
            .wrapping_add(run.start);
        // SAFETY: a run is in bounds; the rest is the caller's promise.
        unsafe { slice::from_raw_parts_mut(start, run.len()) }
    }

    pub(in crate::transfer) fn quarantine(&self) -> Quarantined {
        let allocation = &self.allocation;
        if allocation.quarantines.fetch_add(1, Ordering::AcqRel) == 0 {
            (allocation.pool.0.quarantined).fetch_add(allocation.indices.len(), Ordering::Relaxed);
            metrics::change_quarantined_pages(allocation.indices.len() as f64);
        }
        Quarantined(Arc::clone(allocation))
    }
}

impl Drop for Quarantined {
    fn drop(&mut self) {
        if self.0.quarantines.fetch_sub(1, Ordering::AcqRel) == 1 {
            (self.0.pool.0.quarantined).fetch_sub(self.0.indices.len(), Ordering::Relaxed);
            metrics::change_quarantined_pages(-(self.0.indices.len() as f64));
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.pool.give_back(&self.indices);
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages")
            .field("len", &self.len())
            .field("layers", &self.layers())
            .finish_non_exhaustive()
    }
}
