//! An active endpoint of any kind, and how it is opened.

use std::ffi::c_int;
use std::ptr;
use std::time::Duration;

use fabric_sys as sys;
use slab::Slab;

use super::inbox::Inbox;
use super::lane::Lane;
use super::matching::Matching;
use super::peers::Peers;
use super::queues::QueueId;
use super::{Deadline, Reactor, Receives, Ticket, WaitList, rxm};
use crate::base::address::{Address, MAX_ADDRESS_LEN};
use crate::base::error::{Error, ErrorKind, Result, check};
use crate::base::fid::Fid;
use crate::mem::Buffer;
use crate::provider::Info;
use crate::provider::workarounds::shm::LockGuard;

/// The most transfers that one peer has in flight. More would only cost memory.
const MAX_WINDOW: usize = 256;

/// Valid until the endpoint's handle is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndpointId(pub(super) usize);

pub(crate) struct EndpointSetup {
    pub(crate) receives: Receives,
    /// The pool's buffers. They are taken only on success, so that none is dropped under the lock.
    pub(crate) buffers: Vec<Buffer>,
    /// Counters, each with the `fi_ep_bind` flags of what it counts.
    pub(crate) counters: Vec<(usize, u64)>,
    /// How long an orderly close may take.
    pub(crate) linger: Duration,
    /// How long a connection's peer may be cut off.
    pub(crate) keep_alive: Duration,
}

pub(crate) enum Opening<'a> {
    Connectionless,
    Connect {
        peer: &'a Address,
        data: &'a [u8],
        limit: Duration,
    },
    Accept {
        data: &'a [u8],
        limit: Duration,
    },
}

/// An endpoint passes through these in order, though it may skip some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Status {
    Connecting,
    Open,
    /// The link is over, and completions are being read before the endpoint is closed.
    Draining,
    /// It is closed, but the queue may still hold its entries.
    Closed,
    /// Nothing more will happen.
    Ended,
}

pub(super) struct Endpoint {
    pub(super) fid: Option<Fid<sys::fid_ep>>,
    /// `None` on a connection, whose only lane is the first.
    pub(super) peers: Option<Peers>,
    pub(super) lanes: Slab<Lane>,
    pub(super) window: u32,
    pub(super) inbox: Option<Inbox>,
    pub(super) matching: Matching,
    pub(super) rxm: Option<rxm::Links>,

    pub(super) status: Status,
    /// It came from a listener, so its user did not wait for the handshake.
    pub(super) is_accepted: bool,
    /// This side has begun an orderly close.
    pub(super) closing: bool,
    /// Its handle is gone, so it is removed when it ends.
    pub(super) released: bool,
    /// Why it ended, unless that was in good order.
    pub(super) failure: Option<Error>,
    /// Why a transfer that was reported as sent may not have arrived.
    pub(super) undelivered: Option<Error>,
    /// The provider refused to close it, so nothing that it was lent comes back.
    pub(super) never_closed: bool,
    pub(super) deadline: Deadline,
    pub(super) linger: Duration,
    pub(super) keep_alive: Duration,
    /// The end of the process waits for its orderly close.
    pub(super) delivers_at_exit: bool,
    /// Those who wait for the status to change.
    pub(super) watchers: WaitList,

    /// Its local address, and the data that came with the peer's acceptance, once it is open.
    pub(super) opened: Option<(Option<Address>, Vec<u8>)>,
    /// Contexts in the provider's hands.
    pub(super) posted: usize,
    /// Outgoing transfers that an orderly close must wait for.
    pub(super) unfinished: usize,
    /// A message came since closing last looked.
    pub(super) heard: bool,
    pub(super) is_hungry: bool,
    pub(super) is_unsettled: bool,

    pub(super) serial: u64,
    pub(super) queue: QueueId,
    pub(super) counters: Vec<usize>,
}

impl Opening<'_> {
    /// verbs finds a request invalid once its client has withdrawn it.
    fn explain(&self, error: Error) -> Error {
        match (self, error.code()) {
            (Self::Accept { .. }, Some(libc::EINVAL)) => error
                .with_kind(ErrorKind::ConnectionLost)
                .with_hint("the client has probably left"),
            _ => error,
        }
    }
}

impl Endpoint {
    pub(super) fn is_connection(&self) -> bool {
        self.peers.is_none()
    }

    #[inline]
    pub(super) fn raw(&self) -> Result<*mut sys::fid_ep> {
        let fid = self.fid.as_ref().ok_or_else(|| self.reason_for_end())?;
        Ok(fid.as_ptr())
    }

    pub(super) fn is_sending_nothing(&self) -> bool {
        self.posted == self.matching.posted + self.inbox.as_ref().map_or(0, Inbox::posted)
    }

    #[inline]
    pub(super) fn takes_transfers(&self) -> Result<()> {
        if self.closing || self.status > Status::Open {
            return Err(self.reason_for_end());
        }
        Ok(())
    }

