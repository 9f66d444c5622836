//! Puts an endpoint's pooled messages in order.
//!
//! Receives match in the order of posting, but a large message can complete after later ones. Those wait
//! for it. On a connectionless endpoint its sender may be frozen, so in time the messages of other senders
//! pass it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::Deadline;
use super::inbox::Delivery;
use crate::mem::PeerId;

#[derive(Default)]
pub(super) struct Order {
    next_to_post: u64,
    next_to_deliver: u64,
    /// What became of the receives after that one.
    early: BTreeMap<u64, Option<Delivery>>,
    wait: Deadline,
    is_overdue: bool,
    /// The senders whose message was passed while it was still arriving.
    slow_senders: Vec<Option<PeerId>>,
    /// What has come from those since.
    held: BTreeMap<u64, Delivery>,
}

impl Order {
    /// The turn of a receive that is being posted.
    #[inline]
    pub(super) fn take_turn(&mut self) -> u64 {
        self.next_to_post += 1;
        self.next_to_post - 1
    }

    /// Whether a message in this turn can be delivered at once, which counts as delivering it.
    #[inline]
    pub(super) fn try_deliver(&mut self, turn: u64) -> bool {
        let is_next = turn == self.next_to_deliver && !self.is_waiting();
        self.next_to_deliver += u64::from(is_next);
        is_next
    }

    /// Takes what became of the receive of this turn, and adds what is then due to `ready`.
    pub(super) fn accept(
        &mut self,
        turn: u64,
        delivery: Option<Delivery>,
        ready: &mut VecDeque<Delivery>,
    ) {
        if turn > self.next_to_deliver {
            self.early.insert(turn, delivery);
            return;
        }
        self.deliver(turn, delivery, ready);
        if turn == self.next_to_deliver {
            self.next_to_deliver += 1;
            while !self.early.is_empty()
                && let Some(delivery) = self.early.remove(&self.next_to_deliver)
            {
                self.deliver(self.next_to_deliver, delivery, ready);
                self.next_to_deliver += 1;
            }
            (self.wait, self.is_overdue) = (Deadline::Never, false);
        }
    }

    /// How many messages wait for an earlier one, whose sender is unknown.
    #[inline]
    pub(super) fn early(&self) -> usize {
        self.early.len()
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        !self.early.is_empty() || !self.slow_senders.is_empty()
    }

    /// Whether it is time to [`pass`](Self::pass), since messages have waited for `limit`.
    pub(super) fn is_due(&mut self, now: Instant, limit: Duration) -> bool {
        if !self.early.is_empty() && !self.wait.is_running() {
            self.wait = Deadline::Unstarted(limit);
        }
        self.is_overdue |= self.wait.expire(now).is_some();
        self.is_overdue || !self.slow_senders.is_empty()
    }

    /// Delivers whatever waits, except from `slow_senders`, who each have a message still arriving.
    pub(super) fn pass(
        &mut self,
        slow_senders: Vec<Option<PeerId>>,
        ready: &mut VecDeque<Delivery>,
    ) {
        (self.slow_senders, self.wait, self.is_overdue) = (slow_senders, Deadline::Never, false);
        for (turn, delivery) in std::mem::take(&mut self.held) {
            self.deliver(turn, Some(delivery), ready);
        }
        for (turn, delivery) in std::mem::take(&mut self.early) {
            self.deliver(turn, delivery, ready);
            self.next_to_deliver = turn + 1;
        }
    }

    #[inline]
    fn deliver(&mut self, turn: u64, delivery: Option<Delivery>, ready: &mut VecDeque<Delivery>) {
        match delivery {
            Some(delivery) if self.slow_senders.contains(&delivery.source()) => {
                self.held.insert(turn, delivery);
            }
            delivery => ready.extend(delivery),
        }
    }
}
