//! More is sent than is received.

use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use fabric_async::{Access, ErrorKind, Filter, ReceiveBuffers, Transfer};
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{PATIENT, TABLE, native, reliable_software, tags_of};
use crate::cases::connections::support::assert_fails;
use crate::cases::pattern;
use crate::cases::streams::support::{KIB, MIB, client, connect_pair, server};
use crate::harness::{End, Link, Outcome, Row, cases, connectionless, reliable};

cases! {
    reliable_software => [
        a_read_follows_unread_messages_as_the_book_says,
        a_stalled_receiver_holds_its_sender_back_as_the_book_says,
    ],
    |row| connectionless(row) && (row.provider.starts_with("tcp") || row.provider.starts_with("verbs")) => [
        a_sender_that_is_held_back_holds_up_no_other,
    ],
    |row| connectionless(row) && row.provider.ends_with("ofi_rxm") => [
        an_unknown_senders_backlog_holds_up_no_new_peer,
        a_sender_that_is_held_back_does_not_hold_up_the_closing,
    ],
    |row| ["local", "shm"].contains(&row.provider) => [an_endpoint_has_room_for_the_answers_to_its_waiting_sends],
    // The book says that bulk traffic can stall sockets.
    |row| native(row) && reliable(row) && row.provider != "sockets" => [
        both_sides_may_start_16_mib_before_either_receives,
    ],
}

/// A time limit that is meant to run out.
const STALL: Duration = Duration::from_millis(200);

async fn a_read_follows_unread_messages_as_the_book_says(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let region = b.register(8, Access::READ).await?;
    region.copy_from(0, b"contents")?;
    let read = async |limit| {
        a.peer
            .read(vec![0; 8], region.remote())
            .timeout(limit)
            .await
    };
    let send = async |numbers: std::ops::Range<usize>, tag: Option<u64>| {
        for number in numbers {
            let send = a.peer.send(number.to_le_bytes().to_vec());
            tag.into_iter().fold(send, Transfer::tag).await?;
        }
        Outcome::Ok(())
    };

    // Tagged ones wait in the provider, and the first untagged ones in the pool.
    for tag in tags_of(row) {
        send(0..250, tag).await?;
    }
    ensure!(read(PATIENT).await? == b"contents");
    let expect_read = async |is_held_up| {
        match is_held_up {
            true => drop(assert_fails(read(STALL).await, ErrorKind::TimedOut, &[])),
            false => ensure!(read(PATIENT).await? == b"contents"),
        }
        Ok(())
    };
    let culprits = row.cell(TABLE, "Unread messages that hold up RMA");
    for tag in tags_of(row).flatten() {
        let large = a.peer.send(pattern(1, 40 * KIB)).tag(tag + 1).start();
        expect_read(culprits == "over 4 KiB").await?;
        let got = b.recv_matching(vec![0; 40 * KIB], Filter::tag(tag + 1));
        let (sent, got) = tokio::try_join!(large, got)?;
        ensure!(got.is_some_and(|got| *got.buffer() == sent));
    }
    send(250..400, None).await?;
    expect_read(culprits == "untagged").await?;

    for number in 0..400_usize {
        ensure!(*b.message().await? == number.to_le_bytes());
    }
    for tag in tags_of(row).flatten() {
        for number in 0..250_usize {
            let got = b.recv_matching(vec![0; 8], Filter::tag(tag)).await?;
            ensure!(got.is_some_and(|got| *got.buffer() == number.to_le_bytes()));
        }
    }
    ensure!(read(PATIENT).await? == b"contents");
    Ok(())
}

async fn a_stalled_receiver_holds_its_sender_back_as_the_book_says(row: Row) -> Outcome {
    // Twice what the largest socket buffers hold by default, and on rxm 2,560 messages more.
    let total = 20 * MIB
        + if row.provider.contains("rxm") {
            64 * MIB
        } else {
            0
        };
    // shm completes no larger send without a receive, and sockets is slow with many messages.
    let len = match row.provider {
        "shm" => 4 * KIB,
        "sockets" => 60 * KIB,
        _ => 16 * KIB,
    };
    let (a, b) = row.pair().await?;
    let message = |number: usize| number.to_le_bytes().repeat(len / 8);
    a.peer.send(message(0)).await?;
    let is_held_back = row.says_yes(TABLE, "Holds a sender back");
    let (mut sent, mut waiting) = (1, None);
    while sent * len < total && waiting.is_none() {
        let mut send = a.peer.send(message(sent)).start();
        match tokio::time::timeout(if is_held_back { STALL } else { PATIENT }, &mut send).await {
            Ok(outcome) => drop(outcome?),
            Err(_) => waiting = Some(send),
        }
        sent += 1;
    }
    eprintln!("{row}: a stalled receiver let {sent} messages of {len} bytes go");
    ensure!(waiting.is_some() == is_held_back, "{sent} were sent");
    for number in 0..sent {
        ensure!(*b.message().await? == message(number));
    }
    try_join_all(waiting).await?;
    Ok(())
}

