//! `local`, a libfabric provider for the processes of one user on one host.
//!
//! Depend on [`fabric-async`](https://docs.rs/fabric-async), which has it built in. This crate is not a
//! stable interface.
//!
//! An endpoint is an abstract Unix socket. Two endpoints that talk have a *link*: a connection to that
//! socket, and a `memfd` with a single-producer ring each way. The rings carry all data. The socket
//! carries the handshake and wake-ups, and its end is the peer's death.
//!
//! # Rules
//!
//! Each `unsafe` that touches memory of the application or of a peer cites one of these.
//!
//! 1. The application calls as libfabric's manual pages require. Its pointers are valid, it makes one call at
//!    a time within a domain, and it keeps a buffer valid until the operation has completed, or the endpoint
//!    or region is closed.
//! 2. Only its owner's process touches a buffer or a region, and only within a call to this provider. So
//!    nothing touches one once it has been given back.
//! 3. A peer may change shared memory at any time. No reference into it is made, except to atomics. Each
//!    header is read once and then checked, and payloads are only copied.
//! 4. Each table of operations is installed only in an object of the matching type, so the first argument of
//!    an entry is such an object, and open.

// Each of these imports only those before it.
mod error;

mod span;

mod shared;

mod ring;

mod wake;

mod name;

mod socket;

mod atomic;

mod record;

mod completion;

mod region;

mod matching;

mod link;

mod relay;

mod domain;

mod ffi;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(all(test, fabric_loom))]
mod models;
#[cfg(test)]
mod tests;

pub use domain::Found;
pub use ffi::{Direct, library, note_awake, parts_served, provider};
pub use link::MAX_EAGER;
pub use relay::Relay;

/// The name of the provider, and of its one fabric and domain.
pub const NAME: &str = "local";

/// Whether `address` has the form of this provider's, such as `fi_local://5e0c…`.
pub fn is_address(address: &str) -> bool {
    name::Name::from_address(address.as_bytes()).is_some()
}
