//! The tie between the two ends of a halo channel, a ring or a window: how they find each other, and
//! how each learns that the other is gone.
//!
//! One end calls and the other answers. A call is answered once, so two ends are tied to each other
//! and to no third, however many attempts were cancelled before.
//!
//! An end's *signals* are what its peer waits for: messages, credits, readies or closes. They are
//! numbered from 0.

#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod hearing;
mod notice;
mod notifier;
mod opening;

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep_until;

use self::hearing::Heard;
use self::notice::Notice;
pub(crate) use self::notice::{Offer, RmaAddress, unexpected};
use self::notifier::Notifier;
pub(crate) use self::opening::{Call, DEFAULT_LIMIT, Subject};
use crate::background::{self, Task};
use crate::job::group::grace::Graces;
use crate::job::group::health::{NO_LIMIT, is_missed};
use crate::job::group::loss::catch_up;
use crate::job::tags::Protocol;
use crate::job::{Group, wire};
use crate::{Domain, Error, ErrorKind, Peer, Result};

/// How long keys stay valid after both goodbyes, which may have overtaken injected writes. A write
/// to a closed region breaks the link that everything else on its endpoint shares.
const LINGER: Duration = Duration::from_secs(1);
/// A signal that has left is lost if it does not come within the group's time limit, or at least this.
const LEAST_GRACE: Duration = Duration::from_secs(1);

type Cleanup<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

/// What may be waited for in vain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wait {
    /// A signal of a rank that is leaving.
    Signal,
    /// A signal that has been sent.
    SentSignal,
    /// Transfers to a rank that is leaving, or whose end is gone.
    Transfers,
}

/// One end. Dropping it says goodbye, in the background.
pub(crate) struct Pairing {
    group: Group,
    subject: Subject,
    session: u64,
    notifier: Notifier,
    heard: Arc<Heard>,
    /// Each grace has two halves.
    graces: Graces<(Wait, bool)>,
    /// Where the peer's signals arrive.
    domains: Vec<Domain>,
    /// `None` only while it is being dropped.
    hearing: Option<Task<()>>,
    /// How many signals this end has started.
    started: Arc<AtomicU64>,
    reporting: Option<Task<()>>,
    /// Gives what the goodbye says. `None` once that was sent.
    last_words: Option<Cleanup<Option<u64>>>,
    /// Run, and so dropped, once the peer has stopped too.
    remains: Vec<Cleanup<()>>,
}

impl Pairing {
    fn new(
        group: &Group,
        rank: usize,
        subject: Subject,
        session: u64,
        is_caller: bool,
    ) -> Result<Self> {
        let shared = group.shared();
        let tag = |sender: usize, is_callers: bool| {
            let words = [sender as u64, session, is_callers.into()].map(u64::to_le_bytes);
            let receiver = if sender == rank { group.rank() } else { rank };
            shared.tag_to(
                receiver,
                Protocol::Pairing,
                wire::digest(words.as_flattened()),
            )
        };
        let notifier = Notifier {
            rank,
            peer: shared.peer(rank)?.clone().with_timeout(NO_LIMIT),
            tag: tag(group.rank(), is_caller),
            health: Arc::clone(&shared.health),
            other_links: Vec::new(),
        };
        let heard = Arc::new(Heard::default());
        let hearing = {
            let (heard, endpoint) = (Arc::clone(&heard), shared.endpoint.clone());
            let tag = tag(rank, !is_caller);
            background::spawn(async move { heard.hear(endpoint, tag).await })?
        };
        Ok(Self {
            group: group.clone(),
            subject,
            session,
            notifier,
            heard,
            graces: Graces::default(),
            hearing: Some(hearing),
            started: Arc::default(),
            domains: Vec::new(),
            reporting: None,
            last_words: Some(Box::pin(async { Some(0) })),
            remains: Vec::new(),
        })
    }

    pub(crate) fn rank(&self) -> usize {
        self.notifier.rank
    }

    /// A random number that only the two ends know.
    pub(crate) fn session(&self) -> u64 {
        self.session
    }

