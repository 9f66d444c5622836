//! The traffic to one peer: its order, the window that bounds it, and the posting of it.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use fabric_sys as sys;

use super::backoff::Backoff;
use super::completions::Completion;
use super::contexts::Purpose;
use super::endpoint::Status;
use super::post::{Answer, Wire};
use super::{EndpointId, Reactor, Step, Ticket, Verb, WaitList};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::platform;
use crate::mem::{PeerId, Span};
use crate::provider::Injects;
use crate::provider::workarounds::shm::LockGuard;
use crate::provider::workarounds::shm::Process;
use crate::provider::workarounds::tcp::{Refusal, Sockets};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Destination {
    pub(crate) endpoint: EndpointId,
    pub(crate) peer: PeerId,
}

/// Each peer has its own, so that a stalled peer holds up no other.
pub(super) struct Lane {
    pub(super) address: sys::fi_addr_t,
    /// Where its messages come from, which differs only if it is sent to under an alias.
    pub(super) source: sys::fi_addr_t,
    pub(super) turnstile: Option<LockGuard>,
    pub(super) process: Process,
    /// `None` once the peer is removed.
    pub(super) serial: Option<NonZeroU64>,
    /// Transfers with steps left to post, in the order of their first poll (rule 4).
    pub(super) queue: VecDeque<usize>,
    /// Places in the window that contexts in flight hold.
    pub(super) taken: u32,
    /// Injected since the last context. The next one takes their places along with its own (rule 7).
    untracked: u32,
    /// Transfers and receives that name this lane.
    pub(super) users: usize,
    /// Something was sent since the last flush.
    pub(super) unflushed: bool,
    pub(super) is_blocked: bool,
    pub(super) has_failed_post: bool,
    pub(super) is_listed_as_removed: bool,
    backoff: Backoff,
    /// Those who wait for room in the window.
    pub(super) waiting: WaitList,
}

/// Why a lane stopped posting.
enum Halt {
    /// A completion, or a gate that is released, will let it go on.
    UntilCompletion,
    /// The provider refused, and will not say when to try again.
    UntilRetry,
}

impl PeerId {
    pub(crate) const OF_CONNECTION: Self = Self {
        lane: 0,
        serial: NonZeroU64::MAX,
    };
}

impl Lane {
    pub(super) fn new(address: sys::fi_addr_t, serial: NonZeroU64) -> Self {
        Self {
            address,
            source: address,
            turnstile: None,
            process: Process::Unknown,
            serial: Some(serial),
            queue: VecDeque::new(),
            taken: 0,
            untracked: 0,
            users: 0,
            unflushed: false,
            is_blocked: false,
            has_failed_post: false,
            is_listed_as_removed: false,
            backoff: Backoff::default(),
            waiting: WaitList::default(),
        }
    }

    pub(super) fn of_connection() -> Self {
        Self::new(0, PeerId::OF_CONNECTION.serial)
    }

    #[inline]
    fn has_room(&self, window: u32) -> bool {
        self.taken + self.untracked < window
    }
}

impl Reactor {
    /// Whether a transfer to `to` would be posted at once rather than queued.
    #[inline(always)]
    pub(crate) fn is_clear(&self, to: Destination) -> Result<bool> {
        let endpoint = &self.endpoints[to.endpoint.0];
        endpoint.takes_transfers()?;
        let lane = endpoint.lane_of(to.peer)?;
        Ok(endpoint.status == Status::Open
            && lane.queue.is_empty()
            && lane.has_room(endpoint.window))
    }

    pub(crate) fn check_clear(
        &mut self,
        to: Destination,
        ticket: Option<Ticket>,
    ) -> Option<Result<()>> {
        match self.is_clear(to) {
            Ok(false) => {
                let lane = &mut self.endpoints[to.endpoint.0].lanes[to.peer.lane];
                self.waiters.enlist(&mut lane.waiting, ticket)
            }
            clear => Some(clear.map(drop)),
        }
    }

    /// The short way for a step that [can be injected](Step::can_inject). `false` means that it must
    /// be submitted after all.
    ///
    /// # Safety
    ///
    /// `span` must be readable during the call.
    #[inline(always)]
    pub(crate) unsafe fn try_inject(
        &mut self,
        to: Destination,
        step: &Step,
        span: Span,
    ) -> Result<bool> {
        if !self.is_clear(to)? {
            return Ok(false);
        }
        // SAFETY: passed on from the caller.
        let answer = unsafe { self.inject(to.endpoint, to.peer.lane, step, span) };
        self.lease.touch();
        let answer = answer.inspect_err(|_| {
            self.stats.errors += 1;
            self.endpoints[to.endpoint.0].lanes[to.peer.lane].has_failed_post = true;
        });
        Ok(answer? == Answer::Accepted)
    }

