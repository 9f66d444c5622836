//! Gives one object an edited copy of an operation table, with state of ours beside it.

use std::ffi::c_int;
use std::ptr;

use fabric_sys as sys;

/// More than any table has in the versions that are hooked, some of which are newer than our bindings.
const MAX_WORDS: usize = 32;

#[repr(C)]
pub(super) struct Hook<Table, State> {
    /// First, so that the object's pointer to its table is one to the hook.
    copy: [usize; MAX_WORDS],
    original: *mut Table,
    pub(super) state: State,
}

impl<Table, State> Hook<Table, State> {
    /// Entries beyond the original's end are null for `edit`.
    ///
    /// # Safety
    ///
    /// `slot` is an open object's pointer to a table that begins with its size and has only functions
    /// besides. The hook is removed before the object closes.
    pub(super) unsafe fn install(
        slot: *mut *mut Table,
        state: State,
        edit: impl FnOnce(&mut Table),
    ) {
        let mut copy = [0; MAX_WORDS];
        const { assert!(size_of::<Table>() <= size_of::<[usize; MAX_WORDS]>()) };
        // SAFETY: the caller's promise; the copy has room, and zeros are valid in a table.
        unsafe {
            let original = *slot;
            let size = original.cast::<usize>().read().min(size_of_val(&copy));
            ptr::copy_nonoverlapping(original.cast::<u8>(), copy.as_mut_ptr().cast(), size);
            edit(&mut *copy.as_mut_ptr().cast());
            let hook = Self {
                copy,
                original,
                state,
            };
            *slot = Box::into_raw(Box::new(hook)).cast();
        }
    }

    /// # Safety
    ///
    /// `table` is that of a hook of this type, which stays for `'a`.
    pub(super) unsafe fn of<'a>(table: *mut Table) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*table.cast() }
    }

    /// Gives the object its own table back.
    ///
    /// # Safety
    ///
    /// `slot` holds a hook of this type, to which no reference is left.
    pub(super) unsafe fn remove(slot: *mut *mut Table) -> State {
        // SAFETY: the caller's promise; it came from a box.
        unsafe {
            let hook = Box::from_raw((*slot).cast::<Self>());
            *slot = hook.original;
            hook.state
        }
    }

    pub(super) fn original(&self) -> &Table {
        // SAFETY: a table lasts as long as its object, which outlives the hook.
        unsafe { &*self.original }
    }
}

/// Has `clean_up` run when `object` is about to close.
///
/// # Safety
///
/// `object` is open and begins with a `fid`, which has no hook.
pub(super) unsafe fn before_close<T>(object: *mut T, clean_up: fn(*mut T)) {
    unsafe extern "C" fn close<T>(fid: *mut sys::fid) -> c_int {
        // SAFETY: it is installed only below, in a hook of this type.
        unsafe {
            Hook::<_, fn(*mut T)>::remove(&raw mut (*fid).ops)(fid.cast());
            sys::fi_close(fid)
        }
    }
    // SAFETY: the caller's promise, and `close` removes the hook.
    unsafe {
        let slot = &raw mut (*object.cast::<sys::fid>()).ops;
        Hook::install(slot, clean_up, |table| table.close = Some(close::<T>));
    }
}
