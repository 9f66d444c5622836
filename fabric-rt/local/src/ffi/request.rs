//! Turns the arguments that all transfers have into the core's types.

use std::ffi::c_void;

use fabric_sys::*;

use super::array;
use super::endpoint::Endpoint;
use crate::completion::Report;
use crate::error::{Error, Result};
use crate::link::Options;
use crate::record;
use crate::span::Span;

/// The most buffers in one operation.
pub(super) const MAX_PARTS: usize = 4;

/// Where a transfer's flags come from.
#[derive(Clone, Copy)]
pub(super) enum Flags {
    /// The endpoint's, and these too.
    Default(u64),
    Given(u64),
    /// The call is one of the `fi_inject` family, which never have a completion. These flags are added.
    Inject(u64),
}

impl Endpoint {
    /// `can_be_refused` is for RMA and atomics. Those with a completion always wait for the target's verdict.
    #[inline(always)]
    pub(super) fn options(
        &self,
        flags: Flags,
        data: u64,
        context: *mut c_void,
        can_be_refused: bool,
    ) -> Result<Options> {
        let (flags, is_tracked) = match flags {
            Flags::Default(more) => (
                more | self.transmit.default_flags | self.transmit.forced_flags,
                true,
            ),
            Flags::Given(flags) => (flags | self.transmit.forced_flags, true),
            Flags::Inject(more) => (more | FI_INJECT, false),
        };
        Error::BAD_FLAGS.unless(flags & (FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE) == 0)?;
        let ack = match flags {
            _ if can_be_refused && is_tracked => record::ACK,
            _ if flags & (FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE) != 0 => record::ACK_MATCH,
            _ if flags & FI_TRANSMIT_COMPLETE != 0 => record::ACK,
            _ => 0,
        };
        let wants_entry = flags & FI_COMPLETION != 0;
        Ok(Options {
            report: Report {
                context,
                wants_entry,
            },
            data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(data),
            ack,
            is_injected: flags & FI_INJECT != 0,
            is_fenced: flags & FI_FENCE != 0,
        })
    }
}

/// # Safety
///
/// The buffer must be the application's, for an operation (rule 1).
#[inline(always)]
pub(super) unsafe fn span(start: *const c_void, len: usize) -> [Span<'static>; 1] {
    // SAFETY: passed on from the caller.
    [unsafe { Span::new(start.cast_mut().cast(), len) }]
}

/// # Safety
///
/// As for [`span`], and the array must stay as it is while the slice is used.
#[inline(always)]
pub(super) unsafe fn spans<'a>(parts: *const iovec, count: usize) -> Result<&'a [Span<'static>]> {
    Error::INVALID.unless(count <= MAX_PARTS)?;
    // SAFETY: passed on from the caller, and a span has the layout of an `iovec`.
    Ok(unsafe { array(parts.cast(), count) })
}
