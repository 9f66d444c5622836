//! Who sends what to whom in a collective, with no I/O.
//!
//! Every collective opens with the same exchange, by recursive doubling, whose messages name the call.
//! So ranks that disagree find out rather than wait for each other, and none gets far ahead. Small
//! data goes along with it. Medium data takes a second such exchange, and large data a ring.

use std::ops::Range;

use super::call::{Call, Kind};
use super::reduction::Combine;

/// The most data that ever goes with the opening exchange. rxm sends that much without a handshake.
pub(super) const SMALL: usize = 8 * 1024;
/// The most data in any message. It stays in a core's cache between being copied and being sent.
pub(super) const SEGMENT: usize = 256 * 1024;

/// One rank's steps. They follow from the call, the rank and the size alone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    pub(super) call: Call,
    rank: usize,
    size: usize,
    /// The most data that goes with the opening exchange.
    small: usize,
}

/// A send and a receive that run together. A message is received in the step of the same number.
#[derive(Clone, Debug, Default)]
pub(super) struct Step {
    pub(super) send: Option<Leg>,
    pub(super) receive: Option<(Leg, Merge)>,
    pub(super) names_call: bool,
}

/// The other rank, and the part of the data that moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Leg {
    pub(super) rank: usize,
    pub(super) range: Range<usize>,
}

/// What becomes of received data. Both ranks of a pair combine in the same order, so that they get
/// the same bits.
#[derive(Clone, Copy, Debug)]
pub(super) enum Merge {
    Replace,
    OursFirst,
    TheirsFirst,
}

impl Schedule {
    pub(super) fn new(call: Call, rank: usize, size: usize, small: usize) -> Self {
        Self {
            call,
            rank,
            size,
            small,
        }
    }

    /// The step with this number, or `None` after the last.
    pub(super) fn step(&self, number: usize) -> Option<Step> {
        if self.size == 1 {
            return None;
        }
        let (len, exchange) = (self.data_len(), self.rounds() + 2);
        match number.checked_sub(exchange) {
            None => Some(Step {
                names_call: true,
                ..self.doubling(number, len <= self.small)
            }),
            Some(_) if len <= self.small => None,
            Some(number) if len <= SEGMENT => {
                (number < exchange).then(|| self.doubling(number, true))
            }
            Some(number) => self.ring(number),
        }
    }

    fn data_len(&self) -> usize {
        match self.call.kind {
            Kind::AllGather { .. } => self.call.len * self.size,
            _ => self.call.len,
        }
    }

    fn rounds(&self) -> usize {
        self.size.ilog2() as usize
    }

    /// Doubling needs a power of two. So the first ranks pair up to share a seat: the odd one hands its
    /// data to the even one in the first step, and gets the result in the last.
    fn doubling(&self, number: usize, has_data: bool) -> Step {
        let (rank, pairs) = (self.rank, self.size - (1 << self.rounds()));
        let (is_paired, is_odd) = (rank < 2 * pairs, rank % 2 == 1);
        let leg = |other: usize, known: Range<usize>| Leg {
            rank: other,
            range: if has_data {
                self.part_from(known)
            } else {
                0..0
            },
        };
        let merge = |other: usize| match self.call.kind {
            Kind::AllReduce { .. } if other < rank => Merge::TheirsFirst,
            Kind::AllReduce { .. } => Merge::OursFirst,
            _ => Merge::Replace,
        };
        let mut step = Step::default();
        let (is_first, is_last) = (number == 0, number > self.rounds());
        match (is_paired, is_odd) {
            (true, true) if is_first => step.send = Some(leg(rank - 1, rank..rank + 1)),
            (true, false) if is_first => {
                step.receive = Some((leg(rank + 1, rank + 1..rank + 2), merge(rank + 1)));
            }
            (true, false) if is_last => step.send = Some(leg(rank + 1, 0..self.size)),
            (true, true) if is_last => {
                step.receive = Some((leg(rank - 1, 0..self.size), Merge::Replace));
            }
            (true, true) => {}
            _ if is_first || is_last => {}
            _ => {
                let seat = if is_paired { rank / 2 } else { rank - pairs };
                let span = 1 << (number - 1);
                let rank_at = |seat: usize| seat + seat.min(pairs);
                let known_at =
                    |seat: usize| rank_at(seat & !(span - 1))..rank_at((seat | (span - 1)) + 1);
                let other = rank_at(seat ^ span);
                step.send = Some(leg(other, known_at(seat)));
                step.receive = Some((leg(other, known_at(seat ^ span)), merge(other)));
            }
        }
        step
    }

