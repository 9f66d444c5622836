//! Untagged and tagged messages.

use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use fabric_sys::*;

use super::endpoint::EndpointObject;
use super::request::{Flags, span, spans};
use super::size;
use crate::completion::Report;
use crate::domain::Search;
use crate::error::{Error, Result};
use crate::matching::{Filter, Receive};
use crate::span::{Span, Spans};

type Ep = *mut fid_ep;
type Context = *mut c_void;
type Descriptor = *mut c_void;
type Descriptors = *mut *mut c_void;

const NONE: Context = ptr::null_mut();
const WITH_DATA: u64 = FI_REMOTE_CQ_DATA;

#[inline]
pub(super) fn untagged_table() -> *mut fi_ops_msg {
    entries! {
        recv(ep: Ep, start: *mut c_void, len: usize, _d: Descriptor, source: u64, context: Context) =>
            receive(ep, &span(start, len), (source, None, 0), context, None);
        recvv(ep: Ep, parts: *const iovec, _d: Descriptors, count: usize, source: u64, context: Context) =>
            receive(ep, spans(parts, count)?, (source, None, 0), context, None);
        recvmsg(ep: Ep, m: *const fi_msg, flags: u64) =>
            receive(ep, spans((*m).msg_iov, (*m).iov_count)?, ((*m).addr, None, 0), (*m).context, Some(flags));
        send(ep: Ep, start: *const c_void, len: usize, _d: Descriptor, peer: u64, context: Context) =>
            transmit(ep, &span(start, len), (peer, None, 0), context, Flags::Default(0));
        sendv(ep: Ep, parts: *const iovec, _d: Descriptors, count: usize, peer: u64, context: Context) =>
            transmit(ep, spans(parts, count)?, (peer, None, 0), context, Flags::Default(0));
        sendmsg(ep: Ep, m: *const fi_msg, flags: u64) =>
            transmit(ep, spans((*m).msg_iov, (*m).iov_count)?, ((*m).addr, None, (*m).data), (*m).context, Flags::Given(flags));
        inject(ep: Ep, start: *const c_void, len: usize, peer: u64) =>
            transmit(ep, &span(start, len), (peer, None, 0), NONE, Flags::Inject(0));
        senddata(ep: Ep, start: *const c_void, len: usize, _d: Descriptor, data: u64, peer: u64, context: Context) =>
            transmit(ep, &span(start, len), (peer, None, data), context, Flags::Default(WITH_DATA));
        injectdata(ep: Ep, start: *const c_void, len: usize, data: u64, peer: u64) =>
            transmit(ep, &span(start, len), (peer, None, data), NONE, Flags::Inject(WITH_DATA));
    }
    table!(fi_ops_msg {
        recv,
        recvv,
        recvmsg,
        send,
        sendv,
        sendmsg,
        inject,
        senddata,
        injectdata
    })
}

