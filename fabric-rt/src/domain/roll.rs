//! The list of this process's domains.

use std::process;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::Shared;

/// Each domain, with the process that opened it: a forked child must leave its parent's alone.
type Entry = (u32, Weak<Shared>);

static DOMAINS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

pub(super) fn enter(shared: &Arc<Shared>) {
    let mut domains = DOMAINS.lock().unwrap_or_else(PoisonError::into_inner);
    domains.retain(|(_, shared)| shared.strong_count() > 0);
    domains.push((process::id(), Arc::downgrade(shared)));
}

pub(crate) fn all() -> Vec<Arc<Shared>> {
    ours(&DOMAINS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// For the end of the process, when the lock's holder may never run again.
pub(super) fn try_all() -> Option<Vec<Arc<Shared>>> {
    DOMAINS.try_lock().ok().map(|domains| ours(&domains))
}

fn ours(domains: &[Entry]) -> Vec<Arc<Shared>> {
    let ours = domains
        .iter()
        .filter(|(opener, _)| *opener == process::id());
    ours.filter_map(|(_, shared)| shared.upgrade()).collect()
}
