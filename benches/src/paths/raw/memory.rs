//! Buffers, registered as the provider's `mr_mode` demands.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::slice;

use anyhow::{Result, ensure};
use fabric_sys::*;
use serde::{Deserialize, Serialize};

use super::endpoint::Endpoint;
use super::object::{Object, check};

/// No two slots share a cache line.
const SLOT_ALIGN: usize = 64;
/// A multiple of every page size in use.
const BLOCK_ALIGN: usize = 64 << 10;

/// Equal slots in one block, which is never freed (rule 2).
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffers {
    base: *mut u8,
    count: usize,
    stride: usize,
    /// Bytes in each slot.
    pub(super) size: usize,
    /// Null unless the block is registered.
    pub(super) descriptor: *mut c_void,
}

/// What the initiator needs to reach the target's [`Buffers`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Remote {
    base: u64,
    stride: u64,
    pub(super) key: u64,
}

impl Endpoint {
    /// Buffers for this side's own operations, filled with `fill`.
    pub(super) fn local(&mut self, count: usize, size: usize, fill: u8) -> Result<Buffers> {
        let mut buffers = Buffers::new(count, size, fill)?;
        if self.info.mr_mode() & FI_MR_LOCAL != 0 {
            self.register(&mut buffers, FI_SEND | FI_RECV | FI_READ | FI_WRITE)?;
        }
        Ok(buffers)
    }

    /// Buffers that the peer may read and write, filled with `fill`.
    pub(super) fn exposed(
        &mut self,
        count: usize,
        size: usize,
        fill: u8,
    ) -> Result<(Buffers, Remote)> {
        let mut buffers = Buffers::new(count, size, fill)?;
        let key = self.register(&mut buffers, FI_REMOTE_READ | FI_REMOTE_WRITE)?;
        let by_address = self.info.mr_mode() & FI_MR_VIRT_ADDR != 0;
        let remote = Remote {
            base: if by_address { buffers.base as u64 } else { 0 },
            stride: buffers.stride as u64,
            key,
        };
        Ok((buffers, remote))
    }

    /// Returns the region's key.
    fn register(&mut self, buffers: &mut Buffers, access: u64) -> Result<u64> {
        let (start, length) = (buffers.base.cast(), buffers.count * buffers.stride);
        // Ignored where the provider chooses the keys.
        let key = self.regions.len() as u64 + 1;
        let domain = self.domain.ptr();
        // SAFETY: rules 1 and 2.
        let region = Object::open("fi_mr_reg", |out| unsafe {
            fi_mr_reg(domain, start, length, access, 0, key, 0, out, null_mut())
        })?;
        // SAFETY: rule 1. The key and descriptor are read once the region is enabled.
        let (key, descriptor) = unsafe {
            if self.info.mr_mode() & FI_MR_ENDPOINT != 0 {
                check("fi_mr_bind", fi_bind(region.fid(), self.ep.fid(), 0))?;
                check("fi_mr_enable", fi_enable(region.fid()))?;
            }
            ((*region.ptr()).key, (*region.ptr()).mem_desc)
        };
        buffers.descriptor = descriptor;
        self.regions.push(region);
        Ok(key)
    }
}

impl Buffers {
    fn new(count: usize, size: usize, fill: u8) -> Result<Self> {
        assert!(count > 0 && size > 0);
        let stride = size.next_multiple_of(SLOT_ALIGN);
        let layout = Layout::from_size_align(count * stride, BLOCK_ALIGN)?;
        // SAFETY: the layout is not empty.
        let base = unsafe { alloc::alloc(layout) };
        ensure!(!base.is_null(), "cannot allocate {} bytes", layout.size());
        // SAFETY: the block has this size.
        unsafe { base.write_bytes(fill, layout.size()) };
        Ok(Self {
            base,
            count,
            stride,
            size,
            descriptor: null_mut(),
        })
    }

    #[inline]
    pub(super) fn slot(&self, index: usize) -> *mut c_void {
        assert!(index < self.count);
        self.base.wrapping_add(index * self.stride).cast()
    }

    /// Whether every slot is full of `byte`.
    ///
    /// # Safety
    ///
    /// No operation that writes to these buffers is in flight.
    pub(super) unsafe fn hold(&self, byte: u8) -> bool {
        (0..self.count).all(|index| {
            // SAFETY: the slot is initialised and this long, and nothing writes to it.
            let slot = unsafe { slice::from_raw_parts(self.slot(index).cast::<u8>(), self.size) };
            slot.iter().all(|&found| found == byte)
        })
    }
}

impl Remote {
    #[inline]
    pub(super) fn slot(&self, index: usize) -> u64 {
        self.base + index as u64 * self.stride
    }
}
