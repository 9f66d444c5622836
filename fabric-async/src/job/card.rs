//! What each rank tells all the others while they join: first where it runs, then how to reach it.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::BufMut;

use super::launch::JobDigest;
use super::placement::Network;
use super::wire::{self, Opening, Reader};
use crate::{Address, Error, Result};

/// Its version stands for the collectives and set-up messages too.
const OPENING: Opening = Opening {
    magic: *b"FAGR",
    version: 2,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Introduction {
    pub(super) job: JobDigest,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Equal for ranks that share memory and loopback.
    pub(super) host: u64,
    /// Random, so that no two groups are alike.
    pub(super) nonce: u64,
    pub(super) limit: Duration,
    pub(super) network: Network,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Contact {
    pub(super) provider: String,
    pub(super) endpoint: Address,
    pub(super) watch: SocketAddr,
}

/// Stands in for either card of a rank that cannot go on, so that the others need not wait for it.
pub(super) fn failure(error: &Error) -> Vec<u8> {
    let mut card = OPENING.begin();
    card.put_u8(1);
    wire::put_error(&mut card, error);
    card
}

fn begin() -> Vec<u8> {
    let mut card = OPENING.begin();
    card.put_u8(0);
    card
}

/// Gives the fields of a card, or the error of a [`failure`].
fn read(card: &[u8]) -> Result<Reader<'_>> {
    let mut reader = OPENING.read(card)?;
    match reader.u8()? {
        0 => Ok(reader),
        _ => Err(reader.error()?),
    }
}

impl Introduction {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut card = begin();
        self.job.put(&mut card);
        card.put_u32_le(self.rank as u32);
        card.put_u32_le(self.size as u32);
        card.put_u64_le(self.host);
        card.put_u64_le(self.nonce);
        card.put_u64_le(u64::try_from(self.limit.as_millis()).unwrap_or(u64::MAX));
        self.network.put(&mut card);
        card
    }

    pub(super) fn decode(card: &[u8]) -> Result<Self> {
        let mut reader = read(card)?;
        Ok(Self {
            job: JobDigest::take(&mut reader)?,
            rank: reader.u32()?,
            size: reader.u32()?,
            host: reader.u64()?,
            nonce: reader.u64()?,
            limit: Duration::from_millis(reader.u64()?),
            network: Network::take(&mut reader)?,
        })
    }
}

impl Contact {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut card = begin();
        wire::put_bytes(&mut card, self.provider.as_bytes());
        wire::put_bytes(&mut card, &self.endpoint.to_bytes());
        wire::put_bytes(&mut card, self.watch.to_string().as_bytes());
        card
    }

    pub(super) fn decode(card: &[u8]) -> Result<Self> {
        let mut reader = read(card)?;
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
    use crate::ErrorKind;

    fn contact() -> Contact {
        Contact {
            provider: "shm".into(),
            endpoint: "fi_shm://7:0:0".parse().unwrap(),
            watch: "127.0.0.1:9".parse().unwrap(),
        }
    }

    #[test]
    fn a_card_that_is_cut_short_anywhere_is_refused() {
        let card = contact().encode();
        assert_eq!(Contact::decode(&card).unwrap(), contact());
        for len in 0..card.len() {
            let error = Contact::decode(&card[..len]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData, "{len}");
        }
    }

    #[test]
    fn another_version_is_named() {
        let error = Introduction::decode(b"FAGR\x01").unwrap_err();
        assert!(error.to_string().contains("version 1 of"), "{error}");
    }

    #[test]
    fn the_longest_error_fits_what_a_launcher_carries() {
        let error = Error::new(ErrorKind::TimedOut, "é".repeat(1000));
        let card = failure(&error);
        assert!(card.len() < 512);
        assert_eq!(
            Contact::decode(&card).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    }
}
