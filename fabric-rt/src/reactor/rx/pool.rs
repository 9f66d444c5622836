//! An endpoint's own pool of receives, and the messages that wait for a reader (rule 3).

use std::collections::VecDeque;
use std::time::Duration;

use fabric_sys as sys;

use super::order::Order;
use super::{ReceiveBuffers, Rx};
use crate::base::error::{Error, Result};
use crate::base::ids::EndpointId;
use crate::base::keep_for_ever;
use crate::mem::{Body, Buffer, Envelope, Filter, INLINE_CAPACITY, Message, PeerId, Span};
use crate::provider::Provider;
use crate::reactor::Core;
use crate::reactor::cm::Status;
use crate::reactor::cq::{Completion, Context, Operation};
use crate::reactor::waiters::{Handoff, Timeout, Timer, WaitQueue, Waiters};
use crate::reactor::wire::{Answer, Wire};

/// How many messages may wait, copied out, before their buffers are no longer posted again.
const BACKLOG: usize = 256;
/// How long later messages wait for one that is still arriving, before those of other senders pass it.
const ORDER_LIMIT: Duration = Duration::from_secs(1);
/// How often a sender that was passed is checked for having finished.
const ORDER_PERIOD: Duration = Duration::from_millis(25);

/// What a reader takes from the pool.
pub(crate) enum Delivery {
    Copied(Message),
    /// A message still in the pool's buffer. The reader must [restock](super::Rx::restock) the slot.
    InPlace {
        slot: usize,
        buffer: Buffer,
        envelope: Envelope,
    },
    Failed(Error),
}

pub(super) struct ReceivePool {
    slots: Vec<Slot>,
    /// Slots whose buffers are ready to post.
    spare: VecDeque<usize>,
    posted: usize,
    takes_many: bool,
    keeps_order: bool,
    prefix: usize,
    ready: VecDeque<Delivery>,
    backlog: usize,
    /// Messages taken from a long backlog since the completion queue was last read for its sake.
    taken: usize,
    /// While `is_handed`, the oldest message is here and not in `ready`, unless a reader has taken it.
    handoff: Handoff<Message>,
    is_handed: bool,
    pub(super) readers: WaitQueue,
    pub(super) has_news: bool,
    order: Order,
    order_timer: Timer,
    /// A message was dropped while closing, so all later ones are too.
    overflowed: bool,
    /// A receive stayed empty after the peer's shutdown, so no more are posted.
    is_exhausted: bool,
}

struct Slot {
    /// `None` while a reader has it.
    buffer: Option<Buffer>,
    sequence: u64,
}

impl Delivery {
    pub(super) fn source(&self) -> Option<PeerId> {
        match self {
            Self::Copied(message) => message.source(),
            Self::InPlace { envelope, .. } => envelope.source,
            Self::Failed(_) => None,
        }
    }
}

impl ReceivePool {
    pub(super) fn new(
        receives: ReceiveBuffers,
        buffers: Vec<Buffer>,
        provider: &Provider,
    ) -> Option<Self> {
        let slots = buffers.into_iter().map(|buffer| Slot {
            buffer: Some(buffer),
            sequence: 0,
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
            backlog: BACKLOG,
            taken: 0,
            handoff: Handoff::default(),
            is_handed: false,
            readers: WaitQueue::default(),
            has_news: false,
            order: Order::default(),
            order_timer: Timer::default(),
            overflowed: false,
            is_exhausted: false,
        })
    }

    pub(super) fn posted(&self) -> usize {
        self.posted
    }

    pub(super) fn handoff(&self) -> Handoff<Message> {
        self.handoff.clone()
    }

    /// The messages that no reader has taken.
    #[inline(always)]
    pub(super) fn ready(&mut self) -> &mut VecDeque<Delivery> {
        if self.is_handed {
            self.revoke();
        }
        &mut self.ready
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.is_exhausted && self.posted == 0
    }

    #[inline]
    pub(super) fn has_spare(&self) -> bool {
        !self.spare.is_empty()
    }

    #[inline]
    pub(super) fn is_running_short(&self) -> bool {
        self.posted * 2 < self.slots.len() && !self.is_backlogged()
    }

