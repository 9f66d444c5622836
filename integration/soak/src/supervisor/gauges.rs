//! What a process holds, and whether that grows.

use std::path::PathBuf;
use std::{fmt, fs};

use anyhow::{Context, Result};
use rustix::process::Pid;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Gauge {
    ResidentKib,
    AddressSpaceKib,
    Mappings,
    Descriptors,
    ShmFiles,
}

/// In the order of [`Gauge::ALL`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Gauges([u64; Gauge::ALL.len()]);

/// How one gauge moved after warm-up. The field names are the JSON format.
#[derive(Debug, Serialize)]
pub(super) struct Growth {
    gauge: Gauge,
    /// The medians of the first and the last third.
    under_load: [u64; 2],
    /// With no client, before and after.
    at_rest: [u64; 2],
    pub(super) is_flat: bool,
}

impl Gauge {
    const ALL: [Self; 5] = [
        Self::ResidentKib,
        Self::AddressSpaceKib,
        Self::Mappings,
        Self::Descriptors,
        Self::ShmFiles,
    ];

    /// How much it may rise at rest from `before`. Allocators and pools keep their peaks, which creep up.
    fn slack(self, before: u64) -> u64 {
        match self {
            Self::ResidentKib => (8 << 10) + before / 10,
            // A thread's first allocation can reserve 64 MiB.
            Self::AddressSpaceKib => 256 << 10,
            Self::Mappings => 16 + before / 10,
            Self::Descriptors => 2,
            Self::ShmFiles => 0,
        }
    }
}

impl Gauges {
    pub(super) fn read(pid: Pid) -> Result<Self> {
        let directory = PathBuf::from(format!("/proc/{}", pid.as_raw_nonzero()));
        let status = fs::read_to_string(directory.join("status"))?;
        let kib = |field: &str| -> Result<u64> {
            let value = status.lines().find_map(|line| line.strip_prefix(field));
            let value = value.and_then(|value| value.split_whitespace().next());
            Ok(value.context("the process has ended")?.parse()?)
        };
        Ok(Self([
            kib("VmRSS:")?,
            kib("VmSize:")?,
            fs::read_to_string(directory.join("maps"))?.lines().count() as u64,
            fs::read_dir(directory.join("fd"))?.count() as u64,
            shm_files(pid).count() as u64,
        ]))
    }
}

impl Growth {
    pub(super) fn of(samples: &[Gauges], before: Gauges, after: Gauges) -> Vec<Self> {
        let third = samples.len() / 3;
        let thirds = [&samples[..third], &samples[samples.len() - third..]];
        let judge = |gauge: Gauge| {
            let value = |gauges: &Gauges| gauges.0[gauge as usize];
            let [early, late] = thirds.map(|samples| {
                let mut values: Vec<_> = samples.iter().map(value).collect();
                *values.select_nth_unstable(third / 2).1
            });
            let [before, after] = [&before, &after].map(value);
            // Under load it also follows the number of clients that are coming and going.
            let swing = early.saturating_sub(before) / 4 + 2;
            Self {
                gauge,
                under_load: [early, late],
                at_rest: [before, after],
                is_flat: after <= before + gauge.slack(before)
                    && late <= early + gauge.slack(early) + swing,
            }
        };
        Gauge::ALL.map(judge).into()
    }
}

/// A process that is killed cannot do this itself. Gives their number.
pub(crate) fn remove_shm_files(pid: Pid) -> usize {
    shm_files(pid).flat_map(fs::remove_file).count()
}

fn shm_files(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let prefix = format!("{}:", pid.as_raw_nonzero());
    let entries = fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    let own = entries.filter(move |entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    own.map(|entry| entry.path())
}

impl fmt::Display for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [resident, _, mappings, descriptors, _] = self.0;
        let resident = resident as f64 / 1024.0;
        write!(
            f,
            "{resident:.1} MiB, {descriptors} descriptors, {mappings} mappings"
        )
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.gauge {
            Gauge::ResidentKib => "resident KiB",
            Gauge::AddressSpaceKib => "KiB of address space",
            Gauge::Mappings => "mappings",
            Gauge::Descriptors => "descriptors",
            Gauge::ShmFiles => "files in /dev/shm",
        };
        let ([early, late], [before, after]) = (self.under_load, self.at_rest);
        let verdict = if self.is_flat { "flat" } else { "growing" };
        write!(
            f,
            "{name} {verdict}: {early} to {late} under load, {before} to {after} at rest"
        )
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::getpid;

    use super::*;

    const REST: [u64; 5] = [50_000, 1_000_000, 200, 20, 0];

    /// The gauges that grow if, over a noisy run, `gauge` gains so much under load and at rest.
    fn growing(gauge: Gauge, under_load: u64, at_rest: u64) -> Vec<Gauge> {
        let with = |mut values: [u64; 5], gain| {
            values[gauge as usize] += gain;
            Gauges(values)
        };
        let sample = |time: u64| {
            let peak = if time.is_multiple_of(7) { 3 } else { 2 };
            with(REST.map(|value| peak * value), under_load * time / 300)
        };
        let samples: Vec<_> = (0..300).map(sample).collect();
        let all = Growth::of(&samples, Gauges(REST), with(REST, at_rest));
        let growing = all.into_iter().filter(|growth| !growth.is_flat);
        growing.map(|growth| growth.gauge).collect()
    }

    #[test]
    fn a_leak_shows_under_load_or_at_rest_and_noise_does_not() {
        for (gauge, leak) in Gauge::ALL.into_iter().zip([20_000, 400_000, 60, 4, 1]) {
            assert_eq!(growing(gauge, 0, 0), []);
            assert_eq!(growing(gauge, 0, leak), [gauge]);
            assert_eq!(growing(gauge, 6 * leak, 0), [gauge]);
        }
    }

    #[test]
    fn the_gauges_follow_a_real_process() {
        let before = Gauges::read(getpid()).unwrap().0;
        let memory = std::hint::black_box(vec![1u8; 64 << 20]);
        let files = [(); 100].map(|()| fs::File::open("/dev/null").unwrap());
        let after = Gauges::read(getpid()).unwrap().0;
        for (gauge, least) in [(Gauge::ResidentKib, 32 << 10), (Gauge::Descriptors, 50)] {
            assert!(after[gauge as usize] > before[gauge as usize] + least);
        }
        drop((memory, files));
    }
}
