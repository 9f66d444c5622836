//! One rank of `fabric-bench allreduce` on the library. `mpich.c` mirrors it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fabric_async::job::{Group, Reduction};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Collective {
    Allreduce,
    Broadcast,
    Allgather,
    ReduceScatter,
    Alltoall,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Work {
    provider: String,
    collective: Collective,
    count: usize,
    warmup: u64,
    iters: u64,
}

/// Rank 0 prints the nanoseconds that the timed calls took on the slowest rank.
pub(crate) fn main(work: &Work) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(async {
        let group = Group::builder().provider(&work.provider).join().await?;
        let (rank, size) = (group.rank(), group.size());
        let share = work.count / size;
        let mut data = Vec::new();
        data.try_reserve_exact(work.count)
            .context("out of memory")?;
        data.resize(work.count, 0.0);
        let mut result = match work.collective {
            Collective::Allreduce | Collective::Broadcast => Vec::new(),
            Collective::ReduceScatter => data[..share].to_vec(),
            Collective::Allgather | Collective::Alltoall => data.clone(),
        };

        let mut elapsed = Duration::ZERO;
        for round in 0..work.warmup + work.iters {
            (rank as i32..)
                .zip(&mut data)
                .for_each(|(number, value)| *value = f64::from(number));
            let start = Instant::now();
            match work.collective {
                Collective::Allreduce => group.all_reduce(&mut data, Reduction::Sum).await?,
                Collective::Broadcast => group.broadcast(&mut data, round as usize % size).await?,
                Collective::Allgather => group.all_gather_into(&data[..share], &mut result).await?,
                Collective::ReduceScatter => {
                    group
                        .reduce_scatter_into(&data, &mut result, Reduction::Sum)
                        .await?;
                }
                Collective::Alltoall => group.all_to_all_into(&data, &mut result).await?,
            }
            if round >= work.warmup {
                elapsed += start.elapsed();
            }
        }
        let sum = |at: usize| at * size + size * (size - 1) / 2;
        let expected = |at: usize| match work.collective {
            Collective::Allreduce => sum(at),
            Collective::Broadcast => at + (work.warmup + work.iters - 1) as usize % size,
            Collective::Allgather => at % share + at / share,
            Collective::ReduceScatter => sum(rank * share + at),
            Collective::Alltoall => rank * share + at % share + at / share,
        };
        let result = if result.is_empty() { data } else { result };
        for (at, &value) in result.iter().enumerate() {
            ensure!(value == expected(at) as f64, "element {at} is wrong");
        }
        let mut longest = [elapsed.as_nanos()];
        group.all_reduce(&mut longest, Reduction::Max).await?;
        if rank == 0 {
            println!("{}", longest[0]);
        }
        Ok(group.leave().await?)
    })
}
