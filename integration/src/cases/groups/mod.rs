//! Groups of ranks: joining, collectives, failures and leaving.

mod collectives;

use fabric_async::job::{Group, Reduction};

use super::pattern;
use crate::harness::{Case, Outcome, Role};

pub(super) const CASES: &[&[Case]] = &[collectives::CASES];
pub(super) const ROLES: &[&[Role]] = &[];

/// Runs every collective on `count` elements, and checks what this rank gets.
async fn exercise(group: &Group, count: usize) -> Outcome {
    let (rank, size) = (group.rank(), group.size());
    group.barrier().await?;

    let root = count % size;
    let mut bytes = pattern(rank, 8 * count);
    group.broadcast(&mut bytes, root).await?;
    anyhow::ensure!(bytes == pattern(root, 8 * count), "broadcast of {count}");

    let share = (8 * count).div_ceil(size);
    let all = group.all_gather(&pattern(rank, share)).await?;
    let expected: Vec<_> = (0..size).map(|rank| pattern(rank, share)).collect();
    anyhow::ensure!(all == expected.concat(), "all-gather of {count}");

    // Each rank has a bit of its own, so that one missed or counted twice shows.
    let mut sums = Vec::from_iter((0..count as u64).map(|at| (at + 1) << rank));
    group.all_reduce(&mut sums, Reduction::Sum).await?;
    let expected = (0..count as u64).map(|at| (at + 1) * ((1 << size) - 1));
    anyhow::ensure!(expected.eq(sums), "all-reduce of {count}");
    Ok(())
}
