//! A reliable, ordered link to one peer.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use fabric_rt::internal::{EndpointHandle, endpoint_of};
use fabric_rt::{
    Access, Domain, EndpointKind, Envelope, Error, ErrorKind, Filter, Message, Messages,
    PostedReceive, ReceiveBuffers, Registrable, Result, Source, Target, Transfer, TransferError,
};

use crate::Annotate;
use crate::Peer;
use crate::host_port::{self, HostPort};
use crate::setup::{Setup, setup_methods};

/// A connection to one peer, which carries whole messages reliably and in order.
///
/// A client makes one with [`connect`](Self::connect), and a server gets one from a
/// [`Listener`](crate::Listener). Clones share the connection, and any number of tasks may send and receive
/// at the same time. To read, write or atomically update the other side's memory, use [`peer`](Self::peer).
///
/// When the last handle is dropped, a [`shutdown`](Self::shutdown) starts in the background. A transfer that
/// still exists counts as a handle.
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
#[doc(alias = "FI_EP_MSG")]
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

/// Configures outgoing [`Connection`]s. One builder can make any number of them.
///
/// This example lets both sides exchange messages of 1 MiB, where the default limit is 64 KiB:
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use std::time::Duration;
///
/// use fabric_async::{Connection, Listener, ReceiveBuffers};
///
/// let large = ReceiveBuffers::pooled(1 << 20, 4);
/// let listener = Listener::builder().receive_buffers(large).bind("127.0.0.1:0").await?;
/// let builder = Connection::builder().receive_buffers(large).connect_timeout(Duration::from_secs(20));
/// let (client, (server, _)) = tokio::try_join!(builder.connect(listener.local_addr()), listener.accept())?;
///
/// let (sent, received) = tokio::join!(client.send(vec![7_u8; 1 << 20]), server.recv());
/// assert_eq!(received?.unwrap(), sent?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConnectionBuilder {
    setup: Setup,
    data: Vec<u8>,
}

impl Connection {
    /// Connects to a [`Listener`](crate::Listener), and waits until it has accepted the connection.
    ///
    /// This tries RDMA hardware first, and then tcp. It uses the default settings, which
    /// [`builder`](Self::builder) lets you change.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Connection, Listener};
    ///
    /// let listener = Listener::bind("127.0.0.1:0").await?;
    /// let (client, _accepted) = tokio::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
    /// assert_eq!(client.peer_addr(), listener.local_addr());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if nothing listens at the address, or the
    ///   listener rejects the request.
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if the listener does not answer within 10 s.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address is malformed, and
    ///   [`AddrNotAvailable`](crate::ErrorKind::AddrNotAvailable) if the host name is unknown.
    /// - [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded, and
    ///   [`NoProvider`](crate::ErrorKind::NoProvider) if no provider offers connections.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future withdraws the request. If the listener had already accepted it, the listener's
    /// side sees the connection end.
    #[doc(alias = "fi_connect")]
    pub async fn connect(address: impl HostPort) -> Result<Self> {
        Self::builder().connect(address).await
    }

    /// Returns a builder, with which you can choose the provider, the receive buffers and the time limits.
    pub fn builder() -> ConnectionBuilder {
        ConnectionBuilder::default()
    }

