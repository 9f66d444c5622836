//! Listeners, connections and their messages.

use std::time::Duration;

use fabric_async::{Connection, ErrorKind, Listener, ReceiveBuffers, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub(crate) async fn handshake() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr();
    // ANCHOR: handshake
    let server = async {
        loop {
            let request = listener.request().await?;
            match request.handshake_data() {
                b"version 2" => return request.accept_with(b"welcome"),
                _ => request.reject(b"please upgrade")?,
            }
        }
    };
    let clients = async {
        let old = Connection::builder().handshake_data("version 1");
        let refusal = old.connect(address).await.unwrap_err();
        assert_eq!(refusal.rejection_data().unwrap(), b"please upgrade");

        let new = Connection::builder().handshake_data("version 2");
        new.connect(address).await
    };
    let (_server, client) = tokio::try_join!(server, clients)?;
    assert_eq!(client.handshake_data(), b"welcome");
    // ANCHOR_END: handshake
    Ok(())
}

pub(crate) async fn buffers() -> Result<()> {
    let (client, server) = pair(ReceiveBuffers::default()).await?;
    // ANCHOR: buffers
    // A send owns its buffer, and gives it back for the next use.
    let bytes: Vec<u8> = client.send(b"owned".to_vec()).await?;

    // A borrowed slice is copied.
    client.send_slice(&bytes[..3]).await?;

    // A buffer from the domain's pool is registered, so no provider needs a copy of it.
    let mut buffer = client.domain().buffer(6).await?;
    buffer.copy_from_slice(b"pooled");
    client.send(buffer).await?;

    // Several buffers can make one message.
    client.send_vectored(vec!["head", "+", "body"]).await?;

    for expected in ["owned", "own", "pooled", "head+body"] {
        assert_eq!(server.recv().await?.unwrap(), expected);
    }
    // ANCHOR_END: buffers
    Ok(())
}

pub(crate) async fn message_size() -> Result<()> {
    // ANCHOR: message_size
    // Each side says what it can receive: here, four messages of 1 MiB.
    let large = ReceiveBuffers::pooled(1 << 20, 4);
    let listener = Listener::builder()
        .receive_buffers(large)
        .bind("127.0.0.1:0")
        .await?;
    let (client, (server, _)) = tokio::try_join!(
        Connection::builder()
            .receive_buffers(large)
            .connect(listener.local_addr()),
        listener.accept()
    )?;

    client.send(vec![7; 1 << 20]).await?;
    assert_eq!(server.recv().await?.unwrap().len(), 1 << 20);
    // ANCHOR_END: message_size
    Ok(())
}

pub(crate) async fn own_buffers() -> Result<()> {
    let (client, server) = pair(ReceiveBuffers::caller_posted()).await?;
    // ANCHOR: own_buffers
    // The listener was built with `ReceiveBuffers::caller_posted()`. This posts the receive at once.
    let receive = server.recv_into(Vec::with_capacity(4096));
    client.send("in place").await?;

    let buffer = receive.await?.unwrap().into_buffer();
    assert_eq!(buffer, b"in place");
    // ANCHOR_END: own_buffers
    Ok(())
}

pub(crate) async fn back_pressure() -> Result<()> {
    let (client, server) = pair(ReceiveBuffers::default()).await?;
    let producer = async {
        // ANCHOR: back_pressure
        for _ in 0..1000 {
            let mut message = vec![0; 16 * 1024];
            // Either the message is on its way, or it comes back and nothing was sent.
            while let Err(refusal) = client.try_send(message) {
                if refusal.kind() != ErrorKind::WouldBlock {
                    return Err(refusal.into());
                }
                message = refusal.into_buffer().unwrap();
                client.ready().await?;
            }
        }
        // This waits until all of them have been delivered.
        client.shutdown().await?;
        // ANCHOR_END: back_pressure
        Ok(())
    };
    let consumer = async {
        let mut count = 0;
        while server.recv().await?.is_some() {
            count += 1;
        }
        Result::Ok(count)
    };
    assert_eq!(tokio::try_join!(producer, consumer)?.1, 1000);
    Ok(())
}

pub(crate) async fn select() -> Result<()> {
    let (client, connection) = pair(ReceiveBuffers::default()).await?;
    let tcp_listener = TcpListener::bind("127.0.0.1:0").await?;
    let mut tcp_client = TcpStream::connect(tcp_listener.local_addr()?).await?;
    let (mut tcp, _) = tcp_listener.accept().await?;
    client.send("over the fabric").await?;
    tcp_client.write_u8(42).await?;

    // ANCHOR: select
    let (mut message, mut byte) = (None, None);
    let mut heartbeat = tokio::time::interval(Duration::from_millis(1));
    while message.is_none() || byte.is_none() {
        // A receive that loses the race loses no message.
        tokio::select! {
            received = connection.recv() => message = received?,
            read = tcp.read_u8() => byte = Some(read?),
            _ = heartbeat.tick() => connection.send_slice(b"still here").await?,
        }
    }
    assert_eq!(message.unwrap(), "over the fabric");
    assert_eq!(byte, Some(42));
    // ANCHOR_END: select
    Ok(())
}

/// A client, and the server's end of its connection, which receives as `receive_buffers` says.
pub(crate) async fn pair(receives: ReceiveBuffers) -> Result<(Connection, Connection)> {
    let builder = Listener::builder().receive_buffers(receives);
    let listener = builder.bind("127.0.0.1:0").await?;
    let connecting = Connection::connect(listener.local_addr());
    let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    Ok((client, server))
}
