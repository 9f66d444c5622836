//! Registered memory that peers may be given access to.

use std::ops::RangeBounds;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, slice};

use fabric_sys as sys;

use crate::api::memory::{Access, Part, RegionMemory, RemoteRegion, Source, Target, within};
use crate::api::{Domain, EndpointHandle, EndpointIdentity};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fork::is_forked_child;
use crate::base::fork::unblock;
use crate::mem::{Backing, Hmem, Memory, Registrar, Span};
use crate::provider::Annotate;
use crate::reactor::Reactor;
use crate::runtime::{Pace, Registration, Shared, postpone_wakes};

/// A memory region, or a range of one, that peers can read or write.
///
/// You get a region from [`Domain::register`], or from the `register` method of a connection or an endpoint.
/// Give its [`remote`](Self::remote) handle to the peers that should access it.
///
/// A peer may write at any moment, so safe code accesses the memory through copies and atomics, never through
/// a slice. Clones and [slices](Self::slice) of a region share its memory. Each of them is also a [`Source`]
/// and a [`Target`], so it can be the local buffer of a transfer without a copy, and several ranges of one
/// region can be in flight at once.
///
/// Peers lose access when you drop the last clone or slice, or call [`revoke`](Self::revoke). Both are safe
/// while a peer is still reading or writing, because the library does not free the memory until no peer can
/// touch it. [`Revocation`] describes when that is on each provider.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, target) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(target.address())?;
/// use fabric_async::Access;
///
/// let region = target.register(4096, Access::READ).await?;
/// region.copy_from(100, b"hello")?;
///
/// // A real program would send this handle to the other process.
/// let remote = region.slice(100..105)?.remote();
/// assert_eq!(peer.read(Vec::with_capacity(5), remote).await?, b"hello");
/// # Ok(()) }
/// ```
#[doc(alias = "fid_mr")]
#[derive(Clone)]
pub struct Region {
    whole: Arc<Whole>,
    offset: usize,
    len: usize,
}

/// What must happen before no peer can touch a revoked or dropped [`Region`] any more.
///
/// It depends on the provider, and [`Domain::revocation`] returns it. Until then the library keeps the memory
/// of a dropped region allocated, and [`Region::revoke_and_wait`] keeps waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Revocation {
    /// Access ends as soon as the region is revoked. This is the case on local and verbs.
    Immediate,
    /// The transfers that had already begun must finish, or their connections must close. This is the case on
    /// tcp.
    AfterTransfers,
    /// Every endpoint that was open at the time must close, because the provider does not report when a peer
    /// has finished. On such a provider, reuse regions instead of registering a new one for each transfer.
    AfterEndpoints,
}

impl Domain {
    /// Returns what must happen on this domain before no peer can touch a revoked or dropped region.
    ///
    /// Ask once the domain has an endpoint. Before that, tcp gives the most cautious answer.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Endpoint, Revocation};
    ///
    /// let endpoint = Endpoint::builder().provider("local").open().await?;
    /// assert_eq!(endpoint.domain().revocation(), Revocation::Immediate);
    /// # Ok(()) }
    /// ```
    pub fn revocation(&self) -> Revocation {
        if self.provider().quirks.region_close_lets_go {
            Revocation::Immediate
        } else if self.shared().lock().core.workarounds.follows_keys() {
            Revocation::AfterTransfers
        } else {
            Revocation::AfterEndpoints
        }
    }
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

    /// Returns the length of this range in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether this range has no bytes. Only a slice can be empty, because a whole region cannot.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the handle that a peer needs to read or write this range.
    ///
    /// The handle of a slice has the same key as the whole region. A peer that has it must therefore be
    /// trusted with all of the region.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// use fabric_async::{Access, RemoteRegion};
    ///
    /// // The target sends the handle in a message.
    /// let region = target.register(b"published".to_vec(), Access::READ).await?;
    /// target.insert(sender.address())?.send(region.remote().to_bytes()).await?;
    ///
    /// // The other side decodes it, and reads the region.
    /// let remote = RemoteRegion::from_bytes(&sender.recv().await?.unwrap())?;
    /// assert_eq!(peer.read(Vec::with_capacity(remote.len()), remote).await?, b"published");
    /// # Ok(()) }
    /// ```
    #[doc(alias = "fi_mr_key")]
    pub fn remote(&self) -> RemoteRegion {
        let range = self.offset..self.offset + self.len;
        (self.whole.remote.slice(range)).expect("a slice lies within its region")
    }

