//! The private structures of rxm that we rely on, as they are from 1.17 to 2.6, and the checks of them.
//!
//! The first instance of each is compared with values that we know by other means. No check can fault.

use std::ffi::{c_int, c_void};
use std::hash::{BuildHasher, RandomState};
use std::mem::offset_of;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fabric_sys as sys;

use crate::provider::workarounds::layout::{Layout, read};

const LOSS: &str = "a peer that leaves may crash this process or leave transfers pending for ever, and \
    unreceived messages may take any amount of memory";
static DOMAIN: Layout = Layout::new("rxm_domain", LOSS);
static CONN: Layout = Layout::new("rxm_conn", LOSS);
static RX_BUF: Layout = Layout::new("rxm_rx_buf", LOSS);
static PKT: Layout = Layout::new("rxm_pkt", LOSS);
static RENDEZVOUS_TX_BUF: Layout = Layout::new(
    "rxm_tx_buf",
    "a large send to a peer that dies keeps its buffer until the endpoint closes",
);
static ATOMIC_TX_BUF: Layout = Layout::new(
    "rxm_tx_buf",
    "an atomic on a peer that dies keeps its buffer until the endpoint closes",
);

/// Whether the structures that all the workarounds need have passed their checks so far.
#[inline]
pub(super) fn are_usable() -> bool {
    !(CONN.has_failed() || RX_BUF.has_failed() || PKT.has_failed())
}

/// Finds the core provider's domain among the words of rxm's, by the unique context that they share.
pub(super) fn msg_domain_of(domain: *mut sys::fid_domain) -> Option<*mut sys::fid_domain> {
    const MOST_WORDS: usize = 128;
    let words = (0..MOST_WORDS).map(|index| domain.cast::<*mut sys::fid>().wrapping_add(index));
    DOMAIN.verify(|| {
        let context = fid_at(domain, sys::FI_CLASS_DOMAIN)?.context;
        let has_context = |fid: sys::fid| fid.context == context;
        // SAFETY: any bytes are a pointer.
        let others = words.map_while(|word| unsafe { read(word) }.map(|fid| fid.cast()));
        (others.filter(|&other| other != domain))
            .find(|&other| fid_at(other, sys::FI_CLASS_DOMAIN).is_some_and(has_context))
    })
}

fn fid_at<T>(address: *mut T, class: u32) -> Option<sys::fid> {
    // SAFETY: it holds only numbers and raw pointers.
    unsafe { read(address.cast::<sys::fid>()) }.filter(|fid| fid.fclass == class as usize)
}

/// The head of `rxm_conn`, which is the context of a MSG endpoint.
#[derive(Default)]
#[repr(C)]
pub(super) struct RxmConn {
    pub(super) state: c_int,
    pub(super) peer: *mut UtilPeerAddr,
    pub(super) msg_ep: *mut sys::fid_ep,
    pub(super) ep: *mut sys::fid_ep,
}

/// The head of `util_peer_addr`.
#[derive(Default)]
#[repr(C)]
pub(super) struct UtilPeerAddr {
    av: *mut sys::fid_av,
    pub(super) fi_addr: sys::fi_addr_t,
    _node: usize,
    /// The `conn_id` of the packets that this peer sends us.
    pub(super) index: c_int,
    refcnt: c_int,
    /// The family, the port, and four more bytes.
    addr: [u16; 4],
}

impl RxmConn {
    pub(super) const IDLE: c_int = 0;
    pub(super) const CONNECTING: c_int = 1;

    /// rxm is opening a MSG endpoint for `conn`, whose peer is at some port of `destination`.
    pub(super) fn verify(conn: *const Self, destination: *const c_void) -> bool {
        CONN.verify_once(|| Self::matches(conn, destination))
    }

