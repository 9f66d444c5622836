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

/// Registered device memory, or a range of it: the counterpart of a [`Region`].
///
/// Clones and [slices](Self::slice) share the memory, and keep it alive. Each is a [`Source`] and a
/// [`Target`]. A transfer first waits for the [kernels](Device::kernels) launched before it started,
/// unless it is given [another condition](crate::Transfer::after). When it ends, its bytes are on the
/// device.
///
/// On the staged path, **peers read and write the mirror, not the device.** Call
/// [`publish`](Self::publish) before they read and [`collect`](Self::collect) after they have written,
/// and the same code is right on both paths.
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
        let exports = provider.is_hardware() && provider.library_version() >= (1, 20);
        let dma_buf = exports.then(|| device.dma_buf(memory.address, memory.len));
        match dma_buf.flatten() {
            Some(dma_buf) => attempt(Some(dma_buf)).or_else(|_| attempt(None)),
            None => attempt(None),
        }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes, which only a slice can.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of its first byte on the device, for kernels.
    pub fn address(&self) -> u64 {
        self.whole.memory.address + self.offset as u64
    }

    /// The path that registering chose. The reason for staging is logged at the debug level.
    pub fn path(&self) -> Path {
        match self.whole.direct {
            Some(_) => Path::Direct,
            None => Path::Staged,
        }
    }

    /// The handle that lets a peer reach this range. For the memory of a halo or a window, it has no key
    /// and grants no access.
    pub fn remote(&self) -> RemoteRegion {
        match self.hides_key {
            true => {
                RemoteRegion::new(0, 0, self.len, Access::empty()).expect("no range from 0 wraps")
            }
            false => self.part_of(self.exposed()).remote(),
        }
    }

    /// Part of this range, sharing its memory and its key.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `range` does not lie within it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len).during("slice a region")?;
        Ok(self.part(range.start, range.len()))
    }

    /// Ends peers' access to the whole region; see [`Region::revoke`]. It does nothing to the memory of a
    /// halo or a window; drop that instead.
    pub fn revoke(&self) {
        if !self.hides_key {
            self.exposed().revoke();
        }
    }

    /// Like [`Region::release`]. On the direct path, exposed memory may else be quarantined, still
    /// allocated, until the endpoints that are open have closed.
    ///
    /// # Safety
    ///
    /// As for [`Region::release`].
    pub unsafe fn release(&self) {
        // SAFETY: passed on from the caller.
        unsafe { self.exposed().release() };
    }

    /// Waits for the kernels launched so far, and then lets peers see what this range holds.
    ///
    /// On the staged path that overwrites what peers have written and was not yet collected.
    ///
    /// # Errors
    ///
    /// Fails if a kernel or the copy does.
    ///
    /// # Cancel safety
    ///
    /// A copy that has begun goes on if the future is dropped, and can undo later changes to the range.
    pub async fn publish(&self) -> Result<()> {
        let kernels = self.device().kernels();
        (self.reconcile(kernels, Direction::Outgoing).await).during("publish")
    }

    /// Lets kernels launched from now on see what peers have written to this range.
    ///
    /// On the staged path that overwrites what kernels have written and was not yet published.
    ///
    /// # Errors
    ///
    /// Fails if a kernel or the copy does.
    ///
    /// # Cancel safety
    ///
    /// As for [`publish`](Self::publish).
    pub async fn collect(&self) -> Result<()> {
        let kernels = (self.path() == Path::Staged).then(|| self.device().kernels());
        (self.reconcile(kernels.flatten(), Direction::Incoming).await).during("collect")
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

    /// The same memory, as a handle that neither shows its key in [`remote`](Self::remote) nor can
    /// [`revoke`](Self::revoke) it. A protocol gives this to code that must not let other peers in.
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
