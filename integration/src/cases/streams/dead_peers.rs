//! A peer that is killed, frozen or cut off becomes an error, and one that is only quiet does not.

use std::io;
use std::time::Duration;

use anyhow::Context;
use fabric_async::net::FabricStream;
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::apart::{address_of, at_once, cases_apart, on_all_rows_at_once};
use super::support::*;
use crate::harness::network::{cut_off, on_the_near_host, start_far};
use crate::harness::{Child, Outcome, Row, Suite, reliable};

cases_apart! {
    best_without_shm, on_all_rows_at_once => [
        a_killed_peer_is_an_error,
        a_frozen_peer_is_an_error,
        a_peer_that_is_idle_or_blocked_is_not_dead,
    ],
    |row| best_without_shm(row) && row.suite != Suite::Verbs, on_all_networked_rows_at_once => [
        a_peer_that_is_cut_off_is_an_error,
    ],
}

/// What a loaded machine may add to a limit.
const SLACK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Killed,
    Frozen,
    CutOff,
}

async fn on_all_networked_rows_at_once(row: Row, case: &str) -> Outcome {
    at_once(
        row,
        |row| reliable(row) && !shm(row),
        |row| on_the_near_host(row, case),
    )
    .await
}

fn keep_alive(row: Row) -> Duration {
    Duration::from_secs(if row.suite == Suite::Verbs { 4 } else { 2 })
}

/// Reads, and writes too if `is_busy`, until each fails. It reports once traffic is under way.
async fn use_until_it_fails(
    mut stream: FabricStream,
    is_busy: bool,
    under_way: oneshot::Sender<()>,
) -> [io::Error; 2] {
    let ((reader, writer), block) = (stream.split(), pattern(1, 256 * KIB));
    let reading = async {
        if is_busy {
            let warm_up = reader.read_exact(&mut vec![0; 2 * MIB]).await;
            warm_up.expect("the peer is still alive");
        }
        under_way.send(()).expect("the case waits");
        let copied = tokio::io::copy_buf(reader, &mut tokio::io::sink()).await;
        copied.expect_err("a broken link is no end of file")
    };
    let writing = async { while is_busy && writer.write_all(&block).await.is_ok() {} };
    let (read_error, ()) = tokio::join!(reading, writing);
    [
        read_error,
        stream
            .shutdown()
            .await
            .expect_err("the peer cannot have it"),
    ]
}

/// The peer has an idle stream, and one in the midst of bulk traffic.
async fn outlive(row: Row, fate: Fate) -> Outcome {
    let mut child = match fate {
        Fate::CutOff => start_far(row, "echo_streams")?,
        Fate::Killed | Fate::Frozen => Child::start(row, "echo_streams")?,
    };
    let address = address_of(&mut child).await?;
    // The survivor has a stream to somebody else on the same domain.
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = meet(&listener, &client).await?;
    let (watchful, mut failing) = (client.clone().keep_alive(keep_alive(row)), Vec::new());
    for is_busy in [false, true] {
        let (doomed, (report, under_way)) = (watchful.connect(address).await?, oneshot::channel());
        failing.push(tokio::spawn(use_until_it_fails(doomed, is_busy, report)));
        under_way.await?;
    }

    match fate {
        Fate::Killed => child.kill().await?,
        Fate::Frozen => child.freeze()?,
        Fate::CutOff => cut_off(&child).await?,
    }
    exchange(&mut a, &mut b).await.context("meanwhile")?;
    let errors = timeout(keep_alive(row) + SLACK, try_join_all(failing)).await??;
    for error in errors.into_iter().flatten() {
        let is_reset = fate == Fate::Killed && error.kind() == io::ErrorKind::ConnectionReset;
        assert!(
            is_reset || error.kind() == io::ErrorKind::TimedOut,
            "{row}: {error:?}"
        );
    }
    let len = row.repeats(CLOGGING);
    pass(&mut a, &mut b, len).await.context("afterwards")?;
    pass(&mut b, &mut a, len).await.context("afterwards")?;
    let (mut c, mut d) = meet(&listener, &client).await?;
    exchange(&mut c, &mut d).await.context("on a new stream")
}

async fn a_killed_peer_is_an_error(row: Row) -> Outcome {
    outlive(row, Fate::Killed).await
}

async fn a_frozen_peer_is_an_error(row: Row) -> Outcome {
    outlive(row, Fate::Frozen).await
}

async fn a_peer_that_is_cut_off_is_an_error(row: Row) -> Outcome {
    outlive(row, Fate::CutOff).await
}

async fn a_peer_that_is_idle_or_blocked_is_not_dead(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = meet(&listener, &client.keep_alive(keep_alive(row))).await?;
    let pause = keep_alive(row) * 9 / 8;
    tokio::time::sleep(pause).await;
    exchange(&mut a, &mut b).await.context("after idling")?;

    // Every thread that a program can block: this one, the runtime's workers and the domain's.
    let blocker = match a.link().peer() {
        Ok(peer) => Some(block_thread_of(peer.domain()).await?),
        Err(_) => None,
    };
    for _ in 0..tokio::runtime::Handle::current().metrics().num_workers() {
        tokio::spawn(async move { std::thread::sleep(pause) });
    }
    std::thread::sleep(pause);
    drop(blocker);
    exchange(&mut a, &mut b).await.context("after blocking")
}
