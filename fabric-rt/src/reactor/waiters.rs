//! The wakers of pending futures, and the work that must wait until the lock is released.

use std::collections::VecDeque;
use std::task::Waker;

use smallvec::SmallVec;

use crate::base::foreign::contain;

/// The longest [`Line`] that is woken whole.
const SHORT_LINE: usize = 8;

/// One pending future's place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WaiterId(u32);

/// The right to wake a waiter once. It lapses when the waiter is woken, polled again or dropped, so
/// nothing ever has to be taken off a list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    waiter: WaiterId,
    epoch: u32,
}

/// Those who wait for one thing.
#[derive(Default)]
pub(crate) struct WaitList(SmallVec<[Ticket; 2]>);

/// Those who compete for things that come one by one, oldest first.
#[derive(Default)]
pub(super) struct Line(VecDeque<Ticket>);

#[derive(Default)]
pub(crate) struct Waiters {
    slots: Vec<Slot>,
    free: Vec<WaiterId>,
    pub(crate) deferred: Vec<Deferred>,
}

#[derive(Default)]
struct Slot {
    waker: Option<Waker>,
    epoch: u32,
}

/// Foreign code, which may call back into the library.
pub(crate) enum Deferred {
    Wake(Waker),
    DropWaker(#[allow(dead_code, reason = "held to be dropped")] Waker),
    Drop(#[allow(dead_code, reason = "held to be dropped")] Box<dyn Send>),
}

impl Deferred {
    /// A panic here is somebody else's, and must not cost the remaining wakers or this thread.
    #[inline]
    pub(crate) fn run(self) {
        contain(|| {
            if let Self::Wake(waker) = self {
                waker.wake();
            }
        });
    }
}

impl WaitList {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }
}

impl Line {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(super) fn join(&mut self, ticket: Ticket, waiters: &Waiters) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|ticket| waiters.is_valid(*ticket));
            self.0.reserve(self.0.len());
        }
        self.0.push_back(ticket);
    }

    /// One thing has come. A short line is woken whole, and a long one from the front. `true` means
    /// that some are left, who must be [woken](Self::wake_all) later if nobody comes for it.
    #[inline]
    pub(super) fn serve(&mut self, waiters: &mut Waiters) -> bool {
        while let Some(ticket) = self.0.pop_front() {
            if waiters.wake(ticket) && self.0.len() >= SHORT_LINE {
                return true;
            }
        }
        false
    }

    pub(super) fn wake_all(&mut self, waiters: &mut Waiters) {
        self.0.drain(..).for_each(|ticket| _ = waiters.wake(ticket));
    }
}

impl Waiters {
    #[inline]
    pub(crate) fn insert(&mut self) -> WaiterId {
        self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            WaiterId(self.slots.len() as u32 - 1)
        })
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: WaiterId) {
        self.revoke_tickets(id);
        let waker = self.slots[id.0 as usize].waker.take();
        if let Some(waker) = waker {
            self.deferred.push(Deferred::DropWaker(waker));
        }
        self.free.push(id);
    }

    #[inline]
    pub(crate) fn revoke_tickets(&mut self, id: WaiterId) {
        let slot = &mut self.slots[id.0 as usize];
        slot.epoch = slot.epoch.wrapping_add(1);
    }

    #[inline]
    pub(crate) fn ticket(&mut self, id: WaiterId, waker: &Waker) -> Ticket {
        let slot = &mut self.slots[id.0 as usize];
        if !slot.waker.as_ref().is_some_and(|old| old.will_wake(waker))
            && let Some(old) = slot.waker.replace(waker.clone())
        {
            self.deferred.push(Deferred::DropWaker(old));
        }
        Ticket {
            waiter: id,
            epoch: slot.epoch,
        }
    }

    /// Puts the ticket, if there is one, on `list`. It returns `None` so that a check can end with it.
    #[inline]
    pub(crate) fn enlist<T>(&self, list: &mut WaitList, ticket: Option<Ticket>) -> Option<T> {
        let ticket = ticket?;
        if list.0.len() == list.0.capacity() {
            self.prune(list);
            list.0.reserve(list.0.len());
        }
        list.0.push(ticket);
        None
    }

    pub(crate) fn prune(&self, list: &mut WaitList) {
        list.0.retain(|ticket| self.is_valid(*ticket));
    }

    /// Wakes everyone on the list. Waking just one could pick a future that is never polled again.
    #[inline]
    pub(crate) fn wake_all(&mut self, list: &mut WaitList) {
        if !list.is_empty() {
            list.0.drain(..).for_each(|ticket| _ = self.wake(ticket));
        }
    }

    /// Wakes the latest on the list, and says whether there was anyone.
    #[inline]
    pub(crate) fn wake_latest(&mut self, list: &mut WaitList) -> bool {
        std::iter::from_fn(|| list.0.pop()).any(|ticket| self.wake(ticket))
    }

    /// Drops `value` once the lock is released.
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.discard_boxed(Box::new(value));
    }

    pub(crate) fn discard_boxed(&mut self, value: Box<dyn Send>) {
        self.deferred.push(Deferred::Drop(value));
    }

    fn is_valid(&self, ticket: Ticket) -> bool {
        self.slots[ticket.waiter.0 as usize].epoch == ticket.epoch
    }

    #[inline]
    fn wake(&mut self, ticket: Ticket) -> bool {
        let valid = self.is_valid(ticket);
        if valid {
            self.revoke_tickets(ticket.waiter);
            if let Some(waker) = self.slots[ticket.waiter.0 as usize].waker.take() {
                self.deferred.push(Deferred::Wake(waker));
            }
        }
        valid
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_stays_short_while_waiters_come_and_go() {
        let (mut waiters, mut list) = (Waiters::default(), WaitList::default());
        let stayer = waiters.insert();
        let ticket = waiters.ticket(stayer, Waker::noop());
        waiters.enlist::<()>(&mut list, Some(ticket));
        for _ in 0..10_000 {
            let passer = waiters.insert();
            let ticket = waiters.ticket(passer, Waker::noop());
            waiters.enlist::<()>(&mut list, Some(ticket));
            waiters.remove(passer);
        }
        assert!(list.0.len() <= 4);

        waiters.deferred.clear();
        waiters.wake_all(&mut list);
        assert!(matches!(waiters.deferred[..], [Deferred::Wake(_)]));
    }
}
