//! A hierarchical timer wheel, with no clock of its own.
//!
//! Each level has 64 slots, and a slot spans the whole of the level below. A timer sits at the lowest level
//! that tells it apart from the present, and moves down as its time comes nearer. It starts to run only when
//! [`start`](TimerWheel::start) is next called, so setting one reads no clock.

use std::time::{Duration, Instant};

use slab::Slab;

use crate::base::list::{Links, List};

const SLOT_BITS: u32 = 6;
const SLOTS: usize = 1 << SLOT_BITS;
/// With ticks of a millisecond, they span 139 years.
const LEVELS: usize = 7;
/// The places in `lists` that follow those of the slots.
const UNSTARTED: usize = LEVELS * SLOTS;
const EXPIRED: usize = UNSTARTED + 1;
const NEVER: usize = UNSTARTED + 2;
/// A timer may be late by a sixteenth of its limit, up to this many ticks, so that many fire together.
const MOST_SLACK: u64 = 32;

/// Its owner's handle to a timer. It is harmless once the timer has fired.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timer {
    key: usize,
    /// Zero if it was never set.
    serial: u64,
}

pub(crate) struct TimerWheel<T> {
    entries: Slab<Entry<T>>,
    links: Links,
    lists: Vec<List>,
    /// For each level, a bit for each slot that is not empty.
    occupied: [u64; LEVELS],
    origin: Option<Instant>,
    /// The tick up to which the wheel has turned.
    elapsed: u64,
    serials: u64,
}

struct Entry<T> {
    value: T,
    limit: Duration,
    due: u64,
    list: usize,
    serial: u64,
}

impl<T> TimerWheel<T> {
    #[inline]
    pub(crate) fn set(&mut self, timer: &mut Timer, limit: Duration, value: T) {
        self.cancel(timer);
        self.serials += 1;
        let serial = self.serials;
        let key = self.entries.insert(Entry {
            value,
            limit,
            due: 0,
            list: UNSTARTED,
            serial,
        });
        self.links.push_back(&mut self.lists[UNSTARTED], key);
        *timer = Timer { key, serial };
    }

    #[inline]
    pub(crate) fn is_set(&self, timer: Timer) -> bool {
        timer.serial != 0 && (self.entries.get(timer.key)).is_some_and(|e| e.serial == timer.serial)
    }

    #[inline]
    pub(crate) fn cancel(&mut self, timer: &mut Timer) {
        if self.is_set(*timer) {
            let list = self.entries.remove(timer.key).list;
            self.links.remove(&mut self.lists[list], timer.key);
            if list < UNSTARTED && self.lists[list].is_empty() {
                self.occupied[list / SLOTS] &= !(1 << (list % SLOTS));
            }
        }
        timer.serial = 0;
    }

    #[inline]
    pub(crate) fn has_unstarted(&self) -> bool {
        !self.lists[UNSTARTED].is_empty()
    }

    /// Starts the timers that have been set since the last call. `now` must not be from before any of them.
    pub(crate) fn start(&mut self, now: Instant) {
        let since = now - *self.origin.get_or_insert(now);
        while let Some(key) = self.links.pop_front(&mut self.lists[UNSTARTED]) {
            let limit = self.entries[key].limit;
            let ticks = |time: Duration| u64::try_from(time.as_micros().div_ceil(1000));
            let slack = (ticks(limit).unwrap_or(0) / 16).clamp(1, MOST_SLACK);
            let due = ticks(since.saturating_add(limit)).ok();
            let due = due.and_then(|due| due.checked_next_multiple_of(1 << slack.ilog2()));
            self.entries[key].due = due.unwrap_or(u64::MAX);
            self.place(key);
        }
    }

    /// Takes one timer whose time has come, and gives its value and its limit.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<(T, Duration)> {
        let tick = now.checked_duration_since(self.origin?)?.as_millis() as u64;
        loop {
            if let Some(key) = self.links.pop_front(&mut self.lists[EXPIRED]) {
                let entry = self.entries.remove(key);
                return Some((entry.value, entry.limit));
            }
            let Some((list, start)) = self.next_slot().filter(|&(_, start)| start <= tick) else {
                self.elapsed = self.elapsed.max(tick);
                return None;
            };
            self.elapsed = start;
            self.occupied[list / SLOTS] &= !(1 << (list % SLOTS));
            while let Some(key) = self.links.pop_front(&mut self.lists[list]) {
                self.place(key);
            }
        }
    }

    /// When [`expire`](Self::expire) must next be called, for the timers that have started.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let tick = match self.lists[EXPIRED].is_empty() {
            true => self.next_slot()?.1,
            false => self.elapsed,
        };
        self.origin?.checked_add(Duration::from_millis(tick))
    }

    fn place(&mut self, key: usize) {
        let due = self.entries[key].due;
        let list = match ((due ^ self.elapsed) | 1).ilog2() / SLOT_BITS {
            _ if due <= self.elapsed => EXPIRED,
            level if level as usize >= LEVELS => NEVER,
            level => {
                let slot = (due >> (level * SLOT_BITS)) as usize % SLOTS;
                self.occupied[level as usize] |= 1 << slot;
                level as usize * SLOTS + slot
            }
        };
        self.entries[key].list = list;
        self.links.push_back(&mut self.lists[list], key);
    }

    /// The earliest slot that is not empty, and the tick at which it starts.
    fn next_slot(&self) -> Option<(usize, u64)> {
        let level = self.occupied.iter().position(|&slots| slots != 0)?;
        let slot = self.occupied[level].trailing_zeros();
        let shift = level as u32 * SLOT_BITS;
        let above = self.elapsed >> (shift + SLOT_BITS) << SLOT_BITS;
        Some((
            level * SLOTS + slot as usize,
            (above + u64::from(slot)) << shift,
        ))
    }
}

impl<T> Default for TimerWheel<T> {
    fn default() -> Self {
        Self {
            entries: Slab::new(),
            links: Links::default(),
            lists: vec![List::default(); NEVER + 1],
            occupied: [0; LEVELS],
            origin: None,
            elapsed: 0,
            serials: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_fire_once_never_early_and_only_a_little_late() {
        let (mut wheel, mut now) = (TimerWheel::default(), Instant::now());
        let mut pending = std::collections::HashMap::new();
        wheel.set(&mut Timer::default(), Duration::MAX, u64::MAX);
        for step in 0.. {
            if step < 5_000 {
                let (mut timer, limit) = (Timer::default(), 3_u64.pow(step as u32 % 28) + step);
                wheel.set(&mut timer, Duration::from_micros(limit), step);
                wheel.start(now);
                pending.insert(step, (timer, now + Duration::from_micros(limit)));
            }
            if let Some((mut timer, _)) = pending.remove(&(step / 7 * 7 - step / 21 * 7)) {
                wheel.cancel(&mut timer);
            }
            let Some(deadline) = wheel.next_deadline() else {
                break;
            };
            let stride = Duration::from_micros(if step < 5_000 { 731 } else { u64::MAX >> 8 });
            now = deadline.clamp(now, now + stride);
            while let Some((value, _)) = wheel.expire(now) {
                let (timer, due) = pending.remove(&value).expect("it is pending");
                assert!(due <= now && now <= due + Duration::from_millis(MOST_SLACK + 1));
                assert!(!wheel.is_set(timer));
            }
        }
        assert!(pending.is_empty());
    }
}
