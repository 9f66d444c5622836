//! What each rank tells all the others while they join: first where it runs, then how to reach it.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::BufMut;

use super::launch::JobDigest;
use super::placement::Network;
use crate::job::wire::{self, Opening, Reader};
use crate::{Address, Error, Result};

/// Its version stands for the collectives and set-up messages too.
const OPENING: Opening = Opening {
    magic: *b"FAGR",
    version: 2,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Introduction {
    pub(crate) job: JobDigest,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Equal for ranks that share memory and loopback.
    pub(crate) host: u64,
    /// Equal for ranks whose cores are on the same NUMA nodes, and which therefore have the same cards nearby.
    pub(crate) nodes: u64,
    /// Random, so that no two groups are alike.
    pub(crate) nonce: u64,
    pub(crate) limit: Duration,
    pub(crate) network: Network,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Contact {
    pub(crate) provider: String,
    pub(crate) endpoint: Address,
    pub(crate) failure_detector: SocketAddr,
    /// Its endpoint on the local provider, if it would have collectives use two levels.
    pub(crate) nearby: Option<Address>,
}

/// Stands in for either rank info of a rank that cannot go on, so that the others need not wait for it.
pub(crate) fn failure(error: &Error) -> Vec<u8> {
    let mut rank_info = OPENING.begin();
    rank_info.put_u8(1);
    wire::put_error(&mut rank_info, error);
    rank_info
}

fn begin() -> Vec<u8> {
    let mut rank_info = OPENING.begin();
    rank_info.put_u8(0);
    rank_info
}

/// Gives the fields of a rank info, or the error of a [`failure`].
fn read(rank_info: &[u8]) -> Result<Reader<'_>> {
    let mut reader = OPENING.read(rank_info)?;
    match reader.u8()? {
        0 => Ok(reader),
        _ => Err(reader.error()?),
    }
}

impl Introduction {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut rank_info = begin();
        self.job.put(&mut rank_info);
        rank_info.put_u32_le(self.rank as u32);
        rank_info.put_u32_le(self.size as u32);
        rank_info.put_u64_le(self.host);
        rank_info.put_u64_le(self.nodes);
        rank_info.put_u64_le(self.nonce);
        rank_info.put_u64_le(u64::try_from(self.limit.as_millis()).unwrap_or(u64::MAX));
        self.network.put(&mut rank_info);
        rank_info
    }

    pub(crate) fn decode(rank_info: &[u8]) -> Result<Self> {
        let mut reader = read(rank_info)?;
        Ok(Self {
            job: JobDigest::take(&mut reader)?,
            rank: reader.u32()?,
            size: reader.u32()?,
            host: reader.u64()?,
            nodes: reader.u64()?,
            nonce: reader.u64()?,
            limit: Duration::from_millis(reader.u64()?),
            network: Network::take(&mut reader)?,
        })
    }
}

impl Contact {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut rank_info = begin();
        wire::put_bytes(&mut rank_info, self.provider.as_bytes());
        wire::put_bytes(&mut rank_info, &self.endpoint.to_bytes());
        wire::put_bytes(&mut rank_info, self.failure_detector.to_string().as_bytes());
        wire::put_bytes(
            &mut rank_info,
            &self
                .nearby
                .as_ref()
                .map(Address::to_bytes)
                .unwrap_or_default(),
        );
        rank_info
    }

    pub(crate) fn decode(rank_info: &[u8]) -> Result<Self> {
        let mut reader = read(rank_info)?;
        let provider = String::from_utf8_lossy(reader.bytes()?).into_owned();
        let endpoint = Address::from_bytes(reader.bytes()?).ok();
        let failure_detector = String::from_utf8_lossy(reader.bytes()?).parse().ok();
        let addresses = endpoint.zip(failure_detector);
        let (endpoint, failure_detector) =
            addresses.ok_or_else(|| wire::malformed("its address is malformed"))?;
        Ok(Self {
            provider,
            endpoint,
            failure_detector,
            nearby: Address::from_bytes(reader.bytes()?).ok(),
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
            failure_detector: "127.0.0.1:9".parse().unwrap(),
            nearby: None,
        }
    }

    #[test]
    fn a_rank_info_that_is_cut_short_anywhere_is_refused() {
        let rank_info = contact().encode();
        assert_eq!(Contact::decode(&rank_info).unwrap(), contact());
        for len in 0..rank_info.len() {
            let error = Contact::decode(&rank_info[..len]).unwrap_err();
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
        let rank_info = failure(&error);
        let command = "cmd=put kvsname=4294967295.4294967295 key=fabric-async-2-1048575 value=\n";
        assert!(command.len() + hex::encode(&rank_info).len() < 1024);
        assert_eq!(
            Contact::decode(&rank_info).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    }
}
