//! Decides how the progress thread may park, and arms the descriptors for it.

use std::os::fd::RawFd;
use std::time::Instant;

use fabric_sys as sys;

use super::Reactor;

/// What the progress thread must watch while it is parked.
#[derive(Default)]
pub(crate) struct ParkPlan {
    /// The descriptors of the completion queues, then those of the event queues.
    pub(crate) fds: Vec<RawFd>,
    pub(crate) completion_fds: usize,
    /// Something can happen without a descriptor firing.
    pub(crate) must_poll: bool,
    /// The provider will not let us park, because it has something for us.
    pub(crate) is_refused: bool,
    pub(crate) until: Option<Instant>,
}

impl Reactor {
    pub(crate) fn plan_park(&mut self, plan: &mut ParkPlan) {
        self.plan(plan, true);
    }

    /// The same for a watcher, which must not be left with a transfer. Event queues stay armed until they fire.
    pub(crate) fn plan_watch(&mut self, plan: &mut ParkPlan, has_events: bool) {
        self.rx.repost_all(&mut self.core);
        self.plan(plan, has_events);
        plan.must_poll |= self.tx.unfinished() > 0;
    }

    pub(crate) fn next_deadline(&mut self) -> Option<Instant> {
        self.start_timers();
        self.core.waiters.timers.next_deadline()
    }

    pub(crate) fn can_wake_a_sleeper(&self) -> bool {
        self.core.provider.quirks.wait_fd && !self.core.is_stopping
    }

    /// Whether a descriptor can still be readable, with work behind it, when it has just been armed.
    pub(crate) fn may_be_readable(&self) -> bool {
        !self.core.provider.quirks.built_in
    }

    /// Whoever waited for the descriptors has woken, so the provider need not signal them.
    pub(crate) fn note_awake(&mut self) {
        if let Some(roots) = &self.core.roots {
            // SAFETY: the lock.
            unsafe { fabric_local::note_awake(roots.domain.as_ptr()) };
        }
    }

    /// A number that changes while peers use our memory, as far as the provider shows that.
    pub(crate) fn peer_activity(&mut self) -> u64 {
        // SAFETY: the lock.
        let served = (self.core.roots.as_ref()).map_or(0, |roots| unsafe {
            fabric_local::parts_served(roots.domain.as_ptr())
        });
        served.wrapping_add(self.counters.peer_activity(&mut self.core))
    }

    /// Whether there is work that no descriptor and no completion announces.
    #[inline]
    pub(super) fn needs_polling(&self) -> bool {
        // While stopping, the thread has its own reason to look again.
        self.core.is_stopping
            || self.tx.has_blocked()
            || self.rx.needs_repost()
            || !self.core.cm.due().is_empty()
            || self.counters.are_watched()
            || self.words.are_watched()
    }

    fn plan(&mut self, plan: &mut ParkPlan, arms_events: bool) {
        plan.until = self.next_deadline();
        plan.fds.clear();
        plan.completion_fds = 0;
        // Progress looks at only a few words at a time.
        plan.is_refused = self.words.check_all(&mut self.core.waiters) > 0;
        plan.must_poll = self.needs_polling();
        let core = &mut self.core;
        let Some(roots) = core.roots.as_ref().filter(|_| !core.cm.is_quiet()) else {
            return;
        };

        plan.fds.extend(core.cq.watch_idle_set());
        let arm = |plan: &mut ParkPlan, (mut fid, fd): (*mut sys::fid, Option<RawFd>)| {
            let Some(fd) = fd.filter(|_| core.provider.quirks.wait_fd) else {
                return plan.must_poll = true;
            };
            // SAFETY: the lock; the queue has a descriptor. One at a time, as verbs mixes no kinds.
            match unsafe { sys::fi_trywait(roots.fabric.as_ptr(), &raw mut fid, 1) } {
                0 => {}
                refusal if refusal == -(sys::FI_EAGAIN as i32) => plan.is_refused = true,
                _ => plan.must_poll = true,
            }
            plan.fds.push(fd);
        };
        core.cq.wait_objects().for_each(|queue| arm(plan, queue));
        plan.completion_fds = plan.fds.len();
        if arms_events {
            core.cm.wait_objects().for_each(|queue| arm(plan, queue));
        }
    }

    /// Whether a message could be stuck for want of a receive, which keeps a socket's descriptor firing.
    pub(crate) fn may_lack_a_receive(&self) -> bool {
        self.core.workarounds.holds_back_a_sender() || self.rx.listening() < self.core.cm.live()
    }
}
