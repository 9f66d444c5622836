//! One end of a stream, as a state machine. It reads no clock, and sends only through its carrier.

mod closing;
mod retransmit;
mod tunnel;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::time::Duration;

use tokio::io::Ready;

pub(crate) use self::closing::closed_here;
use self::closing::{Closing, End};
pub(crate) use self::retransmit::Progress;
use self::retransmit::Retransmit;
pub(crate) use self::tunnel::TUNNEL_LIMIT;
use self::tunnel::Tunnel;
use super::carrier::Carrier;
use super::flow::{FRAME_WINDOW, Flow};
use super::frame::{Chunk, Header, Kind};
use super::{Terms, broke_protocol};
use crate::keep_alive::{KeepAlive, Liveness};
use crate::{Error, ErrorKind, Result};

/// Ticks within the shorter of the two ends' keep-alives. A heartbeat leaves at least every second tick.
const TICKS_PER_LIMIT: u32 = 8;
/// Ticks also free what an idle stream no longer needs.
const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// Frames for each write, which bounds how long it keeps the stream's lock.
const FRAMES_PER_WRITE: usize = 4;
/// Up to this many [quick](Carrier::quick_payload) frames are faster than one larger frame.
const QUICK_FRAMES: usize = 2;

pub(crate) struct Machine {
    pub(crate) flow: Flow,
    pub(crate) keep_alive: KeepAlive,
    /// `None` once it has been taken away to be closed.
    carrier: Option<Box<dyn Carrier>>,
    token: u64,
    payload_size: usize,
    quick_payload: usize,
    /// Bytes that were written, and wait in the carrier for a frame.
    held: usize,
    /// A write has left bytes held where there were none.
    has_begun_holding: bool,
    /// Small writes never wait for each other.
    pub(crate) is_eager: bool,
    /// The chunks that were read since data was last sent. Zero means that a reply may be due.
    pub(crate) reads_since_send: u32,
    own_end: End,
    peer_end: End,
    /// Nobody will read or write any more.
    is_dropped: bool,
    closing: Closing,
    /// The version of the frames that both ends know.
    version: u8,
    /// `None` unless frames can be lost, and both ends can send them again.
    retransmit: Option<Retransmit>,
    /// `None` unless the carrier needs one, and both ends know of it.
    tunnel: Option<Box<Tunnel>>,
    inbox: VecDeque<Chunk>,
    /// Frames that overtook an earlier one.
    early: BTreeMap<u64, (Header, Chunk)>,
    health: Health,
    /// Whether each [`Side`] has something new to look at.
    pub(crate) news: [bool; 3],
}

enum Health {
    Good,
    /// Nothing more can be sent, but the peer's last frames may still be on their way.
    Mute(Error),
    Failed(Error),
    /// One end has closed, and the other knows.
    Over,
}

/// What the stream's background task has to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Open,
    /// It was dropped, and is delivering what was written.
    Lingering,
    /// It is to fail once frames stop coming.
    Draining,
    Over,
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Reader,
    Writer,
    /// The stream's background task.
    Task,
}

