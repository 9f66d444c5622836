//! What rxm's unexpected messages point to once their connection has closed.

use std::collections::HashMap;
use std::ffi::c_int;

use fabric_sys as sys;

use super::structures::{RxmConn, RxmPkt, RxmRxBuf, UtilPeerAddr};

/// The tombstones of one endpoint, by the peer's position in the address vector. Each comes from a box.
#[derive(Default)]
pub(super) struct Tombstones(HashMap<sys::fi_addr_t, *mut RxmConn>);

impl Tombstones {
    /// Takes every message of a closed connection away from `conn`, which rxm is about to reuse.
    ///
    /// # Safety
    ///
    /// `conn` is still rxm's, its MSG endpoint is closed, and the buffers are this endpoint's.
    pub(super) unsafe fn replace(
        &mut self,
        conn: *mut RxmConn,
        bufs: impl Iterator<Item = RxmRxBuf>,
    ) {
        // SAFETY: the caller's promise. A packet is written only if it came over the closed connection,
        // so nothing is arriving in it.
        unsafe {
            let (fi_addr, index) = ((*(*conn).peer).fi_addr, (*(*conn).peer).index);
            for buf in bufs {
                // Where nobody asks for sources, rxm finds the connection by the packet, and only when it must.
                let (word, pkt) = (buf.pointer_to(conn), buf.pkt());
                if word.is_none() && (&raw const (*pkt).conn_id).read_volatile() as c_int != index {
                    continue;
                }
                match (*pkt).kind {
                    RxmPkt::EAGER => {}
                    RxmPkt::RENDEZVOUS => (*pkt).mark_as_lost(),
                    // Segments need more of a connection than a tombstone has. The rest never wait.
                    _ => continue,
                }
                if let Some(word) = word {
                    *word = *self.0.entry(fi_addr).or_insert_with(|| {
                        Box::into_raw(Box::new(RxmConn {
                            peer: Box::into_raw(Box::new(UtilPeerAddr::of_departed(fi_addr))),
                            ..Default::default()
                        }))
                    });
                }
            }
        }
    }
}

impl Drop for Tombstones {
    fn drop(&mut self) {
        for &conn in self.0.values() {
            // SAFETY: both came from boxes, and what pointed to them is gone with the endpoint.
            drop(unsafe { Box::from_raw(Box::from_raw(conn).peer) });
        }
    }
}