    /// Counts a message that a reader takes, and says whether it should make progress too.
    #[inline]
    pub(super) fn is_progress_due(&mut self) -> bool {
        self.ready.len() > BACKLOG && {
            self.taken = (self.taken + 1) % self.slots.len().div_ceil(2);
            self.taken == 0
        }
    }

    pub(super) fn restock(&mut self, slot: usize, buffer: Buffer) {
        self.slots[slot].buffer = Some(buffer);
        self.spare.push_back(slot);
    }

    /// A lone message goes to the reader with its wake. With more, the reader must come and wake the next.
    #[inline]
    pub(super) fn wake_reader(&mut self, id: EndpointId, waiters: &mut Waiters) {
        self.has_news = false;
        match self.ready().len() {
            0 => {}
            1 if matches!(self.ready[0], Delivery::Copied(_)) => {
                let take = || match self.ready.pop_front() {
                    Some(Delivery::Copied(message)) => Some(message),
                    _ => None,
                };
                (self.readers).hand_to_one(&self.handoff, take, waiters, Timeout::Readers(id));
                self.is_handed = self.ready.is_empty();
            }
            _ => self.readers.wake_one(waiters, Timeout::Readers(id)),
        }
    }

    /// Gives up the buffers of an endpoint that has ended. The messages stay.
    pub(super) fn end(&mut self, waiters: &mut Waiters) {
        self.order.pass(Vec::new(), &mut self.ready);
        self.spare.clear();
        (self.posted, self.is_exhausted) = (0, true);
        let buffers = self.slots.iter_mut().filter_map(|slot| slot.buffer.take());
        waiters.discard(Box::new(Vec::from_iter(buffers)));
        waiters.timers.cancel(&mut self.order_timer);
        self.readers.wake_all(waiters);
    }

    #[inline(never)]
    fn revoke(&mut self) {
        self.is_handed = false;
        if let Some(message) = self.handoff.revoke() {
            self.ready.push_front(Delivery::Copied(message));
        }
    }

    #[inline]
    fn is_backlogged(&self) -> bool {
        self.ready.len() + self.order.early() >= self.backlog
    }

    /// The slot that is to be posted next, if any is.
    #[inline]
    fn next_spare(&self, is_closing: bool) -> Option<(usize, Span)> {
        let slot = *self.spare.front()?;
        let is_wanted = (is_closing || !self.is_backlogged()) && !self.is_exhausted;
        let buffer = self.slots[slot].buffer.as_ref().filter(|_| is_wanted)?;
        Some((slot, buffer.span()))
    }

