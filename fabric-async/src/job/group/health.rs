//! What a rank knows of the others' fate, and how a wait learns that it is in vain.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use crate::process::is_forked_child;
use event_listener::{Event, EventListener};
use tokio::time::Sleep;

use crate::{Error, ErrorKind, Result, background};

/// The time limit of a transfer to a rank that may be computing. The failure detector tells if it is dead.
pub(crate) const NO_LIMIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// How long transfers and receives outlast the group's failure. The news of a death can overtake the dead
/// rank's last messages.
pub(crate) const LAST_MESSAGES: Duration = Duration::from_secs(1);

/// The ticks in the time limit. Counting them, rather than reading a clock, lets a job be stopped and
/// continued as a whole.
pub(crate) const TICKS: u32 = 8;

#[derive(Debug)]
pub(crate) struct Health {
    failure: OnceLock<(Error, Instant)>,
    departures: Mutex<Departures>,
    /// Some rank has left. Until then, a collective need not lock the departures.
    has_departures: AtomicBool,
    changed: Event,
    limit: Duration,
    /// The number of collectives that this rank has called.
    entered: AtomicU64,
    /// This rank has aborted or panicked.
    has_given_up: AtomicBool,
    /// By rank and key.
    posts: Mutex<BTreeMap<(usize, u64), Vec<u8>>>,
}

/// The keys of the posts that ranks spread through the failure detector.
pub(crate) struct Post;

impl Post {
    /// The number of a collective that is overdue.
    pub(crate) const ROLL_CALL: u64 = 0;
    /// The answer of a rank that has not called it: how many it has called.
    pub(crate) const ENTERED: u64 = 1;
    /// It stands in the name of a rank that has fallen silent, and may be alive.
    pub(crate) const SILENT: u64 = 2;
    pub(crate) const FIRST_FREE: u64 = 3;
}

#[derive(Debug, Default)]
struct Departures {
    /// The ranks that have begun to leave, with the ticks for which each is still taken to deliver messages.
    leaving: BTreeMap<usize, u32>,
    /// The ranks whose collectives are over too, or that have died, with the number that each had entered.
    entered: BTreeMap<usize, u64>,
    /// The least of those numbers, and whose it is.
    fewest: Option<(u64, usize)>,
}

/// What a wait depends on, beside the group's not failing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Awaited {
    pub(crate) rank: Option<usize>,
    /// The number of a collective, which needs every rank.
    pub(crate) collective: Option<u64>,
}

/// The state of one wait. It costs nothing until it is polled.
#[derive(Debug, Default)]
pub(crate) struct Alarm {
    listener: Option<EventListener>,
    /// What a rank sent before it left may still be on its way.
    grace: Option<Pin<Box<Sleep>>>,
}

impl Health {
    pub(crate) fn new(limit: Duration) -> Self {
        Self {
            failure: OnceLock::new(),
            departures: Mutex::default(),
            has_departures: AtomicBool::new(false),
            changed: Event::new(),
            limit,
            entered: AtomicU64::new(0),
            has_given_up: AtomicBool::new(false),
            posts: Mutex::default(),
        }
    }

    pub(crate) fn limit(&self) -> Duration {
        self.limit
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        check_process()?;
        (self.failure.get()).map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    #[inline]
    pub(crate) fn note_entered(&self, count: u64) {
        self.entered.store(count, Ordering::Relaxed);
    }

    pub(crate) fn entered(&self) -> u64 {
        self.entered.load(Ordering::Relaxed)
    }

    pub(crate) fn note_giving_up(&self) {
        self.has_given_up.store(true, Ordering::Relaxed);
    }

    /// Whether the process of `rank`, which is this one, is to end the whole job as it exits with `status`.
    pub(crate) fn should_end_job(&self, rank: usize, status: i32) -> bool {
        // The others may be going on without it, or without the rank that it has lost.
        let is_bystander = self.post(rank, Post::SILENT).is_some()
            || (self.failure.get())
                .is_some_and(|(error, _)| error.kind() == ErrorKind::ConnectionLost);
        self.has_given_up.load(Ordering::Relaxed) || status != 0 && !is_bystander
    }

    pub(crate) fn record_post(&self, rank: usize, key: u64, bytes: Vec<u8>) {
        self.posts().insert((rank, key), bytes);
        self.changed.notify(usize::MAX);
    }

    pub(crate) fn post(&self, rank: usize, key: u64) -> Option<Vec<u8>> {
        self.posts().get(&(rank, key)).cloned()
    }

    pub(crate) fn number_in(&self, rank: usize, key: u64) -> Option<u64> {
        Some(u64::from_le_bytes(self.post(rank, key)?.try_into().ok()?))
    }

    pub(crate) fn has_silent_ranks(&self) -> bool {
        self.posts().keys().any(|&(_, key)| key == Post::SILENT)
    }

    fn posts(&self) -> MutexGuard<'_, BTreeMap<(usize, u64), Vec<u8>>> {
        self.posts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn since_failure(&self) -> Option<Duration> {
        self.failure.get().map(|(_, when)| when.elapsed())
    }

    /// Gives the group's failure, which is this one unless there was an earlier.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let first = self
            .failure
            .get_or_init(|| (error, Instant::now()))
            .0
            .clone();
        self.changed.notify(usize::MAX);
        first
    }

    pub(crate) fn record_leaving(&self, rank: usize, is_delivering: bool) {
        let mut departures = self.departures();
        let ticks = departures.leaving.entry(rank).or_default();
        if is_delivering {
            *ticks = TICKS + 1;
        }
        drop(departures);
        self.changed.notify(usize::MAX);
    }

