//! Ends a connection whose peer is cut off, with nothing that the peer's program could see.
//!
//! On tcp the kernel probes the link. On verbs an idle link gets a write of no bytes, which the peer's card
//! answers by itself. A busy link needs none, since our card fails what gets no answer.

use std::time::{Duration, Instant};

use super::endpoint::Status;
use super::{Deadline, EndpointId, Reactor};
use crate::base::error::{Error, ErrorKind};
use crate::base::platform;

impl Reactor {
    /// The connection has just opened.
    pub(super) fn start_keep_alive(&mut self, id: EndpointId) {
        let endpoint = &self.endpoints[id.0];
        let (Some(fid), limit) = (&endpoint.fid, endpoint.keep_alive) else {
            return;
        };
        if let Some(sockets) = self.tcp.get() {
            // SAFETY: the lock, and the connection is open.
            if let Some(socket) = unsafe { sockets.of_connection(fid.as_ptr()) } {
                sockets.watch(socket, fid.fid().addr(), limit);
                self.keep_alive_within(limit);
            }
        } else if self.provider.quirks.probes_with_writes {
            self.keep_alive_within(limit / 3);
        }
    }

    #[cold]
    pub(super) fn keep_alive(&mut self) {
        self.next_keep_alive = None;
        let Some(sockets) = self.tcp.get() else {
            return self.probe_idle_connections();
        };
        let (cut_off, next) = sockets.cut_off();
        next.into_iter()
            .for_each(|next| self.keep_alive_within(next));
        for fid in cut_off {
            if let Some(&id) = self.endpoints_by_fid.get(&fid) {
                self.end_link(id, Some(cut_off_error()));
            }
        }
    }

    pub(super) fn is_keep_alive_due(&self, now: Instant) -> bool {
        self.next_keep_alive.is_some_and(|due| now >= due)
    }

    /// An orderly close by the peer fails a probe too, so its event gets some time to follow.
    pub(super) fn probe_failed(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id.0];
        if endpoint.status == Status::Open && !endpoint.deadline.is_running() {
            endpoint.deadline = Deadline::Unstarted(endpoint.keep_alive / 8);
            self.sweep_wanted = true;
        }
    }

    fn probe_idle_connections(&mut self) {
        for id in self.endpoint_ids() {
            let endpoint = &self.endpoints[id.0];
            if endpoint.status == Status::Open && !endpoint.closing {
                let limit = endpoint.keep_alive;
                // Whatever is in flight is a probe already.
                if endpoint.is_sending_nothing() && endpoint.lanes[0].queue.is_empty() {
                    self.send_empty_write(id, 0, Some(limit / 2));
                }
                self.keep_alive_within(limit / 3);
            }
        }
    }

    fn keep_alive_within(&mut self, period: Duration) {
        let due = platform::now() + period;
        if self.next_keep_alive.is_none_or(|next| due < next) {
            self.next_keep_alive = Some(due);
            self.lease.replan();
        }
    }
}

pub(super) fn cut_off_error() -> Error {
    let cause = "the peer's host has stopped answering, so it is down or cut off";
    Error::new(ErrorKind::TimedOut, cause)
}
