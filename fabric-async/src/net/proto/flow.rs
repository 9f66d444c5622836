//! The counts of one end of a stream: what it may send, what it owes, and which claims are lies.

use super::broke_protocol;
use super::frame::{Header, Kind};
use crate::Result;

/// The most data frames that may be unacknowledged. Providers bound almost nothing themselves.
pub(crate) const FRAME_WINDOW: u64 = 64;
/// With this many unacknowledged frames the link is busy. A request in two writes stays below it, and
/// its reply acknowledges it for free.
const BUSY_FRAMES: u64 = 3;

#[derive(Debug)]
pub(crate) struct Flow {
    peer_token: u64,
    /// The bytes that may be written and not yet consumed, in each direction.
    window: u64,
    /// Our frames, bytes and rendezvous buffers.
    issued: Counts,
    /// How many of those the peer has received, consumed and returned.
    settled: Counts,
    /// `issued.frames` just after the last frame that wanted an answer.
    asked: u64,
    /// How many of the peer's we have received, consumed and returned.
    taken: Counts,
    /// `taken` as the peer was last told it.
    told: Counts,
    arrived_bytes: u64,
    owes_answer: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) frames: u64,
    pub(crate) bytes: u64,
    pub(crate) rendezvous_buffers: u64,
}

impl Flow {
    pub(crate) fn new(peer_token: u64, window: u32) -> Self {
        Self {
            peer_token,
            window: window.into(),
            issued: Counts::default(),
            settled: Counts::default(),
            asked: 0,
            taken: Counts::default(),
            told: Counts::default(),
            arrived_bytes: 0,
            owes_answer: false,
        }
    }

    #[inline]
    pub(crate) fn settled(&self) -> Counts {
        self.settled
    }

    #[inline]
    pub(crate) fn issued(&self) -> Counts {
        self.issued
    }

    pub(crate) fn bytes_consumed(&self) -> u64 {
        self.taken.bytes
    }

    pub(crate) fn loans_returned(&self) -> u64 {
        self.taken.rendezvous_buffers
    }

    #[inline]
    pub(crate) fn frames_received(&self) -> u64 {
        self.taken.frames
    }

    pub(crate) fn window(&self) -> usize {
        self.window as usize
    }

    /// How many more bytes may be written.
    #[inline]
    pub(crate) fn credit(&self) -> usize {
        (self.window - (self.issued.bytes - self.settled.bytes)) as usize
    }

    #[inline]
    pub(crate) fn unacknowledged(&self) -> u64 {
        self.issued.frames - self.settled.frames
    }

    #[inline]
    pub(crate) fn rendezvous_out(&self) -> usize {
        (self.issued.rendezvous_buffers - self.settled.rendezvous_buffers) as usize
    }

