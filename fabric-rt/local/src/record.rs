//! The records that a link's rings carry. `socket::VERSION` covers their format.
//!
//! A record's label has its kind, its flags and the initiator's number for the operation. Its body starts with
//! the words that the kind has, and the rest is payload.
//!
//! | Kind | Words | Payload |
//! |---|---|---|
//! | `MESSAGE` | Tag, immediate data | The whole message |
//! | `OFFER` | Tag, immediate data, length | None. The message stays with its sender until a receive matches it |
//! | `GRANT` | How many bytes of an offered message are wanted | None |
//! | `CHUNK` | Two of padding | The next part of the message that was granted first |
//! | `WRITE` | Key, offset, bytes left including these, immediate data, two of padding | The next part |
//! | `READ` | Key, offset, length | None |
//! | `ATOMIC` | Key, offset, length, immediate data, operation | Operands, then values to compare with |
//! | `REPLY` | Two of padding | The next part of what a read or an atomic fetches |

use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Error, Result};
use crate::ring::Slot;
use crate::shared::{Mapping, Words};
use crate::span::Span;

pub(crate) const MESSAGE: u8 = 1;
pub(crate) const OFFER: u8 = 2;
pub(crate) const GRANT: u8 = 3;
pub(crate) const CHUNK: u8 = 4;
pub(crate) const WRITE: u8 = 5;
pub(crate) const READ: u8 = 6;
pub(crate) const ATOMIC: u8 = 7;
pub(crate) const REPLY: u8 = 8;

pub(crate) const TAGGED: u8 = 1;
pub(crate) const HAS_DATA: u8 = 1 << 1;
/// The initiator wants a reply once the target's process has the whole operation.
pub(crate) const ACK: u8 = 1 << 2;
/// The sender wants a reply once the message is in a receive buffer.
pub(crate) const ACK_MATCH: u8 = 1 << 3;
/// The reply ends its operation.
pub(crate) const LAST: u8 = 1 << 4;
/// The reply says that the target refused the operation.
pub(crate) const DENIED: u8 = 1 << 5;

#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    pub(crate) id: u16,
}

impl Label {
    #[inline(always)]
    pub(crate) fn new(kind: u8, flags: u8, id: u16) -> Self {
        Self { kind, flags, id }
    }

    #[inline(always)]
    pub(crate) fn encode(self) -> u32 {
        u32::from(self.kind) | u32::from(self.flags) << 8 | u32::from(self.id) << 16
    }

    #[inline(always)]
    pub(crate) fn decode(label: u32) -> Self {
        Self::new(label as u8, (label >> 8) as u8, (label >> 16) as u16)
    }

    #[inline(always)]
    pub(crate) fn has(self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

/// Copies a record's words out of the ring, and gives the payload that follows them.
#[inline(always)]
pub(crate) fn split<const N: usize>(memory: &Mapping, slot: Slot) -> Result<([u64; N], Span<'_>)> {
    Error::CORRUPT.unless(slot.len >= 8 * N)?;
    let words = std::array::from_fn(|index| memory.load(slot.body + 8 * index, Relaxed));
    Ok((words, memory.span(slot.body + 8 * N, slot.len - 8 * N)))
}
