//! The ways to send a payload.

use anyhow::{Result, ensure};
use fabric_async::net::{ChannelSender, OwnedWriteHalf};
use fabric_async::{CompletionLevel, Connection, Peer, Transfer};
use tokio::io::AsyncWriteExt;

use super::payload::LARGEST;
use super::random::Random;

pub(super) enum Sender {
    Connection(Connection),
    Untagged(Peer),
    Tagged(Peer, u64),
    Stream(OwnedWriteHalf),
    Channel(ChannelSender),
}

/// The default size of a pooled receive.
const POOLED: usize = 64 << 10;
pub(super) const LARGEST_TAGGED: usize = 256 << 10;

impl Sender {
    pub(super) fn largest(&self) -> usize {
        match self {
            Self::Connection(_) | Self::Untagged(_) => POOLED,
            Self::Tagged(..) => LARGEST_TAGGED,
            Self::Stream(_) | Self::Channel(_) => LARGEST,
        }
    }

    /// Gives `false` if the send was dropped, which happens only if it `may_drop`.
    pub(super) async fn send(
        &mut self,
        mut payload: Vec<u8>,
        level: CompletionLevel,
        may_drop: bool,
        random: &mut Random,
    ) -> Result<bool> {
        let (peer, tag) = match self {
            Self::Connection(connection) => (connection.peer(), None),
            Self::Untagged(peer) => (&*peer, None),
            Self::Tagged(peer, tag) => (&*peer, Some(*tag)),
            Self::Channel(sender) => return finish(sender.send(payload), may_drop, random).await,
            Self::Stream(writer) => {
                let mut rest = &payload[..];
                while !rest.is_empty() {
                    let piece = &rest[..random.size(16, LARGEST).min(rest.len())];
                    if let Some(count) =
                        random.maybe_cancel(writer.write(piece)).await.transpose()?
                    {
                        ensure!(count > 0, "a write took nothing");
                        rest = &rest[count..];
                    }
                }
                return Ok(true);
            }
        };
        if random.one_in(8) {
            let tail = payload.split_off(random.usize(..payload.len()));
            let send = peer.send_vectored(vec![payload, tail]);
            return finish(tagged(send, tag).completion(level), may_drop, random).await;
        }
        finish(
            tagged(peer.send(payload), tag).completion(level),
            may_drop,
            random,
        )
        .await
    }

    /// Ends this direction, or leaves that to the drop. Either must deliver all that was sent.
    pub(super) async fn close(self, random: &mut Random) -> Result<()> {
        match self {
            Self::Connection(connection) => finish(connection.shutdown(), true, random).await?,
            Self::Stream(mut writer) => finish(writer.shutdown(), true, random).await?,
            Self::Channel(mut sender) => finish(sender.close(), true, random).await?,
            Self::Untagged(_) | Self::Tagged(..) => true,
        };
        Ok(())
    }
}

fn tagged<B: Send>(send: Transfer<B>, tag: Option<u64>) -> Transfer<B> {
    tag.into_iter().fold(send, Transfer::tag)
}

/// Whether `work` ran to its end.
async fn finish<T, E: Into<anyhow::Error>>(
    work: impl Future<Output = Result<T, E>>,
    may_drop: bool,
    random: &mut Random,
) -> Result<bool> {
    let outcome = match may_drop {
        true => random.maybe_cancel(work).await,
        false => Some(work.await),
    };
    Ok(outcome.transpose().map_err(Into::into)?.is_some())
}
