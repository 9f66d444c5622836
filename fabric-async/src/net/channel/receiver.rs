//! The receiving half of a channel.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::Bytes;
use futures_core::Stream;

use super::DEFAULT_LIMIT;
use super::codec::{Decoder, Item};
use crate::net::half::Either;
use crate::net::proto::broke_protocol;
use crate::net::{Link, OwnedReadHalf};
use crate::{Error, ErrorKind, RemoteRegion, Result};

/// The receiving half of a [`Channel`](crate::net::Channel), from
/// [`Channel::into_split`](crate::net::Channel::into_split).
///
/// It is also a [`Stream`] of messages, which ends after its first error.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
/// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
/// # let (server, _) = listener.accept().await?;
/// # let mut client = fabric_async::net::Channel::new(client);
/// # let server = fabric_async::net::Channel::new(server);
/// use futures_util::StreamExt;
///
/// let (_sender, mut receiver) = server.into_split();
/// client.send("hello").await?;
/// assert_eq!(receiver.next().await.unwrap()?, "hello");
/// # Ok(()) }
/// ```
pub struct ChannelReceiver {
    half: OwnedReadHalf,
    pub(super) decoder: Decoder,
    input: Bytes,
    /// The next message, which is in the peer's memory.
    rendezvous: Option<RemoteRegion>,
    /// What ended the channel, and whether the `Stream` has given it.
    failure: Option<(Error, bool)>,
}

impl ChannelReceiver {
    /// Waits for the next message. Returns `None` once the peer has ended its sending direction and every
    /// message has been received.
    ///
    /// A small message can share a buffer of 64 KiB with other messages, and keeps the whole buffer
    /// allocated. Copy a small message if you keep it for a long time.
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
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// Returns the [`Link`] of the underlying stream, which has its addresses and its transport, and gives
    /// remote memory access to the peer.
    pub fn link(&self) -> &Link {
        self.half.link()
    }

    pub(super) fn new(half: OwnedReadHalf) -> Self {
        Self {
            half,
            decoder: Decoder::new(DEFAULT_LIMIT),
            input: Bytes::new(),
            rendezvous: None,
            failure: None,
        }
    }

    #[inline]
    fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        if let Some((error, _)) = &self.failure {
            return Poll::Ready(Err(error.clone().into()));
        }
        let message = ready!(self.poll_message(cx));
        self.half.set_has_unread(!self.input.is_empty());
        Poll::Ready(message).map_err(|error| {
            if let Ok(Either::Pipe(reader)) = self.half.source.get() {
                reader.abort(error.clone());
            }
            self.failure = Some((error.clone(), false));
            error.into()
        })
    }

    #[inline]
    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>>> {
        loop {
            if let Some(remote) = self.rendezvous {
                return self.poll_rendezvous(cx, remote).map_ok(Some);
            }
            match self.decoder.decode(&mut self.input)? {
                Some(Item::Message(message)) => return Poll::Ready(Ok(Some(message))),
                Some(Item::RendezvousBuffer(remote)) => {
                    if self.link().transport().provider().is_none() {
                        return Poll::Ready(Err(broke_protocol("it lent memory over a socket")));
                    }
                    self.rendezvous = Some(remote);
                }
                None => {
                    // An empty slice would keep its frame's buffer while the channel is idle.
                    self.input = Bytes::new();
                    match ready!(self.half.poll_bytes(cx))? {
                        Some(input) => self.input = input,
                        None if self.decoder.is_between_messages() => return Poll::Ready(Ok(None)),
                        None => {
                            let cause = "the peer closed the channel in the middle of a message";
                            return Poll::Ready(Err(Error::new(ErrorKind::ConnectionLost, cause)));
                        }
                    }
                }
            }
        }
    }

    fn poll_rendezvous(
        &mut self,
        cx: &mut Context<'_>,
        remote: RemoteRegion,
    ) -> Poll<Result<Bytes>> {
        let Either::Pipe(reader) = self.half.source.get_mut()? else {
            unreachable!("only a stream on a fabric takes rendezvous buffers");
        };
        let message = ready!(reader.poll_rendezvous(cx, remote))?;
        self.rendezvous = None;
        Poll::Ready(match message.len() == remote.len() {
            true => Ok(message),
            false => Err(broke_protocol(
                "it recalled another rendezvous buffer than it made",
            )),
        })
    }
}

impl Drop for ChannelReceiver {
    fn drop(&mut self) {
        if !self.input.is_empty() {
            self.half.abandon_unread();
        }
    }
}

impl Stream for ChannelReceiver {
    type Item = io::Result<Bytes>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some((_, true)) = self.failure {
            return Poll::Ready(None);
        }
        let next = ready!(self.poll_recv(cx));
        if let Some((_, is_given)) = &mut self.failure {
            *is_given = true;
        }
        Poll::Ready(next.transpose())
    }
}

impl fmt::Debug for ChannelReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelReceiver").field(self.link()).finish()
    }
}
