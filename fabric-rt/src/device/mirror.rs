//! Pinned host memory that stands in for a device's.

use std::sync::Arc;

use super::{Device, DropOffThread};
use crate::domain::Shared;
use crate::driver::Port;
use crate::error::Result;
use crate::memory::{Access, Region, RegionMemory, page_size};

/// A region that a device can reach too.
pub(crate) struct Mirror {
    pub(crate) region: Region,
    /// The pages are unpinned before the last handle gives them back.
    _pin: DropOffThread<(Box<dyn Send + Sync>, Region)>,
}

impl Mirror {
    /// It blocks while the pages are pinned.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        endpoint: Option<&Port>,
        device: &dyn Device,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let region = Region::register(shared, endpoint, RegionMemory::Zeroed(len), access)?;
        // SAFETY: a region's own mapping is whole pages, and the guard is dropped before its handle.
        let pin = unsafe { device.pin(region.as_ptr(), len.next_multiple_of(page_size()))? };
        Ok(Self {
            _pin: DropOffThread::new((pin, region.clone())),
            region,
        })
    }
}

impl Drop for Mirror {
    /// Peers lose access now, rather than when the other thread gets round to it.
    fn drop(&mut self) {
        self.region.revoke();
    }
}
