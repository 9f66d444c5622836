//! The way out to libfabric's own objects, for what this library does not wrap.
//!
//! [`Domain::with_raw`](crate::Domain::with_raw) and [`Peer::with_raw`](crate::Peer::with_raw) lend them under the domain's
//! lock, and [`sys`] has the calls.

pub use fabric_rt::{RawDomain, RawPeer};
pub use fabric_sys as sys;
