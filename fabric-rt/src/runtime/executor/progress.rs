//! The loop of the progress thread: run tasks, make progress, and spin or park when there is nothing.

use std::time::{Duration, Instant};

use super::unparker::Readable;
use crate::base::platform::{self, POLLS_PER_LOOK};
use crate::reactor::{ParkPlan, Parked};
use crate::runtime::policy::{BurstEnd, ThreadSpin};
use crate::runtime::spin::Limit;
use crate::runtime::{Locked, Shared};

/// How long the thread leaves the reactor to the holder of the poll token before it looks again.
pub(in crate::runtime) const TICK: Duration = Duration::from_millis(1);
/// Each look interrupts the holder, so one that has long been at it is looked at less often.
const LONGEST_ABSENCE: Duration = Duration::from_millis(8);
/// Where nothing can wake us, we nap for this share of the time that things have been quiet.
const NAP_DIVISOR: u32 = 8;
/// Waking costs about half of this, which a task that shares our core pays for.
const SHORTEST_NAP: Duration = Duration::from_micros(25);
/// It keeps an idle domain well under 1% of a core.
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// How many times in a row the descriptors may fire for nothing before they are ignored for a while.
const SPURIOUS_LIMIT: u32 = 64;

pub(super) struct ProgressThread<'a> {
    shared: &'a Shared,
    spin: ThreadSpin,
    plan: ParkPlan,
    /// How long to stay away next time, if waiters are still making progress.
    absence: Duration,
    has_events: bool,
    last_activity: Instant,
    peer_activity: u64,
    /// A descriptor fired, and no completion has come of it yet.
    is_unexplained: bool,
    spurious: u32,
}

