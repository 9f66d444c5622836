//! Gets the messages of an endpoint's pool to its readers.
//!
//! Messages wait in one queue, and any reader takes the oldest. A message that was handed to a reader is
//! taken back as soon as anybody else looks, so a reader that is never polled again holds nothing up, and
//! one that is dropped loses nothing (rule 3).

use super::Rx;
use super::pool::Delivery;
use crate::base::error::{Error, Result};
use crate::base::ids::EndpointId;
use crate::mem::{Buffer, Message};
use crate::reactor::Core;
use crate::reactor::cm::Status;
use crate::reactor::waiters::Ticket;

impl Rx {
    /// Whether a reader would get a message, an error or the end.
    #[inline]
    pub(crate) fn has_delivery(
        &mut self,
        core: &Core,
        id: EndpointId,
        ticket: Option<Ticket>,
    ) -> bool {
        let Some(pool) = &mut self.endpoints[id].pool else {
            return true;
        };
        !pool.ready().is_empty() || pool.has_ended() || {
            pool.readers.enlist::<()>(ticket, &core.waiters);
            false
        }
    }

    /// Whether the endpoint has a pool, and no message waits there.
    #[inline(always)]
    pub(in crate::reactor) fn is_pool_empty(&mut self, id: EndpointId) -> bool {
        (self.endpoints[id].pool.as_mut()).is_some_and(|pool| pool.ready().is_empty())
    }

    /// Takes what [`has_delivery`](Self::has_delivery) found, unless that was the end.
    #[inline(always)]
    pub(crate) fn take_delivery(&mut self, core: &mut Core, id: EndpointId) -> Option<Delivery> {
        let receiver = &self.endpoints[id];
        let pool = receiver.pool.as_ref()?;
        if pool.has_spare() {
            match receiver.needs_repost && !pool.is_running_short() {
                true => core.waiters.activity.touch(),
                false => self.repost_soon(core, id),
            }
        }
        self.note_news(id);
        self.endpoints[id].pool.as_mut()?.ready().pop_front()
    }

    /// Whether a reader that has found a message should make progress all the same. Readers that worked through
    /// a long backlog without that would stall the peer.
    #[inline]
    pub(crate) fn is_progress_due(&mut self, id: EndpointId) -> bool {
        (self.endpoints[id].pool.as_mut()).is_some_and(|pool| pool.is_progress_due())
    }

    /// Why there is nothing to take.
    #[cold]
    pub(crate) fn end_of_pool(&self, core: &Core, id: EndpointId) -> Result<Option<Message>> {
        match self.endpoints[id].pool {
            Some(_) => core.cm[id].end_of_stream(),
            None => Err(Error::invalid(
                "this endpoint takes the caller's buffers; use recv_into",
            )),
        }
    }

    /// Refills the slot of a [`Delivery::InPlace`].
    pub(crate) fn restock(&mut self, core: &mut Core, id: EndpointId, slot: usize, buffer: Buffer) {
        match &mut self.endpoints[id].pool {
            Some(pool) if core.cm[id].status() < Status::Ended => {
                pool.restock(slot, buffer);
                self.repost_soon(core, id);
            }
            _ => core.waiters.discard(Box::new(buffer)),
        }
    }

    /// A message has come or been left behind. No reader is woken for it yet, since whoever holds the lock
    /// may be about to take it.
    #[inline]
    pub(crate) fn note_news(&mut self, id: EndpointId) {
        if let Some(pool) = &mut self.endpoints[id].pool
            && !pool.readers.is_empty()
            && !std::mem::replace(&mut pool.has_news, true)
        {
            self.has_news.push(id);
        }
    }

    #[inline]
    pub(in crate::reactor) fn has_news(&self) -> bool {
        !self.has_news.is_empty()
    }

    /// Wakes one reader of each pool that still has a message.
    pub(in crate::reactor) fn wake_readers(&mut self, core: &mut Core) {
        for id in self.has_news.drain(..) {
            if let Some(pool) = (self.endpoints.get_mut(id)).and_then(|one| one.pool.as_mut()) {
                pool.wake_reader(id, &mut core.waiters);
            }
        }
    }

    /// The reader that was woken may not have come.
    pub(in crate::reactor) fn wake_more_readers(&mut self, core: &mut Core, id: EndpointId) {
        if let Some(pool) = (self.endpoints.get_mut(id)).and_then(|one| one.pool.as_mut())
            && !pool.ready().is_empty()
        {
            let timeout = crate::reactor::waiters::Timeout::Readers(id);
            pool.readers.escalate(&mut core.waiters, timeout);
        }
    }

    /// Leaves the posting to the next progress, unless the provider is running short.
    fn repost_soon(&mut self, core: &mut Core, id: EndpointId) {
        core.waiters.activity.touch();
        match &self.endpoints[id].pool {
            Some(pool) if pool.is_running_short() => self.post_pooled(core, id),
            _ => self.repost_later(id),
        }
    }
}
