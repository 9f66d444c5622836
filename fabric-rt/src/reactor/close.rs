//! How endpoints end, and how the domain does.
//!
//! Closing an endpoint may discard its entries, or leave them in the queue. So the queues are read
//! dry before it is closed, lest a message be lost, and again afterwards, before its contexts and
//! buffers are reused (rule 5).

use std::time::Duration;

use super::cm::Status;
use super::cq::{Completion, Operation};
use super::rx::DRAIN_GRACE;
use super::waiters::{Timeout, Timer};
use super::{Reactor, Ticket};
use crate::base::error::{Error, domain_stopped};
use crate::base::ids::{EndpointId, PeerKey};
use crate::base::keep_for_ever;

/// How often a peer for which a close is waiting is checked for having exited.
const EXIT_PERIOD: Duration = Duration::from_millis(25);

/// Endpoints.
impl Reactor {
    /// Refuses new transfers, and closes the endpoint once the old ones have been delivered.
    pub(crate) fn begin_close(&mut self, id: EndpointId) {
        let core = &mut self.core;
        if !core.cm.begin_close(id, &mut core.waiters) || core.cm[id].status() > Status::Open {
            return;
        }
        core.workarounds.note_closing(id);
        let peers =
            (core.cm[id].peers().iter()).map(|(index, one)| (id.peer(index), one.is_removed()));
        for (peer, is_removed) in Vec::from_iter(peers) {
            if !is_removed {
                self.tx.close_peer(core, peer);
            }
            if self.tx.is_sending_to(peer) && core.workarounds.has_exited(peer).is_some() {
                (core.waiters).set_timer(
                    &mut Timer::default(),
                    EXIT_PERIOD,
                    Timeout::PeerExit(peer),
                );
            }
        }
        self.rx.keep_receiving(id);
    }

    /// Closes the endpoint without delivering what is left.
    pub(crate) fn abort(&mut self, id: EndpointId, error: Error) {
        self.core.end_link(id, Some(error));
    }

    /// The endpoint's last handle is gone.
    pub(crate) fn release_endpoint(&mut self, id: EndpointId) {
        self.core.cm[id].release();
        if self.core.cm[id].status() == Status::Ended {
            return self.remove_endpoint(id);
        }
        self.begin_close(id);
        // With nothing to deliver, this frees its address before the drop returns.
        self.advance_endpoints();
    }

    /// Keeps an orderly close from waiting out its time limit for a peer that has exited.
    pub(super) fn check_peer_exit(&mut self, peer: PeerKey) {
        let is_awaited = self.tx.is_sending_to(peer) && {
            let endpoint = &self.core.cm[peer.endpoint];
            endpoint.is_closing() && endpoint.status() == Status::Open
        };
        match is_awaited
            .then(|| self.core.workarounds.has_exited(peer))
            .flatten()
        {
            // What the peer did complete is read first.
            Some(true) if self.read_dry() => self.tx.fail_exited(&mut self.core, peer),
            Some(_) => (self.core.waiters).set_timer(
                &mut Timer::default(),
                EXIT_PERIOD,
                Timeout::PeerExit(peer),
            ),
            None => {}
        }
    }

    /// Moves closing endpoints along, one step for each time that the queues run dry.
    #[cold]
    pub(super) fn advance_endpoints(&mut self) {
        for _step in [Status::Draining, Status::Closed] {
            let count = self.core.cm.due().len();
            for &id in self.core.cm.due() {
                self.core.cq.activate(self.core.cm[id].queue());
            }
            if count == 0 || !self.read_dry() {
                return;
            }
            for id in self.core.cm.take_due(count) {
                self.core.cm.note_advancing(id);
                self.advance(id);
            }
        }
    }

    fn advance(&mut self, id: EndpointId) {
        let Self { tx, rx, core, .. } = self;
        let has_received = rx.take_has_received(id);
        match core.cm[id].status() {
            Status::Draining if core.cm[id].is_draining_messages() => {
                core.cm.unlimit_stage(id, &mut core.waiters);
                tx.fail_queued(core, id);
                if has_received {
                    core.schedule(id);
                } else if tx.has_posted(id) || rx.has_posted(id) {
                    core.cm.limit_stage(id, DRAIN_GRACE, &mut core.waiters);
                    core.waiters.activity.replan();
                    rx.probe_all(core, id);
                }
            }
            Status::Draining => self.close_endpoint(id),
            Status::Closed => self.end_endpoint(id),
            _ if core.cm[id].is_ready_to_close()
                && (core.cm[id].is_broken() || !tx.has_unfinished(id)) =>
            {
                self.close_endpoint(id)
            }
            Status::Connecting | Status::Open | Status::Ended => {}
        }
    }

