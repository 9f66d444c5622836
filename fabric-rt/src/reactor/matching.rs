//! Receives into the caller's buffers.

use std::collections::VecDeque;

use fabric_sys as sys;

use super::completions::Completion;
use super::contexts::{Context, Purpose};
use super::endpoint::Status;
use super::post::{Answer, Wire};
use super::unclaimed::Unclaimed;
use super::verdict::PEEK_ROOM;
use super::{EndpointId, Outcome, Reactor, Ticket, WaitList, rxm};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::keep_for_ever;
use crate::mem::{Envelope, Filter, Span};

/// How many messages dropped receives may leave behind before receives for others are refused.
const UNCLAIMED_LIMIT: usize = 1024;

#[derive(Default)]
pub(super) struct Matching {
    /// Receives that are not yet posted, in the order in which they were made.
    pub(super) queue: VecDeque<usize>,
    /// Posted receives that are orphaned or recalled. Until each ends, none that could want the same
    /// message is posted.
    pub(super) unresolved: Vec<usize>,
    pub(super) unclaimed: Unclaimed,
    pub(super) posted: usize,
    /// The turn of the receive that was posted last.
    last_posted: u64,
    next_turn: u64,
}

pub(super) struct Receive {
    pub(super) endpoint: EndpointId,
    pub(super) filter: Filter,
    /// `None` for a peek. It starts with the provider's prefix.
    pub(super) span: Option<Span>,
    pub(super) turn: u64,
    pub(super) phase: Phase,
    /// Its handle asked for it to be cancelled.
    pub(super) is_withdrawn: bool,
    /// We asked the provider to cancel it.
    pub(super) is_cancelled: bool,
    /// Its memory, once the handle is gone.
    pub(super) orphaned: Option<Box<dyn Send>>,
    waiting: WaitList,
}

pub(super) enum Phase {
    Queued,
    Posted(Context),
    Done(Result<Match>),
    Stranded(Error),
}

/// What a receive came to.
#[derive(Clone, Copy)]
pub(crate) enum Match {
    Message(Envelope),
    /// It was cancelled, or a peek found nothing.
    Nothing,
    EndOfStream,
}

