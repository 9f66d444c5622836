//! Describes a transfer as the libfabric operations that make it up.

use std::ops::Range;

use fabric_sys as sys;
use smallvec::SmallVec;

use super::{AtomicKind, PostGate};
use crate::mem::Span;
use crate::provider::{Injects, Provider};

/// The libfabric operations that make up one transfer, in the order of posting.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) steps: SmallVec<[Step; 1]>,
    pub(crate) spans: SmallVec<[Span; 1]>,
    /// Empty, unless it was [coalesced](Self::coalesce). Then it has the remote address of each span.
    pub(crate) addresses: Vec<u64>,
    pub(crate) gate: Option<Box<PostGate>>,
    /// The id of the [scope](crate::CancelScope) with which it fails.
    pub(crate) scope: Option<std::num::NonZeroU64>,
    /// It goes in its peer's bulk queue.
    pub(crate) is_bulk: bool,
    /// Its time limit begins anew for as long as bulk transfers to its peer are completing.
    pub(crate) is_limit_renewed: bool,
}

impl Plan {
    /// A flush fails when the peer closes first, which it may well do once it has everything.
    pub(super) fn is_flush(&self) -> bool {
        (self.steps.first()).is_some_and(|step| matches!(step.verb, Verb::Flush))
    }

    /// Joins neighbouring reads, or writes, with one key into steps of up to `parts` ranges and `len` bytes.
    pub(crate) fn coalesce(&mut self, parts: usize, len: usize) {
        let target = |step: &Step| match step.verb {
            Verb::Read { address, key } => Some((address, (key, true))),
            Verb::Write { address, key } => Some((address, (key, false))),
            _ => None,
        };
        for step in std::mem::take(&mut self.steps) {
            let (mut address, kind) = target(&step).expect("a batch has only reads and writes");
            for span in &self.spans[step.spans.clone()] {
                self.addresses.push(address);
                address += span.len as u64;
            }
            let fits = self.steps.last().is_some_and(|last| {
                target(last).is_some_and(|(_, last)| last == kind)
                    && (last.flags, last.after_the_rest) == (step.flags, step.after_the_rest)
                    && last.spans.len() + step.spans.len() <= parts
                    && self.len_of(last) + self.len_of(&step) <= len
            });
            match self.steps.last_mut() {
                Some(last) if fits => (last.spans.end, last.is_scattered) = (step.spans.end, true),
                _ => self.steps.push(step),
            }
        }
    }

    /// The remote address of each of the step's spans, unless they follow each other there.
    #[inline]
    pub(super) fn addresses_of(&self, step: &Step) -> &[u64] {
        match step.is_scattered {
            true => &self.addresses[step.spans.clone()],
            false => &[],
        }
    }

    pub(crate) fn len_of(&self, step: &Step) -> usize {
        self.spans[step.spans.clone()]
            .iter()
            .map(|span| span.len)
            .sum()
    }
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
    /// Each span has a remote address of its own.
    pub(crate) is_scattered: bool,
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

impl Step {
    /// A send with no settings, for injecting.
    pub(crate) const PLAIN_SEND: Self = Self {
        verb: Verb::Send { tag: None },
        spans: 0..0,
        flags: sys::FI_INJECT_COMPLETE,
        data: 0,
        after_the_rest: false,
        is_scattered: false,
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
