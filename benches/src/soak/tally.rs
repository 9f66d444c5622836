//! What has been done and checked.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::lock;
use super::plan::Kind;

/// The field names are the JSON format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tally {
    /// Payloads received, and operations on memory.
    pub(super) checked: BTreeMap<Kind, u64>,
    pub(super) bytes: u64,
    /// Those of the operations that were atomic.
    pub(super) atomics: u64,
    /// Futures that were dropped before they were over.
    pub(super) cancelled: u64,
    /// Connections and streams that the server accepted.
    pub(super) links: u64,
}

impl Tally {
    pub(super) fn add(&mut self, other: Self) {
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
pub(super) fn with<T>(work: impl FnOnce(&mut Tally) -> T) -> T {
    static TALLY: Mutex<Option<Tally>> = Mutex::new(None);
    work(lock(&TALLY).get_or_insert_default())
}

pub(super) fn checked(kind: Kind, bytes: usize) {
    with(|tally| {
        *tally.checked.entry(kind).or_default() += 1;
        tally.bytes += bytes as u64;
    });
}
