//! The transmit queue of one peer: its order, the window that bounds it, and the posting of it.
//!
//! Each peer has its own, so that a stalled peer holds up no other. The reads and writes of a stream's link
//! wait in a second list, the *bulk* queue, which the stream's frames may pass.

use std::time::Duration;

use fabric_sys as sys;

use super::backoff::Backoff;
use super::pacer::Pacer;
use super::transfer::Owner;
use super::{Destination, Sender, Step, Tx, Verb};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::ids::PeerKey;
use crate::base::list::List;
use crate::base::platform;
use crate::mem::Span;
use crate::provider::Injects;
use crate::reactor::Core;
use crate::reactor::cm::Status;
use crate::reactor::cq::Operation;
use crate::reactor::stats::Stats;
use crate::reactor::waiters::{Ticket, Timeout, Timer, WaitQueue};
use crate::reactor::wire::{Answer, Wire};

/// A pause between retries that is this long is left to a timer, so that dead peers cost the living nothing.
const LONG_PAUSE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct PeerQueue {
    /// Transfers with steps left to post, in the order of their first poll (rule 4).
    transfers: List,
    bulk: List,
    pub(super) pacer: Pacer,
    /// Places in the window that contexts in flight hold.
    taken: u32,
    /// Injected since the last context. The next one takes their places along with its own (rule 7).
    untracked: u32,
    /// Something was sent since the last flush.
    pub(super) is_unflushed: bool,
    /// The flushes that the provider has. Their owners may give up on them, so a close cannot rely on those.
    pub(super) flushes: u32,
    /// The provider has refused a post, and a retry is scheduled.
    pub(super) is_blocked: bool,
    backoff: Backoff,
    /// Those who wait for room in the window.
    pub(super) senders: WaitQueue,
}

/// Why a queue stopped posting.
enum Halt {
    /// A completion, or a gate that is released, will let it go on.
    UntilCompletion,
    /// The provider refused, and will not say when to try again.
    UntilRetry,
}

impl PeerQueue {
    #[inline]
    pub(super) fn list(&mut self, is_bulk: bool) -> &mut List {
        if is_bulk {
            &mut self.bulk
        } else {
            &mut self.transfers
        }
    }

    /// The transfer that is to be posted next.
    #[inline]
    pub(super) fn front(&self) -> Option<usize> {
        self.transfers.front().or(self.bulk.front())
    }

    pub(super) fn is_busy(&self) -> bool {
        self.front().is_some() || self.taken > 0
    }

    #[inline]
    fn has_room(&self, window: u32) -> bool {
        self.taken + self.untracked < window
    }

    #[inline]
    fn is_clear(&self, window: u32, is_bulk: bool) -> bool {
        self.transfers.is_empty() && (!is_bulk || self.bulk.is_empty()) && self.has_room(window)
    }
}

impl Sender {
    /// Posts `step` with a context, which `operation` describes given the places that it takes.
    ///
    /// # Safety
    ///
    /// As for [`Wire::transmit`].
    #[inline(always)]
    unsafe fn post(
        &mut self,
        core: &mut Core,
        peer: PeerKey,
        (step, spans, addresses, flags): (&Step, &[Span], &[u64], u64),
        operation: impl FnOnce(u32) -> Operation,
    ) -> Result<Answer> {
        let (wire, queue) = (wire_to(core, peer)?, &mut self.queues[peer.index]);
        let Some(_entered) = core.workarounds.enter_peer(peer, true) else {
            return Ok(Answer::TryAgain);
        };
        let (places, flags) = (
            queue.untracked + 1,
            step.tracked_flags(&core.provider) | flags,
        );
        let answer = (core.cq.contexts()).post(peer.endpoint, operation(places), |context| {
            // SAFETY: the lock and the caller's promise, and we keep the context (rule 1).
            unsafe {
                wire.transmit(
                    &core.provider,
                    step,
                    (spans, addresses),
                    flags,
                    context.as_ptr(),
                )
            }
        })?;
        if answer == Answer::Accepted {
            (queue.taken, queue.untracked) = (queue.taken + places, 0);
            queue.is_unflushed = !matches!(step.verb, Verb::Flush);
            queue.flushes += u32::from(!queue.is_unflushed);
            self.in_flight += places as usize;
            let len = spans.iter().map(|span| span.len).sum::<usize>();
            core.waiters.activity.note_size(len);
            let len = len.saturating_sub(core.provider.prefix_size);
            count_posted(&mut core.stats, step.verb, len);
        }
        Ok(answer)
    }
}

