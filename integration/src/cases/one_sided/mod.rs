//! Halos, rings and epochs.

mod busy_ranks;
mod dead_ranks;
mod epochs;
mod halos;
mod isolation;
mod losses;
mod opening;
mod protocols;
mod rings;

use std::fmt::Debug;
use std::pin::pin;
use std::task::Poll;

use fabric_async::job::{
    Group, Halo, Origin, Protocol, Ring, RingBuilder, RingReceiver, RingSender, Window,
};
use fabric_async::{ErrorKind, Result};

pub(super) use self::busy_ranks::compute;
use crate::harness::{Case, Outcome, Role, Row, Suite, grouped};

pub(super) const CASES: &[&[Case]] = &[
    halos::CASES,
    rings::CASES,
    protocols::CASES,
    epochs::CASES,
    opening::CASES,
    isolation::CASES,
    losses::CASES,
    busy_ranks::CASES,
    dead_ranks::CASES,
];
pub(super) const ROLES: &[&[Role]] = &[dead_ranks::ROLES, losses::ROLES];

/// For the cases that wait out a time limit, or need a provider that moves nothing unless it is polled.
pub(super) fn rxm_and_shm(row: &Row) -> bool {
    row.suite == Suite::Software
        && grouped(row)
        && ["tcp;ofi_rxm", "local", "shm"].contains(&row.provider)
}

async fn two_ranks(row: Row) -> anyhow::Result<[Group; 2]> {
    Ok(row.group(2).await?.try_into().expect("there are two"))
}

/// A lone channel from the first rank to the second.
async fn one_way(ranks: &[Group; 2], id: u64, len: usize) -> Result<(Halo<u32>, Halo<u32>)> {
    let sender = Halo::builder(&ranks[0], id, len).send_to(1);
    let receiver = Halo::builder(&ranks[1], id, len).recv_from(0);
    tokio::try_join!(sender.open(), receiver.open())
}

/// A ring from the first rank to the second.
async fn ring(
    ranks: &[Group; 2],
    configure: impl Fn(RingBuilder) -> RingBuilder,
) -> Result<(RingSender, RingReceiver)> {
    let [a, b] = ranks
        .each_ref()
        .map(|group| configure(Ring::builder(group, 0)));
    tokio::try_join!(a.send_to(1), b.recv_from(0))
}

/// An origin on the first rank, and its window on the second.
async fn window(
    ranks: &[Group; 2],
    protocol: Protocol,
    len: usize,
) -> Result<(Origin<u32>, Window<u32>)> {
    let origin = Origin::builder(&ranks[0], 0, ranks[1].rank());
    let window = Window::builder(&ranks[1], 0, len)
        .origins([ranks[0].rank()])
        .protocol(protocol);
    tokio::try_join!(origin.open(), window.open())
}

/// One protocol for each way of being ready, of closing and of landing that the group supports.
pub(super) fn sample_of_protocols(group: &Group) -> Vec<Protocol> {
    let mut sample: Vec<Protocol> = Vec::new();
    for protocol in Protocol::all().filter(|one| one.check(group.domain().provider()).is_ok()) {
        let is_new = |choice: fn(&Protocol) -> String| {
            sample
                .iter()
                .all(|known| choice(known) != choice(&protocol))
        };
        if is_new(|one| one.ready().to_string())
            || is_new(|one| format!("{:?}", one.close()))
            || is_new(|one| one.landing().to_string())
        {
            sample.push(protocol);
        }
    }
    assert!(sample.len() >= 4, "{sample:?}");
    sample
}

/// Elements that differ with `seed` and with their position.
fn elements(seed: usize, len: usize) -> Vec<u32> {
    // The period is prime, and short since this runs in every step.
    let period = (0..len.min(1009)).map(|at| ((seed << 10 | at) as u32).wrapping_mul(0x9E37_79B1));
    let mut elements = Vec::from_iter(period).repeat(len.div_ceil(1009));
    elements.truncate(len);
    elements
}

/// Makes sure that the ranks' providers have had time for whatever was posted.
async fn round_trips(ranks: &[Group]) -> Outcome {
    for _ in 0..3 {
        futures::future::try_join_all(ranks.iter().map(Group::barrier)).await?;
    }
    Ok(())
}

/// Polls `future` once and drops it. If it was not ready, other tasks get a turn.
async fn attempt<F: Future>(future: F) -> Option<F::Output> {
    if let Poll::Ready(output) = futures::poll!(pin!(future)) {
        return Some(output);
    }
    tokio::task::yield_now().await;
    None
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.expect_err("it should fail");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}
