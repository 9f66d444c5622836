//! The one way in which every future waits.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::runtime::{Handle, Id};

use super::policy::{Next, Pace, Spin};
use super::shared::State;
use super::{Locked, Shared, budget, watcher};
use crate::reactor::{Handoff, Reactor, Ticket};

/// A future's state as a waiter. Its owner must [`cancel`](Self::cancel) it when dropped.
#[derive(Debug, Default)]
pub(crate) struct Wait {
    is_pending: bool,
    /// `None` unless it has parked since it was last polled.
    ticket: Option<Ticket>,
    spin: Spin,
}

/// A [`Wait`] that cancels itself.
struct Waiter<'a> {
    shared: &'a Shared,
    wait: Wait,
}

impl Wait {
    /// Ends the wait with no lock, if the reactor has handed it its result.
    #[inline]
    pub(crate) fn take<T>(&mut self, slot: Option<&Handoff<T>>) -> Option<T> {
        let (ticket, slot) = self.ticket.zip(slot)?;
        slot.take(ticket).inspect(|_| *self = Self::default())
    }

    /// Polls until `is_ready` holds, and gives the reactor in that state. Given a ticket, `is_ready`
    /// must enlist it unless it holds.
    #[inline(always)]
    pub(crate) fn poll_locked<'a>(
        &mut self,
        shared: &'a Shared,
        cx: &mut Context<'_>,
        pace: Pace,
        mut is_ready: impl FnMut(&mut Reactor, Option<Ticket>) -> bool,
    ) -> Poll<Locked<'a>> {
        let permit = ready!(budget::poll_permit(cx));
        let mut locked = shared.lock();
        let is_found = !self.is_pending
            && (is_ready(&mut locked, None)
                || pace == Pace::Eager
                    && shared.fast_poll(locked.state(), |reactor| is_ready(reactor, None)));
        let next = match is_found {
            true => Next::Ready,
            false => self.resume(shared, locked.state(), cx, (pace, None), &mut is_ready),
        };
        if next == Next::Ready {
            permit.spend();
            return Poll::Ready(locked);
        }
        drop(locked);
        permit.yielding();
        reschedule(next, cx);
        Poll::Pending
    }

    /// Polls for what `check` looks for. Given a ticket, `check` must enlist it unless it has a value.
    #[inline]
    pub(crate) fn poll<T>(
        &mut self,
        shared: &Shared,
        cx: &mut Context<'_>,
        pace: Pace,
        mut check: impl FnMut(&mut Reactor, Option<Ticket>) -> Option<T>,
    ) -> Poll<T> {
        let mut value = None;
        let is_ready = |reactor: &mut Reactor, ticket| {
            check(reactor, ticket)
                .map(|found| value = Some(found))
                .is_some()
        };
        drop(self.poll_locked(shared, cx, pace, is_ready));
        value.map_or(Poll::Pending, Poll::Ready)
    }

    /// Like [`poll`](Self::poll), but only looks and leaves the waker. It makes no progress and takes no
    /// budget, so a waker may call it.
    #[inline]
    pub(crate) fn check_or_enlist<T>(
        &mut self,
        locked: &mut Locked<'_>,
        waker: &Waker,
        check: impl FnOnce(&mut Reactor, Option<Ticket>) -> Option<T>,
    ) -> Poll<T> {
        self.unpark(locked);
        (self.is_pending, self.ticket) = (true, Some(locked.core.waiters.park(waker, false)));
        let value = check(locked, self.ticket).inspect(|_| self.leave(locked));
        value.map_or(Poll::Pending, Poll::Ready)
    }

    /// Spins for what the reactor knows nothing of, but a waker that it runs may bring about. With
    /// `takes_watcher`, the caller's Tokio runtime may get a [`watcher`].
    #[inline]
    pub(crate) fn poll_unlocked(
        &mut self,
        shared: &Arc<Shared>,
        cx: &mut Context<'_>,
        (pace, takes_watcher): (Pace, bool),
        is_done: impl Fn() -> bool,
    ) -> Poll<()> {
        if !self.is_pending
            && pace == Pace::Eager
            && shared.fast_poll(shared.lock().state(), Reactor::has_woken)
            && is_done()
        {
            return Poll::Ready(());
        }
        let takes_watcher = takes_watcher && !shared.tasks.is_current();
        let tokio = takes_watcher.then(Handle::try_current).and_then(Result::ok);
        let (how, mut locked) = ((pace, tokio.as_ref().map(Handle::id)), shared.lock());
        let next = self.resume(shared, locked.state(), cx, how, &mut |_, _| false);
        let tokio =
            tokio.filter(|tokio| next == Next::Park && locked.state().wants_watcher(tokio.id()));
        drop(locked);
        tokio.inspect(|tokio| watcher::start(shared, tokio));
        if is_done() {
            self.cancel(shared);
            return Poll::Ready(());
        }
        reschedule(next, cx);
        Poll::Pending
    }

    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.is_pending
    }

    #[inline]
    pub(crate) fn cancel(&mut self, shared: &Shared) {
        if self.is_pending {
            self.leave(&mut shared.lock());
        }
    }

    /// Stops waiting, and passes the poll token on.
    #[inline]
    pub(crate) fn leave(&mut self, locked: &mut Locked<'_>) {
        self.end(locked.state());
    }

    #[inline]
    fn end(&mut self, state: &mut State) {
        self.unpark(&mut state.reactor);
        let waiters = &mut state.reactor.core.waiters;
        if state.policy.leave(std::mem::take(self).spin)
            && !state.standby.is_one_on_its_way(waiters)
        {
            state.standby.wake_newest(waiters);
        }
    }

    #[inline]
    fn unpark(&mut self, reactor: &mut Reactor) {
        if let Some(ticket) = self.ticket.take() {
            reactor.core.waiters.release(ticket);
        }
    }

    /// The whole of a wait, for which a fast poll was not enough.
    #[inline(never)]
    fn resume(
        &mut self,
        shared: &Shared,
        state: &mut State,
        cx: &Context<'_>,
        (pace, runtime): (Pace, Option<Id>),
        is_ready: &mut dyn FnMut(&mut Reactor, Option<Ticket>) -> bool,
    ) -> Next {
        self.unpark(&mut state.reactor);
        let was_pending = std::mem::replace(&mut self.is_pending, true);
        let mut next = match was_pending && is_ready(&mut state.reactor, None) {
            true => Next::Ready,
            false => shared.spin_in_poll(state, (&mut self.spin, pace, runtime), |reactor| {
                is_ready(reactor, None)
            }),
        };
        if next == Next::Park {
            let waiters = &mut state.reactor.core.waiters;
            let ticket = *self.ticket.insert(waiters.park(cx.waker(), true));
            if pace != Pace::Never {
                waiters.locate(ticket, runtime);
            }
            if let Spin::Standby = self.spin {
                state.standby.enlist::<()>(self.ticket, waiters);
            }
            if is_ready(&mut state.reactor, self.ticket) {
                next = Next::Ready;
            }
        }
        if next == Next::Ready {
            self.end(state);
        }
        next
    }
}

/// Has the task polled again, if that is what it wants.
fn reschedule(next: Next, cx: &mut Context<'_>) {
    match next {
        Next::Yield => cx.waker().wake_by_ref(),
        // Its first poll leaves the waker with the scheduler. Outside Tokio it wakes at once.
        Next::GiveWay => _ = pin!(tokio::task::yield_now()).poll(cx),
        Next::Ready | Next::Park | Next::Retire { .. } => {}
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.wait.cancel(self.shared);
    }
}

impl Shared {
    /// Waits for what `check` looks for; see [`Wait::poll`].
    #[inline]
    pub(crate) async fn until<T>(
        &self,
        pace: Pace,
        mut check: impl FnMut(&mut Reactor, Option<Ticket>) -> Option<T>,
    ) -> T {
        let mut waiter = Waiter {
            shared: self,
            wait: Wait::default(),
        };
        poll_fn(|cx| waiter.wait.poll(self, cx, pace, &mut check)).await
    }
}
