//! The frames that carry ranks' messages and their flow control. The book has the layout.

use bytes::BufMut;

use crate::Result;
use crate::job::collective::Position;
use crate::job::wire::{self, Reader};

/// The most that rxm sends without a handshake. A larger frame would occupy one of the receives that all
/// ranks share, and be overtaken, for as long as its sender computes.
pub(super) const FRAME_LIMIT: usize = 16 * 1024;
/// The largest message that goes in a frame. Larger ones go by rendezvous.
pub(super) const EAGER_LIMIT: usize = FRAME_LIMIT - Header::LEN - Record::MOST_BESIDE_DATA;

/// The user's tags are below 2¹⁶, and those of set-up messages have the top bit set.
pub(super) type Tag = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) sender: usize,
    pub(super) sequence: u16,
    /// It takes a place in the window until it is acknowledged. The others carry no message or question.
    pub(super) is_windowed: bool,
    pub(super) flags: Flags,
    pub(super) acks: Acks,
}

/// The sender's state. It holds until its next frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Flags {
    /// It has messages that it cannot send, so a receive must [request](Record::Request) its own.
    pub(super) is_blocked: bool,
    /// It is about to go, so the receiver must take all that it has, and acknowledge that at once.
    pub(super) is_closing: bool,
    /// It is closing, and more messages follow this frame.
    pub(super) has_more: bool,
}

/// What the sender has done since its last frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Acks {
    /// Frames that it has read.
    pub(super) frames: u16,
    /// Messages that it has fetched by rendezvous.
    pub(super) fetched: u16,
    /// Credit for the messages that its program has received.
    pub(super) credit: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Record<'a> {
    Eager {
        tag: Tag,
        data: &'a [u8],
    },
    /// A large message waits at its sender.
    ReadyToSend {
        tag: Tag,
        id: u64,
        len: usize,
    },
    /// A receive is posted for that message.
    ClearToSend {
        id: u64,
    },
    /// That message does not fit its receive, and is to be dropped.
    Reject {
        id: u64,
    },
    /// A receive waits for this tag, so the next message that has it needs no credit.
    Request {
        tag: Tag,
    },
    Progress(Progress),
}

/// What the sender has sent outside its frames, so that the receiver can notice a loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Progress {
    /// The large messages whose sends have completed.
    pub(super) large: u64,
    /// The sends of its collectives have completed up to here.
    pub(super) position: Position,
}

impl Header {
    pub(super) const LEN: usize = 15;

    pub(super) fn put(&self, frame: &mut impl BufMut) {
        let bits = [
            self.is_windowed,
            self.flags.is_blocked,
            self.flags.is_closing,
            self.flags.has_more,
        ];
        frame.put_u32_le(self.sender as u32);
        frame.put_u8((0..4).map(|at| u8::from(bits[at]) << at).sum());
        frame.put_u16_le(self.sequence);
        frame.put_u16_le(self.acks.frames);
        frame.put_u16_le(self.acks.fetched);
        frame.put_u32_le(self.acks.credit);
    }

    pub(super) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let u16 =
            |reader: &mut Reader<'_>| Result::Ok(u16::from_le_bytes([reader.u8()?, reader.u8()?]));
        let (sender, bits, sequence) = (reader.u32()?, reader.u8()?, u16(reader)?);
        Ok(Self {
            sender,
            sequence,
            is_windowed: bits & 1 != 0,
            flags: Flags {
                is_blocked: bits & 2 != 0,
                is_closing: bits & 4 != 0,
                has_more: bits & 8 != 0,
            },
            acks: Acks {
                frames: u16(reader)?,
                fetched: u16(reader)?,
                credit: reader.u32()? as u32,
            },
        })
    }
}

impl<'a> Record<'a> {
    pub(super) const MOST_BESIDE_DATA: usize = 25;

    pub(super) fn put(&self, frame: &mut Vec<u8>) {
        let (code, first) = match *self {
            Self::Eager { tag, .. } => (0, tag),
            Self::ReadyToSend { tag, .. } => (1, tag),
            Self::ClearToSend { id } => (2, id),
            Self::Reject { id } => (3, id),
            Self::Request { tag } => (4, tag),
            Self::Progress(progress) => (5, progress.large),
        };
        frame.put_u8(code);
        frame.put_u64_le(first);
        match *self {
            Self::Eager { data, .. } => wire::put_bytes(frame, data),
            Self::ReadyToSend { id, len, .. } => {
                frame.put_u64_le(id);
                frame.put_u64_le(len as u64);
            }
            Self::Progress(Progress { position, .. }) => {
                frame.put_u64_le(position.number);
                frame.put_u64_le(position.step);
            }
            _ => {}
        }
    }

    pub(super) fn read(reader: &mut Reader<'a>) -> Result<Self> {
        Ok(match (reader.u8()?, reader.u64()?) {
            (0, tag) => Self::Eager {
                tag,
                data: reader.bytes()?,
            },
            (1, tag) => Self::ReadyToSend {
                tag,
                id: reader.u64()?,
                len: reader.u64()? as usize,
            },
            (2, id) => Self::ClearToSend { id },
            (3, id) => Self::Reject { id },
            (4, tag) => Self::Request { tag },
            (5, large) => Self::Progress(Progress {
                large,
                position: Position {
                    number: reader.u64()?,
                    step: reader.u64()?,
                },
            }),
            _ => return Err(wire::malformed("its frame has a record of no known kind")),
        })
    }
}

/// About what keeping a message takes beside its data, at either end.
pub(super) const OVERHEAD: usize = 128;

/// The credit that a message of `len` bytes takes until it is received.
pub(super) fn cost_of(len: usize) -> usize {
    OVERHEAD + if len <= EAGER_LIMIT { len } else { 0 }
}
