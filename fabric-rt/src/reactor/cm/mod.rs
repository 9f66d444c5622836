//! Connection management: listeners, endpoints and their peers, and the events that move an endpoint through
//! its life. It knows nothing of the operations on an endpoint.

mod endpoint;
mod events;
mod handshake;
mod listener;
mod peers;

use std::collections::{BTreeSet, HashMap};
use std::ops::{Index, IndexMut};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use fabric_sys as sys;
use slab::Slab;

pub(super) use self::endpoint::{Endpoint, Status};
pub(super) use self::events::EVENT_BATCH;
use self::events::{Event, EventQueue};
pub(crate) use self::handshake::Opening;
use self::handshake::{begin_handshake, local_address};
use self::listener::Listener;
use self::peers::Peers;
use super::cq::QueueId;
use super::waiters::{Timeout, Timer, WaitQueue, Waiters};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fid::Fid;
use crate::base::foreign::log;
use crate::base::ids::EndpointId;
use crate::provider::{EndpointKind, Provider, Workarounds};

pub(crate) struct Cm {
    provider: Arc<Provider>,
    listeners: Slab<Listener>,
    endpoints: Slab<Endpoint>,
    /// That of all connections. It is `None` where there are none, and once the domain is closed.
    events: Option<EventQueue>,
    /// Where a connectionless endpoint reports errors that belong to no operation, if it needs that.
    errors: Option<EventQueue>,
    /// Finds the endpoint that an event names, without following a pointer that may be stale.
    by_fid: HashMap<usize, EndpointId>,
    /// The serials of the endpoints that are not yet known to have let go.
    open_serials: BTreeSet<u64>,
    next_serial: u64,
    /// The number of endpoints that have not ended.
    live: usize,
    /// Endpoints that advance once the completion queues run dry.
    due: Vec<EndpointId>,
}

/// Opening.
impl Cm {
    pub(super) fn new(provider: Arc<Provider>, fabric: &Fid<sys::fid_fabric>) -> Result<Self> {
        let is_connected = provider.endpoint_kind() == EndpointKind::Connected;
        Ok(Self {
            errors: provider
                .quirks
                .needs_event_queue
                .then(|| EventQueue::open(fabric))
                .transpose()?,
            provider,
            listeners: Slab::new(),
            endpoints: Slab::new(),
            events: is_connected.then(|| EventQueue::open(fabric)).transpose()?,
            by_fid: HashMap::new(),
            open_serials: BTreeSet::new(),
            next_serial: 0,
            live: 0,
            due: Vec::new(),
        })
    }

    pub(super) fn next_id(&self) -> EndpointId {
        EndpointId(self.endpoints.vacant_key())
    }

