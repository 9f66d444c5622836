//! The client's side of the handshake.

use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tracing::Instrument;

use super::attached::{Attached, SOCKET_FRAME_SIZE};
use super::choice::{self, Candidate, Ends, Site};
use super::failed_paths::{self, FAILED_PATHS};
use super::passive_endpoint;
use super::proxy::{self, PROXY_REASON};
use super::settings::Settings;
use super::shared_endpoint::{self, SharedEndpoint, lock};
use super::wire::{self, ClientView, PREAMBLE_LEN, Step};
use crate::background::within;
use crate::net::FabricStream;
use crate::net::metrics::{self, Fallback};
use crate::net::proto::Terms;
use crate::{Address, Error, ErrorKind, Result, host, host_port};

const FIRST_PROBE_PAUSE: Duration = Duration::from_millis(250);

/// Counts the streams of all clients that have taken a shared domain.
static TURN: AtomicUsize = AtomicUsize::new(0);

struct Client {
    socket: TcpStream,
    ends: Ends,
    settings: Settings,
}

/// It must run in the background.
pub(in crate::net) async fn connect(text: String, settings: Settings) -> Result<FabricStream> {
    let addresses = host_port::resolve(&text).await?;
    // A stream on one host should not pay for loading libfabric. If the server refuses the provider that is
    // built in, this connects again, since the protocol has only one round of offers.
    if addresses
        .iter()
        .any(|address| host::has_address(address.ip()))
        && let Some(built_in) = settings.choice.built_in().await
    {
        let client = Client::connect(&addresses, settings.clone()).await?;
        match client.offer(vec![built_in], true).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
            outcome => return outcome,
        }
    }
    let mut may_retry = settings.choice.allows_socket();
    loop {
        // Before connecting, because loading libfabric is slow and servers drop a silent client.
        let candidates = settings.choice.candidates().await?;
        let client = Client::connect(&addresses, settings.clone()).await?;
        may_retry &= lock(&FAILED_PATHS).has_any_to(client.ends.peer);
        match client.offer(candidates, false).await {
            // The second offer leaves nothing out.
            Err(error) if may_retry && error.kind() == ErrorKind::ConnectionRefused => {
                may_retry = false;
            }
            outcome => return outcome,
        }
    }
}

/// It must run in the background.
pub(in crate::net) async fn connect_over(
    socket: std::net::TcpStream,
    settings: Settings,
) -> Result<FabricStream> {
    socket.set_nonblocking(true)?;
    let candidates = settings.choice.candidates().await?;
    let client = Client::new(TcpStream::from_std(socket)?, settings)?;
    client.offer(candidates, false).await
}

impl Client {
    async fn connect(addresses: &[SocketAddr], settings: Settings) -> Result<Self> {
        let connecting = host_port::connect(addresses);
        Self::new(
            within(settings.handshake_limit, "a TCP connection", connecting).await?,
            settings,
        )
    }

    fn new(socket: TcpStream, settings: Settings) -> Result<Self> {
        socket.set_nodelay(true)?;
        let ends = Ends {
            local: socket.local_addr()?,
            peer: socket.peer_addr()?,
        };
        Ok(Self {
            socket,
            ends,
            settings,
        })
    }

    /// `has_more` says that the caller would come back with other candidates.
    async fn offer(self, candidates: Vec<Candidate>, has_more: bool) -> Result<FabricStream> {
        let mut candidates = choice::shortlist(candidates, self.ends.canonical());
        let has_skipped = self.settings.choice.allows_socket()
            && failed_paths::skip(&mut candidates, self.ends.peer);
        let span = tracing::debug_span!("handshake", peer = %self.ends.peer);
        let fallback = has_skipped.then_some(Fallback::Remembered);
        self.negotiate(&candidates, has_more, fallback)
            .instrument(span)
            .await
    }

