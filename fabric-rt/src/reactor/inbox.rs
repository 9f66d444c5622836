//! An endpoint's own pool of receives, and the messages that wait for a reader (rule 3).

use std::collections::VecDeque;
use std::time::Duration;

use fabric_sys as sys;

use super::close::DRAIN_LIMIT;
use super::completions::Completion;
use super::contexts::{Context, Purpose};
use super::endpoint::{Endpoint, Status};
use super::order::Order;
use super::post::{Answer, Wire};
use super::waiters::Line;
use super::{EndpointId, Reactor, Receives, Ticket, Waiters};
use crate::base::error::{Error, Result};
use crate::base::keep_for_ever;
use crate::mem::{Body, Buffer, Envelope, Filter, INLINE_CAPACITY, Message, PeerId, Span};
use crate::provider::Provider;

/// How many messages may wait, copied out, before their buffers are no longer posted again.
const BACKLOG: usize = 256;
/// How long later messages wait for one that is still arriving, before those of other senders pass it.
const ORDER_LIMIT: Duration = Duration::from_secs(1);

/// What a reader takes from the inbox.
pub(crate) enum Delivery {
    Copied(Message),
    /// A message still in the pool's buffer. The reader must [restock](Reactor::restock) the slot.
    InPlace {
        slot: usize,
        buffer: Buffer,
        envelope: Envelope,
    },
    Failed(Error),
}

pub(super) struct Inbox {
    slots: Vec<Slot>,
    /// Slots whose buffers are ready to post.
    spare: VecDeque<usize>,
    posted: usize,
    takes_many: bool,
    keeps_order: bool,
    prefix: usize,
    ready: VecDeque<Delivery>,
    pub(super) readers: Line,
    /// At the last sweep, messages and readers were both waiting, and none has been taken since.
    is_neglected: bool,
    pub(super) order: Order,
    /// A message was dropped while closing, so all later ones are too.
    overflowed: bool,
    /// A receive stayed empty after the peer's shutdown, so no more are posted.
    is_exhausted: bool,
}

struct Slot {
    /// `None` while a reader has it.
    buffer: Option<Buffer>,
    turn: u64,
}

impl Delivery {
    pub(super) fn source(&self) -> Option<PeerId> {
        match self {
            Self::Copied(Message { envelope, .. }) | Self::InPlace { envelope, .. } => {
                envelope.source
            }
            Self::Failed(_) => None,
        }
    }
}

impl Endpoint {
    /// How long its messages wait for an earlier one, before [some pass it](Reactor::pass_slow_senders).
    pub(super) fn order_limit(&self, provider: &Provider) -> Option<Duration> {
        // Where the slow sender is unknown, its own messages pass too. By then its send has timed out.
        let is_brief =
            (self.rxm.as_ref()).is_some_and(|rxm| rxm.is_tracking()) || provider.quirks.local_only;
        (!self.is_connection()).then_some(if is_brief { ORDER_LIMIT } else { self.linger })
    }
}

impl Inbox {
    pub(super) fn new(
        receives: Receives,
        buffers: Vec<Buffer>,
        provider: &Provider,
    ) -> Option<Self> {
        let slots = buffers.into_iter().map(|buffer| Slot {
            buffer: Some(buffer),
            turn: 0,
        });
        Some(Self {
            spare: (0..receives.depth?).collect(),
            slots: slots.collect(),
            posted: 0,
            takes_many: receives.shared_size.is_some(),
            keeps_order: receives.keeps_order
                && receives.shared_size.is_none()
                && !provider.quirks.completes_in_order,
            prefix: provider.prefix_size,
            ready: VecDeque::new(),
            readers: Line::default(),
            is_neglected: false,
            order: Order::default(),
            overflowed: false,
            is_exhausted: false,
        })
    }

    pub(super) fn posted(&self) -> usize {
        self.posted
    }

    #[inline]
    fn has_ended(&self) -> bool {
        self.is_exhausted && self.posted == 0
    }

    #[inline]
    fn is_running_short(&self) -> bool {
        self.posted * 2 < self.slots.len() && !self.is_backlogged()
    }

    #[inline]
    fn is_backlogged(&self) -> bool {
        self.ready.len() + self.order.early() >= BACKLOG
    }

    /// The slot that is to be posted next, if any is.
    #[inline]
    fn next_spare(&self, is_closing: bool) -> Option<(usize, Span)> {
        let slot = *self.spare.front()?;
        let is_wanted = (is_closing || !self.is_backlogged()) && !self.is_exhausted;
        let buffer = self.slots[slot].buffer.as_ref().filter(|_| is_wanted)?;
        Some((slot, buffer.span()))
    }

