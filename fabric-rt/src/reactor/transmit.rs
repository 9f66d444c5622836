//! The life cycle of an outgoing transfer.

use std::time::{Duration, Instant};

use super::completions::Completion;
use super::endpoint::Status;
use super::{
    Deadline, Destination, EndpointId, Plan, PostGate, Reactor, Step, Ticket, Verb, WaitList,
};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::foreign::log;
use crate::base::keep_for_ever;
use crate::provider::Injects;

pub(super) struct Transfer {
    pub(super) endpoint: EndpointId,
    pub(super) lane: usize,
    pub(super) plan: Plan,
    pub(super) next_step: usize,
    pub(super) in_flight: usize,
    is_queued: bool,
    /// An orderly close is waiting for it.
    pub(super) is_counted: bool,
    /// It stands for something that was reported as sent, so the end of the process waits for it too.
    pub(super) is_promised: bool,
    /// The provider may hold its memory for a long time yet, so its future should not wait.
    stuck: Option<Stuck>,
    pub(super) failure: Option<Error>,
    deadline: Deadline,
    owner: Owner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stuck {
    UntilCompletion,
    ForEver,
}

/// Who has the transfer's memory.
enum Owner {
    Future(WaitList),
    Reactor(Box<dyn Send>),
}

/// How an operation ended.
pub(crate) enum Outcome<T> {
    /// The provider is done with its memory.
    Finished(Result<T>),
    /// It failed, but the provider is not done, so the future must abandon it.
    Stuck(Error),
}

impl Transfer {
    #[inline]
    pub(super) fn is_done_with_provider(&self) -> bool {
        !self.is_queued && self.in_flight == 0
    }

    /// Whether it has failed or was withdrawn.
    pub(super) fn is_given_up(&self) -> bool {
        self.failure.is_some() || !self.is_queued && self.next_step < self.plan.steps.len()
    }

    pub(super) fn is_awaited(&self) -> bool {
        matches!(self.owner, Owner::Future(_))
    }

    /// A flush fails when the peer closes first, which it may well do once it has everything.
    fn is_flush(&self) -> bool {
        (self.plan.steps.first()).is_some_and(|step| matches!(step.verb, Verb::Flush))
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.is_done_with_provider() && self.plan.gate.is_none()
    }
}

impl Reactor {
    /// Gives a transfer its place in the order, and posts as much of it as can go now.
    ///
    /// # Safety
    ///
    /// The plan's spans must stay valid, and be left alone as their verbs need, until
    /// [`check_transfer`](Self::check_transfer) says `Finished` or their owner is passed to
    /// [`abandon_transfer`](Self::abandon_transfer) or [`detach_transfer`](Self::detach_transfer)
    /// (rule 1).
    pub(crate) unsafe fn submit(
        &mut self,
        to: Destination,
        plan: Plan,
        limit: Option<Duration>,
    ) -> Result<usize> {
        self.is_clear(to)?;
        if let Some(&Step {
            verb: Verb::Atomic { kind, count, .. },
            ..
        }) = plan.steps.first()
        {
            let most = self.atomic_limit(to.endpoint, kind)?;
            if count > most {
                let cause = format!("{count} elements exceed the provider's limit of {most}");
                return Err(Error::new(ErrorKind::MessageTooLarge, cause));
            }
        }
        self.lease.touch();
        let owner = Owner::Future(WaitList::default());
        Ok(self.enqueue(to.endpoint, to.peer.lane, plan, limit, owner))
    }

    #[inline]
    pub(crate) fn check_transfer(
        &mut self,
        id: usize,
        ticket: Option<Ticket>,
    ) -> Option<Outcome<()>> {
        let transfer = &mut self.transfers[id];
        if transfer.is_over() {
            let failure = self.transfers.remove(id).failure;
            return Some(Outcome::Finished(failure.map_or(Ok(()), Err)));
        }
        match (&transfer.failure, &mut transfer.owner) {
            (Some(failure), _) if transfer.stuck.is_some() => Some(Outcome::Stuck(failure.clone())),
            (_, Owner::Future(waiting)) => self.waiters.enlist(waiting, ticket),
            (_, Owner::Reactor(_)) => None,
        }
    }

