//! Each kind of transfer, in a form that ends only if the peer takes part.

use std::time::Duration;

use fabric_async::CompletionLevel::Delivered;
use fabric_async::{Capabilities, Peer, RemoteRegion, Result};

use crate::harness::Row;

/// The size of a large transfer, and of the region that the operations need.
pub(super) const LEN: usize = 24 << 10;
pub(super) const TAG: u64 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    SmallSend,
    LargeSend,
    TaggedSend,
    Write,
    Read,
    Batch,
    Atomic,
}

impl Operation {
    pub(super) fn all(row: Row) -> impl Iterator<Item = Self> {
        let needs = [
            (Self::SmallSend, Capabilities::MSG),
            (Self::LargeSend, Capabilities::MSG),
            (Self::TaggedSend, Capabilities::TAGGED),
            (Self::Write, Capabilities::RMA),
            (Self::Read, Capabilities::RMA),
            (Self::Batch, Capabilities::RMA),
            (Self::Atomic, Capabilities::ATOMIC),
        ];
        // Soft-RoCE can stop sending for good once it has had to repeat an atomic behind a send that found no receive.
        let is_fragile = super::in_long_run(&row) && crate::harness::connected(&row);
        let all =
            (needs.into_iter()).filter_map(move |(one, needed)| row.has(needed).then_some(one));
        all.filter(move |&one| !(is_fragile && one == Self::Atomic))
    }

    pub(super) async fn run(
        self,
        peer: &Peer,
        remote: RemoteRegion,
        limit: Duration,
    ) -> Result<()> {
        let peer = peer.clone().with_timeout(limit);
        let send = |len| peer.send(vec![1; len]).completion(Delivered).timeout(limit);
        match self {
            Self::SmallSend => drop(send(8).await?),
            Self::LargeSend => drop(send(LEN).await?),
            Self::TaggedSend => drop(send(8).tag(TAG).await?),
            Self::Write => drop(peer.write(vec![1; LEN], remote).await?),
            Self::Read => drop(peer.read(vec![0; LEN], remote).await?),
            Self::Batch => {
                let batch = peer.batch().write(vec![1; 8], remote);
                batch.read(vec![0; 8], remote.slice(8..16)?).await?;
            }
            Self::Atomic => _ = peer.atomic::<u64>(remote).fetch_add(1).await?,
        }
        Ok(())
    }
}
