//! The one spin loop, and a waiter's use of it from inside its own poll.

use std::time::{Duration, Instant};

use tokio::runtime::Id;

use super::policy::{Burst, BurstEnd, Next, Pace, Policy, Spin};
use super::shared::State;
use super::{Shared, budget};
use crate::base::ids::EndpointId;
use crate::base::platform::{self, POLLS_PER_LOOK};
use crate::reactor::{Arrived, Reactor};

/// The rounds of a fast poll, which come to some microseconds.
const FAST_ROUNDS: usize = 16;
const CHEAP_FAST_ROUNDS: usize = 128;
const DIRECT_LOOKS: usize = 512;

/// When a burst ends at the latest.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub(super) rounds: usize,
    /// A time, and its start if that is known already.
    pub(super) time: Option<(Duration, Option<Instant>)>,
}

impl Shared {
    /// Makes progress until `is_ready` holds, given how many completions a round has found, or until
    /// somebody else needs this thread or the lock.
    #[inline(always)]
    pub(super) fn spin(
        &self,
        reactor: &mut Reactor,
        (is_home, mut limit): (bool, Limit),
        mut is_ready: impl FnMut(&mut Reactor, usize) -> bool,
    ) -> Burst {
        let (mut end, mut last_find) = (BurstEnd::Interrupted, 0);
        for round in (0..limit.rounds).map(|before| before + 1) {
            if round > 1 {
                reactor.pause();
            }
            // In each round, because one that moves a large transfer can take longer than a tick.
            if !is_home {
                self.renew_token();
            }
            let found = reactor.progress();
            last_find = if found > 0 { round } else { last_find };
            if is_ready(reactor, found) {
                end = BurstEnd::Ready;
                break;
            }
            if reactor.has_woken() || self.is_contended() || is_home && self.tasks.has_remote_work()
            {
                break;
            }
            if let Some((time, start)) = &mut limit.time
                && round % POLLS_PER_LOOK == 0
                && round < limit.rounds
                && let now = platform::now()
                && now - *start.get_or_insert(now) >= *time
            {
                end = BurstEnd::OutOfTime;
                break;
            }
        }
        Burst { end, last_find }
    }

    /// Makes one round of progress in the progress thread's place.
    #[inline(never)]
    pub(crate) fn progress_once(&self, reactor: &mut Reactor) {
        if self.policy != Policy::Sleeping && !self.tasks.is_current() {
            self.renew_token();
        }
        reactor.progress();
        // The renewal keeps the progress thread away, however long this goes on.
        let now = platform::now();
        if reactor.is_maintenance_due(now) {
            reactor.maintain(now);
        }
        reactor.core.waiters.activity.dismiss_watcher();
        reactor.core.waiters.activity.disarm();
    }

    /// Says whether `take` finds something, at once or within a fast poll.
    #[inline]
    pub(crate) fn try_fast_poll(&self, mut take: impl FnMut(&mut Reactor) -> bool) -> bool {
        let Some(permit) = budget::try_permit() else {
            return false;
        };
        let mut locked = self.lock();
        let is_found = take(&mut locked) || self.fast_poll(locked.state(), take);
        if is_found {
            permit.spend();
        }
        is_found
    }

