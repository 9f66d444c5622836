//! Memory that the peer may read, until it says that it has.

#![allow(
    unsafe_code,
    reason = "it exposes memory that the library did not allocate"
)]

use bytes::Bytes;

use crate::net::Link;
use crate::{Access, ForeignMemory, Region, RemoteRegion, Result};

/// If it is dropped rather than settled, the domain holds the bytes back until no peer can reach them.
#[derive(Debug)]
pub(crate) struct Loan(Region);

impl Loan {
    pub(crate) async fn expose(link: Link, bytes: Bytes) -> Result<Self> {
        // SAFETY: `Bytes` are initialised and immutable, and stay in place while any handle lives.
        let memory = unsafe { ForeignMemory::read_only(bytes.as_ptr(), bytes.len(), bytes) };
        link.register(memory, Access::READ).await.map(Self)
    }

    pub(crate) fn remote(&self) -> RemoteRegion {
        self.0.remote()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The peer has returned it.
    pub(super) fn settle(self) {
        // SAFETY: only this peer was given the key, and it has acknowledged that its read is complete
        // (rule 2).
        unsafe { self.0.release() };
    }
}
