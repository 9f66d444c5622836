//! What an end tells its peer in the background: how far it has got, and that it is gone.
//!
//! A write that has left reports no failure, and a link that breaks is made anew without it. Only the
//! receiver can notice such a loss, and only if it is told what it should have got.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::notice::Notice;
use super::unless;
use crate::job::group::health::{Alarm, Awaited, Health};
use crate::{Error, ErrorKind, Peer, Result, Transfer, background};

/// Reports come at half the group's time limit, but no more often than this.
const LEAST_PERIOD: Duration = Duration::from_millis(100);
/// The break that lost a write can lose the report of it too.
const REPEATS: usize = 2;

/// It holds no group, since that would keep the rank from leaving.
#[derive(Clone)]
pub(super) struct Notifier {
    pub(super) rank: usize,
    pub(super) peer: Peer,
    pub(super) tag: u64,
    pub(super) health: Arc<Health>,
    /// The links that this end writes on, other than that of `peer`.
    pub(super) other_links: Vec<Peer>,
}

impl Notifier {
    pub(super) fn tell(&self, notice: &Notice) -> Transfer<Vec<u8>> {
        self.peer.send(notice.encode()).tag(self.tag)
    }

    /// The time between two reports, and before a goodbye is repeated.
    pub(super) fn period(&self) -> Duration {
        (self.health.limit() / 2).max(LEAST_PERIOD)
    }

    /// Tells the peer now and then how many signals were started. It is silent while that stays the same.
    pub(super) async fn report(self, started: Arc<AtomicU64>) {
        let (mut reported, mut repeats) = (0, 0);
        loop {
            tokio::time::sleep(self.period()).await;
            let count = started.load(Ordering::Relaxed);
            if count > reported {
                (reported, repeats) = (count, REPEATS);
            }
            if self.health.check().is_err() {
                return;
            }
            if repeats > 0 && !self.health.has_left(self.rank) {
                self.await_other_links().await;
                repeats -= usize::from(self.tell(&Notice::Progress(count)).await.is_ok());
            }
        }
    }

    /// Keeps a notice from overtaking writes that are slow, or wait for a kernel. On its own link it
    /// queues behind them. A link that fails here has lost them, which the peer will notice.
    pub(super) async fn await_other_links(&self) {
        for link in &self.other_links {
            match link.flush() {
                Some(flush) => drop(flush.await),
                None => drop(link.ready().await),
            }
        }
    }

    /// Waits until all that this rank has sent on these links has arrived, or for `guess` where nothing
    /// shows that.
    pub(super) async fn await_arrival(&self, guess: Duration) -> Result<()> {
        for link in self.other_links.iter().chain([&self.peer]) {
            match link.flush() {
                Some(flush) => drop(flush.await),
                None => {
                    tokio::time::sleep(guess).await;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Runs `work` until it ends, the peer's rank is gone, or the group has failed or was dropped.
    pub(super) async fn unless_in_vain<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        unless(work, || self.in_vain()).await?
    }

    /// The same, but it goes on for up to `extra` after the group was dropped.
    pub(super) async fn deliver<T>(
        &self,
        work: impl Future<Output = Result<T>>,
        extra: Duration,
    ) -> Result<T> {
        let mut work = pin!(work);
        match unless(&mut work, || self.in_vain()).await {
            Err(end) if end.kind() == ErrorKind::Closed && !self.health.has_left(self.rank) => {
                background::within(extra, "the end of the last transfers", work).await
            }
            ended => ended?,
        }
    }

    async fn in_vain(&self) -> Error {
        let (mut alarm, rank) = (Alarm::default(), Some(self.rank));
        let awaited = Awaited {
            rank,
            ..Awaited::default()
        };
        poll_fn(|cx| alarm.poll(&self.health, awaited, cx)).await
    }
}
