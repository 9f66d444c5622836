//! Half-close, and what becomes of the bytes of a stream that is dropped.

use std::io;

use fabric_async::ErrorKind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::mock::{Kind, Mocks};
use super::support::*;
use crate::harness::{Outcome, Row, cases, reliable};

cases! {
    reliable => [a_stream_delivers_when_it_is_dropped],
    each_carrier => [
        a_shutdown_ends_one_direction,
        the_halves_end_separately,
        a_writer_that_waits_for_a_dropped_peer_gets_a_reset,
        a_client_that_was_never_accepted_gets_a_reset,
        a_dropped_stream_gives_up_at_its_linger_limit,
    ],
    shm => [shutting_a_domain_down_fails_its_streams],
}

/// The default window, all of which can be written before anything is read.
const WINDOW: usize = MIB;

async fn a_stream_delivers_when_it_is_dropped(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for len in [0, 10, WINDOW] {
        let (mut a, mut b) = connect_pair(&listener, &client).await?;
        a.write_all(&pattern(1, len)).await?;
        drop(a);
        assert_same(&read_to_end(&mut b).await?, &pattern(1, len));
    }
    Ok(())
}

async fn a_shutdown_ends_one_direction(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    a.write_all(b"request").await?;
    for _ in 0..2 {
        a.shutdown().await?;
    }
    assert_eq!(
        a.write(b"more").await.unwrap_err().kind(),
        io::ErrorKind::BrokenPipe
    );
    assert_eq!(read_to_end(&mut b).await?, b"request");
    assert_eq!(b.read(&mut [0]).await?, 0);

    pass(&mut b, &mut a, 3 * WINDOW).await?;
    b.shutdown().await?;
    assert_eq!(read_to_end(&mut a).await?, b"");
    Ok(())
}

async fn the_halves_end_separately(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let ((mut from_b, mut to_b), (mut from_a, mut to_a)) = (a.into_split(), b.into_split());
    to_b.write_all(b"last").await?;
    drop(to_b);
    assert_eq!(read_to_end(&mut from_a).await?, b"last");
    drop(from_a);
    pass(&mut to_a, &mut from_b, 3 * WINDOW).await?;
    drop(to_a);
    assert_eq!(read_to_end(&mut from_b).await?, b"");
    Ok(())
}

async fn a_writer_that_waits_for_a_dropped_peer_gets_a_reset(row: Row) -> Outcome {
    let (mut a, b) = pair(row).await?;
    let more_than_fits = pattern(1, 3 * WINDOW);
    let (written, ()) = tokio::join!(a.write_all(&more_than_fits), async { drop(b) });
    let (kind, reason) = (ErrorKind::ConnectionLost, "without reading all");
    assert_fails(written, kind, &[&reason]);
    assert_fails(read_to_end(&mut a).await, kind, &[&reason]);
    assert_fails(a.shutdown().await, kind, &[&reason]);
    Ok(())
}

async fn a_client_that_was_never_accepted_gets_a_reset(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let mut waiting = client.connect(listener.local_addr()?).await?;
    drop(listener);
    assert_fails(waiting.read(&mut [0]).await, ErrorKind::ConnectionLost, &[]);
    Ok(())
}

async fn a_dropped_stream_gives_up_at_its_linger_limit(row: Row) -> Outcome {
    let listener = server(row)?.linger(BRIEF).bind(row.any_port()).await?;
    let (mut mock, mut stream) = Mocks::new(row).await?.join(&listener).await?;
    stream.write_all(b"never acknowledged").await?;
    drop(stream);
    assert_eq!(mock.next(Kind::Data).await?.payload, b"never acknowledged");
    mock.next(Kind::Close).await?;
    mock.expect_reset("did not take what was written within 50ms")
        .await
}

async fn shutting_a_domain_down_fails_its_streams(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    a.link().peer()?.domain().shutdown().await;
    assert_fails(a.read(&mut [0]).await, ErrorKind::Closed, &[]);
    assert_fails(b.read(&mut [0]).await, ErrorKind::ConnectionLost, &[]);
    Ok(())
}
