//! Seeded faults between a program and its provider: storms of `EAGAIN`, error entries, and late,
//! reordered and missing completions.
//!
//! An [`Injector`] swaps the ops tables of one open domain for its own. So it works on every real
//! provider and on the layer's imitations alike, and leaves the process's other domains alone. Its
//! [`Journal`] says what the provider was really given, which a test compares with what it was told.
//!
//! It sees the calls that `fabric-rt` posts with, on endpoints that have one completion queue, no
//! prefix, and one message for each receive.
//!
//! # Safety
//!
//! The `unsafe` blocks rest on two rules.
//!
//! 1. The program calls as libfabric's manual pages require, and lends only the host's memory.
//! 2. Our entries are only in tables that `Table::install` made, which live until the fabric closes.

mod fate;
mod journal;
mod objects;
mod posts;
mod state;
mod table;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, mem};

use fabric_sys::{fid_domain, fid_fabric};

pub use self::fate::{Fault, Rates};
pub use self::journal::{Journal, Transmit};
use self::state::State;

/// Injects faults into one domain. Clones share it.
#[derive(Clone)]
pub struct Injector(Arc<Mutex<State>>);

impl Injector {
    /// Takes over the endpoints and completion queues that `domain` opens from now on. It injects
    /// nothing until it is [armed](Self::arm).
    ///
    /// `is_released` says whether the program has let go of any of these addresses. It is a
    /// [breach](Journal::breaches) if it has, at the last moment at which the provider may use them.
    ///
    /// # Safety
    ///
    /// Both objects must be open and not in use meanwhile, and `domain` must be the fabric's only one.
    pub unsafe fn install(
        fabric: *mut fid_fabric,
        domain: *mut fid_domain,
        is_released: impl Fn(&Range<usize>) -> bool + Send + 'static,
    ) -> Self {
        let injector = Self(Arc::new(Mutex::new(State::new(Box::new(is_released)))));
        // SAFETY: the caller's contract.
        unsafe { objects::take_over(&injector, fabric, domain) };
        injector
    }

    /// Starts to inject. The seed and an operation's place in the order decide what it suffers.
    pub fn arm(&self, seed: u64, rates: Rates) {
        self.state().fates = fate::Fates::new(seed, rates);
    }

    /// Ends the present stall, and lets the completions go that were [withheld](Fault::Withheld).
    pub fn relent(&self) {
        self.state().relent();
    }

    /// Looks at what has happened so far.
    pub fn journal<T>(&self, look: impl FnOnce(&Journal) -> T) -> T {
        look(&self.state().journal)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a panic in an entry aborts")
    }

    /// The tables hold clones, so this is what lets the state go.
    fn drop_tables(&self) {
        let tables = mem::take(&mut self.state().tables);
        drop(tables);
    }
}

impl fmt::Debug for Injector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Injector").finish_non_exhaustive()
    }
}

/// An error number as calls return it.
const fn error(code: i32) -> isize {
    -(code as isize)
}
