//! Sorts a rail's plain messages among the windows and origins that share it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use tokio::sync::Notify;

use super::signal::{decode, endpoint_closed};
use crate::{Dispatcher, Endpoint, Result};

/// An endpoint keeps 256 unread messages, and tcp reads nothing that comes behind further ones.
const CROWD: usize = 128;

/// There is no task for this, which would cost a change of thread: whoever waits sorts for the rest.
#[derive(Default)]
pub(in crate::job) struct Mailboxes {
    sorted: Arc<Sorted>,
    /// The rail's, unless its plain messages are the user's.
    endpoint: Option<Endpoint>,
    /// Sorts while nobody waits, once there is a crowd.
    sorter: OnceLock<Dispatcher>,
}

#[derive(Default)]
struct Sorted {
    /// By the number of their owner. The protocol never has two signals on the way to one.
    unread: Mutex<BTreeMap<u32, Option<u64>>>,
    news: Notify,
}

impl Mailboxes {
    pub(in crate::job) fn owning(endpoint: Endpoint) -> Self {
        Self {
            endpoint: Some(endpoint),
            ..Self::default()
        }
    }

    pub(super) fn open(&self, number: u32) {
        self.sorted.unread().insert(number, None);
        let is_crowded = self.sorted.unread().len() > CROWD;
        if let Some(endpoint) = self.endpoint.as_ref().filter(|_| is_crowded) {
            let sorted = Arc::clone(&self.sorted);
            self.sorter.get_or_init(|| {
                endpoint.messages().dispatch(move |item| {
                    if let Some(Ok((owner, count))) = item.map(|message| decode(&message?)) {
                        sorted.file(owner, count);
                    }
                })
            });
        }
    }

    pub(super) fn close(&self, number: u32) {
        self.sorted.unread().remove(&number);
    }

    /// Gives the count in the next signal for `number`. It is cancel safe.
    pub(super) async fn recv(&self, endpoint: &Endpoint, number: u32) -> Result<u64> {
        loop {
            let news = self.sorted.news.notified();
            if let Some(count) = self.sorted.unread().get_mut(&number).and_then(Option::take) {
                return Ok(count);
            }
            let message = tokio::select! {
                biased;
                () = news => continue,
                message = endpoint.recv() => message?.ok_or_else(endpoint_closed)?,
            };
            let (owner, count) = decode(&message)?;
            if owner == number {
                return Ok(count);
            }
            self.sorted.file(owner, count);
        }
    }
}

impl Sorted {
    fn file(&self, owner: u32, count: u64) {
        self.unread()
            .entry(owner)
            .and_modify(|unread| *unread = Some(count));
        self.news.notify_waiters();
    }

    fn unread(&self) -> MutexGuard<'_, BTreeMap<u32, Option<u64>>> {
        self.unread.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
