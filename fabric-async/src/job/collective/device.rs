//! Collectives on device memory, which are staged through the host.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::Reduce;
use super::call::Kind;
use super::memory::{Memory, zeroed};
use super::plan::{Planned, Refused, Stage, check_width};
use super::started::Started;
use crate::device::DeviceRegion;
use crate::job::Group;
use crate::{Annotate, Result};

/// The collectives of a group for device memory that holds elements of type `T`. Get one from
/// [`Group::on_device`].
///
/// Each method is the same collective as the [`Group`] method of the same name, so other ranks may make the
/// matching call with host memory.
///
/// A collective takes its place in the order when you call the method. It waits for the kernels that were
/// launched before the call, and then passes the data through host memory. Await the collective before you
/// launch kernels that change its input or need its result.
///
/// ```no_run
/// # use fabric_async::device::DeviceRegion;
/// # use fabric_async::job::Group;
/// # async fn example(group: &Group, gradient: &DeviceRegion) -> fabric_async::Result<()> {
/// use fabric_async::job::Reduction;
///
/// // `gradient` is registered memory on a GPU.
/// group.on_device::<f32>().all_reduce(gradient, Reduction::Average).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Besides [the errors of every collective](Group#errors-of-collectives), each method returns
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a region does not hold a whole number of elements, or
/// if the region for the result has the wrong length. If the data cannot be copied from the device, the group
/// fails. If the result cannot be copied to the device, only this rank gets an error.
///
/// # Cancel safety
///
/// If you drop a future, its collective finishes in the background, and the other ranks notice nothing. The
/// result may or may not reach this rank's device. The collective may not have read its input yet, so do not
/// change that region afterwards.
pub struct DeviceCollectives<'a, T> {
    group: &'a Group,
    element: PhantomData<fn(T)>,
}

impl Group {
    /// Returns the collectives for [device memory](crate::device) that holds elements of type `T`.
    pub fn on_device<T: Pod>(&self) -> DeviceCollectives<'_, T> {
        DeviceCollectives {
            group: self,
            element: PhantomData,
        }
    }
}

