//! Rank 0's side.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Entry, LONGEST_PAUSE, Lookup, RendezvousPoint, encode_answer};
use crate::background::{self, Task};
use crate::job::bootstrap::joining::{Exchange, ROUNDS};
use crate::job::bootstrap::launch::environment::RENDEZVOUS_VARIABLE;
use crate::job::bootstrap::launch::identity::JobIdentity;
use crate::job::bootstrap::launch::relay::{self, Relay, Rounds};
use crate::job::bootstrap::launch::torch_store::TorchStore;
use crate::job::bootstrap::launch::{REMINDER, did_not_come, remind_of};
use crate::job::wire;
use crate::{Error, ErrorKind, Result, host_port};

/// How many connections that have yet to say who they are may be open, beside one for each rank.
const MOST_STRANGERS: usize = 64;
/// The port stays open for this many of a client's pauses, so that every rank which was already waiting
/// for it is heard. A second job's ranks would otherwise go unnoticed if the first to come made up a
/// full set. The pauses are counted one by one, so that a stall cannot use them all up.
const OPEN_PAUSES: u32 = 3;
/// How long a second rank 0 waits for the first one's answer.
const RIVAL_LIMIT: Duration = Duration::from_secs(2);

pub(in super::super) struct Host {
    relay: Relay,
    listener: Listener,
    _task: Task<()>,
}

/// Shared, so that the port is free as soon as a join is dropped.
#[derive(Clone)]
struct Listener(Arc<Mutex<Option<TcpListener>>>);

/// The state of the task that serves the clients.
struct Server {
    job: JobIdentity,
    limit: Duration,
    listener: Listener,
    /// The last round does not end until this is 0.
    pauses_left: u32,
    /// By rank. Rank 0's place stays empty.
    writers: Vec<Option<OwnedWriteHalf>>,
    /// Those of the clients that have sent this round's entry.
    idle_readers: Vec<(usize, OwnedReadHalf)>,
    arrivals: FuturesUnordered<BoxFuture<'static, Arrival>>,
    has_refused_a_rank: bool,
}

enum Arrival {
    First(Result<Entry>, TcpStream),
    Later(Result<Entry>, usize, OwnedReadHalf),
}

impl RendezvousPoint {
    pub(in super::super) async fn host(self, size: usize, limit: Duration) -> Result<Host> {
        let listener = self.open(size, limit).await.map_err(|error| {
            let remedy = format!("{RENDEZVOUS_VARIABLE} can name another HOST:PORT");
            let subject = format!("rank 0 cannot listen at {}", self.address);
            wire::about(subject, &error).with_hint(&remedy)
        })?;
        let listener = Listener(Arc::new(Mutex::new(Some(listener))));
        let server = Server {
            job: self.job,
            limit,
            listener: listener.clone(),
            pauses_left: OPEN_PAUSES,
            writers: (0..size).map(|_| None).collect(),
            idle_readers: Vec::new(),
            arrivals: FuturesUnordered::new(),
            has_refused_a_rank: false,
        };
        let (relay, rounds) = relay::pair();
        Ok(Host {
            relay,
            listener,
            _task: background::spawn(server.serve(rounds))?,
        })
    }

    async fn open(&self, size: usize, limit: Duration) -> Result<TcpListener> {
        let Lookup::TorchStore { is_one_host } = self.lookup else {
            return self.open_port(size).await;
        };
        let address = self.address.clone();
        let publish = background::spawn(async move {
            let mut store = TorchStore::connect(&address).await?;
            let (own, theirs) = store.ends()?;
            let listener = match theirs.is_loopback() {
                true if is_one_host => listen(&[(theirs, 0).into()])?,
                false if address.parse::<SocketAddr>().is_ok() => listen(&[(own, 0).into()])?,
                // Other hosts may know this one by another address than it does itself.
                _ => listen(&wildcards(0))?,
            };
            store.publish(listener.local_addr()?.port()).await?;
            Ok(listener)
        })?;
        background::within(limit, "the answer of torchrun's store", publish).await?
    }

