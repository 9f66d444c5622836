//! The loop of a domain's thread: run tasks, turn the reactor, and spin or sleep when there is nothing.

use std::time::{Duration, Instant};

use super::bell::Readable;
use crate::base::platform::{self, TURNS_PER_LOOK};
use crate::reactor::Rest;
use crate::runtime::{Backoff, Locked, Policy, Shared, TICK, Watch};

/// Each look at a lease interrupts its holder, so one that has long been in use is looked at less often.
const LONGEST_LEASE: Duration = Duration::from_millis(8);
/// Where nothing can wake us, we nap for this share of the time that things have been quiet.
const NAP_DIVISOR: u32 = 8;
/// Waking costs about half of this, which a task that shares our core pays for.
const SHORTEST_NAP: Duration = Duration::from_micros(25);
/// It keeps an idle domain well under 1% of a core.
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// How many times in a row the descriptors may cry wolf before they are ignored for a while.
const FALSE_ALARM_LIMIT: u32 = 64;

pub(super) struct Backstop<'a> {
    shared: &'a Shared,
    spin: Option<Spin>,
    spins: Backoff,
    spin_extension: Duration,
    rest: Rest,
    /// How long to stay away next time, if waiters are still turning the reactor.
    lease_term: Duration,
    has_events: bool,
    last_activity: Instant,
    peer_activity: u64,
    /// A descriptor fired, and no completion has come of it yet.
    is_unexplained: bool,
    false_alarms: u32,
}

struct Spin {
    end: Instant,
    /// It is for tasks of our own, rather than for peers whose RMA brings no completions.
    is_for_tasks: bool,
    has_waited: bool,
}

