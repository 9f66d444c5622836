//! What is too slow for every round of progress: connection events, time limits and keep-alives.

use std::time::{Duration, Instant};

use super::Reactor;
use super::cm::{EVENT_BATCH, cut_off_error};
use super::waiters::Timeout;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::EndpointId;
use crate::base::platform;
use crate::provider::Liveness;

/// How often it is done while progress is being made without a pause.
const PERIOD: Duration = Duration::from_millis(1);

impl Reactor {
    #[inline]
    pub(crate) fn is_maintenance_due(&self, now: Instant) -> bool {
        now >= self.next_maintenance
    }

    /// Counts the events that it found.
    pub(crate) fn maintain(&mut self, now: Instant) -> usize {
        self.next_maintenance = now + PERIOD;
        let found =
            self.read_endpoint_events() + self.core.cm.read_requests(&mut self.core.waiters);
        if let Some(id) = self.core.workarounds.find_wrecked(now) {
            let cause = "a peer died while it held this endpoint's lock";
            (self.core).end_link(id, Some(Error::new(ErrorKind::ConnectionLost, cause)));
        }
        self.start_timers();
        self.expire_timers(now);
        found
    }

    pub(super) fn start_timers(&mut self) {
        let timers = &mut self.core.waiters.timers;
        if timers.has_unstarted() {
            // A time from before the lock was taken could be from before a limit began.
            timers.start(platform::now());
        }
    }

    pub(super) fn read_endpoint_events(&mut self) -> usize {
        for count in 0..EVENT_BATCH {
            match self.core.cm.read_event(&mut self.core.waiters) {
                None => return count,
                Some(None) => {}
                Some(Some(connected)) => {
                    self.start_keep_alive(connected);
                    self.rx.repost(&mut self.core, connected);
                    self.tx.post_queued(&mut self.core, connected.peer(0));
                }
            }
        }
        EVENT_BATCH
    }

    fn expire_timers(&mut self, now: Instant) {
        // No transfer is posted in the place of one that is timing out with it.
        let mut unblocked = Vec::new();
        while let Some((timeout, limit)) = self.core.waiters.timers.expire(now) {
            let Self { tx, rx, core, .. } = self;
            match timeout {
                Timeout::Wake(ticket) => _ = core.waiters.wake(ticket),
                Timeout::Transfer(id) => unblocked.push(tx.time_out(core, id, limit)),
                Timeout::Retry(peer) => tx.retry(core, peer),
                Timeout::PeerExit(peer) => self.check_peer_exit(peer),
                Timeout::Endpoint(id) => {
                    let is_busy = tx.has_posted(id) || rx.has_posted(id);
                    core.cm.time_out(id, limit, is_busy, &mut core.waiters);
                }
                Timeout::KeepAlive(id) => self.keep_alive(id),
                Timeout::Order(id) => {
                    let is_dry = self.read_dry();
                    self.rx.pass_slow_senders(&mut self.core, id, is_dry);
                }
                Timeout::Quarantine => self.registrations.release_quarantined(core),
                Timeout::Readers(id) => rx.wake_more_readers(core, id),
                Timeout::Senders(peer) => tx.wake_more_senders(core, peer),
                Timeout::Arrivals(id) => self.arrivals.wake_more(id, &mut core.waiters),
            }
        }
        (unblocked.into_iter()).for_each(|peer| self.tx.post_queued(&mut self.core, peer));
    }

    /// Sees to it that a connection whose peer is cut off ends, with nothing that the peer's program could see.
    ///
    /// The kernel probes a socket. Elsewhere an idle link gets a write of no bytes, which the peer's card
    /// answers by itself. A busy link needs none, since our card fails what gets no answer.
    fn start_keep_alive(&mut self, id: EndpointId) {
        let core = &mut self.core;
        let limit = core.cm[id].keep_alive();
        if (core.cm[id].fid()).is_ok_and(|fid| core.workarounds.watch(id, fid, limit)) {
            core.cm.probe_after(id, limit, &mut core.waiters);
        } else if core.provider.quirks.probes_with_writes {
            core.cm.probe_after(id, limit / 3, &mut core.waiters);
        }
    }

    fn keep_alive(&mut self, id: EndpointId) {
        let core = &mut self.core;
        let limit = core.cm[id].keep_alive();
        match core.workarounds.liveness(id) {
            Liveness::CutOff => core.end_link(id, Some(cut_off_error())),
            Liveness::AskAgainIn(time) => core.cm.probe_after(id, time, &mut core.waiters),
            Liveness::Unknown
                if core.provider.quirks.probes_with_writes && !core.cm[id].is_closing() =>
            {
                if !self.tx.is_sending_to(id.peer(0)) {
                    self.tx.send_empty_write(core, id.peer(0), Some(limit / 2));
                }
                core.cm.probe_after(id, limit / 3, &mut core.waiters);
            }
            Liveness::Unknown => {}
        }
    }
}
