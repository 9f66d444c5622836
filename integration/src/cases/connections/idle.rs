//! A domain with nothing to do sleeps.

use std::time::{Duration, Instant};

use anyhow::Context;
use fabric_async::{Domain, Policy};
use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::support::*;
use crate::harness::{Link, Outcome, Row, cases, connected, every_row, tcp};

cases! {
    every_row => [an_idle_domain_sleeps_until_a_message_comes],
    connected => [both_sides_of_a_stalled_reader_sleep, a_domain_sleeps_after_its_peer_has_left],
    tcp => [
        a_listener_sleeps_after_junk_clients,
        a_busy_domain_never_sleeps,
        each_of_many_idle_connections_wakes_a_busy_or_sleeping_domain,
    ],
}

/// The interval at which an idle domain polls a provider that cannot wake it.
const NAP: Duration = Duration::from_millis(10);
const SAMPLES: u32 = 20;

/// What the kernel says of a domain's thread over some time.
#[derive(Debug)]
struct Watched {
    time: Duration,
    samples_asleep: u32,
    /// How often it went to sleep anew.
    sleeps: u32,
}

async fn watch(thread: &std::path::Path) -> anyhow::Result<Watched> {
    let field = |name: &str| {
        let status = std::fs::read_to_string(thread.join("status"))?;
        let value = status.lines().find_map(|line| line.strip_prefix(name));
        anyhow::Ok(value.context("a field is missing")?.trim().to_owned())
    };
    let sleeps = || anyhow::Ok(field("voluntary_ctxt_switches:")?.parse::<u32>()?);
    let (start, before, mut samples_asleep) = (Instant::now(), sleeps()?, 0);
    for _ in 0..SAMPLES {
        tokio::time::sleep(NAP / 3).await;
        samples_asleep += u32::from(field("State:")?.starts_with('S'));
    }
    Ok(Watched {
        sleeps: sleeps()? - before,
        time: start.elapsed(),
        samples_asleep,
    })
}

/// Waits until the thread sleeps and is not woken, other than to poll if it `may_poll`.
async fn expect_sleep(domain: &Domain, may_poll: bool) -> Outcome {
    let (thread, start) = (thread_of(domain).await?, Instant::now());
    loop {
        let seen = watch(&thread).await?;
        let naps = if may_poll {
            seen.time.div_duration_f32(NAP) as u32 + 1
        } else {
            0
        };
        if seen.sleeps <= naps && seen.samples_asleep > SAMPLES / 2 {
            return Ok(());
        }
        anyhow::ensure!(start.elapsed().as_secs() < 20, "it stays awake: {seen:?}");
    }
}

/// Whether the provider lacks a descriptor to sleep on.
fn is_polled(row: Row) -> bool {
    ["shm", "sockets", "efa", "cxi"].contains(&row.provider)
}

async fn an_idle_domain_sleeps_until_a_message_comes(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    for _ in 0..2 {
        // In a task of its own, because polling a future has the domain look for its completion.
        let reader = b.clone();
        let reading = tokio::spawn(async move { reader.message().await });
        expect_sleep(b.domain(), is_polled(row)).await?;
        let sent = a.peer.send("wake up").await?;
        assert_eq!(*reading.await??, *sent.as_bytes());
    }
    expect_sleep(a.domain(), is_polled(row)).await
}

async fn both_sides_of_a_stalled_reader_sleep(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let message = bytes::Bytes::from(vec![7; 64 << 10]);
    let count = row.repeats(400).max(40);
    let sends: Vec<_> = (0..count)
        .map(|_| a.send(message.clone()).start())
        .collect();
    // A message that has no receive keeps tcp's descriptor firing, so it has to be polled.
    tokio::try_join!(
        expect_sleep(a.domain(), is_polled(row)),
        expect_sleep(b.domain(), true)
    )?;
    for _ in 0..count {
        assert!(b.recv().await?.as_deref() == Some(&message));
    }
    assert!(join_all(sends).await.iter().all(Result::is_ok));
    Ok(())
}

async fn a_domain_sleeps_after_its_peer_has_left(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (a, _unread) = connect_pair(&listener, &client).await?;
    send_numbered(&a, 10).await?;
    a.shutdown().await?;
    expect_sleep(listener.domain(), is_polled(row)).await
}

async fn a_listener_sleeps_after_junk_clients(row: Row) -> Outcome {
    let listener = Link::on(row.domain()?).listen(row).await?;
    let connect = || TcpStream::connect(listener.local_addr());
    let (_silent, mut terse, gone) = tokio::try_join!(connect(), connect(), connect())?;
    terse.write_all(b"hi\n").await?;
    drop(gone);
    expect_sleep(listener.domain(), false).await
}

/// With libfabric 1.17 they are spread over several queues, of which the idle ones are not read.
async fn each_of_many_idle_connections_wakes_a_busy_or_sleeping_domain(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let mut pairs = Vec::new();
    for _ in 0..50 {
        pairs.push(connect_pair(&listener, &client).await?);
    }
    let (busy_a, busy_b) = pairs.remove(0);
    for (a, b) in pairs.iter().step_by(12) {
        let reader = b.clone();
        let reading = tokio::spawn(async move { expect_numbered(&reader, 100).await });
        for _ in 0..300 {
            exchange(&busy_a, &busy_b).await?;
        }
        expect_sleep(b.domain(), false).await?;
        send_numbered(a, 100).await?;
        reading.await??;
    }
    let chatter = tokio::spawn(async move { while exchange(&busy_a, &busy_b).await.is_ok() {} });
    for (a, b) in pairs.iter().rev() {
        exchange(a, b).await?;
        send_numbered(a, 3).await?;
        a.shutdown().await?;
        expect_numbered(b, 3).await?;
        expect_end(b).await?;
    }
    chatter.abort();
    Ok(())
}

async fn a_busy_domain_never_sleeps(row: Row) -> Outcome {
    let domain = row.domain_builder().policy(Policy::Busy).build()?;
    let thread = thread_of(&domain).await?;
    // It may still wait for a lock now and then, such as the allocator's.
    while watch(&thread).await?.samples_asleep > 0 {}
    Ok(())
}
