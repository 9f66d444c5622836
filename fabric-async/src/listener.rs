//! A passive endpoint, and the requests that come to it.

use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use fabric_rt::internal::{self, PassiveEndpoint};
use fabric_rt::{Domain, EndpointKind, ErrorKind, Result};
use futures_core::Stream;

use crate::Annotate;
use crate::connection::{Connection, start_of_route};
use crate::host_port::{self, HostPort};
use crate::setup::{Setup, setup_methods};

/// Accepts [`Connection`]s at an address.
///
/// Clones share the listener. When the last clone and the last [`Request`] have been dropped, the address is
/// released and any waiting clients are refused. Connections that were already accepted stay open.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Connection, Listener};
///
/// let listener = Listener::bind("127.0.0.1:0").await?;
/// let address = listener.local_addr();
/// tokio::spawn(async move {
///     while let Ok((connection, _address)) = listener.accept().await {
///         tokio::spawn(async move { connection.send("welcome").await });
///     }
/// });
///
/// let client = Connection::connect(address).await?;
/// assert_eq!(client.recv().await?.unwrap(), "welcome");
/// # Ok(()) }
/// ```
#[doc(alias("fi_passive_ep", "fid_pep"))]
#[derive(Clone)]
pub struct Listener {
    passive: PassiveEndpoint,
}

/// Configures a [`Listener`], and the connections that it accepts.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::Listener;
///
/// let listener = Listener::builder().provider("tcp").backlog(64).bind("127.0.0.1:0").await?;
/// assert_eq!(listener.domain().provider().name(), "tcp");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenerBuilder {
    setup: Setup,
    backlog: usize,
}

/// A client's request to connect, which is waiting to be accepted or rejected.
///
/// [`Listener::request`] returns it. Dropping the request rejects it.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Connection, Listener};
///
/// let listener = Listener::bind("127.0.0.1:0").await?;
/// let server = async {
///     let request = listener.request().await?;
///     assert_eq!(request.handshake_data(), b"version 1");
///     request.reject(b"please upgrade")
/// };
/// let client = Connection::builder().handshake_data("version 1");
/// let (rejected, refusal) = tokio::join!(server, client.connect(listener.local_addr()));
/// rejected?;
/// assert_eq!(refusal.unwrap_err().rejection_data().unwrap(), b"please upgrade");
/// # Ok(()) }
/// ```
#[doc(alias = "FI_CONNREQ")]
#[derive(Debug)]
#[must_use = "dropping a request rejects it"]
pub struct Request(internal::Request);

/// A [`Stream`] of the connections that a [`Listener`] accepts. [`Listener::into_incoming`] returns it.
///
/// The stream ends when the domain shuts down. It continues after any other error.
#[must_use = "a stream does nothing unless it is polled"]
pub struct Incoming {
    listener: Listener,
    next: Option<Pin<Box<dyn Future<Output = Result<Connection>> + Send + Sync>>>,
}

impl Listener {
    /// Listens at `address` with the default settings. Port 0 chooses any free port.
    ///
    /// The listener uses RDMA hardware if the hardware has the address, and tcp otherwise. Use
    /// [`builder`](Self::builder) to choose the provider or change a setting.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Listener;
    ///
    /// let listener = Listener::bind("127.0.0.1:0").await?;
    /// assert_ne!(listener.local_addr().port(), 0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`AddrInUse`](crate::ErrorKind::AddrInUse) if the port is taken.
    /// - [`AddrNotAvailable`](crate::ErrorKind::AddrNotAvailable) if the address is not one of this host's,
    ///   or the host name is unknown.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address is malformed.
    /// - [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded, and
    ///   [`NoProvider`](crate::ErrorKind::NoProvider) if no provider offers connections.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
    #[doc(alias = "fi_listen")]
    pub async fn bind(address: impl HostPort) -> Result<Self> {
        Self::builder().bind(address).await
    }

    /// Returns a builder, with which you can choose the provider, the backlog and the settings of accepted
    /// connections.
    pub fn builder() -> ListenerBuilder {
        ListenerBuilder::default()
    }

