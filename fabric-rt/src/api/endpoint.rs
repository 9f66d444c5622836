//! The handle to an active endpoint of any kind.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::api::memory::{Access, Registrable, Site};
use crate::api::{CancelScope, Counter, CounterEvents, Domain, Peer, Restriction};
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::ids::EndpointId;
use crate::mem::{Message, PeerId, Pool};
use crate::provider::{Annotate, EndpointKind, Info, open_endpoint};
use crate::reactor::{EndpointSetup, Handoff, Opening, Reactor, ReceiveBuffers};
use crate::runtime::{Pace, Shared};

/// TCP probes at most once a second, and two probes must go unanswered.
const KEEP_ALIVES: RangeInclusive<Duration> =
    Duration::from_secs(3)..=Duration::from_secs(24 * 3600);

/// An active endpoint. Dropping the last clone closes it in good order, in the background.
#[derive(Clone)]
pub struct EndpointHandle(Arc<Handle>);

/// Recognises an endpoint without keeping it open. Its id would not do, since ids are reused.
pub(crate) struct EndpointIdentity(Weak<Handle>);

struct Handle {
    domain: Domain,
    id: EndpointId,
    time_limit: Duration,
    receives: ReceiveBuffers,
    max_send_size: usize,
    /// Where a parked reader of its pool may be handed a message.
    handoff: Option<Handoff<Message>>,
    /// For a restricted handle: what it may do, and the handle that owns the endpoint.
    restricted: Option<(Restriction, EndpointHandle)>,
}

/// What every kind of endpoint can be given.
#[derive(Clone, Debug)]
pub struct EndpointSettings {
    /// Where untagged messages go.
    pub receives: ReceiveBuffers,
    /// The limit for transfers that have one, and for an orderly close.
    pub time_limit: Duration,
    /// The limit for a connection's handshake.
    pub handshake_limit: Duration,
    /// How long a connection's peer may be cut off.
    pub keep_alive: Duration,
    /// The largest untagged message that peers take, if that does not follow from `receive_buffers`.
    pub max_send_size: Option<usize>,
    /// Counters, with what each counts.
    pub counters: Vec<(Counter, CounterEvents)>,
}

impl Default for EndpointSettings {
    fn default() -> Self {
        Self {
            receives: ReceiveBuffers::default(),
            time_limit: Duration::from_secs(30),
            handshake_limit: Duration::from_secs(10),
            keep_alive: Duration::from_secs(15),
            max_send_size: None,
            counters: Vec::new(),
        }
    }
}

impl EndpointSettings {
    /// Checks the settings against the domain, without allocating.
    pub(super) fn check(&self, domain: &Domain) -> Result<Vec<(usize, u64)>> {
        self.receives.buffer_size(domain.provider())?;
        if !KEEP_ALIVES.contains(&self.keep_alive) {
            let cause = format!(
                "a keep-alive of {:?} is not from 3 s to a day",
                self.keep_alive
            );
            return Err(Error::invalid(cause));
        }
        let counted = self
            .counters
            .iter()
            .filter(|(_, events)| !events.is_empty());
        let known = |events: &CounterEvents| (*events & CounterEvents::all()).bits();
        counted
            .map(|(counter, events)| Ok((counter.id_in(domain)?, known(events))))
            .collect()
    }

