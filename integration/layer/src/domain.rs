//! The domain, which keeps the records of every object in it behind one lock.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use fabric_sys::*;

use crate::context::Contexts;
use crate::endpoint::Endpoint;
use crate::flight::Flights;
use crate::info::Info;
use crate::object::{Id, Object, forward, header};
use crate::profile::Profile;
use crate::queue::Queue;
use crate::region::Region;
use crate::{address, counter, endpoint, error, queue, region};

pub(crate) struct Domain {
    pub(crate) profile: &'static Profile,
    pub(crate) real: *mut fid_domain,
    pub(crate) api_version: u32,
    pub(crate) has_hmem: bool,
    pub(crate) endpoints: HashMap<Id, Endpoint>,
    pub(crate) queues: BTreeMap<Id, Queue>,
    /// By descriptor, which is the region's id.
    pub(crate) regions: HashMap<Id, Region>,
    pub(crate) registrations: u64,
    pub(crate) contexts: Contexts,
    pub(crate) flights: Flights,
}

// SAFETY: libfabric ties neither its objects nor the application's memory to a thread.
unsafe impl Send for Domain {}

/// # Safety
///
/// `fabric` must be the profile's real fabric, and the rest valid for `fi_domain`.
pub(crate) unsafe fn open(
    fabric: *mut fid_fabric,
    profile: &'static Profile,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let mut info = Info::copy(info);
        demand!(
            info.accepts(profile),
            "fi_domain with an fi_info that {} did not offer",
            profile.name
        );
        if !info.is_authorized() {
            return error(FI_EINVAL);
        }
        let has_hmem = info.parts().info.caps & FI_HMEM != 0;
        info.reveal(profile);
        let mut real = ptr::null_mut();
        let status = fi_domain(fabric, info.parts().info, &mut real, context);
        if status == 0 {
            let domain = Domain {
                profile,
                real,
                api_version: (*fabric).api_version,
                has_hmem,
                endpoints: HashMap::new(),
                queues: BTreeMap::new(),
                regions: HashMap::new(),
                registrations: 0,
                contexts: Contexts::default(),
                flights: Flights::default(),
            };
            let face = fid_domain {
                fid: header(FI_CLASS_DOMAIN, context, table!(fi_ops { close, bind })),
                ops: table!(fi_ops_domain {
                    av_open: address::open,
                    cq_open: queue::open,
                    cntr_open: counter::open,
                    endpoint: endpoint::open,
                    query_atomic,
                }),
                mr: table!(fi_ops_mr {
                    reg: region::reg,
                    regattr: region::regattr
                }),
            };
            *out = Object::open(face, real, &Arc::new(Mutex::new(domain))).0;
        }
        status
    }
}

unsafe extern "C" fn close(this: *mut fid) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        Object::<fid_domain>::close(this, |this, domain| {
            // The real provider does not know of regions that are only local.
            if domain.regions.is_empty() {
                fi_close(this.real.cast())
            } else {
                error(FI_EBUSY)
            }
        })
    }
}

unsafe extern "C" fn bind(this: *mut fid, events: *mut fid, flags: u64) -> c_int {
    // SAFETY: rules 1 to 3. Only an event queue binds to a domain, and those are real.
    unsafe { fi_bind(Object::<fid_domain>::of(this).real.cast(), events, flags) }
}

forward! { fid_domain:
    query_atomic(
        fid_domain, datatype: fi_datatype, op: fi_op, attr: *mut fi_atomic_attr, flags: u64
    ) -> c_int = fi_query_atomic;
}
