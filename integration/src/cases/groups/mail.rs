//! Messages from one rank to another.

use anyhow::Context;
use fabric_async::ErrorKind;
use fabric_async::job::Group;
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::task::unconstrained;

use super::{NEVER, assert_fails, impatiently, rendezvous_point, shm};
use crate::cases::pattern;
use crate::harness::{Child, Outcome, Row, cases, grouped, on_each, roles};

cases! {
    grouped => [
        a_ring_may_send_before_it_receives,
        ranks_and_tags_keep_messages_apart,
        a_message_outlives_the_group_that_sent_it,
        a_message_that_does_not_fit_is_an_error,
        a_failure_ends_a_receive_and_refuses_sends,
        many_senders_are_taken_rank_by_rank,
        a_large_message_holds_up_no_collective_or_other_tag,
        receives_with_one_tag_are_served_in_order,
        a_receive_from_any_rank_tells_the_source_and_the_length,
    ],
    // Bulk traffic can stall on sockets.
    |row| grouped(row) && row.provider != "sockets" => [
        a_stalled_receiver_holds_its_sender_back,
        concurrent_sends_are_received_in_the_opposite_order,
        what_was_sent_arrives_after_its_sender_has_exited,
    ],
    shm => [
        a_rank_that_is_leaving_still_delivers,
        receives_that_keep_being_cancelled_learn_that_nothing_will_come,
        a_rank_whose_domain_is_shut_down_leaves_nobody_waiting,
    ],
}

roles![sends_and_exits];

const MIB: usize = 1 << 20;

async fn a_receive_from_any_rank_tells_the_source_and_the_length(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    // One that is dropped takes nothing, and neither does one for another tag.
    assert!(ranks[0].recv_any::<u8>(7).now_or_never().is_none());
    ranks[2].send(0, 8, b"other").await?;
    let lens = [0, MIB, 3];
    for (group, len) in ranks.iter().zip(lens) {
        group.send(0, 7, &pattern(len, len)).await?;
    }
    let mut came = Vec::new();
    for _ in lens {
        came.push(ranks[0].recv_any::<u8>(7).await?);
    }
    came.sort();
    assert!(
        came.into_iter()
            .eq(lens.map(|len| pattern(len, len)).into_iter().enumerate())
    );
    assert_eq!(ranks[0].recv_any(8).await?, (2, b"other".to_vec()));

    ranks[1].abort("no more");
    assert_fails(
        ranks[0].recv_any::<u8>(7).await,
        ErrorKind::ConnectionLost,
        "no more",
    );
    Ok(())
}

async fn receives_that_keep_being_cancelled_learn_that_nothing_will_come(row: Row) -> Outcome {
    for (way, words) in [
        ("aborts", "aborted"),
        ("drops", "left the group"),
        ("holds", "left the group"),
    ] {
        let [a, b] = row.impatient_pair().await?;
        match way {
            "aborts" => b.abort("no more"),
            // It leaves with a message that nobody takes, and with a collective that never ends.
            "holds" => {
                b.send(0, 8, &vec![0_u8; MIB]).await?;
                drop(b.barrier());
                assert!(b.leave().now_or_never().is_none());
            }
            _ => {}
        }
        let _b = (way == "holds").then_some(b);
        let from_any = impatiently(async || a.recv_any::<u8>(7).await).await;
        assert_fails(from_any, ErrorKind::ConnectionLost, words);
        let from_one = impatiently(async || {
            _ = a.send(1, 7, b"are you there?").await;
            a.recv(1, 7, &mut [0_u8]).await
        })
        .await;
        assert_fails(from_one, ErrorKind::ConnectionLost, words);
    }
    Ok(())
}

async fn a_ring_may_send_before_it_receives(row: Row) -> Outcome {
    const LENS: [usize; 4] = [1 << 20, 0, 8000, 64];
    for size in [1, 3] {
        on_each(&row.group(size).await?, |group| async move {
            let rank = group.rank();
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            for len in LENS {
                group.send(next, 7, &pattern(rank, len)).await?;
            }
            let mut room = vec![0_u8; 1 << 20];
            for len in LENS {
                assert_eq!(group.recv(previous, 7, &mut room).await?, len);
                assert!(room[..len] == pattern(previous, len), "{len} bytes");
            }
            Ok(group.leave().await?)
        })
        .await?;
    }
    Ok(())
}

async fn ranks_and_tags_keep_messages_apart(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    let mut got = [0_usize; 3];
    // A receive that is dropped takes nothing.
    assert!(ranks[0].recv(2, 0, &mut got).now_or_never().is_none());
    let keys = [(1, 0), (1, u16::MAX), (2, 0), (2, 1)];
    for (from, tag) in keys {
        ranks[from].send(0, tag, &[from, tag.into()]).await?;
    }
    for (from, tag) in keys.into_iter().rev() {
        assert_eq!(ranks[0].recv(from, tag, &mut got).await?, 2);
        assert_eq!(got, [from, tag.into(), 0]);
    }
    Ok(())
}

