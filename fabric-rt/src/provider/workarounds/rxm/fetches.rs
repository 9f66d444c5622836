//! The large messages that rxm is reading from their senders.
//!
//! When such a read fails, rxm reports the receive as failed but never frees its place. So it is told that
//! the read worked, and the message is [marked as lost](Packet::mark_as_lost). Its acknowledgement then does
//! not go to the sender, and gets a completion of our making too.
//!
//! rxm would also put off a read or an acknowledgement that the core refuses for now, and forget it when the
//! link ends. So it is told that the core took it, and it is retried here.

use std::collections::VecDeque;
use std::ffi::c_void;

use fabric_sys as sys;
use fnv::FnvHashMap;

use super::graves::Packet;
use super::queue::Entry;

const TRY_AGAIN: isize = -(sys::FI_EAGAIN as isize);
const FAILED: isize = -(libc::ECONNRESET as isize);

#[derive(Default)]
pub(super) struct Fetches {
    /// By the context of their reads, which is the buffer that holds the sender's offer.
    all: FnvHashMap<*mut c_void, Fetch>,
    /// Entries that rxm gets in place of the core's.
    substitutes: VecDeque<Entry>,
    /// The posts that the core has refused for now, each with its context.
    postponed: Vec<(*mut c_void, Post)>,
}

type Post = Box<dyn Fn() -> isize>;

pub(super) struct Fetch {
    pub(super) link: *mut sys::fid_ep,
    /// The sender's position when the fetch began.
    pub(super) source: sys::fi_addr_t,
    pub(super) is_tagged: bool,
    packet: *mut Packet,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Reading,
    Lost,
    Acknowledging,
}

impl Fetches {
    /// Runs `post`, which reads a part of a message.
    ///
    /// # Safety
    ///
    /// `context` is a receive buffer of rxm's, whose packet is at `packet_offset`.
    pub(super) unsafe fn read(
        &mut self,
        (link, source): (*mut sys::fid_ep, sys::fi_addr_t),
        (context, packet_offset): (*mut c_void, usize),
        post: impl Fn() -> isize + 'static,
    ) {
        self.all.entry(context).or_insert(Fetch {
            link,
            source,
            packet: Packet::at(context, packet_offset),
            // SAFETY: the caller's promise.
            is_tagged: unsafe { Packet::at(context, packet_offset).read() }.is_tagged(),
            stage: Stage::Reading,
        });
        self.note_answer(context, post(), || Box::new(post));
    }

    /// Runs `post`, which sends with this context, unless that would acknowledge a lost message.
    #[inline]
    pub(super) fn send(
        &mut self,
        context: *mut c_void,
        post: impl Fn() -> isize + 'static,
    ) -> isize {
        let Some(fetch) = self.get(context) else {
            return post();
        };
        let returned = match std::mem::replace(&mut fetch.stage, Stage::Acknowledging) {
            Stage::Lost => FAILED,
            _ => post(),
        };
        self.note_answer(context, returned, || Box::new(post));
        0
    }

    /// Posts again what was refused, or fails it if rxm has closed its link.
    #[inline]
    pub(super) fn retry(&mut self, is_closed: impl Fn(*mut sys::fid_ep) -> bool) {
        if self.postponed.is_empty() {
            return;
        }
        for (context, post) in std::mem::take(&mut self.postponed) {
            if let Some(fetch) = self.all.get(&context) {
                let returned = if is_closed(fetch.link) {
                    FAILED
                } else {
                    post()
                };
                self.note_answer(context, returned, || post);
            }
        }
    }

    fn note_answer(&mut self, context: *mut c_void, returned: isize, post: impl FnOnce() -> Post) {
        match returned {
            0 => {}
            TRY_AGAIN => self.postponed.push((context, post())),
            _ => _ = self.mend(context),
        }
    }

    /// Turns the failure of the operation with this context into a success, if it is part of a fetch.
    pub(super) fn mend(&mut self, context: *mut c_void) -> bool {
        let Some(fetch) = self.get(context) else {
            return false;
        };
        let flags = match fetch.stage {
            // The message itself is whole.
            Stage::Acknowledging => sys::FI_SEND,
            Stage::Reading | Stage::Lost => {
                fetch.stage = Stage::Lost;
                // SAFETY: rxm keeps the buffer until the fetch is acknowledged.
                unsafe { (*fetch.packet).mark_as_lost() };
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
        let is_its = |context: &_| self.all.get(context).is_none_or(|one| one.link == link);
        self.postponed.retain(|(context, _)| !is_its(context));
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ptr;
    use std::rc::Rc;

    use super::*;

    #[test]
    fn what_the_core_refused_is_retried_and_ends_with_its_link() {
        let mut buffer = [0_u64; 16];
        let context = buffer.as_mut_ptr().cast();
        let (mut fetches, attempts) = (Fetches::default(), Rc::new(Cell::new(0)));
        let counted = Rc::clone(&attempts);
        let refuse = move || {
            counted.set(counted.get() + 1);
            TRY_AGAIN
        };
        // SAFETY: the buffer holds a packet of zeros.
        unsafe { fetches.read((ptr::null_mut(), 0), (context, 0), refuse.clone()) };
        fetches.retry(|_| false);
        assert!(attempts.get() == 2 && !fetches.has_substitute());

        fetches.retry(|_| true);
        let flags = |fetches: &mut Fetches| fetches.next_substitute().map(|entry| entry.flags);
        assert_eq!(flags(&mut fetches), Some(sys::FI_RMA | sys::FI_READ));
        assert_eq!(fetches.send(context, refuse), 0);
        assert_eq!(
            (attempts.get(), flags(&mut fetches)),
            (2, Some(sys::FI_SEND))
        );
    }
}
