//! What a stream and a listener have in common with Tokio's, beyond reading and writing.

use std::future::poll_fn;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use fabric_async::ErrorKind;
use fabric_async::net::{FabricListener, FabricStream};
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};

use super::support::*;
use crate::harness::{Outcome, Row, cases, reliable};

cases! {
    reliable => [readiness_alone_moves_many_windows],
    each_carrier => [
        each_way_to_try_and_to_peek_takes_its_share,
        peeks_come_to_show_all_that_has_arrived,
        a_flush_leaves_a_waiting_write_its_waker,
        tries_alone_move_many_small_writes,
        every_task_that_awaits_readiness_is_woken,
        halves_are_reunited_only_with_their_own,
        sockets_that_are_given_become_listeners_and_streams,
    ],
    socket => [a_plain_client_has_readiness_too, peeks_show_all_of_a_plain_clients_bytes, a_slice_of_addresses_is_tried_in_turn],
}

fn would_block<T>(result: &io::Result<T>) -> bool {
    matches!(result, Err(error) if error.kind() == io::ErrorKind::WouldBlock)
}

/// With `is_polled`, it waits through the `poll_` methods.
async fn pass_by_readiness(from: &FabricStream, to: &FabricStream, is_polled: bool) -> Outcome {
    let sent = pattern(3, 3 * MIB);
    let writing = async {
        let mut rest = &sent[..];
        while !rest.is_empty() {
            match is_polled {
                true => poll_fn(|cx| from.poll_write_ready(cx)).await?,
                false => from.writable().await?,
            }
            match from.try_write(&rest[..rest.len().min(20_000)]) {
                blocked if would_block(&blocked) => {}
                written => rest = &rest[written?..],
            }
        }
        io::Result::Ok(())
    };
    let reading = async {
        let mut got = Vec::new();
        while got.len() < sent.len() {
            match is_polled {
                true => poll_fn(|cx| to.poll_read_ready(cx)).await?,
                false => to.readable().await?,
            }
            match to.try_read_buf(&mut got) {
                blocked if would_block(&blocked) => {}
                read => assert_ne!(read?, 0),
            }
        }
        Ok(got)
    };
    assert_same(&tokio::try_join!(writing, reading)?.1, &sent);
    Ok(())
}

async fn readiness_alone_moves_many_windows(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    tokio::try_join!(
        pass_by_readiness(&a, &b, false),
        pass_by_readiness(&b, &a, true)
    )
    .map(drop)
}

async fn each_way_to_try_and_to_peek_takes_its_share(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    assert!(would_block(&b.try_read(&mut [0])));
    let ready = b.ready(Interest::READABLE | Interest::WRITABLE).await?;
    assert!(ready.is_writable() && !ready.is_readable());

    assert_eq!(
        a.try_write_vectored(&[b"abc", b"def"].map(|part| IoSlice::new(part)))?,
        6
    );
    let (mut one, mut two) = ([0; 1], [0; 2]);
    assert_eq!((b.peek(&mut two).await?, &two), (2, b"ab"));
    let mut peeked = ReadBuf::new(&mut one);
    assert_eq!(poll_fn(|cx| b.poll_peek(cx, &mut peeked)).await?, 1);
    assert_eq!(peeked.filled(), b"a");
    assert_eq!(
        b.try_read_vectored(&mut [IoSliceMut::new(&mut two), IoSliceMut::new(&mut one)])?,
        3
    );
    assert_eq!((&two, &one), (b"ab", b"c"));
    b.readable().await?;
    assert_eq!(b.read_u8().await?, b'd');
    assert_eq!((b.try_read(&mut two)?, &two), (2, b"ef"));

    a.shutdown().await?;
    assert!(b.ready(Interest::READABLE).await?.is_read_closed());
    assert_eq!((b.try_read(&mut one)?, b.peek(&mut one).await?), (0, 0));
    assert!(a.ready(Interest::WRITABLE).await?.is_write_closed());
    assert_eq!(
        a.try_write(b"x").unwrap_err().kind(),
        io::ErrorKind::BrokenPipe
    );
    b.reset("enough");
    assert!(a.ready(Interest::ERROR).await?.is_error());
    assert_fails(
        a.try_read(&mut one),
        ErrorKind::ConnectionLost,
        &[&"enough"],
    );
    Ok(())
}

/// Each part is written after the peeks have seen those before it, as a header that comes in pieces is.
async fn peek_part_by_part(
    mut from: impl AsyncWrite + Unpin,
    mut to: FabricStream,
    mut sent: Vec<u8>,
) -> Outcome {
    for (part, len) in [2, 1, 70 * KIB, 3].into_iter().enumerate() {
        let start = sent.len();
        sent.extend(pattern(part, len));
        from.write_all(&sent[start..]).await?;
        let (mut seen, mut count) = (vec![0; sent.len() + 1], 0);
        while count < sent.len() {
            count = match part % 2 {
                0 => to.peek(&mut seen).await?,
                _ => poll_fn(|cx| to.poll_peek(cx, &mut ReadBuf::new(&mut seen))).await?,
            };
        }
        assert_same(&seen[..count], &sent);
    }
    from.shutdown().await?;
    assert_same(&read_to_end(&mut to).await?, &sent);
    Ok(())
}

async fn peeks_come_to_show_all_that_has_arrived(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    peek_part_by_part(a, b, Vec::new()).await
}

async fn peeks_show_all_of_a_plain_clients_bytes(row: Row) -> Outcome {
    let listener = server(row)?.plain_tcp(AMPLE).bind(row.any_port()).await?;
    let mut a = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
    // The listener takes these from the socket, so they come before the bytes that are still there.
    a.write_all(b"\x8ahi").await?;
    peek_part_by_part(a, listener.accept().await?.0, b"\x8ahi".to_vec()).await
}

