//! Gets a message to the receive that is owed it, when another receive took it: one whose handle is
//! gone, or a younger one (rule 3).

use super::endpoint::Status;
use super::matching::{Phase, Receive};
use super::{EndpointId, Match, Reactor};
use crate::base::error::{ErrorKind, Result};
use crate::mem::Envelope;

impl Reactor {
    /// Removes a receive that is done and has no handle, keeping its message for a later one.
    pub(super) fn bury_orphan(&mut self, id: usize) {
        let receive = self.receives.remove(id);
        let arrived = match receive.phase {
            Phase::Done(Ok(Match::Message(envelope))) => Some(Ok(envelope)),
            Phase::Done(Err(error)) if error.kind() == ErrorKind::MessageTooLarge => {
                Some(Err(error))
            }
            _ => None,
        };
        if let (Some(arrived), Some(span)) = (arrived, receive.span) {
            let payload = span.part(self.provider.prefix_size, usize::MAX);
            let unclaimed = &mut self.endpoints[receive.endpoint.0].matching.unclaimed;
            // SAFETY: we still own the memory, and the provider is done with it (rule 1).
            unsafe { unclaimed.keep(receive.turn, receive.filter, arrived, payload) };
            self.recall_receive(receive.endpoint, id);
        }
        if let Some(memory) = receive.orphaned {
            self.waiters.discard_boxed(memory);
        }
        if self.endpoints[receive.endpoint.0].status < Status::Ended {
            self.mark_hungry(receive.endpoint);
            self.lease.replan();
        }
    }

    /// Trades what a receive has got for an older message that it accepts, if one is unclaimed.
    #[inline]
    pub(super) fn oldest_first(
        &mut self,
        id: usize,
        arrived: Result<Envelope>,
    ) -> Result<Envelope> {
        let receive = &self.receives[id];
        let (endpoint, filter, turn) = (receive.endpoint, receive.filter, receive.turn);
        let older = self.endpoints[endpoint.0]
            .matching
            .unclaimed
            .find(&filter)
            .filter(|&(_, other)| other < turn);
        let (Some((position, _)), Some(span), None) = (older, receive.span, &receive.orphaned)
        else {
            return arrived;
        };
        let payload = span.part(self.provider.prefix_size, usize::MAX);
        let unclaimed = &mut self.endpoints[endpoint.0].matching.unclaimed;
        // SAFETY: the provider is done with the span, and its owner has not been told so (rule 1).
        let older = unsafe {
            unclaimed.keep(turn, filter, arrived, payload);
            unclaimed.claim(position, Some(payload))
        };
        self.recall_receive(endpoint, id);
        older
    }

    /// Gives the message up if an older receive is waiting, having been used up by an immediate.
    #[inline]
    pub(super) fn yield_to_displaced(
        &mut self,
        id: usize,
        arrived: Result<Envelope>,
    ) -> Option<Result<Envelope>> {
        let receive = &self.receives[id];
        let endpoint = receive.endpoint;
        let matching = &mut self.endpoints[endpoint.0].matching;
        let is_older = |&other: &usize| self.receives[other].turn < receive.turn;
        let is_owed =
            self.provider.immediates_use_receives && matching.queue.front().is_some_and(is_older);
        let Some(span) = receive.span.filter(|_| is_owed) else {
            return Some(arrived);
        };
        let payload = span.part(self.provider.prefix_size, usize::MAX);
        // SAFETY: the provider is done with the span, and its owner has not been told so (rule 1).
        unsafe {
            matching
                .unclaimed
                .keep(receive.turn, receive.filter, arrived, payload)
        };
        None
    }

    /// A posted receive could wait in vain for a message that is now unclaimed. Cancelling it brings it
    /// back to the queue, where it finds that message. `done` is the receive that has just completed.
    fn recall_receive(&mut self, endpoint: EndpointId, done: usize) {
        let matching = &self.endpoints[endpoint.0].matching;
        if matching.posted == 0 {
            return;
        }
        let wants_one = |receive: &Receive| {
            receive.endpoint == endpoint
                && matches!(receive.phase, Phase::Posted(_))
                && !receive.is_withdrawn
                && matching.unclaimed.find(&receive.filter).is_some()
        };
        let candidates = self.receives.iter().filter(|&(id, receive)| {
            id != done && !matching.unresolved.contains(&id) && wants_one(receive)
        });
        if let Some((id, _)) = candidates.min_by_key(|(_, receive)| receive.turn) {
            // Where it cannot be cancelled, it trades the next message for this one.
            let _ = self.cancel_posted(id);
            self.endpoints[endpoint.0].matching.unresolved.push(id);
        }
    }
}
