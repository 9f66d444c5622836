//! A worker, which pulls weights, computes a gradient and pushes it.

use std::convert::Infallible;

use anyhow::Result;
use bytemuck::cast_slice;
use fabric_async::transfer::Session;

use crate::data::Sequence;
use crate::learner::Learner;
use crate::messages::{Plan, Report, recv, send};
use crate::schedule::Task;
use crate::shards::Shards;

pub(crate) struct Worker<L> {
    pub(crate) number: usize,
    pub(crate) plan: Plan,
    pub(crate) sequence: Sequence,
    pub(crate) learner: L,
    pub(crate) shards: Shards,
}

impl<L: Learner> Worker<L> {
    pub(crate) async fn work(&mut self, coordinator: &Session) -> Result<Infallible> {
        while let Ok(Task { weights, positions }) = recv(coordinator).await {
            let (weights, checksums) = self.shards.pull(Some(weights.slot)).await?;
            let mut is_whole = None;
            if self.plan.verify {
                let pulled = self.learner.copy_weights(&weights).await?;
                let checksum = |shard| Some(crc32fast::hash(cast_slice(shard)));
                is_whole = Some(
                    pulled
                        .chunks(self.plan.shard_len())
                        .map(checksum)
                        .eq(checksums),
                );
            }
            let (images, mut gradient) = (self.sequence.at(positions), self.shards.outgoing()?);
            let loss = self.learner.learn(&weights, &images, &mut gradient).await?;
            self.shards.push(self.number, gradient).await?;
            let (loss, images) = (loss.is_finite().then_some(loss), images.count());
            send(
                coordinator,
                &Report {
                    loss,
                    images,
                    is_whole,
                },
            )
            .await?;
        }
        // The launch tells why the coordinator has gone.
        std::future::pending().await
    }
}
