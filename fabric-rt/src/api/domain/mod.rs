//! A domain: one provider on one interface, with its reactor and its thread.

mod builder;
mod defaults;

use std::fmt;
use std::sync::Arc;

use fabric_sys as sys;

pub use self::builder::DomainBuilder;
pub use self::defaults::{built_in_domain, candidates, check_domain_variables, default_domain};
use crate::api::memory::{Access, Registrable, Site};
use crate::api::{Arrivals, Assist, CancelScope, Counter, Immediate};
use crate::base::error::{Error, Result};
use crate::mem::{Buffer, Pool};
use crate::provider::{Annotate, Provider};
use crate::reactor::{Holder, Metrics, Reactor, Ticket};
use crate::runtime::{JoinHandle, Pace};
use crate::runtime::{Shared, registry};

/// A provider that has been opened on one network interface, with a thread that reads its completion queues
/// and runs tasks.
///
/// Listeners, connections and endpoints that are not given a domain share one that the library opens on
/// demand. Build your own to choose the network card or the spin policy, or to have several domains.
///
/// A `Domain` is a handle, and is cheap to clone. Endpoints and join handles also hold one. When the last
/// handle is dropped, the domain [shuts down](Self::shutdown) in the background.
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
#[doc(alias("fi_domain", "fid_domain", "fi_fabric"))]
#[derive(Clone)]
pub struct Domain(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    tokio: tokio::runtime::Handle,
    /// For a handle that came from a link or a group: its scope, and the handle that owns the domain.
    scoped: Option<(CancelScope, Domain)>,
}

/// Pointers to the libfabric objects behind a [`Domain`]. [`Domain::with_raw`] passes them to its closure.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawDomain {
    /// The open fabric.
    pub fabric: *mut sys::fid_fabric,
    /// The open domain.
    pub domain: *mut sys::fid_domain,
    /// The `fi_info` with which the fabric and the domain were opened.
    pub info: *const sys::fi_info,
}

/// Returns a snapshot of the metrics of every running domain in this process, oldest domain first.
///
/// The list includes the domains that the library opened on demand. This example prints them in Prometheus's
/// text format:
///
/// ```
/// # fn main() -> fabric_async::Result<()> {
/// # let domain = fabric_async::Domain::builder().provider("local").build()?;
/// let snapshots = fabric_async::metrics();
/// assert!(snapshots.iter().any(|snapshot| snapshot.provider() == domain.provider()));
///
/// for snapshot in snapshots {
///     let (id, provider) = (snapshot.domain_id(), snapshot.provider().name());
///     for metric in snapshot.iter() {
///         let (name, value) = (metric.name(), metric.value());
///         println!(r#"fabric_{name}{{domain="{id}",provider="{provider}"}} {value}"#);
///     }
/// }
/// # Ok(()) }
/// ```
pub fn metrics() -> Vec<Metrics> {
    let mut domains = registry::all();
    domains.retain(|shared| !shared.tasks.is_stopping());
    domains.iter().map(|shared| shared.metrics()).collect()
}

impl Domain {
    /// Opens a domain with the default settings, on RDMA hardware if there is any and on tcp otherwise.
    ///
    /// This blocks for a few milliseconds, or for a few tenths of a second if it has to load libfabric.
    ///
    /// # Errors
    ///
    /// Returns [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded,
    /// [`NoProvider`](crate::ErrorKind::NoProvider) if there is no usable provider, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if one of the library's environment variables has a
    /// malformed value.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Returns a builder, with which you can choose the provider, the network card and the spin policy.
    pub fn builder() -> DomainBuilder {
        DomainBuilder::default()
    }

    /// Returns the domain's provider, with the capabilities and limits that it granted to this domain.
    pub fn provider(&self) -> &Provider {
        &self.shared().provider
    }

    /// Returns a snapshot of what the domain has done so far, and of the resources that it holds now. The
    /// function [`metrics()`] returns one for every domain.
    pub fn metrics(&self) -> Metrics {
        self.shared().metrics()
    }

