//! The calls that post a step.

use std::ffi::c_void;

use fabric_sys as sys;

use super::{Step, Verb, atomics};
use crate::base::error::Result;
use crate::mem::Span;
use crate::provider::{MAX_PARTS, Provider};
use crate::reactor::wire::{Answer, Vectors, Wire, answer, tagged};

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
        (spans, addresses): (&[Span], &[u64]),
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
        let mut ranges = [sys::fi_rma_iov {
            addr: address,
            len: spans.iter().map(|span| span.len).sum(),
            key,
        }; MAX_PARTS];
        for ((range, span), &address) in ranges.iter_mut().zip(spans).zip(addresses) {
            (range.addr, range.len) = (address, span.len);
        }
        let message = sys::fi_msg_rma {
            msg_iov: common.msg_iov,
            desc: common.desc,
            iov_count: common.iov_count,
            addr: self.peer,
            rma_iov: ranges.as_ptr(),
            rma_iov_count: addresses.len().max(targets),
            context,
            data: step.data,
        };
        // SAFETY: passed on from the caller; the vectors and `ranges` outlive the call.
        unsafe {
            match step.verb {
                Verb::Read { .. } => {
                    answer("fi_readmsg", sys::fi_readmsg(endpoint, &message, flags))
                }
                _ => answer("fi_writemsg", sys::fi_writemsg(endpoint, &message, flags)),
            }
        }
    }
}
