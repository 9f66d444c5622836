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
    /// The rights that peers have to a [`Region`](crate::Region).
    ///
    /// The rights do not restrict local use. `Access::empty()` gives a region that serves only as a local
    /// buffer. The library checks the rights on the side that starts a transfer, and not every provider
    /// checks them again at the target, so they do not protect against a hostile peer.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// use fabric_async::{Access, ErrorKind};
    ///
    /// let region = target.register(64, Access::READ).await?;
    /// let error = peer.write("hello", region.remote()).await.unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "FI_REMOTE_READ")]
    #[doc(alias = "FI_REMOTE_WRITE")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Peers may read the region. Atomic operations that return a value need this right.
        const READ = 1;
        /// Peers may write to the region. Atomic operations that change a value need this right.
        const WRITE = 2;
        /// Peers may both read and write the region.
        const READ_WRITE = 3;
    }
}

/// A handle to a range of a peer's memory, with the key that a read, a write or an atomic operation needs.
///
/// The owner of the memory gets it from [`Region::remote`](crate::Region::remote), and sends it to you over
/// the fabric or by any other means. The handle can be encoded as [bytes](Self::to_bytes), or as text with
/// `to_string` and `parse`. Both encodings are stable across releases and architectures. With the `serde`
/// feature, it is serialised as its text.
///
/// Whoever has the key can access the whole region, even if the handle describes only a slice of it. The
/// handle does not keep the region alive.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let endpoint = local.open().await?;
/// # let domain = endpoint.domain();
/// use fabric_async::{Access, RemoteRegion};
///
/// let region = domain.register(4096, Access::READ).await?;
/// let remote = region.remote();
/// assert_eq!((remote.len(), remote.access()), (4096, Access::READ));
///
/// let text = remote.to_string();
/// assert!(text.starts_with("region:"));
/// assert_eq!(text.parse::<RemoteRegion>()?, remote);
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
    /// The number of bytes that [`to_bytes`](Self::to_bytes) returns.
    pub const ENCODED_LEN: usize = 27;

    /// Creates a handle from the key and address of a region that another program registered directly with
    /// libfabric.
    ///
    /// `address` is a virtual address if the provider uses `FI_MR_VIRT_ADDR`, and an offset into the region
    /// otherwise. When it checks an atomic operation, the library assumes that `address` has the same
    /// alignment as the real memory.
    ///
    /// ```
    /// use fabric_async::{Access, RemoteRegion};
    ///
    /// let remote = RemoteRegion::new(0x1234, 0, 4096, Access::READ_WRITE)?;
    /// assert_eq!((remote.key(), remote.address(), remote.len()), (0x1234, 0, 4096));
    /// # Ok::<(), fabric_async::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `address + len` overflows a `u64`.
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

    /// Returns the key with which the peer's provider identifies the region.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// Returns the address of the first byte. Depending on the provider, that is a virtual address or an
    /// offset into the region.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Returns the length of the range in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the range has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the rights that the handle grants.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Returns a handle to a part of this range, with the same key and rights. `range` is relative to the
    /// start of this range.
    ///
    /// ```
    /// # use fabric_async::{Access, RemoteRegion};
    /// # let remote = RemoteRegion::new(0x1234, 0, 4096, Access::READ)?;
    /// let part = remote.slice(1024..2048)?;
    /// assert_eq!((part.address(), part.len()), (remote.address() + 1024, 1024));
    /// assert!(part.slice(..1025).is_err());
    /// # Ok::<(), fabric_async::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `range` is out of bounds.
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

    /// Encodes the handle as bytes, which [`from_bytes`](Self::from_bytes) decodes.
    ///
    /// The first three bytes are the format's version, the access rights and the real address modulo 16. The
    /// key, the address and the length follow, each as a little-endian `u64`.
    ///
    /// ```
    /// # use fabric_async::Access;
    /// use fabric_async::RemoteRegion;
    ///
    /// # let remote = RemoteRegion::new(0x1234, 0, 4096, Access::READ)?;
    /// let bytes = remote.to_bytes();
    /// assert_eq!(RemoteRegion::from_bytes(&bytes)?, remote);
    /// # Ok::<(), fabric_async::Error>(())
    /// ```
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..3].copy_from_slice(&[FORMAT_VERSION, self.access.bits(), self.phase]);
        let words = [self.key, self.address, self.len as u64].map(u64::to_le_bytes);
        bytes[3..].copy_from_slice(words.as_flattened());
        bytes
    }

    /// Decodes a handle that [`to_bytes`](Self::to_bytes) encoded. It does not check that the region exists.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `bytes` is not exactly
    /// [`ENCODED_LEN`](Self::ENCODED_LEN) bytes long, is malformed, or has an unknown version.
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
