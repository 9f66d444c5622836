//! The collectives that combine the ranks' data.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::Reduce;
use super::call::Kind;
use crate::Result;
use crate::job::Group;

impl Group {
    /// Combines the `data` of all ranks element by element, and replaces each rank's `data` with the result.
    ///
    /// `reduction` is either a [`Reduction`](crate::job::Reduction) or [a function of your own](Reduce). All
    /// ranks must pass the same reduction, length and element type.
    ///
    /// The order of the operations depends only on the size of the group, on which ranks share a host, and on
    /// the length of the data. Floating-point results are therefore identical to the bit on every rank and in
    /// every run.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::job::Reduction;
    ///
    /// let mut gradient = vec![0.5_f32; 1000];
    /// group.all_reduce(&mut gradient, Reduction::Sum).await?;
    /// assert_eq!(gradient[0], 0.5 * group.size() as f32);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the reduction does not suit the element
    /// type. Like [every collective](Group#errors-of-collectives), this call returns an error if the group
    /// fails, if the ranks' calls do not match, or if a rank has left the group. After an error, `data` may
    /// be partly overwritten.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method. If you drop the future, the collective
    /// [finishes in the background](Group#cancel-safety-of-collectives), and `data` may be left partly
    /// overwritten. With more than 256 KiB of data, keep polling the future or drop it, because the
    /// collective may otherwise make no progress.
    #[doc(alias = "MPI_Allreduce")]
    #[doc(alias = "MPI_Iallreduce")]
    pub fn all_reduce<'a, T: Pod>(
        &'a self,
        data: &'a mut [T],
        reduction: impl Reduce<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.in_place(
            self.planner().all_reduce(data.len(), reduction),
            None,
            cast_slice_mut(data),
        )
    }

    /// Combines the `data` of all ranks element by element, and returns the result on rank `root`. Every
    /// other rank gets `None`.
    ///
    /// All ranks must pass the same reduction, root, length and element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::job::Reduction;
    ///
    /// match group.reduce(&[1_usize, 10], Reduction::Sum, 0).await? {
    ///     Some(sums) => assert_eq!(sums, [group.size(), 10 * group.size()]),
    ///     None => assert_ne!(group.rank(), 0),
    /// }
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank `root`, or if the
    /// reduction does not suit the element type. Like [every collective](Group#errors-of-collectives), this
    /// call returns an error if the group fails, if the ranks' calls do not match, or if a rank has left the
    /// group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Reduce")]
    #[doc(alias = "MPI_Ireduce")]
    pub fn reduce<T: Pod>(
        &self,
        data: &[T],
        reduction: impl Reduce<T>,
        root: usize,
    ) -> impl Future<Output = Result<Option<Vec<T>>>> + Send {
        let result = self.on_copy(
            self.planner().reduce(data.len(), reduction, root),
            cast_slice(data),
        );
        async move { Ok(Some(result.await?).filter(|_| self.rank() == root)) }
    }

    /// Combines the `data` of all ranks element by element, cuts the result into one equal share for each
    /// rank, and returns this rank's share.
    ///
    /// All ranks must pass the same reduction, length and element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::job::{Group, Reduction};
    ///
    /// let group = Group::join().await?;
    /// let gradient = vec![0.5_f32; 100 * group.size()];
    /// let share = group.reduce_scatter(&gradient, Reduction::Average).await?;
    /// assert_eq!(share, [0.5; 100]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the length of `data` is not a multiple of
    /// the group's size, or if the reduction does not suit the element type. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Reduce_scatter_block")]
    pub fn reduce_scatter<T: Pod>(
        &self,
        data: &[T],
        reduction: impl Reduce<T>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send {
        self.on_copy(
            self.planner().reduce_scatter(data.len(), None, reduction),
            cast_slice(data),
        )
    }

    /// Combines the `data` of all ranks element by element, cuts the result into one equal share for each
    /// rank, and writes this rank's share into `result`.
    ///
    /// `result` must have exactly the length of one share. For large data this is much faster than
    /// [`reduce_scatter`](Self::reduce_scatter), because it does not allocate the result.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::job::Reduction;
    ///
    /// let data = vec![1_usize; 4 * group.size()];
    /// let mut share = [0_usize; 4];
    /// group.reduce_scatter_into(&data, &mut share, Reduction::Sum).await?;
    /// assert_eq!(share, [group.size(); 4]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the length of `data` is not a multiple of
    /// the group's size, if `result` has the wrong length, or if the reduction does not suit the element
    /// type. Like [every collective](Group#errors-of-collectives), this call returns an error if the group
    /// fails, if the ranks' calls do not match, or if a rank has left the group. After an error, `result` may
    /// be partly overwritten.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method. If you drop the future, the collective
    /// [finishes in the background](Group#cancel-safety-of-collectives), and `result` may be left partly
    /// overwritten. With more than 256 KiB of data, keep polling the future or drop it, because the
    /// collective may otherwise make no progress.
    #[doc(alias = "reduce_scatter_tensor")]
    pub fn reduce_scatter_into<'a, T: Pod>(
        &'a self,
        data: &'a [T],
        result: &'a mut [T],
        reduction: impl Reduce<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let plan = self.planner().reduce_scatter(data.len(), None, reduction);
        self.in_place(plan, Some(cast_slice(data)), cast_slice_mut(result))
    }

    /// Combines the `data` of all ranks element by element, cuts the result into shares of the given lengths,
    /// and returns this rank's share.
    ///
    /// Rank 0 gets the first `counts[0]` elements, rank 1 gets the next `counts[1]`, and so on. All ranks
    /// must pass the same counts, reduction and element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::job::Reduction;
    ///
    /// // Rank 0 gets one element, rank 1 gets two, and so on.
    /// let counts = Vec::from_iter(1..=group.size());
    /// let data = vec![1_usize; counts.iter().sum::<usize>()];
    /// let share = group.reduce_scatter_uneven(&data, &counts, Reduction::Sum).await?;
    /// assert_eq!(share, vec![group.size(); group.rank() + 1]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is not one count for each rank, if
    /// the counts do not add up to the length of `data`, or if the reduction does not suit the element type.
    /// Like [every collective](Group#errors-of-collectives), this call returns an error if the group fails,
    /// if the ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Reduce_scatter")]
    pub fn reduce_scatter_uneven<T: Pod>(
        &self,
        data: &[T],
        counts: &[usize],
        reduction: impl Reduce<T>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send {
        self.on_copy(
            self.planner()
                .reduce_scatter(data.len(), Some(counts), reduction),
            cast_slice(data),
        )
    }

    /// Combines the `data` of the ranks from 0 up to and including this one, and replaces `data` with the
    /// result.
    ///
    /// The data is combined element by element, in the order of the ranks. All ranks must pass the same
    /// reduction, length and element type.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::job::Reduction;
    ///
    /// let mut running_total = [10_usize];
    /// group.scan(&mut running_total, Reduction::Sum).await?;
    /// assert_eq!(running_total, [10 * (group.rank() + 1)]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the reduction does not suit the element
    /// type. Like [every collective](Group#errors-of-collectives), this call returns an error if the group
    /// fails, if the ranks' calls do not match, or if a rank has left the group. After an error, `data` may
    /// be partly overwritten.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method. If you drop the future, the collective
    /// [finishes in the background](Group#cancel-safety-of-collectives), and `data` may be left partly
    /// overwritten. With more than 256 KiB of data, keep polling the future or drop it, because the
    /// collective may otherwise make no progress.
    #[doc(alias = "MPI_Scan")]
    #[doc(alias = "prefix_sum")]
    pub fn scan<'a, T: Pod>(
        &'a self,
        data: &'a mut [T],
        reduction: impl Reduce<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.in_place(
            self.planner().scan(Kind::Scan, data.len(), reduction),
            None,
            cast_slice_mut(data),
        )
    }

    /// Combines the `data` of the ranks before this one, and returns the result. Rank 0 has no ranks before
    /// it, and gets `None`.
    ///
    /// The data is combined element by element, in the order of the ranks. All ranks must pass the same
    /// reduction, length and element type. A typical use is to find the offset of each rank's part in a
    /// shared file.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::job::{Group, Reduction};
    ///
    /// let group = Group::join().await?;
    /// let before = group.exclusive_scan(&[10_usize], Reduction::Sum).await?;
    /// assert_eq!(before.map_or(0, |sums| sums[0]), 10 * group.rank());
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the reduction does not suit the element
    /// type. Like [every collective](Group#errors-of-collectives), this call returns an error if the group
    /// fails, if the ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective copies its input and starts when you call the method. If you drop the future, the
    /// collective [finishes in the background](Group#cancel-safety-of-collectives), and this rank's result is
    /// discarded.
    #[doc(alias = "MPI_Exscan")]
    pub fn exclusive_scan<T: Pod>(
        &self,
        data: &[T],
        reduction: impl Reduce<T>,
    ) -> impl Future<Output = Result<Option<Vec<T>>>> + Send {
        let result = self.on_copy(
            self.planner()
                .scan(Kind::ExclusiveScan, data.len(), reduction),
            cast_slice(data),
        );
        async move { Ok(Some(result.await?).filter(|_| self.rank() > 0)) }
    }
}