    /// The future is gone. The transfer is withdrawn if none of it was posted, and else goes whole.
    pub(crate) fn abandon_transfer(&mut self, id: usize, memory: Box<dyn Send>) {
        let transfer = &self.transfers[id];
        if transfer.is_queued && transfer.next_step == 0 {
            let (endpoint, lane) = (transfer.endpoint, transfer.lane);
            self.dequeue(id);
            self.conclude(id);
            self.pump(endpoint, lane);
        }
        self.take_over(id, memory);
    }

    /// Lets the transfer run to its end with nobody waiting.
    pub(crate) fn detach_transfer(&mut self, id: usize, memory: Box<dyn Send>) {
        self.transfers[id].is_promised = true;
        self.take_over(id, memory);
    }

    fn take_over(&mut self, id: usize, memory: Box<dyn Send>) {
        let transfer = &mut self.transfers[id];
        if transfer.stuck == Some(Stuck::ForEver) {
            self.leak_transfer(id, memory);
        } else if !transfer.is_over() {
            transfer.owner = Owner::Reactor(memory);
        } else {
            self.transfers.remove(id);
            self.waiters.discard_boxed(memory);
        }
    }

    /// Queues the write that proves that all before it on this lane has arrived, where one is needed.
    pub(super) fn flush(&mut self, endpoint: EndpointId, lane: usize) {
        let state = &mut self.endpoints[endpoint.0].lanes[lane];
        let needed = std::mem::take(&mut state.unflushed) || !state.queue.is_empty();
        if needed && self.provider.quirks.injects == Injects::FlushedByEmptyWrite {
            self.send_empty_write(endpoint, lane, None);
        }
    }

    pub(super) fn send_empty_write(
        &mut self,
        endpoint: EndpointId,
        lane: usize,
        limit: Option<Duration>,
    ) {
        let mut plan = Plan::default();
        plan.steps.push(Step::FLUSH);
        self.enqueue(endpoint, lane, plan, limit, Owner::Reactor(Box::new(())));
    }

    #[inline]
    pub(super) fn step_completed(
        &mut self,
        (id, step): (usize, usize),
        places: u32,
        completion: &Completion,
    ) {
        let transfer = &mut self.transfers[id];
        let (endpoint, lane) = (transfer.endpoint, transfer.lane);
        transfer.in_flight -= 1;
        if let Some(gate) = &mut transfer.plan.gate {
            gate.landed.push(step);
        }
        self.endpoints[endpoint.0].lanes[lane].taken -= places;
        if completion.code != 0 {
            let verb = transfer.plan.steps[0].verb;
            let error = self.transmit_failed(endpoint, verb, completion);
            self.transfers[id].failure.get_or_insert(error);
            self.dequeue(id);
        }
        self.conclude(id);
        self.pump(endpoint, lane);
    }

    /// The endpoint is closed, but its peer may go on using this step's memory (rule 2).
    pub(super) fn strand_step(&mut self, id: usize) {
        // An earlier step of the same transfer may have had it leaked.
        let Some(transfer) = self.transfers.get_mut(id) else {
            return;
        };
        let reason = self.endpoints[transfer.endpoint.0].reason_for_loss();
        transfer.failure.get_or_insert(reason);
        self.stats.errors += u64::from(transfer.is_counted && !transfer.is_flush());
        if let Some(gate) = &mut transfer.plan.gate {
            self.waiters.wake_all(&mut gate.waiting);
        }
        // It must never look at its endpoint again, which may be removed.
        (transfer.stuck, transfer.deadline, transfer.is_counted) =
            (Some(Stuck::ForEver), Deadline::Never, false);
        match std::mem::replace(&mut transfer.owner, Owner::Future(WaitList::default())) {
            Owner::Future(mut waiting) => self.waiters.wake_all(&mut waiting),
            Owner::Reactor(memory) => self.leak_transfer(id, memory),
        }
    }

