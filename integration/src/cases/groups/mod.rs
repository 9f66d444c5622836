//! Groups of ranks: joining, collectives, failures and leaving.

mod addresses;
mod busy_ranks;
mod cancellation;
mod collectives;
mod failures;
mod hosts;
mod joining;
mod last_messages;
mod launchers;
mod leaving;
mod mail;
mod reductions;
mod reference;
mod remote;
mod subgroups;
mod traits;
mod two_jobs;

use std::fmt::Debug;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};

use fabric_async::ErrorKind;
use fabric_async::job::{Group, Reduction};

use super::pattern;
use crate::harness::{Case, NEVER, Outcome, Role, Row, grouped, short_limit};

pub(super) const CASES: &[&[Case]] = &[
    addresses::CASES,
    busy_ranks::CASES,
    cancellation::CASES,
    collectives::CASES,
    failures::CASES,
    hosts::CASES,
    joining::CASES,
    last_messages::CASES,
    launchers::CASES,
    leaving::CASES,
    mail::CASES,
    reductions::CASES,
    reference::CASES,
    subgroups::CASES,
    two_jobs::CASES,
];
pub(super) const ROLES: &[&[Role]] = &[
    addresses::ROLES,
    hosts::ROLES,
    joining::ROLES,
    last_messages::ROLES,
    launchers::ROLES,
    leaving::ROLES,
    mail::ROLES,
    remote::ROLES,
];

/// Elements of eight bytes that go round a ring.
const LARGE: usize = 40_000;

/// One row, for what does not depend on the provider.
fn shm(row: &Row) -> bool {
    row.provider == "shm" && grouped(row)
}

/// A loopback address that is this process's alone, with a port that it has not used, nor the next.
fn rendezvous_point() -> SocketAddr {
    static PORT: AtomicU16 = AtomicU16::new(19_000);
    let ip = Ipv4Addr::from_bits(0x7f40_0000 | std::process::id());
    (ip, PORT.fetch_add(2, Ordering::Relaxed)).into()
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: fabric_async::Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.expect_err(words);
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}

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

/// Calls again and again, as a `select!` beside a quick timer does.
pub(super) async fn impatiently<T>(mut call: impl AsyncFnMut() -> T) -> T {
    loop {
        if let Ok(outcome) = tokio::time::timeout(std::time::Duration::from_millis(5), call()).await
        {
            return outcome;
        }
    }
}
