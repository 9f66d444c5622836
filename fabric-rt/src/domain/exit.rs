//! Stops every domain before the process ends.
//!
//! libfabric's destructor unloads its providers while other threads still run, so none of ours may
//! be inside it by then. This is also the last chance to deliver what was sent.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use super::Shared;
use crate::discovery::hold_off_discovery;
use crate::memory::keep_for_ever;

/// The longest that exiting waits, first for deliveries and then for locks.
const PATIENCE: Duration = Duration::from_secs(1);

/// Each domain, with the process that opened it: a forked child must leave its parent's alone.
static DOMAINS: Mutex<Vec<(u32, Weak<Shared>)>> = Mutex::new(Vec::new());

pub(super) fn stop_at_exit(shared: &Arc<Shared>) {
    static REGISTER: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind. Registered after libfabric was
    // loaded, it runs before that library's destructor.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(stop_all) });
    let mut domains = DOMAINS.lock().unwrap_or_else(PoisonError::into_inner);
    domains.retain(|(_, shared)| shared.strong_count() > 0);
    domains.push((process::id(), Arc::downgrade(shared)));
}

extern "C" fn stop_all() {
    let mut domains = Vec::new();
    persist(|| {
        let all = DOMAINS.try_lock().map(|all| {
            let ours = all.iter().filter(|(opener, _)| *opener == process::id());
            domains.extend(ours.filter_map(|(_, shared)| shared.upgrade()));
        });
        all.is_ok()
    });
    // Tasks are not woken, for they would only fail noisily while the process ends.
    let with_each = |work: fn(&mut crate::reactor::Reactor) -> bool| {
        let done = domains.iter().filter(|shared| {
            let Some(mut reactor) = shared.lock_within(PATIENCE / 10) else {
                return false;
            };
            let is_done = work(&mut reactor);
            if !reactor.waiters.deferred.is_empty() {
                keep_for_ever(mem::take(&mut reactor.waiters.deferred));
            }
            is_done
        });
        done.count() == domains.len()
    };
    persist(|| {
        with_each(|reactor| {
            reactor.begin_stop();
            reactor.turn();
            reactor.chores(Instant::now());
            reactor.all_endpoints_ended()
        })
    });
    persist(|| {
        with_each(|reactor| {
            reactor.stop();
            true
        })
    });
    persist(hold_off_discovery);
    keep_for_ever(domains);
}

/// Repeats `attempt` until it succeeds, or patience runs out.
fn persist(mut attempt: impl FnMut() -> bool) {
    let start = Instant::now();
    while !attempt() && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_micros(50));
    }
}
