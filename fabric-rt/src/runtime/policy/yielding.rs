//! When a spinner gives way to the rest of its runtime.
//!
//! Tokio looks at its sockets and timers only when a worker has nothing else to do, or every 61 polls. A
//! task that spins for each answer would keep it from that, and from other tasks, for a whole budget.

use std::time::{Duration, Instant};

/// Giving way to nobody takes less than this, and another task's system call more.
const USED_PAUSE: Duration = Duration::from_micros(4);
/// For this long after a pause that others made use of, a spinner pauses after every round.
const SHARING: Duration = Duration::from_micros(250);
/// Otherwise it pauses this often.
const INTERVAL: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct YieldPolicy {
    /// When the pause began, until the token is next taken or given up.
    paused_at: Option<Instant>,
    next_pause: Option<Instant>,
    sharing_until: Option<Instant>,
}

impl YieldPolicy {
    /// A waiter is being polled: the one that paused, or one of those that it gave way to.
    #[inline]
    pub(super) fn notice(&mut self, now: Instant) {
        if self.paused_at.is_some_and(|at| now > at + USED_PAUSE) {
            self.sharing_until = Some(now + SHARING);
        }
    }

    #[inline]
    pub(super) fn end_pause(&mut self) {
        self.paused_at = None;
    }

    #[inline]
    pub(super) fn is_pause_due(&mut self, now: Instant) -> bool {
        self.sharing_until.is_some_and(|until| now < until)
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
        let (mut policy, start) = (YieldPolicy::default(), Instant::now());
        let now = start + INTERVAL;
        assert!(!policy.is_pause_due(start) && policy.is_pause_due(now));
        policy.begin_pause(now);
        policy.notice(now + USED_PAUSE);
        assert!(!policy.is_pause_due(now + USED_PAUSE));

        let end = now + 2 * USED_PAUSE;
        policy.notice(end);
        assert!(policy.is_pause_due(end));
        policy.begin_pause(end + SHARING);
        assert!(!policy.is_pause_due(end + SHARING));
    }
}
