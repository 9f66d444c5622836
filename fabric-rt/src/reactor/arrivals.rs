//! The immediate data of peers' writes. An entry names no endpoint, so they belong to the domain.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use slab::Slab;

use super::waiters::{Ticket, Timeout, WaitQueue, Waiters};
use crate::base::error::{Error, ErrorKind, Result, domain_stopped};

/// How many arrivals wait for a reader. Nothing lets us slow their writers down, so more are lost.
const BACKLOG: usize = 1 << 20;
/// The values that each [`Holder`] is assigned. Every provider can carry them.
const RANGES: [Range<u64>; 2] = [1 << 31..0xFA00_0000, 0xFA00_0000..0xFB00_0000];

#[derive(Clone, Copy)]
pub(crate) enum Holder {
    User,
    /// Its protocols lend memory on the strength of an arrival, so no user may send one (rule 6).
    Library,
}

#[inline]
pub(crate) fn refuse_own_immediate(value: u64) -> Result<()> {
    if RANGES[Holder::Library as usize].contains(&value) {
        let cause = format!("{value:#x} is among the immediate values that the library keeps");
        return Err(Error::invalid(cause));
    }
    Ok(())
}

#[derive(Default)]
pub(crate) struct Arrivals {
    /// Arrivals of values that nobody has reserved, oldest first.
    unreserved: VecDeque<u64>,
    lost: u64,
    readers: WaitQueue,
    /// The id of each value's reservation, which spares its holder this search.
    reserved: BTreeMap<u64, usize>,
    reservations: Slab<Reservation>,
    /// The place of each holder's next value in its range, or 0 before the first. They are taken in turn,
    /// so that a late arrival for one holder is not counted for the next.
    assigned: [u64; 2],
    is_closed: bool,
}

#[derive(Default)]
struct Reservation {
    count: u64,
    waiting: WaitQueue,
    /// The least and the most that those in `waiting` have asked for.
    wanted: (u64, u64),
}

impl Reservation {
    /// Wakes a waiter whose count has come. If they want different counts, only they can tell who that is.
    #[inline]
    fn wake(&mut self, id: usize, waiters: &mut Waiters) {
        match self.wanted {
            (least, _) if self.count < least => {}
            (least, most) if least == most => {
                (self.waiting).wake_one(waiters, Timeout::Arrivals(Some(id)))
            }
            _ => self.waiting.wake_all(waiters),
        }
    }
}

impl Arrivals {
    #[inline]
    pub(super) fn record(&mut self, value: u64, waiters: &mut Waiters) {
        if let Some(&id) = self.reserved.get(&value) {
            self.reservations[id].count += 1;
            self.reservations[id].wake(id, waiters);
        } else if !self.was_assigned(value) {
            match self.unreserved.len() {
                ..BACKLOG => self.unreserved.push_back(value),
                _ => self.lost += 1,
            }
            self.readers.wake_one(waiters, Timeout::Arrivals(None));
        }
    }

    /// The waiter that was woken for a reservation, or else for any value, may not have come.
    pub(super) fn wake_more(&mut self, id: Option<usize>, waiters: &mut Waiters) {
        let queue = match id {
            None => (!self.unreserved.is_empty()).then_some(&mut self.readers),
            Some(id) => (self.reservations.get_mut(id))
                .and_then(|one| (one.count >= one.wanted.0).then_some(&mut one.waiting)),
        };
        (queue.into_iter()).for_each(|queue| queue.escalate(waiters, Timeout::Arrivals(id)));
    }

    pub(super) fn close(&mut self, waiters: &mut Waiters) {
        self.is_closed = true;
        self.readers.wake_all(waiters);
        for (_, reservation) in &mut self.reservations {
            reservation.waiting.wake_all(waiters);
        }
    }

    /// Reserves a value that nobody else has.
    pub(crate) fn assign(&mut self, holder: Holder) -> (u64, usize) {
        let (range, assigned) = (
            &RANGES[holder as usize],
            &mut self.assigned[holder as usize],
        );
        // A write that was meant for an earlier domain at the same address must not match.
        if matches!(holder, Holder::Library) && *assigned == 0 {
            *assigned = RandomState::new().hash_one(()) % (range.end - range.start);
        }
        loop {
            let value = range.start + *assigned % (range.end - range.start);
            *assigned += 1;
            if let Entry::Vacant(free) = self.reserved.entry(value) {
                let id = self.reservations.insert(Reservation::default());
                return (value, *free.insert(id));
            }
        }
    }

