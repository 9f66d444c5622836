//! Where listeners bind, and what the two ends know of each other.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{ErrorKind, HostPort};

use super::support::*;
use crate::harness::{Outcome, Row, cases};

cases! {
    each_carrier => [
        both_ends_know_both_addresses,
        ipv6_and_host_names_work,
        a_wildcard_serves_each_address,
    ],
    socket => [bad_addresses_and_settings_are_refused, dropping_a_listener_frees_its_address],
}

/// A listener that has to find the domain for each address itself.
async fn listen(row: Row, address: impl HostPort) -> anyhow::Result<FabricListener> {
    let builder = match socket(&row) {
        true => FabricListener::builder().without_libfabric(),
        false => FabricListener::builder().provider(row.provider),
    };
    Ok(builder.bind(address).await?)
}

/// Checks a stream to `address`, and gives the address that it reached.
async fn reach(row: Row, listener: &FabricListener, to: impl HostPort) -> anyhow::Result<IpAddr> {
    let mut a = any_client().connect(to).await?;
    let (mut b, _) = listener.accept().await?;
    assert_on(row, &a);
    exchange(&mut a, &mut b).await?;
    Ok(a.peer_addr()?.ip())
}

async fn both_ends_know_both_addresses(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let a = client.connect(listener.local_addr()?).await?;
    let (b, caller) = listener.accept().await?;
    let ends = (caller, listener.local_addr()?);
    assert_eq!((a.local_addr()?, a.peer_addr()?), ends);
    assert_eq!((b.peer_addr()?, b.local_addr()?), ends);
    assert_eq!((a.link().local_addr(), a.link().peer_addr()), ends);
    assert_eq!(a.link().id(), b.link().id());
    let (reader, writer) = a.into_split();
    assert_eq!((reader.local_addr()?, writer.peer_addr()?), ends);
    Ok(())
}

async fn ipv6_and_host_names_work(row: Row) -> Outcome {
    let listener = listen(row, "[::1]:0").await?;
    let reached = reach(row, &listener, listener.local_addr()?).await?;
    assert_eq!(reached, Ipv6Addr::LOCALHOST);

    let listener = listen(row, "localhost:0").await?;
    let name = format!(" LocalHost:{} ", listener.local_addr()?.port());
    assert!(reach(row, &listener, name).await?.is_loopback());
    Ok(())
}

async fn a_wildcard_serves_each_address(row: Row) -> Outcome {
    let [first, second] = [1, 2].map(|host| IpAddr::from([127, 0, 0, host]));
    for (wildcard, ips) in [
        (IpAddr::from(Ipv4Addr::UNSPECIFIED), [first, second]),
        (
            Ipv6Addr::UNSPECIFIED.into(),
            [first, Ipv6Addr::LOCALHOST.into()],
        ),
    ] {
        let listener = listen(row, (wildcard, 0)).await?;
        for ip in ips {
            let port = listener.local_addr()?.port();
            assert_eq!(reach(row, &listener, (ip, port)).await?, ip);
        }
    }
    Ok(())
}

async fn bad_addresses_and_settings_are_refused(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (taken, invalid) = (listener.local_addr()?, ErrorKind::InvalidInput);
    assert_fails(
        server(row)?.bind(taken).await,
        ErrorKind::AddrInUse,
        &[&taken],
    );
    assert_fails(FabricListener::bind("7471").await, invalid, &[&"HOST:PORT"]);
    assert_fails(
        FabricStream::connect("a b:1").await,
        invalid,
        &[&"HOST:PORT"],
    );
    let narrow = server(row)?.window(100).bind(row.any_port()).await;
    assert_fails(narrow, invalid, &[&"a window of 100 bytes"]);
    let hasty = client.clone().keep_alive(BRIEF).connect(taken).await;
    assert_fails(hasty, invalid, &[&"a keep-alive of 50ms"]);

    // It keeps the port from being anybody else's, and takes no connection.
    let unused = tokio::net::TcpSocket::new_v4()?;
    unused.bind(row.any_port())?;
    let closed = unused.local_addr()?;
    assert_fails(
        client.connect(closed).await,
        ErrorKind::ConnectionRefused,
        &[&closed],
    );
    Ok(())
}

async fn dropping_a_listener_frees_its_address(row: Row) -> Outcome {
    // No other case binds this address, so none can take the port meanwhile.
    let first = listen(row, SocketAddr::from(([127, 0, 0, 3], 0))).await?;
    let (mut a, mut b) = connect_pair(&first, &client(row)?).await?;
    let address = first.local_addr()?;
    drop(first);
    reach(row, &listen(row, address).await?, address).await?;
    exchange(&mut a, &mut b).await
}
