//! Large sends and atomics that wait for their peer's answer, which rxm forgets when their link ends.
//!
//! The structure here is rxm's own, which is the same from 1.17 to 2.6.

use std::collections::{HashMap, HashSet};
use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use fabric_sys as sys;
use fnv::FnvBuildHasher;

use super::graves::Packet;

/// One of rxm's transmit buffers. Its address is the context of what rxm posts from it.
#[repr(C)]
pub(super) struct Offer {
    _scratch: sys::fi_context,
    state: c_int,
    _send: [u64; 3],
    /// Of the message's parts, where rxm has registered them itself.
    registrations: [*mut sys::fid_mr; 4],
    part_count: u8,
    _other_protocols: [u64; 37],
    packet: Packet,
}

/// The core has yet to say that it has sent the offer.
const SENDING: c_int = 6;
/// Only the peer's answer is missing.
const WAITING: c_int = 7;
/// The same for an atomic. It stays when the buffer is freed, so it only shows that the layout is right.
const WAITING_FOR_ATOMIC: c_int = 19;

/// The offers of one endpoint. rxm does not say when one is answered, so each stays until its buffer
/// makes another, and its state tells whether it still waits.
pub(super) struct Offers {
    /// It registers the parts of a large message itself, unless it demands that we do.
    rxm_registers: bool,
    links: HashMap<*mut Offer, *mut sys::fid, FnvBuildHasher>,
    orphans: HashSet<*mut Offer, FnvBuildHasher>,
    /// Those that are unanswered, by their id on the wire, each with its link.
    atomics: HashMap<u64, (*mut Offer, *mut sys::fid), FnvBuildHasher>,
    orphaned_atomics: Vec<u64>,
}

impl Offer {
    /// The buffer around a packet that rxm is sending, if it is an offer or an atomic. A debug build of
    /// libfabric has another layout, in which no state is found.
    ///
    /// # Safety
    ///
    /// `packet` is being sent.
    #[inline]
    pub(super) unsafe fn around(packet: *const c_void) -> Option<*mut Self> {
        // SAFETY: whatever rxm sends begins with a header, and it makes these only in transmit buffers.
        unsafe {
            let header = &*packet.cast::<Packet>();
            let states: &[c_int] = match header.requests_atomic() {
                Some(_) => &[WAITING_FOR_ATOMIC],
                None if header.is_offer() => &[SENDING, WAITING],
                None => return None,
            };
            let offer = packet.byte_sub(offset_of!(Self, packet)).cast::<Self>();
            states.contains(&(*offer).state).then_some(offer.cast_mut())
        }
    }

    /// rxm closes an offer's registrations only when it is answered. Otherwise the peer's key would go on
    /// reaching memory that has been freed.
    ///
    /// # Safety
    ///
    /// rxm has the buffer, registers for itself, and need not serve the offer any more.
    unsafe fn unregister(offer: *mut Self) {
        // SAFETY: whatever else uses these words changes the state, even if the buffer has been freed
        // since. rxm leaves a null for each registration that it closes, and passes over ours.
        unsafe {
            if matches!((*offer).state, SENDING | WAITING) {
                let count = (*offer).part_count.into();
                for slot in (*offer).registrations.iter_mut().take(count) {
                    if !slot.is_null() {
                        sys::fi_close(std::mem::take(slot).cast());
                    }
                }
            }
        }
    }
}

impl Offers {
    pub(super) fn new(rxm_registers: bool) -> Self {
        Self {
            rxm_registers,
            links: HashMap::default(),
            orphans: HashSet::default(),
            atomics: HashMap::default(),
            orphaned_atomics: Vec::new(),
        }
    }

    /// `link` is `None` if the core refused the offer, which rxm then frees without changing its state.
    ///
    /// # Safety
    ///
    /// rxm has yet to hear the core's answer, and so still has the buffer.
    pub(super) unsafe fn note(&mut self, offer: *mut Offer, link: Option<*mut sys::fid>) {
        // SAFETY: the caller's promise.
        if let Some(id) = unsafe { (*offer).packet.requests_atomic() } {
            self.orphaned_atomics.retain(|&other| other != id);
            return self.atomics.extend(link.map(|link| (id, (offer, link))));
        }
        self.orphans.remove(&offer);
        match link {
            Some(link) => self.links.insert(offer, link),
            None => self.links.remove(&offer),
        };
    }

    #[inline]
    pub(super) fn note_answer(&mut self, atomic: u64) {
        self.atomics.remove(&atomic);
    }

    /// The core has failed an operation with this context, which rxm then ends by itself.
    ///
    /// # Safety
    ///
    /// rxm has yet to hear of it, and so has not reused the buffer.
    pub(super) unsafe fn note_failure(&mut self, context: *mut Offer) {
        self.atomics.retain(|_, (offer, _)| *offer != context);
        let is_offer = self.links.remove(&context).is_some() | self.orphans.remove(&context);
        if is_offer && self.rxm_registers {
            // SAFETY: the caller's promise, and the peer never got the offer.
            unsafe { Offer::unregister(context) };
        }
    }

    /// `link` has been closed.
    pub(super) fn orphan(&mut self, link: *mut sys::fid) {
        let made_on_it = self.links.extract_if(|_, own| *own == link);
        self.orphans.extend(made_on_it.map(|(offer, _)| offer));
        let atomics = self.atomics.iter().filter(|(_, (_, own))| *own == link);
        self.orphaned_atomics.extend(atomics.map(|(id, _)| id));
    }

    /// Readies one orphan that still waits to be reported to rxm as a send that failed.
    ///
    /// # Safety
    ///
    /// The endpoint is open, and the core has nothing more to say of the links that were closed.
    pub(super) unsafe fn withdraw(&mut self) -> Option<*mut Offer> {
        while let Some(id) = self.orphaned_atomics.pop() {
            if let Some((offer, _)) = self.atomics.remove(&id) {
                return Some(offer);
            }
        }
        for offer in self.orphans.extract_if(|_| true) {
            // SAFETY: rxm keeps its buffers until the endpoint closes. It uses one that waits only on an
            // answer, and a guarded peer answers no offer of a link that has ended.
            unsafe {
                if self.rxm_registers {
                    Offer::unregister(offer);
                }
                if (*offer).state == WAITING {
                    // rxm takes a failure only in this state.
                    (*offer).state = SENDING;
                    return Some(offer);
                }
            }
        }
        None
    }

    /// # Safety
    ///
    /// The endpoint is open, and about to close.
    pub(super) unsafe fn unregister_all(&self) {
        if self.rxm_registers {
            for &offer in self.links.keys().chain(&self.orphans) {
                // SAFETY: rxm keeps its buffers until the endpoint closes.
                unsafe { Offer::unregister(offer) };
            }
        }
    }
}
