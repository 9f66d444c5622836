//! The sending half of a channel.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_sink::Sink;
use tokio::io::AsyncWrite;

use super::{DEFAULT_LIMIT, codec};
use crate::net::half::Either;
use crate::net::transport::RendezvousBuffer;
use crate::net::{Link, OwnedWriteHalf};
use crate::{Capabilities, Error, ErrorKind, Result};

/// Messages up to this size are gathered, and larger ones written from where they are.
const GATHER_UP_TO: usize = 2 << 10;
/// Gathered messages are written once there is this much, flushed or not.
const BATCH: usize = 32 << 10;
/// From this size on, one read by the peer costs less than copying into and out of frames.
const LEND_FROM: usize = 256 << 10;

/// The sending half of a [`Channel`](crate::net::Channel), from
/// [`Channel::into_split`](crate::net::Channel::into_split). It is also a [`Sink`] of [`Bytes`].
///
/// Dropping the sender ends the sending direction, so the peer receives `None` after the last message.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
/// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
/// # let (server, _) = listener.accept().await?;
/// # let client = fabric_async::net::Channel::new(client);
/// # let mut server = fabric_async::net::Channel::new(server);
/// let (mut sender, _receiver) = client.into_split();
/// sender.send("last").await?;
/// drop(sender);
///
/// assert_eq!(server.recv().await?.unwrap(), "last");
/// assert_eq!(server.recv().await?, None);
/// # Ok(()) }
/// ```
pub struct ChannelSender {
    pub(super) half: OwnedWriteHalf,
    pub(super) limit: usize,
    can_lend: bool,
    has_begun: bool,
    /// To be written first, from `written` on.
    gathered: Vec<u8>,
    written: usize,
    /// To be written after that.
    body: Bytes,
    /// To be announced after both.
    exposing: Option<(Bytes, Exposing)>,
}

type Exposing = Pin<Box<dyn Future<Output = Result<RendezvousBuffer>> + Send + Sync>>;

impl ChannelSender {
    /// Sends one message. This returns once the stream has accepted the message, so it waits only if the peer
    /// has fallen behind in receiving.
    ///
    /// The message is then delivered even if the channel is dropped or the process exits, provided that
    /// delivery finishes within the stream's [linger](crate::net::FabricStreamBuilder::linger) time.
    ///
    /// # Errors
    ///
    /// Returns `InvalidInput` if the message exceeds the [size
    /// limit](crate::net::Channel::set_max_message_size). The channel still works after that error.
    ///
    /// If the stream has ended or failed, returns `BrokenPipe` if this side has shut down or the peer has
    /// closed the stream, `ConnectionReset` if the peer reset the stream, died, or closed it with data
    /// unread, and `TimedOut` if the peer was silent for the keep-alive time.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the message is sent whole or not at all. The next send, flush or close
    /// finishes a message that was partly sent. If the sender is dropped instead, the peer receives an error
    /// and never a partial message.
    pub async fn send(&mut self, message: impl Into<Bytes>) -> io::Result<()> {
        poll_fn(|cx| Pin::new(&mut *self).poll_ready(cx)).await?;
        Pin::new(&mut *self).start_send(message.into())?;
        poll_fn(|cx| self.poll_drain(cx)).await
    }

    /// Ends the sending direction, and waits until the peer's process has every message.
    ///
    /// The peer reads a large message only when its program receives that message, so this method waits until
    /// then.
    ///
    /// # Errors
    ///
    /// Fails if the stream breaks first, or if the peer closes it without receiving every message. The kind
    /// is then `ConnectionReset`, `BrokenPipe` or `TimedOut`.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, call this method again to continue where it stopped.
    pub async fn close(&mut self) -> io::Result<()> {
        poll_fn(|cx| Pin::new(&mut *self).poll_close(cx)).await
    }

    /// Returns the [`Link`] of the underlying stream, which has its addresses and its transport, and gives
    /// remote memory access to the peer.
    pub fn link(&self) -> &Link {
        self.half.link()
    }

    pub(super) fn new(half: OwnedWriteHalf) -> Self {
        let provider = half.link().transport().provider();
        Self {
            can_lend: provider
                .is_some_and(|provider| provider.capabilities().contains(Capabilities::RMA)),
            half,
            limit: DEFAULT_LIMIT,
            has_begun: false,
            gathered: Vec::new(),
            written: 0,
            body: Bytes::new(),
            exposing: None,
        }
    }

    #[inline]
    fn has_large_message(&self) -> bool {
        !self.body.is_empty() || self.exposing.is_some()
    }

    #[inline]
    fn enqueue_copy(&mut self, message: Bytes) {
        codec::put_length(&mut self.gathered, message.len());
        match message.len() {
            ..=GATHER_UP_TO => self.gathered.extend_from_slice(&message),
            _ => self.body = message,
        }
    }

    /// Hands everything to the stream, which holds small frames back only while it is busy.
    #[inline]
    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let gathered = &self.gathered[self.written..];
            if gathered.is_empty() && self.body.is_empty() {
                self.gathered.clear();
                self.written = 0;
                match self.exposing {
                    Some(_) => ready!(self.poll_lend(cx))?,
                    None => return Poll::Ready(Ok(())),
                }
                continue;
            }
            let slices = [IoSlice::new(gathered), IoSlice::new(&self.body)];
            let count = ready!(Pin::new(&mut self.half).poll_write_vectored(cx, &slices))?;
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.written += count.min(gathered.len());
            match count.saturating_sub(gathered.len()) {
                all if all == self.body.len() => self.body = Bytes::new(),
                some => self.body.advance(some),
            }
        }
    }

    fn poll_lend(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (Some((message, exposing)), Either::Pipe(writer)) =
            (&mut self.exposing, self.half.sink.get_mut()?)
        else {
            unreachable!("only a stream on a fabric lends");
        };
        ready!(writer.poll_room_to_lend(cx, message.len()))?;
        let exposed = ready!(exposing.as_mut().poll(cx));
        let message = std::mem::take(message);
        self.exposing = None;
        match exposed {
            Ok(rendezvous) => {
                codec::put_rendezvous(&mut self.gathered, rendezvous.remote());
                writer.lend(rendezvous, self.gathered.len());
            }
            // A device cannot pin everything, and only so much.
            Err(error) => {
                tracing::debug!(%error, "a large message is copied after all");
                self.enqueue_copy(message);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Sink<Bytes> for ChannelSender {
    type Error = io::Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.has_large_message() || self.gathered.len() >= BATCH {
            true => self.poll_drain(cx),
            false => Poll::Ready(Ok(())),
        }
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, message: Bytes) -> io::Result<()> {
        let (len, limit) = (message.len(), self.limit);
        if len > limit {
            let cause = format!("a message of {len} bytes exceeds the channel's limit of {limit}");
            return Err(Error::new(ErrorKind::MessageTooLarge, cause).into());
        }
        if self.has_large_message() {
            let cause = "start_send was called before poll_ready had returned Ready";
            return Err(Error::new(ErrorKind::InvalidInput, cause).into());
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            codec::put_preamble(&mut self.gathered);
        }
        if len >= LEND_FROM && self.can_lend {
            let exposing = Box::pin(RendezvousBuffer::expose(
                self.link().clone(),
                message.clone(),
            ));
            self.exposing = Some((message, exposing));
        } else {
            self.enqueue_copy(message);
        }
        Ok(())
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_drain(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.half).poll_shutdown(cx)
    }
}

impl fmt::Debug for ChannelSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelSender").field(self.link()).finish()
    }
}
