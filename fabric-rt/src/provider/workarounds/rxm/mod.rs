//! Keeps rxm from following pointers to a link that has ended, and bounds its memory.
//!
//! rxm reaches each peer over a connection of its core provider. It closes that *link* when the peer
//! leaves, dies or is removed, and makes five mistakes:
//!
//! - It closes the link first and handles its last completions afterwards, which posts to freed
//!   memory. [`queue`] puts the closing off until they are handled.
//! - Messages that wait for a receive go on pointing to the link's record, which the next link reuses.
//!   They would get the wrong source, and a large one would be fetched from nobody or from the wrong
//!   peer. [`graves`] gives them a record of their own.
//! - A large send that the peer has yet to fetch never ends, nor does an atomic that it has yet to answer.
//!   Each keeps its buffer and its place in the endpoint. [`offers`] has them fail.
//! - A large message that is cut off keeps its place among the receives. [`fetches`] gives that back.
//! - It follows the context of every error that the core reports, and some have none. [`queue`] drops those.
//!
//! rxm also keeps any number of messages that have no receive. [`ledger`] holds their sender back.
//!
//! All work by standing between rxm and the core, in the operation tables of the core's objects.
//! rxm calls those only from within our own calls, so *the lock* covers everything here.

mod fetches;
mod graves;
mod hook;
mod ledger;
mod link;
mod offers;
mod queue;
mod unexpected;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::ffi::c_void;
use std::rc::Rc;

use fabric_sys as sys;

pub(crate) use self::graves::is_lost;
use self::ledger::Ledger;
use crate::base::fid::Fid;
use crate::base::keep_for_ever;
use crate::provider::{Info, Provider};

/// It does nothing on other providers.
#[derive(Default)]
pub(crate) struct Guard(Option<Rc<Watch>>);

/// The reactor's view of one guarded endpoint's links. Once the endpoint is closed, it knows of none.
#[derive(Clone)]
pub(crate) struct Links(SharedLedger);

/// What the hooks of one domain share.
struct Watch {
    is_hardware: bool,
    rxm_registers: bool,
    /// By the address of their endpoint. One that was made through the raw handles has none.
    ledgers: RefCell<HashMap<usize, SharedLedger>>,
    hooked_queues: RefCell<HashSet<*mut sys::fid_cq>>,
    /// From the context of a receive to its buffer, as rxm posts them.
    packet_offset: Cell<usize>,
}

/// It is emptied as its endpoint begins to close.
type SharedLedger = Rc<RefCell<Option<Ledger>>>;

// SAFETY: every other owner of the `Rc` is a hook of this domain, which runs only under the lock.
unsafe impl Send for Guard {}
// SAFETY: as above, and the reactor keeps every clone.
unsafe impl Send for Links {}

impl Watch {
    fn ledger_of(&self, endpoint: *mut sys::fid_ep) -> SharedLedger {
        (self.ledgers.borrow().get(&endpoint.addr()).cloned()).unwrap_or_default()
    }
}

impl Links {
    /// A receive has completed with a message, whose source may be unknown.
    #[inline]
    pub(crate) fn note_received(&self, source: Option<sys::fi_addr_t>) {
        self.with(|ledger| {
            ledger.unexpected.remove(source);
            ledger.resume();
        });
    }

    pub(crate) fn note_inserted(&self, position: sys::fi_addr_t) {
        self.with(|ledger| ledger.note_inserted(position));
    }

    pub(crate) fn note_closing(&self) {
        self.with(Ledger::note_closing);
    }

    /// See [`Ledger::names`].
    pub(crate) fn name(&self, position: sys::fi_addr_t) -> bool {
        self.with(|ledger| ledger.names(position))
    }

    /// See [`Ledger::sources_being_fetched`].
    pub(crate) fn sources_being_fetched(&self) -> Vec<sys::fi_addr_t> {
        self.with(|ledger| ledger.sources_being_fetched())
    }

    #[inline]
    fn with<T: Default>(&self, work: impl FnOnce(&mut Ledger) -> T) -> T {
        self.0.borrow_mut().as_mut().map(work).unwrap_or_default()
    }
}

