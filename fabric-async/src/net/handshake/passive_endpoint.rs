//! The connections of providers that have them: one for each stream.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::oneshot;

use super::choice::{Candidate, Site};
use super::shared_endpoint::{FRAME_SIZE, lock};
use crate::background::{self, Task};
use crate::net::proto::Header;
use crate::setup::Place;
use crate::{Connection, Domain, Error, ErrorKind, Listener, Provider, ReceiveBuffers, Result};

/// The longest that a connection allows. The stream's own keep-alive judges the peer.
const KEEP_ALIVE: Duration = Duration::from_secs(24 * 3600);

/// A passive endpoint that lets in only those who bring a token from the handshake.
pub(super) struct PassiveEndpoint {
    pub(super) address: SocketAddr,
    domain: Domain,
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
        let builder = Listener::builder().place(site.place());
        let builder = builder
            .receive_buffers(receives(&candidate.provider))
            .keep_alive(KEEP_ALIVE);
        let listener = site.bind(|address| builder.bind(address)).await?;
        let expected = Arc::default();
        Ok(Self {
            address: listener.local_addr(),
            domain: listener.domain().clone(),
            _acceptor: background::spawn(let_in(listener, Arc::clone(&expected)))?,
            expected,
        })
    }

    /// Whether its domain has not been shut down.
    pub(super) fn is_running(&self) -> bool {
        fabric_rt::internal::is_running(&self.domain)
    }

    pub(super) fn invite(&self, token: u64) -> Invitation {
        fabric_rt::internal::leave_to_thread(&self.domain);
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

/// The client's way through a passive endpoint. Later streams at the site find the domain at once, for as long as
/// the second result is kept.
pub(super) async fn enter(
    candidate: &Candidate,
    site: &Site,
    address: SocketAddr,
    token: u64,
) -> Result<(Connection, Arc<Domain>)> {
    static DOMAINS: Mutex<Vec<(Site, Weak<Domain>)>> = Mutex::new(Vec::new());
    let is_same = |(other, _): &&(Site, _)| other == site;
    let known = lock(&DOMAINS)
        .iter()
        .find(is_same)
        .and_then(|(_, domain)| domain.upgrade());
    let known = known.filter(|domain| fabric_rt::internal::is_running(domain));
    let place = (known.as_deref().cloned()).map_or_else(|| site.place(), Place::Domain);
    let builder = (Connection::builder().place(place))
        .receive_buffers(receives(&candidate.provider))
        .keep_alive(KEEP_ALIVE)
        .handshake_data(token.to_le_bytes());
    let connection = builder.connect(address).await?;
    let domain = known.unwrap_or_else(|| {
        let (domain, mut all) = (Arc::new(connection.domain().clone()), lock(&DOMAINS));
        all.retain(|(other, domain)| other != site && domain.strong_count() > 0);
        all.extend(
            site.domain
                .is_none()
                .then(|| (site.clone(), Arc::downgrade(&domain))),
        );
        domain
    });
    Ok((connection, domain))
}

/// Under 200 KiB for each stream. Hardware needs a receive for each frame in flight, whereas in
/// software the kernel's buffers stand behind them.
pub(super) fn receives(provider: &Provider) -> ReceiveBuffers {
    match provider.is_hardware() {
        true => ReceiveBuffers::pooled(16 << 10, 12),
        false => ReceiveBuffers::pooled(FRAME_SIZE, 2),
    }
}
