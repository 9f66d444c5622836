//! Passive endpoints, and the connection requests that wait at them.

use std::collections::VecDeque;
use std::ptr;

use fabric_sys as sys;
use slab::Slab;

use super::Cm;
use super::events::{EVENT_BATCH, Event, EventQueue};
use super::handshake::{check_handshake_data, local_address};
use crate::base::address::Address;
use crate::base::error::{Result, check, domain_stopped};
use crate::base::fid::Fid;
use crate::base::foreign::log;
use crate::provider::{Info, Workarounds};
use crate::reactor::waiters::{Ticket, WaitQueue, Waiters};

pub(super) struct Listener {
    /// `None` once the domain has stopped.
    pub(super) passive: Option<Passive>,
    /// Requests that have not been answered, whether or not someone has seen them.
    requests: Slab<Info>,
    unseen: VecDeque<ConnectionRequest>,
    backlog: usize,
    waiting: WaitQueue,
}

/// Each passive endpoint has an event queue to itself, and the two are closed together. On a shared
/// queue, tcp would follow a pointer to the closed endpoint when a slow client finishes its request.
pub(super) struct Passive {
    fid: Fid<sys::fid_pep>,
    pub(super) events: EventQueue,
    info: Info,
}

/// A connection request, as its listener's user sees it.
pub(crate) struct ConnectionRequest {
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
                        self.unseen.push_back(ConnectionRequest {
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

impl Cm {
    pub(in crate::reactor) fn listen(
        &mut self,
        fabric: &Fid<sys::fid_fabric>,
        info: Info,
        backlog: usize,
    ) -> Result<(usize, Address)> {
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
        let id = self.listeners.insert(Listener {
            passive: Some(Passive { fid, events, info }),
            requests: Slab::new(),
            unseen: VecDeque::new(),
            backlog,
            waiting: WaitQueue::default(),
        });
        Ok((id, address))
    }

    pub(crate) fn check_request(
        &mut self,
        id: usize,
        ticket: Option<Ticket>,
        waiters: &Waiters,
    ) -> Option<Result<ConnectionRequest>> {
        let listener = &mut self.listeners[id];
        match listener.unseen.pop_front() {
            Some(request) => Some(Ok(request)),
            None if listener.passive.is_none() => Some(Err(domain_stopped())),
            None => listener.waiting.enlist(ticket, waiters),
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

    /// Has the endpoint that `create` makes take the request over. From then on, closing it is the only safe
    /// refusal.
    pub(in crate::reactor) fn take_request<T>(
        &mut self,
        id: usize,
        request: usize,
        create: impl FnOnce(&Info) -> Result<T>,
    ) -> Result<T> {
        let listener = &mut self.listeners[id];
        let info = (listener.requests.try_remove(request)).ok_or_else(domain_stopped)?;
        create(&info).inspect_err(|_| {
            let _ = (listener.passive.as_ref()).map(|passive| passive.reject(&info, &[]));
        })
    }

    /// The caller has [checked](Self::check_answer) `data`.
    pub(crate) fn reject(&mut self, id: usize, request: usize, data: &[u8]) -> Result<()> {
        let listener = &mut self.listeners[id];
        match (&listener.passive, listener.requests.try_remove(request)) {
            (Some(passive), Some(info)) => passive.reject(&info, data),
            _ => Err(domain_stopped()),
        }
    }

    pub(crate) fn release_listener(
        &mut self,
        id: usize,
        workarounds: &Workarounds,
        waiters: &mut Waiters,
    ) {
        self.listeners.remove(id).close();
        workarounds.note_listener_closed();
        waiters.activity.replan();
    }

    pub(in crate::reactor) fn close_listeners(
        &mut self,
        workarounds: &Workarounds,
        waiters: &mut Waiters,
    ) {
        for (_, listener) in self
            .listeners
            .iter_mut()
            .filter(|(_, one)| one.passive.is_some())
        {
            listener.close();
            listener.waiting.wake_all(waiters);
            workarounds.note_listener_closed();
        }
    }

    pub(in crate::reactor) fn read_requests(&mut self, waiters: &mut Waiters) -> usize {
        let mut found = 0;
        for (_, listener) in &mut self.listeners {
            found += listener.read();
            if !listener.unseen.is_empty() {
                listener.waiting.wake_all(waiters);
            }
        }
        found
    }
}
