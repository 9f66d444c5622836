//! The messages that have come from one rank, and the receives that wait for them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;

use super::frame::{Acks, Record, Tag, cost_of};
use super::link::{Ticket, Wakers, replace_waker};
use crate::Result;
use crate::job::wire;

/// The large messages that are fetched from one rank at a time. Each takes a posted receive, of which
/// shm has 1,024 for up to 256 ranks.
const MOST_FETCHING: usize = 2;

#[derive(Default)]
pub(super) struct Inbound {
    queues: BTreeMap<Tag, Queue>,
    /// What the sender last said of itself.
    is_blocked: bool,
    is_closing: bool,
    pub(super) has_more: bool,
    /// What the sender has yet to be told.
    pub(super) acks: Acks,
    requests: BTreeSet<Tag>,
    replies: VecDeque<Record<'static>>,
    to_fetch: VecDeque<Fetch>,
    fetching: usize,
    /// The large messages that have come.
    pub(super) fetched: u64,
}

/// A large message that is to get a posted receive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fetch {
    pub(super) tag: Tag,
    pub(super) id: u64,
    pub(super) len: usize,
}

/// What a receive comes to.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    Message(Vec<u8>),
    TooLarge,
}

/// Each message is for the receive at the same position, until a receive before that one is dropped.
#[derive(Default)]
struct Queue {
    messages: VecDeque<Message>,
    receives: VecDeque<Receive>,
    /// The tag was requested, and no message has come since.
    is_requested: bool,
}

enum Message {
    Here(Vec<u8>),
    Announced { id: u64, len: usize },
    Fetching { id: u64 },
}

struct Receive {
    ticket: Ticket,
    room: usize,
    waker: Option<Waker>,
}

impl Inbound {
    /// Starts a receive. Its ticket must be higher than all before.
    pub(super) fn post(&mut self, tag: Tag, ticket: Ticket, room: usize, wakers: &mut Wakers) {
        let receives = &mut self.queues.entry(tag).or_default().receives;
        receives.push_back(Receive {
            ticket,
            room,
            waker: None,
        });
        let position = receives.len() - 1;
        self.match_from(tag, position, wakers);
    }

    /// Whether a [`probe`](Self::probe) could find a message, or has to ask for one.
    pub(super) fn may_offer(&self, tag: Tag) -> bool {
        self.is_blocked
            || self
                .queues
                .get(&tag)
                .is_some_and(|queue| queue.messages.len() > queue.receives.len())
    }

    /// Whether a message has no receive. If not, and the sender is blocked, the tag is requested as it is for a receive.
    pub(super) fn probe(&mut self, tag: Tag) -> bool {
        let queue = self.queues.entry(tag).or_default();
        let has_one = queue.messages.len() > queue.receives.len();
        if !has_one && self.is_blocked && !std::mem::replace(&mut queue.is_requested, true) {
            self.requests.insert(tag);
        }
        has_one
    }

    pub(super) fn is_ready(&self, tag: Tag, ticket: Ticket) -> bool {
        (self.queues.get(&tag)).is_some_and(|queue| queue.ready_position(ticket).is_some())
    }

    /// Whether the receive's message has been announced, or may be among those that are sure to follow.
    pub(super) fn is_coming(&self, tag: Tag, ticket: Ticket) -> bool {
        let is_matched = |queue: &Queue| {
            (queue.position(ticket)).is_some_and(|position| position < queue.messages.len())
        };
        self.has_more || self.queues.get(&tag).is_some_and(is_matched)
    }

    /// Whether the sender has said that it holds messages which it has not announced.
    pub(super) fn has_unheard(&self) -> bool {
        self.is_blocked || self.has_more
    }

    /// Ends the receive if its message is ready.
    pub(super) fn take(
        &mut self,
        tag: Tag,
        ticket: Ticket,
        wakers: &mut Wakers,
    ) -> Option<Delivery> {
        let queue = self.queues.get_mut(&tag)?;
        let position = queue.ready_position(ticket)?;
        let receive = queue.receives.remove(position)?;
        wakers.extend(receive.waker);
        let (len, delivery) = match queue.messages.remove(position)? {
            Message::Here(data) if data.len() > receive.room => (data.len(), Delivery::TooLarge),
            Message::Here(data) => (data.len(), Delivery::Message(data)),
            Message::Announced { id, len } => {
                self.replies.push_back(Record::Reject { id });
                (len, Delivery::TooLarge)
            }
            Message::Fetching { .. } => unreachable!("it is not ready"),
        };
        self.acks.credit = self.acks.credit.saturating_add(cost_of(len) as u32);
        self.forget_if_empty(tag);
        Some(delivery)
    }

    pub(super) fn wait(&mut self, tag: Tag, ticket: Ticket, waker: &Waker, wakers: &mut Wakers) {
        if let Some(queue) = self.queues.get_mut(&tag)
            && let Some(position) = queue.position(ticket)
        {
            replace_waker(&mut queue.receives[position].waker, waker, wakers);
        }
    }

    /// Drops a receive. Its message goes to the next.
    pub(super) fn cancel(&mut self, tag: Tag, ticket: Ticket, wakers: &mut Wakers) {
        if let Some(queue) = self.queues.get_mut(&tag)
            && let Some(position) = queue.position(ticket)
        {
            wakers.extend(queue.receives.remove(position).and_then(|it| it.waker));
            self.match_from(tag, position, wakers);
            self.forget_if_empty(tag);
        }
    }

    pub(super) fn on_eager(&mut self, tag: Tag, data: &[u8], wakers: &mut Wakers) {
        self.add(tag, Message::Here(data.to_vec()), wakers);
    }

