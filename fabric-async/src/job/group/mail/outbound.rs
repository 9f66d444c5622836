//! The messages that this rank holds for one other, and the sends that wait for room among them.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use super::frame::{Acks, EAGER_LIMIT, OVERHEAD, Record, Tag, cost_of};
use super::link::{Ticket, Wakers, replace_waker};
use crate::Result;
use crate::job::wire;

/// A send returns at once while fewer than this many messages are held, whatever their size.
pub(super) const BUFFERED_MESSAGES: usize = 256;
/// So it does while they take less than this.
pub(super) const BUFFERED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Outbound {
    /// Messages that the receiver has yet to hear of, by ids that rise.
    backlog: BTreeMap<u64, (Tag, Vec<u8>)>,
    backlog_by_tag: BTreeSet<(Tag, u64)>,
    next_id: u64,
    /// Large messages that it has heard of, and has yet to ask for.
    announced: BTreeMap<u64, Vec<u8>>,
    /// Large messages that it has asked for, and has yet to acknowledge.
    unacked: usize,
    /// The messages whose data is here, and what they take.
    held: usize,
    held_bytes: usize,
    /// It is negative after messages that needed none.
    credit: i64,
    /// Tags whose next message needs no credit: those that are in the backlog, and the rest.
    urgent: BTreeSet<Tag>,
    requested: BTreeSet<Tag>,
    /// Sends that wait, each behind the older ones with its tag.
    waiting: BTreeMap<(Tag, Ticket), Option<Waker>>,
    /// Those that are first for their tag, and have yet to be woken for room.
    line: BTreeMap<Ticket, Tag>,
    /// Some of the sends that wait have found no room.
    has_been_full: bool,
    pub(super) is_closing: bool,
}

impl Outbound {
    pub(super) fn new(credit: usize) -> Self {
        Self {
            credit: credit as i64,
            ..Self::default()
        }
    }

    /// Whether a send may hand its message over. It has a ticket if it has waited.
    pub(super) fn may_send(&self, tag: Tag, ticket: Option<Ticket>) -> bool {
        self.first_waiting(tag) == ticket && (self.has_room() || self.requested.contains(&tag))
    }

    pub(super) fn wait(&mut self, tag: Tag, ticket: Ticket, waker: &Waker, wakers: &mut Wakers) {
        replace_waker(
            self.waiting.entry((tag, ticket)).or_default(),
            waker,
            wakers,
        );
        if self.first_waiting(tag) == Some(ticket) {
            self.line.insert(ticket, tag);
        }
        self.has_been_full |= !self.has_room();
    }

    /// Takes a message for which [`may_send`](Self::may_send) held.
    pub(super) fn push(&mut self, tag: Tag, data: Vec<u8>) {
        self.held += 1;
        self.held_bytes += OVERHEAD + data.len();
        self.backlog.insert(self.next_id, (tag, data));
        self.backlog_by_tag.insert((tag, self.next_id));
        self.next_id += 1;
        if self.requested.remove(&tag) {
            self.urgent.insert(tag);
        }
    }

    /// A send that has waited is over, or was dropped.
    pub(super) fn stop_waiting(&mut self, tag: Tag, ticket: Ticket, wakers: &mut Wakers) {
        wakers.extend(self.waiting.remove(&(tag, ticket)).flatten());
        self.line.remove(&ticket);
        if let Some(next) = self.first_waiting(tag) {
            self.line.insert(next, tag);
            if self.requested.contains(&tag) {
                self.wake(tag, next, wakers);
            }
        }
        self.offer_room(wakers);
    }

    pub(super) fn on_request(&mut self, tag: Tag, wakers: &mut Wakers) {
        if self.first_in_backlog(tag).is_some() {
            self.urgent.insert(tag);
            return;
        }
        self.requested.insert(tag);
        if let Some(ticket) = self.first_waiting(tag) {
            self.wake(tag, ticket, wakers);
        }
    }

    /// Gives the data of a large message, which counts as held until it is [released](Self::release).
    pub(super) fn take_announced(&mut self, id: u64, will_be_acked: bool) -> Result<Vec<u8>> {
        let data = self.announced.remove(&id);
        let data =
            data.ok_or_else(|| wire::malformed("it asks for a message that does not exist"))?;
        self.unacked += usize::from(will_be_acked);
        Ok(data)
    }

