//! Tokio's methods for readiness, on a stream and on its halves.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut};
use tokio::io::{Interest, ReadBuf, Ready};
use tokio::task::coop;

use super::half::Either;
use super::proto::machine::Side;
use super::transport::plain::PlainReader;
use super::{FabricStream, OwnedReadHalf, OwnedWriteHalf};

macro_rules! read_methods {
    ($($path:ident)?) => {
        /// Waits until a read can return without waiting.
        ///
        /// Another task may read the bytes first, so [`try_read`](Self::try_read) can still return
        /// `WouldBlock` afterwards.
        ///
        /// # Errors
        ///
        /// Fails if it is called in a forked child process. A stream that has failed counts as readable, and
        /// the next read returns its error.
        ///
        /// # Cancel safety
        ///
        /// This method is cancel safe. It does not read or write any data.
        pub async fn readable(&self) -> io::Result<()> {
            self.ready(Interest::READABLE).await.map(drop)
        }

        /// Polls whether a read can return without waiting.
        ///
        /// If it cannot, this returns `Poll::Pending`, and wakes the task when the stream becomes readable.
        /// Only the waker from the most recent poll or read is woken.
        ///
        /// # Errors
        ///
        /// Fails if it is called in a forked child process.
        pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            self$(.$path)?.poll_readable(cx)
        }

        /// Reads bytes that have already arrived, without waiting, and returns their number. Zero means that
        /// the stream has ended, or that `buffer` is empty.
        ///
        /// ```
        /// # #[tokio::main] async fn main() -> std::io::Result<()> {
        /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
        /// # let mut client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
        /// # let (server, _) = listener.accept().await?;
        /// use std::io::ErrorKind;
        /// use tokio::io::AsyncWriteExt;
        ///
        /// client.write_u8(7).await?;
        ///
        /// let mut buffer = [0; 16];
        /// let len = loop {
        ///     server.readable().await?;
        ///     match server.try_read(&mut buffer) {
        ///         Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
        ///         result => break result?,
        ///     }
        /// };
        /// assert_eq!(buffer[..len], [7]);
        /// # Ok(()) }
        /// ```
        ///
        /// # Errors
        ///
        /// Returns `WouldBlock` if no bytes have arrived, `ConnectionReset` if the peer reset the stream,
        /// died, or closed it without reading everything, and `TimedOut` if the peer was silent for the
        /// keep-alive time.
        pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
            self.try_read_vectored(&mut [IoSliceMut::new(buffer)])
        }

        /// Reads bytes that have already arrived into `buffers`, without waiting, and returns their number.
        /// It fills the buffers in order. Zero means that the stream has ended, or that the buffers are
        /// empty.
        ///
        /// # Errors
        ///
        /// Returns `WouldBlock` if no bytes have arrived, `ConnectionReset` if the peer reset the stream,
        /// died, or closed it without reading everything, and `TimedOut` if the peer was silent for the
        /// keep-alive time.
        pub fn try_read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
            let half = &(*self)$(.$path)?;
            match half.bare_socket()? {
                Some(plain) => plain.count(plain.socket.try_read_vectored(buffers)),
                None => half.try_consume(0, |bytes| bytes.read_vectored(buffers)),
            }
        }

        /// Appends bytes that have already arrived to `buffer`, without waiting, and returns their number.
        /// Zero means that the stream has ended, or that the buffer is full.
        ///
        /// # Errors
        ///
        /// Returns `WouldBlock` if no bytes have arrived, `ConnectionReset` if the peer reset the stream,
        /// died, or closed it without reading everything, and `TimedOut` if the peer was silent for the
        /// keep-alive time.
        pub fn try_read_buf(&self, buffer: &mut impl BufMut) -> io::Result<usize> {
            let half = &(*self)$(.$path)?;
            match half.bare_socket()? {
                Some(plain) => plain.count(plain.socket.try_read_buf(buffer)),
                None => half.try_consume(0, |bytes| {
                    let len = bytes.len().min(buffer.remaining_mut());
                    buffer.put(Buf::take(bytes, len));
                    Ok(len)
                }),
            }
        }

        /// Waits for bytes and copies them into `buffer`, but leaves them in the stream for the next read.
        /// Returns the number of bytes, which is zero at the end of the stream.
        ///
        /// ```
        /// # #[tokio::main] async fn main() -> std::io::Result<()> {
        /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
        /// # let mut client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
        /// # let (mut server, _) = listener.accept().await?;
        /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
        ///
        /// client.write_u8(7).await?;
        ///
        /// let mut first = [0];
        /// server.peek(&mut first).await?;
        /// assert_eq!(first, [7]);
        /// assert_eq!(server.read_u8().await?, 7);
        /// # Ok(()) }
        /// ```
        ///
        /// # Errors
        ///
        /// Returns `ConnectionReset` if the peer reset the stream, died, or closed it without reading
        /// everything, and `TimedOut` if the peer was silent for the keep-alive time.
        ///
        /// # Cancel safety
        ///
        /// This method is cancel safe. It removes no bytes from the stream.
        pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
            let half = &(*self)$(.$path)?;
            loop {
                if let Some(plain) = half.bare_socket()? {
                    return plain.socket.as_ref().peek(buffer).await;
                }
                self.readable().await?;
                match half.try_consume(buffer.len(), |bytes| Read::read(&mut &**bytes, buffer)) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    peeked => return peeked,
                }
            }
        }

        /// Polls for bytes and copies them into `buffer`, but leaves them in the stream for the next read.
        /// Returns the number of bytes, which is zero at the end of the stream.
        ///
        /// If no bytes have arrived, this returns `Poll::Pending`. Only the waker from the most recent poll
        /// or read is woken.
        ///
        /// # Errors
        ///
        /// Returns `ConnectionReset` if the peer reset the stream, died, or closed it without reading
        /// everything, and `TimedOut` if the peer was silent for the keep-alive time.
        pub fn poll_peek(&self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<usize>> {
            self$(.$path)?.poll_peek_into(cx, buffer)
        }
    };
}

