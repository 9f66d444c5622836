//! The wrapper that stands for a real object before the application.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use fabric_sys::*;

use crate::domain::Domain;
use crate::error;

/// Names an object. It is never reused, so a stale name finds nothing.
pub(crate) type Id = usize;

/// A domain, or an object in one. `F` is the `fid_*` type.
#[repr(C)]
pub(crate) struct Object<F> {
    pub(crate) face: F,
    pub(crate) real: *mut F,
    pub(crate) id: Id,
    pub(crate) domain: Arc<Mutex<Domain>>,
}

impl<F> Object<F> {
    /// Makes an object that lives until [`Self::close`].
    pub(crate) fn open(face: F, real: *mut F, domain: &Arc<Mutex<Domain>>) -> (*mut F, Id) {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let (id, domain) = (NEXT.fetch_add(1, Ordering::Relaxed), domain.clone());
        (
            Box::into_raw(Box::new(Self {
                face,
                real,
                id,
                domain,
            }))
            .cast(),
            id,
        )
    }

    /// # Safety
    ///
    /// `face` must come from [`Self::open`], and stay open for `'a`.
    pub(crate) unsafe fn of<'a, T>(face: *mut T) -> &'a Self {
        // SAFETY: the caller's contract, and the face is the first field.
        unsafe { &*face.cast() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Domain> {
        self.domain.lock().expect("a panic in an entry aborts")
    }

    /// Runs `close` under the domain's lock, and frees the object if that returns 0.
    ///
    /// # Safety
    ///
    /// `face` must come from [`Self::open`], and nothing else may be using it.
    pub(crate) unsafe fn close(
        face: *mut fid,
        close: impl FnOnce(&Self, &mut Domain) -> c_int,
    ) -> c_int {
        // SAFETY: the caller's contract. The lock is released before the object is freed.
        unsafe {
            let this = Self::of(face);
            let status = close(this, &mut this.lock());
            if status == 0 {
                drop(Box::from_raw(face.cast::<Self>()));
            }
            status
        }
    }
}

/// The start of every face.
pub(crate) fn header(class: u32, context: *mut c_void, ops: *mut fi_ops) -> fid {
    fid {
        fclass: class as usize,
        context,
        ops,
    }
}

/// The wait object to ask of the real provider, or the error for one that the profiles lack.
pub(crate) fn without_wait_object(wanted: fi_wait_obj) -> Result<fi_wait_obj, c_int> {
    match wanted {
        FI_WAIT_NONE | FI_WAIT_UNSPEC => Ok(FI_WAIT_NONE),
        _ => Err(error(FI_ENOSYS)),
    }
}

/// Defines table entries that only pass the call on to the real object.
macro_rules! forward {
    ($Face:ty: $(
        $entry:ident($First:ty $(, $arg:ident: $Arg:ty)*) -> $Ret:ty = $call:ident;
    )*) => {$(
        unsafe extern "C" fn $entry(this: *mut $First $(, $arg: $Arg)*) -> $Ret {
            // SAFETY: rules 1 to 3.
            unsafe {
                let this = Object::<$Face>::of(this);
                let _turn = this.lock();
                $call(this.real $(, $arg)*)
            }
        }
    )*};
}
pub(crate) use forward;
