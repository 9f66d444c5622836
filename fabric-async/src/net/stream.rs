//! A byte stream between two processes.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::half::{Either, link_methods};
use super::link::Reach;
use super::transport::plain::{self, reset_on_close};
use super::transport::{Reader, Writer};
use super::{Link, OwnedReadHalf, OwnedWriteHalf, Transport};
use crate::{Error, ErrorKind};

/// A byte stream between two processes, used like Tokio's `TcpStream`.
///
/// A client opens a stream with [`connect`](Self::connect), and a server gets one from
/// [`FabricListener::accept`](crate::net::FabricListener::accept). Read and write it with Tokio's
/// `AsyncReadExt`, `AsyncBufReadExt` and `AsyncWriteExt`.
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
/// // The stream has its own buffer, so it needs no `BufReader`.
/// let mut lines = server.lines();
/// assert_eq!(lines.next_line().await?.unwrap(), "one");
/// # Ok(()) }
/// ```
///
/// # Writing and closing
///
/// - A write returns once its bytes have been copied, and you do not need to flush it. A write waits while
///   the [window](super::FabricStreamBuilder::window) is full, which happens when the peer reads too slowly.
/// - A shutdown ends the writing direction. It returns once the peer's process has received everything.
/// - After the stream is dropped, the library keeps delivering the written bytes in the background, for at
///   most the [linger](super::FabricStreamBuilder::linger) time. A process that exits closes its streams, and
///   waits for that delivery.
///
/// # Errors
///
/// A read returns end of file only if the peer ended its writing direction. When the stream fails, reads
/// first return the bytes that had already arrived. After that, each call returns the error.
///
/// | Kind | Cause |
/// |---|---|
/// | `ConnectionReset` | The peer reset the stream, died, or closed it without reading everything |
/// | `TimedOut` | The peer was silent for the [keep-alive](super::FabricStreamBuilder::keep_alive) time |
/// | `BrokenPipe` | A write came after this side's shutdown, or after the peer had closed the stream |
///
/// In a forked child process, all I/O on an inherited stream fails. Dropping the stream there does not affect
/// the parent.
///
/// # Cancel safety
///
/// A read or a write that is still pending has transferred no bytes, so `read` and `write` are cancel safe.
/// Methods that loop, such as `read_exact` and `write_all`, are not cancel safe on any Tokio stream.
///
/// # Cargo features
///
/// With the `tonic` feature, the stream implements tonic's `Connected` trait. With the `hyper` feature, it
/// implements hyper-util's `Connection` trait.
#[doc(alias = "TcpStream")]
pub struct FabricStream {
    pub(super) reader: OwnedReadHalf,
    pub(super) writer: OwnedWriteHalf,
}

/// The error that [`reunite`](OwnedReadHalf::reunite) returns if the two halves belong to different streams.
/// It contains both halves, so that you can keep using them.
#[derive(Debug)]
#[allow(clippy::exhaustive_structs, reason = "Tokio's has these fields")]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

impl FabricStream {
    link_methods!(reader.link);

    /// Returns the transport that the two sides chose for this stream.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// use fabric_async::net::{FabricListener, FabricStream};
    ///
    /// let listener = FabricListener::bind("127.0.0.1:0").await?;
    /// let stream = FabricStream::builder().provider("local").connect(listener.local_addr()?).await?;
    /// assert_eq!(stream.transport().to_string(), "local");
    /// # Ok(()) }
    /// ```
    pub fn transport(&self) -> &Transport {
        self.link().transport()
    }

