//! Barrier, broadcast, all-gather and all-reduce.

mod call;
mod element;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod operation;
mod progress;
mod queue;
mod reduction;
mod run;
mod schedule;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use crate::Annotate;
use crate::process::is_forked_child;
use bytemuck::Pod;
use bytemuck::allocation::{BoxBytes, from_box_bytes, try_zeroed_slice_box};

use self::call::{Call, Kind};
use self::element::Element;
use self::operation::Operation;
pub(super) use self::queue::Collectives;
use self::reduction::Combine;
pub use self::reduction::{Number, Reduction};
pub(super) use self::run::Position;
use super::Group;
use super::group::Shared;
use crate::{Error, ErrorKind, Result};

/// The most data that is always copied at the call. Copying more would double the memory and add to the
/// time of a large all-reduce, so that works in place unless other collectives are unfinished.
const COPY_LIMIT: usize = 256 * 1024;

/// The caller's hold on a collective that has its place. Dropping it leaves that to the background.
struct Started<'g, 'a> {
    shared: &'g Shared,
    /// `None` once it is over.
    operation: Option<Arc<Operation>>,
    /// An earlier collective that works in place, and may be what the other ranks are waiting for.
    earlier: Option<Arc<Operation>>,
    /// Where the result goes, unless it is returned.
    data: &'a mut [u8],
    /// The size of its data.
    len: usize,
}

impl Group {
    /// Waits until every rank has called this.
    ///
    /// # Errors
    ///
    /// The group's [failure](Self::failed), which includes ranks calling different collectives;
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if a rank has left without calling this one; and
    /// [`Closed`](ErrorKind::Closed) if this rank has left.
    ///
    /// # Cancel safety
    ///
    /// A collective takes its place in the order when it is called, before its future is polled. If the
    /// future is dropped, forgotten or not polled, the collective finishes in the background and the
    /// other ranks notice nothing. Another call is a new collective. Note that `select!` makes the call
    /// even in a branch that is disabled.
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send {
        self.on_slice(Kind::Barrier, &mut [], keep)
    }

    /// Copies the `data` of rank `root` into that of every other, which must have the same length and
    /// element type.
    ///
    /// Types are compared by their size and their path, apart from the crate's name. Ranks that mean to
    /// read the bytes as different types must cast them first, for example with `bytemuck`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank, which also fails the group unless
    /// every rank makes that mistake. Otherwise as for [`barrier`](Self::barrier). After an error, `data`
    /// may be partly overwritten.
    ///
    /// # Cancel safety
    ///
    /// As for [`all_reduce`](Self::all_reduce).
    pub fn broadcast<T: Pod>(
        &self,
        data: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let (data, element) = (bytemuck::cast_slice_mut(data), Element::of::<T>());
        let started = match self.shared().check_rank(root) {
            Ok(()) => Ok(self.on_slice(Kind::Broadcast { root, element }, data, keep)),
            Err(error) => {
                // It takes its place all the same, or the others would pair theirs with this rank's next.
                drop(self.on_slice(Kind::BadBroadcast { root }, &mut [], keep));
                Err(error.during("broadcast"))
            }
        };
        async { started?.await }
    }

    /// Gives every rank's `data`, one after another in the order of ranks. All must have the same length
    /// and element type, which is compared as in a [`broadcast`](Self::broadcast).
    ///
    /// # Errors
    ///
    /// [`Exhausted`](ErrorKind::Exhausted) if there is no memory for the result, which fails the group.
    /// Otherwise as for [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    ///
    /// As for [`barrier`](Self::barrier).
    pub fn all_gather<T: Pod>(&self, data: &[T]) -> impl Future<Output = Result<Vec<T>>> + Send {
        let (shared, element) = (self.shared(), Element::of::<T>());
        let call = Call {
            kind: Kind::AllGather { element },
            len: size_of_val(data),
        };
        let count = data.len().saturating_mul(self.size());
        let all = try_zeroed_slice_box::<T>(count).map_err(|()| no_memory());
        let all = all.map(|all| {
            let mut all = BoxBytes::from(all);
            all[self.rank() * call.len..][..call.len].copy_from_slice(bytemuck::cast_slice(data));
            Some(all)
        });
        let started = Started::new(shared, (call, keep), all, &mut []);
        async move {
            let all = async { started?.finish().await }.await;
            let all = all.during("all_gather")?.map(from_box_bytes::<[T]>);
            let mut all = all.unwrap_or_default().into_vec();
            // Bytes cannot say how many elements of no size they hold.
            all.resize(count, T::zeroed());
            Ok(all)
        }
    }

