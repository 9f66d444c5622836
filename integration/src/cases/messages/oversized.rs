//! A message that is larger than its buffer gives an error: no hang, no spin and no silent success.

use fabric_async::{ErrorKind, ReceiveBuffers};

use super::{
    BOOK, KIB, MIB, assert_fails, assert_same, at_most, deliver, filled, filter_for, multi_receive,
    numbered, pair_into, ping, post, send_as, tagged,
};
use crate::harness::{End, Link, Outcome, Row, cases, every_row, reliable};

cases! {
    every_row => [a_small_pool_reports_it, a_small_buffer_reports_it],
    reliable => [a_middling_pool_reports_it, a_large_pool_reports_it, a_large_buffer_reports_it],
    reliable => [a_send_that_the_peer_would_lose_is_refused],
    tagged => [a_tagged_receive_reports_it_also_if_it_came_first],
    multi_receive => [a_shared_buffer_reports_it],
}

const SMALL: usize = 50;
/// Left to itself, rxm sends this and twice as much in pieces.
const MIDDLING: usize = 24 * KIB;
const LARGE: usize = 512 * KIB;

fn survives(row: Row) -> bool {
    row.says_yes(BOOK, "Link survives an oversized message")
}

/// Sizes that do not fit `room`. Only the first can be tried where that ends the link.
fn excesses(row: Row, room: usize) -> impl Iterator<Item = usize> {
    let all = [room + 1, 2 * room, at_most(row, MIB)];
    all.into_iter().take(if survives(row) { 3 } else { 1 })
}

/// The two ends are built as a user builds them, with no limit of their own on a send.
async fn a_send_that_the_peer_would_lose_is_refused(row: Row) -> Outcome {
    for (receives, most) in [
        (ReceiveBuffers::default(), 64 * KIB),
        (ReceiveBuffers::pooled(LARGE, 2), LARGE),
    ] {
        let adjust = |link: &mut Link| (link.receives, link.max_send_size) = (receives, None);
        let (a, b) = row.pair_with(adjust).await?;
        let too_large = numbered(1, most + 1);
        let error = assert_fails(
            a.peer.send(too_large.clone()).await,
            ErrorKind::MessageTooLarge,
        );
        assert!(error.to_string().contains("max_send_size"), "{error}");
        assert_fails(
            a.peer.send_slice(&too_large).await,
            ErrorKind::MessageTooLarge,
        );
        let halves = vec![numbered(1, most / 2 + 1); 2];
        assert_fails(
            a.peer.send_vectored(halves).await,
            ErrorKind::MessageTooLarge,
        );
        let fitting = numbered(2, most);
        deliver(a.peer.send(fitting.clone()), &b, &fitting).await?;
    }
    Ok(())
}

async fn a_small_pool_reports_it(row: Row) -> Outcome {
    pooled(row, ReceiveBuffers::pooled(SMALL, 4), SMALL).await
}

async fn a_middling_pool_reports_it(row: Row) -> Outcome {
    pooled(row, ReceiveBuffers::pooled(MIDDLING, 2), MIDDLING).await
}

async fn a_large_pool_reports_it(row: Row) -> Outcome {
    pooled(row, ReceiveBuffers::pooled(LARGE, 2), LARGE).await
}

async fn a_shared_buffer_reports_it(row: Row) -> Outcome {
    pooled(row, ReceiveBuffers::multi(SMALL, 4 * KIB, 2), 4 * KIB).await
}

async fn a_small_buffer_reports_it(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    posted(row, (&a, &b), None, SMALL).await
}

async fn a_large_buffer_reports_it(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    posted(row, (&a, &b), None, LARGE).await
}

async fn a_tagged_receive_reports_it_also_if_it_came_first(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    for room in [SMALL, MIDDLING, LARGE] {
        posted(row, (&a, &b), Some(1), room).await?;

        let send = send_as(&a, Some(1), vec![1; 2 * room]).start();
        // This overtakes nothing, so the tagged message is there once it is.
        ping(&a, &b).await?;
        assert_fails(
            post(&b, room, filter_for(Some(1))).await,
            ErrorKind::MessageTooLarge,
        );
        ends_either_way(send.await);
        ping(&a, &b).await?;
    }
    Ok(())
}

async fn pooled(row: Row, receives: ReceiveBuffers, room: usize) -> Outcome {
    let (a, b) = pair_into(row, receives).await?;
    for len in excesses(row, room) {
        ping(&a, &b).await?;
        let (sent, received) = tokio::join!(a.peer.send(vec![1; len]), b.recv());
        ends_either_way(sent);
        let error = assert_fails(received, ErrorKind::MessageTooLarge);
        assert!(error.to_string().contains(row.provider), "{error}");
    }
    if survives(row) {
        return ping(&a, &b).await;
    }
    assert_fails(b.recv().await, ErrorKind::ConnectionLost);
    link_is_over(&a).await;
    Ok(())
}

async fn posted(row: Row, (a, b): (&End, &End), tag: Option<u64>, room: usize) -> Outcome {
    for len in excesses(row, room) {
        let receive = post(b, room, filter_for(tag));
        let (sent, received) = tokio::join!(send_as(a, tag, vec![1; len]), receive);
        ends_either_way(sent);
        let error = received.expect_err("it cannot fit");
        assert_eq!(error.kind(), ErrorKind::MessageTooLarge, "{error}");
        assert!(error.to_string().contains(&room.to_string()), "{error}");
        assert_eq!(error.into_buffer(), Some(Vec::new()));
    }
    let receive = post(b, room, filter_for(tag));
    if survives(row) {
        let sent = send_as(a, tag, numbered(2, room)).await?;
        assert_same(filled(receive).await?.buffer(), &sent);
    } else {
        assert!(receive.await.is_err(), "it did not end in good order");
        link_is_over(a).await;
    }
    Ok(())
}

/// Whether the sender learns of it depends on the provider and on timing, but it must not be left waiting.
#[track_caller]
fn ends_either_way(sent: fabric_async::TransferResult<Vec<u8>>) {
    if let Err(error) = sent {
        assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}");
    }
}

async fn link_is_over(sender: &End) {
    assert!(!matches!(sender.recv().await, Ok(Some(_))));
    assert_fails(sender.peer.send("more").await, ErrorKind::ConnectionLost);
}
