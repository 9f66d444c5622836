//! An endpoint's peers, and its address vector.
//!
//! On most providers, a link and the messages that wait for a receive go on naming their peer's position,
//! which the next peer would get. So a removed peer keeps its entry until the provider is known to name it
//! no more. Each insertion looks at a few of those, which bounds their number with no timer.
//!
//! libfabric 2's own tcp endpoints never free their record of a peer that has connected to them, and it names
//! the position for good. There the entry stays, and serves again if the same address is inserted.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU64;
use std::ops::Index;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use fabric_sys as sys;
use slab::Slab;

use super::{Cm, Status};
use crate::base::address::{Address, MAX_ADDRESS_LEN};
use crate::base::error::{Error, ErrorKind, Result, check};
use crate::base::fid::Fid;
use crate::base::foreign::log;
use crate::base::ids::{EndpointId, PeerKey, put};
use crate::mem::PeerId;
use crate::provider::Workarounds;

/// More than one, so that removed peers go faster than new ones come.
const LOOKS_PER_INSERTION: usize = 4;

#[derive(Default)]
pub(crate) struct Peers {
    /// `None` on a connection, and once the endpoint has ended.
    pub(super) vector: Option<Fid<sys::fid_av>>,
    is_connection: bool,
    all: Slab<Peer>,
    by_address: HashMap<Address, usize>,
    /// Indexed by `fi_addr_t`, which in a table counts up from zero.
    by_position: Vec<Option<usize>>,
    /// Removed peers that still have their entries.
    removed: VecDeque<usize>,
}

#[derive(Default)]
pub(crate) struct Peer {
    /// `None` once the peer is removed.
    serial: Option<NonZeroU64>,
    destination: sys::fi_addr_t,
    /// Where its messages come from, which differs only if it is sent to under an alias.
    source: sys::fi_addr_t,
    address: Option<Box<Address>>,
    /// Transfers and receives that name it.
    users: usize,
    /// A post that fails outright can leave the provider a record of the peer that has no link.
    has_failed_post: bool,
    is_listed_as_removed: bool,
}

impl PeerId {
    pub(crate) const OF_CONNECTION: Self = Self {
        index: 0,
        serial: NonZeroU64::MAX,
    };
}

impl Peer {
    #[inline]
    pub(crate) fn destination(&self) -> sys::fi_addr_t {
        self.destination
    }

    pub(crate) fn source(&self) -> sys::fi_addr_t {
        self.source
    }

    /// `None` on a connection.
    pub(crate) fn address(&self) -> Option<&Address> {
        self.address.as_deref()
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.serial.is_none()
    }
}

impl Peers {
    pub(super) fn of_connection() -> Self {
        let mut peers = Self {
            is_connection: true,
            ..Self::default()
        };
        peers.all.insert(Peer {
            serial: Some(PeerId::OF_CONNECTION.serial),
            ..Peer::default()
        });
        peers
    }

    pub(super) fn open(domain: &Fid<sys::fid_domain>) -> Result<Self> {
        let mut attributes = sys::fi_av_attr {
            type_: sys::FI_AV_TABLE,
            ..Default::default()
        };
        // SAFETY: the lock; the call writes an address vector that we then own.
        let vector = unsafe {
            Fid::open("fi_av_open", |out| {
                sys::fi_av_open(domain.as_ptr(), &raw mut attributes, out, ptr::null_mut())
            })?
        };
        Ok(Self {
            vector: Some(vector),
            ..Self::default()
        })
    }

    #[inline]
    pub(super) fn is_connection(&self) -> bool {
        self.is_connection
    }

    #[inline]
    pub(crate) fn get(&self, id: PeerId) -> Result<&Peer> {
        let peer = (self.all.get(id.index)).filter(|peer| peer.serial == Some(id.serial));
        peer.ok_or_else(no_such_peer)
    }

    /// The peer that a completion names as its source.
    #[inline(always)]
    pub(crate) fn at(&self, position: sys::fi_addr_t) -> Option<PeerId> {
        let index = (*self.by_position.get(usize::try_from(position).ok()?)?)?;
        let serial = self.all[index].serial?;
        Some(PeerId { index, serial })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &Peer)> {
        self.all.iter()
    }

    pub(super) fn vector(&self) -> Result<&Fid<sys::fid_av>> {
        let closed = || Error::new(ErrorKind::Closed, "the endpoint is closed");
        self.vector.as_ref().ok_or_else(closed)
    }

    fn insert_into_vector(&self, address: &Address) -> Result<sys::fi_addr_t> {
        // Aligned and padded with zeros, because providers read it as a structure of their own.
        let mut padded = [[0; 8]; MAX_ADDRESS_LEN / 8 + 8];
        let (_, native) = address.to_native();
        padded.as_flattened_mut()[..native.len()].copy_from_slice(&native);
        let padded = padded.map(u64::from_ne_bytes);

        let mut position = sys::FI_ADDR_NOTAVAIL;
        let (vector, start) = (self.vector()?.as_ptr(), padded.as_ptr().cast());
        // SAFETY: the lock; the caller saw that the address has the provider's format and length.
        let inserted =
            unsafe { sys::fi_av_insert(vector, start, 1, &raw mut position, 0, ptr::null_mut()) };
        check("fi_av_insert", inserted)?;
        if inserted == 0 || u32::try_from(position).is_err() {
            let cause = "the provider refused the address: it is unreachable, or the address vector is full";
            return Err(Error::invalid(cause));
        }
        Ok(position)
    }
}