    pub(super) fn prepare(&self, domain: &Domain) -> Result<EndpointSetup> {
        let size = self.receives.buffer_size(domain.provider())?;
        let depth = self.receives.depth.unwrap_or(0);
        let provider = domain.provider();
        if depth > 0
            && provider.demands(fabric_sys::FI_MR_LOCAL)
            && !provider.registers_buffers_once()
        {
            let cause = "this provider ties local buffers to one endpoint; use ReceiveBuffers::caller_posted";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        Ok(EndpointSetup {
            counters: self.check(domain)?,
            receives: self.receives,
            buffers: (0..depth)
                .map(|_| Pool::take_unlimited(domain.shared(), size))
                .collect::<Result<_>>()?,
            linger: self.time_limit,
            keep_alive: self.keep_alive,
        })
    }

    /// Nothing on the wire tells what a peer takes. So it is assumed to take what this side does, and no
    /// less than the default.
    fn max_send_size(&self) -> usize {
        let size = |receives: ReceiveBuffers| receives.message_size().unwrap_or(usize::MAX);
        (self.max_send_size).unwrap_or(size(self.receives).max(size(ReceiveBuffers::default())))
    }
}

impl EndpointHandle {
    /// Opens a connectionless endpoint, at `address` if one is given. It blocks.
    pub fn open(
        domain: &Domain,
        settings: &EndpointSettings,
        address: Option<SocketAddr>,
    ) -> Result<(Self, Address)> {
        let mut info = info_for(domain, false)?;
        match (address, domain.provider().address()) {
            (Some(address), None) if address.port() != 0 => {
                let cause = "the provider has no IP addresses, so it cannot take a port";
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
            // Peers cannot send to a wildcard.
            (Some(address), Some(_)) if address.ip().is_unspecified() => {
                // Unlike the bare IP address, this has the interface of a link-local one.
                let own = info.source().and_then(|own| own.socket_addr());
                let mut own = own.unwrap_or(address);
                own.set_port(address.port());
                info.set_source(&own.into())?;
            }
            (Some(address), Some(_)) => info.set_source(&address.into())?,
            _ => {}
        }
        let start = || Self::start(domain, settings, &info, &Opening::Connectionless);
        let endpoint = open_endpoint(domain.provider(), address, start)?;
        let address = endpoint.local_address()?;
        Ok((endpoint, address))
    }

    /// Connects to `peer`, whose route starts at `local`. Gives the local address and the peer's data.
    pub async fn connect(
        domain: &Domain,
        settings: &EndpointSettings,
        (local, peer): (IpAddr, SocketAddr),
        data: &[u8],
    ) -> Result<(Self, Option<SocketAddr>, Vec<u8>)> {
        let provider = domain.provider();
        let is_fixed = domain.shared().has_fixed_address || provider.is_hardware();
        let own = provider
            .address()
            .filter(|own| is_fixed && own.is_ipv4() == peer.is_ipv4());
        let mut source = SocketAddr::new(own.unwrap_or(local), 0);
        if let (SocketAddr::V6(source), SocketAddr::V6(peer)) = (&mut source, peer) {
            source.set_scope_id(peer.scope_id());
        }
        let peer = Address::from(peer);
        let mut info = info_for(domain, true)?;
        info.set_source(&source.into())?;
        info.set_destination(&peer)?;

        let opening = Opening::Connect {
            peer: &peer,
            data,
            limit: settings.handshake_limit,
        };
        let endpoint = Self::start(domain, settings, &info, &opening)?;
        let id = endpoint.id();
        let opened = endpoint.shared().until(Pace::Never, |reactor, ticket| {
            reactor.core.cm[id].check_opened(ticket, &reactor.core.waiters)
        });
        let (address, data) = opened.await?;
        Ok((
            endpoint,
            address.and_then(|address| address.socket_addr()),
            data,
        ))
    }

    /// The domain.
    #[inline]
    pub fn domain(&self) -> &Domain {
        &self.0.domain
    }

    /// A handle for the user of a stream or a group, which cannot disturb their protocols or shut the
    /// endpoint down, and whose operations fail with the scope.
    pub fn restricted(&self, restriction: Restriction) -> (Self, CancelScope) {
        let scope = CancelScope::new(self.domain());
        let handle = Handle {
            domain: self.domain().with_scope(scope.clone()),
            restricted: Some((restriction, self.owner().clone())),
            handoff: self.0.handoff.clone(),
            ..*self.0
        };
        (Self(Arc::new(handle)), scope)
    }

    /// Where its untagged messages go.
    #[inline]
    pub fn receive_buffers(&self) -> ReceiveBuffers {
        self.0.receives
    }

    /// Asks the provider for the local address.
    pub fn local_address(&self) -> Result<Address> {
        self.shared().lock().core.cm[self.id()].address()
    }

    /// The way to a connection's only peer.
    pub fn connected_peer(&self) -> Peer {
        Peer::new(self, PeerId::OF_CONNECTION)
    }

    /// The way to a peer, if it is one of this endpoint's.
    pub fn peer(&self, peer: PeerId) -> Result<Peer> {
        let known = self.shared().lock().core.cm[self.id()]
            .peers()
            .get(peer)
            .map(drop);
        known
            .map(|()| Peer::new(self, peer))
            .map_err(|error| self.explain(error, "find a peer"))
    }

    /// Adds a peer to the address vector.
    pub fn insert(&self, address: &Address) -> Result<Peer> {
        let peer = self.shared().lock().insert_peer(self.id(), address);
        let peer = peer.map_err(|error| self.explain(error, format_args!("insert {address}")))?;
        Ok(Peer::new(self, peer))
    }

    /// Removes a peer from the address vector.
    pub fn remove(&self, peer: PeerId) -> Result<()> {
        let to = Peer::new(self, peer).destination();
        let removed = self.shared().lock().remove_peer(to);
        removed.map_err(|error| self.explain(error, "remove a peer"))
    }

    /// Registers memory, for this endpoint if the provider wants one named.
    pub async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        let (domain, endpoint) = (self.domain(), Some(self));
        memory
            .register(Site {
                domain,
                endpoint,
                access,
            })
            .await
    }