    fn close_endpoint(&mut self, id: EndpointId) {
        let core = &mut self.core;
        self.registrations.close_bound_to(id);
        core.cq.note_closed(core.cm[id].queue());
        core.cm.close(id, &mut core.workarounds, &mut core.waiters);
        self.tx.fail_queued(core, id);
        // Its last events must be gone before a new endpoint can take its address.
        self.read_endpoint_events();
    }

    /// Ends the operations that vanished with a closed endpoint, and then the endpoint.
    fn end_endpoint(&mut self, id: EndpointId) {
        let never_closed = self.core.cm[id].never_closed();
        let vanished = match self.tx.has_posted(id) || self.rx.has_posted(id) {
            true => self.core.cq.contexts().held_by(id),
            false => Vec::new(),
        };
        for (context, operation) in vanished {
            let Self { tx, rx, core, .. } = self;
            match operation {
                Operation::Step { transfer, .. } if tx.leak_if_in_use(core, transfer, id) => {}
                Operation::Receive { receive } if never_closed => rx.leak(core, receive),
                Operation::Pooled { slot } if never_closed => rx.leak_pooled(id, slot),
                Operation::Inject { .. } | Operation::Probe { .. } if never_closed => {}
                _ => {
                    self.complete(context, id, operation, &Completion::VANISHED);
                    continue;
                }
            }
            core.cq.contexts().leak(context);
        }

        let core = &mut self.core;
        core.cm.end(id, &mut core.waiters);
        core.cq.release(core.cm[id].queue());
        self.counters.remove_endpoint(id);
        self.registrations.release_quarantined(core);
        self.rx.end_endpoint(core, id);
        if core.cm[id].is_released() {
            self.remove_endpoint(id);
        }
    }

    fn remove_endpoint(&mut self, id: EndpointId) {
        self.tx.remove_endpoint(id);
        self.rx.remove_endpoint(&mut self.core, id);
        self.core.workarounds.remove_endpoint(id);
        self.core.cm.remove(id);
    }
}

/// The domain.
impl Reactor {
    /// Refuses new work, and begins to close everything in good order.
    pub(crate) fn begin_stop(&mut self) {
        let core = &mut self.core;
        core.is_stopping = true;
        core.cm
            .close_listeners(&core.workarounds, &mut core.waiters);
        self.arrivals.close(&mut core.waiters);
        for id in self.core.cm.ids() {
            let endpoint = &mut self.core.cm[id];
            if endpoint.status() < Status::Ended && !endpoint.is_closing() {
                endpoint.note_failure(domain_stopped());
                self.begin_close(id);
            }
        }
    }

    /// Closes the domain, cutting off whatever is still open. Nothing calls libfabric afterwards.
    pub(crate) fn stop(&mut self) {
        self.begin_stop();
        for id in self.core.cm.ids() {
            self.core.end_link(id, Some(domain_stopped()));
        }
        // Closed endpoints bring nothing new, so the queues do run dry.
        for id in self.core.cm.ids() {
            if self.core.cm[id].status() == Status::Draining {
                self.close_endpoint(id);
            }
        }
        while !self.core.cm.due().is_empty() {
            self.advance_endpoints();
        }
        let core = &mut self.core;
        self.registrations.close_all();
        self.counters.close_all(&mut core.waiters);
        self.words.close(&mut core.waiters);
        core.cm.stop();
        core.roots = None;
        self.stop_watchers.wake_all(&mut core.waiters);
    }

    pub(crate) fn check_stopped(&mut self, ticket: Option<Ticket>) -> Option<()> {
        match self.core.roots {
            Some(_) => self.stop_watchers.enlist(ticket, &self.core.waiters),
            None => Some(()),
        }
    }

    /// Stops the copy of a domain that a forked child has inherited, with no call to libfabric.
    #[cold]
    pub(crate) fn disown(&mut self) {
        let core = &mut self.core;
        if core.roots.take().is_none() {
            return;
        }
        core.is_stopping = true;
        core.cq.disown();
        core.workarounds.disown();
        core.cm.disown(&mut core.waiters);
        for id in self.core.cm.ids() {
            if self.core.cm[id].status() == Status::Closed {
                self.tx.fail_queued(&mut self.core, id);
                self.end_endpoint(id);
            }
        }
        self.stop();
        self.forget_woken();
    }

    /// Never runs the wakers and destructors that have gathered, since they belong to the parent of a forked
    /// child or to a process that is ending.
    pub(crate) fn forget_woken(&mut self) {
        if self.has_woken() {
            keep_for_ever(std::mem::take(&mut self.core.waiters.deferred));
        }
    }

    /// At the end of the process, stops waiting for whatever was never reported as sent.
    pub(crate) fn drop_unpromised(&mut self) {
        self.tx.fail_unpromised(&mut self.core);
        for id in self.core.cm.ids() {
            if !self.core.cm[id].delivers_at_exit() || !self.tx.has_unfinished(id) {
                self.core.end_link(id, Some(domain_stopped()));
            }
        }
    }
}
