//! A connection tells a peer that is cut off from one that is only idle or slow.

use std::time::Duration;

use anyhow::{Context, ensure};
use fabric_async::{
    CompletionLevel, Connection, ConnectionBuilder, ErrorKind, Listener, ReceiveBuffers,
};
use tokio::process::Command;
use tokio::time::timeout;

use super::fate::{Fate, Victim};
use super::{PATIENT, software};
use crate::cases::connections::support::assert_fails;
use crate::cases::pattern;
use crate::cases::streams::apart::{alone, cases_apart};
use crate::cases::streams::support::MIB;
use crate::harness::network::on_the_near_host;
use crate::harness::{Outcome, Row, Suite, cases, connected, tcp};

cases! {
    |row| connected(row) && row.provider != "sockets" => [a_peer_that_is_idle_or_slow_is_not_cut_off],
    |row| software(row) && tcp(row) => [a_keep_alive_out_of_range_is_refused],
}

cases_apart! {
    |row| software(row) && tcp(row), on_the_near_host => [a_connection_notices_a_peer_that_is_cut_off],
    |row| row.suite == Suite::Verbs && connected(row), alone => [a_connection_notices_a_card_that_is_cut_off],
}

const LIMIT: Duration = Duration::from_secs(3);

fn client(row: Row) -> anyhow::Result<ConnectionBuilder> {
    Ok(Connection::builder()
        .domain(&row.domain()?)
        .keep_alive(LIMIT))
}

async fn a_connection_notices_a_peer_that_is_cut_off(row: Row) -> Outcome {
    let mut victim = Victim::start(row, "take_everything", Fate::CutOff).await?;
    let (client, address) = (client(row)?, victim.address.as_str());
    let (idle, busy) = tokio::try_join!(client.connect(address), client.connect(address))?;
    victim.strike().await?;
    // The kernel does not probe a link that has bytes to deliver.
    let send = busy.send("anybody?").completion(CompletionLevel::Delivered);
    let all = async { tokio::join!(idle.recv(), busy.recv(), send) };
    let (at_idle, at_busy, sent) = timeout(PATIENT, all).await?;
    for outcome in [
        at_idle.map(drop),
        at_busy.map(drop),
        sent.map(drop).map_err(Into::into),
    ] {
        assert_fails(outcome, ErrorKind::TimedOut, &[&"cut off"]);
    }
    Ok(())
}

/// The listener gets an address of its own on the guest's device, which is then taken away. verbs lists
/// the addresses only once, so this needs a new process.
async fn a_connection_notices_a_card_that_is_cut_off(row: Row) -> Outcome {
    let address = async |verb: &str| {
        let script = format!(r#"PATH="$PATH:/usr/sbin" ip address {verb} 198.18.1.1/32 dev roce0"#);
        let status = Command::new("sh").args(["-c", &script]).status().await?;
        ensure!(status.success(), "{script}");
        Ok(())
    };
    address("add").await?;
    let moved = row.domain_builder().address([198, 18, 1, 1]).build()?;
    let listener = Listener::builder().domain(&moved).keep_alive(LIMIT);
    let listener = listener.bind("198.18.1.1:0").await?;
    let connecting = client(row)?
        .keep_alive(PATIENT * 10)
        .connect(listener.local_addr());
    let (_a, (b, _)) = tokio::try_join!(connecting, listener.accept())?;
    address("delete").await?;
    // Its probes reach the client, whose answers cannot leave.
    assert_fails(b.recv().await, ErrorKind::TimedOut, &[&"cut off"]);
    Ok(())
}

async fn a_peer_that_is_idle_or_slow_is_not_cut_off(row: Row) -> Outcome {
    let server = Listener::builder().domain(&row.domain()?).keep_alive(LIMIT);
    let listener = server
        .receive_buffers(ReceiveBuffers::caller_posted())
        .bind(row.any_port())
        .await?;
    let client = client(row)?.max_send_size(MIB);
    let connect_pair = async || {
        let (a, (b, _)) =
            tokio::try_join!(client.connect(listener.local_addr()), listener.accept())?;
        anyhow::Ok((a, b))
    };
    let ((idle, at_idle), (busy, at_busy)) = (connect_pair().await?, connect_pair().await?);
    // More than the sockets hold, so that the reader's window closes.
    let count = row.repeats(16);
    let sends = Vec::from_iter((0..count).map(|number| busy.send(pattern(number, MIB)).start()));
    let mut first = at_idle.recv_into(Vec::with_capacity(8));
    let nothing = async {
        tokio::select! { _ = idle.recv() => {}, _ = &mut first => {} }
    };
    ensure!(timeout(LIMIT * 3 / 2, nothing).await.is_err());

    idle.send("first").await?;
    ensure!(first.await?.context("it ended")?.buffer() == b"first");
    for send in sends {
        let (got, sent) = tokio::join!(at_busy.recv_into(Vec::with_capacity(MIB)), send);
        ensure!(*got?.context("it ended")?.buffer() == sent?);
    }
    Ok(())
}

async fn a_keep_alive_out_of_range_is_refused(row: Row) -> Outcome {
    for limit in [
        Duration::ZERO,
        LIMIT - Duration::from_millis(1),
        Duration::MAX,
    ] {
        let bound = Listener::builder()
            .keep_alive(limit)
            .bind(row.any_port())
            .await;
        assert_fails(bound, ErrorKind::InvalidInput, &[&"keep-alive"]);
        let made = client(row)?.keep_alive(limit).connect((row.ip(), 1)).await;
        assert_fails(made, ErrorKind::InvalidInput, &[&"keep-alive"]);
    }
    Ok(())
}
