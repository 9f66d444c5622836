//! Memory on a GPU or another accelerator, from any vendor.
//!
//! [Registering](crate::Domain::register) a [`DeviceMemory`] returns a [`DeviceRegion`], which you can send,
//! receive into, read into and write from with the usual calls. The data takes one of two [paths](Path).
//! Either the provider accesses the device directly, or the library stages the data through host memory.
//!
//! For NVIDIA GPUs, use the module `cuda`, which needs the `cuda` feature. It implements [`Device`], and has
//! safe ways to get the memory. For other hardware, implement [`Device`] yourself.

mod copies;
mod landing;
mod mirror;
mod region;

use std::fmt;
use std::mem::ManuallyDrop;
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

/// A future for work that a device has started, such as a copy or a kernel. The work continues whether or not
/// the future is polled.
pub type Work = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// The way in which data moves between a [`DeviceRegion`] and the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The provider accesses the device's memory itself.
    #[doc(alias = "GPUDirect")]
    Direct,
    /// The library copies the data through a *mirror*, which is pinned host memory of the same size as the
    /// region.
    Staged,
}

/// The operations that the library needs from a GPU or another accelerator.
///
/// The direct path needs only [`interface`](Self::interface). The staged path also needs [`pin`](Self::pin),
/// [`download`](Self::download) and [`upload`](Self::upload), and so does receiving a message on either path.
/// Only `allocate`, `pin` and `dma_buf` may block for long.
///
/// This example implements a device whose memory is really on the host, which is useful in tests:
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::device::{Device, DeviceMemory, Interface, Path, Work};
/// use fabric_async::{Access, Result};
///
/// struct Simulated;
///
/// // SAFETY: each copy has finished before its method returns.
/// unsafe impl Device for Simulated {
///     fn interface(&self) -> Option<Interface> {
///         None
///     }
///
///     unsafe fn pin(&self, _start: *mut u8, _len: usize) -> Result<Box<dyn Send + Sync>> {
///         Ok(Box::new(()))
///     }
///
///     unsafe fn download(&self, from: u64, to: *mut u8, len: usize) -> Work {
///         unsafe { std::ptr::copy(from as *const u8, to, len) };
///         Box::pin(async { Ok(()) })
///     }
///
///     unsafe fn upload(&self, from: *const u8, to: u64, len: usize) -> Work {
///         unsafe { std::ptr::copy(from, to as *mut u8, len) };
///         Box::pin(async { Ok(()) })
///     }
/// }
///
/// # let builder = fabric_async::Endpoint::builder().provider("local");
/// # let (alice, bob) = (builder.open().await?, builder.open().await?);
/// let mut bytes = b"tensor".to_vec();
/// let (address, len) = (bytes.as_mut_ptr() as u64, bytes.len());
/// // SAFETY: the vector owns that range, and nothing else uses it.
/// let memory = unsafe { DeviceMemory::new(Simulated, address, len, bytes) };
/// let region = alice.register(memory, Access::empty()).await?;
/// assert_eq!(region.path(), Path::Staged);
///
/// alice.insert(bob.address())?.send(region).await?;
/// assert_eq!(bob.recv().await?.unwrap(), "tensor");
/// # Ok(()) }
/// ```
///
/// # Safety
///
/// Each method must do what its documentation says. In particular, the [`Work`] of a copy may finish only
/// once the copy no longer accesses any memory. That also holds if it finishes with an error.
#[allow(unused_variables, reason = "the defaults name the arguments")]
pub unsafe trait Device: Send + Sync + 'static {
    /// Returns how libfabric identifies the device. If this is `None`, the device's memory is always staged.
    fn interface(&self) -> Option<Interface>;

    /// Returns the device's PCI address, which is used to choose the nearest network card. The default
    /// returns `None`.
    fn pci_address(&self) -> Option<PciAddress> {
        None
    }

    /// Returns a future that finishes when the kernels that have been launched so far have finished. `None`,
    /// which is the default, means that no kernel is running.
    fn kernels(&self) -> Option<Work> {
        None
    }

    /// Allocates `len` zeroed bytes on the device. Halos and windows get their memory this way.
    ///
    /// # Errors
    ///
    /// Fails if the device does not have that much free memory. The default always returns
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    fn allocate(&self, len: usize) -> Result<DeviceMemory> {
        Err(cannot("allocate"))
    }

    /// Makes this the calling thread's current device. This is needed because libfabric calls the device's
    /// runtime without selecting a device first. The default does nothing.
    fn bind_thread(&self) {}

    /// Prepares the allocation at `address` for access by a network card, before the library registers it.
    /// The default does nothing.
    ///
    /// # Errors
    ///
    /// If this returns an error, the library stages the memory instead.
    fn prepare_direct(&self, address: u64) -> Result<()> {
        Ok(())
    }

    /// Exports the pages that hold a range of device memory as a dma-buf. Returns the file descriptor and the
    /// range's offset within it, or `None` if the device cannot export them, which is the default.
    #[doc(alias = "FI_MR_DMABUF")]
    fn dma_buf(&self, address: u64, len: usize) -> Option<(OwnedFd, u64)> {
        None
    }

    /// Pins whole pages of host memory, so that the device can copy to and from them. They stay pinned until
    /// the returned guard is dropped.
    ///
    /// # Errors
    ///
    /// Fails if the pages cannot be pinned. The default always returns
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    ///
    /// # Safety
    ///
    /// The pages must stay mapped until the guard is dropped.
    unsafe fn pin(&self, start: *mut u8, len: usize) -> Result<Box<dyn Send + Sync>> {
        Err(cannot("copy"))
    }

    /// Starts to copy `len` bytes from the device to pinned host memory, without waiting for any kernel. The
    /// default returns work that fails with [`Unsupported`](crate::ErrorKind::Unsupported).
    ///
    /// # Safety
    ///
    /// Both ranges must stay valid until the returned work has finished.
    unsafe fn download(&self, from: u64, to: *mut u8, len: usize) -> Work {
        failed(cannot("copy"))
    }

    /// Starts to copy `len` bytes from pinned host memory to the device, without waiting for any kernel. The
    /// default returns work that fails with [`Unsupported`](crate::ErrorKind::Unsupported).
    ///
    /// # Safety
    ///
    /// Both ranges must stay valid until the returned work has finished.
    unsafe fn upload(&self, from: *const u8, to: u64, len: usize) -> Work {
        failed(cannot("copy"))
    }
}

/// A range of memory on a device. [Register](crate::Domain::register) it to get a [`DeviceRegion`], as the
/// example for [`Device`] shows.
pub struct DeviceMemory {
    device: Arc<dyn Device>,
    address: u64,
    len: usize,
    owner: Arc<dyn Send + Sync>,
}

impl DeviceMemory {
    /// Describes `len` bytes at `address` on `device`, which stay allocated for as long as `owner` exists.
    ///
    /// The library drops `owner` once nothing can access the memory any more. It does so on a thread where
    /// the destructor may block.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the range must be memory of that device and must be valid for reads and
    /// writes. It must be harmless for the range to hold any bytes at all.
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

    /// Returns the device that the memory is on.
    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// Returns the address of the memory on the device.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Returns the size of the memory in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the size is zero. Empty memory cannot be registered.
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
        // Without a thread it is leaked, since this one may be what those kernels wait for.
        let value = ManuallyDrop::new(self.0.take());
        // Not in the shared pool, where many of these would starve the copies that those kernels wait for.
        let thread = std::thread::Builder::new().name("fabric-free".into());
        _ = thread.spawn(move || drop(ManuallyDrop::into_inner(value)));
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