    /// Sets whether every write is sent immediately, as `TCP_NODELAY` does on a socket.
    ///
    /// The default is `false`. Once three writes are unanswered, the stream then collects further small
    /// writes and sends them together. It sends them one round trip later, or as soon as this side flushes or
    /// waits to read.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// # drop(server);
    /// assert!(!client.nodelay()?);
    /// client.set_nodelay(true)?;
    /// assert!(client.nodelay()?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if it is called in a forked child process. For a [plain TCP client](Transport::Plain), this
    /// method sets the socket's own option, and returns any error from the operating system.
    #[doc(alias = "TCP_NODELAY")]
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        match self.writer.sink.get()? {
            Either::Pipe(writer) => writer.set_eager(nodelay),
            Either::Plain(plain) => plain.socket.as_ref().set_nodelay(nodelay)?,
        }
        Ok(())
    }

    /// Returns whether every write is sent immediately. [`set_nodelay`](Self::set_nodelay) changes this
    /// setting.
    ///
    /// # Errors
    ///
    /// Fails if it is called in a forked child process. For a [plain TCP client](Transport::Plain), this
    /// method reads the socket's own option, and returns any error from the operating system.
    pub fn nodelay(&self) -> io::Result<bool> {
        match self.writer.sink.get()? {
            Either::Pipe(writer) => Ok(writer.is_eager()),
            Either::Plain(plain) => plain.socket.as_ref().nodelay(),
        }
    }

    /// Aborts the stream immediately, as a TCP reset does.
    ///
    /// The peer gets a `ConnectionReset` error instead of an end of file, and bytes that it has not yet
    /// received may be lost. The error's message includes `reason`, unless the peer is a plain TCP client.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let mut client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// use std::io::ErrorKind;
    /// use tokio::io::AsyncReadExt;
    ///
    /// server.reset("the server is overloaded");
    /// assert_eq!(client.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    /// # Ok(()) }
    /// ```
    pub fn reset(self, reason: impl fmt::Display) {
        match self.reader.source.get() {
            Ok(Either::Pipe(reader)) => {
                reader.abort(Error::new(ErrorKind::Closed, reason.to_string()))
            }
            Ok(Either::Plain(plain)) => reset_on_close(plain.socket.as_ref(), true),
            Err(_) => {}
        }
    }

    /// Borrows the reading half and the writing half, so that one task can read and write at the same time.
    /// To move the halves to different tasks, use [`into_split`](Self::into_split).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let mut client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (mut server, _) = listener.accept().await?;
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// client.write_u32(7).await?;
    /// client.shutdown().await?;
    ///
    /// // The server echoes everything that it reads.
    /// let (reader, writer) = server.split();
    /// tokio::io::copy(reader, writer).await?;
    /// assert_eq!(client.read_u32().await?, 7);
    /// # Ok(()) }
    /// ```
    pub fn split(&mut self) -> (&mut OwnedReadHalf, &mut OwnedWriteHalf) {
        (&mut self.reader, &mut self.writer)
    }

    /// Splits the stream into a reading half and a writing half, which you can move to different tasks.
    ///
    /// Dropping the writing half ends the writing direction, so the peer reads an end of file. The stream
    /// closes when both halves have been dropped.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (mut server, _) = listener.accept().await?;
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// let (_reader, mut writer) = client.into_split();
    /// tokio::spawn(async move { writer.write_all(b"hello").await });
    ///
    /// let mut text = String::new();
    /// server.read_to_string(&mut text).await?;
    /// assert_eq!(text, "hello");
    /// # Ok(()) }
    /// ```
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
            Reach::Plain,
        );
        let (reader, writer) = plain::split(socket, unread.len());
        Ok(Self {
            reader: OwnedReadHalf::new(link.clone(), Either::Plain(reader), unread),
            writer: OwnedWriteHalf::new(link, Either::Plain(writer)),
        })
    }
}

impl OwnedReadHalf {
    /// Joins this half with the writing half from the same call of [`FabricStream::into_split`], and returns
    /// the original stream.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// let (reader, writer) = client.into_split();
    /// let client = reader.reunite(writer).expect("both halves come from one stream");
    /// assert_eq!(client.link().id(), server.link().id());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns a [`ReuniteError`], which contains both halves, if they belong to different streams.
    #[allow(
        clippy::result_large_err,
        reason = "the error is no larger than the stream"
    )]
    pub fn reunite(self, mut writer: OwnedWriteHalf) -> Result<FabricStream, ReuniteError> {
        if !self.link.is(&writer.link) {
            return Err(ReuniteError(self, writer));
        }
        writer.is_split = false;
        Ok(FabricStream {
            reader: self,
            writer,
        })
    }
}

impl OwnedWriteHalf {
    /// Joins this half with the reading half from the same call of [`FabricStream::into_split`], and returns
    /// the original stream.
    ///
    /// # Errors
    ///
    /// Returns a [`ReuniteError`], which contains both halves, if they belong to different streams.
    #[allow(
        clippy::result_large_err,
        reason = "the error is no larger than the stream"
    )]
    pub fn reunite(self, reader: OwnedReadHalf) -> Result<FabricStream, ReuniteError> {
        reader.reunite(self)
    }
}

impl fmt::Display for ReuniteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the two halves belong to different streams")
    }
}

impl std::error::Error for ReuniteError {}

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
