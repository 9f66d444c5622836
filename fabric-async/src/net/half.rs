//! The reading half and the writing half of a stream.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::Link;
use super::proto::Chunk;
use super::transport::plain::{PlainReader, PlainWriter};
use super::transport::{Reader, Writer};
use crate::background::ParentOnly;

/// What a plain client's socket is read in, for callers that bring no buffer.
const PLAIN_CHUNK: usize = 8 << 10;

/// The reading half of a [`FabricStream`](crate::net::FabricStream), from
/// [`FabricStream::into_split`](crate::net::FabricStream::into_split) or
/// [`FabricStream::split`](crate::net::FabricStream::split).
///
/// It implements [`AsyncRead`] and [`AsyncBufRead`], and has the stream's methods for reading.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
/// # let mut client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
/// # let (server, _) = listener.accept().await?;
/// use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
///
/// let (mut reader, _writer) = server.into_split();
/// client.write_all(b"hello\n").await?;
///
/// let mut line = String::new();
/// reader.read_line(&mut line).await?;
/// assert_eq!(line, "hello\n");
/// # Ok(()) }
/// ```
pub struct OwnedReadHalf {
    /// What has been taken from the source, and not yet read.
    unread: Mutex<Option<Chunk>>,
    pub(super) source: ParentOnly<Either<Reader, PlainReader>>,
    pub(super) link: Link,
}

/// The writing half of a [`FabricStream`](crate::net::FabricStream), from
/// [`FabricStream::into_split`](crate::net::FabricStream::into_split) or
/// [`FabricStream::split`](crate::net::FabricStream::split).
///
/// It implements [`AsyncWrite`], and has the stream's methods for writing. Dropping it ends the writing
/// direction, so the peer reads an end of file. The reading half keeps working.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
/// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
/// # let (mut server, _) = listener.accept().await?;
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// let (mut reader, writer) = client.into_split();
/// drop(writer);
/// assert_eq!(server.read(&mut [0; 16]).await?, 0);
///
/// server.write_u32(7).await?;
/// assert_eq!(reader.read_u32().await?, 7);
/// # Ok(()) }
/// ```
pub struct OwnedWriteHalf {
    pub(super) sink: ParentOnly<Either<Writer, PlainWriter>>,
    pub(super) link: Link,
    /// The user holds it by itself. Otherwise it is dropped as part of a whole stream, which must be able
    /// to end in a reset, so it sends no end of file first.
    pub(super) is_split: bool,
}

pub(super) enum Either<P, S> {
    Pipe(P),
    Plain(S),
}

macro_rules! link_methods {
    ($($path:ident).+) => {
        /// Returns the stream's [link](crate::net::Link), which has its addresses and its transport, and
        /// gives remote memory access to the peer.
        pub fn link(&self) -> &$crate::net::Link {
            &self.$($path).+
        }

        /// Returns the local address of the connection on which the stream's handshake ran.
        ///
        /// # Errors
        ///
        /// This method never fails. It returns a `Result` to match Tokio's method.
        pub fn local_addr(&self) -> io::Result<SocketAddr> {
            Ok(self.link().local_addr())
        }

        /// Returns the peer's address on the connection on which the stream's handshake ran.
        ///
        /// # Errors
        ///
        /// This method never fails. It returns a `Result` to match Tokio's method.
        pub fn peer_addr(&self) -> io::Result<SocketAddr> {
            Ok(self.link().peer_addr())
        }
    };
}

pub(super) use link_methods;

impl OwnedReadHalf {
    link_methods!(link);

    pub(super) fn new(link: Link, source: Either<Reader, PlainReader>, unread: Vec<u8>) -> Self {
        let unread = (!unread.is_empty()).then(|| unread.into());
        Self {
            unread: Mutex::new(unread),
            source: ParentOnly::new(source),
            link,
        }
    }

