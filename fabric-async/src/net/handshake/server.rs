//! The server's side of the handshake.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use super::attached::{Attached, SOCKET_FRAME_SIZE};
use super::choice::{self, Candidate, Ends, Site};
use super::passive_endpoint::{self, PassiveEndpoint};
use super::proxy::{self, PROXY_REASON};
use super::settings::Settings;
use super::shared_endpoint::{self, SharedEndpoint, lock};
use super::wire::{self, ClientView, MAGIC, Offer, PREAMBLE_LEN, Step};
use crate::background::within;
use crate::net::FabricStream;
use crate::net::metrics::{self, Fallback};
use crate::net::proto::Terms;
use crate::net::transport::plain::reset_on_close;
use crate::{Address, Error, ErrorKind, Result, host};

/// What all the handshakes of one listener share.
pub(in crate::net) struct Server {
    settings: Settings,
    /// The silence after which a client is taken to be plain, if such clients are served.
    plain_silence: Option<Duration>,
    /// Each is opened when a client first needs it, and kept for the next.
    passives: Mutex<Vec<(Site, Arc<PassiveEndpoint>)>>,
    endpoints: std::sync::Mutex<Vec<(Site, Arc<SharedEndpoint>)>>,
    turn: AtomicUsize,
}

/// A client that has finished its handshake, or needs none.
pub(in crate::net) enum Arrival {
    Fabric(Box<FabricStream>),
    /// With the bytes that showed it to be plain.
    Plain(TcpStream, Vec<u8>),
}

impl Arrival {
    /// As with TCP, a client that is closed while it waits to be accepted gets a reset.
    pub(in crate::net) fn set_waiting(&self, is_waiting: bool) {
        match self {
            Self::Fabric(stream) => stream.set_has_unread(is_waiting),
            Self::Plain(socket, _) => reset_on_close(socket, is_waiting),
        }
    }
}

enum Station {
    PassiveEndpoint(Arc<PassiveEndpoint>),
    SharedEndpoint(Arc<SharedEndpoint>),
}

struct Handshake<'a> {
    server: &'a Server,
    socket: TcpStream,
    ends: Ends,
}

impl Server {
    pub(in crate::net) fn new(settings: Settings, plain_silence: Option<Duration>) -> Self {
        Self {
            settings,
            plain_silence,
            passives: Mutex::default(),
            endpoints: std::sync::Mutex::default(),
            turn: AtomicUsize::new(0),
        }
    }

    /// Calls `on_hello` once the client has shown that it speaks the protocol. It must run in the
    /// background.
    pub(in crate::net) async fn handshake(
        &self,
        mut socket: TcpStream,
        on_hello: impl FnOnce(),
    ) -> Result<Arrival> {
        let mut opening = Vec::new();
        if let Some(silence) = self.plain_silence {
            let sniff = async {
                // Most plain clients' bytes stay in the socket, which must know whether any are unread.
                let mut first = [0];
                match socket.peek(&mut first).await? == 1 && first[0] == MAGIC[0] {
                    true => read_while_magic(&mut socket, &mut opening).await,
                    false => Ok(()),
                }
            };
            tokio::time::timeout(silence, sniff)
                .await
                .unwrap_or(Ok(()))?;
            if opening != MAGIC {
                return Ok(Arrival::Plain(socket, opening));
            }
        }
        socket.set_nodelay(true)?;
        let ends = Ends {
            local: socket.local_addr()?,
            peer: socket.peer_addr()?,
        };
        let mut handshake = Handshake {
            server: self,
            socket,
            ends,
        };
        let greeting = handshake.greet(opening);
        let Step::Hello {
            offers,
            socket,
            client,
        } = within(self.settings.handshake_limit, "a greeting", greeting).await?
        else {
            return Err(wire::out_of_order());
        };
        on_hello();
        Ok(Arrival::Fabric(Box::new(
            handshake.negotiate(&offers, socket, client).await?,
        )))
    }

