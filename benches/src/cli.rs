//! The command line and its defaults.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::ArgPredicate;
use clap::{Args, Parser, Subcommand, value_parser};

use crate::case::{
    ATOMIC_SIZE, Case, EndpointKind, Memory, Mode, Op, Policy, RECEIVE_DEPTH, Setting, WINDOW,
};
use crate::paths::Via;
use crate::size::Sizes;
use crate::worker::{Cores, Host};

/// Measures transfers between two processes, on this host or on two
#[derive(Debug, Parser)]
#[command(version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Which libfabric and providers this host has, the default choices, and problems with their remedies
    Info(crate::info::Options),
    /// Tests a provider on this host, between two hosts or under a launcher, and explains each failure
    Check(crate::check::Options),
    /// One side of one case of a check
    #[command(hide = true)]
    CheckSide { order: String },
    /// One operation at a time; p50 and p99 are half the round trip
    Latency(Options),
    /// 64 operations at a time, small by default; p50 and p99 are a window's time per operation
    Rate(Options),
    /// The same as rate, with large operations by default
    Bandwidth(Options),
    /// Requests from many tasks or on many links, each echoed; p50 and p99 are half the round trip
    Echo(EchoOptions),
    /// Calls at fixed rates on a stream, with their latency and both sides' processor time, beside Tokio TCP
    Load(crate::load::Options),
    /// Writes of scattered pages through a session, which are checked
    Pages(crate::pages::Options),
    /// Latency, rate and bandwidth on every path, beside fi_pingpong and ucx_perftest, as a table and plots
    Compare(crate::compare::Options),
    /// All-reduce and other collectives on this host, beside MPICH's
    Allreduce(crate::allreduce::Options),
    /// One rank of an all-reduce
    #[command(hide = true)]
    AllreduceRank(crate::allreduce::rank::Work),
    /// A halo step between two ranks, beside a bare write with immediate data each way
    Halo(crate::one_sided::halo::Options),
    /// Epochs of puts under each protocol, beside tagged messages
    Epochs(crate::one_sided::epochs::Options),
    /// Ping-pong and one-way rate through rings
    Ringpong(crate::one_sided::ringpong::Options),
    /// One side of one run
    #[command(hide = true)]
    Worker { job: String },
}

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// The libfabric provider, such as tcp, local, verbs or "tcp;ofi_rxm"
    #[arg(long, default_value = "tcp", value_parser = provider)]
    provider: String,

    /// The endpoint type [default: msg where the provider has it for the operation, else rdm]
    #[arg(long, ignore_case = true)]
    endpoint: Option<EndpointKind>,

    /// The operation
    #[arg(long, default_value = "send", ignore_case = true)]
    op: Op,

    /// Where the buffers of reads and writes are: one place for both sides, or the initiator's and the
    /// target's, separated by a comma [default: host]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    memory: Vec<Memory>,

    /// The paths to measure, separated by commas; each is compared with the first. With --memory, the
    /// default is tokio
    #[arg(
        long,
        default_value = "raw,executor,tokio",
        default_value_if("memory", ArgPredicate::IsPresent, "tokio"),
        value_delimiter = ',',
        ignore_case = true
    )]
    pub(crate) via: Vec<Via>,

    /// Bytes in each operation: 64, 4k, 1MiB, the powers of two in a range such as 64..1M, or a
    /// list of these. Units are binary [default: 64; 1MiB for bandwidth; 8 for atomics]
    #[arg(long)]
    size: Option<Sizes>,

    /// Operations to time in each run; rate and bandwidth round it up to a multiple of 64
    /// [default: by size, up to 100000 for latency and 500000 otherwise]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,

    /// Operations to issue before timing starts [default: a tenth of --iters, at least 16]
    #[arg(long)]
    warmup: Option<u64>,

    /// Runs of each path, interleaved, each in fresh processes; the figures are their medians
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub(crate) runs: u32,

    /// Print one JSON object a line in place of the table
    #[arg(long)]
    pub(crate) json: bool,

    /// Where the two sides run
    #[arg(long, default_value = "apart", ignore_case = true)]
    cores: Cores,

    /// The domains' policy
    #[arg(long, default_value = "adaptive", ignore_case = true)]
    policy: Policy,

    /// Threads of Tokio's runtime [default: one for each core that a side may use]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1024))]
    workers: Option<u16>,

    /// With --op tagged, receives to post first, which nothing matches
    #[arg(long, default_value_t = 0, value_name = "COUNT")]
    posted_tags: usize,

    /// Be the target for one --connect, which chooses what is measured
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "connect")]
    pub(crate) listen: Option<String>,

    /// Measure against a --listen in place of a second process on loopback
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) connect: Option<String>,

    /// This host's address on the interface to measure [default: the one that reaches the peer]
    #[arg(long, value_name = "IP")]
    source: Option<IpAddr>,

    /// Give up on a run after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

