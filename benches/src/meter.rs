//! The stopwatch that every path uses, so that all pay the same for being timed.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::case::{Case, Role};

/// Call [`start`](Self::start) before each of [`Case::phases`], and at the initiator
/// [`lap`](Self::lap) after each round. Only the last phase is kept.
#[derive(Debug)]
pub(crate) struct Meter {
    stamps: Vec<Instant>,
    cpu_at_start: Duration,
}

/// What one side saw in the timed phase.
#[derive(Debug)]
pub(crate) struct Samples {
    /// What really carried the data, such as the provider that libfabric chose.
    pub(crate) transport: String,
    /// The time of each round, in nanoseconds; empty at the target.
    pub(crate) rounds: Vec<u64>,
    /// User and system time of all the process's threads.
    pub(crate) cpu: Duration,
}

impl Meter {
    pub(crate) fn new(case: &Case, role: Role) -> Self {
        let laps = match role {
            Role::Initiator => case.phases().into_iter().fold(0, u64::max) as usize,
            Role::Target => 0,
        };
        Self {
            // Filled, so that no lap takes a page fault.
            stamps: vec![Instant::now(); laps + 1],
            cpu_at_start: cpu_time(),
        }
    }

    pub(crate) fn start(&mut self) {
        self.stamps.clear();
        self.cpu_at_start = cpu_time();
        self.lap();
    }

    #[inline]
    pub(crate) fn lap(&mut self) {
        self.stamps.push(Instant::now());
    }

    pub(crate) fn finish(self, transport: &str) -> Samples {
        let cpu = cpu_time() - self.cpu_at_start;
        let nanos = |pair: &[Instant]| (pair[1] - pair[0]).as_nanos() as u64;
        Samples {
            transport: transport.into(),
            rounds: self.stamps.windows(2).map(nanos).collect(),
            cpu,
        }
    }
}

fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
