//! The state of one outgoing transfer.

use super::{Plan, PostGate};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::PeerKey;
use crate::reactor::waiters::{Ticket, Timer};

pub(super) struct Transfer {
    pub(super) peer: PeerKey,
    pub(super) plan: Plan,
    pub(super) next_step: usize,
    pub(super) in_flight: usize,
    /// It is in its peer's queue, since it has steps left to post.
    pub(super) is_queued: bool,
    /// An orderly close is waiting for it.
    pub(super) is_counted: bool,
    /// It stands for something that was reported as sent, so the end of the process waits for it too.
    pub(super) is_promised: bool,
    /// The provider may hold its memory for a long time yet, so its future should not wait.
    pub(super) stuck: Option<Stuck>,
    pub(super) failure: Option<Error>,
    pub(super) timer: Timer,
    /// Its peer's count of bulk completions when the timer was set.
    pub(super) seen_completions: u64,
    pub(super) owner: Owner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stuck {
    UntilCompletion,
    ForEver,
}

/// Who has the transfer's memory.
pub(super) enum Owner {
    Future(Option<Ticket>),
    Reactor(Box<dyn Send>),
}

impl Transfer {
    #[inline]
    pub(super) fn is_done_with_provider(&self) -> bool {
        !self.is_queued && self.in_flight == 0
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.is_done_with_provider() && self.plan.gate.is_none()
    }

    /// Whether it has failed or was withdrawn.
    pub(super) fn is_given_up(&self) -> bool {
        self.failure.is_some() || !self.is_queued && self.next_step < self.plan.steps.len()
    }

    /// Whether its next step has yet to be released.
    #[inline]
    pub(super) fn is_gated(&self) -> bool {
        (self.plan.gate.as_deref()).is_some_and(|gate: &PostGate| gate.released <= self.next_step)
    }

    pub(super) fn timed_out(&self, limit: std::time::Duration) -> Error {
        let cause = match self.next_step {
            _ if self.is_gated() => {
                format!(
                    "the condition, kernel or copy that it waits for did not end within {limit:?}"
                )
            }
            0 => format!(
                "it could not be posted within {limit:?}; the peer is gone or not receiving"
            ),
            _ => format!(
                "no completion within {limit:?}; the peer is gone or stalled, or a key is wrong"
            ),
        };
        Error::new(ErrorKind::TimedOut, cause)
    }
}
