//! Join handles, aborting, and keeping a task's panics within the task.

use std::any::Any;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

use super::tasks::{Task, Tasks};
use crate::base::error::{Error, ErrorKind};

type Panic = Box<dyn Any + Send>;

/// A handle to a task that runs on a domain's thread. Await it to get the task's result.
///
/// [`Domain::spawn`](crate::Domain::spawn) returns it. If you drop the handle, the task keeps running for as
/// long as the domain does.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let domain = fabric_async::Domain::builder().provider("local").build()?;
/// let task = domain.spawn(async { 6 * 7 });
/// assert_eq!(task.await?, 42);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Awaiting the handle returns a [`JoinError`] if the task panicked or was cancelled.
///
/// # Cancel safety
///
/// Awaiting `&mut JoinHandle` is cancel safe. If that future is dropped, you can await the handle again.
pub struct JoinHandle<T> {
    /// `None` only while being dropped.
    task: Option<async_task::FallibleTask<Ending<T>, Arc<Tasks>>>,
    is_aborted: Arc<AtomicBool>,
    waker: Waker,
    /// A handle that keeps the domain running.
    domain: Option<Arc<dyn Send + Sync + RefUnwindSafe + UnwindSafe>>,
}

/// The reason why a task returned no result. Either the task panicked, or it was cancelled by
/// [`JoinHandle::abort`] or by the shutdown of its domain.
///
/// A panic stays within its task, so the domain and its other tasks keep running.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let domain = fabric_async::Domain::builder().provider("local").build()?;
/// let task = domain.spawn(async { "many".parse::<u32>().expect("a number") });
/// let error = task.await.unwrap_err();
/// assert!(error.is_panic());
/// assert!(error.to_string().contains("a number"));
/// # Ok(()) }
/// ```
pub struct JoinError {
    // The mutex makes the error `Sync`.
    panic: Option<Mutex<Panic>>,
}

impl<T> JoinHandle<T> {
    pub(super) fn new(task: Task<Ending<T>>, is_aborted: Arc<AtomicBool>, waker: Waker) -> Self {
        Self {
            task: Some(task.fallible()),
            is_aborted,
            waker,
            domain: None,
        }
    }

    pub(crate) fn keeping(
        mut self,
        domain: Arc<dyn Send + Sync + RefUnwindSafe + UnwindSafe>,
    ) -> Self {
        self.domain = Some(domain);
        self
    }

    /// Cancels the task. The domain's thread drops the task's future instead of polling it again.
    ///
    /// Awaiting the handle then returns a [cancellation error](JoinError::is_cancelled), unless the task had
    /// already finished.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let task = domain.spawn(std::future::pending::<()>());
    /// task.abort();
    /// assert!(task.await.unwrap_err().is_cancelled());
    /// # Ok(()) }
    /// ```
    pub fn abort(&self) {
        self.is_aborted.store(true, Ordering::Relaxed);
        self.waker.wake_by_ref();
    }

    /// Returns whether the task has ended, by returning, by panicking or by being cancelled.
    pub fn is_finished(&self) -> bool {
        self.task.as_ref().is_none_or(|task| task.is_finished())
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let task = self.task.as_mut().expect("the task is taken only on drop");
        Pin::new(task).poll(cx).map(|ending| {
            let result = ending.and_then(|mut ending| ending.0.take());
            result.unwrap_or(Err(JoinError::CANCELLED))
        })
    }
}

impl<T> Drop for JoinHandle<T> {
    fn drop(&mut self) {
        if let Some(task) = self.task.take() {
            task.detach();
        }
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle")
            .field("is_finished", &self.is_finished())
            .finish()
    }
}

impl JoinError {
    const CANCELLED: Self = Self { panic: None };

    /// Returns whether the task was cancelled, either by an abort or by the shutdown of its domain.
    pub fn is_cancelled(&self) -> bool {
        self.panic.is_none()
    }

    /// Returns whether the task panicked.
    pub fn is_panic(&self) -> bool {
        self.panic.is_some()
    }

    /// Returns the value with which the task panicked. You can pass it to [`std::panic::resume_unwind`].
    ///
    /// # Errors
    ///
    /// Returns the error itself if the task was cancelled and did not panic.
    pub fn try_into_panic(mut self) -> Result<Box<dyn Any + Send>, Self> {
        let panic = self.panic.take().ok_or(Self::CANCELLED)?;
        Ok(panic.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl fmt::Display for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(panic) = &self.panic else {
            return f.write_str("the task was cancelled");
        };
        let panic = panic.lock().unwrap_or_else(PoisonError::into_inner);
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        match owned.or_else(|| panic.downcast_ref::<&str>().copied()) {
            Some(message) => write!(f, "the task panicked: {message}"),
            None => f.write_str("the task panicked"),
        }
    }
}

impl fmt::Debug for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for JoinError {}

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        let kind = if error.is_panic() {
            ErrorKind::Other
        } else {
            ErrorKind::Closed
        };
        Self::new(kind, error.to_string())
    }
}

impl From<JoinError> for std::io::Error {
    fn from(error: JoinError) -> Self {
        Error::from(error).into()
    }
}

/// A value whose destructor may panic without harm. `async-task` would abort the process.
pub(super) struct Contained<T>(Option<T>);

pub(super) type Ending<T> = Contained<Result<T, JoinError>>;

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        crate::base::foreign::contain(|| drop(value));
    }
}

/// A task's future, with its abort flag and its entry among the living.
pub(super) struct Supervised<F> {
    future: Contained<Pin<Box<F>>>,
    is_aborted: Arc<AtomicBool>,
    tasks: Arc<Tasks>,
    key: usize,
}

impl<F> Supervised<F> {
    pub(super) fn new(future: F, tasks: Arc<Tasks>, key: usize) -> Self {
        Self {
            future: Contained(Some(Box::pin(future))),
            is_aborted: Arc::default(),
            tasks,
            key,
        }
    }

    pub(super) fn abort_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.is_aborted)
    }
}

impl<F: Future> Future for Supervised<F> {
    type Output = Ending<F::Output>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let is_aborted = self.is_aborted.load(Ordering::Relaxed);
        let result = match self.future.0.as_mut().filter(|_| !is_aborted) {
            None => Err(JoinError::CANCELLED),
            Some(future) => {
                match panic::catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx))) {
                    Ok(Poll::Pending) => return Poll::Pending,
                    Ok(Poll::Ready(output)) => Ok(output),
                    Err(panic) => Err(JoinError {
                        panic: Some(Mutex::new(panic)),
                    }),
                }
            }
        };
        Poll::Ready(Contained(Some(result)))
    }
}

impl<F> Drop for Supervised<F> {
    fn drop(&mut self) {
        self.tasks.forget(self.key);
    }
}