impl<'a> Backstop<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        let now = platform::now();
        Self {
            shared,
            spin: None,
            spins: Backoff::default(),
            spin_extension: Duration::ZERO,
            rest: Rest::default(),
            lease_term: TICK,
            has_events: false,
            last_activity: now,
            peer_activity: 0,
            is_unexplained: false,
            false_alarms: 0,
        }
    }

    pub(super) fn round(&mut self) {
        let (shared, tasks) = (self.shared, &self.shared.tasks);
        let has_run = tasks.run_batch();
        let now = platform::now();
        if has_run {
            self.last_activity = now;
            self.begin_spin(now, true);
        } else if !self
            .spin
            .as_ref()
            .is_some_and(|spin| spin.is_for_tasks && now < spin.end)
            && shared.end_lease()
        {
            // Sleeping on the descriptors would have the kernel wake us for each of the spinner's messages.
            (self.spin, self.last_activity) = (None, now);
            tasks.bell.sleep(&[], Some(self.lease_term));
            self.lease_term = (self.lease_term + TICK).min(LONGEST_LEASE);
            return;
        }
        self.lease_term = TICK;

        let is_busy = shared.policy == Policy::Busy;
        let mut reactor = shared.lock();
        reactor.lease.resume();
        let mut found = reactor.turn();
        if let Some(spin) = self.spin.as_mut().filter(|_| found == 0) {
            spin.has_waited = true;
        }
        if is_busy || self.spin.is_some() {
            for _ in 1..TURNS_PER_LOOK {
                if found > 0
                    || !reactor.waiters.deferred.is_empty()
                    || shared.is_contended()
                    || tasks.has_work()
                {
                    break;
                }
                reactor.pause();
                found = reactor.turn();
            }
        }
        if reactor.are_chores_due(now) || found == 0 && self.has_events {
            self.has_events = false;
            found += reactor.chores(now);
        }

        let has_woken = !reactor.waiters.deferred.is_empty();
        if found > 0 || has_woken {
            reactor.lease.touch();
            self.spin_extension = reactor.lease.spin_extension();
            drop(reactor);
            self.note_activity(now);
            // A task elsewhere has been woken, and may need this core.
            if has_woken && !tasks.has_work() {
                self.spin = None;
            }
        } else if is_busy
            || tasks.has_work()
            || self.spin.as_ref().is_some_and(|spin| now < spin.end)
        {
            drop(reactor);
            self.give_way();
        } else {
            // Serving a large read or write makes a turn long.
            self.rest(reactor, platform::now());
        }
    }

    fn begin_spin(&mut self, now: Instant, is_for_tasks: bool) {
        let may_spin = match self.shared.policy {
            Policy::Busy => true,
            Policy::Adaptive => self.spin.is_some() || self.spins.allows(),
            Policy::Sleeping => false,
        };
        self.spin = may_spin.then(|| Spin {
            end: now + self.shared.spin_window + self.spin_extension,
            is_for_tasks,
            has_waited: false,
        });
    }

    fn note_activity(&mut self, now: Instant) {
        (self.last_activity, self.is_unexplained, self.false_alarms) = (now, false, 0);
        if self.spin.as_ref().is_some_and(|spin| spin.has_waited) {
            self.spins.paid_off();
        }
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

    fn rest(&mut self, mut reactor: Locked<'_>, now: Instant) {
        let peer_activity = reactor.peer_activity();
        if std::mem::replace(&mut self.peer_activity, peer_activity) != peer_activity {
            self.note_activity(now);
            return self.begin_spin(now, false);
        }
        reactor.plan_rest(&mut self.rest);
        if self.rest.is_refused {
            return self.false_alarm(reactor, None);
        }
        if self.is_unexplained {
            let readable = Readable::now(&self.rest.fds);
            if readable.any() {
                return self.false_alarm(reactor, Some(readable));
            }
        }
        self.false_alarms = 0;

        if self.spin.take().is_some() {
            if self.is_unexplained {
                drop(reactor);
                return self.listen(now);
            }
            self.spins.ended_empty();
        }
        self.sleep(reactor, now);
    }

    fn sleep(&mut self, mut reactor: Locked<'_>, now: Instant) {
        let quiet = now - self.last_activity;
        let nap = (quiet / NAP_DIVISOR).clamp(SHORTEST_NAP, LONGEST_NAP);
        let is_touched = reactor.lease.take_touched(now);
        if is_touched {
            self.last_activity = now;
        }
        let limits = [
            self.rest
                .must_poll
                .then_some(if is_touched { SHORTEST_NAP } else { nap }),
            is_touched.then_some(TICK),
            self.rest
                .until
                .map(|until| until.saturating_duration_since(now)),
        ];
        let timeout = limits.into_iter().flatten().min();
        reactor.lease.sleep(match timeout {
            Some(timeout) if timeout <= TICK && self.rest.must_poll => Watch::Polling,
            Some(timeout) if timeout <= TICK => Watch::Armed,
            _ => Watch::Deep,
        });
        reactor.stats.sleeps += 1;
        drop(reactor);

        let readable = self.shared.tasks.bell.sleep(&self.rest.fds, timeout);
        let woke_at = platform::now();
        self.has_events |= readable.any_from(self.rest.completion_fds)
            || self.rest.until.is_some_and(|until| woke_at >= until)
            || self.rest.fds.is_empty();
        // Twice in quick succession with nothing to show: a peer is using RMA, or a large message is coming.
        let is_traffic = readable.any_before(self.rest.completion_fds);
        if is_traffic && self.is_unexplained && woke_at - now < self.shared.spin_window {
            self.begin_spin(woke_at, false);
        }
        self.is_unexplained = readable.any();
    }

    /// Turning the reactor serves a peer's RMA without our noticing. So at the end of a spin we watch
    /// the descriptors for a while, to learn whether it is worth going on.
    fn listen(&mut self, now: Instant) {
        let end = now + self.shared.spin_window / 2;
        while !self.shared.tasks.bell.answer() {
            let (readable, now) = (Readable::now(&self.rest.fds), platform::now());
            if readable.any() {
                self.has_events |= !readable.any_before(self.rest.completion_fds);
                self.spins.paid_off();
                return self.begin_spin(now, false);
            }
            if now >= end {
                return self.spins.ended_empty();
            }
        }
    }

    /// We cannot sleep, though the last turn found nothing. Mostly the next one makes progress. But a
    /// message with no receive, or a socket that cannot be accepted, keeps this up indefinitely.
    fn false_alarm(&mut self, mut reactor: Locked<'_>, readable: Option<Readable>) {
        let is_traffic =
            readable.is_some_and(|readable| readable.any_before(self.rest.completion_fds));
        self.has_events |= !is_traffic;
        self.false_alarms = self.false_alarms.saturating_add(1);
        let Some(excess) = self.false_alarms.checked_sub(FALSE_ALARM_LIMIT) else {
            return;
        };
        if excess % 4 == 0 && (!is_traffic || reactor.has_deaf_endpoint()) {
            self.spin = None;
            let nap = SHORTEST_NAP.saturating_mul(excess.max(1)).min(LONGEST_NAP);
            reactor.lease.sleep(if nap <= TICK {
                Watch::Polling
            } else {
                Watch::Deep
            });
            drop(reactor);
            self.shared.tasks.bell.sleep(&[], Some(nap));
        }
    }
}
