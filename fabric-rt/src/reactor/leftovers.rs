//! Messages that a provider still holds after their sender has shut the connection down.
//!
//! A receive that stays empty proves that none is left for it, but says nothing of other tags. So the
//! endpoint stays open until its user closes it, and each such receive is cancelled and ends alone.

use std::time::Duration;

use fabric_sys as sys;

use super::contexts::Purpose;
use super::endpoint::{Endpoint, Status};
use super::{Deadline, EndpointId, Reactor};
use crate::error::Error;

/// How long an operation may stay with the provider after that. One that the shutdown cut off would for good.
const GRACE: Duration = Duration::from_millis(250);

impl Reactor {
    /// Whether the provider may still hold messages that came before the peer's shutdown.
    pub(super) fn has_leftovers(&self, endpoint: &Endpoint) -> bool {
        self.provider.quirks.messages_outlive_shutdown
            && endpoint.status == Status::Draining
            && endpoint.failure.is_none()
            && !endpoint.closing
    }

    /// Ends the receives that are posted, now that the queues have run dry and nothing has come.
    pub(super) fn end_empty_receives(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id.0];
        let (Ok(raw), 1..) = (endpoint.raw(), endpoint.posted) else {
            return;
        };
        endpoint.deadline = Deadline::Unstarted(GRACE);
        self.sweep_wanted = true;
        self.lease.replan();
        for (context, purpose) in self.contexts.held_by(id) {
            match purpose {
                Purpose::Receive { receive } => _ = self.withdraw_receive(receive),
                // SAFETY: the lock; the context is in flight on this endpoint.
                Purpose::Pooled { .. } => _ = unsafe { sys::fi_cancel(raw, context.as_ptr()) },
                _ => {}
            }
        }
    }
}

impl Endpoint {
    /// Why it must close after all, if an operation has outlasted its grace.
    pub(super) fn end_of_grace(&self) -> Option<Error> {
        (self.posted > 0 && !self.is_unsettled).then(|| self.reason_for_loss())
    }
}