    /// To be called [`TICKS`] times within the time limit.
    pub(crate) fn tick(&self) {
        for ticks in self.departures().leaving.values_mut() {
            *ticks = ticks.saturating_sub(1);
        }
    }

    pub(crate) fn record_departure(&self, rank: usize, entered: u64) {
        let mut departures = self.departures();
        departures.leaving.entry(rank).or_default();
        departures.entered.insert(rank, entered);
        self.has_departures.store(true, Ordering::SeqCst);
        let fewest = departures.fewest.get_or_insert((entered, rank));
        *fewest = (entered, rank).min(*fewest);
        drop(departures);
        self.changed.notify(usize::MAX);
    }

    pub(crate) fn has_left(&self, rank: usize) -> bool {
        self.departures().entered.contains_key(&rank)
    }

    /// Whether it has left, or will once its collectives are over.
    pub(crate) fn is_leaving(&self, rank: usize) -> bool {
        self.departures().leaving.contains_key(&rank)
    }

    /// Whether it has left, and has not said within the time limit that it still delivers messages.
    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        let departures = self.departures();
        departures.entered.contains_key(&rank) && departures.leaving.get(&rank) == Some(&0)
    }

    /// The number of ranks that have left.
    pub(crate) fn departed(&self) -> usize {
        self.departures().entered.len()
    }

    pub(crate) async fn until_left(&self, rank: usize) -> Result<()> {
        self.until(|| self.has_left(rank)).await
    }

    /// The error of a collective that some rank will never enter.
    pub(crate) fn check_collective(&self, number: u64) -> Result<()> {
        if !self.has_departures.load(Ordering::SeqCst) {
            return Ok(());
        }
        match self.departures().fewest {
            Some((entered, rank)) if entered <= number => Err(is_missed(rank)),
            _ => Ok(()),
        }
    }

    /// Has every [`until`](Self::until) look again.
    pub(crate) fn notify(&self) {
        self.changed.notify(usize::MAX);
    }

    /// Waits until `holds` does, or the group fails. It looks after each departure and each `notify`.
    pub(crate) async fn until(&self, holds: impl Fn() -> bool) -> Result<()> {
        self.despite_failure(|| self.check().is_err() || holds())
            .await;
        // Checked last, since a death is recorded as a failure and then as a departure.
        self.check()
    }

    /// Waits until `holds` does, whether or not the group fails.
    pub(crate) async fn despite_failure(&self, holds: impl Fn() -> bool) {
        loop {
            let changed = self.changed.listen();
            if holds() {
                return;
            }
            changed.await;
        }
    }

    fn departures(&self) -> MutexGuard<'_, Departures> {
        (self.departures.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

impl Alarm {
    /// Ready once the wait is in vain. Poll it only after the wait itself was `Pending`.
    pub(crate) fn poll(
        &mut self,
        health: &Health,
        awaited: Awaited,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        let grace_end = || tokio::time::Instant::now() + health.limit;
        self.poll_with(health, awaited, cx, grace_end)
    }

    /// The same, but `grace_end` says until when to wait for a rank that has left.
    pub(crate) fn poll_with(
        &mut self,
        health: &Health,
        awaited: Awaited,
        cx: &mut Context<'_>,
        grace_end: impl FnOnce() -> tokio::time::Instant,
    ) -> Poll<Error> {
        loop {
            let listener = (self.listener).get_or_insert_with(|| health.changed.listen());
            if Pin::new(listener).poll(cx).is_pending() {
                break;
            }
            self.listener = None;
        }
        let collective = |number| health.check_collective(number);
        let verdict = (health.check()).and_then(|()| awaited.collective.map_or(Ok(()), collective));
        if let Err(error) = verdict {
            return Poll::Ready(error);
        }
        // A rank that is leaving still takes part in the collectives that it has entered.
        let is_done = |&rank: &usize| match awaited.collective {
            Some(_) => health.has_left(rank),
            None => health.is_leaving(rank),
        };
        let Some(rank) = awaited.rank.filter(is_done) else {
            return Poll::Pending;
        };
        let grace = match &mut self.grace {
            Some(grace) => grace,
            none => match background::enter(|| Box::pin(tokio::time::sleep_until(grace_end()))) {
                Ok(grace) => none.insert(grace),
                Err(error) => return Poll::Ready(error),
            },
        };
        ready!(grace.as_mut().poll(cx));
        Poll::Ready(is_missed(rank))
    }

    /// Readies the alarm for another wait, which then allocates nothing.
    #[inline]
    pub(crate) fn reset(&mut self) {
        self.grace = None;
    }
}

pub(crate) fn is_missed(rank: usize) -> Error {
    let cause = format!("rank {rank} has left the group, and was still needed");
    Error::new(ErrorKind::ConnectionLost, cause)
}

/// Fails in a forked child. That must take none of the group's locks, whose holders do not exist there.
#[inline]
pub(crate) fn check_process() -> Result<()> {
    if !is_forked_child() {
        return Ok(());
    }
    let cause = "this process was forked from a rank, and cannot use its group";
    Err(Error::new(ErrorKind::Unsupported, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_of_this_process_does_not_end_a_departed_ranks_deliveries() {
        // By the clock, this limit has always passed.
        let health = Health::new(Duration::ZERO);
        health.record_departure(1, 0);
        health.record_leaving(1, true);
        (0..TICKS).for_each(|_| health.tick());
        assert!(!health.is_gone(1));
        health.tick();
        assert!(health.is_gone(1));
    }
}
