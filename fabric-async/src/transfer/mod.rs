//! Transfers of memory pages between processes, such as the pages of a KV cache or of a model's weights.
//!
//! Each process keeps a [`Pool`] of equally sized pages, and allocates [`Pages`] from it. Two processes
//! connect in a [`Session`]. One process gives the other a [`Lease`], which is permission to write or read
//! some of its pages. The other process then transfers all of those pages with one call.
//!
//! A lease returns its pages only when no transfer can access them any more. This also holds after a
//! cancellation or a failure, so a late write can never corrupt a page that has been reused.
//!
//! ```
//! # #[tokio::main] async fn main() -> fabric_async::Result<()> {
//! use fabric_async::transfer::{Pool, RemoteLease, Session, SessionListener};
//!
//! let listener = SessionListener::bind("127.0.0.1:0").await?;
//! let target = Session::connect(listener.local_addr()).await?;
//! let writer = listener.accept().await?;
//! let pool = Pool::new(4096, 1000).await?;
//!
//! // The target leases pages, and sends the lease in any message.
//! let lease = target.lease(pool.allocate(10).await?);
//! target.send(&lease.remote()?.to_bytes()).await?;
//!
//! // The writer fills pages of its own, and writes them to the lease.
//! let remote = RemoteLease::from_bytes(&writer.recv().await?.unwrap_or_default())?;
//! let mut pages = pool.allocate(remote.pages()).await?;
//! pages.page_mut(0, 3)?.fill(7);
//! writer.write(&pages, remote).await?;
//!
//! // Awaiting the lease returns the target's pages, with the new contents.
//! assert_eq!(lease.await?.page(0, 3)?, [7; 4096]);
//! # Ok(()) }
//! ```
//!
//! # Terms
//!
//! - A *layer* is one of the equal pieces that make up a page. A KV cache has one for each layer of the
//!   model. You can transfer and await each layer separately.
//! - A *rail* is one of the [streams](crate::net::FabricStream) of a session. Use one rail for each network
//!   card.
//! - A *chunk* is the part of a transfer that a rail sends at one time.
//! - Pages are *quarantined* while their transfer has been cancelled or has failed, but a chunk might still
//!   access them. The pool does not reuse them during that time.
//!
//! # Requirements
//!
//! A session runs as tasks on the Tokio runtime in which it was opened. That runtime must have I/O and time
//! enabled. Sessions are neither encrypted nor authenticated, and they trust the peer to run this library.
//!
//! With the `serde` feature, [`RemoteLease`] can be serialised. With the `metrics` feature, sessions report
//! their activity to the `metrics` crate.

mod connect;
mod control;
mod lease;
mod ledger;
mod listener;
mod metrics;
mod part;
mod pool;
mod rail;
mod remote_lease;
mod session;
mod shared;
mod watched;
mod window;
mod wire;
mod write;

pub use self::connect::SessionBuilder;
pub use self::lease::{Lease, Progress};
pub use self::listener::SessionListener;
pub use self::pool::{Pages, Pool, PoolBuilder};
pub use self::remote_lease::RemoteLease;
pub use self::session::{RailStatus, Session};
pub use self::write::PagedWrite;
use crate::{Error, ErrorKind};

fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

fn cancelled(cause: &str) -> Error {
    Error::new(ErrorKind::Cancelled, cause)
}

fn broke_protocol(cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidData,
        format!("the peer broke the protocol of paged transfers: {cause}"),
    )
}
