//! Numbered payloads whose every byte the receiver can work out, and the check of them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::{error, fmt};

use bytes::{Buf, BufMut};

pub(super) const HEADER_LEN: usize = 32;
pub(super) const LARGEST: usize = 1 << 20;

/// Wrong data, which is a failure even if the peer has died.
#[derive(Debug, PartialEq)]
pub(crate) enum DataError {
    Lost(u32),
    /// It came again, or after a later one.
    Repeated(u32),
    Corrupt(String),
}

/// What follows a payload.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub(super) enum Then {
    More,
    EndOfRound,
    EndOfFlow,
}

/// On the wire it ends with its own hash, which also chooses the bytes that follow.
#[derive(Hash)]
pub(super) struct Header {
    pub(super) flow: u64,
    /// From 1.
    number: u32,
    /// The last earlier payload whose send was not dropped. Those after it may be missing.
    last_confirmed: u32,
    pub(super) len: usize,
    then: Then,
}

/// Makes one direction's payloads.
pub(super) struct Generator {
    flow: u64,
    number: u32,
    last_confirmed: u32,
}

/// Checks one direction's payloads.
pub(super) struct Checker {
    flow: u64,
    pub(super) last_seen: u32,
}

/// Bytes that depend on `key`. Copying and comparing them is quick in any build.
pub(super) fn pattern(key: u64, len: usize) -> &'static [u8] {
    static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut pattern = vec![0; 2 * LARGEST];
        fastrand::Rng::with_seed(0).fill(&mut pattern);
        pattern
    });
    &PATTERN[key as usize % LARGEST..][..len]
}

pub(super) fn compare(what: &str, found: &[u8], expected: &[u8]) -> Result<(), DataError> {
    if found == expected {
        return Ok(());
    }
    let same = (found.iter().zip(expected)).take_while(|(found, expected)| found == expected);
    let (same, found, expected) = (same.count(), found.len(), expected.len());
    Err(DataError::Corrupt(format!(
        "{what} has {found} bytes of {expected}, and differs from byte {same} on"
    )))
}

impl Header {
    pub(super) fn read(mut bytes: &[u8]) -> Result<Self, DataError> {
        let corrupt = || DataError::Corrupt("a header is damaged".into());
        if bytes.len() < HEADER_LEN {
            return Err(corrupt());
        }
        let header = Self {
            flow: bytes.get_u64_le(),
            number: bytes.get_u32_le(),
            last_confirmed: bytes.get_u32_le(),
            len: bytes.get_u32_le() as usize,
            then: *[Then::More, Then::EndOfRound, Then::EndOfFlow]
                .get(bytes.get_u32_le() as usize)
                .ok_or_else(corrupt)?,
        };
        let is_whole = bytes.get_u64_le() == header.key();
        is_whole.then_some(header).ok_or_else(corrupt)
    }

    fn key(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }

    fn body(&self) -> &'static [u8] {
        pattern(self.key(), self.len - HEADER_LEN)
    }
}

impl Generator {
    pub(super) fn new(flow: u64) -> Self {
        Self {
            flow,
            number: 0,
            last_confirmed: 0,
        }
    }

    pub(super) fn write(&mut self, len: usize, then: Then) -> Vec<u8> {
        self.number += 1;
        let header = Header {
            flow: self.flow,
            number: self.number,
            last_confirmed: self.last_confirmed,
            len,
            then,
        };
        let mut bytes = Vec::with_capacity(len);
        bytes.put_u64_le(header.flow);
        for field in [
            header.number,
            header.last_confirmed,
            len as u32,
            then as u32,
        ] {
            bytes.put_u32_le(field);
        }
        bytes.put_u64_le(header.key());
        bytes.put_slice(header.body());
        bytes
    }

    /// The last payload's send has succeeded, so it must arrive.
    pub(super) fn confirm(&mut self) {
        self.last_confirmed = self.number;
    }
}

impl Checker {
    pub(super) fn new(flow: u64) -> Self {
        Self { flow, last_seen: 0 }
    }

