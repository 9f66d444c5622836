//! A killed peer is noticed within a second, whatever the time limits.

use std::io;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::fate::{ECHO, Fate, Victim};
use super::{native, software};
use crate::cases::streams::apart::at_once;
use crate::cases::streams::support::{KIB, best_without_shm, client, expect_echo};
use crate::harness::{Link, Outcome, Row, cases, connected, reliable};

cases! {
    |row| native(row) && best_without_shm(row) => [a_stream_notices_within_a_second],
    |row| software(row) && connected(row) => [a_receive_on_a_connection_notices_within_a_second],
}

/// The machine may hold either process up now and then. A timer of ours would do so every time.
async fn within_a_second(row: Row, attempt: impl AsyncFn() -> anyhow::Result<Duration>) -> Outcome {
    let mut times = Vec::new();
    for _ in 0..4 {
        let time = attempt().await?;
        eprintln!("{row}: a kill was noticed after {time:.1?}");
        if time < Duration::from_secs(1) {
            return Ok(());
        }
        times.push(time);
    }
    anyhow::bail!("it took {times:?}")
}

async fn a_stream_notices_within_a_second(row: Row) -> Outcome {
    let on_row = |row| within_a_second(row, async move || kill_under_streams(row).await);
    at_once(row, reliable, on_row).await
}

/// One stream is idle, and on the other the echo is still coming.
async fn kill_under_streams(row: Row) -> anyhow::Result<Duration> {
    let mut victim = Victim::start(row, "echo_or_lend", Fate::Killed).await?;
    let client = client(row)?.keep_alive(Duration::from_secs(3600));
    let mut streams = Vec::new();
    for _ in 0..2 {
        let mut stream = client.connect(&victim.address).await?;
        stream.write_u8(ECHO).await?;
        expect_echo(&mut stream, 10).await?;
        streams.push(stream);
    }
    streams[1].write_all(&[7; 512 * KIB]).await?;
    let start = Instant::now();
    victim.strike().await?;
    for stream in &mut streams {
        let read = stream.read_to_end(&mut Vec::new()).await.map(drop);
        for outcome in [read, stream.write_u8(0).await] {
            let kind = outcome.as_ref().err().map(io::Error::kind);
            ensure!(kind == Some(io::ErrorKind::ConnectionReset), "{outcome:?}");
        }
    }
    Ok(start.elapsed())
}

async fn a_receive_on_a_connection_notices_within_a_second(row: Row) -> Outcome {
    within_a_second(row, async || {
        let mut victim = Victim::start(row, "take_everything", Fate::Killed).await?;
        let mut link = Link::on(row.domain()?);
        let pooled = link.connect(&victim.address).await?;
        link.receives = fabric_async::ReceiveBuffers::caller_posted();
        let posted = link.connect(&victim.address).await?.recv_into(vec![0; 8]);
        let start = Instant::now();
        let (pooled, posted, struck) = tokio::join!(pooled.recv(), posted, victim.strike());
        ensure!(pooled?.is_none() && posted?.is_none());
        struck.map(|()| start.elapsed())
    })
    .await
}
