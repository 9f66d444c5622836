//! A process ends while what it has sent is still on its way.

use std::time::Duration;

use anyhow::ensure;
use fabric_async::ErrorKind;
use tokio::time::timeout;

use super::{PATIENT, software};
use crate::cases::pattern;
use crate::harness::{Child, End, Link, Outcome, Row, cases, connected, roles};

cases! {
    |row| software(row) && row.provider.starts_with("tcp") => [
        what_was_sent_reaches_a_busy_receiver_after_main_returns,
        what_was_sent_reaches_a_busy_receiver_after_exit,
    ],
    |row| software(row) && row.provider == "tcp;ofi_rxm" => [an_exit_waits_for_no_send_that_was_not_done],
}

roles![fill_and_leave, offer_and_exit];

const LEN: usize = 16_000;
/// Longer than an exit waits for what was not reported as sent.
const BUSY: Duration = Duration::from_millis(1500);

async fn start(row: Row, role: &str) -> anyhow::Result<(End, Child)> {
    let (link, mut child) = (Link::on(row.domain()?), Child::start(row, role)?);
    if connected(&row) {
        let listener = link.listen(row).await?;
        child.write_line(listener.local_addr()).await?;
        return Ok((End::of_connection(listener.accept().await?.0), child));
    }
    let endpoint = link.endpoint().await?;
    child.write_line(endpoint.address()).await?;
    Ok((End::of_endpoint(&endpoint, endpoint.address())?, child))
}

async fn reach_parent(row: Row) -> anyhow::Result<End> {
    let (link, address) = (Link::on(row.domain()?), Child::hear().await?);
    let end = match connected(&row) {
        true => End::of_connection(link.connect(address).await?),
        false => End::of_endpoint(&link.endpoint().await?, &address.parse()?)?,
    };
    end.peer.send("hello").await?;
    Ok(end)
}

/// Sends until it is held back, so that the last messages are still in this process, and says how many.
async fn fill_and_leave(row: Row) -> Outcome {
    let (end, mut sent) = (reach_parent(row).await?, 0);
    loop {
        match end.peer.try_send(pattern(sent, LEN)) {
            Ok(()) => sent += 1,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            Err(_) if timeout(BUSY / 5, end.peer.ready()).await.is_err() => break,
            Err(_) => {}
        }
    }
    println!("{sent}");
    if Child::hear().await? == "exit" {
        std::process::exit(0);
    }
    Ok(())
}

async fn receive_late(row: Row, how: &str) -> Outcome {
    let (end, mut child) = start(row, "fill_and_leave").await?;
    let sent = child.read_line().await?.parse()?;
    child.write_line(how).await?;
    tokio::time::sleep(BUSY).await;
    ensure!(end.message().await? == "hello");
    for number in 0..sent {
        let message = timeout(PATIENT, end.message()).await??;
        ensure!(
            *message == pattern(number, LEN),
            "message {number} of {sent}"
        );
    }
    timeout(PATIENT, child.finish()).await?
}

async fn what_was_sent_reaches_a_busy_receiver_after_main_returns(row: Row) -> Outcome {
    receive_late(row, "return").await
}

async fn what_was_sent_reaches_a_busy_receiver_after_exit(row: Row) -> Outcome {
    receive_late(row, "exit").await
}

async fn offer_and_exit(row: Row) -> Outcome {
    let end = reach_parent(row).await?;
    let _unread = end.peer.send(pattern(1, 10 * LEN)).tag(1).start();
    std::process::exit(0)
}

async fn an_exit_waits_for_no_send_that_was_not_done(row: Row) -> Outcome {
    let (end, child) = start(row, "offer_and_exit").await?;
    // Well within the time limit, which is 30 s.
    timeout(PATIENT, child.finish()).await??;
    ensure!(end.message().await? == "hello");
    Ok(())
}
