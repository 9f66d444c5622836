//! Address vectors.

use std::ffi::{CStr, c_char, c_int, c_void};

use fabric_sys::*;

use super::fabric::DomainObject;
use super::object::{Object, Shared, header};
use super::{array, code, copy_out, info};
use crate::domain::AddressVector;
use crate::error::Error;
use crate::name::Name;

pub(super) type VectorObject = Object<fid_av, (Shared, usize)>;

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    let head = fid_av {
        fid: header(
            FI_CLASS_AV,
            context,
            table!(fi_ops { close; bind, control, ops_open, tostr, ops_set }),
        ),
        ops: table!(fi_ops_av {
            insert, insertsvc: insert_service, remove, lookup, straddr: to_text;
            insertsym, av_set, insert_auth_key, lookup_auth_key, set_user_id
        }),
    };
    // SAFETY: rules 1 and 4.
    unsafe {
        let (domain, attributes) = (DomainObject::get(domain), &mut *attributes);
        if !attributes.name.is_null() || attributes.flags & !FI_SYMMETRIC != 0 {
            return code(Err(Error::NOT_IMPLEMENTED));
        }
        if attributes.type_ == FI_AV_UNSPEC {
            attributes.type_ = FI_AV_TABLE;
        }
        let id = domain.get().vectors.insert(AddressVector::default());
        VectorObject::open(head, (domain.clone(), id), out);
    }
    0
}

unsafe extern "C" fn close(vector: *mut fid) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        let (domain, id) = VectorObject::get(vector);
        let domain = domain.get();
        if (domain.endpoints.iter()).any(|(_, endpoint)| endpoint.vector == Some(*id)) {
            return code(Err(Error::BUSY));
        }
        domain.vectors.remove(*id);
        VectorObject::close(vector)
    }
}

/// The addresses are C strings, one after another.
unsafe extern "C" fn insert(
    vector: *mut fid_av,
    mut next: *const c_void,
    count: usize,
    places: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
        return code(Err(Error::BAD_FLAGS));
    }
    let mut inserted = 0;
    for index in 0..count {
        // SAFETY: rules 1 and 4.
        unsafe {
            let (domain, id) = VectorObject::get(vector);
            let address = CStr::from_ptr(next.cast()).to_bytes_with_nul();
            next = next.add(address.len());
            let place =
                Name::from_address(address).map(|name| domain.get().insert_address(*id, name));
            inserted += c_int::from(place.is_some());
            if !places.is_null() {
                places.add(index).write(place.unwrap_or(FI_ADDR_NOTAVAIL));
            }
            if flags & FI_SYNC_ERR != 0 {
                (context.cast::<c_int>().add(index)).write(place.map_or(libc::EINVAL, |_| 0));
            }
        }
    }
    inserted
}

unsafe extern "C" fn insert_service(
    vector: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    place: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        let name = info::resolve(node, service).ok().flatten();
        let address = name.map_or(vec![0], |name| name.to_address());
        insert(vector, address.as_ptr().cast(), 1, place, flags, context)
    }
}

unsafe extern "C" fn remove(
    vector: *mut fid_av,
    places: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    // SAFETY: rules 1 and 4.
    let ((domain, id), places) = unsafe { (VectorObject::get(vector), array(places, count)) };
    // SAFETY: rule 1.
    let remove = |&place| unsafe { domain.get() }.remove_address(*id, place);
    code(
        Error::BAD_FLAGS
            .unless(flags == 0)
            .and_then(|()| places.iter().try_for_each(remove)),
    )
}

unsafe extern "C" fn lookup(
    vector: *mut fid_av,
    place: fi_addr_t,
    buffer: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        let (domain, id) = VectorObject::get(vector);
        // A buffer that is too small is no error here.
        code(
            (domain.get().vectors[*id].name(place))
                .map(|name| _ = copy_out(&name.to_address(), buffer, len)),
        )
    }
}

unsafe extern "C" fn to_text(
    _: *mut fid_av,
    address: *const c_void,
    buffer: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: rule 1.
    unsafe { *len = libc::snprintf(buffer, *len, c"%s".as_ptr(), address) as usize + 1 };
    buffer
}
