//! Bad input gets an error that names the call, the provider and the cause.

use std::net::Ipv4Addr;

use fabric_async::{
    Capabilities, Connection, Domain, ErrorKind, Listener, ReceiveBuffers, TrafficClass,
};
use tokio::net::TcpSocket;

use super::support::*;
use crate::harness::{Link, Outcome, Row, cases, connected, connectionless, tcp};

cases! {
    tcp => [
        an_unknown_provider_is_answered_with_what_there_is,
        a_missing_capability_is_answered_with_what_there_is,
        an_unknown_place_is_named,
        a_malformed_setting_is_named,
        a_malformed_address_is_answered_with_examples,
        an_unknown_host_is_named,
    ],
    connected => [
        a_port_in_use_is_named,
        an_address_of_no_interface_cannot_be_bound,
        a_closed_port_refuses,
        a_message_over_the_receivers_size_is_reported,
        an_impossible_receive_depth_is_refused_before_connecting,
    ],
    // The others' limits are beyond any buffer.
    |row| row.provider == "verbs" => [a_message_over_the_providers_limit_is_refused],
    connectionless => [a_connectionless_domain_cannot_listen],
}

/// Reserved for documentation. It is only ever given as a local address.
const FOREIGN: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

async fn an_unknown_provider_is_answered_with_what_there_is(row: Row) -> Outcome {
    let built = Domain::builder().provider("warp").build();
    let bound = Listener::builder()
        .provider("warp")
        .bind(row.any_port())
        .await;
    for (call, result) in [
        ("open a domain", built.map(drop)),
        ("bind", bound.map(drop)),
    ] {
        let available = "available: tcp (connected; MSG | RMA; on lo)";
        assert_fails(
            result,
            ErrorKind::NoProvider,
            &[&call, &"\"warp\"", &available, &"shm"],
        );
    }
    assert!(Domain::builder().provider("warp").providers()?.is_empty());
    Ok(())
}

async fn a_missing_capability_is_answered_with_what_there_is(row: Row) -> Outcome {
    let built = row
        .domain_builder()
        .capabilities(Capabilities::ATOMIC)
        .build();
    let able = "tcp;ofi_rxm (reliable; MSG | RMA | TAGGED | ATOMIC";
    assert_fails(
        built,
        ErrorKind::NoProvider,
        &[&"\"tcp\"", &"capabilities ATOMIC", &able],
    );
    let bound = Listener::builder()
        .provider("shm")
        .bind(row.any_port())
        .await;
    assert_fails(
        bound,
        ErrorKind::NoProvider,
        &[&"\"shm\", connected endpoints"],
    );
    Ok(())
}

async fn an_unknown_place_is_named(_: Row) -> Outcome {
    for (builder, named) in [
        (Domain::builder().fabric_name("none"), "fabric \"none\""),
        (Domain::builder().domain_name("none"), "domain \"none\""),
        (Domain::builder().interface("none"), "interface \"none\""),
        (Domain::builder().address(FOREIGN), "address 203.0.113.1"),
    ] {
        assert_fails(builder.build(), ErrorKind::NoProvider, &[&named, &"on lo"]);
    }
    Ok(())
}

async fn a_malformed_setting_is_named(row: Row) -> Outcome {
    let base = || row.domain_builder();
    for (builder, cause) in [
        (base().provider(" "), "no provider's name"),
        (base().provider("tc\0p"), "no provider's name"),
        (base().traffic_class(TrafficClass::Dscp(64)), "DSCP 64"),
        (base().thread_name("a\0b"), "NUL"),
        (base().pin_to_cpu(usize::MAX), "not among those allowed"),
    ] {
        assert_fails(
            builder.build(),
            ErrorKind::InvalidInput,
            &[&"open a domain", &cause],
        );
    }
    Ok(())
}

