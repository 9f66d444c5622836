//! The connections of providers that have them: one for each stream.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;

use super::choice::{Candidate, Site};
use super::shared_endpoint::{FRAME_SIZE, lock};
use crate::background::{self, Task};
use crate::net::proto::Header;
use crate::{Connection, Error, ErrorKind, Listener, Provider, Receives, Result};

/// The longest that a connection allows. The stream's own keep-alive judges the peer.
const KEEP_ALIVE: Duration = Duration::from_secs(24 * 3600);

/// A passive endpoint that lets in only those who bring a token from the handshake.
pub(super) struct PassiveEndpoint {
    pub(super) address: SocketAddr,
    expected: Arc<Expected>,
    _acceptor: Task<()>,
}

type Expected = Mutex<HashMap<u64, oneshot::Sender<Connection>>>;

/// A client that the passive endpoint will let in, for as long as this lives.
pub(super) struct Invitation {
    expected: Arc<Expected>,
    token: u64,
    connection: oneshot::Receiver<Connection>,
}

impl PassiveEndpoint {
    pub(super) async fn open(candidate: &Candidate, site: &Site) -> Result<Self> {
        let builder = match &site.domain {
            Some(domain) => Listener::builder().domain(domain),
            None => Listener::builder().provider(&site.provider),
        };
        let listener = builder
            .receives(receives(&candidate.provider))
            .keep_alive(KEEP_ALIVE)
            .bind(site.address)
            .await?;
        let expected = Arc::default();
        Ok(Self {
            address: listener.local_addr(),
            _acceptor: background::spawn(let_in(listener, Arc::clone(&expected)))?,
            expected,
        })
    }

    pub(super) fn invite(&self, token: u64) -> Invitation {
        let (sender, connection) = oneshot::channel();
        lock(&self.expected).insert(token, sender);
        let expected = Arc::clone(&self.expected);
        Invitation {
            expected,
            token,
            connection,
        }
    }
}

async fn let_in(listener: Listener, expected: Arc<Expected>) {
    while let Ok(request) = listener.request().await {
        let waiting = Header::token_of(request.handshake_data())
            .and_then(|token| lock(&expected).remove(&token));
        match waiting.map(|waiting| (waiting, request.accept())) {
            Some((waiting, Ok(connection))) => drop(waiting.send(connection)),
            Some((_, Err(error))) => {
                tracing::warn!(%error, "a stream's connection was not accepted")
            }
            None => tracing::debug!("rejected a connection that no handshake had announced"),
        }
    }
}

impl Invitation {
    pub(super) async fn arrival(&mut self) -> Result<Connection> {
        let refused = |_| {
            Error::new(
                ErrorKind::ConnectionRefused,
                "the connection was not accepted",
            )
        };
        (&mut self.connection).await.map_err(refused)
    }
}

impl Drop for Invitation {
    fn drop(&mut self) {
        lock(&self.expected).remove(&self.token);
    }
}

/// The client's way through a passive endpoint.
pub(super) async fn enter(
    candidate: &Candidate,
    address: SocketAddr,
    token: u64,
) -> Result<Connection> {
    let builder = match &candidate.domain {
        Some(domain) => Connection::builder().domain(domain),
        None => Connection::builder().provider(candidate.provider.name()),
    };
    let builder = builder
        .receives(receives(&candidate.provider))
        .keep_alive(KEEP_ALIVE)
        .handshake_data(token.to_le_bytes());
    builder.connect(address).await
}

/// Under 200 KiB for each stream. Hardware needs a receive for each frame in flight, whereas in
/// software the kernel's buffers stand behind them.
pub(super) fn receives(provider: &Provider) -> Receives {
    match provider.is_hardware() {
        true => Receives::pooled(16 << 10, 12),
        false => Receives::pooled(FRAME_SIZE, 2),
    }
}
