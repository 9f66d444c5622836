//! Receives into the caller's buffers.

use std::collections::VecDeque;

use fabric_sys as sys;

use super::Rx;
use super::requeued::{Origin, Requeued};
use super::status::PEEK_ROOM;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::ids::EndpointId;
use crate::base::keep_for_ever;
use crate::base::list::List;
use crate::mem::{Envelope, Filter, Span};
use crate::provider::{Provider, is_lost};
use crate::reactor::Core;
use crate::reactor::cm::Status;
use crate::reactor::cq::{Completion, Context, Operation};
use crate::reactor::waiters::{Handoff, Ticket, enlist};
use crate::reactor::wire::{Answer, Outcome, Wire};

/// How many messages dropped receives may leave behind before receives for others are refused.
const REQUEUED_LIMIT: usize = 1024;

/// One endpoint's receives.
#[derive(Default)]
pub(super) struct ReceiveQueue {
    /// Those that are not yet posted, in the order in which they were made.
    pub(super) queued: VecDeque<usize>,
    /// In the order of posting.
    pub(super) posted: List,
    /// Posted receives that were dropped or recalled. Until each ends, none that could want the same
    /// message is posted.
    pub(super) unresolved: Vec<usize>,
    pub(super) requeued: Requeued,
    /// The sequence number of the receive that was posted last.
    last_posted: u64,
    next_sequence: u64,
    postings: u64,
}

pub(super) struct Receive {
    pub(super) endpoint: EndpointId,
    pub(super) origin: Origin,
    /// `None` for a peek. It starts with the provider's prefix.
    pub(super) span: Option<Span>,
    pub(super) phase: Phase,
    /// Its handle asked for it to be cancelled.
    pub(super) is_withdrawn: bool,
    /// We asked the provider to cancel it.
    pub(super) is_cancelled: bool,
    /// We did so in order that it take a requeued message, and it has not yet.
    pub(super) is_recalled: bool,
    /// Its memory, once the handle is gone.
    pub(super) abandoned: Option<Box<dyn Send>>,
    owner: Option<Ticket>,
}

pub(super) enum Phase {
    Queued,
    Posted(Context),
    Done(Result<Match>),
    /// The provider never let go of its memory.
    Leaked(Error),
}

/// What a receive came to.
#[derive(Clone, Copy)]
pub(crate) enum Match {
    Message(Envelope),
    /// It was cancelled, or a peek found nothing.
    Nothing,
    EndOfStream,
}

enum Admission {
    Settled(Result<Match>),
    Posted,
    /// This receive must wait for another.
    Held,
    /// No receive can be posted now.
    NoneNow,
}

impl ReceiveQueue {
    #[inline]
    pub(super) fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    pub(super) fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }
}

impl Receive {
    /// Where its message goes.
    pub(super) fn payload(&self, provider: &Provider) -> Option<Span> {
        (self.span).map(|span| span.part(provider.prefix_size, usize::MAX))
    }
}