    /// Fails what is still queued on an endpoint that can send no more.
    pub(super) fn fail_queued_transfers(&mut self, id: EndpointId) {
        let endpoint = &self.endpoints[id.0];
        let reason = endpoint.reason_for_loss();
        for lane in Vec::from_iter(endpoint.lanes.iter().map(|(lane, _)| lane)) {
            self.fail_lane(id, lane, &reason);
        }
    }

    pub(super) fn fail_lane(&mut self, id: EndpointId, lane: usize, reason: &Error) {
        let lane = &mut self.endpoints[id.0].lanes[lane];
        self.waiters.wake_all(&mut lane.waiting);
        for transfer in std::mem::take(&mut lane.queue) {
            (self.transfers[transfer].failure).get_or_insert_with(|| reason.clone());
            self.transfers[transfer].is_queued = false;
            self.conclude(transfer);
        }
    }

    pub(super) fn sweep_transfers(&mut self, now: Instant) {
        let mut expired = Vec::new();
        for (id, transfer) in &mut self.transfers {
            expired.extend(transfer.deadline.expire(now).map(|limit| (id, limit)));
            self.sweep_wanted |= transfer.deadline.is_running();
        }
        let mut lanes = Vec::new();
        for (id, limit) in expired {
            let transfer = &mut self.transfers[id];
            lanes.push((transfer.endpoint, transfer.lane));
            let is_held = |gate: &PostGate| gate.released <= transfer.next_step;
            let cause = match transfer.next_step {
                _ if transfer.plan.gate.as_deref().is_some_and(is_held) => format!(
                    "the condition, kernel or copy that it waits for did not end within {limit:?}"
                ),
                0 => format!(
                    "it could not be posted within {limit:?}; the peer is gone or not receiving"
                ),
                _ => format!(
                    "no completion within {limit:?}; the peer is gone or stalled, or a key is wrong"
                ),
            };
            self.give_up(id, Error::new(ErrorKind::TimedOut, cause));
        }
        lanes
            .into_iter()
            .for_each(|(endpoint, lane)| self.pump(endpoint, lane));
    }

    /// Fails a transfer without waiting for whoever has its memory.
    pub(super) fn give_up(&mut self, id: usize, error: Error) {
        let transfer = &mut self.transfers[id];
        transfer.failure.get_or_insert(error);
        transfer.stuck.get_or_insert(Stuck::UntilCompletion);
        self.dequeue(id);
        self.conclude(id);
    }

    fn enqueue(
        &mut self,
        endpoint: EndpointId,
        lane: usize,
        plan: Plan,
        limit: Option<Duration>,
        owner: Owner,
    ) -> usize {
        let id = self.transfers.insert(Transfer {
            endpoint,
            lane,
            plan,
            next_step: 0,
            in_flight: 0,
            is_queued: true,
            is_counted: true,
            is_promised: matches!(owner, Owner::Reactor(_)),
            stuck: None,
            failure: None,
            deadline: limit.map_or(Deadline::Never, Deadline::Unstarted),
            owner,
        });
        self.sweep_wanted |= limit.is_some();
        let state = &mut self.endpoints[endpoint.0];
        state.unfinished += 1;
        let state = &mut state.lanes[lane];
        state.users += 1;
        state.queue.push_back(id);
        if state.queue.len() == 1 || state.is_blocked {
            self.pump(endpoint, lane);
        }
        id
    }

    #[inline]
    pub(super) fn dequeue(&mut self, id: usize) {
        let transfer = &mut self.transfers[id];
        if std::mem::take(&mut transfer.is_queued) {
            let queue = &mut self.endpoints[transfer.endpoint.0].lanes[transfer.lane].queue;
            if let Some(position) = queue.iter().position(|&queued| queued == id) {
                queue.remove(position);
            }
        }
    }

