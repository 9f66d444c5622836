//! Collectives on the library and on MPICH, each started by MPICH's `mpiexec` on this host.

pub(crate) mod rank;

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use tempfile::TempDir;

use self::rank::Collective;
use crate::case::name;
use crate::size::{self, Sizes};

const MPICH_PROGRAM: &str = include_str!("mpich.c");
const NEEDS_MPICH: &str = "this needs MPICH (in Debian, the packages mpich and libmpich-dev)";

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// The libfabric provider. MPICH is run on shared memory beside local and shm, and on TCP beside any other
    #[arg(long, default_value = "local", value_parser = crate::cli::provider)]
    provider: String,

    /// The collectives to measure, separated by commas
    #[arg(
        long,
        default_value = "allreduce",
        value_delimiter = ',',
        ignore_case = true
    )]
    collective: Vec<Collective>,

    /// The number of ranks, each pinned to a core if there are enough
    #[arg(long, short = 'n', default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    ranks: u16,

    /// Bytes of doubles on each rank, in multiples of 8 and rounded up to equal shares: a size, a range such as 8..1M, or a list of these
    #[arg(long, default_value = "8,16MiB")]
    size: Sizes,

    /// The implementations to measure, separated by commas; each is compared with the first
    #[arg(
        long,
        default_value = "mpich,library",
        value_delimiter = ',',
        ignore_case = true
    )]
    via: Vec<Via>,

    /// Calls to time in each run, after a tenth as many [default: by size, up to 100000]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    iters: Option<u32>,

    /// Runs of each, interleaved, in fresh processes; the figures are their medians
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    runs: u32,

    /// Print one JSON object a line in place of the table
    #[arg(long)]
    json: bool,

    /// Give up on a run after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Via {
    Mpich,
    Library,
}

/// The field names are the JSON format.
#[derive(Serialize)]
struct Row<'a> {
    benchmark: Collective,
    provider: &'a str,
    ranks: u16,
    via: Via,
    size: usize,
    iters: u32,
    runs: u32,
    /// The time of one call on the slowest rank.
    mean_ns: f64,
    mean_ratio: f64,
}

pub(crate) fn main(options: &Options) -> Result<()> {
    for &size in options.size.as_slice() {
        let is_valid = size % 8 == 0 && i32::try_from(size / 8).is_ok();
        ensure!(
            is_valid,
            "a size is a multiple of 8 below 16 GiB, and {size} is not"
        );
    }
    let directory = TempDir::new()?;
    let mpich = directory.path().join("mpich");
    if options.via.contains(&Via::Mpich) {
        let source = mpich.with_extension("c");
        fs::write(&source, MPICH_PROGRAM)?;
        let mut compiler = Command::new(tool("mpicc"));
        let status = compiler
            .args(["-O3", "-o"])
            .args([&mpich, &source])
            .status();
        ensure!(
            status.context(NEEDS_MPICH)?.success(),
            "mpicc failed; {NEEDS_MPICH}"
        );
    }

    let mut collectives = options.collective.iter();
    let measured = collectives.try_for_each(|&collective| measure(options, collective, &mpich));
    measured.or_else(crate::report::unless_unread)
}

