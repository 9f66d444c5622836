//! Registers memory that is on a device.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};

use fabric_sys as sys;

use crate::mem::Span;

/// A kind of device that libfabric supports through `FI_HMEM`, together with the device's number.
///
/// An `Interface` is itself a minimal [`Device`](crate::device::Device). It cannot copy memory, so it works
/// only on the direct path, and not for receiving messages.
#[doc(alias = "fi_hmem_iface")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interface {
    /// NVIDIA's CUDA, with the device's ordinal.
    Cuda(i32),
    /// AMD's ROCm.
    Rocm,
    /// Intel's Level Zero, with the number that `fi_hmem_ze_device` returns.
    LevelZero(i32),
}

/// What a provider must be told of device memory, beside its addresses.
pub(crate) struct Hmem {
    pub(crate) interface: Interface,
    /// With the memory's offset in it. Only from API version 1.20.
    pub(crate) dma_buf: Option<(OwnedFd, u64)>,
}

/// Some providers copy the whole of their own structure, which may be longer than ours.
#[derive(Default)]
#[repr(C)]
struct Attributes(sys::fi_mr_attr, [u64; 16]);

impl Hmem {
    /// `fi_mr_reg`, for this memory.
    ///
    /// # Safety
    ///
    /// As for that call.
    pub(crate) unsafe fn register(
        &self,
        domain: *mut sys::fid_domain,
        span: Span,
        (access, key, mut flags): (u64, u64, u64),
        out: *mut *mut sys::fid_mr,
    ) -> c_int {
        let mut padded = Attributes::default();
        let attributes = &mut padded.0;
        (
            attributes.iov_count,
            attributes.access,
            attributes.requested_key,
        ) = (1, access, key);
        match self.interface {
            Interface::Cuda(number) => {
                (attributes.iface, attributes.device.cuda) = (sys::FI_HMEM_CUDA, number)
            }
            Interface::Rocm => attributes.iface = sys::FI_HMEM_ROCR,
            Interface::LevelZero(number) => {
                (attributes.iface, attributes.device.ze) = (sys::FI_HMEM_ZE, number)
            }
        }
        let start = span.start.cast::<c_void>();
        let range = sys::iovec {
            iov_base: start,
            iov_len: span.len,
        };
        let exported = (self.dma_buf.as_ref()).map(|(fd, offset)| sys::fi_mr_dmabuf {
            fd: fd.as_raw_fd(),
            offset: *offset,
            len: span.len,
            base_addr: start.wrapping_byte_sub(*offset as usize),
        });
        match &exported {
            Some(exported) => {
                attributes.__bindgen_anon_1.dmabuf = exported;
                flags |= sys::FI_MR_DMABUF;
            }
            None => attributes.__bindgen_anon_1.mr_iov = &range,
        }
        // SAFETY: passed on from the caller; what the attributes point to outlives the call.
        unsafe { sys::fi_mr_regattr(domain, (&raw const padded).cast(), flags, out) }
    }
}
