//! Puts an endpoint's pooled messages in order.
//!
//! Receives match in the order of posting, but a large message can complete after later ones. Those wait
//! for it. On a connectionless endpoint its sender may be frozen, so in time the messages of other senders
//! pass it.

use std::collections::{BTreeMap, VecDeque};

use super::pool::Delivery;
use crate::mem::PeerId;

#[derive(Default)]
pub(super) struct Order {
    next_to_post: u64,
    next_to_deliver: u64,
    /// What became of the receives after that one.
    early: BTreeMap<u64, Option<Delivery>>,
    /// The senders whose message was passed while it was still arriving.
    slow_senders: Vec<Option<PeerId>>,
    /// What has come from those since.
    held: BTreeMap<u64, Delivery>,
}

impl Order {
    /// The sequence number of a receive that is being posted.
    #[inline]
    pub(super) fn next_sequence(&mut self) -> u64 {
        self.next_to_post += 1;
        self.next_to_post - 1
    }

    /// Whether the message of this receive can be delivered at once, which counts as delivering it.
    #[inline]
    pub(super) fn try_deliver(&mut self, sequence: u64) -> bool {
        let is_next = sequence == self.next_to_deliver && !self.is_waiting();
        self.next_to_deliver += u64::from(is_next);
        is_next
    }

    /// Takes what became of a receive, and adds what is then due to `ready`. Says whether it was the next.
    pub(super) fn accept(
        &mut self,
        sequence: u64,
        delivery: Option<Delivery>,
        ready: &mut VecDeque<Delivery>,
    ) -> bool {
        if sequence > self.next_to_deliver {
            self.early.insert(sequence, delivery);
            return false;
        }
        self.deliver(sequence, delivery, ready);
        let is_next = sequence == self.next_to_deliver;
        self.next_to_deliver += u64::from(is_next);
        while let Some(delivery) = self.early.remove(&self.next_to_deliver) {
            self.deliver(self.next_to_deliver, delivery, ready);
            self.next_to_deliver += 1;
        }
        is_next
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

    #[inline]
    pub(super) fn has_slow_senders(&self) -> bool {
        !self.slow_senders.is_empty()
    }

    /// Delivers whatever waits, except from `slow_senders`, who each have a message still arriving.
    pub(super) fn pass(
        &mut self,
        slow_senders: Vec<Option<PeerId>>,
        ready: &mut VecDeque<Delivery>,
    ) {
        self.slow_senders = slow_senders;
        for (sequence, delivery) in std::mem::take(&mut self.held) {
            self.deliver(sequence, Some(delivery), ready);
        }
        for (sequence, delivery) in std::mem::take(&mut self.early) {
            self.deliver(sequence, delivery, ready);
            self.next_to_deliver = sequence + 1;
        }
    }

    #[inline]
    fn deliver(
        &mut self,
        sequence: u64,
        delivery: Option<Delivery>,
        ready: &mut VecDeque<Delivery>,
    ) {
        match delivery {
            Some(delivery) if self.slow_senders.contains(&delivery.source()) => {
                self.held.insert(sequence, delivery);
            }
            delivery => ready.extend(delivery),
        }
    }
}
