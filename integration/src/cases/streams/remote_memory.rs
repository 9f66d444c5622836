//! Reads and writes of the peer's memory, beside a stream's bytes.

use std::future::pending;
use std::time::Duration;

use fabric_async::ErrorKind::{ConnectionLost, InvalidInput, TimedOut};
use fabric_async::net::FabricStream;
use fabric_async::{Access, CompletionLevel, Error, ErrorKind, Peer, RemoteRegion};
use futures::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::mock::Mocks;
use super::support::*;
use crate::harness::{Child, NEVER, Outcome, Row, Suite, cases, reliable, roles, short_limit, tcp};

cases! {
    reliable => [
        each_side_reaches_the_memory_of_the_other,
        a_link_sends_no_messages,
        transfers_and_waits_fail_with_a_stream_that_is_reset,
        waits_end_with_a_stream_that_is_closed,
    ],
    // Hardware serves the memory of a frozen process.
    |row| reliable(row) && row.suite != Suite::Verbs => [
        transfers_and_waits_fail_when_the_peer_is_killed,
        transfers_and_waits_fail_at_the_keep_alive,
    ],
    |row| socket(row) || local(row) => [a_refused_transfer_fails_alone, atomics_and_large_transfers_pass_unread_bytes],
    |row| tcp(row) || local(row) => [a_stream_that_is_reset_lets_go_of_reads_from_a_frozen_peer],
    socket => [an_older_peer_on_the_socket_has_no_remote_memory, the_end_of_a_stream_overtakes_no_transfer],
}

roles!(exposes_a_region_on_a_stream);

async fn each_side_reaches_the_memory_of_the_other(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    let [before, after] = [1, 2].map(|seed| pattern(seed, 300 * KIB));
    for _ in 0..2 {
        let region = a.link().register(before.len(), Access::READ_WRITE).await?;
        region.copy_from(0, &before)?;
        a.write_all(&region.remote().to_bytes()).await?;

        let mut handle = [0; RemoteRegion::ENCODED_LEN];
        b.read_exact(&mut handle).await?;
        let (remote, peer) = (RemoteRegion::from_bytes(&handle)?, b.link().peer()?);
        assert_same(&peer.read(vec![0; before.len()], remote).await?, &before);
        peer.write(after.clone(), remote)
            .completion(CompletionLevel::Delivered)
            .await?;
        exchange(&mut b, &mut a).await?;
        assert_same(&region.to_vec(), &after);
        (a, b) = (b, a);
    }
    Ok(())
}

async fn a_refused_transfer_fails_alone(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    let (good, revoked) = (
        b.link().register(8, Access::WRITE).await?,
        b.link().register(8, Access::WRITE).await?,
    );
    revoked.revoke();
    let peer = a.link().peer()?;
    let refused = peer.write([1; 8], revoked.remote()).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::PermissionDenied);
    peer.write([2; 8], good.remote()).await?;
    assert_eq!([revoked.to_vec(), good.to_vec()], [[0; 8], [2; 8]]);
    exchange(&mut a, &mut b).await
}

async fn atomics_and_large_transfers_pass_unread_bytes(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    tokio::try_join!(a.write_all(&[0; MIB]), b.write_all(&[0; MIB]))?;
    let use_memory = async |own: &FabricStream, other: &FabricStream| {
        let (region, bytes) = (
            other.link().register(20 * MIB, Access::READ_WRITE).await?,
            pattern(5, 20 * MIB),
        );
        let (peer, remote) = (own.link().peer()?, region.remote());
        assert_eq!(peer.atomic::<u64>(remote).fetch_add(3).await?, 0);
        assert_eq!(peer.atomic::<u64>(remote).load().await?, 3);
        peer.write(bytes.clone(), remote).await?;
        assert_same(&peer.read(vec![0; bytes.len()], remote).await?, &bytes);
        anyhow::Ok(())
    };
    tokio::try_join!(use_memory(&a, &b), use_memory(&b, &a)).map(drop)
}