    /// Starts to report this end's signals, which travel on `links`.
    pub(crate) fn report_signals<'a>(
        &mut self,
        links: impl IntoIterator<Item = &'a Peer>,
    ) -> Result<()> {
        let own = self.notifier.peer.id();
        let links = links.into_iter();
        let links = links.inspect(|link| self.receive_on(link.domain()));
        let others = links.filter(|link| link.id() != own);
        self.notifier.other_links = others.cloned().collect();
        let reporting = self.notifier.clone().report(Arc::clone(&self.started));
        self.reporting = Some(background::spawn(reporting)?);
        Ok(())
    }

    /// Names a domain on which the peer's signals arrive. Those of this end's own links are known.
    pub(crate) fn receive_on(&mut self, domain: &Domain) {
        if !self.domains.contains(domain) {
            self.domains.push(domain.clone());
        }
    }

    /// Counts a signal that has been started, whether or not that went well.
    #[inline]
    pub(crate) fn count_signal(&mut self) {
        // Nobody else writes it.
        let count = self.started.load(Ordering::Relaxed) + 1;
        self.started.store(count, Ordering::Relaxed);
    }

    /// Fails if the peer or the group is gone.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.group.check()?;
        (self.heard.total()).map_or(Ok(()), |sent| Err(self.dropped(sent)))
    }

    /// Whether the peer has ended in good order, after exactly `count` signals.
    pub(crate) fn has_ended_after(&self, count: u64) -> bool {
        self.heard.total() == Some(Some(count))
    }

    /// Awaits the peer's signal `number`, unless that can no longer come.
    #[inline]
    pub(crate) async fn expect<T>(
        &self,
        number: u64,
        wait: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let in_vain = || async {
            tokio::select! {
                biased;
                error = self.gone_before(number) => error,
                () = self.overdue(number) => self.fail_for_loss(&format!("rank {}", self.rank())),
            }
        };
        match unless(wait, in_vain).await? {
            Ok(value) => Ok(value),
            Err(error) => Err(Box::pin(self.explain(error)).await),
        }
    }

    /// Awaits transfers to the peer, unless nobody is there to take them.
    #[inline]
    pub(crate) async fn finish<T>(&self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        match unless(wait, || self.deserted()).await? {
            Ok(value) => Ok(value),
            Err(error) => Err(Box::pin(self.explain(error)).await),
        }
    }

    /// Waits until the peer has ended without its signal `number`, or its rank or the group is gone.
    pub(crate) async fn gone_before(&self, number: u64) -> Error {
        let is_short = |total: &Option<u64>| total.is_none_or(|total| total <= number);
        let ended = self.heard.until(|heard| heard.total().filter(is_short));
        match unless(ended, || self.rank_gone(Wait::Signal, number)).await {
            Ok(total) => self.dropped(total),
            Err(error) => error,
        }
    }

    /// Waits until the group fails, or the peer's rank is leaving and the grace for `wait` is over.
    async fn rank_gone(&self, wait: Wait, progress: u64) -> Error {
        let (health, rank) = (&self.notifier.health, self.rank());
        let gone = async {
            health.despite_failure(|| health.is_leaving(rank)).await;
            self.wait_out(wait, progress, health.limit()).await;
        };
        tokio::select! {
            biased;
            failure = self.group.failed() => failure,
            () = gone => is_missed(rank),
        }
    }

    /// The second half of the `grace` begins only once this rank has read what has come, because the first may
    /// have passed between two calls, while it was computing.
    async fn wait_out(&self, wait: Wait, progress: u64, grace: Duration) {
        for is_second in [false, true] {
            if is_second {
                self.domains.iter().for_each(catch_up);
            }
            let end = self.graces.end_of((wait, is_second), progress, grace / 2);
            if let Ok(half) = background::enter(|| Box::pin(sleep_until(end))) {
                half.await;
            }
        }
    }

    /// Waits until the signal `number` of a rank that is still there should long have come.
    pub(crate) async fn overdue(&self, number: u64) {
        (self
            .heard
            .until(|heard| heard.has_sent(number).then_some(())))
        .await;
        let grace = self.notifier.health.limit().max(LEAST_GRACE);
        self.domains.iter().for_each(catch_up);
        self.wait_out(Wait::SentSignal, number, grace).await;
        // A rank that has left can take along what its provider had yet to send, and fails no group.
        if self.notifier.health.has_left(self.rank()) {
            pending().await
        }
    }

    /// Fails the group because a signal of `sender` is [overdue](Self::overdue).
    #[cold]
    pub(crate) fn fail_for_loss(&self, sender: &str) -> Error {
        let (own, subject) = (self.group.rank(), self.subject);
        let cause = format!("what {sender} sent on {subject} was lost on its way to rank {own}");
        (self.group.shared()).fail(Error::new(ErrorKind::ConnectionLost, cause))
    }

    /// Fails the group for an error that keeps this end from sending a signal that the peer awaits.
    #[cold]
    pub(crate) fn fail_group(&self, error: &Error) {
        // The others are the peer's end, or have failed the group already.
        if !matches!(
            error.kind(),
            ErrorKind::ConnectionLost | ErrorKind::TimedOut
        ) {
            let (own, subject) = (self.group.rank(), self.subject);
            let cause = format!("rank {own} has failed at its end of {subject}: {error}");
            (self.group.shared()).fail(Error::new(ErrorKind::ConnectionLost, cause));
        }
    }

    /// Waits until the peer has been gone for the time limit. It takes transfers in until this end is
    /// dropped too, unless its domain went with it.
    async fn deserted(&self) -> Error {
        let (limit, started) = (
            self.notifier.health.limit(),
            self.started.load(Ordering::Relaxed),
        );
        let gone = async {
            let &sent = self.heard.until(|heard| heard.goodbye.get()).await;
            self.wait_out(Wait::Transfers, started, limit).await;
            self.dropped(sent)
        };
        let (Ok(error) | Err(error)) =
            unless(gone, || self.rank_gone(Wait::Transfers, started)).await;
        error
    }

    /// Runs `work` with nobody waiting, until it ends or the peer's rank is gone.
    pub(crate) fn detach(
        &self,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        let (notifier, subject) = (self.notifier.clone(), self.subject);
        background::detach(async move {
            if let Err(error) = notifier.unless_in_vain(work).await {
                tracing::debug!(%error, %subject, "a credit was cut short");
            }
        })
    }

    /// Has the goodbye wait for `sent`, and say what that gives.
    pub(crate) fn end_with(
        &mut self,
        sent: impl Future<Output = Option<u64>> + Send + Sync + 'static,
    ) {
        if let Some(last_words) = &mut self.last_words {
            *last_words = Box::pin(sent);
        }
    }

    /// Tells the peer at once that no more signals will start, since the process may end before the
    /// goodbye is sent. The goodbye waits for `succeeded`, which says whether they all have left.
    pub(crate) fn end_after(
        &mut self,
        succeeded: impl Future<Output = bool> + Send + Sync + 'static,
    ) {
        let count = self.started.load(Ordering::Relaxed);
        let is_awaited = self.last_words.is_some()
            && self.check().is_ok()
            && !self.notifier.health.has_left(self.rank());
        let end = (is_awaited && !std::thread::panicking())
            .then(|| self.notifier.tell(&Notice::End(count)).start());
        self.end_with(async move {
            let total = succeeded.await.then_some(count);
            // If that withdraws it, the goodbye takes its place.
            drop(end);
            total
        });
    }

    /// Has `cleanup` run once the peer can write no more.
    pub(crate) fn afterwards(&mut self, cleanup: impl Future<Output = ()> + Send + Sync + 'static) {
        self.remains.push(Box::pin(cleanup));
    }

    /// Says goodbye now, after `sent` signals that have all left.
    pub(crate) async fn say_goodbye(&mut self, sent: u64) -> Result<()> {
        self.reporting = None;
        let goodbye = async {
            self.notifier.await_other_links().await;
            Ok(self.notifier.tell(&Notice::Goodbye(Some(sent))).await?)
        };
        self.finish(goodbye).await?;
        self.last_words = None;
        Ok(())
    }

    /// A broken link fails the whole group, since the peer might otherwise wait for ever.
    #[cold]
    async fn explain(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::ConnectionLost | ErrorKind::TimedOut | ErrorKind::PermissionDenied => {
                let (shared, rank) = (Arc::clone(self.group.shared()), self.rank());
                let blame = async move { shared.blame(rank, error).await }.shared();
                // The caller may cancel this long before the verdict.
                _ = background::detach(blame.clone().map(drop));
                blame.await
            }
            _ => error,
        }
    }

    #[cold]
    fn dropped(&self, sent: Option<u64>) -> Error {
        let (rank, subject) = (self.rank(), self.subject);
        let how = sent.map_or("failed at", |_| "dropped");
        let cause = format!("rank {rank} has {how} its end of {subject}");
        Error::new(ErrorKind::ConnectionLost, cause)
    }
}

