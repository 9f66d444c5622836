//! Rendezvous and atomic requests that wait for a response, which rxm forgets when their connection closes.

use fabric_sys as sys;
use fnv::{FnvHashMap, FnvHashSet};

use super::structures::{RxmPkt, RxmTxBuf};

/// The requests of one endpoint, each with its MSG endpoint.
#[derive(Default)]
pub(super) struct Requests {
    /// rxm registers the parts of a large message itself, unless it demands that we do.
    pub(super) have_mrs: bool,
    /// rxm does not say when one is answered, so each stays until its buffer makes another, and its state
    /// tells whether it still waits.
    rendezvous: FnvHashMap<*mut RxmTxBuf, *mut sys::fid_ep>,
    /// Those that are unanswered, by `msg_id`.
    atomics: FnvHashMap<u64, (*mut RxmTxBuf, *mut sys::fid_ep)>,
    disconnected_rendezvous: FnvHashSet<*mut RxmTxBuf>,
    disconnected_atomics: Vec<u64>,
}

impl Requests {
    /// `msg_ep` is `None` if the core refused the request, which rxm then frees without changing its state.
    ///
    /// # Safety
    ///
    /// rxm has yet to hear the core's answer, and so still has the buffer.
    pub(super) unsafe fn note(&mut self, buf: *mut RxmTxBuf, msg_ep: Option<*mut sys::fid_ep>) {
        // SAFETY: the caller's promise.
        let (kind, id) = unsafe { ((*buf).pkt.kind, (*buf).pkt.msg_id) };
        if kind == RxmPkt::ATOMIC_REQUEST {
            self.disconnected_atomics.retain(|&other| other != id);
            return self.atomics.extend(msg_ep.map(|ep| (id, (buf, ep))));
        }
        self.disconnected_rendezvous.remove(&buf);
        match msg_ep {
            Some(msg_ep) => self.rendezvous.insert(buf, msg_ep),
            None => self.rendezvous.remove(&buf),
        };
    }

    #[inline]
    pub(super) fn note_atomic_response(&mut self, msg_id: u64) {
        self.atomics.remove(&msg_id);
    }

    /// The core has failed an operation with this context, which rxm then ends by itself.
    ///
    /// # Safety
    ///
    /// rxm has yet to hear of it, and so has not reused the buffer.
    pub(super) unsafe fn note_failure(&mut self, context: *mut RxmTxBuf) {
        self.atomics.retain(|_, (buf, _)| *buf != context);
        let was_connected = self.rendezvous.remove(&context).is_some();
        if self.disconnected_rendezvous.remove(&context) || was_connected {
            // SAFETY: the caller's promise, and the peer never got the request.
            unsafe { self.close_mrs(context) };
        }
    }

    pub(super) fn note_closed(&mut self, msg_ep: *mut sys::fid_ep) {
        let rendezvous = self.rendezvous.extract_if(|_, own| *own == msg_ep);
        (self.disconnected_rendezvous).extend(rendezvous.map(|(buf, _)| buf));
        let atomics = self.atomics.iter().filter(|(_, (_, own))| *own == msg_ep);
        self.disconnected_atomics.extend(atomics.map(|(id, _)| id));
    }

    /// Readies one request of a closed connection, if any still waits, to be reported to rxm as failed.
    ///
    /// # Safety
    ///
    /// The endpoint is open, and the core has nothing more to say of the connections that were closed.
    pub(super) unsafe fn take_disconnected(&mut self) -> Option<*mut RxmTxBuf> {
        while let Some(id) = self.disconnected_atomics.pop() {
            if let Some((buf, _)) = self.atomics.remove(&id) {
                return Some(buf);
            }
        }
        loop {
            let buf = self.disconnected_rendezvous.extract_if(|_| true).next()?;
            // SAFETY: rxm keeps its buffers until the endpoint closes. It uses one that waits only on a
            // response, and a peer with these workarounds sends none once the connection has closed.
            unsafe {
                self.close_mrs(buf);
                if (*buf).hdr.state == RxmTxBuf::RNDV_READ_DONE_WAIT {
                    // rxm takes a failure only in this state.
                    (*buf).hdr.state = RxmTxBuf::RNDV_TX;
                    return Some(buf);
                }
            }
        }
    }

    /// # Safety
    ///
    /// The endpoint is open, and about to close.
    pub(super) unsafe fn close_all_mrs(&self) {
        for &buf in self.rendezvous.keys().chain(&self.disconnected_rendezvous) {
            // SAFETY: rxm keeps its buffers until the endpoint closes.
            unsafe { self.close_mrs(buf) };
        }
    }

    /// rxm closes them only on a response. Otherwise the peer's key would go on reaching freed memory.
    ///
    /// # Safety
    ///
    /// rxm has the buffer, and need not serve its request any more.
    unsafe fn close_mrs(&self, buf: *mut RxmTxBuf) {
        // SAFETY: whatever else uses these words changes the state, even if the buffer has been freed
        // since. rxm leaves a null for each region that it closes, and passes over ours.
        unsafe {
            let waiting = [RxmTxBuf::RNDV_TX, RxmTxBuf::RNDV_READ_DONE_WAIT];
            if self.have_mrs && waiting.contains(&(*buf).hdr.state) {
                let mrs = (*buf).mrs.iter_mut().take((*buf).mr_count.into());
                for mr in mrs.filter(|mr| !mr.is_null()) {
                    sys::fi_close(std::mem::take(mr).cast());
                }
            }
        }
    }
}
