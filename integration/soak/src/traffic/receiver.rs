//! The ways to receive a payload, each with receives that are dropped and tried again.

use anyhow::Result;
use bytes::Bytes;
use fabric_async::net::{ChannelReceiver, OwnedReadHalf};
use fabric_async::{Cancelled, Connection, Endpoint, Filter};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc::UnboundedReceiver;

use super::payload::{HEADER_LEN, Header, LARGEST};
use super::random::Random;
use super::sender::LARGEST_TAGGED;

pub(crate) enum Receiver {
    Connection(Connection),
    /// From a [`SharedEndpoint`](super::SharedEndpoint).
    Untagged(UnboundedReceiver<Bytes>),
    Tagged(Endpoint, u64),
    Stream(OwnedReadHalf),
    Channel(ChannelReceiver),
}

impl Receiver {
    /// Whether the peer's closing shows here.
    pub(super) fn has_end(&self) -> bool {
        !matches!(self, Self::Untagged(_) | Self::Tagged(..))
    }

    /// The next payload, or `None` at the end.
    pub(super) async fn recv(&mut self, random: &mut Random) -> Result<Option<Bytes>> {
        match self {
            Self::Connection(connection) => Ok(random
                .retry_cancelled(|| connection.recv())
                .await?
                .map(Bytes::from)),
            Self::Untagged(messages) => Ok(messages.recv().await),
            Self::Tagged(endpoint, tag) => recv_tagged(endpoint, *tag, random).await,
            Self::Stream(reader) => {
                let mut bytes = vec![0; HEADER_LEN];
                if !fill(reader, &mut bytes, random).await? {
                    return Ok(None);
                }
                let mut payload = vec![0; Header::read(&bytes)?.len];
                payload[..HEADER_LEN].copy_from_slice(&bytes);
                let is_whole = fill(reader, &mut payload[HEADER_LEN..], random).await?;
                Ok(is_whole.then(|| payload.into()))
            }
            Self::Channel(receiver) => loop {
                if let Some(outcome) = random.maybe_cancel(receiver.recv()).await {
                    return Ok(outcome?);
                }
            },
        }
    }
}

async fn recv_tagged(endpoint: &Endpoint, tag: u64, random: &mut Random) -> Result<Option<Bytes>> {
    loop {
        let buffer = Vec::<u8>::with_capacity(LARGEST_TAGGED);
        let mut receive = endpoint.recv_matching(buffer, Filter::tag(tag));
        if let Some(outcome) = random.maybe_cancel(&mut receive).await {
            return Ok(outcome?.map(|received| received.into_buffer().into()));
        }
        // Otherwise the receive is dropped, and any message that it had must go to the next.
        if random.bool()
            && let Cancelled::TooLate(received) = receive.cancel().await?
        {
            return Ok(Some(received.into_buffer().into()));
        }
    }
}

/// Gives `false` if the stream ends first.
async fn fill(
    reader: &mut OwnedReadHalf,
    mut rest: &mut [u8],
    random: &mut Random,
) -> Result<bool> {
    while !rest.is_empty() {
        let len = random.size(16, LARGEST).min(rest.len());
        match random
            .maybe_cancel(reader.read(&mut rest[..len]))
            .await
            .transpose()?
        {
            Some(0) => return Ok(false),
            count => rest = &mut rest[count.unwrap_or(0)..],
        }
    }
    Ok(true)
}
