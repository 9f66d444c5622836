//! Frames as messages to a libfabric peer.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::net::TcpStream;

use super::super::broke_protocol;
use super::super::flow::FRAME_WINDOW;
use super::{Carrier, Header};
use crate::{Buffer, Peer, Result, Source, Transfer};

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

pub(in super::super) struct FabricCarrier {
    peer: Peer,
    frame_size: usize,
    send_limit: Duration,
    /// The next data frame, starting with room for its header.
    held: Option<Frame>,
    spare: Vec<u8>,
    in_flight: VecDeque<Sending>,
    doorbell: Option<(Doorbell, Instant)>,
}

/// The socket on which a byte wakes the peer. It is set once the handshake has finished with it.
pub(in super::super) type Doorbell = Arc<OnceLock<Arc<TcpStream>>>;

enum Frame {
    Heap(Vec<u8>),
    Registered(Buffer),
}

pub(in super::super) enum Sending {
    Heap(Transfer<Vec<u8>>),
    Registered(Transfer<Buffer>),
}

impl FabricCarrier {
    pub(in super::super) fn new(
        peer: Peer,
        frame_size: usize,
        keep_alive: Duration,
        doorbell: &Doorbell,
    ) -> Self {
        let needs_ringing = !peer.domain().provider().wakes_sleepers();
        Self {
            peer,
            frame_size,
            send_limit: keep_alive.max(LEAST_SEND_LIMIT),
            held: None,
            spare: Vec::new(),
            in_flight: VecDeque::new(),
            doorbell: needs_ringing.then(|| (Arc::clone(doorbell), Instant::now())),
        }
    }

    #[inline]
    fn empty_frame(&mut self) -> Vec<u8> {
        let mut frame = std::mem::take(&mut self.spare);
        frame.clear();
        frame.extend_from_slice(&[0; Header::LEN]);
        frame
    }

    #[inline]
    fn send(&mut self, header: &Header, frame: Frame) -> Result<()> {
        match frame {
            Frame::Heap(frame) => match self.start(header, frame)? {
                Ok(frame) => self.recycle(frame),
                Err(transfer) => self.in_flight.push_back(Sending::Heap(transfer)),
            },
            Frame::Registered(frame) => {
                let header = Header {
                    is_padded: true,
                    ..*header
                };
                let unfinished = self.start(&header, frame)?.err();
                self.in_flight.extend(unfinished.map(Sending::Registered));
            }
        }
        self.reap()?;
        match self.in_flight.len() <= MOST_IN_FLIGHT {
            true => Ok(()),
            false => Err(broke_protocol("it asks for frames, and does not take them")),
        }
    }

    /// Gives the buffer back if the send is over at once, and else the transfer.
    #[inline]
    fn start<B: Source + AsMut<[u8]>>(
        &self,
        header: &Header,
        mut frame: B,
    ) -> Result<std::result::Result<B, Transfer<B>>> {
        frame.as_mut()[..Header::LEN].copy_from_slice(&header.encode());
        let mut transfer = self.peer.send(frame).timeout(self.send_limit);
        Ok(transfer.try_finish().transpose()?.ok_or(transfer))
    }

    #[inline]
    fn reap(&mut self) -> Result<()> {
        while let Some(oldest) = self.in_flight.front_mut() {
            match oldest {
                Sending::Heap(transfer) => match transfer.try_finish().transpose()? {
                    Some(frame) => self.recycle(frame),
                    None => break,
                },
                Sending::Registered(transfer) => match transfer.try_finish().transpose()? {
                    Some(_) => {}
                    None => break,
                },
            }
            self.in_flight.pop_front();
        }
        Ok(())
    }

    #[inline]
    fn recycle(&mut self, frame: Vec<u8>) {
        if frame.capacity() <= 2 * SMALL_FRAME {
            self.spare = frame;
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
        match self.peer.domain().provider().inject_size() >= SMALL_FRAME {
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
        if let Frame::Heap(small) = &mut frame
            && small.len() + bytes.len() > SMALL_FRAME
            && let Ok(mut buffer) = self.peer.domain().try_buffer(self.frame_size)
        {
            let payload = &small[Header::LEN..];
            buffer.truncate(Header::PADDED_LEN + payload.len());
            buffer[..Header::PADDED_LEN].fill(0);
            buffer[Header::PADDED_LEN..].copy_from_slice(payload);
            self.recycle(std::mem::take(small));
            frame = Frame::Registered(buffer);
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

    fn send_bare(&mut self, header: &Header, payload: &[u8]) -> Result<()> {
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

    fn tidy(&mut self) -> Result<()> {
        self.reap()?;
        self.in_flight.shrink_to_fit();
        Ok(())
    }

    fn detach(self: Box<Self>) {
        self.in_flight.into_iter().for_each(Sending::detach);
    }

    #[inline]
    fn take_overdue(&mut self) -> Option<Sending> {
        (self.in_flight.len() > CONGESTED).then(|| self.in_flight.pop_front())?
    }
}

impl Sending {
    /// It may find frames, so the stream's lock must not be held.
    pub(in super::super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match self {
            Self::Heap(transfer) => drop(ready!(Pin::new(transfer).poll(cx))?),
            Self::Registered(transfer) => drop(ready!(Pin::new(transfer).poll(cx))?),
        }
        Poll::Ready(Ok(()))
    }

    pub(in super::super) fn detach(self) {
        match self {
            Self::Heap(transfer) => drop(transfer.try_detach()),
            Self::Registered(transfer) => drop(transfer.try_detach()),
        }
    }
}
