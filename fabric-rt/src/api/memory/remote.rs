//! A handle to a peer's memory.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::str::FromStr;

use crate::base::error::{Error, ErrorKind, Result};
use crate::provider::Annotate;

/// The first byte of [`RemoteRegion::to_bytes`].
const FORMAT_VERSION: u8 = 1;
const TEXT_PREFIX: &str = "region:";
/// The largest alignment that an atomic needs.
const MAX_ALIGNMENT: u64 = 16;

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Read it. Atomics that fetch need this.
        const READ = 1;
        /// Write it. Atomics that change it need this.
        const WRITE = 2;
        /// Both.
        const READ_WRITE = 3;
    }
}

/// A range of a peer's memory with the key to it: all that a read, write or atomic needs.
///
/// It can travel as bytes or as text, over the fabric or any other way. Both forms are stable across
/// releases and architectures. Whoever has the key can reach the whole region that it was cut from.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let domain = fabric_async::Domain::builder().address([127, 0, 0, 1]).build()?;
/// use fabric_async::{Access, RemoteRegion};
///
/// let region = domain.register(4096, Access::READ).await?;
/// let remote = region.remote();
/// assert_eq!(RemoteRegion::from_bytes(&remote.to_bytes())?, remote);
/// assert_eq!(remote.to_string().parse::<RemoteRegion>()?, remote);
/// assert!(remote.slice(4000..5000).is_err());
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    key: u64,
    address: u64,
    len: usize,
    access: Access,
    /// The real address modulo [`MAX_ALIGNMENT`], since `address` may be a mere offset.
    phase: u8,
}

impl RemoteRegion {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 27;

    /// Makes a handle from what a program that uses libfabric directly has told us. `address` is
    /// virtual or an offset, as the provider wants it, and is taken to be aligned like the memory.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range runs past the end of the addresses.
    pub fn new(key: u64, address: u64, len: usize, access: Access) -> Result<Self> {
        Self::located(key, address, len, access, address)
    }

    pub(super) fn located(
        key: u64,
        address: u64,
        len: usize,
        access: Access,
        real_address: u64,
    ) -> Result<Self> {
        if address.checked_add(len as u64).is_none() {
            return Err(Error::invalid("the range wraps around"));
        }
        Ok(Self {
            key,
            address,
            len,
            access,
            phase: (real_address % MAX_ALIGNMENT) as u8,
        })
    }

    /// The key.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// The address of the first byte, as the provider wants it: virtual, or an offset.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the handle allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// A handle to part of this range.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `range` does not lie within it.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len).during("slice a remote region")?;
        let offset = range.start as u64;
        Ok(Self {
            address: self.address + offset,
            len: range.len(),
            phase: (offset.wrapping_add(self.phase.into()) % MAX_ALIGNMENT) as u8,
            ..*self
        })
    }

    /// Serialises the handle: a version, the access and the alignment, a byte each, then the key,
    /// the address and the length as little-endian `u64`.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..3].copy_from_slice(&[FORMAT_VERSION, self.access.bits(), self.phase]);
        let words = [self.key, self.address, self.len as u64].map(u64::to_le_bytes);
        bytes[3..].copy_from_slice(words.as_flattened());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the bytes are malformed or of an unknown version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).during("read a remote region")
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let malformed = || Error::invalid(format!("these {} bytes are no handle", bytes.len()));
        let (access, phase, words) = match bytes {
            [FORMAT_VERSION, access, phase, words @ ..] => (*access, u64::from(*phase), words),
            [FORMAT_VERSION, ..] | [] => return Err(malformed()),
            [version, ..] => {
                return Err(Error::invalid(format!("unknown format version {version}")));
            }
        };
        let (&[key, address, len], []) = words.as_chunks() else {
            return Err(malformed());
        };
        let [key, address, len] = [key, address, len].map(u64::from_le_bytes);
        match (Access::from_bits(access), usize::try_from(len)) {
            (Some(access), Ok(len)) if phase < MAX_ALIGNMENT => {
                Self::located(key, address, len, access, phase)
            }
            _ => Err(malformed()),
        }
    }

    /// Checks that `len` bytes fit, and that the handle allows `access` to them.
    #[inline]
    pub(crate) fn admit(&self, len: usize, access: Access) -> Result<()> {
        if self.access.contains(access) && len <= self.len {
            return Ok(());
        }
        Err(self.refusal(len, access))
    }

    #[cold]
    fn refusal(&self, len: usize, access: Access) -> Error {
        let right = match access - self.access {
            Access::READ => "read",
            Access::WRITE => "write",
            Access::READ_WRITE => "read and write",
            _ => {
                let room = self.len;
                return Error::invalid(format!("{len} bytes exceed the remote range of {room}"));
            }
        };
        let cause = format!("the remote region does not grant {right} access");
        Error::new(ErrorKind::PermissionDenied, cause)
    }

    pub(crate) fn is_aligned_to(&self, alignment: usize) -> bool {
        usize::from(self.phase) % alignment == 0
    }
}

/// Resolves `range` against something of `len` bytes.
#[inline]
pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len {
        return Ok(start..end);
    }
    Err(Error::invalid(format!(
        "{start}..{end} is outside 0..{len}"
    )))
}

impl fmt::Display for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{TEXT_PREFIX}{}", hex::encode(self.to_bytes()))
    }
}

impl FromStr for RemoteRegion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let bytes = lower
            .strip_prefix(TEXT_PREFIX)
            .and_then(|digits| hex::decode(digits).ok());
        bytes
            .ok_or_else(|| Error::invalid(format!("{text:?} is not {TEXT_PREFIX}HEX")))
            .and_then(|bytes| Self::decode(&bytes))
            .during("parse a remote region")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "region:010108 0700000000000000 0010000000000000 4000000000000000";

    fn stored() -> RemoteRegion {
        VERSION_1.replace(' ', "").parse().unwrap()
    }

    #[test]
    fn version_1_stays_readable() {
        let region = stored();
        assert_eq!(
            (region.key(), region.address(), region.len()),
            (7, 4096, 64)
        );
        assert_eq!(region.access(), Access::READ);
        assert!(region.is_aligned_to(8) && !region.is_aligned_to(16));
        assert_eq!(region.to_string(), VERSION_1.replace(' ', ""));
        assert_eq!(
            RemoteRegion::from_bytes(&region.to_bytes()).unwrap(),
            region
        );
    }

    #[test]
    fn slices_keep_their_bounds_and_alignment() {
        let part = stored().slice(8..=23).unwrap();
        assert_eq!((part.address(), part.len()), (4104, 16));
        assert!(part.is_aligned_to(16));
        assert!(part.slice(16..).unwrap().is_empty());
        for outside in [
            part.slice(17..),
            part.slice(..17),
            part.slice(..=usize::MAX),
        ] {
            assert_eq!(outside.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }

    #[test]
    fn refuses_what_is_malformed() {
        let good = stored().to_bytes();
        for len in 0..good.len() {
            assert!(RemoteRegion::from_bytes(&good[..len]).is_err());
        }
        assert!(RemoteRegion::from_bytes(&[&good[..], &[0]].concat()).is_err());
        for (field, value) in [(0..1, 2), (1..2, 4), (2..3, 16), (11..19, 0xff)] {
            let mut bad = good;
            bad[field].fill(value);
            assert!(RemoteRegion::from_bytes(&bad).is_err());
        }
    }
}
