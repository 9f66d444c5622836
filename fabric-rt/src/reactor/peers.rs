//! The peers of a connectionless endpoint, and its address vector.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use fabric_sys as sys;

use super::endpoint::{Endpoint, Status};
use super::lane::Lane;
use super::{Destination, EndpointId, Reactor};
use crate::base::address::{Address, MAX_ADDRESS_LEN};
use crate::base::error::{Error, ErrorKind, Result, check};
use crate::base::fid::Fid;
use crate::base::foreign::log;
use crate::mem::PeerId;
use crate::provider::workarounds::shm::LockGuard;
use crate::provider::workarounds::shm::Process;

pub(super) struct Peers {
    /// `None` once the endpoint has ended.
    pub(super) vector: Option<Fid<sys::fid_av>>,
    lanes_by_address: HashMap<Address, usize>,
    addresses_by_lane: HashMap<usize, Address>,
    /// Indexed by `fi_addr_t`, which in a table counts up from zero.
    lanes_by_position: Vec<Option<usize>>,
    /// The lanes of removed peers that still have their entries; see `removal`.
    pub(super) removed: VecDeque<usize>,
}

impl Peers {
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
            lanes_by_address: HashMap::new(),
            addresses_by_lane: HashMap::new(),
            lanes_by_position: Vec::new(),
            removed: VecDeque::new(),
        })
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

impl Endpoint {
    #[inline]
    pub(super) fn lane_of(&self, peer: PeerId) -> Result<&Lane> {
        let lane = self
            .lanes
            .get(peer.lane)
            .filter(|lane| lane.serial == Some(peer.serial));
        lane.ok_or_else(no_such_peer)
    }

    pub(super) fn socket_addr_of(&self, lane: usize) -> Option<SocketAddr> {
        (self.peers.as_ref()?.addresses_by_lane.get(&lane)?).socket_addr()
    }

    /// The peer that a completion names as its source.
    #[inline]
    pub(super) fn peer_at(&self, position: sys::fi_addr_t) -> Option<PeerId> {
        let positions = &self.peers.as_ref()?.lanes_by_position;
        let lane = (*positions.get(usize::try_from(position).ok()?)?)?;
        let serial = self.lanes[lane].serial?;
        Some(PeerId { lane, serial })
    }
}

impl Reactor {
    /// Adds a peer, or finds the one that already has this address.
    pub(crate) fn insert_peer(&mut self, id: EndpointId, address: &Address) -> Result<PeerId> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = NonZeroU64::MIN.saturating_add(SERIALS.fetch_add(1, Ordering::Relaxed));

        self.endpoints[id.0].takes_transfers()?;
        self.forget_removed_peers(id);
        let endpoint = &mut self.endpoints[id.0];
        let (Some(peers), Some((Some(own), _))) = (&mut endpoint.peers, &endpoint.opened) else {
            return Err(Error::invalid("a connection has only one peer"));
        };
        if let Some(&lane) = peers.lanes_by_address.get(address) {
            let serial = *endpoint.lanes[lane].serial.get_or_insert(serial);
            return Ok(PeerId { lane, serial });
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

        if self.provider.quirks.endpoints_are_files {
            crate::provider::workarounds::shm::introduce(own, address)?;
        }
        let position = peers.insert_into_vector(address)?;
        if let Some(links) = &endpoint.rxm {
            links.note_inserted(position);
        }
        let mut lane = Lane::new(position, serial);
        if self.provider.quirks.endpoints_are_files {
            lane.process = Process::of_shm_peer(address);
        }
        if self.provider.quirks.spins_on_peers {
            lane.turnstile = LockGuard::open(address);
        }
        if self.provider.quirks.needs_alias_within_process
            && address != own
            && let Some(alias) = address.alias_within_process()
        {
            lane.address = peers.insert_into_vector(&alias)?;
        }
        let lane = endpoint.lanes.insert(lane);
        let position = position as usize;
        if peers.lanes_by_position.len() <= position {
            peers.lanes_by_position.resize(position + 1, None);
        }
        peers.lanes_by_position[position] = Some(lane);
        peers.lanes_by_address.insert(address.clone(), lane);
        peers.addresses_by_lane.insert(lane, address.clone());
        Ok(PeerId { lane, serial })
    }

    pub(crate) fn peer_address(&self, to: Destination) -> Result<Address> {
        let endpoint = &self.endpoints[to.endpoint.0];
        endpoint.lane_of(to.peer)?;
        let address = endpoint
            .peers
            .as_ref()
            .and_then(|peers| peers.addresses_by_lane.get(&to.peer.lane));
        address
            .cloned()
            .ok_or_else(|| Error::invalid("a connection's peer is not in an address vector"))
    }

    pub(crate) fn raw_peer(&self, to: Destination) -> Result<sys::fi_addr_t> {
        Ok(self.endpoints[to.endpoint.0].lane_of(to.peer)?.address)
    }

    /// Refuses new operations on the peer. It leaves the address vector when the old ones are over.
    pub(crate) fn remove_peer(&mut self, to: Destination) -> Result<()> {
        let endpoint = &mut self.endpoints[to.endpoint.0];
        endpoint.lane_of(to.peer)?;
        if endpoint.is_connection() {
            return Err(Error::invalid("a connection's peer cannot be removed"));
        }
        let is_sending = endpoint.takes_transfers().is_ok();
        let lane = &mut endpoint.lanes[to.peer.lane];
        lane.serial = None;
        lane.users += 1;
        self.waiters.wake_all(&mut lane.waiting);
        if is_sending {
            self.flush(to.endpoint, to.peer.lane);
        }
        self.leave_lane(to.endpoint, to.peer.lane);
        self.lease.touch();
        Ok(())
    }

    /// An operation that named the lane is over.
    #[inline]
    pub(super) fn leave_lane(&mut self, id: EndpointId, lane: usize) {
        let state = &mut self.endpoints[id.0].lanes[lane];
        state.users -= 1;
        // Where it must stay, inserting the address again revives the lane.
        if state.users == 0 && state.serial.is_none() {
            self.release_peer(id, lane);
        }
    }

    #[cold]
    pub(super) fn forget_peer(&mut self, id: EndpointId, lane: usize) {
        let endpoint = &mut self.endpoints[id.0];
        let mut position = endpoint.lanes.remove(lane).address;
        let Some(peers) = &mut endpoint.peers else {
            return;
        };
        peers.lanes_by_position[position as usize] = None;
        if let Some(address) = peers.addresses_by_lane.remove(&lane) {
            peers.lanes_by_address.remove(&address);
        }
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
