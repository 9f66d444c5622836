//! A GPU as a [`Device`].

use std::fmt;
use std::marker::PhantomData;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DeviceRepr, result};

use super::order::{SideStreams, make_current, or_done, synchronize};
use crate::api::device::{Device, DeviceMemory, Interface, PciAddress, Work};
use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::page_size;
use crate::provider::Annotate;

/// The first driver that has every call used here. cudarc panics at one that is missing.
const OLDEST_DRIVER: i32 = 12_000;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;

/// An NVIDIA GPU, together with the stream on which you launch its kernels.
///
/// This is a handle, and cheap to clone. As a [`Device`], its [kernels](Device::kernels) are those on
/// that stream.
#[derive(Clone)]
pub struct Gpu {
    stream: Arc<CudaStream>,
    pub(super) side: Arc<SideStreams>,
}

/// New memory from [`Gpu::zeroed`]. [Registering](crate::Domain::register) it gives a
/// [`CudaBuffer`](super::CudaBuffer).
#[derive(Debug)]
pub struct Allocation<T> {
    pub(super) gpu: Gpu,
    pub(super) memory: DeviceMemory,
    element: PhantomData<fn() -> T>,
}

/// Frees what `cuMemAlloc` gave.
struct Allocated(Arc<CudaStream>, u64);

/// Undoes `cuMemHostRegister`.
struct Pinned(Arc<CudaContext>, usize);

impl Gpu {
    /// The number of GPUs that this process can see. It blocks, the first time for long.
    ///
    /// # Errors
    ///
    /// [`NoDevice`](ErrorKind::NoDevice) if there is no driver, one that is too old, or no GPU.
    pub fn count() -> Result<usize> {
        check_driver()?;
        Ok(usize::try_from(CudaContext::device_count()?).unwrap_or(0))
    }

    /// Opens the GPU with this number, and a new stream on it. It blocks, the first time for long.
    ///
    /// # Errors
    ///
    /// [`NoDevice`](ErrorKind::NoDevice) if there is no driver, one that is too old, or no such GPU.
    pub fn open(ordinal: usize) -> Result<Self> {
        let open = || {
            let count = Self::count()?;
            if ordinal >= count {
                let cause =
                    format!("there are only {count}, numbered from 0; see CUDA_VISIBLE_DEVICES");
                return Err(Error::new(ErrorKind::NoDevice, cause));
            }
            Self::on_stream(&CudaContext::new(ordinal)?.new_stream()?)
        };
        open().during(format_args!("open GPU {ordinal}"))
    }

    /// The GPU of a stream that you have. With the default stream, memory is always staged, and this waits
    /// for the device if the context has no other.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for the per-thread default stream, since tasks move
    /// between threads, and [`NoDevice`](ErrorKind::NoDevice) if the driver is too old.
    pub fn on_stream(stream: &Arc<CudaStream>) -> Result<Self> {
        check_driver()?;
        if stream.cu_stream().addr() == PER_THREAD_STREAM {
            return Err(Error::invalid(
                "the per-thread default stream cannot be used from a task",
            ));
        }
        Ok(Self {
            side: SideStreams::new(stream.context())?,
            stream: Arc::clone(stream),
        })
    }

    /// The stream. Make any others from its context, so that cudarc tracks what they use.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// Allocates `len` zeroed elements that a network card can be given. cudarc's own allocations come
    /// from a pool that often cannot, and are then staged. It blocks.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](ErrorKind::Exhausted) if the GPU has not that much memory free, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) for no bytes at all.
    pub fn zeroed<T: Pod + DeviceRepr>(&self, len: usize) -> Result<Allocation<T>> {
        Ok(Allocation {
            gpu: self.clone(),
            memory: self.allocate(len.saturating_mul(size_of::<T>()))?,
            element: PhantomData,
        })
    }

    /// Waits, without blocking a thread, for what is on `stream` at the time of this call.
    ///
    /// # Errors
    ///
    /// Fails if that work does, or any other on the GPU has faulted.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect on the stream.
    pub fn finished(&self, stream: &CudaStream) -> impl Future<Output = Result<()>> + Send + use<> {
        or_done(self.side.run(|side| Ok(side.join(stream)?)))
    }

    /// Like [`finished`](Self::finished), for the work that `event` has recorded at the time of this call.
    ///
    /// # Errors
    ///
    /// As for [`finished`](Self::finished).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect on the event.
    pub fn reached(&self, event: &CudaEvent) -> impl Future<Output = Result<()>> + Send + use<> {
        or_done(self.side.run(|side| Ok(side.wait(event)?)))
    }

    pub(super) fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }
}

