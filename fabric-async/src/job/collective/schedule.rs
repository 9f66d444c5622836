//! Who sends what to whom in one exchange of a collective, with no I/O.

use std::ops::Range;
use std::sync::Arc;

use super::reduction::Combine;

/// The most data that ever goes with the opening exchange. rxm sends that much without a handshake.
pub(super) const SMALL: usize = 8 * 1024;
/// The most data in any message. It stays in a core's cache between being copied and being sent.
pub(super) const SEGMENT: usize = 256 * 1024;

/// One rank's steps. Every rank of the exchange has the same number of them.
#[derive(Clone, Debug)]
pub(super) struct Schedule {
    pub(super) algorithm: Algorithm,
    /// This rank's place among those of the exchange, and their number.
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Their ranks in the group, unless they are all of it.
    pub(super) members: Option<Arc<[usize]>>,
}

#[derive(Clone, Debug)]
pub(super) enum Algorithm {
    /// Recursive doubling, which takes the fewest steps.
    Doubling(Shape),
    /// A ring in segments, which moves the fewest bytes.
    Ring(Shape),
    /// Segments pass from `first` through every rank in turn, and each combines its own with them.
    Chain {
        first: usize,
        len: usize,
        width: usize,
    },
    /// Every rank sends straight to every other. The lists go by rank, and no range on any rank exceeds `longest`.
    Pairwise {
        sent: Vec<Range<usize>>,
        received: Vec<Range<usize>>,
        longest: usize,
        /// With this size of an element, what comes is combined with what is there.
        combines: Option<usize>,
    },
}

/// What becomes of the start of the data.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    Nothing,
    Broadcast {
        root: usize,
        len: usize,
    },
    /// Each rank has `len` bytes in its place.
    AllGather {
        len: usize,
    },
    AllReduce {
        len: usize,
        width: usize,
    },
}

/// A send and a receive that run together. A message is received in the step of the same number.
#[derive(Clone, Debug, Default)]
pub(super) struct Step {
    pub(super) send: Option<Leg>,
    pub(super) receive: Option<(Leg, Merge)>,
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

impl Algorithm {
    pub(super) fn best(shape: Shape, size: usize) -> Self {
        match shape.len(size) {
            ..=SEGMENT => Self::Doubling(shape),
            _ => Self::Ring(shape),
        }
    }
}

impl Shape {
    /// The bytes that each of `size` ranks has in the end.
    pub(super) fn len(self, size: usize) -> usize {
        match self {
            Self::Nothing => 0,
            Self::AllGather { len } => len.saturating_mul(size),
            Self::Broadcast { len, .. } | Self::AllReduce { len, .. } => len,
        }
    }

    /// The part of the data to which these ranks contribute.
    fn part_from(self, ranks: Range<usize>) -> Range<usize> {
        match self {
            Self::AllGather { len } => ranks.start * len..ranks.end * len,
            Self::Broadcast { root, .. } if !ranks.contains(&root) => 0..0,
            _ => 0..self.len(1),
        }
    }
}

impl Schedule {
    /// The step with this number, or `None` after the last.
    pub(super) fn step(&self, number: usize) -> Option<Step> {
        let mut step = match &self.algorithm {
            _ if self.size == 1 => return None,
            &Algorithm::Doubling(shape) => {
                (number < self.rounds() + 2).then(|| self.doubling(number, shape))?
            }
            Algorithm::Pairwise {
                sent,
                received,
                longest,
                combines,
            } => {
                let (len, merge) = match combines {
                    Some(width) => (SEGMENT / width * width, Merge::OursFirst),
                    None => (SEGMENT, Merge::Replace),
                };
                let (segment, distance) = (number / (self.size - 1), 1 + number % (self.size - 1));
                let leg = |rank: usize, ranges: &[Range<usize>]| {
                    let range = piece(ranges[rank].clone(), segment, len);
                    (!range.is_empty()).then_some(Leg { rank, range })
                };
                (segment < longest.div_ceil(len)).then(|| Step {
                    send: leg((self.rank + distance) % self.size, sent),
                    receive: leg((self.rank + self.size - distance) % self.size, received)
                        .map(|leg| (leg, merge)),
                })?
            }
            _ => self.ring(number)?,
        };
        if let Some(members) = &self.members {
            let legs = step
                .send
                .iter_mut()
                .chain(step.receive.as_mut().map(|(leg, _)| leg));
            legs.for_each(|leg| leg.rank = members[leg.rank]);
        }
        Some(step)
    }

    fn rounds(&self) -> usize {
        self.size.ilog2() as usize
    }

    /// Doubling needs a power of two. So the first ranks pair up to share a seat: the odd one hands its
    /// data to the even one in the first step, and gets the result in the last.
    fn doubling(&self, number: usize, shape: Shape) -> Step {
        let (rank, pairs) = (self.rank, self.size - (1 << self.rounds()));
        let (is_paired, is_odd) = (rank < 2 * pairs, rank % 2 == 1);
        let leg = |other: usize, known: Range<usize>| Leg {
            rank: other,
            range: shape.part_from(known),
        };
        let merge = |other: usize| match shape {
            Shape::AllReduce { .. } if other < rank => Merge::TheirsFirst,
            Shape::AllReduce { .. } => Merge::OursFirst,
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
        })
    }

