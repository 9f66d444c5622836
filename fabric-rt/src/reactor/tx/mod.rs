//! The transmit side: each outgoing transfer, from its submission to its end.
//!
//! A transfer joins its peer's [`queue`], which posts it. [`complete`] ends it.

mod atomics;
mod backoff;
mod complete;
mod gate;
mod pacer;
mod plan;
mod post;
mod queue;
mod transfer;

use std::time::Duration;

use slab::Slab;

pub(crate) use self::atomics::{AtomicForm, AtomicKind, atomic_limit, check_atomic};
pub(crate) use self::gate::{GateId, PostGate};
pub(crate) use self::pacer::BULK_STEP;
pub(crate) use self::plan::{Plan, Step, Verb};
use self::queue::PeerQueue;
use self::transfer::{Owner, Stuck, Transfer};
use super::Core;
use super::waiters::{Handoff, Handoffs, Ticket, Timeout, Timer, enlist};
use super::wire::Outcome;
use crate::base::error::Result;
use crate::base::ids::{EndpointId, PeerKey, PerEndpoint, put};
use crate::base::list::Links;
use crate::mem::PeerId;
use crate::provider::{Injects, Provider};

/// The most transfers that one peer has in flight. More would only cost memory.
const MAX_WINDOW: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Destination {
    pub(crate) endpoint: EndpointId,
    pub(crate) peer: PeerId,
    /// Its transfers are paced, and let the peer's other transfers pass.
    pub(crate) is_bulk: bool,
}

pub(crate) struct Tx {
    endpoints: PerEndpoint<Sender>,
    transfers: Slab<Transfer>,
    /// Those of the peers' queues.
    links: Links,
    handoffs: Handoffs<()>,
    /// Peers whose next post is tried again at the next progress.
    blocked: Vec<PeerKey>,
    window: u32,
    unfinished: usize,
}

#[derive(Default)]
struct Sender {
    queues: Vec<PeerQueue>,
    /// The places in its peers' windows that contexts in flight hold.
    in_flight: usize,
    /// Transfers that an orderly close must wait for.
    unfinished: usize,
    /// Its counters would miss what is injected with no context.
    needs_contexts: bool,
}

impl Destination {
    #[inline]
    pub(super) fn key(self) -> PeerKey {
        self.endpoint.peer(self.peer.index)
    }
}

/// What a transfer's future calls.
impl Tx {
    /// Gives a transfer its place in the order, and posts as much of it as can go now.
    ///
    /// # Safety
    ///
    /// The plan's spans must stay valid, and be left alone as their verbs need, until the transfer is
    /// reported as finished or their owner is passed to [`abandon`](Self::abandon) or
    /// [`detach`](Self::detach) (rule 1).
    pub(crate) unsafe fn submit(
        &mut self,
        core: &mut Core,
        to: Destination,
        mut plan: Plan,
        limit: Option<Duration>,
    ) -> Result<usize> {
        self.is_clear(core, to)?;
        if let Some(Verb::Atomic { kind, count, .. }) = plan.steps.first().map(|step| step.verb) {
            check_atomic(core, to.endpoint, kind, count)?;
        }
        core.waiters.activity.touch();
        plan.is_bulk = to.is_bulk;
        Ok(self.enqueue(core, to.key(), plan, limit, Owner::Future(None)))
    }

    #[inline]
    pub(crate) fn check(&mut self, id: usize, ticket: Option<Ticket>) -> Option<Outcome<()>> {
        let transfer = &mut self.transfers[id];
        if transfer.is_over() {
            return Some(Outcome::Finished(
                self.remove(id).failure.map_or(Ok(()), Err),
            ));
        }
        match (&transfer.failure, &mut transfer.owner) {
            (Some(failure), _) if transfer.stuck.is_some() => Some(Outcome::Stuck(failure.clone())),
            (_, Owner::Future(owner)) => enlist(owner, ticket),
            (_, Owner::Reactor(_)) => None,
        }
    }

