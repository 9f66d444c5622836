//! Sorts a rail's plain messages among the windows and origins that share it.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use super::signal::{decode, endpoint_closed};
use crate::{Endpoint, Result};

/// There is no task for this, which would cost a change of thread: whoever waits sorts for the rest.
#[derive(Default)]
pub(in crate::job) struct Mailboxes {
    /// By the number of their owner. The protocol never has two signals on the way to one.
    unread: Mutex<BTreeMap<u32, Option<u64>>>,
    sorted: Notify,
}

impl Mailboxes {
    pub(super) fn open(&self, number: u32) {
        self.unread().insert(number, None);
    }

    pub(super) fn close(&self, number: u32) {
        self.unread().remove(&number);
    }

    /// Gives the count in the next signal for `number`. It is cancel safe.
    pub(super) async fn recv(&self, endpoint: &Endpoint, number: u32) -> Result<u64> {
        loop {
            let sorted = self.sorted.notified();
            if let Some(count) = self.unread().get_mut(&number).and_then(Option::take) {
                return Ok(count);
            }
            let message = tokio::select! {
                biased;
                () = sorted => continue,
                message = endpoint.recv() => message?.ok_or_else(endpoint_closed)?,
            };
            let (owner, count) = decode(&message)?;
            if owner == number {
                return Ok(count);
            }
            self.unread()
                .entry(owner)
                .and_modify(|unread| *unread = Some(count));
            self.sorted.notify_waiters();
        }
    }

    fn unread(&self) -> MutexGuard<'_, BTreeMap<u32, Option<u64>>> {
        self.unread.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
