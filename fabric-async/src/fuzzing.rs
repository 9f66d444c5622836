//! What the targets in `fuzz/` run. Each check panics if its input shows a fault.
//!
//! A parser is checked by a module named `fuzzing` beside it, so that it can stay private.

use std::fmt::Debug;
use std::net::SocketAddr;

pub use crate::job::fuzzing::{job_messages, launch};
pub use crate::net::fuzzing::{channel, frames, handshake, stream};
use crate::{Access, Address, Error, ErrorKind, RemoteRegion, Result, host_port};

/// Takes choices from the front of a fuzzer's bytes. They are zero once those run out.
#[derive(Debug)]
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// `None` once the bytes have run out.
    pub fn choice(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// A number below 2⁸.
    pub fn small(&mut self) -> usize {
        self.choice().unwrap_or(0).into()
    }

    /// A number below 2¹⁶.
    pub fn large(&mut self) -> usize {
        self.small() | self.small() << 8
    }

    /// Up to 255 bytes.
    pub fn bytes(&mut self) -> &'a [u8] {
        let len = self.small().min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// Replaces parts of something valid, which reaches deeper than bytes made from nothing.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        while !self.0.is_empty() {
            let start = self.large() % (bytes.len() + 1);
            let end = bytes.len().min(start + self.small());
            bytes.splice(start..end, self.bytes().iter().copied());
        }
    }
}

/// What is read must be written so that it reads the same, and what is not must be called `malformed`.
pub(crate) fn round_trip<T: Debug + PartialEq, B: AsRef<[u8]>>(
    bytes: &[u8],
    malformed: ErrorKind,
    decode: impl Fn(&[u8]) -> Result<T>,
    encode: impl Fn(&T) -> B,
) -> Option<T> {
    let value = decode(bytes)
        .map_err(|error| assert_eq!(error.kind(), malformed, "{error}"))
        .ok()?;
    assert_eq!(decode(encode(&value).as_ref()).unwrap(), value);
    Some(value)
}

/// A peer's words must not be able to forge a line of a log.
pub(crate) fn assert_printable(error: &Error) {
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}

fn parse<T: std::str::FromStr>(bytes: &[u8]) -> std::result::Result<T, T::Err> {
    String::from_utf8_lossy(bytes).parse()
}

/// An address in any of its three forms comes back the same through all three.
pub fn address(bytes: &[u8]) {
    let mut input = Input(bytes);
    let read = match input.small() % 3 {
        0 => parse(input.0),
        1 => Address::from_bytes(input.0),
        _ => Address::from_native(input.small() as u32, input.0),
    };
    let address = match read {
        Ok(address) => address,
        Err(error) => {
            assert_printable(&error);
            return assert_eq!(error.kind(), ErrorKind::InvalidInput);
        }
    };
    assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), address);
    let (format, native) = address.to_native();
    assert_eq!(Address::from_native(format, &native).unwrap(), address);
    // It is copied into a buffer of a fixed size.
    assert!(native.len() <= 200);
}

/// A handle has one encoding, and no slice of it reaches outside it.
pub fn remote_region(bytes: &[u8]) {
    let invalid = ErrorKind::InvalidInput;
    round_trip(bytes, invalid, parse, RemoteRegion::to_string);
    let (bytes, rest) = bytes.split_at(bytes.len().min(RemoteRegion::ENCODED_LEN));
    let Some(whole) = round_trip(
        bytes,
        invalid,
        RemoteRegion::from_bytes,
        RemoteRegion::to_bytes,
    ) else {
        return;
    };
    assert_eq!(whole.to_bytes(), bytes);
    assert_eq!(whole.to_string().parse::<RemoteRegion>().unwrap(), whole);
    assert!(Access::READ_WRITE.contains(whole.access()));
    let &[start, end, ..] = rest.as_chunks().0 else {
        return;
    };
    let [start, end] = [start, end].map(usize::from_le_bytes);
    let part = whole.slice(start..end);
    assert_eq!(part.is_ok(), start <= end && end <= whole.len());
    if let Ok(part) = part {
        assert_eq!(part.address() - whole.address(), start as u64);
        assert_eq!((part.key(), part.len()), (whole.key(), end - start));
        assert_eq!(RemoteRegion::from_bytes(&part.to_bytes()).unwrap(), part);
    }
}

/// Only a plain name would go to the resolver, which is never asked here.
pub fn host_port(bytes: &[u8]) {
    let text = host_port::text_of(&*String::from_utf8_lossy(bytes));
    if let Ok(address) = text.parse::<SocketAddr>() {
        let pair = host_port::text_of((address.ip().to_string(), address.port()));
        assert_eq!(
            pair.parse(),
            Ok(SocketAddr::new(address.ip(), address.port()))
        );
    } else if let Some((host, port)) = host_port::split_name(&text) {
        assert!(!host.is_empty() && !host.contains(|c: char| c.is_control() || c.is_whitespace()));
        let again = host_port::text_of((host.as_str(), port));
        assert_eq!(host_port::split_name(&again), Some((host, port)));
    }
}
