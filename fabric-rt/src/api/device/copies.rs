//! A copy between a device and its mirror, which keeps both alive until it has ended (rule 1).

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use super::{DeviceRegion, Work};
use crate::base::error::Result;
use crate::runtime::own_runtime;

/// `None` once it has ended. The mutex only makes it `Sync`.
pub(crate) struct Copying(Mutex<Option<(Work, ManuallyDrop<DeviceRegion>)>>);

impl Copying {
    pub(super) fn new(work: Work, range: DeviceRegion) -> Self {
        Self(Mutex::new(Some((work, ManuallyDrop::new(range)))))
    }

    fn running(&mut self) -> &mut Option<(Work, ManuallyDrop<DeviceRegion>)> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Future for Copying {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let running = self.get_mut().running();
        let Some((work, _)) = running else {
            return Poll::Ready(Ok(()));
        };
        let result = ready!(work.as_mut().poll(cx));
        if let Some((_, range)) = running.take() {
            drop(ManuallyDrop::into_inner(range));
        }
        Poll::Ready(result)
    }
}

impl Drop for Copying {
    /// If the end cannot be awaited, the memory is leaked.
    fn drop(&mut self) {
        if let Some((work, range)) = self.running().take()
            && let Ok(runtime) = own_runtime()
        {
            runtime.spawn(async move {
                let _ = work.await;
                drop(ManuallyDrop::into_inner(range));
            });
        }
    }
}