    /// Sends `buffer` as one message. The [`Transfer`] owns the buffer, and returns it when the send
    /// completes.
    ///
    /// Nothing is sent until the transfer is polled or [started](Transfer::start). By default, completion
    /// means that the buffer can be reused, and not that the peer has received the message. A small message
    /// is injected, which means that the provider copies it and the send completes immediately.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// let mut buffer = client.send(b"first".to_vec()).await?;
    /// buffer.copy_from_slice(b"again");
    /// client.send(buffer).await?;
    ///
    /// assert_eq!(server.recv().await?.unwrap(), "first");
    /// assert_eq!(server.recv().await?.unwrap(), "again");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer fails with [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the message exceeds
    /// the provider's limit or [`max_send_size`](ConnectionBuilder::max_send_size), with
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) or [`TimedOut`](crate::ErrorKind::TimedOut) if
    /// the peer is gone, and with [`Closed`](crate::ErrorKind::Closed) after a shutdown. The error holds the
    /// buffer, unless the provider may still be using it.
    ///
    /// # Cancel safety
    ///
    /// If the transfer is dropped while it is still queued behind others, nothing is sent. Otherwise the
    /// whole message is sent, and the library keeps the buffer for as long as the provider needs it.
    #[doc(alias("fi_send", "fi_inject"))]
    #[inline]
    pub fn send<B: Source>(&self, buffer: B) -> Transfer<B> {
        self.peer.send(buffer)
    }

    /// Sends the contents of `buffers`, one after another, as a single message.
    ///
    /// If there are more buffers than the provider can gather in one operation, the library copies them.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// client.send_vectored(vec!["head", "+", "body"]).await?;
    /// assert_eq!(server.recv().await?.unwrap(), "head+body");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer fails with [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the total size
    /// exceeds the provider's limit or [`max_send_size`](ConnectionBuilder::max_send_size), with
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) or [`TimedOut`](crate::ErrorKind::TimedOut) if
    /// the peer is gone, and with [`Closed`](crate::ErrorKind::Closed) after a shutdown.
    ///
    /// # Cancel safety
    ///
    /// If the transfer is dropped while it is still queued behind others, nothing is sent. Otherwise the
    /// whole message is sent.
    #[doc(alias = "fi_sendv")]
    pub fn send_vectored<B: Source>(&self, buffers: Vec<B>) -> Transfer<Vec<B>> {
        self.peer.send_vectored(buffers)
    }

    /// Sends a copy of `bytes` as one message. Use this when you cannot give up ownership of the buffer.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// let line = String::from("borrowed bytes");
    /// client.send_slice(&line.as_bytes()[..8]).await?;
    /// assert_eq!(server.recv().await?.unwrap(), "borrowed");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the message exceeds the provider's
    /// limit or [`max_send_size`](ConnectionBuilder::max_send_size),
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) or [`TimedOut`](crate::ErrorKind::TimedOut) if
    /// the peer is gone, and [`Closed`](crate::ErrorKind::Closed) after a shutdown.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, either the whole message is sent or none of it is. Use
    /// [`try_send`](Self::try_send) if you need to know which.
    #[inline]
    pub async fn send_slice(&self, bytes: &[u8]) -> Result<()> {
        self.peer.send_slice(bytes).await
    }

    /// Starts to send `buffer` as one message, unless too many transfers are already in flight.
    ///
    /// After `Ok`, the whole message is sent in the background unless the connection breaks.
    /// [`shutdown`](Self::shutdown) waits for it, and reports a failure.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::ErrorKind;
    ///
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// let mut message = b"hello".to_vec();
    /// while let Err(error) = client.try_send(message) {
    ///     if error.kind() != ErrorKind::WouldBlock {
    ///         return Err(error.into());
    ///     }
    ///     message = error.into_buffer().unwrap();
    ///     client.ready().await?;
    /// }
    /// assert_eq!(server.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`WouldBlock`](crate::ErrorKind::WouldBlock) if the send would have to wait. Await
    /// [`ready`](Self::ready), and then try again. Returns
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the message is too large for the provider or
    /// the peer. In both cases nothing was sent, and the error holds the buffer. It also fails if the
    /// connection has ended.
    pub fn try_send<B: Source>(&self, buffer: B) -> std::result::Result<(), TransferError<B>> {
        self.peer.try_send(buffer)
    }

    /// Waits until there is room for another transfer, so that [`try_send`](Self::try_send) is likely to
    /// succeed. Another task may use the room first.
    ///
    /// # Errors
    ///
    /// Fails if the connection has been shut down or has broken.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because it reserves nothing.
    pub async fn ready(&self) -> Result<()> {
        self.peer.ready().await
    }

    /// Receives the next message. Returns `None` once the connection has ended and every message has been
    /// read.
    ///
    /// A message may be empty. As with TCP, a peer that is killed between two messages looks the same as one
    /// that closed the connection.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// client.send("one").await?;
    /// client.send("two").await?;
    /// client.shutdown().await?;
    ///
    /// let mut received = Vec::new();
    /// while let Some(message) = server.recv().await? {
    ///     received.push(message.to_vec());
    /// }
    /// assert_eq!(received, [b"one", b"two"]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) in place of a message that did not fit
    /// the [receive buffers](ConnectionBuilder::receive_buffers), and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the connection uses
    /// [`ReceiveBuffers::caller_posted`].
    ///
    /// The following errors come only after every message that had arrived has been returned:
    ///
    /// - [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if the connection broke during a transfer.
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if the peer stopped answering [keep-alive
    ///   probes](ConnectionBuilder::keep_alive).
    /// - [`Closed`](crate::ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, no message is lost, and the next call returns
    /// it.
    #[doc(alias = "fi_recv")]
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Message>>> + Send + Sync {
        self.handle().recv()
    }

    /// Returns a stream of the messages that [`recv`](Self::recv) would return. The stream ends when the
    /// connection does.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use futures_util::StreamExt;
    ///
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// client.send("hello").await?;
    /// client.shutdown().await?;
    ///
    /// let mut messages = server.messages();
    /// assert_eq!(messages.next().await.unwrap()?, "hello");
    /// assert!(messages.next().await.is_none());
    /// # Ok(()) }
    /// ```
    pub fn messages(&self) -> Messages {
        self.handle().messages()
    }

    /// Posts a receive into your own `buffer`. The receive is posted by this call, before the result is
    /// polled.
    ///
    /// The connection must have been built with [`ReceiveBuffers::caller_posted`]. Awaiting the result
    /// returns the buffer with the message in it, or `None` if the connection has ended.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Connection, Listener, ReceiveBuffers};
    ///
    /// let builder = Listener::builder().receive_buffers(ReceiveBuffers::caller_posted());
    /// let listener = builder.bind("127.0.0.1:0").await?;
    /// let (client, (server, _)) = tokio::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
    ///
    /// let receive = server.recv_into(Vec::with_capacity(4096));
    /// client.send("in place").await?;
    /// assert_eq!(receive.await?.unwrap().into_buffer(), b"in place");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The receive fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the connection has its own
    /// pool of receive buffers, and with [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the
    /// message does not fit `buffer`. It also fails if the connection breaks.
    ///
    /// # Cancel safety
    ///
    /// Dropping the [`PostedReceive`] cancels the receive. A message that had already matched it goes to the
    /// next receive.
    #[doc(alias = "fi_recv")]
    #[inline]
    pub fn recv_into<B: Target>(&self, buffer: B) -> PostedReceive<B> {
        self.recv_matching(buffer, Filter::untagged())
    }

    /// Posts a receive into `buffer` for a message that `filter` accepts. The receive is posted by this call,
    /// before the result is polled.
    ///
    /// A message goes to the oldest receive that accepts it. A filter without a tag needs
    /// [`ReceiveBuffers::caller_posted`]. Few providers support tags on connections, so tagged messages
    /// usually go through an [`Endpoint`](crate::Endpoint).
    ///
    /// # Errors
    ///
    /// The receive fails with [`Unsupported`](crate::ErrorKind::Unsupported) if the provider cannot apply the
    /// filter, and with [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the message does not fit
    /// `buffer`. It also fails if the connection breaks.
    ///
    /// # Cancel safety
    ///
    /// Dropping the [`PostedReceive`] cancels the receive. A message that had already matched it goes to the
    /// next receive that accepts it.
    #[doc(alias = "fi_trecv")]
    #[inline]
    pub fn recv_matching<B: Target>(&self, buffer: B, filter: Filter) -> PostedReceive<B> {
        self.handle().recv_into(buffer, filter)
    }

    /// Returns the size and tag of the oldest tagged message that `filter` accepts, without receiving the
    /// message.
    ///
    /// Only messages that have arrived and have not matched a receive are considered. If there is none, this
    /// returns `None` and does not wait for one.
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](crate::ErrorKind::Unsupported) if the provider has no tags on connections or
    /// cannot peek, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the filter has no tag.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because it leaves the message where it is.
    #[doc(alias = "FI_PEEK")]
    pub async fn peek(&self, filter: Filter) -> Result<Option<Envelope>> {
        self.handle().peek(filter).await
    }

    /// Returns the other end of the connection, through which you read, write and atomically update its
    /// memory.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Access;
    ///
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// let region = server.register(5, Access::WRITE).await?;
    /// client.peer().write("hello", region.remote()).await?;
    /// assert_eq!(region.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Registers memory, and gives the peer `access` to it.
    ///
    /// Pass a length to get new zeroed memory, or pass [memory that you already have](Registrable). The peer
    /// needs the region's [`remote`](crate::Region::remote) handle, which you can send in a message. On most
    /// providers, any peer of the same domain that has the handle can use it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Access, RemoteRegion};
    ///
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// let region = server.register(b"published".to_vec(), Access::READ).await?;
    /// server.send(region.remote().to_bytes()).await?;
    ///
    /// let remote = RemoteRegion::from_bytes(&client.recv().await?.unwrap())?;
    /// let bytes = client.peer().read(Vec::with_capacity(9), remote).await?;
    /// assert_eq!(bytes, b"published");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Exhausted`](crate::ErrorKind::Exhausted) if the memory cannot be mapped or pinned, or if the
    /// domain has reached its [held-back limit](crate::DomainBuilder::held_back_limit). Returns
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the memory is empty.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the memory.
    #[doc(alias("fi_mr_reg", "fi_mr_bind"))]
    pub async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        self.handle().register(memory, access).await
    }

    /// Waits until everything that was sent has been delivered, and then ends the connection in both
    /// directions.
    ///
    /// New transfers fail immediately. You can still receive the messages that have already arrived, after
    /// which [`recv`](Self::recv) returns `None`. Messages that arrive during the shutdown are dropped if you
    /// do not read them quickly enough. If the peer closes first, this succeeds unless a transfer is known to
    /// have failed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = fabric_async::Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// client.send("goodbye").await?;
    /// client.shutdown().await?;
    /// assert!(client.send("too late").await.is_err());
    ///
    /// assert_eq!(server.recv().await?.unwrap(), "goodbye");
    /// assert!(server.recv().await?.is_none());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`TimedOut`](crate::ErrorKind::TimedOut) if the peer does not take everything within the [time
    /// limit](ConnectionBuilder::timeout). If the connection broke, this returns the error that broke it. The
    /// connection is closed in either case.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the shutdown continues even if the future is dropped.
    #[doc(alias("fi_shutdown", "close"))]
    pub async fn shutdown(&self) -> Result<()> {
        self.handle().shutdown().await
    }

    /// Returns the address of this end of the connection.
    #[doc(alias = "fi_getname")]
    pub fn local_addr(&self) -> SocketAddr {
        self.ends.local
    }

    /// Returns the address of the other end of the connection.
    #[doc(alias = "fi_getpeer")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.ends.remote
    }

    /// Returns the data that the peer sent while the connection was being set up. It is empty if the peer
    /// sent none.
    ///
    /// On a server, this is what the client gave to [`ConnectionBuilder::handshake_data`]. On a client, it is
    /// what the server gave to [`Request::accept_with`](crate::Request::accept_with).
    pub fn handshake_data(&self) -> &[u8] {
        &self.ends.handshake_data
    }

    /// Returns the configuration of the buffers into which this end receives messages.
    pub fn receive_buffers(&self) -> ReceiveBuffers {
        self.handle().receive_buffers()
    }

    /// Returns the domain that the connection belongs to. [`Domain::provider`] tells you which provider was
    /// chosen.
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

    /// Sends `data` with the connection request, so that the listener can [inspect
    /// it](crate::Request::handshake_data) before it accepts or rejects the request.
    ///
    /// The limit is 256 bytes on tcp and 55 bytes on verbs. With more, connecting fails with
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge).
    pub fn handshake_data(mut self, data: impl Into<Vec<u8>>) -> Self {
        self.data = data.into();
        self
    }

    /// Sets how long to wait for the listener's answer. The limit applies to each address that is tried, and
    /// the default is 10 s.
    pub fn connect_timeout(mut self, limit: Duration) -> Self {
        self.setup.settings.handshake_limit = limit;
        self
    }

    /// Sets how soon the connection fails when the peer's host is down or unreachable. The default is 15 s,
    /// and the value must be between 3 s and one day.
    ///
    /// The peer's kernel or network card answers the keep-alive probes, so a peer whose program is merely
    /// busy does not fail the connection.
    ///
    /// On verbs, a transfer that is in flight fails when the card stops retrying it. On tcp, the failure can
    /// take up to four minutes if the peer had stopped reading long before, because TCP then sends probes
    /// only rarely.
    pub fn keep_alive(mut self, limit: Duration) -> Self {
        self.setup.settings.keep_alive = limit;
        self
    }

    /// Connects to a [`Listener`](crate::Listener), and waits until it has accepted the connection.
    ///
    /// Unless you have chosen a domain or a provider, this tries RDMA hardware first and then tcp. The future
    /// does not borrow the builder.
    ///
    /// # Errors
    ///
    /// - [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if nothing listens at the address, or the
    ///   listener rejects the request. [`Error::rejection_data`] has any data that came with the rejection.
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if the listener does not answer within the
    ///   [`connect_timeout`](Self::connect_timeout).
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address or a setting is malformed, and
    ///   [`AddrNotAvailable`](crate::ErrorKind::AddrNotAvailable) if the host name is unknown.
    /// - [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the handshake data exceeds the provider's
    ///   limit.
    /// - [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded, and
    ///   [`NoProvider`](crate::ErrorKind::NoProvider) if no provider matches.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the given domain does not serve connections.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future withdraws the request. If the listener had already accepted it, the listener's
    /// side sees the connection end.
    #[doc(alias = "fi_connect")]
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
