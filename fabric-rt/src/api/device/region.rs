//! Device memory that is registered, on either path.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::{Arc, OnceLock};

use super::mirror::Mirror;
use super::{Copying, Device, DeviceMemory, Path, Work, failed};
use crate::api::memory::{
    Access, ForeignMemory, Part, Region, RemoteRegion, Source, Target, within,
};
use crate::api::{Domain, EndpointHandle};
use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::{Direction, Hmem, Memory};
use crate::provider::{Annotate, Capabilities};
use crate::runtime::Shared;

/// Registered device memory, or a range of it. This is the counterpart of a [`Region`] for a GPU or another
/// accelerator.
///
/// Clones and [slices](Self::slice) share the memory, and keep it allocated. Each of them is a [`Source`] and
/// a [`Target`], so you can pass it to any transfer. A transfer first waits for the
/// [kernels](Device::kernels) that were launched before it started, unless you give it [another
/// condition](crate::Transfer::after). When a read or a receive completes, its data is on the device.
///
/// On the staged path, **peers read and write the mirror in host memory, and not the device.** Call
/// [`publish`](Self::publish) before peers read, and [`collect`](Self::collect) after they have written. The
/// same code is then correct on both paths.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::Access;
///
/// # use fabric_async::device::{Device, DeviceMemory, Interface, Work};
/// # struct Simulated;
/// # unsafe impl Device for Simulated {
/// #     fn interface(&self) -> Option<Interface> { None }
/// #     unsafe fn pin(&self, _: *mut u8, _: usize) -> fabric_async::Result<Box<dyn Send + Sync>> {
/// #         Ok(Box::new(()))
/// #     }
/// #     unsafe fn download(&self, from: u64, to: *mut u8, len: usize) -> Work {
/// #         unsafe { std::ptr::copy(from as *const u8, to, len) };
/// #         Box::pin(async { Ok(()) })
/// #     }
/// #     unsafe fn upload(&self, from: *const u8, to: u64, len: usize) -> Work {
/// #         unsafe { std::ptr::copy(from, to as *mut u8, len) };
/// #         Box::pin(async { Ok(()) })
/// #     }
/// # }
/// # let mut bytes = vec![0_u8; 5];
/// # let address = bytes.as_mut_ptr() as u64;
/// # let device_memory = unsafe { DeviceMemory::new(Simulated, address, 5, bytes) };
/// # let builder = fabric_async::Endpoint::builder().provider("local");
/// # let (alice, bob) = (builder.open().await?, builder.open().await?);
/// # let to_bob = alice.insert(bob.address())?;
/// let region = bob.register(device_memory, Access::READ_WRITE).await?;
///
/// // A peer writes, and `collect` brings the data to the device.
/// to_bob.write("hello", region.remote()).await?;
/// region.collect().await?;
/// assert_eq!(region.download().await?, b"hello");
///
/// // The data changes on the device, and `publish` lets peers read it.
/// region.upload(b"world").await?;
/// region.publish().await?;
/// assert_eq!(to_bob.read(Vec::with_capacity(5), region.remote()).await?, b"world");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct DeviceRegion {
    whole: Arc<Whole>,
    offset: usize,
    len: usize,
    /// The memory is a halo's or a window's, and only that protocol may give peers access.
    hides_key: bool,
}

struct Whole {
    shared: Arc<Shared>,
    memory: DeviceMemory,
    /// Its addresses are the device's, so it is never followed here.
    direct: Option<Region>,
    /// Made on demand on the direct path.
    mirror: OnceLock<Mirror>,
}

impl DeviceRegion {
    pub(crate) async fn create(
        domain: &Domain,
        endpoint: Option<&EndpointHandle>,
        memory: DeviceMemory,
        access: Access,
    ) -> Result<Self> {
        let (shared, endpoint) = (Arc::clone(domain.shared()), endpoint.cloned());
        let register = move || Self::register(shared, endpoint.as_ref(), memory, access);
        let created = async {
            let region = crate::base::fork::unblock(register).await??;
            if !access.is_empty() {
                region.publish().await?;
            }
            Ok(region)
        };
        created.await.during("register").on(domain.provider())
    }

