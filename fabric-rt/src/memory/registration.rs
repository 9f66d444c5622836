//! A registration that closes itself.

use std::ffi::c_void;
use std::sync::{Arc, Weak};

use super::{Hmem, Span, mapping};
use crate::discovery::Provider;
use crate::domain::Shared;
use crate::error::Result;
use crate::reactor::EndpointId;

/// Registered memory. It takes the domain's lock when dropped, so it is never dropped under it.
pub(crate) struct Registration {
    shared: Weak<Shared>,
    id: usize,
    key: u64,
    binding: Binding,
    /// A peer's transfer may be under way when it is closed.
    pub(super) is_at_risk: bool,
}

/// A descriptor, with the domain for which it is good.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding {
    pub(crate) domain: u64,
    pub(crate) descriptor: *mut c_void,
}

// SAFETY: a descriptor is an opaque token that only the provider follows, under the lock.
unsafe impl Send for Binding {}
// SAFETY: as above.
unsafe impl Sync for Binding {}

impl Registration {
    /// The access that lets memory be the source of a transfer.
    pub(crate) const AS_SOURCE: u64 = fabric_sys::FI_SEND | fabric_sys::FI_WRITE;
    /// The access that lets memory be the source or the target of a transfer.
    pub(crate) const AS_EITHER: u64 = Self::AS_SOURCE | fabric_sys::FI_RECV | fabric_sys::FI_READ;

    /// # Safety
    ///
    /// The span must stay mapped until this value is dropped, and for remote access as rule 2 says.
    pub(crate) unsafe fn new(
        shared: &Arc<Shared>,
        (span, hmem): (Span, Option<&Hmem>),
        access: u64,
        endpoint: Option<EndpointId>,
    ) -> Result<Self> {
        if shared.provider.demands(fabric_sys::FI_MR_ALLOCATED) && hmem.is_none() {
            let writable = access & (fabric_sys::FI_RECV | fabric_sys::FI_REMOTE_WRITE) != 0;
            mapping::fault_in(span.start, span.len, writable);
        }
        // SAFETY: passed on from the caller.
        let registered = unsafe { shared.lock().register((span, hmem), access, endpoint)? };
        Ok(Self {
            shared: Arc::downgrade(shared),
            id: registered.id,
            key: registered.key,
            is_at_risk: access & !Self::AS_EITHER != 0,
            binding: Binding {
                domain: shared.id,
                descriptor: registered.descriptor,
            },
        })
    }

    /// Runs `work`, which registers `len` bytes, on another thread if that would stall this one.
    pub(super) async fn off_thread_if_slow<T: Send + 'static>(
        provider: &Provider,
        len: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        /// Faulting in and pinning this much takes about as long as changing threads twice.
        const QUICK_LIMIT: usize = 256 * 1024;
        match len > QUICK_LIMIT && provider.demands(fabric_sys::FI_MR_ALLOCATED) {
            true => crate::fork::unblock(work).await?,
            false => work(),
        }
    }

    pub(crate) fn key(&self) -> u64 {
        self.key
    }

    pub(crate) fn binding(&self) -> Binding {
        self.binding
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            shared.lock().deregister(self.id, self.is_at_risk);
        }
    }
}
