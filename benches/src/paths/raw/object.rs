//! Ownership of libfabric's objects, and its error codes.

use std::ffi::{CStr, c_int};
use std::ptr;

use anyhow::{Error, Result, anyhow};
use fabric_sys::{FI_EAGAIN, fi_close, fid};

pub(super) const AGAIN: isize = -(FI_EAGAIN as isize);

/// An open object, closed on drop. `T` is one of the `fid_*` types, which all start with a `fid`.
#[derive(Debug)]
pub(super) struct Object<T>(*mut T);

impl<T> Object<T> {
    /// Takes the object that `open`, the libfabric function `call`, stores through its argument.
    pub(super) fn open(call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(call, open(&mut object))?;
        Ok(Self(object))
    }

    #[inline]
    pub(super) fn ptr(&self) -> *mut T {
        self.0
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.0.cast()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open (rule 1). If closing fails, it stays so until the exit.
        unsafe { fi_close(self.fid()) };
    }
}

pub(super) fn check(call: &str, status: c_int) -> Result<()> {
    match status {
        0.. => Ok(()),
        _ => Err(failure(call, status)),
    }
}

/// Describes an error code of either sign.
#[cold]
pub(super) fn failure(what: &str, code: c_int) -> Error {
    let library = super::info::library();
    // SAFETY: `fi_strerror` gives a terminated string for any positive code, and it is copied now.
    let reason = unsafe { CStr::from_ptr((library.fi_strerror)(code.abs())) };
    anyhow!("{what} failed: {}", reason.to_string_lossy())
}
