//! The memory of a pool.

#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::Arc;

use memmap2::{Advice, MmapMut};

use crate::device::{Device, DeviceMemory, Interface, PciAddress};
use crate::{ForeignMemory, Result};

pub(super) enum Memory {
    /// It is writable.
    Host(ForeignMemory),
    Device(DeviceMemory),
}

/// The device of a pool, without its copies. Registering it then fails, where it would else make a mirror of the pool.
struct DirectOnly(Arc<Memory>);

impl Memory {
    /// New host memory. With the memory of a device, it is pinned for copies from and to that device.
    pub(super) fn zeroed(len: usize, pinned_for: Option<&Arc<Self>>) -> Result<Self> {
        let mut mapping = MmapMut::map_anon(len)?;
        // Scattered pages miss the TLB less that way. A kernel may lack it.
        let _ = mapping.advise(Advice::HugePage);
        let start = mapping.as_mut_ptr();
        let device = pinned_for.and_then(|memory| memory.device());
        // SAFETY: the guard is dropped before the mapping, which comes after it in the owner.
        let pinned = device
            .map(|memory| unsafe { memory.device().pin(start, len) })
            .transpose()?;
        // SAFETY: the mapping is zeroed, stays in place when it moves, and is reached only through the result.
        Ok(Self::Host(unsafe {
            ForeignMemory::new(start, len, (pinned, mapping))
        }))
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Host(memory) => memory.as_ptr().len(),
            Self::Device(memory) => memory.len(),
        }
    }

    pub(super) fn host(&self) -> Option<*mut u8> {
        match self {
            Self::Host(memory) => Some(memory.as_ptr().cast()),
            Self::Device(_) => None,
        }
    }

    pub(super) fn device(&self) -> Option<&DeviceMemory> {
        match self {
            Self::Host(_) => None,
            Self::Device(memory) => Some(memory),
        }
    }

    pub(super) fn address(&self) -> u64 {
        match self {
            Self::Host(memory) => memory.as_ptr().expose_provenance() as u64,
            Self::Device(memory) => memory.address(),
        }
    }

    /// The same host memory, for one registration. `owner` is dropped once that can touch it no more.
    ///
    /// # Safety
    ///
    /// A peer or a transfer may be given only pages that no reference conflicts with, until there is proof that it is done.
    pub(super) unsafe fn share_host(
        self: &Arc<Self>,
        owner: impl Send + 'static,
    ) -> Option<ForeignMemory> {
        // SAFETY: the new owner keeps `self` alive, and the caller keeps references apart.
        Some(unsafe { ForeignMemory::new(self.host()?, self.len(), (owner, Arc::clone(self))) })
    }

    /// The same for device memory, of which no reference can exist.
    pub(super) fn share_device(
        self: &Arc<Self>,
        owner: impl Send + 'static,
    ) -> Option<DeviceMemory> {
        let (address, device) = (self.device()?.address(), DirectOnly(Arc::clone(self)));
        // SAFETY: the new owner keeps `self` alive, which was promised to be such memory.
        Some(unsafe { DeviceMemory::new(device, address, self.len(), (owner, Arc::clone(self))) })
    }
}

// SAFETY: each method is the real device's, or a default that does nothing.
unsafe impl Device for DirectOnly {
    fn interface(&self) -> Option<Interface> {
        self.0.device()?.device().interface()
    }

    fn pci_address(&self) -> Option<PciAddress> {
        self.0.device()?.device().pci_address()
    }

    fn dma_buf(&self, address: u64, len: usize) -> Option<(OwnedFd, u64)> {
        self.0.device()?.device().dma_buf(address, len)
    }
}
