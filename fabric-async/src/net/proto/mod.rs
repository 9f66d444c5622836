//! The protocol of a stream, once both ends have agreed on what carries it. It has no I/O and no clock.

pub(super) mod carrier;
pub(super) mod flow;
mod frame;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
pub(super) mod machine;
#[cfg(any(test, fuzzing))]
mod recorder;
mod terms;
#[cfg(test)]
mod tests;

pub(super) use self::frame::{Chunk, Header, Kind};
pub(super) use self::terms::Terms;
use crate::{Error, ErrorKind};

#[cold]
pub(super) fn broke_protocol(how: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidData,
        format!("the peer broke the protocol: {how}"),
    )
}

/// A peer's words, made safe for a log.
pub(super) fn printable(text: &[u8]) -> String {
    let harmless = |c: char| if c.is_control() { ' ' } else { c };
    String::from_utf8_lossy(text)
        .chars()
        .take(1024)
        .map(harmless)
        .collect()
}
