//! The other end of a transfer.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_sys as sys;

use crate::api::memory::{Access, Region, RemoteRegion, Source, Target};
use crate::api::transfer::{Action, Transfer};
use crate::api::{CancelScope, Domain, EndpointHandle};
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result, TransferError};
use crate::mem::{Buffer, Direction, Memory, PeerId, Pool, Span};
use crate::provider::{Capabilities, EndpointKind, Injects};
use crate::reactor::{Destination, Step, Verb, refuse_own_immediate};
use crate::runtime::{Pace, Shared, budget};

/// A handle for sending messages to one remote endpoint, and for reading and writing its memory.
///
/// You get a `Peer` from `Connection::peer` or `Endpoint::insert`. It is cheap to clone, and it keeps its
/// connection or endpoint open.
///
/// Transfers to one peer are posted in the order in which they start. The provider's
/// [ordering](crate::Provider::ordering) says whether they also take effect in that order. Up to 256
/// transfers can be in flight to one peer, or fewer if the provider's queue is shorter. The library queues
/// further ones and posts them when there is room.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Access, Endpoint};
///
/// let local = Endpoint::builder().provider("local");
/// let (sender, target) = (local.open().await?, local.open().await?);
/// let peer = sender.insert(target.address())?;
///
/// peer.send("hello").await?;
/// assert_eq!(target.recv().await?.unwrap(), "hello");
///
/// // The target registers memory. Its code takes no part in the write or the read.
/// let region = target.register(4096, Access::READ_WRITE).await?;
/// let remote = region.remote();
/// peer.write("hello", remote.slice(100..)?).await?;
/// let bytes = peer.read(Vec::with_capacity(4), remote.slice(101..105)?).await?;
/// assert_eq!(bytes, b"ello");
/// # Ok(()) }
/// ```
#[doc(alias = "fi_addr_t")]
#[derive(Clone, Debug)]
pub struct Peer {
    endpoint: EndpointHandle,
    id: PeerId,
    /// Without one of its own, it has its endpoint's.
    time_limit: Option<Duration>,
    is_bulk: bool,
}

/// The libfabric objects behind a [`Peer`], which [`Peer::with_raw`] lends to a closure.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawPeer {
    /// The local endpoint.
    pub endpoint: *mut sys::fid_ep,
    /// The peer's address in the endpoint's address vector. It has no meaning on a connection.
    pub address: sys::fi_addr_t,
}

impl Peer {
    /// Returns whether this peer could access the local `region` if it were given the region's
    /// [`RemoteRegion`].
    ///
    /// That is so if the region belongs to this domain, grants some access and has not been revoked. Where
    /// the provider ties each region to one endpoint, the region must also belong to this endpoint. A server
    /// can use this check to register its memory once instead of once for each client.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::Access;
    ///
    /// let region = peer.domain().register(4096, Access::READ).await?;
    /// assert!(peer.can_reach(&region));
    /// region.revoke();
    /// assert!(!peer.can_reach(&region));
    /// # Ok(()) }
    /// ```
    pub fn can_reach(&self, region: &Region) -> bool {
        region.is_exposed_at(&self.endpoint)
    }

