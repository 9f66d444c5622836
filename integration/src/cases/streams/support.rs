//! What the cases of this subject share.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use fabric_async::net::{
    Channel, FabricListener, FabricListenerBuilder, FabricStream, FabricStreamBuilder,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::oneshot;

pub(crate) use crate::cases::connections::support::{
    BRIEF, assert_fails, block_thread_of, eventually,
};
pub(in crate::cases) use crate::cases::messages::{KIB, MIB, assert_same};
pub(in crate::cases) use crate::cases::pattern;
use crate::harness::{Outcome, Row, Suite, reliable, tcp};

/// A time limit that is not meant to run out.
pub(crate) const AMPLE: Duration = Duration::from_secs(50);
/// More than a stream can send while none of its sends completes.
pub(crate) const CLOGGING: usize = 6 * MIB;

/// A message that waits for the program even if its sender has closed.
pub(crate) const TOO_LARGE_TO_PREFETCH: usize = 4 * MIB + 1;

// The rows that a case can apply to. Here `reliable` includes the socket.

pub(crate) fn socket(row: &Row) -> bool {
    row.is_socket()
}

pub(crate) fn fabric(row: &Row) -> bool {
    reliable(row) && !socket(row)
}

pub(crate) fn shm(row: &Row) -> bool {
    row.provider == "shm"
}

pub(crate) fn local(row: &Row) -> bool {
    row.provider == "local"
}

/// One row for each way in which frames travel: a connection, the shared endpoints and the socket.
pub(crate) fn each_carrier(row: &Row) -> bool {
    tcp(row) || local(row) || shm(row) || socket(row)
}

/// Those on which a channel lends the message itself, rather than a copy.
pub(crate) fn lends_in_place(row: &Row) -> bool {
    shm(row)
        || ["local", "tcp", "verbs"]
            .iter()
            .any(|core| row.provider.starts_with(core))
}

/// The row that two sides choose by themselves when they cannot have shm.
pub(crate) fn best_without_shm(row: &Row) -> bool {
    match row.suite {
        Suite::Software => tcp(row),
        Suite::Layer => row.provider == "efa" && reliable(row),
        Suite::Verbs => row.provider == "verbs;ofi_rxm",
    }
}

/// A listener's settings that allow only the row, on a new domain.
pub(crate) fn server(row: Row) -> anyhow::Result<FabricListenerBuilder> {
    let builder = FabricListener::builder().handshake_timeout(AMPLE);
    Ok(match socket(&row) {
        true => builder.without_libfabric(),
        false => builder.domain(&row.domain()?),
    })
}

/// A client's settings that allow only the row, on a new domain.
pub(crate) fn client(row: Row) -> anyhow::Result<FabricStreamBuilder> {
    Ok(match socket(&row) {
        true => any_client().without_libfabric(),
        false => any_client().domain(&row.domain()?),
    })
}

/// A client that chooses by itself, and does not mistake a loaded machine for a provider's failure.
pub(crate) fn any_client() -> FabricStreamBuilder {
    let builder = FabricStream::builder().handshake_timeout(AMPLE);
    builder.fallback_timeout(AMPLE)
}

pub(crate) async fn service(row: Row) -> anyhow::Result<(FabricListener, FabricStreamBuilder)> {
    Ok((server(row)?.bind(row.any_port()).await?, client(row)?))
}

/// The client's end and the server's.
pub(crate) async fn connect_pair(
    listener: &FabricListener,
    client: &FabricStreamBuilder,
) -> anyhow::Result<(FabricStream, FabricStream)> {
    let stream = client.connect(listener.local_addr()?).await?;
    Ok((stream, listener.accept().await?.0))
}

/// Their listener is gone, which streams must not mind.
pub(crate) async fn pair(row: Row) -> anyhow::Result<(FabricStream, FabricStream)> {
    let (listener, client) = service(row).await?;
    let (a, b) = connect_pair(&listener, &client).await?;
    assert_on(row, &a);
    assert_on(row, &b);
    Ok((a, b))
}

pub(crate) async fn channel_pair(row: Row) -> anyhow::Result<(Channel, Channel)> {
    let (a, b) = pair(row).await?;
    Ok((Channel::new(a), Channel::new(b)))
}

#[track_caller]
pub(crate) fn assert_on(row: Row, stream: &FabricStream) {
    let provider = stream.transport().provider();
    assert_eq!(
        provider.map(|provider| (provider.name(), provider.endpoint_kind())),
        fabric(&row).then_some((row.provider, row.kind))
    );
}

/// Writes `len` bytes to one, and checks that the other reads them.
pub(crate) async fn pass(
    from: &mut (impl AsyncWrite + Unpin),
    to: &mut (impl AsyncRead + Unpin),
    len: usize,
) -> Outcome {
    let (sent, mut got) = (pattern(len, len), vec![0; len]);
    tokio::try_join!(from.write_all(&sent), to.read_exact(&mut got))?;
    assert_same(&got, &sent);
    Ok(())
}

/// Proves that the two are ends of one working link, for small frames and full ones.
pub(crate) async fn exchange(a: &mut FabricStream, b: &mut FabricStream) -> Outcome {
    pass(a, b, 100 * KIB).await?;
    pass(b, a, 100 * KIB).await
}

/// Checks that the peer sends `len` bytes back.
pub(crate) async fn expect_echo(stream: &mut FabricStream, len: usize) -> Outcome {
    let (reader, writer) = stream.split();
    pass(writer, reader, len).await
}

pub(crate) async fn echo(stream: FabricStream) -> io::Result<()> {
    let (mut reader, mut writer) = stream.into_split();
    tokio::io::copy_buf(&mut reader, &mut writer).await?;
    writer.shutdown().await
}

pub(crate) async fn read_to_end(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).await.map(|_| bytes)
}

/// A message, and a receiver that fails once nobody has the message's bytes.
pub(crate) fn watched(bytes: Vec<u8>) -> (Bytes, oneshot::Receiver<()>) {
    struct Watched(
        Vec<u8>,
        #[expect(dead_code, reason = "held to be dropped")] oneshot::Sender<()>,
    );
    impl AsRef<[u8]> for Watched {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let (watch, freed) = oneshot::channel();
    (Bytes::from_owner(Watched(bytes, watch)), freed)
}

/// Checks that `wanted` is the channel's next message.
pub(crate) async fn expect_message(channel: &mut Channel, wanted: &[u8]) -> Outcome {
    let message = channel.recv().await?;
    assert_same(&message.expect("the channel has not ended"), wanted);
    Ok(())
}
