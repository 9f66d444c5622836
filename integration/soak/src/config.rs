//! What the server and the clients agree on beforehand.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use fabric_async::{Capabilities, Domain, EndpointKind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Config {
    pub(crate) provider: String,
    pub(crate) source: IpAddr,
    pub(crate) kinds: Vec<Kind>,
    pub(crate) flows: u8,
    pub(crate) pause: Duration,
    pub(crate) stall: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    /// Messages on a connection
    Connection,
    /// Reads, writes and any atomics on a connection
    ConnectionMemory,
    /// Untagged messages between endpoints
    Endpoint,
    /// Tagged messages between endpoints
    Tags,
    /// Reads, writes and any atomics between endpoints
    EndpointMemory,
    /// Bytes on a stream
    Stream,
    /// Messages on a channel
    Channel,
}

/// One conversation between a client and the server.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Flow {
    /// Random. It is also the flow's tag, and seeds its choices.
    pub(crate) id: u64,
    pub(crate) client: u64,
    pub(crate) kind: Kind,
}

/// Where the server listens.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ServerAddrs {
    pub(crate) control: SocketAddr,
    pub(crate) connections: Option<SocketAddr>,
    pub(crate) streams: Option<SocketAddr>,
}

impl Config {
    pub(crate) fn has(&self, test: fn(Kind) -> bool) -> bool {
        self.kinds.iter().copied().any(test)
    }

    /// Runs one step, and fails if it stalls.
    pub(crate) async fn with_timeout<T>(
        &self,
        what: &str,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let stalled = |_| anyhow!("stalled: {what} took over {:?}", self.stall);
        (tokio::time::timeout(self.stall, step).await).map_err(stalled)?
    }
}

impl Kind {
    pub(crate) fn is_on_connection(self) -> bool {
        matches!(self, Self::Connection | Self::ConnectionMemory)
    }

    pub(crate) fn is_on_endpoint(self) -> bool {
        matches!(self, Self::Endpoint | Self::Tags | Self::EndpointMemory)
    }

    pub(crate) fn is_on_stream(self) -> bool {
        matches!(self, Self::Stream | Self::Channel)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            self.to_possible_value()
                .expect("no kind is skipped")
                .get_name(),
        )
    }
}

impl Flow {
    /// Short enough for a connection request on any provider.
    pub(crate) const ENCODED_LEN: usize = 17;

    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let ids = [self.id, self.client].map(u64::to_le_bytes);
        [ids.as_flattened(), &[self.kind as u8]].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[id, client], &[kind]) = bytes.as_chunks() else {
            return None;
        };
        Some(Self {
            id: u64::from_le_bytes(id),
            client: u64::from_le_bytes(client),
            kind: *Kind::value_variants().get(usize::from(kind))?,
        })
    }

    pub(crate) fn label(self) -> String {
        format!("{} flow {:016x}", self.kind, self.id)
    }
}

/// The kinds that the provider has, or `only` those.
pub(crate) fn kinds(provider: &str, only: &[Kind]) -> Result<Vec<Kind>> {
    let best = |kind| -> Result<Option<Capabilities>> {
        let builder = Domain::builder().provider(provider).endpoint_kind(kind);
        Ok(builder.providers()?.first().map(|best| best.capabilities()))
    };
    let (connected, reliable) = (
        best(EndpointKind::Connected)?,
        best(EndpointKind::Reliable)?,
    );
    ensure!(
        connected.or(reliable).is_some(),
        "no provider named {provider} has connections or reliable endpoints"
    );
    let has = |kind: &Kind| {
        let (offered, needed) = match kind {
            Kind::Connection => (connected, Capabilities::MSG),
            Kind::ConnectionMemory => (connected, Capabilities::RMA),
            Kind::Endpoint => (reliable, Capabilities::MSG),
            Kind::Tags => (reliable, Capabilities::TAGGED),
            Kind::EndpointMemory => (reliable, Capabilities::RMA),
            Kind::Stream | Kind::Channel => (connected.or(reliable), Capabilities::MSG),
        };
        offered.is_some_and(|offered| offered.contains(needed))
    };
    for kind in only {
        ensure!(has(kind), "{provider} has no {kind} flows");
    }
    let all = Kind::value_variants().iter().copied().filter(has);
    Ok((all.filter(|kind| only.is_empty() || only.contains(kind))).collect())
}
