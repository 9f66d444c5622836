//! What the two ends of a rail say to each other. The manual's chapter on the transfer protocol has the layouts.

use std::ops::Range;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::window::MAX_CHUNK_LEN;
use super::{RemoteLease, broke_protocol};
use crate::{Error, ErrorKind, RemoteRegion, Result};

const MAGIC: &[u8; 8] = b"FABPAGES";
const VERSION: u16 = 1;
pub(super) const HELLO_LIMIT: Duration = Duration::from_secs(30);

pub(super) const MAX_MESSAGE_LEN: usize = 1 << 20;
const MAX_FRAME_LEN: usize = MAX_MESSAGE_LEN + 64;
const MAX_REASON_CHARS: usize = 300;
/// An error's kind travels as its position here.
const KINDS: [ErrorKind; 3] = [
    ErrorKind::Other,
    ErrorKind::InvalidInput,
    ErrorKind::Cancelled,
];

/// The secret with which further rails join a session.
pub(super) type Token = [u8; 16];

/// A rail's first words. The server repeats the token if it takes the rail.
pub(super) struct Hello {
    pub(super) token: Token,
    pub(super) is_first: bool,
}

#[derive(Debug)]
pub(super) enum Frame {
    /// Its bytes follow, unless they are lent.
    Chunk(Chunk),
    /// The destination has finished with a chunk.
    Reply {
        chunk: u64,
        outcome: Result<()>,
    },
    Numbered {
        number: u64,
        message: Control,
    },
    /// The counts of numbered frames received, and of the credit that the program's reading has given back.
    Ack {
        received: u64,
        consumed: u64,
    },
}

#[derive(Debug)]
pub(super) struct Chunk {
    pub(super) id: u64,
    pub(super) transfer: u64,
    pub(super) to: RemoteLease,
    /// Within the part that `to` names.
    pub(super) bytes: Range<usize>,
    /// The source's pool, and the ranges in it for the destination to read.
    pub(super) lent: Option<(RemoteRegion, Vec<Range<usize>>)>,
}

/// What must arrive once and in order, whichever rails fail.
#[derive(Clone, Debug)]
pub(super) enum Control {
    Message(Bytes),
    /// The source has given a transfer up.
    Abort {
        transfer: u64,
        to: RemoteLease,
        error: Error,
    },
    /// Asks the owner of `from` to write it to `to`.
    Read {
        from: RemoteLease,
        to: RemoteLease,
    },
}

impl Hello {
    pub(super) fn encode(&self) -> Vec<u8> {
        [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &[self.is_first.into()],
            &self.token,
        ]
        .concat()
    }

    pub(super) async fn read(from: &mut (impl AsyncRead + Unpin)) -> Result<Self> {
        let (mut magic, mut token) = ([0; MAGIC.len()], Token::default());
        from.read_exact(&mut magic).await?;
        if magic != *MAGIC {
            return Err(broke_protocol("it is no session"));
        }
        let version = from.read_u16_le().await?;
        if version != VERSION {
            return Err(broke_protocol(format!(
                "it speaks version {version}, and we speak {VERSION}"
            )));
        }
        let is_first = from.read_u8().await? != 0;
        from.read_exact(&mut token).await?;
        Ok(Self { token, is_first })
    }
}

