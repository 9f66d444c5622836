//! Keeps libfabric from freeing one block that it still uses.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::Once;

thread_local! {
    static TO_KEEP: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// A block that libfabric takes to be freed, and that is freed when this is dropped.
pub(crate) struct DeferredFree(usize);

impl DeferredFree {
    /// Runs `work`, and takes over `block` if libfabric frees it meanwhile.
    pub(crate) fn during(block: *mut c_void, work: impl FnOnce()) -> Option<Self> {
        static HOOKED: Once = Once::new();
        // Only on demand, since every block of libfabric's then comes by.
        HOOKED.call_once(|| {
            _ = fabric_sys::load().map(|own| super::bind(own, &[(c"free", free as _)]))
        });
        TO_KEEP.set(block);
        work();
        (TO_KEEP.take().is_null()).then(|| Self(block.expose_provenance()))
    }
}

impl Drop for DeferredFree {
    fn drop(&mut self) {
        // SAFETY: this is the call that libfabric made.
        unsafe { libc::free(ptr::with_exposed_provenance_mut(self.0)) };
    }
}

unsafe extern "C" fn free(block: *mut c_void) {
    match TO_KEEP.get() == block {
        true => TO_KEEP.set(ptr::null_mut()),
        // SAFETY: it is called in place of `free`.
        false => unsafe { libc::free(block) },
    }
}