    #[cold]
    pub(super) fn reason_for_end(&self) -> Error {
        match self.closing && self.failure.is_none() {
            true => Error::new(ErrorKind::Closed, "it was shut down on this side"),
            false => self.reason_for_loss(),
        }
    }

    /// Why a transfer that had its place was cut off. Never our own close, which would have waited.
    #[cold]
    pub(super) fn reason_for_loss(&self) -> Error {
        let cause = "the peer closed the connection or died";
        (self.failure.clone()).unwrap_or_else(|| Error::new(ErrorKind::ConnectionLost, cause))
    }

    /// What a receive gives once there is nothing left to receive.
    pub(super) fn end_of_stream<T>(&self) -> Result<Option<T>> {
        self.failure.clone().map_or(Ok(None), Err)
    }
}

impl Reactor {
    /// The first half of opening an endpoint. For a connection request, it takes the request over.
    pub(crate) fn create_endpoint(&mut self, info: &Info) -> Result<Fid<sys::fid_ep>> {
        let domain = self.roots()?.domain.as_ptr();
        // SAFETY: the lock; the call writes an endpoint that we then own.
        unsafe {
            Fid::open("fi_endpoint", |out| {
                sys::fi_endpoint(domain, info.as_ptr(), out, ptr::null_mut())
            })
        }
    }

    /// Binds and enables a new endpoint, and starts its handshake if it has one.
    pub(crate) fn start_endpoint(
        &mut self,
        fid: Fid<sys::fid_ep>,
        setup: &mut EndpointSetup,
        opening: &Opening<'_>,
    ) -> Result<EndpointId> {
        let roots = self.roots.as_ref().ok_or_else(super::domain_stopped)?;
        let queue = self.queues.reserve(&roots.domain, &self.provider)?;
        let started = self.start_on_queue(fid, queue, setup, opening);
        started.inspect_err(|_| self.queues.release(queue))
    }

    fn start_on_queue(
        &mut self,
        fid: Fid<sys::fid_ep>,
        queue: QueueId,
        setup: &mut EndpointSetup,
        opening: &Opening<'_>,
    ) -> Result<EndpointId> {
        // Declared first so that, on failure, the endpoint closes before its address vector.
        let mut peers = None;
        #[allow(clippy::redundant_locals, reason = "it sets the order of dropping")]
        let fid = fid;
        let roots = self.roots.as_ref().ok_or_else(super::domain_stopped)?;
        let provider = &*self.provider;
        let window = provider.transmit_depth().min(MAX_WINDOW);

        match &roots.events {
            Some(events) => fid.bind(&events.fid, 0)?,
            None => fid.bind(peers.insert(Peers::open(&roots.domain)?).vector()?, 0)?,
        }
        fid.bind(&self.queues[queue].fid, sys::FI_TRANSMIT | sys::FI_RECV)?;
        let counters = self
            .counters
            .bind(&roots.domain, provider, &fid, &setup.counters)?;
        setup.receives.configure(&fid, provider)?;
        fid.enable()
            .map_err(|error| match provider.quirks.enable_hint {
                Some(hint) if error.code() == Some(libc::EINVAL) => error.with_hint(hint),
                _ => opening.explain(error),
            })?;

        let mut lanes = Slab::new();
        let (status, deadline, opened) = match *opening {
            Opening::Connectionless => (
                Status::Open,
                Deadline::Never,
                Some(local_address(&fid, provider.address_format)?),
            ),
            Opening::Connect { limit, .. } | Opening::Accept { limit, .. } => {
                begin_handshake(&fid, opening)?;
                lanes.insert(Lane::of_connection());
                (Status::Connecting, Deadline::Unstarted(limit), None)
            }
        };

        if provider.quirks.spins_on_peers {
            self.queues[queue].turnstile = opened.as_ref().and_then(LockGuard::open);
        }
        let rxm = self.rxm.adopt(&fid);
        self.queues[queue].rxm.clone_from(&rxm);
        let fid_address = fid.fid().addr();
        let id = EndpointId(self.endpoints.insert(Endpoint {
            fid: Some(fid),
            peers,
            lanes,
            window: window as u32,
            inbox: Inbox::new(setup.receives, std::mem::take(&mut setup.buffers), provider),
            matching: Matching::default(),
            rxm,
            status,
            is_accepted: matches!(opening, Opening::Accept { .. }),
            closing: false,
            released: false,
            failure: None,
            undelivered: None,
            never_closed: false,
            deadline,
            linger: setup.linger,
            keep_alive: setup.keep_alive,
            delivers_at_exit: true,
            watchers: WaitList::default(),
            opened: opened.map(|address| (Some(address), Vec::new())),
            posted: 0,
            unfinished: 0,
            heard: false,
            is_hungry: false,
            is_unsettled: false,
            serial: self.next_serial,
            queue,
            counters: counters.clone(),
        }));
        counters
            .into_iter()
            .for_each(|counter| self.counters.retain(counter));

        self.endpoints_by_fid.insert(fid_address, id);
        self.open_serials.insert(self.next_serial);
        self.next_serial += 1;
        self.sweep_wanted |= deadline.is_running();
        self.feed(id);
        self.lease.replan();
        Ok(id)
    }