impl Tx {
    /// Whether a transfer to `to` would be posted at once rather than queued.
    #[inline(always)]
    pub(crate) fn is_clear(&self, core: &Core, to: Destination) -> Result<bool> {
        let endpoint = &core.cm[to.endpoint];
        endpoint.takes_transfers()?;
        endpoint.peers().get(to.peer)?;
        let queue = &self.endpoints[to.endpoint].queues[to.peer.index];
        Ok(endpoint.status() == Status::Open && queue.is_clear(self.window, to.is_bulk))
    }

    pub(crate) fn check_clear(
        &mut self,
        core: &mut Core,
        to: Destination,
        ticket: Option<Ticket>,
    ) -> Option<Result<()>> {
        match self.is_clear(core, to) {
            Ok(false) => self.queue(to.key()).senders.enlist(ticket, &core.waiters),
            Ok(true) => {
                let senders = &mut self.queue(to.key()).senders;
                senders.wake_one(&mut core.waiters, Timeout::Senders(to.key()));
                Some(Ok(()))
            }
            Err(error) => Some(Err(error)),
        }
    }

    /// The one that was woken for room may not have come.
    pub(in crate::reactor) fn wake_more_senders(&mut self, core: &mut Core, peer: PeerKey) {
        let window = self.window;
        if let Some(queue) = self
            .find_queue(peer)
            .filter(|one| one.is_clear(window, true))
        {
            (queue.senders).escalate(&mut core.waiters, Timeout::Senders(peer));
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
        core: &mut Core,
        to: Destination,
        step: &Step,
        span: Span,
    ) -> Result<bool> {
        if !self.is_clear(core, to)? {
            return Ok(false);
        }
        // SAFETY: passed on from the caller.
        let answer = unsafe { self.inject(core, to.key(), step, span) };
        let is_watched = core.waiters.activity.is_watched() && self.unfinished == 0;
        if !(is_watched && core.provider.quirks.injects_leave_it_armed) {
            core.waiters.activity.touch();
        }
        let answer = answer.inspect_err(|_| {
            core.stats.errors += 1;
            core.cm.note_failed_post(to.key());
        });
        Ok(answer? == Answer::Accepted)
    }

    /// Posts from the head of the peer's queue for as long as it can.
    pub(in crate::reactor) fn post_queued(&mut self, core: &mut Core, peer: PeerKey) {
        while core.cm[peer.endpoint].status() == Status::Open {
            let (window, queue) = (self.window, self.queue(peer));
            let Some(id) = queue.front() else {
                if queue.has_room(window) {
                    (queue.senders).wake_one(&mut core.waiters, Timeout::Senders(peer));
                }
                return;
            };
            match self.post_steps(core, id) {
                Ok(None) => {}
                Ok(Some(Halt::UntilCompletion)) => return,
                Ok(Some(Halt::UntilRetry)) => return self.block(core, peer),
                Err(error) => {
                    core.cm.note_failed_post(peer);
                    self.transfers[id].failure.get_or_insert(error);
                }
            }
            self.dequeue(id);
            self.conclude(core, id);
        }
    }

    #[inline]
    pub(super) fn free_places(&mut self, peer: PeerKey, places: u32) {
        self.queue(peer).taken -= places;
        self.endpoints[peer.endpoint].in_flight -= places as usize;
    }

    /// Posts the transfer's remaining steps. `None` means that there are no more.
    fn post_steps(&mut self, core: &mut Core, id: usize) -> Result<Option<Halt>> {
        loop {
            let transfer = &mut self.transfers[id];
            let (peer, position) = (transfer.peer, transfer.next_step);
            let Some(step) = transfer.plan.steps.get(position) else {
                return Ok(None);
            };
            if transfer.is_gated() {
                return Ok(Some(Halt::UntilCompletion));
            }
            let sender = &mut self.endpoints[peer.endpoint];
            let is_fenced = step.flags & sys::FI_FENCE != 0;
            if is_fenced && core.provider.quirks.fence_blocks_link && sender.in_flight > 0 {
                // The last completion may be another peer's.
                return Ok(Some(Halt::UntilRetry));
            }
            let (queue, is_bulk) = (&mut sender.queues[peer.index], transfer.plan.is_bulk);
            let has_room = match is_bulk {
                // Some places are left for what may pass.
                true => {
                    queue.has_room(self.window - self.window / 8)
                        && queue.pacer.admits(platform::now)
                }
                false => queue.has_room(self.window),
            };
            if !has_room || step.after_the_rest && transfer.in_flight > 0 {
                return Ok(Some(Halt::UntilCompletion));
            }
            let answer = match transfer.plan.spans[step.spans.clone()] {
                [span] if step.can_inject(span.len, &core.provider) => {
                    let step = step.clone();
                    // SAFETY: the submitter keeps the span valid (rule 1).
                    unsafe { self.inject(core, peer, &step, span)? }
                }
                ref spans => {
                    let operation = |places| Operation::Step {
                        transfer: id,
                        step: position,
                        places,
                    };
                    // A provider may hold this post back for the next, so nothing of ours may hold that one.
                    let has_more = is_bulk
                        && transfer.plan.gate.is_none()
                        && (transfer.plan.steps.get(position + 1)).is_some_and(|next| {
                            matches!(next.verb, Verb::Read { .. })
                                && next.flags == step.flags
                                && !next.after_the_rest
                        })
                        && queue.has_room(self.window - self.window / 8 - 1)
                        && queue.pacer.would_admit_after(transfer.plan.len_of(step));
                    let more = if has_more { sys::FI_MORE } else { 0 };
                    let what = (step, spans, transfer.plan.addresses_of(step), more);
                    // SAFETY: the submitter keeps the spans valid (rule 1).
                    let answer = unsafe { sender.post(core, peer, what, operation)? };
                    transfer.in_flight += usize::from(answer == Answer::Accepted);
                    if is_bulk && answer == Answer::Accepted {
                        (sender.queues[peer.index].pacer).posted(transfer.plan.len_of(step));
                    }
                    answer
                }
            };
            if answer == Answer::TryAgain {
                return Ok((!self.refusal_ends_flush(core, id)).then_some(Halt::UntilRetry));
            }
            self.transfers[id].next_step += 1;
            self.queue(peer).backoff.reset();
        }
    }

    /// A provider with no link to the peer holds nothing for it, but one that is full refuses in the same
    /// way. Whoever awaits a flush frees memory on its word (rule 2), so that needs an idle endpoint. For
    /// the others a guess must do, because rxm never completes an atomic on a dead peer.
    fn refusal_ends_flush(&self, core: &Core, id: usize) -> bool {
        let flush = &self.transfers[id];
        let (endpoint, sender) = (
            &core.cm[flush.peer.endpoint],
            &self.endpoints[flush.peer.endpoint],
        );
        let queue = &sender.queues[flush.peer.index];
        match flush.owner {
            _ if !flush.plan.is_flush() || flush.next_step > 0 || endpoint.is_connection() => false,
            Owner::Future(_) => sender.in_flight == 0,
            Owner::Reactor(_) => {
                queue.taken == 0 && sender.in_flight <= core.provider.transmit_depth() / 2
                    || queue.backoff.has_lasted(endpoint.linger())
            }
        }
    }

    /// # Safety
    ///
    /// `span` must be readable during the call.
    #[inline(always)]
    unsafe fn inject(
        &mut self,
        core: &mut Core,
        peer: PeerKey,
        step: &Step,
        span: Span,
    ) -> Result<Answer> {
        let sender = &mut self.endpoints[peer.endpoint];
        let queue = &mut sender.queues[peer.index];
        if sender.needs_contexts || queue.untracked >= self.window / 2 {
            // SAFETY: passed on from the caller.
            return unsafe { self.inject_with_context(core, peer, step, span) };
        }
        let wire = wire_to(core, peer)?;
        let answer = match core.workarounds.enter_peer(peer, false) {
            // SAFETY: the lock, and the caller's promise.
            Some(_entered) => unsafe { wire.inject(step, span)? },
            None => Answer::TryAgain,
        };
        if answer == Answer::Accepted {
            count_posted(&mut core.stats, step.verb, span.len);
            if core.provider.quirks.injects != Injects::LeaveAtOnce {
                (queue.untracked, queue.is_unflushed) = (queue.untracked + 1, true);
            }
        }
        Ok(answer)
    }

    /// Kept apart, so that the usual way stays short.
    ///
    /// # Safety
    ///
    /// `span` must be readable during the call.
    #[inline(never)]
    unsafe fn inject_with_context(
        &mut self,
        core: &mut Core,
        peer: PeerKey,
        step: &Step,
        span: Span,
    ) -> Result<Answer> {
        let operation = |places| Operation::Inject {
            peer: peer.index,
            places,
        };
        let what = (step, &[span][..], &[][..], sys::FI_INJECT);
        // SAFETY: with this flag, the provider copies the bytes before it returns.
        let answer = unsafe { self.endpoints[peer.endpoint].post(core, peer, what, operation)? };
        if answer == Answer::Accepted {
            self.count_in(core, peer);
        }
        Ok(answer)
    }

    /// The queue of a peer that a timer or a retry names, which may have gone meanwhile.
    fn find_queue(&mut self, peer: PeerKey) -> Option<&mut PeerQueue> {
        (self.endpoints.get_mut(peer.endpoint)?.queues).get_mut(peer.index)
    }
}

/// Retries of the posts that the provider has refused.
impl Tx {
    #[inline]
    pub(in crate::reactor) fn has_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// The peers that have a refused post. Any of them may have gone meanwhile.
    pub(in crate::reactor) fn blocked(&self) -> &[PeerKey] {
        &self.blocked
    }

