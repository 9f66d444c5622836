//! What streams cost a process in memory, time and descriptors.

use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::apart::*;
use super::support::*;
use crate::harness::{Child, Outcome, Row, connected, is_full_size, reliable};

cases_apart! {
    best_without_shm, on_all_rows_at_once => [
        a_reader_that_stalls_leaves_memory_flat_and_stops_no_other,
        idle_streams_use_little_processor_time,
    ],
    reliable, alone => [sized_idle_streams_take_under_256_kib_each],
    each_carrier, alone => [cancelled_connects_and_accepts_leave_no_descriptor],
    |row| row.provider == "tcp;ofi_rxm" || each_carrier(row), alone => [
        a_link_that_outlives_its_stream_keeps_no_socket_or_file,
    ],
    shm, alone => [a_listener_serves_more_endpoints_than_shm_has_room_for],
}

/// The resident bytes of this process and of `child`.
fn memory(child: &Child) -> anyhow::Result<[usize; 2]> {
    Ok([resident("self")?, resident(&child.id().to_string())?])
}

fn growth(before: [usize; 2], after: [usize; 2]) -> [usize; 2] {
    [0, 1].map(|side| after[side].saturating_sub(before[side]))
}

/// We do not read the echo, so the child stalls too, and each side is a writer and a stalled reader.
async fn a_reader_that_stalls_leaves_memory_flat_and_stops_no_other(row: Row) -> Outcome {
    const STALL: Duration = Duration::from_secs(10);
    let mut child = Child::start(row, "echo_streams")?;
    let (client, address) = (client(row)?, address_of(&mut child).await?);
    let mut stalled = client.connect(address).await?;
    let mut other = client.connect(address).await?;
    // It touches each buffer that a shared endpoint has.
    expect_echo(&mut other, row.repeats(8 * MIB).max(5 * MIB)).await?;
    let (sent, mut written) = (pattern(1, 4 * MIB), 0);

    let (start, before) = (Instant::now(), memory(&child)?);
    while start.elapsed() < STALL {
        while let Ok(count) = timeout(STALL / 20, stalled.write(&sent[written..])).await {
            written += count?;
            ensure!(
                written < 3 * MIB,
                "two windows and a frame hold less than that"
            );
        }
        expect_echo(&mut other, 10 * KIB).await?;
    }
    let grown = growth(before, memory(&child)?);
    eprintln!(
        "{row}: a stall added {:?} KiB",
        grown.map(|bytes| bytes / KIB)
    );
    ensure!(
        grown.iter().all(|&bytes| bytes < 6 * MIB),
        "it grew by {grown:?}"
    );

    let ((reader, writer), mut got) = (stalled.split(), vec![0; sent.len()]);
    tokio::try_join!(
        writer.write_all(&sent[written..]),
        reader.read_exact(&mut got)
    )?;
    assert_same(&got, &sent);
    Ok(())
}

async fn idle_streams_use_little_processor_time(row: Row) -> Outcome {
    const IDLE: Duration = Duration::from_secs(2);
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (listener, client) = service(row).await?;
    let mut ends = Vec::new();
    for _ in 0..row.repeats(40) {
        let (mut a, b) = connect_pair(&listener, &client).await?;
        tokio::spawn(echo(b));
        expect_echo(&mut a, 10).await?;
        ends.push(a);
    }
    let before = used()?;
    sleep(IDLE).await;
    let spent = used()? - before;
    eprintln!("{row}: idle streams used {spent:?} in {IDLE:?}");
    ensure!(spent < IDLE / 10, "they used {spent:?}");
    stream::iter(&mut ends)
        .map(Ok)
        .try_for_each(|a| expect_echo(a, 10))
        .await
}

