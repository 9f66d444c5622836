//! Counters. Hardly any provider can wake us for one, so those that are awaited are polled.

use std::ptr;

use fabric_sys as sys;
use slab::Slab;

use super::Core;
use super::waiters::{Ticket, WaitQueue, Waiters};
use crate::base::error::{Error, Result, check, domain_stopped};
use crate::base::fid::Fid;
use crate::base::ids::{EndpointId, PerEndpoint};
use crate::provider::{Capabilities, Provider};

const REMOTE_EVENTS: u64 = sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE;

#[derive(Default)]
pub(crate) struct Counters {
    all: Slab<Counter>,
    /// Those that are bound to each endpoint.
    bound: PerEndpoint<Vec<usize>>,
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
    waiting: WaitQueue,
}

impl Counter {
    fn raw(&self) -> Result<*mut sys::fid_cntr> {
        self.fid
            .as_ref()
            .map(Fid::as_ptr)
            .ok_or_else(domain_stopped)
    }

    /// The counts of successes and of errors.
    fn read(&mut self, core: &mut Core) -> Result<(u64, u64)> {
        let raw = self.raw()?;
        if let Some(_entered) = core.workarounds.enter_all() {
            // SAFETY: the lock.
            self.last_read = unsafe { (sys::fi_cntr_read(raw), sys::fi_cntr_readerr(raw)) };
        }
        Ok(self.last_read)
    }
}

impl Counters {
    fn insert(&mut self, domain: &Fid<sys::fid_domain>) -> Result<usize> {
        let mut attributes = sys::fi_cntr_attr::default();
        // SAFETY: the lock; the call writes a counter that we then own.
        let fid = unsafe {
            Fid::open("fi_cntr_open", |out| {
                sys::fi_cntr_open(domain.as_ptr(), &raw mut attributes, out, ptr::null_mut())
            })
        };
        Ok(self.all.insert(Counter {
            fid: Some(
                fid.map_err(|error| error.with_hint("local, tcp and verbs;ofi_rxm have counters"))?,
            ),
            users: 1,
            counts_peers: false,
            last_read: (0, 0),
            last_seen: (0, 0),
            waiting: WaitQueue::default(),
        }))
    }

    /// Binds counters to a new endpoint, and lists them for [`add_endpoint`](Self::add_endpoint).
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
            self.sentinel = self.sentinel.or_else(|| self.insert(domain).ok());
            bindings.extend(self.sentinel.map(|id| (id, REMOTE_EVENTS & !counted)));
        }
        for &(id, events) in &bindings {
            let counter = &mut self.all[id];
            endpoint.bind(counter.fid.as_ref().ok_or_else(domain_stopped)?, events)?;
            counter.counts_peers |= events & REMOTE_EVENTS != 0;
        }
        Ok(bindings.into_iter().map(|(id, _)| id).collect())
    }

    pub(super) fn add_endpoint(&mut self, endpoint: EndpointId, bound: Vec<usize>) {
        bound.iter().for_each(|&id| self.all[id].users += 1);
        self.bound.insert(endpoint, bound);
    }

    pub(super) fn remove_endpoint(&mut self, endpoint: EndpointId) {
        (self.bound.remove(endpoint).into_iter().flatten()).for_each(|id| self.release(id));
    }

    pub(crate) fn release(&mut self, id: usize) {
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
    pub(super) fn check_watched(&mut self, core: &mut Core) -> usize {
        let mut moved = 0;
        self.watched.retain(|&id| {
            let counter = &mut self.all[id];
            if counter.read(core).ok() != Some(counter.last_seen) {
                counter.waiting.wake_all(&mut core.waiters);
                moved += 1;
            }
            counter.waiting.has_parked(&core.waiters)
        });
        moved
    }

    pub(super) fn close_all(&mut self, waiters: &mut Waiters) {
        self.watched.clear();
        for (_, counter) in &mut self.all {
            counter.fid = None;
            counter.waiting.wake_all(waiters);
        }
    }

    pub(crate) fn open(&mut self, core: &Core) -> Result<usize> {
        self.insert(&core.roots()?.domain)
    }

    /// The counts of successes and of errors.
    pub(crate) fn read(&mut self, core: &mut Core, id: usize) -> Result<(u64, u64)> {
        // Reading makes progress, which the progress thread may have to follow up.
        core.waiters.activity.touch();
        self.all[id].read(core)
    }

    /// Has the ticket woken when the counter no longer reads `seen`.
    pub(crate) fn watch<T>(
        &mut self,
        core: &mut Core,
        id: usize,
        seen: (u64, u64),
        ticket: Option<Ticket>,
    ) -> Option<T> {
        let counter = &mut self.all[id];
        if std::mem::replace(&mut counter.last_seen, seen) != seen {
            counter.waiting.wake_all(&mut core.waiters);
        }
        ticket?;
        if !self.watched.contains(&id) {
            self.watched.push(id);
            core.waiters.activity.replan();
        }
        counter.waiting.enlist(ticket, &core.waiters)
    }

    pub(crate) fn set(&mut self, core: &mut Core, id: usize, value: u64) -> Result<()> {
        let raw = self.all[id].raw()?;
        core.waiters.activity.replan();
        self.all[id].last_read.0 = value;
        // SAFETY: the lock.
        check("fi_cntr_set", unsafe { sys::fi_cntr_set(raw, value) })
    }

    /// A number that changes whenever a peer reads or writes our memory, where that is counted.
    pub(crate) fn peer_activity(&mut self, core: &mut Core) -> u64 {
        let counters = self
            .all
            .iter_mut()
            .filter(|(_, counter)| counter.counts_peers);
        let counts = counters.filter_map(|(_, counter)| counter.read(core).ok());
        counts.fold(0, |sum, (count, _)| sum.wrapping_add(count))
    }
}