    pub(super) fn check(&mut self, bytes: &[u8]) -> Result<Then, DataError> {
        let header = Header::read(bytes)?;
        if header.flow != self.flow {
            let cause = format!("a payload belongs to flow {:016x}", header.flow);
            return Err(DataError::Corrupt(cause));
        }
        compare("a payload's body", &bytes[HEADER_LEN..], header.body())?;
        if header.number <= self.last_seen {
            return Err(DataError::Repeated(header.number));
        }
        if header.last_confirmed > self.last_seen {
            return Err(DataError::Lost(header.last_confirmed));
        }
        self.last_seen = header.number;
        Ok(header.then)
    }
}

impl fmt::Display for DataError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lost(number) => write!(f, "payload {number} was lost or overtaken"),
            Self::Repeated(number) => write!(f, "payload {number} came again or late"),
            Self::Corrupt(cause) => write!(f, "corrupt: {cause}"),
        }
    }
}

impl error::Error for DataError {}

#[cfg(test)]
mod tests {
    use super::*;

    /// Delivers some of five payloads, of which the third's send was dropped.
    fn deliver(numbers: &[usize]) -> Result<(), DataError> {
        let mut generator = Generator::new(7);
        let payloads = [true, true, false, true, true].map(|is_confirmed| {
            let payload = generator.write(100, Then::More);
            if is_confirmed {
                generator.confirm();
            }
            payload
        });
        let mut checker = Checker::new(7);
        (numbers.iter()).try_for_each(|number| checker.check(&payloads[number - 1]).map(drop))
    }

    #[test]
    fn only_a_payload_whose_send_was_dropped_may_be_missing() {
        assert_eq!(deliver(&[1, 2, 3, 4, 5]), Ok(()));
        assert_eq!(deliver(&[1, 2, 4, 5]), Ok(()));
        assert_eq!(deliver(&[2]), Err(DataError::Lost(1)));
        assert_eq!(deliver(&[1, 3]), Err(DataError::Lost(2)));
        assert_eq!(deliver(&[1, 4]), Err(DataError::Lost(2)));
        assert_eq!(deliver(&[1, 2, 3, 5]), Err(DataError::Lost(4)));
    }

    #[test]
    fn a_repeated_or_reordered_payload_is_caught() {
        assert_eq!(deliver(&[1, 1]), Err(DataError::Repeated(1)));
        assert_eq!(deliver(&[1, 2, 3, 4, 2]), Err(DataError::Repeated(2)));
        assert_eq!(deliver(&[1, 2, 4, 3]), Err(DataError::Repeated(3)));
        assert_eq!(deliver(&[1, 2, 5, 4]), Err(DataError::Lost(4)));
    }

    #[test]
    fn any_changed_bit_or_length_is_caught() {
        let is_corrupt =
            |bytes: &[u8]| matches!(Checker::new(7).check(bytes), Err(DataError::Corrupt(_)));
        for len in [HEADER_LEN, 100] {
            let payload = Generator::new(7).write(len, Then::EndOfRound);
            assert_eq!(Checker::new(7).check(&payload), Ok(Then::EndOfRound));
            for bit in 0..8 * len {
                let mut changed = payload.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                assert!(is_corrupt(&changed), "bit {bit}");
                assert!(is_corrupt(&payload[..bit / 8]), "cut to {}", bit / 8);
            }
            assert!(is_corrupt(&[&payload[..], &[0]].concat()));
            assert!(is_corrupt(&Generator::new(8).write(len, Then::More)));
        }
    }

    #[test]
    fn the_body_of_an_earlier_payload_is_caught() {
        let mut generator = Generator::new(7);
        let [stale, mut fresh] = [(); 2].map(|()| generator.write(LARGEST, Then::More));
        fresh[LARGEST / 2..].copy_from_slice(&stale[LARGEST / 2..]);
        let outcome = Checker::new(7).check(&fresh);
        assert!(matches!(outcome, Err(DataError::Corrupt(_))), "{outcome:?}");
    }
}
