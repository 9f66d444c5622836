//! Writes of scattered pages through a session, as a KV cache makes them.

use std::io::{Write, stdout};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use fabric_async::transfer::{Pages, Pool, RemoteLease, Session, SessionListener};
use serde::{Deserialize, Serialize};

use crate::case::Role;
use crate::paths::{Side, stream_builders};
use crate::size::Sizes;
use crate::stats::median;
use crate::worker::{Cores, Host};

/// The pool has this many times as many pages as one write, so that few of them are neighbours.
const SPREAD: usize = 2;
const MAX_BYTES: usize = 16 << 30;

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// The session's transport: socket or a provider
    #[arg(long, default_value = "tcp", value_parser = crate::cli::provider)]
    provider: String,

    /// Bytes in each page: 4k, the powers of two in a range such as 1k..1M, or a list of these
    #[arg(long, default_value = "4KiB")]
    page_size: Sizes,

    /// Pages in each write
    #[arg(long, default_value_t = 4096, value_parser = value_parser!(u32).range(1..=1 << 24))]
    pages: u32,

    /// Writes to time in each run, after two that are not timed
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    iters: u32,

    /// Runs of each size, each in fresh processes; the figure is their median
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    runs: u32,

    /// Where the two sides run
    #[arg(long, default_value = "apart", ignore_case = true)]
    cores: Cores,

    /// Measure against a `fabric-bench latency --listen` in place of a second process on loopback
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,

    /// Give up on a run after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    timeout: u32,

    /// Print one JSON object a line in place of the table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    provider: String,
    page_size: usize,
    pages: usize,
    iters: u32,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
    /// Of the median write, from its call until the target has confirmed every byte.
    bytes_per_s: f64,
}

pub(crate) fn main(options: &Options) -> Result<()> {
    let plan = |&page_size: &usize| Plan {
        provider: options.provider.clone(),
        page_size,
        pages: options.pages as usize,
        iters: options.iters,
    };
    let plans = Vec::from_iter(options.page_size.as_slice().iter().map(plan));
    plans.iter().try_for_each(Plan::check)?;
    let host = Host {
        cores: options.cores,
        source: None,
    };
    let session = match &options.connect {
        Some(address) => crate::session::Session::connect(address, host)?,
        None => crate::session::Session::local(host)?,
    };
    for plan in &plans {
        let run = |_| session.pages(plan, Duration::from_secs(options.timeout.into()));
        let seconds = median((0..options.runs).map(run).collect::<Result<_>>()?);
        let bytes_per_s = (plan.pages * plan.page_size) as f64 / seconds;
        match options.json {
            true => writeln!(
                stdout(),
                "{}",
                serde_json::to_string(&Row { plan, bytes_per_s })?
            )?,
            false => writeln!(
                stdout(),
                "{} scattered pages of {} B on {}: {:.3} ms, {:.2} GB/s",
                plan.pages,
                plan.page_size,
                plan.provider,
                seconds * 1e3,
                bytes_per_s / 1e9
            )?,
        }
    }
    Ok(())
}

impl Plan {
    fn check(&self) -> Result<()> {
        let len = self.page_size.saturating_mul(self.pages);
        ensure!(
            (1..=MAX_BYTES).contains(&len),
            "a write must have from 1 to {MAX_BYTES} bytes"
        );
        Ok(())
    }

    /// Gives the seconds of the median write, which are zero at the target.
    pub(crate) fn run(self, side: Side) -> Result<f64> {
        self.check()?;
        let runtime = tokio::runtime::Runtime::new()?;
        let measure = async move {
            let pages = self.scattered(side.role as u64).await?;
            let (server, client) = stream_builders(&self.provider);
            if side.role == Role::Initiator {
                let builder =
                    Session::builder().rail_with(side.control.recv::<SocketAddr>()?, client);
                return self.write(builder.connect().await?, pages).await;
            }
            let listener = SessionListener::new([server.bind((side.source, 0)).await?])?;
            side.control.send(&listener.local_addr())?;
            self.check_writes(listener.accept().await?, pages)
                .await
                .map(|()| 0.0)
        };
        runtime.block_on(runtime.spawn(measure))?
    }

    async fn scattered(&self, seed: u64) -> Result<Pages> {
        let pool = Pool::new(self.page_size, SPREAD * self.pages).await?;
        let mut indices = Vec::from_iter(0..pool.capacity());
        fastrand::Rng::with_seed(seed).shuffle(&mut indices);
        Ok(pool.try_take(indices.into_iter().take(self.pages))?)
    }

    fn rounds(&self) -> u64 {
        u64::from(self.iters) + 2
    }

    async fn write(&self, session: Session, mut pages: Pages) -> Result<f64> {
        let mut seconds = Vec::new();
        for page in 0..self.pages {
            pages.page_mut(0, page)?.fill(fill_of(page));
        }
        for round in 0..self.rounds() {
            for page in 0..self.pages {
                pages.page_mut(0, page)?[0] = round as u8;
            }
            let remote =
                RemoteLease::from_bytes(&session.recv().await?.context("the target has gone")?)?;
            let start = Instant::now();
            session.write(&pages, remote).await?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        Ok(median(seconds.split_off(2)))
    }

    /// Each write must have reached each page. Every byte is checked after the last, since that would disturb the caches.
    async fn check_writes(&self, session: Session, mut pages: Pages) -> Result<()> {
        for round in 0..self.rounds() {
            let lease = session.lease(pages);
            session.send(&lease.remote()?.to_bytes()).await?;
            pages = lease.await?;
            for page in 0..self.pages {
                let (first, rest) = pages.page(0, page)?.split_at(1);
                let is_whole =
                    round + 1 < self.rounds() || rest.iter().all(|&byte| byte == fill_of(page));
                ensure!(first == [round as u8] && is_whole, "page {page} is damaged");
            }
        }
        Ok(())
    }
}

fn fill_of(page: usize) -> u8 {
    (page % 251) as u8 + 1
}