    /// The part of the data to which these ranks contribute.
    fn part_from(&self, ranks: Range<usize>) -> Range<usize> {
        let len = self.call.len;
        match self.call.kind {
            Kind::AllGather { .. } => ranks.start * len..ranks.end * len,
            Kind::Broadcast { root, .. } if !ranks.contains(&root) => 0..0,
            _ => 0..len,
        }
    }

    /// Every rank sends in every step, if only nothing, so that none outruns a slow one.
    fn ring(&self, number: usize) -> Option<Step> {
        let (next, previous) = (
            (self.rank + 1) % self.size,
            (self.rank + self.size - 1) % self.size,
        );
        let leg = |rank, range| Leg { rank, range };
        let (sent, _) = self.sent_in_ring(self.rank, number)?;
        let (received, merge) = self.sent_in_ring(previous, number)?;
        Some(Step {
            send: Some(leg(next, sent)),
            receive: Some((leg(previous, received), merge)),
            names_call: false,
        })
    }

    fn sent_in_ring(&self, rank: usize, number: usize) -> Option<(Range<usize>, Merge)> {
        let (size, len, hops) = (self.size, self.call.len, self.size - 1);
        let behind = |hop: usize| (rank + size - hop % size) % size;
        let piece = |index: usize, piece_len: usize| {
            len.min(index * piece_len)..len.min((index + 1) * piece_len)
        };
        let segments = len.div_ceil(SEGMENT);
        match self.call.kind {
            Kind::Barrier | Kind::BadBroadcast { .. } => None,
            // Segments follow each other from the root to the rank before it.
            Kind::Broadcast { root, .. } => (number < segments + hops - 1).then(|| {
                let distance = behind(root);
                let segment = number.checked_sub(distance).filter(|_| distance < hops);
                (
                    segment.map_or(0..0, |index| piece(index, SEGMENT)),
                    Merge::Replace,
                )
            }),
            // In each lap, one segment of every rank's goes all the way round.
            Kind::AllGather { .. } => (number < segments * hops).then(|| {
                let (start, part) = (behind(number % hops) * len, piece(number / hops, SEGMENT));
                (start + part.start..start + part.end, Merge::Replace)
            }),
            // Each rank starts a piece, which goes round once to be combined and again to be copied.
            Kind::AllReduce { width, .. } => {
                let (laps, width) = (segments.div_ceil(size), usize::from(width));
                let piece_len = (len / width).div_ceil(laps * size) * width;
                let (lap, hop) = (number / (2 * hops), number % (2 * hops));
                let merge = if hop < hops {
                    Merge::OursFirst
                } else {
                    Merge::Replace
                };
                (lap < laps).then(|| (piece(lap * size + behind(hop), piece_len), merge))
            }
        }
    }
}

