//! The runtime under [`fabric-async`](https://docs.rs/fabric-async): domains, the reactor,
//! operations in flight, registered memory and the executor.
//!
//! Depend on `fabric-async`, which re-exports all that is shown here. The hidden module `internal`
//! exists for that crate alone and is not a stable interface.
//!
//! # Rules of memory and order
//!
//! Each `unsafe` that lends memory to a provider, or takes it back, cites one of these.
//!
//! 1. An operation owns its buffer, registration and context until its completion is read or the
//!    provider is known to have let go. Dropping or forgetting a future frees nothing early.
//! 2. Closing an endpoint or a region is not always such proof. Then the memory is quarantined, still
//!    mapped and writable, until the proof that the table of quirks names. At a stated bound new
//!    exposures fail; nothing is freed to make room.
//! 3. Dropping a future loses nothing that arrived. An endpoint either keeps its own pool of
//!    receives posted or takes the caller's buffers, never both.
//! 4. A transfer takes its place in the order at its first poll, before anything can return
//!    `Pending`. The reactor posts queued transfers, so an unpolled future blocks nobody.
//! 5. A completion for a closed endpoint or with an unknown context never reaches freed or reused
//!    state.
//! 6. Safe code never gets a plain slice of memory that a peer may write.
//! 7. Every queue is bounded here, injected sends included, and a full one makes the caller wait.
//! 8. A broken connection, a post that stays refused or a closed domain fails the futures it
//!    affects.
//! 9. Provider differences live in one table of quirks.
//!
//! Every other call into libfabric rests on one more, cited as *the lock*: an open object is reached
//! only through its owner in the reactor, under the domain's lock, and closed before its parent.

// Each of these imports only those before it.
mod base;

mod mem;

mod provider;

mod reactor;

mod runtime;

mod api;

#[doc(hidden)]
pub mod internal;

#[cfg(all(test, fabric_loom))]
mod models;

#[cfg(feature = "cuda")]
pub use api::cuda;
pub use api::memory::{
    Access, ForeignMemory, Region, RegionMemory, Registrable, RemoteRegion, Revocation, Source,
    Target,
};
pub use api::transfer::{CompletionLevel, Transfer};
pub use api::{
    Arrivals, Assist, AtomicCall, AtomicOp, Batch, CancelScope, Cancelled, CompareOp, Counter,
    CounterEvents, Dispatcher, Domain, DomainBuilder, Element, Immediate, Messages, Peer,
    PostedReceive, RawDomain, RawPeer, Received, RemoteAtomic, device, metrics,
};
pub use base::address::Address;
pub use base::error::{Error, ErrorKind, Result, TransferError, TransferResult};
pub use base::fork::is_forked_child;
pub use mem::{Buffer, Envelope, Filter, Message, PeerId};
pub use provider::{
    Annotate, Capabilities, EndpointKind, Ordering, Provider, TrafficClass, providers,
};
pub use reactor::{Metric, Metrics, ReceiveBuffers};
pub use runtime::{JoinError, JoinHandle, Policy, before_exit, postpone_wakes, spawn_local};
