//! The stopwatch that every path uses, so that all pay the same for being timed.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::case::{Case, Mode, Role};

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
    pub(crate) elapsed: Duration,
    /// User and system time of all the process's threads.
    pub(crate) cpu: Duration,
    /// The process's memory at the end.
    pub(crate) resident_bytes: u64,
}

impl Meter {
    pub(crate) fn new(case: &Case, role: Role) -> Self {
        let laps = match role {
            Role::Initiator if case.mode == Mode::Echo => 1,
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
            elapsed: self.stamps[self.stamps.len() - 1] - self.stamps[0],
            cpu,
            resident_bytes: resident_bytes().unwrap_or(0),
        }
    }

    /// For rounds that overlap, and so were timed by the caller.
    pub(crate) fn finish_with(mut self, transport: &str, rounds: Vec<u64>) -> Samples {
        self.lap();
        Samples {
            rounds,
            ..self.finish(transport)
        }
    }
}

fn resident_bytes() -> Option<u64> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    let pages: u64 = sizes.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

pub(crate) fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
