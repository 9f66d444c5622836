//! The soak test: mixed traffic for a long time, with futures dropped and clients killed.
//!
//! The process that the user starts is the [`supervisor`]. It starts a [`server`] and several [`client`]s,
//! each of which is a [`worker`] process, and they exchange the [`traffic`].

mod client;
mod config;
mod control;
mod counters;
mod server;
mod session;
mod supervisor;
mod traffic;
mod worker;

use std::io::{self, IsTerminal};
use std::net::{IpAddr, Ipv4Addr};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Parser, value_parser};
use tracing_subscriber::EnvFilter;

use self::config::{Config, Kind};

/// Runs mixed traffic with every payload checked, while futures are dropped and clients are killed
#[derive(Debug, Parser)]
struct Options {
    /// The libfabric provider, such as tcp, shm or "tcp;ofi_rxm"
    #[arg(long, default_value = "tcp", value_parser = NonEmptyStringValueParser::new())]
    provider: String,

    /// How long the traffic lasts. The first fifth is warm-up, and growth is judged from 60 on
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,

    /// Fixes the payloads and the choices, though not the timing [default: random]
    #[arg(long)]
    seed: Option<u64>,

    /// Client processes at any time
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(1..=64))]
    clients: u8,

    /// Flows of each kind in each client
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u8).range(1..=64))]
    flows: u8,

    /// The kinds of flow, separated by commas [default: all that the provider has]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    only: Vec<Kind>,

    /// The mean pause between a flow's rounds; 0 runs flat out
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 50, value_parser = value_parser!(u32).range(..=1000))]
    pause: u32,

    /// The mean time after which some client is replaced. Three in four are killed, and the rest exit cleanly
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 2000, value_parser = value_parser!(u32).range(1..))]
    replace_every: u32,

    /// Fail if any step takes this long
    #[arg(long, value_name = "SECONDS", default_value_t = 20, value_parser = value_parser!(u32).range(3..=3600))]
    stall: u32,

    /// This host's address on the interface to use
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    source: IpAddr,

    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,

    /// Run as the server or a client, with these arguments in JSON
    #[arg(long, hide = true)]
    worker: Option<String>,
}

fn main() -> ExitCode {
    // Standard output carries the workers' events and the result.
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::from_default_env())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
    let mut options = Options::parse();
    options.provider.make_ascii_lowercase();
    let result = match &options.worker {
        Some(args) => worker::main(args),
        None => supervise(&options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn supervise(options: &Options) -> Result<()> {
    let config = Config {
        kinds: config::kinds(&options.provider, &options.only)?,
        provider: options.provider.clone(),
        source: options.source,
        flows: options.flows,
        pause: Duration::from_millis(options.pause.into()),
        stall: Duration::from_secs(options.stall.into()),
    };
    // Small enough for any reader of JSON.
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    supervisor::run(options, &config, seed)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
