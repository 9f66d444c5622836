//! State behind a lock, for whose changes futures can wait.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use event_listener::{Event, EventListener};

/// Unlike Tokio's `watch`, a waiter can take something from the state, and can be a named future.
pub(super) struct Watched<T> {
    state: Mutex<T>,
    changed: Event,
}

impl<T> Watched<T> {
    pub(super) fn new(state: T) -> Self {
        Self {
            state: Mutex::new(state),
            changed: Event::new(),
        }
    }

    /// For what no waiter needs to hear of.
    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.notify();
        result
    }

    /// For a change that a waiter's own check has made.
    pub(super) fn notify(&self) {
        self.changed.notify(usize::MAX);
    }

    pub(super) async fn until<R>(&self, mut check: impl FnMut(&mut T) -> Option<R>) -> R {
        let mut listener = None;
        poll_fn(|cx| self.poll_until(&mut listener, cx, &mut check)).await
    }

    pub(super) fn poll_until<R>(
        &self,
        listener: &mut Option<EventListener>,
        cx: &mut Context<'_>,
        mut check: impl FnMut(&mut T) -> Option<R>,
    ) -> Poll<R> {
        loop {
            if let Some(waiting) = listener {
                ready!(Pin::new(waiting).poll(cx));
                *listener = None;
            }
            let mut state = self.lock();
            match check(&mut state) {
                Some(result) => return Poll::Ready(result),
                None => *listener = Some(self.changed.listen()),
            }
        }
    }
}
