//! What takes a stream's frames to its peer.

use std::task::Poll;

use super::Header;
use crate::{Buffer, Error, Result, Transfer};

pub(crate) enum Frame {
    Heap(Vec<u8>),
    Registered(Buffer),
}

pub(crate) enum Sending {
    Heap(Transfer<Vec<u8>>),
    Registered(Transfer<Buffer>),
}

/// How a send ended. After an error, the frame is missing if the provider still has it.
pub(crate) type Sent = std::result::Result<Frame, (Error, Option<Frame>)>;

/// Sends frames without ever waiting: credits bound what it has to queue. It may reorder them.
pub(crate) trait Carrier: Send {
    /// The largest payload that goes by a much cheaper way than others, if there is such a way.
    fn quick_payload(&self) -> usize {
        0
    }

    /// Whether RMA has no other way than its frames, which it keeps in order.
    fn has_tunnel(&self) -> bool {
        false
    }

    /// Adds to the payload of the next data frame.
    fn hold(&mut self, bytes: &[u8]);

    /// Sends all that is held as one frame.
    fn send_held(&mut self, header: &Header) -> Result<()>;

    /// Sends `payload` as one data frame, while nothing is held.
    fn send_data(&mut self, header: &Header, payload: &[u8]) -> Result<()> {
        self.send_bare(header, payload)
    }

    /// Sends a frame past what is held.
    fn send_bare(&mut self, header: &Header, payload: &[u8]) -> Result<()>;

    /// Sends a frame that is not worth waking the peer for.
    fn send_heartbeat(&mut self, header: &Header) -> Result<()> {
        self.send_bare(header, &[])
    }

    /// Whether so many sends are unfinished that the writer should await the oldest.
    fn is_congested(&self) -> bool {
        false
    }

    /// Hands over the oldest send if it is congested, to be polled outside the stream's lock.
    fn take_overdue(&mut self) -> Option<Sending> {
        None
    }

    /// Takes that send back, with its result if it has one.
    fn return_overdue(&mut self, _sending: Sending, _sent: Poll<Sent>) -> Result<()> {
        Ok(())
    }

    /// Whether it keeps each numbered frame until that is acknowledged, since its link can lose some.
    fn keeps_frames(&self) -> bool {
        false
    }

    /// The peer has received this many numbered frames, cut to a header's width.
    fn acknowledge(&mut self, _received: u32) {}

    /// Sends the frames that it keeps again.
    fn retransmit(&mut self) -> Result<()> {
        Ok(())
    }

    /// Hands over the buffers that it has finished with, to be freed outside the stream's lock.
    fn take_spent(&mut self) -> Option<Vec<Buffer>> {
        None
    }

    /// Goes on with what it had to queue, and frees what it no longer needs.
    fn tidy(&mut self) -> Result<()>;

    /// Lets the frames that it has taken go on without it.
    fn detach(self: Box<Self>) {}
}