    /// Takes what became of the receive in `slot`. Says whether it was the oldest that was outstanding.
    fn accept(
        &mut self,
        slot: usize,
        completion: &Completion,
        arrived: Option<Result<Envelope>>,
    ) -> bool {
        let delivery = match arrived.filter(|_| !self.overflowed) {
            Some(Ok(envelope)) => self.unpack(slot, completion, envelope),
            Some(Err(error)) => Some(Delivery::Failed(advise(error))),
            None => None,
        };
        if !self.keeps_order {
            self.ready.extend(delivery);
            return true;
        }
        (self.order).accept(self.slots[slot].sequence, delivery, &mut self.ready)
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

impl Rx {
    pub(super) fn post_pooled(&mut self, core: &mut Core, id: EndpointId) {
        let (endpoint, Some(pool)) = (&core.cm[id], &mut self.endpoints[id].pool) else {
            return;
        };
        let (true, Ok(raw)) = (endpoint.can_receive(), endpoint.raw()) else {
            return;
        };
        let (is_closing, is_draining) =
            (endpoint.is_closing(), endpoint.status() == Status::Draining);
        let mut answer = Ok(Answer::Accepted);
        if pool.next_spare(is_closing).is_some() {
            // An empty message that waits for a receive is handed over only by a read.
            core.cq.activate(endpoint.queue());
            let entered = core.workarounds.enter(id);
            let flags = if pool.takes_many {
                sys::FI_MULTI_RECV
            } else {
                0
            };
            while let Some((slot, span)) = pool.next_spare(is_closing) {
                let post = |context: Context| match entered {
                    // SAFETY: the lock; the slot keeps the buffer untouched until its completion (rule 1).
                    Some(_) => unsafe {
                        let filter = Filter::untagged();
                        Wire::from_anybody(raw).receive(
                            &core.provider,
                            span,
                            &filter,
                            flags,
                            context.as_ptr(),
                        )
                    },
                    None => Ok(Answer::TryAgain),
                };
                answer = core
                    .cq
                    .contexts()
                    .post(id, Operation::Pooled { slot }, post);
                if !matches!(answer, Ok(Answer::Accepted)) {
                    break;
                }
                pool.spare.pop_front();
                pool.slots[slot].sequence = pool.order.next_sequence();
                self.listening += usize::from(pool.posted == 0);
                pool.posted += 1;
            }
        }
        match answer {
            Ok(Answer::Accepted) if is_draining => core.schedule(id),
            Ok(Answer::Accepted) => {}
            refusal => self.refused(core, id, refusal.err()),
        }
    }

    /// Makes room for the answers to `count` transfers that wait. Their peer may be stalled on sending the
    /// answers to earlier ones. It is done only where each message in the backlog is small.
    #[inline]
    pub(in crate::reactor) fn expect_answers(&mut self, id: EndpointId, count: usize) {
        if let Some(pool) = (self.endpoints.get_mut(id)).and_then(|one| one.pool.as_mut())
            && !pool.takes_many
            && pool.prefix == 0
            && pool.backlog < 2 * count
        {
            pool.backlog = 2 * count;
            self.repost_later(id);
        }
    }

    /// The short way for a small message that comes in order, which is built where it will wait. `false`
    /// means that it is left to [`pooled_completed`](Self::pooled_completed).
    #[inline(always)]
    pub(in crate::reactor) fn accept_small(
        &mut self,
        core: &mut Core,
        (id, slot): (EndpointId, usize),
        completion: &Completion,
    ) -> bool {
        let (endpoint, receiver) = (&core.cm[id], &mut self.endpoints[id]);
        let Some(pool) = &mut receiver.pool else {
            return false;
        };
        let Slot {
            buffer: Some(buffer),
            sequence,
        } = &pool.slots[slot]
        else {
            return false;
        };
        let is_plain = completion.code == 0
            && !completion.has(sys::FI_REMOTE_WRITE | sys::FI_REMOTE_CQ_DATA)
            && completion.len <= INLINE_CAPACITY.min(buffer.capacity())
            && !(pool.takes_many || pool.prefix > 0 || endpoint.is_closing());
        if !is_plain || pool.keeps_order && !pool.order.try_deliver(*sequence) {
            return false;
        }
        let (size, source) = (
            completion.len as u32,
            endpoint.peers().at(completion.source),
        );
        let message = || {
            let bytes = buffer.head();
            Message(Body::Inline {
                bytes,
                size,
                source,
            })
        };
        // A push would build it on the stack first, and then copy it.
        (pool.ready).extend(std::iter::once_with(|| Delivery::Copied(message())));
        pool.posted -= 1;
        self.listening -= usize::from(pool.posted == 0);
        pool.spare.push_back(slot);
        receiver.has_received = true;
        self.repost_later(id);
        self.note_news(id);
        core.waiters.activity.note_size(completion.len);
        core.stats.count_received(completion.len);
        true
    }

    /// Says whether the receive is over, since one that takes many messages may go on.
    #[inline(never)]
    pub(in crate::reactor) fn pooled_completed(
        &mut self,
        core: &mut Core,
        (id, slot): (EndpointId, usize),
        completion: &Completion,
    ) -> bool {
        let Some(pool) = &self.endpoints[id].pool else {
            return false;
        };
        let room = pool.slots[slot].buffer.as_ref().map_or(0, Buffer::capacity);
        let was_withdrawn =
            completion.code == libc::ECANCELED && core.cm[id].is_draining_messages();
        let is_over = !pool.takes_many || completion.has(sys::FI_MULTI_RECV) || was_withdrawn;
        // Some providers release a buffer that takes many messages with an entry of its own.
        let is_only_release =
            pool.takes_many && is_over && completion.len == 0 && !completion.has(sys::FI_RECV);
        let arrived = match is_only_release && completion.code == 0 {
            true => None,
            false => self.interpret(core, id, completion, room),
        };

        let (endpoint, Some(pool)) = (&core.cm[id], &mut self.endpoints[id].pool) else {
            return is_over;
        };
        // The peer's acknowledgement of our close is stuck behind what it has sent, so once closing
        // we keep receiving, and drop what a reader is not keeping up with.
        pool.overflowed |=
            endpoint.is_closing() && (endpoint.is_released() || pool.is_backlogged());
        if pool.accept(slot, completion, arrived) && !pool.order.has_slow_senders() {
            core.waiters.timers.cancel(&mut pool.order_timer);
        }
        if pool.order.is_waiting()
            && !endpoint.is_connection()
            && !core.waiters.timers.is_set(pool.order_timer)
        {
            // Where the slow sender is unknown, its own messages pass too. By then its send has timed out.
            let is_brief = core.workarounds.follows_links(id) || core.provider.is_host_local();
            let limit = if is_brief {
                ORDER_LIMIT
            } else {
                endpoint.linger()
            };
            (core.waiters).set_timer(&mut pool.order_timer, limit, Timeout::Order(id));
        }
        pool.is_exhausted |= was_withdrawn;
        if pool.is_exhausted {
            pool.readers.wake_all(&mut core.waiters);
        }
        if is_over {
            pool.posted -= 1;
            self.listening -= usize::from(pool.posted == 0);
            if pool.slots[slot].buffer.is_some() {
                pool.spare.push_back(slot);
                self.repost_later(id);
            } else if endpoint.is_closing() {
                self.keep_receiving(id);
            }
        }
        self.note_news(id);
        is_over
    }

    /// Delivers the messages that wait behind another sender's. A message that has been fetched must be out
    /// of the completion queue before its sender counts as done, so this waits until that `is_dry`.
    #[cold]
    pub(in crate::reactor) fn pass_slow_senders(
        &mut self,
        core: &mut Core,
        id: EndpointId,
        is_dry: bool,
    ) {
        let Some(pool) = &mut self.endpoints[id].pool else {
            return;
        };
        if is_dry {
            let slow = core.workarounds.slow_senders(id).into_iter();
            let slow = slow.map(|source| core.cm[id].peers().at(source));
            pool.order.pass(slow.collect(), &mut pool.ready);
        }
        if pool.order.is_waiting() {
            (core.waiters).set_timer(&mut pool.order_timer, ORDER_PERIOD, Timeout::Order(id));
        }
        self.note_news(id);
    }

    /// Sees to it that a closing endpoint has a buffer to post, by copying a waiting message out of one.
    pub(in crate::reactor) fn keep_receiving(&mut self, id: EndpointId) {
        let Some(pool) = &mut self.endpoints[id].pool else {
            return;
        };
        // Large messages would make a full backlog costly, so the pool's worth has to do.
        if pool.posted == 0 && pool.spare.is_empty() {
            pool.overflowed = true;
            let is_in_place = |one: &&mut Delivery| matches!(one, Delivery::InPlace { .. });
            if let Some(newest) = pool.ready.iter_mut().rfind(is_in_place)
                && let Delivery::InPlace {
                    buffer, envelope, ..
                } = newest
                && let copy = Delivery::Copied(Message::copied_from(buffer, *envelope))
                && let Delivery::InPlace { slot, buffer, .. } = std::mem::replace(newest, copy)
            {
                pool.restock(slot, buffer);
            }
        }
        self.repost_later(id);
    }

    /// The provider never let go of this slot's buffer (rule 2).
    pub(in crate::reactor) fn leak_pooled(&mut self, id: EndpointId, slot: usize) {
        let pool = self.endpoints[id].pool.as_mut();
        keep_for_ever(pool.and_then(|pool| pool.slots[slot].buffer.take()));
    }
}

/// The buffer that was too small is one of the library's.
#[cold]
fn advise(error: Error) -> Error {
    error.with_hint("give the receiver's builder larger `receive_buffers`, or use a `net::Channel`")
}
