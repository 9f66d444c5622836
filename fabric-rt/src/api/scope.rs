//! Operations that fail together, because the stream or the group that they were for has failed.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use crate::api::Domain;
use crate::base::error::{Error, Result};
use crate::reactor::{Reactor, Ticket, WaitQueue};
use crate::runtime::Shared;

/// Fails all the operations of one restricted endpoint handle at once.
///
/// `Endpoint::restricted` returns a scope together with the handle. The scope covers the transfers, receives
/// and waits for arrivals that are made through that handle and its peers. Other handles to the same endpoint
/// are not affected. A scope does not keep the endpoint or the domain open.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let endpoint = local.open().await?;
/// # let domain = endpoint.domain();
/// use fabric_async::{Error, ErrorKind, Filter};
///
/// let (restricted, scope) = endpoint.restricted(1 << 16, |_address| false)?;
/// let receive = restricted.recv_matching(Vec::with_capacity(64), Filter::tag(7));
///
/// scope.fail(Error::new(ErrorKind::Cancelled, "the job was stopped"));
/// assert_eq!(receive.await.unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct CancelScope(Arc<State>);

struct State {
    shared: Weak<Shared>,
    id: NonZeroU64,
    /// Set only under the domain's lock.
    failure: OnceLock<Error>,
    /// Locked only under the domain's lock.
    waiting: Mutex<WaitQueue>,
}

impl CancelScope {
    pub(super) fn new(domain: &Domain) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(State {
            shared: Arc::downgrade(domain.shared()),
            id: NonZeroU64::MIN.saturating_add(IDS.fetch_add(1, Ordering::Relaxed)),
            failure: OnceLock::new(),
            waiting: Mutex::default(),
        }))
    }

    /// Makes every pending and future operation in the scope return `error`. Only the first call has an
    /// effect.
    ///
    /// Messages and arrivals that have already come can still be received. A transfer that has been posted
    /// may still take effect, and the library keeps its buffer until the provider has finished with it.
    pub fn fail(&self, error: Error) {
        // Without the domain, no handle of the scope is left.
        let Some(shared) = self.0.shared.upgrade() else {
            return;
        };
        let reactor = &mut *shared.lock();
        if self.0.failure.set(error.clone()).is_ok() {
            reactor.tx.fail_scope(&mut reactor.core, self.0.id, &error);
            self.waiting().wake_all(&mut reactor.core.waiters);
        }
    }

    /// Names the scope in a transfer's plan.
    #[inline]
    pub(crate) fn id(&self) -> NonZeroU64 {
        self.0.id
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Gives the failure, or else has the ticket woken by it.
    pub(crate) fn check_failed(&self, reactor: &Reactor, ticket: Option<Ticket>) -> Option<Error> {
        match (self.0.failure.get(), ticket) {
            (None, Some(_)) => self.waiting().enlist(ticket, &reactor.core.waiters),
            (failure, _) => failure.cloned(),
        }
    }

    fn waiting(&self) -> MutexGuard<'_, WaitQueue> {
        (self.0.waiting.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for CancelScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CancelScope").field(&self.0.failure).finish()
    }
}
