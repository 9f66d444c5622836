//! What rxm's waiting messages point to once their link has ended.
//!
//! The structures here are the heads of rxm's own, which are the same from 1.17 to 2.6.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::hash::{BuildHasher, RandomState};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use fabric_sys as sys;

/// rxm's record of a link, which is the context of the core's endpoint.
#[repr(C)]
pub(super) struct Record {
    state: c_int,
    peer: *mut Peer,
    pub(super) link: *mut sys::fid_ep,
    pub(super) endpoint: *mut sys::fid_ep,
}

#[repr(C)]
struct Peer {
    vector: *mut c_void,
    position: sys::fi_addr_t,
    node: *mut c_void,
    index: c_int,
}

/// The header of a message on the wire.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Packet {
    _version: u8,
    protocol: u8,
    _segment: [u8; 6],
    /// Its lower half is the sender's `Peer::index`.
    link_id: u64,
    message_id: u64,
    /// For a segment, its lowest bits say which part of the message that is.
    control: u64,
    _versions: [u8; 2],
    operation: u8,
    _operation_data: u8,
    flags: u32,
    size: u64,
    data: u64,
}

/// The packet holds the whole message.
const EAGER: u8 = 0;
/// The packet holds a part of it. Only peers that do not use this library send these.
const SEGMENT: u8 = 1;
/// The packet says where the receiver is to fetch the message.
const RENDEZVOUS: u8 = 2;
const ATOMIC_REQUEST: u8 = 4;
const ATOMIC_RESPONSE: u8 = 5;

const FIRST_SEGMENT: u64 = 1;
const TAGGED: u8 = 1;

/// One of rxm's receive buffers: its own words, one of which may point to a record, and then a packet.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Landing {
    pub(super) words: *mut *mut Record,
    pub(super) packet: *mut Packet,
}

/// The immediate data of the empty message that stands for one that can no longer be fetched.
static LOST: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

/// Whether this is a large message whose sender left before it was fetched.
#[inline]
pub(crate) fn is_lost(flags: u64, data: u64) -> bool {
    flags & sys::FI_REMOTE_CQ_DATA != 0 && data == *LOST
}

/// The graves of one endpoint, by the peer's position in the address vector.
#[derive(Default)]
pub(super) struct Graves(HashMap<sys::fi_addr_t, Grave>);

/// rxm points to it, so it is no `Box`.
struct Grave(NonNull<(Record, Peer)>);

impl Graves {
    /// Takes every message of an ended link away from its record.
    ///
    /// # Safety
    ///
    /// `record` is still rxm's, its link is closed, and the landings are this endpoint's.
    pub(super) unsafe fn bury(
        &mut self,
        record: *mut Record,
        landings: impl Iterator<Item = Landing>,
    ) {
        // SAFETY: the caller's promise.
        let Peer {
            position, index, ..
        } = unsafe { (*record).peer.read() };
        for landing @ Landing { packet, .. } in landings {
            // SAFETY: all of the landing is rxm's, and was zeroed when it was made. A packet is written
            // only if it came over the closed link, so nothing is arriving in it.
            unsafe {
                // Where nobody asks for sources, rxm finds the record by the packet, and only when it must.
                let word = landing.pointer_to(record);
                let link_id = (&raw const (*packet).link_id).read_volatile();
                if word.is_none() && link_id as c_int != index {
                    continue;
                }
                match (*packet).protocol {
                    EAGER => {}
                    RENDEZVOUS => (*packet).mark_as_lost(),
                    // Segments need more of a record than a grave has. The rest never wait.
                    _ => continue,
                }
                if let Some(word) = word {
                    let grave = self.0.entry(position);
                    *word = grave.or_insert_with(|| Grave::new(position)).record();
                }
            }
        }
    }
}

impl Record {
    /// # Safety
    ///
    /// `link` is open, and rxm opened it.
    pub(super) unsafe fn of(link: *mut sys::fid) -> *mut Self {
        // SAFETY: the caller's promise.
        unsafe { (*link).context.cast() }
    }

