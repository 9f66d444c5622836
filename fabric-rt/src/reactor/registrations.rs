//! The domain's open memory regions.

use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::ptr;

use fabric_sys as sys;
use slab::Slab;

use super::{EndpointId, Reactor};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fid::Fid;
use crate::mem::{Backing, Hmem, Span};

#[derive(Default)]
pub(super) struct Registrations {
    /// `None` where the region had to be closed before its owner let go.
    open: Slab<Option<Open>>,
    /// Our keys are a keyed hash of a count, so that an old or guessed one opens nothing.
    secret: RandomState,
    count: u64,
    any_bound: bool,
}

struct Open {
    region: Fid<sys::fid_mr>,
    bound_to: Option<EndpointId>,
    len: usize,
}

pub(crate) struct Registered {
    pub(crate) id: usize,
    pub(crate) key: u64,
    pub(crate) descriptor: *mut c_void,
}

impl Registrations {
    /// An endpoint cannot be closed while a region is bound to it.
    pub(super) fn close_bound_to(&mut self, endpoint: EndpointId) {
        if self.any_bound {
            for (_, entry) in &mut self.open {
                entry.take_if(|open| open.bound_to == Some(endpoint));
            }
        }
    }

    pub(super) fn close_all(&mut self) {
        self.open.iter_mut().for_each(|(_, entry)| *entry = None);
    }

    pub(super) fn bytes(&self) -> usize {
        let open = self.open.iter().filter_map(|(_, entry)| entry.as_ref());
        open.map(|open| open.len).sum()
    }

    fn next_key(&mut self, size: usize) -> u64 {
        self.count += 1;
        // The top bit stays clear, since all ones means that there is no key.
        self.secret.hash_one(self.count) >> (65 - 8 * size.clamp(1, 8))
    }
}

impl Reactor {
    /// `endpoint` matters only where the provider ties regions to endpoints.
    ///
    /// # Safety
    ///
    /// The span must stay mapped until it is deregistered, and for remote access as rule 2 says.
    pub(crate) unsafe fn register(
        &mut self,
        (span, hmem): (Span, Option<&Hmem>),
        access: u64,
        endpoint: Option<EndpointId>,
    ) -> Result<Registered> {
        let domain = self.roots()?.domain.as_ptr();
        if access & (sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE) != 0 {
            self.held_back.admit_exposure()?;
        }
        let bound_to = match (self.provider.demands(sys::FI_MR_ENDPOINT), endpoint) {
            (false, _) => None,
            (true, Some(endpoint)) => Some(endpoint),
            (true, None) => {
                let cause =
                    "this provider ties a region to one endpoint, so make it from that endpoint";
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
        };

        let flags = self.provider.quirks.registration_flags;
        let mut attempt = || {
            let key = self.registrations.next_key(self.provider.key_size);
            let (start, none) = (span.start.cast_const().cast(), ptr::null_mut());
            // SAFETY: the lock, and the caller's promise; the call writes a region that we then own.
            unsafe {
                Fid::open("fi_mr_reg", |out| match hmem {
                    Some(hmem) => hmem.register(domain, span, (access, key, flags), out),
                    None => {
                        sys::fi_mr_reg(domain, start, span.len, access, 0, key, flags, out, none)
                    }
                })
            }
        };
        // A short key can be taken already.
        let key_is_taken = |error: &Error| error.code() == Some(sys::FI_ENOKEY as i32);
        let region = attempt()
            .or_else(|error| {
                if key_is_taken(&error) {
                    attempt()
                } else {
                    Err(error)
                }
            })
            .map_err(|error| match error.kind() {
                ErrorKind::Exhausted => {
                    error.with_hint("the limit on locked memory (ulimit -l) may be too low")
                }
                _ if error.code() == Some(libc::EFAULT) => error.with_hint(
                    "the device cannot pin these pages; if they map a file, try a private mapping",
                ),
                _ => error,
            })?;

        if let Some(id) = bound_to {
            let endpoint = &self.endpoints[id.0];
            region.bind(
                endpoint
                    .fid
                    .as_ref()
                    .ok_or_else(|| endpoint.reason_for_end())?,
                0,
            )?;
            region.enable()?;
            self.registrations.any_bound = true;
        }
        // SAFETY: the lock; these fields are how `fi_mr_key` and `fi_mr_desc` are defined.
        let (key, descriptor) = unsafe { ((*region.as_ptr()).key, (*region.as_ptr()).mem_desc) };
        let id = self.registrations.open.insert(Some(Open {
            region,
            bound_to,
            len: span.len,
        }));
        Ok(Registered {
            id,
            key,
            descriptor,
        })
    }

    /// `is_at_risk` says that a peer's transfer may be under way.
    pub(crate) fn deregister(&mut self, id: usize, is_at_risk: bool) {
        if let Some(Open { region, .. }) = self.registrations.open.remove(id)
            && is_at_risk
            && self.provider.quirks.follows_closed_regions
        {
            let _owner = Box::new(crate::provider::workarounds::shm::close_region(region));
            self.hold_back(Backing::Foreign { len: 0, _owner });
        }
    }
}
