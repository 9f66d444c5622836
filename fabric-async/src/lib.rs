//! Async Rust over [libfabric](https://ofiwg.github.io/libfabric/). Messages, remote memory access and
//! atomics are futures, and the same program runs on RDMA hardware or on plain TCP.
//!
//! This program starts an echo server and sends it one message:
//!
//! ```
//! use fabric_async::{Connection, Listener};
//!
//! #[tokio::main]
//! async fn main() -> fabric_async::Result<()> {
//!     let listener = Listener::bind("127.0.0.1:0").await?;
//!     let address = listener.local_addr();
//!     tokio::spawn(async move {
//!         let (connection, _peer) = listener.accept().await?;
//!         while let Some(message) = connection.recv().await? {
//!             connection.send(message).await?;
//!         }
//!         fabric_async::Result::Ok(())
//!     });
//!
//!     let connection = Connection::connect(address).await?;
//!     connection.send("hello").await?;
//!     assert_eq!(connection.recv().await?.as_deref(), Some(&b"hello"[..]));
//!     connection.shutdown().await
//! }
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | move a Tokio service to the fabric | [`net`] |
//! | move KV caches or weights as pages, and cancel safely | [`transfer`] |
//! | run as one of several ranks, under `mpiexec` or another launcher | [`job`] |
//! | accept and make connections | [`Listener`], [`Connection`] |
//! | talk to many peers without connections | [`Endpoint`] |
//! | read, write and update a peer's memory | [`Peer`], [`Region`], [`RemoteAtomic`] |
//! | learn that a peer has written to your memory | [`Immediate`], [`Arrivals`], [`Counter`] |
//! | move memory that is on a GPU | [`device`] |
//! | choose a provider, or run tasks on a domain's thread | [`Domain`], [`providers`] |
//! | build a protocol of your own | [`Messages::dispatch`], [`Assist`], [`Endpoint::restricted`], [`process`] |
//! | see what the domains are doing | [`metrics()`], and the `tracing` crate |
//!
//! If you know libfabric, search this documentation for one of its names, such as `fi_send`, to find the
//! equivalent.
//!
//! # Terms
//!
//! - A *provider* is libfabric's driver for one kind of network, such as `verbs`, `efa` or `tcp`. This
//!   library adds the provider `local`, which uses shared memory between the processes of one host.
//! - A *domain* is a provider that has been opened on one network interface. The library opens domains on
//!   demand, so most programs never create one.
//! - A *region* is memory that has been registered with a domain, so that the network card and, if you allow
//!   it, peers can access it.
//! - *Immediate data* is a small integer that travels with a message or a write. It is how the target of a
//!   write learns that the data has arrived.
//!
//! # What holds everywhere
//!
//! Handles are `Clone`, `Send` and `Sync`. Futures are `Send` and work on any executor. You can drop a future
//! at any time, and each method says under *Cancel safety* what then happens to its operation.
//!
//! Outside [`net`], [`transfer`] and [`job`], each call is one libfabric operation, or several if it exceeds
//! one of the provider's limits. These calls add no header to a message, so the other side can be a C
//! program.
//!
//! # Features
//!
//! - `cuda` adds the module `cuda`, for the memory of NVIDIA GPUs. You do not need CUDA to build it.
//! - `metrics` reports the activity of the streams in [`net`] and the sessions in [`transfer`] to the
//!   `metrics` crate.
//! - `serde` makes [`Address`], [`RemoteRegion`], [`RemoteLease`](transfer::RemoteLease) and [`Metrics`]
//!   serialisable.
//! - `tonic`, `hyper` and `axum` let those frameworks run on the streams in [`net`].

#![deny(unsafe_code)]

mod background;
mod connection;
mod endpoint;
mod environment;
mod framing;
#[cfg(fuzzing)]
pub mod fuzzing;
mod host;
mod host_port;
pub mod job;
mod keep_alive;
mod listener;
pub mod net;
pub mod process;
pub mod raw;
mod setup;
pub mod transfer;

#[cfg(feature = "cuda")]
pub use fabric_rt::cuda;
pub use fabric_rt::device;
pub use fabric_rt::{
    Access, Address, Annotate, Arrivals, Assist, AtomicCall, AtomicOp, Batch, Buffer, CancelScope,
    Cancelled, Capabilities, CompareOp, CompletionLevel, Counter, CounterEvents, Dispatcher,
    Domain, DomainBuilder, Element, EndpointKind, Envelope, Error, ErrorKind, Filter,
    ForeignMemory, Immediate, JoinError, JoinHandle, Message, Messages, Metric, Metrics, Ordering,
    Peer, PeerId, Policy, PostedReceive, Provider, ReceiveBuffers, Received, Region, RegionMemory,
    Registrable, RemoteAtomic, RemoteRegion, Result, Revocation, Source, Target, TrafficClass,
    Transfer, TransferError, TransferResult, metrics, providers, spawn_local,
};

pub use crate::connection::{Connection, ConnectionBuilder};
pub use crate::endpoint::{Endpoint, EndpointBuilder};
pub use crate::host_port::HostPort;
pub use crate::listener::{Incoming, Listener, ListenerBuilder, Request};

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
