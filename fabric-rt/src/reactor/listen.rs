//! Passive endpoints, and the connection requests that wait at them.

use std::collections::VecDeque;
use std::ptr;

use fabric_sys as sys;
use slab::Slab;

use super::endpoint::{check_handshake_data, local_address};
use super::events::{EVENT_BATCH, Event, EventQueue};
use super::{EndpointId, EndpointSetup, Opening, Reactor, Ticket, WaitList, domain_stopped};
use crate::base::address::Address;
use crate::base::error::{Result, check};
use crate::base::fid::Fid;
use crate::base::foreign::log;
use crate::provider::Info;

pub(super) struct Listener {
    /// `None` once the domain has stopped.
    pub(super) passive: Option<Passive>,
    /// Requests that have not been answered, whether or not someone has seen them.
    requests: Slab<Info>,
    unseen: VecDeque<Knock>,
    backlog: usize,
    waiting: WaitList,
}

/// Each passive endpoint has an event queue to itself, and the two are closed together. On a shared
/// queue, tcp would follow a pointer to the closed endpoint when a slow client finishes its request.
pub(super) struct Passive {
    fid: Fid<sys::fid_pep>,
    pub(super) events: EventQueue,
    info: Info,
}

/// A connection request, as its listener's user sees it.
pub(crate) struct Knock {
    pub(crate) request: usize,
    pub(crate) peer: Option<Address>,
    pub(crate) data: Vec<u8>,
}

impl Passive {
    fn reject(&self, request: &Info, data: &[u8]) -> Result<()> {
        let (handle, start) = (request.general().handle, data.as_ptr().cast());
        // SAFETY: the lock; the request came to this endpoint and is answered only this once, and
        // the caller checked the size of the data.
        check("fi_reject", unsafe {
            sys::fi_reject(self.fid.as_ptr(), handle, start, data.len())
        })
    }
}

impl Listener {
    fn read(&mut self) -> usize {
        let Some(passive) = &self.passive else {
            return 0;
        };
        for count in 0..EVENT_BATCH {
            match passive.events.read() {
                None => return count,
                Some(Event::Request { info, data }) => {
                    // SAFETY: the event's reader owns the structure.
                    let Ok(info) = (unsafe { passive.info.adopt_sibling(info) }) else {
                        continue;
                    };
                    let peer = info.client(&passive.info);
                    if self.unseen.len() < self.backlog {
                        let request = self.requests.insert(info);
                        self.unseen.push_back(Knock {
                            request,
                            peer,
                            data,
                        });
                    } else {
                        log!(debug, ?peer, "rejecting a request: the backlog is full");
                        let _ = passive.reject(&info, &[]);
                    }
                }
                Some(Event::Failed { error, .. }) => log!(debug, %error, "a request failed"),
                Some(_) => {}
            }
        }
        EVENT_BATCH
    }

    /// Refuses every request that has come, and stops listening.
    fn close(&mut self) {
        self.backlog = 0;
        // tcp accepts one socket on each read, and reads its request on the next.
        let mut quiet_reads = 0;
        for _ in 0..EVENT_BATCH {
            quiet_reads = if self.read() == 0 { quiet_reads + 1 } else { 0 };
            if quiet_reads == 3 {
                break;
            }
        }
        self.unseen.clear();
        if let Some(passive) = self.passive.take() {
            for request in self.requests.drain() {
                let _ = passive.reject(&request, &[]);
            }
        }
    }
}

