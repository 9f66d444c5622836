//! Ranks meet at a TCP port of rank 0's, where the launcher gives them no way to talk.

#[cfg(fuzzing)]
pub(super) mod fuzzing;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use super::did_not_come;
use super::environment::RENDEZVOUS_VARIABLE;
use crate::job::joining::Exchange;
use crate::job::wire::{self, Opening, Reader};
use crate::{Error, ErrorKind, Result, background, host_port};

const OPENING: Opening = Opening {
    magic: *b"FARV",
    version: 1,
};

/// More than a rank's bytes and their framing.
const LONGEST_ENTRY: usize = 1024;
/// How many connections that have yet to say who they are may be open, beside one for each rank.
const MOST_STRANGERS: usize = 64;
/// The longest pause between two attempts to reach rank 0.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::job) struct Meeting {
    pub(super) address: String,
    /// Keeps out the ranks of another job that came to the same port.
    pub(super) job: u64,
}

/// Rank 0's side. Its state moves to the library's runtime for each round.
pub(super) struct Host {
    room: Option<Room>,
    reached_at: Option<IpAddr>,
}

struct Room {
    job: u64,
    /// Open for the first round only.
    door: Option<TcpListener>,
    /// By rank.
    guests: Vec<Option<TcpStream>>,
}

/// The side of any other rank.
pub(super) struct Guest {
    stream: TcpStream,
    meeting: Meeting,
    rank: usize,
    size: usize,
}

/// What a guest sends in each round.
struct Entry {
    job: u64,
    rank: usize,
    size: usize,
    bytes: Vec<u8>,
}

impl Meeting {
    pub(in crate::job) fn at(address: String) -> Self {
        Self { address, job: 0 }
    }

    pub(super) async fn host(self, size: usize) -> Result<Host> {
        let opened = async {
            let address = self.listening_address(host_port::resolve(&self.address).await?[0]);
            Ok(background::enter(|| listen(address))??)
        };
        let door = opened.await.map_err(|error: Error| {
            let remedy = format!("{RENDEZVOUS_VARIABLE} can name another HOST:PORT");
            let cause = format!(
                "rank 0 cannot listen at {}: {error}; {remedy}",
                self.address
            );
            Error::new(error.kind(), cause)
        })?;
        let room = Room {
            job: self.job,
            door: Some(door),
            guests: (0..size).map(|_| None).collect(),
        };
        Ok(Host {
            room: Some(room),
            reached_at: None,
        })
    }

    /// Tries until rank 0 listens.
    pub(super) async fn visit(self, rank: usize, size: usize, limit: Duration) -> Result<Guest> {
        let address = self.address.clone();
        let connecting = async move {
            let mut latest = Error::new(ErrorKind::TimedOut, "there was no answer");
            let attempts = async {
                let mut pause = Duration::from_millis(2);
                loop {
                    match connect(&address).await {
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
        Ok(Guest {
            stream: background::spawn(connecting)?.await??,
            meeting: self,
            rank,
            size,
        })
    }

    /// A host's own name often resolves to loopback there, and to something else for the others.
    fn listening_address(&self, resolved: SocketAddr) -> SocketAddr {
        let is_literal = self.address.parse::<SocketAddr>().is_ok();
        if is_literal || self.address.to_lowercase().starts_with("localhost:") {
            return resolved;
        }
        match resolved {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, resolved.port()).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, resolved.port()).into(),
        }
    }
}

impl Exchange for Host {
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        let over = || Error::new(ErrorKind::Closed, "the rendezvous is over");
        let mut room = self.room.take().ok_or_else(over)?;
        let round = async move {
            let mut all = vec![None; room.guests.len()];
            all[0] = Some(own);
            let gathered = tokio::time::timeout(limit, room.gather(&mut all)).await;
            let gathered = gathered.unwrap_or_else(|_| {
                let missing = Vec::from_iter((0..all.len()).filter(|&rank| all[rank].is_none()));
                Err(did_not_come(&missing, limit))
            });
            let outcome = gathered.map(|()| all.into_iter().flatten().collect());
            let answer = encode_answer(&outcome);
            // A guest that is gone or frozen is found out in the next stage.
            for guest in room.guests.iter_mut().flatten() {
                let _ = tokio::time::timeout(limit, guest.write_all(&answer)).await;
            }
            (room, outcome)
        };
        let (room, outcome) = background::spawn(round)?.await?;
        let own_ends = room
            .guests
            .iter()
            .flatten()
            .filter_map(|guest| guest.local_addr().ok());
        self.reached_at = own_ends
            .map(|end| end.ip().to_canonical())
            .find(|ip| !ip.is_loopback());
        self.room = Some(room);
        outcome
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.reached_at
    }
}

impl Room {
    async fn gather(&mut self, all: &mut [Option<Vec<u8>>]) -> Result<()> {
        let size = all.len();
        let mut reading = JoinSet::new();
        let read = |reading: &mut JoinSet<_>, mut stream: TcpStream, known: Option<usize>| {
            reading.spawn(async move { (Entry::read(&mut stream).await, stream, known) });
        };
        for (rank, guest) in self.guests.iter_mut().enumerate() {
            if let Some(stream) = guest.take() {
                read(&mut reading, stream, Some(rank));
            }
        }
        let (door, mut missing, mut failure) = (self.door.take(), size - 1, None);
        while missing > 0 {
            let accepting = async { Some(door.as_ref()?.accept().await) };
            let (entry, mut stream, known) = tokio::select! {
                Some(accepted) = accepting, if reading.len() < size + MOST_STRANGERS => {
                    read(&mut reading, accepted.map_err(cannot_accept)?.0, None);
                    continue;
                }
                Some(Ok(arrival)) = reading.join_next() => arrival,
                else => break,
            };
            let admitted = match (entry, known) {
                (Ok(entry), _) if entry.job == self.job => entry.admit(all),
                (Err(error), Some(rank)) => {
                    // The others are heard out, so that each can be told.
                    failure
                        .get_or_insert(wire::about(format_args!("rank {rank} has died"), &error));
                    missing -= 1;
                    continue;
                }
                (entry, _) => {
                    let cause = format!(
                        "another job has this port, or another version; set {RENDEZVOUS_VARIABLE}"
                    );
                    tracing::debug!(error = ?entry.err(), "turned a stranger away from the rendezvous");
                    let _ = stream
                        .write_all(&encode_answer(&Err(wire::malformed(cause))))
                        .await;
                    continue;
                }
            };
            match admitted {
                Ok(rank) => self.guests[rank] = Some(stream),
                Err(error) => {
                    self.guests.push(Some(stream));
                    return Err(error);
                }
            }
            missing -= 1;
        }
        failure.map_or(Ok(()), Err)
    }
}

impl Exchange for Guest {
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        let mut entry = Vec::new();
        entry.put_u64_le(self.meeting.job);
        entry.put_u32_le(self.rank as u32);
        entry.put_u32_le(self.size as u32);
        wire::put_bytes(&mut entry, &own);
        let asking = async {
            self.stream.write_all(&frame(&entry)).await?;
            read_frame(&mut self.stream, self.size * LONGEST_ENTRY).await
        };
        // Rank 0 waits for the limit too, and then says who is missing. That has a wait of its own,
        // so that a machine which stalls under both ranks cannot use up the two at once.
        let mut asking = pin!(asking);
        let answer = match background::enter(|| tokio::time::timeout(limit, &mut asking))?.await {
            Ok(answer) => answer,
            Err(_) => background::within(limit, "its answer, though overdue,", asking).await,
        };
        let outcome = answer.and_then(|answer| decode_answer(&answer, self.size));
        outcome.map_err(|error| {
            wire::about(format_args!("rank 0 at {}", self.meeting.address), &error)
        })?
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.stream.local_addr().ok().map(|address| address.ip())
    }
}

