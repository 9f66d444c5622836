//! A trainer sends each new version of a safetensors model to the workers that are connected.
//!
//! ```text
//! weight_sync                                   a trainer and two workers, on loopback
//! weight_sync trainer 0.0.0.0:7471 --model FILE sends the file whenever it has changed
//! weight_sync worker HOST:7471
//! ```
//!
//! A worker never sees a mix of two versions. The trainer cannot change a version's page while a lease shares it, and a
//! worker gets its own page only once that is whole.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use fabric_async::transfer::{Pages, Pool, RemoteLease, Session, SessionListener};
use fabric_examples::{Transports, one_line};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tokio::sync::watch;

/// The versions that the trainer can hold at a time. It waits while slow workers are reading all of them.
const VERSIONS: usize = 4;

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    role: Option<Role>,
    /// The model, whose size must not change; replace it by renaming [default: one is made up for each version]
    #[arg(long, global = true, value_name = "FILE")]
    model: Option<PathBuf>,
    /// The time between two versions, or between two looks at the model
    #[arg(
        long,
        global = true,
        value_name = "MILLISECONDS",
        default_value_t = 200
    )]
    period: u32,
    /// A worker leaves after this many versions [default: never, or in the demonstration 3, and 1 with --model]
    #[arg(long, global = true)]
    versions: Option<u64>,
    #[command(flatten)]
    transports: Transports,
}

#[derive(Subcommand)]
enum Role {
    /// Serves the workers that connect to HOST:PORT
    Trainer { address: String },
    /// Follows the trainer at HOST:PORT
    Worker { address: String },
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(&Arguments::parse()).await)
}

async fn run(arguments: &Arguments) -> Result<()> {
    let listen = async |address: &str| {
        let listener =
            SessionListener::new([arguments.transports.listener().bind(address).await?])?;
        println!("listening on {}", listener.local_addr());
        anyhow::Ok(listener)
    };
    let work = async |address: &str, versions| {
        let session = Session::builder()
            .rail_with(address, arguments.transports.stream())
            .connect()
            .await?;
        follow(session, arguments.versions.unwrap_or(versions)).await
    };
    match &arguments.role {
        Some(Role::Trainer { address }) => train(listen(address).await?, arguments).await,
        Some(Role::Worker { address }) => work(address, u64::MAX).await,
        None => {
            let listener = listen("127.0.0.1:0").await?;
            let address = listener.local_addr().to_string();
            // Nobody changes the file meanwhile.
            let count = if arguments.model.is_some() { 1 } else { 3 };
            tokio::select! {
                failed = train(listener, arguments) => failed,
                done = futures::future::try_join(work(&address, count), work(&address, count)) => done.map(drop),
            }
        }
    }
}

async fn train(listener: SessionListener, arguments: &Arguments) -> Result<()> {
    let first = load(arguments.model.as_deref(), 1).await?;
    let pool = Pool::new(first.len(), VERSIONS).await?;
    let (latest, versions) = watch::channel((1, page_of(&pool, &first).await?));
    drop(first);
    tokio::spawn(async move {
        while let Ok(worker) = listener.accept().await {
            tokio::spawn(supply(worker, versions.clone()));
        }
    });
    loop {
        tokio::time::sleep(Duration::from_millis(arguments.period.into())).await;
        let (version, last) = latest.borrow().clone();
        let next = async {
            let model = load(arguments.model.as_deref(), version + 1).await?;
            if model != last.page(0, 0)? {
                latest.send_replace((version + 1, page_of(&pool, &model).await?));
            }
            anyhow::Ok(())
        };
        if let Err(error) = next.await {
            tracing::warn!("keeping version {version}: {}", one_line(&error));
        }
    }
}

async fn load(file: Option<&Path>, version: u64) -> Result<Vec<u8>> {
    let Some(file) = file else {
        let numbers = (version as f32).to_le_bytes().repeat(1 << 19);
        let tensor = TensorView::new(Dtype::F32, vec![512, 1024], &numbers)?;
        return Ok(safetensors::serialize(
            [("embedding", &tensor), ("head", &tensor)],
            None,
        )?);
    };
    let model = tokio::fs::read(file)
        .await
        .with_context(|| format!("cannot read {}", file.display()))?;
    SafeTensors::deserialize(&model)
        .with_context(|| format!("{} is no safetensors file", file.display()))?;
    Ok(model)
}

async fn page_of(pool: &Pool, model: &[u8]) -> Result<Pages> {
    ensure!(
        model.len() == pool.page_size(),
        "the model's size has changed"
    );
    let mut page = pool.allocate(1).await?;
    page.page_mut(0, 0)?.copy_from_slice(model);
    Ok(page)
}

// ANCHOR: sync
/// A slow worker skips versions. The others wait only once slow workers are reading every page of the pool.
async fn supply(worker: Session, mut versions: watch::Receiver<(u64, Pages)>) -> Result<()> {
    loop {
        let (version, model) = versions.borrow_and_update().clone();
        let lease = worker.lease_for_reading(&model);
        worker
            .send(&serde_json::to_vec(&(version, lease.remote()?))?)
            .await?;
        drop((model, lease.await?));
        tokio::select! {
            changed = versions.changed() => changed?,
            _ = worker.closed() => return Ok(()),
        }
    }
}

async fn follow(trainer: Session, versions: u64) -> Result<()> {
    let mut current: Option<Pages> = None;
    for _ in 0..versions {
        let message = trainer.recv().await?.context("the trainer has gone")?;
        let (version, from): (u64, RemoteLease) = serde_json::from_slice(&message)?;
        let pool = match &current {
            Some(model) => model.pool().clone(),
            None => Pool::new(from.page_size(), 2).await?,
        };
        // The old version stays in use until the new one is whole.
        let model = current.insert(trainer.read(pool.allocate(1).await?, from).await?);
        report(version, model.page(0, 0)?)?;
    }
    Ok(())
}
// ANCHOR_END: sync

fn report(version: u64, model: &[u8]) -> Result<()> {
    let tensors = SafeTensors::deserialize(model)?.len();
    println!(
        "version {version}: {tensors} tensors, checksum {:08x}",
        crc32fast::hash(model)
    );
    Ok(())
}