    fn sent_in_ring(&self, rank: usize, number: usize) -> Option<(Range<usize>, Merge)> {
        let (size, hops) = (self.size, self.size - 1);
        let behind = |hop: usize| (rank + size - hop % size) % size;
        // Segments follow each other from the first rank to the one before it.
        let chain = |first: usize, len: usize, width: usize, merge: Merge| {
            let (segment_len, distance) = (SEGMENT / width * width, behind(first));
            let segment = number.checked_sub(distance).filter(|_| distance < hops);
            let range = segment.map_or(0..0, |index| piece(0..len, index, segment_len));
            (number < len.div_ceil(segment_len) + hops - 1).then_some((range, merge))
        };
        match self.algorithm {
            Algorithm::Ring(Shape::Broadcast { root, len }) => chain(root, len, 1, Merge::Replace),
            Algorithm::Chain { first, len, width } => chain(first, len, width, Merge::TheirsFirst),
            // In each lap, one segment of every rank's goes all the way round.
            Algorithm::Ring(Shape::AllGather { len }) => (number < len.div_ceil(SEGMENT) * hops)
                .then(|| {
                    let start = behind(number % hops) * len;
                    (
                        piece(start..start + len, number / hops, SEGMENT),
                        Merge::Replace,
                    )
                }),
            // Each rank starts a piece, which goes round once to be combined and again to be copied.
            Algorithm::Ring(Shape::AllReduce { len, width }) => {
                let laps = len.div_ceil(SEGMENT / width * width).div_ceil(size);
                let (lap, hop) = (number / (2 * hops), number % (2 * hops));
                let merge = if hop < hops {
                    Merge::OursFirst
                } else {
                    Merge::Replace
                };
                (lap < laps).then(|| {
                    (
                        piece(
                            0..len,
                            lap * size + behind(hop),
                            (len / width).div_ceil(laps * size) * width,
                        ),
                        merge,
                    )
                })
            }
            _ => None,
        }
    }
}

/// The piece of `whole` with this index, which is empty beyond its end.
fn piece(whole: Range<usize>, index: usize, len: usize) -> Range<usize> {
    let edge = |index: usize| whole.end.min(whole.start + index * len);
    edge(index)..edge(index + 1)
}

impl Merge {
    /// The slices are equally long, and `theirs` may be overwritten. `false` means that the user's function has panicked.
    #[inline]
    #[must_use]
    pub(super) fn apply(self, combine: &Combine, ours: &mut [u8], theirs: &mut [u8]) -> bool {
        match self {
            Self::OursFirst => return combine.apply(ours, theirs),
            Self::TheirsFirst if !combine.apply(theirs, ours) => return false,
            Self::Replace | Self::TheirsFirst => ours.copy_from_slice(theirs),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Reduction;
    use crate::job::collective::plan::operator;

    /// Runs every rank's schedule in step, and gives the number of steps.
    fn simulate(shape: Shape, data: &mut [Vec<u8>]) -> usize {
        let (size, combine) = (data.len(), operator::<u64>(Reduction::Sum).unwrap().combine);
        let algorithm = Algorithm::best(shape, size);
        for number in 0.. {
            let step_of = |rank| {
                Schedule {
                    algorithm: algorithm.clone(),
                    rank,
                    size,
                    members: None,
                }
                .step(number)
            };
            let steps: Vec<_> = (0..size).filter_map(step_of).collect();
            if steps.is_empty() {
                return number;
            }
            assert_eq!(steps.len(), size, "ranks must end together");
            let message = |(step, data): (&Step, &Vec<u8>)| {
                let leg = step.send.clone()?;
                assert!(leg.range.len() <= SEGMENT);
                Some((leg.rank, data[leg.range].to_vec()))
            };
            let mut sent: Vec<_> = steps.iter().zip(&*data).map(message).collect();
            for (rank, step) in steps.into_iter().enumerate() {
                if let Some((leg, merge)) = step.receive {
                    let (to, mut message) = sent[leg.rank].take().expect("it was sent");
                    assert_eq!((to, message.len()), (rank, leg.range.len()));
                    assert!(merge.apply(&combine, &mut data[rank][leg.range], &mut message));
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
            let mut data = Vec::from_iter((0..size).map(|rank| words_of(rank, count)));
            simulate(
                Shape::AllReduce {
                    len: 8 * count,
                    width: 8,
                },
                &mut data,
            );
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
                let len = original.len();
                let mut data = vec![vec![0; len]; size];
                data[root] = original.clone();
                simulate(Shape::Broadcast { root, len }, &mut data);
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
            let len = 8 * count;
            let all = Vec::from_iter((0..size).map(|rank| words_of(rank, count))).concat();
            let mut data = vec![vec![0; size * len]; size];
            for (rank, data) in data.iter_mut().enumerate() {
                data[rank * len..][..len].copy_from_slice(&all[rank * len..][..len]);
            }
            simulate(Shape::AllGather { len }, &mut data);
            assert!(data.iter().all(|data| *data == all), "{size} {count}");
        }
    }

    #[test]
    fn small_data_takes_logarithmic_steps() {
        assert_eq!(
            simulate(
                Shape::AllReduce { len: 8, width: 8 },
                &mut vec![vec![0; 8]; 1025]
            ),
            10 + 2
        );
    }
}
