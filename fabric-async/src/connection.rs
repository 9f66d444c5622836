//! A reliable, ordered link to one peer.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use fabric_rt::internal::{Annotate, EndpointHandle, endpoint_of};
use fabric_rt::{
    Access, Domain, EndpointKind, Envelope, Error, ErrorKind, Filter, Message, Messages, Receive,
    Receives, Registrable, Result, Source, Target, Transfer, TransferError,
};

use crate::Peer;
use crate::host_port::{self, HostPort};
use crate::setup::{Setup, setup_methods};

/// A link to one peer that carries whole messages, reliably and in order.
///
/// Clones share the link, and any number of tasks may send and receive at once. Reads, writes and
/// atomics go through [`peer`](Self::peer). Dropping the last handle, transfers included, starts a
/// [`shutdown`](Self::shutdown) in the background.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Connection, Listener};
///
/// let listener = Listener::bind("127.0.0.1:0").await?;
/// let connecting = Connection::connect(listener.local_addr());
/// let (client, (server, _address)) = tokio::try_join!(connecting, listener.accept())?;
///
/// client.send("ping").await?;
/// assert_eq!(server.recv().await?.unwrap(), "ping");
/// client.shutdown().await?;
/// assert!(server.recv().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Connection {
    peer: Peer,
    ends: Arc<Ends>,
}

struct Ends {
    local: SocketAddr,
    remote: SocketAddr,
    handshake_data: Vec<u8>,
}

/// Configures outgoing [`Connection`]s.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConnectionBuilder {
    setup: Setup,
    data: Vec<u8>,
}

impl Connection {
    /// Connects to a [`Listener`](crate::Listener) with the default settings; see
    /// [`ConnectionBuilder::connect`].
    ///
    /// # Errors
    ///
    /// As for [`ConnectionBuilder::connect`].
    ///
    /// # Cancel safety
    ///
    /// As for [`ConnectionBuilder::connect`].
    pub async fn connect(address: impl HostPort) -> Result<Self> {
        Self::builder().connect(address).await
    }

    /// Starts to configure a connection.
    pub fn builder() -> ConnectionBuilder {
        ConnectionBuilder::default()
    }

    /// Sends one message; see [`Peer::send`].
    #[inline]
    pub fn send<B: Source>(&self, buffer: B) -> Transfer<B> {
        self.peer.send(buffer)
    }

    /// Sends several buffers as one message; see [`Peer::send_vectored`].
    pub fn send_vectored<B: Source>(&self, buffers: Vec<B>) -> Transfer<Vec<B>> {
        self.peer.send_vectored(buffers)
    }

    /// Sends a copy of `bytes` as one message.
    ///
    /// # Errors
    ///
    /// As for [`Peer::send_slice`].
    ///
    /// # Cancel safety
    ///
    /// As for a [`Transfer`].
    #[inline]
    pub async fn send_slice(&self, bytes: &[u8]) -> Result<()> {
        self.peer.send_slice(bytes).await
    }

    /// Sends one message if that needs no waiting.
    ///
    /// # Errors
    ///
    /// As for [`Peer::try_send`].
    pub fn try_send<B: Source>(&self, buffer: B) -> std::result::Result<(), TransferError<B>> {
        self.peer.try_send(buffer)
    }

    /// Waits until [`try_send`](Self::try_send) is likely to succeed.
    ///
    /// # Errors
    ///
    /// Fails if the connection is over.
    ///
    /// # Cancel safety
    ///
    /// It reserves nothing, so dropping it loses nothing.
    pub async fn ready(&self) -> Result<()> {
        self.peer.ready().await
    }

    /// Takes the next message, which may be empty, or `None` once the stream has ended.
    ///
    /// As with TCP, a peer that is killed between messages looks like one that closed.
    ///
    /// # Errors
    ///
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) in place of a message that exceeded the
    /// [message size](crate::Receives). After the last message that arrived,
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link broke during a transfer,
    /// [`TimedOut`](ErrorKind::TimedOut) if the peer is [cut off](ConnectionBuilder::keep_alive), and
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no message: the next call gets it.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Message>>> + Send + Sync {
        self.handle().recv()
    }

    /// The results of [`recv`](Self::recv), as a stream.
    pub fn messages(&self) -> Messages {
        self.handle().messages()
    }

    /// Posts a receive into `buffer`, at once. The connection must have
    /// [`Receives::caller_posted`](crate::Receives::caller_posted).
    #[inline]
    pub fn recv_into<B: Target>(&self, buffer: B) -> Receive<B> {
        self.recv_matching(buffer, Filter::untagged())
    }

    /// Posts a receive for a message that `filter` accepts; see
    /// [`Endpoint::recv_matching`](crate::Endpoint::recv_matching). Few providers have tags on
    /// connections.
    #[inline]
    pub fn recv_matching<B: Target>(&self, buffer: B, filter: Filter) -> Receive<B> {
        self.handle().recv_into(buffer, filter)
    }

    /// Describes a tagged message that has no receive yet.
    ///
    /// # Errors
    ///
    /// As for [`Endpoint::peek`](crate::Endpoint::peek).
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so dropping it loses nothing.
    pub async fn peek(&self, filter: Filter) -> Result<Option<Envelope>> {
        self.handle().peek(filter).await
    }

    /// The other end, as the target of reads, writes and atomics.
    #[inline]
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Registers memory; see [`Domain::register`].
    ///
    /// # Errors
    ///
    /// As for [`Domain::register`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the memory.
    pub async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        self.handle().register(memory, access).await
    }

    /// Ends the connection in both directions, once all that was sent has been delivered.
    ///
    /// New transfers fail at once. Messages that have arrived can still be received, and are followed
    /// by the end of the stream; those that come meanwhile are dropped if the reader falls behind. If
    /// the peer closes first, this succeeds unless a transfer is known to have failed.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) if the peer does not take everything within the
    /// [time limit](ConnectionBuilder::timeout), or whatever broke the link. Either way it is closed.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the shutdown goes on.
    pub async fn shutdown(&self) -> Result<()> {
        self.handle().shutdown().await
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.ends.local
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.ends.remote
    }

    /// What the peer sent with its request, or with its acceptance of ours.
    pub fn handshake_data(&self) -> &[u8] {
        &self.ends.handshake_data
    }

    /// Where this end's messages go.
    pub fn receives(&self) -> Receives {
        self.handle().receives()
    }

    /// The domain that the connection is on.
    pub fn domain(&self) -> &Domain {
        self.handle().domain()
    }

    pub(crate) fn new(
        handle: &EndpointHandle,
        local: SocketAddr,
        remote: SocketAddr,
        handshake_data: Vec<u8>,
    ) -> Self {
        tracing::debug!(provider = handle.domain().provider().name(), %local, %remote, "connected");
        Self {
            peer: handle.connected_peer(),
            ends: Arc::new(Ends {
                local,
                remote,
                handshake_data,
            }),
        }
    }

    #[inline]
    fn handle(&self) -> &EndpointHandle {
        endpoint_of(&self.peer)
    }
}

