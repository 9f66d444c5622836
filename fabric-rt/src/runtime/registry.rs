//! The list of this process's domains, which are all locked while the process forks.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::Duration;

use crate::base::fork::is_forked_child;
use crate::runtime::{Locked, Shared};

static DOMAINS: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

thread_local! {
    /// Each lock is declared before the domain that it borrows, so that it is dropped first.
    static HELD: RefCell<Vec<(Locked<'static>, Arc<Shared>)>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn enter(shared: &Arc<Shared>) {
    static REGISTER: Once = Once::new();
    // SAFETY: the handlers are plain functions that do not unwind.
    REGISTER.call_once(|| unsafe {
        libc::pthread_atfork(Some(lock_all), Some(unlock_all), Some(unlock_all));
    });
    let mut domains = DOMAINS.lock().unwrap_or_else(PoisonError::into_inner);
    domains.retain(|shared| shared.strong_count() > 0);
    domains.push(Arc::downgrade(shared));
}

/// A forked child has none of its own.
pub(crate) fn all() -> Vec<Arc<Shared>> {
    match is_forked_child() {
        true => Vec::new(),
        false => alive(&DOMAINS.lock().unwrap_or_else(PoisonError::into_inner)),
    }
}

/// For the end of the process, when the lock's holder may never run again.
pub(super) fn try_all() -> Option<Vec<Arc<Shared>>> {
    DOMAINS.try_lock().ok().map(|domains| alive(&domains))
}

fn alive(domains: &[Weak<Shared>]) -> Vec<Arc<Shared>> {
    domains.iter().filter_map(Weak::upgrade).collect()
}

/// A lock that another thread holds during a fork would stay held in the child for ever.
extern "C" fn lock_all() {
    /// It runs out only if the forking thread itself holds the lock, as a log's subscriber might.
    const LIMIT: Duration = Duration::from_secs(5);
    let lock = |shared: Arc<Shared>| {
        // SAFETY: the lock is kept beside the `Arc`, and dropped before it.
        let borrowed: &'static Shared = unsafe { &*Arc::as_ptr(&shared) };
        Some((borrowed.lock_within(LIMIT)?, shared))
    };
    let _ = HELD.try_with(|held| held.replace(all().into_iter().filter_map(lock).collect()));
}

extern "C" fn unlock_all() {
    let held = HELD.try_with(RefCell::take).unwrap_or_default();
    for (lock, shared) in held {
        drop(lock);
        // Only the calls of a signal handler are allowed here in the child, so it frees no domain.
        if is_forked_child() {
            std::mem::forget(shared);
        }
    }
}
