//! What the built-in provider promises beyond the others: no peer can hold up another, and any neighbour of
//! the same user is reached.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, ensure};
use fabric_async::net::FabricStream;
use fabric_async::{
    Access, Address, Endpoint, Filter, Peer, ReceiveBuffers, RemoteRegion, Transfer,
};
use futures::future::try_join_all;
use tokio::time::timeout;

use super::PATIENT;
use crate::cases::pattern;
use crate::cases::streams::apart::{
    address_of, allow_many_descriptors, alone, cases_apart, descriptors,
};
use crate::cases::streams::support::{KIB, MIB, expect_echo, local};
use crate::harness::{Child, End, Link, Outcome, Row, cases, is_full_size, roles};

cases! {
    local => [
        sized_peers_that_stop_and_die_at_random_hold_up_no_bystander,
        a_frozen_sender_does_not_keep_a_receive_that_is_dropped,
        a_stream_crosses_pid_namespaces,
        a_peer_of_an_unknown_user_gets_the_next_transport,
    ],
}

cases_apart! {
    local, alone => [hundreds_of_peers_come_and_leave_nothing_behind],
}

roles![flood_in_every_way];

/// Above the size that goes in one record, so that a peer can stop in the middle.
const LARGE: usize = 200 * KIB;

/// Keeps sends, writes, reads and atomics going to the endpoint and the region that it is told.
async fn flood_in_every_way(row: Row) -> Outcome {
    let address: Address = Child::hear().await?.parse()?;
    let region = RemoteRegion::from_bytes(&hex::decode(Child::hear().await?)?)?;
    let peer = Link::on(row.domain()?).endpoint().await?.insert(&address)?;
    let (mut bytes, counter) = (vec![1; LARGE], peer.atomic::<u64>(region));
    counter.fetch_add(1).await?;
    println!("started");
    loop {
        peer.send_slice(&[1; 100]).await?;
        bytes = peer.send(bytes).await?;
        bytes = peer.write(bytes, region).await?;
        bytes = peer.read(bytes, region).await?;
        counter.fetch_add(1).await?;
    }
}

/// The sender stands still after it has offered a large message, and after a small one that follows that.
async fn a_frozen_sender_does_not_keep_a_receive_that_is_dropped(row: Row) -> Outcome {
    let mut link = Link::on(row.domain()?);
    link.receives = ReceiveBuffers::caller_posted();
    let server = link.endpoint().await?;
    let client = async || {
        anyhow::Ok(
            Link::on(row.domain()?)
                .endpoint()
                .await?
                .insert(server.address())?,
        )
    };
    let (frozen, healthy, large) = (client().await?, client().await?, pattern(1, 4 * MIB));
    for tag in [None, Some(7)] {
        let send = |peer: &Peer, bytes: Vec<u8>| {
            tag.into_iter()
                .fold(peer.send(bytes), Transfer::tag)
                .start()
        };
        let filter = tag.map_or(Filter::untagged(), Filter::tag);
        let receive = || server.recv_matching(vec![0; large.len()], filter);
        let next = async || anyhow::Ok(receive().await?.context("it has ended")?.into_buffer());
        let sends = [send(&frozen, large.clone()), send(&frozen, vec![2])];
        let marker = frozen.send(vec![0]).tag(8).start();
        server.recv_matching(vec![0], Filter::tag(8)).await?;
        marker.await?;

        let (domain, (thaw, thawed)) = (frozen.domain().clone(), mpsc::channel::<()>());
        let (locked, is_locked) = tokio::sync::oneshot::channel();
        // SAFETY: it does not touch the objects, and waking the test's runtime calls nothing of the library.
        std::thread::spawn(move || unsafe {
            domain.with_raw(|_| (locked.send(()), thawed.recv()))
        });
        is_locked.await?;
        drop(receive());
        send(&healthy, vec![3]).await?;
        assert_eq!(next().await?, [3]);
        drop(thaw);
        assert!(next().await? == large);
        assert_eq!(next().await?, [2]);
        try_join_all(sends).await?;
    }
    Ok(())
}

/// Sends a message that begins with a zero back, and drops the rest.
async fn serve(endpoint: Endpoint) -> Outcome {
    loop {
        match endpoint.recv().await {
            Ok(Some(message)) if message[0] == 0 => {
                let source = message.source().context("it has no source")?;
                endpoint.peer(source)?.send(message).await?;
            }
            Ok(None) => return Ok(()),
            // An error is a message whose sender was killed.
            Ok(Some(_)) | Err(_) => {}
        }
    }
}