    /// Waits for the next client and accepts it. Returns the connection and the client's address.
    ///
    /// To inspect a client before you accept it, use [`request`](Self::request).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Connection, Listener};
    ///
    /// let listener = Listener::bind("127.0.0.1:0").await?;
    /// let connecting = Connection::connect(listener.local_addr());
    /// let (_client, (connection, address)) = tokio::try_join!(connecting, listener.accept())?;
    /// assert_eq!(connection.peer_addr(), address);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Exhausted`](crate::ErrorKind::Exhausted) if memory or file descriptors have run out. That
    /// client is refused, and the listener keeps working. Returns [`Closed`](crate::ErrorKind::Closed) if the
    /// domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, no client is lost, and the next call accepts it.
    #[doc(alias = "fi_accept")]
    pub async fn accept(&self) -> Result<(Connection, SocketAddr)> {
        loop {
            let request = self.request().await?;
            let peer = request.peer_addr();
            match request.accept() {
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::ConnectionLost | ErrorKind::ConnectionRefused
                    ) =>
                {
                    tracing::debug!(%peer, %error, "a client left before it was accepted");
                }
                accepted => return Ok((accepted?, peer)),
            }
        }
    }

    /// Waits for the next client's [`Request`], which you can inspect before you accept or reject it.
    ///
    /// # Errors
    ///
    /// Returns [`Closed`](crate::ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, no request is lost, and the next call returns
    /// it.
    pub async fn request(&self) -> Result<Request> {
        let request = self.passive.request().await;
        request
            .map(Request)
            .during("accept")
            .on(self.domain().provider())
    }

    /// Turns the listener into a stream of accepted connections. To keep using the listener as well, clone it
    /// first.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Connection, Listener};
    /// use futures_util::StreamExt;
    ///
    /// let listener = Listener::bind("127.0.0.1:0").await?;
    /// let address = listener.local_addr();
    /// let mut incoming = listener.into_incoming();
    ///
    /// let (client, accepted) = tokio::join!(Connection::connect(address), incoming.next());
    /// let (client, server) = (client?, accepted.unwrap()?);
    /// client.send("hello").await?;
    /// assert_eq!(server.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    pub fn into_incoming(self) -> Incoming {
        Incoming {
            listener: self,
            next: None,
        }
    }

    /// Returns the address that the listener is bound to. If you asked for port 0, this has the port that was
    /// chosen.
    #[doc(alias = "fi_getname")]
    pub fn local_addr(&self) -> SocketAddr {
        self.passive.address()
    }

    /// Returns the domain that the listener and its connections belong to.
    pub fn domain(&self) -> &Domain {
        self.passive.domain()
    }
}

impl Default for ListenerBuilder {
    fn default() -> Self {
        Self {
            setup: Setup::default(),
            backlog: 1024,
        }
    }
}

impl ListenerBuilder {
    setup_methods!();

    /// Sets how many clients may wait to be accepted. Any further clients are refused. The default is 1024,
    /// and 0 is treated as 1.
    pub fn backlog(mut self, clients: usize) -> Self {
        self.backlog = clients.max(1);
        self
    }

    /// Sets how soon an accepted connection fails when the client's host is down or unreachable. The default
    /// is 15 s, and the value must be between 3 s and one day.
    ///
    /// The client's kernel or network card answers the keep-alive probes, so a client whose program is merely
    /// busy does not fail the connection.
    /// [`ConnectionBuilder::keep_alive`](crate::ConnectionBuilder::keep_alive) describes the cases in which a
    /// failure takes longer.
    pub fn keep_alive(mut self, limit: Duration) -> Self {
        self.setup.settings.keep_alive = limit;
        self
    }

    /// Listens at `address`. Port 0 chooses any free port.
    ///
    /// A listener serves one provider. On RDMA hardware it also serves only one device, and a wildcard
    /// address chooses the first device. On a host that has several, give the device's address or a
    /// [`domain`](Self::domain).
    ///
    /// # Errors
    ///
    /// - [`AddrInUse`](crate::ErrorKind::AddrInUse) if the port is taken.
    /// - [`AddrNotAvailable`](crate::ErrorKind::AddrNotAvailable) if the address is not one of this host's,
    ///   or the host name is unknown.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address or a setting is malformed.
    /// - [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded, and
    ///   [`NoProvider`](crate::ErrorKind::NoProvider) if no provider matches.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the given domain does not serve connections.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
    #[doc(alias = "fi_listen")]
    pub async fn bind(&self, address: impl HostPort) -> Result<Listener> {
        let text = host_port::text_of(address);
        let attempt = |domain: Domain, _, address| async move {
            let passive =
                PassiveEndpoint::bind(&domain, &self.setup.settings, address, self.backlog)?;
            tracing::debug!(provider = domain.provider().name(), address = %passive.address(), "listening");
            Ok(Listener { passive })
        };
        let bound = self.setup.place.try_each(
            &text,
            EndpointKind::Connected,
            |address| Ok(address.ip()),
            attempt,
        );
        bound.await.during(format_args!("bind {text}"))
    }
}

