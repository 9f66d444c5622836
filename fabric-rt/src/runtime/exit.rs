//! Delivers what was sent, and stops every domain, before the process ends.
//!
//! A provider in user space loses what it has queued when its process goes. And libfabric's destructor
//! unloads the providers while other threads still run, so none of ours may be inside it by then.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use crate::base::foreign::contain;
use crate::base::fork::{self, is_forked_child};
use crate::base::keep_for_ever;
use crate::provider::hold_off_discovery;
use crate::reactor::Reactor;
use crate::runtime::{Shared, registry};

/// The longest that exiting waits for a lock, or for a transfer that was never reported as done.
const WAIT_LIMIT: Duration = Duration::from_secs(1);

static HOOKS: Mutex<Vec<fn(Instant)>> = Mutex::new(Vec::new());

/// Registers `hook` to run when the process exits, while the domains and the library's runtime still work.
///
/// A protocol can use this to send its last messages. The hook's argument is the moment at which the exit
/// began, so that several hooks can share one deadline. A hook runs once for each time that it was
/// registered. Hooks do not run in a forked child.
///
/// ```
/// fabric_async::process::before_exit(|began| {
///     eprintln!("the exit began {:?} ago", began.elapsed());
/// });
/// ```
#[doc(alias = "atexit")]
pub fn before_exit(hook: fn(Instant)) {
    static REGISTER: Once = Once::new();
    if fork::check().is_ok() {
        (HOOKS.lock().unwrap_or_else(PoisonError::into_inner)).push(hook);
        REGISTER.call_once(register);
    }
}

/// Called after libfabric was loaded, so that the handler runs before those of the providers.
pub(super) fn stop_domains_at_exit() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(register);
}

fn register() {
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { libc::atexit(at_exit) };
}

extern "C" fn at_exit() {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    if is_forked_child() || HAS_RUN.swap(true, Ordering::Relaxed) {
        return;
    }
    let start = Instant::now();
    crate::provider::library::mute_log();
    let hooks = mem::take(&mut *HOOKS.lock().unwrap_or_else(PoisonError::into_inner));
    hooks.into_iter().for_each(|hook| contain(|| hook(start)));

    let mut domains = Vec::new();
    retry(|| registry::try_all().map(|all| domains = all).is_some());
    deliver(domains.clone());
    for shared in &domains {
        with_reactor(shared, Reactor::stop);
    }
    retry(hold_off_discovery);
    keep_for_ever(domains);
}

/// Closes every endpoint in good order, each within its own time limit.
fn deliver(mut domains: Vec<Arc<Shared>>) {
    let start = Instant::now();
    while !domains.is_empty() {
        let waited = start.elapsed();
        let is_delivering = |reactor: &mut Reactor| {
            reactor.begin_stop();
            if waited >= WAIT_LIMIT {
                reactor.drop_unpromised();
            }
            reactor.progress();
            reactor.maintain(Instant::now());
            reactor.core.cm.live() > 0
        };
        domains.retain(|shared| with_reactor(shared, is_delivering).unwrap_or(false));
        thread::sleep((waited / 64).clamp(Duration::from_micros(50), Duration::from_millis(10)));
    }
}

/// Tasks are not woken, for they would only fail noisily while the process ends.
fn with_reactor<T>(shared: &Shared, work: impl FnOnce(&mut Reactor) -> T) -> Option<T> {
    let mut reactor = shared.lock_within(WAIT_LIMIT)?;
    let result = work(&mut reactor);
    reactor.forget_woken();
    Some(result)
}

/// Repeats `attempt` until it succeeds, or the time limit runs out.
fn retry(mut attempt: impl FnMut() -> bool) {
    let start = Instant::now();
    while !attempt() && start.elapsed() < WAIT_LIMIT {
        thread::sleep(Duration::from_micros(50));
    }
}
