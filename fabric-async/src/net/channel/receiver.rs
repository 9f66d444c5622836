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
use crate::net::pipe::broke_protocol;
use crate::net::{Link, OwnedReadHalf};
use crate::{Error, ErrorKind, Peer, RemoteRegion, Result};

/// The receiving half of a [`Channel`](super::Channel).
pub struct ChannelReceiver {
    half: OwnedReadHalf,
    pub(super) decoder: Decoder,
    input: Bytes,
    fetching: Option<Fetching>,
    /// What ended the channel, and whether the `Stream` has given it.
    failure: Option<(Error, bool)>,
}

type Fetching = Pin<Box<dyn Future<Output = Result<Bytes>> + Send + Sync>>;

impl ChannelReceiver {
    /// Takes the next message; see [`Channel::recv`](super::Channel::recv).
    ///
    /// # Errors
    ///
    /// As for [`Channel::recv`](super::Channel::recv).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no message: the next call gets it.
    pub async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// The addresses, the transport, and remote memory access to the peer.
    pub fn link(&self) -> &Link {
        self.half.link()
    }

    pub(super) fn new(half: OwnedReadHalf) -> Self {
        Self {
            half,
            decoder: Decoder::new(DEFAULT_LIMIT),
            input: Bytes::new(),
            fetching: None,
            failure: None,
        }
    }

    #[inline]
    fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        if let Some((error, _)) = &self.failure {
            return Poll::Ready(Err(error.clone().into()));
        }
        self.poll_message(cx).map_err(|error| {
            if let Either::Pipe(reader) = &self.half.source {
                reader.abort(error.clone());
            }
            (self.fetching, self.failure) = (None, Some((error.clone(), false)));
            error.into()
        })
    }

    #[inline]
    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>>> {
        while self.fetching.is_none() {
            match self.decoder.decode(&mut self.input)? {
                Some(Item::Message(message)) => return Poll::Ready(Ok(Some(message))),
                Some(Item::Loan(remote)) => {
                    let peer = self.link().peer().map_err(broke_protocol)?;
                    self.fetching = Some(Box::pin(fetch(peer.clone(), remote)));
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
        self.poll_fetch(cx).map_ok(Some)
    }

    fn poll_fetch(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes>> {
        let (Some(fetching), Either::Pipe(reader)) = (&mut self.fetching, &self.half.source) else {
            unreachable!("only a stream on a fabric fetches");
        };
        // First, because reading what a failed peer has withdrawn can break other streams to it.
        if let Poll::Ready(error) = reader.poll_failure(cx) {
            return Poll::Ready(Err(error));
        }
        let message = ready!(fetching.as_mut().poll(cx))?;
        self.fetching = None;
        Poll::Ready(reader.return_loan().map(|()| message))
    }
}

async fn fetch(peer: Peer, remote: RemoteRegion) -> Result<Bytes> {
    // shm reports a refused read as done, which would give the peer what the buffer held before.
    let mut canary = [0; 16];
    let canary = &mut canary[..remote.len().min(16)];
    getrandom::fill(canary).map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
    let message: Bytes = match peer.domain().try_buffer(remote.len()) {
        Ok(mut buffer) => {
            buffer[..canary.len()].copy_from_slice(canary);
            peer.read(buffer, remote).await?.into()
        }
        Err(_) => {
            let mut buffer = Vec::new();
            let no_memory = |error| Error::new(ErrorKind::Exhausted, format!("{error}"));
            buffer.try_reserve_exact(remote.len()).map_err(no_memory)?;
            buffer.extend_from_slice(canary);
            peer.read(buffer, remote).await?.into()
        }
    };
    match message.starts_with(canary) {
        true => Err(broke_protocol("it lent memory that cannot be read")),
        false => Ok(message),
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