impl Machine {
    pub(crate) fn new(own: &Terms, peer: &Terms, carrier: Box<dyn Carrier>) -> Self {
        Self {
            flow: Flow::new(peer.token, own.window.min(peer.window)),
            keep_alive: KeepAlive::new(
                own.keep_alive,
                (own.keep_alive.min(peer.keep_alive) / TICKS_PER_LIMIT).min(LONGEST_PERIOD),
            ),
            quick_payload: carrier.quick_payload(),
            retransmit: carrier.keeps_frames().then(Retransmit::default),
            tunnel: (carrier.has_tunnel() && own.version.min(peer.version) >= 3).then(Box::default),
            carrier: Some(carrier),
            closing: Closing::default(),
            version: own.version.min(peer.version),
            token: own.token,
            payload_size: own.frame_size.min(peer.frame_size) as usize - Header::PADDED_LEN,
            held: 0,
            has_begun_holding: false,
            is_eager: false,
            reads_since_send: 1,
            own_end: End::Open,
            peer_end: End::Open,
            is_dropped: false,
            inbox: VecDeque::new(),
            early: BTreeMap::new(),
            health: Health::Good,
            news: [false; 3],
        }
    }

    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        match self.health {
            Health::Good if self.is_dropped => Phase::Lingering,
            Health::Good => Phase::Open,
            Health::Mute(_) => Phase::Draining,
            Health::Failed(_) | Health::Over => Phase::Over,
        }
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        match &self.health {
            Health::Failed(error) => Some(error),
            _ => None,
        }
    }

    /// Takes as much as there is credit for. `None` means that there is none.
    #[inline]
    pub(crate) fn write(&mut self, slices: &[IoSlice<'_>]) -> Option<io::Result<usize>> {
        if let Err(error) = self.check_writable() {
            return Some(Err(error));
        }
        let most = self.flow.credit().min(FRAMES_PER_WRITE * self.payload_size);
        let total = (slices.iter()).fold(0, |sum, slice| slice.len().saturating_add(sum));
        let (cut, was_holding, mut taken) = (self.payload_for(total), self.held > 0, 0);
        'slices: for slice in slices {
            let mut rest = &slice[..];
            while !rest.is_empty() {
                let room = (cut - self.held).min(most - taken);
                let (Some(carrier), Health::Good, 1..) = (&mut self.carrier, &self.health, room)
                else {
                    break 'slices;
                };
                let part = rest.split_off(..room.min(rest.len())).unwrap_or_default();
                self.flow.wrote(part.len());
                taken += part.len();
                let is_last = taken == total.min(most) && (self.is_eager || !self.flow.is_busy());
                if self.held == 0
                    && (part.len() == cut || is_last)
                    && self.flow.unacknowledged() < FRAME_WINDOW
                {
                    let header = self.stamp_data(part.len());
                    self.use_carrier(|carrier| carrier.send_data(&header, part));
                    continue;
                }
                carrier.hold(part);
                self.held += part.len();
                if self.held == cut {
                    self.push(true);
                }
            }
        }
        self.push(self.is_eager);
        self.has_begun_holding |= self.held > 0 && !was_holding;
        (taken > 0 || total == 0).then_some(Ok(taken))
    }

    /// Whether bytes have begun to wait for the peer's answer since the last call.
    #[inline]
    pub(crate) fn take_has_begun_holding(&mut self) -> bool {
        std::mem::take(&mut self.has_begun_holding)
    }

    pub(crate) fn write_readiness(&self) -> Ready {
        let has_room =
            self.flow.credit() > 0 && self.held < self.payload_size && !self.is_congested();
        match (self.check_writable(), has_room) {
            (Err(_), _) => Ready::WRITABLE | Ready::WRITE_CLOSED,
            (Ok(()), true) => Ready::WRITABLE,
            (Ok(()), false) => Ready::EMPTY,
        }
    }

    pub(crate) fn read_readiness(&mut self) -> Ready {
        if self.peer_end > End::Open || self.is_dropped || self.failure().is_some() {
            return Ready::READABLE | Ready::READ_CLOSED;
        }
        if !self.inbox.is_empty() {
            return Ready::READABLE;
        }
        // The reader may be waiting for the reply to it.
        self.push(true);
        Ready::EMPTY
    }

    /// The size at which a write of `len` bytes is cut into frames.
    #[inline]
    fn payload_for(&self, len: usize) -> usize {
        let total = len.saturating_add(self.held);
        match self.held < self.quick_payload && total <= QUICK_FRAMES * self.quick_payload {
            true => self.quick_payload.min(self.payload_size),
            false => self.payload_size,
        }
    }

    /// Sends what is held, unless it can wait for the answer that a busy link is about to get.
    #[inline]
    pub(crate) fn push(&mut self, is_urgent: bool) {
        if self.held > 0
            && self.flow.unacknowledged() < FRAME_WINDOW
            && (is_urgent || self.held == self.payload_size || !self.flow.is_busy())
        {
            self.send_held();
        }
    }

    /// `None` while the window of frames keeps something back.
    pub(crate) fn flush(&mut self) -> Option<io::Result<()>> {
        self.push(true);
        match &self.health {
            Health::Good => (self.held == 0).then_some(Ok(())),
            _ if self.held == 0 => Some(Ok(())),
            _ => Some(self.check_writable()),
        }
    }

    /// The next bytes, or none at the end of the stream. `None` means that they have yet to come.
    #[inline]
    pub(crate) fn read(&mut self) -> Option<Result<Option<Chunk>>> {
        if let Some(chunk) = self.inbox.pop_front() {
            self.flow.consumed(chunk.len());
            self.reads_since_send = self.reads_since_send.saturating_add(1);
            self.answer();
            return Some(Ok(Some(chunk)));
        }
        if self.peer_end > End::Open || self.is_dropped {
            return Some(self.end_of_reading().map(|()| None));
        }
        // The reader may be waiting for the reply to it.
        self.push(true);
        self.failure().cloned().map(Err)
    }

    #[inline]
    pub(crate) fn receive(&mut self, frame: Chunk) {
        if self.phase() == Phase::Over {
            return self.receive_after_end(&frame);
        }
        let admitted = self.admit(frame);
        self.follow_up(admitted);
    }

    /// The token and the number of the data frame that a reader is waiting for.
    #[inline]
    pub(crate) fn next_frame(&self) -> (u64, u32) {
        (self.token, self.flow.frames_received() as u32)
    }

    /// Takes [that frame](Self::next_frame), whose `len` bytes of payload the reader has already. `false` means
    /// that they must be discarded.
    #[inline]
    pub(crate) fn receive_and_read(&mut self, header: &Header, len: usize) -> bool {
        let is_in_place = self.peer_end == End::Open
            && (1..=self.payload_size).contains(&len)
            && (header.token, header.sequence) == self.next_frame();
        if self.phase() == Phase::Over {
            // Another thread may have found the Reset that came after it.
            return is_in_place;
        }
        let settled = self.flow.settled();
        let admitted = match is_in_place {
            true => self.flow.admit(header, len),
            false => Err(broke_protocol("a data frame has the wrong size or place")),
        };
        let is_read = admitted.is_ok();
        let admitted = admitted.and_then(|_| {
            self.news[Side::Writer as usize] |= self.flow.settled() != settled;
            self.keep_alive.heard();
            self.flow.accepted(header);
            self.flow.consumed(len);
            self.reads_since_send = self.reads_since_send.saturating_add(1);
            self.accept_early()
        });
        self.follow_up(admitted);
        is_read
    }

    #[inline]
    fn follow_up(&mut self, admitted: Result<()>) {
        if let Err(error) = admitted {
            return self.abort(error);
        }
        self.push(self.is_eager);
        self.answer();
        if self.is_dropped || self.peer_end == End::Closed {
            self.wind_down();
        }
    }

    /// Asks the peer for a sign of life.
    pub(crate) fn probe(&mut self) {
        let mut header = self.flow.stamp(Kind::Status, false);
        header.wants_answer = true;
        self.use_carrier(|carrier| carrier.send_bare(&header, &[]));
    }

    /// To be called once in each of the keep-alive's periods.
    pub(crate) fn tick(&mut self) {
        // Of several tasks that wait for one send, only the latest is woken by it.
        self.news[Side::Writer as usize] |= self.is_congested();
        match self.keep_alive.tick() {
            Liveness::Fine => {}
            Liveness::SendHeartbeat => {
                let header = self.flow.stamp(Kind::Status, false);
                self.use_carrier(|carrier| carrier.send_heartbeat(&header));
            }
            Liveness::PeerIsSilent => self.time_out(
                "nothing came from the peer, which is frozen or cut off,",
                self.keep_alive.limit,
            ),
        }
        if self.inbox.is_empty() {
            self.inbox = VecDeque::new();
        }
        self.use_carrier(|carrier| carrier.tidy());
    }

    pub(crate) fn time_out(&mut self, what: &str, limit: Duration) {
        let cause = format!("{what} within {limit:?}");
        self.abort(Error::new(ErrorKind::TimedOut, cause));
    }

    /// Fails the stream, and tells the peer why if that is still possible.
    #[cold]
    pub(crate) fn abort(&mut self, error: Error) {
        let (header, reason) = (self.flow.stamp(Kind::Reset, false), error.to_string());
        let reason = &reason.as_bytes()[..reason.len().min(Terms::LEAST_FRAME_SIZE - Header::LEN)];
        // The end of the peer's socket can overtake a Reset that wants an answer.
        if let (Health::Good | Health::Mute(_), Some(carrier)) = (&self.health, &mut self.carrier) {
            let _ = carrier.send_bare(&header, reason);
        }
        self.fail(error);
    }

    /// Fails the stream. What has arrived in order can still be read.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) {
        if self.phase() != Phase::Over {
            self.health = Health::Failed(error);
            self.early.clear();
            self.news = [true; 3];
        }
    }

    /// The peer is gone, though frames that it sent before may yet come.
    #[cold]
    pub(crate) fn mute(&mut self, error: Error) {
        if let Health::Good = self.health {
            self.health = Health::Mute(error);
            self.news[Side::Writer as usize] = true;
            self.news[Side::Task as usize] = true;
        }
    }

    /// No more frames will come to a stream that is [muted](Self::mute).
    pub(crate) fn stop_draining(&mut self) {
        if let Health::Mute(error) = &self.health {
            self.fail(error.clone());
        }
    }

    #[inline]
    pub(crate) fn use_carrier(&mut self, work: impl FnOnce(&mut dyn Carrier) -> Result<()>) {
        if let (Health::Good, Some(carrier)) = (&self.health, &mut self.carrier)
            && let Err(error) = work(&mut **carrier)
        {
            self.mute(error);
        }
    }

    #[inline]
    pub(crate) fn is_congested(&self) -> bool {
        (self.carrier.as_ref()).is_some_and(|carrier| carrier.is_congested())
    }

    pub(crate) fn carrier(&mut self) -> Option<&mut (dyn Carrier + 'static)> {
        self.carrier.as_deref_mut()
    }

    pub(crate) fn take_carrier(&mut self) -> Option<Box<dyn Carrier>> {
        self.carrier.take()
    }

    #[inline]
    pub(crate) fn check_writable(&self) -> io::Result<()> {
        match self.health {
            Health::Good if self.own_end == End::Open && self.peer_end < End::Closing => Ok(()),
            _ => Err(self.end_of_writing()),
        }
    }

    #[inline]
    fn admit(&mut self, mut frame: Chunk) -> Result<()> {
        let header = Header::decode(&frame)?;
        frame.advance(header.payload_start());
        if header.token != self.token {
            return Err(broke_protocol("a frame belongs to another stream"));
        }
        let sizes = match header.kind {
            Kind::Data => 1..=self.payload_size,
            Kind::Finish | Kind::Close | Kind::Status => 0..=0,
            Kind::Closing | Kind::Tunnel => 0..=self.payload_size,
            Kind::Reset => {
                self.accept_reset(&header, &frame);
                return Ok(());
            }
        };
        if !sizes.contains(&frame.len()) {
            let (kind, len) = (header.kind, frame.len());
            return Err(broke_protocol(format!("a {kind:?} frame has {len} bytes")));
        }
        if self.retransmit.is_some() && self.is_duplicate(&header) {
            return Ok(());
        }
        let settled = self.flow.settled();
        let sequence = self.flow.admit(&header, frame.len())?;
        self.news[Side::Writer as usize] |= self.flow.settled() != settled;
        if self.retransmit.is_some() {
            self.follow_up_losses(&header, sequence);
        }

        // Nothing behind a gap is a sign of life, so a frame that never comes ends in a time-out.
        if sequence <= self.flow.frames_received() {
            self.accept(&header, frame)?;
        } else if header.kind.is_numbered()
            && self.early.insert(sequence, (header, frame)).is_some()
        {
            return Err(broke_protocol("a frame came twice"));
        }
        self.accept_early()
    }

    #[inline]
    fn accept_early(&mut self) -> Result<()> {
        while !self.early.is_empty()
            && let Some((header, frame)) = self.early.remove(&self.flow.frames_received())
        {
            self.accept(&header, frame)?;
        }
        Ok(())
    }

    #[inline]
    fn accept(&mut self, header: &Header, payload: Chunk) -> Result<()> {
        self.news[Side::Reader as usize] |=
            header.kind.is_numbered() || !self.keep_alive.has_ever_heard;
        self.keep_alive.heard();
        self.flow.accepted(header);
        match (header.kind, self.peer_end) {
            (Kind::Status | Kind::Reset, _) => {}
            (Kind::Tunnel, _) => self.accept_tunneled(&payload)?,
            (Kind::Data, End::Open) => self.keep(payload),
            (Kind::Finish, End::Open) => self.peer_end = End::Finished,
            (Kind::Closing | Kind::Close, End::Open | End::Finished) => {
                self.accept_close(header, &payload)?
            }
            (Kind::Close, End::Closing) => self.peer_end = End::Closed,
            _ => return Err(broke_protocol("a frame came after the end of the stream")),
        }
        Ok(())
    }

    /// A small frame may sit in a large buffer. Joining such frames keeps the inbox within about three
    /// times the window, however the peer cuts its data.
    #[inline]
    fn keep(&mut self, payload: Chunk) {
        let is_small = |chunk: &Chunk| chunk.len() < self.payload_size / 2;
        match self.inbox.back_mut() {
            _ if self.is_dropped => {}
            Some(last) if is_small(last) && is_small(&payload) => last.extend(&payload),
            _ => self.inbox.push_back(payload),
        }
    }

    #[inline]
    fn answer(&mut self) {
        if self.flow.is_status_due() {
            let header = self.flow.stamp(Kind::Status, false);
            self.send_bare(&header, &[]);
        }
    }

    #[inline]
    fn send_held(&mut self) {
        if let Health::Good = self.health {
            let len = std::mem::take(&mut self.held);
            let header = self.stamp_data(len);
            self.use_carrier(|carrier| carrier.send_held(&header));
        }
    }

    /// The header of a data frame that is being sent.
    #[inline]
    fn stamp_data(&mut self, len: usize) -> Header {
        // A reader that has gone to sleep is to look out for the reply itself.
        self.news[Side::Reader as usize] |= std::mem::take(&mut self.reads_since_send) > 0;
        self.keep_alive.sent();
        self.start_timer();
        self.flow.stamp(Kind::Data, len == self.payload_size)
    }

    fn send_bare(&mut self, header: &Header, payload: &[u8]) {
        self.keep_alive.sent();
        self.use_carrier(|carrier| carrier.send_bare(header, payload));
    }
}