    /// Posts from the head of the lane's queue for as long as it can.
    pub(super) fn pump(&mut self, endpoint: EndpointId, lane: usize) {
        while self.endpoints[endpoint.0].status == Status::Open {
            let Some(state) = self.endpoints[endpoint.0].lanes.get_mut(lane) else {
                return;
            };
            let Some(&id) = state.queue.front() else {
                return self.waiters.wake_all(&mut state.waiting);
            };
            match self.post_steps(id) {
                Ok(None) => {}
                Ok(Some(Halt::UntilCompletion)) => return,
                Ok(Some(Halt::UntilRetry)) => return self.block(endpoint, lane),
                Err(error) => {
                    self.endpoints[endpoint.0].lanes[lane].has_failed_post = true;
                    self.transfers[id].failure.get_or_insert(error);
                }
            }
            self.dequeue(id);
            self.conclude(id);
        }
    }

    pub(super) fn retry_blocked(&mut self) {
        // Those that are refused again join the end of the list.
        let count = self.blocked.len();
        let now = self.provider.quirks.connects_on_retry.then(platform::now);
        let refusals = self.tcp.get().map(Sockets::take_refusals);
        for position in 0..count {
            let (endpoint, lane) = self.blocked[position];
            for refusal in refusals.iter().flatten() {
                self.fail_if_refused((endpoint, lane), refusal);
            }
            let Some(state) = self.endpoints[endpoint.0].lanes.get_mut(lane) else {
                continue;
            };
            if state.queue.is_empty() {
                state.backoff.reset();
            } else if now.is_some_and(|now| !state.backoff.take_turn(now)) {
                self.blocked.push((endpoint, lane));
                continue;
            }
            state.is_blocked = false;
            self.pump(endpoint, lane);
        }
        self.blocked.drain(..count);
    }

    /// Fails what waits for a peer at whose port nobody listens, lest it go to the port's next owner.
    #[cold]
    fn fail_if_refused(&mut self, (id, lane): (EndpointId, usize), refusal: &Refusal) {
        let endpoint = &self.endpoints[id.0];
        let is_its_port =
            (endpoint.socket_addr_of(lane)).is_some_and(|peer| refusal.leads_to(peer));
        // An older attempt may be from before the peer came back.
        if is_its_port && endpoint.lanes[lane].backoff.began_by(refusal.begun) {
            let cause = format!("nobody listens at {}, so the peer is gone", refusal.peer);
            self.fail_lane(id, lane, &Error::new(ErrorKind::ConnectionLost, cause));
        }
    }

    pub(super) fn inject_completed(
        &mut self,
        id: EndpointId,
        lane: usize,
        places: u32,
        completion: &Completion,
    ) {
        self.endpoints[id.0].lanes[lane].taken -= places;
        if completion.code != 0 {
            self.stats.errors += 1;
            let error = self.transmit_failed(id, Verb::Send { tag: None }, completion);
            self.report_undelivered(id, error);
        }
        self.transfer_left(id);
        self.leave_lane(id, lane);
        self.pump(id, lane);
    }

    /// Posts the transfer's remaining steps. `None` means that there are no more.
    fn post_steps(&mut self, id: usize) -> Result<Option<Halt>> {
        loop {
            let transfer = &mut self.transfers[id];
            let Some(step) = transfer.plan.steps.get(transfer.next_step) else {
                return Ok(None);
            };
            if (transfer.plan.gate.as_ref()).is_some_and(|gate| gate.released <= transfer.next_step)
            {
                return Ok(Some(Halt::UntilCompletion));
            }
            let (endpoint_id, lane_id) = (transfer.endpoint, transfer.lane);
            let endpoint = &mut self.endpoints[endpoint_id.0];
            let (raw, is_connection) = (endpoint.raw()?, endpoint.is_connection());
            if step.flags & sys::FI_FENCE != 0
                && self.provider.quirks.fence_blocks_link
                && !endpoint.is_sending_nothing()
            {
                // The last completion may be another lane's.
                return Ok(Some(Halt::UntilRetry));
            }
            let lane = &mut endpoint.lanes[lane_id];
            if !lane.has_room(endpoint.window) || step.after_the_rest && transfer.in_flight > 0 {
                return Ok(Some(Halt::UntilCompletion));
            }
            let is_flush = matches!(step.verb, Verb::Flush);
            let answer = match transfer.plan.spans[step.spans.clone()] {
                [span] if step.can_inject(span.len, &self.provider) => {
                    let step = step.clone();
                    // SAFETY: the submitter keeps the span valid (rule 1).
                    unsafe { self.inject(endpoint_id, lane_id, &step, span)? }
                }
                ref spans => {
                    // SAFETY: the pass ends with this block, in which the lane is borrowed.
                    let Some(_pass) = (unsafe { LockGuard::pass(&lane.turnstile) }) else {
                        return Ok(Some(Halt::UntilRetry));
                    };
                    self.queues.stir();
                    let places = lane.untracked + 1;
                    let context = self.contexts.take(
                        endpoint_id,
                        Purpose::Step {
                            transfer: id,
                            step: transfer.next_step,
                            places,
                        },
                    );
                    let wire = Wire {
                        endpoint: raw,
                        peer: lane.address,
                    };
                    // SAFETY: the lock; the submitter keeps the spans valid, and we the context (rule 1).
                    let answer = unsafe {
                        wire.transmit(
                            &self.provider,
                            step,
                            spans,
                            step.tracked_flags(&self.provider),
                            context.as_ptr(),
                        )
                    };
                    if matches!(answer, Ok(Answer::Accepted)) {
                        (lane.taken, lane.untracked, lane.unflushed) =
                            (lane.taken + places, 0, !is_flush);
                        endpoint.posted += 1;
                        transfer.in_flight += 1;
                        let len = spans.iter().map(|span| span.len).sum::<usize>();
                        self.lease.note_size(len);
                        let len = len.saturating_sub(self.provider.prefix_size);
                        self.stats.count_posted(&step.verb, len);
                    } else {
                        self.contexts.give_back(context);
                    }
                    answer?
                }
            };
            match answer {
                Answer::Accepted => {
                    self.transfers[id].next_step += 1;
                    self.endpoints[endpoint_id.0].lanes[lane_id].backoff.reset();
                }
                Answer::TryAgain
                    if is_flush
                        && self.transfers[id].next_step == 0
                        && !is_connection
                        && self.refusal_ends_flush(id) =>
                {
                    return Ok(None);
                }
                Answer::TryAgain => return Ok(Some(Halt::UntilRetry)),
            }
        }
    }

