//! Decides how the domain's thread may sleep, and arms the descriptors for it.

use std::os::fd::RawFd;
use std::time::Instant;

use fabric_sys as sys;

use super::Reactor;
use super::endpoint::Status;
use crate::provider::workarounds::tcp::Sockets;

/// What the domain's thread must watch while it sleeps.
#[derive(Default)]
pub(crate) struct Rest {
    /// The descriptors of the completion queues, then those of the event queues.
    pub(crate) fds: Vec<RawFd>,
    pub(crate) completion_fds: usize,
    /// Something can happen without a descriptor firing.
    pub(crate) must_poll: bool,
    /// The provider will not let us sleep, because it has something for us.
    pub(crate) is_refused: bool,
    pub(crate) until: Option<Instant>,
}

impl Reactor {
    pub(crate) fn plan_rest(&mut self, rest: &mut Rest) {
        rest.fds.clear();
        rest.completion_fds = 0;
        rest.is_refused = false;
        let sweep = self.sweep_wanted.then_some(self.next_sweep);
        rest.until = sweep.into_iter().chain(self.next_keep_alive).min();
        // While stopping, the thread has its own reason to look again.
        rest.must_poll = self.stopping
            || !self.blocked.is_empty()
            || !self.hungry.is_empty()
            || !self.unsettled.is_empty()
            || self.counters.are_watched()
            || self.words.are_watched();
        let Some(roots) = &self.roots else {
            return;
        };
        if self.open_serials.is_empty() && self.listeners.is_empty() {
            return;
        }

        let passives = self
            .listeners
            .iter()
            .filter_map(|(_, listener)| listener.passive.as_ref());
        let events = roots
            .events
            .iter()
            .chain(passives.map(|passive| &passive.events));
        rest.fds.extend(self.queues.watch_shelf());
        rest.completion_fds = rest.fds.len();
        let completions = (self.queues.active.iter().map(|&id| &self.queues[id]))
            .map(|queue| (queue.fid.fid(), queue.fd, true));
        let events = events.map(|queue| (queue.fid.fid(), queue.fd, false));
        for (mut fid, fd, is_completion_queue) in completions.chain(events) {
            let Some(fd) = fd.filter(|_| self.provider.quirks.wait_fd) else {
                rest.must_poll = true;
                continue;
            };
            // SAFETY: the lock; the queue has a descriptor. One at a time, as verbs mixes no kinds.
            match unsafe { sys::fi_trywait(roots.fabric.as_ptr(), &raw mut fid, 1) } {
                0 => {}
                refusal if refusal == -(sys::FI_EAGAIN as i32) => rest.is_refused = true,
                _ => rest.must_poll = true,
            }
            rest.fds.push(fd);
            rest.completion_fds += usize::from(is_completion_queue);
        }
    }

    /// Whether a message could be stuck for want of a receive, which keeps tcp's descriptor firing.
    pub(crate) fn has_deaf_endpoint(&self) -> bool {
        self.tcp.get().is_some_and(Sockets::has_paused)
            || self.endpoints.iter().any(|(_, endpoint)| {
                let is_listening = endpoint
                    .inbox
                    .as_ref()
                    .is_some_and(|inbox| inbox.posted() > 0);
                endpoint.status == Status::Open && !is_listening
            })
    }
}
