//! How a stream ends, and what each side's reader and writer then get. It follows TCP on Linux.

use std::collections::VecDeque;
use std::io;

use bytes::{Buf, BufMut};

use super::{Health, Machine, Phase, Side};
use crate::net::proto::frame::{Header, Kind};
use crate::net::proto::{broke_protocol, printable};
use crate::{Error, ErrorKind, RemoteRegion, Result};

/// The last of the frames that end a direction, as sent or as received.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum End {
    Open,
    Finished,
    Closing,
    Closed,
}

#[derive(Default)]
pub(super) struct Closing {
    /// Our program left bytes unread that had been handed to it.
    has_unread: bool,
    /// How many frames we sent before the first that ends our direction.
    data_frames: u64,
    /// The peer closed without reading all that we wrote.
    has_lost_data: bool,
    /// It had not finished its direction before, so reading ends in a reset.
    is_reset: bool,
    has_peer_stopped_reading: bool,
    /// We answered a Reset, so the peer is there to take that frame.
    has_answered_reset: bool,
    /// The rendezvous buffers that a closing peer waits for, starting with the next to be returned.
    recalled: VecDeque<RemoteRegion>,
}

impl Machine {
    /// Ends our direction. `None` until the peer has everything.
    pub(crate) fn finish(&mut self) -> Option<io::Result<()>> {
        self.end(End::Finished, &[]);
        let is_acknowledged = self.own_end > End::Open && self.flow.unacknowledged() == 0;
        match &self.health {
            _ if self.closing.has_lost_data => Some(Err(self.end_of_writing())),
            _ if self.peer_end >= End::Closing => Some(Ok(())),
            _ if is_acknowledged && self.flow.rendezvous_out() == 0 => Some(Ok(())),
            Health::Good | Health::Mute(_) => None,
            Health::Failed(_) | Health::Over => Some(Err(self.end_of_writing())),
        }
    }

    /// Nobody will read or write any more. `rendezvous_buffers` are those that are out, oldest first.
    pub(crate) fn close(
        &mut self,
        has_unread: bool,
        rendezvous_buffers: impl Iterator<Item = RemoteRegion>,
    ) {
        if std::mem::replace(&mut self.is_dropped, true) {
            return;
        }
        (self.inbox, self.closing.has_unread) = (VecDeque::new(), has_unread);
        // The peer must be able to read what we lent, and to say so.
        if self.awaits_rendezvous() && self.version >= 2 {
            let mut list = Vec::new();
            list.put_u16_le(self.flow.settled().rendezvous_buffers as u16);
            let most = (self.payload_size - list.len()) / RemoteRegion::ENCODED_LEN;
            list.extend(
                rendezvous_buffers
                    .take(most)
                    .flat_map(|rendezvous| rendezvous.to_bytes()),
            );
            self.end(End::Closing, &list);
        } else if self.awaits_rendezvous() {
            self.end(End::Finished, &[]);
        }
        self.wind_down();
    }

    /// Whether a closed stream has bytes or rendezvous buffers that the peer lacks and can still get.
    pub(crate) fn is_delivering(&self) -> bool {
        matches!(self.health, Health::Good)
            && self.peer_end < End::Closing
            && (self.flow.settled().frames < self.closing.data_frames
                || self.awaits_rendezvous()
                || self.is_close_held())
    }

    /// Whether the peer has sent a frame after which it starts no read of a rendezvous buffer.
    pub(crate) fn has_peer_stopped_reading(&self) -> bool {
        self.closing.has_peer_stopped_reading
    }

    /// Whether the stream failed in a way that leaves nobody to take its last frames.
    pub(crate) fn is_peer_gone(&self) -> bool {
        match self.failure().map(Error::kind) {
            // Its answer to our Reset would free the rendezvous buffers.
            Some(ErrorKind::TimedOut) => self.flow.rendezvous_out() == 0,
            Some(ErrorKind::ConnectionLost) => !self.closing.has_answered_reset,
            _ => false,
        }
    }

    /// Fails if the peer may have withdrawn its rendezvous buffers, or may do so on our word.
    pub(crate) fn check_borrowing(&self) -> Result<()> {
        match &self.health {
            _ if self.is_dropped => Err(closed_here()),
            Health::Good | Health::Mute(_) => Ok(()),
            Health::Failed(error) => Err(error.clone()),
            Health::Over => Err(broke_protocol(
                "it closed the stream with a rendezvous buffer out",
            )),
        }
    }

    /// The next rendezvous buffer to be returned, if the peer is closing and waits for it.
    pub(crate) fn recalled_rendezvous(&self) -> Option<RemoteRegion> {
        self.closing.recalled.front().copied()
    }

    /// Tells the peer that we have read the oldest memory that it lent. An error means that the peer may
    /// have withdrawn it first, in which case shm reports a read that moved nothing as done.
    pub(crate) fn return_rendezvous(&mut self) -> Result<()> {
        self.check_borrowing()?;
        self.news[Side::Task as usize] |= self.closing.recalled.pop_front().is_some();
        self.flow.returned();
        self.answer();
        Ok(())
    }

