//! The process of the server or of a client.
//!
//! Its argument is a [`Job`], and its standard output has a [`Note`] on each line. It leaves in good order
//! when its standard input ends, as that also does if the watching process dies.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, panic, process, thread};

use anyhow::{Context, Error, Result};
use rustix::process::getpid;
use serde::{Deserialize, Serialize};
use tokio::runtime;

use super::plan::{Doors, Plan};
use super::tally::{self, Tally};
use super::watch::remove_shm_files;
use super::{client, server};

const PULSE: Duration = Duration::from_millis(200);
/// How often [`until`] looks.
const GLANCE: Duration = Duration::from_millis(20);

static IS_DISMISSED: AtomicBool = AtomicBool::new(false);

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) plan: Plan,
    pub(super) seed: u64,
    /// `None` for the server itself.
    pub(super) server: Option<Doors>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    Listening(Doors),
    Joined,
    /// What was done since the last, and the number of clients and flows that a server still serves.
    Pulse(Tally, usize),
    Failed(String),
}

pub(crate) fn main(job: &str) -> Result<()> {
    let Job { plan, seed, server } =
        serde_json::from_str(job).context("only fabric-bench itself starts a member")?;
    // A panic in any task or thread, the library's included, is a failure.
    panic::set_hook(Box::new(|panic| fail(Error::msg(panic.to_string()))));
    let patience = 2 * plan.stall;
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        IS_DISMISSED.store(true, Ordering::Relaxed);
        thread::sleep(patience);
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
                    pulse();
                    tokio::time::sleep(PULSE).await;
                }
            });
            let plan = Box::leak(Box::new(plan));
            let outcome = match server {
                None => server::run(plan).await,
                Some(doors) => client::run(plan, doors, seed).await,
            };
            outcome.unwrap_or_else(|error| fail(error));
        });
    pulse();
    Ok(())
}

pub(super) fn is_dismissed() -> bool {
    IS_DISMISSED.load(Ordering::Relaxed)
}

pub(super) async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(GLANCE).await;
    }
}

pub(super) fn note(note: &Note) {
    let line = serde_json::to_string(note).expect("a note is plain data");
    // If nobody reads, this process has been dismissed as well.
    let _ = writeln!(io::stdout(), "{line}");
}

pub(super) fn fail(error: Error) -> ! {
    note(&Note::Failed(format!("{error:#}")));
    process::exit(1)
}

fn pulse() {
    note(&Note::Pulse(tally::with(mem::take), server::duties()));
}
