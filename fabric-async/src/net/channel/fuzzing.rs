//! The check of a channel's framing.

use bytes::Bytes;

use super::codec::{self, Decoder, Item};
use crate::ErrorKind;
use crate::fuzzing::Input;

/// The items, and whether the stream may end there, or else `None` after an error.
type Decoded = (Vec<Item>, Option<bool>);

/// A stream gives the same items however it is cut, none over the limit, and they survive being written.
pub fn channel(bytes: &[u8]) {
    let mut input = Input(bytes);
    let limit = [0, 100, 64 << 20, usize::MAX][input.small() % 4];
    let (piece, mut stream) = (1 + input.small(), Vec::new());
    if input.small() > 0 {
        codec::put_preamble(&mut stream);
    }
    stream.extend(input.0);
    let whole = decode(&stream, usize::MAX, limit);
    assert_eq!(decode(&stream, piece, limit), whole);

    stream.clear();
    codec::put_preamble(&mut stream);
    for item in &whole.0 {
        match item {
            Item::Message(message) => {
                assert!(message.len() <= limit);
                codec::put_length(&mut stream, message.len());
                stream.extend(message);
            }
            Item::RendezvousBuffer(remote) => {
                assert!(remote.len() <= limit);
                codec::put_rendezvous(&mut stream, *remote);
            }
        }
    }
    assert_eq!(decode(&stream, piece, limit), (whole.0, Some(true)));
}

fn decode(stream: &[u8], piece: usize, limit: usize) -> Decoded {
    let (mut decoder, mut items) = (Decoder::new(limit), Vec::new());
    for mut input in stream.chunks(piece).map(Bytes::copy_from_slice) {
        while let Some(item) = decoder.decode(&mut input).transpose() {
            match item {
                Ok(item) => items.push(item),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::InvalidData);
                    return (items, None);
                }
            }
        }
        assert!(input.is_empty());
    }
    (items, Some(decoder.is_between_messages()))
}
