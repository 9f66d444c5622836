//! The *tunnel*: a second stream of bytes beside the data, which carries RMA where no provider does.
//!
//! It has credits of its own, so that data which nobody reads holds no transfer up. Its frames have no numbers,
//! because the socket keeps them in order. Each starts with the count of bytes that its sender has consumed.

use bytes::{Buf, BufMut, BytesMut};

use super::{Machine, Side};
use crate::Result;
use crate::net::proto::broke_protocol;
use crate::net::proto::frame::Kind;

/// A sender pauses at this many bytes that the peer has not consumed.
const WINDOW: usize = 2 << 20;
/// It may finish the record that it has begun.
pub(crate) const TUNNEL_LIMIT: usize = WINDOW + (128 << 10);

/// The counts wrap.
#[derive(Default)]
pub(super) struct Tunnel {
    inbox: BytesMut,
    sent: u32,
    /// How much of that the peer has consumed.
    settled: u32,
    received: u32,
    consumed: u32,
    /// `consumed` as the peer was last told it.
    told: u32,
    /// The stream was closed, and the relay may have records that must go first.
    holds_close: bool,
}

impl Machine {
    pub(crate) fn has_tunnel(&self) -> bool {
        self.tunnel.is_some()
    }

    /// Whether bytes have come, or there is more room than `known`.
    pub(crate) fn has_tunnel_news(&self, known: usize) -> bool {
        self.tunnel_room() > known
            || (self.tunnel.as_ref()).is_some_and(|tunnel| !tunnel.inbox.is_empty())
    }

    /// Keeps the stream's end from overtaking what the relay has, until [`release_close`](Self::release_close).
    pub(crate) fn hold_close(&mut self) {
        if let Some(tunnel) = self.tunnel.as_mut().filter(|_| !self.is_dropped) {
            tunnel.holds_close = true;
            self.news[Side::Task as usize] = true;
        }
    }

    pub(crate) fn is_close_held(&self) -> bool {
        (self.tunnel.as_ref()).is_some_and(|tunnel| tunnel.holds_close)
    }

    pub(crate) fn release_close(&mut self) {
        if let Some(tunnel) = &mut self.tunnel {
            tunnel.holds_close = false;
            self.wind_down();
        }
    }

    pub(crate) fn tunnel_room(&self) -> usize {
        let unsettled = |tunnel: &Tunnel| tunnel.sent.wrapping_sub(tunnel.settled) as usize;
        WINDOW.saturating_sub(self.tunnel.as_deref().map_or(WINDOW, unsettled))
    }

    /// Takes the bytes that have come.
    pub(crate) fn read_tunnel(&mut self) -> BytesMut {
        (self.tunnel.as_mut())
            .map_or_else(BytesMut::new, |tunnel| std::mem::take(&mut tunnel.inbox))
    }

    /// Sends `bytes`, and notes that `consumed` more of those that were read are done with.
    pub(crate) fn write_tunnel(&mut self, bytes: &[u8], consumed: usize) {
        let Some(tunnel) = &mut self.tunnel else {
            return;
        };
        tunnel.consumed = tunnel.consumed.wrapping_add(consumed as u32);
        if bytes.is_empty() && (tunnel.consumed.wrapping_sub(tunnel.told) as usize) < WINDOW / 8 {
            return;
        }
        (tunnel.sent, tunnel.told) = (
            tunnel.sent.wrapping_add(bytes.len() as u32),
            tunnel.consumed,
        );
        let (told, mut payload) = (tunnel.told, Vec::new());
        let parts = bytes.chunks(self.payload_size - size_of::<u32>());
        for part in parts.chain(bytes.is_empty().then_some(bytes)) {
            payload.clear();
            payload.put_u32_le(told);
            payload.extend_from_slice(part);
            let header = self.flow.stamp(Kind::Tunnel, false);
            self.send_bare(&header, &payload);
        }
    }

    pub(super) fn accept_tunneled(&mut self, mut payload: &[u8]) -> Result<()> {
        let no_tunnel = || broke_protocol("it sent a Tunnel frame, and this stream has no tunnel");
        let tunnel = self.tunnel.as_mut().ok_or_else(no_tunnel)?;
        let settled = payload.try_get_u32_le().map_err(broke_protocol)?;
        if settled.wrapping_sub(tunnel.settled) > tunnel.sent.wrapping_sub(tunnel.settled) {
            return Err(broke_protocol(
                "it claims to have consumed more than was tunneled",
            ));
        }
        (tunnel.settled, tunnel.received) =
            (settled, tunnel.received.wrapping_add(payload.len() as u32));
        if tunnel.received.wrapping_sub(tunnel.told) as usize > TUNNEL_LIMIT {
            return Err(broke_protocol("it tunneled more than its credit"));
        }
        tunnel.inbox.extend_from_slice(payload);
        self.news[Side::Task as usize] = true;
        Ok(())
    }
}
