//! The tie between the two ends of a halo channel, a ring or a window: how they find each other, and
//! how each learns that the other is gone.
//!
//! One end calls and the other answers. A call is answered once, so two ends are tied to each other
//! and to no third, however many attempts were cancelled before.

#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod notice;
mod opening;

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::SetOnce;

use self::notice::Notice;
pub(super) use self::notice::{Door, Offer, unexpected};
pub(super) use self::opening::{Call, DEFAULT_LIMIT, Subject};
use super::health::{Alarm, Awaited, NO_LIMIT};
use super::setup::SETUP_LIMIT;
use super::tags::Protocol;
use super::{Group, wire};
use crate::background::{self, Task};
use crate::{Endpoint, Error, ErrorKind, Filter, Peer, Result, Transfer};

/// How long keys stay valid after both goodbyes, which may have overtaken injected writes. A write
/// to a closed region breaks the link that everything else on its endpoint shares.
const LINGER: Duration = Duration::from_secs(1);

type Chore<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

/// One end. Dropping it says goodbye, in the background.
pub(super) struct Pairing {
    group: Group,
    rank: usize,
    subject: Subject,
    peer: Peer,
    tag: u64,
    heard: Arc<Heard>,
    /// `None` only while it is being dropped.
    hearing: Option<Task<()>>,
    /// Gives what the goodbye says. `None` once that was sent.
    last_words: Option<Chore<Option<u64>>>,
    /// Run, and so dropped, once the peer has stopped too.
    remains: Vec<Chore<()>>,
}

/// What the peer has said.
#[derive(Default)]
struct Heard {
    /// Its answer to a call, or its confirmation of one; an error if it said goodbye first.
    reply: SetOnce<Result<Option<Notice>>>,
    goodbye: SetOnce<Option<u64>>,
}

impl Pairing {
    fn new(
        group: &Group,
        rank: usize,
        subject: Subject,
        session: u64,
        is_caller: bool,
    ) -> Result<Self> {
        let tag = |sender: usize, is_callers: bool| {
            let words = [sender as u64, session, is_callers.into()].map(u64::to_le_bytes);
            (group.shared()).tag(Protocol::Pairing, wire::digest(words.as_flattened()))
        };
        let heard = Arc::new(Heard::default());
        let endpoint = group.shared().endpoint.clone();
        let hearing = Arc::clone(&heard).hear(endpoint, tag(rank, !is_caller));
        Ok(Self {
            group: group.clone(),
            rank,
            subject,
            peer: group.shared().peer(rank)?.clone().with_timeout(NO_LIMIT),
            tag: tag(group.rank(), is_caller),
            heard,
            hearing: Some(background::spawn(hearing)?),
            last_words: Some(Box::pin(async { Some(0) })),
            remains: Vec::new(),
        })
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    /// Fails if the peer or the group is gone.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.group.check()?;
        (self.heard.goodbye.get()).map_or(Ok(()), |&sent| Err(self.dropped(sent)))
    }

    /// Whether the peer has ended in good order, after exactly `count` messages.
    pub(super) fn has_ended_after(&self, count: u64) -> bool {
        self.heard.goodbye.get() == Some(&Some(count))
    }

    /// Awaits what the peer sends as its message or epoch `number`, unless that can no longer come.
    #[inline]
    pub(super) async fn expect<T>(
        &self,
        number: u64,
        wait: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match unless(wait, || self.lost(number)).await? {
            Ok(value) => Ok(value),
            Err(error) => Err(Box::pin(self.explain(error)).await),
        }
    }

    /// Awaits transfers to the peer, unless nobody is there to take them.
    #[inline]
    pub(super) async fn finish<T>(&self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        match unless(wait, || self.deserted()).await? {
            Ok(value) => Ok(value),
            Err(error) => Err(Box::pin(self.explain(error)).await),
        }
    }

    /// Waits until the peer's message or epoch `number` can no longer come.
    pub(super) async fn lost(&self, number: u64) -> Error {
        match (self.group)
            .wait_on(self.rank, self.heard.goodbye.wait())
            .await
        {
            // A process that ends can take along what its provider had yet to send.
            Ok(&Some(sent)) if number < sent => {
                let Err(error) = self.group.wait_on(self.rank, pending::<Infallible>()).await;
                error
            }
            Ok(&sent) => self.dropped(sent),
            Err(error) => error,
        }
    }

    /// Waits until the peer has been gone for the time limit. It takes transfers in until this end is
    /// dropped too, unless its domain went with it.
    async fn deserted(&self) -> Error {
        let limit = self.group.shared().health.limit();
        let gone = async {
            let &sent = self.heard.goodbye.wait().await;
            background::enter(|| tokio::time::sleep(limit))?.await;
            Err::<Infallible, _>(self.dropped(sent))
        };
        let (Ok(Err(error)) | Err(error)) = self.group.wait_on(self.rank, gone).await;
        error
    }

    /// Runs `work` with nobody waiting, until it ends or the peer's rank is gone.
    pub(super) fn detach(
        &self,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        // The group itself is not taken along, since that would keep the rank from leaving.
        let (health, subject) = (Arc::clone(&self.group.shared().health), self.subject);
        let awaited = Awaited {
            rank: Some(self.rank),
            ..Awaited::default()
        };
        background::detach(async move {
            let mut alarm = Alarm::default();
            let in_vain = || poll_fn(move |cx| alarm.poll(&health, awaited, cx));
            if let Err(error) = unless(work, in_vain).await.and_then(|ended| ended) {
                tracing::debug!(%error, %subject, "a credit or a goodbye was cut short");
            }
        })
    }