impl Rx {
    /// Starts a receive, or without a span a peek.
    ///
    /// # Safety
    ///
    /// The span must stay valid and untouched until the receive is reported as finished, or its owner is
    /// passed to [`abandon`](Self::abandon) (rule 1).
    pub(crate) unsafe fn start(
        &mut self,
        core: &mut Core,
        endpoint: EndpointId,
        filter: Filter,
        span: Option<Span>,
    ) -> Result<usize> {
        while let Some(taken) = self.handoffs.reclaim() {
            self.receives.remove(taken);
        }
        let receiver = &mut self.endpoints[endpoint];
        if filter.tag.is_none() && receiver.pool.is_some() {
            let cause = "this endpoint keeps its own receives posted; use recv, or open it with ReceiveBuffers::caller_posted";
            return Err(Error::invalid(cause));
        }
        let queue = &mut receiver.queue;
        if queue.requeued.len() + queue.unresolved.len() >= REQUEUED_LIMIT
            && queue.requeued.find(&filter).is_none()
        {
            let cause = format!(
                "{REQUEUED_LIMIT} messages came to receives that were dropped; receive those first"
            );
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        if let Some(source) = filter.source {
            core.cm[endpoint].peers().get(source)?;
            core.cm.retain_peer(endpoint.peer(source.index));
        }
        let id = self.receives.insert(Receive {
            endpoint,
            origin: Origin {
                filter,
                sequence: queue.next_sequence,
                matched: queue.next_sequence,
                posting: 0,
            },
            span,
            phase: Phase::Queued,
            is_withdrawn: false,
            is_cancelled: false,
            is_recalled: false,
            abandoned: None,
            owner: None,
        });
        queue.next_sequence += 1;
        queue.queued.push_back(id);
        core.waiters.activity.touch();
        self.post_queued(core, endpoint);
        Ok(id)
    }

    #[inline]
    pub(crate) fn check(&mut self, id: usize, ticket: Option<Ticket>) -> Option<Outcome<Match>> {
        let receive = &mut self.receives[id];
        match &receive.phase {
            Phase::Queued | Phase::Posted(_) => enlist(&mut receive.owner, ticket),
            Phase::Leaked(error) => Some(Outcome::Stuck(error.clone())),
            Phase::Done(result) => {
                let result = result.clone();
                self.remove(id);
                Some(Outcome::Finished(result))
            }
        }
    }

    /// Like [`check`](Self::check), but leaves the outcome where it is. Gives the size of the message, if
    /// there is one.
    pub(crate) fn check_size(
        &mut self,
        id: usize,
        ticket: Option<Ticket>,
    ) -> Option<Option<usize>> {
        let receive = &mut self.receives[id];
        match &receive.phase {
            Phase::Queued | Phase::Posted(_) => enlist(&mut receive.owner, ticket),
            Phase::Done(Ok(Match::Message(envelope))) => Some(Some(envelope.size)),
            Phase::Done(_) | Phase::Leaked(_) => Some(None),
        }
    }

    /// Where a parked future learns of its message. Having learnt of it there, the future must forget the id.
    #[inline]
    pub(crate) fn handoff(&mut self, id: usize) -> Handoff<Envelope> {
        self.handoffs.slot(id)
    }

    pub(super) fn post_queued(&mut self, core: &mut Core, endpoint: EndpointId) {
        // Those before this position are held, and hold only the receives that could take their messages.
        let mut position = 0;
        while let Some(&id) = self.endpoints[endpoint].queue.queued.get(position) {
            let filter = |id: usize| &self.receives[id].origin.filter;
            let mut held = self.endpoints[endpoint].queue.queued.range(..position);
            let admission = match held.any(|&other| filter(other).overlaps(filter(id))) {
                true => Admission::Held,
                false => self.admit(core, id),
            };
            let queued = &mut self.endpoints[endpoint].queue.queued;
            match admission {
                Admission::Held => position += 1,
                Admission::NoneNow => return,
                Admission::Posted => _ = queued.remove(position),
                Admission::Settled(result) => {
                    queued.remove(position);
                    self.finish(core, id, result);
                }
            }
        }
    }

    #[inline]
    pub(in crate::reactor) fn is_peek(&self, id: usize) -> bool {
        self.receives[id].span.is_none()
    }

    #[inline]
    pub(in crate::reactor) fn completed(
        &mut self,
        core: &mut Core,
        id: usize,
        completion: &Completion,
    ) {
        let endpoint = self.note_unposted(id);
        let receive = &mut self.receives[id];
        let was_cancelled =
            std::mem::take(&mut receive.is_cancelled) && completion.code == libc::ECANCELED;
        let (filter, is_withdrawn) = (receive.origin.filter, receive.is_withdrawn);
        let arrived = match receive.span {
            None if completion.code == libc::ENOMSG => {
                return self.finish(core, id, Ok(Match::Nothing));
            }
            None if completion.code != 0 => Some(Err(completion.error())),
            // Only a receive takes it away, so peeking again would never end.
            None if is_lost(completion.flags, completion.data) => {
                let empty = Completion {
                    flags: 0,
                    ..*completion
                };
                self.interpret(core, endpoint, &empty, PEEK_ROOM)
            }
            _ if was_cancelled => None,
            span => self.interpret(
                core,
                endpoint,
                completion,
                span.map_or(PEEK_ROOM, |span| span.len),
            ),
        };
        match arrived.and_then(|arrived| self.yield_to_displaced(core, id, arrived)) {
            Some(result) => {
                let complete = |envelope: Envelope| Envelope {
                    source: envelope.source.or(filter.source),
                    tag: filter.tag.and(Some(completion.tag)),
                    ..envelope
                };
                let result = self.oldest_first(core, id, result.map(complete));
                return self.finish(core, id, result.map(Match::Message));
            }
            None if is_withdrawn => self.finish(core, id, Ok(Match::Nothing)),
            // It came back empty and is still wanted, so it takes its old place in the queue.
            None => {
                self.receives[id].phase = Phase::Queued;
                let place = self.place_in_queue(id);
                self.endpoints[endpoint].queue.queued.insert(place, id);
            }
        }
        self.repost_later(endpoint);
    }

    /// The provider never let go of this receive's memory (rule 2).
    pub(in crate::reactor) fn leak(&mut self, core: &mut Core, id: usize) {
        let endpoint = self.note_unposted(id);
        let receive = &mut self.receives[id];
        receive.phase = Phase::Leaked(core.cm[endpoint].reason_for_end());
        keep_for_ever(receive.abandoned.take());
        core.waiters.wake_owner(&mut receive.owner);
    }

    pub(super) fn place_in_queue(&self, id: usize) -> usize {
        let sequence = |id: usize| self.receives[id].origin.sequence;
        let queued = &self.endpoints[self.receives[id].endpoint].queue.queued;
        queued.partition_point(|&other| sequence(other) < sequence(id))
    }

    #[inline]
    pub(super) fn remove(&mut self, id: usize) -> Receive {
        self.handoffs.revoke(id);
        self.receives.remove(id)
    }

    #[inline]
    pub(super) fn finish(&mut self, core: &mut Core, id: usize, result: Result<Match>) {
        let receive = &mut self.receives[id];
        let message = match result {
            Ok(Match::Message(envelope)) => Some(envelope),
            _ => None,
        };
        receive.phase = Phase::Done(result);
        (self.handoffs).finish(id, &mut receive.owner, message, &mut core.waiters);
        if let Some(source) = receive.origin.filter.source {
            (core.cm).release_peer(receive.endpoint.peer(source.index), &core.workarounds);
        }
        let (endpoint, is_abandoned) = (receive.endpoint, receive.abandoned.is_some());
        if std::mem::take(&mut receive.is_recalled) {
            self.recall(core, endpoint);
        }
        if is_abandoned {
            self.remove_abandoned(core, id);
        }
    }

    #[inline]
    fn note_unposted(&mut self, id: usize) -> EndpointId {
        let endpoint = self.receives[id].endpoint;
        let queue = &mut self.endpoints[endpoint].queue;
        self.links.remove(&mut queue.posted, id);
        if !queue.unresolved.is_empty() {
            queue.unresolved.retain(|&other| other != id);
            self.repost_later(endpoint);
        }
        endpoint
    }

    fn admit(&mut self, core: &mut Core, id: usize) -> Admission {
        let receive = &self.receives[id];
        let (endpoint_id, span) = (receive.endpoint, receive.span);
        let Origin {
            filter, sequence, ..
        } = receive.origin;
        let (endpoint, queue) = (
            &core.cm[endpoint_id],
            &mut self.endpoints[endpoint_id].queue,
        );

        let found = queue.requeued.find(&filter);
        let comes_first = |other: &Receive| match other.abandoned {
            Some(_) => found.is_none_or(|(_, origin)| other.origin.sequence < origin.matched),
            None => other.origin.sequence < sequence,
        };
        let mut unresolved = queue.unresolved.iter().map(|&other| &self.receives[other]);
        if unresolved.any(|other| other.origin.filter.overlaps(&filter) && comes_first(other)) {
            return Admission::Held;
        }
        if let Some((position, origin)) = found {
            // SAFETY: the caller keeps the span valid and untouched, and it is not posted (rule 1).
            let claimed = unsafe {
                queue
                    .requeued
                    .claim(position, receive.payload(&core.provider))
            };
            let receive = &mut self.receives[id];
            receive.origin.inherit(origin);
            receive.is_recalled = false;
            return Admission::Settled(claimed.map(Match::Message));
        }
        // An immediate used it up. Behind younger ones it would miss its message, so it waits for them.
        if core.provider.immediates_use_receives
            && queue.has_posted()
            && sequence < queue.last_posted
        {
            return Admission::Held;
        }
        if endpoint.status() == Status::Ended {
            return Admission::Settled(endpoint.end_of_stream::<()>().map(|_| Match::EndOfStream));
        }
        let (true, Ok(raw)) = (endpoint.can_receive(), endpoint.raw()) else {
            return Admission::NoneNow;
        };

        let mut wire = Wire::from_anybody(raw);
        if let Some(source) = filter.source {
            wire.peer = endpoint.peers()[source.index].source();
        }
        let (span, flags) = span.map_or((Span::EMPTY, sys::FI_PEEK), |span| (span, 0));
        // An empty message that waits for a receive is handed over only by a read.
        core.cq.activate(endpoint.queue());
        let mut phase = Phase::Queued;
        let post = |context: Context| match core.workarounds.enter(endpoint_id) {
            Some(_entered) => {
                phase = Phase::Posted(context);
                // SAFETY: the lock; the caller keeps the span valid and untouched, and we the context (rule 1).
                unsafe { wire.receive(&core.provider, span, &filter, flags, context.as_ptr()) }
            }
            None => Ok(Answer::TryAgain),
        };
        match (core.cq.contexts()).post(endpoint_id, Operation::Receive { receive: id }, post) {
            Ok(Answer::Accepted) => {
                (queue.last_posted, queue.postings) = (sequence, queue.postings + 1);
                let receive = &mut self.receives[id];
                (receive.phase, receive.origin.posting, receive.is_recalled) =
                    (phase, queue.postings, false);
                self.links.push_back(&mut queue.posted, id);
                if endpoint.status() == Status::Draining {
                    core.schedule(endpoint_id);
                }
                Admission::Posted
            }
            Err(error) if error.kind() != ErrorKind::ConnectionLost => {
                Admission::Settled(Err(error))
            }
            refusal => {
                self.refused(core, endpoint_id, refusal.err());
                Admission::NoneNow
            }
        }
    }
}
