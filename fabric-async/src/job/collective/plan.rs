//! Lays each collective out as stages on one buffer, and chooses their algorithms.
//!
//! Every collective opens with the same exchange, by recursive doubling, whose messages name the call. So ranks that
//! disagree find out rather than wait for each other, and none gets far ahead. Small data goes along with it.

use std::any::type_name;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use bytemuck::allocation::BoxBytes;

use super::call::{Call, Kind, Refusal};
use super::memory::zeroed;
use super::reduction::{Combine, Conversion, Operator, Reduce};
use super::run::Boxed;
use super::schedule::{Algorithm, SEGMENT, Schedule, Shape};
use crate::job::group::Shared;
use crate::job::{Group, wire};
use crate::{Error, ErrorKind, Result};

pub(super) struct Plan {
    pub(super) work: Work,
    /// The length of the buffer, and the places in it of this rank's data and of its result.
    pub(super) len: usize,
    pub(super) input: Place,
    pub(super) output: Place,
    /// The input follows the result in the buffer, and no stage changes it.
    keeps_input: bool,
}

pub(super) struct Work {
    pub(super) call: Call,
    pub(super) combine: Combine,
    pub(super) stages: Vec<Stage>,
    /// With this, the exchanges before a [`Resize`](Stage::Resize) work on it and not on the buffer.
    pub(super) sizes: Option<Vec<u8>>,
}

/// All ranks have the same number of exchanges.
pub(super) enum Stage {
    /// `None` if this rank takes no part.
    Exchange(Option<Schedule>),
    /// This rank's data has yet to come from a device.
    Input(Boxed<Result<Vec<u8>>>, Place),
    /// Copies this part of the buffer to that offset.
    Copy(Range<usize>, usize),
    /// `false` means that the user's function has panicked.
    Local(Box<LocalStage>),
    /// Given the sizes and the buffer, it makes a new buffer and the next stage.
    Resize(Box<ResizeStage>),
}

type LocalStage = dyn FnOnce(&mut [u8], &Combine) -> bool + Send;
type ResizeStage = dyn FnOnce(&[u8], &[u8]) -> Result<(BoxBytes, Stage)> + Send;

#[derive(Clone)]
pub(super) struct Place {
    pub(super) range: Range<usize>,
    /// With this, elements are twice as wide in the buffer as they are outside it.
    pub(super) conversion: Option<Conversion>,
}

/// A call that this rank cannot make, and why.
pub(super) struct Refused(pub(super) Box<(Call, Error)>);

pub(super) type Planned = std::result::Result<Plan, Refused>;

#[derive(Clone, Copy)]
pub(super) struct Planner<'a> {
    shared: &'a Shared,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// The most data that goes with the opening exchange.
    small: usize,
}

impl Group {
    pub(super) fn planner(&self) -> Planner<'_> {
        let shared = self.shared();
        Planner {
            shared,
            rank: shared.rank,
            size: self.size(),
            small: shared.collectives.small,
        }
    }
}

impl Place {
    /// Its length outside the buffer.
    pub(super) fn len(&self) -> usize {
        self.range.len() >> usize::from(self.conversion.is_some())
    }

    pub(super) fn fill(&self, buffer: &mut [u8], from: &[u8]) {
        self.conversion.unwrap_or(<[u8]>::copy_from_slice)(&mut buffer[self.range.clone()], from);
    }

    pub(super) fn take(&self, into: &mut [u8], buffer: &[u8]) {
        self.conversion.unwrap_or(<[u8]>::copy_from_slice)(into, &buffer[self.range.clone()]);
    }
}

impl Refused {
    pub(super) fn new(kind: Kind, cause: String) -> Self {
        let call = Call {
            refusal: Refusal::Arguments,
            ..Call::new::<()>(kind, 0)
        };
        Self(Box::new((call, Error::new(ErrorKind::InvalidInput, cause))))
    }
}

impl Plan {
    pub(super) fn new(
        call: Call,
        stages: Vec<Stage>,
        len: usize,
        [input, output]: [Range<usize>; 2],
    ) -> Self {
        let [input, output] = [input, output].map(|range| Place {
            range,
            conversion: None,
        });
        Self {
            work: Work {
                call,
                combine: Combine::NONE,
                stages,
                sizes: None,
            },
            len,
            input,
            output,
            keeps_input: false,
        }
    }

    /// A plan whose result takes `result` bytes, and which only reads the `input` bytes behind that.
    fn with_input_apart(call: Call, stages: Vec<Stage>, result: usize, input: usize) -> Self {
        let len = result + input;
        Self {
            keeps_input: true,
            ..Self::new(call, stages, len, [result..len, 0..result])
        }
    }

