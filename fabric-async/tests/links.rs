//! What a stream's two ends know of each other, on each kind of transport.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use fabric_async::net::{FabricListener, FabricStream};

async fn in_time(test: impl Future<Output = io::Result<()>>) {
    let outcome = tokio::time::timeout(Duration::from_secs(60), test).await;
    outcome.expect("the test timed out").unwrap();
}

/// A client's end and a server's end on each transport that has a handshake.
async fn pairs() -> io::Result<Vec<(FabricStream, FabricStream)>> {
    let listener = FabricListener::bind("127.0.0.1:0").await?;
    let mut pairs = Vec::new();
    for builder in [
        FabricStream::builder().provider("shm"),
        FabricStream::builder().provider("tcp"),
        FabricStream::builder().without_libfabric(),
    ] {
        let client = builder.connect(listener.local_addr()?).await?;
        pairs.push((client, listener.accept().await?.0));
    }
    Ok(pairs)
}

#[tokio::test]
async fn a_link_has_one_id_and_shares_it_with_no_other() {
    in_time(async {
        let mut ids = HashSet::new();
        for (client, server) in pairs().await?.into_iter().chain(pairs().await?) {
            assert_eq!(client.link().id(), server.link().id());
            assert!(ids.insert(client.link().id()), "{client:?}");
        }
        Ok(())
    })
    .await;
}
