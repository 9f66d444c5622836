//! The transfer calls, each turned into a [`Request`].

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use fabric_sys::*;

use crate::object::{Object, forward};
use crate::request::{Buffer, Kind, Request, element_size};

type Pointer = *mut c_void;
type Source = *const c_void;
type Descriptors = *mut *mut c_void;

/// A face with only its transfer tables set.
pub(crate) fn tables() -> fid_ep {
    fid_ep {
        msg: table!(fi_ops_msg {
            recv,
            recvmsg,
            send,
            sendmsg,
            inject
        }),
        tagged: table!(fi_ops_tagged {
            recv: trecv,
            recvmsg: trecvmsg,
            send: tsend,
            sendmsg: tsendmsg,
            inject: tinject
        }),
        rma: table!(fi_ops_rma {
            read,
            readmsg,
            write,
            writemsg,
            writedata,
            inject: inject_write,
            injectdata
        }),
        atomic: table!(fi_ops_atomic {
            writemsg: atomicmsg,
            readwritemsg,
            compwritemsg,
            writevalid,
            readwritevalid,
            compwritevalid,
        }),
        ..Default::default()
    }
}

/// Defines entries that post a request, with the endpoint's `default` flags or their `own`.
macro_rules! entries {
    ($($flags:ident $entry:ident($($arg:ident: $Arg:ty),*) => $request:expr;)*) => {$(
        unsafe extern "C" fn $entry(this: *mut fid_ep, $($arg: $Arg),*) -> isize {
            // SAFETY: rules 1 and 2.
            unsafe {
                let this = Object::<fid_ep>::of(this);
                let mut domain = this.lock();
                let mut request: Request = $request;
                if entries!(@$flags) {
                    let endpoint = &domain.endpoints[&this.id];
                    request.flags |= endpoint.side(request.kind.receives()).op_flags;
                }
                domain.post(this.id, request)
            }
        }
    )*};
    (@default) => { true };
    (@own) => { false };
}

entries! {
    default recv(start: Pointer, len: usize, desc: Pointer, peer: u64, context: Pointer) =>
        single(Kind::Recv, start, len, desc, peer, context);
    default send(start: Source, len: usize, desc: Pointer, peer: u64, context: Pointer) =>
        single(Kind::Send, start, len, desc, peer, context);
    default trecv(
        start: Pointer, len: usize, desc: Pointer, peer: u64, tag: u64, ignore: u64,
        context: Pointer
    ) => Request { tag, ignore, ..single(Kind::TaggedRecv, start, len, desc, peer, context) };
    default tsend(
        start: Source, len: usize, desc: Pointer, peer: u64, tag: u64, context: Pointer
    ) => Request { tag, ..single(Kind::TaggedSend, start, len, desc, peer, context) };
    default read(
        start: Pointer, len: usize, desc: Pointer, peer: u64, addr: u64, key: u64, context: Pointer
    ) => aimed(single(Kind::Read, start, len, desc, peer, context), addr, key);
    default write(
        start: Source, len: usize, desc: Pointer, peer: u64, addr: u64, key: u64, context: Pointer
    ) => aimed(single(Kind::Write, start, len, desc, peer, context), addr, key);
    default writedata(
        start: Source, len: usize, desc: Pointer, data: u64, peer: u64, addr: u64, key: u64,
        context: Pointer
    ) => Request {
        data,
        flags: FI_REMOTE_CQ_DATA,
        ..aimed(single(Kind::Write, start, len, desc, peer, context), addr, key)
    };

    own inject(start: Source, len: usize, peer: u64) =>
        injected(Kind::Send, start, len, peer);
    own tinject(start: Source, len: usize, peer: u64, tag: u64) =>
        Request { tag, ..injected(Kind::TaggedSend, start, len, peer) };
    own inject_write(start: Source, len: usize, peer: u64, addr: u64, key: u64) =>
        aimed(injected(Kind::Write, start, len, peer), addr, key);
    own injectdata(
        start: Source, len: usize, data: u64, peer: u64, addr: u64, key: u64
    ) => Request {
        data,
        flags: FI_INJECT | FI_REMOTE_CQ_DATA,
        ..aimed(injected(Kind::Write, start, len, peer), addr, key)
    };

    own recvmsg(msg: *const fi_msg, flags: u64) => message!(Kind::Recv, *msg, flags);
    own sendmsg(msg: *const fi_msg, flags: u64) => message!(Kind::Send, *msg, flags);
    own trecvmsg(msg: *const fi_msg_tagged, flags: u64) => Request {
        tag: (*msg).tag,
        ignore: (*msg).ignore,
        ..message!(Kind::TaggedRecv, *msg, flags)
    };
    own tsendmsg(msg: *const fi_msg_tagged, flags: u64) =>
        Request { tag: (*msg).tag, ..message!(Kind::TaggedSend, *msg, flags) };
    own readmsg(msg: *const fi_msg_rma, flags: u64) => rma(Kind::Read, &*msg, flags);
    own writemsg(msg: *const fi_msg_rma, flags: u64) =>
        Request { by_writemsg: true, ..rma(Kind::Write, &*msg, flags) };

    own atomicmsg(msg: *const fi_msg_atomic, flags: u64) => atomic(Kind::Atomic, &*msg, flags);
    own readwritemsg(
        msg: *const fi_msg_atomic, results: *mut fi_ioc, descs: Descriptors, count: usize,
        flags: u64
    ) => Request {
        results: elements(results, descs, count, (*msg).datatype),
        ..atomic(Kind::Fetch, &*msg, flags)
    };
    own compwritemsg(
        msg: *const fi_msg_atomic,
        compares: *const fi_ioc, compare_descs: Descriptors, compare_count: usize,
        results: *mut fi_ioc, descs: Descriptors, count: usize, flags: u64
    ) => Request {
        compares: elements(compares, compare_descs, compare_count, (*msg).datatype),
        results: elements(results, descs, count, (*msg).datatype),
        ..atomic(Kind::Compare, &*msg, flags)
    };
}

