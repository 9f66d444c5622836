//! Brings a received message to a device.
//!
//! A receive goes through the mirror on both paths. One that is dropped must pass its message on, and
//! only the host can copy it under the domain's lock (rule 3).

use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};

use super::{DeviceRegion, Work};
use crate::api::memory::Part;
use crate::base::error::{Error, Result};
use crate::mem::{Direction, Memory};

pub(crate) struct Landing {
    range: DeviceRegion,
    /// The kernels that were using the range, until the copy has been added to them. The mutex only
    /// makes it `Sync`.
    work: Mutex<Option<Work>>,
    has_copy: bool,
}

impl Landing {
    pub(crate) fn for_buffer(buffer: &mut dyn Part) -> Result<Box<Self>> {
        let found = buffer.device_range(Direction::Incoming, false);
        let (range, kernels) = found.ok_or_else(|| Error::invalid("it is on no device"))?;
        Ok(Box::new(Self {
            range,
            work: Mutex::new(kernels),
            has_copy: false,
        }))
    }

    /// Where the provider puts the message. The buffer keeps it alive.
    pub(crate) fn room(&self) -> Result<Memory> {
        self.range.mirrored()
    }

    /// Polls the copy of a message of `size` bytes, which is in the room.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, size: usize) -> Poll<Result<()>> {
        let work = self.work.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !std::mem::replace(&mut self.has_copy, true) {
            let (kernels, range) = (work.take(), self.range.part(0, size));
            *work = Some(Box::pin(async move {
                if let Some(kernels) = kernels {
                    kernels.await?;
                }
                range.start_copy(Direction::Incoming).await
            }));
        }
        let polled = work
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |work| work.as_mut().poll(cx));
        if polled.is_ready() {
            *work = None;
        }
        polled
    }
}