    /// A provider with no link to the peer holds nothing for it, but one that is full refuses in the same
    /// way. Whoever awaits a flush frees memory on its word (rule 2), so that needs an idle endpoint. For
    /// the others a guess must do, because rxm never completes an atomic on a dead peer.
    #[cold]
    fn refusal_ends_flush(&self, id: usize) -> bool {
        let flush = &self.transfers[id];
        let endpoint = &self.endpoints[flush.endpoint.0];
        if flush.is_awaited() {
            return endpoint.is_sending_nothing();
        }
        let taken = endpoint.lanes.iter().map(|(_, lane)| lane.taken as usize);
        let lane = &endpoint.lanes[flush.lane];
        lane.taken == 0 && taken.sum::<usize>() <= self.provider.transmit_depth() / 2
            || lane.backoff.has_lasted(endpoint.linger)
    }

    /// # Safety
    ///
    /// `span` must be readable during the call.
    #[inline(always)]
    unsafe fn inject(
        &mut self,
        id: EndpointId,
        lane_id: usize,
        step: &Step,
        span: Span,
    ) -> Result<Answer> {
        let endpoint = &mut self.endpoints[id.0];
        let raw = endpoint.raw()?;
        let lane = &mut endpoint.lanes[lane_id];
        // SAFETY: the pass ends with this call, in which the lane is borrowed.
        let Some(_pass) = (unsafe { LockGuard::pass(&lane.turnstile) }) else {
            return Ok(Answer::TryAgain);
        };
        let wire = Wire {
            endpoint: raw,
            peer: lane.address,
        };
        let injects = self.provider.quirks.injects;
        let would_be_missed = !self.provider.quirks.counts_injects && !endpoint.counters.is_empty();
        if injects != Injects::NeedCompletions
            && !would_be_missed
            && lane.untracked < endpoint.window / 2
        {
            // SAFETY: the lock, and the caller's promise.
            let answer = unsafe { wire.inject(step, span)? };
            if answer == Answer::Accepted {
                self.stats.count_posted(&step.verb, span.len);
                if injects != Injects::LeaveAtOnce {
                    lane.untracked += 1;
                    lane.unflushed = true;
                }
            }
            return Ok(answer);
        }
        // SAFETY: passed on from the caller, and the pass is still held.
        unsafe { self.inject_with_context((id, lane_id), wire, step, span) }
    }

    /// Kept apart, so that the usual way stays short.
    ///
    /// # Safety
    ///
    /// `span` must be readable during the call, and `wire` must be the lane's.
    #[inline(never)]
    unsafe fn inject_with_context(
        &mut self,
        (id, lane_id): (EndpointId, usize),
        wire: Wire,
        step: &Step,
        span: Span,
    ) -> Result<Answer> {
        let endpoint = &mut self.endpoints[id.0];
        let lane = &mut endpoint.lanes[lane_id];
        self.queues.stir();
        let places = lane.untracked + 1;
        let context = self.contexts.take(
            id,
            Purpose::Inject {
                lane: lane_id,
                places,
            },
        );
        let flags = step.tracked_flags(&self.provider) | sys::FI_INJECT;
        // SAFETY: the lock; the provider copies the bytes at once, and we keep the context (rule 1).
        let answer =
            unsafe { wire.transmit(&self.provider, step, &[span], flags, context.as_ptr()) };
        if matches!(answer, Ok(Answer::Accepted)) {
            (lane.taken, lane.untracked, lane.unflushed) = (lane.taken + places, 0, true);
            lane.users += 1;
            endpoint.posted += 1;
            endpoint.unfinished += 1;
            self.stats.count_posted(&step.verb, span.len);
        } else {
            self.contexts.give_back(context);
        }
        answer
    }

    fn block(&mut self, endpoint: EndpointId, lane: usize) {
        self.stats.retries += 1;
        if !std::mem::replace(&mut self.endpoints[endpoint.0].lanes[lane].is_blocked, true) {
            self.blocked.push((endpoint, lane));
            self.lease.replan();
        }
    }
}
