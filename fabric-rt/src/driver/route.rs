//! An endpoint together with one of its peers: where every outgoing transfer starts.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_sys as sys;

use super::{AtomicKind, CancelScope, Port, Restriction};
use crate::address::Address;
use crate::discovery::{Capabilities, EndpointKind, Injects};
use crate::domain::Shared;
use crate::drive::{Pace, budget};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Access, Buffer, Direction, Memory, Pool, RemoteRegion, Source, Target};
use crate::message::PeerId;
use crate::reactor::{Destination, Step, Verb, refuse_own_immediate};
use crate::transfer::{Action, Transfer};

/// An endpoint and one of its peers.
#[derive(Clone, Debug)]
pub struct Route {
    port: Port,
    peer: PeerId,
    time_limit: Duration,
}

/// Reads and writes that are to go to one peer as one [`Transfer`].
///
/// Await it, or call [`build`](Self::build) to reach the transfer's settings. It gives the buffers
/// back in the order in which they were added. They are posted in that order too, and take effect as
/// the provider's [ordering](crate::Provider::ordering) says.
#[derive(Debug)]
#[must_use = "a batch does nothing until it is awaited"]
pub struct Batch<B> {
    route: Route,
    buffers: Vec<B>,
    ranges: Vec<(Direction, RemoteRegion)>,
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

impl Route {
    pub(super) fn new(port: &Port, peer: PeerId) -> Self {
        Self {
            port: port.clone(),
            peer,
            time_limit: port.time_limit(),
        }
    }

    /// The same route, with `limit` in place of the endpoint's time limit.
    pub fn with_time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// The same peer, through a [restricted](Port::restricted) handle to the endpoint.
    pub fn restricted(&self, restriction: Restriction) -> (Self, CancelScope) {
        let (port, scope) = self.port.restricted(restriction);
        (Self { port, ..*self }, scope)
    }

    /// The endpoint.
    #[inline]
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// The peer.
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// The address under which the peer was inserted.
    pub fn address(&self) -> Result<Address> {
        let address = self.shared().lock().peer_address(self.destination());
        address.map_err(|error| self.port.explain(error, "address"))
    }

    /// Waits until a transfer would not have to wait for its turn.
    pub async fn ready(&self) -> Result<()> {
        let (to, limit, mut start) = (self.destination(), self.time_limit, None);
        let clear = self.shared().until(Pace::Polite, |reactor, ticket| {
            if let Some(failure) = self.port.domain().check_scope(reactor, ticket) {
                return Some(Err(failure));
            }
            let clear = reactor.check_clear(to, ticket);
            // Transfers that a dead peer never completes keep their places, and only a connection ends.
            if let (None, Some(ticket), false) = (&clear, ticket, self.is_connection()) {
                let now = Instant::now();
                let due = start.get_or_insert(now).checked_add(limit)?;
                if now >= due {
                    let cause = format!("no room within {limit:?}; the peer is gone or stalled");
                    return Some(Err(Error::new(ErrorKind::TimedOut, cause)));
                }
                reactor.set_alarm(due, ticket);
            }
            clear
        });
        clear
            .await
            .map_err(|error| self.port.explain(error, "ready"))
    }