impl<'a, T: Pod> DeviceCollectives<'a, T> {
    /// Copies the `data` of rank `root` into the `data` of every other rank.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank `root`, or if `data` is
    /// not a whole number of elements. The call also fails if a copy from or to the device fails, or with one
    /// of [the errors of every collective](Group#errors-of-collectives).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the collective finishes in the background, and its result may or may not reach
    /// `data`.
    pub fn broadcast(
        &self,
        data: &DeviceRegion,
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T> {
        self.start(
            Kind::Broadcast,
            data,
            data,
            self.group.planner().broadcast::<T>(data.len(), root),
        )
    }

    /// Combines the `data` of all ranks element by element, and replaces each rank's `data` with the result.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `data` is not a whole number of elements,
    /// or if the reduction does not suit the element type. The call also fails if a copy from or to the
    /// device fails, or with one of [the errors of every collective](Group#errors-of-collectives).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the collective finishes in the background, and its result may or may not reach
    /// `data`.
    pub fn all_reduce<R: Reduce<T>>(
        &self,
        data: &DeviceRegion,
        reduction: R,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T, R> {
        self.start(
            Kind::AllReduce,
            data,
            data,
            self.group.planner().all_reduce(count::<T>(data), reduction),
        )
    }

    /// Combines the `from` regions of all ranks element by element, and writes the result into the `to`
    /// region of rank `root`. The `to` region of every other rank is ignored.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank `root`, if the root's two
    /// regions differ in length, or if the reduction does not suit the element type. The call also fails if a
    /// copy from or to the device fails, or with one of
    /// [the errors of every collective](Group#errors-of-collectives).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the collective finishes in the background, and its result may or may not reach
    /// `to`.
    pub fn reduce<R: Reduce<T>>(
        &self,
        from: &DeviceRegion,
        to: &DeviceRegion,
        reduction: R,
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T, R> {
        self.start(
            Kind::Reduce,
            from,
            to,
            self.group
                .planner()
                .reduce(count::<T>(from), reduction, root),
        )
    }

    /// Combines the `from` regions of all ranks element by element, cuts the result into one equal share for
    /// each rank, and writes this rank's share into `to`.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `from` cannot be cut into equal shares, if
    /// `to` does not have the length of one share, or if the reduction does not suit the element type. The
    /// call also fails if a copy from or to the device fails, or with one of
    /// [the errors of every collective](Group#errors-of-collectives).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the collective finishes in the background, and its result may or may not reach
    /// `to`.
    pub fn reduce_scatter<R: Reduce<T>>(
        &self,
        from: &DeviceRegion,
        to: &DeviceRegion,
        reduction: R,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T, R> {
        self.start(
            Kind::ReduceScatter,
            from,
            to,
            self.group
                .planner()
                .reduce_scatter(count::<T>(from), None, reduction),
        )
    }

    /// Combines the `data` of the ranks from 0 up to and including this one, and replaces `data` with the
    /// result.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `data` is not a whole number of elements,
    /// or if the reduction does not suit the element type. The call also fails if a copy from or to the
    /// device fails, or with one of [the errors of every collective](Group#errors-of-collectives).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the collective finishes in the background, and its result may or may not reach
    /// `data`.
    pub fn scan<R: Reduce<T>>(
        &self,
        data: &DeviceRegion,
        reduction: R,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T, R> {
        self.start(
            Kind::Scan,
            data,
            data,
            self.group
                .planner()
                .scan(Kind::Scan, count::<T>(data), reduction),
        )
    }

    /// Writes the `from` region of every rank into `to`, concatenated in the order of the ranks.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `to` is not exactly as long as `from`
    /// times the size of the group. The call also fails if a copy from or to the device fails, or with one of
    /// [the errors of every collective](Group#errors-of-collectives).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the collective finishes in the background, and its result may or may not reach
    /// `to`.
    pub fn all_gather(
        &self,
        from: &DeviceRegion,
        to: &DeviceRegion,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T> {
        self.start(
            Kind::AllGather,
            from,
            to,
            Ok(self
                .group
                .planner()
                .all_gather::<T>(Kind::AllGather, from.len())),
        )
    }

    /// Writes the `from` region of every rank into the `to` region of rank `root`, concatenated in the order
    /// of the ranks. The `to` region of every other rank is ignored.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no rank `root`, or if the root's
    /// `to` is not exactly as long as `from` times the size of the group. The call also fails if a copy from
    /// or to the device fails, or with one of [the errors of every collective](Group#errors-of-collectives).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the collective finishes in the background, and its result may or may not reach
    /// `to`.
    pub fn gather(
        &self,
        from: &DeviceRegion,
        to: &DeviceRegion,
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T> {
        self.start(
            Kind::Gather,
            from,
            to,
            self.group.planner().gather::<T>(from.len(), root),
        )
    }

    /// Cuts `from` into one equal share for each rank, and sends each rank its share. Writes the shares that
    /// this rank received into `to`, in the order of their senders.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `from` cannot be cut into equal shares, or
    /// if the two regions differ in length. The call also fails if a copy from or to the device fails, or
    /// with one of [the errors of every collective](Group#errors-of-collectives).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the collective finishes in the background, and its result may or may not reach
    /// `to`.
    pub fn all_to_all(
        &self,
        from: &DeviceRegion,
        to: &DeviceRegion,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T> {
        self.start(
            Kind::AllToAll,
            from,
            to,
            self.group.planner().all_to_all::<T>(count::<T>(from)),
        )
    }

    fn start(
        &self,
        kind: Kind,
        from: &DeviceRegion,
        to: &DeviceRegion,
        plan: Planned,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, T> {
        let plan = check_width::<T>(kind)
            .and(plan)
            .and_then(|plan| match plan.output.len() {
                _ if !from.len().is_multiple_of(size_of::<T>()) => Err(Refused::new(
                    kind,
                    format!("{} bytes are no whole number of elements", from.len()),
                )),
                0 => Ok(plan),
                _ => plan.with_room_for(to.len()),
            });
        let started = plan
            .map_err(|refused| self.group.refuse(refused))
            .and_then(|mut plan| {
                plan.work
                    .stages
                    .insert(0, Stage::Input(Box::pin(from.download()), plan.input));
                let buffer = zeroed::<u8>(plan.len).map(Some);
                let started =
                    Started::new(self.group.shared(), plan.work, buffer, Memory::default())?;
                Ok((started, plan.output, to.clone()))
            });
        let finish = async move {
            let (mut started, output, to) = started?;
            let all = started.finish().await?.expect("it has a copy");
            let mut result = vec![0; output.len()];
            output.take(&mut result, &all);
            to.slice(..result.len())?.upload(&result).await
        };
        async move { finish.await.during(kind.name()) }
    }
}

fn count<T>(region: &DeviceRegion) -> usize {
    region.len() / size_of::<T>().max(1)
}

impl<T> fmt::Debug for DeviceCollectives<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceCollectives")
            .field(self.group)
            .finish()
    }
}
