//! Time limits for waits that have no transfer to carry one.

use std::time::Instant;

use super::{Reactor, Ticket, WaitList, Waiters};

#[derive(Default)]
pub(super) struct Alarms(Vec<(Instant, WaitList)>);

impl Alarms {
    /// Wakes those who are due, and says whether any are left.
    pub(super) fn sweep(&mut self, now: Instant, waiters: &mut Waiters) -> bool {
        self.0.retain_mut(|(due, waiting)| {
            match now >= *due {
                true => waiters.wake_all(waiting),
                false => waiters.prune(waiting),
            }
            !waiting.is_empty()
        });
        !self.0.is_empty()
    }
}

impl Reactor {
    /// Has the ticket woken at the first sweep from `due` on.
    pub(crate) fn set_alarm(&mut self, due: Instant, ticket: Ticket) {
        let mut waiting = WaitList::default();
        self.waiters.enlist::<()>(&mut waiting, Some(ticket));
        self.alarms.0.push((due, waiting));
        self.sweep_wanted = true;
    }
}
