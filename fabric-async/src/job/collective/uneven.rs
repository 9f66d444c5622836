//! The collectives in which a rank does not know how much will come. They first exchange the sizes, and then the data.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};

use super::call::{Call, Kind};
use super::memory::{Memory, copy_of, zeroed};
use super::plan::{Plan, Planner, Refused, Stage, check_width, share};
use super::schedule::{Algorithm, Schedule, Shape};
use super::started::Started;
use crate::job::Group;
use crate::{Annotate, Result};

const WORD: usize = size_of::<usize>();

struct Uneven {
    call: Call,
    /// The stages that exchange the sizes, and what this rank starts them with.
    stages: Vec<Stage>,
    sizes: Vec<usize>,
    /// For each rank, what it gets of this rank's data.
    sent: Vec<Range<usize>>,
    /// Given the sizes, the bytes that come from each rank, and the most that any rank sends to any.
    incoming: Box<Incoming>,
}

type Incoming = dyn FnOnce(&[usize]) -> (Vec<usize>, usize) + Send;

impl Group {
    /// Cuts the `data` of rank `root` into one equal share for each rank, and returns this rank's share.
    ///
    /// The `data` of the other ranks is ignored, so they may pass an empty slice. All ranks must pass the
    /// same root and element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let work = match group.rank() {
    ///     0 => Vec::from_iter(0..2 * group.size()),
    ///     _ => Vec::new(),
    /// };
    /// let share = group.scatter(&work, 0).await?;
    /// assert_eq!(share, [2 * group.rank(), 2 * group.rank() + 1]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank `root`, or if the length
    /// of the root's `data` is not a multiple of the group's size. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Scatter")]
    #[doc(alias = "MPI_Iscatter")]
    pub fn scatter<T: Pod>(
        &self,
        data: &[T],
        root: usize,
    ) -> impl Future<Output = Result<Vec<T>>> + Send {
        let (planner, data) = (self.planner(), if self.rank() == root { data } else { &[] });
        let each = planner.even_share(Kind::Scatter, data.len());
        let plan = each.and_then(|each| {
            planner.scatter::<T>(planner.by_rank(|to| share(to, each * size_of::<T>())), root)
        });
        let shares = self.exchange_unevenly(plan, cast_slice(data));
        async move { Ok(shares.await?.swap_remove(root)) }
    }

    /// Sends `shares[r]` from rank `root` to each rank `r`, and returns this rank's share. The shares may
    /// differ in length.
    ///
    /// The `shares` of the other ranks are ignored. All ranks must pass the same root and element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let shares = match group.rank() {
    ///     0 => Vec::from_iter((0..group.size()).map(|to| vec![7_u8; to + 1])),
    ///     _ => Vec::new(),
    /// };
    /// let share: Vec<u8> = group.scatter_uneven(&shares, 0).await?;
    /// assert_eq!(share, vec![7; group.rank() + 1]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank `root`, or if the root
    /// does not pass exactly one share for each rank. Like [every collective](Group#errors-of-collectives),
    /// this call returns an error if the group fails, if the ranks' calls do not match, or if a rank has left
    /// the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Scatterv")]
    pub fn scatter_uneven<T: Pod>(
        &self,
        shares: &[impl AsRef<[T]>],
        root: usize,
    ) -> impl Future<Output = Result<Vec<T>>> + Send {
        let (planner, (data, sent)) = (
            self.planner(),
            concatenate(if self.rank() == root { shares } else { &[] }),
        );
        let sent = if self.rank() == root {
            sent
        } else {
            planner.by_rank(|_| 0..0)
        };
        let shares = self.exchange_unevenly(planner.scatter::<T>(sent, root), &data);
        async move { Ok(shares.await?.swap_remove(root)) }
    }

    /// Collects the `data` of every rank on rank `root`. The data may differ in length from rank to rank.
    ///
    /// The root gets one vector for each rank, in the order of the ranks, and every other rank gets `None`.
    /// All ranks must pass the same root and element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let report = format!("rank {} is done", group.rank());
    /// if let Some(reports) = group.gather_uneven(report.as_bytes(), 0).await? {
    ///     assert_eq!(reports.len(), group.size());
    ///     assert_eq!(reports[0], b"rank 0 is done");
    /// }
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank `root`. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Gatherv")]
    pub fn gather_uneven<T: Pod>(
        &self,
        data: &[T],
        root: usize,
    ) -> impl Future<Output = Result<Option<Vec<Vec<T>>>>> + Send {
        let shares = self.exchange_unevenly(
            self.planner()
                .gather_uneven::<T>(size_of_val(data), Some(root)),
            cast_slice(data),
        );
        async move { Ok(Some(shares.await?).filter(|_| self.rank() == root)) }
    }

