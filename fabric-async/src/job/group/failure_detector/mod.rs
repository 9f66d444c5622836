//! Ranks watch each other over TCP, to tell the dead from the busy.
//!
//! The fabric cannot: an endpoint is not told of a death, its domain's thread may be computing, and the
//! user's unread messages can block all others. A kernel, though, closes a dead process's sockets at once.

#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod link;
mod notice;
mod ring;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use self::link::Outbox;
use self::notice::Notice;
use self::ring::{Action, Event, LinkId, Ring};
use super::health::{Health, Post, TICKS};
use crate::background::{self, Task};
use crate::job::wire;
use crate::{Error, Result};

/// The most links and unknown clients at a time. A rank has two neighbours, and more only while others leave.
const MOST_LINKS: usize = 256;

/// One rank's part in the failure detector, which ends when this is dropped.
pub(crate) struct FailureDetector {
    detector: Arc<Detector>,
    _task: Task<()>,
}

/// Who is in the failure detector.
pub(crate) struct Roster {
    /// Tells this group's links from any other's.
    pub(crate) group: u64,
    pub(crate) rank: usize,
    /// The limit for a first link, whose other end may still be joining.
    pub(crate) join_limit: Duration,
    pub(crate) addresses: Vec<SocketAddr>,
}

struct Detector {
    roster: Roster,
    health: Arc<Health>,
    state: Mutex<State>,
    /// At most one is under way.
    dials: mpsc::UnboundedSender<usize>,
    settled: Notify,
}

struct State {
    ring: Ring,
    outboxes: HashMap<LinkId, Outbox>,
    next_link: LinkId,
}

/// Opens the port at which a rank's neighbours find it.
pub(crate) fn listen(ip: IpAddr) -> Result<TcpListener> {
    let open = || {
        let listener = std::net::TcpListener::bind((ip, 0))?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    };
    let opened = background::enter(open)?;
    opened.map_err(|error| wire::about(format_args!("listening on {ip}"), &error.into()))
}

impl FailureDetector {
    pub(crate) fn start(
        listener: TcpListener,
        roster: Roster,
        health: Arc<Health>,
    ) -> Result<Self> {
        let (ring, first) = Ring::new(roster.rank, roster.addresses.len(), health.limit());
        let (dials, requests) = mpsc::unbounded_channel();
        let state = State {
            ring,
            outboxes: HashMap::new(),
            next_link: 0,
        };
        let detector = Arc::new(Detector {
            roster,
            health,
            state: Mutex::new(state),
            dials,
            settled: Notify::new(),
        });
        let watching = Arc::clone(&detector);
        let _task = background::spawn(async move {
            if let Some(first) = first {
                watching.keep(listener, first, requests).await;
            }
        })?;
        Ok(Self { detector, _task })
    }

    /// Waits until the next rank has answered.
    pub(crate) async fn until_linked(&self) -> Result<()> {
        while !self.detector.lock().ring.is_settled() {
            self.detector.settled.notified().await;
        }
        self.detector.health.check()
    }

    /// Tells every rank that the group has failed.
    pub(crate) fn fail(&self, error: Error) {
        self.detector.handle(Event::Announce(Notice::Failed(error)));
    }

    /// Tells every rank something, even after a failure. Only a rank's first post with each key counts.
    pub(crate) fn post(&self, key: u64, bytes: Vec<u8>) {
        self.detector.post(key, bytes);
    }

    /// Tells every rank that this one is [leaving](Notice::Leaving).
    pub(crate) fn announce_leaving(&self, round: u64) {
        let rank = self.detector.roster.rank;
        (self.detector).handle(Event::Announce(Notice::Leaving { rank, round }));
    }

    /// Tells every rank that this one has left. The kernel has the notice when this returns, so the
    /// process may end.
    pub(crate) fn leave(&self, entered: u64) {
        let rank = self.detector.roster.rank;
        (self.detector).handle(Event::Announce(Notice::Left { rank, entered }));
    }
}

impl Detector {
    async fn keep(
        self: Arc<Self>,
        listener: TcpListener,
        first: usize,
        mut dials: mpsc::UnboundedReceiver<usize>,
    ) {
        let mut links = JoinSet::new();
        links.spawn(link::dial(Arc::clone(&self), first, self.roster.join_limit));
        let mut ticks = tokio::time::interval(self.health.limit() / TICKS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // After an error, such as having no descriptor, accepting rests until the next tick.
        let mut may_accept = true;
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    may_accept = true;
                    self.health.tick();
                    self.handle(Event::Tick);
                }
                Some(rank) = dials.recv() => {
                    links.spawn(link::dial(Arc::clone(&self), rank, self.health.limit()));
                }
                accepted = listener.accept(), if may_accept && links.len() < MOST_LINKS => match accepted {
                    Ok((stream, _)) => _ = links.spawn(link::answer(Arc::clone(&self), stream)),
                    Err(_) => may_accept = false,
                },
                Some(_) = links.join_next() => {}
            }
        }
    }

    fn post(&self, key: u64, bytes: Vec<u8>) {
        self.handle(Event::Announce(Notice::Post {
            rank: self.roster.rank,
            key,
            bytes,
        }));
    }

    fn handle(&self, event: Event) {
        self.handle_in(self.lock(), event);
    }

    /// Adds a link. Whatever is announced from now on follows what is in its outbox.
    fn add(&self, outbox: Outbox, rank: usize, is_dialled: bool) -> LinkId {
        let mut state = self.lock();
        let link = state.next_link;
        state.next_link += 1;
        state.outboxes.insert(link, outbox);
        self.handle_in(
            state,
            Event::Linked {
                link,
                rank,
                is_dialled,
            },
        );
        self.settled.notify_one();
        link
    }

    fn handle_in(&self, mut state: MutexGuard<'_, State>, event: Event) {
        let mut reports = Vec::new();
        for action in state.ring.handle(event) {
            match action {
                Action::Send(link, notice) => {
                    if let Some(outbox) = state.outboxes.get_mut(&link) {
                        outbox.push(&notice);
                    }
                }
                Action::Close(link) => drop(state.outboxes.remove(&link)),
                Action::Dial(rank) => _ = self.dials.send(rank),
                Action::Report(notice) => reports.push(notice),
            }
        }
        state.outboxes.values_mut().for_each(Outbox::flush);
        // Reports run wakers, which are foreign code.
        drop(state);
        for notice in reports {
            match notice {
                Notice::Left { rank, entered } => self.health.record_departure(rank, entered),
                Notice::Failed(error) => {
                    tracing::debug!(rank = self.roster.rank, %error, "the group failed");
                    self.health.fail(error);
                    self.settled.notify_one();
                }
                Notice::Leaving { rank, round } => self.health.record_leaving(rank, round > 0),
                Notice::Post { rank, key, bytes } => {
                    self.health.record_post(rank, key, bytes);
                    let entered = self.health.entered();
                    if key == Post::ROLL_CALL
                        && self
                            .health
                            .number_in(rank, key)
                            .is_some_and(|number| entered <= number)
                    {
                        self.post(Post::ENTERED, entered.to_le_bytes().into());
                    }
                }
                Notice::Beat => {}
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
