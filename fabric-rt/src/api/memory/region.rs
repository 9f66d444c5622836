//! Registered memory that peers may be given access to.

use std::ops::RangeBounds;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, slice};

use fabric_sys as sys;

use crate::api::memory::{Access, Part, RegionMemory, RemoteRegion, Source, Target, within};
use crate::api::{Domain, EndpointHandle, EndpointIdentity};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fork::unblock;
use crate::mem::{Backing, Hmem, Memory, Registrar, Span};
use crate::provider::Annotate;
use crate::runtime::{Pace, Registration, Shared};

/// Registered memory, or a range of it, that peers can reach through a [`RemoteRegion`].
///
/// A peer may write at any moment, so safe code gets copies and atomics, never a slice. Clones and
/// [slices](Self::slice) share the memory. Each is also a [`Source`] and a [`Target`] that needs no
/// copy, so several ranges of one region can be in flight at once.
///
/// Access ends when the last of them is dropped, or on [`revoke`](Self::revoke). That is safe while
/// a peer is still reading or writing: the memory is not reused until the peer has finished. On tcp and
/// verbs it is then freed. Other providers do not show when that is; see [`RegionMemory`].
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let domain = fabric_async::Domain::builder().address([127, 0, 0, 1]).build()?;
/// use fabric_async::Access;
///
/// let region = domain.register(4096, Access::READ_WRITE).await?;
/// region.copy_from(100, b"hello")?;
/// let part = region.slice(100..105)?;
/// assert_eq!(part.to_vec(), b"hello");
/// // This is what a peer needs to reach those bytes.
/// assert_eq!(part.remote().len(), 5);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Region {
    whole: Arc<Whole>,
    offset: usize,
    len: usize,
}

struct Whole {
    shared: Arc<Shared>,
    span: Span,
    writable: bool,
    remote: RemoteRegion,
    /// Kept apart from the exposure, so that transfers from and to the region outlive `revoke`.
    local: Option<Registration>,
    exposure: Mutex<Option<Registration>>,
    /// Set where the provider ties a region to one endpoint.
    tied_to: Option<EndpointIdentity>,
    backing: Option<Backing>,
    /// A protocol's acknowledgement has shown that no peer is touching the memory.
    is_released: AtomicBool,
    /// A dma-buf stays open for as long as it is registered.
    _hmem: Option<Hmem>,
}

impl Region {
    /// `endpoint` is needed only where the provider ties regions to endpoints.
    pub(crate) async fn create(
        domain: &Domain,
        endpoint: Option<&EndpointHandle>,
        memory: RegionMemory,
        access: Access,
    ) -> Result<Self> {
        let (shared, endpoint) = (Arc::clone(domain.shared()), endpoint.cloned());
        let len = memory.len();
        let register = move || Self::register(&shared, endpoint.as_ref(), memory, access);
        let region = match domain.shared().is_slow(len) {
            true => unblock(register).await.and_then(|region| region),
            false => register(),
        };
        region.during("register").on(domain.provider())
    }

