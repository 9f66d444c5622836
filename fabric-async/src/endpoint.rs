//! A connectionless endpoint.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use fabric_rt::internal::{EndpointHandle, Restriction, unblock};
use fabric_rt::{
    Access, Address, Domain, EndpointKind, Envelope, Error, ErrorKind, Filter, Message, Messages,
    PeerId, PostedReceive, Registrable, Result, Target,
};

use crate::Peer;
use crate::host_port::{self, HostPort};
use crate::setup::{Place, Setup, setup_methods};
use crate::{Annotate, CancelScope};

/// A connectionless endpoint, which exchanges messages with any number of peers.
///
/// An endpoint is reliable, unless you ask for [datagrams](EndpointBuilder::datagram). Pass its
/// [`address`](Self::address) to the other processes by any means, and [`insert`](Self::insert) their
/// addresses. Each insertion returns a [`Peer`], through which you send, read and write.
///
/// Clones share the endpoint. When the last handle is dropped, a [`shutdown`](Self::shutdown) starts in the
/// background. Peers and transfers that still exist count as handles.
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
#[doc(alias("fid_ep", "FI_EP_RDM"))]
#[derive(Clone)]
pub struct Endpoint {
    handle: EndpointHandle,
    address: Arc<Address>,
    /// On a restricted handle: whether the peer at an address must stay.
    is_pinned: Option<Arc<AddressTest>>,
}

type AddressTest = dyn Fn(&Address) -> bool + Send + Sync + RefUnwindSafe;

/// Configures an [`Endpoint`]. One builder can open any number of them.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use std::time::Duration;
///
/// use fabric_async::Endpoint;
///
/// let builder = Endpoint::builder().provider("local").timeout(Duration::from_secs(5));
/// let (alice, bob) = (builder.open().await?, builder.open().await?);
/// assert_ne!(alice.address(), bob.address());
/// assert_eq!(alice.domain(), bob.domain());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EndpointBuilder {
    setup: Setup,
    is_datagram: bool,
}

impl Endpoint {
    /// Opens a reliable endpoint at `address` with the default settings. Port 0 chooses any free port.
    ///
    /// An endpoint has only one address, so a wildcard chooses the address that other hosts are most likely
    /// to reach. Use [`builder`](Self::builder) to choose the provider or change a setting.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Endpoint;
    ///
    /// let endpoint = Endpoint::bind("127.0.0.1:0").await?;
    /// assert_ne!(endpoint.address().socket_addr().unwrap().port(), 0);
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
    ///   [`NoProvider`](crate::ErrorKind::NoProvider) if no provider offers reliable endpoints.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the endpoint. If the endpoint was still being opened, it closes a moment
    /// later.
    #[doc(alias("fi_endpoint", "fi_enable"))]
    pub async fn bind(address: impl HostPort) -> Result<Self> {
        Self::builder().bind(address).await
    }

    /// Returns a builder, with which you can choose the provider, the receive buffers and the time limit.
    pub fn builder() -> EndpointBuilder {
        EndpointBuilder::default()
    }

    /// Returns the address at which peers reach this endpoint. You can pass it to them as text or as
    /// [bytes](Address::to_bytes).
    #[doc(alias = "fi_getname")]
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Adds the endpoint at `address` as a peer. If the address was inserted before, this returns the
    /// existing peer.
    ///
    /// Nothing is sent, so success does not show that the peer exists.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Address;
    ///
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// // The address would normally come from another process.
    /// let address: Address = bob.address().to_string().parse()?;
    /// let to_bob = alice.insert(&address)?;
    /// assert_eq!(alice.insert(&address)?.id(), to_bob.id());
    ///
    /// to_bob.send("hello").await?;
    /// assert_eq!(bob.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address is not in this provider's
    /// format, or the provider refuses it. On shm, it returns
    /// [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if no endpoint has that address.
    #[doc(alias = "fi_av_insert")]
    pub fn insert(&self, address: &Address) -> Result<Peer> {
        self.handle.insert(address)
    }

