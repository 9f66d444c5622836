//! Reading and writing, as on Tokio's `TcpStream`.

use std::io::{self, IoSlice};

use fabric_async::net::{FabricStream, OwnedReadHalf, OwnedWriteHalf};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::support::*;
use crate::harness::{Outcome, Row, cases, is_full_size, network, reliable, roles};

cases! {
    reliable => [
        sized_bulk_goes_each_way_at_once_with_a_matching_checksum,
        writes_of_any_size_arrive_on_their_own_streams,
    ],
    each_carrier => [
        lines_and_peeks_share_one_buffer,
        a_vectored_write_takes_every_slice,
        small_writes_need_no_flush,
        a_writer_stops_at_the_smaller_window,
        cancelled_reads_and_writes_move_no_byte,
        incoming_gives_each_client,
    ],
}

roles![exchange_bulk];

async fn write_bulk(mut to: OwnedWriteHalf, seed: usize, mibs: usize) -> io::Result<(usize, u32)> {
    let (mut block, mut checksum) = (pattern(seed, MIB), crc32fast::Hasher::new());
    for number in 0..mibs {
        block[..8].copy_from_slice(&(number as u64).to_le_bytes());
        checksum.update(&block);
        to.write_all(&block).await?;
    }
    to.shutdown().await?;
    Ok((mibs * MIB, checksum.finalize()))
}

async fn read_bulk(mut from: OwnedReadHalf) -> io::Result<(usize, u32)> {
    let (mut block, mut len, mut checksum) = (vec![0; MIB], 0, crc32fast::Hasher::new());
    while let count @ 1.. = from.read(&mut block).await? {
        checksum.update(&block[..count]);
        len += count;
    }
    Ok((len, checksum.finalize()))
}

async fn sized_bulk_goes_each_way_at_once_with_a_matching_checksum(row: Row) -> Outcome {
    match row.provider {
        // The book says that it needs them.
        "sockets" => network::with_large_socket_buffers(row, "exchange_bulk").await,
        _ => exchange_bulk(row).await,
    }
}

async fn exchange_bulk(row: Row) -> Outcome {
    let mibs = if is_full_size() { 1024 } else { 32 };
    let (a, b) = pair(row).await?;
    let ((from_b, to_b), (from_a, to_a)) = (a.into_split(), b.into_split());
    let directions = [(1, to_b, from_a), (2, to_a, from_b)].map(|(seed, to, from)| {
        let writing = tokio::spawn(write_bulk(to, seed, mibs));
        (writing, tokio::spawn(read_bulk(from)))
    });
    for (writing, reading) in directions {
        assert_eq!(writing.await??, reading.await??);
    }
    Ok(())
}

/// The sizes lie around those at which providers or the stream change their ways.
async fn writes_of_any_size_arrive_on_their_own_streams(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let mut pairs = Vec::new();
    for _ in 0..3 {
        pairs.push(connect_pair(&listener, &client).await?);
    }
    let converse = |(number, (mut a, mut b)): (usize, (FabricStream, FabricStream))| async move {
        for edge in [64, 192, 256, 4 * KIB, 16 * KIB, 64 * KIB] {
            // A frame's header takes 24 bytes.
            for len in [edge - 25 + number, edge - 1 + number] {
                pass(&mut a, &mut b, len).await?;
                pass(&mut b, &mut a, len).await?;
            }
        }
        anyhow::Ok(())
    };
    try_join_all(pairs.into_iter().enumerate().map(converse)).await?;
    Ok(())
}

async fn lines_and_peeks_share_one_buffer(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    let long = "x".repeat(200 * KIB);
    a.write_all(format!("one\n{long}\nlast").as_bytes()).await?;
    a.shutdown().await?;

    let mut start = [0; 2];
    for _ in 0..2 {
        assert_eq!((b.peek(&mut start).await?, &start), (2, b"on"));
    }
    assert_eq!(b.read_u8().await?, b'o');
    assert!(b.fill_buf().await?.starts_with(b"ne\n"));
    b.consume(1);
    let mut lines = b.lines();
    for wanted in [Some("e"), Some(&long), Some("last"), None] {
        assert!(lines.next_line().await?.as_deref() == wanted);
    }
    assert_eq!(lines.into_inner().peek(&mut start).await?, 0);
    Ok(())
}

async fn a_vectored_write_takes_every_slice(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    let parts = [0, 5, 0, 70 * KIB, 1, 3000].map(|len| pattern(len, len));
    let slices = parts.each_ref().map(|part| IoSlice::new(part));
    assert!(a.is_write_vectored());
    assert_eq!(a.write_vectored(&[]).await?, 0);
    assert_eq!(a.write(&[]).await?, 0);
    assert_eq!(a.write_vectored(&slices).await?, parts.concat().len());
    a.shutdown().await?;
    assert_same(&read_to_end(&mut b).await?, &parts.concat());
    Ok(())
}

async fn small_writes_need_no_flush(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    let (sent, mut got) = (pattern(1, 1000), [0; 1000]);
    for nodelay in [false, true] {
        a.set_nodelay(nodelay)?;
        assert_eq!(a.nodelay()?, nodelay);
        for &byte in &sent {
            a.write_u8(byte).await?;
        }
        b.read_exact(&mut got).await?;
        assert_same(&got, &sent);
    }
    Ok(())
}

async fn a_writer_stops_at_the_smaller_window(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (a, b) = connect_pair(&listener, &client.window(8 * KIB)).await?;
    let ((from_b, to_b), (from_a, to_a)) = (a.into_split(), b.into_split());
    for (mut to, mut from) in [(to_b, from_a), (to_a, from_b)] {
        let sent = pattern(1, 100 * KIB);
        let taken = to.write(&sent).now_or_never().transpose()?;
        assert_eq!(taken, Some(8 * KIB), "a write returns once it is copied");
        assert!(tokio::time::timeout(BRIEF, to.write(b"x")).await.is_err());

        let mut got = vec![0; sent.len()];
        tokio::try_join!(to.write_all(&sent[8 * KIB..]), from.read_exact(&mut got))?;
        assert_same(&got, &sent);
    }
    Ok(())
}

async fn cancelled_reads_and_writes_move_no_byte(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client.window(4 * KIB)).await?;
    let (sent, mut written, mut got) = (pattern(1, 256 * KIB), 0, Vec::new());
    // The branch that loses is dropped.
    while got.len() < sent.len() {
        tokio::select! {
            count = a.write(&sent[written..]), if written < sent.len() => written += count?,
            count = b.read_buf(&mut got) => assert_ne!(count?, 0),
        }
    }
    assert_same(&got, &sent);
    Ok(())
}

async fn incoming_gives_each_client(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (address, mut incoming) = (listener.local_addr()?, listener.into_incoming());
    for _ in 0..2 {
        let (a, b) = tokio::join!(client.connect(address), incoming.next());
        exchange(&mut a?, &mut b.expect("it never ends")?).await?;
    }
    Ok(())
}
