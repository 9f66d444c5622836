//! The collectives. A `Plan` says what one does, a `Run` carries that out, and `Collectives` keeps them in order.

mod call;
mod device;
mod element;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod memory;
mod moves;
mod operation;
mod plan;
mod progress;
mod queue;
mod reduces;
mod reduction;
mod run;
mod schedule;
mod started;
mod uneven;

use bytemuck::Pod;
use bytemuck::allocation::from_box_bytes;

pub use self::device::DeviceCollectives;
use self::memory::{Memory, copy_of, zeroed};
use self::plan::{Planned, Refused};
pub(super) use self::queue::Collectives;
pub use self::reduction::{Located, Number, Reduce, Reduction};
pub(super) use self::run::Position;
use self::started::Started;
use super::Group;
use crate::process::is_forked_child;
use crate::{Annotate, Result};

/// The most data that is always copied at the call. Copying more would double the memory and add to the
/// time of a large all-reduce, so that works in place unless other collectives are unfinished.
const COPY_LIMIT: usize = 256 * 1024;

impl Group {
    /// A call that is refused takes its place all the same, or the others would pair theirs with this rank's next.
    #[cold]
    fn refuse(&self, refused: Refused) -> crate::Error {
        let (call, error) = *refused.0;
        let work = self.planner().nothing(call).work;
        drop(Started::new(
            self.shared(),
            work,
            copy_of(&[]).map(Some),
            Memory::default(),
        ));
        error.during(call.kind.name())
    }

    /// Starts a collective that leaves its result in `data`. Without an `input`, that is `data` too.
    #[inline]
    fn in_place<'a>(
        &'a self,
        plan: Planned,
        input: Option<&'a [u8]>,
        data: &'a mut [u8],
    ) -> impl Future<Output = Result<()>> + Send {
        let plan = plan.and_then(|plan| plan.with_room_for(data.len()));
        let started = plan
            .map_err(|refused| self.refuse(refused))
            .and_then(|plan| {
                let (shared, name) = (self.shared(), plan.work.call.kind.name());
                // Of two that worked in place, two ranks could each await a different one.
                let is_in_place = plan.input.len().max(plan.output.len()) > COPY_LIMIT
                    && plan.can_work_in_place()
                    && (is_forked_child() || shared.collectives.is_idle());
                let mut memory = Memory { data, input: &[] };
                let copy = match (is_in_place, input) {
                    (true, Some(input)) if plan.len > memory.len() => {
                        memory.input = input;
                        Ok(None)
                    }
                    (true, _) => {
                        input.inspect(|input| plan.input.fill(memory.data, input));
                        Ok(None)
                    }
                    (false, None) if plan.len == memory.len() => copy_of(memory.data).map(Some),
                    (false, _) => plan.buffer::<u8>(input.unwrap_or(memory.data)).map(Some),
                };
                Ok((
                    Started::new(shared, plan.work, copy, memory).during(name)?,
                    plan.output,
                    name,
                ))
            });
        async move {
            let (mut started, output, name) = started?;
            if let Some(result) = started.finish().await.during(name)? {
                output.take(started.memory.data, &result);
            }
            Ok(())
        }
    }

    /// Starts a collective on a copy of `data`, which gives its result.
    fn on_copy<'a, T: Pod>(
        &'a self,
        plan: Planned,
        data: &[u8],
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<'a, T> {
        let started = plan
            .map_err(|refused| self.refuse(refused))
            .and_then(|plan| {
                let (name, copy) = (plan.work.call.kind.name(), plan.buffer::<T>(data).map(Some));
                let started = Started::new(self.shared(), plan.work, copy, Memory::default());
                Ok((started.during(name)?, plan.output, name))
            });
        async move {
            let (mut started, output, name) = started?;
            let all = started.finish().await.during(name)?.expect("it has a copy");
            if output.conversion.is_none() && output.range == (0..all.len()) {
                return Ok(from_box_bytes::<[T]>(all).into_vec());
            }
            let mut result = zeroed::<T>(output.len()).during(name)?;
            output.take(&mut result, &all);
            Ok(from_box_bytes::<[T]>(result).into_vec())
        }
    }
}
