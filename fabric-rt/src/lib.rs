//! The runtime under [`fabric-async`](https://docs.rs/fabric-async): domains, the reactor,
//! operations in flight, registered memory and the executor.
//!
//! Depend on `fabric-async`, which re-exports all that is shown here. The hidden module `driver`
//! exists for that crate alone and is not a stable interface.
//!
//! # Rules of memory and order
//!
//! Each `unsafe` that lends memory to a provider, or takes it back, cites one of these.
//!
//! 1. An operation owns its buffer, registration and context until its completion is read or the
//!    provider is known to have let go. Dropping or forgetting a future frees nothing early.
//! 2. Closing an endpoint or a region is not always such proof. Then the memory is held back, still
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

mod address;
mod counter;
#[cfg(feature = "cuda")]
pub mod cuda;
mod descriptors;
pub mod device;
mod discovery;
mod dispatch;
mod domain;
mod drive;
#[doc(hidden)]
pub mod driver;
mod error;
mod executor;
mod fid;
mod foreign;
mod fork;
mod immediate;
mod interpose;
mod library;
mod memory;
mod message;
mod metrics;
#[cfg(all(test, fabric_loom))]
mod models;
#[cfg_attr(all(test, fabric_loom), path = "models/platform.rs")]
mod platform;
mod reactor;
mod receive;
#[cfg(feature = "serde")]
mod serde;
mod tcp;
mod transfer;

pub use address::Address;
pub use counter::{Counter, CounterEvents};
pub use discovery::{Capabilities, EndpointKind, Ordering, Provider, TrafficClass, providers};
pub use dispatch::Dispatcher;
pub use domain::{Domain, DomainBuilder, Policy, RawDomain};
pub use drive::Assist;
#[doc(inline)]
pub use driver::route::{Batch, RawPeer};
pub use error::{Error, ErrorKind, Result, TransferError, TransferResult};
pub use executor::{JoinError, JoinHandle, spawn_local};
pub use immediate::{Arrivals, Immediate};
pub use memory::{
    Access, Buffer, ForeignMemory, Region, RegionMemory, Registrable, RemoteRegion, Source, Target,
};
pub use message::{Envelope, Filter, Message, PeerId};
pub use metrics::{Metric, Metrics, metrics};
pub use reactor::Receives;
pub use receive::{Cancelled, Messages, Receive, Received};
pub use transfer::{CompletionLevel, Transfer};