forward! { fid_ep:
    writevalid(
        fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize
    ) -> c_int = fi_atomicvalid;
    readwritevalid(
        fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize
    ) -> c_int = fi_fetch_atomicvalid;
    compwritevalid(
        fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize
    ) -> c_int = fi_compare_atomicvalid;
}

/// Reads the fields that `fi_msg`, `fi_msg_tagged` and `fi_msg_rma` share.
macro_rules! message {
    ($kind:expr, $msg:expr, $flags:expr) => {{
        let parts = items($msg.msg_iov, $msg.iov_count).iter();
        Request {
            kind: $kind,
            flags: $flags,
            context: $msg.context,
            peer: $msg.addr,
            data: $msg.data,
            buffers: described(parts.map(|iov| (iov.iov_base, iov.iov_len)), $msg.desc),
            ..Request::default()
        }
    }};
}
use message;

fn single(
    kind: Kind,
    start: Source,
    len: usize,
    desc: Pointer,
    peer: u64,
    context: Pointer,
) -> Request {
    let buffers = vec![Buffer {
        start: start.cast_mut(),
        len,
        desc,
    }];
    Request {
        kind,
        buffers,
        peer,
        context,
        ..Request::default()
    }
}

fn injected(kind: Kind, start: Source, len: usize, peer: u64) -> Request {
    let request = single(kind, start, len, ptr::null_mut(), peer, ptr::null_mut());
    Request {
        flags: FI_INJECT,
        silent: true,
        ..request
    }
}

fn aimed(request: Request, addr: u64, key: u64) -> Request {
    let len = request.buffers[0].len;
    Request {
        targets: vec![fi_rma_iov { addr, len, key }],
        ..request
    }
}

/// # Safety
///
/// The message's arrays must be valid.
unsafe fn rma(kind: Kind, msg: &fi_msg_rma, flags: u64) -> Request {
    // SAFETY: the caller's contract.
    unsafe {
        Request {
            targets: items(msg.rma_iov, msg.rma_iov_count).to_vec(),
            ..message!(kind, msg, flags)
        }
    }
}

/// # Safety
///
/// The message's arrays must be valid.
unsafe fn atomic(kind: Kind, msg: &fi_msg_atomic, flags: u64) -> Request {
    let fi_msg_atomic {
        addr: peer,
        datatype,
        op,
        context,
        data,
        ..
    } = *msg;
    let target = |t: &fi_rma_ioc| fi_rma_iov {
        addr: t.addr,
        len: t.count * element_size(datatype),
        key: t.key,
    };
    // SAFETY: the caller's contract.
    let (buffers, targets) = unsafe {
        (
            elements(msg.msg_iov, msg.desc, msg.iov_count, datatype),
            items(msg.rma_iov, msg.rma_iov_count)
                .iter()
                .map(target)
                .collect(),
        )
    };
    Request {
        kind,
        flags,
        context,
        peer,
        buffers,
        targets,
        data,
        datatype,
        op,
        ..Request::default()
    }
}

/// # Safety
///
/// `parts`, and `descs` unless null, must have `count` items.
unsafe fn elements(
    parts: *const fi_ioc,
    descs: Descriptors,
    count: usize,
    datatype: fi_datatype,
) -> Vec<Buffer> {
    let bytes = |part: &fi_ioc| (part.addr, part.count * element_size(datatype));
    // SAFETY: the caller's contract.
    unsafe { described(items(parts, count).iter().map(bytes), descs) }
}

/// # Safety
///
/// `descs` must be null or have an item for each part.
unsafe fn described(
    parts: impl Iterator<Item = (Pointer, usize)>,
    descs: Descriptors,
) -> Vec<Buffer> {
    let desc = |i| {
        if descs.is_null() {
            ptr::null_mut()
        } else {
            // SAFETY: the caller's contract.
            unsafe { *descs.add(i) }
        }
    };
    parts
        .enumerate()
        .map(|(i, (start, len))| Buffer {
            start,
            len,
            desc: desc(i),
        })
        .collect()
}

/// A C array, which may be null if it is empty.
///
/// # Safety
///
/// `first` must have `count` items that stay unchanged for `'a`.
pub(crate) unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller's contract.
    unsafe { slice::from_raw_parts(first, count) }
}