    /// Returns this handle with a time limit that replaces the endpoint's, which is 30 s by default.
    ///
    /// The limit applies to the reads, writes and atomics of this handle and its clones. On a connectionless
    /// endpoint it also applies to sends and to [`ready`](Self::ready). A send on a connection has a limit
    /// only if you call [`Transfer::timeout`]. Other handles to the same peer keep their own limits.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// use std::time::Duration;
    ///
    /// let impatient = peer.clone().with_timeout(Duration::from_secs(10));
    /// impatient.write("hello", remote).await?;
    /// assert_eq!(region.slice(..5)?.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn with_timeout(mut self, limit: Duration) -> Self {
        self.time_limit = Some(limit);
        self
    }

    /// Returns the id by which a connectionless endpoint knows this peer. Compare it with a message's
    /// [`source`](crate::Message::source) to learn whether this peer sent the message.
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// Returns the local domain through which the peer is reached.
    pub fn domain(&self) -> &Domain {
        self.endpoint.domain()
    }

    /// Returns the address with which the peer was inserted into its endpoint.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// let peer = sender.insert(receiver.address())?;
    /// assert_eq!(&peer.address()?, receiver.address());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if the peer has been removed, or if it belongs to a
    /// connection.
    pub fn address(&self) -> Result<Address> {
        let reactor = self.shared().lock();
        let address = (reactor.core.cm[self.endpoint.id()].peers().get(self.id)).and_then(|peer| {
            let cause = "a connection's peer is not in an address vector";
            peer.address().cloned().ok_or_else(|| Error::invalid(cause))
        });
        drop(reactor);
        address.map_err(|error| self.endpoint.explain(error, "address"))
    }

    /// Waits until a new transfer to this peer would not have to be queued.
    ///
    /// Call it when [`try_send`](Self::try_send) or [`Transfer::try_detach`] has returned
    /// [`WouldBlock`](ErrorKind::WouldBlock). It reserves nothing, so another task may use the room first.
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](ErrorKind::ConnectionLost) if the connection has broken,
    /// [`Closed`](ErrorKind::Closed) after a shutdown on this side, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the peer has been removed. On a connectionless endpoint
    /// it returns [`TimedOut`](ErrorKind::TimedOut) at the [time limit](Self::with_timeout). If the peer came
    /// from a stream or a group that has failed, it returns that failure.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because waiting changes nothing.
    pub async fn ready(&self) -> Result<()> {
        let (to, limit, mut start) = (self.destination(), self.time_limit(), None);
        let clear = self.shared().until(Pace::AfterYield, |reactor, ticket| {
            if let Some(failure) = self.endpoint.domain().check_scope(reactor, ticket) {
                return Some(Err(failure));
            }
            let clear = reactor.tx.check_clear(&mut reactor.core, to, ticket);
            // Transfers that a dead peer never completes keep their places, and only a connection ends.
            if let (None, Some(ticket), false) = (&clear, ticket, self.is_connection()) {
                let now = Instant::now();
                let due = start.get_or_insert(now).checked_add(limit)?;
                if now >= due {
                    let cause = format!("no room within {limit:?}; the peer is gone or stalled");
                    return Some(Err(Error::new(ErrorKind::TimedOut, cause)));
                }
                reactor.core.waiters.wake_after(ticket, due - now);
            }
            clear
        });
        clear
            .await
            .map_err(|error| self.endpoint.explain(error, "ready"))
    }

    /// Sends `buffer` as one message. Awaiting the returned [`Transfer`] gives the buffer back.
    ///
    /// By default the transfer completes once the provider has taken the message, which may be before the
    /// peer has it. A message of up to the [inject size](crate::Provider::inject_size) is injected, and
    /// completes at once unless it has to be queued. The transfer's methods add a tag, immediate data or a
    /// stronger [`CompletionLevel`](crate::CompletionLevel).
    ///
    /// The library never copies a [`Buffer`] or a [`Region`] of this domain. If the provider needs registered
    /// memory, the library copies other buffers of up to 1 MiB, and registers larger ones in place.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// let mut buffer = peer.send(b"first".to_vec()).await?;
    /// // The send has returned the buffer, so it can be used again.
    /// buffer.extend_from_slice(b" and second");
    /// peer.send(buffer).await?;
    ///
    /// assert_eq!(receiver.recv().await?.unwrap(), "first");
    /// assert_eq!(receiver.recv().await?.unwrap(), "first and second");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer returns [`MessageTooLarge`](ErrorKind::MessageTooLarge) if the message exceeds the
    /// provider's limit, or if it has no tag and exceeds the builder's `max_send_size`. It returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link to the peer breaks,
    /// [`TimedOut`](ErrorKind::TimedOut) at the time limit, and [`Closed`](ErrorKind::Closed) after a
    /// shutdown on this side. The error contains the buffer, unless the provider may still be using it.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while the message is still queued, nothing is sent. Once the message has been
    /// posted, all of it is sent.
    #[doc(alias = "fi_send")]
    #[doc(alias = "fi_sendmsg")]
    #[doc(alias = "fi_inject")]
    #[inline]
    pub fn send<B: Source>(&self, buffer: B) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Send)
    }

    /// Sends the contents of `buffers`, one after another, as a single message.
    ///
    /// If there are more buffers than the provider can gather in one operation, the library copies them into
    /// one.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// peer.send_vectored(vec!["head", "+", "body"]).await?;
    /// assert_eq!(receiver.recv().await?.unwrap(), "head+body");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer returns [`MessageTooLarge`](ErrorKind::MessageTooLarge) if the message exceeds the
    /// provider's limit, or if it has no tag and exceeds the builder's `max_send_size`. It returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link to the peer breaks,
    /// [`TimedOut`](ErrorKind::TimedOut) at the time limit, and [`Closed`](ErrorKind::Closed) after a
    /// shutdown on this side.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while the message is still queued, nothing is sent. Once the message has been
    /// posted, all of it is sent.
    #[doc(alias = "fi_sendv")]
    pub fn send_vectored<B: Source>(&self, buffers: Vec<B>) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Send)
    }

    /// Sends borrowed `bytes` as one message.
    ///
    /// A message of up to the [inject size](crate::Provider::inject_size) goes straight to the provider if it
    /// need not be queued. Otherwise the library copies the bytes into a buffer from the domain's pool.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// let line = String::from("hello, world");
    /// peer.send_slice(&line.as_bytes()[..5]).await?;
    /// assert_eq!(receiver.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](ErrorKind::MessageTooLarge) if the message exceeds the provider's limit or
    /// the builder's `max_send_size`, and [`Exhausted`](ErrorKind::Exhausted) if there is no memory for the
    /// copy. It returns [`ConnectionLost`](ErrorKind::ConnectionLost) if the link to the peer breaks,
    /// [`TimedOut`](ErrorKind::TimedOut) at the time limit, and [`Closed`](ErrorKind::Closed) after a
    /// shutdown on this side.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while the message is still queued, nothing is sent. Once the message has been
    /// posted, all of it is sent.
    #[inline]
    pub async fn send_slice(&self, bytes: &[u8]) -> Result<()> {
        if self.inject_message(bytes)? {
            poll_fn(budget::poll_charge).await;
            return Ok(());
        }
        self.send(self.copy_of(bytes)?).await?;
        Ok(())
    }

    /// Starts to send `buffer` as one message if it need not be queued, and returns without waiting.
    ///
    /// After `Ok`, the whole message is sent in the background, unless the link breaks. Shutting the endpoint
    /// down waits for the message, and reports a failure.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::ErrorKind;
    ///
    /// let mut message = b"hello".to_vec();
    /// while let Err(refusal) = peer.try_send(message) {
    ///     if refusal.kind() != ErrorKind::WouldBlock {
    ///         return Err(refusal.into());
    ///     }
    ///     message = refusal.into_buffer().unwrap();
    ///     peer.ready().await?;
    /// }
    /// assert_eq!(receiver.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`WouldBlock`](ErrorKind::WouldBlock) if the message would have to be queued. Await
    /// [`ready`](Self::ready) and then try again. It returns [`MessageTooLarge`](ErrorKind::MessageTooLarge)
    /// if the message exceeds the provider's limit or the builder's `max_send_size`. In both cases nothing
    /// was sent, and the error contains the buffer. It also returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link has broken, and
    /// [`Closed`](ErrorKind::Closed) after a shutdown on this side.
    pub fn try_send<B: Source>(&self, buffer: B) -> std::result::Result<(), TransferError<B>> {
        self.send(buffer).try_detach()
    }

    /// Writes `buffer` into the peer's memory, at the start of the range `to`.
    ///
    /// By default the transfer completes once the bytes are in the peer's memory, and it then gives the
    /// buffer back. The peer is not notified unless you attach [immediate data](Transfer::immediate). The
    /// library splits a write that exceeds the provider's largest message.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// use fabric_async::Access;
    ///
    /// let region = target.register(8, Access::WRITE).await?;
    /// peer.write("abc", region.remote().slice(2..)?).await?;
    /// assert_eq!(region.to_vec(), b"\0\0abc\0\0\0");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer returns [`InvalidInput`](ErrorKind::InvalidInput) if `to` is too short,
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) if `to` does not allow writing, and
    /// [`Unsupported`](ErrorKind::Unsupported) if the provider has no RMA. It returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link to the peer breaks,
    /// [`TimedOut`](ErrorKind::TimedOut) at the time limit, and [`Closed`](ErrorKind::Closed) after a
    /// shutdown on this side. The error contains the buffer, unless the provider may still be using it.
    ///
    /// # Cancel safety
    ///
    /// If the transfer is dropped while it is still queued, nothing is written. Once any part has been
    /// posted, the whole write goes ahead.
    #[doc(alias = "fi_write")]
    #[doc(alias = "fi_writemsg")]
    #[inline]
    pub fn write<B: Source>(&self, buffer: B, to: RemoteRegion) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Rma(Direction::Outgoing, to))
    }

    /// Writes borrowed `bytes` to the start of `to` if the provider can copy them at once, and returns
    /// whether it did so.
    ///
    /// This is the cheapest way to write. `true` means only that the provider has [taken the
    /// bytes](crate::CompletionLevel::Injected), not that they have arrived. To notify the peer when they
    /// have, pass [immediate data](Transfer::immediate).
    ///
    /// `false` means that nothing was written, and you should call [`write`](Self::write) instead. That
    /// happens if the bytes exceed the [inject size](crate::Provider::inject_size), if the write would have
    /// to be queued, and on cxi if it has immediate data.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// if !peer.inject_write(b"hello", remote, Some(1))? {
    ///     peer.write("hello", remote).immediate(1).await?;
    /// }
    /// assert_eq!(target.domain().arrivals().recv().await?, 1);
    /// assert_eq!(region.slice(..5)?.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `to` is too short or the immediate value is not
    /// allowed, [`PermissionDenied`](ErrorKind::PermissionDenied) if `to` does not allow writing, and
    /// [`Unsupported`](ErrorKind::Unsupported) if the provider has no RMA. It returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link has broken, and
    /// [`Closed`](ErrorKind::Closed) after a shutdown on this side.
    #[doc(alias = "fi_inject_write")]
    #[doc(alias = "fi_inject_writedata")]
    #[inline]
    pub fn inject_write(
        &self,
        bytes: &[u8],
        to: RemoteRegion,
        immediate: Option<u64>,
    ) -> Result<bool> {
        let is_allowed = immediate.map_or(Ok(()), refuse_own_immediate);
        is_allowed.map_err(|error| self.endpoint.explain(error, "write"))?;
        // SAFETY: the value is not the library's.
        unsafe { self.inject_protected_write(bytes, to, immediate) }
    }

    /// Writes the contents of `buffers`, one after another, to the start of `to`.
    ///
    /// To write to several separate ranges, use a [`batch`](Self::batch).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// peer.write_vectored(vec!["head", "+", "body"], remote).await?;
    /// assert_eq!(region.slice(..9)?.to_vec(), b"head+body");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer returns [`InvalidInput`](ErrorKind::InvalidInput) if `to` is too short,
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) if `to` does not allow writing, and
    /// [`Unsupported`](ErrorKind::Unsupported) if the provider has no RMA. It returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link to the peer breaks,
    /// [`TimedOut`](ErrorKind::TimedOut) at the time limit, and [`Closed`](ErrorKind::Closed) after a
    /// shutdown on this side.
    ///
    /// # Cancel safety
    ///
    /// If the transfer is dropped while it is still queued, nothing is written. Once any part has been
    /// posted, the whole write goes ahead.
    #[doc(alias = "fi_writev")]
    pub fn write_vectored<B: Source>(&self, buffers: Vec<B>, to: RemoteRegion) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Rma(Direction::Outgoing, to))
    }

    /// Reads the whole range `from` out of the peer's memory into `buffer`, and gives the buffer back.
    ///
    /// The buffer's capacity must be at least the length of `from`. The read replaces the buffer's contents
    /// and sets its length, except that a [`Region`] keeps its own length. To read less, pass a
    /// [slice](RemoteRegion::slice) of the range.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// use fabric_async::Access;
    ///
    /// let region = target.register(b"hello, world".to_vec(), Access::READ).await?;
    /// let bytes = peer.read(Vec::with_capacity(64), region.remote().slice(7..)?).await?;
    /// assert_eq!(bytes, b"world");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer returns [`InvalidInput`](ErrorKind::InvalidInput) if the capacity is too small,
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) if `from` does not allow reading, and
    /// [`Unsupported`](ErrorKind::Unsupported) if the provider has no RMA. It returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link to the peer breaks,
    /// [`TimedOut`](ErrorKind::TimedOut) at the time limit, and [`Closed`](ErrorKind::Closed) after a
    /// shutdown on this side. The error contains the buffer, unless the provider may still be using it.
    ///
    /// # Cancel safety
    ///
    /// Dropping the transfer discards the data that it reads. The library keeps the memory until the provider
    /// has finished with it.
    #[doc(alias = "fi_read")]
    #[doc(alias = "fi_readmsg")]
    #[inline]
    pub fn read<B: Target>(&self, buffer: B, from: RemoteRegion) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Rma(Direction::Incoming, from))
    }

    /// Reads the whole range `from` into `buffers`, filling each one to its capacity before it starts on the
    /// next.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// use fabric_async::Access;
    ///
    /// let region = target.register(b"headbody".to_vec(), Access::READ).await?;
    /// let parts = peer.read_vectored(vec![vec![0u8; 4], vec![0u8; 4]], region.remote()).await?;
    /// assert_eq!(parts[0], b"head");
    /// assert_eq!(parts[1], b"body");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer returns [`InvalidInput`](ErrorKind::InvalidInput) if the capacity is too small,
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) if `from` does not allow reading, and
    /// [`Unsupported`](ErrorKind::Unsupported) if the provider has no RMA. It returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link to the peer breaks,
    /// [`TimedOut`](ErrorKind::TimedOut) at the time limit, and [`Closed`](ErrorKind::Closed) after a
    /// shutdown on this side.
    ///
    /// # Cancel safety
    ///
    /// Dropping the transfer discards the data that it reads. The library keeps the memory until the provider
    /// has finished with it.
    #[doc(alias = "fi_readv")]
    pub fn read_vectored<B: Target>(
        &self,
        buffers: Vec<B>,
        from: RemoteRegion,
    ) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Rma(Direction::Incoming, from))
    }

    /// Calls `work` with libfabric's endpoint and this peer's address, while holding the domain's lock.
    ///
    /// Use it for libfabric calls that this library does not wrap. The library ignores the completions of
    /// operations that it did not post. So either inject your operations, or use a
    /// [`Counter`](crate::Counter) to learn when they have finished.
    ///
    /// # Errors
    ///
    /// Fails if the endpoint is closed. It returns [`InvalidInput`](ErrorKind::InvalidInput) if the peer has
    /// been removed.
    ///
    /// # Safety
    ///
    /// `work` must not close or rebind the endpoint, and must not call this library or drop any of its
    /// values. It must follow libfabric's rules for whatever it posts, and must post nothing before a
    /// connection is established.
    pub unsafe fn with_raw<T>(&self, work: impl FnOnce(RawPeer) -> T) -> Result<T> {
        let mut reactor = self.shared().lock();
        let local = &reactor.core.cm[self.endpoint.id()];
        let found = local.raw().and_then(|endpoint| {
            let address = local.peers().get(self.id)?.destination();
            Ok(RawPeer { endpoint, address })
        });
        reactor.core.waiters.activity.replan();
        found
            .map(work)
            .map_err(|error| self.endpoint.explain(error, "with_raw"))
    }

    pub(super) fn new(endpoint: &EndpointHandle, id: PeerId) -> Self {
        Self {
            endpoint: endpoint.clone(),
            id,
            time_limit: None,
            is_bulk: false,
        }
    }

    /// The same peer, with transfers that let those of its other handles pass. That is left out where a
    /// message must prove that earlier reads are over.
    pub(crate) fn for_bulk(self) -> Self {
        let is_bulk = !self.shared().provider.quirks.serves_reads_in_order;
        Self { is_bulk, ..self }
    }

    /// The same peer, through another handle to its endpoint.
    pub(crate) fn through(&self, endpoint: EndpointHandle) -> Self {
        Self { endpoint, ..*self }
    }

    #[inline]
    pub(crate) fn endpoint(&self) -> &EndpointHandle {
        &self.endpoint
    }

    /// Injects a write whose immediate value may be a [protected](Domain::assign_protected_immediate) one.
    ///
    /// In all other respects it behaves like [`inject_write`](Self::inject_write): it returns `true` if the
    /// provider copied the bytes at once, and `false` if nothing was written.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `to` is too short or the immediate value is not
    /// allowed, [`PermissionDenied`](ErrorKind::PermissionDenied) if `to` does not allow writing, and
    /// [`Unsupported`](ErrorKind::Unsupported) if the provider has no RMA. It returns
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the link has broken, and
    /// [`Closed`](ErrorKind::Closed) after a shutdown on this side.
    ///
    /// # Safety
    ///
    /// When a protected value arrives, the peer may start to use the written memory as a plain slice. The
    /// peer must therefore have given the value to the caller, and its protocol must allow this write at this
    /// moment.
    #[inline]
    pub unsafe fn inject_protected_write(
        &self,
        bytes: &[u8],
        to: RemoteRegion,
        immediate: Option<u64>,
    ) -> Result<bool> {
        let shared = self.shared();
        let inject = || {
            self.admit(false, None)?;
            shared.provider.require(Capabilities::RMA)?;
            shared.provider.check_remote_address(to.address())?;
            to.admit(bytes.len(), Access::WRITE)?;
            let mut step = Step {
                verb: Verb::Write {
                    address: to.address(),
                    key: to.key(),
                },
                ..Step::PLAIN_SEND
            };
            if let Some(value) = immediate {
                shared.provider.check_immediate(value)?;
                (step.flags, step.data) = (step.flags | sys::FI_REMOTE_CQ_DATA, value);
            }
            Ok(step.can_inject(bytes.len(), &shared.provider)
                // SAFETY: the slice is readable during the call.
                && unsafe { self.try_inject(&step, Memory::of(bytes).bare())? })
        };
        inject().map_err(|error| self.endpoint.explain(error, "write"))
    }

    /// Returns a future that waits until all earlier transfers to this peer have arrived, including injected
    /// ones.
    ///
    /// The future sends an empty write, which the peer's provider acknowledges. Only the tcp and net
    /// providers support that, so on all others this method returns `None`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # use fabric_async::{Connection, Listener};
    /// # let listener = Listener::bind("127.0.0.1:0").await?;
    /// # let connecting = Connection::connect(listener.local_addr());
    /// # let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
    /// client.send("hello").await?;
    /// if let Some(flush) = client.peer().flush() {
    ///     flush.await?;
    /// }
    /// assert_eq!(server.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The future returns [`TimedOut`](ErrorKind::TimedOut) at the time limit, [`Closed`](ErrorKind::Closed)
    /// after a shutdown on this side, and [`ConnectionLost`](ErrorKind::ConnectionLost) if the link breaks.
    /// After `ConnectionLost`, none of the earlier transfers is still in flight.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future does not affect the earlier transfers.
    pub fn flush(&self) -> Option<impl Future<Output = Result<()>> + Send + Sync + use<>> {
        // The failure of a scope would pass for the loss of the link, and prove nothing.
        let peer = self.through(self.endpoint.owner().clone());
        let flush = async move {
            Ok(Transfer::of_one(&peer, Vec::new(), Action::Flush)
                .await
                .map(drop)?)
        };
        (self.shared().provider.quirks.injects == Injects::FlushedByEmptyWrite).then_some(flush)
    }

    /// Refuses what a restricted handle may not start, and gives its scope.
    #[inline]
    pub(crate) fn admit(&self, is_send: bool, tag: Option<u64>) -> Result<Option<&CancelScope>> {
        let Some(restriction) = self.endpoint.restriction() else {
            return Ok(None);
        };
        if is_send {
            restriction.check_send(tag)?;
        }
        let scope = self.endpoint.domain().scope();
        scope.map_or(Ok(()), CancelScope::check).map(|()| scope)
    }

    /// # Safety
    ///
    /// `span` must be readable during the call.
    #[inline(always)]
    pub(crate) unsafe fn try_inject(&self, step: &Step, span: Span) -> Result<bool> {
        let reactor = &mut *self.shared().lock();
        // SAFETY: passed on from the caller.
        unsafe { (reactor.tx).try_inject(&mut reactor.core, self.destination(), step, span) }
    }

    /// `false` means that it must be sent the long way.
    #[inline]
    fn inject_message(&self, bytes: &[u8]) -> Result<bool> {
        let (shared, step) = (self.shared(), &Step::PLAIN_SEND);
        if !step.can_inject(bytes.len(), &shared.provider) {
            return Ok(false);
        }
        // SAFETY: the slice is readable during the call.
        let inject = |_| unsafe { self.try_inject(step, Memory::of(bytes).bare()) };
        let is_injected = self.admit(true, None).and_then(inject);
        is_injected.map_err(|error| self.endpoint.explain(error, "send"))
    }

    fn copy_of(&self, bytes: &[u8]) -> Result<Buffer> {
        let copy = Pool::take_unlimited(self.shared(), bytes.len());
        let mut copy = copy.map_err(|error| self.endpoint.explain(error, "send"))?;
        copy.copy_from_slice(bytes);
        Ok(copy)
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        self.endpoint.shared()
    }

    #[inline]
    pub(crate) fn destination(&self) -> Destination {
        Destination {
            endpoint: self.endpoint.id(),
            peer: self.id,
            is_bulk: self.is_bulk,
        }
    }

    #[inline]
    pub(crate) fn is_connection(&self) -> bool {
        self.shared().provider.endpoint_kind() == EndpointKind::Connected
    }

    #[inline]
    pub(crate) fn time_limit(&self) -> Duration {
        self.time_limit.unwrap_or(self.endpoint.time_limit())
    }

    #[inline]
    pub(crate) fn has_own_time_limit(&self) -> bool {
        self.time_limit.is_some()
    }
}
