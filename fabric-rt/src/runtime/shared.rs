//! What a domain's handles and its thread have in common, and the lock around the reactor.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::contention::Contention;
use super::policy::SpinPolicy;
use super::watcher::Watch;
use super::{Policy, Tasks, deferred};
use crate::base::error::Result;
use crate::base::fork::is_forked_child;
use crate::base::platform::{AtomicBool, Mutex, MutexGuard};
use crate::mem::Pool;
use crate::provider::{Info, Provider, Workarounds};
use crate::reactor::{Deferred, Metrics, Reactor, WaitQueue};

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
    state: Mutex<State>,
    contention: Contention,
    /// A waiter has made progress since the progress thread last looked. It guards no memory.
    is_token_renewed: AtomicBool,
}

/// What the lock guards.
pub(super) struct State {
    pub(super) reactor: Reactor,
    pub(super) policy: SpinPolicy,
    /// Waiters that would have spun. The newest takes the poll token over when its holder is done.
    pub(super) standby: WaitQueue,
    pub(super) watch: Watch,
}

type Guard<'a> = MutexGuard<'a, State>;

/// The locked reactor. Releasing it runs the wakers and destructors that have gathered.
pub(crate) struct Locked<'a> {
    shared: &'a Shared,
    /// `None` only while being dropped.
    guard: Option<Guard<'a>>,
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
            state: Mutex::new(State {
                reactor,
                policy: SpinPolicy::new(policy, spin_window),
                standby: WaitQueue::default(),
                watch: Watch::default(),
            }),
            contention: Contention::new(),
            is_token_renewed: AtomicBool::new(false),
        });
        super::registry::enter(&shared);
        super::exit::stop_domains_at_exit();
        Ok(shared)
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        self.contention.give_way_to_starving();
        // Unlike a `Locked`, a bare guard comes back from the cold path in registers.
        let guard = self
            .state
            .try_lock()
            .unwrap_or_else(|error| self.lock_contended(error));
        let mut reactor = Locked::new(self, guard);
        if is_forked_child() {
            reactor.disown();
        }
        reactor
    }

    /// Runs `work` under the lock. Unlike the guard, its reference can be split into the reactor's parts.
    #[inline(always)]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Reactor) -> T) -> T {
        work(&mut self.lock())
    }

    #[cold]
    fn lock_contended<'a>(&'a self, error: TryLockError<Guard<'a>>) -> Guard<'a> {
        if let TryLockError::Poisoned(poisoned) = error {
            return poisoned.into_inner();
        }
        (self.contention).wait(|| self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// For a fork and for the end of the process, when the lock's holder may never run again.
    pub(super) fn lock_within(&self, limit: Duration) -> Option<Locked<'_>> {
        let start = Instant::now();
        let guard = self.contention.wait(|| {
            loop {
                match self.state.try_lock() {
                    Ok(guard) => break Some(guard),
                    Err(TryLockError::Poisoned(poisoned)) => break Some(poisoned.into_inner()),
                    Err(_) if start.elapsed() >= limit => break None,
                    Err(_) => std::thread::yield_now(),
                }
            }
        });
        guard.map(|guard| Locked::new(self, guard))
    }

    pub(crate) fn metrics(&self) -> Metrics {
        Metrics::new(self.id, Arc::clone(&self.provider), self.lock().stats())
    }

    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.contention.has_waiters()
    }

    /// Keeps the progress thread away until it next looks.
    #[inline]
    pub(crate) fn renew_token(&self) {
        self.is_token_renewed.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn is_token_renewed(&self) -> bool {
        self.is_token_renewed.load(Ordering::Relaxed)
    }

    /// Says whether the poll token has been renewed since the last call.
    #[inline]
    pub(crate) fn take_token_renewal(&self) -> bool {
        self.is_token_renewed() && self.is_token_renewed.swap(false, Ordering::Relaxed)
    }
}

impl<'a> Locked<'a> {
    #[inline]
    fn new(shared: &'a Shared, guard: Guard<'a>) -> Self {
        // SAFETY: dropping this value leaves before it unlocks, and it is never forgotten.
        unsafe { guard.reactor.core.workarounds.locked() };
        Self {
            shared,
            guard: Some(guard),
        }
    }

    #[inline]
    pub(super) fn state(&mut self) -> &mut State {
        (self.guard.as_mut()).expect("the guard is taken only on drop")
    }

    #[inline(never)]
    fn unlock_and_follow_up(shared: &Shared, mut guard: Guard<'_>) {
        let waiters = &mut guard.reactor.core.waiters;
        let wake_ups = waiters.activity.take_wake_ups().unwrap_or_default();
        (waiters.deferred).extend(wake_ups.watcher.map(Deferred::Wake));
        let deferred = std::mem::replace(&mut waiters.deferred, deferred::spare());
        drop(guard);
        if wake_ups.thread {
            shared.tasks.unparker.unpark();
        }
        deferred::run(deferred);
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        Workarounds::unlocking();
        if let Some(mut guard) = self.guard.take()
            && (guard.reactor.has_woken() || guard.reactor.core.waiters.activity.has_wake_ups())
        {
            Self::unlock_and_follow_up(self.shared, guard);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Reactor;

    #[inline]
    fn deref(&self) -> &Reactor {
        let guard = self.guard.as_ref();
        &guard.expect("the guard is taken only on drop").reactor
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Reactor {
        &mut self.state().reactor
    }
}
