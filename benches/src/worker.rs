//! The process that makes one side of one run.
//!
//! Its argument is a [`Job`], its standard input is the control connection to the other worker,
//! and its standard output is an [`Outcome`].

use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustix::process::{
    Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::case::{Case, Role};
use crate::control::{Control, PeerGone};
use crate::load::{self, Load};
use crate::one_sided::{Plan, Timings};
use crate::paths::{Side, Via};
use crate::stats::Summary;

/// The settings that each host chooses for itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Host {
    pub(crate) cores: Cores,
    pub(crate) source: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Cores {
    /// Each side is pinned to a core of its own
    #[default]
    Apart,
    /// Both are pinned to one
    Same,
    /// Neither is pinned
    Any,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) role: Role,
    work: Work,
    host: Host,
    coordinator: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Work {
    Transfers(Via, Case),
    OneSided(Plan),
    Load(load::Plan),
    Pages(crate::pages::Plan),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Transfers(Summary),
    OneSided(Timings),
    Load(Load),
    Pages(f64),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done(Report),
    Failed(String),
    /// Stopped only because the other side did.
    Abandoned,
}

impl Job {
    pub(crate) fn new(role: Role, work: Work, host: Host) -> Self {
        Self {
            role,
            work,
            host,
            coordinator: std::process::id(),
        }
    }
}

pub(crate) fn main(job: &str) -> Result<()> {
    let job = serde_json::from_str(job).context("only fabric-bench itself starts a worker")?;
    let outcome = match run(job) {
        Ok(report) => Outcome::Done(report),
        Err(error) if error.is::<PeerGone>() => Outcome::Abandoned,
        Err(error) => Outcome::Failed(format!("{error:#}")),
    };
    println!("\n{}", serde_json::to_string(&outcome)?);
    Ok(())
}

/// The cores in the inherited mask.
pub(crate) fn cores() -> Result<Vec<usize>> {
    let mask = sched_getaffinity(None).context("cannot read the CPU mask")?;
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core));
    Ok(cores.collect())
}

fn run(job: Job) -> Result<Report> {
    set_parent_process_death_signal(Some(Signal::TERM))?;
    let orphaned = std::os::unix::process::parent_id() != job.coordinator;
    ensure!(!orphaned, PeerGone);

    match job.host.cores {
        Cores::Apart => pin(job.role)?,
        Cores::Same => pin(Role::Initiator)?,
        Cores::Any => {}
    }
    // Thousands of links need more descriptors than a shell allows by default.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    let stream = TcpStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let reaches_peer = stream.local_addr()?.ip().to_canonical();
    let side = Side {
        role: job.role,
        source: job.host.source.unwrap_or(reaches_peer),
        control: Control::new(stream)?,
    };
    let (via, case) = match job.work {
        Work::Transfers(via, case) => (via, case),
        Work::OneSided(plan) => return plan.run(&side).map(Report::OneSided),
        Work::Load(plan) => return plan.run(side).map(Report::Load),
        Work::Pages(plan) => return plan.run(side).map(Report::Pages),
    };
    // The target's case came over the network.
    via.check(&case)?;
    let rounds = case.rounds();
    let samples = via.run(case, side)?;
    let timed = samples.rounds.len() as u64;
    ensure!(
        job.role == Role::Target || timed == rounds,
        "the path timed {timed} rounds of {rounds}"
    );
    Ok(Report::Transfers(samples.into()))
}

/// Pins this thread, and so every thread that it starts later.
pub(crate) fn pin(role: Role) -> Result<()> {
    let cores = cores()?;
    let core = cores[usize::from(role == Role::Target) % cores.len()];
    let mut mask = CpuSet::new();
    mask.set(core);
    sched_setaffinity(None, &mask).with_context(|| format!("cannot pin to core {core}"))
}
