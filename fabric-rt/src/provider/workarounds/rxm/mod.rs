//! Keeps rxm from following pointers to a connection that has closed, and bounds its memory.
//!
//! rxm reaches each peer over a MSG endpoint of its core provider. It closes that connection when the peer
//! leaves, dies or is removed, and makes five mistakes:
//!
//! - It closes the MSG endpoint first and handles its last completions afterwards, which posts to freed
//!   memory. [`msg_cq`] defers the closing until they are handled.
//! - Unexpected messages go on pointing to the `rxm_conn`, which the next connection reuses. They would get
//!   the wrong source, and a large one would be read from nobody or from the wrong peer. See [`tombstones`].
//! - A large send that the peer has yet to read never ends, nor does an atomic that it has yet to answer.
//!   Each keeps its buffer and its place in the endpoint. [`requests`] has them fail.
//! - A large message that is cut off keeps its place among the receives. [`rendezvous`] gives that back.
//! - It follows the context of every error that the core reports, and some have none. [`msg_cq`] drops those.
//!
//! rxm also keeps any number of unexpected messages. [`endpoint`] pauses their sender.
//!
//! All work by standing between rxm and the core, in the operation tables of the core's objects, and only
//! while rxm's [`structures`] pass their checks. rxm calls those tables only from within our own calls, so
//! *the lock* covers everything here.

mod endpoint;
mod hook;
mod msg_cq;
mod msg_ep;
mod rendezvous;
mod requests;
mod structures;
mod tombstones;
mod unexpected;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fabric_sys as sys;

use self::endpoint::{Endpoint, State};
pub(crate) use self::structures::is_lost;
use crate::base::fid::Fid;
use crate::base::keep_for_ever;
use crate::provider::{Info, Provider};

/// The workarounds of one domain. It does nothing on other providers.
#[derive(Default)]
pub(crate) struct Guard {
    endpoints: Option<Endpoints>,
    is_hardware: bool,
    rxm_registers: bool,
}

type Endpoints = Rc<RefCell<HashMap<*mut sys::fid_ep, Rc<Endpoint>>>>;

/// The reactor's view of one endpoint's connections.
#[derive(Clone)]
pub(crate) struct Links(Rc<Endpoint>);

// SAFETY: every other owner of the `Rc` is a hook of this domain, which runs only under the lock.
unsafe impl Send for Guard {}
// SAFETY: as above, and the reactor keeps every clone.
unsafe impl Send for Links {}

impl Links {
    /// Whether its answers are complete. The first connection may yet show that rxm has another layout.
    pub(crate) fn is_tracking(&self) -> bool {
        structures::are_usable()
    }

    /// A receive has completed with a message, whose source may be unknown.
    #[inline]
    pub(crate) fn note_received(&self, source: Option<sys::fi_addr_t>) {
        self.0.with(|state| {
            state.unexpected.remove(source);
            state.resume();
        });
    }

    pub(crate) fn note_inserted(&self, position: sys::fi_addr_t) {
        self.0.with(|state| state.note_inserted(position));
    }

    pub(crate) fn note_closing(&self) {
        self.0.with(|state| {
            state.is_closing = true;
            state.resume();
        });
    }

    /// Whether a connection or an unexpected message may name this position in the address vector.
    pub(crate) fn name(&self, position: sys::fi_addr_t) -> bool {
        let is_named = self.0.with(|state| {
            state.unexpected.of(position) > 0 || state.msg_eps().any(|one| one.source() == position)
        });
        is_named != Some(false)
    }

    /// Each source that the messages of a peer may have, if an untagged one of its is being read.
    pub(crate) fn sources_being_fetched(&self) -> Vec<sys::fi_addr_t> {
        (self.0.with(|state| state.reads.untagged_sources())).unwrap_or_default()
    }
}

impl Guard {
    /// A unique context to open a domain with. rxm passes it on, and so marks the core's domain.
    pub(crate) fn mark() -> *mut c_void {
        static COUNT: AtomicUsize = AtomicUsize::new(1);
        std::ptr::without_provenance_mut(!COUNT.fetch_add(1, Ordering::Relaxed))
    }

    /// # Safety
    ///
    /// `domain` was just opened from `info`, with a mark as its context.
    pub(crate) unsafe fn new(
        domain: &Fid<sys::fid_domain>,
        info: &Info,
        provider: &Provider,
    ) -> Self {
        // In its other protocol, rxm keeps no messages.
        if !provider.quirks.follows_ended_links || info.endpoint().protocol != sys::FI_PROTO_RXM {
            return Self::default();
        }
        // With this, a thread of rxm's own would call the hooks without the lock.
        if std::env::var_os("FI_OFI_RXM_DATA_AUTO_PROGRESS").is_some() {
            tracing::warn!(
                "rxm has a thread of its own, so a peer that leaves may crash this process"
            );
            return Self::default();
        }
        let endpoints = structures::msg_domain_of(domain.as_ptr()).map(|msg_domain| {
            let endpoints = Endpoints::default();
            // SAFETY: the core's domain is as new as rxm's.
            unsafe { msg_ep::hook_domain(msg_domain, Rc::clone(&endpoints)) };
            endpoints
        });
        Self {
            endpoints,
            is_hardware: provider.quirks.hardware,
            rxm_registers: !provider.demands(sys::FI_MR_LOCAL),
        }
    }

    /// Comes before the endpoint makes any progress.
    pub(crate) fn adopt(&self, fid: &Fid<sys::fid_ep>) -> Option<Links> {
        let mut endpoints = self.endpoints.as_ref()?.borrow_mut();
        let mut state = State::default();
        state.requests.have_mrs = self.rxm_registers;
        let endpoint = Rc::new(Endpoint {
            state: Some(state).into(),
            is_hardware: self.is_hardware,
            has_hooked_cq: false.into(),
        });
        endpoints.insert(fid.as_ptr(), Rc::clone(&endpoint));
        Some(Links(endpoint))
    }

    /// Closes the endpoint, and says whether the provider agreed to.
    pub(crate) fn close(&self, fid: Fid<sys::fid_ep>) -> bool {
        let endpoints = self.endpoints.as_ref();
        let state = endpoints.and_then(|all| all.borrow_mut().remove(&fid.as_ptr())?.state.take());
        if let Some(state) = &state {
            // SAFETY: it closes next.
            unsafe { state.requests.close_all_mrs() };
        }
        let is_closed = fid.close();
        if !is_closed {
            keep_for_ever(state);
        }
        is_closed
    }
}
