//! Memory that the peer may read, until it says that it has.
//!
//! A peer can also leave without returning a rendezvous buffer. The provider may then be in the midst of its
//! read, so each kind of provider has its own way to get the memory back.

#![allow(
    unsafe_code,
    reason = "it exposes memory that the library did not allocate"
)]

use bytes::Bytes;
use fabric_rt::internal::serves_reads_in_order;

use super::Pipe;
use crate::net::Link;
use crate::{Access, ForeignMemory, Region, RemoteRegion, Result};

/// If it is dropped, the domain quarantines the bytes until no peer can reach them.
#[derive(Debug)]
pub(crate) struct RendezvousBuffer {
    region: Region,
    reclaim: Reclaim,
}

/// How the memory comes back if the rendezvous buffer is never returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reclaim {
    /// The domain frees a dropped region as soon as that is safe.
    ByDomain,
    /// The provider serves a peer's read before that peer's next frame, and serves none on a closed endpoint.
    AfterPeer,
    /// No proof ever comes. The region holds a copy, whose pages a drop gives back at once.
    AtOnce,
}

impl RendezvousBuffer {
    pub(crate) async fn expose(link: Link, bytes: Bytes) -> Result<Self> {
        let reclaim = match link.peer()?.domain() {
            domain if domain.revocation() != crate::Revocation::AfterEndpoints => Reclaim::ByDomain,
            domain if serves_reads_in_order(domain.provider()) => Reclaim::AfterPeer,
            _ => Reclaim::AtOnce,
        };
        let region = if reclaim == Reclaim::AtOnce {
            let region = link.register(bytes.len(), Access::READ).await?;
            region.copy_from(0, &bytes)?;
            region
        } else {
            // SAFETY: `Bytes` are initialised and immutable, and stay in place while any handle lives.
            let memory = unsafe { ForeignMemory::read_only(bytes.as_ptr(), bytes.len(), bytes) };
            link.register(memory, Access::READ).await?
        };
        Ok(Self { region, reclaim })
    }

    pub(crate) fn remote(&self) -> RemoteRegion {
        self.region.remote()
    }

    pub(super) fn len(&self) -> usize {
        self.region.len()
    }

    /// Frees a rendezvous buffer that the peer has returned, was never told of, or is proved not to read any
    /// more.
    pub(super) fn release(self) {
        // Where the domain has a proof of its own, even a peer that lies can do no harm.
        if self.reclaim != Reclaim::ByDomain {
            // SAFETY: no other peer was given the key, and this one is not reading (rule 2).
            unsafe { self.region.release() };
        }
    }
}

impl Pipe {
    /// Gets back the rendezvous buffers of a stream that is over. Frames must go on coming in meanwhile.
    pub(crate) async fn reclaim_rendezvous(&self, endpoint_closed: impl Future<Output = ()>) {
        let mut rendezvous_buffers = std::mem::take(&mut self.lock().rendezvous_buffers);
        rendezvous_buffers.retain(|rendezvous| rendezvous.reclaim == Reclaim::AfterPeer);
        if rendezvous_buffers.is_empty() {
            return;
        }
        rendezvous_buffers
            .iter()
            .for_each(|rendezvous| rendezvous.region.revoke());
        // A time-out proves nothing, since a frozen peer goes on with its read when it wakes. But the
        // endpoint serves only that process, so it closes once no stream to it is left.
        tokio::select! {
            biased;
            () = self.until(|state| state.machine.has_peer_stopped_reading().then_some(())) => {}
            () = endpoint_closed => {}
        }
        rendezvous_buffers
            .into_iter()
            .for_each(RendezvousBuffer::release);
    }
}
