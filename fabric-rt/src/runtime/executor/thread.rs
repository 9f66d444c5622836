//! Starts a domain's thread, and shuts the domain down when that thread ends.

use std::num::NonZeroU64;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread::available_parallelism;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity, set_current_timer_slack};
use tokio::runtime::{Handle, Runtime, RuntimeFlavor};

use super::progress::ProgressThread;
use crate::base::error::{Error, Result};
use crate::base::platform;
use crate::runtime::Shared;

/// The default of 50 µs would be most of the shortest naps.
const TIMER_SLACK_NANOS: u64 = 1_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct ThreadSettings {
    pub(crate) name: Option<String>,
    pub(crate) cpu: Option<usize>,
    pub(crate) avoid_callers_runtime: bool,
}

/// Returns the Tokio runtime that the thread has entered.
pub(crate) fn start_thread(shared: &Arc<Shared>, settings: &ThreadSettings) -> Result<Handle> {
    let name =
        (settings.name.clone()).unwrap_or_else(|| format!("fabric-{}", shared.provider.name()));
    if name.contains('\0') {
        return Err(Error::invalid("a thread's name cannot hold a NUL"));
    }
    let affinity = settings.cpu.map(only_cpu).transpose()?;
    let tokio = match Handle::try_current() {
        // A current-thread runtime does its I/O only while its own thread is inside `block_on`.
        Ok(callers)
            if callers.runtime_flavor() == RuntimeFlavor::MultiThread
                && !settings.avoid_callers_runtime =>
        {
            callers
        }
        _ => runtime_for_tasks()?,
    };

    let (shared, entered) = (Arc::clone(shared), tokio.clone());
    let main = move || {
        if let Some(Err(error)) = affinity.map(|set| sched_setaffinity(None, &set)) {
            tracing::warn!(%error, "the domain's thread could not be pinned");
        }
        let _ = set_current_timer_slack(NonZeroU64::new(TIMER_SLACK_NANOS));
        let _entered = entered.enter();
        let (id, provider) = (shared.id, shared.provider.name());
        let _span = tracing::debug_span!(parent: None, "domain", id, provider).entered();
        shared.tasks.adopt_thread();
        let _stop = StopOnDrop(&shared);
        let mut thread = ProgressThread::new(&shared);
        while !shared.tasks.is_stopping() {
            thread.round();
        }
        shared.tasks.cancel_all();
        shared.lock().begin_stop();
        while shared.lock().core.cm.live() > 0 {
            thread.round();
        }
    };
    let spawned = platform::spawn(name, main);
    spawned.map_err(|error| Error::from_io("spawning its thread", error))?;
    Ok(tokio)
}

/// Fails whatever is pending, even if the thread ends by a panic.
struct StopOnDrop<'a>(&'a Shared);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.tasks.cancel_all();
        self.0.pool.close();
        self.0.with(|reactor| {
            reactor.core.waiters.activity.dismiss_watcher();
            reactor.stop()
        });
        tracing::debug!(provider = %self.0.provider, "closed a domain");
    }
}

fn only_cpu(cpu: usize) -> Result<CpuSet> {
    let inherited =
        sched_getaffinity(None).map_err(|error| Error::from_io("sched_getaffinity", error))?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| inherited.is_set(cpu))
        .collect();
    if !allowed.contains(&cpu) {
        return Err(Error::invalid(format!(
            "CPU {cpu} is not among those allowed, {allowed:?}"
        )));
    }
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(set)
}

/// Over how many domains and background workers the streams of a process spread: one for every four processors
/// that it may use, and at most eight.
pub fn default_parallelism() -> usize {
    static PROCESSORS: LazyLock<usize> =
        LazyLock::new(|| available_parallelism().map_or(1, usize::from));
    (*PROCESSORS / 4).clamp(1, 8)
}

/// A Tokio runtime for the library's own sockets and deadlines. No user's task runs on
/// it, so none can block it. It is asleep unless it is used.
///
/// # Errors
///
/// Fails if its thread cannot be started, and in a forked child.
pub fn own_runtime() -> Result<Handle> {
    static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);
    started(&RUNTIME, "fabric-tokio", default_parallelism)
}

/// The same for the tasks of domains that have no other runtime.
fn runtime_for_tasks() -> Result<Handle> {
    static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);
    started(&RUNTIME, "fabric-tasks", || 1)
}

fn started(runtime: &Mutex<Option<Runtime>>, name: &str, workers: fn() -> usize) -> Result<Handle> {
    crate::base::fork::check()?;
    let mut runtime = runtime.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(runtime) = &*runtime {
        return Ok(runtime.handle().clone());
    }
    let built = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers())
        .thread_name(name)
        .enable_all()
        .build()
        .map_err(|error| Error::from_io("starting Tokio", error))?;
    Ok(runtime.insert(built).handle().clone())
}