    pub(super) fn on_acks(&mut self, acks: Acks) {
        self.credit += i64::from(acks.credit);
        self.unacked = self.unacked.saturating_sub(acks.fetched.into());
    }

    /// A message of `len` bytes takes no memory here any more.
    pub(super) fn release(&mut self, len: usize, wakers: &mut Wakers) {
        self.held -= 1;
        self.held_bytes -= OVERHEAD + len;
        self.offer_room(wakers);
    }

    /// The id of the message that is to go next, and the most that its record takes.
    pub(super) fn next(&self) -> Option<(u64, usize)> {
        let urgent = (self.urgent.first()).and_then(|&tag| self.first_in_backlog(tag));
        let (&id, (_, data)) = match urgent {
            Some(id) => self.backlog.get_key_value(&id)?,
            None if self.lacks_credit() => return None,
            None => self.backlog.first_key_value()?,
        };
        Some((
            id,
            Record::MOST_BESIDE_DATA + cost_of(data.len()) - OVERHEAD,
        ))
    }

    /// Moves the message that [`next`](Self::next) named into `frame`, or announces it there.
    pub(super) fn put(&mut self, id: u64, frame: &mut Vec<u8>, wakers: &mut Wakers) {
        let Some((tag, data)) = self.backlog.remove(&id) else {
            return;
        };
        self.backlog_by_tag.remove(&(tag, id));
        self.urgent.remove(&tag);
        let len = data.len();
        self.credit -= cost_of(len) as i64;
        if len <= EAGER_LIMIT {
            Record::Eager { tag, data: &data }.put(frame);
            self.release(len, wakers);
        } else {
            Record::ReadyToSend { tag, id, len }.put(frame);
            self.announced.insert(id, data);
        }
    }

    /// Whether there are messages that the receiver will not hear of unless it asks.
    pub(super) fn is_blocked(&self) -> bool {
        self.has_been_full || self.lacks_credit()
    }

    /// Whether the data of some message has yet to leave.
    pub(super) fn holds_any(&self) -> bool {
        self.held > 0
    }

    pub(super) fn is_drained(&self) -> bool {
        self.backlog.is_empty() && self.announced.is_empty() && self.unacked == 0
    }

    pub(super) fn wake_all(&mut self, wakers: &mut Wakers) {
        wakers.extend(self.waiting.values_mut().filter_map(Option::take));
    }

    fn lacks_credit(&self) -> bool {
        let cost = |(_, (_, data)): (_, &(_, Vec<u8>))| cost_of(data.len()) as i64;
        !self.is_closing
            && (self.backlog.first_key_value()).is_some_and(|it| cost(it) > self.credit)
    }

    fn has_room(&self) -> bool {
        self.held < BUFFERED_MESSAGES || self.held_bytes < BUFFERED_BYTES
    }

    /// Wakes one send, which wakes the next when it is over. The room is not kept for it, since it may
    /// never be polled. The others can then still be requested.
    fn offer_room(&mut self, wakers: &mut Wakers) {
        if self.waiting.is_empty() {
            self.has_been_full = false;
        } else if !self.has_room() {
            self.has_been_full = true;
        } else if let Some((ticket, tag)) = self.line.pop_first() {
            self.wake(tag, ticket, wakers);
        }
    }

    fn wake(&mut self, tag: Tag, ticket: Ticket, wakers: &mut Wakers) {
        wakers.extend(self.waiting.get_mut(&(tag, ticket)).and_then(Option::take));
    }

    fn first_waiting(&self, tag: Tag) -> Option<Ticket> {
        let mut waiting = self.waiting.range((tag, 0)..=(tag, Ticket::MAX));
        waiting.next().map(|(&(_, ticket), _)| ticket)
    }

    fn first_in_backlog(&self, tag: Tag) -> Option<u64> {
        let mut backlog = self.backlog_by_tag.range((tag, 0)..=(tag, u64::MAX));
        backlog.next().map(|&(_, id)| id)
    }
}