macro_rules! write_methods {
    ($($path:ident)?) => {
        /// Waits until a write can return without waiting.
        ///
        /// Another task may fill the window first, so [`try_write`](Self::try_write) can still return
        /// `WouldBlock` afterwards.
        ///
        /// # Errors
        ///
        /// Fails if it is called in a forked child process. A stream that has failed counts as writable, and
        /// the next write returns its error.
        ///
        /// # Cancel safety
        ///
        /// This method is cancel safe. It does not read or write any data.
        pub async fn writable(&self) -> io::Result<()> {
            self.ready(Interest::WRITABLE).await.map(drop)
        }

        /// Polls whether a write can return without waiting.
        ///
        /// If it cannot, this returns `Poll::Pending`, and wakes the task when the stream becomes writable.
        /// Only the waker from the most recent poll or write is woken.
        ///
        /// # Errors
        ///
        /// Fails if it is called in a forked child process.
        pub fn poll_write_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            match self$(.$path)?.sink.get()? {
                Either::Pipe(writer) => writer.pipe().poll_ready(cx, Side::Writer).map(Ok),
                Either::Plain(plain) => plain.socket.as_ref().poll_write_ready(cx),
            }
        }

        /// Writes bytes without waiting, and returns how many it wrote. It may write only some of them, for
        /// example if the window is nearly full.
        ///
        /// ```
        /// # #[tokio::main] async fn main() -> std::io::Result<()> {
        /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
        /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
        /// # let (mut server, _) = listener.accept().await?;
        /// use tokio::io::AsyncReadExt;
        ///
        /// client.writable().await?;
        /// assert_eq!(client.try_write(&[7])?, 1);
        /// assert_eq!(server.read_u8().await?, 7);
        /// # Ok(()) }
        /// ```
        ///
        /// # Errors
        ///
        /// Returns `WouldBlock` if the window is full, `BrokenPipe` if this side has shut down or the peer
        /// has closed the stream, `ConnectionReset` if the peer reset the stream, died, or closed it with
        /// data unread, and `TimedOut` if the peer was silent for the keep-alive time.
        pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
            self.try_write_vectored(&[IoSlice::new(bytes)])
        }

        /// Writes the bytes of several slices in order, without waiting, and returns how many it wrote. It
        /// may write only some of them.
        ///
        /// # Errors
        ///
        /// Returns `WouldBlock` if the window is full, `BrokenPipe` if this side has shut down or the peer
        /// has closed the stream, `ConnectionReset` if the peer reset the stream, died, or closed it with
        /// data unread, and `TimedOut` if the peer was silent for the keep-alive time.
        pub fn try_write_vectored(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
            match self$(.$path)?.sink.get()? {
                Either::Pipe(writer) => writer.pipe().try_write(slices),
                Either::Plain(plain) => plain.try_write(slices),
            }
        }
    };
}

impl FabricStream {
    read_methods!(reader);
    write_methods!(writer);

    /// Waits until the stream is ready for any of the operations in `interest`, and returns which of them are
    /// ready. A direction that has ended is reported as both ready and closed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let stream = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// use tokio::io::Interest;
    ///
    /// let ready = stream.ready(Interest::READABLE | Interest::WRITABLE).await?;
    /// if ready.is_writable() {
    ///     assert_eq!(stream.try_write(b"hello")?, 5);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if it is called in a forked child process.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. It does not read or write any data.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        self.reader.ready(interest).await
    }
}

impl OwnedReadHalf {
    read_methods!();