#[derive(Debug, Args)]
pub(crate) struct EchoOptions {
    #[command(flatten)]
    pub(crate) common: Options,

    /// Links between the two sides; those that no task uses stay idle
    #[arg(long, default_value = "1")]
    links: NonZeroUsize,

    /// Tasks that ask at the same time, dealt out over the links
    #[arg(long, default_value = "1")]
    tasks: NonZeroUsize,

    /// The silence before each timed request; give --iters too
    #[arg(long, default_value_t = 0, value_name = "MILLISECONDS")]
    gap: u32,
}

impl EchoOptions {
    pub(crate) fn setting(&self) -> Setting {
        Setting {
            links: self.links.get(),
            tasks: self.tasks.get(),
            gap: Duration::from_millis(self.gap.into()),
            ..self.common.setting()
        }
    }
}

impl Options {
    pub(crate) fn setting(&self) -> Setting {
        Setting {
            policy: self.policy,
            workers: self.workers.map(usize::from),
            posted_tags: self.posted_tags,
            ..Setting::default()
        }
    }

    /// One case for each size, all checked before the first is run.
    pub(crate) fn cases(&self, mode: Mode, setting: Setting) -> Result<Vec<Case>> {
        let sizes = match (&self.size, self.op, mode) {
            (Some(sizes), ..) => sizes.as_slice(),
            (None, Op::Atomic, _) => &[ATOMIC_SIZE],
            (None, _, Mode::Bandwidth) => &[1 << 20],
            (None, ..) => &[64],
        };
        let memory = match self.memory[..] {
            [] => [Memory::Host; 2],
            [both] => [both; 2],
            [initiator, target] => [initiator, target],
            _ => bail!("--memory names one place or two"),
        };
        let case = |&size| {
            let iters = self.iters.unwrap_or_else(|| default_iters(mode, size));
            let case = Case {
                mode,
                provider: self.provider.clone(),
                endpoint: (self.endpoint)
                    .unwrap_or_else(|| default_endpoint(&self.provider, self.op)),
                op: self.op,
                memory,
                size,
                iters,
                // Enough to use every receive buffer once.
                warmup: (self.warmup).unwrap_or((iters / 10).max(RECEIVE_DEPTH as u64)),
                setting,
            };
            self.via.iter().try_for_each(|via| via.check(&case))?;
            Ok(case)
        };
        sizes.iter().map(case).collect()
    }

    pub(crate) fn host(&self) -> Host {
        Host {
            cores: self.cores,
            source: self.source,
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}

pub(crate) fn default_endpoint(provider: &str, op: Op) -> EndpointKind {
    match (provider, op) {
        ("tcp" | "net" | "verbs", Op::Send | Op::Write | Op::Read) | ("sockets", _) => {
            EndpointKind::Msg
        }
        _ => EndpointKind::Rdm,
    }
}

/// Aims at about a second on loopback.
pub(crate) fn default_iters(mode: Mode, size: usize) -> u64 {
    let by_volume = (1 << 30) / size as u64;
    match mode {
        Mode::Latency | Mode::Echo => by_volume.clamp(20, 100_000),
        Mode::Rate | Mode::Bandwidth => (2 * by_volume).clamp(2 * WINDOW as u64, 500_000),
    }
}

pub(crate) fn provider(text: &str) -> Result<String> {
    let name = text.trim().to_ascii_lowercase();
    ensure!(!name.is_empty(), "expected a name such as tcp or shm");
    Ok(name)
}