async fn a_sender_that_is_held_back_holds_up_no_other(row: Row) -> Outcome {
    /// More than may wait, together with what the sockets hold.
    const TOO_MANY: usize = 10_000;
    let (a, b) = row.pair().await?;
    let other = Link::on(row.domain()?).endpoint().await?;
    let (c, from_c) = (
        End::of_endpoint(&other, b.endpoint().address())?,
        b.endpoint().insert(other.address())?.id(),
    );
    let message = |number: usize| number.to_le_bytes().repeat(512);
    let mut sent = 0;
    let waiting = loop {
        let mut send = a.peer.send(message(sent)).tag(1).start();
        sent += 1;
        ensure!(sent < TOO_MANY, "nothing held the sender back");
        // A loaded machine can seem to stall sooner, but fewer than these never have to.
        let limit = if sent <= 2560 { PATIENT } else { STALL * 2 };
        match tokio::time::timeout(limit, &mut send).await {
            Ok(outcome) => drop(outcome?),
            Err(_) => break send,
        }
    };
    ensure!(sent > 2560, "only {sent} were sent");

    // The same tag, before its receive.
    for len in [8, 200 * KIB].repeat(row.repeats(150)) {
        let send = c.peer.send(pattern(len, len)).tag(1).start();
        let got = b.recv_matching(vec![0; len], Filter::tag(1).from_peer(from_c));
        let (sent, got) = tokio::try_join!(send, got)?;
        ensure!(got.is_some_and(|got| *got.buffer() == sent));
    }
    for number in 0..sent {
        let got = b.recv_matching(vec![0; 4 * KIB], Filter::tag(1)).await?;
        ensure!(got.is_some_and(|got| *got.buffer() == message(number)));
    }
    waiting.await?;
    Ok(())
}

/// Has `from` send `to` as many messages as may wait there, the last with a tag of its own.
async fn fill_backlog(from: &End, to: &End) -> Outcome {
    for tag in (1..2560).map(|_| 1).chain([2]) {
        from.peer.send("").tag(tag).await?;
    }
    while to.peek(Filter::tag(2)).await?.is_none() {
        tokio::task::yield_now().await;
    }
    Ok(())
}

async fn an_unknown_senders_backlog_holds_up_no_new_peer(row: Row) -> Outcome {
    let open = async || Link::on(row.domain()?).endpoint().await;
    let (own, unknown, early, late) = tokio::try_join!(open(), open(), open(), open())?;
    let to_own = |endpoint| End::of_endpoint(endpoint, own.address());
    to_own(&early)?.peer.send("before it is inserted").await?;
    own.recv().await?;
    let itself = to_own(&own)?;
    fill_backlog(&to_own(&unknown)?, &itself).await?;

    for sender in [&early, &late] {
        let source = own.insert(sender.address())?.id();
        for _ in 0..300 {
            to_own(sender)?.peer.send("after").await?;
            ensure!(itself.message().await?.source() == Some(source));
        }
    }
    Ok(())
}

async fn a_sender_that_is_held_back_does_not_hold_up_the_closing(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    fill_backlog(&a, &b).await?;
    b.peer.send("goodbye").await?;
    b.shutdown().await?;
    ensure!(a.message().await? == "goodbye");
    Ok(())
}

/// They are far more than the provider's queues and a default backlog take.
async fn an_endpoint_has_room_for_the_answers_to_its_waiting_sends(row: Row) -> Outcome {
    const COUNT: u32 = 20_000;
    let (a, b) = row.pair().await?;
    let sends = (0..COUNT).map(|number| a.peer.send(number.to_le_bytes()).start());
    let sends = Vec::from_iter(sends);
    let echo = tokio::spawn(async move {
        for _ in 0..COUNT {
            b.peer.send(b.message().await?).await?;
        }
        anyhow::Ok(b)
    });
    try_join_all(sends).await?;
    for number in 0..COUNT {
        ensure!(a.message().await? == number.to_le_bytes());
    }
    echo.await?.map(drop)
}

async fn both_sides_may_start_16_mib_before_either_receives(row: Row) -> Outcome {
    const LEN: usize = 16 * MIB;
    let bytes = [1, 2].map(|seed| Bytes::from(pattern(seed, LEN)));
    let adjust = |link: &mut crate::harness::Link| link.receives = ReceiveBuffers::caller_posted();
    let (a, b) = row.pair_with(adjust).await?;
    let size = a.domain().provider().max_message_size().min(LEN);
    for tag in tags_of(row) {
        let start = |end: &End, bytes: &Bytes| {
            let parts = bytes
                .chunks(size)
                .map(|part| end.peer.send(bytes.slice_ref(part)));
            let sends = parts.map(|send| tag.into_iter().fold(send, Transfer::tag).start());
            tokio::spawn(try_join_all(sends))
        };
        let sends = [start(&a, &bytes[0]), start(&b, &bytes[1])];
        // Each side has filled what lies between them by now, unless the machine is busy.
        tokio::time::sleep(STALL / 10).await;
        // One after the other, so that the first must end while the other direction is still blocked.
        for (end, bytes) in [(&b, &bytes[0]), (&a, &bytes[1])] {
            for part in bytes.chunks(size) {
                let filter = tag.map_or(Filter::untagged(), Filter::tag);
                let got = end.recv_matching(Vec::with_capacity(size), filter).await?;
                ensure!(got.context("the stream ended")?.buffer() == part);
            }
        }
        for sends in sends {
            sends.await??;
        }
    }

    // A stream takes as much as its window, with no reader.
    let listener = server(row)?.window(LEN).bind(row.any_port()).await?;
    let (mut a, mut b) = connect_pair(&listener, &client(row)?.window(LEN)).await?;
    tokio::try_join!(a.write_all(&bytes[0]), b.write_all(&bytes[1]))?;
    let mut got = [vec![0; LEN], vec![0; LEN]];
    let [at_b, at_a] = &mut got;
    tokio::try_join!(b.read_exact(at_b), a.read_exact(at_a))?;
    ensure!(got[0] == bytes[0] && got[1] == bytes[1]);
    Ok(())
}