    fn register(
        shared: Arc<Shared>,
        endpoint: Option<&EndpointHandle>,
        memory: DeviceMemory,
        access: Access,
    ) -> Result<Self> {
        let len = memory.len;
        if len == 0 {
            return Err(Error::invalid("a region cannot be empty"));
        }
        let (direct, mirror) = match Self::register_direct(&shared, endpoint, &memory, access) {
            Ok(region) => (Some(region), OnceLock::new()),
            Err(reason) => {
                tracing::debug!(%reason, len, "device memory is staged");
                let mirror = Mirror::new(&shared, endpoint, &*memory.device, len, access);
                let hint = format!("the direct path failed too: {reason}");
                (None, mirror.map_err(|error| error.with_hint(&hint))?.into())
            }
        };
        let whole = Arc::new(Whole {
            shared,
            memory,
            direct,
            mirror,
        });
        Ok(Self {
            whole,
            offset: 0,
            len,
            hides_key: false,
        })
    }

    /// A provider that grants `FI_HMEM` may yet know nothing of the device, so only this call tells.
    pub(crate) fn register_direct(
        shared: &Arc<Shared>,
        endpoint: Option<&EndpointHandle>,
        memory: &DeviceMemory,
        access: Access,
    ) -> Result<Region> {
        let unsupported = |cause| Error::new(ErrorKind::Unsupported, cause);
        let (provider, device) = (&shared.provider, &memory.device);
        if !provider.capabilities().contains(Capabilities::HMEM) {
            return Err(unsupported(
                "the provider lacks FI_HMEM, or the domain was not built `for_device`",
            ));
        }
        if !access.is_empty() && !provider.quirks.exposes_devices {
            return Err(unsupported(
                "the provider's peers cannot all reach a device",
            ));
        }
        let interface = device.interface();
        let interface = interface.ok_or_else(|| unsupported("libfabric has no such device"))?;
        device.bind_thread();
        device.prepare_direct(memory.address)?;
        let attempt = |dma_buf| {
            let hmem = Hmem { interface, dma_buf };
            let owner = Arc::clone(&memory.owner);
            // SAFETY: whoever made `memory` promised that the owner keeps it, and the region stays
            // within this module, which only hands it to the provider.
            let foreign =
                unsafe { ForeignMemory::on_device(memory.address, memory.len, hmem, owner) };
            Region::register(shared, endpoint, foreign.into(), access)
        };
        // Without a dma-buf, a network card needs a kernel module of the device's maker.
        let exports = provider.quirks.takes_dma_buf;
        let dma_buf = exports.then(|| device.dma_buf(memory.address, memory.len));
        match dma_buf.flatten() {
            Some(dma_buf) => attempt(Some(dma_buf)).or_else(|_| attempt(None)),
            None => attempt(None),
        }
    }

    /// Returns the size of this range in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether this range has no bytes. Only a slice can be empty.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the device address of the first byte of this range, which you can pass to a kernel.
    pub fn address(&self) -> u64 {
        self.whole.memory.address + self.offset as u64
    }

    /// Returns the path that was chosen when the memory was registered. If the memory is staged, the library
    /// logs the reason at the debug level.
    pub fn path(&self) -> Path {
        match self.whole.direct {
            Some(_) => Path::Direct,
            None => Path::Staged,
        }
    }

    /// Returns the handle that a peer needs to read or write this range.
    ///
    /// If the memory belongs to a halo or a window, or this is a handle from
    /// [`without_key`](Self::without_key), the result has no key and grants no access.
    #[doc(alias = "fi_mr_key")]
    pub fn remote(&self) -> RemoteRegion {
        match self.hides_key {
            true => {
                RemoteRegion::new(0, 0, self.len, Access::empty()).expect("no range from 0 wraps")
            }
            false => self.part_of(self.exposed()).remote(),
        }
    }

