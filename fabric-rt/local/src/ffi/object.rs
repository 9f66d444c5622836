//! The objects that the application holds.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use fabric_sys::{fi_ops, fid};

use crate::domain::Domain;

/// libfabric's structure `F`, which starts with a `fid`, followed by what is ours.
#[repr(C)]
pub(super) struct Object<F, T> {
    pub(super) head: F,
    pub(super) state: T,
}

/// A domain, held by its own object and by each that is open in it.
#[derive(Clone)]
pub(super) struct Shared(Arc<UnsafeCell<Domain>>);

impl<F, T> Object<F, T> {
    /// Hands a new object to the application.
    ///
    /// # Safety
    ///
    /// `out` must be valid.
    pub(super) unsafe fn open(head: F, state: T, out: *mut *mut F) {
        // SAFETY: passed on from the caller.
        unsafe { out.write(Box::into_raw(Box::new(Self { head, state })).cast()) }
    }

    /// # Safety
    ///
    /// `object` must be one of these, and stay open and unchanged while the reference is used (rules 1 and 4).
    #[inline(always)]
    pub(super) unsafe fn get<'a, P>(object: *mut P) -> &'a T {
        // SAFETY: passed on from the caller.
        unsafe { &(*object.cast::<Self>()).state }
    }

    /// # Safety
    ///
    /// As for [`get`](Self::get), and no other reference may be in use.
    pub(super) unsafe fn get_mut<'a, P>(object: *mut P) -> &'a mut T {
        // SAFETY: passed on from the caller.
        unsafe { &mut (*object.cast::<Self>()).state }
    }

    /// # Safety
    ///
    /// `object` must be one of these, and never be used again.
    pub(super) unsafe fn close(object: *mut fid) -> c_int {
        // SAFETY: passed on from the caller.
        drop(unsafe { Box::from_raw(object.cast::<Self>()) });
        0
    }
}

impl Shared {
    #[allow(
        clippy::arc_with_non_send_sync,
        reason = "C moves the objects between threads"
    )]
    pub(super) fn new(domain: Domain) -> Self {
        Self(Arc::new(UnsafeCell::new(domain)))
    }

    /// # Safety
    ///
    /// It must be for one call of the application's, which makes one at a time within a domain (rule 1).
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub(super) unsafe fn get(&self) -> &mut Domain {
        // SAFETY: passed on from the caller.
        unsafe { &mut *self.0.get() }
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn is_only_holder(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

pub(super) fn header(class: u32, context: *mut c_void, ops: *mut fi_ops) -> fid {
    let fclass = class as usize;
    fid {
        fclass,
        context,
        ops,
    }
}
