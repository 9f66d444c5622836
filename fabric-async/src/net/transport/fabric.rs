//! Frames as messages to a libfabric peer.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use fabric_rt::internal;
use tokio::net::TcpStream;

use crate::net::proto::Header;
use crate::net::proto::carrier::Carrier;
use crate::net::proto::carrier::{Frame, Sending, Sent};
use crate::net::proto::flow::FRAME_WINDOW;
use crate::net::proto::{Terms, broke_protocol};
use crate::{
    Buffer, EndpointKind, ErrorKind, Peer, Provider, Result, Source, Transfer, TransferResult,
};

/// Frames up to this size are built on the heap, since providers copy them anyway.
const SMALL_FRAME: usize = 4096;
/// Writes wait above this many unfinished sends, since completions can lag behind acknowledgements.
const CONGESTED: usize = FRAME_WINDOW as usize / 2;
/// More can be in flight only if the peer acknowledges frames that it has not taken.
const MOST_IN_FLIGHT: usize = 4 * FRAME_WINDOW as usize;
/// Keep-alive judges the peer. A send's own limit only ends one that outlives its stream.
const LEAST_SEND_LIMIT: Duration = Duration::from_secs(30);
/// After this much quiet, a peer's domain naps for longer than ringing takes.
const QUIET: Duration = Duration::from_micros(500);

pub(crate) struct FabricCarrier {
    peer: Peer,
    /// The provider can take a frame from where its parts are.
    is_direct: bool,
    frame_size: usize,
    send_limit: Duration,
    /// The next data frame, starting with room for its header.
    held: Option<Frame>,
    spare: Vec<u8>,
    spent: Option<Vec<Buffer>>,
    in_flight: VecDeque<Sending>,
    /// `None` unless it keeps frames to send them again.
    kept: Option<Kept>,
    doorbell: Option<(Doorbell, Instant)>,
}

/// The socket on which a byte wakes the peer. It is set once the handshake has finished with it.
pub(crate) type Doorbell = Arc<OnceLock<Arc<TcpStream>>>;

/// Numbered frames whose sends are over, and that the peer has yet to acknowledge.
#[derive(Default)]
struct Kept {
    /// In the order of their numbers.
    frames: VecDeque<(u32, Frame)>,
    acknowledged: u32,
}

/// Whether a stream can outlive the provider's link, and miss what was on its way. A shared endpoint
/// drops its link to a peer when either side refuses an RMA transfer, and then connects again.
pub(crate) fn may_lose_frames(provider: &Provider) -> bool {
    provider.endpoint_kind() != EndpointKind::Connected && !provider.is_host_local()
}

impl FabricCarrier {
    pub(crate) fn new(peer: Peer, own: &Terms, theirs: &Terms, doorbell: &Doorbell) -> Self {
        let provider = peer.domain().provider();
        let needs_ringing = !provider.wakes_sleepers();
        // Version 1 takes a frame that comes twice for a breach.
        let keeps_frames = may_lose_frames(provider) && theirs.version >= 2;
        Self {
            is_direct: internal::is_built_in(provider),
            peer,
            kept: keeps_frames.then(Kept::default),
            frame_size: own.frame_size.min(theirs.frame_size) as usize,
            send_limit: own.keep_alive.max(LEAST_SEND_LIMIT),
            held: None,
            spare: Vec::new(),
            spent: None,
            in_flight: VecDeque::new(),
            doorbell: needs_ringing.then(|| (Arc::clone(doorbell), Instant::now())),
        }
    }

    #[inline]
    fn try_send_direct(&self, header: &Header, payload: &[u8]) -> bool {
        let header = Header {
            is_padded: payload.len() > SMALL_FRAME,
            ..*header
        };
        let mut start = [0; Header::PADDED_LEN];
        start[..Header::LEN].copy_from_slice(&header.encode());
        self.is_direct
            && internal::send_direct(&self.peer, [&start[..header.payload_start()], payload])
    }

    #[inline]
    fn empty_frame(&mut self) -> Vec<u8> {
        let mut frame = std::mem::take(&mut self.spare);
        frame.clear();
        frame.extend_from_slice(&[0; Header::LEN]);
        frame
    }

    #[inline]
    fn send(&mut self, header: &Header, mut frame: Frame) -> Result<()> {
        let (bytes, is_padded) = match &mut frame {
            Frame::Heap(frame) => (&mut frame[..], false),
            Frame::Registered(frame) => (&mut frame[..], true),
        };
        let header = Header {
            is_padded,
            ..*header
        };
        bytes[..Header::LEN].copy_from_slice(&header.encode());
        self.post(frame)
    }

