//! Reads, writes and atomics on a region of the server's, against the client's model of it.
//!
//! A write that was dropped may land at any time, or never. So those go only to the region's *fixed* part,
//! with the bytes that it holds anyway. Likewise one word counts exactly, and one takes the dropped sums.

use std::ops::{Range, RangeInclusive};

use anyhow::Result;
use fabric_async::{AtomicCall, AtomicOp, Peer, Region, RemoteAtomic, RemoteRegion};

use super::payload::{DataError, compare, pattern};
use super::random::Random;
use crate::config::{Config, Flow, Kind};
use crate::{counters, worker};

const CHANGING: Range<usize> = 0..128 << 10;
const FIXED: Range<usize> = CHANGING.end..2 * CHANGING.end;
const EXACT_WORD: usize = FIXED.end;
const LOOSE_WORD: usize = EXACT_WORD + 8;

pub(crate) struct MemoryFlow {
    kind: Kind,
    peer: Peer,
    region: RemoteRegion,
    model: Vec<u8>,
    /// `None` if the provider has no atomics.
    words: Option<Words>,
    random: Random,
}

struct Words {
    exact: (RemoteAtomic<u64>, u64),
    loose: (RemoteAtomic<u64>, RangeInclusive<u64>),
}

impl MemoryFlow {
    pub(crate) const LEN: usize = LOOSE_WORD + 8;

    /// Fills the server's region with what the client's model starts from.
    pub(crate) fn prepare(region: Region) -> Result<Region> {
        region.copy_from(0, pattern(0, FIXED.end))?;
        region.copy_from(EXACT_WORD, &[0; 16])?;
        Ok(region)
    }

    pub(crate) fn new(flow: Flow, peer: Peer, region: RemoteRegion) -> Result<Self> {
        let words = Words {
            exact: (peer.atomic(region.slice(EXACT_WORD..)?), 0),
            loose: (peer.atomic(region.slice(LOOSE_WORD..)?), 0..=0),
        };
        let limit = peer.atomic_limit::<u64>(AtomicCall::Fetch(AtomicOp::Sum));
        Ok(Self {
            kind: flow.kind,
            peer,
            region,
            model: pattern(0, FIXED.end).to_vec(),
            words: limit.map(|_| words),
            random: Random::new(flow.id),
        })
    }

    /// That many rounds, or fewer if the client is told to stop.
    pub(crate) async fn run(mut self, config: &Config, rounds: u64) -> Result<()> {
        for _ in 0..rounds {
            config.with_timeout("a round", self.round()).await?;
            if worker::is_stopping() {
                break;
            }
            self.random.pause(config.pause).await;
        }
        Ok(())
    }

    async fn round(&mut self) -> Result<()> {
        let range = self.range_within(FIXED);
        let (bytes, to) = (
            self.model[range.clone()].to_vec(),
            self.region.slice(range)?,
        );
        self.random
            .maybe_cancel(self.peer.write(bytes, to))
            .await
            .transpose()?;

        let range = self.range_within(CHANGING);
        let bytes = pattern(self.random.u64(..), range.len());
        self.model[range.clone()].copy_from_slice(bytes);
        (self
            .peer
            .write(bytes.to_vec(), self.region.slice(range.clone())?))
        .await?;

        for range in [range, self.range_within(0..FIXED.end)] {
            let (peer, from) = (&self.peer, self.region.slice(range.clone())?);
            let read = || peer.read(Vec::<u8>::with_capacity(from.len()), from);
            let found = self.random.retry_cancelled(read).await?;
            compare("a read", &found, &self.model[range])?;
            counters::checked(self.kind, found.len());
        }
        if let Some(words) = &mut self.words {
            words.add(self.kind, &mut self.random).await?;
        }
        Ok(())
    }

    fn range_within(&mut self, part: Range<usize>) -> Range<usize> {
        let len = self.random.size(1, part.len());
        let start = self.random.usize(part.start..=part.end - len);
        start..start + len
    }
}

impl Words {
    async fn add(&mut self, kind: Kind, random: &mut Random) -> Result<()> {
        let check = |found: u64, expected: RangeInclusive<u64>| {
            if !expected.contains(&found) {
                let cause = format!("an atomic found {found}, not {expected:?}");
                return Err(DataError::Corrupt(cause));
            }
            counters::checked(kind, size_of::<u64>());
            counters::with(|counters| counters.atomics += 1);
            Ok(())
        };
        let ((word, value), step) = (&mut self.exact, random.u64(1..1000));
        let found = match random.bool() {
            true => word.fetch_add(step).await?,
            false => (word.compare_exchange(*value, *value + step).await?).unwrap_or_else(|v| v),
        };
        check(found, *value..=*value)?;
        *value += step;

        let (word, bounds) = &mut self.loose;
        let mut least = *bounds.start();
        if let Some(found) = random.maybe_cancel(word.fetch_add(1)).await.transpose()? {
            check(found, bounds.clone())?;
            least = found + 1;
        }
        *bounds = least..=bounds.end() + 1;
        Ok(())
    }
}