    /// Refuses a place for the result that has the wrong length.
    #[inline]
    pub(super) fn with_room_for(self, given: usize) -> Planned {
        let wanted = self.output.len();
        if given == wanted {
            return Ok(self);
        }
        let cause = format!("the result has {wanted} bytes, and the place for it {given}");
        Err(Refused::new(self.work.call.kind, cause))
    }

    /// Whether the caller's own slices can be its buffer.
    pub(super) fn can_work_in_place(&self) -> bool {
        self.output.conversion.is_none() && (self.keeps_input || self.output.range == (0..self.len))
    }

    /// A buffer with the `input` in its place, which can become a `Vec<T>`.
    pub(super) fn buffer<T: Pod>(&self, input: &[u8]) -> Result<BoxBytes> {
        let mut buffer = zeroed::<T>(self.len)?;
        self.input.fill(&mut buffer, input);
        Ok(buffer)
    }

    /// Makes it a reduction, whose result has so many `terms`.
    fn reducing(mut self, operator: Operator, terms: usize) -> Self {
        (self.work.call.reduction, self.work.combine) = (operator.code, operator.combine);
        if let Some([widen, narrow]) = operator.conversions {
            (self.input.conversion, self.output.conversion) = (Some(widen), Some(narrow));
        }
        if let Some(finish) = operator.finish {
            let result = self.output.range.clone();
            self.work.stages.push(Stage::Local(Box::new(move |data, _| {
                finish(&mut data[result], terms);
                true
            })));
        }
        self
    }
}

