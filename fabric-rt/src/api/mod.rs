//! The handles and futures that users hold. Each owns its buffers, and takes the domain's lock to act.

mod assist;
mod atomic;
mod batch;
mod counter;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod device;
mod dispatch;
mod domain;
mod endpoint;
mod immediate;
mod listener;
pub(crate) mod memory;
mod peer;
mod receive;
mod restriction;
mod scope;
#[cfg(feature = "serde")]
mod serde;
#[cfg(all(test, not(fabric_loom)))]
mod tests;
pub(crate) mod transfer;

pub use assist::Assist;
pub use atomic::{AtomicCall, AtomicOp, CompareOp, Element, RemoteAtomic};
pub use batch::Batch;
pub use counter::{Counter, CounterEvents};
pub use dispatch::Dispatcher;
pub use domain::{
    Domain, DomainBuilder, RawDomain, built_in_domain, candidates, check_domain_variables,
    default_domain, metrics,
};
pub(crate) use endpoint::EndpointIdentity;
pub use endpoint::{EndpointHandle, EndpointSettings};
pub use immediate::{Arrivals, Immediate};
pub use listener::{PassiveEndpoint, Request};
pub use peer::{Peer, RawPeer};
pub use receive::{Cancelled, Messages, PostedReceive, Received};
pub use restriction::Restriction;
pub use scope::CancelScope;
