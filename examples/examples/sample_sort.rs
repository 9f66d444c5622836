//! Sorts numbers that are spread over the ranks, and checks the result against a serial sort.
//!
//! ```sh
//! cargo build --release --example sample_sort
//! mpiexec -n 4 target/release/examples/sample_sort
//! ```

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use fabric_async::job::{Group, Reduction};

/// Sorts random numbers across a job. Start it with mpiexec or srun, or alone.
#[derive(Parser)]
#[command(name = "sample_sort")]
struct Options {
    /// Numbers on each rank
    #[arg(long, default_value_t = 100_000)]
    count: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    fabric_examples::report(run(Options::parse()).await)
}

async fn run(Options { count }: Options) -> Result<()> {
    let group = Group::join().await?;
    let sorted = sort(&group, numbers(group.rank(), count)).await?;
    let before = group
        .exclusive_scan(&[sorted.len()], Reduction::Sum)
        .await?;
    let start = before.map_or(0, |sums| sums[0]);
    println!(
        "rank {} has places {start} to {}",
        group.rank(),
        start + sorted.len()
    );

    if let Some(parts) = group.gather_uneven(&sorted, 0).await? {
        let mut serial = Vec::from_iter((0..group.size()).flat_map(|rank| numbers(rank, count)));
        serial.sort_unstable();
        ensure!(
            parts.concat() == serial,
            "the result differs from a serial sort"
        );
        println!("{} numbers are identical to a serial sort", serial.len());
    }
    Ok(group.leave().await?)
}

// ANCHOR: sort
/// Afterwards each rank's numbers are in order, and none exceeds those of the next rank.
async fn sort(group: &Group, mut own: Vec<u64>) -> Result<Vec<u64>> {
    let size = group.size();
    own.sort_unstable();

    // All ranks get the same samples, and so choose the same bounds.
    let samples = Vec::from_iter(own.iter().copied().step_by(own.len() / size + 1));
    let mut samples = group.all_gather_uneven(&samples).await?.concat();
    samples.sort_unstable();
    let start_of = |rank: usize| match samples.get(rank * samples.len() / size) {
        _ if rank == 0 => 0,
        Some(bound) => own.partition_point(|number| number < bound),
        None => own.len(),
    };

    let shares = Vec::from_iter((0..size).map(|to| &own[start_of(to)..start_of(to + 1)]));
    let mut sorted = group.all_to_all_uneven(&shares).await?.concat();
    sorted.sort();
    Ok(sorted)
}
// ANCHOR_END: sort

fn numbers(rank: usize, count: u32) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..count).map(|_| random.u64(..)).collect()
}
