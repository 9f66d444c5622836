//! Tasks and deadlines of the library's own protocols.
//!
//! They run on a runtime that the library keeps, because the caller's may be absent, blocked, shut
//! down, or have a paused clock, and a peer must not mistake any of that for death.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use fabric_rt::internal::own_runtime;
pub(crate) use fabric_rt::internal::unblock;
use tokio::task::JoinHandle;

use crate::process::is_forked_child;
use crate::{Error, ErrorKind, Result};

/// A background task that ends when this is dropped. Awaiting it gives the task's output.
#[derive(Debug)]
pub(crate) struct Task<T>(JoinHandle<T>);

/// A value that a forked child can neither use nor drop, since it shares the value's sockets with its
/// parent, and lacks the threads that may hold its locks.
pub(crate) struct ParentOnly<T>(Option<T>);

#[inline]
pub(crate) fn refuse_forked_child() -> Result<()> {
    match is_forked_child() {
        true => own_runtime().map(drop),
        false => Ok(()),
    }
}

/// Starts a task that lasts no longer than its handle. It must not block.
pub(crate) fn spawn<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> Result<Task<T>> {
    Ok(Task(own_runtime()?.spawn(future)))
}

/// Starts a task that runs to its end. It must not block.
pub(crate) fn detach(future: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    own_runtime()?.spawn(future);
    Ok(())
}

/// Runs `make`, so that the sockets and timers that it makes can be polled on any executor.
pub(crate) fn enter<T>(make: impl FnOnce() -> T) -> Result<T> {
    let runtime = own_runtime()?;
    let _entered = runtime.enter();
    Ok(make())
}

/// Awaits `future` for at most `limit`. `awaited` completes "… did not come within".
pub(crate) async fn within<T>(
    limit: Duration,
    awaited: &str,
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    let outcome = enter(|| tokio::time::timeout(limit, future))?.await;
    outcome.unwrap_or_else(|_| {
        let cause = format!("{awaited} did not come within {limit:?}");
        Err(Error::new(ErrorKind::TimedOut, cause))
    })
}

impl<T> ParentOnly<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }

    #[inline]
    pub(crate) fn get(&self) -> Result<&T> {
        refuse_forked_child()?;
        Ok(self.0.as_ref().expect("it is taken only by a drop"))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> Result<&mut T> {
        refuse_forked_child()?;
        Ok(self.0.as_mut().expect("it is taken only by a drop"))
    }

    /// For the owner's destructor. In a forked child it gives nothing.
    pub(crate) fn take(&mut self) -> Option<T> {
        self.0.take_if(|_| !is_forked_child())
    }
}

impl<T> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        drop(self.take());
        std::mem::forget(self.0.take());
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        refuse_forked_child()?;
        let failed = |error| Error::new(ErrorKind::Other, format!("in the background, {error}"));
        Pin::new(&mut self.0).poll(cx).map_err(failed)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if !is_forked_child() {
            self.0.abort();
        }
    }
}
