//! A rank's unfinished collectives, in the order of their calls.

use std::collections::VecDeque;
use std::future::pending;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::allocation::BoxBytes;

use super::call::{Call, HEADER_LEN};
use super::operation::Operation;
use super::plan::Work;
use super::progress::Progress;
use super::run::{NUMBER_BITS, Position, Run, Spares};
use super::schedule::SMALL;
use crate::background::{self, Task};
use crate::job::group::Shared;

use crate::{Error, ErrorKind, Provider, Result};

/// How many collectives run at a time. Each can leave a message unread at a rank that is behind, and
/// tcp reads nothing past a limit of those, which is 64 if libfabric was in use before it was raised.
const MOST_RUNNING: usize = 16;
/// Dropping a future cannot wait, so the group fails once the dropped collectives that are unfinished
/// exceed both this number and these bytes.
const MOST_DROPPED: usize = 1024;
const MOST_DROPPED_BYTES: usize = 64 << 20;
/// About what a collective takes beside its data.
const OVERHEAD: usize = 1024;

pub(in crate::job) struct Collectives {
    queue: Mutex<Queue>,
    progress: Arc<Progress>,
    /// The most data that goes with an opening exchange.
    pub(super) small: usize,
}

#[derive(Default)]
struct Queue {
    /// Oldest first. The first [`MOST_RUNNING`] are admitted.
    entries: VecDeque<Entry>,
    entered: u64,
    is_closed: bool,
    dropped: usize,
    dropped_bytes: usize,
    /// The buffers of the collective that ended last.
    spares: Spares,
}

struct Entry {
    operation: Arc<Operation>,
    /// What it counts for, once its future is dropped.
    dropped_bytes: Option<usize>,
}

impl Collectives {
    pub(in crate::job) fn new(provider: &Provider) -> Self {
        // An opening can come before its receive. If that blocked later transfers, a rank that takes its
        // collectives one by one would never get to it.
        Self {
            small: match provider.unexpected_sends_block() {
                true => SMALL.min(provider.inject_size().saturating_sub(HEADER_LEN)),
                false => SMALL,
            },
            queue: Mutex::default(),
            progress: Arc::default(),
        }
    }

    /// Starts the task that polls the collectives that their callers do not.
    pub(in crate::job) fn start_progress(&self, shared: &Arc<Shared>) -> Result<Task<()>> {
        background::spawn(Arc::clone(&self.progress).run(Arc::downgrade(shared)))
    }

    /// Refuses any more. The others are told that this rank is leaving, and once the unfinished ones are
    /// over, that it has left.
    pub(in crate::job) fn close(&self, shared: &Shared) {
        let mut queue = self.lock();
        queue.is_closed = true;
        let has_unfinished = !queue.entries.is_empty();
        queue_changed(shared, queue);
        if has_unfinished {
            shared.failure_detector.announce_leaving(0);
        }
    }

    /// Whether the rank is leaving, and waits for its collectives to end.
    pub(in crate::job) fn is_draining(&self) -> bool {
        let queue = self.lock();
        queue.is_closed && !queue.entries.is_empty()
    }

    /// Whether a collective is unfinished that only its own future can move.
    pub(in crate::job) fn has_one_in_place(&self) -> bool {
        self.lock().in_place().is_some()
    }

    /// Ends if such a collective is not polled for the time limit, and fails the group.
    pub(in crate::job) async fn until_stalled(&self, shared: &Shared) -> Error {
        let Some(operation) = self.lock().in_place() else {
            return pending().await;
        };
        let stalled = operation.until_stalled(shared.rank, shared.health.limit());
        shared.fail(stalled.await)
    }

    /// Ends them all, since each keeps the group's endpoint open.
    pub(in crate::job) fn cancel_all(&self, error: &Error) {
        let entries = std::mem::take(&mut self.lock().entries);
        for entry in entries {
            entry.operation.cancel(error);
        }
    }

    /// Every step before this one has sent its message.
    pub(in crate::job) fn position(&self) -> Position {
        let queue = self.lock();
        let oldest = queue
            .entries
            .front()
            .map(|entry| Arc::clone(&entry.operation));
        let number = oldest
            .as_ref()
            .map_or(queue.entered, |oldest| oldest.number);
        drop(queue);
        let position = oldest.and_then(|oldest| oldest.position());
        position.unwrap_or(Position { number, step: 0 })
    }

    /// The steps that wait for a message, with the rank that is to send it.
    pub(in crate::job) fn awaited(&self) -> Vec<(usize, Position)> {
        let running = self.running();
        running.iter().filter_map(|it| it.awaited()).collect()
    }