    /// Runs a task on the domain's thread. That thread also reads the completions, so the task gets its
    /// results without a switch between threads.
    ///
    /// The task must not block, because that would stall the whole domain.
    ///
    /// `tokio::net`, `tokio::time` and `tokio::spawn` work inside the task. They use the Tokio runtime in
    /// which the domain was built if that runtime is multi-threaded. Otherwise they use a small runtime that
    /// the library keeps.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Endpoint;
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let builder = Endpoint::builder().domain(&domain);
    /// let (client, server) = (builder.open().await?, builder.open().await?);
    /// let to_server = client.insert(server.address())?;
    ///
    /// let task = domain.spawn(async move { server.recv().await });
    /// to_server.send("hello").await?;
    /// assert_eq!(task.await??.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the [`JoinHandle`] does not cancel the task. Use [`JoinHandle::abort`] for that.
    pub fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future + Send + 'static,
        F::Output: Send,
    {
        self.shared().tasks.spawn(future).keeping(self.0.clone())
    }

    /// Runs a task whose future is not `Send` on the domain's thread.
    ///
    /// The closure `make` is sent to that thread, and creates the future there. The task can start further
    /// such tasks with [`spawn_local`](crate::spawn_local). It must not block, because that would stall the
    /// whole domain.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use std::rc::Rc;
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let task = domain.spawn_with(|| async {
    ///     let not_send = Rc::new(42);
    ///     std::future::ready(()).await;
    ///     *not_send
    /// });
    /// assert_eq!(task.await?, 42);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the [`JoinHandle`] does not cancel the task. Use [`JoinHandle::abort`] for that.
    pub fn spawn_with<F>(&self, make: impl FnOnce() -> F + Send + 'static) -> JoinHandle<F::Output>
    where
        F: Future + 'static,
        F::Output: Send,
    {
        self.shared().tasks.spawn_with(make).keeping(self.0.clone())
    }

    /// Runs a future to completion on the calling thread, for programs that have no async runtime of their
    /// own.
    ///
    /// The calling thread makes progress on the domain while it waits. Tokio's types work inside the future.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Domain;
    ///
    /// let domain = Domain::builder().provider("local").build()?;
    /// let buffer = domain.block_on(domain.buffer(64))?;
    /// assert_eq!(buffer.len(), 64);
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    ///
    /// Panics if it is called from asynchronous code, as Tokio's `block_on` does.
    #[track_caller]
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        assert!(
            !self.shared().tasks.is_current(),
            "block_on would block the domain's own thread; await instead"
        );
        self.0.tokio.block_on(future)
    }

    /// Takes a buffer of `len` bytes from the domain's pool. The buffer is already registered, so no provider
    /// needs to copy it.
    ///
    /// The buffer returns to the pool when it is dropped. If the pool is at its
    /// [limit](DomainBuilder::pool_limit), this waits until other buffers are dropped, and callers are served
    /// in order.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// let mut buffer = alice.domain().buffer(6).await?;
    /// buffer.copy_from_slice(b"pooled");
    /// alice.insert(bob.address())?.send(buffer).await?;
    /// assert_eq!(bob.recv().await?.unwrap(), "pooled");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Exhausted`](crate::ErrorKind::Exhausted) if `len`, rounded up to a power of two, exceeds the
    /// pool's limit, or if memory cannot be mapped or pinned. Returns [`Closed`](crate::ErrorKind::Closed) if the domain was shut
    /// down.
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

    /// Takes a registered buffer of `len` bytes from the domain's pool, without waiting.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Domain, ErrorKind};
    ///
    /// let domain = Domain::builder().provider("local").pool_limit(1 << 20).build()?;
    /// let (first, _second) = (domain.try_buffer(1 << 19)?, domain.try_buffer(1 << 19)?);
    /// assert_eq!(domain.try_buffer(64).unwrap_err().kind(), ErrorKind::WouldBlock);
    ///
    /// drop(first);
    /// assert!(domain.try_buffer(64).is_ok());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`WouldBlock`](crate::ErrorKind::WouldBlock) if the pool is at its
    /// [limit](DomainBuilder::pool_limit). Returns [`Exhausted`](crate::ErrorKind::Exhausted) if `len` alone
    /// exceeds that limit, or if memory cannot be mapped or pinned. Returns [`Closed`](crate::ErrorKind::Closed)
    /// if the domain has been shut down.
    pub fn try_buffer(&self, len: usize) -> Result<Buffer> {
        Pool::try_take(self.shared(), len)
            .during("try_buffer")
            .on(self.provider())
    }

    /// Registers memory, and gives `access` to the peers of all the domain's endpoints.
    ///
    /// Pass a length to get new zeroed memory, or pass [memory that you already have](Registrable). If
    /// `access` is empty, only your own transfers can use the memory. The pages of a large region are faulted
    /// in and pinned on another thread, so that your task does not block.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Access;
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let zeroed = domain.register(4096, Access::READ_WRITE).await?;
    /// assert_eq!(zeroed.to_vec(), [0; 4096]);
    ///
    /// let existing = domain.register(b"weights".to_vec(), Access::READ).await?;
    /// assert_eq!(existing.to_vec(), b"weights");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) on providers that tie each region to one endpoint,
    ///   such as cxi. The `register` method of a connection or an endpoint works on every provider.
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) if the memory cannot be mapped or pinned, or if the
    ///   domain has reached its [held-back limit](DomainBuilder::held_back_limit).
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the memory is empty.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the memory.
    #[doc(alias("fi_mr_reg", "fi_mr_regattr"))]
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

    /// Opens a counter of completed operations. To make it count, pass it to the `count` method of a builder
    /// for a listener, a connection or an endpoint.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Access, CounterEvents, Endpoint};
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// # let target = Endpoint::builder().domain(&domain).open().await?;
    /// # let region = target.register(64, Access::WRITE).await?;
    /// let writes = domain.counter()?;
    /// let endpoint = Endpoint::builder().domain(&domain).count(CounterEvents::WRITE, &writes).open().await?;
    ///
    /// endpoint.insert(target.address())?.write("hello", region.remote()).await?;
    /// assert_eq!(writes.wait(1).await?, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](crate::ErrorKind::Unsupported) if the provider has no counters.
    #[doc(alias = "fi_cntr_open")]
    pub fn counter(&self) -> Result<Counter> {
        Counter::open(self)
    }

    /// Returns a handle to the same domain that is not tied to any stream or group.
    ///
    /// A domain handle that you get from a stream's link or from a group is tied to that stream or group.
    /// Waiting for its [`arrivals`](Self::arrivals), or for an [`Immediate`] that it created, fails once the
    /// stream has ended or the group has failed. Use the unscoped handle for waits that also serve other
    /// peers.
    pub fn unscoped(&self) -> &Self {
        self.0.scoped.as_ref().map_or(self, |(_, owner)| owner)
    }

    /// Returns a receiver for the immediate data of peers' writes into this domain. Values that are reserved
    /// by an [`Immediate`] go there instead.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Access;
    ///
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// let region = bob.register(5, Access::WRITE).await?;
    /// let arrivals = bob.domain().arrivals();
    /// alice.insert(bob.address())?.write("hello", region.remote()).immediate(42).await?;
    ///
    /// // When the value arrives, all of the data is in the region.
    /// assert_eq!(arrivals.recv().await?, 42);
    /// assert_eq!(region.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    pub fn arrivals(&self) -> Arrivals {
        Arrivals::new(self)
    }

