//! The spin policy: who may make progress from inside a poll, and for how long.
//!
//! It is a state machine with no clock and no I/O. It is told the time and what a burst of progress has found,
//! and says what to do next. Away from the progress thread, only the holder of the *poll token* spins.

mod backoff;
#[cfg(test)]
mod tests;
mod thread;
mod yielding;

use std::time::{Duration, Instant};

use self::backoff::Backoff;
pub(super) use self::thread::ThreadSpin;
use self::yielding::YieldPolicy;
use crate::base::error::Error;

/// How long one poll may spin before it lets the executor run other tasks. It covers a round trip on
/// loopback tcp, because each yield makes Tokio rouse another worker.
const BURST: Duration = Duration::from_micros(40);
/// The most of a pause between two polls that counts as spinning. The rest went to other tasks, and while
/// they keep the thread busy, looking in between costs less than the progress thread would.
const YIELD_COST: Duration = Duration::from_micros(10);
/// A waiter that holds up no other task may spin for this many windows. Its peer has tasks of its own to
/// run, and once either side sleeps, answers come too late for the other ever to earn a spin.
const YIELDING_WINDOWS: u32 = 3;
/// The fast polls that may follow a taking of the token. They read no clock, and so never give way.
const FAST_POLLS: u8 = 4;
/// This many looks into a ring count as one fast poll, if they had to wait at all.
const DIRECT_POLLS: u8 = 16;
/// The most waits that go without spinning before it is tried again, which then costs each under 0.5 µs.
const LONGEST_PENALTY: u32 = 256;

/// Whether a domain spins or sleeps while it waits. Spinning lowers latency, and costs processor time.
///
/// Set the policy with [`DomainBuilder::policy`](crate::DomainBuilder::policy), or with the environment
/// variable `FABRIC_ASYNC_SPIN`. A policy can be parsed from its name, in any letter case.
///
/// ```
/// # fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Domain, Policy};
///
/// let policy: Policy = "sleeping".parse()?;
/// assert_eq!(policy, Policy::Sleeping);
/// let domain = Domain::builder().provider("local").policy(policy).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// The domain's thread polls continuously and never sleeps. It needs a core to itself.
    Busy,
    /// A waiting future spins briefly before it sleeps. It stops spinning when recent spins have found
    /// nothing, and tries again later.
    #[default]
    Adaptive,
    /// Nothing spins. If the provider cannot wake a sleeping thread, the domain's thread polls it at
    /// intervals that grow while the domain is idle.
    Sleeping,
}

impl std::str::FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_lowercase().as_str() {
            "busy" => Ok(Self::Busy),
            "adaptive" => Ok(Self::Adaptive),
            "sleeping" => Ok(Self::Sleeping),
            _ => Err(Error::invalid(
                "the policies are adaptive, busy and sleeping",
            )),
        }
    }
}

/// When a future begins to spin.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// At its first poll. For what a peer sends.
    Eager,
    /// After yielding once, so that its siblings in a batch get posted too.
    AfterYield,
    /// One round in each poll. For a task whose neighbours have work to do before anything can come.
    Yielding,
    /// Never. For what takes long anyway.
    Never,
}

/// How far one waiter has got with spinning.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Spin {
    #[default]
    NotYet,
    /// Another waiter had the token.
    Standby,
    Until {
        holder: u64,
        end: Instant,
        /// When it last yielded.
        paused: Instant,
        /// It has found completions, if only for others.
        was_useful: bool,
    },
    /// On the progress thread: it has yielded, and gets one burst.
    Due,
    Over,
}

/// Leave to make progress in this poll.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    pub(super) rounds: usize,
    is_first_poll: bool,
    gives_way: bool,
}

/// What came of making progress.
#[derive(Clone, Copy)]
pub(super) struct Burst {
    pub(super) end: BurstEnd,
    /// The last round that found a completion, counting from one; zero if none did.
    pub(super) last_find: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BurstEnd {
    Ready,
    /// It has had its rounds, or something else needs this thread or the lock.
    Interrupted,
    OutOfTime,
}

/// How a poll ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Ready,
    /// The task is to be polled again at once.
    Yield,
    /// The same, but after its runtime has seen to everything else.
    GiveWay,
    /// Somebody else will make progress.
    Park,
    /// The same, and it has given the token up. While completions keep coming, another waiter takes over.
    Retire {
        is_busy: bool,
    },
}