    /// Has the goodbye wait for `sent`, and say what that gives.
    pub(super) fn end_with(
        &mut self,
        sent: impl Future<Output = Option<u64>> + Send + Sync + 'static,
    ) {
        if let Some(last_words) = &mut self.last_words {
            *last_words = Box::pin(sent);
        }
    }

    /// Has `chore` run once the peer can write no more.
    pub(super) fn afterwards(&mut self, chore: impl Future<Output = ()> + Send + Sync + 'static) {
        self.remains.push(Box::pin(chore));
    }

    /// Says goodbye now, after `sent` messages that have all left.
    pub(super) async fn say_goodbye(&mut self, sent: u64) -> Result<()> {
        let goodbye = self.tell(&Notice::Goodbye(Some(sent)));
        self.finish(async { Ok(goodbye.await?) }).await?;
        self.last_words = None;
        Ok(())
    }

    fn tell(&self, notice: &Notice) -> Transfer<Vec<u8>> {
        self.peer.send(notice.encode()).tag(self.tag)
    }

    /// A broken link fails the whole group, since the peer might otherwise wait for ever.
    #[cold]
    async fn explain(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::ConnectionLost | ErrorKind::TimedOut | ErrorKind::PermissionDenied => {
                self.group.shared().blame(self.rank, error).await
            }
            _ => error,
        }
    }

    #[cold]
    fn dropped(&self, sent: Option<u64>) -> Error {
        let (rank, subject) = (self.rank, self.subject);
        let how = sent.map_or("failed at", |_| "dropped");
        let cause = format!("rank {rank} has {how} its end of {subject}");
        Error::new(ErrorKind::ConnectionLost, cause)
    }
}

impl Heard {
    async fn hear(self: Arc<Self>, endpoint: Endpoint, tag: u64) {
        let sent = loop {
            let receive = endpoint.recv_matching(Vec::with_capacity(SETUP_LIMIT), Filter::tag(tag));
            let notice = match receive.await {
                Ok(Some(received)) => Notice::decode(received.buffer()),
                Ok(None) => Err(Error::new(ErrorKind::Closed, "the endpoint was shut down")),
                Err(error) => Err(error.into()),
            };
            match notice {
                Ok(Notice::Goodbye(sent)) => break sent,
                Ok(notice) => _ = self.reply.set(Ok(Some(notice))),
                Err(error) => {
                    _ = self.reply.set(Err(error));
                    break None;
                }
            }
        };
        _ = self.reply.set(Ok(None));
        _ = self.goodbye.set(sent);
    }
}

impl Drop for Pairing {
    fn drop(&mut self) {
        let (peer, tag, is_panicking) = (self.peer.clone(), self.tag, std::thread::panicking());
        let (last_words, hearing) = (self.last_words.take(), self.hearing.take());
        let remains = std::mem::take(&mut self.remains);
        let farewell = async move {
            if let Some(sent) = last_words {
                let sent = sent.await.filter(|_| !is_panicking);
                peer.send(Notice::Goodbye(sent).encode()).tag(tag).await?;
            }
            if let Some(hearing) = hearing {
                hearing.await?;
            }
            tokio::time::sleep(LINGER).await;
            for chore in remains {
                chore.await;
            }
            Result::Ok(())
        };
        // Without the runtime, the pairing could not have been made.
        _ = self.detach(farewell);
    }
}

/// Awaits `wait`, unless what `alarm` makes ends first. That is made only once `wait` is pending, and
/// kept on the heap, so that a wait which ends within its first spin pays nothing for it.
#[inline]
pub(super) async fn unless<T, A: Future<Output = Error>>(
    wait: impl Future<Output = T>,
    alarm: impl FnOnce() -> A,
) -> Result<T> {
    let mut wait = pin!(wait);
    if let Poll::Ready(value) = poll_fn(|cx| Poll::Ready(wait.as_mut().poll(cx))).await {
        return Ok(value);
    }
    let (mut alarm, mut is_polled) = (Box::pin(alarm()), true);
    poll_fn(|cx| {
        if !std::mem::take(&mut is_polled)
            && let Poll::Ready(value) = wait.as_mut().poll(cx)
        {
            return Poll::Ready(Ok(value));
        }
        alarm.as_mut().poll(cx).map(Err)
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_a_goodbye_announces_is_not_awaited_for_ever_from_a_rank_that_has_left() {
        let waited = async {
            let builder = Group::builder().provider("shm");
            let builder = builder.join_timeout(Duration::from_secs(30));
            let builder = builder.timeout(Duration::from_millis(10));
            let group = builder.join_at(0, 1, "127.0.0.1:0").await?;
            let (kind, id) = ("ring", 0);
            let end = |is_caller| Pairing::new(&group, 0, Subject { kind, id }, 0, is_caller);
            let (sender, receiver) = (end(true)?, end(false)?);
            sender.tell(&Notice::Goodbye(Some(1))).await?;
            receiver.heard.goodbye.wait().await;
            group.leave().await?;
            receiver.expect(0, pending::<Result<()>>()).await
        };
        let outcome = tokio::time::timeout(Duration::from_secs(30), waited).await;
        let error = outcome.expect("it ends").unwrap_err();
        assert!(error.to_string().contains("rank 0 has left"), "{error}");
    }
}
