//! When a spinner gives way to the rest of its runtime.
//!
//! Tokio looks at its sockets and timers only when a worker has nothing else to do, or every 61 polls. A
//! task that spins for each answer would keep it from that, and from other tasks, for a whole budget.

use std::time::{Duration, Instant};

/// Giving way to nobody takes less than this, and another task's system call more.
const CROWDED_PAUSE: Duration = Duration::from_micros(4);
/// For this long after a pause that others made use of, a spinner pauses after every turn.
const COMPANY: Duration = Duration::from_micros(250);
/// Otherwise it pauses this often.
const INTERVAL: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Manners {
    /// When the pause began, until the lease is next taken or given up.
    paused_at: Option<Instant>,
    next_pause: Option<Instant>,
    company_until: Option<Instant>,
}

impl Manners {
    /// A waiter is being polled: the one that paused, or one of those that it gave way to.
    #[inline]
    pub(super) fn notice(&mut self, now: Instant) {
        if self.paused_at.is_some_and(|at| now > at + CROWDED_PAUSE) {
            self.company_until = Some(now + COMPANY);
        }
    }

    #[inline]
    pub(super) fn end_pause(&mut self) {
        self.paused_at = None;
    }

    #[inline]
    pub(super) fn is_pause_due(&mut self, now: Instant) -> bool {
        self.company_until.is_some_and(|until| now < until)
            || now >= *self.next_pause.get_or_insert_with(|| now + INTERVAL)
    }

    pub(super) fn begin_pause(&mut self, now: Instant) {
        (self.paused_at, self.next_pause) = (Some(now), Some(now + INTERVAL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_are_rare_until_somebody_uses_one() {
        let (mut manners, start) = (Manners::default(), Instant::now());
        let now = start + INTERVAL;
        assert!(!manners.is_pause_due(start) && manners.is_pause_due(now));
        manners.begin_pause(now);
        manners.notice(now + CROWDED_PAUSE);
        assert!(!manners.is_pause_due(now + CROWDED_PAUSE));

        let end = now + 2 * CROWDED_PAUSE;
        manners.notice(end);
        assert!(manners.is_pause_due(end));
        manners.begin_pause(end + COMPANY);
        assert!(!manners.is_pause_due(end + COMPANY));
    }
}