impl Reactor {
    pub(crate) fn listen(&mut self, info: Info, backlog: usize) -> Result<(usize, Address)> {
        let fabric = &self.roots()?.fabric;
        let events = EventQueue::open(fabric)?;
        // SAFETY: the lock; the call writes a passive endpoint that we then own.
        let fid = unsafe {
            Fid::open("fi_passive_ep", |out| {
                sys::fi_passive_ep(fabric.as_ptr(), info.as_ptr(), out, ptr::null_mut())
            })?
        };
        fid.bind(&events.fid, 0)?;
        // SAFETY: the lock.
        check("fi_listen", unsafe { sys::fi_listen(fid.as_ptr()) })?;
        let address = local_address(&fid, info.general().addr_format)?;
        if self.provider.quirks.crashes_on_strangers {
            log!(warn, %address, "a client of another provider, such as tcp, can crash this listener");
        }
        self.lease.replan();
        let id = self.listeners.insert(Listener {
            passive: Some(Passive { fid, events, info }),
            requests: Slab::new(),
            unseen: VecDeque::new(),
            backlog,
            waiting: WaitList::default(),
        });
        Ok((id, address))
    }

    pub(crate) fn check_request(
        &mut self,
        id: usize,
        ticket: Option<Ticket>,
    ) -> Option<Result<Knock>> {
        let listener = &mut self.listeners[id];
        match listener.unseen.pop_front() {
            Some(knock) => Some(Ok(knock)),
            None if listener.passive.is_none() => Some(Err(domain_stopped())),
            None => self.waiters.enlist(&mut listener.waiting, ticket),
        }
    }

    /// Fails without answering the request if `data` is too large.
    pub(crate) fn check_answer(&self, id: usize, data: &[u8]) -> Result<()> {
        let passive = self.listeners[id]
            .passive
            .as_ref()
            .ok_or_else(domain_stopped)?;
        check_handshake_data(&passive.fid, data)
    }

    pub(crate) fn accept(
        &mut self,
        id: usize,
        request: usize,
        setup: &mut EndpointSetup,
        opening: &Opening<'_>,
    ) -> Result<EndpointId> {
        let info = self.listeners[id]
            .requests
            .try_remove(request)
            .ok_or_else(domain_stopped)?;
        // Once an endpoint has taken the request over, closing it is the only safe refusal.
        let fid = self.create_endpoint(&info).inspect_err(|_| {
            let passive = self.listeners[id].passive.as_ref();
            let _ = passive.map(|passive| passive.reject(&info, &[]));
        })?;
        let endpoint = self.start_endpoint(fid, setup, opening)?;
        // On tcp this sends the answer and opens the connection, which saves a change of threads.
        self.read_endpoint_events();
        Ok(endpoint)
    }

    /// The caller has [checked](Self::check_answer) `data`.
    pub(crate) fn reject(&mut self, id: usize, request: usize, data: &[u8]) -> Result<()> {
        let listener = &mut self.listeners[id];
        match (&listener.passive, listener.requests.try_remove(request)) {
            (Some(passive), Some(info)) => passive.reject(&info, data),
            _ => Err(domain_stopped()),
        }
    }

    pub(crate) fn release_listener(&mut self, id: usize) {
        self.listeners.remove(id).close();
        self.hang_up_on_silent_clients();
        self.lease.replan();
    }

    pub(super) fn close_listeners(&mut self) {
        if self.listeners.iter().all(|(_, one)| one.passive.is_none()) {
            return;
        }
        for (_, listener) in &mut self.listeners {
            listener.close();
            self.waiters.wake_all(&mut listener.waiting);
        }
        self.hang_up_on_silent_clients();
    }

    /// Follows the closing of a listener or of a connectionless endpoint.
    pub(super) fn hang_up_on_silent_clients(&self) {
        if let Some(sockets) = self.tcp.complete()
            && self.provider.quirks.forgets_silent_clients
        {
            // SAFETY: each has an event queue of its own, which has been closed with it. Otherwise the quirk
            // says that only an epoll set names those sockets.
            unsafe { sockets.hang_up_on_orphans() };
        }
    }

    pub(super) fn read_requests(&mut self) -> usize {
        let mut found = 0;
        for (_, listener) in &mut self.listeners {
            found += listener.read();
            if !listener.unseen.is_empty() {
                self.waiters.wake_all(&mut listener.waiting);
            }
        }
        found
    }
}