impl<'a> ProgressThread<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        Self {
            shared,
            spin: ThreadSpin::new(shared.policy, shared.spin_window),
            plan: ParkPlan::default(),
            absence: TICK,
            has_events: false,
            last_activity: platform::now(),
            peer_activity: 0,
            is_unexplained: false,
            spurious: 0,
        }
    }

    pub(super) fn round(&mut self) {
        let (shared, tasks) = (self.shared, &self.shared.tasks);
        let has_run = tasks.run_batch();
        let now = platform::now();
        if has_run {
            self.last_activity = now;
            self.spin.begin(now, true);
        } else if !self.spin.is_for_tasks(now) && shared.take_token_renewal() {
            // Parking on the descriptors would have the kernel wake us for each of the spinner's messages.
            self.spin.stop();
            self.last_activity = now;
            tasks.unparker.park(&[], Some(self.absence));
            self.absence = (self.absence + TICK).min(LONGEST_ABSENCE);
            return;
        }
        self.absence = TICK;

        let mut reactor = shared.lock();
        if reactor.core.waiters.activity.is_watched() {
            let absence = (!has_run).then(|| reactor.state().supervise_watcher(now));
            if let Some(absence) = absence.flatten() {
                self.spin.stop();
                self.last_activity = now;
                drop(reactor);
                tasks.unparker.park(&[], Some(absence));
                return;
            }
            reactor.core.waiters.activity.dismiss_watcher();
            self.has_events = true;
        }
        reactor.state().policy.thread_resumes(now);
        reactor.state().standby.forget_woken();
        reactor.core.waiters.activity.set_parked(Parked::No);
        reactor.note_awake();
        let goes_on = self.spin.goes_on(now) && !tasks.has_work();
        let rounds = if goes_on { POLLS_PER_LOOK } else { 1 };
        let burst = shared.spin(
            &mut reactor,
            (true, Limit { rounds, time: None }),
            |_, found| found > 0,
        );
        if burst.last_find != 1 {
            self.spin.note_waited();
        }
        let mut has_found = burst.end == BurstEnd::Ready;
        if reactor.is_maintenance_due(now) || !has_found && self.has_events {
            self.has_events = false;
            has_found |= reactor.maintain(now) > 0;
        }

        let has_woken = reactor.has_woken();
        if has_found || has_woken {
            reactor.core.waiters.activity.touch();
            self.note_activity(&reactor, now);
            drop(reactor);
            // A task elsewhere has been woken, and may need this core.
            if has_woken && !tasks.has_work() {
                self.spin.stop();
            }
        } else if tasks.has_work() || self.spin.goes_on(now) {
            drop(reactor);
            self.give_way();
        } else {
            // Serving a large read or write makes a round long.
            self.try_park(reactor, platform::now());
        }
    }

    fn note_activity(&mut self, reactor: &Locked<'_>, now: Instant) {
        (self.last_activity, self.is_unexplained, self.spurious) = (now, false, 0);
        (self.spin).note_found(reactor.core.waiters.activity.spin_extension());
    }

    /// The mutex is not fair, so a spinner that took it again at once would starve its waiters.
    fn give_way(&self) {
        for attempt in 0..128 {
            match (self.shared.is_contended(), attempt) {
                (false, _) => return,
                (true, ..64) => platform::spin_loop(),
                (true, _) => platform::yield_now(),
            }
        }
    }

    fn try_park(&mut self, mut reactor: Locked<'_>, now: Instant) {
        let peer_activity = reactor.peer_activity();
        if std::mem::replace(&mut self.peer_activity, peer_activity) != peer_activity {
            self.note_activity(&reactor, now);
            return self.spin.begin(now, false);
        }
        reactor.plan_park(&mut self.plan);
        if self.plan.is_refused {
            return self.note_spurious(reactor, None);
        }
        if self.is_unexplained {
            let readable = Readable::now(&self.plan.fds);
            if readable.any() {
                return self.note_spurious(reactor, Some(readable));
            }
        }
        self.spurious = 0;

        if self.spin.stop() {
            if self.is_unexplained {
                drop(reactor);
                return self.watch_descriptors(now);
            }
            self.spin.judge(false);
        }
        self.park(reactor, now);
    }

    fn park(&mut self, mut reactor: Locked<'_>, now: Instant) {
        let quiet = now - self.last_activity;
        let nap = (quiet / NAP_DIVISOR).clamp(SHORTEST_NAP, LONGEST_NAP);
        let is_touched = reactor.core.waiters.activity.take_touched();
        if is_touched {
            self.last_activity = now;
        }
        let limits = [
            self.plan
                .must_poll
                .then_some(if is_touched { SHORTEST_NAP } else { nap }),
            is_touched.then_some(TICK),
            self.plan
                .until
                .map(|until| until.saturating_duration_since(now)),
        ];
        let timeout = limits.into_iter().flatten().min();
        reactor.core.waiters.activity.set_parked(match timeout {
            Some(timeout) if timeout <= TICK && self.plan.must_poll => Parked::Polling,
            Some(timeout) if timeout <= TICK => Parked::Armed,
            _ => Parked::Deeply,
        });
        reactor.core.stats.sleeps += 1;
        drop(reactor);

        let readable = self.shared.tasks.unparker.park(&self.plan.fds, timeout);
        let woke_at = platform::now();
        self.has_events |= readable.any_from(self.plan.completion_fds)
            || self.plan.until.is_some_and(|until| woke_at >= until)
            || self.plan.fds.is_empty();
        // Twice in quick succession with nothing to show: a peer is using RMA, or a large message is coming.
        let is_traffic = readable.any_before(self.plan.completion_fds);
        if is_traffic && self.is_unexplained && woke_at - now < self.shared.spin_window {
            self.spin.begin(woke_at, false);
        }
        self.is_unexplained = readable.any();
    }

    /// Making progress serves a peer's RMA without our noticing. So at the end of a spin we watch
    /// the descriptors for a while, to learn whether it is worth going on.
    fn watch_descriptors(&mut self, now: Instant) {
        let end = now + self.shared.spin_window / 2;
        while !self.shared.tasks.unparker.take_notification() {
            let (readable, now) = (Readable::now(&self.plan.fds), platform::now());
            if readable.any() {
                self.has_events |= !readable.any_before(self.plan.completion_fds);
                self.spin.judge(true);
                return self.spin.begin(now, false);
            }
            if now >= end {
                return self.spin.judge(false);
            }
        }
    }

    /// We cannot park, though the last round found nothing. Mostly the next one makes progress. But a
    /// message with no receive, or a socket that cannot be accepted, keeps this up indefinitely.
    fn note_spurious(&mut self, mut reactor: Locked<'_>, readable: Option<Readable>) {
        let is_traffic =
            readable.is_some_and(|readable| readable.any_before(self.plan.completion_fds));
        self.has_events |= !is_traffic;
        self.spurious = self.spurious.saturating_add(1);
        let Some(excess) = self.spurious.checked_sub(SPURIOUS_LIMIT) else {
            return;
        };
        if excess % 4 == 0 && (!is_traffic || reactor.may_lack_a_receive()) {
            self.spin.stop();
            let nap = SHORTEST_NAP.saturating_mul(excess.max(1)).min(LONGEST_NAP);
            reactor.core.waiters.activity.set_parked(if nap <= TICK {
                Parked::Polling
            } else {
                Parked::Deeply
            });
            drop(reactor);
            self.shared.tasks.unparker.park(&[], Some(nap));
        }
    }
}
