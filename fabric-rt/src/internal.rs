//! What `fabric-async` builds its types from. None of it is stable.
//!
//! The calls here are documented where that crate offers them.

use crate::api::Peer;
pub use crate::api::{
    CancelScope, EndpointHandle, EndpointSettings, PassiveEndpoint, Request, Restriction,
    assign_own_immediate, candidates, default_domain, fast_poll,
};
pub use crate::base::fork::{is_forked_child, unblock};
use crate::provider::Provider;
pub use crate::provider::{Annotate, LocalAddress, LocalAddresses, Scope, is_in_subnet};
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

/// A transfer whose success, or the loss of the link, proves that the provider has finished the answers
/// that it owed this peer. It is `None` where the provider has no such thing.
pub fn flush(peer: &Peer) -> Option<crate::Transfer<Vec<u8>>> {
    peer.flush()
}

/// Like [`Peer::inject_write`], for the library's own immediate values.
///
/// # Safety
///
/// As for [`own_immediate`].
#[inline]
pub unsafe fn inject_own_write(
    peer: &Peer,
    bytes: &[u8],
    to: crate::RemoteRegion,
    immediate: u64,
) -> crate::Result<bool> {
    // SAFETY: passed on from the caller.
    unsafe { peer.inject_own_write(bytes, to, Some(immediate)) }
}

/// Whether a dropped region is freed once no peer is using it, though the endpoints stay open.
pub fn releases_dropped_regions(domain: &crate::Domain) -> bool {
    domain.provider().quirks.region_close_lets_go || domain.shared().lock().tcp.complete().is_some()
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

/// Whether no later transfer completes until a message that was not injected has met its receive.
pub fn unexpected_sends_block(provider: &Provider) -> bool {
    provider.quirks.unexpected_sends_block
}

/// Whether a peer's reads are over once its next message has come, or the endpoint has closed.
pub fn serves_reads_in_order(provider: &Provider) -> bool {
    provider.quirks.serves_reads_in_order
}

/// Whether `address`, which is no IP address, has the form that the provider gives its endpoints.
pub fn could_have_named(provider: &Provider, address: &crate::Address) -> bool {
    provider.could_have_named(address)
}

/// The number of bytes that a transfer of `source` would move.
#[inline]
pub fn len_of(source: &impl crate::Source) -> usize {
    source.contents().len()
}

/// Whether a transfer of `source` would wait for a device, which can fail.
#[inline]
pub fn is_on_device(source: &impl crate::Source) -> bool {
    source.contents().place() == crate::mem::Place::Device
}

/// Keeps a staged write from being cut into chunks, each of which a counter would count.
#[inline]
pub fn unchunked<B: Send>(transfer: crate::Transfer<B>) -> crate::Transfer<B> {
    transfer.unchunked()
}

/// Like [`Transfer::immediate`](crate::Transfer::immediate), for the library's own values.
///
/// # Safety
///
/// The peer lends memory as a slice once such a value arrives (rule 6). So it must have given `value` to
/// the caller, and the write must be one that its protocol allows now.
#[inline]
pub unsafe fn own_immediate<B: Send>(
    transfer: crate::Transfer<B>,
    value: u64,
) -> crate::Transfer<B> {
    transfer.own_immediate(value)
}

/// The same memory, as a handle that neither shows nor revokes its key.
pub fn without_key(region: crate::api::device::DeviceRegion) -> crate::api::device::DeviceRegion {
    region.without_key()
}

/// Polls a receive without reading any queue or yielding, so that a waker may do it.
pub fn poll_receive_passively(
    receive: &mut crate::Receive<Vec<u8>>,
    waker: &std::task::Waker,
) -> std::task::Poll<<crate::Receive<Vec<u8>> as Future>::Output> {
    receive.poll_passive(waker)
}

/// The same for a transfer.
pub fn poll_transfer_passively<B: Send>(
    transfer: &mut crate::Transfer<B>,
    waker: &std::task::Waker,
) -> std::task::Poll<crate::TransferResult<B>> {
    transfer.poll_passive(waker)
}
