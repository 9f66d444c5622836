//! Counters: the real provider's, without a wait object.

use std::ffi::{c_int, c_void};
use std::ptr;

use fabric_sys::*;

use crate::object::{Object, forward, header, without_wait_object};

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        let parent = Object::<fid_domain>::of(domain);
        let mut attr = match without_wait_object((*attr).wait_obj) {
            Ok(wait_obj) => fi_cntr_attr { wait_obj, ..*attr },
            Err(status) => return status,
        };
        let mut real = ptr::null_mut();
        let status = fi_cntr_open(parent.lock().real, &mut attr, &mut real, context);
        if status == 0 {
            let face = fid_cntr {
                fid: header(FI_CLASS_CNTR, context, table!(fi_ops { close })),
                ops: table!(fi_ops_cntr {
                    read,
                    readerr,
                    add,
                    set
                }),
            };
            *out = Object::open(face, real, &parent.domain).0;
        }
        status
    }
}

unsafe extern "C" fn close(this: *mut fid) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe { Object::<fid_cntr>::close(this, |this, _| fi_close(this.real.cast())) }
}

unsafe extern "C" fn read(this: *mut fid_cntr) -> u64 {
    // SAFETY: rules 2 and 3.
    unsafe {
        let this = Object::<fid_cntr>::of(this);
        let mut domain = this.lock();
        // Reading a counter is progress too, or one that waits for a held write would hang.
        domain.release_writes();
        fi_cntr_read(this.real)
    }
}

forward! { fid_cntr:
    readerr(fid_cntr) -> u64 = fi_cntr_readerr;
    add(fid_cntr, value: u64) -> c_int = fi_cntr_add;
    set(fid_cntr, value: u64) -> c_int = fi_cntr_set;
}