    /// Returns the `data` of every rank as one vector for each, in the order of the ranks. The data may
    /// differ in length from rank to rank.
    ///
    /// All ranks must pass the same element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let own = vec![0.5_f64; group.rank() + 1];
    /// let all = group.all_gather_uneven(&own).await?;
    /// assert!(all.iter().map(Vec::len).eq(1..=group.size()));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the element type has a size of zero or of
    /// more than 256 KiB. Like [every collective](Group#errors-of-collectives), this call returns an error if
    /// the group fails, if the ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Allgatherv")]
    pub fn all_gather_uneven<T: Pod>(
        &self,
        data: &[T],
    ) -> impl Future<Output = Result<Vec<Vec<T>>>> + Send {
        self.exchange_unevenly(
            self.planner().gather_uneven::<T>(size_of_val(data), None),
            cast_slice(data),
        )
    }

    /// Sends `shares[r]` to each rank `r`, and returns the share that each rank sent to this one, in the
    /// order of the senders.
    ///
    /// The shares may have any length, and a receiver need not know the lengths in advance. All ranks must
    /// pass the same element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let group = fabric_async::job::Group::join().await?;
    /// let shares = Vec::from_iter((0..group.size()).map(|to| vec![7_u8; to]));
    /// let came = group.all_to_all_uneven(&shares).await?;
    /// assert!(came.iter().all(|share| share.len() == group.rank()));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is not exactly one share for each
    /// rank. Like [every collective](Group#errors-of-collectives), this call returns an error if the group
    /// fails, if the ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Alltoallv")]
    pub fn all_to_all_uneven<T: Pod>(
        &self,
        shares: &[impl AsRef<[T]>],
    ) -> impl Future<Output = Result<Vec<Vec<T>>>> + Send {
        let (data, sent) = concatenate(shares);
        self.exchange_unevenly(self.planner().all_to_all_uneven::<T>(sent), &data)
    }

    fn exchange_unevenly<'a, T: Pod>(
        &'a self,
        uneven: std::result::Result<Uneven, Refused>,
        data: &[u8],
    ) -> impl Future<Output = Result<Vec<Vec<T>>>> + Send + use<'a, T> {
        let (rank, size, places) = (self.rank(), self.size(), Arc::new(OnceLock::new()));
        let plan = uneven.map(
            |Uneven {
                 call,
                 mut stages,
                 sizes,
                 sent,
                 incoming,
             }| {
                let places = Arc::clone(&places);
                stages.push(Stage::Resize(Box::new(move |sizes, data| {
                    let ((lens, longest), mut end) =
                        (incoming(&pod_collect_to_vec(sizes)), data.len());
                    let received =
                        Vec::from_iter(lens.into_iter().enumerate().map(|(from, len)| {
                            match from == rank {
                                true => sent[rank].clone(),
                                false => {
                                    let start = end;
                                    end = end.saturating_add(len);
                                    start..end
                                }
                            }
                        }));
                    let mut all = zeroed::<u8>(end)?;
                    all[..data.len()].copy_from_slice(data);
                    let algorithm = Algorithm::Pairwise {
                        sent,
                        received: places.get_or_init(|| received).clone(),
                        longest,
                        combines: None,
                    };
                    Ok((
                        all,
                        Stage::Exchange(Some(Schedule {
                            algorithm,
                            rank,
                            size,
                            members: None,
                        })),
                    ))
                })));
                let mut plan = Plan::new(call, stages, 0, [0..0, 0..0]);
                plan.work.sizes = Some(cast_slice(&sizes).to_vec());
                plan
            },
        );
        let started =
            plan.map_err(|refused| self.refuse(refused))
                .and_then(|Plan { work, .. }| {
                    let name = work.call.kind.name();
                    Ok((
                        Started::new(
                            self.shared(),
                            work,
                            copy_of(data).map(Some),
                            Memory::default(),
                        )
                        .during(name)?,
                        name,
                    ))
                });
        async move {
            let (mut started, name) = started?;
            let all = started.finish().await.during(name)?.expect("it has a copy");
            let places: &Vec<Range<usize>> = places.get().expect("it has been resized");
            Ok(places
                .iter()
                .map(|place| pod_collect_to_vec(&all[place.clone()]))
                .collect())
        }
    }
}

