//! The one way in which every future waits.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::budget;
use crate::domain::{Policy, Shared};
use crate::reactor::{Reactor, Ticket, WaiterId};

/// How long one poll may spin before it lets the executor run other tasks. It covers a round trip on
/// loopback tcp, because each yield makes Tokio rouse another worker.
const BURST: Duration = Duration::from_micros(20);
/// Turns between two looks at the clock.
const TURNS_PER_LOOK: usize = 8;

/// How a future that is not on the domain's thread waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// It spins from its first poll. For what a peer sends.
    Eager,
    /// It yields once before it spins, so that its siblings in a batch get posted too.
    Polite,
    /// It never spins. For what takes long anyway.
    Patient,
}

/// A future's state as a waiter. Its owner must [`cancel`](Self::cancel) it when dropped.
#[derive(Debug, Default)]
pub(crate) struct Wait {
    id: Option<WaiterId>,
    spin: Spin,
}

#[derive(Clone, Copy, Debug, Default)]
enum Spin {
    #[default]
    NotYet,
    /// Another waiter had the lease.
    Standby,
    Until {
        end: Instant,
        /// It has found completions, if only for others.
        was_useful: bool,
    },
    Over,
}

enum Spun<T> {
    Ready(T),
    /// It keeps the lease, and wants to be polled again at once.
    Yield,
    /// Somebody else will turn the reactor.
    Park,
}

impl Wait {
    /// Polls for what `check` looks for. Given a ticket, `check` must enlist it unless it is ready.
    #[inline]
    pub(crate) fn poll<T>(
        &mut self,
        shared: &Shared,
        cx: &mut Context<'_>,
        pace: Pace,
        mut check: impl FnMut(&mut Reactor, Option<Ticket>) -> Option<T>,
    ) -> Poll<T> {
        let permit = ready!(budget::poll_permit(cx));
        let mut reactor = shared.lock();
        if let Some(id) = self.id {
            reactor.waiters.revoke_tickets(id);
        }
        let mut value = check(&mut reactor, None);
        if value.is_none() {
            let id = *self.id.get_or_insert_with(|| reactor.waiters.insert());
            let spun = match shared.tasks.is_current() {
                true => Spun::Park,
                false => self.spin(shared, &mut reactor, id, pace, &mut check),
            };
            value = match spun {
                Spun::Ready(value) => Some(value),
                Spun::Yield => {
                    drop(reactor);
                    permit.yielding();
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Spun::Park => {
                    let ticket = reactor.waiters.ticket(id, cx.waker());
                    if self.is_on_standby() {
                        let Reactor { waiters, lease, .. } = &mut *reactor;
                        waiters.enlist::<()>(&mut lease.standby, Some(ticket));
                    }
                    check(&mut reactor, Some(ticket))
                }
            };
        }
        match value {
            Some(value) => {
                self.leave(&mut reactor);
                permit.spend();
                Poll::Ready(value)
            }
            None => {
                permit.yielding();
                Poll::Pending
            }
        }
    }

    #[inline]
    pub(crate) fn cancel(&mut self, shared: &Shared) {
        if self.id.is_some() {
            self.leave(&mut shared.lock());
        }
    }

    /// Stops waiting, and passes the lease on.
    #[inline]
    pub(crate) fn leave(&mut self, reactor: &mut Reactor) {
        let spin = std::mem::take(&mut self.spin);
        if let Some(id) = self.id.take() {
            reactor.waiters.remove(id);
            // One that was woken to take the lease over, and needs it no more, passes it on too.
            let was_due = matches!(spin, Spin::Standby) && reactor.lease.is_free();
            if reactor.lease.release(id) || was_due {
                reactor.waiters.wake_latest(&mut reactor.lease.standby);
            }
        }
    }

    fn is_on_standby(&self) -> bool {
        matches!(self.spin, Spin::Standby)
    }

    fn spin<T>(
        &mut self,
        shared: &Shared,
        reactor: &mut Reactor,
        id: WaiterId,
        pace: Pace,
        check: &mut impl FnMut(&mut Reactor, Option<Ticket>) -> Option<T>,
    ) -> Spun<T> {
        if pace == Pace::Patient
            || shared.policy == Policy::Sleeping
            || matches!(self.spin, Spin::Over)
        {
            return fall_back(shared, reactor);
        }
        let mut now = Instant::now();
        if reactor.lease.is_taken(id, now) {
            self.spin = Spin::Standby;
            return fall_back(shared, reactor);
        }
        let is_first_poll = matches!(self.spin, Spin::NotYet);
        let (end, mut was_useful) = match self.spin {
            Spin::Until { end, was_useful } => (end, was_useful),
            _ if shared.policy == Policy::Busy || reactor.lease.spins.allows() => (
                now + shared.spin_window + reactor.lease.spin_extension(),
                false,
            ),
            _ => return self.give_up(shared, reactor, id, false),
        };
        let may_burst =
            !is_first_poll || pace == Pace::Eager && reactor.lease.first_bursts.allows();
        let burst_end = end.min(now + BURST);

        reactor.lease.take(id, end);
        shared.renew_lease();
        if reactor.are_chores_due(now) {
            reactor.chores(now);
        }
        for turn in 1.. {
            let found = reactor.turn() > 0;
            // What the very first turn finds would have been found without spinning.
            if found && (turn > 1 || !is_first_poll) {
                was_useful = true;
                reactor.lease.spins.paid_off();
            }
            if let Some(value) = check(reactor, None) {
                if is_first_poll && turn > 1 {
                    reactor.lease.first_bursts.paid_off();
                }
                return Spun::Ready(value);
            }
            if !may_burst || !reactor.waiters.deferred.is_empty() || shared.is_contended() {
                break;
            }
            if turn % TURNS_PER_LOOK == 0 {
                now = Instant::now();
                if now >= burst_end {
                    if is_first_poll {
                        reactor.lease.first_bursts.ended_empty();
                    }
                    break;
                }
            }
        }
        if now < end {
            self.spin = Spin::Until { end, was_useful };
            return Spun::Yield;
        }
        if !was_useful {
            reactor.lease.spins.ended_empty();
        }
        self.give_up(shared, reactor, id, was_useful)
    }

    /// Ends this waiter's spinning. While completions keep coming, another takes over.
    fn give_up<T>(
        &mut self,
        shared: &Shared,
        reactor: &mut Reactor,
        id: WaiterId,
        is_busy: bool,
    ) -> Spun<T> {
        self.spin = Spin::Over;
        reactor.lease.release(id);
        if is_busy && reactor.waiters.wake_latest(&mut reactor.lease.standby) {
            return Spun::Park;
        }
        reactor.lease.standby.clear();
        fall_back(shared, reactor)
    }
}

fn fall_back<T>(shared: &Shared, reactor: &mut Reactor) -> Spun<T> {
    if reactor.lease.fall_back() {
        shared.end_lease();
    }
    Spun::Park
}

impl Shared {
    /// Waits for what `check` looks for; see [`Wait::poll`].
    #[inline]
    pub(crate) async fn until<T>(
        &self,
        pace: Pace,
        mut check: impl FnMut(&mut Reactor, Option<Ticket>) -> Option<T>,
    ) -> T {
        struct CancelOnDrop<'a>(&'a Shared, Wait);

        impl Drop for CancelOnDrop<'_> {
            #[inline]
            fn drop(&mut self) {
                self.1.cancel(self.0);
            }
        }

        let mut waiter = CancelOnDrop(self, Wait::default());
        poll_fn(|cx| waiter.1.poll(self, cx, pace, &mut check)).await
    }
}
