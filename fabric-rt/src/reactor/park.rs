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
        self.start_timers();
        let core = &mut self.core;
        plan.fds.clear();
        plan.completion_fds = 0;
        // Progress looks at only a few words at a time.
        plan.is_refused = self.words.check_all(&mut core.waiters) > 0;
        plan.until = core.waiters.timers.next_deadline();
        // While stopping, the thread has its own reason to look again.
        plan.must_poll = core.is_stopping
            || self.tx.has_blocked()
            || self.rx.needs_repost()
            || !core.cm.due().is_empty()
            || self.counters.are_watched()
            || self.words.are_watched();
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
        core.cm.wait_objects().for_each(|queue| arm(plan, queue));
    }

    /// Whether a message could be stuck for want of a receive, which keeps a socket's descriptor firing.
    pub(crate) fn may_lack_a_receive(&self) -> bool {
        self.core.workarounds.holds_back_a_sender() || self.rx.listening() < self.core.cm.live()
    }
}
