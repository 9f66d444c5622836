//! Byte streams and message channels for services, with the same interface as `tokio::net`.
//!
//! To move a Tokio service over, replace `TcpListener` with [`FabricListener`] and `TcpStream` with
//! [`FabricStream`]:
//!
//! ```
//! # #[tokio::main] async fn main() -> std::io::Result<()> {
//! use fabric_async::net::{FabricListener, FabricStream};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! let listener = FabricListener::bind("127.0.0.1:0").await?;
//! let mut client = FabricStream::connect(listener.local_addr()?).await?;
//! let (mut server, _address) = listener.accept().await?;
//!
//! client.write_all(b"hello").await?;
//! client.shutdown().await?;
//! let mut text = String::new();
//! server.read_to_string(&mut text).await?;
//! assert_eq!(text, "hello");
//! println!("that went over {}", server.transport());
//! # Ok(()) }
//! ```
//!
//! A [`Channel`] sends whole messages over a stream. A stream's [`Link`] lets you read and write the peer's
//! memory directly, which is called remote memory access (RMA). These types work on any executor.
//!
//! # Transports
//!
//! The client first connects over TCP to an ordinary `host:port` address. In a handshake on that connection,
//! the two sides choose the first [`Transport`] in this list that works between them:
//!
//! 1. Shared memory, if both processes are on one host.
//! 2. RDMA hardware, if both hosts have it.
//! 3. The `tcp` provider of libfabric.
//! 4. The TCP connection itself.
//!
//! The same binary therefore runs on a cluster and on a laptop without libfabric. To restrict the choice, use
//! [`FabricStreamBuilder`] and [`FabricListenerBuilder`], or set `FABRIC_ASYNC_TRANSPORT` to `socket`, `rdma`
//! or the name of a provider. Streams are not encrypted, but you can wrap one in TLS as you would a socket.
//!
//! # Errors
//!
//! Streams, listeners and channels return [`std::io::Error`], as Tokio does, and their documentation names
//! the variants of [`std::io::ErrorKind`]. The methods of [`Link`] return this crate's
//! [`Error`](crate::Error). The `?` operator converts in both directions.
//!
//! # Cargo features
//!
//! | Feature | What it adds |
//! |---|---|
//! | `hyper` | `FabricConnector`, which connects hyper's client |
//! | `tonic` | tonic's server accepts a [`FabricIncoming`], and its client accepts a `FabricConnector` |
//! | `axum` | `axum::serve` accepts a [`FabricListener`], and handlers can extract `ConnectInfo<Link>` |
//! | `metrics` | Streams report their activity to the `metrics` crate |

mod acceptor;
mod backlog;
mod channel;
mod connect;
#[cfg(feature = "hyper")]
mod connector;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod frameworks;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod half;
mod handshake;
mod link;
mod listener;
mod metrics;
mod proto;
mod ready;
mod stream;
mod transport;
mod tunnel;

pub use self::channel::{Channel, ChannelReceiver, ChannelSender};
pub use self::connect::FabricStreamBuilder;
#[cfg(feature = "hyper")]
pub use self::connector::FabricConnector;
pub use self::half::{OwnedReadHalf, OwnedWriteHalf};
pub use self::link::{Link, Transport};
pub use self::listener::{FabricIncoming, FabricListener, FabricListenerBuilder};
pub use self::stream::{FabricStream, ReuniteError};
