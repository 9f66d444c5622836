//! A domain: one provider on one interface, with its reactor and its thread.

mod builder;
mod defaults;

use std::fmt;
use std::sync::Arc;

use fabric_sys as sys;

pub use self::builder::DomainBuilder;
pub use self::defaults::{candidates, default_domain};
use crate::api::memory::{Access, Registrable, Site};
use crate::api::{Arrivals, Assist, CancelScope, Counter, Immediate};
use crate::base::error::{Error, Result};
use crate::mem::{Buffer, Pool};
use crate::provider::{Annotate, Provider};
use crate::reactor::{Holder, Metrics, Reactor, Ticket};
use crate::runtime::{JoinHandle, Pace};
use crate::runtime::{Shared, registry};

/// One provider on one interface, with a thread that keeps it going and runs tasks.
///
/// Listeners, connections and endpoints that name no domain share one that is opened on demand. Make
/// your own to choose the provider or the policy, or to have several.
///
/// This is a handle, and cheap to clone. Endpoints and join handles hold one too. When the last is
/// dropped, the domain [shuts down](Self::shutdown) in the background.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Domain, Policy};
///
/// let builder = Domain::builder().provider("tcp").address([127, 0, 0, 1]);
/// let domain = builder.policy(Policy::Sleeping).thread_name("network").build()?;
/// let task = domain.spawn(async { std::thread::current() });
/// assert_eq!(task.await?.name(), Some("network"));
/// domain.shutdown().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Domain(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    tokio: tokio::runtime::Handle,
    /// For a handle that came from a link or a group: its scope, and the handle that owns the domain.
    scoped: Option<(CancelScope, Domain)>,
}

/// libfabric's own objects behind a [`Domain`]; see [`Domain::with_raw`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawDomain {
    /// The fabric.
    pub fabric: *mut sys::fid_fabric,
    /// The domain.
    pub domain: *mut sys::fid_domain,
    /// What both were opened with.
    pub info: *const sys::fi_info,
}

/// A snapshot of each domain of this process that is running, oldest first. That includes those which
/// the library opened for itself.
///
/// ```
/// // Prometheus's text format.
/// for domain in fabric_async::metrics() {
///     let (id, provider) = (domain.domain_id(), domain.provider().name());
///     for metric in domain.iter() {
///         let (name, value) = (metric.name(), metric.value());
///         println!(r#"fabric_{name}{{domain="{id}",provider="{provider}"}} {value}"#);
///     }
/// }
/// ```
pub fn metrics() -> Vec<Metrics> {
    let mut domains = registry::all();
    domains.retain(|shared| !shared.tasks.is_stopping());
    domains.iter().map(|shared| shared.metrics()).collect()
}

impl Domain {
    /// Opens a domain with the default settings; see [`DomainBuilder::build`].
    ///
    /// # Errors
    ///
    /// Fails if libfabric is missing, or has no usable provider.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts to configure a domain.
    pub fn builder() -> DomainBuilder {
        DomainBuilder::default()
    }

    /// The provider, with what it granted to this domain.
    pub fn provider(&self) -> &Provider {
        &self.shared().provider
    }

    /// What the domain has done so far, and what it holds now. [`metrics`](crate::metrics) gives that for
    /// every domain.
    pub fn metrics(&self) -> Metrics {
        self.shared().metrics()
    }

    /// Runs a task on the domain's thread, where it meets its completions without a change of thread.
    ///
    /// `tokio::net`, `tokio::time` and `tokio::spawn` work inside it. They use the runtime in which the
    /// domain was built if that is multi-threaded, and else a small one that the library keeps. A task
    /// that blocks holds up the whole domain.
    pub fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future + Send + 'static,
        F::Output: Send,
    {
        self.shared().tasks.spawn(future).keeping(self.0.clone())
    }

    /// Like [`spawn`](Self::spawn), for a future that is not `Send`: `make` builds it on the domain's
    /// thread. From there, [`spawn_local`](crate::spawn_local) starts more.
    pub fn spawn_with<F>(&self, make: impl FnOnce() -> F + Send + 'static) -> JoinHandle<F::Output>
    where
        F: Future + 'static,
        F::Output: Send,
    {
        self.shared().tasks.spawn_with(make).keeping(self.0.clone())
    }

    /// Runs a future to its end on the calling thread, which drives the domain while it waits. Tokio's
    /// types work inside it.
    ///
    /// # Panics
    ///
    /// Panics if called from asynchronous code, as Tokio's `block_on` does.
    #[track_caller]
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        assert!(
            !self.shared().tasks.is_current(),
            "block_on would block the domain's own thread; await instead"
        );
        self.0.tokio.block_on(future)
    }

    /// Takes a registered buffer of `len` bytes from the pool. At the
    /// [pool's limit](DomainBuilder::pool_limit) it waits, in order, for others to be dropped.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if `len` alone is over the limit, or memory cannot
    /// be mapped or pinned.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses only its place in the queue.
    pub async fn buffer(&self, len: usize) -> Result<Buffer> {
        Pool::take(self.shared(), len)
            .await
            .during("buffer")
            .on(self.provider())
    }

    /// Like [`buffer`](Self::buffer), without waiting.
    ///
    /// # Errors
    ///
    /// Also [`WouldBlock`](crate::ErrorKind::WouldBlock) at the pool's limit.
    pub fn try_buffer(&self, len: usize) -> Result<Buffer> {
        Pool::try_take(self.shared(), len)
            .during("try_buffer")
            .on(self.provider())
    }

