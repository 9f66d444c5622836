//! What `fabric-async` builds its types from. All of it is safe, and none of it is stable.
//!
//! The calls here are documented where that crate offers them.

mod listener;
mod port;
pub(crate) mod route;

pub use self::listener::{PassivePort, Request};
pub(crate) use self::port::PortIdentity;
pub use self::port::{Port, PortSettings};
pub use self::route::Route;
pub use crate::discovery::{LocalAddress, LocalAddresses, Scope, is_in_subnet};
pub use crate::domain::{candidates, default_domain};
pub use crate::error::Annotate;
pub use crate::executor::own_runtime;
pub use crate::immediate::{assign_own_immediate, glance_at};
pub use crate::reactor::{AtomicForm, AtomicKind};

/// The number of bytes that a transfer of `source` would move.
#[inline]
pub fn len_of(source: &impl crate::Source) -> usize {
    source.contents().len()
}

/// Keeps a staged write from being cut into chunks, each of which a counter would count.
#[inline]
pub fn unchunked<B: Send>(transfer: crate::Transfer<B>) -> crate::Transfer<B> {
    transfer.unchunked()
}

/// Like [`Transfer::immediate`](crate::Transfer::immediate), for the library's own values.
#[inline]
pub fn own_immediate<B: Send>(transfer: crate::Transfer<B>, value: u64) -> crate::Transfer<B> {
    transfer.own_immediate(value)
}
