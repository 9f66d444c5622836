//! Memory regions.

use std::ffi::{c_int, c_void};
use std::ptr;

use fabric_sys::*;

use super::fabric::DomainObject;
use super::object::{Object, Shared, header};
use super::{array, code};
use crate::error::Error;
use crate::span::Span;

/// It has the key if peers may use the region.
type RegionObject = Object<fid_mr, (Shared, Option<u64>)>;

pub(super) unsafe extern "C" fn register(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 and 4.
    let register = || unsafe {
        Error::INVALID.unless(offset == 0)?;
        Error::BAD_FLAGS.unless(flags & !FI_RMA_EVENT == 0)?;
        let domain = DomainObject::get(domain);
        let exposed = (access & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0).then_some(key);
        if exposed.is_some() {
            (domain.get().regions).insert(key, Span::new(start.cast_mut().cast(), len), access)?;
        }
        let base = table!(fi_ops { close; bind, control, ops_open, tostr, ops_set });
        let (fid, mem_desc) = (header(FI_CLASS_MR, context, base), ptr::null_mut());
        RegionObject::open(
            fid_mr { fid, mem_desc, key },
            (domain.clone(), exposed),
            out,
        );
        Ok(())
    };
    code(register())
}

pub(super) unsafe extern "C" fn register_vector(
    domain: *mut fid,
    parts: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        let [part] = array(parts, count) else {
            return code(Err(Error::INVALID));
        };
        register(
            domain,
            part.iov_base,
            part.iov_len,
            access,
            offset,
            key,
            flags,
            out,
            context,
        )
    }
}

pub(super) unsafe extern "C" fn register_attributes(
    domain: *mut fid,
    attributes: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: rules 1 and 4. Each field is read alone, since older versions have a shorter structure.
    unsafe {
        if (*attributes).iface != FI_HMEM_SYSTEM || flags & FI_MR_DMABUF != 0 {
            return code(Err(Error::NOT_IMPLEMENTED));
        }
        let (parts, count) = (
            (*attributes).__bindgen_anon_1.mr_iov,
            (*attributes).iov_count,
        );
        let (access, offset) = ((*attributes).access, (*attributes).offset);
        let (key, context) = ((*attributes).requested_key, (*attributes).context);
        register_vector(
            domain, parts, count, access, offset, key, flags, out, context,
        )
    }
}

unsafe extern "C" fn close(region: *mut fid) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        if let (domain, Some(key)) = RegionObject::get(region) {
            domain.get().regions.remove(*key);
        }
        RegionObject::close(region)
    }
}