    pub(crate) fn register(
        shared: &Arc<Shared>,
        endpoint: Option<&EndpointHandle>,
        mut memory: RegionMemory,
        access: Access,
    ) -> Result<Self> {
        let hmem = memory.take_hmem();
        let (span, writable, backing) = memory.obtain()?;
        if access.contains(Access::WRITE) && !writable {
            return Err(read_only());
        }
        let register = |flags| {
            // SAFETY: `backing` outlives the registrations, here and in `Whole`, whose `drop` holds
            // it back (rule 2). Until this call succeeds, no peer has the key.
            unsafe {
                Registration::new(
                    shared,
                    (span, hmem.as_ref()),
                    flags,
                    endpoint.map(EndpointHandle::id),
                )
            }
        };
        let local_flags = match writable {
            true => Registration::AS_EITHER,
            false => Registration::AS_SOURCE,
        };
        let local = shared.provider.registers_buffers_once() || hmem.is_some();
        let local = local.then(|| register(local_flags)).transpose()?;

        let flag_for = |right, flag| if access.contains(right) { flag } else { 0 };
        let remote_flags = flag_for(Access::READ, sys::FI_REMOTE_READ)
            | flag_for(Access::WRITE, sys::FI_REMOTE_WRITE);
        let exposure = (remote_flags != 0)
            .then(|| register(remote_flags))
            .transpose()?;

        let real_address = span.start.addr() as u64;
        let is_virtual = shared.provider.demands(sys::FI_MR_VIRT_ADDR);
        let address = if is_virtual { real_address } else { 0 };
        let key = exposure.as_ref().map_or(0, Registration::key);
        let tied_to = endpoint.filter(|_| shared.provider.demands(sys::FI_MR_ENDPOINT));
        let whole = Whole {
            shared: Arc::clone(shared),
            span,
            writable,
            remote: RemoteRegion::located(key, address, span.len, access, real_address)?,
            local,
            exposure: Mutex::new(exposure),
            tied_to: tied_to.map(EndpointHandle::identity),
            backing: Some(backing),
            is_released: AtomicBool::new(false),
            _hmem: hmem,
        };
        Ok(Self {
            whole: Arc::new(whole),
            offset: 0,
            len: span.len,
        })
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes, which only a slice can.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The handle that lets a peer reach this range.
    pub fn remote(&self) -> RemoteRegion {
        let range = self.offset..self.offset + self.len;
        (self.whole.remote.slice(range)).expect("a slice lies within its region")
    }

    /// Part of this range, sharing its memory and its key.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `range` does not lie within it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len).during("slice a region")?;
        Ok(Self {
            whole: Arc::clone(&self.whole),
            offset: self.offset + range.start,
            len: range.len(),
        })
    }

    /// Ends peers' access to the whole region, for every clone and slice. The memory stays usable
    /// here. On software providers, a transfer that has already begun still runs to its end.
    pub fn revoke(&self) {
        let exposure = self.whole.exposure().take();
        drop(exposure);
    }

    /// Like [`revoke`](Self::revoke), and lets the memory go with the last clone rather than be held
    /// back, for protocols that know when their peers are done.
    ///
    /// # Safety
    ///
    /// No peer's read, write or atomic on any part of the region may be under way.
    pub unsafe fn release(&self) {
        if let Some(exposure) = &mut *self.whole.exposure() {
            exposure.is_at_risk = false;
        }
        self.revoke();
        self.whole.is_released.store(true, Ordering::Relaxed);
    }

