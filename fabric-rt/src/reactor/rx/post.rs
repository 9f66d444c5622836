//! The call that posts a receive.

use std::ffi::c_void;

use fabric_sys as sys;

use crate::base::error::Result;
use crate::mem::{Filter, Span, overflow_area};
use crate::provider::{Provider, Truncation};
use crate::reactor::wire::{Answer, Vectors, Wire, answer, tagged};

impl Wire {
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