    /// Returns a part of this range, which shares its memory and its key. `range` is relative to the start of
    /// this range.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::Access;
    ///
    /// let region = sender.register(b"hello, world".to_vec(), Access::empty()).await?;
    /// // A slice can be the buffer of a transfer.
    /// peer.send(region.slice(7..)?).await?;
    /// assert_eq!(receiver.recv().await?.unwrap(), "world");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `range` is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len).during("slice a region")?;
        Ok(Self {
            whole: Arc::clone(&self.whole),
            offset: self.offset + range.start,
            len: range.len(),
        })
    }

    /// Ends peers' access to the whole region, including all its clones and slices.
    ///
    /// You can still use the memory locally, also as the buffer of a transfer. On some providers, such as
    /// tcp, a peer's transfer that has already begun runs to its end. Use
    /// [`revoke_and_wait`](Self::revoke_and_wait) to wait for that.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// peer.write("hello", remote).await?;
    /// region.revoke();
    ///
    /// assert!(peer.write("again", remote).await.is_err());
    /// assert_eq!(region.slice(..5)?.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    pub fn revoke(&self) {
        // It closes under the mutex, so that a second caller cannot return before that. A child may have
        // inherited the mutex locked.
        if !is_forked_child() {
            let _postponed = postpone_wakes();
            *self.whole.exposure() = None;
        }
    }

    /// [Revokes](Self::revoke) the region at once, and returns a future that completes when no peer's
    /// transfer can touch the memory any more.
    ///
    /// The domain's [`Revocation`] says what the future waits for. A peer that has frozen during a transfer
    /// can delay it until that peer's connection closes.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// peer.write("hello", remote).await?;
    /// region.revoke_and_wait().await;
    ///
    /// // No peer can change the memory now.
    /// assert_eq!(region.slice(..5)?.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// The region stays revoked if the future is dropped, even if it was never polled.
    pub fn revoke_and_wait(&self) -> impl Future<Output = ()> + Send + Sync + use<> {
        self.revoke();
        let Whole { shared, remote, .. } = &*self.whole;
        let (sender, released) = tokio::sync::oneshot::channel::<()>();
        if !remote.access().is_empty() && !shared.provider.quirks.region_close_lets_go {
            let marker = Backing::Foreign {
                len: 0,
                _owner: Box::new(sender),
            };
            shared.with(
                |Reactor {
                     registrations,
                     core,
                     ..
                 }| {
                    if let Some(marker) =
                        registrations.quarantine_while_in_use(core, remote.key(), marker)
                    {
                        registrations.quarantine(core, marker);
                    }
                },
            );
        }
        async { _ = released.await }
    }

    /// [Revokes](Self::revoke) the region, and declares that no peer is using it.
    ///
    /// The memory is then freed as soon as the last clone is dropped, whatever the domain's [`Revocation`].
    /// Use this in a protocol whose acknowledgements show that the peers have finished.
    ///
    /// # Safety
    ///
    /// No peer's read, write or atomic operation on any part of the region may be in progress.
    pub unsafe fn release(&self) {
        if let Some(exposure) = &mut *self.whole.exposure() {
            exposure.is_at_risk = false;
        }
        self.revoke();
        self.whole.is_released.store(true, Ordering::Relaxed);
    }

    /// Copies bytes out of the region, starting at `offset`, until `bytes` is full.
    ///
    /// If a peer writes during the copy, the result may contain only part of that write.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let endpoint = local.open().await?;
    /// # let domain = endpoint.domain();
    /// use fabric_async::Access;
    ///
    /// let region = domain.register(b"hello, world".to_vec(), Access::READ).await?;
    /// let mut word = [0; 5];
    /// region.copy_to(7, &mut word)?;
    /// assert_eq!(&word, b"world");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `offset + bytes.len()` exceeds the length of this
    /// range.
    pub fn copy_to(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let source = self
            .part(offset, bytes.len())
            .during("copy from a region")?;
        // SAFETY: the source is in bounds, and `bytes` is ours; the copy tolerates peers (rule 6).
        unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()).copy_from(source) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` into the region, starting at `offset`. The region's [`Access`] restricts only peers, so
    /// this also works on a region that they may not write.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let endpoint = local.open().await?;
    /// # let domain = endpoint.domain();
    /// use fabric_async::Access;
    ///
    /// let region = domain.register(4, Access::READ).await?;
    /// region.copy_from(1, &[7, 8])?;
    /// assert_eq!(region.to_vec(), [0, 7, 8, 0]);
    /// assert!(region.copy_from(3, &[7, 8]).is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `offset + bytes.len()` exceeds the length of this
    /// range, and [`PermissionDenied`](ErrorKind::PermissionDenied) if the memory is
    /// [read-only](crate::ForeignMemory::read_only).
    pub fn copy_from(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = self.writable_part(offset, bytes.len());
        let target = target.during("copy into a region")?;
        fence(Ordering::Release);
        // SAFETY: the target is in bounds and writable, and safe code has no slice of it (rule 6).
        unsafe { target.copy_from(Memory::of(bytes).bare()) };
        Ok(())
    }

    /// Copies the whole range into a new vector. If a peer writes during the copy, the result may contain
    /// only part of that write.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        (self.copy_to(0, &mut bytes)).expect("the copy is as long as the region");
        bytes
    }

    /// Borrows the eight bytes at `offset` as an [`AtomicU64`].
    ///
    /// Loads and stores are never torn. However, libfabric does not promise that a peer's atomic operations
    /// are atomic with respect to this host's own, so let only one side update the word.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// use std::sync::atomic::Ordering;
    ///
    /// peer.atomic::<u64>(remote).fetch_add(5).await?;
    /// assert_eq!(region.atomic_u64(0)?.load(Ordering::Acquire), 5);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if the eight bytes are out of bounds or their
    /// address is not a multiple of eight, and [`PermissionDenied`](ErrorKind::PermissionDenied) if the
    /// memory is read-only.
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

    /// Waits until the [word](Self::atomic_u64) at `offset` is at least `threshold`, and returns its value.
    ///
    /// Providers do not signal a peer's atomic operation, so the domain polls the word while a task is
    /// waiting. The wait has no time limit.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// let finished = peer.atomic::<u64>(remote);
    /// let workers = async {
    ///     finished.fetch_add(1).await?;
    ///     finished.fetch_add(1).await
    /// };
    /// let (value, _) = tokio::try_join!(region.wait_u64(0, 2), workers)?;
    /// assert_eq!(value, 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if the word is out of bounds or its address is not a
    /// multiple of eight, [`PermissionDenied`](ErrorKind::PermissionDenied) if the memory is read-only, and
    /// [`Closed`](ErrorKind::Closed) if the domain has been shut down.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because it does not change the word.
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

    /// Returns a pointer to the first byte of this range. It is valid while any clone or slice of the region
    /// exists, but peers and transfers may be accessing the memory at the same time.
    pub fn as_ptr(&self) -> *mut u8 {
        self.span().start
    }

    /// Borrows the range as a plain slice. Use this in a protocol that knows when nothing else is accessing
    /// the memory.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let endpoint = local.open().await?;
    /// # let domain = endpoint.domain();
    /// use fabric_async::Access;
    ///
    /// let mut region = domain.register(4, Access::READ).await?;
    /// // SAFETY: the memory is writable, no peer has the key yet, and the region has no clones.
    /// let bytes = unsafe { region.lend() };
    /// bytes.fill(7);
    /// assert_eq!(region.to_vec(), [7; 4]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    ///
    /// The memory must not be read-only. While the slice exists, no peer, no transfer and no clone or slice
    /// of this region may access the range.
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
