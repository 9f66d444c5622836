//! What the transmit and the receive side both build on.

use std::ptr;
use std::sync::Arc;

use fabric_sys as sys;

use super::cm::Cm;
use super::cq::Cq;
use super::stats::Stats;
use super::waiters::Waiters;
use crate::base::error::{Error, Result, domain_stopped};
use crate::base::fid::Fid;
use crate::base::ids::EndpointId;
use crate::mem::Quarantine;
use crate::provider::{Info, Provider, Workarounds};

pub(crate) struct Core {
    pub(super) provider: Arc<Provider>,
    pub(crate) waiters: Waiters,
    pub(crate) stats: Stats,
    pub(super) quarantine: Quarantine,
    // Children before parents, which is the order of dropping.
    pub(crate) cm: Cm,
    pub(super) cq: Cq,
    /// `None` once the domain is closed.
    pub(super) roots: Option<Roots>,
    pub(super) is_stopping: bool,
    pub(crate) workarounds: Workarounds,
}

pub(crate) struct Roots {
    pub(crate) domain: Fid<sys::fid_domain>,
    pub(crate) fabric: Fid<sys::fid_fabric>,
}

impl Core {
    pub(super) fn open(
        provider: Arc<Provider>,
        info: &Info,
        quarantine_limit: usize,
    ) -> Result<Self> {
        let (workarounds, fabric, domain) = Workarounds::open_domain(&provider, info)?;
        Ok(Self {
            waiters: Waiters::default(),
            stats: Stats::default(),
            quarantine: Quarantine::new(quarantine_limit),
            cm: Cm::new(Arc::clone(&provider), &fabric)?,
            cq: Cq::new(&provider),
            roots: Some(Roots { domain, fabric }),
            is_stopping: false,
            workarounds,
            provider,
        })
    }

    /// The domain and its fabric, while new work is still taken.
    pub(crate) fn roots(&self) -> Result<&Roots> {
        let roots = self.roots.as_ref().filter(|_| !self.is_stopping);
        roots.ok_or_else(domain_stopped)
    }

    pub(super) fn end_link(&mut self, id: EndpointId, failure: Option<Error>) {
        self.cm.end_link(id, failure, &mut self.waiters);
    }

    pub(super) fn schedule(&mut self, id: EndpointId) {
        self.cm.schedule(id, &mut self.waiters);
    }
}

impl Roots {
    pub(super) fn create_endpoint(&self, info: &Info) -> Result<Fid<sys::fid_ep>> {
        // SAFETY: the lock; the call writes an endpoint that we then own.
        unsafe {
            Fid::open("fi_endpoint", |out| {
                sys::fi_endpoint(self.domain.as_ptr(), info.as_ptr(), out, ptr::null_mut())
            })
        }
    }
}