/// What the waiters of one domain have in common.
#[derive(Default)]
pub(super) struct SpinPolicy {
    policy: Policy,
    window: Duration,
    /// Who has the poll token, and until when.
    token: Option<(u64, Instant)>,
    holders: u64,
    spins: Backoff<LONGEST_PENALTY>,
    /// Whether a receive may spin within its first poll, which delays its siblings in a `join!`.
    first_bursts: Backoff,
    yielding: YieldPolicy,
    /// In units of a direct poll.
    fast_polls_left: u8,
    /// A future on the progress thread has yielded since that last made progress. Its siblings need not.
    has_yielded_at_home: bool,
}

impl SpinPolicy {
    pub(super) fn new(policy: Policy, window: Duration) -> Self {
        Self {
            policy,
            window,
            ..Self::default()
        }
    }

    /// How long one poll may spin.
    #[inline]
    pub(super) fn burst_limit(&self) -> Duration {
        BURST.min(self.window)
    }

    #[inline]
    pub(super) fn is_token_held(&self) -> bool {
        self.token.is_some()
    }

    /// Whether waiters are finding their messages by spinning.
    pub(super) fn is_spinning_worthwhile(&self) -> bool {
        match self.policy {
            Policy::Busy => true,
            Policy::Adaptive => self.spins.has_good_record(),
            Policy::Sleeping => false,
        }
    }

    /// Whether a wait may begin with a few rounds that read no clock and leave no waker.
    #[inline]
    pub(super) fn allows_fast_poll(&self, is_home: bool) -> bool {
        self.policy != Policy::Sleeping
            && !self.is_token_held()
            && self.spins.would_allow()
            && self.first_bursts.would_allow()
            && (is_home || self.fast_polls_left > 0)
    }

    /// What the very first round finds would have been found without spinning.
    #[inline]
    pub(super) fn end_fast_poll(&mut self, burst: Burst, is_direct: bool) {
        let has_waited = burst.last_find > 1;
        let cost = if is_direct {
            has_waited.into()
        } else {
            DIRECT_POLLS
        };
        self.fast_polls_left = self.fast_polls_left.saturating_sub(cost);
        if burst.end == BurstEnd::Ready && has_waited {
            self.spins.paid_off();
            self.first_bursts.paid_off();
        }
    }

    #[inline]
    pub(super) fn may_spin(&self, spin: Spin, pace: Pace) -> bool {
        pace != Pace::Never && self.policy != Policy::Sleeping && !matches!(spin, Spin::Over)
    }

    /// A waiter is polled on the progress thread, whose own loop spins anyway. While that has nothing else
    /// to do, one burst from here saves the way back through the run queue.
    #[inline]
    pub(super) fn begin_at_home(
        &mut self,
        spin: &mut Spin,
        pace: Pace,
        has_work: bool,
    ) -> Result<Grant, Next> {
        let is_due = matches!(std::mem::replace(spin, Spin::Over), Spin::Due);
        if pace == Pace::Yielding || has_work || !is_due && !self.first_bursts.allows() {
            return Err(Next::Park);
        }
        if pace == Pace::AfterYield && !is_due {
            if std::mem::replace(&mut self.has_yielded_at_home, true) {
                return Err(Next::Park);
            }
            *spin = Spin::Due;
            return Err(Next::Yield);
        }
        Ok(Grant {
            rounds: usize::MAX,
            is_first_poll: true,
            gives_way: false,
        })
    }

