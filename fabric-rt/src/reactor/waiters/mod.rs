//! Who waits for the reactor: parked futures, time limits, and the progress thread.
//!
//! Nothing here runs foreign code. Wakers to call and values to drop are gathered, and dealt with once the
//! lock is released.

mod activity;
mod handoff;
mod queue;
mod timers;

use std::num::NonZeroU64;
use std::task::Waker;
use std::time::Duration;

use slab::Slab;
use smallvec::SmallVec;
use tokio::runtime::Id;

pub(crate) use self::activity::{Activity, Parked};
pub(crate) use self::handoff::{Handoff, Handoffs};
pub(crate) use self::queue::WaitQueue;
pub(super) use self::timers::{Timer, TimerWheel};
use crate::base::foreign::contain;
use crate::base::ids::{EndpointId, PeerKey};

/// The right to wake a parked future once. It lapses when the future is polled again or dropped, so nothing
/// ever has to be taken off a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    index: usize,
    serial: NonZeroU64,
}

/// What a timer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timeout {
    Wake(Ticket),
    Transfer(usize),
    /// A post that the provider has long refused is tried again.
    Retry(PeerKey),
    /// A peer for which a close is waiting may have exited.
    PeerExit(PeerKey),
    /// The current stage of an endpoint's life has lasted too long.
    Endpoint(EndpointId),
    KeepAlive(EndpointId),
    /// Messages have waited too long for an earlier one.
    Order(EndpointId),
    Quarantine,
    // A waiter that was woken for a message, for room or for an arrival may not have come.
    Readers(EndpointId),
    Senders(PeerKey),
    Arrivals(Option<usize>),
}

#[derive(Default)]
pub(crate) struct Waiters {
    futures: Slab<Waiter>,
    serials: u64,
    /// How many futures have parked on each Tokio runtime that could have a watcher, and how many elsewhere.
    places: SmallVec<[(Option<Id>, usize); 2]>,
    pub(super) timers: TimerWheel<Timeout>,
    pub(crate) activity: Activity,
    pub(crate) deferred: Vec<Deferred>,
}

struct Waiter {
    serial: NonZeroU64,
    /// `None` once it has been woken.
    waker: Option<Waker>,
    takes_handoff: bool,
    timer: Timer,
    /// Where it is counted among the places, if it is.
    place: Option<Option<Id>>,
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

impl Waiters {
    /// Parks a future. It must [`release`](Self::release) the ticket, unless it is handed its result.
    #[inline]
    pub(crate) fn park(&mut self, waker: &Waker, takes_handoff: bool) -> Ticket {
        let serial = NonZeroU64::MIN.saturating_add(self.serials);
        self.serials += 1;
        let index = self.futures.insert(Waiter {
            serial,
            waker: Some(waker.clone()),
            takes_handoff,
            timer: Timer::default(),
            place: None,
        });
        Ticket { index, serial }
    }

    /// Notes that a parked future needs prompt progress, which a watcher on `runtime` could give it.
    #[inline]
    pub(crate) fn locate(&mut self, ticket: Ticket, runtime: Option<Id>) {
        self.futures[ticket.index].place = Some(runtime);
        match self.places.iter_mut().find(|(place, _)| *place == runtime) {
            Some((_, count)) => *count += 1,
            None => self.places.push((runtime, 1)),
        }
    }

    pub(crate) fn are_all_on(&self, runtime: Id) -> bool {
        self.places.iter().all(|(place, _)| *place == Some(runtime))
    }

    /// The watcher is being polled. `false` means that it was dismissed.
    pub(crate) fn resume_watcher(&mut self, is_first_poll: bool) -> bool {
        if is_first_poll {
            self.activity.unpark();
        } else if !self.activity.is_watched() {
            return false;
        }
        (self.deferred).extend(self.activity.take_watcher().map(Deferred::DropWaker));
        true
    }

    #[inline]
    pub(crate) fn release(&mut self, ticket: Ticket) {
        if self.get(ticket).is_some() {
            let mut waiter = self.futures.remove(ticket.index);
            self.timers.cancel(&mut waiter.timer);
            self.places.retain(|(place, count)| {
                *count -= usize::from(waiter.place == Some(*place));
                *count > 0
            });
            self.deferred.extend(waiter.waker.map(Deferred::DropWaker));
        }
    }

    /// Says whether the future was still parked.
    #[inline]
    pub(crate) fn wake(&mut self, ticket: Ticket) -> bool {
        let is_parked = self.is_parked(ticket);
        if is_parked {
            let waker = self.futures[ticket.index].waker.take();
            self.deferred.extend(waker.map(Deferred::Wake));
        }
        is_parked
    }

    /// Wakes the one future that waits for an operation, if there is one.
    #[inline]
    pub(super) fn wake_owner(&mut self, owner: &mut Option<Ticket>) {
        owner.take().map(|ticket| self.wake(ticket));
    }

    /// Wakes the future after `time`, if nothing else has.
    pub(crate) fn wake_after(&mut self, ticket: Ticket, time: Duration) {
        let mut timer = Timer::default();
        self.set_timer(&mut timer, time, Timeout::Wake(ticket));
        self.futures[ticket.index].timer = timer;
    }

    /// Sets the timer anew, and sees to it that the progress thread starts it within a tick.
    #[inline]
    pub(super) fn set_timer(&mut self, timer: &mut Timer, limit: Duration, timeout: Timeout) {
        self.timers.set(timer, limit, timeout);
        self.activity.look_soon();
    }

    /// Drops `value` once the lock is released.
    pub(crate) fn discard(&mut self, value: Box<dyn Send>) {
        self.deferred.push(Deferred::Drop(value));
    }

    #[inline]
    pub(super) fn is_parked(&self, ticket: Ticket) -> bool {
        self.get(ticket).is_some_and(|one| one.waker.is_some())
    }

    /// Whether the future has been woken, and has not been polled or dropped since.
    #[inline]
    fn is_on_its_way(&self, ticket: Ticket) -> bool {
        self.get(ticket).is_some_and(|one| one.waker.is_none())
    }

    #[inline]
    fn get(&self, ticket: Ticket) -> Option<&Waiter> {
        (self.futures.get(ticket.index)).filter(|waiter| waiter.serial == ticket.serial)
    }
}

/// Leaves the ticket, if there is one, as that of an operation's owner. It returns `None` so that a check can
/// end with it.
#[inline]
pub(super) fn enlist<T>(owner: &mut Option<Ticket>, ticket: Option<Ticket>) -> Option<T> {
    *owner = ticket.or(*owner);
    None
}