    /// Waits for the handshake, and gives the local address and the peer's data.
    pub(crate) fn check_opened(
        &mut self,
        id: EndpointId,
        ticket: Option<Ticket>,
    ) -> Option<Result<(Option<Address>, Vec<u8>)>> {
        let endpoint = &mut self.endpoints[id.0];
        match &endpoint.opened {
            Some(opened) => Some(Ok(opened.clone())),
            None if endpoint.status > Status::Open => Some(Err(endpoint.reason_for_end())),
            None => self.waiters.enlist(&mut endpoint.watchers, ticket),
        }
    }

    pub(crate) fn endpoint_address(&self, id: EndpointId) -> Result<Address> {
        let endpoint = &self.endpoints[id.0];
        let fid = endpoint
            .fid
            .as_ref()
            .ok_or_else(|| endpoint.reason_for_end())?;
        local_address(fid, self.provider.address_format)
    }

    pub(crate) fn raw_endpoint(&self, id: EndpointId) -> Result<*mut sys::fid_ep> {
        self.endpoints[id.0].raw()
    }

    /// Has the endpoint's receives posted at the start of the next turn, off the path of a reply.
    #[inline]
    pub(super) fn mark_hungry(&mut self, id: EndpointId) {
        if !std::mem::replace(&mut self.endpoints[id.0].is_hungry, true) {
            self.hungry.push(id);
        }
    }

    pub(super) fn feed_hungry(&mut self) {
        // Those that are refused again join the end of the list.
        let count = self.hungry.len();
        for position in 0..count {
            let id = self.hungry[position];
            self.endpoints[id.0].is_hungry = false;
            self.feed(id);
        }
        self.hungry.drain(..count);
    }

    pub(super) fn feed(&mut self, id: EndpointId) {
        self.post_pooled(id);
        if self.endpoints[id.0].matching.has_queued() {
            self.post_queued_receives(id);
        }
    }

    /// Whether a receive posted now could still be filled.
    pub(super) fn can_receive(&self, id: EndpointId) -> bool {
        let endpoint = &self.endpoints[id.0];
        endpoint.status <= Status::Open || self.has_leftovers(endpoint)
    }
}

fn begin_handshake(fid: &Fid<sys::fid_ep>, opening: &Opening<'_>) -> Result<()> {
    match *opening {
        Opening::Connect { peer, data, .. } => {
            check_handshake_data(fid, data)?;
            let (_, peer) = peer.to_native();
            let (peer, start) = (peer.as_ptr().cast(), data.as_ptr().cast());
            // SAFETY: the lock; the provider copies the address and the data, whose size it allows.
            check("fi_connect", unsafe {
                sys::fi_connect(fid.as_ptr(), peer, start, data.len())
            })
        }
        Opening::Accept { data, .. } => {
            check_handshake_data(fid, data)?;
            // SAFETY: as above.
            check("fi_accept", unsafe {
                sys::fi_accept(fid.as_ptr(), data.as_ptr().cast(), data.len())
            })
            .map_err(|error| opening.explain(error))
        }
        Opening::Connectionless => Ok(()),
    }
}

/// Providers copy this data into fixed buffers, and not all of them check its size.
pub(super) fn check_handshake_data<T>(endpoint: &Fid<T>, data: &[u8]) -> Result<()> {
    let (mut limit, mut len) = (0_usize, size_of::<usize>());
    let (level, name) = (
        sys::FI_OPT_ENDPOINT as c_int,
        sys::FI_OPT_CM_DATA_SIZE as c_int,
    );
    if !data.is_empty() {
        // SAFETY: the lock; this is an active or passive endpoint, and the option is a `size_t`.
        unsafe {
            sys::fi_getopt(
                endpoint.as_ptr().cast(),
                level,
                name,
                (&raw mut limit).cast(),
                &raw mut len,
            )
        };
    }
    if data.len() > limit {
        let cause = format!(
            "{} bytes of data exceed the provider's limit of {limit}",
            data.len()
        );
        return Err(Error::new(ErrorKind::MessageTooLarge, cause));
    }
    Ok(())
}

/// The address of an active or passive endpoint.
pub(super) fn local_address<T>(endpoint: &Fid<T>, format: u32) -> Result<Address> {
    let mut bytes = [0_u64; MAX_ADDRESS_LEN / 8];
    let mut len = size_of_val(&bytes);
    // SAFETY: the lock; this is an active or passive endpoint, and `len` is the buffer's size.
    let returned = unsafe {
        sys::fi_getname(
            endpoint.as_ptr().cast(),
            bytes.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    check("fi_getname", returned)?;
    let bytes = bytes.map(u64::to_ne_bytes);
    let bytes = bytes.as_flattened();
    Address::from_native(format, &bytes[..len.min(bytes.len())])
}
