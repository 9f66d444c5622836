//! The state machine of a lease, with no clock and no I/O.
//!
//! A *transfer* claims a part of the lease, and moves it in *chunks*. A chunk is *open* from its admission until there
//! is proof that it touches nothing more. It has then either landed, or may come again on another rail.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::part::Part;
use super::{broke_protocol, invalid};
use crate::{Error, Result};

pub(super) struct Ledger {
    page_size: usize,
    pages: u32,
    /// For each layer, the bytes that have yet to land.
    missing: Vec<usize>,
    all_missing: usize,
    /// By layer and first page, the ends of the runs of pages that are claimed.
    claimed: BTreeMap<(u32, u32), u32>,
    claims: HashMap<u64, Claim>,
    open: usize,
    failure: Option<Error>,
}

struct Claim {
    part: Part,
    /// By their starts, the ends of the ranges that have landed. Neighbours are joined.
    landed: BTreeMap<usize, usize>,
    open: Vec<Range<usize>>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Admission {
    /// The chunk is now open, and nothing else touches its bytes.
    Open,
    /// It has landed before, and its reply was lost.
    Landed,
    /// An earlier attempt at it is still open.
    Busy,
}

impl Ledger {
    pub(super) fn new(page_size: usize, layers: u32, pages: u32) -> Self {
        let layer_len = pages as usize * page_size;
        Self {
            page_size,
            pages,
            missing: vec![layer_len; layers as usize],
            all_missing: layer_len * layers as usize,
            claimed: BTreeMap::new(),
            claims: HashMap::new(),
            open: 0,
            failure: None,
        }
    }

    /// Gives `part` to a transfer, unless that has it already. A refusal changes nothing.
    pub(super) fn claim(&mut self, transfer: u64, part: Part) -> Result<()> {
        if let Some(claim) = self.claims.get(&transfer) {
            return (claim.part == part)
                .then_some(())
                .ok_or_else(|| broke_protocol("a transfer changed its part"));
        }
        self.check()?;
        let (layers, pages) = (part.layer_range(), part.page_range());
        if layers.is_empty()
            || pages.is_empty()
            || layers.end as usize > self.missing.len()
            || pages.end > self.pages
        {
            let own = self.missing.len();
            return Err(invalid(format!(
                "layers {layers:?} of pages {pages:?} are outside the lease's {own} layers of {} pages",
                self.pages
            )));
        }
        let is_taken = |&layer: &u32| {
            let last = self
                .claimed
                .range((layer, 0)..(layer, pages.end))
                .next_back();
            last.is_some_and(|(_, &end)| end > pages.start)
        };
        if let Some(layer) = layers.clone().find(is_taken) {
            return Err(invalid(format!(
                "the lease was used twice, in layer {layer} of pages {pages:?}"
            )));
        }
        self.claimed
            .extend(layers.map(|layer| ((layer, pages.start), pages.end)));
        self.claims.insert(
            transfer,
            Claim {
                part,
                landed: BTreeMap::new(),
                open: Vec::new(),
            },
        );
        Ok(())
    }

    /// `bytes` counts within `part`.
    pub(super) fn admit(
        &mut self,
        transfer: u64,
        part: Part,
        bytes: Range<usize>,
    ) -> Result<Admission> {
        self.claim(transfer, part)?;
        let claim = self.claims.get_mut(&transfer).expect("it was just claimed");
        let overlap = claim
            .landed
            .range(..bytes.end)
            .next_back()
            .filter(|(_, end)| **end > bytes.start);
        match overlap {
            _ if bytes.is_empty() || bytes.end > part.byte_len(self.page_size) => {
                return Err(broke_protocol("a chunk lies outside its transfer"));
            }
            Some((&start, &end)) if start <= bytes.start && bytes.end <= end => {
                return Ok(Admission::Landed);
            }
            Some(_) => return Err(broke_protocol("two chunks overlap")),
            None => self.failure.clone().map_or(Ok(()), Err)?,
        }
        if (claim.open.iter()).any(|open| open.start < bytes.end && bytes.start < open.end) {
            return Ok(Admission::Busy);
        }
        claim.open.push(bytes);
        self.open += 1;
        Ok(Admission::Open)
    }

    /// An open chunk touches nothing more.
    pub(super) fn close(&mut self, transfer: u64, bytes: Range<usize>, has_landed: bool) {
        let claim = self
            .claims
            .get_mut(&transfer)
            .expect("the chunk was admitted");
        claim.open.retain(|open| *open != bytes);
        self.open -= 1;
        if !has_landed {
            return;
        }
        let end = claim.landed.remove(&bytes.end).unwrap_or(bytes.end);
        match claim.landed.range_mut(..bytes.start).next_back() {
            Some((_, last)) if *last == bytes.start => *last = end,
            _ => _ = claim.landed.insert(bytes.start, end),
        }
        let layer_len = claim.part.pages as usize * self.page_size;
        for layer in bytes.start / layer_len..bytes.end.div_ceil(layer_len) {
            let landed =
                bytes.end.min((layer + 1) * layer_len) - bytes.start.max(layer * layer_len);
            self.missing[claim.part.first_layer as usize + layer] -= landed;
        }
        self.all_missing -= bytes.len();
    }

