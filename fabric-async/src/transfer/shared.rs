//! The state of a session, which its handles and its rails share.
//!
//! Its lock is taken before that of a write or a lease, and those before a pool's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::runtime::Handle;
use tracing::Instrument;

use super::control::ControlChannel;
use super::lease::Record;
use super::rail::RailState;
use super::watched::Watched;
use super::wire::Control;
use super::write::{Job, Schedule};
use super::{RemoteLease, cancelled};
use crate::{Access, Error, ErrorKind, Result};

/// How many transfers of ended leases are remembered. They take about 3 MiB, and last for the default keep-alive
/// time at 17,000 transfers a second.
const REMEMBERED: usize = 1 << 18;
/// These matter only if a second rail comes just as the first fails.
const REMEMBERED_WITH_ONE_RAIL: usize = 4096;

pub(super) struct Shared {
    /// The peer's differs in the lowest bit.
    pub(super) id: u64,
    pub(super) span: tracing::Span,
    pub(super) state: Watched<State>,
    runtime: Handle,
    next_id: AtomicU64,
}

#[derive(Default)]
pub(super) struct State {
    /// The first carries our control messages.
    pub(super) rails: BTreeMap<u64, RailState>,
    pub(super) control: ControlChannel,
    pub(super) schedule: Schedule,
    leases: HashMap<u64, Arc<Record>>,
    /// Transfers that landed whole. One whose last reply was lost with its rail must not then be told that it failed.
    finished: BTreeSet<u64>,
    pub(super) has_had_two_rails: bool,
    /// The peer has ended a rail in good order.
    pub(super) has_peer_closed: bool,
    pub(super) end: Option<Error>,
}

impl Shared {
    /// `link` is the id of the first rail's link. It must be called within a runtime.
    pub(super) fn new(link: u64, is_client: bool) -> Arc<Self> {
        Arc::new(Self {
            id: link << 1 | u64::from(is_client),
            span: tracing::debug_span!("session", id = format_args!("{link:016x}")),
            state: Watched::new(State::default()),
            runtime: Handle::current(),
            next_id: AtomicU64::new(0),
        })
    }

    /// For rails, leases, writes and chunks.
    pub(super) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task.instrument(self.span.clone()));
    }

    pub(super) async fn ended(&self) -> Error {
        self.state.until(|state| state.end.clone()).await
    }

    pub(super) fn close(&self) {
        self.state
            .update(|state| state.end(Error::new(ErrorKind::Closed, "the session was closed")));
    }

    pub(super) fn schedule(&self, job: &Arc<Job>) {
        self.state.update(|state| state.schedule(job));
    }

    /// Fails a write, and tells the peer.
    pub(super) fn abort(&self, job: &Job, error: Error) {
        if job.fail(error.clone()) {
            self.tell(Control::Abort {
                transfer: job.id,
                to: job.to,
                error,
            });
        }
    }

    pub(super) fn tell(&self, message: Control) {
        self.state
            .update(|state| state.end.is_none().then(|| state.control.push(message)));
    }

    pub(super) fn add_lease(&self, record: &Arc<Record>) {
        let mut state = self.state.lock();
        match &state.end {
            Some(error) => record.stop(error.clone()),
            None => drop(state.leases.insert(record.remote.id, Arc::clone(record))),
        }
    }

    pub(super) fn remove_lease(&self, id: u64, finished: Vec<u64>) {
        let mut state = self.state.lock();
        state.leases.remove(&id);
        state.finished.extend(finished);
        let most = match state.has_had_two_rails {
            true => REMEMBERED,
            false => REMEMBERED_WITH_ONE_RAIL,
        };
        while state.finished.len() > most {
            state.finished.pop_first();
        }
    }

    /// The lease that the peer has named.
    pub(super) fn find_lease(&self, named: &RemoteLease, access: Access) -> Result<Arc<Record>> {
        let record = self.state.lock().leases.get(&named.id).cloned();
        let record = record.ok_or_else(|| cancelled("the lease was cancelled, or has ended"))?;
        record.remote.check(self.id, access, named.page_size)?;
        named
            .check(self.id, access, record.remote.page_size)
            .map(|()| record)
    }

    pub(super) fn has_finished(&self, transfer: u64) -> bool {
        self.state.lock().finished.contains(&transfer)
    }
}

impl State {
    pub(super) fn schedule(&mut self, job: &Arc<Job>) {
        match &self.end {
            Some(error) => job.orphan(error.clone()),
            None => self.schedule.push(job),
        }
    }

    /// Each rail then ends, and fails the writes that only it still knows.
    pub(super) fn end(&mut self, error: Error) {
        if self.end.is_none() {
            self.schedule
                .drain()
                .for_each(|job| job.orphan(error.clone()));
            self.leases
                .values()
                .for_each(|record| record.stop(error.clone()));
            self.end = Some(error);
        }
    }
}
