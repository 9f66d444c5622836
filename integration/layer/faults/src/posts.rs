//! Our entries in an endpoint's tables.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::slice;

use fabric_sys::*;

use crate::state::Post;
use crate::table::{Table, call};

pub(crate) unsafe extern "C" fn open_endpoint(
    this: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 and 2, and nobody else has the endpoint yet.
    unsafe {
        Table::enter((*this).ops, |real, injector| {
            let status = call!(real.endpoint, this, info, out, context);
            let (0, Some(injector)) = (status, injector) else {
                return status;
            };
            let endpoint = &mut **out;
            Table::install(injector, &mut endpoint.fid.ops, |ops| {
                ops.close = Some(close);
                ops.bind = Some(bind);
            });
            Table::install(injector, &mut endpoint.msg, |ops| {
                ops.recvmsg = Some(recvmsg);
                ops.sendmsg = Some(sendmsg);
                ops.inject = Some(inject);
            });
            Table::install(injector, &mut endpoint.tagged, |ops| {
                ops.recvmsg = Some(trecvmsg);
                ops.sendmsg = Some(tsendmsg);
                ops.inject = Some(tinject);
            });
            Table::install(injector, &mut endpoint.rma, |ops| {
                ops.readmsg = Some(readmsg);
                ops.writemsg = Some(writemsg);
                ops.inject = Some(inject_write);
            });
            Table::install(injector, &mut endpoint.atomic, |ops| {
                ops.writemsg = Some(atomicmsg);
                ops.readwritemsg = Some(fetchmsg);
            });
            status
        })
    }
}

unsafe extern "C" fn bind(this: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: rules 1 and 2.
    unsafe {
        Table::enter((*this).ops, |real, injector| {
            if let Some(injector) = injector.filter(|_| (*other).fclass == FI_CLASS_CQ as usize) {
                injector.state().bind(this.addr(), other.addr());
            }
            call!(real.bind, this, other, flags)
        })
    }
}

unsafe extern "C" fn close(this: *mut fid) -> c_int {
    // SAFETY: rules 1 and 2.
    unsafe {
        Table::enter((*this).ops, |real, injector| {
            let status = call!(real.close, this);
            if let (0, Some(injector)) = (status, injector) {
                injector.state().close(this.addr());
            }
            status
        })
    }
}

/// Defines entries that describe their operation, and leave it to the injector whether it is posted.
macro_rules! entries {
    ($($name:ident = $table:ident.$entry:ident($($arg:ident: $Arg:ty),*) => $post:expr;)*) => {$(
        unsafe extern "C" fn $name(this: *mut fid_ep, $($arg: $Arg),*) -> isize {
            // SAFETY: rules 1 and 2.
            unsafe {
                Table::enter((*this).$table, |real, injector| {
                    let submit = || call!(real.$entry, this, $($arg),*);
                    match injector {
                        Some(injector) => injector.state().post(this.addr(), $post, submit),
                        None => submit(),
                    }
                })
            }
        }
    )*};
}

/// Reads the fields that `fi_msg`, `fi_msg_tagged` and `fi_msg_rma` share.
macro_rules! message {
    ($kind:expr, $msg:expr, $flags:expr) => {{
        let parts = items((*$msg).msg_iov, (*$msg).iov_count).iter();
        Post {
            kind: $kind,
            context: (*$msg).context.expose_provenance(),
            is_injected: $flags & FI_INJECT != 0,
            memory: (parts.map(|part| range(part.iov_base, part.iov_len))).collect(),
            target: None,
        }
    }};
}

entries! {
    recvmsg = msg.recvmsg(msg: *const fi_msg, flags: u64) => message!(FI_RECV, msg, flags);
    sendmsg = msg.sendmsg(msg: *const fi_msg, flags: u64) => message!(FI_SEND, msg, flags);
    trecvmsg = tagged.recvmsg(msg: *const fi_msg_tagged, flags: u64) =>
        message!(FI_RECV, msg, flags);
    tsendmsg = tagged.sendmsg(msg: *const fi_msg_tagged, flags: u64) =>
        message!(FI_SEND, msg, flags);
    readmsg = rma.readmsg(msg: *const fi_msg_rma, flags: u64) => rma(FI_READ, msg, flags);
    writemsg = rma.writemsg(msg: *const fi_msg_rma, flags: u64) => rma(FI_WRITE, msg, flags);

    inject = msg.inject(start: *const c_void, len: usize, peer: u64) =>
        injected(FI_SEND, range(start, len), None);
    tinject = tagged.inject(start: *const c_void, len: usize, peer: u64, tag: u64) =>
        injected(FI_SEND, range(start, len), None);
    inject_write = rma.inject(start: *const c_void, len: usize, peer: u64, addr: u64, key: u64) =>
        injected(FI_WRITE, range(start, len), Some(addr));

    atomicmsg = atomic.writemsg(msg: *const fi_msg_atomic, flags: u64) => atomic(msg, flags);
    fetchmsg = atomic.readwritemsg(
        msg: *const fi_msg_atomic, results: *mut fi_ioc, descs: *mut *mut c_void, count: usize,
        flags: u64
    ) => atomic(msg, flags);
}

fn injected(kind: u64, bytes: Range<usize>, target: Option<u64>) -> Post {
    Post {
        kind,
        context: 0,
        is_injected: true,
        memory: Vec::from([bytes]),
        target,
    }
}

/// # Safety
///
/// The message and its arrays must be valid.
unsafe fn rma(kind: u64, msg: *const fi_msg_rma, flags: u64) -> Post {
    // SAFETY: the caller's contract.
    unsafe {
        let targets = items((*msg).rma_iov, (*msg).rma_iov_count);
        Post {
            target: targets.first().map(|target| target.addr),
            ..message!(kind, msg, flags)
        }
    }
}

/// An element is at least a byte, which is enough to see its buffer reused.
///
/// # Safety
///
/// The message and its arrays must be valid.
unsafe fn atomic(msg: *const fi_msg_atomic, flags: u64) -> Post {
    // SAFETY: the caller's contract.
    unsafe {
        let operands = items((*msg).msg_iov, (*msg).iov_count).iter();
        let targets = items((*msg).rma_iov, (*msg).rma_iov_count);
        Post {
            kind: FI_ATOMIC,
            context: (*msg).context.expose_provenance(),
            is_injected: flags & FI_INJECT != 0,
            memory: operands.map(|part| range(part.addr, part.count)).collect(),
            target: targets.first().map(|target| target.addr),
        }
    }
}

fn range(start: *const c_void, len: usize) -> Range<usize> {
    start.expose_provenance()..start.addr() + len
}

/// # Safety
///
/// `first` must have `count` items that stay unchanged for `'a`. It may be null if there are none.
unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller's contract.
    unsafe { slice::from_raw_parts(first, count) }
}
