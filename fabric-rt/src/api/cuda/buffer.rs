//! Registered GPU memory with one owner.

use std::fmt;
use std::mem::{self, ManuallyDrop};

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr};

use super::{Allocation, Gpu};
use crate::api::device::{Device, DeviceMemory, DeviceRegion, Path, Work};
use crate::api::memory::{Part, Registrable, RemoteRegion, Site, Source, Target};
use crate::base::error::{Error, Result, TransferError, TransferResult};
use crate::mem::{Direction, Memory};
use crate::provider::Annotate;

/// Registered memory on an NVIDIA GPU, or a range of it. This needs the `cuda` feature.
///
/// You get one by [registering](crate::Domain::register) a [`CudaSlice`] or an [`Allocation`]. It is a
/// [`Source`] and a [`Target`], so you can pass it to any transfer. The transfer first waits for the kernels
/// that were given the buffer's [views](Self::view).
///
/// A transfer takes the buffer by value, so you cannot give it to a kernel until the transfer returns it:
///
/// ```compile_fail,E0382
/// # fn send(peer: fabric_rt::Peer, mut buffer: fabric_rt::cuda::CudaBuffer<f32>) {
/// let send = peer.send(buffer);
/// let view = buffer.view_mut();
/// # }
/// ```
///
/// To transfer one part while kernels work on the rest, [split](Self::split_off) the buffer.
///
/// On the staged path, peers read and write a mirror in host memory, and not the GPU. Call
/// [`publish`](Self::publish) before peers read, and [`collect`](Self::collect) after they have written.
pub struct CudaBuffer<T> {
    /// It owns no memory. It is there for the events with which cudarc tracks this range's kernels.
    slice: ManuallyDrop<CudaSlice<T>>,
    range: DeviceRegion,
    gpu: Gpu,
}

impl<T: Pod + DeviceRepr> CudaBuffer<T> {
    /// What has used the range so far must be on the GPU's stream, or awaited by it.
    fn new(gpu: &Gpu, range: DeviceRegion) -> Result<Self> {
        let stream = gpu.stream();
        // cudarc panics where this fails, as it does after a fault.
        drop(gpu.context().new_event(None)?);
        let len = range.len() / size_of::<T>();
        // SAFETY: `range` keeps the memory alive, and the slice is never dropped or lent as a whole. Any
        // bytes are a `T`.
        let mut slice =
            ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(range.address(), len) });
        drop(slice.device_ptr_mut(stream));
        Ok(Self {
            slice,
            range,
            gpu: gpu.clone(),
        })
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.slice.len()
    }

    /// Returns whether the buffer has no elements. That is possible only after a [split](Self::split_off).
    pub fn is_empty(&self) -> bool {
        self.slice.is_empty()
    }

    /// Returns the GPU that the memory is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Returns whether the provider accesses the memory directly, or the library stages it through host
    /// memory.
    pub fn path(&self) -> Path {
        self.range.path()
    }

    /// Returns the handle that a peer needs to read or write this range.
    #[doc(alias = "fi_mr_key")]
    pub fn remote(&self) -> RemoteRegion {
        self.range.remote()
    }

    /// Returns a view of the elements, for a kernel or a copy that reads them.
    pub fn view(&self) -> CudaView<'_, T> {
        self.slice.as_view()
    }

    /// Returns a mutable view of the elements, for a kernel or a copy that writes them.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    /// Returns the same memory as a [`DeviceRegion`], which can be cloned. You need one for prepared puts,
    /// and to revoke peers' access.
    ///
    /// A transfer of the region waits for the kernels that were launched on the GPU's stream before it
    /// started. Nothing prevents a later kernel from using this buffer while that transfer is in progress.
    pub fn region(&self) -> DeviceRegion {
        self.range.clone()
    }

    /// Splits the buffer in two. `self` keeps the elements before `at`, and the returned buffer has the rest.
    ///
    /// Nothing is copied, and the memory is freed when its last part is dropped. A transfer of either part
    /// waits for all the work that is on the GPU's stream at the time of the split. Therefore, split the
    /// buffer before you launch kernels.
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Access;
    /// use fabric_async::cuda::Gpu;
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let gpu = Gpu::open(0)?;
    /// let mut head = domain.register(gpu.zeroed::<f32>(3072)?, Access::empty()).await?;
    /// let tail = head.split_off(1024)?;
    /// assert_eq!((head.len(), tail.len()), (1024, 2048));
    ///
    /// head.unsplit(tail)?;
    /// assert_eq!(head.len(), 3072);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `at` is beyond the end. After an error,
    /// the buffer is unchanged.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let at = at.saturating_mul(size_of::<T>());
        let (head, tail) = (self.range.slice(..at)?, self.range.slice(at..)?);
        self.hand_kernels_to_stream();
        let tail = Self::new(&self.gpu, tail).during("split_off")?;
        *self = Self::new(&self.gpu, head).during("split_off")?;
        Ok(tail)
    }

    /// Joins `tail` back onto the end of this buffer, which undoes [`split_off`](Self::split_off).
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `tail` belongs to the same allocation
    /// and begins where this buffer ends. The error holds `tail`.
    pub fn unsplit(&mut self, mut tail: Self) -> std::result::Result<(), TransferError<Self>> {
        self.hand_kernels_to_stream();
        tail.hand_kernels_to_stream();
        let apart = || Error::invalid("the buffers do not adjoin");
        let both = self.range.join(&tail.range).ok_or_else(apart);
        match both.and_then(|both| Self::new(&self.gpu, both)) {
            Ok(both) => *self = both,
            Err(error) => return Err(TransferError::new(error.during("unsplit"), Some(tail))),
        }
        Ok(())
    }

    /// Waits for the kernels that write this range, makes its contents visible to peers, and returns the
    /// buffer.
    ///
    /// On the staged path, this copies the range from the GPU to the mirror. That overwrites anything that
    /// peers have written and that you have not yet [collected](Self::collect).
    ///
    /// # Errors
    ///
    /// Fails if a kernel or the copy fails. The error holds the buffer.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the buffer. A copy that has already begun continues, which is why this
    /// method takes the buffer by value.
    pub async fn publish(self) -> TransferResult<Self> {
        self.reconcile(Direction::Outgoing, "publish").await
    }

    /// Waits for the kernels that use this range, makes what peers have written visible to later kernels, and
    /// returns the buffer.
    ///
    /// On the staged path, this copies the range from the mirror to the GPU. That overwrites anything that
    /// kernels have written and that you have not yet [published](Self::publish).
    ///
    /// # Errors
    ///
    /// Fails if a kernel or the copy fails. The error holds the buffer.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the buffer. A copy that has already begun continues, which is why this
    /// method takes the buffer by value.
    pub async fn collect(self) -> TransferResult<Self> {
        self.reconcile(Direction::Incoming, "collect").await
    }

    async fn reconcile(mut self, direction: Direction, call: &str) -> TransferResult<Self> {
        let kernels = self.kernels(direction);
        match self.range.reconcile(kernels, direction).await {
            Ok(()) => Ok(self),
            Err(error) => Err(TransferError::new(error.during(call), Some(self))),
        }
    }

    /// The kernels that write the range, and for `Incoming` those that read it.
    fn kernels(&mut self, direction: Direction) -> Option<Work> {
        if !self.gpu.context().is_managing_stream_synchronization() {
            return self.gpu.kernels();
        }
        self.gpu.side.run(|side| {
            // The guards would record the side stream as a user, in place of a kernel still to be awaited.
            match direction {
                Direction::Outgoing => mem::forget(self.slice.device_ptr(side)),
                Direction::Incoming => mem::forget(self.slice.device_ptr_mut(side)),
            }
            Ok(side.context().check_err()?)
        })
    }

    fn hand_kernels_to_stream(&mut self) {
        mem::forget(self.slice.device_ptr_mut(self.gpu.stream()));
    }
}