    /// Takes a new endpoint over, has `bind` bind the rest to it, enables it and starts its handshake.
    pub(super) fn open(
        &mut self,
        (domain, fid, queue): (&Fid<sys::fid_domain>, Fid<sys::fid_ep>, QueueId),
        bind: impl FnOnce(&Fid<sys::fid_ep>) -> Result<()>,
        (opening, linger, keep_alive): (&Opening<'_>, Duration, Duration),
        (workarounds, waiters): (&mut Workarounds, &mut Waiters),
    ) -> Result<()> {
        let peers = match self.events {
            Some(_) => Peers::of_connection(),
            None => Peers::open(domain)?,
        };
        // On failure, the endpoint must close before its address vector.
        #[allow(clippy::redundant_locals, reason = "it sets the order of dropping")]
        let fid = fid;
        match &self.events {
            Some(events) => fid.bind(&events.fid, 0)?,
            None => fid.bind(peers.vector()?, 0)?,
        }
        if let Some(errors) = &self.errors {
            fid.bind(&errors.fid, 0)?;
        }
        bind(&fid)?;
        (fid.enable()).map_err(|error| opening.explain(workarounds.explain_enable_error(error)))?;

        let (id, address_format) = (self.next_id(), self.provider.address_format);
        let mut deadline = Timer::default();
        let (status, address) = match *opening {
            Opening::Connectionless => (Status::Open, Some(local_address(&fid, address_format)?)),
            Opening::Connect { limit, .. } | Opening::Accept { limit, .. } => {
                begin_handshake(&fid, opening)?;
                waiters.set_timer(&mut deadline, limit, Timeout::Endpoint(id));
                (Status::Connecting, None)
            }
        };
        workarounds.add_endpoint(id, &fid, address.as_ref());
        self.by_fid.insert(fid.fid().addr(), id);
        self.endpoints.insert(Endpoint {
            fid: Some(fid),
            peers,
            status,
            queue,
            serial: self.next_serial,
            address_format,
            opened: address.map(|address| (Some(address), Vec::new())),
            is_accepted: matches!(opening, Opening::Accept { .. }),
            outlives_shutdown: self.provider.quirks.messages_outlive_shutdown,
            is_closing: false,
            is_broken: false,
            is_due: false,
            is_released: false,
            never_closed: false,
            delivers_at_exit: true,
            failure: None,
            undelivered: None,
            linger,
            keep_alive,
            deadline,
            next_probe: Timer::default(),
            watchers: WaitQueue::default(),
        });
        self.open_serials.insert(self.next_serial);
        (self.next_serial, self.live) = (self.next_serial + 1, self.live + 1);
        waiters.activity.replan();
        Ok(())
    }

    /// Handles one event, if there is any. It gives the connection that this has opened.
    pub(super) fn read_event(&mut self, waiters: &mut Waiters) -> Option<Option<EndpointId>> {
        if let Some(Event::Failed { error, .. }) = self.errors.as_ref().and_then(EventQueue::read) {
            // The operations that it affects run into their time limits.
            log!(warn, %error, "the provider has failed to reach a peer");
            return Some(None);
        }
        let event = self.events.as_ref()?.read()?;
        let find = |fid| self.by_fid.get(&fid).copied();
        match event {
            Event::Connected { endpoint, data } => {
                return Some(find(endpoint).filter(|&id| self.connected(id, data, waiters)));
            }
            Event::Shutdown { endpoint } => find(endpoint).map(|id| {
                let cause = "the peer hung up during the handshake";
                let failure = (self[id].status == Status::Connecting)
                    .then(|| Error::new(ErrorKind::ConnectionLost, cause));
                self.end_link(id, failure, waiters);
            }),
            Event::Failed { endpoint, error } => {
                find(endpoint).map(|id| self.end_link(id, Some(error), waiters))
            }
            Event::Request { .. } | Event::Other => None,
        };
        Some(None)
    }

    /// The event queues, each with its descriptor.
    pub(super) fn wait_objects(&self) -> impl Iterator<Item = (*mut sys::fid, Option<RawFd>)> {
        let passives = (self.listeners.iter()).filter_map(|(_, one)| one.passive.as_ref());
        let queues = (self.events.iter()).chain(passives.map(|passive| &passive.events));
        queues.map(|queue| (queue.fid.fid(), queue.fd))
    }

    /// Says whether it was waiting for this.
    fn connected(&mut self, id: EndpointId, data: Vec<u8>, waiters: &mut Waiters) -> bool {
        let endpoint = &mut self[id];
        if endpoint.status != Status::Connecting {
            return false;
        }
        endpoint.opened = Some((endpoint.address().ok(), data));
        endpoint.enter(Status::Open, waiters);
        if endpoint.is_closing {
            self.limit_stage(id, self[id].linger, waiters);
            self.schedule(id, waiters);
        }
        true
    }
}

/// Time limits.
impl Cm {
    /// Gives the endpoint's current stage a time limit, unless it has one.
    pub(super) fn limit_stage(&mut self, id: EndpointId, limit: Duration, waiters: &mut Waiters) {
        if !waiters.timers.is_set(self[id].deadline) {
            waiters.set_timer(&mut self[id].deadline, limit, Timeout::Endpoint(id));
        }
    }

    pub(super) fn unlimit_stage(&mut self, id: EndpointId, waiters: &mut Waiters) {
        waiters.timers.cancel(&mut self[id].deadline);
    }

    /// That limit has run out. `is_busy` says that the provider still has operations of the endpoint.
    pub(super) fn time_out(
        &mut self,
        id: EndpointId,
        limit: Duration,
        is_busy: bool,
        waiters: &mut Waiters,
    ) {
        let endpoint = &self[id];
        let too_late = |what| Error::new(ErrorKind::TimedOut, format!("{what} within {limit:?}"));
        let error = match endpoint.status {
            Status::Connecting => too_late("the peer did not answer"),
            Status::Draining if is_busy && !endpoint.is_due => endpoint.reason_for_loss(),
            Status::Draining => return,
            _ if endpoint.is_closing => too_late("what was sent was not delivered"),
            _ => cut_off_error(),
        };
        self.end_link(id, Some(error), waiters);
    }

    pub(super) fn probe_after(&mut self, id: EndpointId, time: Duration, waiters: &mut Waiters) {
        waiters.set_timer(&mut self[id].next_probe, time, Timeout::KeepAlive(id));
    }
}

/// Closing.
impl Cm {
    /// Refuses new transfers. `false` means that it did so already.
    pub(super) fn begin_close(&mut self, id: EndpointId, waiters: &mut Waiters) -> bool {
        let is_first = !std::mem::replace(&mut self[id].is_closing, true);
        if is_first {
            if self[id].status <= Status::Open {
                self.limit_stage(id, self[id].linger, waiters);
            }
            self.schedule(id, waiters);
        }
        is_first
    }

