//! The receive side. An endpoint keeps its own [`pool`] of receives posted, takes receives into the caller's
//! buffers ([`posted`]), or does both, for untagged and for tagged messages.

mod cancelled;
mod drain;
mod order;
mod pool;
mod post;
mod posted;
mod reader;
mod requeued;
mod settings;
mod status;

use slab::Slab;

pub(super) use self::drain::DRAIN_GRACE;
pub(crate) use self::pool::Delivery;
use self::pool::ReceivePool;
pub(crate) use self::posted::Match;
use self::posted::{Receive, ReceiveQueue};
pub use self::settings::ReceiveBuffers;
use super::Core;
use super::waiters::{Handoff, Handoffs};
use crate::base::ids::{EndpointId, PerEndpoint};
use crate::base::list::Links;
use crate::mem::{Buffer, Envelope, Message};

#[derive(Default)]
pub(crate) struct Rx {
    endpoints: PerEndpoint<Receiver>,
    receives: Slab<Receive>,
    /// Those of the endpoints' lists of posted receives.
    links: Links,
    handoffs: Handoffs<Envelope>,
    /// Endpoints with receives to post at the next progress.
    needs_repost: Vec<EndpointId>,
    /// Endpoints that may have both messages and parked readers.
    has_news: Vec<EndpointId>,
    /// The number of pools that have a receive posted.
    listening: usize,
}

#[derive(Default)]
struct Receiver {
    pool: Option<ReceivePool>,
    queue: ReceiveQueue,
    /// The probes of [`drain`] that are in flight.
    probes: usize,
    needs_repost: bool,
    /// A message came since closing last looked.
    has_received: bool,
}

impl Rx {
    pub(super) fn add_endpoint(
        &mut self,
        core: &mut Core,
        id: EndpointId,
        receives: ReceiveBuffers,
        buffers: Vec<Buffer>,
    ) {
        let receiver = Receiver {
            pool: ReceivePool::new(receives, buffers, &core.provider),
            ..Receiver::default()
        };
        self.endpoints.insert(id, receiver);
        self.repost(core, id);
    }

    /// The endpoint has ended, so whoever waits on it gets what is left, and then the end.
    pub(super) fn end_endpoint(&mut self, core: &mut Core, id: EndpointId) {
        if let Some(pool) = &mut self.endpoints[id].pool {
            self.listening -= usize::from(pool.posted() > 0);
            pool.end(&mut core.waiters);
        }
        self.post_queued(core, id);
    }

    pub(super) fn remove_endpoint(&mut self, core: &mut Core, id: EndpointId) {
        let pool = self.endpoints.remove(id).and_then(|receiver| receiver.pool);
        core.waiters.discard(Box::new(pool));
    }

    /// Where a parked reader of the endpoint's pool may be handed a message.
    pub(crate) fn reader_handoff(&self, id: EndpointId) -> Option<Handoff<Message>> {
        self.endpoints[id].pool.as_ref().map(ReceivePool::handoff)
    }

    /// Whether the provider has any of the endpoint's receives.
    pub(super) fn has_posted(&self, id: EndpointId) -> bool {
        let Receiver {
            pool,
            queue,
            probes,
            ..
        } = &self.endpoints[id];
        *probes > 0 || queue.has_posted() || pool.as_ref().is_some_and(|pool| pool.posted() > 0)
    }

    /// The number of endpoints that are sure to take the next untagged message.
    pub(super) fn listening(&self) -> usize {
        self.listening
    }

    /// Says whether a message has come since the last call.
    pub(super) fn take_has_received(&mut self, id: EndpointId) -> bool {
        std::mem::take(&mut self.endpoints[id].has_received)
    }

    #[inline]
    pub(super) fn needs_repost(&self) -> bool {
        !self.needs_repost.is_empty()
    }

    pub(super) fn repost_all(&mut self, core: &mut Core) {
        // Those that are refused again join the end of the list.
        let count = self.needs_repost.len();
        for position in 0..count {
            let id = self.needs_repost[position];
            if let Some(receiver) = self.endpoints.get_mut(id) {
                receiver.needs_repost = false;
                self.repost(core, id);
            }
        }
        self.needs_repost.drain(..count);
    }

    pub(super) fn repost(&mut self, core: &mut Core, id: EndpointId) {
        self.post_pooled(core, id);
        if self.endpoints[id].queue.has_queued() {
            self.post_queued(core, id);
        }
    }

    /// Has the endpoint's receives posted at the start of the next progress, off the path of a reply.
    #[inline]
    fn repost_later(&mut self, id: EndpointId) {
        if !std::mem::replace(&mut self.endpoints[id].needs_repost, true) {
            self.needs_repost.push(id);
        }
    }
}
