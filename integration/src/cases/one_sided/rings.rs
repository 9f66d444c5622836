//! Rings, on one domain and striped over several.

use std::cell::Cell;
use std::pin::pin;

use anyhow::ensure;
use fabric_async::ErrorKind::{Closed, ConnectionLost, MessageTooLarge};
use fabric_async::job::{Ring, RingReceiver, RingSender};

use super::{assert_fails, attempt, ring, round_trips, rxm_and_shm, two_ranks};
use crate::cases::pattern;
use crate::harness::{Outcome, Row, cases, grouped};

cases! {
    grouped => [
        messages_of_any_length_come_in_order,
        a_full_ring_holds_the_sender_back,
        stripes_arrive_as_one_message,
        cancelled_calls_lose_nothing,
        each_end_learns_how_the_other_went,
    ],
    rxm_and_shm => [a_receiver_that_never_has_to_wait_still_yields],
}

/// Sends a message of each length from another task, and checks what comes.
async fn stream(mut sender: RingSender, receiver: &mut RingReceiver, lens: Vec<usize>) -> Outcome {
    let to_send = lens.clone();
    let sending = tokio::spawn(async move {
        for (seed, len) in to_send.into_iter().enumerate() {
            sender.send(&pattern(seed, len)).await?;
        }
        sender.close().await
    });
    for (seed, len) in lens.into_iter().enumerate() {
        let message = receiver.recv().await?;
        ensure!(
            message == Some(&pattern(seed, len)[..]),
            "message {seed} of {len} bytes"
        );
    }
    assert_eq!(receiver.recv().await?, None);
    assert_eq!(receiver.recv().await?, None);
    Ok(sending.await??)
}

async fn messages_of_any_length_come_in_order(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    for (slots, size, count) in [
        (1, 0, 40),
        (1, 100, 60),
        (3, 200_000, 40),
        (13, 5000, 400),
        (4096, 9, 9000),
    ] {
        let (sender, mut receiver) = ring(&ranks, |ring| ring.slots(slots).slot_size(size)).await?;
        let lens = (0..row.repeats(count)).map(|number| number * 7919 % (size + 1));
        stream(sender, &mut receiver, lens.chain([size]).collect()).await?;
    }
    Ok(())
}

async fn a_full_ring_holds_the_sender_back(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let (mut sender, mut receiver) = ring(&ranks, |ring| ring.slots(8).slot_size(1)).await?;
    assert_fails(sender.send(b"ab").await, MessageTooLarge, "slot size of 1");
    for number in 0..8 {
        sender.send(&[number]).await?;
    }
    // Two slots make a credit, and the second is still being read.
    receiver.recv().await?;
    let held = receiver.recv().await?;
    round_trips(&ranks).await?;
    assert!(
        attempt(sender.send_with(1, |_| panic!("there is no room")))
            .await
            .is_none()
    );
    round_trips(&ranks).await?;
    assert_eq!(held, Some(&[1][..]));
    for number in 2..10 {
        assert_eq!(receiver.recv().await?, Some(&[number][..]));
        sender.send(&[number + 6]).await?;
    }
    Ok(())
}

async fn a_receiver_that_never_has_to_wait_still_yields(row: Row) -> Outcome {
    const COUNT: usize = 1024;
    let ranks = two_ranks(row).await?;
    let (mut sender, mut receiver) = ring(&ranks, |ring| ring.slots(COUNT).slot_size(8)).await?;
    for number in 0..COUNT {
        sender.send(&number.to_le_bytes()).await?;
    }
    round_trips(&ranks).await?;
    let received = Cell::new(0_usize);
    let mut receive = async |count| {
        for _ in 0..count {
            ensure!(receiver.recv().await? == Some(&received.get().to_le_bytes()[..]));
            received.set(received.get() + 1);
        }
        Ok(())
    };
    assert!(futures::poll!(pin!(receive(COUNT))).is_pending());
    // The same on an executor that has no budget.
    let unconstrained = tokio::task::coop::unconstrained(receive(COUNT - received.get()));
    assert!(futures::poll!(pin!(unconstrained)).is_pending());
    receive(COUNT - received.get()).await
}

async fn stripes_arrive_as_one_message(row: Row) -> Outcome {
    // More than verbs and efa take in one operation, even when it is halved.
    let size = if row.repeats(20) == 1 {
        1 << 20
    } else {
        17 << 20
    };
    let ranks = two_ranks(row).await?;
    let others = [row.domain()?, row.domain()?];
    let [a, b] = [0, 1].map(|rank| {
        let ring = Ring::builder(&ranks[rank], 0).slots(2).slot_size(size);
        ring.domains([ranks[rank].domain(), &others[rank]])
    });
    let (sender, mut receiver) = tokio::try_join!(a.send_to(1), b.recv_from(0))?;
    let lens = vec![size, 0, 131_072, 131_071, 300_001, 5, size - 1, 131_073];
    stream(sender, &mut receiver, lens).await?;

    // Only a large message needs the second domain, and half of one is never lent.
    let (mut sender, mut receiver) = tokio::try_join!(a.send_to(1), b.recv_from(0))?;
    others[0].shutdown().await;
    sender.send(b"small").await?;
    sender.send(&pattern(0, 131_072)).await?;
    assert_eq!(receiver.recv().await?, Some(&b"small"[..]));
    assert!(attempt(receiver.recv()).await.is_none());
    // The next one may get its credit first, but the one after can never have one.
    let both = async {
        sender.send(b"").await?;
        sender.send(b"").await
    };
    assert_fails(both.await, Closed, "shut down");
    drop(sender);
    assert_fails(receiver.recv().await, ConnectionLost, "rank 0 has failed");
    Ok(())
}

async fn cancelled_calls_lose_nothing(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let (mut sender, mut receiver) = ring(&ranks, |ring| ring.slots(4)).await?;
    let message = |number: usize| pattern(number, number * 4999 % 65_536);
    let (mut sent, mut received) = (0, 0);
    while received < 8 + row.repeats(100) {
        while attempt(sender.send(&message(sent)))
            .await
            .transpose()?
            .is_some()
        {
            sent += 1;
        }
        if let Some(came) = attempt(receiver.recv()).await.transpose()? {
            assert!(came == Some(&message(received)[..]));
            received += 1;
        }
        assert!(sent <= received + 4);
    }
    Ok(())
}

async fn each_end_learns_how_the_other_went(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let (mut sender, mut receiver) = ring(&ranks, |ring| ring).await?;
    sender.send(&pattern(0, 65_536)).await?;
    drop(sender);
    assert!(receiver.recv().await? == Some(&pattern(0, 65_536)[..]));
    assert_eq!(receiver.recv().await?, None);

    let (sender, mut receiver) = ring(&ranks, |ring| ring).await?;
    let panicked = std::thread::spawn(move || {
        let _sender = sender;
        std::panic::resume_unwind(Box::new("without a message"));
    });
    assert!(panicked.join().is_err());
    assert_fails(
        receiver.recv().await,
        ConnectionLost,
        "rank 0 has failed at its end of ring 0",
    );

    let (mut sender, receiver) = ring(&ranks, |ring| ring).await?;
    drop(receiver);
    while sender.send(b"anyone?").await.is_ok() {}
    assert_fails(sender.send(b"").await, ConnectionLost, "rank 1 has dropped");
    round_trips(&ranks).await
}