    /// Where a parked future learns that the transfer has finished well. Having learnt it there, the future
    /// must forget the id.
    #[inline]
    pub(crate) fn handoff(&mut self, id: usize) -> Handoff<()> {
        self.handoffs.slot(id)
    }

    /// The future is gone. The transfer is withdrawn if none of it was posted, and else goes whole.
    pub(crate) fn abandon(&mut self, core: &mut Core, id: usize, memory: Box<dyn Send>) {
        let transfer = &self.transfers[id];
        if transfer.is_queued && transfer.next_step == 0 {
            let peer = transfer.peer;
            self.dequeue(id);
            self.conclude(core, id);
            self.post_queued(core, peer);
        }
        self.take_over(core, id, memory);
    }

    /// Lets the transfer run to its end with nobody waiting.
    pub(crate) fn detach(&mut self, core: &mut Core, id: usize, memory: Box<dyn Send>) {
        self.transfers[id].is_promised = true;
        self.take_over(core, id, memory);
    }

    fn take_over(&mut self, core: &mut Core, id: usize, memory: Box<dyn Send>) {
        let transfer = &mut self.transfers[id];
        if transfer.stuck == Some(Stuck::ForEver) {
            self.leak(core, id, memory);
        } else if transfer.is_over() {
            self.remove(id);
            core.waiters.discard(memory);
        } else {
            transfer.owner = Owner::Reactor(memory);
        }
    }

    fn enqueue(
        &mut self,
        core: &mut Core,
        peer: PeerKey,
        mut plan: Plan,
        limit: Option<Duration>,
        owner: Owner,
    ) -> usize {
        while let Some(taken) = self.handoffs.reclaim() {
            self.transfers.remove(taken);
        }
        // A flush speaks for all that came before it.
        plan.is_bulk |= plan.is_flush() && !self.queue(peer).list(true).is_empty();
        let (is_bulk, seen_completions) = (plan.is_bulk, self.queue(peer).pacer.completions);
        let is_first = self.queue(peer).list(is_bulk).is_empty();
        let is_blocked = self.queue(peer).is_blocked;
        if is_blocked {
            self.fail_if_refused(core, peer);
        }
        let (id, mut timer) = (self.transfers.vacant_key(), Timer::default());
        if let Some(limit) = limit {
            (core.waiters).set_timer(&mut timer, limit, Timeout::Transfer(id));
        }
        self.transfers.insert(Transfer {
            peer,
            plan,
            next_step: 0,
            in_flight: 0,
            is_queued: true,
            is_counted: true,
            is_promised: matches!(owner, Owner::Reactor(_)),
            stuck: None,
            failure: None,
            timer,
            seen_completions,
            owner,
        });
        self.count_in(core, peer);
        let queue = &mut self.endpoints[peer.endpoint].queues[peer.index];
        self.links.push_back(queue.list(is_bulk), id);
        if is_first || is_blocked {
            self.post_queued(core, peer);
        }
        id
    }

    #[inline]
    fn dequeue(&mut self, id: usize) {
        let Transfer {
            peer,
            is_queued,
            plan,
            ..
        } = &mut self.transfers[id];
        if std::mem::take(is_queued) {
            let queue = &mut self.endpoints[peer.endpoint].queues[peer.index];
            self.links.remove(queue.list(plan.is_bulk), id);
        }
    }

    #[inline]
    fn remove(&mut self, id: usize) -> Transfer {
        self.handoffs.revoke(id);
        self.transfers.remove(id)
    }

    /// Something has begun that the peer's removal and an orderly close must wait for.
    #[inline]
    fn count_in(&mut self, core: &mut Core, peer: PeerKey) {
        core.cm.retain_peer(peer);
        self.endpoints[peer.endpoint].unfinished += 1;
        self.unfinished += 1;
    }

