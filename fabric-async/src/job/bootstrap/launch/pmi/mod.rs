//! A client of PMI-1, the line protocol of MPICH's `mpiexec`, Flux and `srun --mpi=pmi2`.

#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod socket;

use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::oneshot;

pub(super) use self::socket::is_inherited;
use super::relay::{self, Relay, Rounds};
use super::{REMINDER, did_not_come, exit, remind_of};
use crate::job::bootstrap::joining::{Exchange, ROUNDS};
use crate::job::wire;
use crate::{Error, ErrorKind, Result, background, host_port};

/// Several times what launchers send.
const LONGEST_LINE: u64 = 8192;

const ANSWER: &str = "the launcher's answer over PMI";

/// Where the launcher can be reached.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Server {
    Inherited {
        descriptor: RawFd,
        rank: usize,
        size: usize,
    },
    Listening {
        address: String,
        id: u32,
    },
}

struct Pmi {
    rank: usize,
    size: usize,
    stream: BufReader<Box<dyn Stream>>,
    /// The name of the job's key-value space.
    space: String,
    round: u32,
    /// Ranks publish their arrival. Names are optional in PMI, so only MPICH's launcher is asked.
    keeps_roll: bool,
    /// It has entered a barrier, and has not heard that all have.
    is_in_barrier: bool,
    /// The answer to a lookup is still to come, as when the time limit has cut a roll call short.
    has_open_lookup: bool,
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A line from the launcher: words of the form `key=value`.
#[derive(Debug)]
struct Reply(String);

/// Gives this process's rank, the job's size, and the exchange.
pub(super) async fn start(server: Server, limit: Duration) -> Result<(usize, usize, Relay)> {
    let (relay, rounds) = relay::pair();
    let (sender, place) = oneshot::channel();
    background::detach(async move {
        match Pmi::open(server, limit).await {
            Ok((pmi, socket)) => {
                let _ = sender.send(Ok((pmi.rank, pmi.size)));
                pmi.serve(socket, rounds, limit).await;
            }
            Err(error) => _ = sender.send(Err(error)),
        }
    })?;
    let ended = |_| Error::new(ErrorKind::Other, "the PMI client has ended");
    let (rank, size) = place.await.map_err(ended)??;
    Ok((rank, size, relay))
}

impl Pmi {
    async fn open(server: Server, limit: Duration) -> Result<(Self, OwnedFd)> {
        static IS_TAKEN: AtomicBool = AtomicBool::new(false);
        if IS_TAKEN.swap(true, Ordering::Relaxed) {
            let cause =
                "the launcher serves a process only once; clone or duplicate the first group";
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        let opening = async {
            let (mut pmi, socket) = Self::connect(server).await?;
            pmi.ask(
                "cmd=init pmi_version=1 pmi_subversion=1",
                "response_to_init",
            )
            .await?;
            let reply = pmi.ask("cmd=get_my_kvsname", "my_kvsname").await?;
            pmi.space = reply.field("kvsname")?.to_owned();
            Ok((pmi, socket))
        };
        background::within(limit, ANSWER, opening).await
    }

    /// Takes part in every round even if the rank gives up, because the launcher would not tell the
    /// others, and they would wait.
    async fn serve(mut self, socket: OwnedFd, mut rounds: Rounds, limit: Duration) {
        let mut socket = Some(socket);
        for round in 1..=ROUNDS {
            let own = rounds.next_or_giving_up().await;
            let outcome = self.all_gather(own, limit).await;
            let has_failed = outcome.is_err();
            if let Some(socket) = socket.take_if(|_| round == ROUNDS && !has_failed) {
                exit::at_exit(|ends_job| _ = socket::say_farewell(socket, ends_job));
            }
            let _ = rounds.outcomes.send(outcome);
            if has_failed {
                return;
            }
        }
    }

    async fn connect(server: Server) -> Result<(Self, OwnedFd)> {
        let new = |socket: &OwnedFd, rank, size| {
            Result::Ok(Self {
                rank,
                size,
                stream: BufReader::new(socket::stream(socket)?),
                space: String::new(),
                round: 0,
                keeps_roll: std::env::var_os("MPI_LOCALNRANKS").is_some(),
                is_in_barrier: false,
                has_open_lookup: false,
            })
        };
        match server {
            Server::Inherited {
                descriptor,
                rank,
                size,
            } => {
                let socket = socket::adopt(descriptor)?;
                Ok((new(&socket, rank, size)?, socket))
            }
            Server::Listening { address, id } => {
                let connecting =
                    async { host_port::connect(&host_port::resolve(&address).await?).await };
                let socket = connecting
                    .await
                    .map_err(|error| wire::about("PMI_PORT", &error))?
                    .into_std()?
                    .into();
                let mut pmi = new(&socket, 0, 0)?;
                pmi.ask(&format!("cmd=initack pmiid={id}"), "initack")
                    .await?;
                pmi.size = pmi.expect("set").await?.number("size")?;
                pmi.rank = pmi.expect("set").await?.number("rank")?;
                pmi.expect("set").await?.field("debug")?;
                Ok((pmi, socket))
            }
        }
    }

    async fn ask(&mut self, request: &str, answer: &str) -> Result<Reply> {
        self.say(request).await?;
        self.expect(answer).await
    }

    async fn say(&mut self, request: &str) -> Result<()> {
        let written = self
            .stream
            .write_all(format!("{request}\n").as_bytes())
            .await;
        written.map_err(|error| wire::about("the launcher's PMI socket", &error.into()))
    }

    async fn expect(&mut self, command: &str) -> Result<Reply> {
        self.hear().await?.expect(command)
    }

    async fn hear(&mut self) -> Result<Reply> {
        let mut line = Vec::new();
        let mut limited = (&mut self.stream).take(LONGEST_LINE);
        match limited.read_until(b'\n', &mut line).await {
            Ok(1..) => Reply::parse(&line),
            _ => Err(Error::new(
                ErrorKind::ConnectionLost,
                "the launcher closed its PMI socket",
            )),
        }
    }

    /// Puts this rank's bytes, and waits until every rank has.
    async fn arrive(&mut self, own: Vec<u8>) -> Result<()> {
        let put = format!("cmd=put {} value={}", self.key(self.rank), hex::encode(own));
        self.ask(&put, "put_result").await?;
        if self.keeps_roll {
            let publish = format!("cmd=publish_name {} port=here", self.service(self.rank));
            self.say(&publish).await?;
            self.keeps_roll = self.hear().await?.expect("publish_result").is_ok();
        }
        self.say("cmd=barrier_in").await?;
        self.is_in_barrier = true;
        while self.is_in_barrier {
            if background::enter(|| tokio::time::timeout(REMINDER, self.stream.fill_buf()))?
                .await
                .is_ok()
            {
                self.expect("barrier_out").await?;
                self.is_in_barrier = false;
            } else if self.keeps_roll && self.rank == 0 {
                remind_of(&self.call_roll().await?);
            }
        }
        Ok(())
    }

    /// The ranks that have not arrived. What is put cannot be seen until all have, but a name can.
    async fn call_roll(&mut self) -> Result<Vec<usize>> {
        if self.has_open_lookup {
            self.hear_lookup().await?;
        }
        let mut missing = Vec::new();
        for rank in 0..self.size {
            let lookup = format!("cmd=lookup_name {}", self.service(rank));
            self.say(&lookup).await?;
            self.has_open_lookup = true;
            if !self.hear_lookup().await? {
                missing.push(rank);
            }
        }
        Ok(missing)
    }

    /// Says whether the name was found.
    async fn hear_lookup(&mut self) -> Result<bool> {
        let mut reply = self.hear().await?;
        if reply.field("cmd")? == "barrier_out" {
            self.is_in_barrier = false;
            reply = self.hear().await?;
        }
        if reply.field("cmd")? != "lookup_result" {
            return Err(reply.unexpected("lookup_result"));
        }
        self.has_open_lookup = false;
        Ok(reply.field("port").ok() == Some("here"))
    }

    fn service(&self, rank: usize) -> String {
        format!("service={}-fabric-async-{}-{rank}", self.space, self.round)
    }

    fn key(&self, rank: usize) -> String {
        format!(
            "kvsname={} key=fabric-async-{}-{rank}",
            self.space, self.round
        )
    }
}

impl Exchange for Pmi {
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        let arriving = background::within(limit, "some of the ranks", self.arrive(own)).await;
        if let Err(error) = arriving {
            if error.kind() != ErrorKind::TimedOut || !self.keeps_roll {
                return Err(error);
            }
            let missing = background::within(limit, ANSWER, self.call_roll()).await;
            let missing = missing.ok().filter(|missing| !missing.is_empty());
            return Err(missing.map_or(error, |missing| did_not_come(&missing, limit)));
        }
        let mut all = Vec::new();
        for rank in 0..self.size {
            let get = format!("cmd=get {}", self.key(rank));
            let reply = background::within(limit, ANSWER, self.ask(&get, "get_result")).await;
            let value = reply.and_then(|reply| reply.bytes("value"));
            all.push(value.map_err(|error| wire::about(format_args!("rank {rank}"), &error))?);
        }
        Ok(all)
    }
}

impl Reply {
    fn parse(line: &[u8]) -> Result<Self> {
        let reply = Self(String::from_utf8_lossy(line).trim().to_owned());
        match line.last() {
            Some(b'\n') => Ok(reply),
            _ => Err(reply.unexpected("the end of the line")),
        }
    }

