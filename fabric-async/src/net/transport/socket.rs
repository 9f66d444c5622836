//! Frames on the TCP connection itself, each after its length.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, BufReader, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;

use crate::framing::read_frame;
use crate::net::proto::Header;
use crate::net::proto::carrier::Carrier;
use crate::net::proto::{Chunk, broke_protocol};
use crate::{Error, ErrorKind, Result};

const PREFIX_LEN: usize = size_of::<u32>();
/// What is read at a time while no large frame is under way.
const SMALL_READ: usize = 4096;

pub(crate) struct SocketCarrier {
    socket: Arc<TcpStream>,
    held: Vec<u8>,
    /// What the socket had no room for.
    backlog: BytesMut,
    /// It grows larger only if the peer acknowledges what it has not read.
    backlog_limit: usize,
    /// Asks for [`tidy`](Carrier::tidy) once the socket is writable.
    is_backlogged: Arc<Notify>,
}

impl SocketCarrier {
    pub(crate) fn new(socket: Arc<TcpStream>, window: u32, is_backlogged: Arc<Notify>) -> Self {
        Self {
            socket,
            held: Vec::new(),
            backlog: BytesMut::new(),
            backlog_limit: window as usize + (1 << 16),
            is_backlogged,
        }
    }

    /// Writes what fits of the backlog and then of `parts`, and adds the rest to the backlog.
    fn write(&mut self, parts: [&[u8]; 3]) -> Result<()> {
        let all = [&self.backlog, parts[0], parts[1], parts[2]].map(IoSlice::new);
        let mut written = match self.socket.try_write_vectored(&all) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            written => written?,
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
            self.is_backlogged.notify_one();
        }
        Ok(())
    }
}

impl Carrier for SocketCarrier {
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

/// Hands each frame to `receive`, until the connection ends.
pub(crate) async fn read_frames(
    socket: &TcpStream,
    frame_size: usize,
    mut receive: impl FnMut(Chunk),
) -> Result<std::convert::Infallible> {
    let mut reader = BufReader::with_capacity(SMALL_READ, SharedReader(socket));
    loop {
        receive(
            read_frame::<PREFIX_LEN>(&mut reader, frame_size)
                .await?
                .into(),
        );
        // Other streams share this thread.
        tokio::task::coop::consume_budget().await;
    }
}

/// Reads a socket that others write to. A stream ends with a frame, so the socket's end is an error.
struct SharedReader<'a>(&'a TcpStream);

impl AsyncRead for SharedReader<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx))?;
            return Poll::Ready(match self.0.try_read_buf(buffer) {
                Ok(0) => {
                    let cause = "the peer's socket closed before its stream did";
                    Err(Error::new(ErrorKind::ConnectionLost, cause).into())
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                read => read.map(drop),
            });
        }
    }
}
