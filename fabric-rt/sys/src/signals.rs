//! Keeps libfabric and the libraries it links from taking over the program's signals.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, PoisonError};

/// The signals that the PSM libraries and the shm provider install handlers for.
const SIGNALS: [c_int; 6] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGABRT,
];

/// Runs `call`, then puts back the signal handlers that a shared library replaced meanwhile.
///
/// A handler that the program itself installs on another thread during the call stays.
pub fn preserving_signal_handlers<T>(call: impl FnOnce() -> T) -> T {
    // A second caller must not take a handler that the first is about to remove for the program's.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);

    let before = SIGNALS.map(action_for);
    let result = call();
    let program = object_holding(action_for as *const c_void);
    for (signal, before) in SIGNALS.into_iter().zip(before) {
        let handler = action_for(signal).sa_sigaction;
        let owner = object_holding(handler as *const c_void);
        if handler != before.sa_sigaction && owner.is_some() && owner != program {
            // SAFETY: `before` is what the kernel reported for this signal.
            unsafe { libc::sigaction(signal, &before, ptr::null_mut()) };
        }
    }
    result
}

fn action_for(signal: c_int) -> libc::sigaction {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: a null new action only queries, and all zeros is a valid `sigaction` anyway.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init()
    }
}

/// The load address of the executable or shared library that holds `code`.
fn object_holding(code: *const c_void) -> Option<usize> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` accepts any address, and all zeros is a valid `Dl_info`.
    let (found, info) = unsafe { (libc::dladdr(code, info.as_mut_ptr()), info.assume_init()) };
    (found != 0).then_some(info.dli_fbase as usize)
}
