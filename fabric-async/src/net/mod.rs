//! Byte streams and message channels for services, shaped like `tokio::net`.
//!
//! The two sides meet at an ordinary `host:port` and agree on the best [`Transport`] that joins them:
//! shared memory on one host, RDMA hardware between hosts, else libfabric's tcp, and else the TCP connection
//! itself. So one binary runs on a cluster, and on a laptop without libfabric.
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
//! Errors are [`std::io::Error`]s, as in Tokio, and convert back to an [`Error`](crate::Error). The types
//! work on any executor.

mod acceptor;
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
mod proto;
mod stream;
mod transport;

pub use self::channel::{Channel, ChannelReceiver, ChannelSender};
pub use self::connect::FabricStreamBuilder;
#[cfg(feature = "hyper")]
pub use self::connector::FabricConnector;
pub use self::half::{OwnedReadHalf, OwnedWriteHalf};
pub use self::link::{Link, Transport};
pub use self::listener::{FabricIncoming, FabricListener, FabricListenerBuilder};
pub use self::stream::FabricStream;
