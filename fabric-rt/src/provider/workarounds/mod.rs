//! Keeps the faults of single providers from the rest of the library.
//!
//! The reactor tells [`Workarounds`] what it is about to do, and never learns which provider it has. On a
//! provider without such faults, each call is a branch.

mod domain;
pub(super) mod interpose;
pub(super) mod layout;
mod rxm;
mod shm;
mod tcp;

use std::marker::PhantomData;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use fabric_sys as sys;
use smallvec::SmallVec;

pub(crate) use self::domain::{explain_listen_error, open_endpoint};
pub(crate) use self::rxm::is_lost;
use self::shm::{LockGuard, Process, Unanswered};
use self::tcp::{Sockets, Tracker};
use super::Quirks;
use crate::base::address::Address;
use crate::base::error::Result;
use crate::base::fid::Fid;
use crate::base::ids::{EndpointId, PeerKey, PerEndpoint, put};

/// One domain's workarounds.
pub(crate) struct Workarounds {
    quirks: Quirks,
    endpoints: PerEndpoint<Endpoint>,
    /// The open endpoints that have a lock guard.
    guarded: Vec<EndpointId>,
    /// Counts the calls that may have put an entry into a queue with no signal from a peer.
    calls: u64,
    rxm: rxm::Guard,
    tcp: Tracker,
}

#[derive(Default)]
struct Endpoint {
    /// That of a connectionless endpoint.
    address: Option<Address>,
    links: Option<rxm::Links>,
    lock: Option<LockGuard>,
    /// The count of calls when its queue was last found empty.
    empty_at: Option<u64>,
    /// A connection's socket, and the address of its `fid`.
    socket: Option<(std::os::fd::RawFd, usize)>,
    peers: Vec<Option<(Option<LockGuard>, Process)>>,
}

/// Permission to call the provider, until it is dropped. Where none is given, the call must be tried later.
pub(crate) struct Entered<'a> {
    _pass: Option<shm::Pass>,
    _guard: PhantomData<&'a ()>,
}

/// What is known of the host at the other end of a connection.
pub(crate) enum Liveness {
    Unknown,
    AskAgainIn(Duration),
    CutOff,
}

/// Calls into the provider.
impl Workarounds {
    /// Comes before a call that may make progress on the endpoint.
    #[inline]
    pub(crate) fn enter(&mut self, id: EndpointId) -> Option<Entered<'_>> {
        self.note_call();
        Entered::through(self.lock_of(id))
    }

    /// Comes before a call that may make progress on any endpoint.
    #[inline]
    pub(crate) fn enter_all(&mut self) -> Option<SmallVec<[Entered<'_>; 4]>> {
        self.note_call();
        let enter = |&id| Entered::through(self.lock_of(id));
        self.guarded.iter().map(enter).collect()
    }

    /// Comes before a post to the peer, which may or may not have a completion.
    #[inline(always)]
    pub(crate) fn enter_peer(&mut self, peer: PeerKey, completes: bool) -> Option<Entered<'_>> {
        if !self.quirks.spins_on_peers {
            return Entered::through(None);
        }
        self.calls += u64::from(completes);
        let state = self.endpoints[peer.endpoint].peers.get(peer.index);
        Entered::through(state.and_then(|state| state.as_ref()?.0.as_ref()))
    }

    /// Comes before a read of the queue that the endpoint has to itself. It refuses one that would find
    /// nothing, since that would keep senders out.
    #[inline(always)]
    pub(crate) fn enter_to_read(&self, id: Option<EndpointId>) -> Option<Entered<'_>> {
        match id.and_then(|id| Some((id, self.lock_of(id)?))) {
            Some((id, lock)) if self.is_idle(id) && !lock.is_signalled() => None,
            guarded => Entered::through(guarded.map(|(_, lock)| lock)),
        }
    }

    #[inline]
    pub(crate) fn note_read(&mut self, id: Option<EndpointId>, was_empty: bool) {
        if let Some(id) = id.filter(|_| self.quirks.spins_on_peers) {
            self.endpoints[id].empty_at = was_empty.then_some(self.calls);
        }
    }

    /// Comes with any other call that can complete something.
    #[inline]
    pub(crate) fn note_call(&mut self) {
        self.calls += 1;
    }

    /// Waits up to a microsecond for a peer's message, where that disturbs the peer less than reading does.
    #[inline]
    pub(crate) fn await_message(&self) {
        if let [id] = self.guarded[..]
            && let Some(lock) = self.lock_of(id).filter(|_| self.is_idle(id))
        {
            lock.await_command();
        }
    }

    /// Whether a read that finds nothing takes only a few loads.
    #[inline]
    pub(crate) fn is_polling_cheap(&self) -> bool {
        self.quirks.local_only && !self.quirks.spins_on_peers
    }

    /// An endpoint whose lock was held by a peer that has died.
    pub(crate) fn find_wrecked(&mut self, now: Instant) -> Option<EndpointId> {
        // For the sake of calls through the raw handles.
        self.note_call();
        let is_wrecked = |&id: &_| self.lock_of(id).is_some_and(|lock| lock.is_wrecked(now));
        self.guarded.iter().copied().find(is_wrecked)
    }

    #[inline(always)]
    fn lock_of(&self, id: EndpointId) -> Option<&LockGuard> {
        let endpoint = self.quirks.spins_on_peers.then(|| &self.endpoints[id])?;
        endpoint.lock.as_ref()
    }

    #[inline]
    fn is_idle(&self, id: EndpointId) -> bool {
        self.endpoints[id].empty_at == Some(self.calls)
    }
}