fn measure(options: &Options, collective: Collective, mpich: &Path) -> Result<()> {
    let mut heading = (!options.json).then(|| {
        let (ranks, provider) = (options.ranks, &options.provider);
        format!(
            "{} of {ranks} ranks on {provider}\n{}",
            name(collective),
            line(["size", "via", "mean us", "ratio"].map(String::from))
        )
    });
    for &size in options.size.as_slice() {
        let iters = (options.iters).unwrap_or(((1 << 30) / size).clamp(10, 100_000) as u32);
        let mut means = vec![Vec::new(); options.via.len()];
        for _ in 0..options.runs {
            for (&via, means) in options.via.iter().zip(&mut means) {
                let mut command = options.launcher();
                match via {
                    Via::Mpich => command.arg(mpich),
                    Via::Library => command
                        .arg(env::current_exe()?)
                        .args(["allreduce-rank", &options.provider]),
                };
                let count = match collective {
                    Collective::Allreduce | Collective::Broadcast => size / 8,
                    _ => (size / 8).next_multiple_of(options.ranks.into()),
                };
                command
                    .arg(name(collective))
                    .args([count, iters as usize / 10 + 1, iters as usize].map(|n| n.to_string()));
                means.push(elapsed_ns(command, via).with_context(|| name(via))? / f64::from(iters));
            }
        }
        let medians: Vec<_> = means.into_iter().map(crate::stats::median).collect();
        let mut text = heading.take().unwrap_or_default();
        for (&via, &mean_ns) in options.via.iter().zip(&medians) {
            let row = Row {
                benchmark: collective,
                provider: &options.provider,
                ranks: options.ranks,
                via,
                size,
                iters,
                runs: options.runs,
                mean_ns,
                mean_ratio: mean_ns / medians[0],
            };
            text += &if options.json {
                serde_json::to_string(&row)? + "\n"
            } else {
                row.line()
            };
        }
        io::stdout().write_all(text.as_bytes())?;
    }
    Ok(())
}

impl Options {
    /// `mpiexec`, with itself, libfabric and MPICH's UCX kept to loopback.
    fn launcher(&self) -> Command {
        let mut command = Command::new(tool("mpiexec"));
        command.args([
            "-launcher",
            "fork",
            "-hosts",
            "127.0.0.1",
            "-localhost",
            "127.0.0.1",
        ]);
        command.args(["-n", &self.ranks.to_string()]);
        if thread::available_parallelism().is_ok_and(|cores| cores.get() >= self.ranks.into()) {
            command.args(["-bind-to", "hwthread"]);
        }
        command.env("MPIEXEC_TIMEOUT", self.timeout.to_string());
        command.envs([("FI_TCP_IFACE", "lo"), ("FI_SOCKETS_IFACE", "lo")]);
        match &*self.provider {
            "local" | "shm" => command.env("UCX_TLS", "self,sm"),
            _ => command.envs([
                ("UCX_TLS", "self,tcp"),
                ("UCX_NET_DEVICES", "lo"),
                ("MPIR_CVAR_NOLOCAL", "1"),
            ]),
        };
        command
    }
}

impl Row<'_> {
    fn line(&self) -> String {
        let (mean, ratio) = (self.mean_ns / 1e3, self.mean_ratio);
        line([
            size::format(self.size),
            name(self.via),
            format!("{mean:.3}"),
            format!("{ratio:.3}"),
        ])
    }
}

fn line(cells: [String; 4]) -> String {
    cells.map(|cell| format!(" {cell:>10}")).concat() + "\n"
}

fn elapsed_ns(mut job: Command, via: Via) -> Result<f64> {
    let job = job.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut job = job.context(NEEDS_MPICH)?;
    let output = job.stdout.take().context("mpiexec has no output")?;
    let (mut text, mut figure) = (String::new(), None);
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        // UCX prints its warnings here too.
        if let (None, Ok(elapsed)) = (figure, line.parse::<u64>()) {
            figure = Some(elapsed);
            if via == Via::Mpich {
                kill_process(Pid::from_child(&job), Signal::TERM)?;
            }
        }
        text += &(line + "\n");
    }
    let status = job.wait()?;
    let was_ended_here = via == Via::Mpich && figure.is_some();
    ensure!(
        status.success() || was_ended_here,
        "mpiexec ended with {status}\n{}",
        text.trim()
    );
    Ok(figure.with_context(|| format!("rank 0 gave no figure\n{text}"))? as f64)
}

/// MPICH's own program of this name. On Debian the plain name may be Open MPI's.
fn tool(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut own = env::split_paths(&path).map(|directory| directory.join(format!("{name}.mpich")));
    own.find(|file| file.exists()).unwrap_or(name.into())
}
