//! Loads libfabric, and changes what holds for the whole process.

mod cache;
mod log;

use std::ffi::CStr;
use std::ptr;
use std::sync::Once;

use fabric_sys::{self as sys, Library};

pub(crate) use self::cache::without_registration_cache;
pub(crate) use self::log::mute_log;
use super::quirks::early_variables;
use crate::base::error::{Error, ErrorKind, Result};

/// The library that has this provider, or else libfabric. The first call for libfabric blocks.
pub(crate) fn of(provider: Option<&str>) -> Result<&'static Library> {
    static PREPARED: Once = Once::new();
    crate::base::fork::check()?;
    if provider == Some(fabric_local::NAME) {
        return Ok(fabric_local::library());
    }
    super::workarounds::layout::is_enabled()?;
    let library =
        sys::load().map_err(|error| Error::new(ErrorKind::NoLibrary, error.to_string()))?;
    PREPARED.call_once(|| {
        crate::provider::workarounds::interpose::install(library);
        log::route_to_tracing(library);
        early_variables(library.version()).for_each(sys::set_default_variable);
    });
    Ok(library)
}

/// Gives `object` to the library's `service`, as `fi_import` does, and says whether it was taken.
///
/// # Safety
///
/// `T` must be the structure that the service takes.
unsafe fn import<T>(library: &Library, service: &CStr, object: T) -> bool {
    let Some(fi_open) = library.fi_open else {
        return false;
    };
    let object = Box::into_raw(Box::new(object));
    let (version, none, mut opened) = (library.api_version(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the calls are as `fi_provider(3)` describes, and an object that was taken is never freed.
    unsafe {
        let mut is_taken = false;
        if fi_open(version, service.as_ptr(), none, 0, 0, &raw mut opened, none) == 0 {
            is_taken = sys::fi_bind(opened, object.cast(), 0) == 0;
            sys::fi_close(opened);
        }
        match is_taken {
            true => crate::base::keep_for_ever(object),
            false => drop(Box::from_raw(object)),
        }
        is_taken
    }
}