    /// A fast poll that looks straight into the built-in provider's rings; see [`Reactor::take_direct`].
    #[inline(always)]
    pub(crate) fn take_direct<T>(
        &self,
        id: EndpointId,
        may_spin: bool,
        accept: impl FnMut(Arrived<'_>) -> Option<T>,
    ) -> Option<T> {
        let is_home = self.tasks.is_current();
        // Each time that the progress thread has looked, one wait takes the usual way, and does the maintenance.
        let is_left_to_us = match is_home {
            true => !self.tasks.has_work(),
            false => self.is_token_renewed(),
        };
        if !self.provider.quirks.built_in || !is_left_to_us {
            return None;
        }
        let mut locked = self.lock();
        let State {
            reactor, policy, ..
        } = locked.state();
        if !policy.allows_fast_poll(is_home) {
            return None;
        }
        reactor.core.waiters.activity.disarm();
        let looks = if may_spin { DIRECT_LOOKS } else { 1 };
        let (taken, last_find) = reactor.take_direct(id, looks, accept);
        let end = taken
            .as_ref()
            .map_or(BurstEnd::Interrupted, |_| BurstEnd::Ready);
        policy.end_fast_poll(Burst { end, last_find }, true);
        taken
    }

    /// The start of a spin, without the clock and the waker, which cost as much as a message on one host.
    #[inline(always)]
    pub(super) fn fast_poll(
        &self,
        state: &mut State,
        mut is_ready: impl FnMut(&mut Reactor) -> bool,
    ) -> bool {
        let (
            State {
                reactor, policy, ..
            },
            is_home,
        ) = (state, self.tasks.is_current());
        if is_home && self.tasks.has_work() || !policy.allows_fast_poll(is_home) {
            return false;
        }
        reactor.core.waiters.activity.disarm();
        let is_cheap = reactor.core.workarounds.is_polling_cheap();
        let rounds = if is_cheap {
            CHEAP_FAST_ROUNDS
        } else {
            FAST_ROUNDS
        };
        let limit = Limit { rounds, time: None };
        let burst = self.spin(reactor, (is_home, limit), |reactor, _| is_ready(reactor));
        policy.end_fast_poll(burst, false);
        burst.end == BurstEnd::Ready
    }

    /// One poll of a waiter that is not ready, which does as the policy says. `runtime` is the waiter's, if a
    /// watcher may serve it.
    #[inline]
    pub(super) fn spin_in_poll(
        &self,
        state: &mut State,
        (spin, pace, runtime): (&mut Spin, Pace, Option<Id>),
        mut is_ready: impl FnMut(&mut Reactor) -> bool,
    ) -> Next {
        let State {
            reactor,
            policy,
            standby,
            ..
        } = state;
        let (is_home, activity) = (self.tasks.is_current(), &reactor.core.waiters.activity);
        let may_spin = policy.may_spin(*spin, pace);
        let start = (may_spin && !is_home).then(platform::now);
        let grant = match start {
            Some(now) => policy.begin(spin, pace, now, activity.spin_extension()),
            None if may_spin => policy.begin_at_home(spin, pace, self.tasks.has_work()),
            None => Err(Next::Park),
        };
        let next = grant.map_or_else(std::convert::identity, |grant| {
            reactor.core.waiters.activity.disarm();
            if let Some(now) = start.filter(|&now| reactor.is_maintenance_due(now)) {
                reactor.maintain(now);
            }
            let limit = Limit {
                rounds: grant.rounds,
                time: Some((policy.burst_limit(), start)),
            };
            let burst = self.spin(reactor, (is_home, limit), |reactor, _| is_ready(reactor));
            let is_timed = !is_home && grant.is_timed() && burst.end != BurstEnd::Ready;
            policy.end(spin, grant, burst, is_timed.then(platform::now))
        });

        let waiters = &mut reactor.core.waiters;
        match next {
            Next::Retire { is_busy: true } if standby.wake_newest(waiters) => return Next::Park,
            Next::Retire { .. } => standby.clear(),
            Next::Park if !is_home => {}
            _ => return next,
        }
        self.hand_over(state, runtime);
        Next::Park
    }

    /// Sees to it that somebody makes progress for a waiter that makes none itself.
    #[inline]
    pub(super) fn hand_over(&self, state: &mut State, runtime: Option<Id>) {
        let is_watched = state.is_watched_by(runtime);
        let activity = &mut state.reactor.core.waiters.activity;
        if state.policy.is_token_held() {
            return activity.touch();
        }
        match is_watched {
            true => activity.hand_over_to_watcher(),
            false => activity.hand_over(),
        }
        self.take_token_renewal();
    }

    /// Has the progress thread take over, unless somebody is spinning.
    pub(crate) fn leave_to_thread(&self) {
        self.hand_over(self.lock().state(), None);
    }
}
