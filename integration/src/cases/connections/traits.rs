//! Handles are `Clone`, `Send` and `Sync`, and futures are `Send`. Compiling this is the test.

#![allow(dead_code, reason = "nothing here has to run")]

use fabric_async::net::*;
use fabric_async::*;

macro_rules! assert_bounds {
    ($([$($bound:tt)+] $($Type:ty),+;)+) => {$(
        const _: fn() = || {
            fn check<T: Send + Sync + std::fmt::Debug + 'static + $($bound)+>() {}
            $(check::<$Type>();)+
        };
    )+};
}

assert_bounds! {
    [Clone] Domain, Listener, Connection, Endpoint, Peer, Region, Counter, RemoteAtomic<u64>;
    [Clone] DomainBuilder, ListenerBuilder, ConnectionBuilder, EndpointBuilder;
    [Clone] Provider, Address, RemoteRegion, PeerId, Envelope, Filter, ReceiveBuffers, Error;
    [Unpin] Request, Message, Buffer, Immediate, Batch<Buffer>, Received<Buffer>, Cancelled<Buffer>;
    [Future + Unpin] Transfer<Vec<u8>>, PostedReceive<Buffer>, JoinHandle<()>;
    [futures::Stream + Unpin] Incoming, Messages, Arrivals;
    [std::error::Error] Error, TransferError<Buffer>, JoinError;
    [Clone] FabricListenerBuilder, FabricStreamBuilder, Link, Transport;
    [Unpin] Assist, Dispatcher, FabricListener;
    [tokio::io::AsyncBufRead + Unpin] FabricStream, OwnedReadHalf;
    [tokio::io::AsyncWrite + Unpin] FabricStream, OwnedWriteHalf;
    [futures::Stream + Unpin] FabricIncoming, Channel, ChannelReceiver;
    [futures::Sink<bytes::Bytes> + Unpin] Channel, ChannelSender;
}

/// An `async` block is `Send` only if all that it awaits is.
fn futures_are_send(
    (domain, listener, connection, endpoint): (Domain, Listener, Connection, Endpoint),
    (counter, immediate, receive): (Counter, Immediate, PostedReceive<Vec<u8>>),
    atomic: RemoteAtomic<u64>,
) -> impl Future<Output = Result<()>> + Send {
    let (text, access, filter) = ("", Access::READ_WRITE, Filter::untagged());
    async move {
        domain.buffer(1).await?;
        domain.register(1, access).await?;
        domain.arrivals().recv().await?;
        domain.shutdown().await;

        Listener::bind(text).await?;
        listener.accept().await?;
        listener.request().await?.accept()?;

        Connection::connect(text).await?;
        connection.send_slice(&[]).await?;
        connection.ready().await?;
        connection.recv().await?;
        connection.peek(filter).await?;
        connection.register(1, access).await?;
        connection.shutdown().await?;

        Endpoint::bind(text).await?;
        Endpoint::builder().open().await?;
        endpoint.recv().await?;
        endpoint.peek(filter).await?;
        endpoint.register(1, access).await?;
        endpoint.shutdown().await?;

        counter.wait(1).await?;
        immediate.wait(1).await?;
        receive.cancel().await?;
        atomic.load().await?;
        atomic.load_slice(1).await?;
        atomic.apply(AtomicOp::Sum, 1).await?;
        atomic.apply_slice(AtomicOp::Sum, &[1]).await?;
        atomic.fetch_add(1).await?;
        atomic.fetch_slice(AtomicOp::Sum, &[1]).await?;
        atomic.compare_exchange(0, 1).await?.ok();
        Ok(())
    }
}

fn futures_of_streams_are_send(
    connection: Connection,
) -> impl Future<Output = std::io::Result<()>> + Send {
    let text = "";
    async move {
        FabricListener::bind(text).await?.accept().await?;
        FabricStream::from_connection(connection).await?;
        let stream = FabricStream::connect(text).await?;
        stream.peek(&mut []).await?;
        stream.link().register(1, Access::READ).await?;

        let mut channel = Channel::new(stream);
        channel.send(text).await?;
        channel.recv().await?;
        channel.close().await
    }
}