pub(super) fn tagged_table() -> *mut fi_ops_tagged {
    entries! {
        recv(ep: Ep, start: *mut c_void, len: usize, _d: Descriptor, source: u64, tag: u64, ignore: u64, context: Context) =>
            receive(ep, &span(start, len), (source, Some(tag), ignore), context, None);
        recvv(ep: Ep, parts: *const iovec, _d: Descriptors, count: usize, source: u64, tag: u64, ignore: u64, context: Context) =>
            receive(ep, spans(parts, count)?, (source, Some(tag), ignore), context, None);
        recvmsg(ep: Ep, m: *const fi_msg_tagged, flags: u64) => {
            let (m, has_buffers) = (&*m, flags & (FI_PEEK | FI_DISCARD) == 0);
            let buffers = spans(m.msg_iov, if has_buffers { m.iov_count } else { 0 })?;
            receive(ep, buffers, (m.addr, Some(m.tag), m.ignore), m.context, Some(flags))
        };
        send(ep: Ep, start: *const c_void, len: usize, _d: Descriptor, peer: u64, tag: u64, context: Context) =>
            transmit(ep, &span(start, len), (peer, Some(tag), 0), context, Flags::Default(0));
        sendv(ep: Ep, parts: *const iovec, _d: Descriptors, count: usize, peer: u64, tag: u64, context: Context) =>
            transmit(ep, spans(parts, count)?, (peer, Some(tag), 0), context, Flags::Default(0));
        sendmsg(ep: Ep, m: *const fi_msg_tagged, flags: u64) => {
            let m = &*m;
            transmit(ep, spans(m.msg_iov, m.iov_count)?, (m.addr, Some(m.tag), m.data), m.context, Flags::Given(flags))
        };
        inject(ep: Ep, start: *const c_void, len: usize, peer: u64, tag: u64) =>
            transmit(ep, &span(start, len), (peer, Some(tag), 0), NONE, Flags::Inject(0));
        senddata(ep: Ep, start: *const c_void, len: usize, _d: Descriptor, data: u64, peer: u64, tag: u64, context: Context) =>
            transmit(ep, &span(start, len), (peer, Some(tag), data), context, Flags::Default(WITH_DATA));
        injectdata(ep: Ep, start: *const c_void, len: usize, data: u64, peer: u64, tag: u64) =>
            transmit(ep, &span(start, len), (peer, Some(tag), data), NONE, Flags::Inject(WITH_DATA));
    }
    table!(fi_ops_tagged {
        recv,
        recvv,
        recvmsg,
        send,
        sendv,
        sendmsg,
        inject,
        senddata,
        injectdata
    })
}

#[inline(always)]
unsafe fn transmit(
    endpoint: Ep,
    spans: &[Span<'static>],
    (peer, tag, data): (fi_addr_t, Option<u64>, u64),
    context: Context,
    flags: Flags,
) -> Result {
    // SAFETY: rules 1 and 4.
    unsafe {
        let endpoint = EndpointObject::get(endpoint);
        let options = endpoint.options(flags, data, context, false)?;
        endpoint
            .domain
            .get()
            .send((endpoint.id, peer), tag, spans, options)
    }
}

#[inline(always)]
unsafe fn receive(
    endpoint: Ep,
    spans: &[Span<'static>],
    (source, tag, ignore): (fi_addr_t, Option<u64>, u64),
    context: Context,
    flags: Option<u64>,
) -> Result {
    // SAFETY: rules 1 and 4.
    let (endpoint, domain) = unsafe {
        let endpoint = EndpointObject::get(endpoint);
        (endpoint, endpoint.domain.get())
    };
    let flags = flags.unwrap_or(endpoint.receive.default_flags) | endpoint.receive.forced_flags;
    let is_multi = flags & FI_MULTI_RECV != 0 && tag.is_none();
    Error::INVALID.unless(!is_multi || spans.len() == 1)?;
    let source = if endpoint.is_directed {
        source
    } else {
        FI_ADDR_UNSPEC
    };
    let wants_entry = flags & FI_COMPLETION != 0;
    let receive = Receive {
        filter: Filter {
            source,
            tag,
            ignore,
        },
        spans: match spans {
            &[only] => Spans::from_buf([only]),
            _ => Spans::from_slice(spans),
        },
        report: Report {
            context,
            wants_entry,
        },
        multi: is_multi.then(|| Rc::new(())),
    };
    const CLAIM_AND_DISCARD: u64 = FI_CLAIM | FI_DISCARD;
    let then = match (flags & FI_PEEK != 0, flags & CLAIM_AND_DISCARD) {
        (false, 0) => return domain.receive(endpoint.id, receive),
        _ if tag.is_none() => return Err(Error::BAD_FLAGS),
        (false, FI_CLAIM) => return domain.receive_claimed(endpoint.id, receive, false),
        (false, CLAIM_AND_DISCARD) => return domain.receive_claimed(endpoint.id, receive, true),
        (true, 0) => Search::Leave,
        (true, FI_CLAIM) => Search::Claim,
        (true, FI_DISCARD) => Search::Discard,
        _ => return Err(Error::BAD_FLAGS),
    };
    domain.peek(endpoint.id, receive, then);
    Ok(())
}
