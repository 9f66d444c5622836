//! Async Rust over [libfabric](https://ofiwg.github.io/libfabric/): messages, remote memory and
//! atomics as futures, on RDMA hardware or on plain TCP.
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
//! | accept and make connections | [`Listener`], [`Connection`] |
//! | talk to many peers without connections | [`Endpoint`] |
//! | read, write and update a peer's memory | [`Peer`], [`Region`], [`RemoteAtomic`] |
//! | learn that a peer has written | [`Immediate`], [`Arrivals`], [`Counter`] |
//! | move memory that is on a GPU | [`device`] |
//! | run as one of several ranks, under `mpiexec` or another launcher | [`job`] |
//! | choose a provider, or run tasks beside the reactor | [`Domain`], [`providers`] |
//! | build a protocol of your own | [`Messages::dispatch`], [`Assist`], [`Endpoint::restricted`], [`process`] |
//! | see what the domains are doing | [`metrics`], and `tracing` |
//!
//! Handles are `Clone`, `Send` and `Sync`. Futures are `Send`, work on any executor, and can be
//! dropped at any time; each says what that means for it under *Cancel safety*.
//!
//! Outside [`net`] and [`job`], each call is one libfabric operation, or several where a limit forces
//! that, and adds no byte to a message. So the other side can be a C program.
//!
//! # Features
//!
//! - `cuda`: the module `cuda`, for the memory of NVIDIA GPUs. It needs no CUDA to build.
//! - `serde`: serialises [`Address`], [`RemoteRegion`] and [`Metrics`].
//! - `tonic`, `hyper`, `axum`: let those frameworks run on the streams of [`net`].

#![deny(unsafe_code)]

mod background;
mod connection;
mod endpoint;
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

#[cfg(feature = "cuda")]
pub use fabric_rt::cuda;
pub use fabric_rt::device;
#[doc(inline)]
pub use fabric_rt::internal::{Annotate, CancelScope};
pub use fabric_rt::{
    Access, Address, Arrivals, Assist, AtomicCall, AtomicOp, Batch, Buffer, Cancelled,
    Capabilities, CompareOp, CompletionLevel, Counter, CounterEvents, Dispatcher, Domain,
    DomainBuilder, Element, EndpointKind, Envelope, Error, ErrorKind, Filter, ForeignMemory,
    Immediate, JoinError, JoinHandle, Message, Messages, Metric, Metrics, Ordering, Peer, PeerId,
    Policy, Provider, Receive, Received, Receives, Region, RegionMemory, Registrable, RemoteAtomic,
    RemoteRegion, Result, Source, Target, TrafficClass, Transfer, TransferError, TransferResult,
    metrics, providers, spawn_local,
};

pub use crate::connection::{Connection, ConnectionBuilder};
pub use crate::endpoint::{Endpoint, EndpointBuilder};
pub use crate::host_port::HostPort;
pub use crate::listener::{Incoming, Listener, ListenerBuilder, Request};

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
