//! The large messages that rxm is reading from their senders.
//!
//! When such a read fails, rxm reports the receive as failed but never frees its entry. So it is told that
//! the read worked, and the message is marked as lost. Its acknowledgement then does not go to the sender,
//! and gets a synthetic completion too.
//!
//! rxm would also defer a read or an acknowledgement that the core refuses for now, and forget it when the
//! connection closes. So it is told that the core took it, and it is retried here.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::rc::Rc;

use fabric_sys as sys;
use fnv::FnvHashMap;

use super::msg_cq::Entry;
use super::msg_ep::MsgEp;
use super::structures::RxmRxBuf;

const TRY_AGAIN: isize = -(sys::FI_EAGAIN as isize);
const FAILED: isize = -(libc::ECONNRESET as isize);

#[derive(Default)]
pub(super) struct Reads {
    /// By their context, which is the buffer that holds the sender's request.
    all: FnvHashMap<*mut c_void, Read>,
    /// Entries that rxm gets in place of the core's.
    pub(super) synthetic: VecDeque<Entry>,
    /// The posts that the core has refused for now, each with its context.
    deferred: Vec<(*mut c_void, Post)>,
}

type Post = Box<dyn Fn() -> isize>;

struct Read {
    msg_ep: Rc<MsgEp>,
    /// The sender's position when the read began.
    source: sys::fi_addr_t,
    is_tagged: bool,
    stage: Stage,
}

enum Stage {
    Reading,
    Lost,
    Acknowledging,
}

impl Reads {
    /// Runs `post`, which reads a part of a message.
    ///
    /// # Safety
    ///
    /// `buf` holds the sender's request.
    pub(super) unsafe fn read(&mut self, msg_ep: &Rc<MsgEp>, buf: RxmRxBuf, post: Post) {
        self.all.entry(buf.0).or_insert(Read {
            msg_ep: Rc::clone(msg_ep),
            source: msg_ep.source(),
            // SAFETY: the caller's promise.
            is_tagged: unsafe { (*buf.pkt()).is_tagged() },
            stage: Stage::Reading,
        });
        self.note_result(buf.0, post(), || post);
    }

    /// Runs `post`, which sends with this context, unless that would acknowledge a lost message.
    #[inline]
    pub(super) fn send(
        &mut self,
        context: *mut c_void,
        post: impl Fn() -> isize + 'static,
    ) -> isize {
        let Some(read) = self.all.get_mut(&context) else {
            return post();
        };
        let returned = match std::mem::replace(&mut read.stage, Stage::Acknowledging) {
            Stage::Lost => FAILED,
            _ => post(),
        };
        self.note_result(context, returned, || Box::new(post));
        0
    }

    /// Posts again what was refused, or fails it if rxm has closed its connection.
    #[inline]
    pub(super) fn retry(&mut self) {
        if self.deferred.is_empty() {
            return;
        }
        for (context, post) in std::mem::take(&mut self.deferred) {
            if let Some(Read { msg_ep, .. }) = self.all.get(&context) {
                let returned = if msg_ep.is_closed() { FAILED } else { post() };
                self.note_result(context, returned, || post);
            }
        }
    }

    fn note_result(&mut self, context: *mut c_void, returned: isize, post: impl FnOnce() -> Post) {
        match returned {
            0 => {}
            TRY_AGAIN => self.deferred.push((context, post())),
            _ => _ = self.mask_failure(context),
        }
    }

    /// Turns the failure of the operation with this context into a success, if it is one of these.
    pub(super) fn mask_failure(&mut self, context: *mut c_void) -> bool {
        let Some(read) = self.all.get_mut(&context) else {
            return false;
        };
        let flags = match read.stage {
            // The message itself is whole.
            Stage::Acknowledging => sys::FI_SEND,
            Stage::Reading | Stage::Lost => {
                read.stage = Stage::Lost;
                // SAFETY: rxm keeps the buffer until the read is acknowledged.
                unsafe { (*RxmRxBuf(context).pkt()).mark_as_lost() };
                sys::FI_RMA | sys::FI_READ
            }
        };
        self.synthetic.push_back(Entry {
            op_context: context,
            flags,
            ..Default::default()
        });
        true
    }

    /// rxm completes the receive when it hears that the acknowledgement was sent.
    #[inline]
    pub(super) fn note_sent(&mut self, context: *mut c_void) {
        if !self.all.is_empty() {
            self.all.remove(&context);
        }
    }

    /// Forgets the reads of a closed connection, and gives their number. No receive will complete for them.
    pub(super) fn note_closed(&mut self, msg_ep: &Rc<MsgEp>) -> usize {
        let its_own = (self.all).extract_if(|_, read| Rc::ptr_eq(&read.msg_ep, msg_ep));
        let count = its_own.count();
        (self.deferred).retain(|(context, _)| self.all.contains_key(context));
        count
    }

    /// Each source that the messages of a peer may have, if an untagged one of its is being read.
    pub(super) fn untagged_sources(&self) -> Vec<sys::fi_addr_t> {
        let untagged = self.all.values().filter(|read| !read.is_tagged);
        (untagged.flat_map(|read| [read.source, read.msg_ep.source()])).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::super::structures::{RxmConn, UtilPeerAddr};
    use super::*;

    #[test]
    fn what_the_core_refused_is_retried_and_ends_with_its_connection() {
        let (mut buffer, mut peer) = ([0_u64; 128], UtilPeerAddr::default());
        let context = buffer.as_mut_ptr().cast();
        let mut conn = RxmConn {
            peer: &raw mut peer,
            ..Default::default()
        };
        // SAFETY: the connection outlives it, and nothing here calls the core.
        let msg_ep = unsafe { MsgEp::new(std::ptr::null_mut(), &raw mut conn, Rc::default()) };
        let (mut reads, attempts) = (Reads::default(), Rc::new(Cell::new(0)));
        let counted = Rc::clone(&attempts);
        let refuse = move || {
            counted.set(counted.get() + 1);
            TRY_AGAIN
        };
        // SAFETY: the buffer holds a packet of zeros.
        unsafe { reads.read(&msg_ep, RxmRxBuf(context), Box::new(refuse.clone())) };
        reads.retry();
        assert!(attempts.get() == 2 && reads.synthetic.is_empty());

        msg_ep.mark_as_closed();
        reads.retry();
        let flags = |reads: &mut Reads| reads.synthetic.pop_front().map(|entry| entry.flags);
        assert_eq!(flags(&mut reads), Some(sys::FI_RMA | sys::FI_READ));
        assert_eq!(reads.send(context, refuse), 0);
        assert_eq!((attempts.get(), flags(&mut reads)), (2, Some(sys::FI_SEND)));
    }
}
