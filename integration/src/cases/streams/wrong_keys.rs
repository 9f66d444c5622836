//! An RMA transfer that the peer refuses makes some providers drop their link. Streams are spared.

use std::time::Duration;

use fabric_async::net::{Channel, FabricStream, Link};
use fabric_async::{Access, ErrorKind, RemoteRegion};
use futures::future::try_join_all;
use tokio::io::AsyncReadExt;

use super::support::*;
use crate::cases::memory::TABLE as MEMORY;
use crate::harness::{Outcome, Row, cases, connected};

cases! {
    |row| fabric(row) && refusal(row) == "ConnectionLost, link works" => [a_wrong_key_fails_only_its_transfer],
    |row| fabric(row) && connected(row) && refusal(row).ends_with("link closed") => [
        a_wrong_key_fails_only_the_stream_that_owns_the_connection,
    ],
}

fn refusal(row: &Row) -> &'static str {
    row.cell(MEMORY, "Refused read")
}

/// A region of `owner`'s that is no longer there.
async fn revoked(owner: &Link) -> anyhow::Result<RemoteRegion> {
    let region = owner.register(KIB, Access::READ_WRITE).await?;
    region.revoke();
    Ok(region.remote())
}

async fn a_wrong_key_fails_only_its_transfer(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    // No heartbeat may be what mends a stream.
    let client = client.keep_alive(Duration::from_secs(3600));
    let mut pairs = Vec::new();
    for _ in 0..3 {
        pairs.push(connect_pair(&listener, &client).await?);
    }
    let links = [pairs[0].0.link().clone(), pairs[0].1.link().clone()];
    let (c, d) = connect_pair(&listener, &client).await?;
    let (mut c, mut d) = (Channel::new(c), Channel::new(d));
    for round in 0..row.repeats(4).max(2) {
        let (peer, remote) = (
            links[round % 2].peer()?,
            revoked(&links[1 - round % 2]).await?,
        );
        let message = pattern(round, 2 * MIB);
        c.send(message.clone()).await?;
        // It is posted first, so all that follows is on its way when the link is dropped.
        let refused = peer.read(vec![0; KIB], remote).start();
        let both_ways = async |(a, b): &mut (FabricStream, FabricStream)| {
            let ((from_b, to_b), (from_a, to_a)) = (a.split(), b.split());
            tokio::try_join!(pass(to_b, from_a, 10), pass(to_a, from_b, 1500 * KIB))
        };
        let streams = try_join_all(pairs.iter_mut().map(both_ways));
        tokio::try_join!(streams, expect_message(&mut d, &message))?;
        assert_eq!(refused.await.unwrap_err().kind(), ErrorKind::ConnectionLost);
    }
    Ok(())
}

async fn a_wrong_key_fails_only_the_stream_that_owns_the_connection(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let (mut c, mut d) = connect_pair(&listener, &client).await?;
    let remote = revoked(d.link()).await?;
    let refused = c.link().peer()?.read(vec![0; KIB], remote).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionLost);
    assert_fails(c.read(&mut [0]).await, ErrorKind::ConnectionLost, &[&"key"]);
    assert!(d.read(&mut [0]).await.is_err());
    exchange(&mut a, &mut b).await
}
