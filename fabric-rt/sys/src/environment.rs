//! Gives libfabric a setting that it takes only from the environment.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

unsafe extern "C" {
    /// A plain pointer to C, which has the same layout.
    static environ: AtomicPtr<*const c_char>;
}

/// Adds `entry`, which is `NAME=value`, to the environment unless that name is there.
///
/// `setenv` may free the array that another thread's `getenv` is walking. This publishes a longer copy
/// with one store and frees neither, so a reader sees one or the other whole.
pub fn set_default_variable(entry: &'static CStr) {
    static ARRAYS: Mutex<Vec<Vec<AtomicPtr<c_char>>>> = Mutex::new(Vec::new());
    let mut arrays = ARRAYS.lock().unwrap_or_else(PoisonError::into_inner);
    let mut parts = entry.to_bytes().split_inclusive(|&byte| byte == b'=');
    let name = parts.next().unwrap_or_default();

    let mut entries = Vec::new();
    // SAFETY: the array is null or ends in null, and its entries are C strings. Whoever changes the
    // environment by other means promises that no thread reads it meanwhile, as libfabric does anyway.
    unsafe {
        let mut next = environ.load(Ordering::Acquire);
        while !next.is_null() && !(*next).is_null() {
            if CStr::from_ptr(*next).to_bytes().starts_with(name) {
                return;
            }
            entries.push((*next).cast_mut());
            next = next.add(1);
        }
    }
    entries.extend([entry.as_ptr().cast_mut(), ptr::null_mut()]);
    // Atomics, because `unsetenv` writes to the array.
    let array: Vec<_> = entries.into_iter().map(AtomicPtr::new).collect();
    // SAFETY: the array ends in null, and is never freed.
    unsafe { environ.store(array.as_ptr().cast_mut().cast(), Ordering::Release) };
    arrays.push(array);
}

#[cfg(test)]
mod tests {
    use std::env;

    use super::*;

    #[test]
    fn a_default_is_added_once_and_the_rest_stays() {
        let before: Vec<_> = env::vars_os().collect();
        set_default_variable(c"FABRIC_SYS_TEST_LONGER=0");
        set_default_variable(c"FABRIC_SYS_TEST=1");
        set_default_variable(c"FABRIC_SYS_TEST=2");
        assert_eq!(env::var("FABRIC_SYS_TEST").as_deref(), Ok("1"));
        let after: Vec<_> = env::vars_os().collect();
        assert_eq!(after[..after.len() - 2], before);
    }
}
