//! The time that a wait is given once it is probably in vain.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

/// When each kind of wait gives up. It outlives the waits' futures, so that a caller which keeps cancelling and
/// repeating one still gets its error.
pub(crate) struct Graces<K>(Mutex<BTreeMap<K, (u64, Instant)>>);

impl<K: Ord> Graces<K> {
    /// The end of the grace for `wait`, which begins with the first call. It begins again whenever `progress`
    /// has changed, since the wait is then for something else.
    pub(crate) fn end_of(&self, wait: K, progress: u64, grace: Duration) -> Instant {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh = (progress, Instant::now() + grace);
        let known = all.entry(wait).or_insert(fresh);
        if known.0 != progress {
            *known = fresh;
        }
        known.1
    }
}

impl<K> Default for Graces<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}