    async fn station(&self, candidate: &Candidate, site: Site) -> Result<Station> {
        if !candidate.is_connected() {
            let shared = SharedEndpoint::at(&site).await?;
            if site.partner.is_some() {
                // No other client could use it, so it ends with its streams.
                return Ok(Station::SharedEndpoint(shared));
            }
            let mut endpoints = lock(&self.endpoints);
            let _replaced: Vec<_> = endpoints
                .extract_if(.., |(other, _)| *other == site)
                .collect();
            endpoints.push((site, Arc::clone(&shared)));
            drop(endpoints);
            return Ok(Station::SharedEndpoint(shared));
        }
        let mut passives = self.passives.lock().await;
        passives.retain(|(_, passive)| passive.is_running());
        if let Some((_, passive)) = passives.iter().find(|(other, _)| *other == site) {
            return Ok(Station::PassiveEndpoint(Arc::clone(passive)));
        }
        let passive = Arc::new(PassiveEndpoint::open(candidate, &site).await?);
        passives.push((site, Arc::clone(&passive)));
        Ok(Station::PassiveEndpoint(passive))
    }
}

/// Reads until the magic number is whole, or `opening` can no longer become it.
async fn read_while_magic(socket: &mut TcpStream, opening: &mut Vec<u8>) -> Result<()> {
    while opening.len() < MAGIC.len() && MAGIC.starts_with(opening) {
        let mut more = [0; MAGIC.len()];
        match socket.read(&mut more[opening.len()..]).await? {
            0 => break,
            count => opening.extend_from_slice(&more[opening.len()..][..count]),
        }
    }
    Ok(())
}

