//! The watch's decisions, with no I/O and no clock.
//!
//! Each rank keeps a link to the next that has not left. Links work both ways, and whatever is news
//! to a rank goes out on all its others, so it spreads both ways round the circle.

use std::collections::BTreeMap;
use std::time::Duration;

use super::notice::Notice;
use crate::{Error, ErrorKind};

/// The ticks in the time limit. Counting them, rather than reading a clock, lets a job be stopped and
/// continued as a whole.
pub(super) const TICKS: u32 = 8;

/// Stands for the number of collectives of a rank that was gone before anybody could ask.
const UNKNOWN: u64 = u64::MAX;

pub(super) type LinkId = u64;

#[derive(Debug)]
pub(super) enum Event {
    /// A link has passed its handshake.
    Linked {
        link: LinkId,
        rank: usize,
        is_dialled: bool,
    },
    Heard(LinkId, Notice),
    Broke(LinkId),
    /// The rank that was dialled is no longer there.
    Refused,
    Tick,
    /// This rank has something to say.
    Announce(Notice),
}

#[derive(Debug)]
pub(super) enum Action {
    Send(LinkId, Notice),
    Close(LinkId),
    Dial(usize),
    /// Tell this rank's own waiters.
    Report(Notice),
}

pub(super) struct Circle {
    rank: usize,
    size: usize,
    limit: Duration,
    links: BTreeMap<LinkId, Link>,
    /// The rank that was dialled last.
    next: usize,
    has_been_linked: bool,
    departed: BTreeMap<usize, u64>,
    failure: Option<Error>,
    actions: Vec<Action>,
}

struct Link {
    rank: usize,
    is_dialled: bool,
    silent_ticks: u32,
}

impl Circle {
    /// Also gives the rank to dial first, unless there is no other.
    pub(super) fn new(rank: usize, size: usize, limit: Duration) -> (Self, Option<usize>) {
        let next = (rank + 1) % size;
        let circle = Self {
            rank,
            size,
            limit,
            links: BTreeMap::new(),
            next,
            has_been_linked: next == rank,
            departed: BTreeMap::new(),
            failure: None,
            actions: Vec::new(),
        };
        (circle, (next != rank).then_some(next))
    }

    /// Whether the first dial has come to an end, one way or the other.
    pub(super) fn is_settled(&self) -> bool {
        self.has_been_linked || self.failure.is_some()
    }

    pub(super) fn handle(&mut self, event: Event) -> Vec<Action> {
        match event {
            Event::Linked {
                link,
                rank,
                is_dialled,
            } => self.add(link, rank, is_dialled),
            Event::Heard(id, notice) => {
                if let Some(link) = self.links.get_mut(&id) {
                    link.silent_ticks = 0;
                    self.spread(notice, Some(id));
                }
            }
            Event::Broke(link) => self.lose(link, ErrorKind::ConnectionLost, "has died"),
            // Nobody can have left before all were linked.
            Event::Refused if !self.has_been_linked => {
                self.accuse(
                    self.next,
                    ErrorKind::ConnectionLost,
                    "has died, or refuses TCP",
                );
            }
            // Had it died, its own neighbours would say so.
            Event::Refused => {
                let (rank, entered) = (self.next, UNKNOWN);
                self.spread(Notice::Left { rank, entered }, None);
                self.dial_next();
            }
            Event::Tick => self.tick(),
            Event::Announce(notice) => self.spread(notice, None),
        }
        std::mem::take(&mut self.actions)
    }

    fn add(&mut self, id: LinkId, rank: usize, is_dialled: bool) {
        self.has_been_linked |= is_dialled;
        let link = Link {
            rank,
            is_dialled,
            silent_ticks: 0,
        };
        self.links.insert(id, link);
        // The other end may have missed anything while the circle was open.
        let failure = self.failure.clone().map(Notice::Failed);
        let departures =
            (self.departed.iter()).map(|(&rank, &entered)| Notice::Left { rank, entered });
        let known = failure.into_iter().chain(departures);
        (self.actions).extend(known.map(|notice| Action::Send(id, notice)));
    }

    fn tick(&mut self) {
        let mut silent = Vec::new();
        for (&id, link) in &mut self.links {
            link.silent_ticks += 1;
            match link.silent_ticks {
                ..=TICKS => self.actions.push(Action::Send(id, Notice::Beat)),
                _ => silent.push(id),
            }
        }
        for id in silent {
            let fate = format!("is frozen or cut off: it was silent for {:?}", self.limit);
            self.lose(id, ErrorKind::TimedOut, &fate);
        }
    }

    fn lose(&mut self, id: LinkId, kind: ErrorKind, fate: &str) {
        let Some(link) = self.links.get(&id) else {
            return;
        };
        let (rank, is_dialled) = (link.rank, link.is_dialled);
        // Also on this link, so that a rank which thaws learns what became of it.
        if !self.departed.contains_key(&rank) {
            self.accuse(rank, kind, fate);
        }
        self.links.remove(&id);
        self.actions.push(Action::Close(id));
        if is_dialled {
            self.dial_next();
        }
    }

    /// The one place where a death becomes the whole group's failure.
    fn accuse(&mut self, rank: usize, kind: ErrorKind, fate: &str) {
        let error = Error::new(kind, format!("rank {rank} {fate}"));
        self.spread(Notice::Failed(error), None);
    }

    fn dial_next(&mut self) {
        let onward = (1..self.size).map(|step| (self.next + step) % self.size);
        let mut others = onward.take_while(|&rank| rank != self.rank);
        let next = others.find(|rank| !self.departed.contains_key(rank));
        if let (Some(next), None) = (next, &self.failure) {
            self.next = next;
            self.actions.push(Action::Dial(next));
        }
    }

    fn spread(&mut self, notice: Notice, source: Option<LinkId>) {
        match notice {
            Notice::Failed(ref error) if self.failure.is_none() => {
                self.failure = Some(error.clone())
            }
            Notice::Left { rank, entered }
                if rank < self.size
                    && self
                        .departed
                        .get(&rank)
                        .is_none_or(|known| entered < *known) =>
            {
                self.departed.insert(rank, entered);
            }
            _ => return,
        }
        let others = self.links.keys().filter(|&&id| Some(id) != source);
        (self.actions).extend(others.map(|&id| Action::Send(id, notice.clone())));
        self.actions.push(Action::Report(notice));
    }
}