    /// Whether an answer is on its way, with which small writes can go together.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.asked > self.settled.frames
    }

    #[inline]
    pub(crate) fn wrote(&mut self, bytes: usize) {
        self.issued.bytes += bytes as u64;
    }

    pub(crate) fn lent(&mut self) {
        self.issued.rendezvous_buffers += 1;
    }

    /// Takes back the latest rendezvous buffer, of which the peer was never told.
    pub(crate) fn cancel_rendezvous(&mut self) {
        self.issued.rendezvous_buffers -= 1;
    }

    /// The header of a frame that is being sent. `is_full` says that it has no room for more data.
    #[inline]
    pub(crate) fn stamp(&mut self, kind: Kind, is_full: bool) -> Header {
        let sequence = self.issued.frames;
        self.issued.frames += u64::from(kind.is_numbered());
        let patience = if is_full {
            FRAME_WINDOW / 2
        } else {
            BUSY_FRAMES
        };
        let wants_answer = match kind {
            Kind::Data => !self.is_busy() && self.unacknowledged() >= patience,
            Kind::Finish | Kind::Closing | Kind::Close => true,
            Kind::Status | Kind::Tunnel => false,
            // The answer shows that the peer no longer reads what we lent.
            Kind::Reset => self.rendezvous_out() > 0,
        };
        if wants_answer {
            self.asked = self.issued.frames;
        }
        (self.told, self.owes_answer) = (self.taken, false);
        Header {
            token: self.peer_token,
            sequence: sequence as u32,
            received: self.taken.frames as u32,
            consumed: self.taken.bytes as u32,
            returned: self.taken.rendezvous_buffers as u16,
            kind,
            wants_answer,
            is_padded: false,
            has_unread: false,
            has_gap: false,
        }
    }

    /// The place in the order that a header names, unless that is before the first.
    #[inline]
    pub(crate) fn position(&self, header: &Header) -> Option<u64> {
        widen(header.sequence, self.taken.frames, u32::BITS)
    }

    /// Takes a header's claims, and gives the frame's place in the order.
    #[inline]
    pub(crate) fn admit(&mut self, header: &Header, payload: usize) -> Result<u64> {
        let (issued, settled) = (self.issued, self.settled);
        let settle = |what, claimed: Option<u64>, settled: u64, issued: u64| {
            let honest = claimed.filter(|&claimed| claimed <= issued);
            let lie = || broke_protocol(format!("it claims to have {what} more than was sent"));
            honest.map(|claimed| claimed.max(settled)).ok_or_else(lie)
        };
        let frames = widen(header.received, settled.frames, u32::BITS);
        let bytes = widen(header.consumed, settled.bytes, u32::BITS);
        let rendezvous_buffers = widen(
            header.returned.into(),
            settled.rendezvous_buffers,
            u16::BITS,
        );
        let settled = Counts {
            frames: settle("received", frames, settled.frames, issued.frames)?,
            bytes: settle("consumed", bytes, settled.bytes, issued.bytes)?,
            rendezvous_buffers: settle(
                "returned",
                rendezvous_buffers,
                settled.rendezvous_buffers,
                issued.rendezvous_buffers,
            )?,
        };

        // The last data, `Finish`, `Closing` and `Close` do not wait for the window.
        let sequence = (self.position(header))
            .filter(|&sequence| sequence <= self.taken.frames + FRAME_WINDOW + 4)
            .filter(|&sequence| sequence >= self.taken.frames || !header.kind.is_numbered())
            .ok_or_else(|| broke_protocol("a frame's number is outside the window"))?;
        if header.kind == Kind::Data {
            self.arrived_bytes += payload as u64;
            if self.arrived_bytes - self.told.bytes > self.window {
                return Err(broke_protocol("it sent more than its credit"));
            }
        }
        self.settled = settled;
        Ok(sequence)
    }

    /// A frame has had its turn.
    #[inline]
    pub(crate) fn accepted(&mut self, header: &Header) {
        self.taken.frames += u64::from(header.kind.is_numbered());
        self.owes_answer |= header.wants_answer;
    }

    #[inline]
    pub(crate) fn consumed(&mut self, bytes: usize) {
        self.taken.bytes += bytes as u64;
    }

    pub(crate) fn returned(&mut self) {
        self.taken.rendezvous_buffers += 1;
        self.owes_answer = true;
    }

    /// Whether the peer needs our counts now, rather than with the next data.
    #[inline]
    pub(crate) fn is_status_due(&self) -> bool {
        self.owes_answer || self.taken.bytes - self.told.bytes >= self.window / 4
    }
}

/// The count nearest to `near` whose lowest `bits` are `cut`, unless that would be negative.
#[inline]
fn widen(cut: u32, near: u64, bits: u32) -> Option<u64> {
    let spare_bits = u64::BITS - bits;
    let distance = (u64::from(cut).wrapping_sub(near) << spare_bits).cast_signed() >> spare_bits;
    near.checked_add_signed(distance)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cut_counts_widen_across_their_wrap_in_both_directions() {
        let wrap = 1 << 32;
        assert_eq!(widen(5, wrap - 3, 32), Some(wrap + 5));
        assert_eq!(widen(u32::MAX, wrap + 3, 32), Some(wrap - 1));
        assert_eq!(widen(2, 0x3_ffff, 16), Some(0x4_0002));
        assert_eq!(widen(u32::MAX, 0, 32), None);
    }
}
