//! Spaces out the retries of a post that the provider keeps refusing.
//!
//! To a dead peer, each retry opens a socket and connects. Once a turn, that would starve the living.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_micros(10);
const LONGEST: Duration = Duration::from_millis(20);

/// Each pause is an eighth of the time so far, so that a wait that ends is not much longer for it.
#[derive(Default)]
pub(super) struct Backoff(Option<Run>);

struct Run {
    since: Instant,
    next: Instant,
}

impl Backoff {
    /// Whether to retry now, in which case the next pause begins.
    pub(super) fn take_turn(&mut self, now: Instant) -> bool {
        let run = self.0.get_or_insert(Run {
            since: now,
            next: now,
        });
        let is_due = now >= run.next;
        if is_due {
            run.next = now + ((now - run.since) / 8).clamp(SHORTEST, LONGEST);
        }
        is_due
    }

    pub(super) fn began_by(&self, moment: Instant) -> bool {
        (self.0.as_ref()).is_some_and(|run| run.since <= moment)
    }

    pub(super) fn has_lasted(&self, limit: Duration) -> bool {
        (self.0.as_ref()).is_some_and(|run| run.next - run.since > limit)
    }

    #[inline]
    pub(super) fn reset(&mut self) {
        self.0 = None;
    }
}