impl Entry {
    async fn read(stream: &mut TcpStream) -> Result<Self> {
        let body = read_frame(stream, LONGEST_ENTRY).await?;
        let mut reader = Reader(&body);
        Ok(Self {
            job: reader.u64()?,
            rank: reader.u32()?,
            size: reader.u32()?,
            bytes: reader.bytes()?.to_vec(),
        })
    }

    /// Gives the rank whose place it has filled.
    fn admit(self, all: &mut [Option<Vec<u8>>]) -> Result<usize> {
        let (rank, size) = (self.rank, all.len());
        let cause = match all.get_mut(rank).filter(|_| self.size == size) {
            Some(place @ None) => {
                *place = Some(self.bytes);
                return Ok(rank);
            }
            Some(_) => format!("two processes take themselves for rank {rank}"),
            None => format!(
                "rank {rank} expects {} ranks, and rank 0 expects {size}",
                self.size
            ),
        };
        Err(Error::new(ErrorKind::InvalidInput, cause))
    }
}

fn encode_answer(outcome: &Result<Vec<Vec<u8>>>) -> Vec<u8> {
    let mut body = vec![u8::from(outcome.is_err())];
    match outcome {
        Ok(all) => all
            .iter()
            .for_each(|bytes| wire::put_bytes(&mut body, bytes)),
        Err(error) => wire::put_error(&mut body, error),
    }
    frame(&body)
}

/// The outer error is a malformed answer, and the inner one is rank 0's.
fn decode_answer(body: &[u8], size: usize) -> Result<Result<Vec<Vec<u8>>>> {
    let mut reader = Reader(body);
    if reader.u8()? != 0 {
        return reader.error().map(Err);
    }
    let all = (0..size).map(|_| reader.bytes().map(<[u8]>::to_vec));
    all.collect::<Result<_>>().map(Ok)
}

fn frame(body: &[u8]) -> Vec<u8> {
    let mut frame = OPENING.begin();
    wire::put_bytes(&mut frame, body);
    frame
}

async fn read_frame(stream: &mut TcpStream, longest: usize) -> Result<Vec<u8>> {
    let mut head = [0; Opening::LEN + 4];
    stream.read_exact(&mut head).await?;
    let len = OPENING.read(&head)?.u32()?;
    if len > longest {
        return Err(wire::malformed(format!(
            "it announced a message of {len} bytes"
        )));
    }
    let mut body = vec![0; len];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // Every rank comes at once. The kernel lowers this to what it allows.
    socket.listen(u16::MAX.into())
}

async fn connect(address: &str) -> Result<TcpStream> {
    let stream = TcpStream::connect(&host_port::resolve(address).await?[..]).await?;
    // While nobody listens, the kernel can give a client the very port that it dials.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(Error::new(
            ErrorKind::ConnectionRefused,
            "nobody listens there",
        ));
    }
    Ok(stream)
}

fn cannot_accept(error: std::io::Error) -> Error {
    let subject = "rank 0 needs a descriptor for each rank (see ulimit -n), and cannot accept one";
    wire::about(subject, &error.into())
}
