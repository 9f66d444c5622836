//! What a protocol of one's own is built from: handlers, and ways to make progress without a future.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use fabric_async::{CompletionLevel, Dispatcher, ErrorKind, Message, ReceiveBuffers, Result};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{KIB, assert_fails, assert_same, number_of, numbered, pair_into};
use crate::cases::connections::support::{block_thread_of, eventually};
use crate::harness::{End, Outcome, Row, cases, reliable, tcp};

cases! {
    reliable => [a_handler_gets_each_message_in_order_and_then_the_end, unordered_receives_lose_nothing],
    |row| tcp(row) || ["local", "shm"].contains(&row.provider) => [
        a_handler_that_is_dropped_leaves_the_rest_to_others,
        rousing_or_assisting_finds_a_message_without_the_domains_thread,
        try_finish_gives_a_result_once_somebody_has_found_it,
    ],
}

type Items = UnboundedReceiver<Option<Result<Message>>>;

/// A handler that passes its items on, and checks that its calls never overlap.
fn dispatch(end: &End) -> (Dispatcher, Items) {
    let ((sender, items), is_inside) = (unbounded_channel(), AtomicBool::new(false));
    let dispatcher = end.messages().dispatch(move |item| {
        assert!(!is_inside.swap(true, Ordering::SeqCst));
        let _ = sender.send(item);
        is_inside.store(false, Ordering::SeqCst);
    });
    (dispatcher, items)
}

async fn next(items: &mut Items) -> Result<Option<Message>> {
    items
        .recv()
        .await
        .expect("the handler is in place")
        .transpose()
}

fn mixed(number: usize) -> Vec<u8> {
    numbered(number, [8, 60 * KIB, 500][number % 3])
}

async fn a_handler_gets_each_message_in_order_and_then_the_end(row: Row) -> Outcome {
    let ((a, b), count) = (row.pair().await?, row.repeats(200));
    // One is there before the handler.
    a.peer
        .send(mixed(0))
        .completion(CompletionLevel::Delivered)
        .await?;
    let (_dispatcher, mut items) = dispatch(&b);
    for number in 1..count {
        a.peer.send(mixed(number)).await?;
    }
    for number in 0..count {
        assert_same(
            &next(&mut items).await?.expect("it is open"),
            &mixed(number),
        );
    }
    b.shutdown().await?;
    assert!(next(&mut items).await?.is_none());
    Ok(())
}

async fn unordered_receives_lose_nothing(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::pooled(64 * KIB, 16).unordered()).await?;
    let (count, mut seen) = (row.repeats(200), Vec::new());
    let _sends = Vec::from_iter((0..count).map(|number| a.peer.send(mixed(number)).start()));
    for _ in 0..count {
        let message = b.message().await?;
        assert_same(&message, &mixed(number_of(&message)));
        seen.push(number_of(&message));
    }
    // The imitation of cxi completes receives out of order, which must now show.
    assert!(row.provider != "cxi" || !seen.is_sorted());
    seen.sort();
    assert_eq!(seen, Vec::from_iter(0..count));
    Ok(())
}

async fn a_handler_that_is_dropped_leaves_the_rest_to_others(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let (dispatcher, mut items) = dispatch(&b);
    a.peer.send("first").await?;
    assert_eq!(next(&mut items).await?.as_deref(), Some(&b"first"[..]));
    drop(dispatcher);
    assert!(
        items.recv().await.is_none(),
        "the handler itself is dropped"
    );
    a.peer.send("second").await?;
    assert_eq!(*b.message().await?, *b"second");
    Ok(())
}

async fn rousing_or_assisting_finds_a_message_without_the_domains_thread(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    super::ping(&a, &b).await?;
    let has_come = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&has_come);
    let _dispatcher = b
        .messages()
        .dispatch(move |_| flag.store(true, Ordering::SeqCst));
    let take = || has_come.swap(false, Ordering::SeqCst);
    let _blocker = block_thread_of(b.domain()).await?;

    a.peer.send("roused").await?;
    assert!(!take());
    eventually(|| {
        b.domain().rouse();
        take()
    })
    .await;

    let mut assist = b.domain().assist();
    for spins in [true, false] {
        a.peer.send("assisted").await?;
        assert!(!take());
        let mut look = |cx: &mut std::task::Context<'_>| {
            assist.reset();
            Poll::Ready(if spins {
                assist.poll_spin(cx, take)
            } else {
                assist.poll_once(cx, take)
            })
        };
        while poll_fn(&mut look).await.is_pending() {
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}

async fn try_finish_gives_a_result_once_somebody_has_found_it(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    super::ping(&a, &b).await?;
    let blocker = block_thread_of(b.domain()).await?;
    let mut send = a.peer.send(mixed(1)).completion(CompletionLevel::Delivered);
    assert!(send.try_finish().is_none());
    drop(blocker);
    assert_same(&b.message().await?, &mixed(1));

    let mut outcome = None;
    eventually(|| {
        outcome = send.try_finish();
        outcome.is_some()
    })
    .await;
    assert_same(&outcome.expect("it is over")?, &mixed(1));
    assert_fails(
        send.try_finish().expect("it stays over"),
        ErrorKind::InvalidInput,
    );

    a.shutdown().await?;
    assert_fails(
        a.peer.send("late").try_finish().expect("it fails at once"),
        ErrorKind::Closed,
    );
    Ok(())
}
