//! A provider that both sides list, and that does not connect them.

use std::net::SocketAddr;
use std::time::Duration;

use fabric_async::net::FabricListener;
use fabric_async::{Address, ErrorKind};
use tokio::io::{AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};

use super::mock::{PREAMBLE, expect_preamble, prefixed, read_prefixed, split_proposal, step};
use super::support::*;
use crate::harness::{Outcome, Row, Suite, cases, has_warned, tcp};

cases! {
    |row| best_without_shm(row) && row.suite != Suite::Verbs => [
        a_provider_that_gets_no_answer_is_left_for_the_next,
    ],
    |row| fabric(row) && !shm(row) && !local(row) && row.suite != Suite::Verbs => [
        a_forced_provider_that_gets_no_answer_is_an_error,
    ],
    tcp => [behind_a_proxy_streams_stay_on_the_socket, a_forced_provider_does_not_bypass_a_proxy],
}

const LIMIT: Duration = Duration::from_secs(1);

/// Relays one client to `server`. With `firewall`, the first proposal is changed to name that address.
async fn relay(proxy: TcpListener, server: SocketAddr, firewall: Option<SocketAddr>) -> Outcome {
    let (client, server) = (proxy.accept().await?.0, TcpStream::connect(server).await?);
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut from_client, mut to_client) = client.into_split();
    let (mut from_server, mut to_server) = server.into_split();
    tokio::spawn(async move { copy(&mut from_client, &mut to_server).await });
    if let Some(firewall) = firewall {
        expect_preamble(&mut from_server).await?;
        let proposal = read_prefixed(&mut from_server).await?;
        assert_eq!(proposal[0], step::PROPOSE);
        let address = prefixed(&[&Address::from(firewall).to_bytes()]);
        let changed = prefixed(&[&proposal[..2], &address, split_proposal(&proposal)?.1]);
        to_client.write_all(&[PREAMBLE, &changed].concat()).await?;
    }
    copy(&mut from_server, &mut to_client).await?;
    Ok(())
}

/// An address of `listener` at which the first provider reaches only a port that never answers, and
/// what keeps that port.
async fn behind_a_firewall(
    row: Row,
    listener: &FabricListener,
) -> anyhow::Result<(SocketAddr, TcpListener)> {
    let proxy = TcpListener::bind(row.any_port()).await?;
    let (address, silent) = (
        proxy.local_addr()?,
        TcpListener::bind(row.any_port()).await?,
    );
    tokio::spawn(relay(
        proxy,
        listener.local_addr()?,
        Some(silent.local_addr()?),
    ));
    Ok((address, silent))
}

async fn a_provider_that_gets_no_answer_is_left_for_the_next(row: Row) -> Outcome {
    let listener = FabricListener::builder()
        .bypass_proxies(true)
        .bind(row.any_port())
        .await?;
    let (address, _silent) = behind_a_firewall(row, &listener).await?;
    let client = any_client()
        .without_provider("shm")
        .fallback_timeout(LIMIT)
        .bypass_proxies(true);
    let (mut a, (mut b, caller)) = tokio::try_join!(client.connect(address), listener.accept())?;
    assert_ne!(a.transport().to_string(), row.provider);
    exchange(&mut a, &mut b).await?;
    for peer in [address, caller] {
        let (provider, peer) = (
            format!("provider={:?}", row.provider),
            format!("peer={peer} "),
        );
        assert!(has_warned(&[&provider, &peer, &"did not come within 1s"]));
    }
    Ok(())
}

async fn a_forced_provider_that_gets_no_answer_is_an_error(row: Row) -> Outcome {
    let listener = server(row)?
        .bypass_proxies(true)
        .bind(row.any_port())
        .await?;
    let client = client(row)?.bypass_proxies(true);
    let (address, _silent) = behind_a_firewall(row, &listener).await?;
    let made = client
        .clone()
        .fallback_timeout(BRIEF)
        .connect(address)
        .await;
    assert_fails(
        made,
        ErrorKind::ConnectionRefused,
        &[&row.provider, &"did not come within 50ms"],
    );
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    exchange(&mut a, &mut b).await
}

async fn behind_a_proxy_streams_stay_on_the_socket(row: Row) -> Outcome {
    let listener = FabricListener::bind(row.any_port()).await?;
    for client in [any_client(), any_client().without_provider("shm")] {
        let proxy = TcpListener::bind(row.any_port()).await?;
        let address = proxy.local_addr()?;
        tokio::spawn(relay(proxy, listener.local_addr()?, None));
        let (mut a, (mut b, _)) = tokio::try_join!(client.connect(address), listener.accept())?;
        assert_eq!(a.transport().to_string(), "socket");
        exchange(&mut a, &mut b).await?;
    }
    Ok(())
}

async fn a_forced_provider_does_not_bypass_a_proxy(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let proxy = TcpListener::bind(row.any_port()).await?;
    let address = proxy.local_addr()?;
    tokio::spawn(relay(proxy, listener.local_addr()?, None));
    assert_fails(
        client.connect(address).await,
        ErrorKind::ConnectionRefused,
        &[&"bypass_proxies"],
    );
    Ok(())
}