    /// Combines every rank's `data`, element by element, and leaves the result in each. All must have the
    /// same length and element type.
    ///
    /// The order of operations depends only on the group's size and the data's length. So floats come
    /// out the same on every rank and in every run, to the bit.
    ///
    /// # Errors
    ///
    /// As for [`barrier`](Self::barrier). After an error, `data` may be partly combined.
    ///
    /// # Cancel safety
    ///
    /// As for [`barrier`](Self::barrier). If the future is dropped, `data` may be partly overwritten.
    ///
    /// With over 256 KiB of data and no other collective unfinished, it works on `data` in place. It
    /// then moves only while its future is polled, or after that is dropped. If this rank leaves it
    /// unpolled for the [time limit](super::GroupBuilder::timeout) while it awaits a later collective or
    /// [`leave`](Self::leave), the group fails.
    pub fn all_reduce<T: Number>(
        &self,
        data: &mut [T],
        reduction: Reduction,
    ) -> impl Future<Output = Result<()>> + Send {
        let kind = Kind::all_reduce::<T>(reduction);
        self.on_slice(
            kind,
            bytemuck::cast_slice_mut(data),
            reduction.combine::<T>(),
        )
    }

    /// Starts a collective that leaves its result in `data`.
    fn on_slice(
        &self,
        kind: Kind,
        data: &mut [u8],
        combine: Combine,
    ) -> impl Future<Output = Result<()>> + Send {
        let (shared, len) = (self.shared(), data.len());
        // Of two that worked in place, two ranks could each await a different one.
        let copy = match len > COPY_LIMIT && (is_forked_child() || shared.collectives.is_idle()) {
            true => Ok(None),
            false => copy_of(data).map(Some),
        };
        let started = Started::new(shared, (Call { kind, len }, combine), copy, data);
        async move {
            let mut started = started.during(kind.name())?;
            if let Some(result) = started.finish().await.during(kind.name())? {
                started.data.copy_from_slice(&result);
            }
            Ok(())
        }
    }
}

impl<'g, 'a> Started<'g, 'a> {
    /// With no `owned` data, it works on `data` in place.
    fn new(
        shared: &'g Arc<Shared>,
        call: (Call, Combine),
        owned: Result<Option<BoxBytes>>,
        data: &'a mut [u8],
    ) -> Result<Self> {
        // The others would pair their call with this rank's next.
        let owned = owned.map_err(|error| fail_here(shared, &error))?;
        let len = owned.as_ref().map_or(data.len(), |owned| owned.len());
        let (operation, earlier) = shared.collectives.enter(shared, call, owned)?;
        Ok(Self {
            shared,
            operation: Some(operation),
            earlier,
            data,
            len,
        })
    }

    /// Gives the data, unless it worked in place.
    async fn finish(&mut self) -> Result<Option<BoxBytes>> {
        let (shared, limit) = (self.shared, self.shared.health.limit());
        let earlier = self.earlier.take();
        let mut stalled =
            earlier.map(|earlier| Box::pin(earlier.until_stalled(shared.rank, limit)));
        poll_fn(|cx| {
            let operation = self.operation.as_ref().expect("it is finished only once");
            if let Poll::Ready(result) = operation.poll(cx, self.data) {
                self.operation = None;
                return Poll::Ready(result);
            }
            let Some(stalled) = &mut stalled else {
                return Poll::Pending;
            };
            Poll::Ready(Err(shared.fail(ready!(stalled.as_mut().poll(cx)))))
        })
        .await
    }
}

impl Drop for Started<'_, '_> {
    fn drop(&mut self) {
        let (Some(operation), shared) = (self.operation.take(), self.shared) else {
            return;
        };
        if is_forked_child() {
            return std::mem::forget(operation);
        }
        let collectives = &shared.collectives;
        let detached = shared.health.check().and_then(|()| {
            let counted = collectives.count_dropped(shared.rank, operation.number, self.len);
            counted.map_err(|error| shared.fail(error))?;
            (operation.detach(self.data)).map_err(|error| fail_here(shared, &error))
        });
        if let Err(failure) = detached {
            collectives.cancel_all(&failure);
        }
    }
}

fn copy_of(data: &[u8]) -> Result<BoxBytes> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(data.len())
        .map_err(|_| no_memory())?;
    copy.extend_from_slice(data);
    Ok(copy.into_boxed_slice().into())
}

fn no_memory() -> Error {
    Error::new(
        ErrorKind::Exhausted,
        "there is no memory for a collective's data",
    )
}

fn fail_here(shared: &Shared, error: &Error) -> Error {
    shared.fail(super::wire::about(
        format_args!("rank {}", shared.rank),
        error,
    ))
}

/// For the collectives that combine nothing.
fn keep(_: &mut [u8], _: &[u8]) {}