    /// Ends the endpoint without waiting for its transfers. With no `failure`, its stream ends well.
    pub(super) fn end_link(
        &mut self,
        id: EndpointId,
        failure: Option<Error>,
        waiters: &mut Waiters,
    ) {
        let endpoint = &mut self.endpoints[id.0];
        if endpoint.status >= Status::Closed {
            return;
        }
        if let Some(error) = failure.filter(|_| endpoint.failure.is_none()) {
            log!(debug, provider = self.provider.name(), %error, "an endpoint failed");
            endpoint.failure = Some(error);
        }
        if endpoint.status < Status::Draining {
            endpoint.enter(Status::Draining, waiters);
        }
        // Its queued transfers fail only when it advances, since a caller may be in the midst of one.
        self.schedule(id, waiters);
    }

    pub(super) fn fail_queue(&mut self, queue: QueueId, error: &Error, waiters: &mut Waiters) {
        log!(error, provider = self.provider.name(), %error, "a completion queue failed");
        for id in self.ids() {
            if self[id].queue == queue {
                self.end_link(id, Some(error.clone()), waiters);
            }
        }
    }

    /// Has the endpoint take its next step toward closing once the completion queues run dry.
    pub(super) fn schedule(&mut self, id: EndpointId, waiters: &mut Waiters) {
        if self[id].status < Status::Ended && !std::mem::replace(&mut self[id].is_due, true) {
            self.due.push(id);
            waiters.activity.replan();
        }
    }

    #[inline]
    pub(super) fn due(&self) -> &[EndpointId] {
        &self.due
    }

    /// Takes the first `count` of those. Each must then be [marked](Self::note_advancing) in its turn.
    pub(super) fn take_due(&mut self, count: usize) -> Vec<EndpointId> {
        self.due.drain(..count).collect()
    }

    pub(super) fn note_advancing(&mut self, id: EndpointId) {
        self[id].is_due = false;
    }

    pub(super) fn close(
        &mut self,
        id: EndpointId,
        workarounds: &mut Workarounds,
        waiters: &mut Waiters,
    ) {
        let endpoint = &mut self.endpoints[id.0];
        if let Some(fid) = endpoint.fid.take() {
            self.by_fid.remove(&fid.fid().addr());
            let is_connected = endpoint.is_connection() && endpoint.opened.is_some();
            endpoint.never_closed = !workarounds.close_endpoint(id, fid, is_connected);
        }
        endpoint.enter(Status::Closed, waiters);
        self.schedule(id, waiters);
    }

    /// The provider has given back all that it ever will of a closed endpoint.
    pub(super) fn end(&mut self, id: EndpointId, waiters: &mut Waiters) {
        let endpoint = &mut self.endpoints[id.0];
        endpoint.enter(Status::Ended, waiters);
        endpoint.peers.vector = None;
        if !endpoint.never_closed {
            self.open_serials.remove(&endpoint.serial);
        }
        if endpoint.is_due {
            self.due.retain(|&other| other != id);
        }
        self.live -= 1;
    }

    pub(super) fn remove(&mut self, id: EndpointId) {
        self.endpoints.remove(id.0);
    }

    /// Every endpoint has ended.
    pub(super) fn stop(&mut self) {
        (self.events, self.errors) = (None, None);
    }

    /// In a forked child, counts everything as closed, with no call to libfabric.
    pub(super) fn disown(&mut self, waiters: &mut Waiters) {
        (self.events, self.errors) = (None, None);
        (self.listeners.iter_mut()).for_each(|(_, listener)| listener.passive = None);
        for (_, endpoint) in &mut self.endpoints {
            if endpoint.status < Status::Ended {
                (endpoint.fid, endpoint.failure) = (None, Some(crate::base::fork::error()));
                endpoint.enter(Status::Closed, waiters);
            }
        }
    }
}

/// The whole.
impl Cm {
    pub(super) fn ids(&self) -> Vec<EndpointId> {
        (self.endpoints.iter().map(|(id, _)| EndpointId(id))).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.endpoints.len()
    }

    /// The number of endpoints that have not ended.
    pub(crate) fn live(&self) -> usize {
        self.live
    }

    /// Whether nothing can come from a peer.
    pub(super) fn is_quiet(&self) -> bool {
        self.open_serials.is_empty() && self.listeners.is_empty()
    }

    /// Endpoints are numbered as they open. Only those in this range may still touch memory.
    pub(super) fn open_serials(&self) -> std::ops::Range<u64> {
        self.open_serials.first().copied().unwrap_or(u64::MAX)..self.next_serial
    }
}

impl Index<EndpointId> for Cm {
    type Output = Endpoint;

    #[inline]
    fn index(&self, id: EndpointId) -> &Endpoint {
        &self.endpoints[id.0]
    }
}

impl IndexMut<EndpointId> for Cm {
    #[inline]
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        &mut self.endpoints[id.0]
    }
}

pub(super) fn cut_off_error() -> Error {
    let cause = "the peer's host has stopped answering, so it is down or cut off";
    Error::new(ErrorKind::TimedOut, cause)
}