impl Planner<'_> {
    fn scatter<T>(
        self,
        sent: Vec<Range<usize>>,
        root: usize,
    ) -> std::result::Result<Uneven, Refused> {
        let (call, Self { rank, size, .. }) =
            (self.rooted(Call::new::<T>(Kind::Scatter, 0), root)?, self);
        self.check_shares::<T>(Kind::Scatter, &sent)?;
        let incoming = move |sizes: &[usize]| {
            (
                (0..size)
                    .map(|from| if from == root { sizes[rank] } else { 0 })
                    .collect(),
                longest(sizes),
            )
        };
        let (stages, sizes) = (
            self.open(Shape::Broadcast {
                root,
                len: size * WORD,
            }),
            sent.iter().map(Range::len).collect(),
        );
        Ok(Uneven {
            call,
            stages,
            sizes,
            sent,
            incoming: Box::new(incoming),
        })
    }

    /// With no root, every rank is one.
    fn gather_uneven<T>(
        self,
        len: usize,
        root: Option<usize>,
    ) -> std::result::Result<Uneven, Refused> {
        let call = match root {
            Some(root) => self.rooted(Call::new::<T>(Kind::UnevenGather, 0), root)?,
            None => Call::new::<T>(Kind::UnevenAllGather, 0),
        };
        check_width::<T>(call.kind)?;
        let is_root = move |rank| root.is_none_or(|root| root == rank);
        let (takes_all, mut sizes) = (is_root(self.rank), vec![0; self.size]);
        sizes[self.rank] = len;
        let incoming = move |sizes: &[usize]| {
            (
                sizes
                    .iter()
                    .map(|&len| if takes_all { len } else { 0 })
                    .collect(),
                longest(sizes),
            )
        };
        let sent = self.by_rank(|to| if is_root(to) { 0..len } else { 0..0 });
        Ok(Uneven {
            call,
            stages: self.open(Shape::AllGather { len: WORD }),
            sizes,
            sent,
            incoming: Box::new(incoming),
        })
    }

    /// Each rank tells each other the length of its share, and of the longest that it sends to any.
    fn all_to_all_uneven<T>(self, sent: Vec<Range<usize>>) -> std::result::Result<Uneven, Refused> {
        self.check_shares::<T>(Kind::UnevenAllToAll, &sent)?;
        let (size, own_longest) = (self.size, sent.iter().map(Range::len).max().unwrap_or(0));
        let sizes =
            Vec::from_iter(sent.iter().flat_map(|range| [range.len(), own_longest])).repeat(2);
        let (told, heard) = (
            self.by_rank(|to| share(size + to, 2 * WORD)),
            self.by_rank(|from| share(from, 2 * WORD)),
        );
        let stages = self.open_for(Algorithm::Pairwise {
            sent: told,
            received: heard,
            longest: 2 * WORD,
            combines: None,
        });
        let incoming = move |sizes: &[usize]| {
            (
                sizes.iter().copied().step_by(2).take(size).collect(),
                longest(sizes),
            )
        };
        Ok(Uneven {
            call: Call::new::<T>(Kind::UnevenAllToAll, 0),
            stages,
            sizes,
            sent,
            incoming: Box::new(incoming),
        })
    }

    fn check_shares<T>(
        self,
        kind: Kind,
        shares: &[Range<usize>],
    ) -> std::result::Result<(), Refused> {
        let refused = || {
            Refused::new(
                kind,
                format!("there are {} shares for {} ranks", shares.len(), self.size),
            )
        };
        check_width::<T>(kind).and(
            (shares.len() == self.size)
                .then_some(())
                .ok_or_else(refused),
        )
    }
}

fn longest(sizes: &[usize]) -> usize {
    sizes.iter().copied().max().unwrap_or(0)
}

/// Gives the bytes of all the shares, and the place of each.
fn concatenate<T: Pod>(shares: &[impl AsRef<[T]>]) -> (Vec<u8>, Vec<Range<usize>>) {
    let mut data = Vec::with_capacity(shares.iter().map(|share| size_of_val(share.as_ref())).sum());
    let places = shares.iter().map(|share| {
        let start = data.len();
        data.extend_from_slice(cast_slice(share.as_ref()));
        start..data.len()
    });
    let places = places.collect();
    (data, places)
}
