//! Counters of what has been done and checked.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::config::Kind;
use crate::lock;

/// The field names are the JSON format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counters {
    /// Payloads received, and operations on memory.
    pub(crate) checked: BTreeMap<Kind, u64>,
    pub(crate) bytes: u64,
    /// Those of the operations that were atomic.
    pub(crate) atomics: u64,
    /// Futures that were dropped before they were over.
    pub(crate) cancelled: u64,
    /// Connections and streams that the server accepted.
    pub(crate) links: u64,
}

impl Counters {
    pub(crate) fn add(&mut self, other: Self) {
        for (kind, count) in other.checked {
            *self.checked.entry(kind).or_default() += count;
        }
        self.bytes += other.bytes;
        self.atomics += other.atomics;
        self.cancelled += other.cancelled;
        self.links += other.links;
    }
}

/// Works on what this process has yet to report.
pub(crate) fn with<T>(work: impl FnOnce(&mut Counters) -> T) -> T {
    static COUNTERS: Mutex<Option<Counters>> = Mutex::new(None);
    work(lock(&COUNTERS).get_or_insert_default())
}

pub(crate) fn checked(kind: Kind, bytes: usize) {
    with(|counters| {
        *counters.checked.entry(kind).or_default() += 1;
        counters.bytes += bytes as u64;
    });
}
