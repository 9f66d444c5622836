//! Cancels receives, and gets a message to the receive that is owed it when another took it: one whose handle
//! is gone, or a younger one (rule 3).

use fabric_sys as sys;

use super::posted::Phase;
use super::{Match, Rx};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::ids::EndpointId;
use crate::base::keep_for_ever;
use crate::mem::Envelope;
use crate::reactor::Core;
use crate::reactor::cm::Status;

impl Rx {
    /// Asks for the receive to end. It still completes, with a message if one got there first.
    pub(crate) fn withdraw(&mut self, core: &mut Core, id: usize) -> Result<()> {
        core.waiters.activity.replan();
        let receive = &mut self.receives[id];
        receive.is_withdrawn = true;
        if let Phase::Queued = receive.phase {
            let (endpoint, place) = (receive.endpoint, self.place_in_queue(id));
            self.endpoints[endpoint].queue.queued.remove(place);
            self.finish(core, id, Ok(Match::Nothing));
            self.post_queued(core, endpoint);
            return Ok(());
        }
        self.cancel(core, id)
    }

    /// The handle is gone. Whatever the receive has got, or gets, goes to a later one.
    pub(crate) fn abandon(&mut self, core: &mut Core, id: usize, memory: Box<dyn Send>) {
        let receive = &mut self.receives[id];
        match receive.phase {
            Phase::Leaked(_) => return keep_for_ever(memory),
            Phase::Posted(_) if receive.span.is_some() => {
                self.endpoints[receive.endpoint].queue.unresolved.push(id);
            }
            _ => {}
        }
        receive.abandoned = Some(memory);
        match receive.phase {
            Phase::Done(_) => self.remove_abandoned(core, id),
            // Where it cannot be cancelled, it stays posted and passes its message on.
            _ => _ = self.withdraw(core, id),
        }
    }

    /// Removes a receive that is done and has no handle, keeping its message for a later one.
    pub(super) fn remove_abandoned(&mut self, core: &mut Core, id: usize) {
        let receive = self.remove(id);
        let (endpoint, payload) = (receive.endpoint, receive.payload(&core.provider));
        let arrived = match receive.phase {
            Phase::Done(Ok(Match::Message(envelope))) => Some(Ok(envelope)),
            Phase::Done(Err(error)) if error.kind() == ErrorKind::MessageTooLarge => {
                Some(Err(error))
            }
            _ => None,
        };
        if let (Some(arrived), Some(payload)) = (arrived, payload) {
            let requeued = &mut self.endpoints[endpoint].queue.requeued;
            // SAFETY: we still own the memory, and the provider is done with it (rule 1).
            unsafe { requeued.keep(receive.origin, arrived, payload) };
            self.recall(core, endpoint);
        }
        (receive.abandoned.into_iter()).for_each(|memory| core.waiters.discard(memory));
        if core.cm[endpoint].status() < Status::Ended {
            self.repost_later(endpoint);
            core.waiters.activity.replan();
        }
    }

    /// Trades what a receive has got for an older message that it accepts, if one was requeued.
    #[inline]
    pub(super) fn oldest_first(
        &mut self,
        core: &mut Core,
        id: usize,
        arrived: Result<Envelope>,
    ) -> Result<Envelope> {
        let receive = &mut self.receives[id];
        let (endpoint, own) = (receive.endpoint, receive.origin);
        let requeued = &mut self.endpoints[endpoint].queue.requeued;
        let older = (requeued.find(&own.filter)).filter(|(_, other)| other.matched < own.matched);
        let (Some((position, origin)), None) = (older, &receive.abandoned) else {
            return arrived;
        };
        let Some(payload) = receive.payload(&core.provider) else {
            return arrived;
        };
        receive.origin.inherit(origin);
        receive.is_recalled = false;
        // SAFETY: the provider is done with the span, and its owner has not been told so (rule 1).
        let older = unsafe {
            requeued.keep(own, arrived, payload);
            requeued.claim(position, Some(payload))
        };
        self.recall(core, endpoint);
        older
    }

    /// Gives the message up if an older receive is waiting, having been used up by an immediate.
    #[inline]
    pub(super) fn yield_to_displaced(
        &mut self,
        core: &Core,
        id: usize,
        arrived: Result<Envelope>,
    ) -> Option<Result<Envelope>> {
        let receive = &self.receives[id];
        let queue = &mut self.endpoints[receive.endpoint].queue;
        let is_older =
            |&other: &usize| self.receives[other].origin.sequence < receive.origin.sequence;
        let is_owed =
            core.provider.immediates_use_receives && queue.queued.front().is_some_and(is_older);
        let Some(payload) = is_owed.then(|| receive.payload(&core.provider)).flatten() else {
            return Some(arrived);
        };
        // SAFETY: the provider is done with the span, and its owner has not been told so (rule 1).
        unsafe { queue.requeued.keep(receive.origin, arrived, payload) };
        None
    }

    /// A posted receive could wait in vain for a message that is now requeued. Cancelling it brings it
    /// back to the queue, where it finds that message.
    pub(super) fn recall(&mut self, core: &mut Core, endpoint: EndpointId) {
        let queue = &self.endpoints[endpoint].queue;
        let Some(first) = queue.requeued.first_posting() else {
            return;
        };
        let posted = (self.links.newest_first(queue.posted)).map(|id| (id, &self.receives[id]));
        let later = posted.take_while(|(_, receive)| receive.origin.posting > first);
        let owed = later.filter(|(id, receive)| {
            !receive.is_withdrawn
                && queue.requeued.find(&receive.origin.filter).is_some()
                && !queue.unresolved.contains(id)
        });
        if let Some((id, _)) = owed.min_by_key(|(_, receive)| receive.origin.sequence) {
            // Where it cannot be cancelled, it trades the next message for this one.
            let _ = self.cancel(core, id);
            self.receives[id].is_recalled = true;
            self.endpoints[endpoint].queue.unresolved.push(id);
        }
    }

    fn cancel(&mut self, core: &mut Core, id: usize) -> Result<()> {
        let receive = &mut self.receives[id];
        // Closing the endpoint has the same effect.
        let (Phase::Posted(context), Some(_), false, Ok(raw)) = (
            &receive.phase,
            receive.span,
            receive.is_cancelled,
            core.cm[receive.endpoint].raw(),
        ) else {
            return Ok(());
        };
        // SAFETY: the lock; the context is in flight on this endpoint.
        if unsafe { sys::fi_cancel(raw, context.as_ptr()) } == -(sys::FI_ENOSYS as isize) {
            let cause = "the provider cannot cancel a receive, so its message will go to a later one; \
                         local, tcp and verbs;ofi_rxm can";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        // Any other answer proves nothing; only the completion counts.
        receive.is_cancelled = true;
        core.workarounds.note_call();
        Ok(())
    }
}
