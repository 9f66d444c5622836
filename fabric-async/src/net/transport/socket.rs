//! Frames on the TCP connection itself, each after its length.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::{Buf, BytesMut};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};
use tokio::runtime::Handle;
use tokio::sync::Notify;

use crate::net::proto::carrier::Carrier;
use crate::net::proto::machine::TUNNEL_LIMIT;
use crate::net::proto::{Chunk, Header, broke_protocol};
use crate::{Error, ErrorKind, Result};

const PREFIX_LEN: usize = size_of::<u32>();
/// What is read at a time while no large frame is under way.
const SMALL_READ: usize = 16 << 10;

/// It belongs to no runtime. Whoever reads it [registers](super::watcher) it with their own.
pub(super) struct Socket {
    pub(super) file: Arc<OwnedFd>,
    frame_size: usize,
    /// The start of the next frame, with its length.
    partial: Mutex<Vec<u8>>,
    /// Asks for [`tidy`](Carrier::tidy) once the socket is writable.
    pub(super) is_backlogged: Notify,
    /// The background task would leave the reading to the runtime of a half that waits.
    pub(super) wants_runtime: AtomicBool,
    pub(super) is_watched: AtomicBool,
    pub(super) offered_runtime: Mutex<Option<Handle>>,
    /// Tells the background task that a runtime was offered, or else that it must read again itself.
    pub(super) has_request: Notify,
}

pub(super) struct SocketCarrier {
    socket: Arc<Socket>,
    held: Vec<u8>,
    /// What the socket had no room for.
    backlog: BytesMut,
    /// It grows larger only if the peer acknowledges what it has not read.
    backlog_limit: usize,
}

impl Socket {
    pub(super) fn new(file: OwnedFd, frame_size: usize) -> Self {
        Self {
            file: Arc::new(file),
            frame_size,
            partial: Mutex::default(),
            is_backlogged: Notify::new(),
            wants_runtime: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
            offered_runtime: Mutex::default(),
            has_request: Notify::new(),
        }
    }

    /// Reads once, and hands each frame that is whole to `receive`. It says whether the socket is now empty.
    pub(super) fn read(&self, mut receive: impl FnMut(Chunk)) -> Result<bool> {
        let mut partial = self.partial.lock().unwrap_or_else(PoisonError::into_inner);
        let mut finish = |frame: Vec<u8>| {
            let mut frame = Chunk::from(frame);
            frame.advance(PREFIX_LEN);
            receive(frame);
        };
        let missing = self.whole_len(&partial)? - partial.len();
        if missing >= SMALL_READ && partial.capacity() - partial.len() == missing {
            let room = rustix::buffer::spare_capacity(&mut partial);
            let count =
                received(net::recv(&self.file, room, RecvFlags::empty()).map(|(count, _)| count))?;
            if count == missing {
                finish(std::mem::take(&mut partial));
            }
            return Ok(count < missing);
        }

        let mut room = [MaybeUninit::uninit(); SMALL_READ];
        let read =
            net::recv(&self.file, &mut room, RecvFlags::empty()).map(|((bytes, _), _)| &*bytes);
        let count = received(read.map(<[u8]>::len))?;
        let mut rest = read.unwrap_or_default();
        while !rest.is_empty() {
            let whole = self.whole_len(if partial.is_empty() { rest } else { &partial })?;
            let missing = whole - partial.len();
            partial.reserve_exact(missing);
            partial.extend(
                rest.split_off(..missing.min(rest.len()))
                    .unwrap_or_default(),
            );
            if partial.len() == self.whole_len(&partial)? {
                finish(std::mem::take(&mut partial));
            }
        }
        Ok(count < SMALL_READ)
    }

    /// The length of the frame that starts with these bytes, with its prefix, as far as they show it.
    fn whole_len(&self, start: &[u8]) -> Result<usize> {
        let len = (start.first_chunk()).map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize);
        if len > self.frame_size {
            let cause = format!(
                "a frame of {len} bytes exceeds the limit of {}",
                self.frame_size
            );
            return Err(Error::new(ErrorKind::InvalidData, cause));
        }
        Ok(PREFIX_LEN + len)
    }
}

/// A stream ends with a frame, so the socket's end is an error.
fn received(count: rustix::io::Result<usize>) -> Result<usize> {
    match count {
        Ok(0) => {
            let cause = "the peer's socket closed before its stream did";
            Err(Error::new(ErrorKind::ConnectionLost, cause))
        }
        Err(Errno::AGAIN) => Ok(0),
        count => Ok(count.map_err(io::Error::from)?),
    }
}

impl SocketCarrier {
    pub(super) fn new(socket: Arc<Socket>, window: u32) -> Self {
        Self {
            socket,
            held: Vec::new(),
            backlog: BytesMut::new(),
            backlog_limit: window as usize + TUNNEL_LIMIT + (1 << 16),
        }
    }

    /// Writes what fits of the backlog and then of `parts`, and adds the rest to the backlog.
    fn write(&mut self, parts: [&[u8]; 3]) -> Result<()> {
        let all = [&self.backlog, parts[0], parts[1], parts[2]].map(IoSlice::new);
        let none = &mut SendAncillaryBuffer::default();
        let mut written = match net::sendmsg(&self.socket.file, &all, none, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => 0,
            written => written.map_err(io::Error::from)?,
        };
        let mut skip = |len: usize| {
            let skipped = written.min(len);
            written -= skipped;
            skipped
        };
        self.backlog.advance(skip(self.backlog.len()));
        for part in parts {
            self.backlog.extend_from_slice(&part[skip(part.len())..]);
        }
        if self.backlog.len() > self.backlog_limit {
            return Err(broke_protocol("it asks for frames, and does not take them"));
        }
        if !self.backlog.is_empty() {
            self.socket.is_backlogged.notify_one();
        }
        Ok(())
    }
}

impl Carrier for SocketCarrier {
    fn has_tunnel(&self) -> bool {
        true
    }

    fn hold(&mut self, bytes: &[u8]) {
        self.held.extend_from_slice(bytes);
    }

    fn send_held(&mut self, header: &Header) -> Result<()> {
        let mut payload = std::mem::take(&mut self.held);
        self.send_bare(header, &payload)?;
        payload.clear();
        self.held = payload;
        Ok(())
    }

    fn send_bare(&mut self, header: &Header, payload: &[u8]) -> Result<()> {
        let len = (Header::LEN + payload.len()) as u32;
        self.write([&len.to_le_bytes(), &header.encode(), payload])
    }

    fn tidy(&mut self) -> Result<()> {
        if !self.backlog.is_empty() {
            return self.write([&[]; 3]);
        }
        self.backlog = BytesMut::new();
        self.held.shrink_to_fit();
        Ok(())
    }
}
