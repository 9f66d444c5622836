//! Streams need nothing of the executor that polls them.

use std::time::Duration;

use fabric_async::net::Channel;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Builder;
use tokio::task::spawn_blocking;

use super::support::*;
use crate::harness::{Outcome, Row, cases, tcp};

cases! {
    each_carrier => [
        streams_work_with_no_tokio_runtime,
        a_paused_clock_runs_no_limit_out,
        a_stream_outlives_the_runtime_that_made_it,
    ],
    |row| tcp(row) || local(row) || shm(row) => [streams_work_on_their_domains_thread],
    shm => [the_doorbell_finds_a_frame_that_the_domain_would_not],
}

/// Goes through a stream's whole life, and a channel's.
async fn converse(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    exchange(&mut a, &mut b).await?;
    pass(&mut a, &mut b, 3 * MIB).await?;
    let (mut a, mut b, message) = (Channel::new(a), Channel::new(b), pattern(1, 512 * KIB));
    a.send(message.clone()).await?;
    expect_message(&mut b, &message).await?;
    a.close().await?;
    assert_eq!(b.recv().await?, None);
    Ok(())
}

/// Runs `work` on a thread that has no Tokio runtime.
async fn on_a_bare_thread<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    spawn_blocking(|| std::thread::spawn(work).join().expect("it does not panic")).await?
}

async fn streams_work_with_no_tokio_runtime(row: Row) -> Outcome {
    on_a_bare_thread(move || futures::executor::block_on(converse(row))).await
}

/// Such a clock jumps to the next deadline whenever the runtime has to wait.
async fn a_paused_clock_runs_no_limit_out(row: Row) -> Outcome {
    on_a_bare_thread(move || {
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()?;
        runtime.block_on(converse(row))
    })
    .await
}

async fn a_stream_outlives_the_runtime_that_made_it(row: Row) -> Outcome {
    let make = move || {
        Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(pair(row))
    };
    let (mut a, mut b) = on_a_bare_thread(make).await?;
    exchange(&mut a, &mut b).await
}

async fn streams_work_on_their_domains_thread(row: Row) -> Outcome {
    let domain = row.domain()?;
    let client = any_client().domain(&domain);
    let listener = server(row)?.domain(&domain).bind(row.any_port()).await?;
    let conversing = domain.spawn(async move {
        let (mut a, mut b) = connect_pair(&listener, &client).await?;
        exchange(&mut a, &mut b).await?;
        pass(&mut a, &mut b, 3 * MIB).await
    });
    conversing.await?
}

/// A blocked thread stands for a nap that never ends.
async fn the_doorbell_finds_a_frame_that_the_domain_would_not(row: Row) -> Outcome {
    let never = Duration::from_secs(3600);
    let listener = server(row)?.keep_alive(never).bind(row.any_port()).await?;
    let (mut a, b) = connect_pair(&listener, &client(row)?.keep_alive(never)).await?;
    let _blocker = block_thread_of(b.link().peer()?.domain()).await?;
    // The bell is rung only after a quiet time.
    tokio::time::sleep(BRIEF).await;
    // It returns once the peer has answered, and nothing polls the peer.
    Ok(a.shutdown().await?)
}
