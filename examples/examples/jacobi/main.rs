//! Heat on a square plate whose top edge is hot: Laplace's equation, by Jacobi's method.
//!
//! ```sh
//! cargo build --release --example jacobi
//! mpiexec -n 4 target/release/examples/jacobi --check --picture plate.png
//! ```
//!
//! Each rank has a block of the plate, and trades its edges with up to four neighbours through halos.

mod block;
mod layout;
mod picture;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use fabric_async::job::{Group, Halo, Reduction};

use crate::block::Block;
use crate::layout::{Layout, Side};

/// How many times progress is shown.
const REPORTS: u64 = 10;

/// Solves Laplace's equation on a grid of ranks. Start it with mpiexec or srun, or alone.
#[derive(Parser)]
#[command(name = "jacobi")]
struct Options {
    /// Points along each side of the plate
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..))]
    size: u16,
    /// Steps to take
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u64).range(1..))]
    steps: u64,
    /// The temperature of the top edge; the others are at zero
    #[arg(long, default_value_t = 100.0, allow_negative_numbers = true)]
    heat: f64,
    /// Repeat the run on one rank, and fail unless the fields are identical
    #[arg(long)]
    check: bool,
    /// Save the field as a PNG picture
    #[arg(long, value_name = "FILE")]
    picture: Option<PathBuf>,
    /// The libfabric provider [default: local on one host, else RDMA hardware or tcp]
    #[arg(long)]
    provider: Option<String>,
}

/// The halo that sends this rank's edge on one side, and fills its ghost points on the other.
type Channel = (Side, Halo<f64>);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    ensure!(options.heat.is_finite(), "--heat must be a finite number");
    let mut builder = Group::builder();
    if let Some(name) = &options.provider {
        builder = builder.provider(name);
    }
    let group = builder.join().await?;
    let layout = Layout::new(options.size.into(), group.size())?;
    if group.rank() == 0 {
        println!("{layout}, on {}", group.domain().provider().name());
    }

    let block = solve(&group, layout, &options).await?;
    if options.check || options.picture.is_some() {
        let field = gather(&group, layout, &block).await?;
        if group.rank() == 0 {
            conclude(&field, &options)?;
        }
    }
    Ok(group.leave().await?)
}

async fn solve(group: &Group, layout: Layout, options: &Options) -> Result<Block> {
    let mut block = Block::new(layout, group.rank(), options.heat)?;
    let mut channels = open_channels(group, layout, &block).await?;
    let start = Instant::now();
    for done in 1..=options.steps {
        step(&mut block, &mut channels).await?;
        if done % options.steps.div_ceil(REPORTS) == 0 || done == options.steps {
            let mut change = [block.largest_change()];
            group.all_reduce(&mut change, Reduction::Max).await?;
            if group.rank() == 0 {
                let (steps, change, elapsed) = (options.steps, change[0], start.elapsed());
                println!(
                    "step {done} of {steps}: largest change {change:.3e}, after {elapsed:.2?}"
                );
            }
        }
    }
    Ok(block)
}

async fn open_channels(group: &Group, layout: Layout, block: &Block) -> Result<Vec<Channel>> {
    let towards = |side: Side| {
        Halo::builder(group, side as u64, block.edge_len(side))
            .send_to(layout.neighbour(group.rank(), side))
            .recv_from(layout.neighbour(group.rank(), side.opposite()))
    };
    let mut channels = Vec::new();
    for side in [Side::Top, Side::Left] {
        let (forth, back) = (towards(side), towards(side.opposite()));
        let (forth, back) = forth.open_with_opposite(&back).await?;
        channels.extend([(side, forth), (side.opposite(), back)]);
    }
    Ok(channels)
}

async fn step(block: &mut Block, channels: &mut [Channel]) -> Result<()> {
    for (_, halo) in &mut *channels {
        halo.start_recv()?;
    }
    for (side, halo) in &mut *channels {
        block.copy_edge(*side, halo.send_buffer()?);
        halo.start_send().await?;
    }
    // The edges travel meanwhile.
    block.relax_inside();
    for (side, halo) in channels {
        if let Some(edge) = halo.wait_recv().await? {
            block.set_ghosts(side.opposite(), edge);
        }
        halo.wait_send().await?;
    }
    block.relax_edges();
    Ok(())
}

/// The whole field, row by row.
async fn gather(group: &Group, layout: Layout, block: &Block) -> Result<Vec<f64>> {
    // Blocks can differ by a row or a column, and an all-gather takes equal shares.
    let mut share = block.points();
    share.resize(layout.largest_block(), 0.0);
    let shares = group.all_gather(&share).await?;
    let mut field = vec![0.0; layout.size * layout.size];
    for (rank, share) in shares.chunks(share.len()).enumerate() {
        let (rows, columns) = layout.block_of(rank);
        for (row, points) in rows.zip(share.chunks(columns.len())) {
            field[row * layout.size..][columns.clone()].copy_from_slice(points);
        }
    }
    Ok(field)
}

fn conclude(field: &[f64], options: &Options) -> Result<()> {
    if let Some(path) = &options.picture {
        let saved = picture::save(path, field, options.size.into(), options.heat);
        saved.with_context(|| format!("cannot save {}", path.display()))?;
        println!("saved {}", path.display());
    }
    if options.check {
        let serial = block::solve_serially(options.size.into(), options.heat, options.steps);
        let pairs = field.iter().zip(&serial);
        let wrong = pairs.filter(|(a, b)| a.to_bits() != b.to_bits()).count();
        ensure!(wrong == 0, "{wrong} points differ from a serial run");
        println!("check: identical to a serial run");
    }
    Ok(())
}
