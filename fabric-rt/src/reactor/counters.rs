//! Counters. Hardly any provider can wake us for one, so those that are awaited are polled.

use std::ptr;

use fabric_sys as sys;
use slab::Slab;

use super::queues::Queues;
use super::{Reactor, Ticket, WaitList, Waiters, domain_stopped};
use crate::base::error::{Error, Result, check};
use crate::base::fid::Fid;
use crate::provider::{Capabilities, Provider};

const REMOTE_EVENTS: u64 = sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE;

#[derive(Default)]
pub(super) struct Counters {
    all: Slab<Counter>,
    watched: Vec<usize>,
    /// Our own count of peers' RMA, where no descriptor tells of it.
    sentinel: Option<usize>,
}

struct Counter {
    /// `None` once the domain has stopped.
    fid: Option<Fid<sys::fid_cntr>>,
    /// Its handle, and the endpoints that it is bound to.
    users: usize,
    counts_peers: bool,
    last_read: (u64, u64),
    /// What its waiters know.
    last_seen: (u64, u64),
    waiting: WaitList,
}

impl Counter {
    fn raw(&self) -> Result<*mut sys::fid_cntr> {
        self.fid
            .as_ref()
            .map(Fid::as_ptr)
            .ok_or_else(domain_stopped)
    }

    /// The counts of successes and of errors.
    fn read(&mut self, queues: &mut Queues) -> Result<(u64, u64)> {
        let raw = self.raw()?;
        // SAFETY: the lock.
        let read = || unsafe { (sys::fi_cntr_read(raw), sys::fi_cntr_readerr(raw)) };
        self.last_read = queues.guarding_all(read).unwrap_or(self.last_read);
        Ok(self.last_read)
    }
}

impl Counters {
    fn open(&mut self, domain: &Fid<sys::fid_domain>) -> Result<usize> {
        let mut attributes = sys::fi_cntr_attr::default();
        // SAFETY: the lock; the call writes a counter that we then own.
        let fid = unsafe {
            Fid::open("fi_cntr_open", |out| {
                sys::fi_cntr_open(domain.as_ptr(), &raw mut attributes, out, ptr::null_mut())
            })
        };
        Ok(self.all.insert(Counter {
            fid: Some(
                fid.map_err(|error| error.with_hint("tcp, shm and verbs;ofi_rxm have counters"))?,
            ),
            users: 1,
            counts_peers: false,
            last_read: (0, 0),
            last_seen: (0, 0),
            waiting: WaitList::default(),
        }))
    }

    /// Binds counters to a new endpoint, and lists those that it must [retain](Self::retain).
    pub(super) fn bind(
        &mut self,
        domain: &Fid<sys::fid_domain>,
        provider: &Provider,
        endpoint: &Fid<sys::fid_ep>,
        wanted: &[(usize, u64)],
    ) -> Result<Vec<usize>> {
        let mut bindings = wanted.to_vec();
        let mut counted = 0;
        for (_, events) in wanted {
            if counted & events != 0 {
                return Err(Error::invalid("two counters count the same event"));
            }
            counted |= events;
        }
        if counted & REMOTE_EVENTS != 0 {
            provider.require(Capabilities::RMA_EVENT)?;
        }
        let needs_sentinel = !provider.quirks.wait_fd
            && provider.capabilities().contains(Capabilities::RMA_EVENT)
            && counted & REMOTE_EVENTS != REMOTE_EVENTS;
        if needs_sentinel {
            self.sentinel = self.sentinel.or_else(|| self.open(domain).ok());
            bindings.extend(self.sentinel.map(|id| (id, REMOTE_EVENTS & !counted)));
        }
        for &(id, events) in &bindings {
            let counter = &mut self.all[id];
            endpoint.bind(counter.fid.as_ref().ok_or_else(domain_stopped)?, events)?;
            counter.counts_peers |= events & REMOTE_EVENTS != 0;
        }
        Ok(bindings.into_iter().map(|(id, _)| id).collect())
    }

    pub(super) fn retain(&mut self, id: usize) {
        self.all[id].users += 1;
    }

    pub(super) fn release(&mut self, id: usize) {
        self.all[id].users -= 1;
        if self.all[id].users == 0 {
            self.all.remove(id);
            self.watched.retain(|&other| other != id);
        }
    }

    #[inline]
    pub(super) fn are_watched(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Wakes the waiters of each counter that has moved, and counts those counters.
    pub(super) fn check_watched(&mut self, queues: &mut Queues, waiters: &mut Waiters) -> usize {
        let mut moved = 0;
        self.watched.retain(|&id| {
            let counter = &mut self.all[id];
            if counter.read(queues).ok() != Some(counter.last_seen) {
                waiters.wake_all(&mut counter.waiting);
                moved += 1;
            }
            waiters.prune(&mut counter.waiting);
            !counter.waiting.is_empty()
        });
        moved
    }

    pub(super) fn close_all(&mut self, waiters: &mut Waiters) {
        self.watched.clear();
        for (_, counter) in &mut self.all {
            counter.fid = None;
            waiters.wake_all(&mut counter.waiting);
        }
    }
}

impl Reactor {
    pub(crate) fn open_counter(&mut self) -> Result<usize> {
        self.roots()?;
        let roots = self.roots.as_ref().ok_or_else(domain_stopped)?;
        self.counters.open(&roots.domain)
    }

    pub(crate) fn release_counter(&mut self, id: usize) {
        self.counters.release(id);
    }

    /// The counts of successes and of errors.
    pub(crate) fn read_counter(&mut self, id: usize) -> Result<(u64, u64)> {
        // Reading makes progress, which the domain's thread may have to follow up.
        self.lease.touch();
        self.counters.all[id].read(&mut self.queues)
    }

    /// Has the ticket woken when the counter no longer reads `seen`.
    pub(crate) fn watch_counter<T>(
        &mut self,
        id: usize,
        seen: (u64, u64),
        ticket: Option<Ticket>,
    ) -> Option<T> {
        let counter = &mut self.counters.all[id];
        if std::mem::replace(&mut counter.last_seen, seen) != seen && !counter.waiting.is_empty() {
            self.waiters.wake_all(&mut counter.waiting);
        }
        ticket?;
        if !self.counters.watched.contains(&id) {
            self.counters.watched.push(id);
            self.lease.replan();
        }
        self.waiters.enlist(&mut counter.waiting, ticket)
    }

    pub(crate) fn set_counter(&mut self, id: usize, value: u64) -> Result<()> {
        let raw = self.counters.all[id].raw()?;
        self.lease.replan();
        self.counters.all[id].last_read.0 = value;
        // SAFETY: the lock.
        check("fi_cntr_set", unsafe { sys::fi_cntr_set(raw, value) })
    }

    /// A number that changes whenever a peer reads or writes our memory, where that is counted.
    pub(crate) fn peer_activity(&mut self) -> u64 {
        let counters = self
            .counters
            .all
            .iter_mut()
            .filter(|(_, counter)| counter.counts_peers);
        let counts = counters.filter_map(|(_, counter)| counter.read(&mut self.queues).ok());
        counts.fold(0, |sum, (count, _)| sum.wrapping_add(count))
    }
}
