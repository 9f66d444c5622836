//! The whole comparison in one command: a table, and plots against size.

mod plot;
mod stock;
mod table;
mod trials;

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressStyle};

use self::stock::Stock;
use self::trials::{Contender, Part, Program, Trial};
use crate::case::{Case, Mode};
use crate::session::Session;
use crate::size::Sizes;
use crate::stats::{self, Figures};
use crate::worker::Host;

const RUN_LIMIT: Duration = Duration::from_secs(120);

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// The providers, separated by commas
    #[arg(long, default_value = "tcp,local", value_delimiter = ',', value_parser = crate::cli::provider)]
    provider: Vec<String>,

    /// The parts to run, separated by commas
    #[arg(
        long,
        default_value = "paths,growth,unkind,plots",
        value_delimiter = ',',
        ignore_case = true
    )]
    only: Vec<Part>,

    /// The sizes in the plots
    #[arg(long, default_value = "64,1k,16k,256k,1M")]
    size: Sizes,

    /// Runs of each path, interleaved; the figures are their medians
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..))]
    runs: u32,

    /// Divide the length of each run by this
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    shorten: u32,

    /// The directory for table.md and the plots
    #[arg(long, value_name = "DIRECTORY", default_value = "bench")]
    out: PathBuf,
}

/// What a contender did in a trial. Other programs report less than ours.
#[derive(Clone, Copy, Debug)]
struct Reading {
    msgs_per_s: f64,
    p50_ns: Option<f64>,
    p99_ns: Option<f64>,
    cpu_ns_per_msg: Option<f64>,
    resident_bytes: Option<f64>,
    /// The least p50 of all its runs, and their highest rate.
    best_p50_ns: Option<f64>,
    best_msgs_per_s: f64,
}

/// A trial with the median reading of each contender, in their order.
struct Outcome {
    trial: Trial,
    readings: Vec<Reading>,
}

pub(crate) fn main(options: &Options) -> Result<()> {
    let out = &options.out;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let (installed, missing): (Vec<_>, Vec<_>) = Stock::ALL
        .into_iter()
        .partition(|stock| stock.is_installed());
    for stock in &missing {
        eprintln!("warning: {}", stock.absence());
    }
    let trials = trials::all(options, &installed);
    for contender in trials.iter().flat_map(|trial| &trial.contenders) {
        if let Program::Own(via) = contender.program {
            via.check(&contender.case)?;
        }
    }

    let contenders: usize = trials.iter().map(|trial| trial.contenders.len()).sum();
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} runs, {eta} left: {msg:32}")?;
    let progress = ProgressBar::new(contenders as u64 * u64::from(options.runs)).with_style(style);
    let measure = |trial| measure(trial, options.runs, &progress);
    let outcomes = trials
        .into_iter()
        .map(measure)
        .collect::<Result<Vec<_>>>()?;
    progress.finish_and_clear();

    let table = table::render(&outcomes, options.runs, &missing);
    print!("{table}");
    let file = out.join("table.md");
    fs::write(&file, table).with_context(|| format!("cannot write {}", file.display()))?;
    let is_plotted = options.only.contains(&Part::Plots);
    for provider in options.provider.iter().filter(|_| is_plotted) {
        for mode in [Mode::Latency, Mode::Bandwidth] {
            plot::draw(&outcomes, provider, mode, out)?;
        }
    }
    eprintln!("the results are in {}", out.display());
    Ok(())
}

fn measure(trial: Trial, runs: u32, progress: &ProgressBar) -> Result<Outcome> {
    let title = format!("{}, {}", trial.title, trial.label);
    progress.set_message(title.clone());
    // Interleaved, so that a change in the machine's load falls on every contender alike.
    let mut all = vec![Vec::new(); trial.contenders.len()];
    for _ in 0..runs {
        for (contender, readings) in trial.contenders.iter().zip(&mut all) {
            readings.push(run_pairs(contender).with_context(|| title.clone())?);
            progress.inc(1);
        }
    }
    let readings = all.iter().map(|runs| Reading::median(runs)).collect();
    Ok(Outcome { trial, readings })
}

fn run_pairs(contender: &Contender) -> Result<Reading> {
    let (case, cores) = (&contender.case, contender.cores);
    let run = || match contender.program {
        Program::Own(via) => {
            let session = Session::local(Host {
                cores,
                source: None,
            })?;
            Ok(Reading::of(case, &session.run(via, case, RUN_LIMIT)?))
        }
        Program::Stock(stock) => stock.run(case, RUN_LIMIT),
    };
    let readings: Result<Vec<_>> = thread::scope(|scope| {
        let pairs: Vec<_> = (0..contender.pairs).map(|_| scope.spawn(run)).collect();
        let finish = |pair: thread::ScopedJoinHandle<_>| pair.join().expect("it does not panic");
        pairs.into_iter().map(finish).collect()
    });
    Ok(Reading::median(&readings?))
}

impl Reading {
    fn of(case: &Case, figures: &Figures) -> Self {
        let cpu_ns = figures.initiator_cpu_ns + figures.target_cpu_ns;
        Self {
            msgs_per_s: figures.msgs_per_s,
            p50_ns: Some(figures.p50_ns),
            p99_ns: Some(figures.p99_ns),
            cpu_ns_per_msg: Some(cpu_ns / stats::messages(case) as f64),
            resident_bytes: Some(figures.resident_bytes),
            best_p50_ns: Some(figures.p50_ns),
            best_msgs_per_s: figures.msgs_per_s,
        }
    }

    fn median(runs: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> Option<f64>| {
            let values: Option<Vec<_>> = runs.iter().map(figure).collect();
            values.map(stats::median)
        };
        Self {
            msgs_per_s: stats::median(runs.iter().map(|run| run.msgs_per_s).collect()),
            p50_ns: of(|run| run.p50_ns),
            p99_ns: of(|run| run.p99_ns),
            cpu_ns_per_msg: of(|run| run.cpu_ns_per_msg),
            resident_bytes: of(|run| run.resident_bytes),
            best_p50_ns: runs
                .iter()
                .filter_map(|run| run.best_p50_ns)
                .reduce(f64::min),
            best_msgs_per_s: runs
                .iter()
                .map(|run| run.best_msgs_per_s)
                .fold(0.0, f64::max),
        }
    }

    fn mean_ns(&self) -> f64 {
        1e9 / self.msgs_per_s
    }
}
