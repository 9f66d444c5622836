//! Messages that go straight between the caller and the rings of the built-in provider.
//!
//! A message that is taken this way needs no posted receive, no completion and no place in the pool. That is
//! right only while nothing else is waiting, and otherwise it takes the usual way.

use std::marker::PhantomData;

use bytes::BufMut;
use fabric_local::{Direct, Found};

use super::cm::Status;
use super::{Destination, Reactor};
use crate::base::ids::EndpointId;
use crate::mem::PeerId;

/// A message that is still in memory which its sender can change, and so can only be copied.
#[derive(Clone, Copy, Debug)]
pub struct Arrived<'a> {
    start: *const u8,
    len: usize,
    pub(crate) source: Option<PeerId>,
    ring: PhantomData<&'a [u8]>,
}

impl Arrived<'_> {
    /// The number of bytes that have not been copied yet.
    #[inline(always)]
    pub fn remaining(&self) -> usize {
        self.len
    }

    /// Copies as many of the next bytes as `out` has room for without growing.
    #[inline(always)]
    pub fn copy_to(&mut self, out: &mut impl BufMut) {
        if self.len > 0 {
            let room = out.chunk_mut();
            let count = room.len().min(self.len);
            // SAFETY: both ranges are valid for `count` bytes, which are then initialised. A sender that writes
            // meanwhile changes only which bytes arrive.
            unsafe {
                (room.as_mut_ptr()).copy_from_nonoverlapping(self.start, count);
                out.advance_mut(count);
            }
            self.skip(count);
        }
    }

    /// Passes over up to `count` bytes.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        let count = count.min(self.len);
        (self.start, self.len) = (self.start.wrapping_add(count), self.len - count);
    }
}

impl Reactor {
    /// Looks up to `looks` times for a message that the endpoint's pool would get next, and offers it to
    /// `accept`. It also gives the number of looks.
    #[inline(always)]
    pub(crate) fn take_direct<T>(
        &mut self,
        id: EndpointId,
        looks: usize,
        mut accept: impl FnMut(Arrived<'_>) -> Option<T>,
    ) -> (Option<T>, usize) {
        if self.rx.needs_repost() {
            self.rx.repost_all(&mut self.core);
        }
        let is_clear = !self.needs_polling() && self.rx.is_pool_empty(id);
        let (endpoint, stats) = (&self.core.cm[id], &mut self.core.stats);
        let is_clear = is_clear && endpoint.status() == Status::Open && !endpoint.is_closing();
        // SAFETY: the lock, and `accept` cannot reach the domain without it.
        let direct =
            (endpoint.raw().ok().filter(|_| is_clear)).and_then(|raw| unsafe { Direct::new(raw) });
        let Some(mut direct) = direct else {
            return (None, 0);
        };
        let (found, looks) = direct.take_message(looks, |source, start, len| {
            let arrived = Arrived {
                start,
                len,
                source: endpoint.peers().at(source),
                ring: PhantomData,
            };
            accept(arrived).inspect(|_| stats.count_received(len))
        });
        match found {
            Found::Message(taken) => (Some(taken), looks),
            Found::Nothing | Found::Work => (None, looks),
        }
    }

    /// Sends `parts` as one untagged message, if the built-in provider can copy it into a ring at once.
    #[inline(always)]
    pub(crate) fn send_direct(&mut self, to: Destination, parts: [&[u8]; 2]) -> bool {
        let endpoint = &self.core.cm[to.endpoint];
        let (Ok(true), Ok(raw)) = (self.tx.is_clear(&self.core, to), endpoint.raw()) else {
            return false;
        };
        let peer = endpoint.peers()[to.peer.index].destination();
        // SAFETY: the lock.
        let is_sent = unsafe { Direct::new(raw) }.is_some_and(|mut own| own.try_send(peer, parts));
        if is_sent {
            let len = parts[0].len() + parts[1].len();
            self.core.stats.count_sent(len);
            self.core.waiters.activity.note_size(len);
        }
        is_sent
    }
}
