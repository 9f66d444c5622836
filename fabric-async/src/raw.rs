//! Direct access to libfabric's own objects, for the calls that this library does not wrap.
//!
//! [`Domain::with_raw`](crate::Domain::with_raw) and [`Peer::with_raw`](crate::Peer::with_raw) pass the
//! objects to a closure, which runs while the domain's lock is held. [`sys`] has libfabric's functions, types
//! and constants.

pub use fabric_rt::{RawDomain, RawPeer};
pub use fabric_sys as sys;
