//! Keeps a thread that waits for the domain's lock from starving.
//!
//! The mutex is not fair. A thread that moves bulk data takes it again long before a waiter that was asleep
//! has woken. Handing it over each time would cost a wake-up for each message, so that is done only when the
//! waiters have gone without it for a while. `parking_lot` does the same, but its queues do not survive a fork.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::base::fork::is_forked_child;
use crate::base::platform::{self, AtomicUsize};

/// How long the waiters may go without the lock before others stand back.
const PATIENCE: Duration = Duration::from_micros(250);
/// How long others stand back for a waiter that the kernel does not run.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

/// These are hints, and none of them guards memory.
pub(super) struct Contention {
    waiters: AtomicUsize,
    /// When the first waiter came or the last was served, in nanoseconds since `epoch`.
    since: AtomicU64,
    epoch: Instant,
}

impl Contention {
    pub(super) fn new() -> Self {
        Self {
            waiters: AtomicUsize::new(0),
            since: AtomicU64::new(0),
            epoch: platform::now(),
        }
    }

    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// Counts this thread as a waiter while it runs `lock`.
    pub(super) fn wait<T>(&self, lock: impl FnOnce() -> T) -> T {
        if self.waiters.fetch_add(1, Ordering::Relaxed) == 0 {
            self.restart();
        }
        let guard = lock();
        if self.waiters.fetch_sub(1, Ordering::Relaxed) > 1 {
            self.restart();
        }
        guard
    }

    /// Comes before an attempt to take the lock. If the waiters are starving, it lets one of them go first.
    #[inline(always)]
    pub(super) fn give_way_to_starving(&self) {
        if self.has_waiters() {
            self.give_way();
        }
    }

    #[cold]
    fn give_way(&self) {
        let (since, start) = (self.since.load(Ordering::Relaxed), self.now());
        // A child has the count, but not the threads.
        if start < Duration::from_nanos(since) + PATIENCE || is_forked_child() {
            return;
        }
        while self.has_waiters() && self.since.load(Ordering::Relaxed) == since {
            if self.now() > start + LONGEST_WAIT {
                return self.restart();
            }
            platform::yield_now();
        }
    }

    fn restart(&self) {
        (self.since).store(self.now().as_nanos() as u64, Ordering::Relaxed);
    }

    fn now(&self) -> Duration {
        platform::now() - self.epoch
    }
}
