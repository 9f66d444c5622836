//! The domain's open memory regions, and the quarantine of those that were exposed.

use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::ptr;
use std::time::Duration;

use fabric_sys as sys;
use slab::Slab;

use super::Core;
use super::waiters::{Timeout, Timer};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fid::Fid;
use crate::base::ids::EndpointId;
use crate::mem::{Backing, Hmem, Span};

/// How often a dropped region that a peer is using is checked for being free.
const QUARANTINE_PERIOD: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(crate) struct Registrations {
    /// `None` where the region had to be closed before its owner let go.
    open: Slab<Option<Open>>,
    /// Our keys are a keyed hash of a count, so that an old or guessed one opens nothing.
    secret: RandomState,
    count: u64,
    any_bound: bool,
    /// The number of them that peers may use.
    exposed: usize,
    timer: Timer,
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

    pub(crate) fn has_exposed(&self) -> bool {
        self.exposed > 0
    }

    /// Counts a registration that peers may use, or its end.
    pub(crate) fn count_exposed(&mut self, core: &mut Core, change: isize) {
        self.exposed = self.exposed.saturating_add_signed(change);
        core.waiters.activity.dismiss_watcher();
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

    /// `endpoint` matters only where the provider ties regions to endpoints.
    ///
    /// # Safety
    ///
    /// The span must stay mapped until it is deregistered, and for remote access as rule 2 says.
    pub(crate) unsafe fn register(
        &mut self,
        core: &Core,
        (span, hmem): (Span, Option<&Hmem>),
        access: u64,
        endpoint: Option<EndpointId>,
    ) -> Result<Registered> {
        let domain = core.roots()?.domain.as_ptr();
        if access & (sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE) != 0 {
            core.quarantine.admit_exposure()?;
        }
        let bound_to = match (core.provider.demands(sys::FI_MR_ENDPOINT), endpoint) {
            (false, _) => None,
            (true, Some(endpoint)) => Some(endpoint),
            (true, None) => {
                let cause =
                    "this provider ties a region to one endpoint, so make it from that endpoint";
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
        };

        let flags = core.provider.quirks.registration_flags;
        let mut attempt = || {
            let key = self.next_key(core.provider.key_size);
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
            region.bind(core.cm[id].fid()?, 0)?;
            region.enable()?;
            self.any_bound = true;
        }
        // SAFETY: the lock; these fields are how `fi_mr_key` and `fi_mr_desc` are defined.
        let (key, descriptor) = unsafe { ((*region.as_ptr()).key, (*region.as_ptr()).mem_desc) };
        let id = self.open.insert(Some(Open {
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
    pub(crate) fn deregister(&mut self, core: &mut Core, id: usize, is_at_risk: bool) {
        if let Some(Open { region, .. }) = self.open.remove(id).filter(|_| is_at_risk)
            && let Some(_owner) = core.workarounds.close_exposed(region)
        {
            self.quarantine(core, Backing::Foreign { len: 0, _owner });
        }
    }

    /// Keeps memory that was exposed until the endpoints that are open now have closed (rule 2).
    pub(crate) fn quarantine(&mut self, core: &mut Core, backing: Backing) {
        core.quarantine.keep(backing, core.cm.open_serials().end);
        self.release_quarantined(core);
    }

    /// Keeps memory that was exposed under `key` for as long as a peer is using it (rule 2). It gives the
    /// memory back if that cannot be told.
    pub(crate) fn quarantine_while_in_use(
        &mut self,
        core: &mut Core,
        key: u64,
        backing: Backing,
    ) -> Option<Backing> {
        if !core.workarounds.follows_keys() {
            return Some(backing);
        }
        (core.quarantine).keep_in_use(key, backing, core.cm.open_serials().end);
        self.release_quarantined(core);
        None
    }

    pub(super) fn release_quarantined(&mut self, core: &mut Core) {
        let may_use = |key| core.workarounds.may_use(key);
        let released = (core.quarantine).release(core.cm.open_serials().start, may_use);
        if !released.is_empty() {
            core.waiters.discard(Box::new(released));
        }
        if core.quarantine.has_in_use() && core.workarounds.follows_keys() {
            (core.waiters).set_timer(&mut self.timer, QUARANTINE_PERIOD, Timeout::Quarantine);
        }
    }
}
