//! Opens the real library.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::{env, mem, ptr};

use fabric_sys::*;

/// The real library's exported functions.
pub(crate) struct Real {
    pub(crate) version: unsafe extern "C" fn() -> u32,
    pub(crate) getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int,
    pub(crate) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(crate) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(crate) fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub(crate) strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

pub(crate) fn real() -> &'static Real {
    static REAL: OnceLock<Real> = OnceLock::new();
    // Debian's build would otherwise turn our aborts into exit status 1.
    REAL.get_or_init(|| preserving_signal_handlers(open))
}

fn open() -> Real {
    let file = env::var_os("FABRIC_LAYER_REAL")
        .filter(|file| !file.is_empty())
        .unwrap_or_else(|| "libfabric.so.1".into());
    let file = CString::new(file.into_vec()).expect("variables hold no NUL");
    // SAFETY: the file is libfabric, the field types are its prototypes, and it is never closed.
    unsafe {
        // The real library calls its own exports through the global scope, so ours must not be
        // there. RTLD_DEEPBIND would lift that limit, but AddressSanitizer refuses it.
        let global = libc::dlopen(ptr::null(), libc::RTLD_NOW);
        assert!(
            libc::dlsym(global, c"fi_getinfo".as_ptr()).is_null(),
            "load the layer with RTLD_LOCAL, in a program that does not link libfabric"
        );
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        assert!(!library.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        Real {
            version: function(library, c"fi_version"),
            getinfo: function(library, c"fi_getinfo"),
            freeinfo: function(library, c"fi_freeinfo"),
            dupinfo: function(library, c"fi_dupinfo"),
            fabric: function(library, c"fi_fabric"),
            strerror: function(library, c"fi_strerror"),
        }
    }
}

/// # Safety
///
/// `library` must be open, and `F` the type of a pointer to the named function.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> F {
    // SAFETY: the caller's contract.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        assert!(!address.is_null(), "the real library lacks {name:?}");
        mem::transmute_copy(&address)
    }
}