    /// Reserves an immediate value that nothing else on this domain uses. Tell the value to the writers, and
    /// then wait for their writes with the [`Immediate`].
    ///
    /// Assigned values are at least 2³¹, and fit in 32 bits. Keep the values that you choose yourself below
    /// 2³¹.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Access;
    ///
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// # let to_bob = alice.insert(bob.address())?;
    /// let region = bob.register(4, Access::WRITE).await?;
    /// let done = bob.domain().assign_immediate();
    /// for (offset, part) in [(0, "ab"), (2, "cd")] {
    ///     to_bob.write(part, region.remote().slice(offset..)?).immediate(done.value()).await?;
    /// }
    /// done.wait(2).await?;
    /// assert_eq!(region.to_vec(), b"abcd");
    /// # Ok(()) }
    /// ```
    pub fn assign_immediate(&self) -> Immediate {
        Immediate::assign(self, Holder::User)
    }

    /// Reserves an unused immediate value that safe code cannot send.
    ///
    /// A writer must use the unsafe [`Transfer::protected_immediate`](crate::Transfer::protected_immediate)
    /// to send it. A protocol needs such a value if it exposes memory as a slice once the value has arrived,
    /// because a false signal would then be unsound. Waiting for the value does not fail when a stream or a
    /// group does.
    pub fn assign_protected_immediate(&self) -> Immediate {
        Immediate::assign(self.unscoped(), Holder::Library)
    }

