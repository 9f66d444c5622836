//! What an endpoint takes of a process's memory and address space.

use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::time::timeout;

use super::software;
use crate::cases::streams::apart::{alone, at_once, cases_apart, resident};
use crate::cases::streams::support::{KIB, MIB};
use crate::harness::{Outcome, Row, tcp};
use fabric_async::Access;

cases_apart! {
    |row| software(row) && tcp(row), on_every_row => [endpoints_leave_limited_address_space_to_the_program],
    |row| software(row) && row.provider.starts_with("tcp"), alone => [
        dropped_regions_give_their_memory_back,
        small_messages_do_not_fill_a_stalled_receiver,
    ],
}

async fn on_every_row(row: Row, case: &str) -> Outcome {
    at_once(row, software, |row| alone(row, case)).await
}

fn address_space() -> anyhow::Result<usize> {
    let pages = std::fs::read_to_string("/proc/self/statm")?;
    let pages = pages.split(' ').next().context("it is empty")?;
    Ok(pages.parse::<usize>()? * rustix::param::page_size())
}

async fn endpoints_leave_limited_address_space_to_the_program(row: Row) -> Outcome {
    let (before, mut limit) = (address_space()?, getrlimit(Resource::As));
    limit.current = Some((before + 5 * 1024 * MIB) as u64);
    setrlimit(Resource::As, limit)?;
    let (a, b) = row.pair().await?;
    a.peer.send("hello").await?;
    b.message().await?;
    // Most of it is the allocator's arenas, at 64 MiB for each thread.
    let taken = address_space()? - before;
    ensure!(taken < 1536 * MIB, "{} MiB", taken / MIB);
    Ok(())
}

async fn dropped_regions_give_their_memory_back(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    a.peer.send("hello").await?;
    let before = (resident("self")?, address_space()?);
    for _ in 0..200 {
        let given = b.register(vec![1; MIB], Access::READ_WRITE).await?;
        let made = b.register(16 * MIB, Access::READ_WRITE).await?;
        for region in [given, made] {
            a.peer.write(vec![2; 20 * KIB], region.remote()).await?;
            a.peer
                .read(Vec::with_capacity(8), region.remote().slice(..8)?)
                .await?;
        }
    }
    assert_eq!(b.domain().metrics().held_back_bytes(), 0);
    ensure!(resident("self")? < before.0 + 64 * MIB && address_space()? < before.1 + 1024 * MIB);
    Ok(())
}

async fn small_messages_do_not_fill_a_stalled_receiver(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    a.peer.send("hello").await?;
    b.message().await?;
    let (before, mut sent) = (resident("self")?, 0);
    while let Ok(done) = timeout(Duration::from_millis(500), a.peer.send_slice(&[7; 1000])).await {
        done?;
        sent += 1;
        ensure!(
            sent % 1024 != 0 || resident("self")? < before + 128 * MIB,
            "after {sent}"
        );
    }
    for _ in 0..sent {
        ensure!(*b.message().await? == [7; 1000]);
    }
    Ok(())
}
