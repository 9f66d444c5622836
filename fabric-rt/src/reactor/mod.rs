//! Everything behind a domain's lock: libfabric's objects, the operations in flight, and who waits for them.
//!
//! The [`Reactor`] composes four parts, each of which keeps its own state. [`cq`] reads completions, [`cm`]
//! has the endpoints and their peers, and [`tx`] and [`rx`] have the operations on them. The last two know
//! nothing of each other, and reach the first two through the [`Core`].

// Each of these imports only those before it.
mod stats;

mod waiters;

mod wire;

mod cq;

mod cm;

mod core;

mod rx;

mod tx;

mod arrivals;
mod counters;
mod registrations;
mod words;

// These are the reactor itself.
mod close;
mod direct;
mod dispatch;
mod maintenance;
mod open;
mod park;

#[cfg(all(test, not(fabric_loom)))]
mod tests;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use self::arrivals::{Holder, refuse_own_immediate};
pub(crate) use self::cm::Opening;
pub(crate) use self::core::Core;
pub use self::direct::Arrived;
pub(crate) use self::open::EndpointSetup;
pub(crate) use self::park::ParkPlan;
pub use self::rx::ReceiveBuffers;
pub(crate) use self::rx::{Delivery, Match};
pub use self::stats::{Metric, Metrics};
pub(crate) use self::tx::{
    AtomicForm, AtomicKind, BULK_STEP, Destination, GateId, Plan, PostGate, Step, Verb,
    atomic_limit, check_atomic,
};
pub(crate) use self::waiters::{Deferred, Handoff, Parked, Ticket, WaitQueue};
pub(crate) use self::wire::Outcome;
use self::{arrivals::Arrivals, counters::Counters, registrations::Registrations, words::Words};
use self::{rx::Rx, stats::Stats, tx::Tx};
use crate::base::error::Result;
use crate::base::platform;
use crate::provider::{EndpointKind, Info, Provider};

/// The most reads that come before a retry. With a default pool, they take 256 messages.
const UNBLOCK_READS: usize = 16;

pub(crate) struct Reactor {
    pub(crate) tx: Tx,
    pub(crate) rx: Rx,
    pub(crate) arrivals: Arrivals,
    pub(crate) words: Words,
    pub(crate) counters: Counters,
    pub(crate) registrations: Registrations,
    pub(crate) core: Core,
    next_maintenance: Instant,
    stop_watchers: WaitQueue,
}

impl Reactor {
    pub(crate) fn open(
        provider: Arc<Provider>,
        info: &Info,
        quarantine_limit: usize,
    ) -> Result<Self> {
        Ok(Self {
            tx: Tx::new(&provider),
            rx: Rx::default(),
            arrivals: Arrivals::default(),
            words: Words::default(),
            counters: Counters::default(),
            registrations: Registrations::default(),
            core: Core::open(provider, info, quarantine_limit)?,
            next_maintenance: platform::now(),
            stop_watchers: WaitQueue::default(),
        })
    }

    /// Makes one round of progress, and counts the completions that it found.
    pub(crate) fn progress(&mut self) -> usize {
        if self.rx.needs_repost() {
            self.rx.repost_all(&mut self.core);
        }
        let mut found = self.read_completions();
        if self.tx.has_blocked() {
            found += self.unblock(found == 0);
        }
        if self.counters.are_watched() {
            found += self.counters.check_watched(&mut self.core);
        }
        if self.words.are_watched() {
            found += self.words.check_some(&mut self.core.waiters);
        }
        if !self.core.cm.due().is_empty() {
            self.advance_endpoints();
        }
        found
    }

    /// Tries refused posts again. Their peer may be stalled on sending to us, so this first takes what it
    /// has sent. It counts the completions that it found.
    fn unblock(&mut self, mut is_dry: bool) -> usize {
        let mut found = 0;
        if self.core.provider.endpoint_kind() != EndpointKind::Connected {
            for peer in self.tx.blocked() {
                self.rx.expect_answers(peer.endpoint, self.tx.len());
            }
        }
        for _ in 0..UNBLOCK_READS {
            if is_dry {
                break;
            }
            self.rx.repost_all(&mut self.core);
            let count = self.read_completions();
            (found, is_dry) = (found + count, count == 0);
        }
        self.tx.retry_blocked(&mut self.core);
        found
    }

    /// Comes between two rounds of a spin. It may wait a microsecond for a reason to make the next.
    #[inline]
    pub(crate) fn pause(&self) {
        // The completion of a transfer of our own is no message.
        if self.tx.unfinished() == 0 && !self.rx.needs_repost() {
            self.core.workarounds.await_message();
        }
    }

    /// Whether there are wakers or destructors to run once the lock is released. Asking wakes the readers of
    /// the messages that the caller has not taken.
    #[inline]
    pub(crate) fn has_woken(&mut self) -> bool {
        if self.rx.has_news() {
            self.rx.wake_readers(&mut self.core);
        }
        !self.core.waiters.deferred.is_empty()
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            endpoints: self.core.cm.len() as u64,
            pending_transfers: self.tx.unfinished() as u64,
            registered_bytes: self.registrations.bytes() as u64,
            held_back_bytes: self.core.quarantine.bytes() as u64,
            ..self.core.stats
        }
    }
}
