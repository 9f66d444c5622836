//! Whose turn it is in a ring of slots, and where a message's bytes go. There is no I/O here.
//!
//! Message `n` goes to slot `n % slots`, and may be written once message `n - slots` is released.

use std::ops::Range;

use crate::{Error, ErrorKind, Result};

/// Slots and stripes start on cache lines of their own.
const ALIGNMENT: usize = 64;
/// A message is cut into no pieces smaller than this, since each costs an operation.
const LEAST_STRIPE: usize = 64 << 10;

/// The size of a ring, on which both sides must agree.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) slots: usize,
    /// The most bytes in a message.
    pub(crate) capacity: usize,
    /// The bytes before a message that hold its length, or none if every message fills its slot.
    pub(crate) header: usize,
    pub(crate) rails: usize,
}

/// The sender's side.
#[derive(Clone, Debug)]
pub(super) struct Sending {
    sent: u64,
    permitted: u64,
}

/// The receiver's side.
#[derive(Clone, Debug, Default)]
pub(crate) struct Receiving {
    taken: u64,
    released: u64,
    credited: u64,
}

/// The size of `len` elements, if they can be lent from the start of a slot or a window.
pub(crate) fn bytes_in<T>(len: usize) -> Result<usize> {
    let cause = match len.checked_mul(size_of::<T>()) {
        None => "the buffers would exceed the address space".to_owned(),
        Some(0) => "a buffer cannot be empty".to_owned(),
        Some(_) if align_of::<T>() > ALIGNMENT => {
            format!("an element can be aligned to {ALIGNMENT} bytes at most")
        }
        Some(bytes) => return Ok(bytes),
    };
    Err(Error::new(ErrorKind::InvalidInput, cause))
}

/// Which of `count` places that take turns a message has. It seldom needs a division.
#[inline]
pub(super) fn place_of(message: u64, count: usize) -> usize {
    match count as u64 {
        count if count.is_power_of_two() => (message & (count - 1)) as usize,
        count => (message % count) as usize,
    }
}

impl Shape {
    /// Refuses a shape whose offsets would overflow.
    pub(crate) fn checked(self) -> Result<Self> {
        let stride = self.capacity.checked_add(self.header + ALIGNMENT);
        match stride.and_then(|stride| stride.checked_mul(self.slots)) {
            Some(total) if isize::try_from(total).is_ok() => Ok(self),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                "the buffers would exceed the address space",
            )),
        }
    }

    /// Where a slot starts, and so how many bytes that many slots take.
    #[inline]
    pub(crate) fn offset(&self, slot: usize) -> usize {
        slot * (self.header + self.capacity).next_multiple_of(ALIGNMENT)
    }

    #[inline]
    pub(crate) fn slot_of(&self, message: u64) -> usize {
        place_of(message, self.slots)
    }

    /// How many rails, from the first on, carry a message of `len` bytes.
    #[inline]
    pub(crate) fn stripes(&self, len: usize) -> usize {
        (len / LEAST_STRIPE).min(self.rails).max(1)
    }

    /// The part of its slot, header included, that a message sends over `rail`.
    #[inline]
    pub(crate) fn stripe(&self, len: usize, rail: usize) -> Range<usize> {
        let (stripes, end) = (self.stripes(len), self.header + len);
        if stripes == 1 {
            return 0..end;
        }
        let width = end / stripes / ALIGNMENT * ALIGNMENT;
        let is_last = rail + 1 == stripes;
        rail * width..if is_last { end } else { (rail + 1) * width }
    }

    /// The slots that one credit stands for: few enough that the sender need not stall.
    fn credit(&self) -> u64 {
        (self.slots as u64 / 4).max(1)
    }
}

impl Sending {
    pub(super) fn new(shape: &Shape) -> Self {
        Self {
            sent: 0,
            permitted: shape.slots as u64,
        }
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    /// Whether credits allow the next message.
    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.sent < self.permitted
    }

    pub(super) fn add_credit(&mut self, shape: &Shape) {
        self.permitted += shape.credit();
    }

    /// Whether the next message may go without credits, given how many the opposite channel has
    /// released here.
    ///
    /// The peer keeps the same rule. So having its message `n - 1` proves that it has released our
    /// `n - 2`, whose slot message `n` takes.
    #[inline]
    pub(super) fn is_in_step(&self, opposite_released: u64) -> bool {
        self.sent <= opposite_released
    }

    #[inline]
    pub(super) fn advance(&mut self) {
        self.sent += 1;
    }
}

