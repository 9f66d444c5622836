//! Reads, writes and atomics on a region of the server's, against the client's model of it.
//!
//! A write that was dropped may land at any time, or never. So those go only to the region's *fixed* part,
//! with the bytes that it holds anyway. Likewise one word counts exactly, and one takes the dropped sums.

use std::ops::{Range, RangeInclusive};

use anyhow::Result;
use fabric_async::{AtomicCall, AtomicOp, Peer, Region, RemoteAtomic, RemoteRegion};

use super::dice::Dice;
use super::payload::{Fault, compare, noise};
use crate::soak::plan::{Flow, Kind, Plan};
use crate::soak::{member, tally};

const CHANGING: Range<usize> = 0..128 << 10;
const FIXED: Range<usize> = CHANGING.end..2 * CHANGING.end;
const EXACT_WORD: usize = FIXED.end;
const LOOSE_WORD: usize = EXACT_WORD + 8;

pub(in crate::soak) struct Memory {
    kind: Kind,
    peer: Peer,
    region: RemoteRegion,
    model: Vec<u8>,
    /// `None` if the provider has no atomics.
    words: Option<Words>,
    dice: Dice,
}

struct Words {
    exact: (RemoteAtomic<u64>, u64),
    loose: (RemoteAtomic<u64>, RangeInclusive<u64>),
}

impl Memory {
    pub(in crate::soak) const LEN: usize = LOOSE_WORD + 8;

    /// The server's part.
    pub(in crate::soak) fn prepare(region: Region) -> Result<Region> {
        region.copy_from(0, noise(0, FIXED.end))?;
        region.copy_from(EXACT_WORD, &[0; 16])?;
        Ok(region)
    }

    pub(in crate::soak) fn new(flow: Flow, peer: Peer, region: RemoteRegion) -> Result<Self> {
        let words = Words {
            exact: (peer.atomic(region.slice(EXACT_WORD..)?), 0),
            loose: (peer.atomic(region.slice(LOOSE_WORD..)?), 0..=0),
        };
        let limit = peer.atomic_limit::<u64>(AtomicCall::Fetch(AtomicOp::Sum));
        Ok(Self {
            kind: flow.kind,
            peer,
            region,
            model: noise(0, FIXED.end).to_vec(),
            words: limit.map(|_| words),
            dice: Dice::new(flow.id),
        })
    }

    /// That many rounds, or fewer if the client is dismissed.
    pub(in crate::soak) async fn work(mut self, plan: &Plan, rounds: u64) -> Result<()> {
        for _ in 0..rounds {
            plan.step("a round", self.round()).await?;
            if member::is_dismissed() {
                break;
            }
            self.dice.pause(plan.pause).await;
        }
        Ok(())
    }

    async fn round(&mut self) -> Result<()> {
        let range = self.range_within(FIXED);
        let (bytes, to) = (
            self.model[range.clone()].to_vec(),
            self.region.slice(range)?,
        );
        self.dice
            .race(self.peer.write(bytes, to))
            .await
            .transpose()?;

        let range = self.range_within(CHANGING);
        let bytes = noise(self.dice.u64(..), range.len());
        self.model[range.clone()].copy_from_slice(bytes);
        (self
            .peer
            .write(bytes.to_vec(), self.region.slice(range.clone())?))
        .await?;

        for range in [range, self.range_within(0..FIXED.end)] {
            let (peer, from) = (&self.peer, self.region.slice(range.clone())?);
            let read = || peer.read(Vec::<u8>::with_capacity(from.len()), from);
            let found = self.dice.persist(read).await?;
            compare("a read", &found, &self.model[range])?;
            tally::checked(self.kind, found.len());
        }
        if let Some(words) = &mut self.words {
            words.add(self.kind, &mut self.dice).await?;
        }
        Ok(())
    }

    fn range_within(&mut self, part: Range<usize>) -> Range<usize> {
        let len = self.dice.size(1, part.len());
        let start = self.dice.usize(part.start..=part.end - len);
        start..start + len
    }
}

impl Words {
    async fn add(&mut self, kind: Kind, dice: &mut Dice) -> Result<()> {
        let check = |found: u64, expected: RangeInclusive<u64>| {
            if !expected.contains(&found) {
                let cause = format!("an atomic found {found}, not {expected:?}");
                return Err(Fault::Corrupt(cause));
            }
            tally::checked(kind, size_of::<u64>());
            tally::with(|tally| tally.atomics += 1);
            Ok(())
        };
        let ((word, value), step) = (&mut self.exact, dice.u64(1..1000));
        let found = match dice.bool() {
            true => word.fetch_add(step).await?,
            false => (word.compare_exchange(*value, *value + step).await?).unwrap_or_else(|v| v),
        };
        check(found, *value..=*value)?;
        *value += step;

        let (word, bounds) = &mut self.loose;
        let mut least = *bounds.start();
        if let Some(found) = dice.race(word.fetch_add(1)).await.transpose()? {
            check(found, bounds.clone())?;
            least = found + 1;
        }
        *bounds = least..=bounds.end() + 1;
        Ok(())
    }
}
