//! What the completion or the refusal of a receive means, whoever posted it.

use fabric_sys as sys;

use super::requeued::too_large;
use super::{Rx, post};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::foreign::log;
use crate::base::ids::EndpointId;
use crate::mem::{Envelope, overflow_area};
use crate::provider::{Truncation, is_lost};
use crate::reactor::Core;
use crate::reactor::cm::Status;
use crate::reactor::cq::Completion;

/// A peek has no buffer, and so room for any message.
pub(super) const PEEK_ROOM: usize = usize::MAX;

impl Rx {
    /// What the completion of a receive with `room` bytes means for its reader: a message, an error,
    /// or nothing. It ends the connection if the entry shows that it is over.
    #[inline]
    pub(super) fn interpret(
        &mut self,
        core: &mut Core,
        id: EndpointId,
        completion: &Completion,
        room: usize,
    ) -> Option<Result<Envelope>> {
        if completion.code != 0 || completion.len > room {
            return failed(core, id, completion, room).map(Err);
        }
        // A write with immediate data used the receive up, and has been counted as an arrival. Or a
        // message did that never will be whole.
        if completion.has(sys::FI_REMOTE_WRITE) || is_lost(completion.flags, completion.data) {
            return None;
        }
        self.endpoints[id].has_received = true;
        core.waiters.activity.note_size(completion.len);
        let size = completion.len.saturating_sub(core.provider.prefix_size);
        if room != PEEK_ROOM {
            core.stats.count_received(size);
        }
        Some(Ok(Envelope {
            size,
            source: core.cm[id].peers().at(completion.source),
            tag: None,
            immediate: completion
                .has(sys::FI_REMOTE_CQ_DATA)
                .then_some(completion.data),
        }))
    }

    /// The provider would not take a receive: for now, or with an error for good.
    #[cold]
    pub(super) fn refused(&mut self, core: &mut Core, id: EndpointId, error: Option<Error>) {
        match error {
            None => {
                self.repost_later(id);
                core.waiters.activity.replan();
            }
            Some(error) if error.kind() == ErrorKind::ConnectionLost => core.end_link(id, None),
            Some(error) => core.end_link(id, Some(error)),
        }
    }
}

#[cold]
fn failed(core: &mut Core, id: EndpointId, completion: &Completion, room: usize) -> Option<Error> {
    if completion.has(sys::FI_REMOTE_WRITE) && completion.code == 0 {
        return None;
    }
    core.stats.errors += u64::from(completion.code != libc::ECANCELED);
    let room = room.saturating_sub(core.provider.prefix_size);
    let own_codes = core.provider.quirks.truncation_codes;
    if completion.code == 0
        || completion.code == sys::FI_ETRUNC as i32
        || own_codes.contains(&completion.provider_code)
    {
        if let Some(area) = post::overflow_for(&core.provider).and(overflow_area()) {
            // SAFETY: no reference into the overflow area is ever made.
            unsafe { area.discard_pages() };
        }
        let error = too_large(room);
        if core.provider.quirks.truncation == Truncation::DropsLink {
            // Another kind, so that a reader who skips oversized messages does not loop for ever.
            let cause = "the provider dropped the connection, because a message was too large";
            core.end_link(id, Some(Error::new(ErrorKind::ConnectionLost, cause)));
        }
        return Some(error);
    }
    let endpoint = &core.cm[id];
    match (endpoint.is_connection(), completion.code) {
        // The event queue will say why the handshake failed.
        (true, _) if endpoint.status() == Status::Connecting => {}
        (true, libc::ECANCELED) => core.end_link(id, None),
        (true, _) => {
            let error = completion.error().with_kind(ErrorKind::ConnectionLost);
            core.end_link(id, Some(error.with_hint("a message was cut off")));
        }
        (false, libc::ECANCELED) => {}
        (false, _) => log!(warn, error = %completion.error(), "a message was cut off"),
    }
    None
}
