//! What an end has heard from its peer.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::Notify;

use super::notice::Notice;
use crate::job::group::setup::SETUP_LIMIT;
use crate::{Endpoint, Error, ErrorKind, Filter, Result};

#[derive(Default)]
pub(super) struct Heard {
    /// Its answer to a call, or its confirmation of one; `None` if it said goodbye first.
    pub(super) reply: OnceLock<Result<Option<Notice>>>,
    pub(super) goodbye: OnceLock<Option<u64>>,
    end: OnceLock<u64>,
    /// How many of its signals have left.
    sent: AtomicU64,
    news: Notify,
}

impl Heard {
    /// Takes the peer's notices. It goes on after a goodbye, which may be repeated.
    pub(super) async fn hear(&self, endpoint: Endpoint, tag: u64) {
        loop {
            let receive = endpoint.recv_matching(Vec::with_capacity(SETUP_LIMIT), Filter::tag(tag));
            let notice = match receive.await {
                Ok(Some(received)) => Notice::decode(received.buffer()),
                Ok(None) => Err(Error::new(ErrorKind::Closed, "the endpoint was shut down")),
                Err(error) => Err(error.into()),
            };
            match notice {
                Ok(Notice::Goodbye(sent)) => self.note_goodbye(sent),
                Ok(Notice::Progress(sent)) => _ = self.sent.fetch_max(sent, Ordering::Relaxed),
                Ok(Notice::End(count)) => _ = self.end.set(count),
                Ok(notice) => _ = self.reply.set(Ok(Some(notice))),
                Err(error) => {
                    _ = self.reply.set(Err(error));
                    self.note_goodbye(None);
                    return self.news.notify_waiters();
                }
            }
            self.news.notify_waiters();
        }
    }

    fn note_goodbye(&self, sent: Option<u64>) {
        _ = self.reply.set(Ok(None));
        _ = self.goodbye.set(sent);
        self.sent.fetch_max(sent.unwrap_or(0), Ordering::Relaxed);
    }

    /// Once the peer has ended: the number of all its signals, or `None` if it failed.
    pub(super) fn total(&self) -> Option<Option<u64>> {
        (self.goodbye.get().copied()).or_else(|| self.end.get().map(|&count| Some(count)))
    }

    pub(super) fn has_sent(&self, number: u64) -> bool {
        number < self.sent.load(Ordering::Relaxed)
    }

    /// Waits until `look` finds something.
    pub(super) async fn until<'a, T>(&'a self, look: impl Fn(&'a Self) -> Option<T>) -> T {
        loop {
            let news = self.news.notified();
            if let Some(found) = look(self) {
                return found;
            }
            news.await;
        }
    }
}