    /// Reserves the immediate `value`, so that writes which carry it are counted by the returned
    /// [`Immediate`].
    ///
    /// The count includes earlier arrivals of the value that nobody has read yet.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::ErrorKind;
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let reserved = domain.reserve_immediate(7)?;
    /// assert_eq!(reserved.value(), 7);
    /// assert_eq!(domain.reserve_immediate(7).unwrap_err().kind(), ErrorKind::AddrInUse);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`AddrInUse`](crate::ErrorKind::AddrInUse) if the value is already reserved, or if the domain
    /// has ever assigned it. Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the provider cannot
    /// carry the value, or if it lies in the library's own range, from `0xFA00_0000` to `0xFAFF_FFFF`.
    pub fn reserve_immediate(&self, value: u64) -> Result<Immediate> {
        Immediate::reserve(self, value)
    }

    /// Returns an [`Assist`], with which a future of your own can poll the domain's completion queues while
    /// it waits, as the library's futures do.
    pub fn assist(&self) -> Assist {
        Assist::new(self, false)
    }

    /// Polls the domain's completion queues now, and makes the domain's thread poll them frequently for a
    /// while.
    ///
    /// This is for providers on which incoming traffic does not [wake a sleeping
    /// thread](Provider::wakes_sleepers). Call it when you learn by other means that a peer has sent
    /// something.
    pub fn rouse(&self) {
        let mut reactor = self.shared().lock();
        reactor.progress();
        reactor.core.waiters.activity.touch();
        reactor.core.waiters.activity.replan();
    }

    /// Shuts the domain down, even if other handles to it exist, and waits until its libfabric objects are
    /// closed.
    ///
    /// The domain's tasks are cancelled first. Then each endpoint delivers what was sent and closes, within
    /// its own time limit. Any other operation that is pending, or that starts later, fails with
    /// [`Closed`](crate::ErrorKind::Closed).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::ErrorKind;
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let task = domain.spawn(std::future::pending::<()>());
    /// domain.shutdown().await;
    ///
    /// assert!(task.await.unwrap_err().is_cancelled());
    /// assert_eq!(domain.buffer(64).await.unwrap_err().kind(), ErrorKind::Closed);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the shutdown continues even if the future is dropped.
    #[doc(alias = "fi_close")]
    pub async fn shutdown(&self) {
        let shared = self.shared();
        shared.tasks.request_stop();
        shared
            .until(Pace::Never, |reactor, ticket| reactor.check_stopped(ticket))
            .await;
    }

    /// Calls `work` with pointers to the domain's libfabric objects, while the domain's lock is held.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Domain;
    ///
    /// let domain = Domain::builder().provider("tcp").address([127, 0, 0, 1]).build()?;
    /// // SAFETY: the closure only reads the domain's `fi_info`.
    /// let depth = unsafe { domain.with_raw(|raw| (*(*raw.info).tx_attr).size) }?;
    /// assert!(depth > 0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Closed`](crate::ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Safety
    ///
    /// `work` must not close or change these objects, and must not call or drop anything that belongs to this
    /// library. Any object that it opens on them may be used only inside a call to `with_raw`, and must be
    /// closed before the domain is.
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