    /// If another job's rank 0 is at the address, this job's ranks are going to it, so it is told.
    async fn open_port(&self, size: usize) -> Result<TcpListener> {
        let addresses = host_port::resolve(&self.address).await?;
        let ask_holder = async || {
            let (point, addresses) = (self.clone(), addresses.clone());
            let asking = background::spawn(async move {
                let answer = timeout(RIVAL_LIMIT, point.announce_rival(&addresses, size)).await;
                answer.ok().flatten()
            });
            let hint = |answer| format!("another rank 0 is there, and says: {answer}");
            asking.ok()?.await.ok()?.map(hint)
        };
        // A host's own name often resolves to loopback there, and to either family for the others.
        let is_name = self.address.parse::<SocketAddr>().is_err()
            && !self.address.to_lowercase().starts_with("localhost:");
        let wildcards = wildcards(addresses[0].port());
        // Listening on every interface would succeed even if the name is another host's.
        if is_name
            && !leads_here(&addresses).await?
            && let Some(hint) = ask_holder().await
        {
            return Err(Error::new(ErrorKind::AddrInUse, hint));
        }
        match background::enter(|| listen(if is_name { &wildcards } else { &addresses }))? {
            Ok(listener) => Ok(listener),
            Err(error) => Err(match (Error::from(error), ask_holder().await) {
                (error, Some(hint)) => error.with_hint(&hint),
                (error, None) => error,
            }),
        }
    }
}

impl Exchange for Host {
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        self.relay.all_gather(own, limit).await
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.listener.close();
    }
}

impl Server {
    async fn serve(mut self, mut rounds: Rounds) {
        for round in 1..=ROUNDS {
            let outcome = self.gather(&mut rounds, round == ROUNDS).await;
            let is_over = round == ROUNDS || outcome.is_err();
            // Before any rank has finished, so that it can come here again for another group.
            if is_over {
                self.listener.close();
            }
            let answer = encode_answer(&outcome);
            // A client that is gone or frozen is found out in the next stage.
            for writer in self.writers.iter_mut().flatten() {
                let _ = timeout(self.limit, writer.write_all(&answer)).await;
            }
            if rounds.outcomes.send(outcome).is_err() || is_over {
                return;
            }
            for (rank, mut reader) in self.idle_readers.drain(..) {
                self.arrivals.push(Box::pin(async move {
                    Arrival::Later(Entry::read(&mut reader).await, rank, reader)
                }));
            }
        }
    }

    async fn gather(&mut self, rounds: &mut Rounds, is_last: bool) -> Result<Vec<Vec<u8>>> {
        let size = self.writers.len();
        let mut all = vec![None; size];
        let (mut missing, mut failure, mut may_accept) = (size, None, true);
        // The limit runs from when rank 0 has its own rank info.
        let mut deadline = None;
        let pause = LONGEST_PAUSE.min(self.limit / (2 * OPEN_PAUSES));
        let (mut pause_end, mut reminder) = (Instant::now() + pause, Instant::now() + REMINDER);
        while missing > 0 || is_last && failure.is_none() && self.pauses_left > 0 {
            let has_room = self.arrivals.len() < size + MOST_STRANGERS;
            tokio::select! {
                // The clock comes last, so that what arrived in time is heard even after a stall.
                biased;
                own = rounds.rank_infos.recv(), if all[0].is_none() => {
                    let gave_up = || Error::new(ErrorKind::ConnectionLost, "rank 0 gave up joining");
                    all[0] = Some(own.ok_or_else(gave_up)?);
                    deadline = Instant::now().checked_add(self.limit);
                    missing -= 1;
                }
                Some(arrival) = self.arrivals.next() => match arrival {
                    Arrival::First(entry, stream) => {
                        if let Some(entry) = self.admit(entry, stream).await? {
                            all[entry.rank] = Some(entry.bytes);
                            missing -= 1;
                        }
                    }
                    Arrival::Later(Ok(entry), rank, reader) => {
                        all[rank] = Some(entry.bytes);
                        self.idle_readers.push((rank, reader));
                        missing -= 1;
                    }
                    // The others are heard out, so that each can be told.
                    Arrival::Later(Err(error), rank, _) => {
                        failure.get_or_insert(wire::about(format_args!("rank {rank} has died"), &error));
                        missing -= 1;
                    }
                },
                accepted = self.listener.accept(), if may_accept && has_room => match accepted {
                    Ok(mut stream) => self.arrivals.push(Box::pin(async move {
                        Arrival::First(Entry::read(&mut stream).await, stream)
                    })),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(_) if self.writers[1..].iter().all(Option::is_some) => may_accept = false,
                    Err(error) => return Err(cannot_accept(error)),
                },
                () = sleep_until(pause_end), if self.pauses_left > 0 => {
                    self.pauses_left -= 1;
                    pause_end = Instant::now() + pause;
                }
                () = sleep_until(reminder) => {
                    remind_of(&missing_in(&all));
                    reminder = Instant::now() + REMINDER;
                }
                Some(()) = async { sleep_until(deadline?).await; Some(()) }, if missing > 0 => {
                    return Err(failure.unwrap_or_else(|| self.absences(&all)));
                }
            }
        }
        failure.map_or_else(|| Ok(all.into_iter().flatten().collect()), Err)
    }