async fn sized_peers_that_stop_and_die_at_random_hold_up_no_bystander(row: Row) -> Outcome {
    let (lives, stops_per_life) = if is_full_size() { (1000, 4) } else { (100, 20) };
    let mut link = Link::on(row.domain()?);
    link.receives = ReceiveBuffers::pooled(LARGE, 4);
    let server = link.endpoint().await?;
    let region = server.register(LARGE, Access::READ_WRITE).await?;
    link.domain = row.domain()?;
    let bystander = End::of_endpoint(&link.endpoint().await?, server.address())?;
    server.insert(bystander.endpoint().address())?;
    let serving = tokio::spawn(serve(server.clone()));
    let is_served = async |number: usize| {
        let mut request = pattern(number, if number.is_multiple_of(8) { LARGE } else { 64 });
        request[0] = 0;
        let request = bystander.peer.send(request).await?;
        ensure!(bystander.message().await? == request);
        bystander.peer.read(vec![0; LARGE], region.remote()).await?;
        Ok(())
    };

    let mut rng = fastrand::Rng::with_seed(0);
    let mut pause = || std::thread::sleep(Duration::from_micros(rng.u64(..500)));
    for life in 0..lives {
        let mut peer = Child::start(row, "flood_in_every_way")?;
        peer.write_line(server.address()).await?;
        peer.write_line(hex::encode(region.remote().to_bytes()))
            .await?;
        peer.read_line().await?;
        for stop in 0..stops_per_life {
            pause();
            peer.freeze()?;
            timeout(PATIENT, is_served(stop)).await??;
            peer.thaw()?;
        }
        pause();
        peer.kill().await?;
        timeout(PATIENT, is_served(life)).await??;
    }
    server.shutdown().await?;
    serving.await?
}

/// The transport of a default stream to a server in these new namespaces.
async fn transport_to(row: Row, namespaces: &str) -> anyhow::Result<String> {
    let launcher = ["unshare", namespaces, "--kill-child"];
    let mut server = Child::launch(row, "echo_streams_on_anything", &launcher)?;
    // A refusal by the server shows only at the default `fallback_timeout`.
    let mut stream = FabricStream::connect(address_of(&mut server).await?).await?;
    expect_echo(&mut stream, MIB).await?;
    Ok(stream.transport().to_string())
}

async fn a_stream_crosses_pid_namespaces(row: Row) -> Outcome {
    ensure!(transport_to(row, "-rpm").await? == "local");
    Ok(())
}

/// A user namespace with no mapping cannot tell whose its peer is. Unlike a second user, it needs no privilege.
async fn a_peer_of_an_unknown_user_gets_the_next_transport(row: Row) -> Outcome {
    ensure!(transport_to(row, "-U").await? == "tcp");
    Ok(())
}

async fn hundreds_of_peers_come_and_leave_nothing_behind(row: Row) -> Outcome {
    allow_many_descriptors()?;
    let shared = || {
        let maps = std::fs::read_to_string("/proc/self/maps").expect("/proc is mounted");
        maps.matches("fi_local").count() + descriptors().len()
    };
    let before = shared();
    let mut link = Link::on(row.domain()?);
    link.receives = ReceiveBuffers::caller_posted();
    let server = link.endpoint().await?;
    let server_domain = std::mem::replace(&mut link.domain, row.domain()?);
    let ask = async |tag: u64| {
        let client = link.endpoint().await?;
        let (there, back) = (
            client.insert(server.address())?,
            server.insert(client.address())?,
        );
        let request = server.recv_matching(Vec::with_capacity(8), Filter::tag(tag));
        there.send(tag.to_le_bytes()).tag(tag).await?;
        let request = request.await?.context("it ended")?;
        ensure!(request.envelope().source() == Some(back.id()));
        back.send(request.into_buffer()).await?;
        let reply = client.recv_into(Vec::with_capacity(8)).await?;
        ensure!(*reply.context("it ended")?.buffer() == tag.to_le_bytes());
        Ok(client)
    };
    let _clients = try_join_all((0..500).map(ask)).await?;
    tokio::join!(server_domain.shutdown(), link.domain.shutdown());
    drop((_clients, server, server_domain, link));
    // Each domain's thread closes its own descriptor as it ends.
    ensure!(shared() <= before + 2, "{} of {before}", shared());
    Ok(())
}
