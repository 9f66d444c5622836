//! A worker, which pulls weights, computes a gradient and pushes it.

use std::convert::Infallible;

use anyhow::Result;
use fabric_async::{Endpoint, Peer};
use futures::future::try_join_all;

use crate::data::Sequence;
use crate::learner::Learner;
use crate::messages::{Mailbox, Plan, Report, send};
use crate::schedule::Task;
use crate::shard::RemoteShard;

pub(crate) struct Worker<L> {
    pub(crate) number: usize,
    pub(crate) plan: Plan,
    pub(crate) sequence: Sequence,
    pub(crate) learner: L,
    pub(crate) shards: Vec<RemoteShard>,
}

impl<L: Learner> Worker<L> {
    pub(crate) async fn work(
        &mut self,
        endpoint: &Endpoint,
        coordinator: &Peer,
    ) -> Result<Infallible> {
        let mut tasks = Mailbox::<Task>::new(endpoint);
        loop {
            let Task { weights, positions } = tasks.next().await?;

            try_join_all(self.shards.iter().map(async |shard| {
                let place = self.learner.weights(shard.bytes())?;
                shard.pull(weights, place).await
            }))
            .await?;
            if self.plan.verify {
                let pulled = self.learner.copy_weights().await?;
                let checks = (self.shards.iter()).map(|shard| shard.verify(weights, &pulled));
                let is_whole = !try_join_all(checks).await?.contains(&false);
                send(coordinator, &Report::Verified { is_whole }).await?;
            }

            let images = self.sequence.at(positions);
            let loss = self.learner.learn(&images).await?;
            let (sum, images) = (loss.is_finite().then_some(loss), images.count());
            send(coordinator, &Report::Loss { sum, images }).await?;

            try_join_all(self.shards.iter().map(async |shard| {
                let gradient = self.learner.gradient(shard.bytes())?;
                shard.push(self.number, gradient).await
            }))
            .await?;
        }
    }
}
