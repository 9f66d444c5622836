//! The reading half and the writing half of a stream.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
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

/// The reading half of a [`FabricStream`](super::FabricStream).
pub struct OwnedReadHalf {
    /// What has been taken from the source, and not yet read.
    unread: Option<Chunk>,
    pub(super) source: ParentOnly<Either<Reader, PlainReader>>,
    pub(super) link: Link,
}

/// The writing half of a [`FabricStream`](super::FabricStream). Dropping it ends that direction.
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
        /// The addresses, the transport, and remote memory access to the peer.
        pub fn link(&self) -> &$crate::net::Link {
            &self.$($path).+
        }

        /// This end's address.
        ///
        /// # Errors
        ///
        /// None; the type is that of Tokio's method.
        pub fn local_addr(&self) -> io::Result<SocketAddr> {
            Ok(self.link().local_addr())
        }

        /// The other end's address.
        ///
        /// # Errors
        ///
        /// None; the type is that of Tokio's method.
        pub fn peer_addr(&self) -> io::Result<SocketAddr> {
            Ok(self.link().peer_addr())
        }
    };
}

pub(super) use link_methods;

impl OwnedReadHalf {
    link_methods!(link);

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
        if let (None, Either::Plain(plain)) = (&self.unread, self.source.get_mut()?) {
            return plain.socket.peek(buffer).await;
        }
        poll_fn(|cx| {
            let available = ready!(Pin::new(&mut *self).poll_fill_buf(cx))?;
            let len = available.len().min(buffer.len());
            buffer[..len].copy_from_slice(&available[..len]);
            Poll::Ready(Ok(len))
        })
        .await
    }

    pub(super) fn new(link: Link, source: Either<Reader, PlainReader>, unread: Vec<u8>) -> Self {
        let unread = (!unread.is_empty()).then(|| unread.into());
        Self {
            unread,
            source: ParentOnly::new(source),
            link,
        }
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
        Poll::Ready(Ok(self.unread.take().map(Bytes::from)))
    }

    /// Afterwards `unread` has bytes, unless the stream has ended.
    #[inline]
    fn poll_refill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.source.get_mut()? {
            _ if self.unread.is_some() => {}
            Either::Pipe(reader) => self.unread = ready!(reader.poll_chunk(cx))?,
            Either::Plain(PlainReader { socket, .. }) => {
                let mut room = [std::mem::MaybeUninit::uninit(); PLAIN_CHUNK];
                let mut room = ReadBuf::uninit(&mut room);
                ready!(Pin::new(socket).poll_read(cx, &mut room))?;
                self.unread = (!room.filled().is_empty()).then(|| room.filled().to_vec().into());
            }
        }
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
        if self.unread.is_none()
            && let Either::Plain(PlainReader { socket, .. }) = self.source.get_mut()?
        {
            return Pin::new(socket).poll_read(cx, buffer);
        }
        let available = ready!(self.as_mut().poll_fill_buf(cx))?;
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
        Poll::Ready(Ok(this.unread.as_deref().unwrap_or_default()))
    }

    #[inline]
    fn consume(mut self: Pin<&mut Self>, count: usize) {
        match &mut self.unread {
            Some(chunk) if count < chunk.len() => chunk.advance(count),
            Some(_) => {
                self.unread = None;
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
        if self.unread.is_some() {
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
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.sink.get_mut()? {
            Either::Pipe(writer) => writer.poll_write(cx, &[IoSlice::new(bytes)]),
            Either::Plain(plain) => plain.for_writing().poll_write(cx, bytes),
        }
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self.sink.get_mut()? {
            Either::Pipe(writer) => writer.poll_write(cx, slices),
            Either::Plain(plain) => plain.for_writing().poll_write_vectored(cx, slices),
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
