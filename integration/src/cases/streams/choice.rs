//! What two sides agree on, by themselves and when they are told.

use std::collections::HashSet;

use fabric_async::ErrorKind;
use fabric_async::job::Group;
use fabric_async::net::{FabricListener, FabricListenerBuilder, FabricStream, FabricStreamBuilder};
use fabric_async::raw::sys::LIBRARY_VARIABLE;

use super::apart::{address_of, alone, cases_apart, descriptors};
use super::support::*;
use crate::harness::network::{on_the_near_host, start_far};
use crate::harness::{Child, Outcome, Row, Suite, cases, tcp};

cases! {
    local => [two_processes_on_one_host_choose_local],
    best_without_shm => [with_shm_ruled_out_the_best_of_the_rest_is_chosen],
    |row| best_without_shm(row) && row.suite != Suite::Software => [required_rdma_is_the_hardware],
    tcp => [
        either_side_can_force_or_exclude,
        sides_with_nothing_in_common_give_each_reason,
        what_this_host_lacks_cannot_be_required,
    ],
}

cases_apart! {
    tcp, on_the_near_host => [two_hosts_choose_tcp],
    tcp, alone => [a_shared_domain_that_is_shut_down_is_replaced],
    socket, without_the_library => [without_the_library_streams_stay_on_their_one_port],
    local, alone => [a_stream_or_group_on_one_host_leaves_libfabric_unloaded, a_client_that_is_refused_local_offers_the_rest],
    local, without_the_library => [a_stream_or_group_on_one_host_needs_no_libfabric],
    socket, alone => [ruling_libfabric_out_leaves_it_unloaded],
}

async fn without_the_library(row: Row, case: &str) -> Outcome {
    let setting = format!("{LIBRARY_VARIABLE}=libfabric-absent.so");
    Child::launch(row, case, &["env", &setting])?.finish().await
}

async fn a_shared_domain_that_is_shut_down_is_replaced(row: Row) -> Outcome {
    let listener = any_server().provider("tcp").bind(row.any_port()).await?;
    for _ in 0..2 {
        let (mut a, mut b) = connect_pair(&listener, &any_client()).await?;
        exchange(&mut a, &mut b).await?;
        b.link().peer()?.domain().shutdown().await;
    }
    Ok(())
}

fn any_server() -> FabricListenerBuilder {
    FabricListener::builder().handshake_timeout(AMPLE)
}

/// The client's end of a stream that has been seen to work.
async fn agree(
    row: Row,
    server: FabricListenerBuilder,
    client: FabricStreamBuilder,
) -> anyhow::Result<FabricStream> {
    let (mut a, mut b) = connect_pair(&server.bind(row.any_port()).await?, &client).await?;
    assert_eq!(a.transport().to_string(), b.transport().to_string());
    exchange(&mut a, &mut b).await?;
    Ok(a)
}

/// Checks that the default settings reach `child` on the row.
async fn expect_choice(row: Row, mut child: Child) -> Outcome {
    let mut stream = any_client().connect(address_of(&mut child).await?).await?;
    assert_on(row, &stream);
    expect_echo(&mut stream, MIB).await
}

async fn two_processes_on_one_host_choose_local(row: Row) -> Outcome {
    expect_choice(row, Child::start(row, "echo_streams_on_anything")?).await
}

async fn two_hosts_choose_tcp(row: Row) -> Outcome {
    expect_choice(row, start_far(row, "echo_streams_on_anything")?).await
}

async fn with_shm_ruled_out_the_best_of_the_rest_is_chosen(row: Row) -> Outcome {
    // They meet on loopback, which in the guest is not the device's interface.
    let listener = any_server()
        .without_provider("shm")
        .bind("127.0.0.1:0")
        .await?;
    let (mut a, mut b) = connect_pair(&listener, &any_client()).await?;
    assert_on(row, &a);
    exchange(&mut a, &mut b).await
}

async fn required_rdma_is_the_hardware(row: Row) -> Outcome {
    assert_on(
        row,
        &agree(row, any_server().require_rdma(), any_client()).await?,
    );
    let listener = any_server().provider("tcp").bind(row.any_port()).await?;
    let made = any_client()
        .require_rdma()
        .connect(listener.local_addr()?)
        .await;
    assert_fails(
        made,
        ErrorKind::ConnectionRefused,
        &[&row.provider, &"the server lacks it"],
    );
    Ok(())
}