    pub(super) fn unread(&self) -> MutexGuard<'_, Option<Chunk>> {
        self.unread.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn unread_mut(&mut self) -> &mut Option<Chunk> {
        (self.unread.get_mut()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Says whether the program has yet to read part of what it was given.
    #[inline]
    pub(super) fn set_has_unread(&self, has_unread: bool) {
        if let Ok(Either::Pipe(reader)) = self.source.get() {
            reader.set_has_unread(has_unread);
        }
    }

    /// Bytes that were taken from a plain socket will never be read, which its kernel cannot know.
    pub(super) fn abandon_unread(&self) {
        if let Ok(Either::Plain(plain)) = self.source.get() {
            plain.abandon_unread();
        }
    }

    /// Takes the next bytes without a copy, or `None` at the end of the stream.
    #[inline]
    pub(super) fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        ready!(self.poll_refill(cx))?;
        Poll::Ready(Ok(self.unread_mut().take().map(Bytes::from)))
    }

    /// Afterwards `unread` has bytes, unless the stream has ended.
    #[inline]
    fn poll_refill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let has_unread = self.unread_mut().is_some();
        *self.unread_mut() = match self.source.get_mut()? {
            _ if has_unread => return Poll::Ready(Ok(())),
            Either::Pipe(reader) => ready!(reader.poll_chunk(cx, &mut ReadBuf::new(&mut [])))?,
            Either::Plain(plain) => {
                let mut room = [std::mem::MaybeUninit::uninit(); PLAIN_CHUNK];
                let mut room = ReadBuf::uninit(&mut room);
                ready!(plain.poll_read(cx, &mut room))?;
                (!room.filled().is_empty()).then(|| room.filled().to_vec().into())
            }
        };
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for OwnedReadHalf {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let has_unread = self.unread_mut().is_some();
        match self.source.get_mut()? {
            _ if has_unread => {}
            Either::Plain(plain) => return plain.poll_read(cx, buffer),
            Either::Pipe(reader) => match ready!(reader.poll_chunk(cx, buffer))? {
                None => return Poll::Ready(Ok(())),
                chunk => *self.unread_mut() = chunk,
            },
        }
        let available = self.unread_mut().as_deref().unwrap_or_default();
        let len = available.len().min(buffer.remaining());
        buffer.put_slice(&available[..len]);
        self.consume(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for OwnedReadHalf {
    #[inline]
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        ready!(this.poll_refill(cx))?;
        Poll::Ready(Ok(this.unread_mut().as_deref().unwrap_or_default()))
    }

    #[inline]
    fn consume(mut self: Pin<&mut Self>, count: usize) {
        match self.unread_mut() {
            Some(chunk) if count < chunk.len() => chunk.advance(count),
            unread @ Some(_) => {
                *unread = None;
                self.set_has_unread(false);
            }
            None => {}
        }
    }
}

impl OwnedWriteHalf {
    link_methods!(link);

    pub(super) fn new(link: Link, sink: Either<Writer, PlainWriter>) -> Self {
        Self {
            sink: ParentOnly::new(sink),
            link,
            is_split: false,
        }
    }
}

impl Drop for OwnedReadHalf {
    fn drop(&mut self) {
        if self.unread_mut().is_some() {
            self.abandon_unread();
        }
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        match self.sink.take() {
            Some(Either::Pipe(writer)) if self.is_split => writer.finish(),
            Some(Either::Plain(plain)) => plain.close(self.is_split),
            _ => {}
        }
    }
}

impl AsyncWrite for OwnedWriteHalf {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self.sink.get_mut()? {
            Either::Pipe(writer) => writer.poll_write(cx, slices),
            Either::Plain(plain) => plain.poll_write(cx, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.sink.get_mut()? {
            Either::Pipe(writer) => writer.poll_flush(cx),
            Either::Plain(plain) => Pin::new(&mut plain.socket).poll_flush(cx),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.sink.get_mut()? {
            Either::Pipe(writer) => writer.poll_finish(cx),
            Either::Plain(plain) => Pin::new(&mut plain.socket).poll_shutdown(cx),
        }
    }
}

impl fmt::Debug for OwnedReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedReadHalf").field(&self.link).finish()
    }
}

impl fmt::Debug for OwnedWriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedWriteHalf").field(&self.link).finish()
    }
}
