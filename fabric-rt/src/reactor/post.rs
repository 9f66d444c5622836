//! Describes operations, and makes the calls that post them.

use std::ffi::c_void;
use std::ops::Range;
use std::{array, ptr};

use fabric_sys as sys;
use smallvec::SmallVec;

use super::PostGate;
use super::atomics::{self, AtomicKind};
use crate::base::error::{Error, Result};
use crate::mem::{Filter, Span, overflow_area};
use crate::provider::{Injects, MAX_PARTS, Provider, Truncation};

/// The libfabric operations that make up one transfer, in the order of posting.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) steps: SmallVec<[Step; 1]>,
    pub(crate) spans: SmallVec<[Span; 1]>,
    pub(crate) gate: Option<Box<PostGate>>,
    /// The id of the [scope](crate::internal::CancelScope) with which it fails.
    pub(crate) scope: Option<std::num::NonZeroU64>,
}

/// One libfabric operation.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) verb: Verb,
    /// Its local memory, as positions in the plan's spans.
    pub(crate) spans: Range<usize>,
    /// The completion level, and `FI_FENCE` and `FI_REMOTE_CQ_DATA` where wanted.
    pub(crate) flags: u64,
    pub(crate) data: u64,
    /// It is held until all earlier steps of its transfer have completed.
    pub(crate) after_the_rest: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verb {
    Send {
        tag: Option<u64>,
    },
    Write {
        address: u64,
        key: u64,
    },
    Read {
        address: u64,
        key: u64,
    },
    /// Its one span holds the operands, the values to compare with, and the results, in that order.
    Atomic {
        address: u64,
        key: u64,
        kind: AtomicKind,
        count: usize,
    },
    /// A write of nothing to no region; see `Injects::FlushedByEmptyWrite`.
    Flush,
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

impl Step {
    /// A send with no settings, for injecting.
    pub(crate) const PLAIN_SEND: Self = Self {
        verb: Verb::Send { tag: None },
        spans: 0..0,
        flags: sys::FI_INJECT_COMPLETE,
        data: 0,
        after_the_rest: false,
    };

    pub(crate) const FLUSH: Self = Self {
        verb: Verb::Flush,
        flags: sys::FI_DELIVERY_COMPLETE,
        ..Self::PLAIN_SEND
    };

    /// Whether `len` bytes can go by this step with no completion of their own.
    #[inline]
    pub(crate) fn can_inject(&self, len: usize, provider: &Provider) -> bool {
        let plain = match self.verb {
            Verb::Send { .. } => self.flags,
            Verb::Write { .. } if provider.quirks.needs_writedata => self.flags,
            Verb::Write { .. } => self.flags & !sys::FI_REMOTE_CQ_DATA,
            _ => return false,
        };
        plain == sys::FI_INJECT_COMPLETE
            && len <= provider.inject_size()
            && provider.prefix_size == 0
    }

    /// Its flags when it is posted with a context.
    #[inline]
    pub(super) fn tracked_flags(&self, provider: &Provider) -> u64 {
        let mut flags = self.flags | sys::FI_COMPLETION;
        // With no flush to come, this completion is all the proof that an orderly close gets.
        if provider.quirks.injects == Injects::NeedCompletions
            && flags & sys::FI_INJECT_COMPLETE != 0
        {
            flags ^= sys::FI_INJECT_COMPLETE | sys::FI_TRANSMIT_COMPLETE;
        }
        flags
    }
}

impl Wire {
    /// Posts a step for which [`Step::can_inject`] holds.
    ///
    /// # Safety
    ///
    /// The lock, and `span` must be readable during the call.
    #[inline(always)]
    pub(super) unsafe fn inject(self, step: &Step, span: Span) -> Result<Answer> {
        let Self { endpoint, peer } = self;
        let (start, len) = (span.start.cast_const().cast(), span.len);
        // SAFETY: passed on from the caller; the provider copies the bytes before it returns.
        let returned = unsafe {
            match step.verb {
                Verb::Send { tag: None } => sys::fi_inject(endpoint, start, len, peer),
                Verb::Send { tag: Some(tag) } => sys::fi_tinject(endpoint, start, len, peer, tag),
                Verb::Write { address, key } if step.flags & sys::FI_REMOTE_CQ_DATA == 0 => {
                    sys::fi_inject_write(endpoint, start, len, peer, address, key)
                }
                Verb::Write { address, key } => {
                    sys::fi_inject_writedata(endpoint, start, len, step.data, peer, address, key)
                }
                _ => -(sys::FI_EINVAL as isize),
            }
        };
        answer("fi_inject", returned)
    }

    /// # Safety
    ///
    /// The lock. The context must stay valid until the completion is read, and so must the spans
    /// unless `flags` has `FI_INJECT` (rule 1).
    pub(super) unsafe fn transmit(
        self,
        provider: &Provider,
        step: &Step,
        spans: &[Span],
        flags: u64,
        context: *mut c_void,
    ) -> Result<Answer> {
        let endpoint = self.endpoint;
        let mut local = Vectors::of(spans);
        let common = local.message(self.peer, context, step.data);
        let (address, key, targets) = match step.verb {
            // SAFETY: passed on from the caller; the vectors outlive the call.
            Verb::Send { tag: None } => unsafe {
                return answer("fi_sendmsg", sys::fi_sendmsg(endpoint, &common, flags));
            },
            // SAFETY: as above.
            Verb::Send { tag: Some(tag) } => unsafe {
                let message = tagged(common, tag, 0);
                return answer("fi_tsendmsg", sys::fi_tsendmsg(endpoint, &message, flags));
            },
            Verb::Atomic {
                address,
                key,
                kind,
                count,
            } => {
                let target = sys::fi_rma_ioc {
                    addr: address,
                    count,
                    key,
                };
                // SAFETY: as above.
                return unsafe { atomics::post(self, kind, spans[0], target, flags, context) };
            }
            Verb::Write { address, key }
                if provider.quirks.needs_writedata && flags & sys::FI_REMOTE_CQ_DATA != 0 =>
            {
                let Span {
                    start,
                    len,
                    descriptor,
                } = spans[0];
                let (start, data) = (start.cast_const().cast(), step.data);
                // SAFETY: passed on from the caller; such a step has one span, and is never injected.
                let returned = unsafe {
                    sys::fi_writedata(
                        endpoint, start, len, descriptor, data, self.peer, address, key, context,
                    )
                };
                return answer("fi_writedata", returned).map_err(|error| match error.code() {
                    Some(libc::ENOSYS) => error.with_hint("cxi has it from libfabric 2.5"),
                    _ => error,
                });
            }
            Verb::Write { address, key } | Verb::Read { address, key } => (address, key, 1),
            Verb::Flush => (0, 0, 0),
        };
        let target = sys::fi_rma_iov {
            addr: address,
            len: spans.iter().map(|span| span.len).sum(),
            key,
        };
        let message = sys::fi_msg_rma {
            msg_iov: common.msg_iov,
            desc: common.desc,
            iov_count: common.iov_count,
            addr: self.peer,
            rma_iov: &target,
            rma_iov_count: targets,
            context,
            data: step.data,
        };
        // SAFETY: passed on from the caller; the vectors and `target` outlive the call.
        unsafe {
            match step.verb {
                Verb::Read { .. } => {
                    answer("fi_readmsg", sys::fi_readmsg(endpoint, &message, flags))
                }
                _ => answer("fi_writemsg", sys::fi_writemsg(endpoint, &message, flags)),
            }
        }
    }

    /// Posts a receive, or with `FI_PEEK` a search.
    ///
    /// # Safety
    ///
    /// The lock. The context and the span must stay valid, and the span otherwise untouched, until
    /// the completion is read (rule 1).
    #[inline(always)]
    pub(super) unsafe fn receive(
        self,
        provider: &Provider,
        span: Span,
        filter: &Filter,
        flags: u64,
        context: *mut c_void,
    ) -> Result<Answer> {
        let mut spans = [span; 2];
        // An empty buffer has no descriptor, and verbs would look for one.
        let is_left_out = span.len == 0 && provider.demands(sys::FI_MR_LOCAL);
        let mut count = usize::from(flags & sys::FI_PEEK == 0 && !is_left_out);
        if flags == 0
            && let Some(overflow) = overflow_for(provider)
        {
            spans[1] = overflow;
            count = 2;
        }
        let mut local = Vectors::of(&spans[..count]);
        let message = local.message(self.peer, context, 0);
        let mut flags = flags | sys::FI_COMPLETION;
        if provider.quirks.poses_as_multi_receive && filter.tag.is_none() {
            flags |= sys::FI_MULTI_RECV;
        }
        // SAFETY: passed on from the caller; nothing ever reads the overflow area.
        let returned = unsafe {
            match filter.tag {
                None => sys::fi_recvmsg(self.endpoint, &message, flags),
                Some(tag) => {
                    let (tag, ignore) =
                        (tag & provider.tag_bits, filter.ignore & provider.tag_bits);
                    sys::fi_trecvmsg(self.endpoint, &tagged(message, tag, ignore), flags)
                }
            }
        };
        // 1.17's shm reports a full receive queue this way.
        if returned == -(sys::FI_ENOMEM as isize) {
            return Ok(Answer::TryAgain);
        }
        answer("fi_recvmsg", returned)
    }
}

/// The second buffer of every receive, where the provider needs one and takes it unregistered.
#[inline]
pub(super) fn overflow_for(provider: &Provider) -> Option<Span> {
    let wanted = provider.quirks.truncation == Truncation::Mishandled
        && provider.receive_parts >= 2
        && !provider.demands(sys::FI_MR_LOCAL);
    let area = wanted.then(overflow_area).flatten()?;
    Some(Span::new(area.start(), area.len()))
}

/// Spans in the two parallel arrays that libfabric takes.
struct Vectors {
    ranges: [sys::iovec; MAX_PARTS],
    descriptors: [*mut c_void; MAX_PARTS],
    count: usize,
}

impl Vectors {
    #[inline(always)]
    fn of(spans: &[Span]) -> Self {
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
    fn message(&mut self, peer: sys::fi_addr_t, context: *mut c_void, data: u64) -> sys::fi_msg {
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

fn tagged(message: sys::fi_msg, tag: u64, ignore: u64) -> sys::fi_msg_tagged {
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
