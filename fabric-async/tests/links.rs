//! What a stream's two ends know of each other, on each kind of transport.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use fabric_async::net::{FabricListener, FabricStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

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

#[tokio::test]
async fn a_reset_is_an_error_with_its_reason() {
    in_time(async {
        for (mut client, server) in pairs().await? {
            server.reset("the disk is full");
            let error = client.read(&mut [0]).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset, "{client:?}");
            assert!(error.to_string().contains("the disk is full"), "{error}");
        }
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_plain_client_is_reset_too() {
    in_time(async {
        let builder = FabricListener::builder().plain_tcp(Duration::from_secs(60));
        let listener = builder.without_libfabric().bind("127.0.0.1:0").await?;
        let mut client = TcpStream::connect(listener.local_addr()?).await?;
        client.write_all(b"?").await?;
        listener.accept().await?.0.reset("unheard");
        let error = client.read(&mut [0]).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        Ok(())
    })
    .await;
}
