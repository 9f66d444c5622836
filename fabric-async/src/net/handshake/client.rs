//! The client's side of the handshake.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tracing::Instrument;

use super::attached::{Attached, SOCKET_FRAME_SIZE};
use super::choice::{self, Candidate, Ends};
use super::passive_endpoint;
use super::settings::Settings;
use super::shared_endpoint::{self, SharedEndpoint};
use super::wire::{self, PREAMBLE_LEN, Step};
use crate::background::within;
use crate::net::FabricStream;
use crate::net::proto::Terms;
use crate::{Address, Error, ErrorKind, Result, host, host_port};

const FIRST_PROBE_PAUSE: Duration = Duration::from_millis(250);

struct Client {
    socket: TcpStream,
    ends: Ends,
    settings: Settings,
}

/// It must run in the background.
pub(in crate::net) async fn connect(text: String, settings: Settings) -> Result<FabricStream> {
    settings.check()?;
    let addresses = host_port::resolve(&text).await?;
    // A stream on one host should not pay for loading libfabric. If the server refuses the provider that is
    // built in, this connects again, since the protocol has only one round of offers.
    if addresses
        .iter()
        .any(|address| host::has_address(address.ip()))
        && let Some(built_in) = settings.choice.built_in().await
    {
        let client = Client::connect(&addresses, settings.clone()).await?;
        match client.offer(vec![built_in], false).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
            outcome => return outcome,
        }
    }
    // Before connecting, because loading libfabric is slow and servers drop a silent client.
    let candidates = settings.choice.candidates().await?;
    let allows_socket = settings.choice.allows_socket();
    let client = Client::connect(&addresses, settings).await?;
    client.offer(candidates, allows_socket).await
}

impl Client {
    async fn connect(addresses: &[SocketAddr], settings: Settings) -> Result<Self> {
        let connecting = host_port::connect(addresses);
        let socket = within(settings.handshake_limit, "a TCP connection", connecting).await?;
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

    async fn offer(self, candidates: Vec<Candidate>, allows_socket: bool) -> Result<FabricStream> {
        let candidates = choice::shortlist(candidates, self.ends.canonical());
        let span = tracing::debug_span!("handshake", peer = %self.ends.peer);
        self.negotiate(&candidates, allows_socket)
            .instrument(span)
            .await
    }

    async fn negotiate(
        mut self,
        candidates: &[Candidate],
        allows_socket: bool,
    ) -> Result<FabricStream> {
        let socket_terms = self.settings.terms(SOCKET_FRAME_SIZE)?;
        self.greet(Step::Hello {
            offers: candidates.iter().map(Candidate::offer).collect(),
            socket: allows_socket.then_some(socket_terms),
        })
        .await?;
        // Each offer is proposed once at most, so a server cannot keep us here.
        let mut next_offer = 0;
        loop {
            match self.receive().await? {
                Step::Propose {
                    offer,
                    address,
                    terms,
                } if usize::from(offer) >= next_offer => {
                    let candidate = candidates
                        .get(usize::from(offer))
                        .ok_or_else(wire::out_of_order)?;
                    next_offer = usize::from(offer) + 1;
                    match self.attempt(candidate, &address, &terms).await? {
                        Ok(attached) => {
                            wire::send(&mut self.socket, &Step::Confirm).await?;
                            return attached.open(self.ends, Some(self.socket), &self.settings);
                        }
                        Err(error) => {
                            let (provider, peer) = (candidate.provider.name(), self.ends.peer);
                            tracing::warn!(provider, %peer, %error, "a provider does not connect");
                            wire::send(&mut self.socket, &Step::Decline(error.to_string())).await?;
                        }
                    }
                }
                Step::Stay(theirs) if allows_socket => {
                    let attached = Attached::to_socket(self.socket, &socket_terms, &theirs);
                    return attached.open(self.ends, None, &self.settings);
                }
                Step::Refuse(reason) => {
                    return Err(Error::new(ErrorKind::ConnectionRefused, reason));
                }
                _ => return Err(wire::out_of_order()),
            }
        }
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
        address: &Address,
        theirs: &Terms,
    ) -> Result<Result<Attached>> {
        let (own, prepared) = match self.prepare(candidate, address, theirs).await {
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
                    let connection =
                        passive_endpoint::enter(candidate, passive, theirs.token).await?;
                    Attached::to_connection(connection, &own, theirs)
                }
                (None, None) => return Err(wire::out_of_order()),
            };
            // A shared link can break and take a probe along, as when a peer that was cut off comes back
            // and refuses what was left on its way.
            let mut pause = FIRST_PROBE_PAUSE;
            loop {
                match tokio::time::timeout(pause, attached.pipe.probe()).await {
                    Ok(answered) => return answered.map(|()| attached),
                    Err(_) => pause = pause.saturating_mul(2),
                }
            }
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
        address: &Address,
        theirs: &Terms,
    ) -> Result<(Terms, Option<(Address, Attached)>)> {
        let ends = self.ends.canonical();
        candidate.check_peer(address, ends)?;
        if candidate.is_connected() {
            let frame_size = passive_endpoint::receives(&candidate.provider).message_size();
            return Ok((self.settings.terms(frame_size.unwrap_or(0))?, None));
        }
        let (own, shared) = (
            self.settings
                .terms(shared_endpoint::frame_size(&candidate.provider))?,
            SharedEndpoint::at(&candidate.site(ends, address)).await?,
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
