//! Junk, silence and other versions at the handshake, from clients and from servers.

use std::net::SocketAddr;

use fabric_async::ErrorKind;
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::mock::{PREAMBLE, WINDOW, expect_preamble, prefixed, step, terms};
use super::support::*;
use crate::harness::{Outcome, Row, cases, has_warned, tcp};

cases! {
    tcp => [
        a_bad_client_is_dropped_and_logged,
        a_client_of_another_version_is_told_ours,
        a_silent_client_is_dropped_at_the_limit,
        stalled_handshakes_delay_no_other_client,
        silent_clients_beyond_the_backlog_make_room,
        clients_beyond_the_backlog_wait_for_an_accept,
        a_bad_server_is_an_error_that_says_why,
    ],
}

const NEXT_VERSION: &[u8] = b"\x8aFABSTRM\x02\x00";

async fn say(address: SocketAddr, words: &[u8]) -> anyhow::Result<TcpStream> {
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(words).await?;
    Ok(socket)
}

/// Waits until the server has closed the socket, and has logged why.
async fn expect_dropped(mut socket: TcpStream, reason: &str) -> Outcome {
    let peer = format!("peer={}", socket.local_addr()?);
    // A close with our words unread is a reset.
    let _ = read_to_end(&mut socket).await;
    drop(socket);
    eventually(|| has_warned(&[&peer, &reason])).await;
    Ok(())
}

fn after_preamble(parts: &[&[u8]]) -> Vec<u8> {
    [PREAMBLE, &prefixed(parts)].concat()
}

async fn a_bad_client_is_dropped_and_logged(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for (words, reason) in [
        (
            b"GET / HTTP/1.1\r\n\r\n".to_vec(),
            "it began with \"GET / HT\"",
        ),
        (b"?".to_vec(), "does not speak the stream protocol"),
        ([PREAMBLE, &[0xff; 2]].concat(), "a frame of 65535 bytes"),
        (after_preamble(&[]), "cut short"),
        (after_preamble(&[&[99]]), "no handshake message 99"),
        (after_preamble(&[&[step::CONFIRM]]), "out of turn"),
        (
            after_preamble(&[&[step::HELLO, 200]]),
            "offers 200 providers",
        ),
        (
            after_preamble(&[&[step::HELLO, 1, 0xff, 0xff]]),
            "cut short",
        ),
        (
            after_preamble(&[&[step::HELLO, 0, 1], &terms(1, 0)]),
            "out of range",
        ),
        (after_preamble(&[&[step::HELLO, 0, 0]]), "nothing connects"),
    ] {
        expect_dropped(say(listener.local_addr()?, &words).await?, reason).await?;
    }
    assert!(listener.accept().now_or_never().is_none());
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    exchange(&mut a, &mut b).await
}

async fn a_client_of_another_version_is_told_ours(row: Row) -> Outcome {
    let (listener, _) = service(row).await?;
    let mut socket = say(listener.local_addr()?, &[NEXT_VERSION, &[7; 500]].concat()).await?;
    assert_eq!(read_to_end(&mut socket).await?, PREAMBLE);
    expect_dropped(socket, "version 2 of the stream protocol, and this side 1").await
}

async fn a_silent_client_is_dropped_at_the_limit(row: Row) -> Outcome {
    let listener = server(row)?
        .handshake_timeout(BRIEF)
        .bind(row.any_port())
        .await?;
    for words in [&[], &PREAMBLE[..3], PREAMBLE] {
        let socket = say(listener.local_addr()?, words).await?;
        expect_dropped(socket, "a greeting did not come within 50ms").await?;
    }
    Ok(())
}

async fn stalled_handshakes_delay_no_other_client(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let address = listener.local_addr()?;
    let stalled = try_join_all((0..50).map(|len| say(address, &PREAMBLE[..len % 10]))).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    exchange(&mut a, &mut b).await?;
    assert!(
        stalled.iter().all(is_open),
        "it was served only once they were gone"
    );
    Ok(())
}

/// For a socket to which nothing is sent.
fn is_open(socket: &TcpStream) -> bool {
    let flags = rustix::net::RecvFlags::DONTWAIT;
    rustix::net::recv(socket, &mut [0], flags).err() == Some(rustix::io::Errno::AGAIN)
}

async fn silent_clients_beyond_the_backlog_make_room(row: Row) -> Outcome {
    const BACKLOG: usize = 4;
    let listener = server(row)?.backlog(BACKLOG).bind(row.any_port()).await?;
    let mut silent = Vec::new();
    for _ in 0..3 * BACKLOG {
        silent.push(say(listener.local_addr()?, &[]).await?);
    }
    let (mut a, mut b) = connect_pair(&listener, &client(row)?).await?;
    exchange(&mut a, &mut b).await?;
    // The client took the place of one more.
    let newest = silent.split_off(2 * BACKLOG + 1);
    for socket in silent {
        expect_dropped(socket, "to make room for another").await?;
    }
    assert!(newest.iter().all(is_open));
    Ok(())
}

async fn clients_beyond_the_backlog_wait_for_an_accept(row: Row) -> Outcome {
    let listener = server(row)?.backlog(1).bind(row.any_port()).await?;
    let (client, address) = (client(row)?, listener.local_addr()?);
    let mut first = client.connect(address).await?;
    let mut second = Box::pin(client.connect(address));
    assert!(tokio::time::timeout(4 * BRIEF, &mut second).await.is_err());
    exchange(&mut first, &mut listener.accept().await?.0).await?;
    exchange(&mut second.await?, &mut listener.accept().await?.0).await
}

async fn a_bad_server_is_an_error_that_says_why(row: Row) -> Outcome {
    use ErrorKind::{ConnectionLost, InvalidData, TimedOut};
    let (listener, client) = (TcpListener::bind(row.any_port()).await?, client(row)?);
    let (address, sane) = (listener.local_addr()?, terms(1, WINDOW));
    let gate = prefixed(&[&fabric_async::Address::from(address).to_bytes()]);
    for (words, kind, reason) in [
        (
            b"SSH-2.0-Example\r\n".to_vec(),
            InvalidData,
            "it began with \"SSH-2.0-Ex\"",
        ),
        (
            NEXT_VERSION.to_vec(),
            InvalidData,
            "version 2 of the stream protocol, and this side 1",
        ),
        (
            [PREAMBLE, &[0xff; 2]].concat(),
            InvalidData,
            "a frame of 65535 bytes",
        ),
        (
            after_preamble(&[&[step::PROPOSE, 9], &gate, &sane]),
            InvalidData,
            "out of turn",
        ),
        // The client has ruled the socket out.
        (
            after_preamble(&[&[step::STAY], &sane]),
            InvalidData,
            "out of turn",
        ),
        (
            after_preamble(&[&[step::STAY], &terms(1, 0)]),
            InvalidData,
            "out of range",
        ),
        (
            PREAMBLE.to_vec(),
            ConnectionLost,
            "hung up during the handshake",
        ),
    ] {
        let serving = async {
            let (mut socket, _) = listener.accept().await?;
            expect_preamble(&mut socket).await?;
            socket.write_all(&words).await?;
            socket.shutdown().await?;
            anyhow::Ok(socket)
        };
        let (served, made) = tokio::join!(serving, client.connect(address));
        served?;
        assert_fails(made, kind, &[&address, &reason]);
    }
    let unanswered = client.handshake_timeout(BRIEF).connect(address).await;
    assert_fails(unanswered, TimedOut, &[&"did not come within 50ms"]);
    Ok(())
}
