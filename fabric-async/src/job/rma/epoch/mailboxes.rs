//! Sorts a rail's plain messages among the windows and origins that share it.
//!
//! Any endpoint can send to a rail. A message that names no open mailbox is dropped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use tokio::sync::Notify;

use super::signal::{decode, endpoint_closed};
use crate::{Dispatcher, Endpoint, ErrorKind, Result};

/// An endpoint keeps 256 unread messages, and tcp reads nothing that comes behind further ones.
const CROWD: usize = 128;

/// There is no task for this, which would cost a change of thread: whoever waits sorts for the rest.
#[derive(Default)]
pub(crate) struct Mailboxes {
    sorted: Arc<Sorted>,
    /// The rail's, unless its plain messages are the user's.
    endpoint: Option<Endpoint>,
    /// Sorts while nobody waits, once there is a crowd.
    sorter: OnceLock<Dispatcher>,
}

#[derive(Default)]
struct Sorted {
    /// By mailbox. The protocol never has two signals on the way to one.
    unread: Mutex<BTreeMap<u64, Option<u64>>>,
    news: Notify,
}

impl Mailboxes {
    pub(crate) fn owning(endpoint: Endpoint) -> Self {
        Self {
            endpoint: Some(endpoint),
            ..Self::default()
        }
    }

    pub(super) fn open(&self, number: u64) {
        self.sorted.unread().insert(number, None);
        let is_crowded = self.sorted.unread().len() > CROWD;
        if let Some(endpoint) = self.endpoint.as_ref().filter(|_| is_crowded) {
            let sorted = Arc::clone(&self.sorted);
            self.sorter.get_or_init(|| {
                endpoint.messages().dispatch(move |item| {
                    if let Some((owner, count)) = item.and_then(|message| decode(&message.ok()?)) {
                        sorted.file(owner, count);
                    }
                })
            });
        }
    }

    pub(super) fn close(&self, number: u64) {
        self.sorted.unread().remove(&number);
    }

    /// Gives the count in the next signal for `number`. It is cancel safe.
    pub(super) async fn recv(&self, endpoint: &Endpoint, number: u64) -> Result<u64> {
        loop {
            let news = self.sorted.news.notified();
            if let Some(count) = self.sorted.unread().get_mut(&number).and_then(Option::take) {
                return Ok(count);
            }
            let message = tokio::select! {
                biased;
                () = news => continue,
                message = endpoint.recv() => match message {
                    Err(error) if error.kind() == ErrorKind::MessageTooLarge => continue,
                    message => message?.ok_or_else(endpoint_closed)?,
                },
            };
            match decode(&message) {
                Some((owner, count)) if owner == number => return Ok(count),
                Some((owner, count)) => self.sorted.file(owner, count),
                None => {}
            }
        }
    }
}

impl Sorted {
    fn file(&self, owner: u64, count: u64) {
        self.unread()
            .entry(owner)
            .and_modify(|unread| *unread = Some(count));
        self.news.notify_waiters();
    }

    fn unread(&self) -> MutexGuard<'_, BTreeMap<u64, Option<u64>>> {
        self.unread.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn an_unknown_senders_messages_are_passed_by() -> std::io::Result<()> {
        let case = async {
            let builder = Endpoint::builder().provider("tcp;ofi_rxm");
            let builder = builder.receive_buffers(crate::ReceiveBuffers::pooled(64, 4));
            let rail = builder.bind("127.0.0.1:0").await?;
            let mailboxes = Mailboxes::owning(rail.clone());
            mailboxes.open(7);
            let signal = |mailbox: u64, count| [mailbox, count].map(u64::to_le_bytes).concat();
            let peer = rail.insert(rail.address())?;
            for message in [
                vec![],
                vec![7; 12],
                vec![7; 100],
                signal(8, 1),
                signal(7, 2),
            ] {
                peer.send(message).await?;
            }
            assert_eq!(mailboxes.recv(&rail, 7).await?, 2);
            Ok(())
        };
        tokio::time::timeout(Duration::from_secs(60), case).await?
    }
}
