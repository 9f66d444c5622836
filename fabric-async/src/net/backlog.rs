//! The clients that have finished their handshakes, and wait to be accepted.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use tokio::sync::{Notify, OwnedSemaphorePermit};

use super::handshake::Arrival;

/// A client, and its place in the backlog.
pub(super) type Waiting = (Arrival, OwnedSemaphorePermit);

#[derive(Default)]
pub(super) struct Backlog {
    state: Mutex<State>,
    /// It wakes every `accept`, since one that was woken alone might never be polled again.
    pub(super) has_changed: Notify,
}

#[derive(Default)]
struct State {
    clients: VecDeque<Waiting>,
    /// That of the latest `poll_accept`.
    waker: Option<Waker>,
    is_closed: bool,
}

impl Backlog {
    pub(super) fn push(&self, client: Waiting) {
        self.change(|state| match state.is_closed {
            true => VecDeque::from([client]),
            false => {
                state.clients.push_back(client);
                VecDeque::new()
            }
        });
    }

    /// Drops the clients that wait, and all later ones.
    pub(super) fn close(&self) {
        self.change(|state| {
            state.is_closed = true;
            std::mem::take(&mut state.clients)
        });
    }

    /// The next client, or `None` once no more will come. Without a context it leaves no waker.
    pub(super) fn poll_pop(&self, cx: Option<&Context<'_>>) -> Poll<Option<Waiting>> {
        let mut waker = cx.map(|cx| cx.waker().clone());
        let mut state = self.state();
        if !state.clients.is_empty() || state.is_closed {
            return Poll::Ready(state.clients.pop_front());
        }
        if waker.is_some() {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        Poll::Pending
    }

    /// The clients that `change` gives are dropped without the lock.
    fn change(&self, change: impl FnOnce(&mut State) -> VecDeque<Waiting>) {
        let mut state = self.state();
        let (_dropped, waker) = (change(&mut state), state.waker.take());
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        self.has_changed.notify_waiters();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
