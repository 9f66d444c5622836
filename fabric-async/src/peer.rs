//! The other end of a transfer.

use std::time::Duration;

use fabric_rt::Batch;
use fabric_rt::driver::Route;
use fabric_rt::{
    Address, Domain, PeerId, Region, RemoteRegion, Result, Source, Target, Transfer, TransferError,
};

use crate::atomic::{AtomicCall, Element, RemoteAtomic};

/// Where messages, reads, writes and atomics go: the other end of a [`Connection`](crate::Connection),
/// or one of an [`Endpoint`](crate::Endpoint)'s peers. It keeps that connection or endpoint open.
///
/// Transfers to one peer are posted in the order in which they start, and take effect as the
/// provider's [ordering](crate::Provider::ordering) says. Up to 256 are in flight; more wait their turn.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Access, Endpoint};
///
/// let (a, b) = (Endpoint::bind("127.0.0.1:0").await?, Endpoint::bind("127.0.0.1:0").await?);
/// let region = b.register(4096, Access::READ_WRITE).await?;
/// let (peer, remote) = (a.insert(b.address())?, region.remote());
///
/// peer.write("hello", remote.slice(100..)?).await?;
/// let bytes = peer.read(Vec::with_capacity(4), remote.slice(101..105)?).await?;
/// assert_eq!(bytes, b"ello");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Peer {
    pub(crate) route: Route,
}

impl Peer {
    /// Sends `buffer` as one message. A small one is injected, and completes at once.
    ///
    /// A [`Buffer`](crate::Buffer) or [`Region`](crate::Region) of this domain is never copied. Where
    /// the provider needs registered memory, others are copied up to 1 MiB, and registered above that.
    #[inline]
    pub fn send<B: Source>(&self, buffer: B) -> Transfer<B> {
        self.route.send(buffer)
    }

    /// Sends `buffers`, one after another, as one message. More than the provider can gather are copied.
    pub fn send_vectored<B: Source>(&self, buffers: Vec<B>) -> Transfer<Vec<B>> {
        self.route.send_vectored(buffers)
    }

    /// Sends a copy of `bytes` as one message. A small one is injected with no copy of ours.
    ///
    /// # Errors
    ///
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) above the provider's limit, or if the
    /// message has no tag and exceeds the builder's [`max_send_size`](crate::EndpointBuilder::max_send_size),
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) or [`TimedOut`](crate::ErrorKind::TimedOut) if
    /// the peer is gone, and [`Closed`](crate::ErrorKind::Closed) after a shutdown.
    ///
    /// # Cancel safety
    ///
    /// As for a [`Transfer`].
    #[inline]
    pub async fn send_slice(&self, bytes: &[u8]) -> Result<()> {
        self.route.send_slice(bytes).await
    }

    /// Sends `buffer` if it need not wait for its turn. It then goes whole, unless the link breaks.
    ///
    /// # Errors
    ///
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock) if it would have to wait; await
    /// [`ready`](Self::ready) and try again. That, or an error in its arguments, means that nothing was sent.
    pub fn try_send<B: Source>(&self, buffer: B) -> std::result::Result<(), TransferError<B>> {
        self.send(buffer).try_detach()
    }

    /// Waits until a transfer would not have to wait for its turn. Another task may get there first.
    ///
    /// # Errors
    ///
    /// Fails if the peer can no longer be sent to. Without a connection, it also gives
    /// [`TimedOut`](crate::ErrorKind::TimedOut) at the [time limit](Self::with_timeout).
    ///
    /// # Cancel safety
    ///
    /// It reserves nothing, so dropping it loses nothing.
    pub async fn ready(&self) -> Result<()> {
        self.route.ready().await
    }

    /// Writes `buffer` to the start of `to`, which must be large enough and allow writing. A write
    /// above the provider's largest message is split.
    #[inline]
    pub fn write<B: Source>(&self, buffer: B, to: RemoteRegion) -> Transfer<B> {
        self.route.write(buffer, to)
    }

    /// Writes borrowed `bytes`, with any [`immediate`](Transfer::immediate) data, if the provider can
    /// copy them at once. That is the cheapest write, and completes as
    /// [`Injected`](crate::CompletionLevel::Injected).
    ///
    /// It gives `false`, and nothing was written, above the [inject size](crate::Provider::inject_size)
    /// or if the write would have to wait for its turn, and on cxi if it has immediate data. Use
    /// [`write`](Self::write) then.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) or
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if `to` does not take the bytes, and
    /// whatever keeps the peer from being written to.
    #[inline]
    pub fn inject_write(
        &self,
        bytes: &[u8],
        to: RemoteRegion,
        immediate: Option<u64>,
    ) -> Result<bool> {
        self.route.inject_write(bytes, to, immediate)
    }

    /// Writes `buffers`, one after another, to the start of `to`.
    pub fn write_vectored<B: Source>(&self, buffers: Vec<B>, to: RemoteRegion) -> Transfer<Vec<B>> {
        self.route.write_vectored(buffers, to)
    }

    /// Reads all of `from`, which must allow reading, into `buffer`, which must have the capacity. What
    /// the buffer held is replaced, and its length becomes that of `from`.
    #[inline]
    pub fn read<B: Target>(&self, buffer: B, from: RemoteRegion) -> Transfer<B> {
        self.route.read(buffer, from)
    }

    /// Reads all of `from` into `buffers`, filling each to its capacity before the next.
    pub fn read_vectored<B: Target>(
        &self,
        buffers: Vec<B>,
        from: RemoteRegion,
    ) -> Transfer<Vec<B>> {
        self.route.read_vectored(buffers, from)
    }

    /// Gathers reads and writes of scattered ranges into one future.
    pub fn batch<B: Source>(&self) -> Batch<B> {
        self.route.batch()
    }

    /// Treats the start of `at` as an atomic `T`, or as several in a row.
    #[inline]
    pub fn atomic<T: Element>(&self, at: RemoteRegion) -> RemoteAtomic<T> {
        RemoteAtomic::new(self.route.clone(), at)
    }

    /// The most elements of type `T` that one such call can take, or `None` if the provider lacks it.
    pub fn atomic_limit<T: Element>(&self, call: AtomicCall) -> Option<usize> {
        self.route.atomic_limit(call.kind::<T>()).ok()
    }

    /// Whether the peer can reach our `region`, given its handle. It can if the region is open to peers
    /// in this domain and, where the provider ties regions to endpoints, on this endpoint. A server asks
    /// so as to register its memory once, rather than for each client.
    pub fn can_reach(&self, region: &Region) -> bool {
        self.route.port().exposes(region)
    }

    /// Gives the transfers and atomics of this handle, and of its clones, a time limit in place of the
    /// endpoint's. Other handles to the same peer keep theirs.
    #[must_use]
    pub fn with_timeout(mut self, limit: Duration) -> Self {
        self.route = self.route.with_time_limit(limit);
        self
    }

    /// The id by which a connectionless endpoint knows this peer.
    pub fn id(&self) -> PeerId {
        self.route.peer()
    }

    /// The address under which the peer was [inserted](crate::Endpoint::insert).
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was removed, or is a connection's.
    pub fn address(&self) -> Result<Address> {
        self.route.address()
    }

    /// The local domain through which the peer is reached.
    pub fn domain(&self) -> &Domain {
        self.route.port().domain()
    }

    pub(crate) fn new(route: Route) -> Self {
        Self { route }
    }

    #[inline]
    pub(crate) fn route(&self) -> &Route {
        &self.route
    }
}
