//! How the two ends of a stream meet over TCP, and agree on what is to carry it.
//!
//! The client offers its providers, best first. For each that it has too, the server proposes an
//! address, both set up their ends, and the client confirms once a frame has gone there and back. If
//! either declines, the next is tried, and at last the socket itself.

mod attached;
mod choice;
mod client;
mod failed_paths;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod passive_endpoint;
mod proxy;
mod server;
pub(super) mod settings;
mod shared_endpoint;
mod wire;

pub(super) use self::attached::over_connection;
pub(super) use self::choice::Choice;
pub(super) use self::client::{connect, connect_over};
pub(super) use self::server::{Arrival, Server};