async fn an_older_peer_on_the_socket_has_no_remote_memory(row: Row) -> Outcome {
    let (listener, _) = service(row).await?;
    let (_mock, a) = Mocks::new(row).await?.join(&listener).await?;
    let (kind, reason) = (ErrorKind::Unsupported, "too old");
    assert_fails(a.link().peer(), kind, &[&reason]);
    assert_fails(a.link().register(1, Access::READ).await, kind, &[&reason]);
    Ok(())
}

async fn a_link_sends_no_messages(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    let peer = a.link().peer()?.clone().with_timeout(AMPLE);
    for refusal in [
        peer.send_slice(b"small").await,
        peer.send_slice(&[0; 10 * KIB]).await,
        peer.try_send("x").map_err(Error::from),
        peer.send("x").tag(1).await.map(drop).map_err(Error::from),
    ] {
        assert_fails(refusal, InvalidInput, &[&"write messages to its stream"]);
    }
    exchange(&mut a, &mut b).await
}

/// Checks that each call that `peer` starts, and each wait on its domain, gives this error.
async fn all_fail(peer: &Peer, remote: RemoteRegion, kind: ErrorKind, words: &str) {
    let (domain, reserved) = (peer.domain(), peer.domain().assign_immediate());
    let (read, write) = (peer.read(vec![0; 8], remote), peer.write([9; 8], remote));
    let batch = peer.batch().write([9; 8], remote).build().immediate(1);
    let (arrivals, mut stream) = (domain.arrivals(), domain.arrivals());
    let outcomes = tokio::join!(
        async { Ok(read.await.map(drop)?) },
        async { Ok(write.await.map(drop)?) },
        async { Ok(batch.await.map(drop)?) },
        reserved.wait(1),
        async { arrivals.recv().await.map(drop) },
        async { stream.next().await.expect("it tells why").map(drop) },
    );
    let later = [
        peer.ready().await,
        peer.inject_write(b"x", remote, None).map(drop),
        peer.atomic::<u64>(remote).load().await.map(drop),
    ];
    for outcome in <[_; 6]>::from(outcomes).into_iter().chain(later) {
        assert_fails(outcome, kind, &[&words]);
    }
    assert!(stream.next().await.is_none());
}

/// The peer lives on, and so does a second stream between the same two domains.
async fn transfers_and_waits_fail_with_a_stream_that_is_reset(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, b) = connect_pair(&listener, &client).await?;
    let (mut c, mut d) = connect_pair(&listener, &client).await?;
    let (ours, theirs) = (
        a.link().register(8, Access::WRITE).await?,
        b.link().register(8, Access::READ_WRITE).await?,
    );
    let peer = a.link().peer()?.clone().with_timeout(NEVER);
    let reserved = peer.domain().assign_immediate();
    let write = b.link().peer()?.write([1; 8], ours.remote());
    write.immediate(reserved.value()).await?;
    // Neither of these is awaited when the stream fails.
    let held = peer.write([2; 8], theirs.remote()).after(pending()).start();
    let queued = peer.write(vec![3; 8], theirs.remote()).start();

    b.reset("no input");
    assert_fails(reserved.wait(2).await, ConnectionLost, &[&"no input"]);
    reserved.wait(1).await?;
    assert!(a.read_u8().await.is_err());
    assert_fails(
        held.await.map_err(Error::from),
        ConnectionLost,
        &[&"no input"],
    );
    assert_eq!(queued.await.unwrap_err().into_buffer(), Some(vec![3; 8]));
    all_fail(&peer, theirs.remote(), ConnectionLost, "no input").await;

    exchange(&mut c, &mut d).await?;
    let region = c.link().register(8, Access::WRITE).await?;
    let arrivals = peer.domain().unscoped().arrivals();
    let write = d.link().peer()?.write([4; 8], region.remote());
    write.immediate(7).await?;
    assert_eq!(arrivals.recv().await?, 7);
    assert_eq!(theirs.to_vec(), [0; 8], "nothing that failed has happened");
    Ok(())
}