    #[inline]
    fn post(&mut self, frame: Frame) -> Result<()> {
        match frame {
            Frame::Heap(frame) => self.start(frame, Frame::Heap, Sending::Heap),
            Frame::Registered(frame) => self.start(frame, Frame::Registered, Sending::Registered),
        }?;
        self.reap()?;
        match self.in_flight.len() <= MOST_IN_FLIGHT {
            true => Ok(()),
            false => Err(broke_protocol("it asks for frames, and does not take them")),
        }
    }

    #[inline]
    fn start<B: Source>(
        &mut self,
        buffer: B,
        frame: impl Fn(B) -> Frame,
        sending: impl Fn(Transfer<B>) -> Sending,
    ) -> Result<()> {
        let mut transfer = self.peer.send(buffer).timeout(self.send_limit);
        match transfer.try_finish() {
            Some(result) => self.retire(sent(result, frame))?,
            None => self.in_flight.push_back(sending(transfer)),
        }
        Ok(())
    }

    #[inline]
    fn reap(&mut self) -> Result<()> {
        while let Some(sent) = self.in_flight.front_mut().and_then(Sending::try_finish) {
            self.in_flight.pop_front();
            self.retire(sent)?;
        }
        Ok(())
    }

    /// Deals with a frame whose send is over.
    #[inline]
    fn retire(&mut self, sent: Sent) -> Result<()> {
        let unneeded = match (sent, &mut self.kept) {
            (Ok(frame), None) => Some(frame),
            (Ok(frame), Some(kept)) => kept.keep(frame),
            // The link was dropped. If the peer has died, the socket beside the stream shows that.
            (Err((error, Some(frame))), Some(kept))
                if error.kind() == ErrorKind::ConnectionLost =>
            {
                kept.keep(frame)
            }
            (Err((error, frame)), _) => {
                frame.into_iter().for_each(|frame| self.recycle(frame));
                return Err(error);
            }
        };
        if let Some(frame) = unneeded {
            self.recycle(frame);
        }
        Ok(())
    }

    #[inline]
    fn recycle(&mut self, frame: Frame) {
        match frame {
            Frame::Heap(frame) if frame.capacity() <= 2 * SMALL_FRAME => self.spare = frame,
            Frame::Heap(_) => {}
            Frame::Registered(buffer) => self.spent.get_or_insert_default().push(buffer),
        }
    }

    #[inline]
    fn ring_if_quiet(&mut self) {
        if let Some((doorbell, last_sent)) = &mut self.doorbell {
            let now = Instant::now();
            if now - std::mem::replace(last_sent, now) > QUIET
                && let Some(socket) = doorbell.get()
            {
                // The frame is found without it too, only later.
                let _ = socket.try_write(&[0]);
            }
        }
    }
}

impl Carrier for FabricCarrier {
    fn quick_payload(&self) -> usize {
        // On shm anything larger costs the receiver a system call.
        match self.peer.domain().provider().inject_size() >= SMALL_FRAME && !self.is_direct {
            true => SMALL_FRAME - Header::LEN,
            false => 0,
        }
    }

    #[inline]
    fn hold(&mut self, bytes: &[u8]) {
        let mut frame = match self.held.take() {
            Some(frame) => frame,
            None => Frame::Heap(self.empty_frame()),
        };
        // At the pool's limit the frame stays on the heap, so that stalled streams stop no others.
        if let Frame::Heap(small) = &frame
            && small.len() + bytes.len() > SMALL_FRAME
            && let Ok(mut buffer) = self.peer.domain().try_buffer(self.frame_size)
        {
            let payload = &small[Header::LEN..];
            buffer.truncate(Header::PADDED_LEN + payload.len());
            buffer[..Header::PADDED_LEN].fill(0);
            buffer[Header::PADDED_LEN..].copy_from_slice(payload);
            self.recycle(std::mem::replace(&mut frame, Frame::Registered(buffer)));
        }
        match &mut frame {
            Frame::Heap(frame) => frame.extend_from_slice(bytes),
            Frame::Registered(buffer) => {
                let start = buffer.len();
                (buffer.set_len(start + bytes.len())).expect("a frame fits its buffer");
                buffer[start..].copy_from_slice(bytes);
            }
        }
        self.held = Some(frame);
    }

    #[inline]
    fn send_held(&mut self, header: &Header) -> Result<()> {
        if let Some(frame) = self.held.take() {
            self.send(header, frame)?;
            self.ring_if_quiet();
        }
        Ok(())
    }

    #[inline]
    fn send_data(&mut self, header: &Header, payload: &[u8]) -> Result<()> {
        if self.try_send_direct(header, payload) {
            return self.reap();
        }
        self.hold(payload);
        self.send_held(header)
    }

