//! Everything behind a domain's lock: libfabric's objects, the operations in flight, and who waits
//! for them.
//!
//! The reactor runs no foreign code. Wakers to call and values to drop are gathered in
//! [`Waiters`], and dealt with once the lock is released.

mod alarms;
mod arrivals;
mod atomics;
mod backoff;
mod close;
mod completions;
mod contexts;
mod counters;
mod departed;
mod endpoint;
mod events;
mod gates;
mod inbox;
mod keep_alive;
mod lane;
mod leftovers;
mod listen;
mod matching;
mod order;
mod orphans;
mod peers;
mod post;
mod queues;
mod receives;
mod registrations;
mod removal;
mod rest;
mod scopes;
mod stats;
mod transmit;
mod unclaimed;
mod verdict;
mod waiters;
mod words;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_sys as sys;
use slab::Slab;

pub(crate) use self::arrivals::{Holder, refuse_own_immediate};
pub(crate) use self::atomics::{AtomicForm, AtomicKind};
pub(crate) use self::endpoint::{EndpointId, EndpointSetup, Opening};
pub(crate) use self::gates::{GateId, PostGate};
pub(crate) use self::inbox::Delivery;
pub(crate) use self::lane::Destination;
pub(crate) use self::matching::Match;
pub(crate) use self::post::{Plan, Step, Verb};
pub use self::receives::Receives;
pub(crate) use self::rest::Rest;
pub(crate) use self::transmit::Outcome;
pub(crate) use self::waiters::{Deferred, Ticket, WaitList, WaiterId, Waiters};

use self::alarms::Alarms;
use self::arrivals::Arrivals;
use self::completions::Batch;
use self::contexts::Contexts;
use self::counters::Counters;
use self::endpoint::Endpoint;
use self::events::EventQueue;
use self::listen::Listener;
use self::matching::Receive;
use self::queues::Queues;
use self::registrations::Registrations;
pub(crate) use self::stats::Stats;
pub use self::stats::{Metric, Metrics};
use self::transmit::Transfer;
use self::words::Words;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fid::Fid;
use crate::base::platform;
use crate::mem::Quarantine;
use crate::provider::library::without_registration_cache;
use crate::provider::workarounds::rxm;
use crate::provider::workarounds::tcp::Tracker;
use crate::provider::{EndpointKind, Info, Provider};
use crate::runtime::Lease;

/// How often the event queues are read while the reactor is being turned without a pause.
const CHORES_PERIOD: Duration = Duration::from_millis(1);
/// How often time limits are checked while any is running. They fire at most two periods late, and
/// in exchange no transfer reads the clock.
const SWEEP_PERIOD: Duration = Duration::from_millis(25);

pub(crate) struct Reactor {
    provider: Arc<Provider>,
    pub(crate) waiters: Waiters,
    pub(crate) lease: Lease,
    pub(crate) stats: Stats,

    // What libfabric opened, children before parents, which is the order of dropping.
    listeners: Slab<Listener>,
    endpoints: Slab<Endpoint>,
    registrations: Registrations,
    counters: Counters,
    queues: Queues,
    /// `None` once the domain is closed.
    roots: Option<Roots>,
    rxm: rxm::Guard,
    pub(crate) tcp: Tracker,

    batch: Box<Batch>,
    contexts: Contexts,
    transfers: Slab<Transfer>,
    receives: Slab<Receive>,
    pub(crate) arrivals: Arrivals,
    words: Words,
    alarms: Alarms,
    held_back: Quarantine,

    /// Finds the endpoint that an event names, without following a pointer that may be stale.
    endpoints_by_fid: HashMap<usize, EndpointId>,
    /// The serials of the endpoints that are not yet known to have let go.
    open_serials: BTreeSet<u64>,
    next_serial: u64,

    /// Lanes whose next post the provider refused for now.
    blocked: Vec<(EndpointId, usize)>,
    /// Endpoints with receives to post.
    hungry: Vec<EndpointId>,
    /// Endpoints that take their next step toward closing once the completion queues run dry.
    unsettled: Vec<EndpointId>,
    sweep_wanted: bool,
    next_sweep: Instant,
    next_chores: Instant,
    next_keep_alive: Option<Instant>,
    stopping: bool,
    stop_watchers: WaitList,
}

struct Roots {
    events: Option<EventQueue>,
    domain: Fid<sys::fid_domain>,
    fabric: Fid<sys::fid_fabric>,
}