    /// Registers new zeroed memory, given a length, or [other memory](Registrable). Peers
    /// on any of the domain's endpoints get `access` to it, which may be empty. Large regions are
    /// faulted in and pinned on another thread.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on providers that tie a region to one endpoint,
    /// such as cxi; an endpoint's own `register` works everywhere.
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if memory cannot be mapped or pinned, or at the
    /// [held-back limit](DomainBuilder::held_back_limit).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the memory.
    pub async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        let (domain, endpoint) = (self, None);
        memory
            .register(Site {
                domain,
                endpoint,
                access,
            })
            .await
    }

    /// Opens a counter, to be given to an endpoint's builder.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the provider has no counters.
    pub fn counter(&self) -> Result<Counter> {
        Counter::open(self)
    }

    /// The same domain, as a handle that is tied to no stream or group.
    ///
    /// The handle that a stream's link or a group gives you is tied to it: a wait for its
    /// [`arrivals`](Self::arrivals), or for an [`Immediate`] that it made, fails once that stream has ended
    /// or that group has failed. Use this one for waits that serve other peers too.
    pub fn unscoped(&self) -> &Self {
        self.0.scoped.as_ref().map_or(self, |(_, owner)| owner)
    }

    /// The immediate data of peers' writes into this domain, apart from values that are reserved.
    pub fn arrivals(&self) -> Arrivals {
        Arrivals::new(self)
    }

    /// Reserves an immediate value that nobody else on this domain has, to be told to the writer.
    ///
    /// Such values are at least 2³¹, and fit 32 bits. Keep those that you choose yourself below 2³¹.
    pub fn assign_immediate(&self) -> Immediate {
        Immediate::assign(self, Holder::User)
    }

    /// Like [`assign_immediate`](Self::assign_immediate), but safe code cannot send the value: that takes
    /// [`Transfer::protected_immediate`](crate::Transfer::protected_immediate). A protocol needs this if
    /// it lends memory as a slice once the value has arrived. Waits for it do not fail with a stream or a group.
    pub fn assign_protected_immediate(&self) -> Immediate {
        Immediate::assign(self.unscoped(), Holder::Library)
    }

    /// Reserves the immediate `value`. Arrivals of it that nobody has read yet are counted.
    ///
    /// # Errors
    ///
    /// [`AddrInUse`](crate::ErrorKind::AddrInUse) if it is reserved or was ever assigned, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the provider cannot carry it, or it is one
    /// of the library's own, from `0xFA00_0000` to `0xFAFF_FFFF`.
    pub fn reserve_immediate(&self, value: u64) -> Result<Immediate> {
        Immediate::reserve(self, value)
    }

    /// Lets a future of your own wait as ours do, by reading the domain's queues itself.
    pub fn assist(&self) -> Assist {
        Assist::new(self)
    }

    /// Reads the domain's queues now, and has its thread look often for a while. Call it on hearing by
    /// other means that a peer has sent something, where the provider
    /// [wakes no sleeper](Provider::wakes_sleepers).
    pub fn rouse(&self) {
        let mut reactor = self.shared().lock();
        reactor.progress();
        reactor.core.waiters.activity.touch();
        reactor.core.waiters.activity.replan();
    }

    /// Shuts the domain down, whoever else has a handle, and waits until libfabric is closed.
    ///
    /// Its tasks are cancelled first. Then each endpoint closes in good order within its time limit,
    /// so what was sent is delivered. Whatever else is pending or comes later fails with
    /// [`Closed`](crate::ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// Once polled, the shutdown goes on.
    pub async fn shutdown(&self) {
        let shared = self.shared();
        shared.tasks.request_stop();
        shared
            .until(Pace::Never, |reactor, ticket| reactor.check_stopped(ticket))
            .await;
    }

    /// Lends libfabric's own objects to `work`, under the domain's lock.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Safety
    ///
    /// `work` must not close or change these objects, nor call or drop anything of this library. What
    /// it opens on them may be used only inside such a call, and must be closed before the domain is.
    pub unsafe fn with_raw<T>(&self, work: impl FnOnce(RawDomain) -> T) -> Result<T> {
        let mut reactor = self.shared().lock();
        let roots = reactor
            .core
            .roots()
            .during("with_raw")
            .on(self.provider())?;
        let (fabric, domain) = (roots.fabric.as_ptr(), roots.domain.as_ptr());
        reactor.core.waiters.activity.replan();
        let info = self.shared().info.as_ptr();
        Ok(work(RawDomain {
            fabric,
            domain,
            info,
        }))
    }

    fn from_parts(shared: Arc<Shared>, tokio: tokio::runtime::Handle) -> Self {
        Self(Arc::new(Handle {
            shared,
            tokio,
            scoped: None,
        }))
    }

    pub(crate) fn with_scope(&self, scope: CancelScope) -> Self {
        Self(Arc::new(Handle {
            shared: Arc::clone(self.shared()),
            tokio: self.0.tokio.clone(),
            scoped: Some((scope, self.unscoped().clone())),
        }))
    }

    #[inline]
    pub(crate) fn scope(&self) -> Option<&CancelScope> {
        self.0.scoped.as_ref().map(|(scope, _)| scope)
    }

    /// Gives the failure of this handle's scope, or else has the ticket woken by it.
    #[inline]
    pub(crate) fn check_scope(&self, reactor: &Reactor, ticket: Option<Ticket>) -> Option<Error> {
        self.scope()?.check_failed(reactor, ticket)
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }
}

/// Two handles are equal if they are to the same domain.
impl PartialEq for Domain {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.shared(), other.shared())
    }
}

impl Eq for Domain {}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.scoped.is_none() {
            self.shared.tasks.request_stop();
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Domain({})", self.provider())
    }
}
