//! Messages that a provider still holds after their sender has shut the connection down.
//!
//! A receive that stays empty proves nothing: sockets matches only a few of them in each read, and
//! there may be others with other tags. So the endpoint stays open until its user closes it, and each
//! receive ends alone, once a peek has found nothing for it.

use std::time::Duration;

use fabric_sys as sys;

use super::Rx;
use crate::base::ids::EndpointId;
use crate::mem::{Filter, Span};
use crate::reactor::Core;
use crate::reactor::cq::Operation;
use crate::reactor::wire::{Answer, Wire};

/// How long an operation may stay with the provider after that. One that the shutdown cut off would for good.
pub(in crate::reactor) const DRAIN_GRACE: Duration = Duration::from_millis(250);

impl Rx {
    /// Peeks on behalf of each receive that is posted, now that the queues have run dry and nothing has come.
    pub(in crate::reactor) fn probe_all(&mut self, core: &mut Core, id: EndpointId) {
        let receiver = &self.endpoints[id];
        let posted = self.links.newest_first(receiver.queue.posted);
        let origins = Vec::from_iter(posted.map(|receive| self.receives[receive].origin));
        if receiver.pool.as_ref().is_some_and(|pool| pool.posted() > 0) {
            self.probe(core, id, None, Filter::untagged());
        }
        for origin in origins.into_iter().rev() {
            self.probe(core, id, Some(origin.sequence), origin.filter);
        }
    }

    /// Cancels the receive with this sequence number, or else those of the pool, if nothing is left for them.
    #[cold]
    pub(in crate::reactor) fn probe_completed(
        &mut self,
        core: &mut Core,
        id: EndpointId,
        sequence: Option<u64>,
        code: i32,
    ) {
        self.endpoints[id].probes -= 1;
        let (Ok(raw), libc::ENOMSG) = (core.cm[id].raw(), code) else {
            return core.schedule(id);
        };
        for (context, operation) in core.cq.contexts().held_by(id) {
            match operation {
                Operation::Receive { receive }
                    if sequence == Some(self.receives[receive].origin.sequence) =>
                {
                    let _ = self.withdraw(core, receive);
                }
                Operation::Pooled { .. } if sequence.is_none() => {
                    // SAFETY: the lock; the context is in flight on this endpoint.
                    unsafe { sys::fi_cancel(raw, context.as_ptr()) };
                }
                _ => {}
            }
        }
    }

    fn probe(&mut self, core: &mut Core, id: EndpointId, sequence: Option<u64>, filter: Filter) {
        let Ok(wire) = core.cm[id].raw().map(Wire::from_anybody) else {
            return;
        };
        // SAFETY: the lock; a peek has no memory, and we keep the context (rule 1).
        let answer =
            (core.cq.contexts()).post(id, Operation::Probe { sequence }, |context| unsafe {
                wire.receive(
                    &core.provider,
                    Span::EMPTY,
                    &filter,
                    sys::FI_PEEK,
                    context.as_ptr(),
                )
            });
        match answer {
            Ok(Answer::Accepted) => self.endpoints[id].probes += 1,
            // With no error, this only has the probes made again.
            refusal => core.end_link(id, refusal.err()),
        }
    }
}