impl ConnectionBuilder {
    setup_methods!();

    /// Sends `data` with the request, for the listener to see before it answers. tcp takes 256 bytes,
    /// and verbs 55.
    pub fn handshake_data(mut self, data: impl Into<Vec<u8>>) -> Self {
        self.data = data.into();
        self
    }

    /// Sets how long to wait for the listener's answer, at each address that is tried: 10 s by default.
    pub fn connect_timeout(mut self, limit: Duration) -> Self {
        self.setup.settings.handshake_limit = limit;
        self
    }

    /// Sets the time within which a peer whose host is down or cut off fails the connection: 15 s by default,
    /// and from 3 s to a day. The peer's kernel or card answers the probes, so its program may be busy.
    ///
    /// On verbs, a transfer that is in flight fails when the card gives up. On tcp, it can take up to four minutes if the peer had
    /// long stopped reading, because TCP then probes seldom.
    pub fn keep_alive(mut self, limit: Duration) -> Self {
        self.setup.settings.keep_alive = limit;
        self
    }

    /// Connects, and waits until the listener has accepted. Unless a domain or a provider is named,
    /// RDMA hardware is tried first and then tcp.
    ///
    /// # Errors
    ///
    /// [`ConnectionRefused`](ErrorKind::ConnectionRefused) if nobody listens or the listener
    /// [rejects](Error::rejection_data) the request, [`TimedOut`](ErrorKind::TimedOut),
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a malformed address, and
    /// [`NoLibrary`](ErrorKind::NoLibrary) or [`NoProvider`](ErrorKind::NoProvider).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future withdraws the request. A listener that had accepted sees the connection end.
    pub fn connect<A: HostPort>(
        &self,
        address: A,
    ) -> impl Future<Output = Result<Connection>> + Send + use<A> {
        let (builder, text) = (self.clone(), host_port::text_of(address));
        async move { builder.connect_to(&text).await }
    }

    async fn connect_to(&self, text: &str) -> Result<Connection> {
        let attempt = |domain: Domain, local: IpAddr, mut remote: SocketAddr| async move {
            // As with TCP, the wildcard stands for this host.
            if remote.ip().is_unspecified() {
                remote.set_ip(local);
            }
            let connecting =
                EndpointHandle::connect(&domain, &self.setup.settings, (local, remote), &self.data);
            let (handle, bound, data) = connecting.await.map_err(suspect_the_server)?;
            Ok(Connection::new(
                &handle,
                bound.unwrap_or((local, 0).into()),
                remote,
                data,
            ))
        };
        let connected =
            self.setup
                .place
                .try_each(text, EndpointKind::Connected, start_of_route, attempt);
        connected.await.during(format_args!("connect to {text}"))
    }
}

/// A server of another kind takes the TCP connection, and then hangs up or stays silent.
fn suspect_the_server(error: Error) -> Error {
    match error.kind() {
        ErrorKind::ConnectionLost | ErrorKind::TimedOut => error.with_hint(
            "a `Connection` needs a `Listener` on the same provider, not a `FabricListener` or a TCP server",
        ),
        _ => error,
    }
}

/// The local address from which the kernel would reach `remote`. Nothing is sent.
pub(crate) fn start_of_route(remote: SocketAddr) -> Result<IpAddr> {
    if remote.port() == 0 {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            "port 0 cannot be connected to",
        ));
    }
    let any: IpAddr = match remote {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect(remote)?;
    Ok(probe.local_addr()?.ip())
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("provider", &self.domain().provider().name())
            .field("local", &self.ends.local)
            .field("peer", &self.ends.remote)
            .finish()
    }
}
