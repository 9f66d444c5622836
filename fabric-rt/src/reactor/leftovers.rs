//! Messages that a provider still holds after their sender has shut the connection down.
//!
//! A receive that stays empty proves nothing: sockets matches only a few of them in each read, and
//! there may be others with other tags. So the endpoint stays open until its user closes it, and each
//! receive ends alone, once a peek has found nothing for it.

use std::time::Duration;

use fabric_sys as sys;

use super::contexts::Purpose;
use super::endpoint::{Endpoint, Status};
use super::post::{Answer, Wire};
use super::{Deadline, EndpointId, Reactor};
use crate::base::error::Error;
use crate::mem::{Filter, Span};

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

    /// Peeks on behalf of each receive that is posted, now that the queues have run dry and nothing has come.
    pub(super) fn probe_leftovers(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id.0];
        if endpoint.posted == 0 {
            return;
        }
        endpoint.deadline = Deadline::Unstarted(GRACE);
        self.sweep_wanted = true;
        self.lease.replan();
        if endpoint
            .inbox
            .as_ref()
            .is_some_and(|inbox| inbox.posted() > 0)
        {
            self.probe(id, None, Filter::untagged());
        }
        for (_, purpose) in self.contexts.held_by(id) {
            if let Purpose::Receive { receive } = purpose {
                let receive = &self.receives[receive];
                self.probe(id, Some(receive.turn), receive.filter);
            }
        }
    }

    /// Cancels the receive of this `turn`, or else those of the pool, if nothing is left for them.
    #[cold]
    pub(super) fn probe_completed(&mut self, id: EndpointId, turn: Option<u64>, code: i32) {
        let (Ok(raw), libc::ENOMSG) = (self.endpoints[id.0].raw(), code) else {
            return self.mark_unsettled(id);
        };
        for (context, purpose) in self.contexts.held_by(id) {
            match purpose {
                Purpose::Receive { receive } if turn == Some(self.receives[receive].turn) => {
                    let _ = self.withdraw_receive(receive);
                }
                Purpose::Pooled { .. } if turn.is_none() => {
                    // SAFETY: the lock; the context is in flight on this endpoint.
                    unsafe { sys::fi_cancel(raw, context.as_ptr()) };
                }
                _ => {}
            }
        }
    }

    fn probe(&mut self, id: EndpointId, turn: Option<u64>, filter: Filter) {
        let Ok(endpoint) = self.endpoints[id.0].raw() else {
            return;
        };
        let wire = Wire {
            endpoint,
            peer: sys::FI_ADDR_UNSPEC,
        };
        let context = self.contexts.take(id, Purpose::Probe { turn });
        // SAFETY: the lock; a peek has no memory, and we keep the context (rule 1).
        match unsafe {
            wire.receive(
                &self.provider,
                Span::EMPTY,
                &filter,
                sys::FI_PEEK,
                context.as_ptr(),
            )
        } {
            Ok(Answer::Accepted) => self.endpoints[id.0].posted += 1,
            refusal => {
                self.contexts.give_back(context);
                // With no error, this only has the probes made again.
                self.end_link(id, refusal.err());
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
