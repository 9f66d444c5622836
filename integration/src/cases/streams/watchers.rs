//! A quiet stream is watched by its reader's own runtime, which may stop at any time.

use std::time::Duration;

use fabric_async::net::FabricStream;
use fabric_async::{Access, Policy};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::spawn_blocking;

use super::support::*;
use crate::harness::{NEVER, Outcome, Row, cases, tcp};

cases! {
    |row| local(row) || tcp(row) || socket(row) => [
        a_stream_is_served_while_its_runtime_is_blocked,
        a_stream_is_served_after_its_runtime_is_gone,
        memory_that_is_exposed_later_is_served_too,
    ],
    socket => [a_blocked_runtime_does_not_pass_for_a_silent_peer],
    |row| local(row) || tcp(row) => [calls_to_a_quiet_server_leave_the_domains_thread_asleep],
}

/// A client's end, and a server's on a domain that never spins.
async fn quiet_pair(row: Row) -> anyhow::Result<(FabricStream, FabricStream)> {
    let mut builder = server(row)?.keep_alive(NEVER);
    if fabric(&row) {
        builder = builder.domain(&row.domain_builder().policy(Policy::Sleeping).build()?);
    }
    connect_pair(
        &builder.bind(row.any_port()).await?,
        &client(row)?.keep_alive(NEVER),
    )
    .await
}

/// Has `b` wait on a new runtime until that has a watcher, which is then its only task.
async fn watched_pair(row: Row) -> anyhow::Result<(FabricStream, FabricStream, Runtime)> {
    let (a, mut b) = quiet_pair(row).await?;
    spawn_blocking(move || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            loop {
                let had_one = runtime.metrics().num_alive_tasks() == 1;
                let read = tokio::time::timeout(Duration::from_millis(2), b.read_u8()).await;
                assert!(read.is_err());
                if had_one && runtime.metrics().num_alive_tasks() == 1 {
                    break;
                }
            }
        });
        Ok((a, b, runtime))
    })
    .await?
}

/// The shutdown returns only once the server's process has answered.
async fn a_stream_is_served_while_its_runtime_is_blocked(row: Row) -> Outcome {
    let (mut a, mut b, runtime) = watched_pair(row).await?;
    a.write_all(&pattern(1, 500 * KIB)).await?;
    a.shutdown().await?;
    assert_same(&read_to_end(&mut b).await?, &pattern(1, 500 * KIB));
    runtime.shutdown_background();
    Ok(())
}

async fn a_stream_is_served_after_its_runtime_is_gone(row: Row) -> Outcome {
    let (mut a, mut b, runtime) = watched_pair(row).await?;
    spawn_blocking(|| drop(runtime)).await?;
    a.shutdown().await?;
    pass(&mut b, &mut a, MIB).await
}

async fn memory_that_is_exposed_later_is_served_too(row: Row) -> Outcome {
    let (a, b, runtime) = watched_pair(row).await?;
    let region = b.link().register(4, Access::WRITE).await?;
    a.link().peer()?.write("late", region.remote()).await?;
    assert_eq!(region.to_vec(), b"late");
    runtime.shutdown_background();
    Ok(())
}

/// Heartbeats keep the watcher running until it is looked in on less often than the keep-alive allows.
async fn a_blocked_runtime_does_not_pass_for_a_silent_peer(row: Row) -> Outcome {
    const LIMIT: Duration = Duration::from_millis(180);
    let listener = server(row)?.keep_alive(LIMIT).bind(row.any_port()).await?;
    let (mut a, mut b) = connect_pair(&listener, &client(row)?.keep_alive(NEVER)).await?;
    let watch = move || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let read = runtime.block_on(async { tokio::time::timeout(4 * LIMIT, b.read_u8()).await });
        assert!(read.is_err(), "{read:?}");
        anyhow::Ok((b, runtime))
    };
    let (mut b, runtime) = spawn_blocking(watch).await??;
    let read = tokio::time::timeout(3 * LIMIT, a.read_u8()).await;
    runtime.shutdown_background();
    assert!(read.is_err(), "{read:?}");
    exchange(&mut a, &mut b).await
}

/// A loaded machine can make the thread take over for a while, so this waits for one good series.
async fn calls_to_a_quiet_server_leave_the_domains_thread_asleep(row: Row) -> Outcome {
    let (mut a, b) = quiet_pair(row).await?;
    let domain = b.link().peer()?.domain().clone();
    tokio::spawn(echo(b));
    loop {
        let before = domain.metrics().sleeps();
        for _ in 0..50 {
            expect_echo(&mut a, 64).await?;
        }
        if domain.metrics().sleeps() == before {
            return Ok(());
        }
    }
}