    fn matches(conn: *const Self, destination: *const c_void) -> Option<bool> {
        // SAFETY: all three hold only numbers and raw pointers.
        let (conn, addr) = unsafe { (read(conn)?, read(destination.cast::<[u16; 4]>())?) };
        // SAFETY: as above.
        let peer = unsafe { read(conn.peer)? };
        fid_at(conn.ep, sys::FI_CLASS_EP).and(fid_at(peer.av, sys::FI_CLASS_AV))?;
        let is_new = conn.state == Self::IDLE && conn.msg_ep.is_null();
        let is_position = peer.fi_addr == sys::FI_ADDR_NOTAVAIL || peer.fi_addr >> 32 == 0;
        let has_address = peer.addr[0] == addr[0] && peer.addr[2..] == addr[2..];
        // The connection holds one reference, and the address vector or the request another.
        Some(is_new && is_position && has_address && peer.index >= 0 && peer.refcnt >= 2)
    }
}

impl UtilPeerAddr {
    pub(super) fn of_departed(fi_addr: sys::fi_addr_t) -> Self {
        let mut peer = Self::default();
        (peer.fi_addr, peer.index) = (fi_addr, -1);
        peer
    }
}

/// The head of `rxm_pkt`, which begins every message on the wire.
#[repr(C)]
pub(super) struct RxmPkt {
    ctrl_version: u8,
    pub(super) kind: u8,
    _segment: [u8; 6],
    pub(super) conn_id: u64,
    pub(super) msg_id: u64,
    ctrl_data: u64,
    op_version: u8,
    _rx_index: u8,
    op: u8,
    flags: u32,
    size: u64,
    data: u64,
    _tag: u64,
}

/// The immediate data of the empty message that replaces one that can no longer be read.
static LOST: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

/// Whether this is a large message whose sender left before it was read.
#[inline]
pub(crate) fn is_lost(flags: u64, data: u64) -> bool {
    flags & sys::FI_REMOTE_CQ_DATA != 0 && data == *LOST
}

impl RxmPkt {
    pub(super) const EAGER: u8 = 0;
    /// Only peers that do not use this library send these.
    const SEGMENT: u8 = 1;
    pub(super) const RENDEZVOUS: u8 = 2;
    pub(super) const ATOMIC_REQUEST: u8 = 4;
    pub(super) const ATOMIC_RESPONSE: u8 = 5;

    /// rxm connects only to peers that have its own versions of the protocol.
    #[inline]
    pub(super) fn verify(pkt: *const Self) -> bool {
        PKT.verify_once(|| {
            // SAFETY: it holds only numbers.
            unsafe { read(pkt) }.map(|pkt| (pkt.ctrl_version, pkt.op_version) == (4, 2))
        })
    }

    /// Whether a receive will complete for it.
    #[inline]
    pub(super) fn begins_message(&self) -> bool {
        let is_first_segment = self.kind == Self::SEGMENT && self.ctrl_data & 3 == 1;
        matches!(self.kind, Self::EAGER | Self::RENDEZVOUS) || is_first_segment
    }

    pub(super) fn is_tagged(&self) -> bool {
        self.op == 1
    }

    /// rxm has no way to fail an unexpected message that does not leak its receive.
    pub(super) fn mark_as_lost(&mut self) {
        (self.kind, self.size, self.data) = (Self::EAGER, 0, *LOST);
        self.flags |= sys::FI_REMOTE_CQ_DATA as u32;
    }
}

/// `rxm_buf`, which begins every buffer. Its address is the context of what rxm posts with that buffer.
#[repr(C)]
pub(super) struct RxmBuf {
    _context: sys::fi_context,
    pub(super) state: c_int,
}

/// A pointer to an `rxm_rx_buf`: some words, one of which may point to a connection, and then a packet.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RxmRxBuf(pub(super) *mut c_void);

/// It differs between versions.
static RX_PKT_OFFSET: AtomicUsize = AtomicUsize::new(0);

impl RxmRxBuf {
    const RX: c_int = 3;