    pub(super) fn on_announced(&mut self, fetch: Fetch, wakers: &mut Wakers) {
        let Fetch { tag, id, len } = fetch;
        if !self.is_closing {
            return self.add(tag, Message::Announced { id, len }, wakers);
        }
        self.to_fetch.push_back(fetch);
        self.add(tag, Message::Fetching { id }, wakers);
    }

    pub(super) fn on_fetched(
        &mut self,
        fetch: Fetch,
        data: Vec<u8>,
        wakers: &mut Wakers,
    ) -> Result<()> {
        let is_it =
            |message: &Message| matches!(message, Message::Fetching { id } if *id == fetch.id);
        let queue = self
            .queues
            .get_mut(&fetch.tag)
            .filter(|_| data.len() == fetch.len);
        let found = queue.and_then(|queue| Some((queue.messages.iter().position(is_it)?, queue)));
        let (position, queue) =
            found.ok_or_else(|| wire::malformed("its message is not the one that it announced"))?;
        queue.messages[position] = Message::Here(data);
        wakers.extend(
            queue
                .receives
                .get_mut(position)
                .and_then(|it| it.waker.take()),
        );
        self.fetching -= 1;
        self.fetched += 1;
        self.acks.fetched += 1;
        Ok(())
    }

    pub(super) fn set_blocked(&mut self, is_blocked: bool) {
        if !std::mem::replace(&mut self.is_blocked, is_blocked) && is_blocked {
            for (&tag, queue) in &mut self.queues {
                self.requests.extend(queue.request().then_some(tag));
            }
        }
    }

    /// Fetches every large message, since the sender will not be there when they are received.
    pub(super) fn set_closing(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            for (&tag, queue) in &mut self.queues {
                let fetches = queue
                    .messages
                    .iter_mut()
                    .filter_map(|it| it.start_fetch(tag));
                self.to_fetch.extend(fetches);
            }
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// The next message to post a receive for, which must happen before the next frame is sent.
    pub(super) fn next_fetch(&mut self) -> Option<Fetch> {
        if self.fetching == MOST_FETCHING {
            return None;
        }
        let fetch = self.to_fetch.pop_front()?;
        self.fetching += 1;
        self.replies.push_back(Record::ClearToSend { id: fetch.id });
        Some(fetch)
    }

    pub(super) fn has_records(&self) -> bool {
        !self.replies.is_empty() || !self.requests.is_empty()
    }

    pub(super) fn next_record(&mut self) -> Option<Record<'static>> {
        let reply = self.replies.pop_front();
        reply.or_else(|| self.requests.pop_first().map(|tag| Record::Request { tag }))
    }

    pub(super) fn wake_all(&mut self, wakers: &mut Wakers) {
        let receives = self
            .queues
            .values_mut()
            .flat_map(|queue| &mut queue.receives);
        wakers.extend(receives.filter_map(|receive| receive.waker.take()));
    }

    fn add(&mut self, tag: Tag, message: Message, wakers: &mut Wakers) {
        let queue = self.queues.entry(tag).or_default();
        // Most queues never hold a second, and the credit allows for little beside the data.
        if queue.messages.capacity() == 0 {
            queue.messages.reserve_exact(1);
        }
        queue.messages.push_back(message);
        queue.is_requested = false;
        let position = queue.messages.len() - 1;
        self.match_from(tag, position, wakers);
    }

    /// Acts on the pairs of a message and a receive from `position` on, which are new.
    fn match_from(&mut self, tag: Tag, position: usize, wakers: &mut Wakers) {
        let Some(queue) = self.queues.get_mut(&tag) else {
            return;
        };
        for at in position..queue.messages.len().min(queue.receives.len()) {
            let (message, receive) = (&mut queue.messages[at], &mut queue.receives[at]);
            match message.is_ready_for(receive) {
                true => wakers.extend(receive.waker.take()),
                false => self.to_fetch.extend(message.start_fetch(tag)),
            }
        }
        if self.is_blocked && queue.request() {
            self.requests.insert(tag);
        }
    }

    fn forget_if_empty(&mut self, tag: Tag) {
        let is_empty = |queue: &Queue| queue.messages.is_empty() && queue.receives.is_empty();
        if self.queues.get(&tag).is_some_and(is_empty) {
            self.queues.remove(&tag);
            self.requests.remove(&tag);
        }
    }
}

impl Queue {
    fn position(&self, ticket: Ticket) -> Option<usize> {
        let ticket_of = |receive: &Receive| receive.ticket;
        self.receives.binary_search_by_key(&ticket, ticket_of).ok()
    }

    fn ready_position(&self, ticket: Ticket) -> Option<usize> {
        let position = self.position(ticket)?;
        let message = self.messages.get(position)?;
        message
            .is_ready_for(&self.receives[position])
            .then_some(position)
    }

    /// Says whether the tag is to be requested now.
    fn request(&mut self) -> bool {
        self.receives.len() > self.messages.len()
            && !std::mem::replace(&mut self.is_requested, true)
    }
}

impl Message {
    fn is_ready_for(&self, receive: &Receive) -> bool {
        match *self {
            Self::Here(_) => true,
            Self::Announced { len, .. } => len > receive.room,
            Self::Fetching { .. } => false,
        }
    }

    fn start_fetch(&mut self, tag: Tag) -> Option<Fetch> {
        let Self::Announced { id, len } = *self else {
            return None;
        };
        *self = Self::Fetching { id };
        Some(Fetch { tag, id, len })
    }
}