impl Reactor {
    /// Starts a receive, or without a span a peek.
    ///
    /// # Safety
    ///
    /// The span must stay valid and untouched until [`check_receive`](Self::check_receive) says
    /// `Finished` or its owner is passed to [`abandon_receive`](Self::abandon_receive) (rule 1).
    pub(crate) unsafe fn start_receive(
        &mut self,
        id: EndpointId,
        filter: Filter,
        span: Option<Span>,
    ) -> Result<usize> {
        let endpoint = &mut self.endpoints[id.0];
        if filter.tag.is_none() && endpoint.inbox.is_some() {
            let cause = "this endpoint keeps its own receives posted; use recv, or open it with Receives::caller_posted";
            return Err(Error::invalid(cause));
        }
        let matching = &endpoint.matching;
        if matching.unclaimed.len() + matching.unresolved.len() >= UNCLAIMED_LIMIT
            && matching.unclaimed.find(&filter).is_none()
        {
            let cause = format!(
                "{UNCLAIMED_LIMIT} messages came to receives that were dropped; receive those first"
            );
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        if let Some(source) = filter.source {
            endpoint.lane_of(source)?;
            endpoint.lanes[source.lane].users += 1;
        }
        let receive = self.receives.insert(Receive {
            endpoint: id,
            filter,
            span,
            turn: endpoint.matching.next_turn,
            phase: Phase::Queued,
            is_withdrawn: false,
            is_cancelled: false,
            orphaned: None,
            waiting: WaitList::default(),
        });
        endpoint.matching.next_turn += 1;
        endpoint.matching.queue.push_back(receive);
        self.lease.touch();
        self.post_queued_receives(id);
        Ok(receive)
    }

    #[inline]
    pub(crate) fn check_receive(
        &mut self,
        id: usize,
        ticket: Option<Ticket>,
    ) -> Option<Outcome<Match>> {
        let receive = &mut self.receives[id];
        match &receive.phase {
            Phase::Queued | Phase::Posted(_) => self.waiters.enlist(&mut receive.waiting, ticket),
            Phase::Stranded(error) => Some(Outcome::Stuck(error.clone())),
            Phase::Done(result) => {
                let result = result.clone();
                self.receives.remove(id);
                Some(Outcome::Finished(result))
            }
        }
    }

    /// Like [`check_receive`](Self::check_receive), but leaves the outcome where it is. Gives the size
    /// of the message, if there is one.
    pub(crate) fn peek_at_receive(
        &mut self,
        id: usize,
        ticket: Option<Ticket>,
    ) -> Option<Option<usize>> {
        let receive = &mut self.receives[id];
        match &receive.phase {
            Phase::Queued | Phase::Posted(_) => self.waiters.enlist(&mut receive.waiting, ticket),
            Phase::Done(Ok(Match::Message(envelope))) => Some(Some(envelope.size)),
            Phase::Done(_) | Phase::Stranded(_) => Some(None),
        }
    }

    /// Asks for the receive to end. It still completes, with a message if one got there first.
    pub(crate) fn withdraw_receive(&mut self, id: usize) -> Result<()> {
        self.lease.replan();
        let receive = &mut self.receives[id];
        receive.is_withdrawn = true;
        if let Phase::Queued = receive.phase {
            let endpoint = receive.endpoint;
            self.endpoints[endpoint.0]
                .matching
                .queue
                .retain(|&queued| queued != id);
            self.finish_receive(id, Ok(Match::Nothing));
            self.post_queued_receives(endpoint);
            return Ok(());
        }
        self.cancel_posted(id)
    }

    /// The handle is gone. Whatever the receive has got, or gets, goes to a later one.
    pub(crate) fn abandon_receive(&mut self, id: usize, memory: Box<dyn Send>) {
        let receive = &mut self.receives[id];
        match receive.phase {
            Phase::Stranded(_) => return keep_for_ever(memory),
            Phase::Posted(_) if receive.span.is_some() => {
                self.endpoints[receive.endpoint.0]
                    .matching
                    .unresolved
                    .push(id);
            }
            _ => {}
        }
        receive.orphaned = Some(memory);
        match receive.phase {
            Phase::Done(_) => self.bury_orphan(id),
            // Where it cannot be cancelled, it stays posted and passes its message on.
            _ => _ = self.withdraw_receive(id),
        }
    }

    pub(super) fn post_queued_receives(&mut self, endpoint: EndpointId) {
        // Those before this position are held, and hold only the receives that could take their messages.
        let mut position = 0;
        while let Some(&id) = self.endpoints[endpoint.0].matching.queue.get(position) {
            let mut held = self.endpoints[endpoint.0].matching.queue.range(..position);
            let is_behind = held.any(|&other| {
                self.receives[other]
                    .filter
                    .overlaps(&self.receives[id].filter)
            });
            let result = match if is_behind {
                Admission::Held
            } else {
                self.admit_receive(id)
            } {
                Admission::Settled(result) => Some(result),
                Admission::Posted => None,
                Admission::Held => {
                    position += 1;
                    continue;
                }
                Admission::NoneNow => return,
            };
            self.endpoints[endpoint.0].matching.queue.remove(position);
            if let Some(result) = result {
                self.finish_receive(id, result);
            }
        }
    }

    #[inline]
    pub(super) fn receive_completed(&mut self, id: usize, completion: &Completion) {
        let endpoint = self.receives[id].endpoint;
        let matching = &mut self.endpoints[endpoint.0].matching;
        matching.posted -= 1;
        if !matching.unresolved.is_empty() {
            matching.unresolved.retain(|&other| other != id);
            self.mark_hungry(endpoint);
        }
        let receive = &mut self.receives[id];
        let was_cancelled =
            std::mem::take(&mut receive.is_cancelled) && completion.code == libc::ECANCELED;
        let (filter, is_withdrawn) = (receive.filter, receive.is_withdrawn);
        let arrived = match receive.span {
            None if completion.code == libc::ENOMSG => {
                return self.finish_receive(id, Ok(Match::Nothing));
            }
            None if completion.code != 0 => Some(Err(completion.error())),
            // Only a receive takes it away, so peeking again would never end.
            None if rxm::is_lost(completion.flags, completion.data) => {
                let empty = Completion {
                    flags: 0,
                    ..*completion
                };
                self.interpret(endpoint, &empty, PEEK_ROOM)
            }
            _ if was_cancelled => None,
            span => self.interpret(
                endpoint,
                completion,
                span.map_or(PEEK_ROOM, |span| span.len),
            ),
        };
        let arrived = arrived.and_then(|arrived| self.yield_to_displaced(id, arrived));
        match arrived {
            Some(result) => {
                let complete = |envelope: Envelope| Envelope {
                    source: envelope.source.or(filter.source),
                    tag: filter.tag.and(Some(completion.tag)),
                    ..envelope
                };
                let result = self.oldest_first(id, result.map(complete));
                self.finish_receive(id, result.map(Match::Message));
            }
            None if is_withdrawn => {
                self.mark_hungry(endpoint);
                self.finish_receive(id, Ok(Match::Nothing));
            }
            None => {
                // It came back empty and is still wanted, so it takes its old place in the queue.
                let turn = self.receives[id].turn;
                self.receives[id].phase = Phase::Queued;
                let queue = &mut self.endpoints[endpoint.0].matching.queue;
                let place = queue.partition_point(|&queued| self.receives[queued].turn < turn);
                queue.insert(place, id);
                self.mark_hungry(endpoint);
            }
        }
    }

    /// The provider never let go of this receive's memory (rule 2).
    pub(super) fn strand_receive(&mut self, id: usize) {
        let receive = &mut self.receives[id];
        let endpoint = &mut self.endpoints[receive.endpoint.0];
        endpoint.matching.unresolved.retain(|&other| other != id);
        receive.phase = Phase::Stranded(endpoint.reason_for_end());
        keep_for_ever(receive.orphaned.take());
        self.waiters.wake_all(&mut receive.waiting);
    }

    fn admit_receive(&mut self, id: usize) -> Admission {
        let receive = &self.receives[id];
        let (endpoint_id, filter, span) = (receive.endpoint, receive.filter, receive.span);
        let can_receive = self.can_receive(endpoint_id);
        let endpoint = &mut self.endpoints[endpoint_id.0];
        let matching = &mut endpoint.matching;

        let found = matching.unclaimed.find(&filter);
        let comes_first = |other: &Receive| match other.orphaned {
            Some(_) => found.is_none_or(|(_, turn)| other.turn < turn),
            None => other.turn < receive.turn,
        };
        let mut unresolved = matching
            .unresolved
            .iter()
            .map(|&other| &self.receives[other]);
        if unresolved.any(|other| other.filter.overlaps(&filter) && comes_first(other)) {
            return Admission::Held;
        }
        if let Some((position, _)) = found {
            let payload = span.map(|span| span.part(self.provider.prefix_size, usize::MAX));
            // SAFETY: the caller keeps the span valid and untouched, and it is not posted (rule 1).
            return Admission::Settled(
                unsafe { matching.unclaimed.claim(position, payload) }.map(Match::Message),
            );
        }
        // An immediate used it up. Behind younger ones it would miss its message, so it waits for them.
        if self.provider.immediates_use_receives
            && matching.posted > 0
            && receive.turn < matching.last_posted
        {
            return Admission::Held;
        }
        if endpoint.status == Status::Ended {
            return Admission::Settled(endpoint.end_of_stream::<()>().map(|_| Match::EndOfStream));
        }
        let (true, Ok(raw)) = (can_receive, endpoint.raw()) else {
            return Admission::NoneNow;
        };

        let peer = filter.source.map_or(sys::FI_ADDR_UNSPEC, |source| {
            endpoint.lanes[source.lane].source
        });
        let (wire, flags) = (
            Wire {
                endpoint: raw,
                peer,
            },
            if span.is_some() { 0 } else { sys::FI_PEEK },
        );
        let context = self
            .contexts
            .take(endpoint_id, Purpose::Receive { receive: id });
        // SAFETY: the lock; the caller keeps the span valid and untouched, and we the context (rule 1).
        let answer = self.queues.guarding(endpoint.queue, || unsafe {
            wire.receive(
                &self.provider,
                span.unwrap_or(Span::EMPTY),
                &filter,
                flags,
                context.as_ptr(),
            )
        });
        match answer {
            Ok(Answer::Accepted) => {
                self.receives[id].phase = Phase::Posted(context);
                endpoint.posted += 1;
                endpoint.matching.posted += 1;
                endpoint.matching.last_posted = self.receives[id].turn;
                if endpoint.status == Status::Draining {
                    self.mark_unsettled(endpoint_id);
                }
                Admission::Posted
            }
            refusal => {
                self.contexts.give_back(context);
                match refusal {
                    Err(error) if error.kind() != ErrorKind::ConnectionLost => {
                        Admission::Settled(Err(error))
                    }
                    refusal => {
                        self.receive_refused(endpoint_id, refusal.err());
                        Admission::NoneNow
                    }
                }
            }
        }
    }

    pub(super) fn cancel_posted(&mut self, id: usize) -> Result<()> {
        let receive = &mut self.receives[id];
        let (Phase::Posted(context), Some(_), false) =
            (&receive.phase, receive.span, receive.is_cancelled)
        else {
            return Ok(());
        };
        // Closing the endpoint has the same effect.
        let Ok(raw) = self.endpoints[receive.endpoint.0].raw() else {
            return Ok(());
        };
        // SAFETY: the lock; the context is in flight on this endpoint.
        if unsafe { sys::fi_cancel(raw, context.as_ptr()) } == -(sys::FI_ENOSYS as isize) {
            let cause = "the provider cannot cancel a receive, so its message will go to a later one; \
                         tcp, shm and verbs;ofi_rxm can";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        // Any other answer proves nothing; only the completion counts.
        receive.is_cancelled = true;
        self.queues.stir();
        Ok(())
    }

    #[inline]
    fn finish_receive(&mut self, id: usize, result: Result<Match>) {
        let receive = &mut self.receives[id];
        receive.phase = Phase::Done(result);
        self.waiters.wake_all(&mut receive.waiting);
        let (endpoint, source, is_orphan) = (
            receive.endpoint,
            receive.filter.source,
            receive.orphaned.is_some(),
        );
        if let Some(source) = source {
            self.leave_lane(endpoint, source.lane);
        }
        if is_orphan {
            self.bury_orphan(id);
        }
    }
}

impl Matching {
    #[inline]
    pub(super) fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }
}

enum Admission {
    Settled(Result<Match>),
    Posted,
    /// This receive must wait for another.
    Held,
    /// No receive can be posted now.
    NoneNow,
}
