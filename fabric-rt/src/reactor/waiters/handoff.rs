//! Hands a result to the future that waits for it, which then needs no lock to finish.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Ticket, Waiters};
use crate::base::platform::{AtomicU64, UnsafeCell};

// Any other state is the serial of the ticket that the value is for.
const EMPTY: u64 = 0;
const TAKEN: u64 = u64::MAX;
/// Whoever stored this has the value to itself.
const BUSY: u64 = u64::MAX - 1;

/// A slot for one value. The reactor fills it, and either the future takes the value or the reactor does.
pub(crate) struct Handoff<T>(Arc<Slot<T>>);

struct Slot<T> {
    state: AtomicU64,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: the value only moves between threads, and `BUSY` lets one of them reach it at a time.
unsafe impl<T: Send> Sync for Slot<T> {}
// The public futures and handles hold slots, and no foreign code runs while one is half filled.
impl<T> std::panic::RefUnwindSafe for Slot<T> {}

/// The slots of a table of operations. An operation stays in its table until its result has been taken.
pub(crate) struct Handoffs<T> {
    slots: Vec<Handoff<T>>,
    given: VecDeque<usize>,
}

impl<T> Handoff<T> {
    /// Takes the value, if it is for this ticket. The ticket then needs no release.
    #[inline]
    pub(crate) fn take(&self, ticket: Ticket) -> Option<T> {
        self.exchange(ticket.serial.get(), Option::take, TAKEN)?
    }

    /// Takes back a value that nobody has taken.
    #[inline]
    pub(in crate::reactor) fn revoke(&self) -> Option<T> {
        match self.0.state.load(Ordering::Relaxed) {
            EMPTY | TAKEN | BUSY => None,
            serial => self.exchange(serial, Option::take, EMPTY)?,
        }
    }

    /// Wakes the future with the value that `make` gives. `false` means that nothing was done.
    #[inline]
    pub(super) fn give(
        &self,
        ticket: Ticket,
        make: impl FnOnce() -> Option<T>,
        waiters: &mut Waiters,
    ) -> bool {
        let state = self.0.state.load(Ordering::Relaxed);
        let fill = |value: &mut Option<T>| *value = make();
        // One that was woken for another reason may have to pass the poll token on, under the lock.
        let is_given = (waiters.get(ticket))
            .is_some_and(|one| one.takes_handoff && one.waker.is_some())
            && matches!(state, EMPTY | TAKEN)
            && self.exchange(state, fill, ticket.serial.get()).is_some();
        if is_given {
            waiters.wake(ticket);
            waiters.release(ticket);
        }
        is_given
    }

    /// Runs `work` on the value if the state is `from`, and then sets the state to `to`.
    #[inline]
    fn exchange<R>(&self, from: u64, work: impl FnOnce(&mut Option<T>) -> R, to: u64) -> Option<R> {
        let Slot { state, value } = &*self.0;
        // A look first leaves the cache line shared when there is nothing to do.
        if state.load(Ordering::Relaxed) != from {
            return None;
        }
        (state.compare_exchange(from, BUSY, Ordering::Acquire, Ordering::Relaxed)).ok()?;
        // SAFETY: no caller passes `BUSY` as `from`, so nobody else gets here until the store below.
        let result = value.with_mut(|value| work(unsafe { &mut *value }));
        state.store(to, Ordering::Release);
        Some(result)
    }
}

impl<T> Default for Handoff<T> {
    fn default() -> Self {
        let (state, value) = (AtomicU64::new(EMPTY), UnsafeCell::new(None));
        Self(Arc::new(Slot { state, value }))
    }
}

impl<T> Clone for Handoff<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Handoffs<T> {
    /// The slot of an operation whose future is parking.
    #[inline]
    pub(in crate::reactor) fn slot(&mut self, id: usize) -> Handoff<T> {
        if self.slots.len() <= id {
            self.slots.resize_with(id + 1, Handoff::default);
        }
        self.slots[id].clone()
    }

    /// Wakes the operation's owner, and hands it `result` if there is one.
    #[inline]
    pub(in crate::reactor) fn finish(
        &mut self,
        id: usize,
        owner: &mut Option<Ticket>,
        result: Option<T>,
        waiters: &mut Waiters,
    ) {
        if let (Some(ticket), Some(slot), Some(_)) = (*owner, self.slots.get(id), &result)
            && slot.give(ticket, || result, waiters)
        {
            self.given.push_back(id);
        }
        waiters.wake_owner(owner);
    }

    /// The operation's future has come under the lock after all.
    #[inline]
    pub(in crate::reactor) fn revoke(&self, id: usize) {
        self.slots.get(id).and_then(Handoff::revoke);
    }

    /// An operation whose result has been taken, and which the caller must now remove.
    #[inline]
    pub(in crate::reactor) fn reclaim(&mut self) -> Option<usize> {
        loop {
            let id = self.given.pop_front()?;
            let state = &self.slots[id].0.state;
            match state.load(Ordering::Acquire) {
                EMPTY => {}
                TAKEN => {
                    state.store(EMPTY, Ordering::Release);
                    return Some(id);
                }
                // Its future may never come, and must not hold up the rest.
                _ => {
                    self.given.push_back(id);
                    return None;
                }
            }
        }
    }
}

impl<T> Default for Handoffs<T> {
    fn default() -> Self {
        let (slots, given) = Default::default();
        Self { slots, given }
    }
}

#[cfg(all(test, not(fabric_loom)))]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn only_a_future_that_is_still_parked_is_handed_a_value() {
        let (mut waiters, slot) = (Waiters::default(), Handoff::default());
        let [woken, parked] = [(); 2].map(|()| waiters.park(Waker::noop(), true));
        waiters.wake(woken);
        assert!(!slot.give(woken, || Some(1), &mut waiters));
        assert!(slot.give(parked, || Some(2), &mut waiters));
        assert_eq!([slot.take(woken), slot.take(parked)], [None, Some(2)]);
    }
}