    /// Waits until the stream is ready for any of the operations in `interest`, and returns which of them are
    /// ready. A direction that has ended is reported as both ready and closed.
    ///
    /// # Errors
    ///
    /// Fails if it is called in a forked child process.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. It does not read or write any data.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        let buffered = || match interest.is_readable() && self.unread().is_some() {
            true => Ready::READABLE,
            false => Ready::EMPTY,
        };
        match self.source.get()? {
            Either::Plain(_) if buffered().is_readable() => {
                coop::consume_budget().await;
                Ok(Ready::READABLE)
            }
            Either::Plain(plain) => plain.socket.ready(interest).await,
            Either::Pipe(reader) => {
                let pipe = reader.pipe();
                // Bytes move from the pipe to the buffer, so they are looked for in that order.
                let check = || readiness(pipe, interest) | buffered();
                Ok(pipe.until_ready(interest.is_writable(), check).await)
            }
        }
    }

    /// A plain client's socket, unless bytes that were taken from it come first.
    fn bare_socket(&self) -> io::Result<Option<&PlainReader>> {
        Ok(match self.source.get()? {
            Either::Plain(plain) if self.unread().is_none() => Some(plain),
            _ => None,
        })
    }

    /// Lends `read` the next bytes, and consumes those that it passes over. They are at least `wanted`, if so
    /// many have arrived.
    fn try_consume(
        &self,
        wanted: usize,
        read: impl FnOnce(&mut &[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let _postponed = crate::process::postpone_wakes();
        let mut unread = self.unread();
        if unread.is_none() {
            let chunk = match self.source.get()? {
                Either::Pipe(reader) => reader.pipe().try_read(),
                Either::Plain(_) => None,
            };
            *unread = chunk.ok_or(io::ErrorKind::WouldBlock)??;
        }
        if let Some(chunk) = unread.as_mut().filter(|chunk| chunk.len() < wanted) {
            let more = self.take_arrived(wanted - chunk.len())?;
            if !more.is_empty() {
                *chunk = [&chunk[..], &more].concat().into();
            }
        }
        let mut rest = unread.as_deref().unwrap_or_default();
        let (count, left) = (read(&mut rest), rest.len());
        unread.take_if(|chunk| {
            chunk.advance(chunk.len() - left);
            left == 0
        });
        self.set_has_unread(unread.is_some());
        count
    }

    /// About `len` more bytes, if they have arrived. The end of the stream or its failure is left for a later read.
    fn take_arrived(&self, len: usize) -> io::Result<Vec<u8>> {
        let pipe = match self.source.get()? {
            Either::Pipe(reader) => reader.pipe(),
            Either::Plain(plain) => return plain.take_arrived(len),
        };
        let mut arrived = Vec::new();
        while arrived.len() < len
            && let Some(Ok(Some(chunk))) = pipe.try_read()
        {
            arrived.extend_from_slice(&chunk);
        }
        Ok(arrived)
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let source = self.source.get()?;
        if self.unread().is_none() {
            let polled = match source {
                Either::Pipe(reader) => reader.pipe().poll_ready(cx, Side::Reader).map(Ok),
                Either::Plain(plain) => plain.socket.as_ref().poll_read_ready(cx),
            };
            // Another thread may just have moved the bytes from the pipe to the buffer.
            if polled.is_ready() || self.unread().is_none() {
                return polled;
            }
        }
        ready!(coop::poll_proceed(cx)).made_progress();
        Poll::Ready(Ok(()))
    }

    fn poll_peek_into(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Some(plain) = self.bare_socket()? {
                return plain.socket.as_ref().poll_peek(cx, buffer);
            }
            ready!(self.poll_readable(cx))?;
            let peeked = self.try_consume(buffer.remaining(), |bytes| {
                let len = bytes.len().min(buffer.remaining());
                buffer.put_slice(&bytes[..len]);
                Ok(len)
            });
            if !matches!(&peeked, Err(error) if error.kind() == io::ErrorKind::WouldBlock) {
                return Poll::Ready(peeked);
            }
        }
    }
}

impl OwnedWriteHalf {
    write_methods!();

    /// Waits until the stream is ready for any of the operations in `interest`, and returns which of them are
    /// ready. A direction that has ended is reported as both ready and closed.
    ///
    /// This half does not see bytes that the reading half has already buffered, so use the reading half to
    /// wait for reads.
    ///
    /// # Errors
    ///
    /// Fails if it is called in a forked child process.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. It does not read or write any data.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        match self.sink.get()? {
            Either::Plain(plain) => plain.socket.ready(interest).await,
            Either::Pipe(writer) => {
                let check = || readiness(writer.pipe(), interest);
                Ok(writer
                    .pipe()
                    .until_ready(interest.is_writable(), check)
                    .await)
            }
        }
    }
}

fn readiness(pipe: &super::transport::Pipe, interest: Interest) -> Ready {
    let of = |side, is_wanted| match is_wanted {
        true => pipe.readiness(side),
        false => Ready::EMPTY,
    };
    let failure = match interest.is_error() && pipe.has_failed() {
        true => Ready::ERROR,
        false => Ready::EMPTY,
    };
    of(Side::Reader, interest.is_readable()) | of(Side::Writer, interest.is_writable()) | failure
}
