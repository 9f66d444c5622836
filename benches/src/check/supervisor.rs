//! Runs one side of each case in a process of its own, and carries that process's lines to the other side.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{Framed, LinesCodec};

use super::report::{Host, Outcome, Pair, Row};
use super::side::{Job, Line, Order, Place};

const VERSION: u32 = 1;
const LONGEST_LINE: usize = 1 << 16;
/// How long the other supervisor gets beyond a case's limit, also to discover providers.
const GRACE: Duration = Duration::from_secs(30);
/// How long a process that is done has to exit, before it is killed.
const TEARDOWN: Duration = Duration::from_secs(1);

pub(super) struct Supervisor {
    link: Framed<TcpStream, LinesCodec>,
    place: Place,
    limit: Duration,
    /// This one, and the other.
    hosts: [Host; 2],
}

#[derive(Serialize, Deserialize)]
enum Message {
    Hello(u32, Host),
    Start(Job),
    Line(Line),
    /// The outcome once the process has closed everything, which can still crash it.
    Ended(Outcome),
    End,
}

impl Supervisor {
    pub(super) async fn meet(stream: TcpStream, place: Place, limit: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        let own = Host::describe(&place);
        let link = Framed::new(stream, LinesCodec::new_with_max_length(LONGEST_LINE));
        let mut this = Self {
            link,
            place,
            limit,
            hosts: [own.clone(), own.clone()],
        };
        this.send(&Message::Hello(VERSION, own)).await?;
        match this
            .recv()
            .await
            .context("the other side is not `fabric-bench check`")?
        {
            Message::Hello(VERSION, other) => this.hosts[1] = other,
            _ => bail!("the other side has another version of `fabric-bench check`"),
        }
        Ok(this)
    }

    /// Runs the cases until the other host is lost. The rows before that are kept, since they say what led to it.
    pub(super) async fn lead(mut self, jobs: impl IntoIterator<Item = Job>) -> Pair {
        let mut rows = Vec::new();
        for job in jobs {
            let start = Instant::now();
            let outcomes = async {
                self.send(&Message::Start(job.clone())).await?;
                self.run(job.clone(), true).await
            };
            let outcomes = outcomes.await;
            let is_lost = outcomes.is_err();
            let outcomes = outcomes.unwrap_or_else(|error| {
                [Outcome::interrupted(&error), Outcome::Passed(String::new())]
            });
            rows.push(Row::new(job, outcomes, start.elapsed()));
            if is_lost {
                break;
            }
        }
        // The result stands, whether or not the other side hears this.
        _ = self.send(&Message::End).await;
        Pair {
            hosts: self.hosts,
            ranks: None,
            rows,
        }
    }

    pub(super) async fn serve(mut self) -> Result<()> {
        loop {
            match self.recv().await? {
                Message::Start(job) => _ = self.run(job, false).await?,
                Message::End => return Ok(()),
                _ => bail!("the other side is out of step"),
            }
        }
    }

    /// Gives this side's outcome and the other's. The process lives until both are known, since the other may need it.
    async fn run(&mut self, job: Job, is_initiator: bool) -> Result<[Outcome; 2]> {
        ensure!(
            job.limit.as_secs() <= u16::MAX.into(),
            "the time limit is too long"
        );
        self.limit = job.limit;
        let order = Order {
            job,
            place: self.place.clone(),
            is_initiator,
        };
        let log = tempfile::NamedTempFile::new()?;
        let mut child = Command::new(std::env::current_exe()?)
            .args(["check-side", &serde_json::to_string(&order)?])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log.reopen()?)
            .kill_on_drop(true)
            .spawn()?;
        let mut input = child.stdin.take().context("it has no input")?;
        let mut output =
            BufReader::new(child.stdout.take().context("it has no output")?).split(b'\n');
        let mut deadline = std::pin::pin!(sleep(self.limit));
        let (mut ours, mut theirs, mut is_killed) = (None, None, false);
        while ours.is_none() || theirs.is_none() {
            let outcome = tokio::select! {
                message = self.recv(), if theirs.is_none() => match message? {
                    Message::Line(Line::ToPeer(value)) => {
                        // A process that has ended is found out by its output.
                        _ = input.write_all(format!("{value}\n").as_bytes()).await;
                        continue;
                    }
                    Message::Line(Line::Done(outcome)) => match theirs.insert(outcome) {
                        Outcome::Passed(_) => continue,
                        _ if ours.is_some() => continue,
                        _ => Outcome::Passed(String::new()),
                    },
                    _ => bail!("the other side is out of step"),
                },
                line = output.next_segment(), if ours.is_none() => match line?.map(|line| serde_json::from_slice(&line)) {
                    Some(Ok(Line::Done(outcome))) => outcome,
                    Some(Ok(Line::Kill)) => {
                        child.kill().await?;
                        is_killed = true;
                        self.send(&Message::Line(Line::ToPeer(().into()))).await?;
                        Outcome::Passed(String::new())
                    }
                    Some(Ok(line)) => {
                        self.send(&Message::Line(line)).await?;
                        continue;
                    }
                    // Providers print there too.
                    Some(Err(_)) => continue,
                    None => Outcome::crashed(child.wait().await?, &std::fs::read(log.path())?),
                },
                () = &mut deadline, if ours.is_none() => Outcome::hung(self.limit),
            };
            self.send(&Message::Line(Line::Done(outcome.clone())))
                .await?;
            ours = Some(outcome);
        }
        // An orderly end lets shm remove its files.
        drop(input);
        let ours = match (ours, timeout(TEARDOWN, child.wait()).await) {
            (Some(Outcome::Passed(_)), Ok(Ok(status))) if !status.success() && !is_killed => {
                Outcome::crashed(status, &std::fs::read(log.path())?)
            }
            (ours, _) => ours.expect("the loop has ended"),
        };
        self.send(&Message::Ended(ours.clone())).await?;
        match self.recv().await? {
            Message::Ended(theirs) => Ok([ours, theirs]),
            _ => bail!("the other side is out of step"),
        }
    }

    async fn send(&mut self, message: &Message) -> Result<()> {
        self.link
            .send(serde_json::to_string(message)?)
            .await
            .context("the other side has gone")
    }

    async fn recv(&mut self) -> Result<Message> {
        let line = timeout(self.limit + GRACE, self.link.next())
            .await
            .context("the other side is silent")?;
        Ok(serde_json::from_str(
            &line.context("the other side has gone")??,
        )?)
    }
}
