//! A GPU as a [`Device`].

use std::fmt;
use std::marker::PhantomData;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DeviceRepr, result};

use super::order::{SideStreams, make_current, or_done, synchronize};
use super::waits::between_waits;
use crate::api::device::{Device, DeviceMemory, Interface, PciAddress, Work};
use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::page_size;
use crate::provider::Annotate;

/// The first driver that has every call used here. cudarc panics at one that is missing.
const OLDEST_DRIVER: i32 = 12_000;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;

/// An NVIDIA GPU, together with the stream on which you launch its kernels. This needs the `cuda` feature.
///
/// A `Gpu` is a handle, and is cheap to clone. It implements [`Device`], and the [kernels](Device::kernels)
/// that transfers wait for are those on its stream.
///
/// ```no_run
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::cuda::Gpu;
/// use fabric_async::{Access, Domain};
///
/// let gpu = Gpu::open(0)?;
/// // Use the network card that is nearest to the GPU.
/// let domain = Domain::builder().for_device(gpu.clone()).build()?;
/// let buffer = domain.register(gpu.zeroed::<f32>(1024)?, Access::READ_WRITE).await?;
/// assert_eq!(buffer.len(), 1024);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Gpu {
    stream: Arc<CudaStream>,
    pub(super) side: Arc<SideStreams>,
}

/// GPU memory from [`Gpu::zeroed`] that has not been registered yet. This needs the `cuda` feature.
///
/// [Register](crate::Domain::register) it to get a [`CudaBuffer`](super::CudaBuffer).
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
    /// Returns the number of GPUs that this process can see. This blocks, and the first call can take long
    /// because it initialises the driver.
    ///
    /// # Errors
    ///
    /// Returns [`NoDevice`](crate::ErrorKind::NoDevice) if the driver is missing or too old, or if there is
    /// no GPU.
    pub fn count() -> Result<usize> {
        check_driver()?;
        Ok(usize::try_from(CudaContext::device_count()?).unwrap_or(0))
    }

    /// Opens the GPU with this number, counting from 0, and creates a new stream on it. This blocks, and the
    /// first call can take long because it initialises the driver.
    ///
    /// # Errors
    ///
    /// Returns [`NoDevice`](crate::ErrorKind::NoDevice) if the driver is missing or too old, or if there is
    /// no such GPU.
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

    /// Creates a `Gpu` from a stream that you already have.
    ///
    /// If you pass the default stream, the GPU's memory is always staged. In that case this call also waits
    /// for the whole device, unless the context has another stream.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) for the per-thread default stream, which
    /// cannot be used because tasks move between threads. Returns [`NoDevice`](crate::ErrorKind::NoDevice) if
    /// the driver is too old.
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

    /// Returns the stream on which to launch kernels. Create any other streams from this stream's context, so
    /// that cudarc tracks the memory that they use.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// Allocates `len` zeroed elements, in memory that a network card can access. This blocks.
    ///
    /// Prefer this to cudarc's own allocations. Those come from a memory pool that a card often cannot
    /// access, and they are then staged.
    ///
    /// # Errors
    ///
    /// Returns [`Exhausted`](crate::ErrorKind::Exhausted) if the GPU does not have that much free memory, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the size is zero.
    #[doc(alias("cudaMalloc", "cuMemAlloc"))]
    pub fn zeroed<T: Pod + DeviceRepr>(&self, len: usize) -> Result<Allocation<T>> {
        Ok(Allocation {
            gpu: self.clone(),
            memory: self.allocate(len.saturating_mul(size_of::<T>()))?,
            element: PhantomData,
        })
    }

    /// Waits until the work that is on `stream` at the time of this call has finished, without blocking a
    /// thread.
    ///
    /// # Errors
    ///
    /// Fails if that work fails, or if any other work on the GPU has faulted.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect on the stream.
    #[doc(alias = "cudaStreamSynchronize")]
    pub fn finished(&self, stream: &CudaStream) -> impl Future<Output = Result<()>> + Send + use<> {
        or_done(self.side.run(|side| Ok(side.join(stream)?)))
    }

    /// Waits until the work that `event` has recorded at the time of this call has finished, without blocking
    /// a thread.
    ///
    /// # Errors
    ///
    /// Fails if that work fails, or if any other work on the GPU has faulted.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect on the event.
    #[doc(alias = "cudaEventSynchronize")]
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

    fn bind_thread(&self) {
        // It fails only after a fault, which the next transfer reports.
        _ = make_current(self.context());
    }

    /// Sets `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`, which the verbs provider does not set. Without it, a copy
    /// could still be in progress after its call has returned, while a network card reads the memory.
    fn prepare_direct(&self, address: u64) -> Result<()> {
        let (on, attribute) = (
            1_u32,
            sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
        );
        // SAFETY: the attribute takes an integer, and the driver checks the address.
        match unsafe { sys::cuPointerSetAttribute((&raw const on).cast(), attribute, address) } {
            // Memory that was mapped by hand has no such attribute.
            sys::CUresult::CUDA_ERROR_NOT_SUPPORTED => Ok(()),
            result => Ok(result.result()?),
        }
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
        let free = || unsafe { result::free_sync(*address) };
        let freed = synchronize(stream).and_then(|()| between_waits(stream.context(), free));
        if let Err(error) = freed {
            tracing::debug!(error = %Error::from(error), "cannot free device memory");
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.1);
        // SAFETY: this is the range that was registered.
        let unpin = || unsafe { sys::cuMemHostUnregister(start) }.result();
        if let Err(error) = make_current(&self.0).and_then(|()| between_waits(&self.0, unpin)) {
            tracing::debug!(error = %Error::from(error), "cannot unpin host memory");
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({})", self.context().ordinal())
    }
}
