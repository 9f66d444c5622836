//! A rank in another process, which does as it is told.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fabric_async::job::{Group, Reduction};
use futures::future::try_join_all;

use super::reference::{SCALES, compare};
use super::{exercise, rendezvous_point};
use crate::harness::{Child, Outcome, Row, roles};

roles![rank_in_another_process];

/// The bytes of the all-reduce that a rank can be told to make.
pub(super) const REDUCED: usize = 1 << 20;

/// A group with `remote` in another process. Gives the other ranks, in order.
pub(super) async fn group_with_remote(
    row: Row,
    size: usize,
    remote: usize,
    limit: Duration,
) -> anyhow::Result<(Vec<Group>, Child)> {
    let address = rendezvous_point();
    let mut child = Child::start(row, "rank_in_another_process")?;
    child
        .write_line(format!("{remote} {size} {} {address}", limit.as_secs()))
        .await?;
    let joins = (0..size)
        .filter(|&rank| rank != remote)
        .map(
            |rank| async move { anyhow::Ok(row.rank(limit)?.join_at(rank, size, address).await?) },
        );
    let ranks = try_join_all(joins).await?;
    expect(&mut child, "joined").await?;
    Ok((ranks, child))
}

pub(super) async fn expect(child: &mut Child, words: &str) -> Outcome {
    let line = child.read_line().await?;
    ensure!(
        line.contains(words),
        "the rank said {line:?}, not {words:?}"
    );
    Ok(())
}

/// Obeys the case, line by line, until it is told to end.
pub(super) async fn obey(group: Group) -> Outcome {
    loop {
        let line = Child::hear().await?;
        match line.split_once(' ').unwrap_or((&line, "")) {
            ("exercise", count) => {
                exercise(&group, count.parse()?).await?;
                println!("exercised");
            }
            ("compare", _) => {
                for scale in SCALES {
                    compare(&group, scale).await?;
                }
                let host = group.split_by_host().await?;
                let ranks = host.all_gather(&[group.rank()]).await?;
                println!("{ranks:?} on {}", host.domain().provider().name());
            }
            ("reduce", _) => {
                group
                    .all_reduce(&mut vec![1_u8; REDUCED], Reduction::Sum)
                    .await?;
                println!("reduced");
            }
            ("barrier", _) => println!("{:?}", group.barrier().await),
            ("failed", _) => println!("{:?}", group.failed().await),
            ("compute", _) => compute(&group).await?,
            ("return", _) => return Ok(()),
            _ => bail!("unknown order {line:?}"),
        }
    }
}

async fn rank_in_another_process(row: Row) -> Outcome {
    let line = Child::hear().await?;
    let [rank, size, limit, address] = line.split(' ').collect::<Vec<_>>()[..] else {
        bail!("unknown order {line:?}");
    };
    let builder = row.rank(Duration::from_secs(limit.parse()?))?;
    let group = builder
        .join_at(rank.parse()?, size.parse()?, address)
        .await?;
    println!("joined");
    obey(group).await
}

/// Blocks this thread, both of Tokio's workers and the domain's thread, until the next line.
async fn compute(group: &Group) -> Outcome {
    let gate = std::sync::Arc::new(std::sync::Barrier::new(4));
    let block = || {
        let gate = gate.clone();
        async move { _ = [gate.wait(), gate.wait()] }
    };
    let blocked = (
        tokio::spawn(block()),
        tokio::spawn(block()),
        group.domain().spawn(block()),
    );
    gate.wait();
    println!("computing");
    std::io::stdin()
        .lines()
        .next()
        .context("the case is gone")??;
    gate.wait();
    Ok(blocked.2.await?)
}
