//! Half-close, and what becomes of the bytes of a stream that is dropped.

use std::io;

use fabric_async::ErrorKind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::mock::{Kind, Mocks};
use super::support::*;
use crate::harness::{Child, Outcome, Row, cases, reliable, roles};

cases! {
    reliable => [a_stream_delivers_when_it_is_dropped, a_process_may_end_after_a_drop_or_a_shutdown],
    each_carrier => [
        a_shutdown_ends_one_direction,
        the_halves_end_separately,
        writing_to_a_dropped_peer_is_a_broken_pipe,
        a_dropped_stream_gives_up_at_its_linger_limit,
    ],
    shm => [shutting_a_domain_down_fails_its_streams],
}

roles![write_and_end];

/// The default window, all of which can be written before anything is read.
const WINDOW: usize = MIB;

async fn a_stream_delivers_when_it_is_dropped(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for len in [0, 10, WINDOW] {
        let (mut a, mut b) = meet(&listener, &client).await?;
        // What it leaves unread would reset a TCP connection.
        b.write_all(b"never read").await?;
        a.write_all(&pattern(1, len)).await?;
        drop(a);
        assert_same(&read_to_end(&mut b).await?, &pattern(1, len));
    }
    Ok(())
}

/// Shuts one stream down and drops another. Only tcp and shm show an ending process that its last sends
/// have arrived, so elsewhere both are shut down, as the book advises.
async fn write_and_end(row: Row) -> Outcome {
    let (client, address) = (client(row)?, Child::hear().await?);
    let proves_delivery = row.provider.starts_with("tcp") || shm(&row);
    for shuts_down in [true, !proves_delivery] {
        let mut stream = client.connect(&address).await?;
        stream.write_all(&pattern(1, WINDOW)).await?;
        if shuts_down {
            stream.shutdown().await?;
        }
    }
    Ok(())
}

async fn a_process_may_end_after_a_drop_or_a_shutdown(row: Row) -> Outcome {
    let mut child = Child::start(row, "write_and_end")?;
    let listener = server(row)?.bind(row.any_port()).await?;
    child.write_line(listener.local_addr()?).await?;
    child.finish().await?;
    for _ in 0..2 {
        let (mut stream, _) = listener.accept().await?;
        assert_same(&read_to_end(&mut stream).await?, &pattern(1, WINDOW));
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

async fn writing_to_a_dropped_peer_is_a_broken_pipe(row: Row) -> Outcome {
    let (mut a, b) = pair(row).await?;
    let more_than_fits = pattern(1, 3 * WINDOW);
    let (written, ()) = tokio::join!(a.write_all(&more_than_fits), async { drop(b) });
    assert_eq!(written.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    assert_eq!(read_to_end(&mut a).await?, b"");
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
