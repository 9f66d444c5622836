//! Every kind of future may be dropped or forgotten while it is pending.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use bytes::Bytes;
use fabric_async::{CompletionLevel, ConnectionBuilder, ErrorKind, Listener, Request};
use futures::StreamExt;

use super::super::pattern;
use super::support::*;
use crate::harness::{Outcome, Row, cases, connected};

cases! {
    connected => [
        connect_leaves_both_sides_working,
        accept_request_and_incoming_lose_no_client,
        recv_loses_no_message,
        recv_that_was_woken_passes_its_message_on,
        posted_send_keeps_its_buffer_and_goes_whole,
        queued_send_is_withdrawn_only_if_dropped,
        unpolled_send_does_nothing,
        ready_holds_nobody_up,
        shutdown_goes_on,
    ],
    // sockets misses a hang-up that comes while it is accepting.
    |row| connected(row) && row.provider != "sockets" => [
        a_dropped_connect_ends_what_the_listener_accepts,
    ],
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Dropped,
    Forgotten,
}

const FATES: [Fate; 2] = [Fate::Dropped, Fate::Forgotten];

impl Fate {
    #[track_caller]
    fn befall(self, future: impl Future) {
        let future = pending(future);
        if self == Self::Forgotten {
            crate::harness::forget(future);
        }
    }
}

/// Polls twice, since a first `Pending` could be a mere yield.
#[track_caller]
fn pending<F: Future>(future: F) -> Pin<Box<impl Future<Output = F::Output>>> {
    let mut future = Box::pin(tokio::task::unconstrained(future));
    for _ in 0..2 {
        let poll = future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll.is_pending(), "it is not pending");
    }
    future
}

/// Bytes, and a question: have they been released?
fn watched(bytes: &[u8]) -> (Bytes, impl Fn() -> bool + use<>) {
    let owner: Arc<[u8]> = bytes.into();
    let watcher = Arc::downgrade(&owner);
    (Bytes::from_owner(owner), move || {
        watcher.strong_count() == 0
    })
}

/// Gives the request of a client whose `connect` has met `fate`.
async fn orphaned_request(
    listener: &Listener,
    client: &ConnectionBuilder,
    fate: Fate,
) -> anyhow::Result<Request> {
    let (connecting, request) = unanswered(listener, client).await?;
    fate.befall(connecting);
    Ok(request)
}

async fn connect_leaves_both_sides_working(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for fate in FATES {
        let _orphan = orphaned_request(&listener, &client, fate).await?.accept();
        let (a, b) = connect_pair(&listener, &client).await?;
        exchange(&a, &b).await?;
    }
    Ok(())
}

async fn a_dropped_connect_ends_what_the_listener_accepts(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    match orphaned_request(&listener, &client, Fate::Dropped)
        .await?
        .accept()
    {
        Ok(orphan) => assert!(!matches!(orphan.recv().await, Ok(Some(_)))),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionLost, "{error}"),
    }
    Ok(())
}

async fn accept_request_and_incoming_lose_no_client(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for fate in FATES {
        fate.befall(listener.accept());
        fate.befall(listener.request());
        fate.befall(listener.clone().into_incoming().into_future());
        let (a, b) = connect_pair(&listener, &client).await?;
        exchange(&a, &b).await?;
    }
    listener.domain().shutdown().await;
    Ok(())
}

async fn recv_loses_no_message(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    for fate in FATES {
        fate.befall(b.recv());
        fate.befall(b.messages().into_future());
        // The abandoned future may have had the right to spin, which the domain's thread must take back.
        let reader = b.clone();
        let reading = (b.domain()).spawn(async move { expect_numbered(&reader, 100).await });
        send_numbered(&a, 100).await?;
        reading.await??;
    }
    b.domain().shutdown().await;
    Ok(())
}

async fn recv_that_was_woken_passes_its_message_on(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    for fate in FATES {
        let first = pending(b.recv());
        let reader = b.clone();
        let second = tokio::spawn(async move { expect_numbered(&reader, 1).await });
        send_numbered(&a, 1).await?;
        second.await??;
        fate.befall(first);
    }
    Ok(())
}

async fn posted_send_keeps_its_buffer_and_goes_whole(row: Row) -> Outcome {
    let message = pattern(1, 4 << 20);
    for fate in FATES {
        let mut link = Stalled::new(row, None).await?;
        let (bytes, is_released) = watched(&message);
        let send = link.writer.send(bytes);
        fate.befall(send.completion(CompletionLevel::Delivered));
        assert!(!is_released());

        link.expect(Some(&message)).await?;
        link.writer.domain().shutdown().await;
        match fate {
            Fate::Dropped => eventually(is_released).await,
            Fate::Forgotten => assert!(!is_released()),
        }
    }
    Ok(())
}

async fn queued_send_is_withdrawn_only_if_dropped(row: Row) -> Outcome {
    for fate in FATES {
        let mut link = Stalled::new(row, None).await?;
        let ahead = link.fill_window();
        let (bytes, is_released) = watched(b"queued");
        fate.befall(link.writer.send(bytes));
        fate.befall(link.writer.send_slice(b"copied"));
        let behind = link.writer.send("behind").start();
        if fate == Fate::Dropped {
            eventually(&is_released).await;
        }

        link.expect_numbered(ahead).await?;
        if fate == Fate::Forgotten {
            link.expect(Some(b"queued")).await?;
            link.expect(Some(b"copied")).await?;
            assert!(!is_released());
        }
        link.expect(Some(b"behind")).await?;
        behind.await?;
        link.writer.domain().shutdown().await;
    }
    Ok(())
}

async fn unpolled_send_does_nothing(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let (bytes, is_released) = watched(b"never");
    let unpolled = a.send(bytes);
    exchange(&a, &b).await?;
    drop(unpolled);
    assert!(is_released());
    exchange(&a, &b).await
}

async fn ready_holds_nobody_up(row: Row) -> Outcome {
    let mut link = Stalled::new(row, None).await?;
    let (writer, ahead) = (link.writer.clone(), link.fill_window());
    FATES.iter().for_each(|fate| fate.befall(writer.ready()));
    tokio::try_join!(
        async { Ok(writer.ready().await?) },
        link.expect_numbered(ahead)
    )?;
    writer.try_send("next")?;
    link.expect(Some(b"next")).await
}

async fn shutdown_goes_on(row: Row) -> Outcome {
    for fate in FATES {
        let mut link = Stalled::new(row, None).await?;
        let sent = link.fill_window();
        fate.befall(link.writer.shutdown());
        assert_fails(link.writer.send("late").await, ErrorKind::Closed, &[]);
        link.expect_numbered(sent).await?;
        link.expect(None).await?;
        link.writer.shutdown().await?;
    }
    Ok(())
}
