//! A peer that is killed, frozen or cut off becomes an error, and one that is only quiet does not.

use std::io;
use std::time::Duration;

use anyhow::Context;
use fabric_async::net::{Channel, FabricStream};
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::apart::{at_once, cases_apart, on_all_rows_at_once};
use super::support::*;
use crate::cases::faults::fate::{ECHO, Fate, LEND, Victim, idly};
use crate::harness::network::on_the_near_host;
use crate::harness::{Outcome, Row, Suite, reliable};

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

async fn on_all_networked_rows_at_once(row: Row, case: &str) -> Outcome {
    at_once(
        row,
        |row| reliable(row) && !shm(row) && !local(row),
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

/// The peer has an idle stream, one in the midst of bulk traffic, and a large message lent each way.
async fn outlive(row: Row, fate: Fate) -> Outcome {
    let mut victim = Victim::start(row, "echo_or_lend", fate).await?;
    let address = victim.address.clone();
    // The survivor has a stream to somebody else on the same domain.
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let (watchful, mut failing) = (client.clone().keep_alive(keep_alive(row)), Vec::new());
    let open = async |purpose| {
        let mut stream = watchful.connect(&address).await?;
        stream.write_u8(purpose).await.map(|()| stream)
    };
    let (mut sender, mut receiver) = Channel::new(open(LEND).await?).into_split();
    assert_eq!(victim.read_line().await?, "lent");
    for is_busy in [false, true] {
        let (doomed, (report, under_way)) = (open(ECHO).await?, oneshot::channel());
        failing.push(tokio::spawn(use_until_it_fails(doomed, is_busy, report)));
        under_way.await?;
    }

    victim.strike().await?;
    exchange(&mut a, &mut b).await.context("meanwhile")?;
    // Hardware serves a frozen process's rendezvous buffer, and an emulated guest says nothing about
    // processor time.
    let is_verbs = row.suite == Suite::Verbs;
    let messages = async {
        // The socket has no rendezvous buffers, and its message may have come whole.
        let must_fail = fabric(&row) && !is_verbs;
        let receiving = receiver.recv().map(|got| got.err().filter(|_| must_fail));
        let sending = async {
            sender
                .send(pattern(1, MIB / 2))
                .await
                .and(sender.close().await)
        };
        let (received, sent) = tokio::join!(receiving, sending);
        assert_eq!(received.is_some(), must_fail, "it was not read before");
        received
            .into_iter()
            .chain([sent.expect_err("the peer cannot have it")])
    };
    let newcomer = client.clone().handshake_timeout(keep_alive(row));
    let all = async { tokio::join!(try_join_all(failing), messages, newcomer.connect(&address)) };
    let all = timeout(keep_alive(row) + SLACK, all);
    let (errors, of_messages, connected) = match is_verbs {
        true => all.await?,
        false => idly(format!("{row}, {fate:?}"), all).await??,
    };
    connected.expect_err("nobody answers");
    for error in errors?.into_iter().flatten().chain(of_messages) {
        let is_reset = fate == Fate::Killed && error.kind() == io::ErrorKind::ConnectionReset;
        assert!(
            is_reset || error.kind() == io::ErrorKind::TimedOut,
            "{row}: {error:?}"
        );
    }
    let len = row.repeats(CLOGGING);
    pass(&mut a, &mut b, len).await.context("afterwards")?;
    pass(&mut b, &mut a, len).await.context("afterwards")?;
    let (mut c, mut d) = connect_pair(&listener, &client).await?;
    exchange(&mut c, &mut d).await.context("on a new stream")?;

    // A further process and its endpoint take too long in the guest.
    if is_verbs {
        return Ok(());
    }
    victim.come_back().await?;
    let mut again = client.connect(&address).await.context("once it was back")?;
    again.write_u8(ECHO).await?;
    expect_echo(&mut again, 100 * KIB).await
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
    let (mut a, mut b) = connect_pair(&listener, &client.keep_alive(keep_alive(row))).await?;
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
