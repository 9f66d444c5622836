//! The names of endpoints.

use rustix::net::SocketAddrUnix;

use crate::error::Result;

const SCHEME: &[u8] = b"fi_local://";

/// What follows the scheme in an address: up to [`MAX_LEN`](Self::MAX_LEN) printable characters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name(Box<[u8]>);

impl Name {
    pub(crate) const MAX_LEN: usize = 64;

    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        let is_valid =
            (1..=Self::MAX_LEN).contains(&bytes.len()) && bytes.iter().all(u8::is_ascii_graphic);
        is_valid.then(|| Self(bytes.into()))
    }

    /// Like port 0, it leaves the choice of a name to the endpoint that is opened with it.
    pub(crate) fn any() -> Self {
        Self([b'*'].into())
    }

    /// A name that no other endpoint has had or will have, whatever its process id.
    pub(crate) fn random() -> Result<Self> {
        let text = format!("{:016x}{:08x}", getrandom::u64()?, getrandom::u32()?);
        Ok(Self(text.as_bytes().into()))
    }

    /// Reads an address, which ends at a zero byte if it has one.
    pub(crate) fn from_address(address: &[u8]) -> Option<Self> {
        let text = address.split(|&byte| byte == 0).next()?;
        Self::new(text.strip_prefix(SCHEME)?)
    }

    /// The address as a C string.
    pub(crate) fn to_address(&self) -> Vec<u8> {
        [SCHEME, &self.0, &[0]].concat()
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn socket_address(&self) -> Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(
            &[SCHEME, &self.0].concat(),
        )?)
    }
}
