//! What `fabric-async` builds its types from. None of it is stable.
//!
//! The calls here are documented where that crate offers them.

mod listener;
mod port;
mod restriction;
pub(crate) mod route;
mod scope;

pub use self::listener::{PassivePort, Request};
pub(crate) use self::port::PortIdentity;
pub use self::port::{Port, PortSettings};
pub use self::restriction::Restriction;
pub use self::route::Route;
pub use self::scope::CancelScope;
pub use crate::discovery::{LocalAddress, LocalAddresses, Scope, is_in_subnet};
pub use crate::domain::{before_exit, candidates, default_domain};
pub use crate::error::Annotate;
pub use crate::executor::own_runtime;
pub use crate::fork::{is_forked_child, unblock};
pub use crate::immediate::{assign_own_immediate, glance_at};
pub use crate::reactor::{AtomicForm, AtomicKind};

/// Whether a dropped region is freed once no peer is using it, though the endpoints stay open.
pub fn releases_dropped_regions(domain: &crate::Domain) -> bool {
    domain.provider().quirks.region_close_lets_go || domain.shared().lock().tcp.complete().is_some()
}

/// The number of bytes that a transfer of `source` would move.
#[inline]
pub fn len_of(source: &impl crate::Source) -> usize {
    source.contents().len()
}

/// Whether a transfer of `source` would wait for a device, which can fail.
#[inline]
pub fn is_on_device(source: &impl crate::Source) -> bool {
    source.contents().place() == crate::memory::Place::Device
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
pub fn without_key(region: crate::device::DeviceRegion) -> crate::device::DeviceRegion {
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
