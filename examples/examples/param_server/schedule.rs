//! Decides who computes what, and which gradients make each version. It does no I/O.
//!
//! Two rules keep versions whole:
//!
//! 1. A gradient is used only once it has landed on every server, and all servers make the same updates
//!    in the same order. So a version means the same on each, even if a worker dies while it pushes.
//! 2. A new version goes to a slot that no worker has been told to read. So a worker finds its version,
//!    however slow it is.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    /// The workers share each batch, and a step waits for all of them
    Sync,
    /// Each worker takes whole batches, and its gradient is applied when it comes
    Async,
}

/// A version of the weights, and the slot in which every server keeps its shard of that.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Version {
    pub(crate) step: u64,
    pub(crate) slot: usize,
}

/// Asks a worker for the gradient of some images.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Task {
    pub(crate) weights: Version,
    pub(crate) positions: Range<u64>,
}

/// Asks the servers to apply the sum of these workers' gradients, which cover one batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Update {
    pub(crate) workers: Vec<usize>,
    pub(crate) result: Version,
}

pub(crate) struct Schedule {
    mode: Mode,
    batch: u64,
    workers: Vec<Worker>,
    latest: Version,
    last_step: u64,
    /// The first image that no task has had. This and the next are for the asynchronous mode.
    next_position: u64,
    /// The batches of workers that died.
    orphans: Vec<Range<u64>>,
}

enum Worker {
    Idle,
    Busy { task: Task, has_landed: bool },
    Dead,
}

impl Schedule {
    /// The weights of `steps.start` must be in slot 0. It uses as many slots as there are workers.
    pub(crate) fn new(mode: Mode, workers: usize, batch: u64, steps: Range<u64>) -> Self {
        Self {
            mode,
            batch,
            workers: (0..workers).map(|_| Worker::Idle).collect(),
            latest: Version {
                step: steps.start,
                slot: 0,
            },
            last_step: steps.end,
            next_position: steps.start.saturating_mul(batch),
            orphans: Vec::new(),
        }
    }

    pub(crate) fn latest(&self) -> Version {
        self.latest
    }

    pub(crate) fn is_over(&self) -> bool {
        self.latest.step >= self.last_step
    }

    pub(crate) fn owes_gradient(&self, worker: usize) -> bool {
        matches!(
            self.workers[worker],
            Worker::Busy {
                has_landed: false,
                ..
            }
        )
    }

    pub(crate) fn is_alive(&self, worker: usize) -> bool {
        !matches!(self.workers[worker], Worker::Dead)
    }

    pub(crate) fn survivors(&self) -> usize {
        (0..self.workers.len())
            .filter(|&worker| self.is_alive(worker))
            .count()
    }

    /// Ends after the steps that have begun.
    pub(crate) fn wind_down(&mut self) {
        self.last_step = self.last_step.min(self.latest.step + self.steps_begun());
    }

    /// Notes that every server has the worker's gradient.
    pub(crate) fn landed(&mut self, worker: usize) {
        if let Some(Worker::Busy { has_landed, .. }) = self.workers.get_mut(worker) {
            *has_landed = true;
        }
    }

    pub(crate) fn died(&mut self, worker: usize) {
        let before = std::mem::replace(&mut self.workers[worker], Worker::Dead);
        if let (Mode::Async, Worker::Busy { task, .. }) = (self.mode, before) {
            self.orphans.push(task.positions);
        }
    }

    /// Gives tasks to the workers that can have one.
    pub(crate) fn assign(&mut self) -> Vec<(usize, Task)> {
        let is_idle = |&worker: &usize| matches!(self.workers[worker], Worker::Idle);
        let idle: Vec<_> = (0..self.workers.len()).filter(is_idle).collect();
        let begun = self.steps_begun();
        let wanted = self.last_step.saturating_sub(self.latest.step + begun);
        let shares: Vec<_> = match self.mode {
            Mode::Sync if begun > 0 || wanted == 0 => Vec::new(),
            Mode::Sync => {
                let parts = self.batch.min(idle.len() as u64);
                let edge = |part| self.latest.step * self.batch + self.batch * part / parts;
                (0..parts).map(|part| edge(part)..edge(part + 1)).collect()
            }
            Mode::Async => (0..wanted.min(idle.len() as u64))
                .map(|_| self.next_batch())
                .collect(),
        };
        let start = |(worker, positions)| {
            let weights = self.latest;
            let task = Task { weights, positions };
            self.workers[worker] = Worker::Busy {
                task: task.clone(),
                has_landed: false,
            };
            (worker, task)
        };
        idle.into_iter().zip(shares).map(start).collect()
    }

    /// Takes an update whose gradients have landed, if there is one.
    pub(crate) fn next_update(&mut self) -> Option<Update> {
        let has_landed = |&(.., has_landed): &(_, _, bool)| has_landed;
        let ready: Vec<_> = match self.mode {
            Mode::Sync if !self.busy().all(|busy| has_landed(&busy)) => return None,
            Mode::Sync => self.busy().collect(),
            Mode::Async => self.busy().filter(has_landed).take(1).collect(),
        };
        let size = |(_, task, _): &(_, &Task, _)| task.positions.end - task.positions.start;
        let images: u64 = ready.iter().map(size).sum();
        let workers: Vec<_> = ready.into_iter().map(|(worker, ..)| worker).collect();
        for &worker in &workers {
            self.workers[worker] = Worker::Idle;
        }
        // If a share died with its worker, the others divide the batch again.
        if images < self.batch {
            return None;
        }
        let is_free = |&slot: &usize| self.busy().all(|(_, task, _)| task.weights.slot != slot);
        let slot = (0..self.workers.len()).find(is_free);
        self.latest = Version {
            step: self.latest.step + 1,
            slot: slot.expect("a worker has just become idle"),
        };
        Some(Update {
            workers,
            result: self.latest,
        })
    }

    /// Each busy worker, with its task and whether its gradient has landed.
    fn busy(&self) -> impl Iterator<Item = (usize, &Task, bool)> {
        (self.workers.iter().enumerate()).filter_map(|(number, worker)| match worker {
            Worker::Busy { task, has_landed } => Some((number, task, *has_landed)),
            _ => None,
        })
    }

    fn steps_begun(&self) -> u64 {
        let busy = self.busy().count() as u64;
        match self.mode {
            Mode::Sync => busy.min(1),
            Mode::Async => busy,
        }
    }

    fn next_batch(&mut self) -> Range<u64> {
        self.orphans.pop().unwrap_or_else(|| {
            self.next_position += self.batch;
            self.next_position - self.batch..self.next_position
        })
    }
}
