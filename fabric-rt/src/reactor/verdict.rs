//! What the completion or the refusal of a receive means, whoever posted it.

use fabric_sys as sys;

use super::completions::Completion;
use super::endpoint::Status;
use super::unclaimed::too_large;
use super::{EndpointId, Reactor, post, rxm};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::foreign::log;
use crate::mem::{Envelope, overflow_area};
use crate::provider::Truncation;

/// A peek has no buffer, and so room for any message.
pub(super) const PEEK_ROOM: usize = usize::MAX;

impl Reactor {
    /// What the completion of a receive with `room` bytes means for its reader: a message, an error,
    /// or nothing. It ends the connection if the entry shows that it is over.
    #[inline]
    pub(super) fn interpret(
        &mut self,
        id: EndpointId,
        completion: &Completion,
        room: usize,
    ) -> Option<Result<Envelope>> {
        if completion.code != 0 || completion.len > room {
            return self.receive_failed(id, completion, room).map(Err);
        }
        // A write with immediate data used the receive up, and has been counted as an arrival. Or a
        // message did that never will be whole.
        if completion.has(sys::FI_REMOTE_WRITE) || rxm::is_lost(completion.flags, completion.data) {
            return None;
        }
        let endpoint = &mut self.endpoints[id.0];
        endpoint.heard = true;
        self.lease.note_size(completion.len);
        let size = completion.len.saturating_sub(self.provider.prefix_size);
        if room != PEEK_ROOM {
            self.stats.count_received(size);
        }
        Some(Ok(Envelope {
            size,
            source: endpoint.peer_at(completion.source),
            tag: None,
            immediate: completion
                .has(sys::FI_REMOTE_CQ_DATA)
                .then_some(completion.data),
        }))
    }

    /// The provider would not take a receive: for now, or with an error for good.
    #[cold]
    pub(super) fn receive_refused(&mut self, id: EndpointId, error: Option<Error>) {
        match error {
            None => {
                self.mark_hungry(id);
                self.lease.replan();
            }
            Some(error) if error.kind() == ErrorKind::ConnectionLost => self.end_link(id, None),
            Some(error) => self.end_link(id, Some(error)),
        }
    }

    #[cold]
    fn receive_failed(
        &mut self,
        id: EndpointId,
        completion: &Completion,
        room: usize,
    ) -> Option<Error> {
        if completion.has(sys::FI_REMOTE_WRITE) && completion.code == 0 {
            return None;
        }
        self.stats.errors += u64::from(completion.code != libc::ECANCELED);
        let room = room.saturating_sub(self.provider.prefix_size);
        let own_codes = self.provider.quirks.truncation_codes;
        if completion.code == 0
            || completion.code == sys::FI_ETRUNC as i32
            || own_codes.contains(&completion.provider_code)
        {
            if let Some(area) = post::overflow_for(&self.provider).and(overflow_area()) {
                // SAFETY: no reference into the overflow area is ever made.
                unsafe { area.discard_pages() };
            }
            let error = too_large(room);
            if self.provider.quirks.truncation == Truncation::DropsLink {
                // Another kind, so that a reader who skips oversized messages does not loop for ever.
                let cause = "the provider dropped the connection, because a message was too large";
                self.end_link(id, Some(Error::new(ErrorKind::ConnectionLost, cause)));
            }
            return Some(error);
        }
        let endpoint = &self.endpoints[id.0];
        match (endpoint.is_connection(), completion.code) {
            // The event queue will say why the handshake failed.
            (true, _) if endpoint.status == Status::Connecting => {}
            (true, libc::ECANCELED) => self.end_link(id, None),
            (true, _) => {
                let error = completion.error().with_kind(ErrorKind::ConnectionLost);
                self.end_link(id, Some(error.with_hint("a message was cut off")));
            }
            (false, libc::ECANCELED) => {}
            (false, _) => log!(warn, error = %completion.error(), "a message was cut off"),
        }
        None
    }
}
