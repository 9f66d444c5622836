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

/// Where messages, reads, writes and atomics go: the other end of a `Connection`,
/// or one of an `Endpoint`'s peers. It keeps that connection or endpoint open.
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
    endpoint: EndpointHandle,
    id: PeerId,
    time_limit: Duration,
}

/// libfabric's own view of a peer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawPeer {
    /// The local endpoint.
    pub endpoint: *mut sys::fid_ep,
    /// The peer's place in its address vector. It means nothing on a connection.
    pub address: sys::fi_addr_t,
}

impl Peer {
    /// Whether the peer can reach our `region`, given its handle. It can if the region is open to peers
    /// in this domain and, where the provider ties regions to endpoints, on this endpoint. A server asks
    /// so as to register its memory once, rather than for each client.
    pub fn can_reach(&self, region: &Region) -> bool {
        region.is_exposed_at(&self.endpoint)
    }

    /// Gives the transfers and atomics of this handle, and of its clones, a time limit in place of the
    /// endpoint's. Other handles to the same peer keep theirs.
    #[must_use]
    pub fn with_timeout(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// The id by which a connectionless endpoint knows this peer.
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// The local domain through which the peer is reached.
    pub fn domain(&self) -> &Domain {
        self.endpoint.domain()
    }

    /// The address under which the peer was inserted.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was removed, or is a connection's.
    pub fn address(&self) -> Result<Address> {
        let reactor = self.shared().lock();
        let address = (reactor.core.cm[self.endpoint.id()].peers().get(self.id)).and_then(|peer| {
            let cause = "a connection's peer is not in an address vector";
            peer.address().cloned().ok_or_else(|| Error::invalid(cause))
        });
        drop(reactor);
        address.map_err(|error| self.endpoint.explain(error, "address"))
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
        let (to, limit, mut start) = (self.destination(), self.time_limit, None);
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

    /// Sends `buffer` as one message. A small one is injected, and completes at once.
    ///
    /// A [`Buffer`](crate::Buffer) or [`Region`](crate::Region) of this domain is never copied. Where
    /// the provider needs registered memory, others are copied up to 1 MiB, and registered above that.
    #[inline]
    pub fn send<B: Source>(&self, buffer: B) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Send)
    }

    /// Sends `buffers`, one after another, as one message. More than the provider can gather are copied.
    pub fn send_vectored<B: Source>(&self, buffers: Vec<B>) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Send)
    }

    /// Sends a copy of `bytes` as one message. A small one is injected with no copy of ours.
    ///
    /// # Errors
    ///
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) above the provider's limit, or if the
    /// message has no tag and exceeds the builder's `max_send_size`,
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) or [`TimedOut`](crate::ErrorKind::TimedOut) if
    /// the peer is gone, and [`Closed`](crate::ErrorKind::Closed) after a shutdown.
    ///
    /// # Cancel safety
    ///
    /// As for a [`Transfer`].
    #[inline]
    pub async fn send_slice(&self, bytes: &[u8]) -> Result<()> {
        if self.inject_message(bytes)? {
            poll_fn(budget::poll_charge).await;
            return Ok(());
        }
        self.send(self.copy_of(bytes)?).await?;
        Ok(())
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

    /// Writes `buffer` to the start of `to`, which must be large enough and allow writing. A write
    /// above the provider's largest message is split.
    #[inline]
    pub fn write<B: Source>(&self, buffer: B, to: RemoteRegion) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Rma(Direction::Outgoing, to))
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
        let is_allowed = immediate.map_or(Ok(()), refuse_own_immediate);
        is_allowed.map_err(|error| self.endpoint.explain(error, "write"))?;
        // SAFETY: the value is not the library's.
        unsafe { self.inject_protected_write(bytes, to, immediate) }
    }

    /// Writes `buffers`, one after another, to the start of `to`.
    pub fn write_vectored<B: Source>(&self, buffers: Vec<B>, to: RemoteRegion) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Rma(Direction::Outgoing, to))
    }

    /// Reads all of `from`, which must allow reading, into `buffer`, which must have the capacity. What
    /// the buffer held is replaced, and its length becomes that of `from`.
    #[inline]
    pub fn read<B: Target>(&self, buffer: B, from: RemoteRegion) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Rma(Direction::Incoming, from))
    }

    /// Reads all of `from` into `buffers`, filling each to its capacity before the next.
    pub fn read_vectored<B: Target>(
        &self,
        buffers: Vec<B>,
        from: RemoteRegion,
    ) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Rma(Direction::Incoming, from))
    }

    /// Lends the local endpoint and this peer's address to `work`, under the domain's lock.
    ///
    /// The reactor ignores completions whose context is not its own. So inject, or use a counter to
    /// learn when an operation is over.
    ///
    /// # Errors
    ///
    /// Fails if the endpoint is closed, or the peer was removed.
    ///
    /// # Safety
    ///
    /// `work` must not close or rebind the endpoint, nor call or drop anything of this library. It must
    /// keep libfabric's rules for what it posts, and post nothing before a connection is established.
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
            time_limit: endpoint.time_limit(),
        }
    }

    /// The same peer, through another handle to its endpoint.
    pub(crate) fn through(&self, endpoint: EndpointHandle) -> Self {
        Self { endpoint, ..*self }
    }

    #[inline]
    pub(crate) fn endpoint(&self) -> &EndpointHandle {
        &self.endpoint
    }

    /// Like [`inject_write`](Self::inject_write), and the immediate value may be a
    /// [protected](Domain::assign_protected_immediate) one.
    ///
    /// # Errors
    ///
    /// As for [`inject_write`](Self::inject_write).
    ///
    /// # Safety
    ///
    /// As for [`Transfer::protected_immediate`].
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

    /// Waits until all earlier transfers to this peer have arrived, injected ones included. It adds an empty
    /// write to the wire. It is `None` where nothing shows that, which is on all providers but tcp and net.
    ///
    /// # Errors
    ///
    /// Those of a write. After [`ConnectionLost`](ErrorKind::ConnectionLost), none of them is on its way any more.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future does nothing to the earlier transfers.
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
        }
    }

    #[inline]
    pub(crate) fn is_connection(&self) -> bool {
        self.shared().provider.endpoint_kind() == EndpointKind::Connected
    }

    #[inline]
    pub(crate) fn time_limit(&self) -> Duration {
        self.time_limit
    }
}
