//! What the job's wire formats are made of. Numbers are little-endian.

use std::net::IpAddr;

use bytes::{Buf, BufMut};

use crate::{Error, ErrorKind, Result};

/// The most bytes of a text, so that an error fits the 1,024 bytes that Slurm reads of a PMI line.
const LONGEST_TEXT: usize = 400;

/// The kinds of error that keep their identity between ranks, by code. Others become the first.
const KINDS: [ErrorKind; 7] = [
    ErrorKind::Other,
    ErrorKind::ConnectionLost,
    ErrorKind::TimedOut,
    ErrorKind::InvalidInput,
    ErrorKind::InvalidData,
    ErrorKind::Unsupported,
    ErrorKind::Exhausted,
];

/// The magic number and the version that open a protocol.
#[derive(Clone, Copy)]
pub(super) struct Opening {
    pub(super) magic: [u8; 4],
    pub(super) version: u8,
}

/// Takes fields from the front of a message.
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl Opening {
    pub(super) const LEN: usize = 5;

    /// The start of a message.
    pub(super) fn begin(self) -> Vec<u8> {
        [&self.magic[..], &[self.version]].concat()
    }

    /// Checks the start of a message, and gives the rest.
    pub(super) fn read(self, message: &[u8]) -> Result<Reader<'_>> {
        match message.strip_prefix(&self.magic) {
            Some([version, rest @ ..]) if *version == self.version => Ok(Reader(rest)),
            Some([version, ..]) => Err(malformed(format!(
                "it speaks version {version} of the protocol, and this rank version {}",
                self.version
            ))),
            _ => Err(malformed("it speaks another protocol")),
        }
    }
}

impl<'a> Reader<'a> {
    pub(super) fn u8(&mut self) -> Result<u8> {
        self.0.try_get_u8().map_err(|_| cut_short())
    }

    pub(super) fn u32(&mut self) -> Result<usize> {
        let value = self.0.try_get_u32_le().map_err(|_| cut_short())?;
        Ok(value as usize)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.0.try_get_u64_le().map_err(|_| cut_short())
    }

    /// Reads what [`put_bytes`] wrote.
    pub(super) fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.u32()?;
        self.0.split_off(..len).ok_or_else(cut_short)
    }

    /// Reads what [`put_ip`] wrote.
    pub(super) fn ip(&mut self) -> Result<IpAddr> {
        let ip = match self.u8()? {
            4 => (self.0.try_get_u32()).map(|bits| bits.to_be_bytes().into()),
            6 => (self.0.try_get_u128()).map(|bits| bits.to_be_bytes().into()),
            version => return Err(malformed(format!("there is no IP version {version}"))),
        };
        ip.map_err(|_| cut_short())
    }

    /// Reads what [`put_error`] wrote.
    pub(super) fn error(&mut self) -> Result<Error> {
        let kind = KINDS.get(usize::from(self.u8()?)).unwrap_or(&KINDS[0]);
        let text = String::from_utf8_lossy(self.bytes()?);
        Ok(Error::new(*kind, text.replace(char::is_control, " ")))
    }
}

/// Appends a length and that many bytes.
pub(super) fn put_bytes(message: &mut Vec<u8>, bytes: &[u8]) {
    message.put_u32_le(bytes.len() as u32);
    message.put_slice(bytes);
}

/// Appends 4 or 6, and the address in network byte order.
pub(super) fn put_ip(message: &mut Vec<u8>, ip: IpAddr) {
    match ip {
        IpAddr::V4(ip) => message.extend([4].into_iter().chain(ip.octets())),
        IpAddr::V6(ip) => message.extend([6].into_iter().chain(ip.octets())),
    }
}

/// Appends an error's kind and text.
pub(super) fn put_error(message: &mut Vec<u8>, error: &Error) {
    let code = KINDS.iter().position(|kind| *kind == error.kind());
    message.put_u8(code.unwrap_or(0) as u8);
    let text = error.to_string();
    put_bytes(message, &text.as_bytes()[..text.len().min(LONGEST_TEXT)]);
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
pub(super) fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    std::hash::Hasher::write(&mut hasher, bytes);
    std::hash::Hasher::finish(&hasher)
}

pub(super) fn malformed(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, cause)
}

/// The same error, with `subject` in front.
pub(super) fn about(subject: impl std::fmt::Display, error: &Error) -> Error {
    Error::new(error.kind(), format!("{subject}: {error}"))
}

fn cut_short() -> Error {
    malformed("its message is cut short")
}

/// Such as `ranks 1, 5`, with no more than eight numbers.
pub(super) fn list_ranks(ranks: &[usize]) -> String {
    let (shown, rest) = ranks.split_at(ranks.len().min(8));
    let shown = Vec::from_iter(shown.iter().map(usize::to_string)).join(", ");
    match (ranks.len(), rest.len()) {
        (1, _) => format!("rank {shown}"),
        (_, 0) => format!("ranks {shown}"),
        (_, more) => format!("ranks {shown} and {more} more"),
    }
}
