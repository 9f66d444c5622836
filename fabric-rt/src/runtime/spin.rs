//! A waiter turning the reactor itself, from inside its own poll.

use std::pin::pin;
use std::task::Context;
use std::time::{Duration, Instant};

use super::Pace;
use crate::base::platform::{self, TURNS_PER_LOOK};
use crate::reactor::{Reactor, Ticket, WaiterId};
use crate::runtime::{Policy, Shared};

/// How long one poll may spin before it lets the executor run other tasks. It covers a round trip on
/// loopback tcp, because each yield makes Tokio rouse another worker.
const BURST: Duration = Duration::from_micros(40);
/// The most of a pause between two polls that counts as spinning. The rest went to other tasks, and while
/// they keep the thread busy, looking in between costs less than the backstop would.
const YIELD_COST: Duration = Duration::from_micros(10);
/// A waiter that holds up no other task may spin for this many windows. Its peer has tasks of its own to
/// run, and once either side sleeps, answers come too late for the other ever to earn a spin.
const YIELDING_WINDOWS: u32 = 3;

/// How far a waiter has got with spinning.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Spin {
    #[default]
    NotYet,
    /// Another waiter had the lease.
    Standby,
    Until {
        end: Instant,
        /// When it last yielded.
        paused: Instant,
        /// It has found completions, if only for others.
        was_useful: bool,
    },
    /// On the domain's thread: it has yielded, and gets one burst.
    Due,
    Over,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spun {
    Ready,
    /// It wants to be polled again at once.
    Yield,
    /// The same, but after its runtime has seen to everything else.
    GiveWay,
    /// Somebody else will turn the reactor.
    Park,
}

/// One poll of a waiter that is not ready.
pub(super) struct Spinner<'a> {
    pub(super) shared: &'a Shared,
    pub(super) reactor: &'a mut Reactor,
    pub(super) id: WaiterId,
    pub(super) pace: Pace,
    pub(super) is_ready: &'a mut dyn FnMut(&mut Reactor, Option<Ticket>) -> bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum BurstEnd {
    Ready,
    /// Something else needs this thread, or the lock.
    Interrupted,
    OutOfTime,
}

struct Burst {
    end: BurstEnd,
    /// The last turn that found a completion, counting from one; zero if none did.
    last_find: usize,
}

impl Burst {
    const PUT_OFF: Self = Self {
        end: BurstEnd::Interrupted,
        last_find: 0,
    };
}

impl Spin {
    pub(super) fn is_on_standby(self) -> bool {
        matches!(self, Self::Standby)
    }
}

impl Spun {
    /// Has the task polled again, if that is what it wants.
    pub(super) fn reschedule(self, cx: &mut Context<'_>) {
        match self {
            Self::Yield => cx.waker().wake_by_ref(),
            // Its first poll leaves the waker with the scheduler. Outside Tokio it wakes at once.
            Self::GiveWay => _ = pin!(tokio::task::yield_now()).poll(cx),
            Self::Ready | Self::Park => {}
        }
    }
}

