//! How endpoints end, and how the domain does.
//!
//! Closing an endpoint may discard its entries, or leave them in the queue. So the queues are read
//! dry before it is closed, lest a message be lost, and again afterwards, before its contexts and
//! buffers are reused (rule 5).

use std::time::Instant;

use fabric_sys as sys;

use super::completions::Completion;
use super::contexts::Purpose;
use super::endpoint::Status;
use super::keep_alive::cut_off_error;
use super::queues::QueueId;
use super::{Deadline, EndpointId, Reactor, Ticket, domain_stopped};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::foreign::log;
use crate::base::keep_for_ever;
use crate::mem::Backing;
use crate::provider::workarounds::shm::Unanswered;
use crate::provider::workarounds::tcp::Tracker;

/// How many batches one turn reads in the hope of emptying the queues.
pub(super) const DRAIN_LIMIT: usize = 64;

impl Reactor {
    /// Refuses new transfers, and closes the endpoint once the old ones have been delivered.
    pub(crate) fn begin_close(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id.0];
        if std::mem::replace(&mut endpoint.closing, true) {
            return;
        }
        if endpoint.status <= Status::Open {
            if !endpoint.deadline.is_running() {
                endpoint.deadline = Deadline::Unstarted(endpoint.linger);
                self.sweep_wanted = true;
            }
            if let Some(links) = &endpoint.rxm {
                links.note_closing();
            }
            let mut lanes = Vec::new();
            for (index, lane) in &mut endpoint.lanes {
                self.waiters.wake_all(&mut lane.waiting);
                lanes.extend(lane.serial.and(Some(index)));
            }
            lanes.into_iter().for_each(|lane| self.flush(id, lane));
            self.free_slots_for_closing(id);
        }
        self.mark_unsettled(id);
    }

    /// Waits for the end of an orderly close, and says whether all that was sent is delivered.
    pub(crate) fn check_closed(
        &mut self,
        id: EndpointId,
        ticket: Option<Ticket>,
    ) -> Option<Result<()>> {
        let endpoint = &mut self.endpoints[id.0];
        if endpoint.status < Status::Ended {
            return self.waiters.enlist(&mut endpoint.watchers, ticket);
        }
        let trouble = endpoint.failure.as_ref().or(endpoint.undelivered.as_ref());
        Some(trouble.cloned().map_or(Ok(()), Err))
    }

    /// The endpoint's last handle is gone.
    pub(crate) fn release_endpoint(&mut self, id: EndpointId) {
        self.endpoints[id.0].released = true;
        if self.endpoints[id.0].status == Status::Ended {
            return self.remove_endpoint(id);
        }
        self.begin_close(id);
        // With nothing to deliver, this frees its address before the drop returns.
        self.settle();
    }

    /// Ends the endpoint without waiting for its transfers. With no `failure`, its stream ends well.
    pub(super) fn end_link(&mut self, id: EndpointId, failure: Option<Error>) {
        let endpoint = &mut self.endpoints[id.0];
        if endpoint.status >= Status::Closed {
            return;
        }
        if let Some(error) = failure.filter(|_| endpoint.failure.is_none()) {
            log!(debug, provider = self.provider.name(), %error, "an endpoint failed");
            endpoint.failure = Some(error);
        }
        if endpoint.status < Status::Draining {
            endpoint.status = Status::Draining;
            endpoint.deadline = Deadline::Never;
            self.waiters.wake_all(&mut endpoint.watchers);
        }
        // Failing the queued transfers is left to `settle`, since a caller may be in the midst of one.
        self.mark_unsettled(id);
    }

    pub(super) fn abort_queue(&mut self, queue: QueueId, error: &Error) {
        log!(error, provider = self.provider.name(), %error, "a completion queue failed");
        for id in self.endpoint_ids() {
            if self.endpoints[id.0].queue == queue {
                self.end_link(id, Some(error.clone()));
            }
        }
    }

    /// One of the transfers that an orderly close waits for is over.
    #[inline]
    pub(super) fn transfer_left(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id.0];
        endpoint.unfinished -= 1;
        if endpoint.closing && endpoint.unfinished == 0 {
            self.mark_unsettled(id);
        }
    }

    pub(super) fn mark_unsettled(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id.0];
        if endpoint.status < Status::Ended && !std::mem::replace(&mut endpoint.is_unsettled, true) {
            self.unsettled.push(id);
            self.lease.replan();
        }
    }

    /// Moves closing endpoints along, one step for each time that the queues run dry.
    #[cold]
    pub(super) fn settle(&mut self) {
        for _step in [Status::Draining, Status::Closed] {
            let batch = std::mem::take(&mut self.unsettled);
            for id in &batch {
                self.queues.activate(self.endpoints[id.0].queue);
            }
            if batch.is_empty() || !(0..DRAIN_LIMIT).any(|_| self.read_completions() == 0) {
                return self.unsettled.extend(batch);
            }
            for id in batch {
                self.endpoints[id.0].is_unsettled = false;
                self.advance(id);
            }
        }
    }

    pub(super) fn sweep_endpoints(&mut self, now: Instant) {
        let (mut expired, mut overdue) = (Vec::new(), Vec::new());
        for (id, endpoint) in &mut self.endpoints {
            if let Some(limit) = endpoint.deadline.expire(now) {
                let too_late = |what| {
                    let cause = format!("{what} within {limit:?}");
                    Some(Error::new(ErrorKind::TimedOut, cause))
                };
                let error = match endpoint.status {
                    Status::Connecting => too_late("the peer did not answer"),
                    Status::Draining => endpoint.end_of_grace(),
                    _ if !endpoint.closing => Some(cut_off_error()),
                    _ => too_late("what was sent was not delivered"),
                };
                expired.extend(error.map(|error| (EndpointId(id), error)));
            }
            self.sweep_wanted |= endpoint.deadline.is_running();
            let order_limit = endpoint.order_limit(&self.provider);
            if let Some(inbox) = &mut endpoint.inbox {
                self.sweep_wanted |= inbox.sweep(&mut self.waiters);
                if let Some(limit) = order_limit.filter(|_| inbox.order.is_waiting()) {
                    self.sweep_wanted = true;
                    overdue.extend(inbox.order.is_due(now, limit).then_some(EndpointId(id)));
                }
            }
        }
        overdue
            .into_iter()
            .for_each(|id| self.pass_slow_senders(id));
        expired
            .into_iter()
            .for_each(|(id, error)| self.end_link(id, Some(error)));
    }

    /// Keeps memory that was exposed under `key` for as long as a peer is using it (rule 2). It gives the
    /// memory back if that cannot be told.
    pub(crate) fn hold_while_in_use(&mut self, key: u64, backing: Backing) -> Option<Backing> {
        let Some(sockets) = self.tcp.complete() else {
            return Some(backing);
        };
        if sockets.may_use(key) {
            self.held_back.keep_in_use(key, backing, self.next_serial);
            self.sweep_wanted = true;
            self.lease.replan();
        } else {
            self.waiters.discard(backing);
        }
        None
    }

    /// Keeps memory that was exposed until the endpoints that are open now have closed (rule 2).
    pub(crate) fn hold_back(&mut self, backing: Backing) {
        self.held_back.keep(backing, self.next_serial);
        self.release_held_back();
    }

    /// Refuses new work, and begins to close everything in good order.
    pub(crate) fn begin_stop(&mut self) {
        self.stopping = true;
        self.close_listeners();
        self.arrivals.close(&mut self.waiters);
        for id in self.endpoint_ids() {
            let endpoint = &mut self.endpoints[id.0];
            if endpoint.status < Status::Ended && !endpoint.closing {
                endpoint.failure.get_or_insert_with(domain_stopped);
                self.begin_close(id);
            }
        }
    }

    pub(crate) fn all_endpoints_ended(&self) -> bool {
        self.endpoints
            .iter()
            .all(|(_, endpoint)| endpoint.status == Status::Ended)
    }

    /// Closes the domain, cutting off whatever is still open. Nothing calls libfabric afterwards.
    pub(crate) fn stop(&mut self) {
        self.begin_stop();
        for id in self.endpoint_ids() {
            self.end_link(id, Some(domain_stopped()));
        }
        // Closed endpoints bring nothing new, so the queues do run dry.
        for id in self.endpoint_ids() {
            if self.endpoints[id.0].status == Status::Draining {
                self.close_endpoint(id);
            }
        }
        while !self.unsettled.is_empty() {
            self.settle();
        }
        self.registrations.close_all();
        self.counters.close_all(&mut self.waiters);
        self.words.close(&mut self.waiters);

        self.roots = None;
        self.waiters.wake_all(&mut self.stop_watchers);
    }

    /// Stops the copy of a domain that a forked child has inherited, with no call to libfabric.
    #[cold]
    pub(crate) fn disown(&mut self) {
        if self.roots.is_none() {
            return;
        }
        (self.stopping, self.roots) = (true, None);
        self.queues.disown();
        Tracker::leave();
        self.tcp = Tracker::default();
        for (_, listener) in &mut self.listeners {
            listener.passive = None;
        }
        for id in self.endpoint_ids() {
            let endpoint = &mut self.endpoints[id.0];
            if endpoint.status < Status::Ended {
                (endpoint.fid, endpoint.status) = (None, Status::Closed);
                endpoint.failure = Some(crate::base::fork::error());
                self.fail_queued_transfers(id);
                self.end_endpoint(id);
            }
        }
        self.stop();
        // These are the parent's tasks, and its users' memory.
        keep_for_ever(std::mem::take(&mut self.waiters.deferred));
    }

    /// At the end of the process, stops waiting for whatever was never reported as sent.
    pub(crate) fn drop_unpromised(&mut self) {
        let unpromised = self.transfers.iter();
        let unpromised = unpromised.filter(|(_, one)| one.is_counted && !one.is_promised);
        let mut lanes = Vec::new();
        for id in unpromised.map(|(id, _)| id).collect::<Vec<_>>() {
            lanes.push((self.transfers[id].endpoint, self.transfers[id].lane));
            self.give_up(id, domain_stopped());
        }
        (lanes.into_iter()).for_each(|(endpoint, lane)| self.pump(endpoint, lane));
        for id in self.endpoint_ids() {
            let endpoint = &self.endpoints[id.0];
            if !endpoint.delivers_at_exit || endpoint.unfinished == 0 {
                self.end_link(id, Some(domain_stopped()));
            }
        }
    }

    pub(crate) fn skip_delivery_at_exit(&mut self, id: EndpointId) {
        self.endpoints[id.0].delivers_at_exit = false;
    }

    pub(crate) fn check_stopped(&mut self, ticket: Option<Ticket>) -> Option<()> {
        match self.roots {
            Some(_) => self.waiters.enlist(&mut self.stop_watchers, ticket),
            None => Some(()),
        }
    }

    pub(super) fn endpoint_ids(&self) -> Vec<EndpointId> {
        self.endpoints
            .iter()
            .map(|(id, _)| EndpointId(id))
            .collect()
    }

    /// Takes the endpoint's next step, now that the queues have run dry.
    fn advance(&mut self, id: EndpointId) {
        let heard = std::mem::take(&mut self.endpoints[id.0].heard);
        let endpoint = &self.endpoints[id.0];
        match endpoint.status {
            Status::Connecting | Status::Open if endpoint.closing && endpoint.unfinished == 0 => {
                // An accepted connection finishes its handshake, so that the peer sees an orderly end.
                if endpoint.status == Status::Open || !endpoint.is_accepted {
                    self.close_endpoint(id);
                }
            }
            Status::Draining if self.has_leftovers(endpoint) => {
                self.endpoints[id.0].deadline = Deadline::Never;
                self.fail_queued_transfers(id);
                match heard {
                    true => self.mark_unsettled(id),
                    false => self.probe_leftovers(id),
                }
            }
            Status::Draining => self.close_endpoint(id),
            Status::Closed => self.end_endpoint(id),
            Status::Connecting | Status::Open | Status::Ended => {}
        }
    }

    fn close_endpoint(&mut self, id: EndpointId) {
        self.registrations.close_bound_to(id);
        let endpoint = &mut self.endpoints[id.0];
        if let Some(fid) = endpoint.fid.take() {
            let was_connected = endpoint.is_connection() && endpoint.opened.is_some();
            if was_connected && !self.provider.quirks.shutdown_closes_twice {
                // SAFETY: the lock. It fails only if the peer was first, which is as good.
                unsafe { sys::fi_shutdown(fid.as_ptr(), 0) };
            }
            self.endpoints_by_fid.remove(&fid.fid().addr());
            if !endpoint.is_connection() {
                // Its queue is no longer safe to wait on.
                let queue = &mut self.queues[endpoint.queue];
                (queue.fd, queue.turnstile) = (None, None);
            }
            endpoint.never_closed = !match &endpoint.opened {
                Some((Some(own), _)) if self.provider.quirks.endpoints_are_files => {
                    let is_fragile = self.provider.quirks.needs_a_strangers_file;
                    let unanswered = is_fragile.then(|| Unanswered::find(own)).flatten();
                    let is_closed =
                        crate::provider::workarounds::shm::close(own, unanswered.is_some(), || {
                            fid.close()
                        });
                    unanswered.into_iter().for_each(Unanswered::remove_later);
                    is_closed
                }
                _ => self.rxm.close(fid),
            };
            if !endpoint.is_connection() && !endpoint.never_closed {
                self.hang_up_on_silent_clients();
            }
        }
        let endpoint = &mut self.endpoints[id.0];
        endpoint.status = Status::Closed;
        endpoint.deadline = Deadline::Never;
        self.fail_queued_transfers(id);
        self.mark_unsettled(id);
        // Its last events must be gone before a new endpoint can take its address.
        self.read_endpoint_events();
    }

    fn end_endpoint(&mut self, id: EndpointId) {
        let never_closed = self.endpoints[id.0].never_closed;
        let vanished = match self.endpoints[id.0].posted {
            0 => Vec::new(),
            _ => self.contexts.held_by(id),
        };
        for (context, purpose) in vanished {
            match purpose {
                Purpose::Step { transfer, .. }
                    if never_closed || !self.has_peer_let_go(transfer) =>
                {
                    self.strand_step(transfer)
                }
                Purpose::Receive { receive } if never_closed => self.strand_receive(receive),
                Purpose::Pooled { slot } if never_closed => {
                    self.endpoints[id.0]
                        .inbox
                        .iter_mut()
                        .for_each(|inbox| inbox.leak_slot(slot));
                }
                Purpose::Inject { .. } | Purpose::Probe { .. } if never_closed => {}
                _ => {
                    self.complete(context, id, purpose, &Completion::VANISHED);
                    continue;
                }
            }
            self.contexts.strand(context);
        }

        let endpoint = &mut self.endpoints[id.0];
        endpoint.status = Status::Ended;
        self.waiters.wake_all(&mut endpoint.watchers);
        if let Some(inbox) = &mut endpoint.inbox {
            self.waiters.discard(inbox.empty_slots());
            inbox.readers.wake_all(&mut self.waiters);
        }
        if let Some(peers) = &mut endpoint.peers {
            peers.vector = None;
        }
        self.queues.release(endpoint.queue);
        for counter in std::mem::take(&mut endpoint.counters) {
            self.counters.release(counter);
        }
        if !never_closed {
            self.open_serials.remove(&endpoint.serial);
        }
        self.release_held_back();
        self.post_queued_receives(id);
        self.hungry.retain(|&other| other != id);
        self.blocked.retain(|&(other, _)| other != id);
        self.unsettled.retain(|&other| other != id);
        if self.endpoints[id.0].released {
            self.remove_endpoint(id);
        }
    }

    fn remove_endpoint(&mut self, id: EndpointId) {
        self.hungry.retain(|&other| other != id);
        let endpoint = self.endpoints.remove(id.0);
        self.waiters.discard(endpoint.inbox);
    }

    pub(super) fn release_held_back(&mut self) {
        let oldest = self.open_serials.first().copied().unwrap_or(u64::MAX);
        let sockets = self.tcp.complete();
        let may_use = |key| sockets.is_none_or(|sockets| sockets.may_use(key));
        let released = self.held_back.release(oldest, may_use);
        self.sweep_wanted |= self.held_back.has_in_use() && sockets.is_some();
        if !released.is_empty() {
            self.waiters.discard(released);
        }
    }
}