    #[inline]
    fn count_out(&mut self, core: &mut Core, id: EndpointId) {
        self.endpoints[id].unfinished -= 1;
        self.unfinished -= 1;
        if self.endpoints[id].unfinished == 0 && core.cm[id].is_closing() {
            core.schedule(id);
        }
    }

    #[inline]
    fn queue(&mut self, peer: PeerKey) -> &mut PeerQueue {
        &mut self.endpoints[peer.endpoint].queues[peer.index]
    }
}

/// What the reactor calls as endpoints and peers come and go.
impl Tx {
    pub(super) fn new(provider: &Provider) -> Self {
        Self {
            endpoints: PerEndpoint::default(),
            transfers: Slab::new(),
            links: Links::default(),
            handoffs: Handoffs::default(),
            blocked: Vec::new(),
            window: provider.transmit_depth().min(MAX_WINDOW) as u32,
            unfinished: 0,
        }
    }

    pub(super) fn add_endpoint(&mut self, core: &Core, id: EndpointId, has_counters: bool) {
        let quirks = &core.provider.quirks;
        let needs_contexts =
            quirks.injects == Injects::NeedCompletions || has_counters && !quirks.counts_injects;
        let sender = Sender {
            needs_contexts,
            ..Sender::default()
        };
        self.endpoints.insert(id, sender);
        if core.cm[id].is_connection() {
            self.add_peer(id.peer(0));
        }
    }

    pub(super) fn add_peer(&mut self, peer: PeerKey) {
        let queues = &mut self.endpoints[peer.endpoint].queues;
        put(queues, peer.index, PeerQueue::default());
    }

    pub(super) fn remove_endpoint(&mut self, id: EndpointId) {
        self.unfinished -= self.endpoints.remove(id).map_or(0, |one| one.unfinished);
    }

    /// The peer takes no more transfers. This wakes those who wait for room, and queues the write that proves
    /// that all earlier ones have arrived, where one is needed.
    pub(super) fn close_peer(&mut self, core: &mut Core, peer: PeerKey) {
        let queue = self.queue(peer);
        queue.senders.wake_all(&mut core.waiters);
        let is_needed =
            std::mem::take(&mut queue.is_unflushed) || queue.flushes > 0 || queue.front().is_some();
        if is_needed && core.provider.quirks.injects == Injects::FlushedByEmptyWrite {
            self.send_empty_write(core, peer, None);
        }
    }

    /// Wakes those who wait for room at a peer that has been removed from an endpoint that sends no more.
    pub(super) fn wake_senders(&mut self, core: &mut Core, peer: PeerKey) {
        self.queue(peer).senders.wake_all(&mut core.waiters);
    }

    pub(super) fn send_empty_write(
        &mut self,
        core: &mut Core,
        peer: PeerKey,
        limit: Option<Duration>,
    ) {
        let mut plan = Plan::default();
        plan.steps.push(Step::FLUSH);
        self.enqueue(core, peer, plan, limit, Owner::Reactor(Box::new(())));
    }

    /// Whether the provider has any of the endpoint's transfers.
    #[inline]
    pub(super) fn has_posted(&self, id: EndpointId) -> bool {
        self.endpoints[id].in_flight > 0
    }

    /// Whether anything for the peer is queued or in flight. The peer need not exist.
    pub(super) fn is_sending_to(&self, peer: PeerKey) -> bool {
        let queue = (self.endpoints.get(peer.endpoint)).and_then(|one| one.queues.get(peer.index));
        queue.is_some_and(PeerQueue::is_busy)
    }

    /// Whether an orderly close of the endpoint would have to wait.
    pub(super) fn has_unfinished(&self, id: EndpointId) -> bool {
        self.endpoints[id].unfinished > 0
    }

    /// The number of transfers, with those whose futures have yet to see them finish.
    pub(super) fn len(&self) -> usize {
        self.transfers.len()
    }

    #[inline]
    pub(super) fn unfinished(&self) -> usize {
        self.unfinished
    }
}
