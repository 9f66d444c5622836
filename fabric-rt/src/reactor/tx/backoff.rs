//! Spaces out the retries of a post that the provider keeps refusing.
//!
//! To a dead peer, each retry opens a socket and connects. At each progress, that would starve the living.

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
    /// How long to wait yet. `None` means that a retry is due, and that the next pause has begun.
    pub(super) fn wait(&mut self, now: Instant) -> Option<Duration> {
        let run = self.0.get_or_insert(Run {
            since: now,
            next: now,
        });
        if now < run.next {
            return Some(run.next - now);
        }
        run.next = now + ((now - run.since) / 8).clamp(SHORTEST, LONGEST);
        None
    }

    pub(super) fn since(&self) -> Option<Instant> {
        self.0.as_ref().map(|run| run.since)
    }

    pub(super) fn has_lasted(&self, limit: Duration) -> bool {
        (self.0.as_ref()).is_some_and(|run| run.next - run.since > limit)
    }

    #[inline]
    pub(super) fn reset(&mut self) {
        self.0 = None;
    }
}
