//! Transfers to and from the memory of NVIDIA GPUs, through [`cudarc`]. This needs the `cuda` feature.
//!
//! Open a [`Gpu`], allocate memory on it, and register that memory. The result is a [`CudaBuffer`], which you
//! can pass to any transfer. A [`Flag`] lets kernels and transfers wait for each other.
//!
//! The NVIDIA driver is loaded at run time, and must support CUDA 12 or later.
//!
//! ```no_run
//! # #[tokio::main] async fn main() -> fabric_async::Result<()> {
//! use fabric_async::Access;
//! use fabric_async::cuda::Gpu;
//!
//! # let builder = fabric_async::Endpoint::builder().provider("local");
//! # let (alice, bob) = (builder.open().await?, builder.open().await?);
//! let gpu = Gpu::open(0)?;
//! let mut buffer = alice.register(gpu.zeroed::<u8>(5)?, Access::empty()).await?;
//! gpu.stream().memcpy_htod(b"hello", &mut buffer.view_mut())?;
//!
//! // The send waits for the copy, as it would for a kernel.
//! alice.insert(bob.address())?.send(buffer).await?;
//! assert_eq!(bob.recv().await?.unwrap(), "hello");
//! # Ok(()) }
//! ```

mod buffer;
mod flag;
mod gpu;
mod order;
mod waits;

pub use cudarc;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

pub use self::buffer::CudaBuffer;
pub use self::flag::Flag;
pub use self::gpu::{Allocation, Gpu};
use crate::base::error::{Error, ErrorKind};

/// Lets `?` convert cudarc's errors.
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