async fn a_malformed_address_is_answered_with_examples(_: Row) -> Outcome {
    #[rustfmt::skip]
    let malformed = [
        "", "7471", ":7471", "localhost", "localhost:", "localhost:http", "localhost:65536",
        "localhost:-1", "127.0.0.1", "127.0.0.256:7471", "127.1:7471", "::1:7471", "[::1]",
        "[::1:7471", "tcp://localhost:7471", "local host:7471", "local\0host:7471",
    ];
    for text in malformed {
        let (bound, call) = (Listener::bind(text).await, format!("bind {text}"));
        assert_fails(bound, ErrorKind::InvalidInput, &[&call, &"localhost:7471"]);
        let (made, call) = (
            Connection::connect(text).await,
            format!("connect to {text}"),
        );
        assert_fails(made, ErrorKind::InvalidInput, &[&call, &"[::1]:7471"]);
    }
    let made = Connection::connect("127.0.0.1:0").await;
    assert_fails(made, ErrorKind::InvalidInput, &[&"port 0"]);
    Ok(())
}

async fn an_unknown_host_is_named(_: Row) -> Outcome {
    // Too long for a DNS query, so that none is sent.
    let host = "x".repeat(300);
    let bound = Listener::bind((host.as_str(), 0)).await;
    assert_fails(bound, ErrorKind::AddrNotAvailable, &[&host]);
    Ok(())
}

async fn a_port_in_use_is_named(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let address = listener.local_addr();
    let second = Listener::builder()
        .domain(listener.domain())
        .bind(address)
        .await;
    let call = call_on(format_args!("bind {address}"), row);
    assert_fails(second, ErrorKind::AddrInUse, &[&call, &"in use"]);
    let (a, b) = connect_pair(&listener, &client).await?;
    exchange(&a, &b).await
}

async fn an_address_of_no_interface_cannot_be_bound(row: Row) -> Outcome {
    let bound = Listener::builder()
        .domain(&row.domain()?)
        .bind((FOREIGN, 0))
        .await;
    let call = call_on("bind 203.0.113.1:0", row);
    assert_fails(bound, ErrorKind::AddrNotAvailable, &[&call]);
    Ok(())
}

async fn a_closed_port_refuses(row: Row) -> Outcome {
    // Bound but not listening, so that nobody else can take the port.
    let holder = TcpSocket::new_v4()?;
    holder.bind(row.any_port())?;
    let address = holder.local_addr()?;
    let made = Link::on(row.domain()?).connect(address).await;
    let call = call_on(format_args!("connect to {address}"), row);
    let error = assert_fails(made, ErrorKind::ConnectionRefused, &[&call, &"refused"]);
    assert_eq!(error.rejection_data(), None);
    Ok(())
}

async fn a_message_over_the_receivers_size_is_reported(row: Row) -> Outcome {
    let (a, b) = pair_with(row, |link| link.receives = ReceiveBuffers::pooled(1000, 4)).await?;
    a.send(vec![1; 1000]).await?;
    let _oversized = a.send(vec![2; 1001]).start();
    assert_eq!(b.recv().await?.as_deref(), Some(&[1; 1000][..]));
    assert_fails(
        b.recv().await,
        ErrorKind::MessageTooLarge,
        &[&call_on("recv", row), &1000],
    );
    Ok(())
}

async fn a_message_over_the_providers_limit_is_refused(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let limit = a.domain().provider().max_message_size();
    let sent = a.send(vec![0; limit + 1]).await;
    assert_fails(
        sent,
        ErrorKind::MessageTooLarge,
        &[&call_on("send", row), &limit],
    );
    exchange(&a, &b).await
}

async fn an_impossible_receive_depth_is_refused_before_connecting(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for depth in [0, usize::MAX] {
        let receives = ReceiveBuffers::pooled(64, depth);
        let server = Listener::builder()
            .domain(listener.domain())
            .receive_buffers(receives);
        let bound = server.bind(row.any_port()).await;
        assert_fails(bound, ErrorKind::InvalidInput, &[&row.provider, &"depth"]);
        let client = client.clone().receive_buffers(receives);
        let made = client.connect(listener.local_addr()).await;
        assert_fails(made, ErrorKind::InvalidInput, &[&row.provider, &"depth"]);
    }
    Ok(())
}

async fn a_connectionless_domain_cannot_listen(row: Row) -> Outcome {
    let bound = Link::on(row.domain()?).listen(row).await;
    assert_fails(
        bound,
        ErrorKind::Unsupported,
        &[&row.provider, &"tcp and verbs"],
    );
    Ok(())
}
