//! What is known of one rxm endpoint, and the pausing of a sender that has too many unexpected messages.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use fabric_sys as sys;
use smallvec::SmallVec;

use super::msg_cq::Entry;
use super::msg_ep::MsgEp;
use super::rendezvous::Reads;
use super::requests::Requests;
use super::structures::{self, RxmPkt, RxmRxBuf};
use super::tombstones::Tombstones;
use super::unexpected::Unexpected;

/// Shared by the hooks of one endpoint.
#[derive(Default)]
pub(super) struct Endpoint {
    /// `None` once it begins to close.
    pub(super) state: RefCell<Option<State>>,
    pub(super) is_hardware: bool,
    pub(super) has_hooked_cq: Cell<bool>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) tombstones: Tombstones,
    pub(super) requests: Requests,
    pub(super) reads: Reads,
    pub(super) unexpected: Unexpected,
    /// By the `conn_id` that their packets carry. An endpoint has two connections with itself.
    msg_eps: Vec<SmallVec<[Rc<MsgEp>; 1]>>,
    paused: Vec<Rc<MsgEp>>,
    pub(super) is_closing: bool,
}

impl Endpoint {
    /// Runs `work`, unless the endpoint is closed or the workarounds have turned themselves off.
    #[inline]
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.state.borrow_mut();
        (state.as_mut().filter(|_| structures::are_usable())).map(work)
    }
}

impl State {
    pub(super) fn note_opened(&mut self, msg_ep: &Rc<MsgEp>) {
        if self.msg_eps.len() <= msg_ep.conn_id {
            self.msg_eps.resize(msg_ep.conn_id + 1, SmallVec::new());
        }
        self.msg_eps[msg_ep.conn_id].push(Rc::clone(msg_ep));
    }

    pub(super) fn note_closed(&mut self, msg_ep: &Rc<MsgEp>) {
        self.msg_eps[msg_ep.conn_id].retain(|other| !Rc::ptr_eq(other, msg_ep));
        self.paused.retain(|other| !Rc::ptr_eq(other, msg_ep));
        self.requests.note_closed(msg_ep.fid);
        self.unexpected.note_closed(msg_ep.conn_id);
        for _ in 0..self.reads.note_closed(msg_ep) {
            self.unexpected.remove(Some(msg_ep.source()));
        }
    }

    /// # Safety
    ///
    /// The entry is from the core's queue, and rxm has yet to handle it.
    #[inline]
    pub(super) unsafe fn note_entry(&mut self, entry: &Entry) {
        if entry.flags & (sys::FI_RECV | sys::FI_REMOTE_WRITE) == sys::FI_RECV {
            let pkt = RxmRxBuf(entry.op_context).pkt();
            // 1.17 makes up the header of a message that tcp carried as a tagged one, and gives it no version.
            if entry.flags & sys::FI_TAGGED != 0 || RxmPkt::verify(pkt) {
                // SAFETY: the caller's promise; the buffer is rxm's, and nothing is arriving in it.
                self.note_pkt(unsafe { &*pkt });
            }
        } else if entry.flags & sys::FI_SEND != 0 {
            self.reads.note_sent(entry.op_context);
        }
    }

    #[inline]
    fn note_pkt(&mut self, pkt: &RxmPkt) {
        if pkt.kind == RxmPkt::ATOMIC_RESPONSE {
            return self.requests.note_atomic_response(pkt.msg_id);
        }
        let conn_id = pkt.conn_id as u32 as usize;
        let msg_eps = self.msg_eps.get(conn_id).filter(|_| pkt.begins_message());
        let Some(msg_eps @ [first, ..]) = msg_eps.map(SmallVec::as_slice) else {
            return;
        };
        let source = first.source();
        self.unexpected.add(conn_id, source);
        if self.unexpected.is_full(source) && !self.is_closing {
            (self.paused).extend(msg_eps.iter().filter(|one| one.pause()).cloned());
        }
    }

    pub(super) fn msg_eps(&self) -> impl Iterator<Item = &Rc<MsgEp>> {
        self.msg_eps.iter().flatten()
    }

    pub(super) fn note_inserted(&mut self, position: sys::fi_addr_t) {
        let msg_eps = self.msg_eps.iter().flatten();
        for msg_ep in msg_eps.filter(|one| one.source() == position) {
            self.unexpected.note_inserted(msg_ep.conn_id, position);
        }
        self.resume();
    }

    /// Resumes the senders that are below the limit again. An orderly close resumes all, because the
    /// acknowledgements that it waits for are behind what they have sent.
    #[inline]
    pub(super) fn resume(&mut self) {
        self.paused.retain(|msg_ep| {
            let is_full = self.unexpected.is_full(msg_ep.source()) && !self.is_closing;
            if !is_full {
                msg_ep.resume();
            }
            is_full
        });
    }
}
