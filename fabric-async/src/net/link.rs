//! What is known about a stream's two ends, and the way to its peer's memory.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use fabric_rt::internal::{self, Restriction};

use super::tunnel::Tunnel;
use crate::{Access, CancelScope, Error, ErrorKind, Peer, Provider, Registrable, Result};

/// A handle that describes a stream, and gives remote memory access (RMA) to the stream's peer.
///
/// Get it from [`FabricStream::link`](crate::net::FabricStream::link). With the `tonic` or `axum` feature, a
/// handler finds it in its request. A link is cheap to clone, and does not keep the stream open. Once the
/// stream has failed or ended, transfers and waits for arrivals on the link fail.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::Access;
/// use fabric_async::net::{FabricListener, FabricStream};
///
/// let listener = FabricListener::bind("127.0.0.1:0").await?;
/// let client = FabricStream::connect(listener.local_addr()?).await?;
/// let (server, _address) = listener.accept().await?;
///
/// let region = server.link().register(4, Access::READ).await?;
/// region.copy_from(0, b"bulk")?;
/// // A real server would send `region.remote()` in a reply.
/// let read = client.link().peer()?.read(Vec::with_capacity(4), region.remote());
/// assert_eq!(read.await?, b"bulk");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Link(Arc<Facts>);

struct Facts {
    id: u64,
    local: SocketAddr,
    peer: SocketAddr,
    transport: Transport,
    rma: Rma,
}

enum Rma {
    /// The user's handle, which sends no messages and fails with the scope.
    Fabric(Peer, CancelScope),
    Tunnel(Arc<Tunnel>),
    /// With the reason.
    None(&'static str),
}

/// The way in which a stream's bytes travel. It is displayed as the provider's name, `socket` or `plain`.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
/// use fabric_async::net::{FabricStream, Transport};
///
/// let stream = FabricStream::builder().without_libfabric().connect(listener.local_addr()?).await?;
/// assert_eq!(*stream.transport(), Transport::Socket);
/// assert_eq!(stream.transport().to_string(), "socket");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// The stream uses a provider: either one of libfabric's, or the built-in `local` provider.
    Fabric(Box<Provider>),
    /// The stream stays on the TCP connection on which the handshake ran. That connection also carries RMA.
    Socket,
    /// The peer is an ordinary TCP client, which a listener accepts only with
    /// [`plain_tcp`](super::FabricListenerBuilder::plain_tcp). The stream has no keep-alive and no RMA.
    Plain,
}

/// How the peer is reached.
pub(super) enum Reach {
    Fabric(Peer),
    Socket(Option<Arc<Tunnel>>),
    Plain,
}

