//! Stops every domain before the process ends.
//!
//! libfabric's destructor unloads its providers while other threads still run, so none of ours may
//! be inside it by then. This is also the last chance to deliver what was sent.

use std::sync::Once;
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::roll;
use crate::discovery::hold_off_discovery;
use crate::memory::keep_for_ever;

/// The longest that exiting waits, first for deliveries and then for locks.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) fn stop_domains_at_exit() {
    static REGISTER: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind. Registered after libfabric was
    // loaded, it runs before that library's destructor.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(stop_all) });
}

extern "C" fn stop_all() {
    crate::library::mute_log();
    let mut domains = Vec::new();
    persist(|| roll::try_all().map(|all| domains = all).is_some());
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
