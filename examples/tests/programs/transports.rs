//! What the tests of services have in common.

use bytes::Bytes;
use fabric_async::net::{FabricStream, FabricStreamBuilder};

/// What can carry a stream on any machine.
pub(crate) const TRANSPORTS: [&str; 3] = ["shm", "tcp", "socket"];

/// The examples' flag that forces `transport`.
pub(crate) fn flag(transport: &str) -> String {
    match transport {
        "socket" => "--without-libfabric".into(),
        "plain" => "--plain".into(),
        provider => format!("--provider {provider}"),
    }
}

pub(crate) fn builder(transport: &str) -> FabricStreamBuilder {
    match transport {
        "socket" => FabricStream::builder().without_libfabric(),
        provider => FabricStream::builder().provider(provider),
    }
}

/// Its period is prime, so a part that lands in the wrong place shows.
pub(crate) fn pattern(first: u8, len: usize) -> Bytes {
    let period = Vec::from_iter((0..=250).map(|byte: u8| byte.wrapping_add(first)));
    Bytes::from(period.repeat(len / period.len() + 1)).slice(..len)
}
