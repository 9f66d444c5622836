//! A ring of records with one writer and one reader, who share no lock and do not trust each other.
//!
//! A record starts on a cache line, with two words: a *stamp*, and a *head* that has its length and a label.
//! The reader polls the next stamp, so a small record costs only the lines that it fills. The stamp is the
//! record's position mixed with the link's random key, which an old payload in that place cannot imitate.
//!
//! A record is never split. The last of a lap runs on into spare bytes behind the ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::{Error, Result};
use crate::shared::Words;

pub(crate) const LINE: usize = 64;
/// The stamp and the head.
pub(crate) const PREFIX: usize = 16;

/// In the head: the next record is at the start of the ring.
const WRAPS: u64 = 1 << 31;

/// Where a ring lies in its memory.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// The offset of the word in which the reader publishes its position.
    pub(crate) consumed: usize,
    /// The offset of the first record.
    pub(crate) start: usize,
    pub(crate) key: u64,
}

/// A record, or the room for one.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    /// The offset of its body in the memory.
    pub(crate) body: usize,
    pub(crate) len: usize,
    wraps: bool,
}

pub(crate) struct Writer<const CAPACITY: usize> {
    layout: Layout,
    position: u64,
    /// The reader's position, when it was last looked up.
    consumed: u64,
}

pub(crate) struct Reader<const CAPACITY: usize> {
    layout: Layout,
    position: u64,
    published: u64,
}

impl Layout {
    #[inline(always)]
    fn stamp(&self, position: u64) -> u64 {
        // It is never zero, which new memory is.
        (position ^ self.key) | 1
    }
}

/// The position that follows a record.
#[inline(always)]
fn after<const CAPACITY: usize>(position: u64, slot: Slot) -> u64 {
    match slot.wraps {
        true => (position | (CAPACITY as u64 - 1)) + 1,
        false => position + size_of_record(slot.len) as u64,
    }
}

#[inline(always)]
const fn size_of_record(len: usize) -> usize {
    (PREFIX + len).next_multiple_of(LINE)
}

impl<const CAPACITY: usize> Writer<CAPACITY> {
    /// Small records start a new lap after this many bytes if the reader keeps up, so that a link which
    /// carries nothing else leaves most of its pages untouched.
    const SHORT_LAP: usize = CAPACITY / 8;

    pub(crate) fn new(layout: Layout) -> Self {
        Self {
            layout,
            position: 0,
            consumed: 0,
        }
    }

    /// Finds room for a body of `len` bytes. Nothing is sent until [`commit`](Self::commit).
    #[inline(always)]
    pub(crate) fn reserve(&mut self, memory: &impl Words, len: usize) -> Option<Slot> {
        let offset = self.position as usize % CAPACITY;
        let end = offset + size_of_record(len);
        let mut slot = Slot {
            body: self.layout.start + offset + PREFIX,
            len,
            wraps: end >= CAPACITY,
        };
        if offset / Self::SHORT_LAP != end / Self::SHORT_LAP && len < CAPACITY / 256 {
            self.refresh(memory);
            let lap = self.position - offset as u64;
            slot.wraps |= self.consumed >= lap + Self::SHORT_LAP as u64 / 2;
        }
        let next = after::<CAPACITY>(self.position, slot);
        let fits = |consumed| next.wrapping_sub(consumed) <= CAPACITY as u64;
        (fits(self.consumed) || self.refresh(memory) && fits(self.consumed)).then_some(slot)
    }

    /// Sends the record that was reserved last.
    #[inline(always)]
    pub(crate) fn commit(&mut self, memory: &impl Words, slot: Slot, label: u32) {
        let wraps = if slot.wraps { WRAPS } else { 0 };
        let head = u64::from(label) << 32 | wraps | slot.len as u64;
        let start = slot.body - PREFIX;
        memory.store(start + 8, head, Relaxed);
        memory.store(start, self.layout.stamp(self.position), Release);
        self.position = after::<CAPACITY>(self.position, slot);
    }

    /// The offset at which the next record will start.
    #[inline(always)]
    pub(crate) fn next_offset(&self) -> usize {
        self.layout.start + self.position as usize % CAPACITY
    }

    /// Looks the reader's position up, and says whether it has moved.
    #[inline]
    pub(crate) fn refresh(&mut self, memory: &impl Words) -> bool {
        let consumed = memory.load(self.layout.consumed, Acquire);
        std::mem::replace(&mut self.consumed, consumed) != consumed
    }

    pub(crate) fn consumed(&self) -> u64 {
        self.consumed
    }

    /// Fails if the reader has claimed a position that it cannot have.
    pub(crate) fn check(&self) -> Result {
        Error::CORRUPT.unless(self.position.wrapping_sub(self.consumed) <= CAPACITY as u64)
    }
}

impl<const CAPACITY: usize> Reader<CAPACITY> {
    /// The position is published once it has moved this far. A writer that waits for room is further behind.
    const STRIDE: u64 = CAPACITY as u64 / 32;

    pub(crate) fn new(layout: Layout) -> Self {
        Self {
            layout,
            position: 0,
            published: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn has_record(&self, memory: &impl Words) -> bool {
        let start = self.layout.start + self.position as usize % CAPACITY;
        memory.load(start, Acquire) == self.layout.stamp(self.position)
    }

    /// The label and the place of the next record, whose body has at most `max_len` bytes.
    #[inline(always)]
    pub(crate) fn peek(&self, memory: &impl Words, max_len: usize) -> Result<Option<(u32, Slot)>> {
        if !self.has_record(memory) {
            return Ok(None);
        }
        let offset = self.position as usize % CAPACITY;
        let head = memory.load(self.layout.start + offset + 8, Relaxed);
        let len = (head & (WRAPS - 1)) as usize;
        Error::CORRUPT.unless(len <= max_len)?;
        let slot = Slot {
            body: self.layout.start + offset + PREFIX,
            len,
            wraps: head & WRAPS != 0 || offset + size_of_record(len) >= CAPACITY,
        };
        Ok(Some(((head >> 32) as u32, slot)))
    }

    /// Moves past the record that was peeked at, and says whether the writer was given room.
    #[inline(always)]
    pub(crate) fn advance(&mut self, memory: &impl Words, slot: Slot) -> bool {
        self.position = after::<CAPACITY>(self.position, slot);
        let is_due = self.position - self.published >= Self::STRIDE;
        if is_due {
            self.published = self.position;
            memory.store(self.layout.consumed, self.position, Release);
        }
        is_due
    }
}
