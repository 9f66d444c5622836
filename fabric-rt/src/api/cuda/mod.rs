//! The memory and the streams of NVIDIA GPUs, through [`cudarc`].
//!
//! The driver is loaded at run time, and must be for CUDA 12 or later.
//! Start with a [`Gpu`], register its memory, and give the [`CudaBuffer`] to any transfer.

mod buffer;
mod flag;
mod gpu;
mod order;

pub use cudarc;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

pub use self::buffer::CudaBuffer;
pub use self::flag::Flag;
pub use self::gpu::{Allocation, Gpu};
use crate::base::error::{Error, ErrorKind};

/// Lets `?` mix cudarc's calls with ours.
impl From<DriverError> for Error {
    fn from(DriverError(code): DriverError) -> Self {
        let (kind, meaning) = match code {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                (ErrorKind::Exhausted, "there is not enough memory")
            }
            CUresult::CUDA_ERROR_NO_DEVICE => (ErrorKind::NoDevice, "there is no GPU"),
            CUresult::CUDA_ERROR_INVALID_DEVICE => (ErrorKind::NoDevice, "there is no such GPU"),
            CUresult::CUDA_ERROR_STUB_LIBRARY
            | CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
            | CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => (
                ErrorKind::NoDevice,
                "libcuda does not match the kernel's driver",
            ),
            CUresult::CUDA_ERROR_NOT_SUPPORTED => {
                (ErrorKind::Unsupported, "the GPU cannot do this")
            }
            CUresult::CUDA_ERROR_INVALID_VALUE => (ErrorKind::InvalidInput, "an argument is wrong"),
            _ => (
                ErrorKind::Other,
                "CUDA failed, perhaps in an earlier kernel",
            ),
        };
        // The error's own `Display` calls the driver, and panics if there is none.
        Self::new(kind, format!("{meaning} ({code:?})"))
    }
}
