//! Takes removed peers out of the address vector, so that an endpoint can outlive any number of them.
//!
//! On most providers, a link and the messages that wait for a receive go on naming their peer's position,
//! which the next peer would get. So a removed peer keeps its entry until rxm has neither. Each insertion
//! looks at a few of those, which bounds their number with no timer.
//!
//! libfabric 2's own tcp endpoints never free their record of a peer that has connected to them, and it names
//! the position for good. There the entry stays, and serves again if the same address is inserted.

use super::{EndpointId, Reactor};

/// More than one, so that removed peers go faster than new ones come.
const LOOKS_PER_INSERTION: usize = 4;

impl Reactor {
    /// The lane's peer has been removed, and its last operation is over.
    #[cold]
    pub(super) fn release_peer(&mut self, id: EndpointId, lane: usize) {
        if self.provider.quirks.removes_addresses {
            return self.forget_peer(id, lane);
        }
        let endpoint = &mut self.endpoints[id.0];
        let state = &mut endpoint.lanes[lane];
        // A post that fails outright can leave the provider a record of the peer that has no link.
        if let Some(peers) = &mut endpoint.peers
            && endpoint.rxm.is_some()
            && !state.has_failed_post
            && !std::mem::replace(&mut state.is_listed_as_removed, true)
        {
            peers.removed.push_back(lane);
        }
    }

    pub(super) fn forget_removed_peers(&mut self, id: EndpointId) {
        let waiting = (self.endpoints[id.0].peers.as_ref()).map_or(0, |peers| peers.removed.len());
        for _ in 0..waiting.min(LOOKS_PER_INSERTION) {
            let endpoint = &mut self.endpoints[id.0];
            let Some(lane) = (endpoint.peers.as_mut()).and_then(|peers| peers.removed.pop_front())
            else {
                return;
            };
            let state = &mut endpoint.lanes[lane];
            state.is_listed_as_removed = false;
            // It has been inserted again since.
            if state.serial.is_some() || state.users > 0 || state.has_failed_post {
                continue;
            }
            match (endpoint.rxm.as_ref()).is_none_or(|links| links.name(state.source)) {
                true => self.release_peer(id, lane),
                false => self.forget_peer(id, lane),
            }
        }
    }
}
