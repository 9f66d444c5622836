//! `halo`, `epochs` and `ringpong`: the job's protocols between two ranks.
//!
//! Each command hands [`Plan`]s to a pair of workers, and reports the times of their batches.

pub(crate) mod epochs;
pub(crate) mod halo;
mod plan;
pub(crate) mod ringpong;
mod table;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};

use self::plan::Exercise;
pub(crate) use self::plan::{Plan, Timings};
use crate::session::{self, Session};
use crate::worker::{Cores, Host};

/// What the three commands have in common.
#[derive(Debug, Args)]
struct Common {
    /// The libfabric provider, such as shm, "tcp;ofi_rxm" or "verbs;ofi_rxm"
    #[arg(long, default_value = "tcp;ofi_rxm", value_parser = crate::cli::provider)]
    provider: String,

    /// Rounds in each batch [default: by size]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    iters: Option<u32>,

    /// Batches to time, after one that is not
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u16).range(2..=1000))]
    batches: u16,

    /// Print one JSON object a line in place of the table
    #[arg(long)]
    json: bool,

    /// Where the two ranks run
    #[arg(long, default_value = "apart", ignore_case = true)]
    cores: Cores,

    /// Be the other rank for one --connect, which chooses what is measured
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "connect")]
    listen: Option<String>,

    /// Measure against a --listen in place of a second process on loopback
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,

    /// This host's address on the interface to measure [default: the one that reaches the peer]
    #[arg(long, value_name = "IP")]
    source: Option<IpAddr>,

    /// Give up on a run after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

impl Common {
    /// Runs `measure`, unless this process only serves another's.
    fn with_session(&self, measure: impl FnOnce(&Session) -> Result<()>) -> Result<()> {
        let host = Host {
            cores: self.cores,
            source: self.source,
        };
        let result = match (&self.listen, &self.connect) {
            (Some(address), _) => session::listen(address, host),
            (_, Some(address)) => measure(&Session::connect(address, host)?),
            _ => measure(&Session::local(host)?),
        };
        result.or_else(crate::report::unless_unread)
    }

    fn plan(&self, exercises: Vec<Exercise>, sizes: &[usize]) -> Result<Plan> {
        let plan = Plan {
            provider: self.provider.clone(),
            exercises,
            sizes: sizes.to_vec(),
            iters: self.iters,
            batches: self.batches,
        };
        plan.validate().map(|()| plan)
    }

    fn run(&self, session: &Session, plan: &Plan) -> Result<Timings> {
        session.time(plan, Duration::from_secs(self.timeout.into()))
    }
}