/// The first message to a rank has to wait for the provider's handshake.
async fn a_message_outlives_the_group_that_sent_it(row: Row) -> Outcome {
    let mut ranks = row.group(2).await?;
    let sender = ranks.pop().context("no second rank")?;
    sender.send(0, 0, &[42_u64]).await?;
    drop(sender);
    let mut result = [0_u64];
    ranks[0].recv(1, 0, &mut result).await?;
    assert_eq!(result, [42]);
    Ok(())
}

async fn a_message_that_does_not_fit_is_an_error(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let mut room = [0_u32; 2];
    for len in [9, 5, 4] {
        ranks[1].send(0, 0, &vec![1_u8; len]).await?;
    }
    let too_long = ranks[0].recv(1, 0, &mut room).await;
    assert_fails(too_long, ErrorKind::MessageTooLarge, "the 8 bytes");
    let ragged = ranks[0].recv(1, 0, &mut room).await;
    assert_fails(ragged, ErrorKind::InvalidData, "5 bytes");
    assert_eq!(ranks[0].recv(1, 0, &mut room).await?, 1);
    // A large one is dropped at its sender, and the next follows.
    ranks[1].send(0, 0, &vec![1_u8; MIB]).await?;
    ranks[1].send(0, 0, &[5_u32]).await?;
    let too_long = ranks[0].recv(1, 0, &mut room).await;
    assert_fails(too_long, ErrorKind::MessageTooLarge, "the 8 bytes");
    assert_eq!((ranks[0].recv(1, 0, &mut room).await?, room[0]), (1, 5));

    let nowhere = ranks[0].send(2, 0, &room).await;
    assert_fails(nowhere, ErrorKind::InvalidInput, "no rank 2");
    let nobody = ranks[0].recv(2, 0, &mut room).await;
    assert_fails(nobody, ErrorKind::InvalidInput, "no rank 2");
    Ok(())
}

async fn a_failure_ends_a_receive_and_refuses_sends(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let mut room = [0_u8];
    let aborting = async { ranks[1].abort("no reason") };
    let (received, ()) = tokio::join!(biased; ranks[0].recv(1, 0, &mut room), aborting);
    assert_fails(received, ErrorKind::ConnectionLost, "rank 1 aborted");
    let sent = ranks[0].send(1, 0, &room).await;
    assert_fails(sent, ErrorKind::ConnectionLost, "rank 1 aborted");
    Ok(())
}

/// A message of `len` bytes that starts with its number.
pub(super) fn numbered(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![number as u8; len];
    bytes[..8].copy_from_slice(&(number as u64).to_le_bytes());
    bytes
}

pub(super) async fn expect(
    group: &Group,
    from: usize,
    tag: u16,
    number: usize,
    len: usize,
) -> Outcome {
    let mut room = vec![0_u8; len];
    let got = group.recv(from, tag, &mut room).await?;
    anyhow::ensure!(
        got == len && room == numbered(number, len),
        "message {number} of rank {from}"
    );
    Ok(())
}

/// Together they are more than shm 1.17 or tcp keeps of unexpected messages.
async fn many_senders_are_taken_rank_by_rank(row: Row) -> Outcome {
    let (ranks, count) = (row.group(4).await?, row.repeats(4200));
    for sender in ranks[1..].iter().rev() {
        for number in 0..count {
            sender.send(0, 0, &numbered(number, 8)).await?;
        }
    }
    try_join_all(ranks.iter().map(Group::barrier)).await?;
    for from in 1..ranks.len() {
        for number in 0..count {
            expect(&ranks[0], from, 0, number, 8).await?;
        }
    }
    Ok(())
}

async fn a_large_message_holds_up_no_collective_or_other_tag(row: Row) -> Outcome {
    const LENS: [usize; 4] = [MIB, 32 << 10, 5000, 8];
    on_each(&row.group(3).await?, |group| async move {
        for to in 0..3 {
            for (tag, len) in (0..).zip(LENS) {
                group.send(to, tag, &numbered(group.rank(), len)).await?;
            }
        }
        super::exercise(&group, 2000).await?;
        for from in 0..3 {
            for tag in (0..4).rev() {
                expect(&group, from, tag, from, LENS[usize::from(tag)]).await?;
            }
        }
        Ok(group.leave().await?)
    })
    .await?;
    Ok(())
}

/// Small messages must not overtake large ones, of which only a few are fetched at a time.
async fn receives_with_one_tag_are_served_in_order(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let len = |number: usize| [40_000, 8, 40_000][number % 3];
    let receives = (0..20).map(|number| expect(&ranks[0], 1, 0, number, len(number)));
    let sending = async {
        for number in 0..20 {
            ranks[1].send(0, 0, &numbered(number, len(number))).await?;
        }
        Ok(())
    };
    tokio::try_join!(biased; try_join_all(receives), sending)?;
    Ok(())
}