    /// Gives the entry if it is a rank's, and an error if it may be a second job's.
    async fn admit(
        &mut self,
        entry: Result<Entry>,
        mut stream: TcpStream,
    ) -> Result<Option<Entry>> {
        let entry = match entry {
            Ok(entry) if !entry.job.differs_from(self.job.digest()) => entry,
            entry => {
                self.has_refused_a_rank |= entry.is_ok();
                tracing::debug!(error = ?entry.err(), "turned an unknown client away from the rendezvous");
                let refusal = wire::malformed(format!("another job has this port: {}", self.job));
                let _ = stream.write_all(&encode_answer(&Err(refusal))).await;
                return Ok(None);
            }
        };
        let (rank, size) = (entry.rank, self.writers.len());
        let (reader, writer) = stream.into_split();
        let cause = match self.writers.get_mut(rank).filter(|_| entry.size == size) {
            Some(place @ None) if rank != 0 => {
                *place = Some(writer);
                self.idle_readers.push((rank, reader));
                return Ok(Some(entry));
            }
            Some(_) => format!("two processes take themselves for rank {rank}"),
            None => format!(
                "rank {rank} expects {} ranks, and rank 0 expects {size}",
                entry.size
            ),
        };
        // It gets the error together with the others.
        self.writers.push(Some(writer));
        let remedy = "if two jobs use this address, give each a port of its own";
        Err(Error::new(ErrorKind::InvalidInput, cause).with_hint(remedy))
    }

    fn absences(&self, all: &[Option<Vec<u8>>]) -> Error {
        let error = did_not_come(&missing_in(all), self.limit);
        match self.has_refused_a_rank {
            true => error.with_hint(&format!("a rank was refused for not being of {}", self.job)),
            false => error,
        }
    }
}

impl Listener {
    /// Never ready once it is closed.
    async fn accept(&self) -> io::Result<TcpStream> {
        poll_fn(|cx| match &*self.lock() {
            Some(listener) => listener.poll_accept(cx).map_ok(|(stream, _)| stream),
            None => Poll::Pending,
        })
        .await
    }

    fn close(&self) {
        *self.lock() = None;
    }

    fn lock(&self) -> MutexGuard<'_, Option<TcpListener>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn missing_in(all: &[Option<Vec<u8>>]) -> Vec<usize> {
    (0..all.len()).filter(|&rank| all[rank].is_none()).collect()
}

async fn leads_here(addresses: &[SocketAddr]) -> Result<bool> {
    let own = background::unblock(crate::process::local_addresses).await?;
    let is_own = |address: &SocketAddr| {
        address.ip().is_loopback() || own.iter().any(|(own, _)| *own == address.ip())
    };
    Ok(addresses.iter().any(is_own))
}

/// Takes the first of `addresses` that this host has. A port that is taken is not tried elsewhere,
/// since some clients would go to whoever has it.
fn listen(addresses: &[SocketAddr]) -> io::Result<TcpListener> {
    let attempt = |address: &SocketAddr| {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        if address.is_ipv6() {
            rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind(*address)?;
        // Every rank comes at once. The kernel lowers this to what it allows.
        socket.listen(u16::MAX.into())
    };
    let none = Err(io::ErrorKind::AddrNotAvailable.into());
    addresses.iter().fold(none, |bound, address| match bound {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => attempt(address),
        bound => bound,
    })
}

fn wildcards(port: u16) -> [SocketAddr; 2] {
    [
        (Ipv6Addr::UNSPECIFIED, port).into(),
        (Ipv4Addr::UNSPECIFIED, port).into(),
    ]
}

fn cannot_accept(error: io::Error) -> Error {
    let subject = "rank 0 needs a descriptor for each rank (see ulimit -n), and cannot accept one";
    wire::about(subject, &error.into())
}
