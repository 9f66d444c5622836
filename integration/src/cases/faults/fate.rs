//! What can befall a peer, and a server of streams for it to befall.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fabric_async::net::{Channel, FabricStream};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::AsyncReadExt;

use crate::cases::streams::support::{MIB, echo, server};
use crate::harness::network::{cut_off, reconnect, start_far};
use crate::harness::{Child, KeptPort, Outcome, Row, roles};

roles![echo_or_lend];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fate {
    Killed,
    Frozen,
    CutOff,
}

/// A process that hears where to listen, and says where it does.
pub(crate) struct Victim {
    row: Row,
    role: &'static str,
    fate: Fate,
    /// `None` while it is dead.
    child: Option<Child>,
    is_paused: bool,
    /// Where one that is killed listens, so that no other case gets its port while it is dead.
    port: Option<KeptPort>,
    pub(crate) address: String,
}

/// The first byte of a stream to `echo_or_lend` says which it is to do.
pub(crate) const ECHO: u8 = b'e';
pub(crate) const LEND: u8 = b'l';

impl Victim {
    pub(crate) async fn start(row: Row, role: &'static str, fate: Fate) -> anyhow::Result<Self> {
        let port = (fate == Fate::Killed).then(|| KeptPort::new(row));
        Self::start_at(row, role, fate, port.transpose()?).await
    }

    pub(crate) async fn read_line(&mut self) -> anyhow::Result<String> {
        self.child.as_mut().expect("it lives").read_line().await
    }

    /// Holds it still between two calls to its provider, ahead of its fate.
    pub(crate) fn pause(&mut self) -> Outcome {
        self.is_paused = true;
        self.child.as_ref().expect("it lives").freeze_at_rest()
    }

    pub(crate) async fn strike(&mut self) -> Outcome {
        let child = self.child.as_ref().expect("it lives");
        match self.fate {
            Fate::Killed => self.child.take().expect("it lives").kill().await,
            Fate::Frozen if self.is_paused => Ok(()),
            Fate::Frozen => child.freeze(),
            Fate::CutOff => cut_off(child).await,
        }
    }

    /// One that was killed starts again at its old address, unless that was a name of shm's.
    pub(crate) async fn come_back(&mut self) -> Outcome {
        match (&self.child, self.fate) {
            (Some(child), Fate::Frozen) => child.thaw(),
            (Some(child), _) => reconnect(child).await,
            (None, _) => {
                *self = Self::start_at(self.row, self.role, self.fate, self.port.take()).await?;
                Ok(())
            }
        }
    }

    async fn start_at(
        row: Row,
        role: &'static str,
        fate: Fate,
        port: Option<KeptPort>,
    ) -> anyhow::Result<Self> {
        let mut child = match fate {
            Fate::CutOff => start_far(row, role)?,
            Fate::Killed | Fate::Frozen => Child::start(row, role)?,
        };
        let place = port.as_ref().map(|port| port.address.to_string());
        child.write_line(place.unwrap_or_default()).await?;
        Ok(Self {
            row,
            role,
            fate,
            address: child.read_line().await?,
            is_paused: false,
            port,
            child: Some(child),
        })
    }
}

/// In a victim: where it is to listen.
pub(super) async fn hear_place(row: Row) -> anyhow::Result<SocketAddr> {
    Ok(Child::hear().await?.parse().unwrap_or(row.any_port()))
}

/// Checks that this process used under a quarter of a core while it awaited `waiting`.
pub(crate) async fn idly<T>(
    what: impl Display,
    waiting: impl Future<Output = T>,
) -> anyhow::Result<T> {
    /// What it takes to start the calls, and to make their errors.
    const WORK: Duration = Duration::from_millis(50);
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (start, before) = (Instant::now(), used()?);
    let output = waiting.await;
    let (time, spent) = (start.elapsed(), used()? - before);
    eprintln!("{what}: waiting used {spent:.1?} in {time:.1?}");
    ensure!(
        spent < WORK + time / 4,
        "waiting used {spent:?} in {time:?}"
    );
    Ok(output)
}

async fn echo_or_lend(row: Row) -> Outcome {
    let listener = server(row)?.bind(hear_place(row).await?).await?;
    println!("{}", listener.local_addr()?);
    let serve = async |mut stream: FabricStream| {
        if stream.read_u8().await? == ECHO {
            return echo(stream).await;
        }
        let mut channel = Channel::new(stream);
        channel.send(vec![7; MIB / 2]).await?;
        println!("lent");
        std::future::pending().await
    };
    loop {
        tokio::spawn(serve(listener.accept().await?.0));
    }
}
