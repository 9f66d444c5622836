//! Ordinary TCP clients, on the same port as the others.

use fabric_async::ErrorKind;
use fabric_async::net::Transport;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::mock::PREAMBLE;
use super::support::*;
use crate::harness::{Outcome, Row, cases, tcp};

cases! {
    tcp => [
        plain_and_fabric_clients_share_a_port,
        a_plain_client_may_wait_for_the_server_to_speak,
        a_plain_client_may_begin_like_the_magic_number,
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

    let (mut a, mut b) = meet(&listener, &client(row)?).await?;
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