    pub(in crate::reactor) fn retry_blocked(&mut self, core: &mut Core) {
        // Those that are refused again join the end of the list.
        let count = self.blocked.len();
        for position in 0..count {
            self.retry(core, self.blocked[position]);
        }
        self.blocked.drain(..count);
    }

    pub(in crate::reactor) fn retry(&mut self, core: &mut Core, peer: PeerKey) {
        let Some(queue) = self.find_queue(peer).filter(|queue| queue.is_blocked) else {
            return;
        };
        if queue.front().is_none() {
            queue.backoff.reset();
        } else if core.provider.quirks.connects_on_retry {
            match queue.backoff.wait(platform::now()) {
                None => self.fail_if_refused(core, peer),
                Some(pause) if pause < LONG_PAUSE => return self.blocked.push(peer),
                Some(pause) => {
                    return (core.waiters).set_timer(
                        &mut Timer::default(),
                        pause,
                        Timeout::Retry(peer),
                    );
                }
            }
        }
        self.queue(peer).is_blocked = false;
        self.post_queued(core, peer);
    }

    /// Fails what waits for a peer at whose port nobody listens, lest it go to the port's next owner.
    #[cold]
    pub(super) fn fail_if_refused(&mut self, core: &mut Core, peer: PeerKey) {
        let queue = self.queue(peer);
        // An attempt from before the backoff began may be from before the peer came back.
        if let Some(since) = queue.backoff.since()
            && let Some(address) = core.cm[peer.endpoint].peers()[peer.index].address()
            && let Some(address) = address.socket_addr()
            && core.workarounds.was_refused(address, since)
        {
            queue.backoff.reset();
            let cause = format!("nobody listens at {address}, so the peer is gone");
            self.fail_queue(core, peer, &Error::new(ErrorKind::ConnectionLost, cause));
        }
    }

    fn block(&mut self, core: &mut Core, peer: PeerKey) {
        core.stats.retries += 1;
        if !std::mem::replace(&mut self.queue(peer).is_blocked, true) {
            self.blocked.push(peer);
            core.waiters.activity.replan();
        }
    }
}

#[inline(always)]
fn wire_to(core: &Core, peer: PeerKey) -> Result<Wire> {
    let endpoint = &core.cm[peer.endpoint];
    Ok(Wire {
        endpoint: endpoint.raw()?,
        peer: endpoint.peers()[peer.index].destination(),
    })
}

#[inline(always)]
fn count_posted(stats: &mut Stats, verb: Verb, len: usize) {
    let (operations, bytes) = match verb {
        Verb::Send { .. } => return stats.count_sent(len),
        Verb::Write { .. } => (&mut stats.writes, &mut stats.bytes_written),
        Verb::Read { .. } => (&mut stats.reads, &mut stats.bytes_read),
        Verb::Atomic { .. } => return stats.atomics += 1,
        Verb::Flush => return,
    };
    *operations += 1;
    *bytes = bytes.wrapping_add(len as u64);
}
