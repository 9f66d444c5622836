//! The header of a frame, and a frame that has arrived.

use std::ops::Deref;

use bytes::{Buf, BufMut, Bytes};

use super::broke_protocol;
use crate::{Message, Result};

/// Starts every frame. The counts run from the start of the stream and are cut to the field's width,
/// so a frame that is late or lost tells nothing that a later one does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The receiver's secret name for the stream.
    pub(crate) token: u64,
    /// The number of numbered frames that were sent before this one.
    pub(crate) sequence: u32,
    /// The numbered frames that this frame's sender has received.
    pub(crate) received: u32,
    /// The bytes that its reader has taken.
    pub(crate) consumed: u32,
    /// The rendezvous buffers that it has returned.
    pub(crate) returned: u16,
    pub(crate) kind: Kind,
    pub(crate) wants_answer: bool,
    /// The payload starts at [`PADDED_LEN`](Self::PADDED_LEN).
    pub(crate) is_padded: bool,
    /// On `Closing` and `Close`: the program did not read all that `consumed` counts.
    pub(crate) has_unread: bool,
    /// On `Status`: frames that were sent before the peer's probe have not come.
    pub(crate) has_gap: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Data,
    /// The sender will write no more.
    Finish,
    /// It will neither write nor read any more.
    Close,
    /// Only the counts. It has no number of its own.
    Status,
    /// The sender has given up, for the reason that follows. It has no number of its own.
    Reset,
    /// Like `Close`, but the sender stays until the rendezvous buffers that it lists are returned.
    Closing,
    /// The next bytes of the tunnel, which carries RMA. It has no number of its own.
    Tunnel,
}

/// Bytes that have arrived, without those that have been read.
#[derive(Debug)]
pub(crate) struct Chunk {
    body: Body,
    start: usize,
}

#[derive(Debug)]
enum Body {
    Message(Message),
    Owned(Vec<u8>),
}

impl Header {
    pub(crate) const LEN: usize = 24;
    /// Puts a large payload on a cache line. Copying to 24 bytes into a page, from near the start of
    /// another, is five times slower on AMD's Zen 3.
    pub(crate) const PADDED_LEN: usize = 64;

    #[inline]
    pub(crate) fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let mut rest = &mut bytes[..];
        rest.put_u64_le(self.token);
        rest.put_u32_le(self.sequence);
        rest.put_u32_le(self.received);
        rest.put_u32_le(self.consumed);
        rest.put_u16_le(self.returned);
        rest.put_u8(self.kind as u8);
        rest.put_u8(
            u8::from(self.wants_answer)
                | u8::from(self.is_padded) << 1
                | u8::from(self.has_unread) << 2
                | u8::from(self.has_gap) << 3,
        );
        bytes
    }

    #[inline]
    pub(crate) fn decode(frame: &[u8]) -> Result<Self> {
        let Some(bytes) = frame.first_chunk::<{ Self::LEN }>() else {
            let len = frame.len();
            return Err(broke_protocol(format!(
                "a frame of {len} bytes has no header"
            )));
        };
        let mut rest = &bytes[..];
        Ok(Self {
            token: rest.get_u64_le(),
            sequence: rest.get_u32_le(),
            received: rest.get_u32_le(),
            consumed: rest.get_u32_le(),
            returned: rest.get_u16_le(),
            kind: Kind::decode(rest.get_u8())?,
            wants_answer: rest[0] & 1 != 0,
            is_padded: rest[0] & 2 != 0,
            has_unread: rest[0] & 4 != 0,
            has_gap: rest[0] & 8 != 0,
        })
    }

    #[inline]
    pub(crate) fn payload_start(&self) -> usize {
        if self.is_padded {
            Self::PADDED_LEN
        } else {
            Self::LEN
        }
    }

    /// The token alone, by which a shared endpoint finds the stream.
    #[inline]
    pub(crate) fn token_of(frame: &[u8]) -> Option<u64> {
        frame.first_chunk().copied().map(u64::from_le_bytes)
    }
}

impl Kind {
    const ALL: [Self; 7] = [
        Self::Data,
        Self::Finish,
        Self::Close,
        Self::Status,
        Self::Reset,
        Self::Closing,
        Self::Tunnel,
    ];

    #[inline]
    fn decode(code: u8) -> Result<Self> {
        let kind = Self::ALL.get(usize::from(code)).copied();
        kind.ok_or_else(|| broke_protocol(format!("there is no frame of kind {code}")))
    }

    #[inline]
    pub(crate) fn is_numbered(self) -> bool {
        !matches!(self, Self::Status | Self::Reset | Self::Tunnel)
    }
}

impl Chunk {
    #[inline]
    pub(crate) fn advance(&mut self, count: usize) {
        self.start += count.min(self.len());
    }

    /// Adds to the end, moving out of a receive buffer if it was in one.
    pub(crate) fn extend(&mut self, more: &[u8]) {
        match &mut self.body {
            Body::Owned(bytes) => bytes.extend_from_slice(more),
            Body::Message(_) => *self = [self, more].concat().into(),
        }
    }
}

impl Deref for Chunk {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.body {
            Body::Message(message) => &message[self.start..],
            Body::Owned(bytes) => &bytes[self.start..],
        }
    }
}

impl From<Message> for Chunk {
    #[inline]
    fn from(message: Message) -> Self {
        let body = Body::Message(message);
        Self { body, start: 0 }
    }
}

impl From<Vec<u8>> for Chunk {
    fn from(bytes: Vec<u8>) -> Self {
        let body = Body::Owned(bytes);
        Self { body, start: 0 }
    }
}

impl From<Chunk> for Bytes {
    fn from(chunk: Chunk) -> Self {
        let mut bytes: Self = match chunk.body {
            Body::Message(message) => message.into(),
            Body::Owned(bytes) => bytes.into(),
        };
        bytes.advance(chunk.start);
        bytes
    }
}