    /// rxm is posting `len` bytes at `pkt`, with this buffer as the context.
    #[inline]
    pub(super) fn verify(self, pkt: *mut c_void, len: usize) -> bool {
        RX_BUF.verify_once(|| {
            let offset = pkt.addr().wrapping_sub(self.0.addr());
            RX_PKT_OFFSET.store(offset, Relaxed);
            // SAFETY: it holds only numbers and raw pointers.
            let state = unsafe { read(self.0.cast::<RxmBuf>()) }?.state;
            let is_near = (size_of::<RxmBuf>()..512).contains(&offset) && offset.is_multiple_of(8);
            Some(is_near && state == Self::RX && len >= size_of::<RxmPkt>())
        })
    }

    #[inline]
    pub(super) fn pkt(self) -> *mut RxmPkt {
        (self.0.wrapping_byte_add(RX_PKT_OFFSET.load(Relaxed))).cast()
    }

    /// The word, if any, that points to `target`.
    ///
    /// # Safety
    ///
    /// rxm still has the buffer, which was zeroed when it was made.
    pub(super) unsafe fn pointer_to<T>(self, target: *mut T) -> Option<*mut *mut T> {
        let count = RX_PKT_OFFSET.load(Relaxed) / size_of::<usize>();
        let mut words = (0..count).map(|index| self.0.cast::<*mut T>().wrapping_add(index));
        // SAFETY: the caller's promise.
        words.find(|&word| unsafe { *word } == target)
    }
}

/// `rxm_tx_buf`, as it is in a build of libfabric without debugging.
#[repr(C)]
pub(super) struct RxmTxBuf {
    pub(super) hdr: RxmBuf,
    _send: [u64; 3],
    /// Of the message's parts, where rxm has registered them itself.
    pub(super) mrs: [*mut sys::fid_mr; 4],
    pub(super) mr_count: u8,
    _write_rndv: [u64; 37],
    pub(super) pkt: RxmPkt,
    /// In a rendezvous request: the address, length and key of each part, and their number.
    parts: [[u64; 3]; 4],
    part_count: u8,
}

impl RxmTxBuf {
    /// The core has yet to say that it has sent the request.
    pub(super) const RNDV_TX: c_int = 6;
    /// Only the peer's response is missing.
    pub(super) const RNDV_READ_DONE_WAIT: c_int = 7;
    const ATOMIC_RESP_WAIT: c_int = 19;

    /// The buffer around `pkt`, if that is a request. rxm is sending it with `context`, or injecting it.
    ///
    /// # Safety
    ///
    /// `pkt` is readable.
    #[inline]
    pub(super) unsafe fn around(
        pkt: *const RxmPkt,
        context: *mut c_void,
        has_mrs: bool,
    ) -> Option<*mut Self> {
        // SAFETY: the caller's promise.
        let layout = match unsafe { (*pkt).kind } {
            RxmPkt::RENDEZVOUS => &RENDEZVOUS_TX_BUF,
            RxmPkt::ATOMIC_REQUEST => &ATOMIC_TX_BUF,
            _ => return None,
        };
        let buf = pkt
            .wrapping_byte_sub(offset_of!(Self, pkt))
            .cast::<Self>()
            .cast_mut();
        (layout.verify_once(|| Self::matches(buf, context, has_mrs))).then_some(buf)
    }

    fn matches(address: *mut Self, context: *mut c_void, has_mrs: bool) -> Option<bool> {
        // SAFETY: it holds only numbers and raw pointers.
        let buf = unsafe { read(address)? };
        let is_rendezvous = buf.pkt.kind == RxmPkt::RENDEZVOUS;
        let state = match is_rendezvous {
            true if context.is_null() => Self::RNDV_READ_DONE_WAIT,
            true => Self::RNDV_TX,
            false => Self::ATOMIC_RESP_WAIT,
        };
        let has_key = |(&mr, [.., key]): (&*mut sys::fid_mr, [u64; 3])| {
            // SAFETY: as above.
            unsafe { read(mr) }.is_some_and(|mr| mr.key == key)
        };
        let mut parts = buf.mrs.iter().zip(buf.parts).take(buf.part_count.into());
        let has_parts = buf.mr_count == buf.part_count && (!has_mrs || parts.all(has_key));
        let is_context = context.is_null() || context == address.cast();
        Some(is_context && buf.hdr.state == state && (!is_rendezvous || has_parts))
    }
}