    /// Returns the peer with this id. Use it to reply to the [`source`](Message::source) of a message.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// // A message has a source only if its sender has been inserted.
    /// bob.insert(alice.address())?;
    /// alice.insert(bob.address())?.send("ping").await?;
    ///
    /// let sender = bob.recv().await?.unwrap().source().unwrap();
    /// bob.peer(sender)?.send("pong").await?;
    /// assert_eq!(alice.recv().await?.unwrap(), "pong");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the peer was removed, or the id belongs to
    /// another endpoint.
    pub fn peer(&self, id: PeerId) -> Result<Peer> {
        self.handle.peer(id)
    }

    /// Removes a peer. Operations that have already begun continue, and new ones fail. Dropping a [`Peer`]
    /// does not remove it.
    ///
    /// On rxm, the peer's small entry in the address vector is freed once the peer has no connection and no
    /// message waiting to be received. Most other providers keep the entry until the endpoint closes.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// let to_bob = alice.insert(bob.address())?;
    /// alice.remove(to_bob.id())?;
    /// assert!(to_bob.send("hello").await.is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the peer was already removed, or the id
    /// belongs to another endpoint. It also returns that error for a rank of the group that owns this
    /// endpoint, and for a peer that a [restricted](Self::restricted) handle may not remove.
    #[doc(alias = "fi_av_remove")]
    pub fn remove(&self, id: PeerId) -> Result<()> {
        if let Some(is_pinned) = &self.is_pinned
            && is_pinned(&self.peer(id)?.address()?)
        {
            let cause = "it is a rank of the group, or else pinned by the endpoint's owner";
            return Err(Error::new(ErrorKind::InvalidInput, cause).during("remove a peer"));
        }
        self.handle.remove(id)
    }

    /// Receives the next untagged message from any peer. Returns `None` once the endpoint has been shut down
    /// and every message has been read.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// alice.insert(bob.address())?.send("hello").await?;
    /// assert_eq!(bob.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) in place of a message that did not fit
    /// the [receive buffers](EndpointBuilder::receive_buffers), and [`Closed`](crate::ErrorKind::Closed) if
    /// the domain was shut down. Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the endpoint
    /// uses [`ReceiveBuffers::caller_posted`](crate::ReceiveBuffers::caller_posted).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, no message is lost, and the next call returns
    /// it.
    #[doc(alias = "fi_recv")]
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Message>>> + Send + Sync {
        self.handle.recv()
    }

    /// Returns a stream of the messages that [`recv`](Self::recv) would return. The stream ends when the
    /// endpoint is shut down.
    pub fn messages(&self) -> Messages {
        self.handle.messages()
    }

    /// Posts a receive into your own `buffer`, for an untagged message from any peer. The receive is posted
    /// by this call, before the result is polled.
    ///
    /// The endpoint must have been built with
    /// [`ReceiveBuffers::caller_posted`](crate::ReceiveBuffers::caller_posted).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Endpoint, ReceiveBuffers};
    ///
    /// let builder = Endpoint::builder().provider("local").receive_buffers(ReceiveBuffers::caller_posted());
    /// let (alice, bob) = (builder.open().await?, builder.open().await?);
    ///
    /// let receive = bob.recv_into(Vec::with_capacity(4096));
    /// alice.insert(bob.address())?.send("in place").await?;
    /// assert_eq!(receive.await?.unwrap().into_buffer(), b"in place");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The receive fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the endpoint has its own
    /// pool of receive buffers, with [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the message
    /// does not fit `buffer`, and with [`Closed`](crate::ErrorKind::Closed) if the domain was shut down.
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
    /// A message goes to the oldest receive that accepts it. Tagged receives work on any endpoint whose
    /// provider supports tags. A filter without a tag needs
    /// [`ReceiveBuffers::caller_posted`](crate::ReceiveBuffers::caller_posted).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Filter;
    ///
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// let first = bob.recv_matching(Vec::with_capacity(64), Filter::tag(1));
    /// let second = bob.recv_matching(Vec::with_capacity(64), Filter::tag(2));
    ///
    /// let to_bob = alice.insert(bob.address())?;
    /// to_bob.send("two").tag(2).await?;
    /// to_bob.send("one").tag(1).await?;
    /// assert_eq!(first.await?.unwrap().buffer(), b"one");
    /// assert_eq!(second.await?.unwrap().buffer(), b"two");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The receive fails with [`Unsupported`](crate::ErrorKind::Unsupported) if the provider cannot apply the
    /// filter, with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the tag is too wide or is reserved,
    /// and with [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the message does not fit `buffer`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the [`PostedReceive`] cancels the receive. A message that had already matched it goes to the
    /// next receive that accepts it.
    #[doc(alias = "fi_trecv")]
    #[inline]
    pub fn recv_matching<B: Target>(&self, buffer: B, filter: Filter) -> PostedReceive<B> {
        self.handle.recv_into(buffer, filter)
    }

