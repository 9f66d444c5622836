//! A passive endpoint, and the requests that come to it.

use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use fabric_rt::internal::{self, Annotate, PassiveEndpoint};
use fabric_rt::{Domain, EndpointKind, ErrorKind, Result};
use futures_core::Stream;

use crate::connection::{Connection, start_of_route};
use crate::host_port::{self, HostPort};
use crate::setup::{Setup, setup_methods};

/// Accepts [`Connection`]s at an address.
///
/// Clones share the address. It is given up, and waiting clients are refused, when the last clone and
/// the last [`Request`] are dropped. Connections that were accepted live on.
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
#[derive(Clone)]
pub struct Listener {
    passive: PassiveEndpoint,
}

/// Configures a [`Listener`], and the connections that it accepts.
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenerBuilder {
    setup: Setup,
    backlog: usize,
}

/// A client that waits for an answer. Dropping the request rejects it.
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
#[derive(Debug)]
#[must_use = "dropping a request rejects it"]
pub struct Request(internal::Request);

/// The connections that a [`Listener`] accepts, as a [`Stream`]. It ends when the domain shuts down.
#[must_use = "a stream does nothing unless it is polled"]
pub struct Incoming {
    listener: Listener,
    next: Option<Pin<Box<dyn Future<Output = Result<Connection>> + Send + Sync>>>,
}

impl Listener {
    /// Listens at `address` with the default settings; see [`ListenerBuilder::bind`].
    ///
    /// # Errors
    ///
    /// As for [`ListenerBuilder::bind`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
    pub async fn bind(address: impl HostPort) -> Result<Self> {
        Self::builder().bind(address).await
    }

    /// Starts to configure a listener.
    pub fn builder() -> ListenerBuilder {
        ListenerBuilder::default()
    }

    /// Accepts the next client, and gives its address too.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](ErrorKind::Exhausted) if memory or descriptors have run out, in which case that
    /// client is refused and the listener goes on. [`Closed`](ErrorKind::Closed) if the domain was shut
    /// down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no client: the next call gets it.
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

    /// Takes the next client's request, so as to look at it before answering.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no client: the next call gets it.
    pub async fn request(&self) -> Result<Request> {
        let request = self.passive.request().await;
        request
            .map(Request)
            .during("accept")
            .on(self.domain().provider())
    }

    /// The connections of [`accept`](Self::accept), as a stream.
    pub fn incoming(&self) -> Incoming {
        Incoming {
            listener: self.clone(),
            next: None,
        }
    }

    /// The address, with the real port if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.passive.address()
    }

    /// The domain that the listener and its connections are on.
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

    /// Sets how many clients may wait to be accepted, 1024 by default. Further ones are refused.
    pub fn backlog(mut self, clients: usize) -> Self {
        self.backlog = clients.max(1);
        self
    }

    /// Sets the time within which a client whose host is down or cut off fails its connection: 15 s by
    /// default, and from 3 s to a day. See [`ConnectionBuilder::keep_alive`](crate::ConnectionBuilder::keep_alive).
    pub fn keep_alive(mut self, limit: Duration) -> Self {
        self.setup.settings.keep_alive = limit;
        self
    }

    /// Listens at `address`. Port 0 takes any free port.
    ///
    /// A listener serves one provider. On RDMA hardware it also serves one device, so a wildcard
    /// address takes the first; name the address or the domain on a host that has several.
    ///
    /// # Errors
    ///
    /// [`AddrInUse`](ErrorKind::AddrInUse), [`AddrNotAvailable`](ErrorKind::AddrNotAvailable),
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a malformed address or setting, and
    /// [`NoLibrary`](ErrorKind::NoLibrary) or [`NoProvider`](ErrorKind::NoProvider).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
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
    /// The client's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer()
    }

    /// What the client sent with the request.
    pub fn handshake_data(&self) -> &[u8] {
        self.0.data()
    }

    /// Accepts the client.
    ///
    /// # Errors
    ///
    /// As for [`accept_with`](Self::accept_with).
    pub fn accept(self) -> Result<Connection> {
        self.accept_with(&[])
    }

    /// Accepts the client, which finds `data` in its [`handshake_data`](Connection::handshake_data).
    ///
    /// The connection can be used at once. If the client has left meanwhile, it soon ends.
    ///
    /// # Errors
    ///
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) if `data` exceeds the provider's limit, and
    /// [`Exhausted`](ErrorKind::Exhausted) if memory or descriptors have run out. The client is refused.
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

    /// Rejects the client, which finds `data` in its error's
    /// [`rejection_data`](crate::Error::rejection_data).
    ///
    /// # Errors
    ///
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) if `data` exceeds the provider's limit. The
    /// client is then rejected without it.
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