/// The plans. Each `len` is in bytes, and each `count` in elements.
impl Planner<'_> {
    pub(super) fn nothing(self, call: Call) -> Plan {
        Plan::new(call, self.open(Shape::Nothing), 0, [0..0, 0..0])
    }

    pub(super) fn broadcast<T>(self, len: usize, root: usize) -> Planned {
        let call = self.rooted(Call::new::<T>(Kind::Broadcast, len), root)?;
        Ok(Plan::new(
            call,
            self.open(Shape::Broadcast { root, len }),
            len,
            [0..len, 0..len],
        ))
    }

    pub(super) fn all_gather<T>(self, kind: Kind, len: usize) -> Plan {
        let all = len.saturating_mul(self.size);
        Plan::new(
            Call::new::<T>(kind, len),
            self.open(Shape::AllGather { len }),
            all,
            [share(self.rank, len), 0..all],
        )
    }

    pub(super) fn gather<T>(self, len: usize, root: usize) -> Planned {
        let call = self.rooted(Call::new::<T>(Kind::Gather, len), root)?;
        check_width::<T>(Kind::Gather)?;
        let (all, is_root) = (len.saturating_mul(self.size), self.rank == root);
        let output = if is_root { 0..all } else { 0..0 };
        if all <= self.small {
            return Ok(Plan::new(
                call,
                self.open(Shape::AllGather { len }),
                all,
                [share(self.rank, len), output],
            ));
        }
        let sent = self.by_rank(|rank| if rank == root { 0..len } else { 0..0 });
        let received = self.by_rank(|rank| if is_root { share(rank, len) } else { 0..0 });
        let stages = self.open_for(Algorithm::Pairwise {
            sent,
            received,
            longest: len,
            combines: None,
        });
        Ok(match is_root {
            true => Plan::new(call, stages, all, [share(root, len), output]),
            false => Plan::new(call, stages, len, [0..len, output]),
        })
    }

    pub(super) fn all_to_all<T>(self, count: usize) -> Planned {
        check_width::<T>(Kind::AllToAll)?;
        let (each, len) = (
            self.even_share(Kind::AllToAll, count)? * size_of::<T>(),
            count * size_of::<T>(),
        );
        let (call, Self { rank, size, .. }) = (Call::new::<T>(Kind::AllToAll, len), self);
        if len.saturating_mul(size) <= self.small {
            let mut stages = self.open(Shape::AllGather { len });
            stages.push(Stage::Local(Box::new(move |data, _| {
                (0..size).for_each(|from| {
                    data.copy_within(share(from * size + rank, each), from * each)
                });
                true
            })));
            return Ok(Plan::new(
                call,
                stages,
                len * size,
                [share(rank, len), 0..len],
            ));
        }
        let (sent, received) = (
            self.by_rank(|to| share(size + to, each)),
            self.by_rank(|from| share(from, each)),
        );
        let mut stages = self.open_for(Algorithm::Pairwise {
            sent,
            received,
            longest: each,
            combines: None,
        });
        stages.push(Stage::Copy(share(size + rank, each), rank * each));
        Ok(Plan::with_input_apart(call, stages, len, len))
    }

    pub(super) fn all_reduce<T>(self, count: usize, reduction: impl Reduce<T>) -> Planned {
        let (call, operator, len, width) = reduction_of(Kind::AllReduce, count, reduction)?;
        Ok(Plan::new(
            call,
            self.open(Shape::AllReduce { len, width }),
            len,
            [0..len, 0..len],
        )
        .reducing(operator, self.size))
    }

    pub(super) fn reduce<T>(self, count: usize, reduction: impl Reduce<T>, root: usize) -> Planned {
        let (call, operator, len, width) = reduction_of(Kind::Reduce, count, reduction)?;
        let call = self.rooted(call, root)?;
        let stages = match len {
            ..=SEGMENT => self.open(Shape::AllReduce { len, width }),
            _ => self.open_for(Algorithm::Chain {
                first: (root + 1) % self.size,
                len,
                width,
            }),
        };
        let output = if self.rank == root { 0..len } else { 0..0 };
        Ok(Plan::new(call, stages, len, [0..len, output]).reducing(operator, self.size))
    }

    /// Without `counts`, the shares are equal.
    pub(super) fn reduce_scatter<T>(
        self,
        count: usize,
        counts: Option<&[usize]>,
        reduction: impl Reduce<T>,
    ) -> Planned {
        let kind = Kind::ReduceScatter;
        let (call, operator, len, width) = reduction_of(kind, count, reduction)?;
        let counts = match counts {
            Some(counts) => counts.to_vec(),
            None => vec![self.even_share(kind, count)?; self.size],
        };
        let total = counts
            .iter()
            .try_fold(0, |sum: usize, &count| sum.checked_add(count));
        if counts.len() != self.size || total != Some(count) {
            let size = self.size;
            return Err(Refused::new(
                kind,
                format!("there must be {size} counts that add up to the {count} elements"),
            ));
        }
        let mut edges = vec![0];
        counts
            .iter()
            .for_each(|count| edges.push(edges[edges.len() - 1] + count * width));
        let call = Call {
            root: wire::digest(bytemuck::cast_slice(&counts)) as u32,
            ..call
        };
        let own = edges[self.rank]..edges[self.rank + 1];
        let plan = if len <= self.small {
            Plan::new(
                call,
                self.open(Shape::AllReduce { len, width }),
                len,
                [0..len, own],
            )
        } else {
            let block = |rank: usize| own.len() + edges[rank]..own.len() + edges[rank + 1];
            let mut stages = self.open_for(Algorithm::Pairwise {
                sent: self.by_rank(block),
                received: self.by_rank(|_| 0..own.len()),
                longest: counts.iter().max().map_or(0, |count| count * width),
                combines: Some(width),
            });
            stages.insert(1, Stage::Copy(block(self.rank), 0));
            Plan::with_input_apart(call, stages, own.len(), len)
        };
        Ok(plan.reducing(operator, self.size))
    }

    /// Either way, the terms are combined from left to right.
    pub(super) fn scan<T>(self, kind: Kind, count: usize, reduction: impl Reduce<T>) -> Planned {
        let ((call, operator, len, width), rank) =
            (reduction_of(kind, count, reduction)?, self.rank);
        let terms = rank + usize::from(kind == Kind::Scan);
        let result = |index| if terms > 0 { share(index, len) } else { 0..0 };
        let plan = if len.saturating_mul(self.size) <= self.small {
            let mut stages = self.open(Shape::AllGather { len });
            stages.push(Stage::Local(Box::new(move |data, combine| {
                let (first, rest) = data.split_at_mut(len);
                (1..terms).all(|term| combine.apply(first, &rest[share(term - 1, len)]))
            })));
            Plan::new(call, stages, len * self.size, [share(rank, len), result(0)])
        } else {
            let mut stages = self.open_for(Algorithm::Chain {
                first: 0,
                len,
                width,
            });
            if kind == Kind::Scan {
                return Ok(Plan::new(call, stages, len, [0..len, 0..len]).reducing(operator, terms));
            }
            let sent = self.by_rank(|to| if to == rank + 1 { 0..len } else { 0..0 });
            let received = self.by_rank(|from| {
                if from + 1 == rank {
                    share(1, len)
                } else {
                    0..0
                }
            });
            stages.push(self.among_all(Algorithm::Pairwise {
                sent,
                received,
                longest: len,
                combines: None,
            }));
            Plan::new(call, stages, 2 * len, [0..len, result(1)])
        };
        Ok(plan.reducing(operator, terms))
    }
}

