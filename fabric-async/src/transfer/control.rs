//! Delivers control messages once and in order, though the rail that carries them fails. It does no I/O.

use std::collections::VecDeque;

use bytes::Bytes;

use super::broke_protocol;
use super::wire::{Control, Frame, MAX_MESSAGE_LEN};
use crate::Result;

/// The cost of the program's messages that may be sent and not yet read.
const CREDIT: u64 = 4 * cost(MAX_MESSAGE_LEN);
/// An acknowledgement lets the peer forget what it sent, and is due after this much.
const ACK_AFTER: u64 = 64 * cost(0);
/// A peer that lets more than this many frames wait is not acknowledging them.
const MOST_KEPT: usize = 1 << 20;

const fn cost(len: usize) -> u64 {
    len as u64 + 64
}

#[derive(Default)]
pub(super) struct ControlChannel {
    /// What the peer has not acknowledged. The first has the number `acknowledged`.
    kept: VecDeque<Control>,
    acknowledged: u64,
    /// The number of the next to be given to a rail.
    next: u64,
    /// Those with lower numbers have been written to some rail.
    pub(super) written: u64,
    spent: u64,
    returned: u64,

    inbox: VecDeque<Bytes>,
    received: u64,
    charged: u64,
    consumed: u64,
    /// The cost of what has come or was read since the last acknowledgement.
    unreported: u64,
}

impl ControlChannel {
    pub(super) fn has_credit_for(&self, len: usize) -> bool {
        self.spent - self.returned + cost(len) <= CREDIT
    }

    /// Gives the message's number.
    pub(super) fn push(&mut self, message: Control) -> u64 {
        if let Control::Message(bytes) = &message {
            self.spent += cost(bytes.len());
        }
        self.kept.push_back(message);
        self.acknowledged + self.kept.len() as u64 - 1
    }

    /// Adds the frames that are due to `out`, and gives what [`written`](Self::written) is once they have gone.
    pub(super) fn transmit(&mut self, out: &mut Vec<u8>) -> u64 {
        if self.unreported >= ACK_AFTER {
            self.unreported = 0;
            Frame::Ack {
                received: self.received,
                consumed: self.consumed,
            }
            .encode(out);
        }
        for message in self.kept.range((self.next - self.acknowledged) as usize..) {
            Frame::Numbered {
                number: self.next,
                message: message.clone(),
            }
            .encode(out);
            self.next += 1;
        }
        self.next
    }

    /// The frames that the peer may lack.
    pub(super) fn unacknowledged(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (number, message) in (self.acknowledged..).zip(self.kept.iter().cloned()) {
            Frame::Numbered { number, message }.encode(&mut out);
        }
        out
    }

    /// The rail that carried our frames has failed.
    pub(super) fn rewind(&mut self) {
        (self.next, self.unreported) = (self.acknowledged, ACK_AFTER);
    }

    pub(super) fn accept_ack(&mut self, received: u64, consumed: u64) -> Result<()> {
        let newly = received.saturating_sub(self.acknowledged);
        if newly > self.kept.len() as u64 || consumed > self.spent {
            return Err(broke_protocol("it acknowledges more than was sent"));
        }
        self.kept.drain(..newly as usize);
        self.acknowledged += newly;
        (self.next, self.written) = (self.next.max(received), self.written.max(received));
        self.returned = self.returned.max(consumed);
        Ok(())
    }

    /// Gives the message back if it is new, and not one for the program.
    pub(super) fn accept(&mut self, number: u64, message: Control) -> Result<Option<Control>> {
        if number > self.received || self.kept.len() > MOST_KEPT {
            return Err(broke_protocol("it skips frames or acknowledgements"));
        }
        if number < self.received {
            return Ok(None);
        }
        self.received += 1;
        let Control::Message(bytes) = message else {
            self.unreported += cost(0);
            return Ok(Some(message));
        };
        self.charged += cost(bytes.len());
        if self.charged - self.consumed > CREDIT {
            return Err(broke_protocol("it sent more than its credit"));
        }
        self.unreported += cost(bytes.len());
        self.inbox.push_back(bytes);
        Ok(None)
    }

    pub(super) fn pop(&mut self) -> Option<Bytes> {
        let bytes = self.inbox.pop_front()?;
        self.consumed += cost(bytes.len());
        self.unreported += cost(bytes.len());
        Some(bytes)
    }
}