/// Endpoints.
impl Workarounds {
    /// Comes before the endpoint makes any progress. Only a connectionless one has an address.
    pub(crate) fn add_endpoint(
        &mut self,
        id: EndpointId,
        fid: &Fid<sys::fid_ep>,
        address: Option<&Address>,
    ) {
        let lock = (address.filter(|_| self.quirks.spins_on_peers)).and_then(LockGuard::open);
        self.guarded.extend(lock.as_ref().and(Some(id)));
        let endpoint = Endpoint {
            address: address.cloned(),
            links: self.rxm.adopt(fid),
            lock,
            ..Endpoint::default()
        };
        self.endpoints.insert(id, endpoint);
    }

    pub(crate) fn note_closing(&self, id: EndpointId) {
        self.links(id).into_iter().for_each(|l| l.note_closing());
    }

    /// Closes the endpoint, and says whether the provider agreed to.
    pub(crate) fn close_endpoint(
        &mut self,
        id: EndpointId,
        fid: Fid<sys::fid_ep>,
        is_connected: bool,
    ) -> bool {
        if is_connected && !self.quirks.shutdown_closes_twice {
            // SAFETY: the lock. It fails only if the peer was first, which is as good.
            unsafe { sys::fi_shutdown(fid.as_ptr(), 0) };
        }
        self.guarded.retain(|&other| other != id);
        self.endpoints[id].lock = None;
        let own = self.endpoints[id].address.as_ref();
        let is_closed = match own.filter(|_| self.quirks.endpoints_are_files) {
            Some(own) => {
                let is_fragile = self.quirks.needs_a_new_peers_file;
                let unanswered = is_fragile.then(|| Unanswered::find(own)).flatten();
                let is_closed = shm::close(own, unanswered.is_some(), || fid.close());
                unanswered.into_iter().for_each(Unanswered::remove_later);
                is_closed
            }
            None => self.rxm.close(fid),
        };
        if is_closed && own.is_some() {
            self.note_listener_closed();
        }
        is_closed
    }

    pub(crate) fn remove_endpoint(&mut self, id: EndpointId) {
        self.guarded.retain(|&other| other != id);
        self.endpoints.remove(id);
    }

    /// Follows the closing of a listener or of a connectionless endpoint, together with its event queue.
    pub(crate) fn note_listener_closed(&self) {
        if let Some(sockets) = (self.tcp.complete()).filter(|_| self.quirks.forgets_silent_clients)
        {
            // SAFETY: the quirk says that only that queue or an epoll set names those sockets.
            unsafe { sockets.hang_up_on_orphans() };
        }
    }

    /// Has the kernel probe a connection that has just opened, if it has a socket.
    pub(crate) fn watch(
        &mut self,
        id: EndpointId,
        fid: &Fid<sys::fid_ep>,
        limit: Duration,
    ) -> bool {
        let watch = |sockets: &Sockets| {
            // SAFETY: the lock, and the connection is open.
            let socket = unsafe { sockets.of_connection(fid.as_ptr()) }?;
            sockets.watch(socket, fid.fid().addr(), limit);
            Some((socket, fid.fid().addr()))
        };
        self.endpoints[id].socket = self.tcp.get().and_then(watch);
        self.endpoints[id].socket.is_some()
    }

    pub(crate) fn liveness(&self, id: EndpointId) -> Liveness {
        match (self.tcp.get(), self.endpoints[id].socket) {
            (Some(sockets), Some((socket, fid))) => sockets.liveness(socket, fid),
            _ => Liveness::Unknown,
        }
    }