    /// The oldest collective that waits for a message, with its step and the rank that is to send that.
    pub(in crate::job) fn oldest_waiting(&self) -> Option<(Call, (usize, Position))> {
        self.running()
            .iter()
            .find_map(|it| it.call().zip(it.awaited()))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.lock().entries.is_empty()
    }

    /// Gives a call its place. Also gives an earlier one that works in place.
    pub(super) fn enter(
        &self,
        shared: &Arc<Shared>,
        work: Work,
        data: Option<BoxBytes>,
    ) -> Result<(Arc<Operation>, Option<Arc<Operation>>)> {
        shared.health.check()?;
        let mut queue = self.lock();
        if queue.is_closed {
            let cause = "this rank has left the group";
            return Err(Error::new(ErrorKind::Closed, cause));
        }
        let number = queue.entered;
        // A tag has only the number's low bits. Half their range allows for ranks that are behind.
        let oldest = queue.entries.front().map(|entry| entry.operation.number);
        let since = oldest.map_or(0, |oldest| number - oldest);
        if since >= 1 << (NUMBER_BITS - 1) {
            drop(queue);
            let rank = shared.rank;
            let cause =
                format!("rank {rank} has called {since} collectives since one that is unfinished");
            return Err(shared.fail(Error::new(ErrorKind::Exhausted, cause)));
        }
        queue.entered += 1;
        shared.health.note_entered(queue.entered);
        let run = Run::new(shared, number, work, std::mem::take(&mut queue.spares));
        let has_room = queue.entries.len() < MOST_RUNNING;
        let operation = Operation::new(Box::new(run), data, has_room, &self.progress);
        let earlier = queue.in_place();
        queue.entries.push_back(Entry {
            operation: Arc::clone(&operation),
            dropped_bytes: None,
        });
        drop(queue);
        if has_room {
            self.progress.arm();
        }
        Ok((operation, earlier))
    }

    /// Counts a collective with `len` bytes of data whose future was dropped.
    pub(super) fn count_dropped(&self, rank: usize, number: u64, len: usize) -> Result<()> {
        let mut queue = self.lock();
        let Some(position) = queue.position(number) else {
            return Ok(());
        };
        queue.entries[position].dropped_bytes = Some(OVERHEAD + len);
        queue.dropped += 1;
        queue.dropped_bytes += OVERHEAD + len;
        if queue.dropped <= MOST_DROPPED || queue.dropped_bytes <= MOST_DROPPED_BYTES {
            return Ok(());
        }
        let cause = format!(
            "rank {rank} dropped over {MOST_DROPPED} unfinished collectives, which take over {} MiB",
            MOST_DROPPED_BYTES >> 20
        );
        Err(Error::new(ErrorKind::Exhausted, cause))
    }

    /// A collective is over, and the next may run.
    pub(super) fn remove(&self, shared: &Shared, number: u64, spares: Spares, was_detached: bool) {
        let mut queue = self.lock();
        queue.spares = spares;
        let Some(entry) = (queue.position(number)).and_then(|at| queue.entries.remove(at)) else {
            return;
        };
        if let Some(bytes) = entry.dropped_bytes {
            queue.dropped -= 1;
            queue.dropped_bytes -= bytes;
        }
        let next = queue.entries.get(MOST_RUNNING - 1);
        let next = next.map(|entry| Arc::clone(&entry.operation));
        queue_changed(shared, queue);
        if let Some(next) = next {
            next.admit(was_detached);
        }
    }

    pub(super) fn running(&self) -> Vec<Arc<Operation>> {
        let queue = self.lock();
        let running = queue.entries.iter().take(MOST_RUNNING);
        running.map(|entry| Arc::clone(&entry.operation)).collect()
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queue {
    fn position(&self, number: u64) -> Option<usize> {
        let number_of = |entry: &Entry| entry.operation.number;
        self.entries.binary_search_by_key(&number, number_of).ok()
    }

    fn in_place(&self) -> Option<Arc<Operation>> {
        let running = self.entries.iter().take(MOST_RUNNING);
        let mut operations = running.map(|entry| &entry.operation);
        operations
            .find(|operation| operation.is_in_place())
            .cloned()
    }
}

/// The others wait for a rank that has left only until the time limit, so it says so after its last step.
fn queue_changed(shared: &Shared, queue: MutexGuard<'_, Queue>) {
    let last = (queue.is_closed && queue.entries.is_empty()).then_some(queue.entered);
    drop(queue);
    if let Some(entered) = last {
        shared.failure_detector.leave(entered);
    }
}
