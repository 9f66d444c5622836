//! The fabric. It has no passive endpoints, and its event queues are the real provider's.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use fabric_sys::*;

use crate::info::{c_string, text};
use crate::object::header;
use crate::profile::Profile;
use crate::real::real;
use crate::{domain, error};

#[repr(C)]
struct Fabric {
    face: fid_fabric,
    real: *mut fid_fabric,
    profile: &'static Profile,
}

/// # Safety
///
/// The arguments must be valid for `fi_fabric`.
pub(crate) unsafe fn open(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract; the names outlive the call that reads them.
    unsafe {
        let [provider, name] =
            [(*attr).prov_name, (*attr).name].map(|s| text(s).unwrap_or_default());
        let Some((profile, name)) = Profile::of_fabric(&provider, &name) else {
            return (real().fabric)(attr, out, context);
        };
        let (provider, name) = (c_string(profile.real_name), c_string(name));
        let mut attr = fi_fabric_attr {
            prov_name: provider.as_ptr().cast_mut(),
            name: name.as_ptr().cast_mut(),
            ..*attr
        };
        let mut inner = ptr::null_mut();
        let status = (real().fabric)(&mut attr, &mut inner, context);
        if status == 0 {
            let face = fid_fabric {
                fid: header(FI_CLASS_FABRIC, context, table!(fi_ops { close })),
                ops: table!(fi_ops_fabric {
                    domain,
                    eq_open,
                    trywait
                }),
                api_version: attr.api_version,
            };
            *out = Box::into_raw(Box::new(Fabric {
                face,
                real: inner,
                profile,
            }))
            .cast();
        }
        status
    }
}

unsafe extern "C" fn close(this: *mut fid) -> c_int {
    let this = this.cast::<Fabric>();
    // SAFETY: rules 2 and 3; `open` boxed it.
    unsafe {
        let status = fi_close((*this).real.cast());
        if status == 0 {
            drop(Box::from_raw(this));
        }
        status
    }
}

unsafe extern "C" fn domain(
    this: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        let this = &*this.cast::<Fabric>();
        domain::open(this.real, this.profile, info, out, context)
    }
}

unsafe extern "C" fn eq_open(
    this: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe { fi_eq_open((*this.cast::<Fabric>()).real, attr, out, context) }
}

unsafe extern "C" fn trywait(this: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: rules 1 to 3. Only event queues, which are real, reach the real provider.
    unsafe {
        let is_event_queue = |&fid: &*mut fid| (*fid).fclass == FI_CLASS_EQ as usize;
        if count > 0
            && !slice::from_raw_parts(fids, count as usize)
                .iter()
                .all(is_event_queue)
        {
            return error(FI_ENOSYS);
        }
        fi_trywait((*this.cast::<Fabric>()).real, fids, count)
    }
}