    /// Returns the size, tag and source of the oldest tagged message that `filter` accepts, without receiving
    /// the message.
    ///
    /// Only messages that have arrived and have not matched a receive are considered. If there is none, this
    /// returns `None` and does not wait for one.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Filter;
    ///
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// assert!(bob.peek(Filter::tag(7)).await?.is_none());
    /// alice.insert(bob.address())?.send("hello").tag(7).await?;
    ///
    /// // Learn the message's size, and then receive it into a buffer that fits.
    /// let size = loop {
    ///     match bob.peek(Filter::tag(7)).await? {
    ///         Some(envelope) => break envelope.size(),
    ///         None => tokio::task::yield_now().await,
    ///     }
    /// };
    /// let received = bob.recv_matching(Vec::with_capacity(size), Filter::tag(7)).await?;
    /// assert_eq!(received.unwrap().buffer(), b"hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](crate::ErrorKind::Unsupported) if the provider has no tags or cannot peek, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the filter has no tag.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because it leaves the message where it is.
    #[doc(alias = "FI_PEEK")]
    pub async fn peek(&self, filter: Filter) -> Result<Option<Envelope>> {
        self.handle.peek(filter).await
    }

    /// Registers memory, and gives this endpoint's peers `access` to it.
    ///
    /// Pass a length to get new zeroed memory, or pass [memory that you already have](Registrable). A peer
    /// needs the region's [`remote`](crate::Region::remote) handle to reach it. Unlike [`Domain::register`],
    /// this also works on providers that tie each region to one endpoint, such as cxi.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Access;
    ///
    /// # let builder = fabric_async::Endpoint::builder().provider("local");
    /// # let (alice, bob) = (builder.open().await?, builder.open().await?);
    /// let region = bob.register(5, Access::WRITE).await?;
    /// alice.insert(bob.address())?.write("hello", region.remote()).await?;
    /// assert_eq!(region.to_vec(), b"hello");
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
        self.handle.register(memory, access).await
    }

    /// Waits until everything that was sent has left, and then closes the endpoint.
    ///
    /// New transfers fail immediately. You can still receive the messages that have already arrived, after
    /// which [`recv`](Self::recv) returns `None`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let endpoint = fabric_async::Endpoint::builder().provider("local").open().await?;
    /// endpoint.shutdown().await?;
    /// assert!(endpoint.recv().await?.is_none());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`TimedOut`](crate::ErrorKind::TimedOut) if the [time limit](EndpointBuilder::timeout) runs
    /// out. If a transfer that nobody awaited has failed, this returns its error. The endpoint is closed in
    /// either case.
    ///
    /// A [group's endpoint](crate::job::Group::endpoint) or another [restricted](Self::restricted) handle
    /// returns [`InvalidInput`](crate::ErrorKind::InvalidInput), and the endpoint stays open.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the shutdown continues even if the future is dropped.
    #[doc(alias("fi_close", "close"))]
    pub async fn shutdown(&self) -> Result<()> {
        self.handle.shutdown().await
    }

    /// Returns the domain that the endpoint belongs to. [`Domain::provider`] tells you which provider was
    /// chosen.
    pub fn domain(&self) -> &Domain {
        self.handle.domain()
    }

    /// Returns a restricted handle to the endpoint, and a [`CancelScope`] that can fail all of that handle's
    /// operations.
    ///
    /// Use this when a protocol of yours shares its endpoint with other code, as a group does with its user.
    /// The restricted handle and its peers can send and receive only tags below `tag_limit`, which leaves the
    /// higher tags to your protocol. The handle cannot shut the endpoint down, and cannot remove a peer for
    /// whose address `is_pinned` returns `true`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Error, ErrorKind, Filter};
    ///
    /// # let endpoint = fabric_async::Endpoint::builder().provider("local").open().await?;
    /// let (shared, scope) = endpoint.restricted(1 << 16, |_address| false)?;
    /// let reserved = shared.recv_matching(Vec::with_capacity(64), Filter::tag(1 << 16)).await;
    /// assert_eq!(reserved.unwrap_err().kind(), ErrorKind::InvalidInput);
    ///
    /// scope.fail(Error::new(ErrorKind::ConnectionLost, "the leader has died"));
    /// assert_eq!(shared.recv().await.unwrap_err().kind(), ErrorKind::ConnectionLost);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `tag_limit` is not a power of two, or if
    /// this handle is already restricted.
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

    /// Stops the process from waiting more than a second at exit for this endpoint's transfers to be
    /// delivered.
    ///
    /// Without this, the exit waits for up to the endpoint's [time limit](EndpointBuilder::timeout). Call it
    /// from a protocol that knows that its peers are dead, or that delivers its messages in its own [exit
    /// hook](crate::process::before_exit).
    pub fn skip_delivery_at_exit(&self) {
        self.handle.skip_delivery_at_exit();
    }
}