    /// Tells whoever needs to know, if the transfer is over or stuck.
    #[inline]
    pub(super) fn conclude(&mut self, id: usize) {
        let transfer = &mut self.transfers[id];
        if let Some(gate) = &mut transfer.plan.gate {
            self.waiters.wake_all(&mut gate.waiting);
        }
        let is_over = transfer.is_over();
        if !is_over && transfer.stuck.is_none() {
            return;
        }
        let (endpoint, lane) = (transfer.endpoint, transfer.lane);
        transfer.deadline = Deadline::Never;
        let was_counted = std::mem::take(&mut transfer.is_counted);
        let is_news = was_counted && transfer.failure.is_some() && !transfer.is_flush();
        self.stats.errors += u64::from(is_news);
        match &mut transfer.owner {
            Owner::Future(waiting) => self.waiters.wake_all(waiting),
            Owner::Reactor(_) => self.conclude_detached(id, is_news, is_over),
        }
        if was_counted {
            self.transfer_left(endpoint);
        }
        if is_over {
            self.leave_lane(endpoint, lane);
        }
    }

    fn conclude_detached(&mut self, id: usize, is_news: bool, is_over: bool) {
        let transfer = &self.transfers[id];
        match transfer.failure.clone() {
            Some(failure) if is_news => self.report_undelivered(transfer.endpoint, failure),
            Some(_) if transfer.is_flush() && self.provider.quirks.probes_with_writes => {
                self.probe_failed(transfer.endpoint);
            }
            _ => {}
        }
        if is_over && let Owner::Reactor(memory) = self.transfers.remove(id).owner {
            self.waiters.discard_boxed(memory);
        }
    }

    fn leak_transfer(&mut self, id: usize, memory: Box<dyn Send>) {
        let bytes = self
            .transfers
            .remove(id)
            .plan
            .spans
            .iter()
            .map(|span| span.len)
            .sum();
        log!(warn, bytes, "leaking a buffer that a peer may still touch");
        self.held_back.count_leak(bytes);
        keep_for_ever(memory);
    }

    #[cold]
    pub(super) fn report_undelivered(&mut self, id: EndpointId, error: Error) {
        log!(debug, %error, "a transfer that nobody awaits failed");
        self.endpoints[id.0].undelivered.get_or_insert(error);
    }

    /// Explains an error entry, and ends the connection if the entry means that it is broken.
    #[cold]
    pub(super) fn transmit_failed(
        &mut self,
        id: EndpointId,
        verb: Verb,
        completion: &Completion,
    ) -> Error {
        let endpoint = &mut self.endpoints[id.0];
        if endpoint.status >= Status::Closed && (endpoint.closing || endpoint.failure.is_some()) {
            return endpoint.reason_for_loss();
        }
        // An unanswered probe breaks the queue pair, whose flushed receives would pass for an orderly end.
        if matches!(verb, Verb::Flush)
            && self.provider.quirks.probes_with_writes
            && completion.code != libc::ECANCELED
            && !endpoint.closing
        {
            self.end_link(id, Some(super::keep_alive::cut_off_error()));
            return super::keep_alive::cut_off_error();
        }
        let error = completion.error();
        let error = match (verb, error.kind()) {
            (Verb::Send { .. } | Verb::Flush, ErrorKind::ConnectionLost | ErrorKind::Other) => {
                error
                    .with_kind(ErrorKind::ConnectionLost)
                    .with_hint("the peer closed the link or died")
            }
            (_, ErrorKind::ConnectionLost | ErrorKind::Other) => {
                error.with_kind(ErrorKind::ConnectionLost).with_hint(
                    "the peer is gone, or it dropped the link because the key is wrong or revoked",
                )
            }
            (_, ErrorKind::PermissionDenied) => error.with_hint("the key is wrong or revoked"),
            _ => error,
        };
        let broke_it = error.kind() == ErrorKind::ConnectionLost && !matches!(verb, Verb::Flush);
        if broke_it && endpoint.is_connection() {
            // Messages that came before the break may still be on their way out of the provider.
            endpoint.failure.get_or_insert_with(|| error.clone());
            // If it was being kept open for those, nothing else would close it now.
            if endpoint.status == Status::Draining {
                self.mark_unsettled(id);
            }
        }
        error
    }
}
