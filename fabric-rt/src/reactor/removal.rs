//! Takes removed peers out of the address vector, so that an endpoint can outlive any number of them.
//!
//! On most providers, a link and the messages that wait for a receive go on naming their peer's position,
//! which the next peer would get. So a removed peer keeps its entry until there is neither. Each insertion
//! looks at a few of those, which bounds their number with no timer.

use fabric_sys as sys;

use super::contexts::Purpose;
use super::endpoint::Status;
use super::post::{Answer, Wire};
use super::{EndpointId, Reactor};
use crate::discovery::Capabilities;
use crate::memory::Span;
use crate::message::Filter;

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
        let knows_links = endpoint.rxm.is_some() || self.provider.quirks.names_port_in_request;
        // A post that fails outright can leave the provider a record of the peer that has no link.
        if let Some(peers) = &mut endpoint.peers
            && knows_links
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
            match endpoint.rxm.as_ref().map(|links| links.name(state.source)) {
                Some(false) => self.forget_peer(id, lane),
                None if !self.may_have_link(id, lane) => self.peek_for_removed(id, lane),
                _ => self.release_peer(id, lane),
            }
        }
    }

    /// `requests` is what the count of those was when the peek was posted.
    #[cold]
    pub(super) fn removal_peek_completed(
        &mut self,
        (id, lane): (EndpointId, usize),
        requests: u64,
        code: i32,
    ) {
        let state = &mut self.endpoints[id.0].lanes[lane];
        state.users -= 1;
        if state.users > 0 || state.serial.is_some() {
            return;
        }
        // A link that has come since may have brought more.
        let is_unchanged = (self.tcp.complete()).is_some_and(|all| all.requests() == requests);
        match code == libc::ENOMSG && is_unchanged && !state.has_failed_post {
            true => self.forget_peer(id, lane),
            false => self.release_peer(id, lane),
        }
    }

    fn may_have_link(&self, id: EndpointId, lane: usize) -> bool {
        let peer = self.endpoints[id.0].socket_addr_of(lane);
        (self.tcp.complete().zip(peer)).is_none_or(|(sockets, peer)| sockets.may_link_to(peer))
    }

    /// Only tagged messages outlast their link. The answer also comes after every completion that names it.
    fn peek_for_removed(&mut self, id: EndpointId, lane: usize) {
        let endpoint = &mut self.endpoints[id.0];
        let (Ok(raw), Status::Open, Some(sockets)) =
            (endpoint.raw(), endpoint.status, self.tcp.get())
        else {
            return;
        };
        let (peer, requests) = (endpoint.lanes[lane].source, sockets.requests());
        let is_directed = (self.provider.capabilities()).contains(Capabilities::DIRECTED_RECV);
        let wire = Wire {
            endpoint: raw,
            peer: if is_directed {
                peer
            } else {
                sys::FI_ADDR_UNSPEC
            },
        };
        let any = Filter {
            ignore: u64::MAX,
            ..Filter::tag(0)
        };
        let context = self.contexts.take(id, Purpose::Removal { lane, requests });
        // SAFETY: the lock; a peek has no memory, and we keep the context (rule 1).
        let answer = self.queues.guarding(endpoint.queue, || unsafe {
            wire.receive(
                &self.provider,
                Span::EMPTY,
                &any,
                sys::FI_PEEK,
                context.as_ptr(),
            )
        });
        if matches!(answer, Ok(Answer::Accepted)) {
            endpoint.posted += 1;
            endpoint.lanes[lane].users += 1;
            self.lease.touch();
        } else {
            self.contexts.give_back(context);
            self.release_peer(id, lane);
        }
    }
}