impl Reactor {
    pub(crate) fn open(
        provider: Arc<Provider>,
        info: &Info,
        held_back_limit: usize,
    ) -> Result<Self> {
        if let Some(variable) = provider.quirks.variable {
            sys::set_default_variable(variable);
        }
        // Discovery may have loaded more providers since this was last done.
        let sees_all = crate::provider::workarounds::interpose::install(info.library());
        let tcp = match provider.quirks.uses_tcp {
            true => Tracker::new(sees_all),
            false => Tracker::default(),
        };
        // SAFETY: `info` came from the library, and both calls write an object that we then own.
        let (fabric, domain) = unsafe {
            let attributes = info.general().fabric_attr;
            let fabric = Fid::open("fi_fabric", |out| {
                platform::open_fabric(info.library(), attributes, out)
            })?;
            let open_domain = |keeps_rights: bool| {
                if !keeps_rights {
                    tracing::warn!(
                        "libfabric's registration cache is in use, so a key may give peers every right; set FI_MR_CACHE_MAX_COUNT=0"
                    );
                }
                Fid::open("fi_domain", |out| {
                    sys::fi_domain(fabric.as_ptr(), info.as_ptr(), out, rxm::Guard::mark())
                })
            };
            let domain = match provider.quirks.cache_ignores_rights {
                true => without_registration_cache(info.library(), open_domain)?,
                false => open_domain(true)?,
            };
            (fabric, domain)
        };
        // SAFETY: the domain is new, and has the mark.
        let rxm = unsafe { rxm::Guard::new(&domain, info, &provider) };
        let connected = provider.endpoint_kind() == EndpointKind::Connected;
        let events = connected.then(|| EventQueue::open(&fabric)).transpose()?;
        Ok(Self {
            waiters: Waiters::default(),
            lease: Lease::default(),
            stats: Stats::default(),
            listeners: Slab::new(),
            endpoints: Slab::new(),
            registrations: Registrations::default(),
            counters: Counters::default(),
            queues: Queues::default(),
            roots: Some(Roots {
                events,
                domain,
                fabric,
            }),
            rxm,
            tcp,
            batch: Box::default(),
            contexts: Contexts::default(),
            transfers: Slab::new(),
            receives: Slab::new(),
            arrivals: Arrivals::default(),
            words: Words::default(),
            alarms: Alarms::default(),
            held_back: Quarantine::new(held_back_limit),
            endpoints_by_fid: HashMap::new(),
            open_serials: BTreeSet::new(),
            next_serial: 0,
            blocked: Vec::new(),
            hungry: Vec::new(),
            unsettled: Vec::new(),
            sweep_wanted: false,
            next_sweep: platform::now(),
            next_chores: platform::now(),
            next_keep_alive: None,
            stopping: false,
            stop_watchers: WaitList::default(),
            provider,
        })
    }

    /// Makes one round of progress, and counts the completions that it found.
    pub(crate) fn turn(&mut self) -> usize {
        if !self.hungry.is_empty() {
            self.feed_hungry();
        }
        let mut found = self.read_completions();
        if !self.blocked.is_empty() {
            self.retry_blocked();
        }
        if self.counters.are_watched() {
            found += (self.counters).check_watched(&mut self.queues, &mut self.waiters);
        }
        if self.words.are_watched() {
            found += self.words.check(&mut self.waiters);
        }
        if !self.unsettled.is_empty() {
            self.settle();
        }
        found
    }

    #[inline]
    pub(crate) fn are_chores_due(&self, now: Instant) -> bool {
        now >= self.next_chores
    }

    /// Does what is too slow for every turn: reads the event queues and checks time limits.
    pub(crate) fn chores(&mut self, now: Instant) -> usize {
        self.next_chores = now + CHORES_PERIOD;
        let found = self.read_events();
        if self.provider.quirks.spins_on_peers {
            self.check_turnstiles(now);
        }
        if self.is_keep_alive_due(now) {
            self.keep_alive();
        }
        if self.sweep_wanted && now >= self.next_sweep {
            // The caller's may be from long before it got the lock, and so before a limit began.
            let now = platform::now();
            self.next_sweep = now + SWEEP_PERIOD;
            self.sweep_wanted = self.alarms.sweep(now, &mut self.waiters);
            self.sweep_transfers(now);
            self.sweep_endpoints(now);
            self.release_held_back();
            if self.provider.quirks.endpoints_are_files {
                self.sweep_departed();
            }
        }
        found
    }

    pub(crate) fn snapshot(&self) -> Stats {
        let unfinished = self.endpoints.iter().map(|(_, one)| one.unfinished as u64);
        Stats {
            endpoints: self.endpoints.len() as u64,
            pending_transfers: unfinished.sum(),
            registered_bytes: self.registrations.bytes() as u64,
            held_back_bytes: self.held_back.bytes() as u64,
            ..self.stats
        }
    }

    /// The domain and its fabric, while new work is still taken.
    fn roots(&self) -> Result<&Roots> {
        let roots = self.roots.as_ref().filter(|_| !self.stopping);
        roots.ok_or_else(domain_stopped)
    }

    pub(crate) fn raw_roots(&self) -> Result<(*mut sys::fid_fabric, *mut sys::fid_domain)> {
        let roots = self.roots()?;
        Ok((roots.fabric.as_ptr(), roots.domain.as_ptr()))
    }
}

fn domain_stopped() -> Error {
    Error::new(ErrorKind::Closed, "the domain was shut down")
}

/// A time limit that starts to run when a sweep first sees it.
#[derive(Clone, Copy, Default)]
enum Deadline {
    #[default]
    Never,
    Unstarted(Duration),
    At(Instant, Duration),
}

impl Deadline {
    /// The limit that has just run out, if one has. It runs out only once.
    fn expire(&mut self, now: Instant) -> Option<Duration> {
        match *self {
            Self::Unstarted(limit) => {
                *self = now
                    .checked_add(limit)
                    .map_or(Self::Never, |at| Self::At(at, limit));
                None
            }
            Self::At(at, limit) if now >= at => {
                *self = Self::Never;
                Some(limit)
            }
            Self::At(..) | Self::Never => None,
        }
    }

    fn is_running(&self) -> bool {
        !matches!(self, Self::Never)
    }
}
