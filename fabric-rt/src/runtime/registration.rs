//! A registration that closes itself.

use std::sync::{Arc, Weak};

use crate::base::error::Result;
use crate::base::ids::EndpointId;
use crate::mem::{Binding, Hmem, Pool, Registrar, SlabRegistration, Span, fault_in};
use crate::runtime::Shared;

/// Registered memory. It takes the domain's lock when dropped, so it is never dropped under it.
pub(crate) struct Registration {
    shared: Weak<Shared>,
    id: usize,
    key: u64,
    binding: Binding,
    /// A peer's transfer may be under way when it is closed.
    pub(crate) is_at_risk: bool,
    is_exposed: bool,
}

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
            fault_in(span.start, span.len, writable);
        }
        let reactor = &mut *shared.lock();
        // SAFETY: passed on from the caller.
        let registered = unsafe {
            (reactor.registrations).register(&reactor.core, (span, hmem), access, endpoint)?
        };
        let is_exposed = access & !Self::AS_EITHER != 0;
        if is_exposed {
            reactor.registrations.count_exposed(&mut reactor.core, 1);
        }
        Ok(Self {
            shared: Arc::downgrade(shared),
            id: registered.id,
            key: registered.key,
            is_at_risk: is_exposed,
            is_exposed,
            binding: Binding {
                domain: shared.id,
                descriptor: registered.descriptor,
            },
        })
    }

    pub(crate) fn key(&self) -> u64 {
        self.key
    }

    pub(crate) fn binding(&self) -> Binding {
        self.binding
    }
}

impl Registrar for Arc<Shared> {
    #[inline]
    fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    fn is_slow(&self, len: usize) -> bool {
        /// Faulting in and pinning this much takes about as long as changing threads twice.
        const QUICK_LIMIT: usize = 256 * 1024;
        len > QUICK_LIMIT && self.provider.demands(fabric_sys::FI_MR_ALLOCATED)
    }

    unsafe fn register_slab(&self, span: Span) -> Result<Option<SlabRegistration>> {
        if !self.provider.registers_buffers_once() {
            return Ok(None);
        }
        // SAFETY: passed on from the caller.
        let open = unsafe { Registration::new(self, (span, None), Registration::AS_EITHER, None)? };
        Ok(Some((open.binding, Box::new(open))))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            let reactor = &mut *shared.lock();
            (reactor.registrations).deregister(&mut reactor.core, self.id, self.is_at_risk);
            if self.is_exposed {
                reactor.registrations.count_exposed(&mut reactor.core, -1);
            }
        }
    }
}