    /// Returns a part of this range, which shares its memory and its key.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `range` does not lie within this range.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len).during("slice a region")?;
        Ok(self.part(range.start, range.len()))
    }

    /// Ends peers' access to the whole region, for every clone and slice. You can still use the memory
    /// locally.
    ///
    /// On software providers, a peer's transfer that has already begun still runs to its end, and
    /// [`revoke_and_wait`](Self::revoke_and_wait) waits for that. This method does nothing to the memory of a
    /// halo or a window, so drop the halo or window instead.
    pub fn revoke(&self) {
        if !self.hides_key {
            self.exposed().revoke();
        }
    }

    /// Revokes the region immediately, and returns a future that finishes once no peer's transfer can access
    /// the memory any more.
    ///
    /// A peer that is frozen in the middle of a transfer can delay the future until its connection closes.
    ///
    /// # Errors
    ///
    /// Returns [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if the memory belongs to a halo or a
    /// window, or this is a handle from [`without_key`](Self::without_key).
    ///
    /// # Cancel safety
    ///
    /// The region stays revoked if the future is dropped.
    pub fn revoke_and_wait(&self) -> impl Future<Output = Result<()>> + Send + Sync + use<> {
        let revoked = (!self.hides_key).then(|| self.exposed().revoke_and_wait());
        let refusal = || {
            Error::new(
                ErrorKind::PermissionDenied,
                "the memory belongs to a halo or a window",
            )
        };
        async move {
            revoked.ok_or_else(refusal)?.await;
            Ok(())
        }
    }

    /// Revokes the region, and lets its memory be freed as soon as the last clone is dropped.
    ///
    /// This is for protocols that know when their peers have finished. Without it, device memory that peers
    /// could access on the direct path may stay allocated until the endpoints that are open have closed.
    ///
    /// # Safety
    ///
    /// No peer's read, write or atomic operation on any part of the region may be in progress.
    pub unsafe fn release(&self) {
        // SAFETY: passed on from the caller.
        unsafe { self.exposed().release() };
    }

    /// Waits for the kernels that have been launched so far, and then makes the contents of this range
    /// visible to peers.
    ///
    /// On the staged path, this copies the range from the device to the mirror. That overwrites anything that
    /// peers have written and that you have not yet [collected](Self::collect).
    ///
    /// # Errors
    ///
    /// Fails if a kernel or the copy fails.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a copy that has already begun continues, and it can overwrite later changes
    /// to the range.
    pub async fn publish(&self) -> Result<()> {
        let kernels = self.device().kernels();
        (self.reconcile(kernels, Direction::Outgoing).await).during("publish")
    }

    /// Makes what peers have written to this range visible to the kernels that you launch afterwards.
    ///
    /// On the staged path, this waits for the kernels that have been launched so far, and then copies the
    /// range from the mirror to the device. That overwrites anything that kernels have written and that you
    /// have not yet [published](Self::publish).
    ///
    /// # Errors
    ///
    /// Fails if a kernel or the copy fails.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a copy that has already begun continues, and it can overwrite later changes
    /// to the range.
    pub async fn collect(&self) -> Result<()> {
        let kernels = (self.path() == Path::Staged).then(|| self.device().kernels());
        (self.reconcile(kernels.flatten(), Direction::Incoming).await).during("collect")
    }

    /// Waits for the kernels that have been launched so far, and then returns a copy of this range in host
    /// memory.
    ///
    /// The data passes through the mirror. On the staged path, this therefore overwrites anything that peers
    /// have written and that you have not yet [collected](Self::collect).
    ///
    /// # Errors
    ///
    /// Fails if a kernel or the copy fails.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a copy to the mirror that has already begun continues.
    pub fn download(&self) -> impl Future<Output = Result<Vec<u8>>> + Send + use<> {
        let (region, kernels) = (self.clone(), self.device().kernels());
        let copy = async move {
            if let Some(kernels) = kernels {
                kernels.await?;
            }
            region.start_copy(Direction::Outgoing).await?;
            Ok(region.mirror()?.to_vec())
        };
        async { copy.await.during("download") }
    }

    /// Waits for the kernels that have been launched so far, and then copies `bytes` to the start of this
    /// range. The data passes through the mirror.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `bytes` is longer than this range. It also
    /// fails if a kernel or the copy fails.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a copy that has already begun continues.
    pub async fn upload(&self, bytes: &[u8]) -> Result<()> {
        let copy = async {
            let part = self.slice(..bytes.len())?;
            if let Some(kernels) = self.device().kernels() {
                kernels.await?;
            }
            part.mirror()?.copy_from(0, bytes)?;
            part.start_copy(Direction::Incoming).await
        };
        copy.await.during("upload")
    }

    pub(crate) async fn reconcile(
        &self,
        kernels: Option<Work>,
        direction: Direction,
    ) -> Result<()> {
        if let Some(kernels) = kernels {
            kernels.await?;
        }
        match self.path() {
            Path::Direct => Ok(()),
            Path::Staged => self.start_copy(direction).await,
        }
    }

    /// Starts to copy this range to its mirror, or for `Incoming` from it.
    pub(crate) fn start_copy(&self, direction: Direction) -> Copying {
        let work = match self.mirror() {
            Ok(_) if self.is_empty() => Box::pin(std::future::ready(Ok(()))),
            Ok(mirror) => {
                let (host, device) = (mirror.as_ptr(), self.device());
                // SAFETY: both ranges are in bounds, and `Copying` keeps them alive (rule 1). No slice
                // of the mirror exists (rule 6).
                unsafe {
                    match direction {
                        Direction::Outgoing => device.download(self.address(), host, self.len),
                        Direction::Incoming => device.upload(host, self.address(), self.len),
                    }
                }
            }
            Err(error) => failed(error),
        };
        Copying::new(work, self.clone())
    }

    /// The device's own memory, if `endpoint` can be given that.
    pub(crate) fn direct_at(&self, endpoint: &EndpointHandle) -> Option<Memory> {
        let direct = self.whole.direct.as_ref()?;
        (direct.is_registered_at(endpoint)).then(|| self.part_of(direct).contents().direct())
    }

    /// This range of the mirror, which stays alive as long as `self`.
    pub(crate) fn mirrored(&self) -> Result<Memory> {
        Ok(self.mirror()?.contents().mirrored())
    }

    /// At most `len` bytes from `offset`.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self {
            whole: Arc::clone(&self.whole),
            offset: self.offset + offset,
            len: len.min(self.len - offset),
            hides_key: self.hides_key,
        }
    }

    /// Returns a handle to the same memory that does not reveal its key in [`remote`](Self::remote), and
    /// cannot [`revoke`](Self::revoke) it.
    ///
    /// A protocol gives such a handle to code that may use the memory, but must not give other peers access
    /// to it.
    #[must_use]
    pub fn without_key(mut self) -> Self {
        self.hides_key = true;
        self
    }

    /// Whether `next` is of the same registration, and begins where this ends.
    #[cfg(feature = "cuda")]
    pub(crate) fn join(&self, next: &Self) -> Option<Self> {
        let adjoins =
            Arc::ptr_eq(&self.whole, &next.whole) && self.offset + self.len == next.offset;
        adjoins.then(|| Self {
            len: self.len + next.len,
            ..self.clone()
        })
    }

    pub(crate) fn device(&self) -> &dyn Device {
        &*self.whole.memory.device
    }

    fn mirror(&self) -> Result<Region> {
        let Whole {
            shared,
            memory,
            mirror,
            ..
        } = &*self.whole;
        let mirror = match mirror.get() {
            Some(mirror) => mirror,
            None => {
                let new = Mirror::new(shared, None, self.device(), memory.len, Access::empty())?;
                mirror.get_or_init(|| new)
            }
        };
        Ok(self.part_of(&mirror.region))
    }

    fn exposed(&self) -> &Region {
        let mirror = || Some(&self.whole.mirror.get()?.region);
        (self.whole.direct.as_ref().or_else(mirror)).expect("it is registered on one path")
    }

    fn part_of(&self, whole: &Region) -> Region {
        (whole.slice(self.offset..self.offset + self.len)).expect("a slice lies within its region")
    }
}

impl Source for DeviceRegion {}
impl Target for DeviceRegion {}

// SAFETY: it offers no memory itself, and keeps alive all that its own methods give.
unsafe impl Part for DeviceRegion {
    fn contents(&self) -> Memory {
        Memory::on_device(self.len)
    }

    fn room(&mut self) -> Result<Memory> {
        Ok(self.contents())
    }

    fn device_range(&mut self, _: Direction, has_condition: bool) -> Option<(Self, Option<Work>)> {
        let kernels = (!has_condition).then(|| self.device().kernels());
        Some((self.clone(), kernels.flatten()))
    }
}

impl fmt::Debug for DeviceRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceRegion")
            .field("len", &self.len)
            .field("path", &self.path())
            .field("access", &self.remote().access())
            .finish_non_exhaustive()
    }
}
