//! The failure detector's decisions, with no I/O and no clock.
//!
//! Each rank keeps a link to the next that has not left. Links work both ways, and whatever is news
//! to a rank goes out on all its others, so it spreads both ways round the ring.

use std::collections::BTreeMap;
use std::time::Duration;

use super::notice::Notice;
use crate::job::group::health::{Post, TICKS};
use crate::keep_alive::{KeepAlive, Liveness};
use crate::{Error, ErrorKind};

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
    /// It does not answer, for this reason.
    Unreachable(Error),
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

pub(super) struct Ring {
    rank: usize,
    size: usize,
    limit: Duration,
    links: BTreeMap<LinkId, Link>,
    /// The rank that was dialled last.
    next: usize,
    has_been_linked: bool,
    /// The last round that each rank has announced.
    leaving: BTreeMap<usize, u64>,
    departed: BTreeMap<usize, u64>,
    posts: BTreeMap<(usize, u64), Vec<u8>>,
    failure: Option<Error>,
    actions: Vec<Action>,
}

struct Link {
    rank: usize,
    is_dialled: bool,
    /// The other end is known to have the link, and so to say goodbye on it.
    is_mutual: bool,
    keep_alive: KeepAlive,
}

impl Ring {
    /// Also gives the rank to dial first, unless there is no other.
    pub(super) fn new(rank: usize, size: usize, limit: Duration) -> (Self, Option<usize>) {
        let next = (rank + 1) % size;
        let ring = Self {
            rank,
            size,
            limit,
            links: BTreeMap::new(),
            next,
            has_been_linked: next == rank,
            leaving: BTreeMap::new(),
            departed: BTreeMap::new(),
            posts: BTreeMap::new(),
            failure: None,
            actions: Vec::new(),
        };
        (ring, (next != rank).then_some(next))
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
                    link.keep_alive.heard();
                    link.is_mutual = true;
                    // One that comes back after it was given up finds its links closed, and blames the living.
                    let rank = link.rank;
                    if !self.is_given_up(rank) {
                        self.spread(notice, Some(id));
                    }
                }
            }
            // Its dialler may have left before the answer came. Had it died, it would be missed by the
            // rank that dials it.
            Event::Broke(id) if self.links.get(&id).is_some_and(|link| !link.is_mutual) => {
                self.links.remove(&id);
                self.actions.push(Action::Close(id));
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
            Event::Unreachable(error) => {
                self.give_up(self.next, error);
                self.dial_next();
            }
            Event::Tick => self.tick(),
            Event::Announce(notice) => self.spread(notice, None),
        }
        std::mem::take(&mut self.actions)
    }

    fn add(&mut self, id: LinkId, rank: usize, is_dialled: bool) {
        self.has_been_linked |= is_dialled;
        let period = self.limit / TICKS;
        let link = Link {
            rank,
            is_dialled,
            is_mutual: is_dialled,
            // The first tick may come at once, so it does not count.
            keep_alive: KeepAlive::new(self.limit + period, period),
        };
        self.links.insert(id, link);
        // The other end may have missed anything while the ring was open.
        let failure = self.failure.clone().map(Notice::Failed);
        let departures =
            (self.departed.iter()).map(|(&rank, &entered)| Notice::Left { rank, entered });
        let leaving = (self.leaving.iter()).map(|(&rank, &round)| Notice::Leaving { rank, round });
        let first_beat = is_dialled.then_some(Notice::Beat);
        let known = failure
            .into_iter()
            .chain(leaving)
            .chain(self.posts.iter().map(|(&(rank, key), bytes)| Notice::Post {
                rank,
                key,
                bytes: bytes.clone(),
            }))
            .chain(departures)
            .chain(first_beat);
        (self.actions).extend(known.map(|notice| Action::Send(id, notice)));
    }

    fn tick(&mut self) {
        let mut silent = Vec::new();
        for (&id, link) in &mut self.links {
            match link.keep_alive.tick() {
                Liveness::PeerIsSilent => silent.push(id),
                _ => self.actions.push(Action::Send(id, Notice::Beat)),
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

    /// The one place where a death becomes the whole group's failure. It is a departure too, so that nobody
    /// waits to deliver messages to that rank.
    fn accuse(&mut self, rank: usize, kind: ErrorKind, fate: &str) {
        self.give_up(rank, Error::new(kind, format!("rank {rank} {fate}")));
    }

    fn give_up(&mut self, rank: usize, error: Error) {
        let may_live = error.kind() != ErrorKind::ConnectionLost;
        self.spread(Notice::Failed(error), None);
        if may_live {
            self.spread(
                Notice::Post {
                    rank,
                    key: Post::SILENT,
                    bytes: Vec::new(),
                },
                None,
            );
        }
        let entered = UNKNOWN;
        self.spread(Notice::Left { rank, entered }, None);
    }

    fn is_given_up(&self, rank: usize) -> bool {
        self.posts.contains_key(&(rank, Post::SILENT))
    }

    fn dial_next(&mut self) {
        let onward = (1..self.size).map(|step| (self.next + step) % self.size);
        let mut others = onward.take_while(|&rank| rank != self.rank);
        if let Some(next) = others.find(|rank| !self.departed.contains_key(rank)) {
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
            Notice::Leaving { rank, round }
                if rank < self.size && self.leaving.get(&rank) < Some(&round) =>
            {
                self.leaving.insert(rank, round);
            }
            Notice::Post {
                rank,
                key,
                ref bytes,
            } if rank < self.size && !self.posts.contains_key(&(rank, key)) => {
                self.posts.insert((rank, key), bytes.clone());
            }
            _ => return,
        }
        let others = self.links.keys().filter(|&&id| Some(id) != source);
        (self.actions).extend(others.map(|&id| Action::Send(id, notice.clone())));
        self.actions.push(Action::Report(notice));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Ranks whose messages arrive in order, when the test lets them.
    struct World {
        /// `None` once the process has ended.
        ranks: Vec<Option<Ring>>,
        /// The two ends of each link, by its id.
        links: Vec<[usize; 2]>,
        under_way: VecDeque<(usize, Event)>,
        frozen: Option<usize>,
    }

    impl World {
        fn new(size: usize) -> Self {
            let ring = |rank| Some(Ring::new(rank, size, Duration::from_secs(8)).0);
            let mut world = Self {
                ranks: (0..size).map(ring).collect(),
                links: Vec::new(),
                under_way: VecDeque::new(),
                frozen: None,
            };
            (0..size).for_each(|rank| world.dial(rank, (rank + 1) % size));
            world.settle();
            world
        }

        fn dial(&mut self, from: usize, to: usize) {
            if self.ranks[to].is_none() {
                return self.under_way.push_back((from, Event::Refused));
            }
            let link = self.links.len() as LinkId;
            self.links.push([from, to]);
            let linked = |rank, is_dialled| Event::Linked {
                link,
                rank,
                is_dialled,
            };
            self.under_way
                .extend([(from, linked(to, true)), (to, linked(from, false))]);
        }

        fn tell(&mut self, rank: usize, event: Event) {
            let ring = self.ranks[rank]
                .as_mut()
                .filter(|_| self.frozen != Some(rank));
            for action in ring.map(|ring| ring.handle(event)).unwrap_or_default() {
                let other = |link: LinkId| self.links[link as usize].iter().sum::<usize>() - rank;
                match action {
                    Action::Send(link, notice) => self
                        .under_way
                        .push_back((other(link), Event::Heard(link, notice))),
                    Action::Close(link) => {
                        self.under_way.push_back((other(link), Event::Broke(link)))
                    }
                    Action::Dial(to) => self.dial(rank, to),
                    Action::Report(_) => {}
                }
            }
        }

        fn settle(&mut self) {
            while let Some((rank, event)) = self.under_way.pop_front() {
                self.tell(rank, event);
            }
        }

        fn end(&mut self, rank: usize) {
            self.ranks[rank] = None;
            for (link, ends) in self
                .links
                .iter()
                .enumerate()
                .filter(|(_, ends)| ends.contains(&rank))
            {
                let other = ends[0] + ends[1] - rank;
                self.under_way
                    .push_back((other, Event::Broke(link as LinkId)));
            }
        }

        fn tick(&mut self) {
            (0..self.ranks.len()).for_each(|rank| self.tell(rank, Event::Tick));
            self.settle();
        }

        fn failures(&self) -> Vec<Option<String>> {
            let running = self
                .ranks
                .iter()
                .flatten()
                .filter(|ring| Some(ring.rank) != self.frozen);
            running
                .map(|ring| ring.failure.as_ref().map(Error::to_string))
                .collect()
        }
    }

    #[test]
    fn whichever_ranks_leave_at_once_the_rest_know_it_and_still_learn_of_a_death() {
        const SIZE: usize = 7;
        for set in 0..(1 << SIZE) - 1 {
            let (leaving, staying): (Vec<_>, Vec<_>) =
                (0..SIZE).partition(|rank| set >> rank & 1 == 1);
            let mut world = World::new(SIZE);
            for &rank in &leaving {
                world.tell(rank, Event::Announce(Notice::Left { rank, entered: 0 }));
                world.end(rank);
            }
            world.settle();
            assert_eq!(world.failures(), vec![None; staying.len()]);
            for ring in world.ranks.iter().flatten() {
                assert!(ring.departed.keys().eq(&leaving), "{set:b}");
            }

            world.end(staying[0]);
            world.settle();
            let death = Some(format!("rank {} has died", staying[0]));
            assert_eq!(world.failures(), vec![death; staying.len() - 1]);
        }
    }

    #[test]
    fn deaths_after_the_first_are_known_as_departures() {
        let mut world = World::new(6);
        for rank in [2, 4, 3] {
            world.end(rank);
            world.settle();
        }
        assert_eq!(world.failures(), vec![Some("rank 2 has died".into()); 3]);
        for ring in world.ranks.iter().flatten() {
            assert!(ring.departed.keys().eq(&[2, 3, 4]));
        }
    }

    #[test]
    fn a_rank_that_leaves_while_it_dials_has_not_died() {
        let mut world = World::new(5);
        let goodbye = |rank| Event::Announce(Notice::Left { rank, entered: 0 });
        // Rank 1 greets rank 3 in place of rank 2, and never reads the answer.
        for rank in [2, 1] {
            world.tell(rank, goodbye(rank));
            world.end(rank);
        }
        let (link, rank, is_dialled) = (world.links.len() as LinkId, 1, false);
        world.links.push([1, 3]);
        let linked = Event::Linked {
            link,
            rank,
            is_dialled,
        };
        world.tell(3, linked);
        world.tell(3, Event::Broke(link));
        world.settle();
        assert_eq!(world.failures(), vec![None; 3]);
    }

    #[test]
    fn silence_is_a_failure_only_after_the_whole_limit() {
        let mut world = World::new(5);
        (0..3 * TICKS).for_each(|_| world.tick());
        world.frozen = Some(3);
        (0..TICKS).for_each(|_| world.tick());
        assert_eq!(world.failures(), vec![None; 4]);
        world.tick();
        let failure = "rank 3 is frozen or cut off: it was silent for 8s";
        assert_eq!(world.failures(), vec![Some(failure.into()); 4]);
    }

    #[test]
    fn a_rank_that_thaws_is_not_believed() {
        let mut world = World::new(5);
        world.frozen = Some(2);
        (0..=TICKS + 1).for_each(|_| world.tick());
        world.frozen = None;
        (0..=2 * TICKS).for_each(|_| world.tick());
        for rank in [0, 1, 3, 4] {
            let ring = world.ranks[rank].as_ref().unwrap();
            assert!(ring.departed.keys().eq(&[2]), "{:?}", ring.departed);
        }
    }

    #[test]
    fn a_rank_that_refuses_the_first_link_has_died() {
        let (mut ring, _) = Ring::new(0, 2, Duration::from_secs(8));
        ring.handle(Event::Refused);
        assert!(
            ring.failure
                .unwrap()
                .to_string()
                .starts_with("rank 1 has died")
        );
    }
}
