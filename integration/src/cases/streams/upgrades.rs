//! Streams that are made of connections.

use fabric_async::net::FabricStream;
use fabric_async::{ErrorKind, ReceiveBuffers};
use tokio::io::AsyncWriteExt;

use super::support::*;
use crate::harness::{Outcome, Row, cases, connected, tcp};

cases! {
    connected => [a_connection_becomes_a_stream],
    tcp => [an_upgrade_needs_pooled_receives_and_a_willing_peer],
}

async fn a_connection_becomes_a_stream(row: Row) -> Outcome {
    for receives in [ReceiveBuffers::default(), ReceiveBuffers::pooled(256, 4)] {
        let (a, b) = row.pair_with(|link| link.receives = receives).await?;
        a.peer.send("a message first").await?;
        assert_eq!(*b.message().await?, *b"a message first");
        let ends = (a.connection().local_addr(), a.connection().peer_addr());
        let [a, b] = [a, b].map(|end| FabricStream::from_connection(end.connection().clone()));
        let (mut a, mut b) = tokio::try_join!(a, b)?;
        assert_on(row, &a);
        assert_eq!((a.local_addr()?, a.peer_addr()?), ends);

        let len = receives.message_size().expect("they are pooled") * 20;
        pass(&mut b, &mut a, len).await?;
        a.write_all(&pattern(1, len.min(MIB))).await?;
        drop(a);
        assert_same(&read_to_end(&mut b).await?, &pattern(1, len.min(MIB)));
    }
    Ok(())
}

async fn an_upgrade_needs_pooled_receives_and_a_willing_peer(row: Row) -> Outcome {
    for receives in [
        ReceiveBuffers::caller_posted(),
        ReceiveBuffers::pooled(255, 4),
    ] {
        let (a, _b) = row.pair_with(|link| link.receives = receives).await?;
        let made = FabricStream::from_connection(a.connection().clone()).await;
        assert_fails(made, ErrorKind::InvalidInput, &[&"at least 256 bytes"]);
    }
    let (a, b) = row.pair().await?;
    b.peer.send("hi").await?;
    let made = FabricStream::from_connection(a.connection().clone()).await;
    assert_fails(made, ErrorKind::InvalidData, &[&"it began with \"hi\""]);

    let (a, _silent) = row.pair().await?;
    let hasty = FabricStream::builder().handshake_timeout(BRIEF);
    assert_fails(
        hasty.upgrade(a.connection().clone()).await,
        ErrorKind::TimedOut,
        &[&"50ms"],
    );
    Ok(())
}
