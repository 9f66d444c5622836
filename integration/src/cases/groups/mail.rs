//! Messages from one rank to another.

use anyhow::Context;
use fabric_async::ErrorKind;
use futures::FutureExt;

use super::assert_fails;
use crate::cases::pattern;
use crate::harness::{Outcome, Row, cases, grouped, on_each};

cases! {
    grouped => [
        a_ring_may_send_before_it_receives,
        ranks_and_tags_keep_messages_apart,
        a_message_outlives_the_group_that_sent_it,
        a_message_that_does_not_fit_is_an_error,
        a_failure_ends_a_receive_and_refuses_sends,
    ],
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
