//! The value that names a lease to the peer.

use std::fmt;
use std::ops::RangeBounds;
use std::str::FromStr;

use bytes::{Buf, BufMut};

use super::invalid;
use super::part::Part;
use crate::{Access, Annotate, Error, Result};

const FORMAT_VERSION: u8 = 1;
const TEXT_PREFIX: &str = "lease:";

/// The value that a peer needs in order to write or read the pages of a [`Lease`](crate::transfer::Lease), or
/// some of them. [`Lease::remote`](crate::transfer::Lease::remote) returns it.
///
/// It has the same small size however many pages it describes. You can send it as bytes with
/// [`to_bytes`](Self::to_bytes), or as text with `to_string` and `parse`. With the `serde` feature, it is
/// serialised as a string.
///
/// It contains no memory key. It is valid only on the session that created it, and the peer can transfer each
/// layer of each page only once.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
/// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
/// # let server = listener.accept().await?;
/// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
/// use fabric_async::transfer::RemoteLease;
///
/// let lease = client.lease(pool.allocate(10).await?);
/// let text = lease.remote()?.to_string();
///
/// let remote: RemoteLease = text.parse()?;
/// assert_eq!((remote.pages(), remote.layers(), remote.page_size()), (10, 1, 4096));
/// # drop(server);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteLease {
    /// The end of a session that gave it.
    pub(super) owner: u64,
    pub(super) id: u64,
    pub(super) access: Access,
    pub(super) page_size: usize,
    pub(super) part: Part,
}

impl RemoteLease {
    /// The number of bytes that [`to_bytes`](Self::to_bytes) returns.
    pub const ENCODED_LEN: usize = 42;

    /// Returns the number of pages that this value describes.
    pub fn pages(&self) -> usize {
        self.part.pages as usize
    }

    /// Returns the number of layers that this value describes in each page.
    pub fn layers(&self) -> usize {
        self.part.layers as usize
    }

    /// Returns the number of bytes in one layer of one page.
    pub fn page_size(&self) -> usize {
        self.page_size
    }

    /// Returns [`Access::WRITE`] if the peer may write the pages, or [`Access::READ`] if it may read them.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Returns the part of the lease that covers one layer of all its pages. Use it to transfer each layer as
    /// soon as that layer is ready. [`Lease::layer`](crate::transfer::Lease::layer) has an example.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such layer.
    pub fn layer(&self, layer: usize) -> Result<Self> {
        let part = self.part.layer(layer).during("take a layer of a lease")?;
        Ok(Self { part, ..*self })
    }

    /// Returns the part of the lease that covers a range of its pages, with all of their layers.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let lease = client.lease(pool.allocate(10).await?);
    /// let remote = lease.remote()?;
    /// assert_eq!(remote.slice(4..)?.pages(), 6);
    /// assert!(remote.slice(4..11).is_err());
    /// # drop(server);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range is reversed, or goes beyond the
    /// last page.
    pub fn slice(&self, pages: impl RangeBounds<usize>) -> Result<Self> {
        let part = self.part.slice(pages).during("slice a lease")?;
        Ok(Self { part, ..*self })
    }

