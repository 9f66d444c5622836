//! A group whose ranks are all in this process.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use fabric_async::job::{Group, GroupBuilder};
use futures::future::try_join_all;
use tokio::sync::Barrier;

use super::{Row, Suite};

/// A time limit that no case reaches.
pub(crate) const NEVER: Duration = Duration::from_secs(600);
/// A time limit that is meant to be reached, for ranks in one process. One thread keeps all their
/// watches, so a loaded machine cannot make one seem frozen to another.
pub(crate) const BRIEF_LIMIT: Duration = Duration::from_millis(400);

/// A time limit that is meant to be reached, and that another process meets on a loaded machine.
pub(crate) fn short_limit(row: Row) -> Duration {
    Duration::from_secs(if row.suite == Suite::Verbs { 10 } else { 2 })
}

impl Row {
    /// The ranks of a new group, in order, on a domain each.
    pub(crate) async fn group(self, size: usize) -> anyhow::Result<Vec<Group>> {
        let on_own_domain = |_| Ok(Group::builder().domain(&self.domain()?));
        let builders: anyhow::Result<_> = (0..size).map(on_own_domain).collect();
        Ok(join_all(builders?).await?)
    }

    /// Two ranks whose time limit is [`BRIEF_LIMIT`].
    pub(crate) async fn impatient_pair(self) -> anyhow::Result<[Group; 2]> {
        let builders = vec![self.rank(BRIEF_LIMIT)?, self.rank(BRIEF_LIMIT)?];
        Ok(join_all(builders).await?.try_into().expect("there are two"))
    }

    /// A rank on a domain of its own, whose time limit does not apply to joining.
    pub(crate) fn rank(self, limit: Duration) -> anyhow::Result<GroupBuilder> {
        let builder = Group::builder().domain(&self.domain()?);
        Ok(builder.timeout(limit).join_timeout(NEVER))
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
