//! The memory in which values live, and through which clients read them.
//!
//! It is one mapping, registered once for each domain and never revoked. So a client's key is always
//! good, however late its read comes, and storing a value registers nothing.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, slice};

use fabric_async::net::Link;
use fabric_async::{Access, Domain, ForeignMemory, Region, RemoteRegion};
use memmap2::{MmapMut, MmapRaw};
use range_alloc::RangeAllocator;

pub(crate) struct Arena {
    memory: Arc<MmapRaw>,
    free: Mutex<RangeAllocator<usize>>,
    exposures: tokio::sync::Mutex<Exposures>,
}

#[derive(Default)]
struct Exposures {
    regions: Vec<Region>,
    /// Registering is slow even when it fails, so it is tried once.
    refused_by: Vec<Domain>,
}

/// A value in the arena. It never changes, and its room is reused once it is dropped.
pub(crate) struct Extent {
    arena: Arc<Arena>,
    room: Range<usize>,
    len: usize,
}

impl Arena {
    pub(crate) fn new(size: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            memory: Arc::new(MmapMut::map_anon(size)?.into()),
            free: Mutex::new(RangeAllocator::new(0..size)),
            exposures: tokio::sync::Mutex::default(),
        }))
    }

    /// Copies `value` in, and takes `overhead` more bytes of room. `None` means that there is too little.
    pub(crate) fn store(self: &Arc<Self>, value: &[u8], overhead: usize) -> Option<Extent> {
        let room = self.free().allocate_range(value.len() + overhead).ok()?;
        // SAFETY: the room lies in the mapping, and no other extent has it. A client may still be reading
        // what was here, through libfabric and no reference; `Confirm` makes it discard that.
        unsafe {
            let start = self.memory.as_mut_ptr().add(room.start);
            start.copy_from_nonoverlapping(value.as_ptr(), value.len());
        }
        Some(Extent {
            arena: Arc::clone(self),
            room,
            len: value.len(),
        })
    }

    /// The whole arena, as the peer of `link` can read it, if it can.
    async fn remote_for(&self, link: &Link) -> Option<RemoteRegion> {
        let peer = link.peer().ok()?;
        let mut exposures = self.exposures.lock().await;
        if let Some(region) = exposures.regions.iter().find(|one| peer.can_reach(one)) {
            return Some(region.remote());
        }
        if exposures.refused_by.contains(peer.domain()) {
            return None;
        }
        let (start, len) = (self.memory.as_mut_ptr(), self.memory.len());
        // SAFETY: the owner keeps the mapping. Peers only read, and we make no mutable reference to it.
        let memory = unsafe { ForeignMemory::new(start, len, Arc::clone(&self.memory)) };
        match link.register(memory, Access::READ).await {
            Ok(region) => {
                tracing::debug!(transport = %link.transport(), "registered the arena");
                let remote = region.remote();
                exposures.regions.push(region);
                Some(remote)
            }
            Err(error) => {
                tracing::warn!(%error, "values will go by RPC on {}", link.transport());
                exposures.refused_by.push(peer.domain().clone());
                None
            }
        }
    }

    fn free(&self) -> MutexGuard<'_, RangeAllocator<usize>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Extent {
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: `store` filled the range, and nothing writes to it until `self` is dropped.
        unsafe { slice::from_raw_parts(self.arena.memory.as_ptr().add(self.room.start), self.len) }
    }

    /// Where the peer of `link` can read the value, if it can.
    pub(crate) async fn remote_for(&self, link: &Link) -> Option<RemoteRegion> {
        let (whole, start) = (self.arena.remote_for(link).await?, self.room.start);
        whole.slice(start..start + self.len).ok()
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.arena.free().free_range(self.room.clone());
    }
}