    #[inline]
    fn note_posted(&mut self, slot: usize) {
        self.spare.pop_front();
        self.slots[slot].turn = self.order.take_turn();
        self.posted += 1;
    }

    /// Takes what became of the receive in `slot`.
    fn accept(&mut self, slot: usize, completion: &Completion, arrived: Option<Result<Envelope>>) {
        let delivery = match arrived.filter(|_| !self.overflowed) {
            Some(Ok(envelope)) => self.unpack(slot, completion, envelope),
            Some(Err(error)) => Some(Delivery::Failed(error)),
            None => None,
        };
        if !self.keeps_order {
            return self.ready.extend(delivery);
        }
        (self.order).accept(self.slots[slot].turn, delivery, &mut self.ready);
    }

    /// Offers what nobody has come for to all readers. It says whether to sweep again.
    pub(super) fn sweep(&mut self, waiters: &mut Waiters) -> bool {
        let is_waiting = !self.ready.is_empty() && !self.readers.is_empty();
        if std::mem::replace(&mut self.is_neglected, is_waiting) && is_waiting {
            self.readers.wake_all(waiters);
        }
        is_waiting
    }

    /// Gives up the buffers of an endpoint that has ended. The messages stay.
    pub(super) fn empty_slots(&mut self) -> Vec<Buffer> {
        self.order.pass(Vec::new(), &mut self.ready);
        self.spare.clear();
        self.slots
            .iter_mut()
            .filter_map(|slot| slot.buffer.take())
            .collect()
    }

    /// The provider never let go of this slot's buffer (rule 2).
    pub(super) fn leak_slot(&mut self, slot: usize) {
        keep_for_ever(self.slots[slot].buffer.take());
    }

    /// Turns a message in `slot` into something that a reader can take.
    #[inline]
    fn unpack(
        &mut self,
        slot: usize,
        completion: &Completion,
        envelope: Envelope,
    ) -> Option<Delivery> {
        let span = self.slots[slot].buffer.as_ref()?.span();
        let offset = match self.takes_many {
            true => completion.address.wrapping_sub(span.start.addr()),
            false => self.prefix,
        };
        let bytes = span.part(offset, envelope.size);
        if self.takes_many || envelope.size <= INLINE_CAPACITY || self.prefix > 0 {
            let envelope = Envelope {
                size: bytes.len,
                ..envelope
            };
            // SAFETY: the range is within our buffer, and its completion says that the provider is
            // done with it (rule 1).
            let bytes = unsafe { std::slice::from_raw_parts(bytes.start, bytes.len) };
            return Some(Delivery::Copied(Message::copied_from(bytes, envelope)));
        }
        let mut buffer = self.slots[slot].buffer.take()?;
        buffer.fit(envelope.size);
        Some(Delivery::InPlace {
            slot,
            buffer,
            envelope,
        })
    }
}

impl Reactor {
    #[inline]
    pub(crate) fn has_delivery(&mut self, id: EndpointId, ticket: Option<Ticket>) -> bool {
        let endpoint = &mut self.endpoints[id.0];
        match &mut endpoint.inbox {
            Some(inbox)
                if inbox.ready.is_empty()
                    && endpoint.status < Status::Ended
                    && !inbox.has_ended() =>
            {
                if let Some(ticket) = ticket {
                    inbox.readers.join(ticket, &self.waiters);
                }
                false
            }
            _ => true,
        }
    }

    /// Takes what [`has_delivery`](Self::has_delivery) found, unless that was the end.
    #[inline(always)]
    pub(crate) fn take_delivery(&mut self, id: EndpointId) -> Option<Delivery> {
        let endpoint = &self.endpoints[id.0];
        let inbox = endpoint.inbox.as_ref()?;
        if !inbox.spare.is_empty() {
            match endpoint.is_hungry && !inbox.is_running_short() {
                true => self.lease.touch(),
                false => self.repost_soon(id),
            }
        }
        let inbox = self.endpoints[id.0].inbox.as_mut()?;
        inbox.is_neglected = false;
        inbox.ready.pop_front()
    }