impl Spinner<'_> {
    #[inline]
    pub(super) fn run(mut self, spin: &mut Spin) -> Spun {
        let may_spin = self.pace != Pace::Patient
            && self.shared.policy != Policy::Sleeping
            && !matches!(spin, Spin::Over);
        match (self.shared.tasks.is_current(), may_spin) {
            (true, true) => self.at_home(spin),
            (true, false) => Spun::Park,
            (false, true) => self.under_lease(spin),
            (false, false) => self.fall_back(),
        }
    }

    /// On the domain's thread, whose own loop spins anyway. While it has nothing else to do, one burst
    /// from here saves the way back through the run queue.
    fn at_home(&mut self, spin: &mut Spin) -> Spun {
        let is_due = matches!(std::mem::replace(spin, Spin::Over), Spin::Due);
        if self.pace == Pace::Yielding
            || self.shared.tasks.has_work()
            || !is_due && !self.reactor.lease.first_bursts.allows()
        {
            return Spun::Park;
        }
        if self.pace == Pace::Polite && !is_due {
            if std::mem::replace(&mut self.reactor.lease.has_yielded_at_home, true) {
                return Spun::Park;
            }
            *spin = Spin::Due;
            return Spun::Yield;
        }
        let burst = self.burst(None, true);
        self.judge_first(&burst);
        if burst.last_find > 0 {
            self.reactor.lease.touch();
        }
        if burst.end == BurstEnd::Ready {
            Spun::Ready
        } else {
            Spun::Park
        }
    }

    fn under_lease(&mut self, spin: &mut Spin) -> Spun {
        let (shared, now) = (self.shared, platform::now());
        let lease = &mut self.reactor.lease;
        lease.manners.notice(now);
        if lease.is_taken(self.id, now) {
            // On standby it could begin afresh, and two in one task would oust each other for ever.
            *spin = match *spin {
                Spin::Until { was_useful, .. } if !was_useful => Spin::Over,
                _ => Spin::Standby,
            };
            return self.fall_back();
        }
        let is_first_poll = matches!(spin, Spin::NotYet);
        let (end, mut was_useful) = match *spin {
            Spin::Until {
                end,
                paused,
                was_useful,
            } => (end + (now - paused).saturating_sub(YIELD_COST), was_useful),
            _ if shared.policy == Policy::Busy || lease.spins.allows() => {
                let windows = if self.pace == Pace::Yielding {
                    YIELDING_WINDOWS
                } else {
                    1
                };
                (
                    now + (shared.spin_window * windows + lease.spin_extension()),
                    false,
                )
            }
            _ => return self.give_up(spin, false),
        };
        let gives_way = lease.manners.is_pause_due(now);
        let may_burst = match self.pace {
            _ if gives_way => false,
            Pace::Eager => !is_first_poll || lease.first_bursts.allows(),
            Pace::Polite => !is_first_poll,
            Pace::Yielding | Pace::Patient => false,
        };
        lease.take(self.id, end, gives_way);
        if self.reactor.are_chores_due(now) {
            self.reactor.chores(now);
        }

        // Other tasks may have something to post, and then one turn serves them all.
        let burst = match is_first_poll && gives_way {
            true => Burst::PUT_OFF,
            false => self.burst(Some(now), may_burst),
        };
        if is_first_poll {
            self.judge_first(&burst);
        }
        // What the very first turn finds would have been found without spinning.
        if burst.last_find > usize::from(is_first_poll) {
            was_useful = true;
            self.reactor.lease.spins.paid_off();
        }
        if burst.end == BurstEnd::Ready {
            return Spun::Ready;
        }
        if now < end {
            let paused = if may_burst || gives_way {
                platform::now()
            } else {
                now
            };
            *spin = Spin::Until {
                end,
                paused,
                was_useful,
            };
            if gives_way {
                self.reactor.lease.manners.begin_pause(paused);
                return Spun::GiveWay;
            }
            return Spun::Yield;
        }
        if !was_useful {
            self.reactor.lease.spins.ended_empty();
        }
        self.give_up(spin, was_useful)
    }

    /// Turns the reactor once, and if it `may_go_on`, until there is a reason to stop.
    #[inline]
    fn burst(&mut self, mut start: Option<Instant>, may_go_on: bool) -> Burst {
        let (mut turns, mut last_find) = (0, 0);
        let is_home = start.is_none();
        let end = loop {
            turns += 1;
            // On each turn, because one that moves a large transfer can outlast the lease.
            if !is_home {
                self.shared.renew_lease();
            }
            if self.reactor.turn() > 0 {
                last_find = turns;
            }
            if (self.is_ready)(self.reactor, None) {
                break BurstEnd::Ready;
            }
            if !may_go_on
                || !self.reactor.waiters.deferred.is_empty()
                || self.shared.is_contended()
                || is_home && self.shared.tasks.has_mail()
            {
                break BurstEnd::Interrupted;
            }
            if turns % TURNS_PER_LOOK == 0 {
                let now = platform::now();
                if now - *start.get_or_insert(now) >= BURST.min(self.shared.spin_window) {
                    break BurstEnd::OutOfTime;
                }
            }
            self.reactor.pause();
        };
        Burst { end, last_find }
    }

    #[inline]
    fn judge_first(&mut self, burst: &Burst) {
        match burst.end {
            BurstEnd::OutOfTime => self.reactor.lease.first_bursts.ended_empty(),
            _ if burst.last_find > 1 => self.reactor.lease.first_bursts.paid_off(),
            BurstEnd::Ready | BurstEnd::Interrupted => {}
        }
    }

    /// Ends this waiter's spinning. While completions keep coming, another takes over.
    fn give_up(&mut self, spin: &mut Spin, is_busy: bool) -> Spun {
        *spin = Spin::Over;
        let Reactor { lease, waiters, .. } = &mut *self.reactor;
        lease.release(self.id);
        if is_busy && waiters.wake_latest(&mut lease.standby) {
            return Spun::Park;
        }
        lease.standby.clear();
        self.fall_back()
    }

    fn fall_back(&mut self) -> Spun {
        if self.reactor.lease.fall_back() {
            self.shared.end_lease();
        }
        Spun::Park
    }
}