    /// Whether the endpoint's links are followed. It then must be [told](Self::note_received) of each message.
    #[inline]
    pub(crate) fn follows_links(&self, id: EndpointId) -> bool {
        self.links(id).is_some_and(rxm::Links::is_tracking)
    }

    #[inline]
    pub(crate) fn note_received(&self, id: EndpointId, source: Option<sys::fi_addr_t>) {
        (self.links(id).into_iter()).for_each(|links| links.note_received(source));
    }

    /// The peers that have a message still arriving, as far as is known.
    pub(crate) fn slow_senders(&self, id: EndpointId) -> Vec<sys::fi_addr_t> {
        (self.links(id).map(rxm::Links::sources_being_fetched)).unwrap_or_default()
    }

    /// Whether some sender is being held back, which keeps a descriptor firing.
    pub(crate) fn holds_back_a_sender(&self) -> bool {
        self.tcp.get().is_some_and(Sockets::has_paused)
    }

    #[inline]
    fn links(&self, id: EndpointId) -> Option<&rxm::Links> {
        self.endpoints.get(id)?.links.as_ref()
    }
}

/// Peers.
impl Workarounds {
    /// Adds a peer by calling `insert`. Gives the position that its messages name, and the one to send to.
    pub(crate) fn insert_peer(
        &mut self,
        peer: PeerKey,
        address: &Address,
        insert: impl Fn(&Address) -> Result<sys::fi_addr_t>,
    ) -> Result<(sys::fi_addr_t, sys::fi_addr_t)> {
        let (endpoint, quirks) = (&mut self.endpoints[peer.endpoint], &self.quirks);
        let own = endpoint.address.as_ref().unwrap_or(address);
        if quirks.endpoints_are_files {
            shm::introduce(own, address)?;
        }
        let source = insert(address)?;
        (endpoint.links.iter()).for_each(|links| links.note_inserted(source));
        let needs_alias = quirks.needs_alias_within_process && address != own;
        let alias = needs_alias.then(|| address.alias_within_process());
        let destination = alias.flatten().map_or(Ok(source), |alias| insert(&alias))?;
        if quirks.endpoints_are_files {
            let lock = quirks.spins_on_peers.then(|| LockGuard::open(address));
            let state = (lock.flatten(), Process::of_shm_peer(address));
            put(&mut endpoint.peers, peer.index, Some(state));
        }
        Ok((source, destination))
    }

    /// Whether the provider may still name this position of the address vector.
    pub(crate) fn names(&self, id: EndpointId, position: sys::fi_addr_t) -> bool {
        self.links(id).is_none_or(|links| links.name(position))
    }

    /// Whether the peer's process has ended, if that can be told.
    pub(crate) fn has_exited(&mut self, peer: PeerKey) -> Option<bool> {
        let (_, process) = (self.endpoints[peer.endpoint].peers.get_mut(peer.index)?).as_mut()?;
        (*process != Process::Unknown).then(|| process.has_ended())
    }

    /// Whether an attempt to connect that began at `since` or later found nobody listening.
    pub(crate) fn was_refused(&self, address: SocketAddr, since: Instant) -> bool {
        (self.tcp.get()).is_some_and(|sockets| sockets.was_refused(address, since))
    }
}

/// Regions.
impl Workarounds {
    /// Closes a region that a peer may be using. Gives whatever must be kept for as long as its memory.
    pub(crate) fn close_exposed(&self, region: Fid<sys::fid_mr>) -> Option<Box<dyn Send + Sync>> {
        (self.quirks.follows_closed_regions).then(|| Box::new(shm::close_region(region)) as _)
    }

    /// Whether [`may_use`](Self::may_use) can tell.
    pub(crate) fn follows_keys(&self) -> bool {
        self.tcp.complete().is_some()
    }

    /// Whether a peer's read or write may be under way with the key of a region that has been closed.
    pub(crate) fn may_use(&self, key: u64) -> bool {
        (self.tcp.complete()).is_none_or(|sockets| sockets.may_use(key))
    }
}

impl<'a> Entered<'a> {
    #[inline(always)]
    fn through(lock: Option<&'a LockGuard>) -> Option<Self> {
        let _pass = match lock {
            // SAFETY: the pass is kept with a borrow of its guard.
            Some(lock) => Some(unsafe { lock.pass() }?),
            None => None,
        };
        let _guard = PhantomData;
        Some(Self { _pass, _guard })
    }
}

/// Having a destructor makes the borrow last until the pass has been dropped.
impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {}
}
