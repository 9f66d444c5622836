//! Remote atomics: worker processes add to one counter and take one lock, both in a host's memory.
//!
//! The host starts the workers and checks the totals. None of its code runs for their operations.

use std::process::ExitCode;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use fabric_async::{Access, Address, AtomicOp, Capabilities, Endpoint, RemoteRegion};
use fabric_examples::Place;
use futures::future::try_join_all;
use tokio::process::Command;

// The offsets of the region's words.
const COUNTER: usize = 0;
const LOCK: usize = 8;
/// Updated by a plain read and a plain write, so only the lock keeps it right.
const GUARDED: usize = 16;

const FREE: u64 = 0;
const HELD: u64 = 1;

/// Starts processes that add to one counter and take one lock, and checks the totals.
#[derive(Parser)]
#[command(name = "atomics")]
struct Options {
    #[command(flatten)]
    place: Place,
    /// The number of processes
    #[arg(long, default_value_t = 4)]
    workers: u16,
    /// How often each adds to the counter and takes the lock
    #[arg(long, default_value_t = 100)]
    rounds: u32,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Worker { host: Address, words: RemoteRegion },
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    let needs = Capabilities::ATOMIC | Capabilities::RMA;
    let endpoint = options.place.open(needs).await?;
    match &options.role {
        None => host(&endpoint, &options).await?,
        Some(Role::Worker { host, words }) => work(&endpoint, host, *words, options.rounds).await?,
    }
    Ok(endpoint.shutdown().await?)
}

async fn host(endpoint: &Endpoint, options: &Options) -> Result<()> {
    println!("provider: {}", endpoint.domain().provider());
    let words = endpoint.register(GUARDED + 8, Access::READ_WRITE).await?;

    // The address and the handle travel as text, on the command line.
    let worker = async |number| {
        let status = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .arg("worker")
            .args([endpoint.address().to_string(), words.remote().to_string()])
            .kill_on_drop(true)
            .status()
            .await?;
        ensure!(status.success(), "worker {number} ended with {status}");
        Ok(())
    };
    try_join_all((0..options.workers).map(worker)).await?;

    let expected = u64::from(options.workers) * u64::from(options.rounds);
    for (name, offset) in [("atomic counter", COUNTER), ("locked counter", GUARDED)] {
        let total = words.atomic_u64(offset)?.load(Ordering::Acquire);
        ensure!(total == expected, "the {name} is {total}, not {expected}");
        println!("{name}: {total}, as expected");
    }
    Ok(())
}

async fn work(endpoint: &Endpoint, host: &Address, words: RemoteRegion, rounds: u32) -> Result<()> {
    let host = endpoint.insert(host)?;
    let counter = host.atomic::<u64>(words.slice(COUNTER..)?);
    let lock = host.atomic::<u64>(words.slice(LOCK..)?);
    let guarded = words.slice(GUARDED..)?;

    for _ in 0..rounds {
        counter.fetch_add(1).await?;

        while lock.compare_exchange(FREE, HELD).await?.is_err() {}
        let bytes = host.read(Vec::with_capacity(8), guarded).await?;
        let total = u64::from_ne_bytes(bytes[..].try_into()?) + 1;
        // The write completes once it is in the host's memory, so the next holder will see it.
        host.write(total.to_ne_bytes().to_vec(), guarded).await?;
        lock.apply(AtomicOp::Write, FREE).await?;
    }
    Ok(())
}
