//! Ordinary TCP clients, on the same port as the others.

use anyhow::Context;
use fabric_async::ErrorKind;
use fabric_async::net::Transport;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::mock::PREAMBLE;
use super::support::*;
use crate::harness::{Outcome, Row, cases, tcp};

cases! {
    tcp => [
        plain_and_fabric_clients_share_a_port,
        a_plain_client_may_wait_for_the_server_to_speak,
        a_plain_client_may_begin_like_the_magic_number,
        a_reply_reaches_a_plain_client_whose_request_was_only_buffered,
    ],
}

async fn plain_and_fabric_clients_share_a_port(row: Row) -> Outcome {
    let listener = server(row)?.plain_tcp(AMPLE).bind(row.any_port()).await?;
    let mut plain = TcpStream::connect(listener.local_addr()?).await?;
    plain.write_all(b"GET / HTTP/1.1\r\n").await?;
    let (mut served, address) = listener.accept().await?;
    assert_eq!(address, plain.local_addr()?);
    assert!(matches!(served.transport(), Transport::Plain));
    assert_fails(served.link().peer(), ErrorKind::Unsupported, &[]);
    let mut line = String::new();
    served.read_line(&mut line).await?;
    assert_eq!(line, "GET / HTTP/1.1\r\n");

    let (mut a, mut b) = connect_pair(&listener, &client(row)?).await?;
    assert_on(row, &b);
    exchange(&mut a, &mut b).await?;

    pass(&mut served, &mut plain, MIB).await?;
    served.shutdown().await?;
    assert_eq!(read_to_end(&mut plain).await?, b"");
    pass(&mut plain, &mut served, MIB).await
}

async fn a_plain_client_may_wait_for_the_server_to_speak(row: Row) -> Outcome {
    let listener = server(row)?.plain_tcp(BRIEF).bind(row.any_port()).await?;
    let mut plain = TcpStream::connect(listener.local_addr()?).await?;
    let (mut served, _) = listener.accept().await?;
    pass(&mut served, &mut plain, 10).await?;
    pass(&mut plain, &mut served, 10).await
}

async fn a_plain_client_may_begin_like_the_magic_number(row: Row) -> Outcome {
    let listener = server(row)?.plain_tcp(AMPLE).bind(row.any_port()).await?;
    for rest in [&b""[..], b"? and more"] {
        let words = [&PREAMBLE[..7], rest].concat();
        let mut plain = TcpStream::connect(listener.local_addr()?).await?;
        plain.write_all(&words).await?;
        plain.shutdown().await?;
        assert_eq!(read_to_end(&mut listener.accept().await?.0).await?, words);
    }
    Ok(())
}

/// As with a `BufReader` around a `TcpStream`. The reply exceeds the client's window, so a reset cuts it.
async fn a_reply_reaches_a_plain_client_whose_request_was_only_buffered(row: Row) -> Outcome {
    let listener = server(row)?.plain_tcp(AMPLE).bind(row.any_port()).await?;
    let (address, reply) = (listener.local_addr()?, pattern(1, 32 * KIB));
    for way in ["shut down", "drop", "drop the reader before the reply"] {
        let socket = match address.is_ipv4() {
            true => TcpSocket::new_v4()?,
            false => TcpSocket::new_v6()?,
        };
        socket.set_recv_buffer_size(4096)?;
        let mut plain = socket.connect(address).await?;
        plain.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        let (mut served, _) = listener.accept().await?;
        served.read_line(&mut String::new()).await?;
        if way == "drop the reader before the reply" {
            let (reader, mut writer) = served.into_split();
            drop(reader);
            writer.write_all(&reply).await?;
        } else {
            served.write_all(&reply).await?;
            if way == "shut down" {
                served.shutdown().await?;
            }
            drop(served);
        }
        assert_same(&read_to_end(&mut plain).await.context(way)?, &reply);
    }
    Ok(())
}