impl Index<usize> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, index: usize) -> &Peer {
        &self.all[index]
    }
}

impl Cm {
    /// Adds a peer, or finds the one that already has this address. It also says whether the peer is new.
    pub(in crate::reactor) fn insert_peer(
        &mut self,
        id: EndpointId,
        address: &Address,
        workarounds: &mut Workarounds,
    ) -> Result<(PeerId, bool)> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = NonZeroU64::MIN.saturating_add(SERIALS.fetch_add(1, Ordering::Relaxed));

        self[id].takes_transfers()?;
        self.forget_removed_peers(id, workarounds);
        let endpoint = &mut self[id];
        let (false, Some((Some(own), _))) = (endpoint.is_connection(), &endpoint.opened) else {
            return Err(Error::invalid("a connection has only one peer"));
        };
        let peers = &mut endpoint.peers;
        if let Some(&index) = peers.by_address.get(address) {
            let serial = *peers.all[index].serial.get_or_insert(serial);
            return Ok((PeerId { index, serial }, false));
        }
        if !own.has_shape_of(address) {
            return Err(Error::invalid(format!(
                "this endpoint's addresses look like {own}"
            )));
        }
        // Connecting to these would reach this host, or nothing.
        if address
            .socket_addr()
            .is_some_and(|socket| socket.port() == 0 || socket.ip().is_unspecified())
        {
            return Err(Error::invalid(
                "a peer needs a definite IP address and port",
            ));
        }

        let index = peers.all.vacant_key();
        let insert = |address: &Address| peers.insert_into_vector(address);
        let (source, destination) = workarounds.insert_peer(id.peer(index), address, insert)?;
        peers.all.insert(Peer {
            serial: Some(serial),
            destination,
            source,
            address: Some(Box::new(address.clone())),
            ..Peer::default()
        });
        put(&mut peers.by_position, source as usize, Some(index));
        peers.by_address.insert(address.clone(), index);
        Ok((PeerId { index, serial }, true))
    }

    /// Refuses new operations on the peer. The caller must then [release](Self::release_peer) it.
    pub(in crate::reactor) fn remove_peer(&mut self, id: EndpointId, peer: PeerId) -> Result<()> {
        let peers = &mut self[id].peers;
        peers.get(peer)?;
        if peers.is_connection {
            return Err(Error::invalid("a connection's peer cannot be removed"));
        }
        peers.all[peer.index].serial = None;
        self.retain_peer(id.peer(peer.index));
        Ok(())
    }

    /// An operation names the peer, which therefore keeps its entry.
    #[inline]
    pub(in crate::reactor) fn retain_peer(&mut self, peer: PeerKey) {
        self.peer_mut(peer).users += 1;
    }

    #[inline]
    pub(in crate::reactor) fn release_peer(&mut self, peer: PeerKey, workarounds: &Workarounds) {
        let state = self.peer_mut(peer);
        state.users -= 1;
        if state.users == 0 && state.is_removed() {
            self.retire_peer(peer, workarounds);
        }
    }

    pub(in crate::reactor) fn note_failed_post(&mut self, peer: PeerKey) {
        self.peer_mut(peer).has_failed_post = true;
    }

    #[inline]
    fn peer_mut(&mut self, peer: PeerKey) -> &mut Peer {
        &mut self[peer.endpoint].peers.all[peer.index]
    }

    /// The peer has been removed, and its last operation is over.
    #[cold]
    fn retire_peer(&mut self, peer: PeerKey, workarounds: &Workarounds) {
        if self.provider.quirks.removes_addresses {
            return self.forget_peer(peer);
        }
        let state = self.peer_mut(peer);
        if workarounds.follows_links(peer.endpoint)
            && !state.has_failed_post
            && !std::mem::replace(&mut state.is_listed_as_removed, true)
        {
            self[peer.endpoint].peers.removed.push_back(peer.index);
        }
    }

    fn forget_removed_peers(&mut self, id: EndpointId, workarounds: &Workarounds) {
        for _ in 0..self[id].peers.removed.len().min(LOOKS_PER_INSERTION) {
            let Some(index) = self[id].peers.removed.pop_front() else {
                return;
            };
            let state = self.peer_mut(id.peer(index));
            state.is_listed_as_removed = false;
            // Otherwise it has been inserted again since.
            if state.is_removed() && state.users == 0 && !state.has_failed_post {
                match workarounds.names(id, state.source) {
                    true => self.retire_peer(id.peer(index), workarounds),
                    false => self.forget_peer(id.peer(index)),
                }
            }
        }
    }

    fn forget_peer(&mut self, peer: PeerKey) {
        let endpoint = &mut self[peer.endpoint];
        let peers = &mut endpoint.peers;
        let state = peers.all.remove(peer.index);
        let mut position = state.source;
        peers.by_position[position as usize] = None;
        (state.address).and_then(|address| peers.by_address.remove(&address));
        if let (Some(vector), Status::Open) = (&peers.vector, endpoint.status) {
            // SAFETY: the lock; no operation that names this position is in flight.
            let returned = unsafe { sys::fi_av_remove(vector.as_ptr(), &raw mut position, 1, 0) };
            if let Err(error) = check("fi_av_remove", returned) {
                log!(warn, %error, "a peer stays in the address vector");
            }
        }
    }
}

#[cold]
fn no_such_peer() -> Error {
    Error::invalid("the peer was removed, or belongs to another endpoint")
}
