//! The progress thread's part of the spin policy. Only that thread uses it, so it needs no lock.

use std::time::{Duration, Instant};

use super::{Backoff, Policy};

#[derive(Default)]
pub(in crate::runtime) struct ThreadSpin {
    policy: Policy,
    window: Duration,
    /// What large transfers add to the window.
    extension: Duration,
    spins: Backoff,
    current: Option<Current>,
}

struct Current {
    end: Instant,
    /// It is for tasks of our own, rather than for peers whose RMA brings no completions.
    is_for_tasks: bool,
    has_waited: bool,
}

impl ThreadSpin {
    pub(in crate::runtime) fn new(policy: Policy, window: Duration) -> Self {
        Self {
            policy,
            window,
            ..Self::default()
        }
    }

    /// Begins a spin or prolongs it, if that has been earned.
    pub(in crate::runtime) fn begin(&mut self, now: Instant, is_for_tasks: bool) {
        let may_spin = match self.policy {
            Policy::Busy => true,
            Policy::Adaptive => self.current.is_some() || self.spins.allows(),
            Policy::Sleeping => false,
        };
        self.current = may_spin.then(|| Current {
            end: now + self.window + self.extension,
            is_for_tasks,
            has_waited: false,
        });
    }

    /// Whether the thread should go on looking rather than park.
    pub(in crate::runtime) fn goes_on(&self, now: Instant) -> bool {
        self.policy == Policy::Busy || (self.current.as_ref()).is_some_and(|spin| now < spin.end)
    }

    /// Whether it should do so even while somebody has the poll token.
    pub(in crate::runtime) fn is_for_tasks(&self, now: Instant) -> bool {
        (self.current.as_ref()).is_some_and(|spin| spin.is_for_tasks && now < spin.end)
    }

    /// The thread has looked in vain.
    pub(in crate::runtime) fn note_waited(&mut self) {
        (self.current.iter_mut()).for_each(|spin| spin.has_waited = true);
    }

    pub(in crate::runtime) fn note_found(&mut self, extension: Duration) {
        self.extension = extension;
        if self.current.as_ref().is_some_and(|spin| spin.has_waited) {
            self.spins.paid_off();
        }
    }

    /// Ends the spin, and says whether there was one.
    pub(in crate::runtime) fn stop(&mut self) -> bool {
        self.current.take().is_some()
    }

    /// Records whether the spin that was stopped had served anybody.
    pub(in crate::runtime) fn judge(&mut self, has_paid: bool) {
        match has_paid {
            true => self.spins.paid_off(),
            false => self.spins.ended_empty(),
        }
    }
}