/// The writer flushes whenever it cannot write more, and then relies on the write to wake it.
async fn a_flush_leaves_a_waiting_write_its_waker(row: Row) -> Outcome {
    let ((mut a, mut b), sent) = (pair(row).await?, pattern(5, 8 * MIB));
    let (bytes, mut written) = (sent.clone(), 0);
    let writing = tokio::spawn(poll_fn(move |cx| {
        while written < bytes.len() {
            match Pin::new(&mut a).poll_write(cx, &bytes[written..])? {
                Poll::Ready(count) => written += count,
                Poll::Pending => {
                    _ = Pin::new(&mut a).poll_flush(cx)?;
                    return Poll::Pending;
                }
            }
        }
        Pin::new(&mut a).poll_shutdown(cx)
    }));
    assert_same(&read_to_end(&mut b).await?, &sent);
    Ok(writing.await??)
}

/// The writer never awaits readiness, so its tries must collect the sends that have finished.
async fn tries_alone_move_many_small_writes(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let ((a, mut b), sent) = (connect_pair(&listener, &client).await?, pattern(6, MIB));
    a.set_nodelay(true)?;
    let writing = async {
        for mut rest in sent.chunks(300) {
            while !rest.is_empty() {
                match a.try_write(rest) {
                    blocked if would_block(&blocked) => tokio::task::yield_now().await,
                    written => rest = &rest[written?..],
                }
            }
        }
        Ok(())
    };
    let mut got = vec![0; sent.len()];
    tokio::try_join!(writing, b.read_exact(&mut got))?;
    assert_same(&got, &sent);
    Ok(())
}

async fn every_task_that_awaits_readiness_is_woken(row: Row) -> Outcome {
    let (mut a, b) = pair(row).await?;
    let (b, mut tasks) = (Arc::new(b), Vec::new());
    for _ in 0..4 {
        let b = Arc::clone(&b);
        let mut peeking = Box::pin(async move { b.peek(&mut [0; 8]).await });
        assert!(futures::poll!(&mut peeking).is_pending());
        tasks.push(tokio::spawn(peeking));
    }
    a.write_all(b"x").await?;
    for peeked in try_join_all(tasks).await? {
        assert_eq!(peeked?, 1);
    }
    Ok(())
}

async fn halves_are_reunited_only_with_their_own(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let ((a_reader, a_writer), (b_reader, b_writer)) = (a.into_split(), b.into_split());
    let error = a_reader.reunite(b_writer).unwrap_err();
    let (mut a, mut b) = (error.0.reunite(a_writer)?, error.1.reunite(b_reader)?);
    exchange(&mut a, &mut b).await?;
    // A whole stream that is dropped with bytes unread resets, where a half would end its direction first.
    a.write_all(b"unread").await?;
    b.readable().await?;
    drop(b);
    assert_fails(
        a.read_u8().await,
        ErrorKind::ConnectionLost,
        &[&"without reading"],
    );
    Ok(())
}

/// The second listener shows that the first left the socket listening, as socket activation needs.
async fn sockets_that_are_given_become_listeners_and_streams(row: Row) -> Outcome {
    let socket = std::net::TcpListener::bind(row.any_port())?;
    for _ in 0..2 {
        let listener = server(row)?.listen_on(socket.try_clone()?)?;
        let connected = std::net::TcpStream::connect(socket.local_addr()?)?;
        let (client, accepting) = (client(row)?, poll_fn(|cx| listener.poll_accept(cx)));
        let ((mut b, caller), mut a) = tokio::try_join!(accepting, client.connect_over(connected))?;
        assert_on(row, &a);
        assert_eq!(caller, a.local_addr()?);
        exchange(&mut a, &mut b).await?;
    }
    let not_listening =
        std::os::fd::OwnedFd::from(std::net::TcpStream::connect(socket.local_addr()?)?);
    assert_fails(
        FabricListener::from_std(not_listening.into()),
        ErrorKind::InvalidInput,
        &[&"not listening"],
    );
    let missing = FabricListener::builder().provider("nonesuch");
    let error = missing.listen_on(socket).unwrap_err();
    let expected = missing.bind(row.any_port()).await.unwrap_err();
    assert_eq!(error.kind(), expected.kind(), "{error}");
    Ok(())
}

async fn a_plain_client_has_readiness_too(row: Row) -> Outcome {
    let listener = server(row)?.plain_tcp(AMPLE).bind(row.any_port()).await?;
    let mut a = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
    // The first byte is the magic number's, so the listener takes these from the socket.
    a.write_all(b"\x8ahi").await?;
    let (b, mut got) = (listener.accept().await?.0, Vec::new());
    b.writable().await?;
    assert_eq!((b.try_write(b"!")?, a.read_u8().await?), (1, b'!'));
    a.write_all(b" there").await?;
    a.shutdown().await?;
    loop {
        b.readable().await?;
        match b.try_read_buf(&mut got) {
            Ok(0) => break,
            read => assert!(would_block(&read) || read.is_ok()),
        }
    }
    assert_eq!(got, b"\x8ahi there");
    Ok(())
}

async fn a_slice_of_addresses_is_tried_in_turn(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let addresses: [SocketAddr; 2] = [(row.ip(), 1).into(), listener.local_addr()?];
    assert_eq!(
        client.connect(&addresses[..]).await?.peer_addr()?,
        addresses[1]
    );
    assert_fails(
        client.connect(&addresses[..0]).await,
        ErrorKind::InvalidInput,
        &[],
    );
    Ok(())
}
