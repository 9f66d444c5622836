//! The side of a rank that comes to rank 0's port.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::{
    Entry, LONGEST_ENTRY, LONGEST_PAUSE, Lookup, RendezvousPoint, decode_answer, read_frame,
};
use crate::job::bootstrap::joining::Exchange;
use crate::job::bootstrap::launch::identity::JOB_ID_VARIABLE;
use crate::job::bootstrap::launch::torch_store::TorchStore;
use crate::job::wire;
use crate::{Error, ErrorKind, Result, background, host_port};

/// How long one attempt to connect may take. Without it, an address that never answers would keep a
/// client from trying the name's other addresses again.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(2);

pub(in super::super) struct Client {
    stream: TcpStream,
    point: RendezvousPoint,
    rank: usize,
    size: usize,
}

impl RendezvousPoint {
    /// Tries until rank 0 listens.
    pub(in super::super) async fn visit(
        self,
        rank: usize,
        size: usize,
        limit: Duration,
    ) -> Result<Client> {
        let (address, point) = (self.address.clone(), self.clone());
        let connecting = async move {
            let mut latest = Error::new(ErrorKind::TimedOut, "there was no answer");
            let attempts = async {
                let (mut pause, mut store) = (Duration::from_millis(2), None);
                loop {
                    match point.attempt(&mut store).await {
                        Err(error) if error.kind() != ErrorKind::InvalidInput => latest = error,
                        outcome => return outcome.map_err(|error| wire::about(&address, &error)),
                    }
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
            };
            let outcome = tokio::time::timeout(limit, attempts).await;
            outcome.unwrap_or_else(|_| {
                let cause = format!("rank 0 did not come to {address} within {limit:?}: {latest}");
                Err(Error::new(ErrorKind::TimedOut, cause))
            })
        };
        Ok(Client {
            stream: background::spawn(connecting)?.await??,
            point: self,
            rank,
            size,
        })
    }

    async fn attempt(&self, store: &mut Option<TorchStore>) -> Result<TcpStream> {
        if !matches!(self.lookup, Lookup::TorchStore { .. }) {
            return connect(&self.address).await;
        }
        let store = match store {
            Some(store) => store,
            None => store.insert(TorchStore::connect(&self.address).await?),
        };
        connect(&store.rendezvous().await?).await
    }

    /// Tells whoever listens at `addresses` that there is a second rank 0, and gives the answer if that
    /// is another rendezvous. It must run in the background.
    pub(super) async fn announce_rival(
        self,
        addresses: &[SocketAddr],
        size: usize,
    ) -> Option<Error> {
        let mut rival = Client {
            stream: connect_to(addresses).await.ok()?,
            point: self,
            rank: 0,
            size,
        };
        rival.ask(Vec::new()).await.ok()?.err()
    }
}

impl Client {
    /// The outer error is a missing or malformed answer, and the inner one is rank 0's.
    async fn ask(&mut self, bytes: Vec<u8>) -> Result<Result<Vec<Vec<u8>>>> {
        let entry = Entry {
            job: self.point.job.digest(),
            rank: self.rank,
            size: self.size,
            bytes,
        };
        // If rank 0 has hung up, it may have said why first.
        let _ = self.stream.write_all(&entry.encode()).await;
        let answer = read_frame(&mut self.stream, self.size * LONGEST_ENTRY).await;
        let answer = answer.map_err(|error| match error.kind() {
            ErrorKind::ConnectionLost => error.with_hint("it has died, or has stopped joining"),
            _ => error,
        })?;
        decode_answer(&answer, self.size)
    }
}

impl Exchange for Client {
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        let outcome = {
            // Rank 0 waits for the limit too, and then says who is missing. That has a wait of its own,
            // so that a machine which stalls under both ranks cannot use up the two at once.
            let mut asking = pin!(self.ask(own));
            match background::enter(|| tokio::time::timeout(limit, &mut asking))?.await {
                Ok(outcome) => outcome,
                Err(_) => background::within(limit, "its answer, though overdue,", asking).await,
            }
        };
        let RendezvousPoint { address, job, .. } = &self.point;
        let about_host = |error| wire::about(format_args!("rank 0 at {address}"), &error);
        match outcome.map_err(about_host)? {
            Err(refusal) if refusal.kind() == ErrorKind::InvalidData => {
                Err(about_host(refusal).with_hint(&format!(
                    "this rank is of {job}; give each job a port of its own, or if they are one job, \
                     give all its ranks the same {JOB_ID_VARIABLE}"
                )))
            }
            outcome => outcome,
        }
    }

    fn route_to_rank_0(&self) -> Option<(IpAddr, IpAddr)> {
        let (local, peer) = (
            self.stream.local_addr().ok()?,
            self.stream.peer_addr().ok()?,
        );
        Some((local.ip().to_canonical(), peer.ip().to_canonical()))
    }
}

async fn connect(address: &str) -> Result<TcpStream> {
    let addresses = host_port::resolve(address).await?;
    let limit = ATTEMPT_LIMIT + host_port::CONNECT_STAGGER * addresses.len() as u32;
    background::within(limit, "an answer", connect_to(&addresses)).await
}

async fn connect_to(addresses: &[SocketAddr]) -> Result<TcpStream> {
    let stream = host_port::connect(addresses).await?;
    // While nobody listens, the kernel can give a client the very port that it dials.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(Error::new(
            ErrorKind::ConnectionRefused,
            "nobody listens there",
        ));
    }
    Ok(stream)
}
