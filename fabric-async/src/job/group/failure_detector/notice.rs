//! What neighbours in the failure detector say to each other.

use bytes::BufMut;

use crate::job::wire::{self, Opening, Reader};
use crate::{Error, Result};

const OPENING: Opening = Opening {
    magic: *b"FAWA",
    version: 2,
};

/// The first thing that each end of a link sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub(super) group: u64,
    pub(super) rank: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Notice {
    Beat,
    /// A rank has left, having entered so many collectives.
    Left {
        rank: usize,
        entered: u64,
    },
    Failed(Error),
    /// A rank is leaving. It says so in round 0 if it has unfinished collectives, and in each later round
    /// in which it still holds messages.
    Leaving {
        rank: usize,
        round: u64,
    },
    /// Something for every rank to know, once for each rank and [key](crate::job::group::health::Post).
    Post {
        rank: usize,
        key: u64,
        bytes: Vec<u8>,
    },
}

impl Hello {
    pub(super) const LEN: usize = Opening::LEN + 12;

    pub(super) fn encode(self) -> Vec<u8> {
        let mut bytes = OPENING.begin();
        bytes.put_u64_le(self.group);
        bytes.put_u32_le(self.rank as u32);
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let mut reader = OPENING.read(bytes)?;
        Ok(Self {
            group: reader.u64()?,
            rank: reader.u32()?,
        })
    }
}

impl Notice {
    /// Appends the notice, behind a length of 16 bits.
    pub(super) fn encode(&self, stream: &mut Vec<u8>) {
        let mut body = Vec::new();
        match self {
            Self::Beat => body.put_u8(0),
            Self::Left { rank, entered } => {
                body.put_u8(1);
                body.put_u32_le(*rank as u32);
                body.put_u64_le(*entered);
            }
            Self::Failed(error) => {
                body.put_u8(2);
                wire::put_error(&mut body, error);
            }
            Self::Leaving { rank, round } => {
                body.put_u8(3);
                body.put_u32_le(*rank as u32);
                body.put_u64_le(*round);
            }
            Self::Post { rank, key, bytes } => {
                body.put_u8(4);
                body.put_u32_le(*rank as u32);
                body.put_u64_le(*key);
                wire::put_bytes(&mut body, bytes);
            }
        }
        stream.put_u16_le(body.len() as u16);
        stream.append(&mut body);
    }

    /// Reads what follows the length.
    pub(super) fn decode(body: &[u8]) -> Result<Self> {
        let mut reader = Reader(body);
        match reader.u8()? {
            0 => Ok(Self::Beat),
            1 => Ok(Self::Left {
                rank: reader.u32()?,
                entered: reader.u64()?,
            }),
            2 => Ok(Self::Failed(reader.error()?)),
            3 => Ok(Self::Leaving {
                rank: reader.u32()?,
                round: reader.u64()?,
            }),
            4 => Ok(Self::Post {
                rank: reader.u32()?,
                key: reader.u64()?,
                bytes: reader.bytes()?.to_vec(),
            }),
            kind => Err(wire::malformed(format!(
                "there is no notice of kind {kind}"
            ))),
        }
    }
}