    /// Admits nothing more. It says whether that cut the lease short.
    pub(super) fn stop(&mut self, error: Error) -> bool {
        let is_news = self.all_missing > 0 && self.failure.is_none();
        self.failure.get_or_insert(error);
        is_news
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// `None` while bytes of that layer, or of any, can still come. After `Ok`, nothing touches those bytes again.
    pub(super) fn outcome(&self, layer: Option<usize>) -> Option<Result<()>> {
        match layer.map_or(self.all_missing, |layer| self.missing[layer]) {
            0 if self.pages == 0 => Some(self.check()),
            0 => Some(Ok(())),
            _ => self.failure.clone().map(Err),
        }
    }

    /// Whether nothing can touch the pages any more.
    pub(super) fn is_settled(&self) -> bool {
        self.open == 0 && self.outcome(None).is_some()
    }

    pub(super) fn has_claim(&self, transfer: u64) -> bool {
        self.claims.contains_key(&transfer)
    }

    pub(super) fn missing(&self) -> usize {
        self.all_missing
    }

    /// The transfers that have landed whole.
    pub(super) fn finished(&self) -> impl Iterator<Item = u64> {
        let is_whole =
            |claim: &Claim| claim.landed.get(&0) == Some(&claim.part.byte_len(self.page_size));
        (self.claims.iter())
            .filter_map(move |(&transfer, claim)| is_whole(claim).then_some(transfer))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::transfer::cancelled;

    const PAGE: usize = 2;
    const LAYERS: u32 = 2;
    const PAGES: u32 = 3;

    #[derive(Clone, Debug)]
    enum Step {
        /// A transfer, the start and the length of a chunk.
        Admit(usize, usize, usize),
        /// One of the open chunks, and whether it has landed.
        Close(usize, bool),
        Stop,
    }

    #[derive(Clone, Copy, PartialEq)]
    enum Byte {
        Empty,
        Open,
        Landed,
    }

    fn part() -> impl Strategy<Value = Part> {
        let any = (0..LAYERS, 1..=LAYERS, 0..PAGES, 1..=PAGES).prop_map(
            |(first_layer, layers, first_page, pages)| Part {
                first_layer,
                layers,
                first_page,
                pages,
            },
        );
        prop_oneof![
            any,
            Just(Part::whole(LAYERS, PAGES)),
            Just(Part::whole(1, PAGES))
        ]
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            60 => (0..4usize, 0..12usize, 0..5usize).prop_map(|(transfer, start, len)| Step::Admit(transfer, start, len)),
            40 => (any::<usize>(), prop::bool::weighted(0.8)).prop_map(|(which, landed)| Step::Close(which, landed)),
            1 => Just(Step::Stop),
        ]
    }

    /// The layer and the offset in it of each byte of a part, in order.
    fn places(part: Part) -> Vec<(usize, usize)> {
        let offsets = part.first_page as usize * PAGE..part.page_range().end as usize * PAGE;
        let layer = |layer| offsets.clone().map(move |offset| (layer as usize, offset));
        part.layer_range().flat_map(layer).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        /// The model knows each byte's state and its transfer.
        #[test]
        fn follows_a_model_of_single_bytes(parts in [part(), part(), part(), part()], steps in prop::collection::vec(step(), 0..200)) {
            let mut ledger = Ledger::new(PAGE, LAYERS, PAGES);
            let mut bytes = [[Byte::Empty; PAGE * PAGES as usize]; LAYERS as usize];
            let (mut owners, mut open, mut is_stopped) = (HashMap::new(), Vec::new(), false);
            for step in steps {
                match step {
                    Step::Admit(transfer, start, len) => {
                        let (all, range) = (places(parts[transfer]), start..start + len);
                        let is_free = |place: &(usize, usize)| {
                            bytes.get(place.0).is_some_and(|layer| place.1 < layer.len()) && !owners.contains_key(place)
                        };
                        if !is_stopped && all.iter().all(is_free) {
                            owners.extend(all.iter().map(|&place| (place, transfer)));
                        }
                        let chunk = all.get(range.clone()).filter(|_| len > 0 && owners.get(&all[0]) == Some(&transfer));
                        let expected = chunk.and_then(|chunk| {
                            let count = |state| chunk.iter().filter(|&&(layer, at)| bytes[layer][at] == state).count();
                            match (count(Byte::Landed), count(Byte::Open)) {
                                (landed, _) if landed == len => Some(Admission::Landed),
                                (0, 0) if !is_stopped => Some(Admission::Open),
                                (0, _) if !is_stopped => Some(Admission::Busy),
                                _ => None,
                            }
                        });
                        prop_assert_eq!(&ledger.admit(transfer as u64, parts[transfer], range.clone()).ok(), &expected);
                        if expected == Some(Admission::Open) {
                            all[range.clone()].iter().for_each(|&(layer, at)| bytes[layer][at] = Byte::Open);
                            open.push((transfer, range));
                        }
                    }
                    Step::Close(which, has_landed) if !open.is_empty() => {
                        let (transfer, range) = open.swap_remove(which % open.len());
                        ledger.close(transfer as u64, range.clone(), has_landed);
                        let state = if has_landed { Byte::Landed } else { Byte::Empty };
                        places(parts[transfer])[range].iter().for_each(|&(layer, at)| bytes[layer][at] = state);
                    }
                    Step::Close(..) => {}
                    Step::Stop => (_, is_stopped) = (ledger.stop(cancelled("stopped")), true),
                }
                let missing = |bytes: &[Byte]| bytes.iter().filter(|&&byte| byte != Byte::Landed).count();
                for (layer, bytes) in bytes.iter().enumerate() {
                    let expected = (missing(bytes) == 0).then_some(true).or(is_stopped.then_some(false));
                    prop_assert_eq!(ledger.outcome(Some(layer)).map(|outcome| outcome.is_ok()), expected);
                }
                prop_assert_eq!(ledger.missing(), missing(bytes.as_flattened()));
                prop_assert_eq!(ledger.is_settled(), open.is_empty() && (is_stopped || ledger.missing() == 0));
            }
        }
    }
}
