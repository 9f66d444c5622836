//! The large messages that rxm is reading from their senders.
//!
//! When such a read fails, rxm reports the receive as failed but never frees its place. So it is told that
//! the read worked, and the message is [marked as lost](Packet::mark_as_lost). Its acknowledgement then does
//! not go to the sender, and gets a completion of our making too.

use std::collections::VecDeque;
use std::ffi::c_void;

use fabric_sys as sys;
use fnv::FnvHashMap;

use super::graves::Packet;
use super::queue::Entry;

const TRY_AGAIN: isize = -(sys::FI_EAGAIN as isize);

#[derive(Default)]
pub(super) struct Fetches {
    /// By the context of their reads, which is the buffer that holds the sender's offer.
    all: FnvHashMap<*mut c_void, Fetch>,
    /// Entries that rxm gets in place of the core's.
    substitutes: VecDeque<Entry>,
}

pub(super) struct Fetch {
    pub(super) link: *mut sys::fid_ep,
    /// The sender's position when the fetch began.
    pub(super) source: sys::fi_addr_t,
    pub(super) is_tagged: bool,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Reading,
    /// rxm has put a read off. It drops that if the link ends, so only an error would end the receive.
    Deferred,
    Lost,
    Acknowledging,
}

impl Fetches {
    /// Takes the core's answer to a read, and gives the one for rxm.
    ///
    /// # Safety
    ///
    /// `context` is a receive buffer of rxm's, whose packet is at `packet_offset`.
    pub(super) unsafe fn note_read(
        &mut self,
        (link, source): (*mut sys::fid_ep, sys::fi_addr_t),
        (context, packet_offset): (*mut c_void, usize),
        returned: isize,
    ) -> isize {
        let fetch = self.all.entry(context).or_insert(Fetch {
            link,
            source,
            // SAFETY: the caller's promise.
            is_tagged: unsafe { Packet::at(context, packet_offset).read() }.is_tagged(),
            stage: Stage::Reading,
        });
        match returned {
            0 => 0,
            TRY_AGAIN if fetch.stage != Stage::Lost => {
                fetch.stage = Stage::Deferred;
                returned
            }
            // SAFETY: the caller's promise.
            _ if unsafe { self.mend(context, packet_offset) } => 0,
            _ => returned,
        }
    }

    /// Runs `post`, which sends with this context, unless that would acknowledge a lost message.
    #[inline]
    pub(super) fn send(&mut self, context: *mut c_void, post: impl FnOnce() -> isize) -> isize {
        let Some(fetch) = self.get(context) else {
            return post();
        };
        let returned = (fetch.stage != Stage::Lost).then(post);
        fetch.stage = Stage::Acknowledging;
        returned
            .filter(|returned| [0, TRY_AGAIN].contains(returned))
            .unwrap_or_else(|| {
                self.substitute(context, sys::FI_SEND);
                0
            })
    }

    /// Turns the failure of the operation with this context into a success, if it is part of a fetch.
    ///
    /// # Safety
    ///
    /// The packet of each of rxm's receive buffers is at `packet_offset`.
    pub(super) unsafe fn mend(&mut self, context: *mut c_void, packet_offset: usize) -> bool {
        let Some(fetch) = self.get(context) else {
            return false;
        };
        let flags = match fetch.stage {
            Stage::Deferred => return false,
            // The message itself is whole.
            Stage::Acknowledging => sys::FI_SEND,
            Stage::Reading | Stage::Lost => {
                fetch.stage = Stage::Lost;
                // SAFETY: the caller's promise; rxm keeps the buffer until the fetch is acknowledged.
                unsafe { (*Packet::at(context, packet_offset)).mark_as_lost() };
                sys::FI_RMA | sys::FI_READ
            }
        };
        self.substitute(context, flags);
        true
    }

    /// rxm completes the receive when it hears that the acknowledgement was sent.
    #[inline]
    pub(super) fn note_sent(&mut self, context: *mut c_void) {
        if !self.all.is_empty() {
            self.all.remove(&context);
        }
    }

    pub(super) fn has_substitute(&self) -> bool {
        !self.substitutes.is_empty()
    }

    #[inline]
    pub(super) fn next_substitute(&mut self) -> Option<Entry> {
        self.substitutes.pop_front()
    }

    /// Forgets the fetches of a link that is closing. No receive will complete with their messages.
    pub(super) fn abandon(&mut self, link: *mut sys::fid_ep) -> impl Iterator<Item = Fetch> {
        (self.all.extract_if(move |_, fetch| fetch.link == link)).map(|(_, fetch)| fetch)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Fetch> {
        self.all.values()
    }

    #[inline]
    fn get(&mut self, context: *mut c_void) -> Option<&mut Fetch> {
        match self.all.is_empty() {
            true => None,
            false => self.all.get_mut(&context),
        }
    }

    fn substitute(&mut self, op_context: *mut c_void, flags: u64) {
        self.substitutes.push_back(Entry {
            op_context,
            flags,
            ..Default::default()
        });
    }
}
