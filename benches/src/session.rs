//! The conversation between the two coordinators, one beside each worker.
//!
//! The connecting one asks for run after run. Without `--connect`, the other is a thread.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::net::sockopt::{self, Timeout};
use serde::{Deserialize, Serialize};

use crate::case::{Case, Role, name};
use crate::control::Control;
use crate::load::{self, Load};
use crate::one_sided::{Plan, Timings};
use crate::paths::Via;
use crate::size;
use crate::stats::Figures;
use crate::supervise::supervise;
use crate::worker::{self, Host, Job, Report, Work};

const GREETING: &str = concat!("fabric-bench ", env!("CARGO_PKG_VERSION"));
const OTHER_WORK: &str = "a worker reported on other work than it was given";
/// The limit on each step that involves no worker.
const PATIENCE: Duration = Duration::from_secs(10);

/// The initiator's end.
#[derive(Debug)]
pub(crate) struct Session {
    peer: Control,
    host: Host,
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered with the port for the workers' control connection.
    Run {
        work: Work,
        timeout: Duration,
    },
    End,
}

impl Session {
    pub(crate) fn local(host: Host) -> Result<Self> {
        if worker::cores()?.len() < 2 {
            eprintln!("warning: both sides share one core, so a path that spins will crawl");
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let stream = TcpStream::connect(listener.local_addr()?)?;
        // The initiator's end learns of every failure, and reports it.
        thread::spawn(move || serve(&greet(listener.accept()?.0)?, host));
        let peer = greet(stream)?;
        Ok(Self { peer, host })
    }

    pub(crate) fn connect(address: &str, host: Host) -> Result<Self> {
        let mut stream = Err(anyhow!("the name has no address"));
        for address in resolve(address)? {
            stream = stream.or_else(|_| Ok(TcpStream::connect_timeout(&address, PATIENCE)?));
        }
        let peer = stream
            .and_then(greet)
            .with_context(|| format!("cannot reach a `fabric-bench --listen` at {address}"))?;
        Ok(Self { peer, host })
    }

    /// Makes one run of transfers.
    pub(crate) fn run(&self, via: Via, case: &Case, timeout: Duration) -> Result<Figures> {
        let run = || match self.work(&Work::Transfers(via, case.clone()), timeout)? {
            (Report::Transfers(initiator), Report::Transfers(target)) => {
                Ok(Figures::new(case, initiator, target))
            }
            _ => bail!(OTHER_WORK),
        };
        run().with_context(|| format!("{} at {}", name(via), size::format(case.size)))
    }

    /// Makes one run of the job's protocols, and gives the initiator's times.
    pub(crate) fn time(&self, plan: &Plan, timeout: Duration) -> Result<Timings> {
        match self.work(&Work::OneSided(plan.clone()), timeout)? {
            (Report::OneSided(timings), _) => Ok(timings),
            _ => bail!(OTHER_WORK),
        }
    }

    /// Makes one run at a fixed rate, and gives what the client and the server saw.
    pub(crate) fn load(&self, plan: &load::Plan, timeout: Duration) -> Result<[Load; 2]> {
        match self.work(&Work::Load(plan.clone()), timeout)? {
            (Report::Load(client), Report::Load(server)) => Ok([client, server]),
            _ => bail!(OTHER_WORK),
        }
    }

    /// Makes one run of paged writes, and gives the seconds of the median one.
    pub(crate) fn pages(&self, plan: &crate::pages::Plan, timeout: Duration) -> Result<f64> {
        match self.work(&Work::Pages(plan.clone()), timeout)? {
            (Report::Pages(seconds), Report::Pages(_)) => Ok(seconds),
            _ => bail!(OTHER_WORK),
        }
    }

    /// Makes one run, in a fresh pair of processes.
    fn work(&self, work: &Work, timeout: Duration) -> Result<(Report, Report)> {
        self.peer.stream().set_read_timeout(Some(PATIENCE))?;
        self.peer.send(&Request::Run {
            work: work.clone(),
            timeout,
        })?;
        let mut address = self.peer.stream().peer_addr()?;
        address.set_port(self.peer.recv()?);
        let control = TcpStream::connect_timeout(&address, PATIENCE)
            .with_context(|| format!("cannot connect to the target at {address}"))?;
        let job = Job::new(Role::Initiator, work.clone(), self.host);
        supervise(&job, control, &self.peer, timeout)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // This tells a finished session from a killed one. A peer that has left needs no telling.
        let _ = self.peer.send(&Request::End);
    }
}

/// Serves the first `--connect` that arrives, until it has made all its runs.
pub(crate) fn listen(address: &str, host: Host) -> Result<()> {
    let listener = TcpListener::bind(&resolve(address)?[..])
        .with_context(|| format!("cannot listen on {address}"))?;
    eprintln!("listening on {}", listener.local_addr()?);
    let peer = loop {
        let (stream, from) = listener.accept()?;
        match greet(stream) {
            Ok(peer) => break peer,
            Err(error) => eprintln!("ignoring {from}: {error:#}"),
        }
    };
    drop(listener);
    serve(&peer, host)
}

fn serve(peer: &Control, host: Host) -> Result<()> {
    loop {
        // The initiator may wait any time for its output to be read.
        peer.stream().set_read_timeout(None)?;
        let Request::Run { work, timeout } = peer.recv()? else {
            return Ok(());
        };
        let mut address = peer.stream().local_addr()?;
        address.set_port(0);
        let listener = TcpListener::bind(address)?;
        sockopt::set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE))?;
        peer.send(&listener.local_addr()?.port())?;
        let (control, _) = listener.accept().context("the initiator did not connect")?;
        // The limit was inherited from the listener, but the run has its own.
        control.set_read_timeout(None)?;
        let job = Job::new(Role::Target, work, host);
        supervise(&job, control, peer, timeout)?;
    }
}

fn greet(stream: TcpStream) -> Result<Control> {
    stream.set_read_timeout(Some(PATIENCE))?;
    let peer = Control::new(stream)?;
    let theirs = peer.exchange(&GREETING.to_owned())?;
    ensure!(theirs == GREETING, "the peer is {theirs:?}, not {GREETING}");
    Ok(peer)
}

fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let addresses = (address.trim().to_socket_addrs())
        .with_context(|| format!("`{address}` is not a HOST:PORT such as 127.0.0.1:7471"))?;
    Ok(addresses.collect())
}