    /// What a reader gets after the last byte.
    #[cold]
    pub(super) fn end_of_reading(&self) -> Result<()> {
        match (self.is_dropped, self.closing.is_reset) {
            (true, _) => Err(closed_here()),
            (false, true) => Err(closed_with_unread_data()),
            (false, false) => Ok(()),
        }
    }

    /// Why nothing more can be written.
    #[cold]
    pub(super) fn end_of_writing(&self) -> io::Error {
        let broken = |cause| io::Error::new(io::ErrorKind::BrokenPipe, cause);
        match &self.health {
            _ if self.closing.is_reset => closed_with_unread_data().into(),
            Health::Mute(error) | Health::Failed(error) => match (error.kind(), self.peer_end) {
                (ErrorKind::ConnectionLost, End::Finished | End::Closing) => {
                    io::Error::new(io::ErrorKind::BrokenPipe, error.clone())
                }
                _ => error.clone().into(),
            },
            _ if self.peer_end >= End::Closing => broken("the peer has closed the stream"),
            _ => broken("the stream was shut down for writing"),
        }
    }

    /// Takes the first of `Closing` and `Close`.
    #[cold]
    pub(super) fn accept_close(&mut self, header: &Header, mut payload: &[u8]) -> Result<()> {
        if header.kind == Kind::Closing {
            let first = payload.try_get_u16_le().map_err(broke_protocol)?;
            let returned = (self.flow.loans_returned() as u16).wrapping_sub(first);
            let rendezvous_buffers = payload
                .chunks(RemoteRegion::ENCODED_LEN)
                .skip(returned.into());
            let rendezvous_buffers: Result<_> =
                rendezvous_buffers.map(RemoteRegion::from_bytes).collect();
            self.closing.recalled = rendezvous_buffers.map_err(broke_protocol)?;
        }
        // Bytes that crossed the frame count too: their write succeeded, and nobody will read them.
        self.closing.has_lost_data = header.has_unread
            || self.flow.settled().bytes < self.flow.issued().bytes
            || self.flow.rendezvous_out() > 0;
        self.closing.is_reset = self.closing.has_lost_data && self.peer_end == End::Open;
        self.closing.has_peer_stopped_reading = true;
        self.peer_end = match header.kind {
            Kind::Closing => End::Closing,
            _ => End::Closed,
        };
        self.news = [true; 3];
        Ok(())
    }

    #[cold]
    pub(super) fn accept_reset(&mut self, header: &Header, reason: &[u8]) {
        let cause = format!("the peer gave up: {}", printable(reason));
        let error = Error::new(ErrorKind::ConnectionLost, cause);
        self.closing.has_peer_stopped_reading = true;
        self.closing.has_answered_reset = header.wants_answer;
        match header.wants_answer {
            true => self.abort(error),
            false => self.fail(error),
        }
    }

    /// A stream that is over may still wait to hear that its rendezvous buffers are no longer read.
    #[cold]
    pub(super) fn receive_after_end(&mut self, frame: &[u8]) {
        if let Ok(header) = Header::decode(frame)
            && header.token == self.token
            && matches!(header.kind, Kind::Closing | Kind::Close | Kind::Reset)
        {
            self.closing.has_peer_stopped_reading = true;
            self.news[Side::Task as usize] = true;
        }
    }

    /// Takes the next step toward the end, once either side has been dropped.
    pub(super) fn wind_down(&mut self) {
        if self.is_dropped && !self.awaits_rendezvous() && !self.is_close_held() {
            self.end(End::Closed, &[]);
        }
        let is_acknowledged = self.own_end == End::Closed && self.flow.unacknowledged() == 0;
        if (is_acknowledged || self.peer_end == End::Closed) && self.phase() != Phase::Over {
            self.health = Health::Over;
            self.news = [true; 3];
        }
    }

    fn awaits_rendezvous(&self) -> bool {
        self.flow.rendezvous_out() > 0 && self.peer_end < End::Closing
    }

    fn end(&mut self, end: End, payload: &[u8]) {
        if self.own_end >= end || !matches!(self.health, Health::Good) {
            return;
        }
        if self.held > 0 {
            self.send_held();
        }
        if std::mem::replace(&mut self.own_end, end) == End::Open {
            self.closing.data_frames = self.flow.issued().frames;
        }
        let kind = match end {
            End::Open | End::Finished => Kind::Finish,
            End::Closing => Kind::Closing,
            End::Closed => Kind::Close,
        };
        let header = Header {
            has_unread: self.closing.has_unread,
            ..self.flow.stamp(kind, false)
        };
        self.start_timer();
        self.send_bare(&header, payload);
    }
}

fn closed_with_unread_data() -> Error {
    let cause = "the peer closed the stream without reading all that was written";
    Error::new(ErrorKind::ConnectionLost, cause)
}

/// A half can outlive the closing of its stream only while the process exits.
pub(crate) fn closed_here() -> Error {
    Error::new(ErrorKind::Closed, "the process is exiting")
}