    /// Reserves `value`, with the arrivals of it that have come already.
    pub(crate) fn reserve(&mut self, value: u64) -> Result<usize> {
        refuse_own_immediate(value)?;
        if self.reserved.contains_key(&value) || self.was_assigned(value) {
            return Err(Error::new(
                ErrorKind::AddrInUse,
                format!("{value:#x} is already reserved"),
            ));
        }
        let before = self.unreserved.len();
        self.unreserved.retain(|&other| other != value);
        let count = (before - self.unreserved.len()) as u64;
        let id = self.reservations.insert(Reservation::default());
        self.reservations[id].count = count;
        self.reserved.insert(value, id);
        Ok(id)
    }

    pub(crate) fn release(&mut self, value: u64) {
        if let Some(id) = self.reserved.remove(&value) {
            self.reservations.remove(id);
        }
    }

    pub(crate) fn count(&self, id: usize) -> u64 {
        self.reservations[id].count
    }

    /// Takes `count` arrivals of a reserved value, if that many have come.
    #[inline]
    pub(crate) fn take(&mut self, id: usize, count: u64) -> bool {
        let pending = &mut self.reservations[id].count;
        let left = pending.checked_sub(count);
        left.map(|left| *pending = left).is_some()
    }

    #[inline]
    pub(crate) fn check_reserved(
        &mut self,
        id: usize,
        count: u64,
        waiters: &mut Waiters,
        ticket: Option<Ticket>,
    ) -> Option<Result<()>> {
        if self.take(id, count) {
            self.reservations[id].wake(id, waiters);
            return Some(Ok(()));
        }
        if self.is_closed {
            return Some(Err(domain_stopped()));
        }
        let (
            ticket,
            Reservation {
                waiting, wanted, ..
            },
        ) = (ticket?, &mut self.reservations[id]);
        *wanted = match waiting.has_parked(waiters) {
            true => (wanted.0.min(count), wanted.1.max(count)),
            false => (count, count),
        };
        waiting.enlist(Some(ticket), waiters)
    }

    #[inline]
    pub(crate) fn check_unreserved(
        &mut self,
        waiters: &mut Waiters,
        ticket: Option<Ticket>,
    ) -> Option<Result<u64>> {
        if self.unreserved.len() > usize::from(self.lost == 0) {
            self.readers.wake_one(waiters, Timeout::Arrivals(None));
        }
        if self.lost > 0 {
            let lost = std::mem::take(&mut self.lost);
            let cause = format!("{lost} arrivals were lost while {BACKLOG} waited to be read");
            return Some(Err(Error::new(ErrorKind::Exhausted, cause)));
        }
        match self.unreserved.pop_front() {
            Some(value) => Some(Ok(value)),
            None if self.is_closed => Some(Err(domain_stopped())),
            None => self.readers.enlist(ticket, waiters),
        }
    }

    fn was_assigned(&self, value: u64) -> bool {
        let ([users, own], [users_count, own_count]) = (&RANGES, self.assigned);
        users.contains(&value) && value - users.start < users_count
            || own.contains(&value) && own_count > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overflow_is_reported_once_and_spares_reserved_values() {
        let (mut arrivals, mut waiters) = (Arrivals::default(), Waiters::default());
        let (reserved, id) = arrivals.assign(Holder::User);
        for _ in 0..BACKLOG + 3 {
            arrivals.record(7, &mut waiters);
            arrivals.record(reserved, &mut waiters);
        }
        let error = arrivals
            .check_unreserved(&mut waiters, None)
            .unwrap()
            .unwrap_err();
        assert!(error.to_string().starts_with("3 arrivals were lost"));
        assert_eq!(
            arrivals
                .check_unreserved(&mut waiters, None)
                .unwrap()
                .unwrap(),
            7
        );
        assert_eq!(arrivals.count(id), BACKLOG as u64 + 3);
    }

    #[test]
    fn domains_do_not_share_the_librarys_values_or_show_them() {
        let first = || Arrivals::default().assign(Holder::Library).0;
        let values = [first(), first(), first(), first()];
        assert_ne!(values, [values[0]; 4]);

        let (mut arrivals, mut waiters) = (Arrivals::default(), Waiters::default());
        arrivals.assign(Holder::Library);
        (values.iter()).for_each(|&stray| arrivals.record(stray, &mut waiters));
        assert!(arrivals.check_unreserved(&mut waiters, None).is_none());
    }

    #[test]
    fn a_late_arrival_reaches_no_later_holder() {
        let (mut arrivals, mut waiters) = (Arrivals::default(), Waiters::default());
        let (old, _) = arrivals.assign(Holder::User);
        arrivals.release(old);
        let (_, new) = arrivals.assign(Holder::User);
        arrivals.record(old, &mut waiters);
        assert_eq!(arrivals.count(new), 0);
        assert!(arrivals.check_unreserved(&mut waiters, None).is_none());
    }
}
