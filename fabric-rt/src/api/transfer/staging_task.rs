//! The task that goes with a transfer which waits for a condition, or is staged.
//!
//! It runs on the domain's thread. Each chunk is posted once it has been copied from the device, and
//! copied to the device once it has been read, so the copies and the network work at the same time.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use crate::api::Peer;
use crate::api::device::{Copying, DeviceRegion, Work};
use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::Direction;
use crate::reactor::GateId;
use crate::runtime::{Pace, own_runtime};

/// Enough to keep the device busy, and too few for its queue to make a call block.
const COPIES_AHEAD: usize = 4;

/// What must be done for a transfer, beside posting it.
#[derive(Default)]
pub(super) struct StagingPlan {
    /// Nothing is copied or posted before these have ended.
    pub(super) conditions: Vec<Work>,
    /// Copies that must precede a step, by step.
    downloads: Vec<(usize, DeviceRegion)>,
    /// Copies that must follow a step, by step. None has two.
    uploads: Vec<(usize, DeviceRegion)>,
}

/// Removes the gate when it is dropped.
struct StagingTask {
    /// It keeps the endpoint's slot, and the domain.
    peer: Peer,
    gate: GateId,
    copies: Copies,
    result: Option<Result<()>>,
}

/// Copies under way, oldest first.
#[derive(Default)]
struct Copies(VecDeque<Copying>);

impl StagingPlan {
    pub(super) fn add_copy(&mut self, step: usize, range: DeviceRegion, direction: Direction) {
        match direction {
            Direction::Outgoing => self.downloads.push((step, range)),
            Direction::Incoming => self.uploads.push((step, range)),
        }
    }

    pub(super) fn start(self, peer: &Peer, gate: GateId) {
        let mut task = StagingTask {
            peer: peer.clone(),
            gate,
            copies: Copies::default(),
            result: None,
        };
        drop(peer.shared().tasks.spawn(async move {
            let result = task.run(self).await;
            // The buffers go back to their owner only once the device has let go of them too.
            task.result = Some(result.and(task.copies.finish_all().await));
            drop(task);
        }));
    }
}

impl StagingTask {
    async fn run(&mut self, staging_plan: StagingPlan) -> Result<()> {
        if !self.await_conditions(staging_plan.conditions).await? {
            return Ok(());
        }
        let mut unstarted = staging_plan.downloads.iter();
        for (step, _) in &staging_plan.downloads {
            if !self.release(*step) {
                return Ok(());
            }
            let more = unstarted.by_ref().take(COPIES_AHEAD - self.copies.0.len());
            (self.copies.0).extend(more.map(|(_, range)| range.start_copy(Direction::Outgoing)));
            self.copies.finish_oldest().await?;
        }
        if !self.release(usize::MAX) || staging_plan.uploads.is_empty() {
            return Ok(());
        }
        loop {
            let landed = self.next_landed().await;
            if landed.is_empty() {
                return Ok(());
            }
            for step in landed {
                if let Ok(at) =
                    (staging_plan.uploads).binary_search_by_key(&step, |(step, _)| *step)
                {
                    if self.copies.0.len() == COPIES_AHEAD {
                        self.copies.finish_oldest().await?;
                    }
                    let copy = staging_plan.uploads[at].1.start_copy(Direction::Incoming);
                    self.copies.0.push_back(copy);
                }
            }
        }
    }

    /// `false` means that the transfer was given up meanwhile.
    async fn await_conditions(&self, conditions: Vec<Work>) -> Result<bool> {
        let mut met = pin!(async {
            for condition in conditions {
                condition.await?;
            }
            Ok(true)
        });
        let mut given_up = pin!(self.peer.shared().until(Pace::Never, |reactor, ticket| {
            reactor.tx.check_given_up(self.gate, ticket)
        }));
        poll_fn(|cx| match met.as_mut().poll(cx) {
            Poll::Pending => given_up.as_mut().poll(cx).map(|()| Ok(false)),
            polled => polled,
        })
        .await
    }

    async fn next_landed(&self) -> Vec<usize> {
        let landed = self
            .peer
            .shared()
            .until(Pace::AfterYield, |reactor, ticket| {
                reactor.tx.check_gate(self.gate, ticket)
            });
        landed.await
    }

    fn release(&self, steps: usize) -> bool {
        (self.peer.shared()).with(|reactor| {
            reactor
                .tx
                .release_steps(&mut reactor.core, self.gate, steps)
        })
    }
}

impl Drop for StagingTask {
    fn drop(&mut self) {
        let (peer, gate) = (self.peer.clone(), self.gate);
        let cause = "the domain was shut down, or a condition panicked, before its data was ready";
        let cancelled = || Error::new(ErrorKind::Closed, cause);
        if self.copies.0.is_empty() {
            let result = self.result.take().unwrap_or_else(|| Err(cancelled()));
            return peer
                .shared()
                .with(|reactor| reactor.tx.remove_gate(&mut reactor.core, gate, result));
        }
        peer.shared()
            .with(|reactor| reactor.tx.fail_gated(&mut reactor.core, gate, cancelled()));
        let mut copies = std::mem::take(&mut self.copies);
        // Without the runtime, the transfer's memory is leaked.
        if let Ok(runtime) = own_runtime() {
            runtime.spawn(async move {
                let result = copies.finish_all().await;
                peer.shared()
                    .with(|reactor| reactor.tx.remove_gate(&mut reactor.core, gate, result));
            });
        }
    }
}

impl Copies {
    async fn finish_oldest(&mut self) -> Result<()> {
        // It stays in the list meanwhile, in case this is dropped.
        let Some(copy) = self.0.front_mut() else {
            return Ok(());
        };
        let result = copy.await;
        self.0.pop_front();
        result
    }

    async fn finish_all(&mut self) -> Result<()> {
        let mut result = Ok(());
        while !self.0.is_empty() {
            result = result.and(self.finish_oldest().await);
        }
        result
    }
}