    /// Fills `bytes` with a copy of what starts at `offset`. What a peer writes meanwhile may be
    /// seen in part.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if that range does not lie within this one.
    pub fn copy_to(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let source = self
            .part(offset, bytes.len())
            .during("copy from a region")?;
        // SAFETY: the source is in bounds, and `bytes` is ours; the copy tolerates peers (rule 6).
        unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()).copy_from(source) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` into the region, starting at `offset`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if that range does not lie within this one, and
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) if the memory is read-only.
    pub fn copy_from(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = self.writable_part(offset, bytes.len());
        let target = target.during("copy into a region")?;
        fence(Ordering::Release);
        // SAFETY: the target is in bounds and writable, and safe code has no slice of it (rule 6).
        unsafe { target.copy_from(Memory::of(bytes).bare()) };
        Ok(())
    }

    /// A copy of the whole range.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        (self.copy_to(0, &mut bytes)).expect("the copy is as long as the region");
        bytes
    }

    /// The eight bytes at `offset`, as an atomic.
    ///
    /// Loads and stores are whole. libfabric does not promise that a peer's atomics and this host's
    /// exclude each other, so let one side do all the updating.
    ///
    /// # Errors
    ///
    /// As for [`copy_from`](Self::copy_from), and if the address is not a multiple of eight.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        let word = self.writable_part(offset, 8).during("atomic_u64")?;
        let word = word.start.cast::<AtomicU64>();
        if !word.is_aligned() {
            let cause = format!("offset {offset} is not aligned to 8 bytes");
            return Err(Error::invalid(cause).during("atomic_u64"));
        }
        // SAFETY: it is aligned, in bounds and alive. Safe code has no other kind of reference to it
        // (rule 6), and two of these either coincide or are disjoint.
        Ok(unsafe { &*word })
    }

    /// Waits until the [`atomic_u64`](Self::atomic_u64) at `offset` is at least `threshold`, and gives
    /// its value. Nothing announces a peer's atomic, so the domain polls meanwhile.
    ///
    /// # Errors
    ///
    /// As for [`atomic_u64`](Self::atomic_u64), and [`Closed`](ErrorKind::Closed) if the domain was
    /// shut down.
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so dropping it loses nothing.
    pub async fn wait_u64(&self, offset: usize, threshold: u64) -> Result<u64> {
        let word = self.atomic_u64(offset)?;
        let make_test = || {
            let region = self.clone();
            let is_reached = move |word: &AtomicU64| word.load(Ordering::Acquire) >= threshold;
            move || region.atomic_u64(offset).is_ok_and(is_reached)
        };
        let shared = &self.whole.shared;
        let waited = shared.until(Pace::Eager, |reactor, ticket| {
            match word.load(Ordering::Acquire) {
                value if value >= threshold => Some(Ok(value)),
                _ => reactor.words.watch(&mut reactor.core, make_test, ticket),
            }
        });
        waited.await.during("wait_u64").on(&shared.provider)
    }

    /// The address of the first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.span().start
    }

    /// Lends the range as a plain slice, for protocols that know when nobody else is using it.
    ///
    /// # Safety
    ///
    /// The memory must not be read-only. While the slice lives, nothing else may touch the range: no
    /// peer, no transfer, and no clone or slice of this region.
    pub unsafe fn lend(&mut self) -> &mut [u8] {
        // SAFETY: the range is alive and initialised, and the caller keeps all others out (rule 6).
        unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }

    pub(crate) fn is_exposed_at(&self, endpoint: &EndpointHandle) -> bool {
        self.is_registered_at(endpoint) && self.whole.exposure().is_some()
    }

    pub(crate) fn is_registered_at(&self, endpoint: &EndpointHandle) -> bool {
        let whole = &*self.whole;
        Arc::ptr_eq(&whole.shared, endpoint.shared())
            && whole.tied_to.as_ref().is_none_or(|own| endpoint.is(own))
    }

    fn span(&self) -> Span {
        self.whole.span.part(self.offset, self.len)
    }

    fn part(&self, offset: usize, len: usize) -> Result<Span> {
        within(offset..offset.saturating_add(len), self.len)?;
        Ok(self.span().part(offset, len))
    }

    fn writable_part(&self, offset: usize, len: usize) -> Result<Span> {
        match self.whole.writable {
            true => self.part(offset, len),
            false => Err(read_only()),
        }
    }
}

fn read_only() -> Error {
    Error::new(ErrorKind::PermissionDenied, "the memory is read-only")
}

impl Source for Region {}
impl Target for Region {}

// SAFETY: the value keeps the memory alive, and safe code has no slice of it to alias (rule 6).
unsafe impl Part for Region {
    fn contents(&self) -> Memory {
        let binding = self.whole.local.as_ref().map(Registration::binding);
        Memory::new(self.as_ptr(), self.len).bound(binding)
    }

    fn room(&mut self) -> Result<Memory> {
        self.writable_part(0, self.len).map(|_| self.contents())
    }
}

impl Whole {
    fn exposure(&self) -> MutexGuard<'_, Option<Registration>> {
        self.exposure.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Whole {
    fn drop(&mut self) {
        self.local = None;
        *self.exposure() = None;
        let at_risk = !self.remote.access().is_empty()
            && !*self.is_released.get_mut()
            && !self.shared.provider.quirks.region_close_lets_go;
        let backing = self.backing.take().filter(|_| at_risk);
        let key = self.remote.key();
        if let Some(backing) = backing.and_then(|all| {
            self.shared.with(|reactor| {
                reactor
                    .registrations
                    .quarantine_while_in_use(&mut reactor.core, key, all)
            })
        }) {
            if let Backing::Ours(mapping) = &backing {
                // SAFETY: every reference borrowed from a `Region`, and the last one is gone.
                unsafe { mapping.discard_pages() };
            }
            self.shared
                .with(|reactor| reactor.registrations.quarantine(&mut reactor.core, backing));
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("len", &self.len)
            .field("access", &self.whole.remote.access())
            .finish_non_exhaustive()
    }
}