impl Request {
    /// Returns the client's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer()
    }

    /// Returns the [data that the client sent](crate::ConnectionBuilder::handshake_data) with the request. It
    /// is empty if the client sent none.
    pub fn handshake_data(&self) -> &[u8] {
        self.0.data()
    }

    /// Accepts the client, and returns the connection.
    ///
    /// You can use the connection immediately. If the client has left in the meantime, either this call fails
    /// or the connection soon ends.
    ///
    /// # Errors
    ///
    /// Returns [`Exhausted`](crate::ErrorKind::Exhausted) if memory or file descriptors have run out, in
    /// which case the client is refused. It may return [`ConnectionLost`](crate::ErrorKind::ConnectionLost)
    /// or [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if the client has left.
    #[doc(alias = "fi_accept")]
    pub fn accept(self) -> Result<Connection> {
        self.accept_with(&[])
    }

    /// Accepts the client and sends it `data`, which it reads with [`Connection::handshake_data`].
    ///
    /// You can use the connection immediately. If the client has left in the meantime, either this call fails
    /// or the connection soon ends.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Connection, Listener};
    ///
    /// let listener = Listener::bind("127.0.0.1:0").await?;
    /// let server = async { listener.request().await?.accept_with(b"welcome") };
    /// let (client, _server) = tokio::try_join!(Connection::connect(listener.local_addr()), server)?;
    /// assert_eq!(client.handshake_data(), b"welcome");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if `data` exceeds the provider's limit,
    /// which is 256 bytes on tcp and 55 bytes on verbs. Returns [`Exhausted`](crate::ErrorKind::Exhausted) if
    /// memory or file descriptors have run out. In both cases the client is refused. It may return
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) or
    /// [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if the client has left.
    pub fn accept_with(mut self, data: &[u8]) -> Result<Connection> {
        let accepted = self.0.accept(data);
        let (listener, peer) = (self.0.listener(), self.peer_addr());
        let handle = accepted
            .during(format_args!("accept {peer}"))
            .on(listener.domain().provider())?;
        let bound = handle
            .local_address()
            .ok()
            .and_then(|address| address.socket_addr());
        let mut local = bound.unwrap_or(listener.address());
        // sockets repeats the listener's wildcard.
        if local.ip().is_unspecified()
            && let Ok(ip) = start_of_route(peer)
        {
            local.set_ip(ip);
        }
        Ok(Connection::new(
            &handle,
            local,
            peer,
            self.handshake_data().to_vec(),
        ))
    }

    /// Rejects the client and sends it `data`, which it reads with
    /// [`Error::rejection_data`](crate::Error::rejection_data).
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if `data` exceeds the provider's limit.
    /// The client is then rejected without the data.
    #[doc(alias = "fi_reject")]
    pub fn reject(mut self, data: &[u8]) -> Result<()> {
        let (rejected, peer) = (self.0.reject(data), self.peer_addr());
        tracing::debug!(%peer, "rejected a client");
        rejected
            .during(format_args!("reject {peer}"))
            .on(self.0.listener().domain().provider())
    }
}

impl Stream for Incoming {
    type Item = Result<Connection>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { listener, next } = self.get_mut();
        let accepting = next.get_or_insert_with(|| {
            let listener = listener.clone();
            Box::pin(async move { Ok(listener.accept().await?.0) })
        });
        let accepted = ready!(accepting.as_mut().poll(cx));
        *next = None;
        Poll::Ready(match accepted {
            Err(error) if error.kind() == ErrorKind::Closed => None,
            accepted => Some(accepted),
        })
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("provider", &self.domain().provider().name())
            .field("address", &self.local_addr())
            .finish()
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.listener).finish()
    }
}
