//! What each rank tells all the others while they join: first where it runs, then how to reach it.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::BufMut;

use super::wire::{self, Opening};
use crate::{Address, Result};

/// Its version stands for the collectives and set-up messages too.
const OPENING: Opening = Opening {
    magic: *b"FAGR",
    version: 1,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Introduction {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Equal for ranks that share memory and loopback.
    pub(super) host: u64,
    /// Random, so that no two groups are alike.
    pub(super) nonce: u64,
    pub(super) limit: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Contact {
    pub(super) provider: String,
    pub(super) endpoint: Address,
    pub(super) watch: SocketAddr,
}

impl Introduction {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut card = OPENING.begin();
        card.put_u32_le(self.rank as u32);
        card.put_u32_le(self.size as u32);
        card.put_u64_le(self.host);
        card.put_u64_le(self.nonce);
        card.put_u64_le(u64::try_from(self.limit.as_millis()).unwrap_or(u64::MAX));
        card
    }

    pub(super) fn decode(card: &[u8]) -> Result<Self> {
        let mut reader = OPENING.read(card)?;
        Ok(Self {
            rank: reader.u32()?,
            size: reader.u32()?,
            host: reader.u64()?,
            nonce: reader.u64()?,
            limit: Duration::from_millis(reader.u64()?),
        })
    }
}

impl Contact {
    /// A rank that could not open its endpoint says why, so that the others need not wait for it.
    pub(super) fn encode(contact: &Result<Self>) -> Vec<u8> {
        let mut card = OPENING.begin();
        card.put_u8(u8::from(contact.is_err()));
        match contact {
            Ok(contact) => {
                wire::put_bytes(&mut card, contact.provider.as_bytes());
                wire::put_bytes(&mut card, &contact.endpoint.to_bytes());
                wire::put_bytes(&mut card, contact.watch.to_string().as_bytes());
            }
            Err(error) => wire::put_error(&mut card, error),
        }
        card
    }

    pub(super) fn decode(card: &[u8]) -> Result<Self> {
        let mut reader = OPENING.read(card)?;
        if reader.u8()? != 0 {
            return Err(reader.error()?);
        }
        let provider = String::from_utf8_lossy(reader.bytes()?).into_owned();
        let endpoint = Address::from_bytes(reader.bytes()?).ok();
        let watch = String::from_utf8_lossy(reader.bytes()?).parse().ok();
        let addresses = endpoint.zip(watch);
        let (endpoint, watch) =
            addresses.ok_or_else(|| wire::malformed("its address is malformed"))?;
        Ok(Self {
            provider,
            endpoint,
            watch,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, ErrorKind};

    fn contact() -> Contact {
        Contact {
            provider: "shm".into(),
            endpoint: "fi_shm://7:0:0".parse().unwrap(),
            watch: "127.0.0.1:9".parse().unwrap(),
        }
    }

    #[test]
    fn a_card_that_is_cut_short_anywhere_is_refused() {
        let card = Contact::encode(&Ok(contact()));
        assert_eq!(Contact::decode(&card).unwrap(), contact());
        for len in 0..card.len() {
            let error = Contact::decode(&card[..len]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData, "{len}");
        }
    }

    #[test]
    fn another_version_is_named() {
        let error = Introduction::decode(b"FAGR\x09").unwrap_err();
        assert!(error.to_string().contains("version 9"), "{error}");
    }

    #[test]
    fn the_longest_error_fits_what_a_launcher_carries() {
        let error = Error::new(ErrorKind::TimedOut, "é".repeat(1000));
        let card = Contact::encode(&Err(error));
        assert!(card.len() < 512);
        assert_eq!(
            Contact::decode(&card).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    }
}