impl Drop for Pairing {
    fn drop(&mut self) {
        let (notifier, subject) = (self.notifier.clone(), self.subject);
        let (last_words, hearing) = (self.last_words.take(), self.hearing.take());
        let (remains, is_panicking) = (std::mem::take(&mut self.remains), std::thread::panicking());
        let heard = Arc::clone(&self.heard);
        let mut total = Some(self.started.load(Ordering::Relaxed));
        self.reporting = None;
        let farewell = async move {
            if let Some(sent) = last_words {
                let sent = async {
                    let sent = sent.await.filter(|_| !is_panicking);
                    if sent.is_some_and(|count| count > 0) {
                        notifier.await_other_links().await;
                    }
                    Ok(sent)
                };
                total = notifier.deliver(sent, notifier.health.limit()).await?;
                let goodbye = async { Ok(notifier.tell(&Notice::Goodbye(total)).await?) };
                notifier.deliver(goodbye, LINGER).await?;
            }
            let has_keys = !remains.is_empty();
            let mut clearing_up = pin!(async {
                let answer = || heard.until(|heard| heard.goodbye.get());
                // A link that broke may have lost the goodbye. An end that never opened has no listener.
                let answered = tokio::time::timeout(notifier.period(), answer()).await;
                if answered.is_err() && has_keys {
                    _ = notifier.tell(&Notice::Goodbye(total)).await;
                }
                answer().await;
                tokio::time::sleep(LINGER).await;
                drop(hearing);
                for cleanup in remains {
                    cleanup.await;
                }
                Ok(())
            });
            let cleared_up = notifier.unless_in_vain(&mut clearing_up).await;
            // Once the keys are gone, a write of the peer's breaks the link, with all that is still on it.
            if cleared_up.is_err() && has_keys && heard.goodbye.get().is_none() {
                let arrival = notifier.await_arrival(LINGER);
                notifier.deliver(arrival, notifier.health.limit()).await?;
            }
            cleared_up
        };
        // Without the runtime, the pairing could not have been made.
        _ = background::detach(async move {
            if let Err(error) = farewell.await {
                tracing::debug!(%error, %subject, "a goodbye was cut short");
            }
        });
    }
}