impl Frame {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u32_le(0);
        match self {
            Self::Chunk(Chunk {
                id,
                transfer,
                to,
                bytes,
                lent,
            }) => {
                out.put_u8(0);
                out.put_u64_le(*id);
                out.put_u64_le(*transfer);
                out.extend(to.to_bytes());
                put_range(out, bytes);
                if let Some((region, ranges)) = lent {
                    out.extend(region.to_bytes());
                    ranges.iter().for_each(|range| put_range(out, range));
                }
            }
            Self::Reply { chunk, outcome } => {
                out.put_u8(1);
                out.put_u64_le(*chunk);
                if let Err(error) = outcome {
                    put_error(out, error);
                }
            }
            Self::Ack { received, consumed } => {
                out.put_u8(2);
                out.put_u64_le(*received);
                out.put_u64_le(*consumed);
            }
            Self::Numbered { number, message } => {
                out.put_u8(3);
                out.put_u64_le(*number);
                message.encode(out);
            }
        }
        let len = (out.len() - start - size_of::<u32>()) as u32;
        (&mut out[start..]).put_u32_le(len);
    }

    pub(super) async fn read(from: &mut (impl AsyncRead + Unpin)) -> Result<Self> {
        let body = crate::framing::read_frame::<4>(from, MAX_FRAME_LEN).await?;
        Self::decode(body.into()).ok_or_else(|| broke_protocol("a frame is malformed"))
    }

    fn decode(mut body: Bytes) -> Option<Self> {
        let rest = &mut body;
        let (kind, first) = (rest.try_get_u8().ok()?, rest.try_get_u64_le().ok()?);
        Some(match kind {
            0 => Self::Chunk(Chunk::decode(first, rest)?),
            1 => Self::Reply {
                chunk: first,
                outcome: take_error(rest).map_or(Ok(()), Err),
            },
            2 => Self::Ack {
                received: first,
                consumed: rest.try_get_u64_le().ok()?,
            },
            3 => Self::Numbered {
                number: first,
                message: Control::decode(body)?,
            },
            _ => return None,
        })
    }
}

impl Chunk {
    fn decode(id: u64, rest: &mut Bytes) -> Option<Self> {
        let (transfer, to, bytes) = (
            rest.try_get_u64_le().ok()?,
            take_lease(rest)?,
            take_range(rest)?,
        );
        let mut lent = None;
        if !rest.is_empty() {
            let region = RemoteRegion::from_bytes(&take(rest, RemoteRegion::ENCODED_LEN)?).ok()?;
            let mut ranges = Vec::new();
            while !rest.is_empty() {
                ranges.push(take_range(rest).filter(|range| range.end <= region.len())?);
            }
            (ranges.iter().map(Range::len).sum::<usize>() == bytes.len()).then_some(())?;
            lent = Some((region, ranges));
        }
        Some(Self {
            id,
            transfer,
            to,
            bytes,
            lent,
        })
    }
}

impl Control {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Message(bytes) => {
                out.put_u8(0);
                out.put_slice(bytes);
            }
            Self::Abort {
                transfer,
                to,
                error,
            } => {
                out.put_u8(1);
                out.put_u64_le(*transfer);
                out.extend(to.to_bytes());
                put_error(out, error);
            }
            Self::Read { from, to } => {
                out.put_u8(2);
                out.extend([from.to_bytes(), to.to_bytes()].as_flattened());
            }
        }
    }

    fn decode(mut body: Bytes) -> Option<Self> {
        let rest = &mut body;
        Some(match rest.try_get_u8().ok()? {
            0 => Self::Message(Some(body).filter(|body| body.len() <= MAX_MESSAGE_LEN)?),
            1 => Self::Abort {
                transfer: rest.try_get_u64_le().ok()?,
                to: take_lease(rest)?,
                error: take_error(rest)?,
            },
            2 => Self::Read {
                from: take_lease(rest)?,
                to: take_lease(rest)?,
            },
            _ => return None,
        })
    }
}

fn put_range(out: &mut Vec<u8>, range: &Range<usize>) {
    out.put_u64_le(range.start as u64);
    out.put_u32_le(range.len() as u32);
}

fn put_error(out: &mut Vec<u8>, error: &Error) {
    out.put_u8(
        KINDS
            .iter()
            .position(|&kind| kind == error.kind())
            .unwrap_or(0) as u8,
    );
    out.extend(format!("{:.MAX_REASON_CHARS$}", error.to_string()).bytes());
}

