//! What `fabric-async` builds its types from. None of it is stable.
//!
//! The calls here are documented where that crate offers them.

use crate::api::Peer;
pub use crate::api::{
    CancelScope, EndpointHandle, EndpointSettings, PassiveEndpoint, Request, Restriction,
    candidates, default_domain,
};
pub use crate::base::fork::{is_forked_child, unblock};
use crate::provider::Provider;
pub use crate::provider::{Annotate, LocalAddress, LocalAddresses, Scope};
pub use crate::runtime::{before_exit, own_runtime, postpone_wakes};

/// The endpoint through which `peer` is reached.
#[inline]
pub fn endpoint_of(peer: &Peer) -> &EndpointHandle {
    peer.endpoint()
}

/// The same peer, through a [restricted](EndpointHandle::restricted) handle to its endpoint.
pub fn restricted(peer: &Peer, restriction: Restriction) -> (Peer, CancelScope) {
    let (endpoint, scope) = peer.endpoint().restricted(restriction);
    (peer.through(endpoint), scope)
}

/// Whether a dropped region is freed once no peer is using it, though the endpoints stay open.
pub fn releases_dropped_regions(domain: &crate::Domain) -> bool {
    domain.provider().quirks.region_close_lets_go
        || domain.shared().lock().core.workarounds.follows_keys()
}

/// Whether the provider is reached without libfabric.
pub fn is_built_in(provider: &Provider) -> bool {
    provider.quirks.built_in
}

/// Whether streams may use the provider without being asked to.
pub fn suits_streams(provider: &Provider) -> bool {
    provider.quirks.suits_streams
}

/// The size above which a receive depends on its sender's progress, if there is one.
pub fn eager_limit(provider: &Provider) -> Option<usize> {
    provider.quirks.eager_limit
}

/// Whether a peer that stops taking transfers holds up an endpoint's transfers to every other.
pub fn shares_transmit_queue(provider: &Provider) -> bool {
    provider.quirks.shares_transmit_queue
}

/// Whether a peer's reads are over once its next message has come, or the endpoint has closed.
pub fn serves_reads_in_order(provider: &Provider) -> bool {
    provider.quirks.serves_reads_in_order
}

/// Whether `address`, which is no IP address, has the form that the provider gives its endpoints.
pub fn could_have_named(provider: &Provider, address: &crate::Address) -> bool {
    provider.could_have_named(address)
}