    /// A waiter is polled on any other thread. `extension` is what large transfers add to a spin.
    #[inline]
    pub(super) fn begin(
        &mut self,
        spin: &mut Spin,
        pace: Pace,
        now: Instant,
        extension: Duration,
    ) -> Result<Grant, Next> {
        self.yielding.notice(now);
        if self
            .token
            .is_some_and(|(holder, end)| !spin.is(holder) && now < end)
        {
            // On standby it could begin afresh, and two in one task would oust each other for ever.
            *spin = match *spin {
                Spin::Until { was_useful, .. } if !was_useful => Spin::Over,
                _ => Spin::Standby,
            };
            return Err(Next::Park);
        }
        let is_first_poll = matches!(spin, Spin::NotYet);
        let (holder, end, was_useful) = match *spin {
            Spin::Until {
                holder,
                end,
                paused,
                was_useful,
            } => (
                holder,
                end + (now - paused).saturating_sub(YIELD_COST),
                was_useful,
            ),
            _ if self.policy == Policy::Busy || self.spins.allows() => {
                let windows = if pace == Pace::Yielding {
                    YIELDING_WINDOWS
                } else {
                    1
                };
                self.holders += 1;
                (
                    self.holders,
                    now + (self.window * windows + extension),
                    false,
                )
            }
            _ => {
                *spin = Spin::Over;
                return Err(Next::Retire { is_busy: false });
            }
        };
        let gives_way = self.yielding.is_pause_due(now);
        let rounds = match pace {
            // Other tasks may have something to post, and then one round serves them all.
            _ if gives_way => usize::from(!is_first_poll),
            Pace::Eager if !is_first_poll || self.first_bursts.allows() => usize::MAX,
            Pace::AfterYield if !is_first_poll => usize::MAX,
            _ => 1,
        };
        *spin = Spin::Until {
            holder,
            end,
            paused: now,
            was_useful,
        };
        self.token = Some((holder, end));
        self.fast_polls_left = if gives_way {
            0
        } else {
            FAST_POLLS * DIRECT_POLLS
        };
        self.yielding.end_pause();
        Ok(Grant {
            rounds,
            is_first_poll,
            gives_way,
        })
    }

    /// The waiter has used its grant. `now` may be left out if that took no time worth knowing.
    #[inline]
    pub(super) fn end(
        &mut self,
        spin: &mut Spin,
        grant: Grant,
        burst: Burst,
        now: Option<Instant>,
    ) -> Next {
        match burst.end {
            _ if !grant.is_first_poll => {}
            BurstEnd::OutOfTime => self.first_bursts.ended_empty(),
            _ if burst.last_find > 1 => self.first_bursts.paid_off(),
            BurstEnd::Ready | BurstEnd::Interrupted => {}
        }
        let is_ready = burst.end == BurstEnd::Ready;
        let Spin::Until {
            end,
            paused,
            was_useful,
            ..
        } = spin
        else {
            return if is_ready { Next::Ready } else { Next::Park };
        };
        if burst.last_find > usize::from(grant.is_first_poll) {
            *was_useful = true;
            self.spins.paid_off();
        }
        if is_ready {
            return Next::Ready;
        }
        if *paused < *end {
            *paused = now.unwrap_or(*paused);
            if grant.gives_way {
                self.yielding.begin_pause(*paused);
            }
            return if grant.gives_way {
                Next::GiveWay
            } else {
                Next::Yield
            };
        }
        let is_busy = *was_useful;
        if !is_busy {
            self.spins.ended_empty();
        }
        self.leave(std::mem::replace(spin, Spin::Over));
        Next::Retire { is_busy }
    }

    /// A waiter spins no more. This says whether one on standby should take the token over.
    #[inline]
    pub(super) fn leave(&mut self, spin: Spin) -> bool {
        let had_token = self.token.take_if(|(holder, _)| spin.is(*holder)).is_some();
        if had_token {
            self.yielding.end_pause();
        }
        // One that was woken to take it over, and needs it no more, passes it on too.
        had_token || matches!(spin, Spin::Standby) && !self.is_token_held()
    }

    /// The progress thread has the lock. A future can stop being polled without being dropped, so its token
    /// runs out by time.
    #[inline]
    pub(super) fn thread_resumes(&mut self, now: Instant) {
        (self.has_yielded_at_home, self.fast_polls_left) = (false, 0);
        self.token.take_if(|(_, end)| now >= *end);
    }
}

impl Grant {
    /// Whether the time after the burst is worth a look at the clock.
    #[inline]
    pub(super) fn is_timed(self) -> bool {
        self.rounds > 1 || self.gives_way
    }
}

impl Spin {
    #[inline]
    fn is(self, token_holder: u64) -> bool {
        matches!(self, Self::Until { holder, .. } if holder == token_holder)
    }
}