impl EndpointBuilder {
    setup_methods!();

    /// Opens an unreliable endpoint, which may drop and reorder messages. It supports only messages, without
    /// tags, remote memory access or atomics.
    ///
    /// This has no effect if you give a [`domain`](Self::domain), because a domain serves only one kind of
    /// endpoint.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Endpoint, EndpointKind};
    ///
    /// let endpoint = Endpoint::builder().datagram().bind("127.0.0.1:0").await?;
    /// assert_eq!(endpoint.domain().provider().endpoint_kind(), EndpointKind::Datagram);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "FI_EP_DGRAM")]
    pub fn datagram(mut self) -> Self {
        self.is_datagram = true;
        self
    }

    /// Opens the endpoint at `address`. Port 0 chooses any free port.
    ///
    /// An endpoint has only one address. A wildcard therefore chooses the address that other hosts are most
    /// likely to reach, which is usually on the interface with the default route. If you gave a
    /// [`domain`](Self::domain), a wildcard chooses that domain's address. Providers without IP addresses,
    /// such as local and efa, accept only port 0.
    ///
    /// # Errors
    ///
    /// - [`AddrInUse`](crate::ErrorKind::AddrInUse) if the port is taken.
    /// - [`AddrNotAvailable`](crate::ErrorKind::AddrNotAvailable) if the address is not one of this host's,
    ///   or the host name is unknown.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address or a setting is malformed.
    /// - [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded, and
    ///   [`NoProvider`](crate::ErrorKind::NoProvider) if no provider matches.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the given domain serves connections, or if you
    ///   give a port to a provider without IP addresses.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the endpoint. If the endpoint was still being opened, it closes a moment
    /// later.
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

    /// Opens the endpoint at an address that the library chooses.
    ///
    /// If you gave a [`domain`](Self::domain), the endpoint gets that domain's address. Otherwise this is the
    /// same as [binding](Self::bind) to `0.0.0.0:0`.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is malformed.
    /// - [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded, and
    ///   [`NoProvider`](crate::ErrorKind::NoProvider) if no provider matches.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the given domain serves connections.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the endpoint. If the endpoint was still being opened, it closes a moment
    /// later.
    #[doc(alias("fi_endpoint", "fi_enable"))]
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
