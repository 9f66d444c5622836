//! What is known about a stream's two ends, and the way to its peer's memory.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use fabric_rt::internal::{CancelScope, Restriction, restricted};

use crate::{Access, Connection, Endpoint, Error, ErrorKind, Peer, Provider, Registrable, Result};

/// The addresses of a stream, what carries it, and remote memory access to its peer.
///
/// It is cheap to clone, and is what a tonic or axum handler finds in its request. It does not keep the
/// stream open. Once the stream has failed or ended, the link's transfers and waits for arrivals fail.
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
    rma: Option<Rma>,
}

struct Rma {
    reach: Reach,
    /// The user's handle, which sends no messages and fails with `scope`.
    peer: Peer,
    scope: CancelScope,
}

/// What carries a stream. It prints as the provider's name, `socket` or `plain`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Transport {
    /// A libfabric provider.
    Fabric(Box<Provider>),
    /// The TCP connection on which the two sides met, with credits and keep-alive but no RMA.
    Socket,
    /// An ordinary TCP client; see [`plain_tcp`](super::FabricListenerBuilder::plain_tcp).
    Plain,
}

/// How the peer is reached through libfabric.
pub(super) enum Reach {
    Own(Connection),
    Shared(Endpoint, Peer),
}

impl Link {
    /// A random number that is the same at both ends. It is no secret, and no proof of who the peer is.
    ///
    /// A key is good only on the link for which it was given. So have a request name the client's link,
    /// and give a key only if the request came on that one: there may be a proxy between, or the client
    /// may have reconnected.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// This end's address, as the two sides met.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local
    }

    /// The other end's address, as the two sides met.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer
    }

    /// What carries the stream.
    pub fn transport(&self) -> &Transport {
        &self.0.transport
    }

    /// The other end, as the target of reads, writes and atomics. Messages belong to the stream, so a
    /// send gives [`InvalidInput`](ErrorKind::InvalidInput).
    ///
    /// When the stream fails, the peer's pending and later transfers fail at once with the stream's error.
    /// So do waits for the [arrivals](crate::Domain::arrivals) and the [`Immediate`](crate::Immediate)s of
    /// its [`domain`](Peer::domain), once they have taken what had come. After an orderly end they give
    /// [`ConnectionLost`](ErrorKind::ConnectionLost), a moment later.
    ///
    /// A transfer with a wrong or revoked key fails, and so may others that are under way to that process.
    /// If the stream has a connection of its own, as on tcp, that stream fails too.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) unless the transport is a [fabric](Transport::Fabric).
    pub fn peer(&self) -> Result<&Peer> {
        Ok(&self.rma()?.peer)
    }

    /// Registers memory that the peer can reach; see [`Domain::register`](crate::Domain::register). So
    /// can the peers of other links on the same endpoint or domain, if they learn the key.
    ///
    /// # Errors
    ///
    /// As for [`peer`](Self::peer), and for [`Endpoint::register`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the memory.
    pub async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        match &self.rma()?.reach {
            Reach::Own(connection) => connection.register(memory, access).await,
            Reach::Shared(endpoint, _) => endpoint.register(memory, access).await,
        }
    }

    pub(super) fn new(
        id: u64,
        local: SocketAddr,
        peer: SocketAddr,
        transport: Transport,
        reach: Option<Reach>,
    ) -> Self {
        let rma = reach.map(|reach| {
            let (peer, scope) = restricted(reach.peer(), Restriction::Stream);
            Rma { reach, peer, scope }
        });
        Self(Arc::new(Facts {
            id,
            local,
            peer,
            transport,
            rma,
        }))
    }

    /// What the stream must fail when it fails or ends.
    pub(super) fn scope(&self) -> Option<CancelScope> {
        Some(self.0.rma.as_ref()?.scope.clone())
    }

    fn rma(&self) -> Result<&Rma> {
        let cause = "the stream runs on a TCP socket, which has no remote memory access";
        (self.0.rma.as_ref()).ok_or_else(|| Error::new(ErrorKind::Unsupported, cause))
    }
}

impl Transport {
    /// The provider, if there is one.
    pub fn provider(&self) -> Option<&Provider> {
        match self {
            Self::Fabric(provider) => Some(provider),
            Self::Socket | Self::Plain => None,
        }
    }
}

impl Reach {
    pub(super) fn transport(&self) -> Transport {
        Transport::Fabric(Box::new(self.peer().domain().provider().clone()))
    }

    fn peer(&self) -> &Peer {
        match self {
            Self::Own(connection) => connection.peer(),
            Self::Shared(_, peer) => peer,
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