impl Guard {
    /// The context to open a domain with. rxm passes it on, and so marks the core's domain.
    pub(crate) fn mark() -> *mut c_void {
        static MARK: u8 = 0;
        (&raw const MARK).cast_mut().cast()
    }

    /// # Safety
    ///
    /// `domain` was just opened from `info`, with the mark as its context.
    pub(crate) unsafe fn new(
        domain: &Fid<sys::fid_domain>,
        info: &Info,
        provider: &Provider,
    ) -> Self {
        let quirks = &provider.quirks;
        // In its other protocol, rxm keeps no messages.
        if !quirks.follows_ended_links || info.endpoint().protocol != sys::FI_PROTO_RXM {
            return Self::default();
        }
        // With this, a thread of rxm's own would call the hooks without the lock.
        let has_thread = std::env::var_os("FI_OFI_RXM_DATA_AUTO_PROGRESS").is_some();
        // SAFETY: these versions of rxm take a domain from `calloc`.
        let Some(core) = (unsafe { core_of(domain) }).filter(|_| !has_thread) else {
            tracing::warn!("rxm is not guarded, so a peer that leaves may crash this process");
            return Self::default();
        };
        let watch = Rc::new(Watch {
            is_hardware: quirks.hardware,
            rxm_registers: !provider.demands(sys::FI_MR_LOCAL),
            ledgers: RefCell::default(),
            hooked_queues: RefCell::default(),
            packet_offset: Cell::new(0),
        });
        // SAFETY: the core's domain is as new as rxm's.
        unsafe { link::hook_domain(core, &watch) };
        Self(Some(watch))
    }

    /// Comes before the endpoint makes any progress.
    pub(crate) fn adopt(&self, endpoint: &Fid<sys::fid_ep>) -> Option<Links> {
        let watch = self.0.as_ref()?;
        let ledger = Rc::new(RefCell::new(Some(Ledger::new(watch.rxm_registers))));
        (watch.ledgers.borrow_mut()).insert(endpoint.fid().addr(), Rc::clone(&ledger));
        Some(Links(ledger))
    }

    /// Closes the endpoint, and says whether the provider agreed to.
    pub(crate) fn close(&self, endpoint: Fid<sys::fid_ep>) -> bool {
        let address = endpoint.fid().addr();
        let ledger =
            (self.0.as_ref()).and_then(|watch| watch.ledgers.borrow_mut().remove(&address)?.take());
        if let Some(ledger) = &ledger {
            // SAFETY: it closes next.
            unsafe { ledger.offers.unregister_all() };
        }
        let is_closed = endpoint.close();
        if !is_closed {
            keep_for_ever(ledger);
        }
        is_closed
    }
}

/// Finds the core's domain among the words of rxm's, whose layout differs between versions.
///
/// # Safety
///
/// `domain` is one block from `malloc`, with no uninitialised byte.
unsafe fn core_of(domain: &Fid<sys::fid_domain>) -> Option<*mut sys::fid_domain> {
    let start = domain.as_ptr().cast::<*mut sys::fid_domain>();
    // SAFETY: the caller's promise.
    let words = unsafe { libc::malloc_usable_size(start.cast()) } / size_of::<usize>();
    // SAFETY: each word is within the block.
    let mut candidates = (0..words).map(|position| unsafe { start.add(position).read() });
    candidates.find(|&candidate| {
        let is_core = |head: sys::fid| {
            head.fclass == sys::FI_CLASS_DOMAIN as usize && head.context == Guard::mark()
        };
        candidate != domain.as_ptr() && read_if_mapped(candidate.cast()).is_some_and(is_core)
    })
}

/// Has the kernel do the reading, so that a word that is no pointer gives an error and no fault.
fn read_if_mapped(address: *mut sys::fid) -> Option<sys::fid> {
    let mut copy = sys::fid::default();
    let span = |start: *mut sys::fid| libc::iovec {
        iov_base: start.cast(),
        iov_len: size_of::<sys::fid>(),
    };
    let (to, from) = (span(&raw mut copy), span(address));
    // SAFETY: it writes only `copy`, for which any bytes are valid.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    (read == size_of::<sys::fid>() as isize).then_some(copy)
}
