//! Passes on libfabric's calls on sockets, and reports those of our own domains to [`Sockets`].
//!
//! # Safety
//!
//! Each function is called in place of the C function of its name, and passes its arguments on.

use std::ffi::{CStr, c_int, c_void};
use std::net::SocketAddr;
use std::{ptr, slice};

use libc::{iovec, msghdr, sockaddr, socklen_t};

use super::Hook;
use crate::base::address::Address;
use crate::provider::workarounds::tcp::{Direction, Sockets};

/// Other ways to use a TCP socket. A libfabric that imports one of them cannot be followed.
pub(super) const UNSEEN: [&CStr; 4] = [c"__recv_chk", c"recvmmsg", c"sendmmsg", c"sendfile"];

pub(super) fn hooks() -> [Hook; 12] {
    [
        (c"accept", accept as _),
        (c"accept4", accept4 as _),
        (c"close", close as _),
        (c"connect", connect as _),
        (c"getsockname", getsockname as _),
        (c"getsockopt", getsockopt as _),
        (c"pthread_create", pthread_create as _),
        (c"recv", recv as _),
        (c"recvmsg", recvmsg as _),
        (c"send", send as _),
        (c"sendmsg", sendmsg as _),
        (c"socket", socket as _),
    ]
}

/// Runs `report` if the call came from one of our domains. libfabric reads `errno` afterwards.
#[inline]
fn report(report: impl FnOnce(&Sockets)) {
    Sockets::with_current(|sockets| {
        let errno = errno();
        report(sockets);
        set_errno(errno);
    });
}

extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    report(Sockets::opened);
    // SAFETY: the call has no conditions.
    unsafe { libc::socket(family, kind | libc::SOCK_CLOEXEC, protocol) }
}

unsafe extern "C" fn accept(listener: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int {
    // SAFETY: the module's rule.
    unsafe { accept4(listener, peer, len, 0) }
}

unsafe extern "C" fn accept4(
    listener: c_int,
    peer: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> c_int {
    // SAFETY: the module's rule.
    let fd = unsafe { libc::accept4(listener, peer, len, flags | libc::SOCK_CLOEXEC) };
    if fd >= 0 {
        report(|sockets| sockets.accepted(fd, listener));
    }
    fd
}

unsafe extern "C" fn connect(fd: c_int, peer: *const sockaddr, len: socklen_t) -> c_int {
    // SAFETY: the module's rule.
    let returned = unsafe { libc::connect(fd, peer, len) };
    if returned == 0 || errno() == libc::EINPROGRESS {
        // SAFETY: the kernel has just read these bytes.
        let peer = unsafe { slice::from_raw_parts(peer.cast(), len as usize) };
        report(|sockets| sockets.connecting(fd, ip_address(peer)));
    }
    returned
}

unsafe extern "C" fn close(fd: c_int) -> c_int {
    if fd >= 0 {
        report(|sockets| sockets.closing(fd));
    }
    // SAFETY: the module's rule.
    unsafe { libc::close(fd) }
}

unsafe extern "C" fn getsockname(fd: c_int, own: *mut sockaddr, len: *mut socklen_t) -> c_int {
    report(|sockets| sockets.named(fd));
    // SAFETY: the module's rule.
    unsafe { libc::getsockname(fd, own, len) }
}

unsafe extern "C" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> c_int {
    // SAFETY: the module's rule. On success the kernel has written `len` bytes of the value.
    unsafe {
        let returned = libc::getsockopt(fd, level, name, value, len);
        if (returned, level, name) == (0, libc::SOL_SOCKET, libc::SO_ERROR)
            && *len as usize == size_of::<c_int>()
            && *value.cast::<c_int>() == libc::ECONNREFUSED
        {
            report(|sockets| sockets.refused(fd));
        }
        returned
    }
}

unsafe extern "C" fn pthread_create(
    thread: *mut libc::pthread_t,
    attributes: *const libc::pthread_attr_t,
    main: extern "C" fn(*mut c_void) -> *mut c_void,
    argument: *mut c_void,
) -> c_int {
    // What that thread does with the sockets would not be reported.
    report(Sockets::lose_track);
    // SAFETY: the module's rule.
    unsafe { libc::pthread_create(thread, attributes, main, argument) }
}

unsafe extern "C" fn recv(fd: c_int, start: *mut c_void, len: usize, flags: c_int) -> isize {
    if is_paused(fd) {
        return -1;
    }
    // SAFETY: the module's rule.
    unsafe {
        let moved = libc::recv(fd, start, len, flags);
        report_bytes(fd, Direction::Incoming, &[range(start, len)], moved, flags);
        moved
    }
}

unsafe extern "C" fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    if is_paused(fd) {
        return -1;
    }
    // SAFETY: the module's rule.
    unsafe {
        let moved = libc::recvmsg(fd, message, flags);
        if moved > 0 {
            report_bytes(fd, Direction::Incoming, ranges(message), moved, flags);
        }
        moved
    }
}

unsafe extern "C" fn send(fd: c_int, start: *const c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: the module's rule.
    unsafe {
        let moved = libc::send(fd, start, len, flags);
        report_bytes(fd, Direction::Outgoing, &[range(start, len)], moved, flags);
        moved
    }
}

unsafe extern "C" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the module's rule.
    unsafe {
        let moved = libc::sendmsg(fd, message, flags);
        if moved > 0 {
            report_bytes(fd, Direction::Outgoing, ranges(message), moved, flags);
        }
        moved
    }
}

