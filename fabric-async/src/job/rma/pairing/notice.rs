//! The messages that open and end a pairing.

use bytes::BufMut;

use crate::job::wire::{self, Opening, Reader};
use crate::{Address, Error, RemoteRegion, Result};

const OPENING: Opening = Opening {
    magic: *b"FA1S",
    version: 2,
};

#[derive(Debug)]
pub(super) enum Notice {
    /// The session is random, and gives the tags of all later notices.
    Call {
        session: u64,
        offer: Offer,
    },
    Accept(Offer),
    Refuse(Error),
    /// The caller is still there.
    Confirm,
    /// The last notice, which may come twice: how many messages or epochs its sender has sent whole, or `None` if it failed.
    Goodbye(Option<u64>),
    /// This many signals have left.
    Progress(u64),
    /// This many signals were started, and no more will be.
    End(u64),
}

/// What one side tells the other about itself.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    /// Its settings, in an order that each protocol fixes.
    pub(crate) terms: Vec<u64>,
    pub(crate) rma_addresses: Vec<RmaAddress>,
}

/// Where one side is reached on one of its domains.
#[derive(Clone, Debug)]
pub(crate) struct RmaAddress {
    pub(crate) provider: String,
    pub(crate) address: Address,
    pub(crate) region: RemoteRegion,
    /// The first of the consecutive immediate values that are reserved there.
    pub(crate) immediate: u32,
}

impl Notice {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut message = OPENING.begin();
        match self {
            Self::Call { session, offer } => {
                message.put_u8(0);
                message.put_u64_le(*session);
                offer.encode(&mut message);
            }
            Self::Accept(offer) => {
                message.put_u8(1);
                offer.encode(&mut message);
            }
            Self::Refuse(error) => {
                message.put_u8(2);
                wire::put_error(&mut message, error);
            }
            Self::Confirm => message.put_u8(3),
            Self::Goodbye(sent) => {
                message.put_u8(4);
                message.put_u64_le(sent.unwrap_or(u64::MAX));
            }
            Self::Progress(count) => {
                message.put_u8(5);
                message.put_u64_le(*count);
            }
            Self::End(count) => {
                message.put_u8(6);
                message.put_u64_le(*count);
            }
        }
        message
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let mut reader = OPENING.read(message)?;
        let notice = match reader.u8()? {
            0 => Self::Call {
                session: reader.u64()?,
                offer: Offer::decode(&mut reader)?,
            },
            1 => Self::Accept(Offer::decode(&mut reader)?),
            2 => Self::Refuse(reader.error()?),
            3 => Self::Confirm,
            4 => Self::Goodbye(Some(reader.u64()?).filter(|&sent| sent != u64::MAX)),
            5 => Self::Progress(reader.u64()?),
            6 => Self::End(reader.u64()?),
            _ => return Err(unexpected()),
        };
        reader.0.is_empty().then_some(notice).ok_or_else(unexpected)
    }
}

impl Offer {
    /// Its terms, of which there must be `N`.
    pub(crate) fn terms<const N: usize>(&self) -> Result<[u64; N]> {
        self.terms[..].try_into().map_err(|_| unexpected())
    }

    /// Its RMA addresses, of which there must be `count`.
    pub(crate) fn rma_addresses(&self, count: usize) -> Result<&[RmaAddress]> {
        let is_right = self.rma_addresses.len() == count;
        is_right
            .then_some(&self.rma_addresses[..])
            .ok_or_else(unexpected)
    }

    fn encode(&self, message: &mut Vec<u8>) {
        message.put_u32_le(self.terms.len() as u32);
        self.terms.iter().for_each(|term| message.put_u64_le(*term));
        message.put_u32_le(self.rma_addresses.len() as u32);
        for rma_address in &self.rma_addresses {
            wire::put_bytes(message, rma_address.provider.as_bytes());
            wire::put_bytes(message, &rma_address.address.to_bytes());
            wire::put_bytes(message, &rma_address.region.to_bytes());
            message.put_u32_le(rma_address.immediate);
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        let terms = (0..reader.u32()?).map(|_| reader.u64());
        let terms = terms.collect::<Result<_>>()?;
        let rma_addresses = (0..reader.u32()?).map(|_| {
            Ok(RmaAddress {
                provider: String::from_utf8_lossy(reader.bytes()?).into_owned(),
                address: Address::from_bytes(reader.bytes()?).map_err(|_| unexpected())?,
                region: RemoteRegion::from_bytes(reader.bytes()?).map_err(|_| unexpected())?,
                immediate: reader.u32()? as u32,
            })
        });
        let rma_addresses = rma_addresses.collect::<Result<_>>()?;
        Ok(Self {
            terms,
            rma_addresses,
        })
    }
}

pub(crate) fn unexpected() -> Error {
    wire::malformed("the peer sent a message that the protocol does not have")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Access, ErrorKind};

    fn offer() -> Offer {
        Offer {
            terms: vec![7, u64::MAX],
            rma_addresses: vec![RmaAddress {
                provider: "shm".into(),
                address: "127.0.0.1:9".parse().unwrap(),
                region: RemoteRegion::new(1, 64, 8, Access::WRITE).unwrap(),
                immediate: 1 << 31,
            }],
        }
    }

    fn notices() -> [Notice; 8] {
        [
            Notice::Call {
                session: 3,
                offer: offer(),
            },
            Notice::Accept(offer()),
            Notice::Refuse(Error::new(ErrorKind::Unsupported, "no")),
            Notice::Confirm,
            Notice::Goodbye(Some(0)),
            Notice::Goodbye(None),
            Notice::Progress(4),
            Notice::End(5),
        ]
    }

    #[test]
    fn a_notice_is_read_whole_or_not_at_all() {
        for notice in notices() {
            let bytes = notice.encode();
            let decoded = Notice::decode(&bytes).unwrap();
            assert_eq!(format!("{decoded:?}"), format!("{notice:?}"));
            for len in 0..bytes.len() {
                let error = Notice::decode(&bytes[..len]).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidData);
            }
            assert!(Notice::decode(&[&bytes[..], &[0]].concat()).is_err());
        }
    }

    #[test]
    fn version_2_stays_readable_and_others_are_named() {
        let goodbye = Notice::decode(b"FA1S\x02\x04\x02\0\0\0\0\0\0\0").unwrap();
        assert!(matches!(goodbye, Notice::Goodbye(Some(2))));
        let error = Notice::decode(b"FA1S\x01\x03").unwrap_err();
        assert!(error.to_string().contains("version 1 of"), "{error}");
    }

    #[test]
    fn a_huge_count_is_refused() {
        assert!(Notice::decode(b"FA1S\x02\x01\xff\xff\xff\xff").is_err());
    }
}