impl<T: Pod + DeviceRepr> Registrable for Allocation<T> {
    type Registered = CudaBuffer<T>;

    async fn register(self, site: Site<'_>) -> Result<CudaBuffer<T>> {
        CudaBuffer::new(&self.gpu, self.memory.register(site).await?).during("register")
    }
}

impl<T: Pod + DeviceRepr> Registrable for CudaSlice<T> {
    type Registered = CudaBuffer<T>;

    async fn register(mut self, site: Site<'_>) -> Result<CudaBuffer<T>> {
        let stream = self.stream().clone();
        let gpu = crate::base::fork::unblock(move || Gpu::on_stream(&stream)).await;
        let gpu = gpu.and_then(|gpu| gpu).during("register")?;
        // This also has the stream wait for the slice's kernels on others.
        let (len, address) = (self.num_bytes(), self.device_ptr_mut(gpu.stream()).0);
        // SAFETY: the slice owns that range, and any bytes are a `T`.
        let memory = unsafe { DeviceMemory::new(gpu.clone(), address, len, self) };
        CudaBuffer::new(&gpu, memory.register(site).await?).during("register")
    }
}

impl<T: Pod + DeviceRepr> Source for CudaBuffer<T> {}
impl<T: Pod + DeviceRepr> Target for CudaBuffer<T> {}

// SAFETY: as for the region, which it keeps.
unsafe impl<T: Pod + DeviceRepr> Part for CudaBuffer<T> {
    fn contents(&self) -> Memory {
        self.range.contents()
    }

    fn room(&mut self) -> Result<Memory> {
        self.range.room()
    }

    fn device_range(
        &mut self,
        direction: Direction,
        _: bool,
    ) -> Option<(DeviceRegion, Option<Work>)> {
        Some((self.range.clone(), self.kernels(direction)))
    }
}

// Its elements are on the device, so nothing of them is ever pinned.
impl<T> Unpin for CudaBuffer<T> {}

impl<T> Drop for CudaBuffer<T> {
    /// Leaking frees only the events, and has the stream wait for them, as the memory's owner then does.
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::take(&mut self.slice) }.leak();
    }
}

impl<T> fmt::Debug for CudaBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaBuffer")
            .field("len", &self.slice.len())
            .field("path", &self.range.path())
            .field("gpu", &self.gpu)
            .finish_non_exhaustive()
    }
}
