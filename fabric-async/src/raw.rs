//! The way out to libfabric's own objects, for what this library does not wrap.
//!
//! [`Domain::with_raw`](crate::Domain::with_raw) and [`Peer::with_raw`] lend them under the domain's
//! lock, and [`sys`] has the calls.

#![allow(unsafe_code)]

pub use fabric_rt::{RawDomain, RawPeer};
pub use fabric_sys as sys;

use crate::{Peer, Result};

impl Peer {
    /// Lends the local endpoint and this peer's address to `work`, under the domain's lock.
    ///
    /// The reactor ignores completions whose context is not its own. So inject, or use a counter to
    /// learn when an operation is over.
    ///
    /// # Errors
    ///
    /// Fails if the endpoint is closed, or the peer was removed.
    ///
    /// # Safety
    ///
    /// `work` must not close or rebind the endpoint, nor call or drop anything of this library. It must
    /// keep libfabric's rules for what it posts, and post nothing before a connection is established.
    pub unsafe fn with_raw<T>(&self, work: impl FnOnce(RawPeer) -> T) -> Result<T> {
        // SAFETY: passed on from the caller.
        unsafe { self.route().with_raw(work) }
    }
}