impl Handshake<'_> {
    async fn greet(&mut self, mut opening: Vec<u8>) -> Result<Step> {
        read_while_magic(&mut self.socket, &mut opening).await?;
        if opening.is_empty() {
            return Err(Error::new(
                ErrorKind::ConnectionLost,
                "the client left without a word",
            ));
        }
        if opening != MAGIC {
            wire::check_preamble(&opening)?;
        }
        opening.resize(PREAMBLE_LEN, 0);
        wire::read_exact(&mut self.socket, &mut opening[MAGIC.len()..]).await?;
        // Whatever its version, so that the client can say what is wrong.
        self.socket.write_all(&wire::preamble()).await?;
        match wire::check_preamble(&opening) {
            Ok(()) => wire::receive(&mut self.socket).await,
            Err(error) => {
                // Closing with its greeting unread would reset the connection, and could lose ours.
                self.socket.shutdown().await?;
                let mut rest = (&mut self.socket).take(u16::MAX.into());
                let _ = tokio::io::copy(&mut rest, &mut tokio::io::sink()).await;
                Err(error)
            }
        }
    }

    async fn negotiate(
        mut self,
        offers: &[Offer],
        mut socket_terms: Option<Terms>,
        client: Option<ClientView>,
    ) -> Result<FabricStream> {
        let (server, peer) = (self.server, self.ends.peer);
        let (choice, mut reasons, mut fallback) = (&server.settings.choice, Vec::new(), None);
        // Nothing can be told of a client from release 0.1, which keeps the transports that it had.
        let is_proxied = client.as_ref().is_some_and(|client| {
            !(proxy::begins_at(self.ends, client.address)
                || client.bypasses_proxies && server.settings.bypasses_proxies)
        });
        let reserve = client.and_then(|client| client.reserve);
        if is_proxied || choice.allows_only_socket() {
            socket_terms = socket_terms.or(reserve);
        }
        let offers_only_built_in = offers.iter().all(|offer| offer.provider == host::PROVIDER);
        let candidates = match choice.built_in().await {
            _ if is_proxied || offers.is_empty() => Vec::new(),
            Some(built_in) if offers_only_built_in => vec![built_in],
            _ => choice.candidates().await?,
        };
        let (ends, allows_socket) = (self.ends.canonical(), socket_terms.is_some());
        for (position, offer) in (0..).zip(offers) {
            let provider = &offer.provider;
            let counterpart = match is_proxied {
                true => Err(PROXY_REASON.to_owned()),
                false => choice::counterpart(&candidates, offer, ends, allows_socket),
            };
            let reason = match counterpart {
                Ok(candidate) => match self.attempt(position, offer, candidate).await? {
                    Ok(attached) => {
                        fallback.into_iter().for_each(metrics::count_fallback);
                        return attached.open(self.ends, Some(self.socket), &server.settings);
                    }
                    Err(error) => {
                        tracing::warn!(provider, %peer, %error, "a provider does not connect");
                        fallback.get_or_insert(Fallback::Unreachable);
                        error.to_string()
                    }
                },
                Err(reason) => {
                    tracing::debug!(provider, %peer, reason, "passed over a provider");
                    fallback.get_or_insert(if is_proxied {
                        Fallback::Proxy
                    } else {
                        Fallback::Declined
                    });
                    reason
                }
            };
            reasons.push(format!("{provider} ({}): {reason}", offer.kind));
        }
        if let Some(theirs) = socket_terms.filter(|_| server.settings.choice.allows_socket()) {
            let own = server.settings.terms(SOCKET_FRAME_SIZE)?;
            wire::send(&mut self.socket, &Step::Stay(own)).await?;
            fallback.into_iter().for_each(metrics::count_fallback);
            return Attached::to_socket(self.socket, &own, &theirs)?.open(
                self.ends,
                None,
                &server.settings,
            );
        }
        let who = if socket_terms.is_some() {
            "server"
        } else {
            "client"
        };
        reasons.push(format!("the socket itself: the {who} does not allow it"));
        let cause = format!("nothing connects the two sides; {}", reasons.join("; "));
        wire::send(&mut self.socket, &Step::Refuse(cause.clone())).await?;
        // Such a client usually comes back with more offers, so this is not worth a warning.
        let kind = match offers_only_built_in && !offers.is_empty() {
            true => ErrorKind::ConnectionLost,
            false => ErrorKind::ConnectionRefused,
        };
        Err(Error::new(kind, cause))
    }

    /// The outer error ends the handshake, and the inner one only this attempt.
    async fn attempt(
        &mut self,
        position: u8,
        offer: &Offer,
        candidate: &Candidate,
    ) -> Result<Result<Attached>> {
        let ends = self.ends.canonical();
        let settings = &self.server.settings;
        let site = (settings.choice).site(candidate, ends, offer.process, &self.server.turn);
        let station = match self.server.station(candidate, site).await {
            Ok(station) => station,
            Err(error) => return Ok(Err(error)),
        };
        let (address, frame_size): (Address, _) = match &station {
            Station::PassiveEndpoint(passive) => (
                settings
                    .advertised
                    .map_or(passive.address, |ip| (ip, passive.address.port()).into())
                    .into(),
                passive_endpoint::receives(&candidate.provider).message_size(),
            ),
            Station::SharedEndpoint(shared) => (
                shared.endpoint.address().clone(),
                Some(shared_endpoint::frame_size(&candidate.provider)),
            ),
        };
        let own = self.server.settings.terms(frame_size.unwrap_or(0))?;
        wire::send(
            &mut self.socket,
            &Step::Propose {
                offer: position,
                address,
                terms: own,
                server: Some(ends.local),
            },
        )
        .await?;
        let (address, theirs) = match self.receive().await? {
            Step::Ready { address, terms } => (address, terms),
            Step::Decline(reason) => return Ok(Err(declined(reason))),
            _ => return Err(wire::out_of_order()),
        };

        let (attached, verdict) = match (station, address) {
            (Station::SharedEndpoint(shared), Some(address)) => {
                let attached = (candidate.check_peer(
                    &address,
                    ends,
                    candidate.is_placed || settings.bypasses_proxies,
                ))
                .and_then(|()| Attached::to_shared(&shared, &address, &own, &theirs));
                let answer = attached
                    .as_ref()
                    .map_or_else(|error| Step::Decline(error.to_string()), |_| Step::Go);
                wire::send(&mut self.socket, &answer).await?;
                (Some(attached), self.receive().await?)
            }
            (Station::PassiveEndpoint(passive), None) => {
                let mut invitation = passive.invite(own.token);
                wire::send(&mut self.socket, &Step::Go).await?;
                let mut verdict = std::pin::pin!(self.receive());
                tokio::select! {
                    biased;
                    connection = invitation.arrival() => {
                        let attach = |connection| Attached::to_connection(connection, None, &own, &theirs);
                        (Some(connection.map(attach)), verdict.await?)
                    }
                    verdict = &mut verdict => (None, verdict?),
                }
            }
            _ => return Err(wire::out_of_order()),
        };
        match (attached, verdict) {
            (Some(Ok(attached)), Step::Confirm) => Ok(Ok(attached)),
            (Some(Err(error)), Step::Decline(_)) => Ok(Err(error)),
            (_, Step::Decline(reason)) => Ok(Err(declined(reason))),
            _ => Err(wire::out_of_order()),
        }
    }

    async fn receive(&mut self) -> Result<Step> {
        let limit = self.server.settings.handshake_limit;
        within(
            limit,
            "the client's answer",
            wire::receive(&mut self.socket),
        )
        .await
    }
}

fn declined(reason: String) -> Error {
    Error::new(
        ErrorKind::ConnectionRefused,
        format!("at the client, {reason}"),
    )
}