// SAFETY: each method makes the driver's call for it, and a copy's work ends with a callback that
// follows the copy in its stream.
unsafe impl Device for Gpu {
    fn interface(&self) -> Option<Interface> {
        // libfabric copies on the default stream, and would stall the domain behind kernels there.
        let ordinal = self.context().ordinal().try_into().ok();
        ordinal
            .filter(|_| !self.stream.cu_stream().is_null())
            .map(Interface::Cuda)
    }

    fn pci_address(&self) -> Option<PciAddress> {
        let number = |attribute| self.context().attribute(attribute).ok();
        Some(PciAddress::new(
            number(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?
                .try_into()
                .ok()?,
            number(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?
                .try_into()
                .ok()?,
            number(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?
                .try_into()
                .ok()?,
            0,
        ))
    }

    fn kernels(&self) -> Option<Work> {
        self.side.run(|side| Ok(side.join(&self.stream)?))
    }

    fn allocate(&self, len: usize) -> Result<DeviceMemory> {
        let allocate = || {
            if len == 0 {
                return Err(Error::invalid("a region cannot be empty"));
            }
            let side = self.side.take()?;
            // SAFETY: the context is current. The memory is new, and is zeroed before anybody has it.
            unsafe {
                let address = result::malloc_sync(len)?;
                let owner = Allocated(Arc::clone(&self.stream), address);
                let memory = DeviceMemory::new(self.clone(), address, len, owner);
                result::memset_d8_async(address, 0, len, side.cu_stream())?;
                synchronize(&side)?;
                Ok(memory)
            }
        };
        allocate().during(format_args!(
            "allocate {len} bytes on GPU {}",
            self.context().ordinal()
        ))
    }

    fn dma_buf(&self, address: u64, len: usize) -> Option<(OwnedFd, u64)> {
        self.context().bind_to_thread().ok()?;
        let offset = address % page_size() as u64;
        let pages = (len + offset as usize).next_multiple_of(page_size());
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let mut fd = -1;
        // SAFETY: the driver checks the range, and writes a descriptor that is then ours.
        unsafe {
            let handle = (&raw mut fd).cast();
            (sys::cuMemGetHandleForAddressRange(handle, address - offset, pages, kind, 0).result())
                .ok()?;
            Some((OwnedFd::from_raw_fd(fd), offset))
        }
    }

    unsafe fn pin(&self, start: *mut u8, len: usize) -> Result<Box<dyn Send + Sync>> {
        self.context().bind_to_thread()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller keeps the pages mapped until the guard is dropped.
        unsafe { sys::cuMemHostRegister_v2(start.cast(), len, flags) }.result()?;
        Ok(Box::new(Pinned(
            Arc::clone(self.context()),
            start.expose_provenance(),
        )))
    }

    unsafe fn download(&self, from: u64, to: *mut u8, len: usize) -> Work {
        or_done(self.side.run(|side| {
            // SAFETY: the caller keeps both ranges valid.
            Ok(
                unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, len, side.cu_stream()) }
                    .result()?,
            )
        }))
    }

    unsafe fn upload(&self, from: *const u8, to: u64, len: usize) -> Work {
        or_done(self.side.run(|side| {
            // SAFETY: the caller keeps both ranges valid.
            Ok(
                unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.cast(), len, side.cu_stream()) }
                    .result()?,
            )
        }))
    }
}

fn check_driver() -> Result<()> {
    // SAFETY: it only tries to open libcuda, which is as trusted as a linked library would be.
    if !unsafe { sys::is_culib_present() } {
        let cause =
            "cannot load libcuda; install NVIDIA's driver, or in a container pass the GPU through";
        return Err(Error::new(ErrorKind::NoDevice, cause));
    }
    let mut version = 0;
    // SAFETY: it writes one integer, and needs no initialisation.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result()?;
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let cause =
            format!("the driver is for CUDA {major}.{minor}; install one for 12.0 or later");
        return Err(Error::new(ErrorKind::NoDevice, cause));
    }
    Ok(())
}

impl Drop for Allocated {
    fn drop(&mut self) {
        let Self(stream, address) = self;
        // SAFETY: the library has let go, and so have the kernels once the stream is idle.
        let freed = synchronize(stream).and_then(|()| unsafe { result::free_sync(*address) });
        if let Err(error) = freed {
            tracing::debug!(error = %Error::from(error), "cannot free device memory");
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.1);
        // SAFETY: this is the range that was registered.
        let unpin = |()| unsafe { sys::cuMemHostUnregister(start) }.result();
        if let Err(error) = make_current(&self.0).and_then(unpin) {
            tracing::debug!(error = %Error::from(error), "cannot unpin host memory");
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({})", self.context().ordinal())
    }
}
