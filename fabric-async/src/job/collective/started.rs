//! A collective that has its place in the order, as its caller holds it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytemuck::allocation::BoxBytes;

use super::memory::Memory;
use super::operation::Operation;
use super::plan::Work;
use crate::job::group::Shared;
use crate::job::wire;
use crate::process::is_forked_child;
use crate::{Error, Result};

/// The caller's hold on a collective that has its place. Dropping it leaves that to the background.
pub(super) struct Started<'g, 'a> {
    shared: &'g Shared,
    /// `None` once it is over.
    operation: Option<Arc<Operation>>,
    /// An earlier collective that works in place, and may be what the other ranks are waiting for.
    earlier: Option<Arc<Operation>>,
    /// Where the result goes, unless it is returned.
    pub(super) memory: Memory<'a>,
    /// The size of its data.
    len: usize,
}

impl<'g, 'a> Started<'g, 'a> {
    /// With no `owned` data, it works on `memory` in place.
    #[inline]
    pub(super) fn new(
        shared: &'g Arc<Shared>,
        work: Work,
        owned: Result<Option<BoxBytes>>,
        memory: Memory<'a>,
    ) -> Result<Self> {
        // The others would pair their call with this rank's next.
        let owned = owned.map_err(|error| fail_here(shared, &error))?;
        let len = owned.as_ref().map_or(memory.len(), |owned| owned.len());
        let (operation, earlier) = shared.collectives.enter(shared, work, owned)?;
        Ok(Self {
            shared,
            operation: Some(operation),
            earlier,
            memory,
            len,
        })
    }

    pub(super) fn number(&self) -> u64 {
        self.operation.as_ref().expect("it is not finished").number
    }

    /// For one that runs in the background, where waiting does not mean that the rank's program is.
    pub(super) fn ignore_stalls(&mut self) {
        self.earlier = None;
    }

    /// Gives the data, unless it worked in place.
    pub(super) async fn finish(&mut self) -> Result<Option<BoxBytes>> {
        let (shared, limit) = (self.shared, self.shared.health.limit());
        let earlier = self.earlier.take();
        let mut stalled =
            earlier.map(|earlier| Box::pin(earlier.until_stalled(shared.rank, limit)));
        poll_fn(|cx| {
            let operation = self.operation.as_ref().expect("it is finished only once");
            if let Poll::Ready(result) = operation.poll(cx, &mut self.memory) {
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
            (operation.detach(&self.memory)).map_err(|error| fail_here(shared, &error))
        });
        if let Err(failure) = detached {
            collectives.cancel_all(&failure);
        }
    }
}

fn fail_here(shared: &Shared, error: &Error) -> Error {
    shared.fail(wire::about(format_args!("rank {}", shared.rank), error))
}
