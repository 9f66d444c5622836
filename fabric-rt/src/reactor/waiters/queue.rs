//! The futures that wait for one thing, oldest first.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Handoff, Ticket, Timeout, Timer, Waiters};

/// How long a woken future may take to come, before others are woken in its place. A future can stop being
/// polled without being dropped.
const GRACE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct WaitQueue {
    tickets: VecDeque<Ticket>,
    /// The last that was woken alone. No other is while it is on its way, since it wakes the next itself.
    woken: Option<Ticket>,
    timer: Timer,
    /// Who was woken last when the timer was set, and for how many periods in a row nobody has come.
    watched: Option<Ticket>,
    missed: u32,
}

impl WaitQueue {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    /// Adds the ticket, if there is one. It returns `None` so that a check can end with it.
    #[inline]
    pub(crate) fn enlist<T>(&mut self, ticket: Option<Ticket>, waiters: &Waiters) -> Option<T> {
        let ticket = ticket?;
        if self.tickets.len() == self.tickets.capacity() {
            self.tickets.retain(|&other| waiters.is_parked(other));
            self.tickets.reserve(self.tickets.len());
        }
        self.tickets.push_back(ticket);
        None
    }

    /// Whether any future is still parked here.
    pub(crate) fn has_parked(&mut self, waiters: &Waiters) -> bool {
        self.oldest(waiters).is_some()
    }

    #[inline]
    pub(crate) fn wake_all(&mut self, waiters: &mut Waiters) {
        while let Some(ticket) = self.tickets.pop_front() {
            waiters.wake(ticket);
        }
    }

    /// Wakes the newest, and says whether there was anyone.
    #[inline]
    pub(crate) fn wake_newest(&mut self, waiters: &mut Waiters) -> bool {
        self.woken = std::iter::from_fn(|| self.tickets.pop_back()).find(|&one| waiters.wake(one));
        self.woken.is_some()
    }

    #[inline]
    pub(crate) fn is_one_on_its_way(&self, waiters: &Waiters) -> bool {
        self.woken.is_some_and(|woken| waiters.is_on_its_way(woken))
    }

    /// Stops counting on the future that is on its way.
    pub(crate) fn forget_woken(&mut self) {
        self.woken = None;
    }

    pub(crate) fn clear(&mut self) {
        self.tickets.clear();
    }

    /// There is something to take. This wakes the oldest, who must call it again if it leaves more behind.
    ///
    /// When `timeout` fires and there is still something to take, the owner must call
    /// [`escalate`](Self::escalate).
    #[inline]
    pub(in crate::reactor) fn wake_one(&mut self, waiters: &mut Waiters, timeout: Timeout) {
        if !self.is_empty() {
            if !self.is_one_on_its_way(waiters) {
                self.wake_oldest(waiters);
            }
            self.watch(waiters, timeout);
        }
    }

    /// Like [`wake_one`](Self::wake_one), but hands the future the only thing that there is, if it can.
    #[inline]
    pub(in crate::reactor) fn hand_to_one<T>(
        &mut self,
        slot: &Handoff<T>,
        take: impl FnOnce() -> Option<T>,
        waiters: &mut Waiters,
        timeout: Timeout,
    ) {
        if !self.is_one_on_its_way(waiters)
            && let Some(oldest) = self.oldest(waiters)
            && slot.give(oldest, take, waiters)
        {
            self.woken = self.tickets.pop_front();
            return self.watch(waiters, timeout);
        }
        self.wake_one(waiters, timeout);
    }

    /// Wakes more futures if the last has not come, twice as many each time.
    pub(in crate::reactor) fn escalate(&mut self, waiters: &mut Waiters, timeout: Timeout) {
        if self.woken == self.watched {
            for _ in 0..self.tickets.len().min(1 << self.missed) {
                self.wake_oldest(waiters);
            }
            self.missed = (self.missed + 1).min(30);
            self.watch(waiters, timeout);
        } else {
            self.wake_one(waiters, timeout);
        }
    }

    #[inline]
    fn oldest(&mut self, waiters: &Waiters) -> Option<Ticket> {
        while !waiters.is_parked(*self.tickets.front()?) {
            self.tickets.pop_front();
        }
        self.tickets.front().copied()
    }

    #[inline]
    fn wake_oldest(&mut self, waiters: &mut Waiters) {
        if self.woken.is_none_or(|woken| !waiters.is_on_its_way(woken)) {
            self.missed = 0;
        }
        let woken = std::iter::from_fn(|| self.tickets.pop_front()).find(|&one| waiters.wake(one));
        self.woken = woken.or(self.woken);
    }

    #[inline]
    fn watch(&mut self, waiters: &mut Waiters, timeout: Timeout) {
        if !self.is_empty() && !waiters.timers.is_set(self.timer) {
            self.watched = self.woken;
            waiters.set_timer(&mut self.timer, GRACE, timeout);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;
    use std::time::Instant;

    use super::*;

    fn park(queue: &mut WaitQueue, waiters: &mut Waiters) -> Ticket {
        let ticket = waiters.park(Waker::noop(), true);
        queue.enlist::<()>(Some(ticket), waiters);
        ticket
    }

    #[test]
    fn a_queue_stays_short_while_waiters_come_and_go() {
        let (mut waiters, mut queue) = (Waiters::default(), WaitQueue::default());
        let stayer = park(&mut queue, &mut waiters);
        for _ in 0..10_000 {
            let passer = park(&mut queue, &mut waiters);
            waiters.release(passer);
        }
        assert!(queue.tickets.len() <= 4);

        waiters.deferred.clear();
        queue.wake_all(&mut waiters);
        assert!(waiters.deferred.len() == 1 && waiters.is_on_its_way(stayer));
    }

    #[test]
    fn one_is_woken_at_a_time_and_more_only_if_it_stays_away() {
        let (mut waiters, mut queue) = (Waiters::default(), WaitQueue::default());
        let tickets = Vec::from_iter((0..100).map(|_| park(&mut queue, &mut waiters)));
        (0..5).for_each(|_| queue.wake_one(&mut waiters, Timeout::Quarantine));
        assert_eq!(waiters.deferred.len(), 1);
        waiters.release(tickets[0]);
        queue.wake_one(&mut waiters, Timeout::Quarantine);
        assert!(waiters.deferred.len() == 2 && waiters.is_on_its_way(tickets[1]));

        let mut now = Instant::now();
        let woken = [(); 4].map(|()| {
            waiters.timers.start(now);
            now += 2 * GRACE;
            waiters.timers.expire(now).expect("the timer is set");
            queue.escalate(&mut waiters, Timeout::Quarantine);
            waiters.deferred.len()
        });
        assert_eq!(woken, [2, 3, 5, 9]);
    }
}
