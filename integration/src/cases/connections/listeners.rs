//! Where a listener listens, and whom it puts up with.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use fabric_async::{Connection, ErrorKind, HostPort, Listener};
use futures::future::{select_all, try_join_all};
use futures::{StreamExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::super::pattern;
use super::support::*;
use crate::harness::{Child, Outcome, Row, cases, connected, roles, tcp};

cases! {
    connected => [
        each_end_knows_both_addresses,
        a_wildcard_listener_is_reached_at_a_real_address,
        incoming_gives_every_client,
        clients_beyond_the_backlog_are_refused,
        the_port_is_free_once_the_listener_is_dropped,
    ],
    // sockets sends rejections from a thread that closing the listener ends, so clients may time out.
    |row| connected(row) && row.provider != "sockets" => [
        dropping_a_listener_refuses_waiting_clients_and_spares_accepted_ones,
    ],
    // The guest's device has no IPv6 address and no host name.
    |row| connected(row) && row.provider != "verbs" => [addresses_are_taken_as_people_type_them],
    // verbs has no TCP port, and a request that is cut short stalls the listener of sockets.
    tcp => [junk_clients_do_not_disturb_a_listener, a_listener_may_be_dropped_in_mid_handshake],
}

roles![bind_again];

async fn each_end_knows_both_addresses(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let address = listener.local_addr();
    assert!(address.ip() == row.ip() && address.port() != 0, "{address}");
    let (a, (b, peer)) = tokio::try_join!(client.connect(address), listener.accept())?;
    assert_eq!((a.peer_addr(), b.local_addr()), (address, address));
    assert_eq!((a.local_addr(), b.peer_addr()), (peer, peer));
    assert!(peer.ip() == row.ip() && peer.port() != 0, "{peer}");
    Ok(())
}

/// Binds, connects to what `dial` makes of the port, and gives the address that was reached.
async fn reach<A: HostPort>(
    row: Row,
    bind: impl HostPort,
    dial: impl Fn(u16) -> A,
) -> anyhow::Result<IpAddr> {
    let listener = Listener::builder()
        .provider(row.provider)
        .bind(bind)
        .await?;
    let client = Connection::builder().provider(row.provider);
    let address = dial(listener.local_addr().port());
    let (a, (b, _)) = tokio::try_join!(client.connect(address), listener.accept())?;
    exchange(&a, &b).await?;
    assert_eq!(a.peer_addr(), b.local_addr());
    Ok(a.peer_addr().ip())
}

async fn a_wildcard_listener_is_reached_at_a_real_address(row: Row) -> Outcome {
    assert_eq!(
        reach(row, "0.0.0.0:0", |port| (row.ip(), port)).await?,
        row.ip()
    );
    Ok(())
}

async fn addresses_are_taken_as_people_type_them(row: Row) -> Outcome {
    let (v4, v6) = (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
    let named = reach(row, " LocalHost:0 ", |port| format!("\tLOCALHOST:{port}\n")).await?;
    assert!(named.is_loopback());
    assert_eq!(reach(row, (v4, 0), |port| ("localhost", port)).await?, v4);
    assert_eq!(reach(row, "0.0.0.0:0", |port| ("0.0.0.0", port)).await?, v4);
    assert_eq!(
        reach(row, " [::1]:0", |port| format!("[::1]:{port} ")).await?,
        v6
    );
    assert_eq!(reach(row, "[::]:0", |port| ("::1", port)).await?, v6);
    Ok(())
}

async fn incoming_gives_every_client(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let count = row.repeats(100).max(5);
    let connect = async |number| {
        let connection = client.connect(listener.local_addr()).await?;
        connection.send([number as u8].to_vec()).await?;
        fabric_async::Result::Ok(connection)
    };
    let accepting = listener
        .clone()
        .into_incoming()
        .take(count)
        .try_collect::<Vec<_>>();
    let (_clients, served) = tokio::try_join!(try_join_all((0..count).map(connect)), accepting)?;
    let greetings = try_join_all(served.iter().map(Connection::recv)).await?;
    let numbers: BTreeSet<_> = greetings.into_iter().flatten().map(Vec::from).collect();
    assert_eq!(numbers.len(), count);
    Ok(())
}

async fn clients_beyond_the_backlog_are_refused(row: Row) -> Outcome {
    let server = Listener::builder().domain(&row.domain()?).backlog(2);
    let listener = server.bind(row.any_port()).await?;
    let client = Connection::builder().domain(&row.domain()?);
    let connects = (0..3).map(|_| Box::pin(client.connect(listener.local_addr())));
    let (first, _, waiting) = select_all(connects).await;
    assert_fails(first, ErrorKind::ConnectionRefused, &[]);
    let accepting = listener
        .clone()
        .into_incoming()
        .take(2)
        .try_collect::<Vec<_>>();
    tokio::try_join!(try_join_all(waiting), accepting)?;
    let (a, b) = connect_pair(&listener, &client).await?;
    exchange(&a, &b).await
}

async fn dropping_a_listener_refuses_waiting_clients_and_spares_accepted_ones(row: Row) -> Outcome {
    let server = Listener::builder().domain(&row.domain()?).backlog(1);
    let listener = server.bind(row.any_port()).await?;
    let client = Connection::builder().domain(&row.domain()?);
    let (a, b) = connect_pair(&listener, &client).await?;
    // Once one is turned away, the other is known to be waiting.
    let address = listener.local_addr();
    let (_, _, mut waiting) = select_all((0..2).map(|_| Box::pin(client.connect(address)))).await;
    drop(listener);
    assert_fails(waiting.remove(0).await, ErrorKind::ConnectionRefused, &[]);
    exchange(&a, &b).await
}

/// In a process of its own, since one that starts others lends them its sockets for a moment.
async fn the_port_is_free_once_the_listener_is_dropped(row: Row) -> Outcome {
    Child::start(row, "bind_again")?.finish().await
}

async fn bind_again(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (address, server) = (
        listener.local_addr(),
        Listener::builder().domain(listener.domain()),
    );
    drop(listener);
    let listener = server.bind(address).await?;
    let (a, b) = connect_pair(&listener, &client).await?;
    // The side that closes first keeps the port in TIME_WAIT.
    b.shutdown().await?;
    expect_end(&a).await?;
    drop(listener);
    let (a, b) = connect_pair(&server.bind(address).await?, &client).await?;
    exchange(&a, &b).await
}

async fn plain_client(address: SocketAddr, says: &[u8]) -> anyhow::Result<TcpStream> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(says).await?;
    Ok(stream)
}

async fn junk_clients_do_not_disturb_a_listener(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let mut lingering = Vec::new();
    for junk in [
        &b""[..],
        b"hi\n",
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        &pattern(1, 4096),
    ] {
        drop(plain_client(listener.local_addr(), junk).await?);
        lingering.push(plain_client(listener.local_addr(), junk).await?);
        let (a, b) = connect_pair(&listener, &client).await?;
        exchange(&a, &b).await?;
    }
    Ok(())
}

async fn a_listener_may_be_dropped_in_mid_handshake(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (recorder, mut request) = (TcpListener::bind(row.any_port()).await?, Vec::new());
    tokio::select! {
        made = client.connect(recorder.local_addr()?) => panic!("a plain listener gave {made:?}"),
        read = async { recorder.accept().await?.0.read_buf(&mut request).await } => read?,
    };

    let mut slow = Vec::new();
    for cut in [0, request.len() / 2] {
        let (start, rest) = request.split_at(cut);
        slow.push((plain_client(listener.local_addr(), start).await?, rest));
    }
    // Sockets are accepted in order, so after this the provider has the slow ones too.
    let (a, b) = connect_pair(&listener, &client).await?;
    drop(listener);
    for (stream, rest) in &mut slow {
        // The listener may have hung up already.
        let _ = stream.write_all(rest).await;
    }
    let successor = Listener::builder()
        .domain(b.domain())
        .bind(row.any_port())
        .await?;
    let (c, d) = connect_pair(&successor, &client).await?;
    exchange(&a, &b).await?;
    exchange(&c, &d).await
}
