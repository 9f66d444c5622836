//! The collectives that move equal shares of data, and the barrier.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::call::{Call, Kind};
use super::memory::Memory;
use super::started::Started;
use crate::job::Group;
use crate::{Annotate, Result};

impl Group {
    /// Waits until every rank has called this method.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// // Each rank prepares its part of the work here.
    /// group.barrier().await?;
    /// // By now, every rank has finished preparing.
    /// assert!(group.check().is_ok());
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Like [every collective](Group#errors-of-collectives), this call returns an error if the group fails,
    /// if the ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// This rank enters the barrier when you call the method, before the future is polled. If you drop the
    /// future, the barrier [finishes in the background](Group#cancel-safety-of-collectives), and another call
    /// is a new barrier.
    #[doc(alias = "MPI_Barrier")]
    #[doc(alias = "MPI_Ibarrier")]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send {
        self.in_place(
            Ok(self.planner().nothing(Call::new::<()>(Kind::Barrier, 0))),
            None,
            &mut [],
        )
    }

    /// Copies the `data` of rank `root` into the `data` of every other rank.
    ///
    /// All ranks must pass the same root, length and element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let mut seed = [if group.rank() == 0 { 42_u64 } else { 0 }];
    /// group.broadcast(&mut seed, 0).await?;
    /// assert_eq!(seed, [42]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank `root`. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group. After an error, `data` may be partly
    /// overwritten.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method. If you drop the future, the collective
    /// [finishes in the background](Group#cancel-safety-of-collectives), and `data` may be left partly
    /// overwritten. With more than 256 KiB of data, keep polling the future or drop it, because the
    /// collective may otherwise make no progress.
    #[doc(alias = "MPI_Bcast")]
    #[doc(alias = "MPI_Ibcast")]
    pub fn broadcast<'a, T: Pod>(
        &'a self,
        data: &'a mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        self.in_place(
            self.planner().broadcast::<T>(size_of_val(data), root),
            None,
            cast_slice_mut(data),
        )
    }

    /// Returns the `data` of every rank, concatenated in the order of the ranks.
    ///
    /// All ranks must pass the same length and element type. If the lengths differ, use
    /// [`all_gather_uneven`](Self::all_gather_uneven).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let squares = group.all_gather(&[group.rank().pow(2)]).await?;
    /// assert_eq!(squares, Vec::from_iter((0..group.size()).map(|rank| rank.pow(2))));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Exhausted`](crate::ErrorKind::Exhausted) if there is no memory for the result. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Allgather")]
    #[doc(alias = "MPI_Iallgather")]
    pub fn all_gather<T: Pod>(&self, data: &[T]) -> impl Future<Output = Result<Vec<T>>> + Send {
        let plan = self
            .planner()
            .all_gather::<T>(Kind::AllGather, size_of_val(data));
        let (all, count) = (
            self.on_copy::<T>(Ok(plan), cast_slice(data)),
            data.len().saturating_mul(self.size()),
        );
        async move {
            let mut all = all.await?;
            // Bytes cannot say how many elements of no size they hold.
            all.resize(count, T::zeroed());
            Ok(all)
        }
    }

    /// Writes the `data` of every rank into `result`, concatenated in the order of the ranks.
    ///
    /// `result` must be exactly as long as `data` times the size of the group. For large data this is much
    /// faster than [`all_gather`](Self::all_gather), because it does not allocate the result.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let mut all = vec![0_usize; 2 * group.size()];
    /// group.all_gather_into(&[group.rank(); 2], &mut all).await?;
    /// assert!(all.chunks(2).enumerate().all(|(rank, pair)| pair == [rank; 2]));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `result` has the wrong length. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group. After an error, `result` may be partly
    /// overwritten.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method. If you drop the future, the collective
    /// [finishes in the background](Group#cancel-safety-of-collectives), and `result` may be left partly
    /// overwritten. With more than 256 KiB of data, keep polling the future or drop it, because the
    /// collective may otherwise make no progress.
    #[doc(alias = "all_gather_into_tensor")]
    pub fn all_gather_into<'a, T: Pod>(
        &'a self,
        data: &'a [T],
        result: &'a mut [T],
    ) -> impl Future<Output = Result<()>> + Send {
        let plan = Ok(self
            .planner()
            .all_gather::<T>(Kind::AllGather, size_of_val(data)));
        self.in_place(plan, Some(cast_slice(data)), cast_slice_mut(result))
    }

    /// Collects the `data` of every rank on rank `root`.
    ///
    /// The root gets the data concatenated in the order of the ranks, and every other rank gets `None`. All
    /// ranks must pass the same root, length and element type. If the lengths differ, use
    /// [`gather_uneven`](Self::gather_uneven).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// match group.gather(&[group.rank()], 0).await? {
    ///     Some(ranks) => assert_eq!(ranks, Vec::from_iter(0..group.size())),
    ///     None => assert_ne!(group.rank(), 0),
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
    #[doc(alias = "MPI_Gather")]
    #[doc(alias = "MPI_Igather")]
    pub fn gather<T: Pod>(
        &self,
        data: &[T],
        root: usize,
    ) -> impl Future<Output = Result<Option<Vec<T>>>> + Send {
        let all = self.on_copy(
            self.planner().gather::<T>(size_of_val(data), root),
            cast_slice(data),
        );
        async move { Ok(Some(all.await?).filter(|_| self.rank() == root)) }
    }

    /// Cuts `data` into one equal share for each rank, and sends each rank its share. Returns the shares that
    /// this rank received, concatenated in the order of their senders.
    ///
    /// All ranks must pass the same length and element type. If the shares differ in length, use
    /// [`all_to_all_uneven`](Self::all_to_all_uneven).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let group = fabric_async::job::Group::join().await?;
    /// let row = Vec::from_iter((0..group.size()).map(|to| [group.rank(), to]));
    /// let column = group.all_to_all(&row).await?;
    /// assert!(column.iter().enumerate().all(|(from, cell)| *cell == [from, group.rank()]));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the length of `data` is not a multiple of
    /// the group's size. Like [every collective](Group#errors-of-collectives), this call returns an error if
    /// the group fails, if the ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Alltoall")]
    #[doc(alias = "MPI_Ialltoall")]
    pub fn all_to_all<T: Pod>(&self, data: &[T]) -> impl Future<Output = Result<Vec<T>>> + Send {
        self.on_copy(self.planner().all_to_all::<T>(data.len()), cast_slice(data))
    }

    /// Cuts `data` into one equal share for each rank, and sends each rank its share. Writes the shares that
    /// this rank received into `result`, in the order of their senders.
    ///
    /// `result` must be exactly as long as `data`. For large data this is much faster than
    /// [`all_to_all`](Self::all_to_all), because it does not allocate the result.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let outgoing = vec![group.rank(); group.size()];
    /// let mut incoming = vec![0_usize; group.size()];
    /// group.all_to_all_into(&outgoing, &mut incoming).await?;
    /// assert_eq!(incoming, Vec::from_iter(0..group.size()));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the length of `data` is not a multiple of
    /// the group's size, or if `result` has a different length. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group. After an error, `result` may be partly
    /// overwritten.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method. If you drop the future, the collective
    /// [finishes in the background](Group#cancel-safety-of-collectives), and `result` may be left partly
    /// overwritten. With more than 256 KiB of data, keep polling the future or drop it, because the
    /// collective may otherwise make no progress.
    #[doc(alias = "all_to_all_single")]
    pub fn all_to_all_into<'a, T: Pod>(
        &'a self,
        data: &'a [T],
        result: &'a mut [T],
    ) -> impl Future<Output = Result<()>> + Send {
        let plan = self.planner().all_to_all::<T>(data.len());
        self.in_place(plan, Some(cast_slice(data)), cast_slice_mut(result))
    }

    /// The all-gather with which a split begins. It also gives the collective's number, which names that split on every rank.
    pub(in crate::job) fn gather_for_split(
        &self,
        own: [u64; 3],
    ) -> impl Future<Output = Result<(u64, Vec<[u64; 3]>)>> + Send {
        let plan = self
            .planner()
            .all_gather::<[u64; 3]>(Kind::Split, size_of_val(&own));
        let copy = plan.buffer::<u8>(cast_slice(&own)).map(Some);
        let started = Started::new(self.shared(), plan.work, copy, Memory::default());
        async move {
            let mut started = started.during("split")?;
            started.ignore_stalls();
            let (number, all) = (started.number(), started.finish().await.during("split")?);
            Ok((
                number,
                bytemuck::pod_collect_to_vec(&all.expect("it has a copy")),
            ))
        }
    }
}
