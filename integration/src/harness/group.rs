//! A group whose ranks are all in this process.

use std::convert::Infallible;
use std::sync::Mutex;

use fabric_async::job::{Group, GroupBuilder};
use futures::future::try_join_all;
use tokio::sync::Barrier;

use super::Row;

impl Row {
    /// The ranks of a new group, in order, on a domain each.
    pub(crate) async fn group(self, size: usize) -> anyhow::Result<Vec<Group>> {
        let on_own_domain = |_| Ok(Group::builder().domain(&self.domain()?));
        let builders: anyhow::Result<_> = (0..size).map(on_own_domain).collect();
        Ok(join_all(builders?).await?)
    }
}

/// Joins one rank for each builder.
pub(crate) async fn join_all(builders: Vec<GroupBuilder>) -> fabric_async::Result<Vec<Group>> {
    let size = builders.len();
    let (table, barrier) = (&Mutex::new(vec![Vec::new(); size]), &Barrier::new(size));
    let joins = builders.iter().enumerate().map(|(rank, builder)| {
        builder.join_with(rank, size, move |bytes| async move {
            table.lock().unwrap()[rank] = bytes;
            barrier.wait().await;
            let all = table.lock().unwrap().clone();
            barrier.wait().await;
            Ok::<_, Infallible>(all)
        })
    });
    try_join_all(joins).await
}

/// Runs `work` for every rank, each in a task of its own, and gives the results in order.
pub(crate) async fn on_each<T, F>(
    ranks: &[Group],
    work: impl Fn(Group) -> F,
) -> anyhow::Result<Vec<T>>
where
    T: Send + 'static,
    F: Future<Output = anyhow::Result<T>> + Send + 'static,
{
    let tasks = ranks.iter().map(|group| tokio::spawn(work(group.clone())));
    try_join_all(tasks.map(|task| async { task.await? })).await
}
