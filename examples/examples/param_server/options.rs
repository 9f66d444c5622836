//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Parser, ValueEnum, value_parser};
use fabric_example_model::{MAX_EXTENT, Optimizer};
use fabric_examples::Place;

use crate::schedule::Mode;

/// Trains a network on Fashion-MNIST. It starts its own processes, unless mpiexec or srun has.
#[derive(Parser)]
#[command(name = "param_server", args_override_self = true)]
pub(crate) struct Options {
    /// Processes that each hold a share of the weights [default: 2, or 1 in a job of under 4 ranks]
    #[arg(long, value_parser = value_parser!(u16).range(1..=256))]
    pub(crate) servers: Option<u16>,
    /// Processes that compute gradients [default: 2, or the rest of a job's ranks]
    #[arg(long, value_parser = value_parser!(u16).range(1..=256))]
    pub(crate) workers: Option<u16>,
    /// Whether the workers wait for each other
    #[arg(long, value_enum, default_value_t = Mode::Sync)]
    pub(crate) mode: Mode,
    /// Where the workers compute
    #[arg(long, value_enum, default_value_t = DeviceChoice::Auto)]
    pub(crate) device: DeviceChoice,
    /// Train on this process's CPU, with the same batches and no fabric
    #[arg(long, conflicts_with_all = ["servers", "workers", "mode", "device", "verify"])]
    pub(crate) alone: bool,

    /// The directory of the four IDX files, gzipped or not
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/usr/share/datasets/fashion-mnist"
    )]
    pub(crate) data: PathBuf,
    /// The step at which to end; each updates the weights with one batch
    #[arg(long, default_value_t = 5000)]
    pub(crate) steps: u32,
    /// Images in a batch
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..=MAX_EXTENT as i64))]
    pub(crate) batch: u16,
    /// Units in the hidden layer
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..=MAX_EXTENT as i64))]
    pub(crate) hidden: u16,
    /// The learning rate at the first step [default: 0.1, or 0.3 with --mode async]
    #[arg(long, value_parser = positive)]
    rate: Option<f32>,
    /// Decides the first weights, and the order of the images
    #[arg(long, default_value_t = 1)]
    pub(crate) seed: u64,

    /// Save to this safetensors file, and resume from it if it exists
    #[arg(long, value_name = "FILE")]
    pub(crate) checkpoint: Option<PathBuf>,
    /// Steps between checkpoints
    #[arg(long, value_name = "STEPS", default_value_t = 1000, value_parser = value_parser!(u64).range(1..))]
    pub(crate) checkpoint_every: u64,
    /// Steps between lines of progress
    #[arg(long, value_name = "STEPS", default_value_t = 500, value_parser = value_parser!(u64).range(1..))]
    pub(crate) report_every: u64,
    /// Where to serve the status, as JSON over HTTP
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:0")]
    pub(crate) status: SocketAddr,
    /// Give up on a worker that takes longer over one gradient
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u16).range(1..))]
    pub(crate) timeout: u16,
    /// Compare all weights that are pulled with their server's checksum of that version
    #[arg(long)]
    pub(crate) verify: bool,
    #[command(flatten)]
    pub(crate) place: Place,

    /// The rank of a process that this program started.
    #[arg(long, hide = true)]
    pub(crate) child: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum DeviceChoice {
    /// A GPU if one can be used, and else the CPU
    Auto,
    Cpu,
    Cuda,
}

impl Options {
    pub(crate) fn optimizer(&self, workers: usize) -> Optimizer {
        let (rate, momentum) = match self.mode {
            Mode::Sync => (0.1, 0.9),
            // Stale gradients act as momentum of their own, the more so the more workers there are.
            Mode::Async => (0.3, 0.8 / workers.max(2) as f32),
        };
        Optimizer {
            rate: self.rate.unwrap_or(rate),
            momentum,
            batch: self.batch,
        }
    }
}

fn positive(text: &str) -> Result<f32, &'static str> {
    let number = text.parse().ok();
    (number.filter(|number: &f32| number.is_finite() && *number > 0.0))
        .ok_or("it must be a number above zero")
}
