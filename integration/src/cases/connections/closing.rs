//! How connections end: in good order, by a time limit, or with the peer's death.

use std::time::Instant;

use fabric_async::{Access, CompletionLevel, Connection, ErrorKind, ReceiveBuffers};
use futures::{StreamExt, TryStreamExt};

use super::support::*;
use crate::harness::{Child, Link, NEVER, Outcome, Row, cases, connected, roles};

cases! {
    connected => [
        shutdown_delivers_everything_to_a_slow_reader,
        drop_delivers_everything_to_a_slow_reader,
        domain_shutdown_delivers_everything_to_a_slow_reader,
        a_server_may_send_and_close_straight_after_accepting,
        shutdown_delivers_though_its_own_side_has_unread_messages,
        both_sides_may_close_at_once_with_unread_messages,
        shutdown_times_out_on_a_stalled_reader,
        a_process_that_sends_and_exits_at_once_delivers,
        an_empty_message_is_not_the_end_of_the_stream,
        shutdown_ends_pending_receives_and_refuses_sends,
        a_clone_keeps_the_connection_open,
        a_killed_peer_ends_the_stream_and_fails_later_sends,
        a_killed_peer_fails_the_sends_in_flight,
    ],
    |row| connected(row) && row.provider == "tcp" => [
        a_flush_that_timed_out_does_not_stand_in_for_that_of_a_shutdown,
        a_shutdown_does_not_wait_on_a_link_that_is_known_to_be_broken,
    ],
}

roles![send_and_exit, greet_and_linger];

/// Few enough to be delivered within the second that an exiting process waits.
const LAST_WORDS: usize = 200;

/// Sends faster than the reader takes, and then has `close` end the link.
async fn flood_and_close(row: Row, close: impl AsyncFnOnce(Connection) -> Outcome) -> Outcome {
    let (a, b) = pair(row).await?;
    let count = row.repeats(30_000);
    let writing = async {
        send_numbered(&a, count).await?;
        close(a).await
    };
    let reading = async {
        let mut seen = 0;
        loop {
            if seen % count.div_ceil(10) == 0 {
                tokio::time::sleep(BRIEF / 5).await;
            }
            let Some(message) = b.recv().await? else {
                assert_eq!(seen, count);
                return Ok(());
            };
            assert_eq!(*message, numbered(seen));
            seen += 1;
        }
    };
    tokio::try_join!(writing, reading).map(drop)
}

async fn shutdown_delivers_everything_to_a_slow_reader(row: Row) -> Outcome {
    flood_and_close(row, async |writer| Ok(writer.shutdown().await?)).await
}

async fn drop_delivers_everything_to_a_slow_reader(row: Row) -> Outcome {
    flood_and_close(row, async |_last_handle| Ok(())).await
}

async fn domain_shutdown_delivers_everything_to_a_slow_reader(row: Row) -> Outcome {
    flood_and_close(row, async |writer| {
        writer.domain().shutdown().await;
        Ok(())
    })
    .await
}

async fn a_server_may_send_and_close_straight_after_accepting(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for count in [0, 1, 100].repeat(row.repeats(10)) {
        let serving = async { send_numbered(&listener.accept().await?.0, count).await };
        let reading = async {
            let connection = client.connect(listener.local_addr()).await?;
            expect_numbered(&connection, count).await?;
            expect_end(&connection).await
        };
        tokio::try_join!(serving, reading)?;
    }
    Ok(())
}

/// More than a reader's backlog, so that some are stuck in the provider; a socket that is closed with
/// unread bytes resets the link. Returns once they are all on their way.
fn send_unread(from: &Connection) -> Vec<impl Future + use<>> {
    (0..500)
        .map(|number| from.send(numbered(number)).start())
        .collect()
}

async fn shutdown_delivers_though_its_own_side_has_unread_messages(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let _unread = send_unread(&b);
    let count = row.repeats(5_000);
    let writing = async {
        send_numbered(&a, count).await?;
        Ok(a.shutdown().await?)
    };
    tokio::try_join!(writing, expect_numbered(&b, count)).map(drop)
}

async fn both_sides_may_close_at_once_with_unread_messages(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let _unread = (send_unread(&a), send_unread(&b));
    let closed = tokio::join!(a.shutdown(), b.shutdown());
    for (end, closed) in [(a, closed.0), (b, closed.1)] {
        // The slower side may find that its last sends came too late, but neither waits for the other.
        if closed.is_err() {
            assert_fails(closed, ErrorKind::ConnectionLost, &[]);
        }
        let mut number = 0;
        while let Ok(Some(message)) = end.recv().await {
            assert_eq!(*message, numbered(number));
            number += 1;
        }
    }
    Ok(())
}

async fn shutdown_times_out_on_a_stalled_reader(row: Row) -> Outcome {
    let link = Stalled::new(row, Some(BRIEF)).await?;
    link.fill_window();
    let queued = link.writer.send("queued").start();
    let start = Instant::now();
    let closed = link.writer.shutdown().await;
    assert!(start.elapsed() >= BRIEF);
    let call = call_on("shutdown", row);
    assert_fails(closed, ErrorKind::TimedOut, &[&call, &"within 50ms"]);
    assert_fails(queued.await, ErrorKind::TimedOut, &[]);
    Ok(())
}

