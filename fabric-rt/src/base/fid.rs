//! An owned libfabric object.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};

use fabric_sys as sys;

use crate::base::error::{Error, ErrorKind, Result, check};
use crate::base::foreign::log;
use crate::base::keep_for_ever;

/// Owns an open object whose type starts with a `fid`, and closes it when dropped.
pub(crate) struct Fid<T>(NonNull<T>);

// SAFETY: libfabric objects belong to no thread; the lock serialises their use.
unsafe impl<T> Send for Fid<T> {}

impl<T> Fid<T> {
    /// Runs libfabric's constructor `call`, which writes the new object to the pointer it is given.
    ///
    /// # Safety
    ///
    /// On success, `open` must have written an open object that nothing else will close.
    pub(crate) unsafe fn open(call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(call, open(&raw mut object))?;
        NonNull::new(object)
            .map(Self)
            .ok_or_else(|| Error::new(ErrorKind::Other, format!("{call} gave no object")))
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub(crate) fn fid(&self) -> *mut sys::fid {
        self.0.as_ptr().cast()
    }

    /// Binds `other` to this object, which must then be closed first.
    pub(crate) fn bind<U>(&self, other: &Fid<U>, flags: u64) -> Result<()> {
        // SAFETY: the lock; both objects are open.
        let returned = unsafe { sys::fi_bind(self.fid(), other.fid(), flags) };
        check("fi_bind", returned)
    }

    pub(crate) fn enable(&self) -> Result<()> {
        // SAFETY: the lock.
        check("fi_enable", unsafe { sys::fi_enable(self.fid()) })
    }

    /// The descriptor of a queue that was opened with `FI_WAIT_FD`, if the provider gives it out.
    pub(crate) fn wait_fd(&self) -> Option<RawFd> {
        let mut fd: RawFd = -1;
        // SAFETY: the lock; for `FI_WAIT_FD` this command writes one `int`.
        let returned =
            unsafe { sys::fi_control(self.fid(), sys::FI_GETWAIT as c_int, (&raw mut fd).cast()) };
        (returned == 0 && fd >= 0).then_some(fd)
    }

    /// Closes the object, and says whether the provider agreed to.
    pub(crate) fn close(self) -> bool {
        ManuallyDrop::new(self).close_in_place()
    }

    fn close_in_place(&mut self) -> bool {
        // The object's sockets and files are still the parent's.
        if crate::base::fork::is_forked_child() {
            keep_for_ever(self.0);
            return true;
        }
        // SAFETY: the lock; both callers give the object up.
        let closed = check("fi_close", unsafe { sys::fi_close(self.fid()) });
        if let Err(error) = &closed {
            log!(warn, %error, object = std::any::type_name::<T>());
            keep_for_ever(self.0);
        }
        closed.is_ok()
    }
}

impl Fid<sys::fid_ep> {
    /// `V` is the type that the option takes.
    pub(crate) fn set_option<V: Copy>(&self, name: u32, value: V) -> Result<()> {
        let (level, start) = (sys::FI_OPT_ENDPOINT as c_int, (&raw const value).cast());
        // SAFETY: the lock; the value has that length.
        check("fi_setopt", unsafe {
            sys::fi_setopt(self.as_ptr(), level, name as c_int, start, size_of::<V>())
        })
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        self.close_in_place();
    }
}
