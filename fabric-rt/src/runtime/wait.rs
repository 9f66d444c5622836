//! The one way in which every future waits.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker, ready};

use super::budget;
use super::spin::{Spin, Spinner, Spun};
use crate::reactor::{Reactor, Ticket, WaiterId};
use crate::runtime::{Locked, Shared};

/// When a future begins to spin.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// At its first poll. For what a peer sends.
    Eager,
    /// After yielding once, so that its siblings in a batch get posted too.
    Polite,
    /// One turn in each poll. For a task whose neighbours have work to do before anything can come.
    Yielding,
    /// Never. For what takes long anyway.
    Patient,
}

/// A future's state as a waiter. Its owner must [`cancel`](Self::cancel) it when dropped.
#[derive(Debug, Default)]
pub(crate) struct Wait {
    id: Option<WaiterId>,
    spin: Spin,
}

/// A [`Wait`] that cancels itself.
struct Waiter<'a> {
    shared: &'a Shared,
    wait: Wait,
}

impl Wait {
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
        let mut reactor = shared.lock();
        let is_found = self.id.is_none()
            && (is_ready(&mut reactor, None)
                || pace == Pace::Eager
                    && shared.glance_under(&mut reactor, |reactor| is_ready(reactor, None)));
        let spun = match is_found {
            true => Spun::Ready,
            false => self.resume(shared, &mut reactor, cx, pace, &mut is_ready),
        };
        if spun == Spun::Ready {
            permit.spend();
            return Poll::Ready(reactor);
        }
        drop(reactor);
        permit.yielding();
        spun.reschedule(cx);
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

    /// Like [`poll`](Self::poll), but only looks and leaves the waker. It takes no turn, lease or budget, so
    /// a waker may call it.
    #[inline]
    pub(crate) fn check_or_enlist<T>(
        &mut self,
        shared: &Shared,
        waker: &Waker,
        check: impl FnOnce(&mut Reactor, Option<Ticket>) -> Option<T>,
    ) -> Poll<T> {
        let reactor = &mut *shared.lock();
        let id = *self.id.get_or_insert_with(|| reactor.waiters.insert());
        reactor.waiters.revoke_tickets(id);
        let ticket = reactor.waiters.ticket(id, waker);
        let value = check(reactor, Some(ticket));
        if value.is_some() {
            self.leave(reactor);
        }
        value.map_or(Poll::Pending, Poll::Ready)
    }

    /// Spins for what the reactor knows nothing of, but a waker that it runs may bring about.
    #[inline]
    pub(crate) fn poll_unlocked(
        &mut self,
        shared: &Shared,
        cx: &mut Context<'_>,
        pace: Pace,
        is_done: impl Fn() -> bool,
    ) -> Poll<()> {
        let has_woken = |reactor: &mut Reactor| !reactor.waiters.deferred.is_empty();
        if self.id.is_none()
            && pace == Pace::Eager
            && shared.glance_under(&mut shared.lock(), has_woken)
            && is_done()
        {
            return Poll::Ready(());
        }
        let spun = self.resume(shared, &mut shared.lock(), cx, pace, &mut |_, _| false);
        if is_done() {
            self.cancel(shared);
            return Poll::Ready(());
        }
        spun.reschedule(cx);
        Poll::Pending
    }

    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.id.is_some()
    }

    #[inline]
    pub(crate) fn cancel(&mut self, shared: &Shared) {
        if self.is_pending() {
            self.leave(&mut shared.lock());
        }
    }

    /// Stops waiting, and passes the lease on.
    #[inline]
    pub(crate) fn leave(&mut self, reactor: &mut Reactor) {
        if let Some(id) = self.id.take() {
            reactor.waiters.remove(id);
            // One that was woken to take the lease over, and needs it no more, passes it on too.
            let was_due = std::mem::take(&mut self.spin).is_on_standby() && reactor.lease.is_free();
            if reactor.lease.release(id) || was_due {
                reactor.waiters.wake_latest(&mut reactor.lease.standby);
            }
        }
    }

    /// The whole of a wait, for which a glance was not enough.
    #[inline(never)]
    fn resume(
        &mut self,
        shared: &Shared,
        reactor: &mut Reactor,
        cx: &Context<'_>,
        pace: Pace,
        is_ready: &mut dyn FnMut(&mut Reactor, Option<Ticket>) -> bool,
    ) -> Spun {
        let is_first_poll = self.id.is_none();
        if let Some(id) = self.id {
            reactor.waiters.revoke_tickets(id);
        }
        let spun = match !is_first_poll && is_ready(reactor, None) {
            true => Spun::Ready,
            false => self.spin_or_enlist(shared, reactor, cx, pace, is_ready),
        };
        if spun == Spun::Ready {
            self.leave(reactor);
        }
        spun
    }

    #[inline]
    fn spin_or_enlist(
        &mut self,
        shared: &Shared,
        reactor: &mut Reactor,
        cx: &Context<'_>,
        pace: Pace,
        is_ready: &mut dyn FnMut(&mut Reactor, Option<Ticket>) -> bool,
    ) -> Spun {
        let id = *self.id.get_or_insert_with(|| reactor.waiters.insert());
        let spinner = Spinner {
            shared,
            reactor,
            id,
            pace,
            is_ready,
        };
        let spun = spinner.run(&mut self.spin);
        if spun != Spun::Park {
            return spun;
        }
        let ticket = reactor.waiters.ticket(id, cx.waker());
        if self.spin.is_on_standby() {
            reactor
                .waiters
                .enlist::<()>(&mut reactor.lease.standby, Some(ticket));
        }
        if is_ready(reactor, Some(ticket)) {
            Spun::Ready
        } else {
            Spun::Park
        }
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
