//! Benchmarks fabric-async against a bare libfabric loop and Tokio TCP.
//!
//! The process that the user starts only coordinates. Each run is made by a fresh pair of
//! [`worker`] processes, an initiator and a target, which run one of the [`paths`].

mod allreduce;
mod case;
mod chart;
mod check;
mod cli;
mod compare;
mod control;
mod info;
mod load;
mod meter;
mod one_sided;
mod pages;
mod paths;
mod report;
mod session;
mod size;
mod stats;
mod supervise;
mod worker;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::case::{Mode, Setting};
use crate::cli::{Cli, Command, Options};
use crate::report::{Printer, unless_unread};
use crate::session::Session;
use crate::stats::Figures;

fn main() -> ExitCode {
    // Workers inherit RUST_LOG, and their standard output carries results.
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::from_default_env())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
    let result = match Cli::parse().command {
        Command::Info(options) => info::main(&options),
        Command::Check(options) => check::main(&options),
        Command::CheckSide { order } => check::side::main(&order),
        Command::Latency(options) => benchmark(Mode::Latency, options.setting(), &options),
        Command::Rate(options) => benchmark(Mode::Rate, options.setting(), &options),
        Command::Bandwidth(options) => benchmark(Mode::Bandwidth, options.setting(), &options),
        Command::Echo(options) => benchmark(Mode::Echo, options.setting(), &options.common),
        Command::Load(options) => load::main(&options).or_else(unless_unread),
        Command::Pages(options) => pages::main(&options).or_else(unless_unread),
        Command::Compare(options) => compare::main(&options),
        Command::Allreduce(options) => allreduce::main(&options),
        Command::AllreduceRank(work) => allreduce::rank::main(&work),
        Command::Halo(options) => one_sided::halo::main(&options),
        Command::Epochs(options) => one_sided::epochs::main(&options),
        Command::Ringpong(options) => one_sided::ringpong::main(&options),
        Command::Worker { job } => worker::main(&job),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn benchmark(mode: Mode, setting: Setting, options: &Options) -> Result<()> {
    let host = options.host();
    if let Some(address) = &options.listen {
        return session::listen(address, host);
    }
    let cases = options.cases(mode, setting)?;
    let session = match &options.connect {
        Some(address) => Session::connect(address, host)?,
        None => Session::local(host)?,
    };

    let mut printer = Printer::new(options.json);
    for case in &cases {
        // Interleaved, so that a change in the machine's load falls on every path alike.
        let mut runs = vec![Vec::new(); options.via.len()];
        for _ in 0..options.runs {
            for (&via, runs) in options.via.iter().zip(&mut runs) {
                runs.push(session.run(via, case, options.timeout())?);
            }
        }
        let medians = runs.iter().map(|runs| Figures::median(runs));
        let rows: Vec<_> = options.via.iter().copied().zip(medians).collect();
        match printer.print(&mut io::stdout().lock(), case, options.runs, &rows) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            result => result?,
        }
    }
    Ok(())
}
