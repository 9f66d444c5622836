//! Whole messages over a stream.

mod codec;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod receiver;
mod sender;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_core::Stream;
use futures_sink::Sink;

pub use self::receiver::ChannelReceiver;
pub use self::sender::ChannelSender;
use super::{FabricStream, Link};

const DEFAULT_LIMIT: usize = 64 << 20;

/// Carries whole messages over a [`FabricStream`], in order and with its guarantees. It is a [`Sink`] and
/// a [`Stream`] of [`Bytes`]; the latter ends after its first error.
///
/// A small message leaves at once on an idle link, and goes together with others on a busy one. From
/// 256 KiB on, the peer reads a message by RMA when it receives it, where the link has RMA.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// use fabric_async::net::{Channel, FabricListener, FabricStream};
///
/// let listener = FabricListener::bind("127.0.0.1:0").await?;
/// let mut client = Channel::new(FabricStream::connect(listener.local_addr()?).await?);
/// let mut server = Channel::new(listener.accept().await?.0);
///
/// client.send(vec![7; 1 << 20]).await?;
/// assert_eq!(server.recv().await?.unwrap().len(), 1 << 20);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Channel {
    // Dropped first, like a stream's reader, so that unread messages reset the link.
    receiver: ChannelReceiver,
    sender: ChannelSender,
}

impl Channel {
    /// Makes a channel of a stream, whose other end must do the same. Bytes may have been exchanged before.
    pub fn new(stream: FabricStream) -> Self {
        let (reader, writer) = stream.into_parts();
        Self {
            sender: ChannelSender::new(writer),
            receiver: ChannelReceiver::new(reader),
        }
    }

    /// Sets the largest message in either direction, 64 MiB by default. A peer that sends a larger one
    /// loses the link.
    #[must_use]
    pub fn with_max_message_size(mut self, bytes: usize) -> Self {
        (self.sender.limit, self.receiver.decoder.limit) = (bytes, bytes);
        self
    }

    /// Sends one message. It returns once the stream has taken it, which waits only if the peer is behind.
    ///
    /// The message is then delivered even if the channel is dropped or the process exits, within the
    /// stream's [limit](super::FabricStreamBuilder::linger).
    ///
    /// # Errors
    ///
    /// `InvalidInput` above the [limit](Self::with_max_message_size), after which the channel still works, and
    /// otherwise as for a write.
    ///
    /// # Cancel safety
    ///
    /// The message goes whole or not at all: the next send, flush or close finishes one that has begun. If
    /// the channel is dropped instead, the peer gets an error in place of a part.
    pub async fn send(&mut self, message: impl Into<Bytes>) -> io::Result<()> {
        self.sender.send(message).await
    }

    /// Takes the next message, or `None` once the peer has ended its direction. A small message can share
    /// a buffer of 64 KiB with its neighbours, so copy one that you keep for long.
    ///
    /// # Errors
    ///
    /// `InvalidData` if the peer exceeds the limit or is no channel, and otherwise as for a read. Every
    /// error ends the link.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no message: the next call gets it.
    pub async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        self.receiver.recv().await
    }

    /// Ends the sending direction, and waits until the peer's process has every message. For the large
    /// ones, that is when it receives them.
    ///
    /// # Errors
    ///
    /// Fails if the link breaks first, or the peer closes without receiving every message.
    ///
    /// # Cancel safety
    ///
    /// Calling it again goes on where it stopped.
    pub async fn close(&mut self) -> io::Result<()> {
        self.sender.close().await
    }

    /// The addresses, the transport, and remote memory access to the peer.
    pub fn link(&self) -> &Link {
        self.sender.link()
    }

    /// Gives the two halves, to be used at the same time.
    pub fn into_split(mut self) -> (ChannelSender, ChannelReceiver) {
        self.sender.half.is_split = true;
        (self.sender, self.receiver)
    }
}

impl Sink<Bytes> for Channel {
    type Error = io::Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_ready(cx)
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, message: Bytes) -> io::Result<()> {
        Pin::new(&mut self.sender).start_send(message)
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_close(cx)
    }
}

impl Stream for Channel {
    type Item = io::Result<Bytes>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Pin::new(&mut self.receiver).poll_next(cx)
    }
}
