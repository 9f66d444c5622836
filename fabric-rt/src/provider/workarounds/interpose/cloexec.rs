//! Has libfabric open its descriptors with close-on-exec.
//!
//! Setting the flag afterwards would miss a program that another thread starts in between.
//!
//! # Safety
//!
//! Each function is called in place of the C function of its name, and passes its arguments on.

use std::ffi::{CStr, c_char, c_int, c_uint};

use super::Hook;

pub(super) fn hooks() -> [Hook; 10] {
    [
        (c"epoll_create", epoll_create as _),
        (c"epoll_create1", epoll_create as _),
        (c"eventfd", eventfd as _),
        (c"fopen", fopen as _),
        (c"fopen64", fopen as _),
        (c"open", open as _),
        (c"open64", open as _),
        (c"pipe", pipe as _),
        (c"pipe2", pipe2 as _),
        (c"socketpair", socketpair as _),
    ]
}

/// The argument is a size that the kernel ignores, or flags of which this is the only one.
extern "C" fn epoll_create(_: c_int) -> c_int {
    // SAFETY: the call has no conditions.
    unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) }
}

extern "C" fn eventfd(count: c_uint, flags: c_int) -> c_int {
    // SAFETY: the call has no conditions.
    unsafe { libc::eventfd(count, flags | libc::EFD_CLOEXEC) }
}

unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    // SAFETY: the module's rule, and the longer mode ends in a NUL too.
    unsafe {
        let mode = [CStr::from_ptr(mode).to_bytes(), b"e\0"].concat();
        libc::fopen(path, mode.as_ptr().cast())
    }
}

/// On Linux a variadic `mode` is passed as any argument is, and is ignored unless the flags call for it.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the module's rule.
    unsafe { libc::open(path, flags | libc::O_CLOEXEC, mode) }
}

unsafe extern "C" fn pipe(ends: *mut c_int) -> c_int {
    // SAFETY: the module's rule.
    unsafe { pipe2(ends, 0) }
}

unsafe extern "C" fn pipe2(ends: *mut c_int, flags: c_int) -> c_int {
    // SAFETY: the module's rule.
    unsafe { libc::pipe2(ends, flags | libc::O_CLOEXEC) }
}

unsafe extern "C" fn socketpair(
    family: c_int,
    kind: c_int,
    protocol: c_int,
    ends: *mut c_int,
) -> c_int {
    // SAFETY: the module's rule.
    unsafe { libc::socketpair(family, kind | libc::SOCK_CLOEXEC, protocol, ends) }
}
