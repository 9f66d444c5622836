//! Trains a small neural network on Fashion-MNIST, with sharded parameter servers and workers.
//!
//! ```sh
//! cargo run --release --example param_server
//! mpiexec -n 6 target/release/examples/param_server --checkpoint run.safetensors
//! ```
//!
//! The first ranks are servers, and the rest are workers. Rank 0 is also the coordinator. Start to
//! read at [`shards`] and [`server`], which have the transfers, and at [`schedule`], which orders them.
//! The network itself is in `examples/model`.

mod alone;
mod checkpoint;
mod children;
mod coordinator;
#[cfg(feature = "cuda")]
mod cuda;
mod data;
mod idx;
mod launch;
mod learner;
mod messages;
mod options;
mod progress;
mod roles;
mod schedule;
mod server;
mod shards;
mod status;
mod worker;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::launch::Launch;
use crate::options::Options;

// The arithmetic blocks only this thread. Spawned tasks, such as the status page, run on the other.
#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    if options.alone {
        return alone::train(&options).await;
    }
    let mut launch = Launch::start(&options).await?;
    let outcome = match launch.rank() {
        0 => roles::lead(&mut launch, &options).await,
        _ => roles::follow(&mut launch, &options).await,
    };
    if let Err(error) = &outcome {
        launch.abort(error).await;
    }
    outcome
}
