//! How a channel's messages lie in its stream.

use bytes::{Buf, BufMut, Bytes};

use crate::net::proto::broke_protocol;
use crate::{Error, ErrorKind, RemoteRegion, Result};

const MAGIC: &[u8; 6] = b"FABCHN";
const VERSION: u16 = 1;
const PREAMBLE_LEN: usize = MAGIC.len() + 2;
// Each message starts with 32 bits: its length, or one of these.
const LONG_LENGTH_FOLLOWS: u32 = u32::MAX - 1;
const RENDEZVOUS_FOLLOWS: u32 = u32::MAX;

pub(super) fn put_preamble(out: &mut Vec<u8>) {
    out.put_slice(MAGIC);
    out.put_u16_le(VERSION);
}

/// Announces a message whose bytes follow.
#[inline]
pub(super) fn put_length(out: &mut Vec<u8>, len: usize) {
    match u32::try_from(len) {
        Ok(len @ ..LONG_LENGTH_FOLLOWS) => out.extend_from_slice(&len.to_le_bytes()),
        _ => {
            out.put_u32_le(LONG_LENGTH_FOLLOWS);
            out.put_u64_le(len as u64);
        }
    }
}

/// Announces a message that the peer is to read from our memory.
pub(super) fn put_rendezvous(out: &mut Vec<u8>, remote: RemoteRegion) {
    out.put_u32_le(RENDEZVOUS_FOLLOWS);
    out.put_slice(&remote.to_bytes());
}

#[derive(Debug, PartialEq)]
pub(super) enum Item {
    Message(Bytes),
    RendezvousBuffer(RemoteRegion),
}

#[derive(Debug)]
pub(super) struct Decoder {
    pub(super) limit: usize,
    wanted: Field,
    /// The start of that field, if it spans several pieces of input.
    partial: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Field {
    Preamble,
    Length,
    LongLength,
    RendezvousBuffer,
    Body(usize),
}

impl Decoder {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            wanted: Field::Preamble,
            partial: Vec::new(),
        }
    }

    /// Takes from `input` until it has an item, or there is no more.
    #[inline]
    pub(super) fn decode(&mut self, input: &mut Bytes) -> Result<Option<Item>> {
        loop {
            if self.wanted == Field::Length
                && self.partial.is_empty()
                && let Ok(length) = input.try_get_u32_le()
            {
                self.wanted = self.after_length(length)?;
            }
            let Some(mut field) = self.take(input)? else {
                return Ok(None);
            };
            self.wanted = match std::mem::replace(&mut self.wanted, Field::Length) {
                Field::Preamble => check_preamble(&field).map(|()| Field::Length)?,
                Field::Length => self.after_length(field.get_u32_le())?,
                Field::LongLength => Field::Body(self.admit(field.get_u64_le())?),
                Field::RendezvousBuffer => {
                    let remote = RemoteRegion::from_bytes(&field).map_err(broke_protocol)?;
                    self.admit(remote.len() as u64)?;
                    return Ok(Some(Item::RendezvousBuffer(remote)));
                }
                Field::Body(_) => return Ok(Some(Item::Message(field))),
            };
        }
    }

    /// Whether the stream may end here.
    pub(super) fn is_between_messages(&self) -> bool {
        matches!(self.wanted, Field::Preamble | Field::Length) && self.partial.is_empty()
    }

    #[inline]
    fn after_length(&self, length: u32) -> Result<Field> {
        Ok(match length {
            RENDEZVOUS_FOLLOWS => Field::RendezvousBuffer,
            LONG_LENGTH_FOLLOWS => Field::LongLength,
            len => Field::Body(self.admit(len.into())?),
        })
    }

    #[inline]
    fn admit(&self, len: u64) -> Result<usize> {
        let limit = self.limit;
        usize::try_from(len)
            .ok()
            .filter(|&len| len <= limit)
            .ok_or_else(|| {
                let cause =
                    format!("the peer sent a message of {len} bytes, over the limit of {limit}");
                Error::new(ErrorKind::InvalidData, cause)
            })
    }

    /// The field that is wanted, once it is whole.
    #[inline]
    fn take(&mut self, input: &mut Bytes) -> Result<Option<Bytes>> {
        let len = match self.wanted {
            Field::Preamble => PREAMBLE_LEN,
            Field::Length => size_of::<u32>(),
            Field::LongLength => size_of::<u64>(),
            Field::RendezvousBuffer => RemoteRegion::ENCODED_LEN,
            Field::Body(len) => len,
        };
        if self.partial.is_empty() && input.len() >= len {
            return Ok(Some(input.split_to(len)));
        }
        // It grows with the bytes that come, and not with what a length claims.
        let (have, more) = (
            self.partial.len(),
            input.len().min(len - self.partial.len()),
        );
        if have + more > self.partial.capacity() {
            let room = (4 * (have + more)).min(len) - have;
            let no_memory = |error| Error::new(ErrorKind::Exhausted, format!("{error}"));
            self.partial.try_reserve_exact(room).map_err(no_memory)?;
        }
        self.partial.extend_from_slice(&input[..more]);
        input.advance(more);
        Ok((self.partial.len() == len).then(|| std::mem::take(&mut self.partial).into()))
    }
}

fn check_preamble(preamble: &[u8]) -> Result<()> {
    let cause = match preamble
        .strip_prefix(MAGIC)
        .map(|mut version| version.get_u16_le())
    {
        Some(VERSION) => return Ok(()),
        Some(other) => format!(
            "the peer speaks version {other} of the channel protocol, and this side {VERSION}"
        ),
        None => "the peer has not made a channel of its end of the stream".into(),
    };
    Err(Error::new(ErrorKind::InvalidData, cause))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Access;

    #[test]
    fn items_come_whole_however_the_stream_is_cut() {
        let remote = RemoteRegion::new(7, 4096, 900, Access::READ).unwrap();
        let bodies = [vec![], vec![1], vec![2; 1000], vec![]];
        let mut stream = Vec::new();
        put_preamble(&mut stream);
        put_rendezvous(&mut stream, remote);
        for body in &bodies {
            put_length(&mut stream, body.len());
            stream.extend(body);
        }
        let mut expected = vec![Item::RendezvousBuffer(remote)];
        expected.extend(bodies.map(|body| Item::Message(body.into())));

        for size in 1..=stream.len() {
            let (mut decoder, mut items) = (Decoder::new(1000), Vec::new());
            for piece in stream.chunks(size) {
                let mut input = Bytes::copy_from_slice(piece);
                items.extend(std::iter::from_fn(|| decoder.decode(&mut input).unwrap()));
                assert!(input.is_empty());
            }
            assert_eq!(items, expected, "in pieces of {size}");
            assert!(decoder.is_between_messages());
        }
    }

    #[test]
    fn a_length_alone_allocates_nothing_and_one_over_the_limit_is_refused() {
        for len in [1 << 30, 5 << 30] {
            let mut stream = Vec::new();
            put_preamble(&mut stream);
            put_length(&mut stream, len);
            let mut decoder = Decoder::new(len);
            assert_eq!(decoder.decode(&mut stream.clone().into()).unwrap(), None);
            assert_eq!(
                (decoder.wanted, decoder.partial.capacity()),
                (Field::Body(len), 0)
            );

            let error = Decoder::new(len - 1)
                .decode(&mut stream.into())
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
        }
    }
}
