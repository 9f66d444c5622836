//! Pinned host memory that stands in for a device's.

use std::sync::Arc;

use super::{Device, DropOffThread};
use crate::api::EndpointHandle;
use crate::api::memory::{Access, Region, RegionMemory};
use crate::base::error::Result;
use crate::mem::page_size;
use crate::runtime::Shared;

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
        endpoint: Option<&EndpointHandle>,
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