    async fn negotiate(
        mut self,
        candidates: &[Candidate],
        has_more: bool,
        mut fallback: Option<Fallback>,
    ) -> Result<FabricStream> {
        let socket_terms = self.settings.terms(SOCKET_FRAME_SIZE)?;
        let (allows_socket, peer) = (self.settings.choice.allows_socket(), self.ends.peer);
        self.greet(Step::Hello {
            offers: candidates.iter().map(Candidate::offer).collect(),
            socket: (allows_socket && !has_more).then_some(socket_terms),
            client: Some(ClientView {
                address: self.ends.canonical().local,
                bypasses_proxies: self.settings.bypasses_proxies,
                reserve: has_more.then_some(socket_terms),
            }),
        })
        .await?;
        // Each offer is proposed once at most, so a server cannot keep us here.
        let (mut next_offer, mut failed) = (0, Vec::new());
        let (attached, socket, taken) = loop {
            match self.receive().await? {
                Step::Propose {
                    offer,
                    address,
                    terms,
                    server,
                } if usize::from(offer) >= next_offer => {
                    let candidate = candidates
                        .get(usize::from(offer))
                        .ok_or_else(wire::out_of_order)?;
                    next_offer = usize::from(offer) + 1;
                    let is_direct = |server| proxy::ends_at(self.ends.canonical(), server);
                    if !self.settings.bypasses_proxies && !server.is_none_or(is_direct) {
                        fallback.get_or_insert(Fallback::Proxy);
                        wire::send(&mut self.socket, &Step::Decline(PROXY_REASON.into())).await?;
                        continue;
                    }
                    match self
                        .attempt(candidate, (&address, server.is_some()), &terms)
                        .await?
                    {
                        Ok(attached) => {
                            wire::send(&mut self.socket, &Step::Confirm).await?;
                            lock(&FAILED_PATHS).remove(peer, candidate);
                            break (attached, Some(self.socket), usize::from(offer));
                        }
                        Err(error) => {
                            let (provider, path) = (
                                candidate.provider.name(),
                                failed_paths::path(peer, candidate),
                            );
                            let is_known = lock(&FAILED_PATHS).is_known(&path);
                            match is_known {
                                true => {
                                    tracing::debug!(provider, %peer, %error, "a provider still does not connect")
                                }
                                false => {
                                    tracing::warn!(provider, %peer, %error, "a provider does not connect")
                                }
                            }
                            // A lack of descriptors or memory says nothing of the path.
                            if error.kind() != ErrorKind::Exhausted
                                && !candidate.provider.is_host_local()
                            {
                                failed.push(path);
                            }
                            fallback.get_or_insert(Fallback::Unreachable);
                            wire::send(&mut self.socket, &Step::Decline(error.to_string())).await?;
                        }
                    }
                }
                Step::Stay(theirs) if allows_socket => {
                    break (
                        Attached::to_socket(self.socket, &socket_terms, &theirs)?,
                        None,
                        candidates.len(),
                    );
                }
                Step::Refuse(reason) => {
                    // The server may have been restarted to require a provider that was left out.
                    if let Some(Fallback::Remembered) = fallback {
                        lock(&FAILED_PATHS).remove_all_to(peer);
                    }
                    return Err(Error::new(ErrorKind::ConnectionRefused, reason));
                }
                _ => return Err(wire::out_of_order()),
            }
        };
        // Only now is it known that the server itself was there all along.
        (failed.into_iter()).for_each(|path| lock(&FAILED_PATHS).add(path, Instant::now()));
        let fallback = fallback.or((taken > 0).then_some(Fallback::Declined));
        fallback.into_iter().for_each(metrics::count_fallback);
        attached.open(self.ends, socket, &self.settings)
    }

    async fn greet(&mut self, hello: Step) -> Result<()> {
        self.socket
            .write_all(&[wire::preamble(), hello.encode()].concat())
            .await?;
        let mut preamble = [0; PREAMBLE_LEN];
        let reading = wire::read_exact(&mut self.socket, &mut preamble);
        within(
            self.settings.handshake_limit,
            "a FabricListener's greeting",
            reading,
        )
        .await?;
        wire::check_preamble(&preamble)
    }

    /// The outer error ends the handshake, and the inner one only this attempt.
    async fn attempt(
        &mut self,
        candidate: &Candidate,
        (address, may_differ): (&Address, bool),
        theirs: &Terms,
    ) -> Result<Result<Attached>> {
        let ends = self.ends.canonical();
        let site = self.settings.choice.site(candidate, ends, address, &TURN);
        let prepared = async {
            candidate.check_peer(address, ends, may_differ)?;
            self.prepare(candidate, &site, address, theirs).await
        };
        let (own, prepared) = match prepared.await {
            Ok(prepared) => prepared,
            Err(error) => return Ok(Err(error)),
        };
        let own_address = prepared.as_ref().map(|(address, _)| address.clone());
        wire::send(
            &mut self.socket,
            &Step::Ready {
                address: own_address,
                terms: own,
            },
        )
        .await?;
        match self.receive().await? {
            Step::Go => {}
            Step::Decline(reason) => {
                return Ok(Err(Error::new(ErrorKind::ConnectionRefused, reason)));
            }
            _ => return Err(wire::out_of_order()),
        }
        let round_trip = async {
            let attached = match (prepared, address.socket_addr()) {
                (Some((_, attached)), _) => attached,
                (None, Some(mut passive)) => {
                    // The socket's address knows the interface of a link-local peer.
                    if passive.ip() == self.ends.peer.ip() {
                        let port = passive.port();
                        passive = self.ends.peer;
                        passive.set_port(port);
                    }
                    let (connection, domain) =
                        passive_endpoint::enter(candidate, &site, passive, theirs.token).await?;
                    Attached::to_connection(connection, Some(domain), &own, theirs)
                }
                (None, None) => return Err(wire::out_of_order()),
            };
            // A shared link can break and take a probe along, as when a peer that was cut off comes back
            // and refuses what was left on its way.
            let mut pause = FIRST_PROBE_PAUSE;
            while !attached.is_proven() {
                match tokio::time::timeout(pause, attached.pipe.probe()).await {
                    Ok(answered) => {
                        answered?;
                        break;
                    }
                    Err(_) => pause = pause.saturating_mul(2),
                }
            }
            attached.note_proven();
            Ok(attached)
        };
        Ok(within(
            self.settings.attempt_limit,
            "an answer over the fabric",
            round_trip,
        )
        .await)
    }

    /// Our terms, and on a shared endpoint its address and our end of the stream.
    async fn prepare(
        &self,
        candidate: &Candidate,
        site: &Site,
        address: &Address,
        theirs: &Terms,
    ) -> Result<(Terms, Option<(Address, Attached)>)> {
        if candidate.is_connected() {
            let frame_size = passive_endpoint::receives(&candidate.provider).message_size();
            return Ok((self.settings.terms(frame_size.unwrap_or(0))?, None));
        }
        let (own, shared) = (
            self.settings
                .terms(shared_endpoint::frame_size(&candidate.provider))?,
            SharedEndpoint::at(site).await?,
        );
        let attached = Attached::to_shared(&shared, address, &own, theirs)?;
        Ok((own, Some((shared.endpoint.address().clone(), attached))))
    }

    async fn receive(&mut self) -> Result<Step> {
        within(
            self.settings.handshake_limit,
            "the server's answer",
            wire::receive(&mut self.socket),
        )
        .await
    }
}