    /// Encodes this value as bytes, which [`from_bytes`](Self::from_bytes) decodes. The first byte is the
    /// version of the format.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// use fabric_async::transfer::RemoteLease;
    ///
    /// let lease = client.lease(pool.allocate(10).await?);
    /// let remote = lease.remote()?;
    /// assert_eq!(RemoteLease::from_bytes(&remote.to_bytes())?, remote);
    /// # drop(server);
    /// # Ok(()) }
    /// ```
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        let (mut rest, part) = (&mut bytes[..], self.part);
        rest.put_slice(&[FORMAT_VERSION, self.access.bits()]);
        for word in [self.owner, self.id, self.page_size as u64] {
            rest.put_u64_le(word);
        }
        for word in [part.first_layer, part.layers, part.first_page, part.pages] {
            rest.put_u32_le(word);
        }
        bytes
    }

    /// Decodes the bytes that [`to_bytes`](Self::to_bytes) returned.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes are malformed, have the wrong
    /// length, or have an unknown format version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let error = || match bytes {
            [] | [FORMAT_VERSION, ..] => {
                invalid(format!("these {} bytes are no lease", bytes.len()))
            }
            [version, ..] => invalid(format!("unknown format version {version}")),
        };
        Self::decode(bytes).ok_or_else(error).during("read a lease")
    }

    fn decode(mut rest: &[u8]) -> Option<Self> {
        (rest.len() == Self::ENCODED_LEN && rest.get_u8() == FORMAT_VERSION).then_some(())?;
        let access =
            Access::from_bits(rest.get_u8()).filter(|access| access.bits().is_power_of_two())?;
        let [owner, id, page_size] = [(); 3].map(|()| rest.get_u64_le());
        let [first_layer, layers, first_page, pages] = [(); 4].map(|()| rest.get_u32_le());
        first_layer
            .checked_add(layers)
            .and(first_page.checked_add(pages))?;
        let part = Part {
            first_layer,
            layers,
            first_page,
            pages,
        };
        Some(Self {
            owner,
            id,
            access,
            page_size: page_size.try_into().ok()?,
            part,
        })
    }

    /// Checks what both ends can tell: who gave it, what for, and the size of a page.
    pub(super) fn check(&self, owner: u64, access: Access, page_size: usize) -> Result<()> {
        let purpose = |access| {
            if access == Access::READ {
                "reading"
            } else {
                "writing"
            }
        };
        Err(invalid(if self.owner == owner ^ 1 {
            "the lease was given by this end of the session, so only the peer can use it".to_owned()
        } else if self.owner != owner {
            "the lease was given on another session".to_owned()
        } else if self.access != access {
            format!(
                "the lease is for {}, not for {}",
                purpose(self.access),
                purpose(access)
            )
        } else if self.page_size != page_size {
            format!(
                "pages of {page_size} bytes do not match the lease's of {}",
                self.page_size
            )
        } else {
            return Ok(());
        }))
    }

    pub(super) fn check_shape(&self, layers: usize, pages: usize) -> Result<()> {
        if (layers, pages) == (self.layers(), self.pages()) {
            return Ok(());
        }
        Err(invalid(format!(
            "{layers} layers of {pages} pages do not match the lease's {} layers of {} pages",
            self.layers(),
            self.pages()
        )))
    }
}

/// Formats the value as `lease:` followed by its bytes in hexadecimal.
impl fmt::Display for RemoteLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{TEXT_PREFIX}{}", hex::encode(self.to_bytes()))
    }
}

/// Parses the text that `Display` produces, ignoring letter case and surrounding whitespace. Any other text
/// returns [`InvalidInput`](crate::ErrorKind::InvalidInput).
impl FromStr for RemoteLease {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let bytes = lower
            .strip_prefix(TEXT_PREFIX)
            .and_then(|digits| hex::decode(digits).ok());
        Self::from_bytes(
            &bytes.ok_or_else(|| invalid(format!("{text:.100?} is not {TEXT_PREFIX}HEX")))?,
        )
    }
}

/// Serialises the value as the string that `Display` produces. This needs the `serde` feature.
#[cfg(feature = "serde")]
impl serde::Serialize for RemoteLease {
    fn serialize<S: serde::Serializer>(
        &self,
        serializer: S,
    ) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Deserialises the value from the string that `Display` produces. This needs the `serde` feature.
#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for RemoteLease {
    fn deserialize<D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> std::result::Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "lease:0102 0700000000000000 0900000000000000 0010000000000000 01000000 02000000 03000000 04000000";

    #[test]
    fn version_1_stays_readable() {
        let text = VERSION_1.replace(' ', "");
        let lease: RemoteLease = format!(" {}\r\n", text.to_uppercase()).parse().unwrap();
        assert_eq!((lease.owner, lease.id, lease.access), (7, 9, Access::WRITE));
        assert_eq!(
            (
                lease.page_size(),
                lease.part.layer_range(),
                lease.part.page_range()
            ),
            (4096, 1..3, 3..7)
        );
        assert_eq!(lease.to_string(), text);
    }

    #[test]
    fn refuses_what_is_malformed() {
        let good = VERSION_1
            .replace(' ', "")
            .parse::<RemoteLease>()
            .unwrap()
            .to_bytes();
        assert!((0..good.len()).all(|len| RemoteLease::from_bytes(&good[..len]).is_err()));
        for (field, value) in [
            (0..1, 2),
            (1..2, 0),
            (1..2, 3),
            (26..30, 0xff),
            (38..42, 0xff),
        ] {
            let mut bad = good;
            bad[field].fill(value);
            assert!(RemoteLease::from_bytes(&bad).is_err());
        }
    }
}