async fn a_flush_that_timed_out_does_not_stand_in_for_that_of_a_shutdown(row: Row) -> Outcome {
    let link = Stalled::new(row, Some(BRIEF)).await?;
    link.writer.send("unread").await?;
    let flush = link.writer.peer().flush().expect("tcp has one");
    assert_fails(flush.await, ErrorKind::TimedOut, &[]);
    assert_fails(link.writer.shutdown().await, ErrorKind::TimedOut, &[]);
    Ok(())
}

/// The answer to the read is behind a message that has no receive, and so is the news of the peer's end.
async fn a_shutdown_does_not_wait_on_a_link_that_is_known_to_be_broken(row: Row) -> Outcome {
    let (mut patient, mut hasty) = (Link::on(row.domain()?), Link::on(row.domain()?));
    (patient.timeout, hasty.timeout) = (NEVER, BRIEF);
    patient.receives = ReceiveBuffers::caller_posted();
    let (a, b) = row.join(&patient, &hasty).await?;
    let region = b.register(8, Access::READ).await?;
    b.peer.send("unread").await?;
    let read = a.peer.read(vec![0; 8], region.remote()).start();
    _ = b.shutdown().await;
    while a.peer.send(vec![0; 8 << 10]).await.is_ok() {}
    assert_fails(a.shutdown().await, ErrorKind::ConnectionLost, &[]);
    assert!(read.await.is_err());
    Ok(())
}

/// Starts a role that connects to us.
async fn visitor(row: Row, role: &str) -> anyhow::Result<(Child, Connection)> {
    let listener = Link::on(row.domain()?).listen(row).await?;
    let mut child = Child::start(row, role)?;
    child.write_line(listener.local_addr()).await?;
    Ok((child, listener.accept().await?.0))
}

async fn visit(row: Row) -> anyhow::Result<Connection> {
    Ok(Link::on(row.domain()?)
        .connect(Child::hear().await?)
        .await?)
}

async fn send_and_exit(row: Row) -> Outcome {
    send_numbered(&visit(row).await?, row.repeats(LAST_WORDS)).await
}

async fn greet_and_linger(row: Row) -> Outcome {
    let connection = visit(row).await?;
    send_numbered(&connection, 1).await?;
    std::future::pending().await
}

async fn a_process_that_sends_and_exits_at_once_delivers(row: Row) -> Outcome {
    let (child, connection) = visitor(row, "send_and_exit").await?;
    child.finish().await?;
    expect_numbered(&connection, row.repeats(LAST_WORDS)).await?;
    expect_end(&connection).await
}

async fn an_empty_message_is_not_the_end_of_the_stream(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    for message in ["", "x", ""] {
        a.send(message).await?;
    }
    a.shutdown().await?;
    let messages: Vec<_> = b.messages().map_ok(Vec::from).try_collect().await?;
    assert_eq!(messages, [&b""[..], b"x", b""]);
    expect_end(&b).await?;
    b.shutdown().await?;
    expect_end(&b).await
}

async fn shutdown_ends_pending_receives_and_refuses_sends(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    exchange(&a, &b).await?;
    let closing = async { Ok(a.shutdown().await?) };
    tokio::try_join!(expect_end(&a), expect_end(&b), closing)?;
    a.shutdown().await?;

    let call = call_on("send", row);
    let (own, peers) = (a.send("late").await, b.send("late").await);
    assert_fails(own, ErrorKind::Closed, &[&call, &"shut down on this side"]);
    assert_fails(peers, ErrorKind::ConnectionLost, &[&call, &"peer closed"]);
    assert_fails(a.ready().await, ErrorKind::Closed, &[]);
    Ok(())
}

async fn a_clone_keeps_the_connection_open(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let clone = a.clone();
    drop(a);
    exchange(&clone, &b).await?;
    drop(clone);
    expect_end(&b).await
}

async fn a_killed_peer_ends_the_stream_and_fails_later_sends(row: Row) -> Outcome {
    let (child, connection) = visitor(row, "greet_and_linger").await?;
    expect_numbered(&connection, 1).await?;
    tokio::try_join!(expect_end(&connection), child.kill())?;
    let (sent, call) = (connection.send("late").await, call_on("send", row));
    assert_fails(sent, ErrorKind::ConnectionLost, &[&call, &"died"]);
    Ok(())
}

async fn a_killed_peer_fails_the_sends_in_flight(row: Row) -> Outcome {
    let (child, connection) = visitor(row, "greet_and_linger").await?;
    expect_numbered(&connection, 1).await?;
    child.freeze()?;
    // Hardware delivers to a frozen process while it has receives, and the rest overflow the window.
    let send = |_| {
        connection
            .send(vec![7; 1000])
            .completion(CompletionLevel::Delivered)
    };
    let sends: Vec<_> = (0..400).map(send).map(|send| send.start()).collect();
    child.kill().await?;

    let results = futures::future::join_all(sends).await;
    for result in results.into_iter().skip(16) {
        let error = result.expect_err("nobody received it");
        let (failure, call) = (error.error().clone(), call_on("send", row));
        assert_fails(
            Err::<(), _>(failure),
            ErrorKind::ConnectionLost,
            &[&call, &"died"],
        );
        assert_eq!(error.into_buffer(), Some(vec![7; 1000]));
    }
    // This time the stream did not end well, and says so once.
    let rest: Vec<_> = connection.messages().collect().await;
    let [failure] = <[_; 1]>::try_from(rest).expect("one item");
    assert_fails(failure, ErrorKind::ConnectionLost, &[&call_on("recv", row)]);
    assert_fails(connection.shutdown().await, ErrorKind::ConnectionLost, &[]);
    Ok(())
}
