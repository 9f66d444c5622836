//! Spinning, for futures that the library does not define.

use std::task::{Context, Poll};

use crate::api::Domain;
use crate::runtime::{Pace, Wait};

/// Lets a future of your own poll the domain's completion queues while it waits for a [message
/// handler](crate::Messages::dispatch).
///
/// You get one from [`Domain::assist`]. Without it, the domain's thread has to wake up, run the handler and
/// then wake your task. With it, your task usually finds the message and runs the handler itself, which saves
/// two thread switches.
///
/// An `Assist` follows the domain's [policy](crate::Policy), and stops polling when the spin window is over.
/// It is only an optimisation: when it returns `Pending`, your future must still register its waker where the
/// handler will wake it.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// use std::future::poll_fn;
///
/// let (outbox, mut inbox) = tokio::sync::mpsc::unbounded_channel();
/// let _dispatcher = receiver.messages().dispatch(move |item| {
///     if let Some(Ok(message)) = item {
///         let _ = outbox.send(message);
///     }
/// });
/// peer.send("hello").await?;
///
/// let mut assist = receiver.domain().assist();
/// let message = poll_fn(|cx| {
///     let _ = assist.poll_spin(cx, || !inbox.is_empty());
///     // If there is still no message, this registers the waker.
///     inbox.poll_recv(cx)
/// })
/// .await;
/// assist.reset();
/// assert_eq!(message.unwrap(), "hello");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Assist {
    domain: Domain,
    wait: Wait,
    takes_watcher: bool,
}

impl Assist {
    pub(crate) fn new(domain: &Domain, takes_watcher: bool) -> Self {
        Self {
            domain: domain.clone(),
            wait: Wait::default(),
            takes_watcher,
        }
    }

    /// Polls the completion queues until something completes, for some tens of microseconds at most, and then
    /// returns `Ready` if `is_done` returns `true`.
    ///
    /// Otherwise it returns `Pending`. While the spin window lasts, it also schedules the task to be polled
    /// again. After that, only your own waker wakes the task.
    #[inline]
    pub fn poll_spin(&mut self, cx: &mut Context<'_>, is_done: impl Fn() -> bool) -> Poll<()> {
        (self.wait).poll_unlocked(
            self.domain.shared(),
            cx,
            (Pace::Eager, self.takes_watcher),
            is_done,
        )
    }

    /// Polls the completion queues once, and then returns `Ready` if `is_done` returns `true`.
    ///
    /// Otherwise it returns `Pending`, and schedules the task to be polled again for up to three spin
    /// windows. Use it instead of [`poll_spin`](Self::poll_spin) when other tasks must run before the awaited
    /// message can arrive.
    #[inline]
    pub fn poll_once(&mut self, cx: &mut Context<'_>, is_done: impl Fn() -> bool) -> Poll<()> {
        (self.wait).poll_unlocked(
            self.domain.shared(),
            cx,
            (Pace::Yielding, self.takes_watcher),
            is_done,
        )
    }

    /// Polls the completion queues once without waiting, and keeps the domain's thread from polling them for
    /// about a millisecond.
    ///
    /// A task that moves bulk data can call this between copies, so that it does not compete with that
    /// thread.
    #[inline]
    pub fn turn(&mut self) {
        let shared = self.domain.shared();
        shared.progress_once(&mut shared.lock());
    }

    /// Ends the current wait, so that the next one gets a full spin window. Call it when your future
    /// completes or is abandoned after a poll of this `Assist` returned `Pending`.
    #[inline]
    pub fn reset(&mut self) {
        self.wait.cancel(self.domain.shared());
    }
}

impl Drop for Assist {
    fn drop(&mut self) {
        self.reset();
    }
}