    /// The id that its packets carry, and its peer's position in the address vector.
    ///
    /// # Safety
    ///
    /// The record is still rxm's.
    #[inline]
    pub(super) unsafe fn id_and_source(&self) -> (usize, sys::fi_addr_t) {
        // SAFETY: the caller's promise; a record keeps its peer alive.
        unsafe { ((*self.peer).index as usize, (*self.peer).position) }
    }

    /// Whether the handshake has begun.
    pub(super) fn has_started(&self) -> bool {
        self.state != 0
    }

    /// No message can have come then.
    pub(super) fn is_connecting(&self) -> bool {
        self.state == 1
    }
}

impl Landing {
    /// The word, if any, that points to `record`.
    ///
    /// # Safety
    ///
    /// rxm still has the buffer, which was zeroed when it was made.
    pub(super) unsafe fn pointer_to(self, record: *mut Record) -> Option<*mut *mut Record> {
        let count = (self.packet.addr() - self.words.addr()) / size_of::<usize>();
        // SAFETY: the caller's promise.
        unsafe {
            (0..count)
                .map(|index| self.words.add(index))
                .find(|&word| *word == record)
        }
    }

    /// Keeps what it last held from being taken for a message that waits.
    ///
    /// # Safety
    ///
    /// It is about to be posted.
    #[inline]
    pub(super) unsafe fn clear(self) {
        // SAFETY: the caller's promise; a buffer has room for a header.
        unsafe { (*self.packet).link_id = u64::MAX };
    }
}

impl Packet {
    /// The packet in the receive buffer that has this context.
    #[inline]
    pub(super) fn at(context: *mut c_void, offset: usize) -> *mut Self {
        context.wrapping_byte_add(offset).cast()
    }

    #[inline]
    pub(super) fn link_id(&self) -> usize {
        self.link_id as u32 as usize
    }

    /// Whether a receive will complete for it.
    #[inline]
    pub(super) fn begins_message(&self) -> bool {
        matches!(self.protocol, EAGER | RENDEZVOUS)
            || self.protocol == SEGMENT && self.control & 3 == FIRST_SEGMENT
    }

    pub(super) fn is_tagged(&self) -> bool {
        self.operation == TAGGED
    }

    /// The id of the atomic that it asks for.
    #[inline]
    pub(super) fn requests_atomic(&self) -> Option<u64> {
        (self.protocol == ATOMIC_REQUEST).then_some(self.message_id)
    }

    /// The id of the atomic that it answers.
    #[inline]
    pub(super) fn answers_atomic(&self) -> Option<u64> {
        (self.protocol == ATOMIC_RESPONSE).then_some(self.message_id)
    }

    /// Whether the receiver has to fetch the message.
    pub(super) fn is_offer(&self) -> bool {
        self.protocol == RENDEZVOUS
    }

    /// rxm has no way to fail a waiting message that does not leak its receive.
    pub(super) fn mark_as_lost(&mut self) {
        (self.protocol, self.size, self.data) = (EAGER, 0, *LOST);
        self.flags |= sys::FI_REMOTE_CQ_DATA as u32;
    }
}

impl Grave {
    fn new(position: sys::fi_addr_t) -> Self {
        let record = Record {
            state: 0,
            peer: ptr::null_mut(),
            link: ptr::null_mut(),
            endpoint: ptr::null_mut(),
        };
        let peer = Peer {
            vector: ptr::null_mut(),
            position,
            node: ptr::null_mut(),
            index: -1,
        };
        let remains = NonNull::from(Box::leak(Box::new((record, peer))));
        // SAFETY: it was just made.
        unsafe { (*remains.as_ptr()).0.peer = &raw mut (*remains.as_ptr()).1 };
        Self(remains)
    }

    fn record(&self) -> *mut Record {
        // SAFETY: it lives as long as the grave.
        unsafe { &raw mut (*self.0.as_ptr()).0 }
    }
}

impl Drop for Grave {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and what pointed to it is gone with the endpoint.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