    /// Keeps the end of the process from waiting long for this endpoint, whose protocol sees to that itself.
    pub fn skip_delivery_at_exit(&self) {
        self.shared().lock().core.cm[self.id()].skip_delivery_at_exit();
    }

    /// Refuses an untagged message that the peer would probably lose.
    #[inline]
    pub(crate) fn check_send_size(&self, len: usize) -> Result<()> {
        let most = self.0.max_send_size;
        if len > most {
            let cause = format!(
                "{len} bytes exceed the {most} that the peer is taken to receive; give both sides \
                 larger `receive_buffers`, or use a `net::Channel`; if the peer has larger ones \
                 already, set `max_send_size`"
            );
            return Err(Error::new(ErrorKind::MessageTooLarge, cause));
        }
        Ok(())
    }

    /// Closes the endpoint in good order, and waits for that.
    pub async fn shutdown(&self) -> Result<()> {
        if self.restriction().is_some() {
            let cause = "the endpoint belongs to a group, and closes once that has been dropped";
            return Err(self.explain(Error::invalid(cause), "shutdown"));
        }
        let (shared, id) = (self.shared(), self.id());
        shared.lock().begin_close(id);
        let closed = shared.until(Pace::Never, |reactor, ticket| {
            reactor.core.cm[id].check_closed(ticket, &reactor.core.waiters)
        });
        closed
            .await
            .map_err(|error| self.explain(error, "shutdown"))
    }

    pub(super) fn new(
        domain: &Domain,
        reactor: &Reactor,
        id: EndpointId,
        settings: &EndpointSettings,
    ) -> Self {
        Self(Arc::new(Handle {
            domain: domain.unscoped().clone(),
            id,
            restricted: None,
            handoff: reactor.rx.reader_handoff(id),
            time_limit: settings.time_limit,
            receives: settings.receives,
            max_send_size: settings.max_send_size(),
        }))
    }

    fn start(
        domain: &Domain,
        settings: &EndpointSettings,
        info: &Info,
        opening: &Opening<'_>,
    ) -> Result<Self> {
        let mut setup = settings.prepare(domain)?;
        let mut reactor = domain.shared().lock();
        let id = (reactor.open_endpoint(info, &mut setup, opening))
            .map_err(crate::base::descriptors::explain)?;
        Ok(Self::new(domain, &reactor, id, settings))
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        self.0.domain.shared()
    }

    #[inline]
    pub(crate) fn id(&self) -> EndpointId {
        self.0.id
    }

    #[inline]
    pub(super) fn handoff(&self) -> Option<&Handoff<Message>> {
        self.0.handoff.as_ref()
    }

    /// What this handle may not do, if it is [restricted](Self::restricted).
    #[inline]
    pub fn restriction(&self) -> Option<Restriction> {
        (self.0.restricted.as_ref()).map(|&(restriction, _)| restriction)
    }

    pub(super) fn owner(&self) -> &Self {
        self.0.restricted.as_ref().map_or(self, |(_, owner)| owner)
    }

    pub(crate) fn identity(&self) -> EndpointIdentity {
        EndpointIdentity(Arc::downgrade(&self.owner().0))
    }

    pub(crate) fn is(&self, identity: &EndpointIdentity) -> bool {
        identity.0.as_ptr() == Arc::as_ptr(&self.owner().0)
    }

    #[inline]
    pub(super) fn time_limit(&self) -> Duration {
        self.0.time_limit
    }

    #[cold]
    pub(crate) fn explain(&self, error: Error, call: impl fmt::Display) -> Error {
        error.during(call).on(self.domain().provider())
    }
}

/// A copy of the domain's description, if it serves connections or if it does not, as wanted.
pub(super) fn info_for(domain: &Domain, wants_connections: bool) -> Result<Info> {
    let kind = domain.provider().endpoint_kind();
    if (kind == EndpointKind::Connected) == wants_connections {
        return domain.shared().info.duplicate();
    }
    let remedy = match wants_connections {
        true => "EndpointKind::Connected, which tcp and verbs have",
        false => "EndpointKind::Reliable or EndpointKind::Datagram",
    };
    let cause = format!("the domain serves {kind} endpoints; build one with {remedy}");
    Err(Error::new(ErrorKind::Unsupported, cause))
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.restricted.is_none() {
            self.domain.shared().lock().release_endpoint(self.id);
        }
    }
}

impl fmt::Debug for EndpointHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EndpointHandle")
            .field(self.domain())
            .finish()
    }
}