fn take(rest: &mut Bytes, len: usize) -> Option<Bytes> {
    (rest.len() >= len).then(|| rest.split_to(len))
}

fn take_lease(rest: &mut Bytes) -> Option<RemoteLease> {
    RemoteLease::from_bytes(&take(rest, RemoteLease::ENCODED_LEN)?).ok()
}

fn take_range(rest: &mut Bytes) -> Option<Range<usize>> {
    let start = usize::try_from(rest.try_get_u64_le().ok()?).ok()?;
    let len = Some(rest.try_get_u32_le().ok()? as usize)
        .filter(|len| (1..=MAX_CHUNK_LEN).contains(len))?;
    Some(start..start.checked_add(len)?)
}

/// The peer's words go into our logs, so they lose their control characters.
fn take_error(rest: &mut Bytes) -> Option<Error> {
    let kind = *KINDS
        .get(usize::from(rest.try_get_u8().ok()?))
        .unwrap_or(&ErrorKind::Other);
    let text = String::from_utf8_lossy(rest);
    let reason = String::from_iter(
        text.chars()
            .filter(|c| !c.is_control())
            .take(MAX_REASON_CHARS),
    );
    Some(Error::new(kind, format!("the peer says: {reason}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Access;
    use crate::transfer::cancelled;
    use crate::transfer::part::Part;

    fn bodies() -> Vec<Vec<u8>> {
        let to = RemoteLease {
            owner: 1,
            id: 2,
            access: Access::WRITE,
            page_size: 8,
            part: Part::whole(1, 2),
        };
        let region = RemoteRegion::new(1, 0, 100, Access::READ).unwrap();
        let chunk = |lent| {
            Frame::Chunk(Chunk {
                id: 3,
                transfer: 4,
                to,
                bytes: 0..16,
                lent,
            })
        };
        let numbered = |message| Frame::Numbered { number: 5, message };
        let frames = [
            chunk(None),
            chunk(Some((region, vec![0..8, 92..100]))),
            Frame::Reply {
                chunk: 3,
                outcome: Ok(()),
            },
            Frame::Ack {
                received: 1,
                consumed: 2,
            },
            numbered(Control::Message("hello".into())),
            numbered(Control::Read { from: to, to }),
            numbered(Control::Abort {
                transfer: 4,
                to,
                error: cancelled("no\nmore"),
            }),
        ];
        frames.iter().map(body_of).collect()
    }

    fn body_of(frame: &Frame) -> Vec<u8> {
        let mut out = Vec::new();
        frame.encode(&mut out);
        out.split_off(4)
    }

    #[test]
    fn frames_come_back_whole_and_reasons_stay_on_one_line() {
        let mut bodies = bodies();
        let abort = Frame::decode(bodies.pop().unwrap().into());
        let Some(Frame::Numbered {
            message: Control::Abort { error, .. },
            ..
        }) = abort
        else {
            panic!("{abort:?}");
        };
        assert_eq!(
            (error.kind(), &*error.to_string()),
            (ErrorKind::Cancelled, "the peer says: nomore")
        );
        for body in bodies {
            assert_eq!(body_of(&Frame::decode(body.clone().into()).unwrap()), body);
        }
    }

    proptest! {
        #[test]
        fn a_damaged_chunk_stays_within_its_region(which in 0..7usize, cut in 0..40usize, damage: [(usize, u8); 2]) {
            let mut body = bodies().swap_remove(which);
            let len = body.len();
            damage.iter().for_each(|&(at, byte)| body[at % len] = byte);
            body.truncate(len.saturating_sub(cut.saturating_sub(20)));
            if let Some(Frame::Chunk(Chunk { bytes, lent: Some((region, ranges)), .. })) = Frame::decode(body.into()) {
                let len = ranges.into_iter().map(|range| region.slice(range).unwrap().len());
                prop_assert_eq!(len.sum::<usize>(), bytes.len());
            }
        }
    }
}