impl Receiving {
    #[inline]
    pub(crate) fn taken(&self) -> u64 {
        self.taken
    }

    /// The message that was taken and is not yet released.
    #[inline]
    pub(crate) fn held(&self) -> Option<u64> {
        (self.released < self.taken).then_some(self.released)
    }

    #[inline]
    pub(crate) fn take(&mut self) {
        (self.released, self.taken) = (self.taken, self.taken + 1);
    }

    /// Gives the number of messages released so far.
    #[inline]
    pub(crate) fn release(&mut self) -> u64 {
        self.released = self.taken;
        self.released
    }

    /// Whether a credit is to be sent now.
    #[inline]
    pub(crate) fn take_credit(&mut self, shape: &Shape) -> bool {
        let is_due = self.released - self.credited >= shape.credit();
        self.credited += if is_due { shape.credit() } else { 0 };
        is_due
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn shape(slots: usize, rails: usize) -> Shape {
        Shape {
            slots,
            capacity: 1 << 30,
            header: 8,
            rails,
        }
    }

    /// Visits every state that `moves` can reach, and counts them.
    fn explore<S: std::fmt::Debug>(start: S, moves: impl Fn(&S) -> Vec<S>) -> usize {
        let (mut seen, mut open) = (HashSet::new(), vec![start]);
        while let Some(state) = open.pop() {
            if seen.insert(format!("{state:?}")) {
                open.extend(moves(&state));
            }
        }
        seen.len()
    }

    #[test]
    fn credits_never_overwrite_and_never_stall() {
        const MESSAGES: u64 = 40;
        for slots in [1, 2, 3, 8, 13] {
            let shape = shape(slots, 1);
            let start = (Sending::new(&shape), Receiving::default(), 0);
            let states = explore(start, |state| {
                let (sending, receiving, credits) = state;
                assert!(sending.sent <= receiving.released + slots as u64);
                let mut moves = Vec::new();
                let mut add = |is_possible, change: &dyn Fn(&mut (Sending, Receiving, u32))| {
                    if is_possible {
                        change(branch(&mut moves, state));
                    }
                };
                add(sending.has_credit() && sending.sent < MESSAGES, &|next| {
                    next.0.advance();
                });
                add(*credits > 0, &|next| {
                    next.2 -= 1;
                    next.0.add_credit(&shape);
                });
                add(receiving.held().is_some(), &|next| {
                    next.1.release();
                    next.2 += u32::from(next.1.take_credit(&shape));
                });
                let can_take = receiving.held().is_none() && receiving.taken < sending.sent;
                add(can_take, &|next| next.1.take());
                assert!(!moves.is_empty() || receiving.released == MESSAGES);
                moves
            });
            assert!(states > MESSAGES as usize);
        }
    }

    #[test]
    fn opposites_never_overwrite_and_never_stall() {
        const STEPS: u64 = 8;
        let side = (Sending::new(&shape(2, 1)), Receiving::default());
        let states = explore([side.clone(), side], |state| {
            let mut moves = Vec::new();
            for (us, them) in [(0, 1), (1, 0)] {
                let (sending, receiving) = &state[us];
                assert!(sending.sent <= state[them].1.released + 2);
                if sending.is_in_step(receiving.released) && sending.sent < STEPS {
                    branch(&mut moves, state)[us].0.advance();
                }
                if receiving.held().is_some() {
                    branch(&mut moves, state)[us].1.release();
                } else if receiving.taken < state[them].0.sent {
                    branch(&mut moves, state)[us].1.take();
                }
            }
            assert!(!moves.is_empty() || state.iter().all(|side| side.1.released == STEPS));
            moves
        });
        assert!(states > STEPS as usize);
    }

    fn branch<'a, S: Clone>(moves: &'a mut Vec<S>, state: &S) -> &'a mut S {
        moves.push(state.clone());
        moves.last_mut().unwrap()
    }

    #[test]
    fn stripes_cover_a_message_once() {
        for rails in 1..=5 {
            let shape = shape(1, rails);
            for len in [0, 1, 131_071, 131_072, 200_001, 1 << 20, (1 << 30) - 1] {
                let mut end = 0;
                for rail in 0..shape.stripes(len) {
                    let stripe = shape.stripe(len, rail);
                    assert!(stripe.start == end && stripe.len() >= shape.header);
                    end = stripe.end;
                }
                assert_eq!(end, shape.header + len);
            }
            assert_eq!((shape.stripes(131_071), shape.stripes(1 << 20)), (1, rails));
        }
    }
}