/// What the plans are made of.
impl Planner<'_> {
    /// The opening exchange, and whatever else it takes to bring `shape` about.
    pub(super) fn open(self, shape: Shape) -> Vec<Stage> {
        if shape.len(self.size) <= self.small {
            return vec![self.among_all(Algorithm::Doubling(shape))];
        }
        let (Some(hosts), Shape::Broadcast { len, .. } | Shape::AllReduce { len, .. }) =
            (&self.shared.hosts, shape)
        else {
            return self.open_for(Algorithm::best(shape, self.size));
        };
        // Only one rank of each host uses the network.
        let best =
            |ranks: &Arc<[usize]>, shape| self.among(ranks, Algorithm::best(shape, ranks.len()));
        let from = |ranks: &Arc<[usize]>, root| {
            let root = ranks.binary_search(&root).ok();
            root.map_or(Stage::Exchange(None), |root| {
                best(ranks, Shape::Broadcast { root, len })
            })
        };
        let (own, leaders, mut stages) = (&hosts.own, &hosts.leaders, self.open(Shape::Nothing));
        stages.extend(match shape {
            Shape::AllReduce { width, .. } => [
                self.among(
                    own,
                    Algorithm::Chain {
                        first: 1 % own.len(),
                        len,
                        width,
                    },
                ),
                best(leaders, shape),
                from(own, own[0]),
            ],
            Shape::Broadcast { root, .. } => {
                let leader = self.shared.members[root].leader;
                [
                    from(own, root),
                    from(leaders, leader),
                    if leader == own[0] {
                        Stage::Exchange(None)
                    } else {
                        from(own, own[0])
                    },
                ]
            }
            _ => unreachable!("the others were handled above"),
        });
        stages
    }

    pub(super) fn open_for(self, algorithm: Algorithm) -> Vec<Stage> {
        vec![
            self.among_all(Algorithm::Doubling(Shape::Nothing)),
            self.among_all(algorithm),
        ]
    }

    pub(super) fn rooted(self, call: Call, root: usize) -> std::result::Result<Call, Refused> {
        let refused = |error| {
            let call = Call {
                refusal: Refusal::Root,
                ..Call::new::<()>(call.kind, 0)
            };
            Refused(Box::new((call.with_root(root), error)))
        };
        self.shared
            .check_rank(root)
            .map(|()| call.with_root(root))
            .map_err(refused)
    }

    pub(super) fn even_share(
        self,
        kind: Kind,
        count: usize,
    ) -> std::result::Result<usize, Refused> {
        let refused = || {
            Refused::new(
                kind,
                format!(
                    "{count} elements cannot be shared equally among {} ranks",
                    self.size
                ),
            )
        };
        count
            .is_multiple_of(self.size)
            .then_some(count / self.size)
            .ok_or_else(refused)
    }

    pub(super) fn by_rank(self, range: impl Fn(usize) -> Range<usize>) -> Vec<Range<usize>> {
        (0..self.size).map(range).collect()
    }

    fn among_all(self, algorithm: Algorithm) -> Stage {
        Stage::Exchange(Some(Schedule {
            algorithm,
            rank: self.rank,
            size: self.size,
            members: None,
        }))
    }

    /// `ranks` are in order.
    fn among(self, ranks: &Arc<[usize]>, algorithm: Algorithm) -> Stage {
        let (size, members) = (ranks.len(), Some(Arc::clone(ranks)));
        Stage::Exchange(ranks.binary_search(&self.rank).ok().map(|rank| Schedule {
            algorithm,
            rank,
            size,
            members,
        }))
    }
}

/// The place of the share with this index, among shares of `len` bytes.
pub(super) fn share(index: usize, len: usize) -> Range<usize> {
    index.saturating_mul(len)..(index + 1).saturating_mul(len)
}

pub(super) fn check_width<T>(kind: Kind) -> std::result::Result<(), Refused> {
    let refused = || {
        Refused::new(
            kind,
            format!("an element must have from 1 to {SEGMENT} bytes"),
        )
    };
    (1..=SEGMENT)
        .contains(&size_of::<T>())
        .then_some(())
        .ok_or_else(refused)
}

pub(super) fn operator<T>(reduction: impl Reduce<T>) -> std::result::Result<Operator, String> {
    (reduction.into_operator())
        .map_err(|reduction| format!("{reduction:?} cannot combine {}", type_name::<T>()))
}

/// Also gives the length of the data and of an element, while they are combined.
fn reduction_of<T>(
    kind: Kind,
    count: usize,
    reduction: impl Reduce<T>,
) -> std::result::Result<(Call, Operator, usize, usize), Refused> {
    check_width::<T>(kind)?;
    let operator = operator(reduction).map_err(|cause| Refused::new(kind, cause))?;
    let width = operator.width;
    Ok((Call::new::<T>(kind, count), operator, count * width, width))
}