    /// Sends one buffer.
    #[inline]
    pub fn send<B: Source>(&self, buffer: B) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Send)
    }

    /// Sends several buffers as one message.
    pub fn send_vectored<B: Source>(&self, buffers: Vec<B>) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Send)
    }

    /// Sends a copy of `bytes`.
    #[inline]
    pub async fn send_slice(&self, bytes: &[u8]) -> Result<()> {
        if self.inject_message(bytes)? {
            poll_fn(budget::poll_charge).await;
            return Ok(());
        }
        self.send(self.copy_of(bytes)?).await?;
        Ok(())
    }

    /// Writes one buffer.
    #[inline]
    pub fn write<B: Source>(&self, buffer: B, to: RemoteRegion) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Rma(Direction::Outgoing, to))
    }

    /// Injects a write, if that can be done at once.
    #[inline]
    pub fn inject_write(
        &self,
        bytes: &[u8],
        to: RemoteRegion,
        immediate: Option<u64>,
    ) -> Result<bool> {
        let is_allowed = immediate.map_or(Ok(()), refuse_own_immediate);
        is_allowed.map_err(|error| self.port.explain(error, "write"))?;
        // SAFETY: the value is not the library's.
        unsafe { self.inject_own_write(bytes, to, immediate) }
    }

    /// The same, and the immediate value may be the library's own.
    ///
    /// # Safety
    ///
    /// As for [`own_immediate`](super::own_immediate).
    #[inline]
    pub unsafe fn inject_own_write(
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
                && unsafe { shared.lock().try_inject(self.destination(), &step, Memory::of(bytes).bare())? })
        };
        inject().map_err(|error| self.port.explain(error, "write"))
    }

    /// Writes several buffers, one after another.
    pub fn write_vectored<B: Source>(&self, buffers: Vec<B>, to: RemoteRegion) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Rma(Direction::Outgoing, to))
    }

    /// Reads into one buffer.
    #[inline]
    pub fn read<B: Target>(&self, buffer: B, from: RemoteRegion) -> Transfer<B> {
        Transfer::of_one(self, buffer, Action::Rma(Direction::Incoming, from))
    }

    /// Reads into several buffers, one after another.
    pub fn read_vectored<B: Target>(
        &self,
        buffers: Vec<B>,
        from: RemoteRegion,
    ) -> Transfer<Vec<B>> {
        Transfer::of_many(self, buffers, Action::Rma(Direction::Incoming, from))
    }

    /// A transfer whose success, or the loss of the link, proves that the provider has finished the
    /// answers that it owed this peer. It is `None` where the provider has no such thing.
    pub fn flush(&self) -> Option<Transfer<Vec<u8>>> {
        // The failure of a scope would pass for the loss of the link, and prove nothing.
        let port = self.port.owner().clone();
        (self.shared().provider.quirks.injects == Injects::FlushedByEmptyWrite)
            .then(|| Transfer::of_one(&Self { port, ..*self }, Vec::new(), Action::Flush))
    }

    /// Starts an empty batch.
    pub fn batch<B: Source>(&self) -> Batch<B> {
        Batch {
            route: self.clone(),
            buffers: Vec::new(),
            ranges: Vec::new(),
        }
    }

    /// Runs an atomic on `count` elements. `fill` writes the operands and the values to compare with, and
    /// the buffer that comes back has the results in its last third.
    #[inline]
    pub fn atomic(
        &self,
        kind: AtomicKind,
        at: RemoteRegion,
        count: usize,
        fill: impl FnOnce(&mut [u8], &mut [u8]),
    ) -> Result<Transfer<Buffer>> {
        let len = count.saturating_mul(kind.element_size().unwrap_or(0));
        let fits = at.admit(len, Access::empty());
        let scratch =
            fits.and_then(|()| Pool::take_unlimited(self.shared(), len.saturating_mul(3)));
        let mut scratch = scratch.map_err(|error| self.port.explain(error, "atomic"))?;
        scratch.fill(0);
        let (operands, rest) = scratch.split_at_mut(len);
        fill(operands, &mut rest[..len]);
        Ok(Transfer::of_one(self, scratch, Action::Atomic(kind, at)))
    }

    /// The most elements that one such atomic can take.
    pub fn atomic_limit(&self, kind: AtomicKind) -> Result<usize> {
        let limit = self.shared().lock().atomic_limit(self.port.id(), kind);
        limit.map_err(|error| self.port.explain(error, "atomic"))
    }

    /// Lends libfabric's own objects to `work`, under the domain's lock.
    ///
    /// # Safety
    ///
    /// As for [`Domain::with_raw`](crate::Domain::with_raw).
    pub unsafe fn with_raw<T>(&self, work: impl FnOnce(RawPeer) -> T) -> Result<T> {
        let mut reactor = self.shared().lock();
        let found = reactor.raw_endpoint(self.port.id()).and_then(|endpoint| {
            let address = reactor.raw_peer(self.destination())?;
            Ok(RawPeer { endpoint, address })
        });
        reactor.lease.replan();
        found
            .map(work)
            .map_err(|error| self.port.explain(error, "with_raw"))
    }

    /// Refuses what a restricted handle may not start, and gives its scope.
    #[inline]
    pub(crate) fn admit(&self, is_send: bool, tag: Option<u64>) -> Result<Option<&CancelScope>> {
        let Some(restriction) = self.port.restriction() else {
            return Ok(None);
        };
        if is_send {
            restriction.check_send(tag)?;
        }
        let scope = self.port.domain().scope();
        scope.map_or(Ok(()), CancelScope::check).map(|()| scope)
    }

    /// `false` means that it must be sent the long way.
    fn inject_message(&self, bytes: &[u8]) -> Result<bool> {
        let (shared, step) = (self.shared(), &Step::PLAIN_SEND);
        if !step.can_inject(bytes.len(), &shared.provider) {
            return Ok(false);
        }
        let (to, span) = (self.destination(), Memory::of(bytes).bare());
        // SAFETY: the slice is readable during the call.
        let inject = |_| unsafe { shared.lock().try_inject(to, step, span) };
        let is_injected = self.admit(true, None).and_then(inject);
        is_injected.map_err(|error| self.port.explain(error, "send"))
    }

    fn copy_of(&self, bytes: &[u8]) -> Result<Buffer> {
        let copy = Pool::take_unlimited(self.shared(), bytes.len());
        let mut copy = copy.map_err(|error| self.port.explain(error, "send"))?;
        copy.copy_from_slice(bytes);
        Ok(copy)
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        self.port.shared()
    }

    #[inline]
    pub(crate) fn destination(&self) -> Destination {
        Destination {
            endpoint: self.port.id(),
            peer: self.peer,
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

impl<B: Source> Batch<B> {
    /// Adds a write of `buffer` to the start of `to`.
    pub fn write(self, buffer: B, to: RemoteRegion) -> Self {
        self.add(buffer, Direction::Outgoing, to)
    }

    /// Adds a read of all of `from` into `buffer`.
    pub fn read(self, buffer: B, from: RemoteRegion) -> Self
    where
        B: Target,
    {
        self.add(buffer, Direction::Incoming, from)
    }

    /// The transfer. If any of its ranges is refused, none is posted.
    pub fn build(self) -> Transfer<Vec<B>> {
        Transfer::of_many(&self.route, self.buffers, Action::Batch(self.ranges))
    }

    fn add(mut self, buffer: B, direction: Direction, range: RemoteRegion) -> Self {
        self.buffers.push(buffer);
        self.ranges.push((direction, range));
        self
    }
}

impl<B: Source> IntoFuture for Batch<B> {
    type Output = <Self::IntoFuture as Future>::Output;
    type IntoFuture = Transfer<Vec<B>>;

    fn into_future(self) -> Self::IntoFuture {
        self.build()
    }
}
