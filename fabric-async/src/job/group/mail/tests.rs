//! Two links, whose frames arrive in any order, under any order of sends and receives.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use proptest::prelude::*;

use super::frame::{EAGER_LIMIT, FRAME_LIMIT, Header, Tag, cost_of};
use super::inbound::{Delivery, Fetch};
use super::link::{Action, Gap, Limits, Link, Ticket, Wakers};
use crate::job::wire::Reader;

const LIMITS: Limits = Limits {
    window: 2,
    credit: 2 * EAGER_LIMIT,
};
const LENS: [usize; 4] = [8, 9000, EAGER_LIMIT, EAGER_LIMIT + 1];
const TAGS: Tag = 4;

#[derive(Clone, Debug)]
enum Step {
    Send {
        tag: Tag,
        len: usize,
    },
    Receive(Tag),
    Cancel(Tag),
    /// Delivers the frame or the data at this position among those on their way.
    Deliver(usize),
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Rank 0 sends to rank 1.
struct World {
    links: [Link; 2],
    wakers: Wakers,
    under_way: Vec<(usize, Action)>,
    fetches: Vec<Fetch>,
    unreceived: BTreeMap<Tag, VecDeque<Vec<u8>>>,
    /// At most one for each tag. Each is looked at only once it is woken.
    receives: BTreeMap<Tag, (Ticket, Arc<Flag>)>,
    count: u64,
}

impl World {
    fn new() -> Self {
        Self {
            links: [0, 1].map(|rank| Link::new(rank, LIMITS)),
            wakers: Wakers::new(),
            under_way: Vec::new(),
            fetches: Vec::new(),
            unreceived: BTreeMap::new(),
            receives: BTreeMap::new(),
            count: 0,
        }
    }

    fn play(&mut self, step: Step) {
        self.count += 1;
        let ([sender, receiver], wakers) = (&mut self.links, &mut self.wakers);
        match step {
            Step::Send { tag, len } => {
                let mut data = vec![0; len];
                data[..8].copy_from_slice(&self.count.to_le_bytes());
                self.unreceived
                    .entry(tag)
                    .or_default()
                    .push_back(data.clone());
                sender.outbound.push(tag, data);
            }
            Step::Receive(tag) => {
                self.receives.entry(tag).or_insert_with(|| {
                    receiver.inbound.post(tag, self.count, usize::MAX, wakers);
                    (self.count, Arc::new(Flag(true.into())))
                });
            }
            Step::Cancel(tag) => {
                if let Some((ticket, _)) = self.receives.remove(&tag) {
                    receiver.inbound.cancel(tag, ticket, wakers);
                }
            }
            Step::Deliver(_) if self.under_way.is_empty() => {}
            Step::Deliver(at) => match self.under_way.remove(at % self.under_way.len()) {
                (to, Action::SendFrame(frame)) => {
                    assert!(frame.len() <= FRAME_LIMIT);
                    let mut reader = Reader(&frame);
                    let header = Header::read(&mut reader).unwrap();
                    self.links[to].on_frame(header, reader.0, wakers).unwrap();
                }
                (_, Action::SendData { id, data }) => {
                    let posted = self.fetches.iter().position(|fetch| fetch.id == id);
                    let fetch = self
                        .fetches
                        .remove(posted.expect("data is never unexpected"));
                    sender.on_data_sent(data.len(), wakers);
                    receiver.inbound.on_fetched(fetch, data, wakers).unwrap();
                }
                (_, Action::Fetch(_)) => unreachable!(),
            },
        }
        self.poll_receives();
        for (rank, link) in self.links.iter_mut().enumerate() {
            while let Some(action) = link.next_action(&mut self.wakers) {
                match action {
                    Action::Fetch(fetch) => self.fetches.push(fetch),
                    action => self.under_way.push((1 - rank, action)),
                }
            }
        }
    }

    fn poll_receives(&mut self) {
        self.wakers.drain(..).for_each(Waker::wake);
        let (inbound, wakers) = (&mut self.links[1].inbound, &mut self.wakers);
        self.receives.retain(|&tag, (ticket, flag)| {
            if !flag.0.swap(false, Ordering::Relaxed) {
                return true;
            }
            let Some(delivery) = inbound.take(tag, *ticket, wakers) else {
                inbound.wait(tag, *ticket, &Arc::clone(flag).into(), wakers);
                return true;
            };
            let oldest = self.unreceived.get_mut(&tag).and_then(VecDeque::pop_front);
            assert!(Some(delivery) == oldest.map(Delivery::Message), "tag {tag}");
            false
        });
    }

    fn settle(&mut self) {
        self.play(Step::Deliver(0));
        while !self.under_way.is_empty() {
            self.play(Step::Deliver(0));
        }
    }

    fn left(&self, tag: Tag) -> usize {
        self.unreceived.get(&tag).map_or(0, VecDeque::len)
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => (0..TAGS, 0..LENS.len()).prop_map(|(tag, at)| Step::Send { tag, len: LENS[at] }),
        2 => (0..TAGS).prop_map(Step::Receive),
        1 => (0..TAGS).prop_map(Step::Cancel),
        5 => (0..4_usize).prop_map(Step::Deliver),
    ];
    prop::collection::vec(step, 0..150)
}

proptest! {
    #[test]
    fn any_tag_can_be_received_first(steps in steps()) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.play(step));
        world.settle();
        for tag in (0..TAGS).rev() {
            for left in (0..world.left(tag)).rev() {
                world.play(Step::Receive(tag));
                world.settle();
                prop_assert_eq!(world.left(tag), left);
            }
        }
        prop_assert!(!world.links[0].outbound.holds_any());
    }

    #[test]
    fn a_sender_that_is_drained_is_needed_no_more(steps in steps()) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.play(step));
        world.links[0].outbound.is_closing = true;
        while !world.links[0].is_drained() {
            world.play(Step::Deliver(3));
            prop_assert!(world.links[0].is_drained() || !world.under_way.is_empty());
        }
        for tag in 0..TAGS {
            for left in (0..world.left(tag)).rev() {
                world.play(Step::Receive(tag));
                prop_assert_eq!(world.left(tag), left);
            }
        }
    }
}

#[test]
fn a_receiver_that_takes_nothing_gets_only_its_credit() {
    for len in [8, 9000] {
        let (mut world, fitting) = (World::new(), LIMITS.credit / cost_of(len));
        for _ in 0..2 * fitting {
            world.play(Step::Send { tag: 0, len });
            world.settle();
        }
        // Nothing is delivered any more, so these find only what had come.
        (0..2 * fitting).for_each(|_| world.play(Step::Receive(0)));
        assert_eq!(world.left(0), fitting);
    }
}

#[test]
fn a_report_of_progress_shows_what_was_lost() {
    // The frame with the message, and then the data that follows its announcement and the answer.
    for (len, delivered, gap) in [(8, 0, Gap::Frame(0)), (EAGER_LIMIT + 1, 2, Gap::Large(0))] {
        let mut world = World::new();
        world.play(Step::Receive(0));
        world.play(Step::Send { tag: 0, len });
        (0..delivered).for_each(|_| world.play(Step::Deliver(0)));
        let lost = world.under_way.iter().position(|(to, _)| *to == 1);
        if let (_, Action::SendData { .. }) = world.under_way.remove(lost.unwrap()) {
            world.links[0].on_data_sent(len, &mut world.wakers);
        }
        world.settle();
        assert_eq!(world.links[1].gap(), None);
        world.links[0].report_progress(None);
        world.settle();
        assert_eq!(world.links[1].gap(), Some(gap));
    }
}
