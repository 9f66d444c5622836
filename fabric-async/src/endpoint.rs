//! A connectionless endpoint.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use fabric_rt::internal::{Annotate, CancelScope, EndpointHandle, Restriction, unblock};
use fabric_rt::{
    Access, Address, Domain, EndpointKind, Envelope, Error, ErrorKind, Filter, Message, Messages,
    PeerId, Receive, Registrable, Result, Target,
};

use crate::Peer;
use crate::host_port::{self, HostPort};
use crate::setup::{Place, Setup, setup_methods};

/// Exchanges messages with any number of peers, without connections: reliably, or as datagrams.
///
/// Give its [`address`](Self::address) to the others by any means, [`insert`](Self::insert) theirs,
/// and send through the [`Peer`]s that come back. Clones share the endpoint. Dropping the last handle,
/// peers and transfers included, starts a [`shutdown`](Self::shutdown) in the background.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Endpoint, Filter};
///
/// let (a, b) = (Endpoint::bind("127.0.0.1:0").await?, Endpoint::bind("127.0.0.1:0").await?);
/// let receive = b.recv_matching(Vec::with_capacity(64), Filter::tag(7));
/// a.insert(b.address())?.send("hello").tag(7).await?;
/// assert_eq!(receive.await?.unwrap().buffer(), b"hello");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Endpoint {
    handle: EndpointHandle,
    address: Arc<Address>,
    /// On a restricted handle: whether the peer at an address must stay.
    is_pinned: Option<Arc<AddressTest>>,
}

type AddressTest = dyn Fn(&Address) -> bool + Send + Sync + RefUnwindSafe;

/// Configures an [`Endpoint`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EndpointBuilder {
    setup: Setup,
    is_datagram: bool,
}

impl Endpoint {
    /// Opens a reliable endpoint at `address` with the default settings; see [`EndpointBuilder::bind`].
    ///
    /// # Errors
    ///
    /// As for [`EndpointBuilder::bind`].
    ///
    /// # Cancel safety
    ///
    /// As for [`EndpointBuilder::bind`].
    pub async fn bind(address: impl HostPort) -> Result<Self> {
        Self::builder().bind(address).await
    }

    /// Starts to configure an endpoint.
    pub fn builder() -> EndpointBuilder {
        EndpointBuilder::default()
    }

    /// Where peers reach this endpoint.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Makes a peer of the endpoint at `address`, or finds the one that is already there. Nothing is
    /// sent, so this does not show that the peer exists.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address is not of this provider's kind, or the
    /// provider refuses it. On shm, [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if nothing has
    /// that address.
    pub fn insert(&self, address: &Address) -> Result<Peer> {
        self.handle.insert(address)
    }

    /// The peer with this id, such as a message's [`source`](Message::source).
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was removed, or is another endpoint's.
    pub fn peer(&self, id: PeerId) -> Result<Peer> {
        self.handle.peer(id)
    }

    /// Forgets a peer. Operations that have begun go on; new ones fail. Dropping a [`Peer`] does not do
    /// this. On rxm, the peer's small entry in the address vector is freed once it has no link and no
    /// unreceived message. Most other providers keep that entry until the endpoint closes.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was removed, is another endpoint's, or is a
    /// rank of the group that this endpoint belongs to.
    pub fn remove(&self, id: PeerId) -> Result<()> {
        if let Some(is_pinned) = &self.is_pinned
            && is_pinned(&self.peer(id)?.address()?)
        {
            let cause = "it is a rank of the group, or else pinned by the endpoint's owner";
            return Err(Error::new(ErrorKind::InvalidInput, cause).during("remove a peer"));
        }
        self.handle.remove(id)
    }