async fn waits_end_with_a_stream_that_is_closed(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let region = a.link().register(8, Access::WRITE).await?;
    let reserved = a.link().peer()?.domain().assign_immediate();
    let write = b.link().peer()?.write([1; 8], region.remote());
    write.immediate(reserved.value()).await?;
    drop(b);
    assert_fails(reserved.wait(2).await, ConnectionLost, &[&"has ended"]);
    Ok(reserved.wait(1).await?)
}

async fn the_end_of_a_stream_overtakes_no_transfer(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for round in 0..40 {
        let (a, b) = connect_pair(&listener, &client).await?;
        let region = b.link().register(1, Access::WRITE).await?;
        let reserved = b.link().peer()?.domain().assign_immediate();
        let write = a.link().peer()?.write([round], region.remote());
        let write = write.immediate(reserved.value());
        if round % 2 == 0 {
            write.completion(CompletionLevel::Injected).await?;
            drop(a);
            reserved.wait(1).await?;
        } else {
            let write = write.start();
            reserved.wait(1).await?;
            drop(b);
            write.await?;
        }
        assert_eq!(region.to_vec(), [round]);
    }
    Ok(())
}

async fn exposes_a_region_on_a_stream(row: Row) -> Outcome {
    let listener = server(row)?.bind(row.any_port()).await?;
    println!("{}", listener.local_addr()?);
    let (mut stream, _) = listener.accept().await?;
    let region = stream.link().register(8, Access::READ_WRITE).await?;
    stream.write_all(&region.remote().to_bytes()).await?;
    pending().await
}

/// A stream to a process that is frozen, and that process's region.
async fn frozen_peer(
    row: Row,
    keep_alive: Duration,
) -> anyhow::Result<(Child, FabricStream, RemoteRegion)> {
    let mut child = Child::start(row, "exposes_a_region_on_a_stream")?;
    let (client, address) = (
        client(row)?.keep_alive(keep_alive),
        child.read_line().await?,
    );
    let mut stream = client.connect(address).await?;
    let mut handle = [0; RemoteRegion::ENCODED_LEN];
    stream.read_exact(&mut handle).await?;
    child.freeze_at_rest()?;
    Ok((child, stream, RemoteRegion::from_bytes(&handle)?))
}

async fn a_stream_that_is_reset_lets_go_of_reads_from_a_frozen_peer(row: Row) -> Outcome {
    let (_child, stream, remote) = frozen_peer(row, NEVER).await?;
    let (mut bytes, (owner, released)) = (vec![0_u8; 8], tokio::sync::oneshot::channel::<()>());
    // SAFETY: the owner has the only handle to the bytes.
    let memory = unsafe { fabric_async::ForeignMemory::new(bytes.as_mut_ptr(), 8, (bytes, owner)) };
    let region = stream.link().register(memory, Access::empty()).await?;
    // It keeps the endpoint open.
    let peer = stream.link().peer()?.clone();
    drop(peer.read(region, remote).start());
    stream.reset("it is frozen");
    // An orderly close would take 30 s.
    assert!(
        tokio::time::timeout(Duration::from_secs(20), released)
            .await?
            .is_err()
    );
    Ok(())
}

async fn transfers_and_waits_fail_when_the_peer_is_killed(row: Row) -> Outcome {
    let (child, stream, remote) = frozen_peer(row, NEVER).await?;
    let peer = stream.link().peer()?.clone().with_timeout(NEVER);
    // The provider may be the first to notice, and has its own words.
    let failing = all_fail(&peer, remote, ConnectionLost, "");
    tokio::join!(biased; failing, child.kill()).1
}

async fn transfers_and_waits_fail_at_the_keep_alive(row: Row) -> Outcome {
    let (_child, stream, remote) = frozen_peer(row, short_limit(row)).await?;
    let peer = stream.link().peer()?.clone().with_timeout(NEVER);
    all_fail(&peer, remote, TimedOut, "frozen or cut off").await;
    Ok(())
}