/// A paused socket seems to have nothing to read.
#[inline]
fn is_paused(fd: c_int) -> bool {
    let is_paused = Sockets::with_current(|sockets| sockets.is_paused(fd)) == Some(true);
    if is_paused {
        set_errno(libc::EAGAIN);
    }
    is_paused
}

/// # Safety
///
/// The kernel has just moved the first `moved` bytes of `ranges`.
#[inline]
unsafe fn report_bytes(
    fd: c_int,
    direction: Direction,
    ranges: &[iovec],
    moved: isize,
    flags: c_int,
) {
    if moved <= 0 || flags & (libc::MSG_PEEK | libc::MSG_ERRQUEUE) != 0 {
        return;
    }
    report(|sockets| {
        // The kernel would go on reading the memory after the call.
        if flags & libc::MSG_ZEROCOPY != 0 {
            sockets.lose_track();
        }
        let mut left = moved as usize;
        for range in ranges {
            let len = range.iov_len.min(left);
            left -= len;
            // No slice is made, because a payload may be in a region that others write (rule 6).
            sockets.moved(fd, direction, len, |offset, header| {
                let start = range.iov_base.cast::<u8>().wrapping_add(offset);
                // SAFETY: the caller's promise; only bytes below `len` are asked for.
                unsafe { ptr::copy_nonoverlapping(start, header.as_mut_ptr(), header.len()) };
            });
        }
    });
}

fn range(start: *const c_void, len: usize) -> iovec {
    iovec {
        iov_base: start.cast_mut(),
        iov_len: len,
    }
}

/// # Safety
///
/// The kernel has just moved some bytes for `message`, so it has ranges.
unsafe fn ranges<'a>(message: *const msghdr) -> &'a [iovec] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts((*message).msg_iov, (*message).msg_iovlen as _) }
}

fn ip_address(native: &[u8]) -> Option<SocketAddr> {
    (Address::from_native(fabric_sys::FI_SOCKADDR, native).ok())?.socket_addr()
}

#[inline]
fn errno() -> c_int {
    // SAFETY: each thread has its own.
    unsafe { *libc::__errno_location() }
}

#[inline]
fn set_errno(code: c_int) {
    // SAFETY: each thread has its own.
    unsafe { *libc::__errno_location() = code };
}