    fn send_bare(&mut self, header: &Header, payload: &[u8]) -> Result<()> {
        if self.try_send_direct(header, payload) {
            return self.reap();
        }
        let mut frame = self.empty_frame();
        frame.extend_from_slice(payload);
        self.send(header, Frame::Heap(frame))?;
        self.ring_if_quiet();
        Ok(())
    }

    fn send_heartbeat(&mut self, header: &Header) -> Result<()> {
        let frame = self.empty_frame();
        self.send(header, Frame::Heap(frame))
    }

    fn take_spent(&mut self) -> Option<Vec<Buffer>> {
        self.spent.take()
    }

    fn tidy(&mut self) -> Result<()> {
        self.reap()?;
        self.in_flight.shrink_to_fit();
        self.kept
            .iter_mut()
            .for_each(|kept| kept.frames.shrink_to_fit());
        Ok(())
    }

    fn detach(self: Box<Self>) {
        self.in_flight.into_iter().for_each(Sending::detach);
    }

    #[inline]
    fn is_congested(&self) -> bool {
        self.in_flight.len() > CONGESTED
    }

    fn take_overdue(&mut self) -> Option<Sending> {
        self.is_congested().then(|| self.in_flight.pop_front())?
    }

    fn return_overdue(&mut self, sending: Sending, sent: Poll<Sent>) -> Result<()> {
        match sent {
            Poll::Ready(sent) => self.retire(sent)?,
            Poll::Pending => self.in_flight.push_front(sending),
        }
        Ok(())
    }

    fn keeps_frames(&self) -> bool {
        self.kept.is_some()
    }

    fn acknowledge(&mut self, received: u32) {
        while let Some(frame) = self
            .kept
            .as_mut()
            .and_then(|kept| kept.pop_before(received))
        {
            self.recycle(frame);
        }
    }

    fn retransmit(&mut self) -> Result<()> {
        self.reap()?;
        let frames = (self.kept.as_mut()).map(|kept| std::mem::take(&mut kept.frames));
        let mut frames = frames.into_iter().flatten().map(|(_, frame)| frame);
        let posted = frames.try_for_each(|frame| self.post(frame));
        frames.for_each(|frame| self.recycle(frame));
        self.ring_if_quiet();
        posted
    }
}

impl Kept {
    /// Gives the frame back if it will not be needed again.
    fn keep(&mut self, frame: Frame) -> Option<Frame> {
        let header = Header::decode(match &frame {
            Frame::Heap(frame) => frame,
            Frame::Registered(frame) => frame,
        });
        let sequence = match header {
            Ok(header) if header.kind.is_numbered() => header.sequence,
            _ => return Some(frame),
        };
        if is_before(sequence, self.acknowledged) {
            return Some(frame);
        }
        let place = (self.frames).partition_point(|(other, _)| is_before(*other, sequence));
        self.frames.insert(place, (sequence, frame));
        None
    }

    /// Takes out the oldest frame, if it is among the `received` that the peer has.
    fn pop_before(&mut self, received: u32) -> Option<Frame> {
        self.acknowledged = received;
        let (oldest, _) = self.frames.front()?;
        is_before(*oldest, received)
            .then(|| self.frames.pop_front())?
            .map(|(_, frame)| frame)
    }
}

/// Compares the numbers of frames, which wrap.
fn is_before(sequence: u32, other: u32) -> bool {
    sequence.wrapping_sub(other).cast_signed() < 0
}

impl Sending {
    /// It may find frames, so the stream's lock must not be held.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Sent> {
        match self {
            Self::Heap(transfer) => {
                (Pin::new(transfer).poll(cx)).map(|result| sent(result, Frame::Heap))
            }
            Self::Registered(transfer) => {
                (Pin::new(transfer).poll(cx)).map(|result| sent(result, Frame::Registered))
            }
        }
    }

    #[inline]
    fn try_finish(&mut self) -> Option<Sent> {
        Some(match self {
            Self::Heap(transfer) => sent(transfer.try_finish()?, Frame::Heap),
            Self::Registered(transfer) => sent(transfer.try_finish()?, Frame::Registered),
        })
    }

    fn detach(self) {
        match self {
            Self::Heap(transfer) => drop(transfer.try_detach()),
            Self::Registered(transfer) => drop(transfer.try_detach()),
        }
    }
}

#[inline]
fn sent<B>(result: TransferResult<B>, frame: impl Fn(B) -> Frame) -> Sent {
    match result {
        Ok(buffer) => Ok(frame(buffer)),
        Err(failure) => Err((failure.error().clone(), failure.into_buffer().map(frame))),
    }
}
