//! Fabrics and domains.

use std::ffi::{c_int, c_void};

use fabric_sys::*;

use super::object::{Object, Shared, header};
use super::{addresses, atomics, code, counter, endpoint, events, info, queue, region, wait};
use crate::domain::Domain;
use crate::error::Error;

type FabricObject = Object<fid_fabric, ()>;
pub(super) type DomainObject = Object<fid_domain, Shared>;

pub(super) unsafe extern "C" fn open(
    attributes: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    unsafe extern "C" fn close(fabric: *mut fid) -> c_int {
        // SAFETY: rule 4.
        unsafe { FabricObject::close(fabric) }
    }
    let base = table!(fi_ops { close; bind, control, ops_open, tostr, ops_set });
    let ops = table!(fi_ops_fabric {
        domain: open_domain, eq_open: events::open, trywait: wait::try_wait;
        passive_ep, wait_open, domain2
    });
    // SAFETY: rule 1.
    unsafe {
        if !info::is_our_name((*attributes).name) {
            return -libc::ENODATA;
        }
        let (fid, api_version) = (
            header(FI_CLASS_FABRIC, context, base),
            (*attributes).api_version,
        );
        FabricObject::open(
            fid_fabric {
                fid,
                ops,
                api_version,
            },
            (),
            out,
        );
    }
    0
}

pub(super) fn domain_table() -> *mut fi_ops {
    table!(fi_ops { close: close_domain; bind, control, ops_open, tostr, ops_set })
}

unsafe extern "C" fn open_domain(
    _: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    let head = fid_domain {
        fid: header(FI_CLASS_DOMAIN, context, domain_table()),
        ops: table!(fi_ops_domain {
            av_open: addresses::open, cq_open: queue::open, endpoint: endpoint::open, cntr_open: counter::open,
            query_atomic: atomics::query;
            scalable_ep, poll_open, stx_ctx, srx_ctx, query_collective, endpoint2
        }),
        mr: table!(fi_ops_mr {
            reg: region::register,
            regv: region::register_vector,
            regattr: region::register_attributes
        }),
    };
    // SAFETY: rule 1.
    unsafe {
        let attributes = (*info).domain_attr;
        if !attributes.is_null() && !info::is_our_name((*attributes).name) {
            return code(Err(Error::INVALID));
        }
        code(Domain::new().map(|domain| DomainObject::open(head, Shared::new(domain), out)))
    }
}

unsafe extern "C" fn close_domain(domain: *mut fid) -> c_int {
    // SAFETY: rule 4.
    unsafe {
        match DomainObject::get(domain).is_only_holder() {
            true => DomainObject::close(domain),
            false => code(Err(Error::BUSY)),
        }
    }
}