    fn expect(self, command: &str) -> Result<Self> {
        match (self.field("cmd"), self.field("rc")) {
            (Ok(actual), Ok("0") | Err(_)) if actual == command => Ok(self),
            _ => Err(self.unexpected(&format!("a successful {command}"))),
        }
    }

    fn field(&self, key: &str) -> Result<&str> {
        let mut pairs = self.0.split(' ').filter_map(|word| word.split_once('='));
        let value = pairs.find_map(|(name, value)| (name == key).then_some(value));
        value.ok_or_else(|| self.unexpected(key))
    }

    fn number(&self, key: &str) -> Result<usize> {
        self.field(key)?
            .parse()
            .map_err(|_| self.unexpected("a number"))
    }

    fn bytes(&self, key: &str) -> Result<Vec<u8>> {
        hex::decode(self.field(key)?).map_err(|_| self.unexpected("hexadecimal"))
    }

    fn unexpected(&self, wanted: &str) -> Error {
        let line: String = self.0.chars().take(100).collect();
        wire::malformed(format!(
            "the launcher said {line:?} over PMI, where {wanted} was due"
        ))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn value_of(line: &[u8]) -> Result<Vec<u8>> {
        Reply::parse(line)?.expect("get_result")?.bytes("value")
    }

    #[test]
    fn takes_fields_in_any_order_and_with_or_without_a_code() {
        for line in [
            "cmd=get_result rc=0 msg=success value=0aff\n",
            "value=0aff  cmd=get_result \n",
        ] {
            assert_eq!(value_of(line.as_bytes()).unwrap(), [0x0a, 0xff]);
        }
    }

    #[test]
    fn a_roll_call_that_was_cut_short_does_not_shift_the_next() {
        let (own, mut launcher) = tokio::io::duplex(4096);
        let mut pmi = Pmi {
            rank: 0,
            size: 2,
            stream: BufReader::new(Box::new(own)),
            space: "job".into(),
            round: 1,
            keeps_roll: true,
            is_in_barrier: true,
            has_open_lookup: false,
        };
        assert!(pmi.call_roll().now_or_never().is_none());
        let [here, absent] = ["cmd=lookup_result port=here\n", "cmd=lookup_result rc=1\n"];
        let answers = [here, here, absent].concat();
        let written = launcher.write_all(answers.as_bytes()).now_or_never();
        written.unwrap().unwrap();
        assert_eq!(pmi.call_roll().now_or_never().unwrap().unwrap(), [1]);
    }

    #[test]
    fn refuses_failures_and_junk() {
        for line in [
            &b"cmd=get_result rc=-1 msg=key_not_found value=00\n"[..],
            b"cmd=barrier_out value=00\n",
            b"cmd=get_result value=0\n",
            b"cmd=get_result value=00",
            b"cmd=get_result\n",
            b"\xff\x00=\n",
            b"\n",
        ] {
            assert_eq!(value_of(line).unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }
}
