//! One rank of `fabric-bench allreduce` on the library. `mpich.c` mirrors it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fabric_async::job::{Group, Reduction};

#[derive(Debug, clap::Args)]
pub(crate) struct Work {
    provider: String,
    count: usize,
    warmup: u64,
    iters: u64,
}

/// Rank 0 prints the nanoseconds that the timed calls took.
pub(crate) fn main(work: &Work) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(async {
        let group = Group::builder().provider(&work.provider).join().await?;
        let (rank, size) = (group.rank() as f64, group.size() as f64);
        let mut data = Vec::new();
        data.try_reserve_exact(work.count)
            .context("out of memory")?;
        data.resize(work.count, 0.0);

        let mut elapsed = Duration::ZERO;
        for round in 0..work.warmup + work.iters {
            (0_i32..)
                .zip(&mut data)
                .for_each(|(at, value)| *value = f64::from(at) + rank);
            let start = Instant::now();
            group.all_reduce(&mut data, Reduction::Sum).await?;
            if round >= work.warmup {
                elapsed += start.elapsed();
            }
        }
        for (at, &sum) in data.iter().enumerate() {
            ensure!(
                sum == at as f64 * size + size * (size - 1.0) / 2.0,
                "element {at} is wrong"
            );
        }
        if group.rank() == 0 {
            println!("{}", elapsed.as_nanos());
        }
        Ok(group.leave().await?)
    })
}