async fn a_stalled_receiver_holds_its_sender_back(row: Row) -> Outcome {
    const LEN: usize = 16_000;
    let ranks = row.group(2).await?;
    let mut count = 0;
    for round in 0..2 {
        // The send that would wait is dropped, and so is not sent.
        let ranks = &ranks;
        let send = |number| {
            let sent = async move { ranks[1].send(0, 0, &numbered(number, LEN)).await };
            unconstrained(sent).now_or_never()
        };
        while send(count).transpose()?.is_some() {
            count += 1;
            assert!(count * LEN < 73 * MIB, "nothing holds the sender back");
        }
        // A message that is waited for passes them all, though the sender has no room.
        let passing = async { Ok(ranks[1].send(0, 1, &numbered(round, 8)).await?) };
        tokio::try_join!(biased; passing, expect(&ranks[0], 1, 1, round, 8))?;
    }
    assert!(count * LEN > 63 * MIB, "only {count} were taken");
    let received = ranks[0].domain().metrics().bytes_received();
    assert!(received < 9 * MIB as u64, "{received} bytes have come");

    let sending = async { Ok(ranks[1].send(0, 0, &numbered(1 << 30, LEN)).await?) };
    let receiving = async {
        for number in (0..count).chain([1 << 30]) {
            expect(&ranks[0], 1, 0, number, LEN).await?;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(biased; sending, receiving)?;
    Ok(())
}

/// The first few hundred use up the sender's room, so that thousands wait. Each tag has two.
async fn concurrent_sends_are_received_in_the_opposite_order(row: Row) -> Outcome {
    let (ranks, tags) = (row.group(2).await?, 200 + row.repeats(1000));
    let len = |number: usize| if number < 256 { MIB / 4 } else { 8 };
    let send = async |number: usize| {
        let message = numbered(number, len(number));
        Ok(ranks[1].send(0, (number / 2) as u16, &message).await?)
    };
    let receiving = async {
        for tag in (0..tags).rev() {
            for number in [2 * tag, 2 * tag + 1] {
                expect(&ranks[0], 1, tag as u16, number, len(number)).await?;
            }
        }
        anyhow::Ok(())
    };
    tokio::try_join!(biased; try_join_all((0..2 * tags).map(send)), receiving)?;
    Ok(())
}

/// More than the receiver gives credit for, with large ones before and behind.
fn backlog() -> impl Iterator<Item = (usize, usize)> {
    (0..=300).map(|number| (number, if number % 150 == 0 { MIB } else { 32_000 }))
}

async fn send_backlog(group: &Group) -> Outcome {
    for (number, len) in backlog() {
        group.send(0, 0, &numbered(number, len)).await?;
    }
    Ok(())
}

async fn expect_backlog(group: &Group) -> Outcome {
    for (number, len) in backlog() {
        expect(group, 1, 0, number, len).await?;
    }
    Ok(())
}

async fn sends_and_exits(row: Row) -> Outcome {
    let line = Child::hear().await?;
    let (how, address) = line.split_once(' ').context("no address")?;
    let group = row.rank(NEVER)?.join_at(1, 2, address).await?;
    send_backlog(&group).await?;
    if how == "exit" {
        std::process::exit(0);
    }
    Ok(())
}

async fn what_was_sent_arrives_after_its_sender_has_exited(row: Row) -> Outcome {
    for how in ["return", "exit"] {
        let (address, mut child) = (rendezvous_point(), Child::start(row, "sends_and_exits")?);
        child.write_line(format!("{how} {address}")).await?;
        let group = row.rank(NEVER)?.join_at(0, 2, address).await?;
        child.finish().await?;
        expect_backlog(&group).await.context(how)?;
        match how {
            "return" => group.leave().await?,
            _ => assert_eq!(group.failed().await.to_string(), "rank 1 has died"),
        }
    }
    Ok(())
}

async fn a_rank_that_is_leaving_still_delivers(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    send_backlog(&ranks[1]).await?;
    let mut leaving = Box::pin(ranks[1].leave());
    assert!(futures::poll!(&mut leaving).is_pending());
    expect_backlog(&ranks[0]).await?;
    tokio::try_join!(leaving, ranks[0].leave())?;
    Ok(())
}

async fn a_rank_whose_domain_is_shut_down_leaves_nobody_waiting(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    ranks[1].domain().shutdown().await;
    assert_fails(
        ranks[0].barrier().await,
        ErrorKind::ConnectionLost,
        "rank 1 has left",
    );

    let ranks = row.group(2).await?;
    ranks[1].send(0, 0, &vec![0_u8; MIB]).await?;
    ranks[1].domain().shutdown().await;
    let failure = Err::<(), _>(ranks[0].failed().await);
    assert_fails(
        failure,
        ErrorKind::ConnectionLost,
        "rank 1 still had messages for rank 0",
    );
    Ok(())
}
