//! Stands between libfabric and the C library, for what libfabric has no call or setting for.
//!
//! libfabric opens its descriptors without close-on-exec, and its tcp provider tells nobody what happens on
//! its sockets. So its imports of a few functions are bound to ours, which pass each call on. The rest of
//! the program is not affected, and other users of the same libfabric only get close-on-exec.

mod cloexec;
mod free;
mod imports;
mod sockets;

use std::ffi::{CStr, c_void};
use std::sync::{Mutex, PoisonError};

use fabric_sys::Library;

pub(crate) use self::free::DeferredFree;

/// The name of an import, and the function that takes its place.
type Hook = (&'static CStr, *const c_void);

/// Binds the imports of libfabric and of the providers that it has loaded so far. It says whether every
/// call on their sockets now comes to us.
pub(crate) fn install(library: &Library) -> bool {
    bind(
        library,
        &[&cloexec::hooks()[..], &sockets::hooks()].concat(),
    )
}

fn bind(library: &Library, hooks: &[Hook]) -> bool {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _installing = INSTALLING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut sees_all = true;
    imports::visit(library, |import| {
        let hook = hooks.iter().find(|(name, _)| *name == import.name);
        sees_all &= match hook {
            // SAFETY: each hook has the signature and the effect of the function that it is named after.
            Some(&(_, function)) => unsafe { import.bind_to(function) },
            None => !sockets::UNSEEN.contains(&import.name),
        };
    });
    sees_all
}
