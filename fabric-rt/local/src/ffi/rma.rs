//! Reads and writes.

use std::ffi::c_void;
use std::ptr;

use fabric_sys::*;

use super::endpoint::EndpointObject;
use super::request::{Flags, span, spans};
use super::{array, size};
use crate::error::{Error, Result};
use crate::link::Verb;
use crate::region::Target;
use crate::span::{Span, total_len};

type Ep = *mut fid_ep;
type Context = *mut c_void;
type Descriptor = *mut c_void;
type Descriptors = *mut *mut c_void;

pub(super) fn table() -> *mut fi_ops_rma {
    const NONE: Context = ptr::null_mut();
    const PLAIN: Flags = Flags::Default(0);
    entries! {
        read(ep: Ep, start: *mut c_void, len: usize, _d: Descriptor, peer: u64, offset: u64, key: u64, context: Context) =>
            access(ep, Verb::Read(Target { key, offset }), &span(start, len), (peer, 0), context, PLAIN);
        readv(ep: Ep, parts: *const iovec, _d: Descriptors, count: usize, peer: u64, offset: u64, key: u64, context: Context) =>
            access(ep, Verb::Read(Target { key, offset }), spans(parts, count)?, (peer, 0), context, PLAIN);
        readmsg(ep: Ep, message: *const fi_msg_rma, flags: u64) => access_by_message(ep, Verb::Read, &*message, flags);
        write(ep: Ep, start: *const c_void, len: usize, _d: Descriptor, peer: u64, offset: u64, key: u64, context: Context) =>
            access(ep, Verb::Write(Target { key, offset }), &span(start, len), (peer, 0), context, PLAIN);
        writev(ep: Ep, parts: *const iovec, _d: Descriptors, count: usize, peer: u64, offset: u64, key: u64, context: Context) =>
            access(ep, Verb::Write(Target { key, offset }), spans(parts, count)?, (peer, 0), context, PLAIN);
        writemsg(ep: Ep, message: *const fi_msg_rma, flags: u64) => access_by_message(ep, Verb::Write, &*message, flags);
        inject(ep: Ep, start: *const c_void, len: usize, peer: u64, offset: u64, key: u64) =>
            access(ep, Verb::Write(Target { key, offset }), &span(start, len), (peer, 0), NONE, Flags::Inject(0));
        writedata(ep: Ep, start: *const c_void, len: usize, _d: Descriptor, data: u64, peer: u64, offset: u64, key: u64, context: Context) =>
            access(ep, Verb::Write(Target { key, offset }), &span(start, len), (peer, data), context, Flags::Default(FI_REMOTE_CQ_DATA));
        injectdata(ep: Ep, start: *const c_void, len: usize, data: u64, peer: u64, offset: u64, key: u64) =>
            access(ep, Verb::Write(Target { key, offset }), &span(start, len), (peer, data), NONE, Flags::Inject(FI_REMOTE_CQ_DATA));
    }
    table!(fi_ops_rma {
        read,
        readv,
        readmsg,
        write,
        writev,
        writemsg,
        inject,
        writedata,
        injectdata
    })
}

#[inline(always)]
unsafe fn access_by_message(
    endpoint: Ep,
    verb: fn(Target) -> Verb,
    message: &fi_msg_rma,
    flags: u64,
) -> Result {
    // SAFETY: rules 1 and 4.
    unsafe {
        let spans = spans(message.msg_iov, message.iov_count)?;
        let &[
            fi_rma_iov {
                addr: offset,
                len,
                key,
            },
        ] = array(message.rma_iov, message.rma_iov_count)
        else {
            return Err(Error::INVALID);
        };
        Error::INVALID.unless(len >= total_len(spans))?;
        let verb = verb(Target { key, offset });
        access(
            endpoint,
            verb,
            spans,
            (message.addr, message.data),
            message.context,
            Flags::Given(flags),
        )
    }
}

#[inline]
unsafe fn access(
    endpoint: Ep,
    verb: Verb,
    spans: &[Span<'static>],
    (peer, data): (fi_addr_t, u64),
    context: Context,
    flags: Flags,
) -> Result {
    // SAFETY: rules 1 and 4.
    unsafe {
        let endpoint = EndpointObject::get(endpoint);
        let mut options = endpoint.options(flags, data, context, true)?;
        options.is_injected &= matches!(verb, Verb::Write(_));
        (endpoint.domain.get()).access(
            (endpoint.id, peer),
            verb,
            (spans, total_len(spans)),
            options,
        )
    }
}
