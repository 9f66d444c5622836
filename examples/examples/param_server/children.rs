//! The processes that the program starts for itself. Each has a socket to its parent as standard input.

use std::io::stdin;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdUnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

/// How long children get to end by themselves.
const GRACE: Duration = Duration::from_secs(5);

/// Ranks 1 and up. They are killed when this is dropped, and end by themselves if their parent dies.
pub(crate) struct Children {
    pub(crate) lines: Vec<Line>,
    /// Each takes the reason for a kill.
    triggers: Vec<Option<oneshot::Sender<String>>>,
    endings: JoinSet<()>,
    /// In the order in which they happened.
    deaths: watch::Receiver<Vec<Death>>,
}

#[derive(Clone)]
pub(crate) struct Death {
    pub(crate) rank: usize,
    pub(crate) cause: String,
}

/// One end of the socket between a parent and a child.
pub(crate) struct Line(BufReader<UnixStream>);

impl Children {
    pub(crate) fn start(count: usize) -> Result<Self> {
        let (mut lines, mut triggers, mut endings) = (Vec::new(), Vec::new(), JoinSet::new());
        let (record, deaths) = watch::channel(Vec::new());
        for rank in 1..=count {
            let (ours, theirs) = StdUnixStream::pair()?;
            let mut child = Command::new(std::env::current_exe()?)
                .args(["--child", &rank.to_string()])
                .args(std::env::args_os().skip(1))
                .stdin(OwnedFd::from(theirs))
                // Ctrl-C then reaches only the parent, which needs them for its last checkpoint.
                .process_group(0)
                .kill_on_drop(true)
                .spawn()
                .with_context(|| format!("cannot start rank {rank}"))?;
            let (trigger, kill) = oneshot::channel();
            let record = record.clone();
            endings.spawn(async move {
                let cause = tokio::select! {
                    status = child.wait() => status.map(|status| status.to_string()),
                    Ok(reason) = kill => child.kill().await.map(|()| format!("killed: {reason}")),
                };
                let cause = cause.unwrap_or_else(|error| error.to_string());
                record.send_modify(|deaths| deaths.push(Death { rank, cause }));
            });
            lines.push(Line::new(ours)?);
            triggers.push(Some(trigger));
        }
        Ok(Self {
            lines,
            triggers,
            endings,
            deaths,
        })
    }

    /// Waits until one is dead whose rank is `wanted`.
    pub(crate) fn death_of<F: Fn(usize) -> bool>(
        &self,
        wanted: F,
    ) -> impl Future<Output = Death> + use<F> {
        let mut deaths = self.deaths.clone();
        async move {
            let find = |all: &[Death]| all.iter().find(|death| wanted(death.rank)).cloned();
            let found =
                (deaths.wait_for(|all| find(all).is_some()).await.ok()).and_then(|all| find(&all));
            match found {
                Some(death) => death,
                None => std::future::pending().await,
            }
        }
    }

    pub(crate) fn kill(&mut self, rank: usize, reason: String) {
        if let Some(trigger) = self.triggers[rank - 1].take() {
            // It fails if the child is dead already.
            let _ = trigger.send(reason);
        }
    }

    /// Hangs up, and waits for them to end.
    pub(crate) async fn dismiss(&mut self) {
        self.lines.clear();
        let all = async { while self.endings.join_next().await.is_some() {} };
        if tokio::time::timeout(GRACE, all).await.is_err() {
            self.endings.shutdown().await;
        }
    }
}

impl Line {
    pub(crate) fn to_parent() -> Result<Self> {
        Self::new(stdin().as_fd().try_clone_to_owned()?.into())
    }

    fn new(socket: StdUnixStream) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self(BufReader::new(UnixStream::from_std(socket)?)))
    }

    /// If the other end is gone, `hear` will tell.
    pub(crate) async fn say(&mut self, text: &str) {
        let _ = self.0.write_all(format!("{text}\n").as_bytes()).await;
    }

    /// Gives `None` if the other end is gone.
    pub(crate) async fn hear(&mut self) -> Option<String> {
        (&mut self.0).lines().next_line().await.ok()?
    }
}