impl Merge {
    /// The slices are equally long. `theirs` may be overwritten.
    #[inline]
    pub(super) fn apply(self, combine: Combine, ours: &mut [u8], theirs: &mut [u8]) {
        match self {
            Self::Replace => ours.copy_from_slice(theirs),
            Self::OursFirst => combine(ours, theirs),
            Self::TheirsFirst => {
                combine(theirs, ours);
                ours.copy_from_slice(theirs);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Reduction;
    use crate::job::collective::element::Element;

    /// Runs every rank's schedule in step, and gives the number of steps.
    fn simulate(call: Call, data: &mut [Vec<u8>]) -> usize {
        let (size, combine) = (data.len(), Reduction::Sum.combine::<u64>());
        for number in 0.. {
            let step_of = |rank| Schedule::new(call, rank, size, SMALL).step(number);
            let steps: Vec<_> = (0..size).filter_map(step_of).collect();
            if steps.is_empty() {
                return number;
            }
            assert_eq!(steps.len(), size, "ranks must end together");
            let message = |(step, data): (&Step, &Vec<u8>)| {
                let leg = step.send.clone()?;
                assert!(leg.range.len() <= if step.names_call { SMALL } else { SEGMENT });
                Some((leg.rank, data[leg.range].to_vec()))
            };
            let mut sent: Vec<_> = steps.iter().zip(&*data).map(message).collect();
            for (rank, step) in steps.into_iter().enumerate() {
                if let Some((leg, merge)) = step.receive {
                    let (to, mut message) = sent[leg.rank].take().expect("it was sent");
                    assert_eq!((to, message.len()), (rank, leg.range.len()));
                    merge.apply(combine, &mut data[rank][leg.range], &mut message);
                }
            }
            assert!(sent.iter().all(Option::is_none), "a message had no receive");
        }
        unreachable!()
    }

    /// The size of a group, and a number of words for each rank to have.
    fn shapes() -> impl Iterator<Item = (usize, usize)> {
        let small = (1..=40).flat_map(|size| [0, 1, SMALL / 8 + 1].map(|words| (size, words)));
        let large = [SEGMENT / 8 + 1, SEGMENT / 2 + 3];
        small.chain(
            [2, 3, 5]
                .into_iter()
                .flat_map(move |size| large.map(|words| (size, words))),
        )
    }

    fn words_of(rank: usize, count: usize) -> Vec<u8> {
        let words = Vec::from_iter((1..=count as u64).map(|at| at << rank));
        bytemuck::cast_slice(&words).to_vec()
    }

    #[test]
    fn all_reduce_counts_every_rank_once() {
        for (size, count) in shapes() {
            let (kind, len) = (Kind::all_reduce::<u64>(Reduction::Sum), 8 * count);
            let mut data = Vec::from_iter((0..size).map(|rank| words_of(rank, count)));
            simulate(Call { kind, len }, &mut data);
            let sums = Vec::from_iter((1..=count as u64).map(|at| at * ((1 << size) - 1)));
            let sums: &[u8] = bytemuck::cast_slice(&sums);
            assert!(data.iter().all(|data| data == sums), "{size} {count}");
        }
    }

    #[test]
    fn broadcast_reaches_every_rank_from_any_root() {
        for (size, count) in shapes() {
            let original = words_of(0, count);
            for root in 0..size {
                let element = Element::of::<u64>();
                let (kind, len) = (Kind::Broadcast { root, element }, original.len());
                let mut data = vec![vec![0; len]; size];
                data[root] = original.clone();
                simulate(Call { kind, len }, &mut data);
                assert!(
                    data.iter().all(|data| *data == original),
                    "{size} {count} {root}"
                );
            }
        }
    }

    #[test]
    fn all_gather_puts_every_rank_in_its_place() {
        for (size, count) in shapes() {
            let element = Element::of::<u64>();
            let (kind, len) = (Kind::AllGather { element }, 8 * count);
            let all = Vec::from_iter((0..size).map(|rank| words_of(rank, count))).concat();
            let mut data = vec![vec![0; size * len]; size];
            for (rank, data) in data.iter_mut().enumerate() {
                data[rank * len..][..len].copy_from_slice(&all[rank * len..][..len]);
            }
            simulate(Call { kind, len }, &mut data);
            assert!(data.iter().all(|data| *data == all), "{size} {count}");
        }
    }

    #[test]
    fn small_data_takes_logarithmic_steps() {
        let (kind, len) = (Kind::all_reduce::<u64>(Reduction::Sum), 8);
        assert_eq!(
            simulate(Call { kind, len }, &mut vec![vec![0; len]; 1025]),
            10 + 2
        );
    }
}
