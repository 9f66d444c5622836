//! A byte stream between two processes.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::half::{Either, link_methods};
use super::transport::plain::{self, reset_on_close};
use super::transport::{Reader, Writer};
use super::{Link, OwnedReadHalf, OwnedWriteHalf, Transport};
use crate::{Error, ErrorKind};

/// A byte stream to a peer, used like Tokio's `TcpStream`.
///
/// - A write returns once its bytes are copied, and waits while the peer's
///   [window](super::FabricStreamBuilder::window) is full. It needs no flush.
/// - A shutdown ends the writing direction, and returns once the peer's process has all of it.
/// - A read gives end of file only if the peer ended its direction. A link that breaks gives an error,
///   after the bytes that had arrived. So does a peer that closed without reading all that we wrote.
/// - Dropping the stream goes on [delivering](super::FabricStreamBuilder::linger) in the background. A process
///   that exits closes its streams, and waits until their peers have what was written.
/// - In a forked child every call fails, and a drop leaves the parent's stream alone.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// use fabric_async::net::{FabricListener, FabricStream};
/// use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
///
/// let listener = FabricListener::bind("127.0.0.1:0").await?;
/// let mut client = FabricStream::connect(listener.local_addr()?).await?;
/// let (server, _address) = listener.accept().await?;
///
/// client.write_all(b"one\ntwo\n").await?;
/// // It buffers already, so it needs no `BufReader`.
/// let mut lines = server.lines();
/// assert_eq!(lines.next_line().await?.unwrap(), "one");
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// As with a socket, a read or a write that is pending has moved no byte.
pub struct FabricStream {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
}

impl FabricStream {
    link_methods!(reader.link);

    /// What carries the stream.
    pub fn transport(&self) -> &Transport {
        self.link().transport()
    }

    /// Like a read, but leaves the bytes to be read again.
    ///
    /// # Errors
    ///
    /// As for a read.
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so dropping it loses nothing.
    pub async fn peek(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.peek(buffer).await
    }

    /// With `true`, each write leaves at once. By default, small writes that follow three unanswered
    /// ones go together, a round trip later or as soon as this side flushes or waits to read.
    ///
    /// # Errors
    ///
    /// Those of a [plain](Transport::Plain) client's socket, whose own option this sets.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        match self.writer.sink.get()? {
            Either::Pipe(writer) => writer.set_eager(nodelay),
            Either::Plain(plain) => plain.socket.as_ref().set_nodelay(nodelay)?,
        }
        Ok(())
    }

    /// What [`set_nodelay`](Self::set_nodelay) set.
    ///
    /// # Errors
    ///
    /// As for [`set_nodelay`](Self::set_nodelay).
    pub fn nodelay(&self) -> io::Result<bool> {
        match self.writer.sink.get()? {
            Either::Pipe(writer) => Ok(writer.is_eager()),
            Either::Plain(plain) => plain.socket.as_ref().nodelay(),
        }
    }

    /// Breaks the stream at once, as a TCP reset does. The peer gets `ConnectionReset` with `reason`
    /// rather than an end of file, and what it has not yet received may be lost.
    pub fn reset(self, reason: impl fmt::Display) {
        match self.reader.source.get() {
            Ok(Either::Pipe(reader)) => {
                reader.abort(Error::new(ErrorKind::Closed, reason.to_string()))
            }
            Ok(Either::Plain(plain)) => reset_on_close(plain.socket.as_ref(), true),
            Err(_) => {}
        }
    }

    /// Lends the two halves, to be used at the same time.
    pub fn split(&mut self) -> (&mut OwnedReadHalf, &mut OwnedWriteHalf) {
        (&mut self.reader, &mut self.writer)
    }

    /// Gives the two halves, to be moved to different tasks.
    pub fn into_split(mut self) -> (OwnedReadHalf, OwnedWriteHalf) {
        self.writer.is_split = true;
        self.into_parts()
    }

    /// The halves, for an owner that drops them as the stream would: together, and the reader first.
    pub(super) fn into_parts(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        (self.reader, self.writer)
    }

    pub(super) fn set_has_unread(&self, has_unread: bool) {
        self.reader.set_has_unread(has_unread);
    }

    pub(super) fn over_pipe(link: Link, reader: Reader, writer: Writer) -> Self {
        Self {
            reader: OwnedReadHalf::new(link.clone(), Either::Pipe(reader), Vec::new()),
            writer: OwnedWriteHalf::new(link, Either::Pipe(writer)),
        }
    }

    /// `unread` are the first bytes of the stream, which were already taken from the socket.
    pub(super) fn plain(socket: TcpStream, unread: Vec<u8>) -> io::Result<Self> {
        let link = Link::new(
            getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?,
            socket.local_addr()?,
            socket.peer_addr()?,
            Transport::Plain,
            None,
        );
        let (reader, writer) = plain::split(socket);
        Ok(Self {
            reader: OwnedReadHalf::new(link.clone(), Either::Plain(reader), unread),
            writer: OwnedWriteHalf::new(link, Either::Plain(writer)),
        })
    }
}

impl AsyncRead for FabricStream {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, buffer)
    }
}

impl AsyncBufRead for FabricStream {
    #[inline]
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        Pin::new(&mut self.get_mut().reader).poll_fill_buf(cx)
    }

    #[inline]
    fn consume(mut self: Pin<&mut Self>, count: usize) {
        Pin::new(&mut self.reader).consume(count);
    }
}

impl AsyncWrite for FabricStream {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(cx, bytes)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}

impl fmt::Debug for FabricStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FabricStream").field(self.link()).finish()
    }
}
