//! `FI_CONTEXT2`: the provider owns 64 bytes at an operation's context until it has completed.

use std::array;
use std::collections::BTreeMap;
use std::ffi::c_void;

use fabric_sys::fi_context2;

use crate::object::Id;

const SIZE: usize = size_of::<fi_context2>();

/// The contexts in flight, each with its endpoint.
#[derive(Default)]
pub(crate) struct Contexts(BTreeMap<*mut c_void, Id>);

impl Contexts {
    /// # Safety
    ///
    /// A context that is not null must be an `fi_context2`, and stay valid until given back.
    pub(crate) unsafe fn take(&mut self, context: *mut c_void, endpoint: Id) {
        demand!(
            !context.is_null() && context.cast::<fi_context2>().is_aligned(),
            "FI_CONTEXT2: context {context:p} is null or misaligned"
        );
        let near = context.wrapping_byte_sub(SIZE - 1)..context.wrapping_byte_add(SIZE);
        demand!(
            self.0.range(near).next().is_none(),
            "FI_CONTEXT2: context {context:p} is already in flight, or overlaps one that is"
        );
        self.0.insert(context, endpoint);
        // SAFETY: the caller's contract.
        unsafe { context.cast::<[u8; SIZE]>().write(scribble(context)) };
    }

    /// Does nothing once the endpoint is closed: the memory may be gone, or in flight elsewhere.
    pub(crate) fn give_back(&mut self, context: *mut c_void, endpoint: Id) {
        if self.0.get(&context) == Some(&endpoint) {
            self.0.remove(&context);
            // SAFETY: it was still taken, so it is valid by the contract of `take`.
            let found = unsafe { context.cast::<[u8; SIZE]>().read() };
            demand!(
                found == scribble(context),
                "FI_CONTEXT2: context {context:p} was changed in flight"
            );
        }
    }

    pub(crate) fn give_back_all(&mut self, endpoint: Id) {
        for context in self.0.keys().copied().collect::<Vec<_>>() {
            self.give_back(context, endpoint);
        }
    }
}

/// Depends on the address, to catch one context copied over another. No byte is zero.
fn scribble(context: *mut c_void) -> [u8; SIZE] {
    let address = context.addr().to_le_bytes();
    array::from_fn(|i| address[i % address.len()].wrapping_add(i as u8) | 0x80)
}