async fn either_side_can_force_or_exclude(row: Row) -> Outcome {
    let neither = any_client()
        .without_provider("shm")
        .without_provider(" TCP ");
    for (server, client, wanted) in [
        (any_server().provider("tcp"), any_client(), "tcp"),
        (any_server(), any_client().provider("tcp"), "tcp"),
        (
            any_server(),
            any_client().provider("tcp;ofi_rxm"),
            "tcp;ofi_rxm",
        ),
        (
            any_server().provider("sockets"),
            any_client().provider("sockets"),
            "sockets",
        ),
        (any_server(), any_client().without_provider("shm"), "tcp"),
        (any_server(), any_client().without_provider("local"), "tcp"),
        (any_server().provider("shm"), any_client(), "shm"),
        (any_server(), any_client().provider("shm"), "shm"),
        (
            any_server(),
            any_client()
                .without_provider("local")
                .without_provider("tcp"),
            "socket",
        ),
        (any_server(), neither, "socket"),
        (any_server().without_libfabric(), any_client(), "socket"),
        (any_server(), any_client().without_libfabric(), "socket"),
    ] {
        assert_eq!(
            agree(row, server, client).await?.transport().to_string(),
            wanted
        );
    }
    Ok(())
}

async fn sides_with_nothing_in_common_give_each_reason(row: Row) -> Outcome {
    let listener = any_server().provider("tcp").bind(row.any_port()).await?;
    for (client, reason) in [
        (
            any_client().provider("shm"),
            "shm (reliable): the server lacks it",
        ),
        (
            any_client().without_libfabric(),
            "the socket itself: the server does not allow it",
        ),
    ] {
        let made = client.connect(listener.local_addr()?).await;
        assert_fails(made, ErrorKind::ConnectionRefused, &[&reason]);
    }
    Ok(())
}

async fn what_this_host_lacks_cannot_be_required(row: Row) -> Outcome {
    let (listener, kind) = (
        any_server().bind(row.any_port()).await?,
        ErrorKind::NoProvider,
    );
    let address = listener.local_addr()?;
    assert_fails(
        any_server().provider("warp").bind(row.any_port()).await,
        kind,
        &[&"warp"],
    );
    assert_fails(
        any_client().provider("warp").connect(address).await,
        kind,
        &[&"warp"],
    );
    // Naming a software provider as well keeps this true on a host that has hardware.
    let (server, client) = (any_server().provider("tcp"), any_client().provider("tcp"));
    let reason = "RDMA is required";
    assert_fails(
        server.require_rdma().bind(row.any_port()).await,
        kind,
        &[&reason],
    );
    assert_fails(
        client.require_rdma().connect(address).await,
        kind,
        &[&reason],
    );
    Ok(())
}

/// The ports of this process's TCP sockets.
fn own_ports() -> anyhow::Result<HashSet<u16>> {
    let (own, table) = (
        descriptors(),
        std::fs::read_to_string("/proc/self/net/tcp")?,
    );
    let lines = table
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()));
    let own = lines.filter(|fields| own.contains(&format!("socket:[{}]", fields[9])));
    own.map(|fields| Ok(u16::from_str_radix(&fields[1][9..], 16)?))
        .collect()
}

async fn without_the_library_streams_stay_on_their_one_port(row: Row) -> Outcome {
    let listener = FabricListener::bind(row.any_port()).await?;
    let (mut a, mut b) = connect_pair(
        &listener,
        &FabricStream::builder().without_provider("local"),
    )
    .await?;
    assert_eq!(a.transport().to_string(), "socket");
    exchange(&mut a, &mut b).await?;
    assert_eq!(
        own_ports()?,
        [a.local_addr()?.port(), a.peer_addr()?.port()].into()
    );

    let made = any_client()
        .require_rdma()
        .connect(listener.local_addr()?)
        .await;
    assert_fails(made, ErrorKind::NoLibrary, &[&"libfabric-absent.so"]);
    Ok(())
}

fn is_loaded() -> anyhow::Result<bool> {
    Ok(std::fs::read_to_string("/proc/self/maps")?.contains("libfabric.so"))
}

async fn a_stream_or_group_on_one_host_needs_no_libfabric(row: Row) -> Outcome {
    let stream = agree(row, any_server(), any_client()).await?;
    assert_eq!(stream.transport().to_string(), "local");
    let group = Group::join().await?;
    assert_eq!(group.domain().provider().name(), "local");
    Ok(group.leave().await?)
}

async fn a_stream_or_group_on_one_host_leaves_libfabric_unloaded(row: Row) -> Outcome {
    a_stream_or_group_on_one_host_needs_no_libfabric(row).await?;
    assert!(!is_loaded()?);
    Ok(())
}

/// It needs a process that has not yet listed libfabric's providers.
async fn a_client_that_is_refused_local_offers_the_rest(row: Row) -> Outcome {
    let stream = agree(row, any_server().provider("tcp"), any_client()).await?;
    assert_eq!(stream.transport().to_string(), "tcp");
    Ok(())
}

async fn ruling_libfabric_out_leaves_it_unloaded(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    exchange(&mut a, &mut b).await?;
    // Nor does describing an error load it.
    let again = server(row)?.bind(row.any_port()).await?;
    assert_fails(
        server(row)?.bind(again.local_addr()?).await,
        ErrorKind::AddrInUse,
        &[],
    );
    assert!(!is_loaded()?);
    fabric_async::providers()?;
    assert!(is_loaded()?);
    Ok(())
}
