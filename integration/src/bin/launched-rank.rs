//! A rank for `scripts/test-launchers`. Its argument says what rank 1 does once the job has formed.

use std::env;

use anyhow::{Result, bail, ensure};
use fabric_async::job::{Group, Reduction};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let behaviour = env::args().nth(1).unwrap_or_default();
    let mut builder = Group::builder();
    if behaviour == "lacks-a-provider" && env::var("PMI_RANK")? == "1" {
        builder = builder.provider("nonesuch".repeat(60));
    }
    let mut group = builder.join().await?;
    let is_first_try = env::var("TORCHELASTIC_RESTART_COUNT").is_ok_and(|count| count == "0");
    match (behaviour.as_str(), group.rank()) {
        ("works", _) => {}
        // Only the launcher can end the others.
        ("aborts", 1) => {
            group.abort("it was told to");
            return Ok(());
        }
        ("fails", 1) => bail!("it was told to fail"),
        ("aborts" | "fails", _) => std::future::pending().await,
        ("fails-once", 1) if is_first_try => bail!("it was told to fail"),
        ("fails-once", _) => {}
        // A failure that every rank handles is no reason to end the job.
        ("disagrees", rank) => {
            ensure!(group.all_gather(&vec![0_u8; rank]).await.is_err());
            return Ok(());
        }
        ("exits-in-a-split", 1) => {
            drop(group.duplicate());
            return Ok(());
        }
        ("exits-in-a-split", _) => {
            drop(group.duplicate().await?);
            return Ok(group.leave().await?);
        }
        ("dies", 1) => {
            let signal = rustix::process::Signal::KILL;
            rustix::process::kill_process(rustix::process::getpid(), signal)?;
        }
        ("dies", _) => {
            group.failed().await;
            group = group.shrink().await?;
        }
        (other, _) => bail!("unknown argument {other:?}"),
    }
    let mut ranks = vec![1; 100_000];
    group.all_reduce(&mut ranks, Reduction::Sum).await?;
    ensure!(ranks.iter().all(|&ranks| ranks == group.size()));
    if group.rank() == 0 {
        println!(
            "{} ranks, {} on this host",
            group.size(),
            group.local_size()
        );
    }
    Ok(group.leave().await?)
}
