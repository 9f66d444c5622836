//! The process of the server or of a client.
//!
//! It takes [`WorkerArgs`], and prints an [`Event`] on each line of its standard output. It exits cleanly when its
//! standard input closes, which also happens if the supervisor dies.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, panic, process, thread};

use anyhow::{Context, Error, Result};
use rustix::process::getpid;
use serde::{Deserialize, Serialize};
use tokio::runtime;

use crate::config::{Config, ServerAddrs};
use crate::counters::{self, Counters};
use crate::supervisor::remove_shm_files;
use crate::{client, server};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// How often [`until`] checks its condition.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

static IS_STOPPING: AtomicBool = AtomicBool::new(false);

#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerArgs {
    pub(crate) config: Config,
    pub(crate) seed: u64,
    /// `None` for the server itself.
    pub(crate) server: Option<ServerAddrs>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    Listening(ServerAddrs),
    Joined,
    /// What was done since the last heartbeat, and the number of clients and links that a server still serves.
    Heartbeat(Counters, usize),
    Failed(String),
}

pub(crate) fn main(args: &str) -> Result<()> {
    let WorkerArgs {
        config,
        seed,
        server,
    } = serde_json::from_str(args).context("only the supervisor starts a worker")?;
    // A panic in any task or thread, the library's included, is a failure.
    panic::set_hook(Box::new(|panic| fail(Error::msg(panic.to_string()))));
    let exit_timeout = 2 * config.stall;
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        IS_STOPPING.store(true, Ordering::Relaxed);
        thread::sleep(exit_timeout);
        remove_shm_files(getpid());
        process::abort();
    });
    let mut builder = runtime::Builder::new_multi_thread();
    builder
        .worker_threads(2)
        .enable_all()
        .build()?
        .block_on(async {
            tokio::spawn(async {
                loop {
                    heartbeat();
                    tokio::time::sleep(HEARTBEAT_INTERVAL).await;
                }
            });
            let config = Box::leak(Box::new(config));
            let outcome = match server {
                None => server::run(config).await,
                Some(addrs) => client::run(config, addrs, seed).await,
            };
            outcome.unwrap_or_else(|error| fail(error));
        });
    heartbeat();
    Ok(())
}

pub(crate) fn is_stopping() -> bool {
    IS_STOPPING.load(Ordering::Relaxed)
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub(crate) fn emit(event: &Event) {
    let line = serde_json::to_string(event).expect("an event is plain data");
    // If nobody reads, this process has been told to stop as well.
    let _ = writeln!(io::stdout(), "{line}");
}

pub(crate) fn fail(error: Error) -> ! {
    emit(&Event::Failed(format!("{error:#}")));
    process::exit(1)
}

fn heartbeat() {
    emit(&Event::Heartbeat(
        counters::with(mem::take),
        server::active_tasks(),
    ));
}