/// Awaits `wait`, unless what `alarm` makes ends first. That is made only once `wait` is pending, and
/// kept on the heap, so that a wait which ends within its first spin pays nothing for it.
#[inline]
pub(crate) async fn unless<T, A: Future<Output = Error>>(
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
    async fn a_goodbye_that_is_lost_is_repeated() {
        let heard = async {
            let builder = Group::builder().provider("tcp;ofi_rxm");
            let builder = builder.join_timeout(Duration::from_secs(30));
            let builder = builder.timeout(Duration::from_millis(200));
            let group = builder.join_at(0, 1, "127.0.0.1:0").await?;
            let (kind, id) = ("ring", 0);
            let end = |is_caller| Pairing::new(&group, 0, Subject { kind, id }, 0, is_caller);
            let mut sender = end(true)?;
            sender.afterwards(async {});
            let filter = crate::Filter::tag(sender.notifier.tag);
            let loss = (group.shared().endpoint).recv_matching(vec![0; 64], filter);
            let receiver = end(false)?;
            drop(sender);
            loss.await?;
            receiver.expect(0, pending::<Result<()>>()).await
        };
        let outcome = tokio::time::timeout(Duration::from_secs(30), heard).await;
        let error = outcome.expect("it ends").unwrap_err();
        assert!(error.to_string().contains("has dropped its end"), "{error}");
    }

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
            sender.notifier.tell(&Notice::Goodbye(Some(1))).await?;
            receiver.heard.until(Heard::total).await;
            group.leave().await?;
            receiver.expect(0, pending::<Result<()>>()).await
        };
        let outcome = tokio::time::timeout(Duration::from_secs(30), waited).await;
        let error = outcome.expect("it ends").unwrap_err();
        assert!(error.to_string().contains("rank 0 has left"), "{error}");
    }
}