/// The figure leaves out what the first few cost: the library, the domain and a shared endpoint.
async fn sized_idle_streams_take_under_256_kib_each(row: Row) -> Outcome {
    const AT_ONCE: usize = 4;
    // As the book says, a connection of verbs or sockets costs more by itself. Neither is a first choice.
    let is_costly = connected(&row) && ["verbs", "sockets"].contains(&row.provider);
    let (count, most) = match (is_costly, is_full_size()) {
        (true, _) => (50, 1024),
        (false, true) => (1000, 256),
        (false, false) => (50, 256),
    };
    allow_many_descriptors()?;
    let mut child = Child::start(row, "echo_streams")?;
    let (client, address) = (client(row)?, address_of(&mut child).await?);
    let open = async |count, bulk| {
        let open_one = async |_| {
            let mut stream = client.connect(address).await?;
            expect_echo(&mut stream, bulk).await.map(|()| stream)
        };
        let opening = stream::iter(0..count).map(open_one);
        opening
            .buffer_unordered(AT_ONCE)
            .try_collect::<Vec<_>>()
            .await
    };
    let _first = open(AT_ONCE, 2 * MIB).await?;
    let before = memory(&child)?;
    let mut streams = open(count, 256 * KIB).await?;
    let each = growth(before, memory(&child)?).map(|bytes| bytes / count / KIB);
    eprintln!("{row}: each of {count} idle streams takes {each:?} KiB");
    ensure!(
        each.iter().all(|&kib| kib < most),
        "each takes {each:?} KiB"
    );
    let echoes = stream::iter(&mut streams).map(Ok);
    echoes
        .try_for_each_concurrent(64, |stream| expect_echo(stream, 10))
        .await
}

async fn cancelled_connects_and_accepts_leave_no_descriptor(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let (address, before) = (listener.local_addr()?, descriptors().len());
    // Each connect is dropped a little later than the last, until some have had the time to finish.
    let (mut patience, mut finished) = (Duration::from_micros(20), 0);
    while finished < 10 {
        let (start, mut connecting) = (Instant::now(), Box::pin(client.connect(address)));
        while start.elapsed() < patience {
            drop(listener.accept().now_or_never().transpose()?);
            if let Some(made) = connecting.as_mut().now_or_never() {
                finished += made.map(|_| 1)?;
                break;
            }
        }
        patience = patience.mul_f32(1.05);
    }
    eventually(|| {
        drop(listener.accept().now_or_never());
        descriptors().len() <= before
    })
    .await;
    exchange(&mut a, &mut b).await
}

async fn a_link_that_outlives_its_stream_keeps_no_socket_or_file(row: Row) -> Outcome {
    let held = || {
        let own = format!("{}:", std::process::id());
        let files = std::fs::read_dir("/dev/shm")
            .expect("it is mounted")
            .flatten();
        let files = files.filter(|file| file.file_name().to_string_lossy().starts_with(&own));
        let is_bound = |socket: &String| {
            let inode = socket
                .strip_prefix("socket:[")
                .map(|rest| format!(" {} ", rest.trim_end_matches(']')));
            let table = std::fs::read_to_string("/proc/self/net/tcp").expect("/proc is mounted");
            inode.is_some_and(|inode| table.contains(&inode))
        };
        files.count() + descriptors().into_iter().filter(is_bound).count()
    };
    let before = held();
    let (mut a, mut b) = pair(row).await?;
    exchange(&mut a, &mut b).await?;
    ensure!(held() > before);
    let _links = [a.link().clone(), b.link().clone()];
    drop((a, b));
    eventually(|| held() == before).await;
    Ok(())
}

/// Each domain has an endpoint of its own, as each process would.
async fn a_listener_serves_more_endpoints_than_shm_has_room_for(row: Row) -> Outcome {
    let mut child = Child::start(row, "echo_streams")?;
    let address = address_of(&mut child).await?;
    let mut oldest = client(row)?.connect(address).await?;
    for _ in 0..300 {
        let mut stream = client(row)?.connect(address).await?;
        expect_echo(&mut stream, 10 * KIB).await?;
        stream.link().peer()?.domain().shutdown().await;
    }
    expect_echo(&mut oldest, MIB).await
}