    /// Delivers the messages that wait behind another sender's.
    #[cold]
    pub(super) fn pass_slow_senders(&mut self, id: EndpointId) {
        // A message that has been fetched must be out of the queue before its sender counts as done.
        if !(0..DRAIN_LIMIT).any(|_| self.read_completions() == 0) {
            return;
        }
        let endpoint = &mut self.endpoints[id.0];
        let slow = endpoint
            .rxm
            .iter()
            .flat_map(|links| links.sources_being_fetched());
        let slow = slow.map(|source| endpoint.peer_at(source)).collect();
        if let Some(inbox) = &mut endpoint.inbox {
            let waiting_before = inbox.ready.len();
            inbox.order.pass(slow, &mut inbox.ready);
            if inbox.ready.len() > waiting_before {
                inbox.readers.wake_all(&mut self.waiters);
            }
        }
    }

    /// A reader has left, perhaps after it was woken for a message.
    pub(crate) fn pass_delivery_on(&mut self, id: EndpointId) {
        if let Some(inbox) = &mut self.endpoints[id.0].inbox
            && !inbox.ready.is_empty()
        {
            inbox.readers.serve(&mut self.waiters);
        }
    }

    /// Why there is nothing to take.
    #[cold]
    pub(crate) fn end_of_inbox(&self, id: EndpointId) -> Result<Option<Message>> {
        let endpoint = &self.endpoints[id.0];
        match endpoint.inbox {
            Some(_) => endpoint.end_of_stream(),
            None => Err(Error::invalid(
                "this endpoint takes the caller's buffers; use recv_into",
            )),
        }
    }

    /// Refills the slot of a [`Delivery::InPlace`].
    pub(crate) fn restock(&mut self, id: EndpointId, slot: usize, buffer: Buffer) {
        let endpoint = &mut self.endpoints[id.0];
        match &mut endpoint.inbox {
            Some(inbox) if endpoint.status < Status::Ended => {
                inbox.slots[slot].buffer = Some(buffer);
                inbox.spare.push_back(slot);
                self.repost_soon(id);
            }
            _ => self.waiters.discard(buffer),
        }
    }

    /// Leaves the posting to the next turn, unless the provider is running short.
    fn repost_soon(&mut self, id: EndpointId) {
        self.lease.touch();
        match &self.endpoints[id.0].inbox {
            Some(inbox) if inbox.is_running_short() => self.post_pooled(id),
            _ => self.mark_hungry(id),
        }
    }

    pub(super) fn post_pooled(&mut self, id: EndpointId) {
        if !self.can_receive(id) {
            return;
        }
        let endpoint = &mut self.endpoints[id.0];
        let (Ok(raw), Some(inbox)) = (endpoint.raw(), &mut endpoint.inbox) else {
            return;
        };
        let wire = Wire {
            endpoint: raw,
            peer: sys::FI_ADDR_UNSPEC,
        };
        let flags = if inbox.takes_many {
            sys::FI_MULTI_RECV
        } else {
            0
        };
        let is_closing = endpoint.closing;
        if inbox.next_spare(is_closing).is_some() {
            let answer = self.queues.guarding(endpoint.queue, || {
                while let Some((slot, span)) = inbox.next_spare(is_closing) {
                    let context = self.contexts.take(id, Purpose::Pooled { slot });
                    let (filter, raw_context) = (Filter::untagged(), context.as_ptr());
                    // SAFETY: the lock; the slot keeps the buffer untouched until its completion (rule 1).
                    let answer =
                        unsafe { wire.receive(&self.provider, span, &filter, flags, raw_context) };
                    if !matches!(answer, Ok(Answer::Accepted)) {
                        self.contexts.give_back(context);
                        return answer;
                    }
                    inbox.note_posted(slot);
                    endpoint.posted += 1;
                }
                Ok(Answer::Accepted)
            });
            if !matches!(answer, Ok(Answer::Accepted)) {
                return self.receive_refused(id, answer.err());
            }
        }
        if endpoint.status == Status::Draining {
            self.mark_unsettled(id);
        }
    }

