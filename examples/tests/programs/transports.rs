//! What the tests of services have in common.

use std::time::Duration;

use bytes::Bytes;
use fabric_async::net::{FabricStream, FabricStreamBuilder};

/// What can carry a stream on any machine.
pub(crate) const TRANSPORTS: [&str; 4] = ["local", "shm", "tcp", "socket"];

/// In the emulated guest, a provider can take longer to connect than the defaults allow.
pub(crate) const PATIENT: &str = "--handshake-timeout 120";

/// The examples' flags that lead to `transport`. verbs is not named, and has to be chosen.
pub(crate) fn flag(transport: &str) -> String {
    match transport {
        "socket" => "--without-libfabric".into(),
        "plain" => "--plain".into(),
        "verbs" => format!("--without shm {PATIENT}"),
        provider => format!("--provider {provider}"),
    }
}

pub(crate) fn builder(transport: &str) -> FabricStreamBuilder {
    match transport {
        "socket" => FabricStream::builder().without_libfabric(),
        provider => FabricStream::builder()
            .provider(provider)
            .handshake_timeout(Duration::from_secs(120))
            .fallback_timeout(Duration::from_secs(60)),
    }
}

/// Its period is prime, so a part that lands in the wrong place shows.
pub(crate) fn pattern(first: u8, len: usize) -> Bytes {
    let period = Vec::from_iter((0..=250).map(|byte: u8| byte.wrapping_add(first)));
    Bytes::from(period.repeat(len / period.len() + 1)).slice(..len)
}
