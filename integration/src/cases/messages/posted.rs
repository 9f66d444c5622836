//! Receives into the caller's own buffers, with a tag or without.

use bytes::BytesMut;
use fabric_async::{Access, Cancelled, ErrorKind, Filter, ReceiveBuffers, Target};
use futures::poll;

use super::{
    KIB, MIB, assert_fails, assert_same, at_most, cancels, filled, filter_for, numbered, pair_into,
    pattern, post, send_as, tags_of,
};
use crate::harness::{End, Outcome, Row, cases, every_row, reliable};

cases! {
    every_row => [
        every_target_is_filled_in_the_order_of_posting,
        cancelled_dropped_and_forgotten_receives_end_as_promised,
    ],
    reliable => [messages_keep_their_order_through_many_dropped_receives, receives_beyond_the_providers_depth_wait_their_turn],
}

async fn messages_keep_their_order_through_many_dropped_receives(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    let receive = || b.recv_matching(vec![0; 8], Filter::untagged());
    let (dropped, last) = ([receive(), receive()], receive());
    for number in 1..=3 {
        a.peer.send_slice(&[number]).await?;
    }
    filled(last).await?;
    drop(dropped);
    // It takes the first message, and gives it back.
    drop(receive());
    for number in 1..=2 {
        assert_eq!(filled(receive()).await?.into_buffer(), [number]);
    }
    Ok(())
}

async fn every_target_is_filled_in_the_order_of_posting(row: Row) -> Outcome {
    async fn fill<B: Target>(a: &End, b: &End, target: B, bytes: &[u8]) -> anyhow::Result<B> {
        let receive = b.recv_matching(target, Filter::untagged());
        a.peer.send_slice(bytes).await?;
        let received = filled(receive).await?;
        assert_eq!(received.envelope().size(), bytes.len());
        Ok(received.into_buffer())
    }

    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    assert_fails(b.recv().await, ErrorKind::InvalidInput);
    assert!(fill(&a, &b, Vec::new(), b"").await?.is_empty());
    let large = at_most(row, MIB + 1);
    for (len, room) in [(0, 8), (8, 8), (100, large), (large, large)] {
        let bytes = pattern(len, len);
        assert_same(&fill(&a, &b, vec![9; room], &bytes).await?, &bytes);
        assert_same(
            &fill(&a, &b, BytesMut::with_capacity(room), &bytes).await?,
            &bytes,
        );
        assert_same(
            &fill(&a, &b, b.domain().buffer(room).await?, &bytes).await?,
            &bytes,
        );

        let region = b.register(room + 2, Access::empty()).await?;
        fill(&a, &b, region.slice(1..=room)?, &bytes).await?;
        assert_same(
            &region.to_vec(),
            &[vec![0], bytes, vec![0; room - len + 1]].concat(),
        );
    }
    in_order(&a, &b, None, 8).await
}

/// Posts `count` receives, and awaits them from the last to the first.
async fn in_order(a: &End, b: &End, tag: Option<u64>, count: usize) -> Outcome {
    let receives: Vec<_> = (0..count).map(|_| post(b, 8, filter_for(tag))).collect();
    for number in 0..count {
        send_as(a, tag, numbered(number, 8)).await?;
    }
    for (number, receive) in receives.into_iter().enumerate().rev() {
        assert_same(filled(receive).await?.buffer(), &numbered(number, 8));
    }
    Ok(())
}

async fn receives_beyond_the_providers_depth_wait_their_turn(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    let count = b.domain().provider().receive_depth().min(2 * KIB) + 20;
    for tag in tags_of(row) {
        in_order(&a, &b, tag, count).await?;
    }
    Ok(())
}

async fn cancelled_dropped_and_forgotten_receives_end_as_promised(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    for tag in tags_of(row) {
        let send = |number| send_as(&a, tag, numbered(number, 8));
        let receive = || post(&b, 8, filter_for(tag));
        let expect = async |receive, number| {
            let buffer: Vec<u8> = filled(receive).await?.into_buffer();
            assert_same(&buffer, &numbered(number, 8));
            Outcome::Ok(())
        };

        match (receive().cancel().await, cancels(&row)) {
            (Ok(Cancelled::Unused(buffer)), true) => assert_eq!(buffer.capacity(), 8),
            (cancelled, false) => _ = assert_fails(cancelled, ErrorKind::Unsupported),
            (other, true) => panic!("{other:?}"),
        }
        let next = receive();
        send(1).await?;
        expect(next, 1).await?;

        // The filling of the last receive shows that the earlier ones have their messages.
        let [too_late, first, second, last] = [(); 4].map(|()| receive());
        for number in 2..=5 {
            send(number).await?;
        }
        expect(last, 5).await?;
        match too_late.cancel().await? {
            Cancelled::TooLate(received) => assert_same(received.buffer(), &numbered(2, 8)),
            Cancelled::Unused(_) => panic!("its message is lost"),
        }
        // One that is already waiting gets what a dropped one leaves.
        let waiting = receive();
        drop(first);
        if cancels(&row) {
            expect(waiting, 3).await?;
        } else {
            drop(waiting);
            expect(receive(), 3).await?;
        }
        drop(second);
        expect(receive(), 4).await?;

        let mut dropped = receive();
        assert!(poll!(&mut dropped).is_pending());
        drop(dropped);
        let next = receive();
        send(6).await?;
        expect(next, 6).await?;

        // A forgotten receive stays posted, with a buffer that is never freed.
        let mut forgotten = receive();
        assert!(poll!(&mut forgotten).is_pending());
        crate::harness::forget(forgotten);
        let next = receive();
        send(7).await?;
        send(8).await?;
        expect(next, 8).await?;
    }

    let pending: Vec<_> = tags_of(row)
        .map(|tag| post(&b, 8, filter_for(tag)))
        .collect();
    b.shutdown().await?;
    for receive in pending {
        assert!(receive.await?.is_none());
    }
    // The forgotten receives hold the domain.
    b.domain().shutdown().await;
    Ok(())
}