impl Link {
    /// Returns a random number that identifies the stream, and is the same at both ends. The number is not a
    /// secret, and does not authenticate the peer.
    ///
    /// The key of a memory region is valid only on the link for which the region was registered. A request
    /// can arrive on a different link from the client's if a proxy forwarded it, or if the client has
    /// reconnected. To detect this, have the client put its link's id in the request, and reply with a key
    /// only if the ids match.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// assert_eq!(client.link().id(), server.link().id());
    /// # Ok(()) }
    /// ```
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Returns the local address of the TCP connection on which the handshake ran. For a stream that was made
    /// from a [`Connection`](crate::Connection), it returns the local address of that connection.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local
    }

    /// Returns the peer's address on the TCP connection on which the handshake ran. For a stream that was
    /// made from a [`Connection`](crate::Connection), it returns the peer's address on that connection.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer
    }

    /// Returns the transport that the two sides chose for the stream.
    pub fn transport(&self) -> &Transport {
        &self.0.transport
    }

    /// Returns the other end of the stream as a [`Peer`], for remote reads, writes and atomic operations. You
    /// cannot send messages to this peer, because the stream uses them. A send returns
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let mut client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (mut server, _) = listener.accept().await?;
    /// use fabric_async::Access;
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// let region = server.link().register(4, Access::WRITE).await?;
    ///
    /// // The client awaits its write first, and only then announces it on the stream.
    /// client.link().peer()?.write(b"data".to_vec(), region.remote()).await?;
    /// client.write_u8(1).await?;
    ///
    /// server.read_u8().await?;
    /// assert_eq!(region.to_vec(), b"data");
    /// # Ok(()) }
    /// ```
    ///
    /// # Ordering and time limits
    ///
    /// The link paces its transfers, so bytes that you write to the stream can overtake them. Await a remote
    /// write before you announce it on the stream. A transfer does not time out while the link's transfers
    /// make progress, unless you give it a time limit of its own.
    ///
    /// # Failures
    ///
    /// When the stream fails, pending and later transfers fail immediately with the stream's error. Waits for
    /// [arrivals](crate::Domain::arrivals) and for [`Immediate`](crate::Immediate) values on the peer's
    /// [`domain`](Peer::domain) fail too, after they have returned what had already arrived. When the stream
    /// ends normally, all of these return [`ConnectionLost`](crate::ErrorKind::ConnectionLost) shortly
    /// afterwards.
    ///
    /// A transfer with a wrong or revoked key fails, and other transfers in progress to the same process may
    /// fail with it. If the stream has a connection of its own, as it does on the `tcp` provider, the stream
    /// fails too.
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](crate::ErrorKind::Unsupported) if the peer is a [plain TCP
    /// client](Transport::Plain), or if the transport is the [socket](Transport::Socket) and the peer runs
    /// release 0.1 of this library.
    ///
    /// On the socket, the first call opens an endpoint. That call fails if the endpoint cannot be opened, or
    /// if the stream has already ended.
    pub fn peer(&self) -> Result<&Peer> {
        match &self.0.rma {
            Rma::Fabric(peer, _) => Ok(peer),
            Rma::Tunnel(tunnel) => tunnel.peer(),
            Rma::None(cause) => Err(Error::new(ErrorKind::Unsupported, *cause)),
        }
    }

    /// Registers a memory region that the peer can access as `access` allows.
    ///
    /// `memory` is a length, which allocates that many zeroed bytes, or memory of your own such as a
    /// `Vec<u8>`. Send the region's [`RemoteRegion`](crate::RemoteRegion) to the peer, which needs it for
    /// each transfer. The peers of other links on the same endpoint or domain can also access the region if
    /// they learn its key.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// # let mut client = fabric_async::net::FabricStream::connect(listener.local_addr()?).await?;
    /// # let (mut server, _) = listener.accept().await?;
    /// use fabric_async::{Access, RemoteRegion};
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// let region = server.link().register(b"weights".to_vec(), Access::READ).await?;
    /// server.write_all(&region.remote().to_bytes()).await?;
    ///
    /// let mut encoded = [0; RemoteRegion::ENCODED_LEN];
    /// client.read_exact(&mut encoded).await?;
    /// let remote = RemoteRegion::from_bytes(&encoded)?;
    /// let bytes = client.link().peer()?.read(Vec::with_capacity(7), remote).await?;
    /// assert_eq!(bytes, b"weights");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](crate::ErrorKind::Unsupported) if the link has no RMA, which is the case for a
    /// plain TCP client, and for a peer of release 0.1 on the socket. Returns
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if the memory cannot be allocated or locked. The call also
    /// fails if the provider refuses the memory, or if the endpoint for the socket transport cannot be
    /// opened.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the memory.
    #[doc(alias = "fi_mr_reg")]
    pub async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        internal::endpoint_of(self.peer()?)
            .register(memory, access)
            .await
    }

    pub(super) fn new(id: u64, local: SocketAddr, peer: SocketAddr, reach: Reach) -> Self {
        let (transport, rma) = match reach {
            Reach::Fabric(peer) => {
                let provider = Box::new(peer.domain().provider().clone());
                let (peer, scope) =
                    internal::restricted(&internal::for_bulk(&peer), Restriction::Stream);
                (Transport::Fabric(provider), Rma::Fabric(peer, scope))
            }
            Reach::Socket(Some(tunnel)) => (Transport::Socket, Rma::Tunnel(tunnel)),
            Reach::Socket(None) => {
                let cause = "the stream runs on a TCP socket, and the peer is too old for remote memory access there";
                (Transport::Socket, Rma::None(cause))
            }
            Reach::Plain => (
                Transport::Plain,
                Rma::None("a plain TCP client has no remote memory access"),
            ),
        };
        Self(Arc::new(Facts {
            id,
            local,
            peer,
            transport,
            rma,
        }))
    }

    /// What the stream must fail when it fails or ends. A tunnel sees to its own.
    pub(super) fn scope(&self) -> Option<CancelScope> {
        match &self.0.rma {
            Rma::Fabric(_, scope) => Some(scope.clone()),
            Rma::Tunnel(_) | Rma::None(_) => None,
        }
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Transport {
    /// Returns the provider that carries the stream, or `None` for the socket and for a plain TCP client.
    pub fn provider(&self) -> Option<&Provider> {
        match self {
            Self::Fabric(provider) => Some(provider),
            Self::Socket | Self::Plain => None,
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fabric(provider) => provider.name(),
            Self::Socket => "socket",
            Self::Plain => "plain",
        })
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link")
            .field("id", &format_args!("{:016x}", self.0.id))
            .field("transport", &format_args!("{}", self.0.transport))
            .field("local", &self.0.local)
            .field("peer", &self.0.peer)
            .finish()
    }
}