    /// The short way for a small message that comes in its turn, which is built where it will wait.
    /// `false` means that it is left to [`pooled_completed`](Self::pooled_completed).
    #[inline(always)]
    pub(super) fn accept_small(
        &mut self,
        id: EndpointId,
        context: Context,
        slot: usize,
        completion: &Completion,
    ) -> bool {
        let endpoint = &mut self.endpoints[id.0];
        let source = endpoint.peer_at(completion.source);
        let Some(inbox) = &mut endpoint.inbox else {
            return false;
        };
        let Slot {
            buffer: Some(buffer),
            turn,
        } = &inbox.slots[slot]
        else {
            return false;
        };
        let is_plain = completion.code == 0
            && !completion.has(sys::FI_REMOTE_WRITE | sys::FI_REMOTE_CQ_DATA)
            && completion.len <= INLINE_CAPACITY.min(buffer.capacity())
            && !(inbox.takes_many || inbox.prefix > 0 || endpoint.closing);
        if !is_plain || inbox.keeps_order && !inbox.order.try_deliver(*turn) {
            return false;
        }
        let message = || Message {
            body: Body::Inline(buffer.head()),
            envelope: Envelope {
                size: completion.len,
                source,
                ..Envelope::default()
            },
        };
        // A push would build it on the stack first, and then copy it.
        (inbox.ready).extend(std::iter::once_with(|| Delivery::Copied(message())));
        inbox.posted -= 1;
        inbox.spare.push_back(slot);
        self.sweep_wanted |= inbox.readers.serve(&mut self.waiters);
        (endpoint.heard, endpoint.posted) = (true, endpoint.posted - 1);
        if !std::mem::replace(&mut endpoint.is_hungry, true) {
            self.hungry.push(id);
        }
        self.contexts.give_back(context);
        self.lease.note_size(completion.len);
        self.stats.count_received(completion.len);
        true
    }

    #[inline(never)]
    pub(super) fn pooled_completed(
        &mut self,
        id: EndpointId,
        context: Context,
        slot: usize,
        completion: &Completion,
    ) {
        let Some(inbox) = &self.endpoints[id.0].inbox else {
            return;
        };
        let takes_many = inbox.takes_many;
        let room = inbox.slots[slot]
            .buffer
            .as_ref()
            .map_or(0, Buffer::capacity);
        let was_withdrawn =
            completion.code == libc::ECANCELED && self.has_leftovers(&self.endpoints[id.0]);
        let is_released = !takes_many || completion.has(sys::FI_MULTI_RECV) || was_withdrawn;
        // Some providers release a buffer that takes many messages with an entry of its own.
        let is_only_release =
            takes_many && is_released && completion.len == 0 && !completion.has(sys::FI_RECV);
        let arrived = match is_only_release && completion.code == 0 {
            true => None,
            false => (self.interpret(id, completion, room)).map(|arrived| arrived.map_err(advise)),
        };
        if is_released {
            self.release_context(id, context);
        }

        let endpoint = &mut self.endpoints[id.0];
        let is_connection = endpoint.is_connection();
        let Some(inbox) = &mut endpoint.inbox else {
            return;
        };
        // The peer's acknowledgement of our close is stuck behind what it has sent, so once closing
        // we keep receiving, and drop what a reader is not keeping up with.
        if endpoint.closing && (endpoint.released || inbox.is_backlogged()) {
            inbox.overflowed = true;
        }
        let waiting_before = inbox.ready.len();
        inbox.accept(slot, completion, arrived);
        self.sweep_wanted |= !is_connection && inbox.order.is_waiting();
        inbox.is_exhausted |= was_withdrawn;
        if inbox.is_exhausted {
            inbox.readers.wake_all(&mut self.waiters);
        }
        for _ in waiting_before..inbox.ready.len() {
            self.sweep_wanted |= inbox.readers.serve(&mut self.waiters);
        }
        if is_released {
            inbox.posted -= 1;
            if inbox.slots[slot].buffer.is_some() {
                inbox.spare.push_back(slot);
                self.mark_hungry(id);
            } else if endpoint.closing {
                self.free_slots_for_closing(id);
            }
        }
    }

    /// Copies waiting messages out of the pool's buffers, so that those can be posted again.
    pub(super) fn free_slots_for_closing(&mut self, id: EndpointId) {
        let Some(inbox) = &mut self.endpoints[id.0].inbox else {
            return;
        };
        // Large messages would make a full backlog costly, so the pool's worth has to do.
        if inbox.posted > 0 || !inbox.spare.is_empty() {
            return self.mark_hungry(id);
        }
        inbox.overflowed = true;
        for delivery in inbox.ready.iter_mut().rev() {
            if let Delivery::InPlace {
                buffer, envelope, ..
            } = delivery
            {
                let copy = Delivery::Copied(Message::copied_from(buffer, *envelope));
                if let Delivery::InPlace { slot, buffer, .. } = std::mem::replace(delivery, copy) {
                    inbox.slots[slot].buffer = Some(buffer);
                    inbox.spare.push_back(slot);
                }
                break;
            }
        }
        self.mark_hungry(id);
    }
}

/// The buffer that was too small is one of the library's.
#[cold]
fn advise(error: Error) -> Error {
    error.with_hint("give the receiver's builder larger `receives`, or use a `net::Channel`")
}
