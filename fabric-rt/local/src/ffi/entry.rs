//! The two ways in: as a library that stands in for libfabric, and as a provider that libfabric loads.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};

use fabric_sys::{self as sys, Library, fi_fabric_attr, fi_info, fid_fabric};

use super::{fabric, info};

/// The functions that libfabric exports, as if this were its only provider. They call nothing of libfabric.
pub fn library() -> &'static Library {
    extern "C" fn version() -> u32 {
        sys::version(sys::FI_MAJOR_VERSION, sys::FI_MINOR_VERSION)
    }
    // SAFETY: each is the function of its name.
    static LIBRARY: Library = unsafe {
        Library::built_in(
            version,
            info::get_named,
            info::free,
            info::duplicate,
            fabric::open,
            describe,
        )
    };
    &LIBRARY
}

/// The `fi_provider` that a shared library's `fi_prov_ini` returns.
pub fn provider() -> *mut c_void {
    #[repr(C)]
    struct Provider {
        version: u32,
        /// libfabric leaves the provider out if the application asks for a later one.
        fi_version: u32,
        context: [usize; 4],
        name: *const c_char,
        getinfo: unsafe extern "C" fn(
            u32,
            *const c_char,
            *const c_char,
            u64,
            *const fi_info,
            *mut *mut fi_info,
        ) -> c_int,
        fabric:
            unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
        cleanup: Option<extern "C" fn()>,
    }
    struct Static(UnsafeCell<Provider>);
    // SAFETY: only libfabric touches it, under its own lock.
    unsafe impl Sync for Static {}
    static PROVIDER: Static = Static(UnsafeCell::new(Provider {
        version: info::PROVIDER_VERSION,
        fi_version: sys::version(2, 6),
        context: [0; 4],
        name: info::NAME.as_ptr(),
        getinfo: info::get,
        fabric: fabric::open,
        cleanup: None,
    }));
    PROVIDER.0.get().cast()
}

/// `fi_strerror`, for the codes that this provider gives.
pub(super) extern "C" fn describe(code: c_int) -> *const c_char {
    let text = match code.unsigned_abs() {
        // SAFETY: the function takes any code.
        code if code < sys::FI_ERRNO_OFFSET => return unsafe { libc::strerror(code as c_int) },
        sys::FI_ETOOSMALL => c"The buffer is too small",
        sys::FI_EOPBADSTATE => c"The object is in the wrong state",
        sys::FI_EAVAIL => c"An error is waiting to be read",
        sys::FI_EBADFLAGS => c"The flags are not supported",
        sys::FI_ETRUNC => c"The message was truncated",
        sys::FI_ENOKEY => c"The key is taken",
        sys::FI_ENOAV => c"The endpoint has no address vector",
        _ => c"Unknown error",
    };
    text.as_ptr()
}

/// `fi_cq_strerror` and `fi_eq_strerror`.
pub(super) unsafe extern "C" fn describe_entry<Q>(
    _: *mut Q,
    code: c_int,
    _: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    if buffer.is_null() || len == 0 {
        return describe(code);
    }
    // SAFETY: rule 1, and the text is a C string.
    unsafe { libc::snprintf(buffer, len, c"%s".as_ptr(), describe(code)) };
    buffer
}
