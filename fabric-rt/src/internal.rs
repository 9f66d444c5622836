//! What `fabric-async` builds its types from. None of it is stable.
//!
//! The calls here are documented where that crate offers them.

pub use fabric_local::Relay;

use crate::api::{Assist, CancelScope, Domain, Peer};
pub use crate::api::{
    EndpointHandle, EndpointSettings, PassiveEndpoint, Request, Restriction, built_in_domain,
    candidates, check_domain_variables, default_domain,
};
pub use crate::base::environment::{parse_duration, variable};
use crate::base::error::Error;
pub use crate::base::fork::unblock;
use crate::provider::Provider;
pub use crate::provider::{LocalAddress, LocalAddresses, Scope, numa_nodes};
pub use crate::reactor::Arrived;
pub use crate::runtime::{
    Supervision, default_parallelism, is_readable, may_have_io_driver, own_runtime, register,
};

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

/// The same peer, with reads and writes that are paced, and that its other handles' transfers may pass.
pub fn for_bulk(peer: &Peer) -> Peer {
    peer.clone().for_bulk()
}

/// Like [`Domain::assist`], and the waiter's Tokio runtime may come to watch the domain's descriptors.
pub fn assist_with_watcher(domain: &Domain) -> Assist {
    Assist::new(domain, true)
}

/// Takes the domain's descriptors from any watcher, for a caller that must not wait for that one's runtime.
#[inline]
pub fn dismiss_watcher(domain: &Domain) {
    (domain.shared().lock().core.waiters.activity).dismiss_watcher();
}

/// Has the domain's thread make progress from now on, for a waiter that does not spin.
pub fn leave_to_thread(domain: &Domain) {
    domain.shared().leave_to_thread();
}

/// Sends `parts` as one message with no copy of ours, if the built-in provider has room for it now.
#[inline]
pub fn send_direct(peer: &Peer, parts: [&[u8]; 2]) -> bool {
    let shared = peer.shared();
    shared.provider.quirks.built_in && shared.lock().send_direct(peer.destination(), parts)
}

/// Offers `accept` the next message of the peer's endpoint while that is still in the built-in provider's ring.
/// It runs under the domain's lock. With `may_spin`, this waits a few microseconds for a message.
#[inline]
pub fn take_direct<T>(
    peer: &Peer,
    may_spin: bool,
    accept: impl FnMut(Arrived<'_>) -> Option<T>,
) -> Option<T> {
    (peer.shared()).take_direct(peer.endpoint().id(), may_spin, accept)
}

/// Whether the domain has not been shut down.
pub fn is_running(domain: &Domain) -> bool {
    !domain.shared().tasks.is_stopping()
}

/// Closes a peer's connection without delivering what is left, so that the provider lets go of all its memory.
pub fn abort_connection(peer: &Peer, error: Error) {
    peer.shared().lock().abort(peer.endpoint().id(), error);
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
