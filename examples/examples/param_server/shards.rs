//! The servers, as the workers and the coordinator see them.

use anyhow::{Context, Result};
use bytemuck::{cast_slice, pod_collect_to_vec};
use fabric_async::transfer::{Pages, Pool, PoolBuilder, Session};
use futures::future::try_join_all;

use crate::messages::{Plan, Request, recv, send};

pub(crate) struct Shards {
    pub(crate) servers: Vec<Session>,
    pub(crate) pool: Pool,
}

impl Shards {
    /// It has a page for each shard that is pulled, and then one for each that is pushed. So both are flat arrays.
    pub(crate) fn pool(plan: &Plan) -> PoolBuilder {
        Pool::builder(4 * plan.shard_len(), 2 * plan.servers)
    }

    // ANCHOR: transfers
    /// Has every server write its shard, and gives all of them with their checksums.
    pub(crate) async fn pull(&self, slot: Option<usize>) -> Result<(Pages, Vec<Option<u32>>)> {
        let checksums = self.on_each(async |number, server| {
            let lease = server.lease(self.pool.try_take([number])?);
            let checksum = call(
                server,
                &Request::Pull {
                    slot,
                    to: lease.remote()?,
                },
            )
            .await?;
            lease.await?;
            Ok(checksum)
        });
        let checksums = checksums.await?;
        Ok((self.pool.try_take(0..self.servers.len())?, checksums))
    }

    /// Has every server read its shard of `pages` into an inbox.
    pub(crate) async fn push(&self, inbox: usize, pages: Pages) -> Result<()> {
        let pushes = self.on_each(async |number, server| {
            let lease = server.lease_for_reading(&pages.slice(number..=number)?);
            call(
                server,
                &Request::Push {
                    inbox,
                    from: lease.remote()?,
                },
            )
            .await?;
            Ok(lease.await?)
        });
        pushes.await.map(drop)
    }
    // ANCHOR_END: transfers

    pub(crate) async fn order(&self, request: &Request) -> Result<()> {
        self.on_each(async |_, server| call(server, request).await)
            .await
            .map(drop)
    }

    /// The pages to fill for a push.
    pub(crate) fn outgoing(&self) -> Result<Pages> {
        Ok(self
            .pool
            .try_take(self.servers.len()..self.pool.capacity())?)
    }

    async fn on_each<T>(&self, work: impl AsyncFn(usize, &Session) -> Result<T>) -> Result<Vec<T>> {
        let blamed = async |(number, server)| {
            work(number, server)
                .await
                .with_context(|| format!("cannot reach server {number}"))
        };
        try_join_all(self.servers.iter().enumerate().map(blamed)).await
    }
}

async fn call(server: &Session, request: &Request) -> Result<Option<u32>> {
    send(server, request).await?;
    recv(server).await
}

/// The numbers in pages of host memory, with any padding.
pub(crate) fn numbers(pages: &Pages) -> Result<Vec<f32>> {
    let pages: Result<Vec<_>, _> = (0..pages.len()).map(|page| pages.page(0, page)).collect();
    Ok(pod_collect_to_vec(&pages?.concat()))
}

pub(crate) fn fill(pages: &mut Pages, numbers: &[f32]) -> Result<()> {
    for (page, bytes) in cast_slice(numbers)
        .chunks(pages.pool().page_size())
        .enumerate()
    {
        pages.page_mut(0, page)?[..bytes.len()].copy_from_slice(bytes);
    }
    Ok(())
}