    /// Takes the next untagged message from any peer, or `None` once the endpoint is shut down.
    ///
    /// # Errors
    ///
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) in place of a message that exceeded the
    /// [message size](crate::Receives), and [`Closed`](crate::ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no message: the next call gets it.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Message>>> + Send + Sync {
        self.handle.recv()
    }

    /// The results of [`recv`](Self::recv), as a stream.
    pub fn messages(&self) -> Messages {
        self.handle.messages()
    }

    /// Posts a receive for an untagged message from any peer, at once. The endpoint must have
    /// [`Receives::caller_posted`](crate::Receives::caller_posted).
    #[inline]
    pub fn recv_into<B: Target>(&self, buffer: B) -> Receive<B> {
        self.recv_matching(buffer, Filter::untagged())
    }

    /// Posts a receive for a message that `filter` accepts, at once. A message goes to the oldest
    /// receive that accepts it.
    ///
    /// Tagged receives work on any endpoint whose provider has tags. Untagged ones need
    /// [`Receives::caller_posted`](crate::Receives::caller_posted).
    #[inline]
    pub fn recv_matching<B: Target>(&self, buffer: B, filter: Filter) -> Receive<B> {
        self.handle.recv_into(buffer, filter)
    }

    /// Describes the oldest tagged message that `filter` accepts and that has no receive yet. It gives
    /// `None`, rather than wait, if there is none.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the provider has no tags or cannot peek, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the filter has none.
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so dropping it loses nothing.
    pub async fn peek(&self, filter: Filter) -> Result<Option<Envelope>> {
        self.handle.peek(filter).await
    }

    /// Registers memory that this endpoint's peers can reach, on any provider; see
    /// [`Domain::register`].
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted), as for [`Domain::register`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the memory.
    pub async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        self.handle.register(memory, access).await
    }

    /// Closes the endpoint once all that was sent has left. New transfers fail at once, and receives
    /// end after the messages that have arrived.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) at the [time limit](EndpointBuilder::timeout), or the failure
    /// of a transfer that nobody awaited. Either way it is closed. A [group's](crate::job::Group::endpoint)
    /// endpoint gives [`InvalidInput`](crate::ErrorKind::InvalidInput), and stays open.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the shutdown goes on.
    pub async fn shutdown(&self) -> Result<()> {
        self.handle.shutdown().await
    }

    /// The domain that the endpoint is on.
    pub fn domain(&self) -> &Domain {
        self.handle.domain()
    }

    /// A handle for code that shares the endpoint with a protocol of yours, as a group's user does, and the
    /// scope with which all its operations can be failed.
    ///
    /// Neither it nor its peers can send or receive a tag from `tag_limit` on. It cannot shut the endpoint
    /// down, or remove a peer whose address `is_pinned`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless `tag_limit` is a power of two, or if this handle is
    /// restricted already.
    pub fn restricted(
        &self,
        tag_limit: u64,
        is_pinned: impl Fn(&Address) -> bool + Send + Sync + RefUnwindSafe + 'static,
    ) -> Result<(Self, CancelScope)> {
        // A second restriction would replace the first.
        if !tag_limit.is_power_of_two() || self.handle.restriction().is_some() {
            let cause = "it takes an unrestricted handle, and a tag limit that is a power of two";
            return Err(Error::new(ErrorKind::InvalidInput, cause).during("restrict an endpoint"));
        }
        let (handle, scope) = self.handle.restricted(Restriction::Group(tag_limit));
        let endpoint = Self {
            handle,
            address: Arc::clone(&self.address),
            is_pinned: Some(Arc::new(is_pinned)),
        };
        Ok((endpoint, scope))
    }

    /// Keeps the process's exit from waiting more than a second for what this endpoint has sent. It is for a
    /// protocol that knows its peers to be dead, or delivers in a [hook](crate::process::before_exit) of its own.
    pub fn skip_delivery_at_exit(&self) {
        self.handle.skip_delivery_at_exit();
    }
}

impl EndpointBuilder {
    setup_methods!();

    /// Opens an unreliable endpoint, which may drop and reorder messages and has nothing else. A given
    /// [`domain`](Self::domain) decides the kind by itself.
    pub fn datagram(mut self) -> Self {
        self.is_datagram = true;
        self
    }

    /// Opens the endpoint at `address`. Port 0 takes any free port. An endpoint has one address, so a
    /// wildcard takes the one that other hosts are likeliest to reach, usually on the interface with the
    /// default route; with a given [`domain`](Self::domain) it takes that domain's.
    /// Providers without IP addresses, such as local and efa, take port 0 only.
    ///
    /// # Errors
    ///
    /// As for [`ListenerBuilder::bind`](crate::ListenerBuilder::bind).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the endpoint, a moment later if it was being opened.
    pub async fn bind(&self, address: impl HostPort) -> Result<Endpoint> {
        let text = host_port::text_of(address);
        let kind = if self.is_datagram {
            EndpointKind::Datagram
        } else {
            EndpointKind::Reliable
        };
        let attempt = |domain, _, address| self.open_on(domain, Some(address));
        let bound = self
            .setup
            .place
            .try_each(&text, kind, |address| Ok(address.ip()), attempt);
        bound.await.during(format_args!("bind {text}"))
    }

    /// Opens the endpoint at its domain's address, or else as if it were bound to `0.0.0.0:0`.
    ///
    /// # Errors
    ///
    /// As for [`bind`](Self::bind), and [`Unsupported`](crate::ErrorKind::Unsupported) if the domain serves
    /// connections.
    ///
    /// # Cancel safety
    ///
    /// As for [`bind`](Self::bind).
    pub async fn open(&self) -> Result<Endpoint> {
        let opened = match &self.setup.place {
            Place::Domain(domain) => self
                .open_on(domain.clone(), None)
                .await
                .on(domain.provider()),
            _ => self.bind((Ipv4Addr::UNSPECIFIED, 0)).await,
        };
        opened.during("open an endpoint")
    }

    async fn open_on(&self, domain: Domain, address: Option<SocketAddr>) -> Result<Endpoint> {
        let settings = self.setup.settings.clone();
        // rxm takes up to a tenth of a second.
        let (handle, address) =
            unblock(move || EndpointHandle::open(&domain, &settings, address)).await??;
        tracing::debug!(provider = handle.domain().provider().name(), %address, "opened an endpoint");
        Ok(Endpoint {
            handle,
            address: Arc::new(address),
            is_pinned: None,
        })
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("provider", &self.domain().provider().name())
            .field("address", &self.address)
            .finish()
    }
}
