//! What a domain's handles and its thread have in common, and the lock around the reactor.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::{Tasks, deferred};
use crate::base::error::Result;
use crate::base::fork::is_forked_child;
use crate::base::platform::{AtomicBool, AtomicUsize, Mutex, MutexGuard};
use crate::mem::Pool;
use crate::provider::workarounds::tcp::Tracker;
use crate::provider::{Info, Provider};
use crate::reactor::{Metrics, Reactor};

/// How a domain trades processor time for latency.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// The domain's thread never sleeps. It needs a core to itself.
    Busy,
    /// Waiters spin briefly for as long as that pays, and otherwise sleep.
    #[default]
    Adaptive,
    /// Nothing spins. Providers that cannot wake a sleeper are polled at growing intervals.
    Sleeping,
}

pub(crate) struct Shared {
    /// Unique within the process.
    pub(crate) id: u64,
    pub(crate) provider: Arc<Provider>,
    pub(crate) info: Info,
    /// The user chose the local address, so connections start from it whatever the route.
    pub(crate) has_fixed_address: bool,
    pub(crate) policy: Policy,
    pub(crate) spin_window: Duration,
    pub(crate) pool: Arc<Pool>,
    pub(crate) tasks: Arc<Tasks>,
    reactor: Mutex<Reactor>,
    signals: Signals,
}

/// Hints that are read without the lock. None of them guards memory.
#[derive(Default)]
struct Signals {
    /// Threads that are waiting for the lock, to which a spinner must give way.
    contenders: AtomicUsize,
    /// A waiter has turned the reactor since the backstop last looked.
    is_leased: AtomicBool,
}

/// The locked reactor. Releasing it runs the wakers and destructors that have gathered.
pub(crate) struct Locked<'a> {
    shared: &'a Shared,
    /// `None` only while being dropped.
    guard: Option<MutexGuard<'a, Reactor>>,
}

impl Shared {
    /// From here on, a fork and the end of the process take care of it.
    pub(crate) fn new(
        (provider, info, has_fixed_address): (Arc<Provider>, Info, bool),
        (policy, spin_window): (Policy, Duration),
        pool: Pool,
        reactor: Reactor,
    ) -> Result<Arc<Self>> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let shared = Arc::new(Self {
            id: IDS.fetch_add(1, Ordering::Relaxed),
            provider,
            info,
            has_fixed_address,
            policy,
            spin_window,
            pool: Arc::new(pool),
            tasks: Arc::new(Tasks::new()?),
            reactor: Mutex::new(reactor),
            signals: Signals::default(),
        });
        super::registry::enter(&shared);
        super::exit::stop_domains_at_exit();
        Ok(shared)
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_> {
        let mut reactor = self.try_lock().unwrap_or_else(|| self.lock_contended());
        if is_forked_child() {
            reactor.disown();
        }
        reactor
    }

    #[inline]
    fn try_lock(&self) -> Option<Locked<'_>> {
        let guard = match self.reactor.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(Locked::new(self, guard))
    }

    #[cold]
    fn lock_contended(&self) -> Locked<'_> {
        self.signals.contenders.fetch_add(1, Ordering::Relaxed);
        let guard = self.reactor.lock().unwrap_or_else(PoisonError::into_inner);
        self.signals.contenders.fetch_sub(1, Ordering::Relaxed);
        Locked::new(self, guard)
    }

    /// For a fork and for the end of the process, when the lock's holder may never run again.
    pub(super) fn lock_within(&self, limit: Duration) -> Option<Locked<'_>> {
        let start = Instant::now();
        self.signals.contenders.fetch_add(1, Ordering::Relaxed);
        let mut locked = self.try_lock();
        while locked.is_none() && start.elapsed() < limit {
            std::thread::yield_now();
            locked = self.try_lock();
        }
        self.signals.contenders.fetch_sub(1, Ordering::Relaxed);
        locked
    }

    pub(crate) fn metrics(&self) -> Metrics {
        Metrics::new(self.id, Arc::clone(&self.provider), self.lock().snapshot())
    }

    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.signals.contenders.load(Ordering::Relaxed) > 0
    }

    /// Keeps the backstop away until it next looks.
    #[inline]
    pub(crate) fn renew_lease(&self) {
        self.signals.is_leased.store(true, Ordering::Relaxed);
    }

    /// Says whether it had been renewed.
    #[inline]
    pub(crate) fn end_lease(&self) -> bool {
        let is_leased = &self.signals.is_leased;
        is_leased.load(Ordering::Relaxed) && is_leased.swap(false, Ordering::Relaxed)
    }
}

impl<'a> Locked<'a> {
    #[inline]
    fn new(shared: &'a Shared, guard: MutexGuard<'a, Reactor>) -> Self {
        // SAFETY: dropping this value leaves before it unlocks, and it is never forgotten.
        unsafe { guard.tcp.enter() };
        Self {
            shared,
            guard: Some(guard),
        }
    }

    #[inline(never)]
    fn unlock_and_follow_up(&self, mut reactor: MutexGuard<'_, Reactor>) {
        let must_rouse = std::mem::take(&mut reactor.lease.must_rouse);
        let deferred = std::mem::replace(&mut reactor.waiters.deferred, deferred::spare());
        drop(reactor);
        if must_rouse {
            self.shared.tasks.bell.ring();
        }
        deferred::run(deferred);
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        Tracker::leave();
        if let Some(reactor) = self.guard.take()
            && (reactor.lease.must_rouse || !reactor.waiters.deferred.is_empty())
        {
            self.unlock_and_follow_up(reactor);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Reactor;

    #[inline]
    fn deref(&self) -> &Reactor {
        self.guard
            .as_ref()
            .expect("the guard is taken only on drop")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Reactor {
        self.guard
            .as_mut()
            .expect("the guard is taken only on drop")
    }
}
