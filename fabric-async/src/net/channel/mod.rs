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

/// A channel that sends and receives whole messages over a [`FabricStream`].
///
/// Messages arrive in order, with the delivery guarantees of the stream. The channel is also a [`Sink`] and a
/// [`Stream`] of [`Bytes`]. As a `Stream`, it ends after its first error.
///
/// A small message is sent immediately if the stream is idle, and is batched with others if the stream is
/// busy. A message of 256 KiB or more stays in the sender's memory, and the peer reads it by remote memory
/// access (RMA) when it receives the message. On the socket transport, and on providers without RMA, large
/// messages are copied through the stream instead.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// use fabric_async::net::{Channel, FabricListener, FabricStream};
///
/// let listener = FabricListener::bind("127.0.0.1:0").await?;
/// let mut client = Channel::new(FabricStream::connect(listener.local_addr()?).await?);
/// let mut server = Channel::new(listener.accept().await?.0);
///
/// let ((), message) = tokio::try_join!(client.send(vec![7; 1 << 20]), server.recv())?;
/// assert_eq!(message.unwrap().len(), 1 << 20);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Channel {
    // Dropped first, like a stream's reader, so that unread messages reset the link.
    receiver: ChannelReceiver,
    sender: ChannelSender,
}

impl Channel {
    /// Creates a channel from a stream. The peer must create a channel from its end too. You may exchange
    /// bytes on the stream first, provided that each side reads all of them before it creates its channel.
    pub fn new(stream: FabricStream) -> Self {
        let (reader, writer) = stream.into_parts();
        Self {
            sender: ChannelSender::new(writer),
            receiver: ChannelReceiver::new(reader),
        }
    }

    /// Sets the size of the largest message that this end sends or receives. The default is 64 MiB.
    ///
    /// Sending a larger message returns an error, and the channel keeps working. Receiving a larger message
    /// ends the channel, so set the same limit at both ends.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// # let mut client = fabric_async::net::Channel::new(client);
    /// # let mut server = fabric_async::net::Channel::new(server);
    /// client.set_max_message_size(4);
    /// let error = client.send("too long").await.unwrap_err();
    /// assert_eq!(error.kind(), std::io::ErrorKind::InvalidInput);
    ///
    /// client.send("fits").await?;
    /// assert_eq!(server.recv().await?.unwrap(), "fits");
    /// # Ok(()) }
    /// ```
    pub fn set_max_message_size(&mut self, bytes: usize) {
        (self.sender.limit, self.receiver.decoder.limit) = (bytes, bytes);
    }

    /// Returns the size in bytes of the largest message that this end sends or receives.
    pub fn max_message_size(&self) -> usize {
        self.sender.limit
    }

    /// Sends one message. This returns once the stream has accepted the message, so it waits only if the peer
    /// has fallen behind in receiving.
    ///
    /// The message is then delivered even if the channel is dropped or the process exits, provided that
    /// delivery finishes within the stream's [linger](super::FabricStreamBuilder::linger) time.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// # let mut client = fabric_async::net::Channel::new(client);
    /// # let mut server = fabric_async::net::Channel::new(server);
    /// client.send("text").await?;
    /// client.send(vec![1, 2, 3]).await?;
    ///
    /// assert_eq!(server.recv().await?.unwrap(), "text");
    /// assert_eq!(server.recv().await?.unwrap().len(), 3);
    /// # Ok(()) }
    /// ```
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
        self.sender.send(message).await
    }

    /// Waits for the next message. Returns `None` once the peer has ended its sending direction and every
    /// message has been received.
    ///
    /// A small message can share a buffer of 64 KiB with other messages, and keeps the whole buffer
    /// allocated. Copy a small message if you keep it for a long time.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// # let mut client = fabric_async::net::Channel::new(client);
    /// # let mut server = fabric_async::net::Channel::new(server);
    /// client.send("one").await?;
    /// client.send("two").await?;
    /// client.close().await?;
    ///
    /// let mut messages = Vec::new();
    /// while let Some(message) = server.recv().await? {
    ///     messages.push(message);
    /// }
    /// assert_eq!(messages, ["one", "two"]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns `InvalidData` if the peer sends a message above the [size
    /// limit](crate::net::Channel::set_max_message_size), or if its end is not a channel. Returns
    /// `ConnectionReset` if the peer reset the stream, died, or closed it without reading everything, and
    /// `TimedOut` if the peer was silent for the keep-alive time. A stream that ends in the middle of a
    /// message also returns `ConnectionReset`.
    ///
    /// Every error ends the channel, and later calls return the same error.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, the next call returns the message.
    pub async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        self.receiver.recv().await
    }

    /// Ends the sending direction, and waits until the peer's process has every message. You can still
    /// receive afterwards.
    ///
    /// The peer reads a large message only when its program receives that message, so this method waits until
    /// then.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// # let mut client = fabric_async::net::Channel::new(client);
    /// # let mut server = fabric_async::net::Channel::new(server);
    /// client.close().await?;
    /// assert_eq!(server.recv().await?, None);
    ///
    /// server.send("goodbye").await?;
    /// assert_eq!(client.recv().await?.unwrap(), "goodbye");
    /// # Ok(()) }
    /// ```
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
        self.sender.close().await
    }

    /// Returns the [`Link`] of the underlying stream, which has its addresses and its transport, and gives
    /// remote memory access to the peer.
    pub fn link(&self) -> &Link {
        self.sender.link()
    }

    /// Splits the channel into a sender and a receiver, which you can use at the same time or move to
    /// different tasks. Both keep the channel's limit on the size of a message.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// # let client = fabric_async::net::Channel::new(client);
    /// # let mut server = fabric_async::net::Channel::new(server);
    /// let (mut sender, mut receiver) = client.into_split();
    /// tokio::spawn(async move { sender.send("ping").await });
    ///
    /// assert_eq!(server.recv().await?.unwrap(), "ping");
    /// server.send("pong").await?;
    /// assert_eq!(receiver.recv().await?.unwrap(), "pong");
    /// # Ok(()) }
    /// ```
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
