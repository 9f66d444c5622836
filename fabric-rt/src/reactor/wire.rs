//! What transfers and receives have in common: how they are posted, and how they end.

use std::ffi::c_void;
use std::{array, ptr};

use fabric_sys as sys;

use crate::base::error::{Error, Result};
use crate::mem::Span;
use crate::provider::MAX_PARTS;

/// How an operation ended.
pub(crate) enum Outcome<T> {
    /// The provider is done with its memory.
    Finished(Result<T>),
    /// It failed, but the provider is not done, so the future must abandon it.
    Stuck(Error),
}

/// An enabled endpoint, and a peer of it.
#[derive(Clone, Copy)]
pub(super) struct Wire {
    pub(super) endpoint: *mut sys::fid_ep,
    pub(super) peer: sys::fi_addr_t,
}

/// What the provider said to a post.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    Accepted,
    TryAgain,
}

impl Wire {
    #[inline]
    pub(super) fn from_anybody(endpoint: *mut sys::fid_ep) -> Self {
        let peer = sys::FI_ADDR_UNSPEC;
        Self { endpoint, peer }
    }
}

/// Spans in the two parallel arrays that libfabric takes.
pub(super) struct Vectors {
    ranges: [sys::iovec; MAX_PARTS],
    descriptors: [*mut c_void; MAX_PARTS],
    count: usize,
}

impl Vectors {
    #[inline(always)]
    pub(super) fn of(spans: &[Span]) -> Self {
        assert!(spans.len() <= MAX_PARTS);
        let span_at = |position| {
            spans
                .get(position)
                .copied()
                .unwrap_or(Span::new(ptr::null_mut(), 0))
        };
        let range_at = |position| sys::iovec {
            iov_base: span_at(position).start.cast(),
            iov_len: span_at(position).len,
        };
        Self {
            ranges: array::from_fn(range_at),
            descriptors: array::from_fn(|position| span_at(position).descriptor),
            count: spans.len(),
        }
    }

    #[inline]
    pub(super) fn message(
        &mut self,
        peer: sys::fi_addr_t,
        context: *mut c_void,
        data: u64,
    ) -> sys::fi_msg {
        // verbs follows each entry of an array that is there, null or not.
        let described = !self.descriptors[0].is_null();
        sys::fi_msg {
            msg_iov: self.ranges.as_ptr(),
            desc: if described {
                self.descriptors.as_mut_ptr()
            } else {
                ptr::null_mut()
            },
            iov_count: self.count,
            addr: peer,
            context,
            data,
        }
    }
}

pub(super) fn tagged(message: sys::fi_msg, tag: u64, ignore: u64) -> sys::fi_msg_tagged {
    sys::fi_msg_tagged {
        msg_iov: message.msg_iov,
        desc: message.desc,
        iov_count: message.iov_count,
        addr: message.addr,
        tag,
        ignore,
        context: message.context,
        data: message.data,
    }
}

#[inline(always)]
pub(super) fn answer(call: &str, returned: isize) -> Result<Answer> {
    match returned {
        0.. => Ok(Answer::Accepted),
        _ if returned == -(sys::FI_EAGAIN as isize) => Ok(Answer::TryAgain),
        _ => Err(refusal(call, returned as i32)),
    }
}

#[cold]
fn refusal(call: &str, code: i32) -> Error {
    match -code {
        // This is how sockets says that it cannot connect.
        libc::ENOENT => {
            Error::from_code(call, libc::ENOTCONN).with_hint("the peer closed the link or died")
        }
        _ => Error::from_code(call, code),
    }
}
