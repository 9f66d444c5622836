//! The one spin loop, and a waiter's use of it from inside its own poll.

use std::time::{Duration, Instant};

use super::policy::{Burst, BurstEnd, Next, Pace, Policy, Spin};
use super::shared::State;
use super::{Shared, budget};
use crate::base::platform::{self, POLLS_PER_LOOK};
use crate::reactor::Reactor;

/// The rounds of a fast poll, which come to some microseconds.
const FAST_ROUNDS: usize = 16;
const CHEAP_FAST_ROUNDS: usize = 128;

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
        policy.end_fast_poll(burst);
        burst.end == BurstEnd::Ready
    }

    /// One poll of a waiter that is not ready, which does as the policy says.
    #[inline]
    pub(super) fn spin_in_poll(
        &self,
        state: &mut State,
        (spin, pace): (&mut Spin, Pace),
        mut is_ready: impl FnMut(&mut Reactor) -> bool,
    ) -> Next {
        let State {
            reactor,
            policy,
            standby,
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
        if policy.is_token_held() {
            waiters.activity.touch();
        } else {
            waiters.activity.hand_over();
            self.take_token_renewal();
        }
        Next::Park
    }
}
