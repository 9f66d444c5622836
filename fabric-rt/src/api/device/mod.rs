//! Memory on a GPU or another accelerator, whoever makes it.
//!
//! [`register`](crate::Domain::register) turns [`DeviceMemory`] into a [`DeviceRegion`], which the
//! usual calls send, receive, read and write. It takes one of two [paths](Path). For CUDA, the `cuda`
//! feature supplies the [`Device`] and safe ways to get the memory.

mod copies;
mod landing;
mod mirror;
mod region;

use std::fmt;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

pub(crate) use self::copies::Copying;
pub(crate) use self::landing::Landing;
#[cfg(feature = "cuda")]
pub(crate) use self::mirror::Mirror;
pub use self::region::DeviceRegion;
use crate::base::error::{Error, ErrorKind, Result};
pub use crate::mem::Interface;
pub use crate::provider::PciAddress;

/// Something that a device has begun, and goes on with whether or not this is polled.
pub type Work = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// How bytes get between a [`DeviceRegion`] and the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The provider reaches the device's memory itself.
    Direct,
    /// They go through a *mirror* of the same size in pinned host memory.
    Staged,
}

/// What the library needs of a device. Only `interface` is needed for the direct path. The staged
/// path, and receives on either, need `pin`, `download` and `upload`.
///
/// None of the methods may block for long, except `allocate`, `pin` and `dma_buf`.
///
/// # Safety
///
/// Each method must do what it says. Above all, a copy's [`Work`] may end, with an error too, only once
/// the copy touches no memory any more.
#[allow(unused_variables, reason = "the defaults name the arguments")]
pub unsafe trait Device: Send + Sync + 'static {
    /// How libfabric knows it. With `None`, its memory is always staged.
    fn interface(&self) -> Option<Interface>;

    /// Its place on the PCI tree.
    fn pci_address(&self) -> Option<PciAddress> {
        None
    }

    /// Waits for the kernels that have been launched so far. `None` means that there are none.
    fn kernels(&self) -> Option<Work> {
        None
    }

    /// Allocates `len` zeroed bytes, for halos and windows.
    ///
    /// # Errors
    ///
    /// Fails if the device has not that much free. The default always fails.
    fn allocate(&self, len: usize) -> Result<DeviceMemory> {
        Err(cannot("allocate"))
    }

    /// Exports the pages that hold a range. Gives the descriptor, and the range's offset within it.
    fn dma_buf(&self, address: u64, len: usize) -> Option<(OwnedFd, u64)> {
        None
    }

    /// Readies whole pages of host memory for copies, until the guard is dropped.
    ///
    /// # Errors
    ///
    /// Fails if they cannot be pinned. The default always fails.
    ///
    /// # Safety
    ///
    /// The pages must stay mapped until then.
    unsafe fn pin(&self, start: *mut u8, len: usize) -> Result<Box<dyn Send + Sync>> {
        Err(cannot("copy"))
    }

    /// Starts to copy from the device to pinned memory, without waiting for any kernel.
    ///
    /// # Safety
    ///
    /// Both ranges must stay valid until the work has ended.
    unsafe fn download(&self, from: u64, to: *mut u8, len: usize) -> Work {
        failed(cannot("copy"))
    }

    /// Starts to copy from pinned memory to the device, without waiting for any kernel.
    ///
    /// # Safety
    ///
    /// As for [`download`](Self::download).
    unsafe fn upload(&self, from: *const u8, to: u64, len: usize) -> Work {
        failed(cannot("copy"))
    }
}

/// Memory on a device, ready to be [registered](crate::Domain::register).
pub struct DeviceMemory {
    device: Arc<dyn Device>,
    address: u64,
    len: usize,
    owner: Arc<dyn Send + Sync>,
}

impl DeviceMemory {
    /// Describes `len` bytes at `address` on `device`, which `owner` keeps alive. The library drops
    /// `owner` once nothing can touch them, on a thread where that may block.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the range must be memory of that device, valid for reads and writes,
    /// in which any bytes are harmless.
    pub unsafe fn new(
        device: impl Device,
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Self {
        Self {
            device: Arc::new(device),
            address,
            len,
            owner: Arc::new(DropOffThread::new(Mutex::new(owner))),
        }
    }

    /// Its address on the device.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes, and so cannot be registered.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Freeing or unpinning can wait for every kernel on the device.
pub(crate) struct DropOffThread<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DropOffThread<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send + 'static> Drop for DropOffThread<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        blocking::unblock(move || drop(value)).detach();
    }
}

// SAFETY: it keeps the defaults, which do nothing.
unsafe impl Device for Interface {
    fn interface(&self) -> Option<Interface> {
        Some(*self)
    }
}

pub(crate) fn failed(error: Error) -> Work {
    Box::pin(std::future::ready(Err(error)))
}

fn cannot(what: &str) -> Error {
    let cause = format!("this `Device` cannot {what}; implement the trait's other methods");
    Error::new(ErrorKind::Unsupported, cause)
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Staged => "staged",
        })
    }
}

impl fmt::Debug for DeviceMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceMemory")
            .field("interface", &self.device.interface())
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
