//! The process that the user starts: it replaces clients, samples the server, and reports the result.

mod gauges;
mod report;
mod workers;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fastrand::Rng;

pub(super) use self::gauges::remove_shm_files;
use self::gauges::{Gauges, Growth};
use self::report::Report;
use self::workers::Workers;
use super::Options;
use super::config::Config;

/// A shorter soak is all warm-up.
const JUDGED_FROM: Duration = Duration::from_secs(60);
const SAMPLE_PERIOD: Duration = Duration::from_millis(250);
/// A stream's endpoint outlasts it by two seconds.
const SETTLE_TIME: Duration = Duration::from_secs(4);

struct Supervisor<'a> {
    options: &'a Options,
    workers: Workers<'a>,
    rng: Rng,
    /// The time under load before this phase.
    elapsed: Duration,
}

pub(super) fn run(options: &Options, config: &Config, seed: u64) -> Result<()> {
    let soak = || -> Result<Report> {
        let mut supervisor = Supervisor {
            options,
            workers: Workers::start(config)?,
            rng: Rng::with_seed(seed),
            elapsed: Duration::ZERO,
        };
        let whole = Duration::from_secs(options.seconds.into());
        let growth = match whole >= JUDGED_FROM {
            true => supervisor.measure_growth(whole)?,
            false => supervisor.run_load(whole).map(|_| Vec::new())?,
        };
        supervisor.workers.stop_all()?;
        Ok(Report::new(
            options,
            seed,
            supervisor.workers.totals(),
            growth,
        ))
    };
    let report = soak().with_context(|| format!("the soak failed, with --seed {seed}"))?;
    report.print(options.json)?;
    match report.growth.iter().find(|growth| !growth.is_flat) {
        Some(growth) => bail!("the soak failed, with --seed {seed}: {growth}"),
        None => Ok(()),
    }
}

impl Supervisor<'_> {
    /// Measures growth under load, and also at rest, where the figures have no noise.
    fn measure_growth(&mut self, whole: Duration) -> Result<Vec<Growth>> {
        self.run_load(whole / 5)?;
        let before = self.sample_at_rest()?;
        let samples = self.run_load(whole - whole / 5)?;
        Ok(Growth::of(&samples, before, self.sample_at_rest()?))
    }

    /// Starts the clients, keeps replacing them for that long, and stops them.
    fn run_load(&mut self, length: Duration) -> Result<Vec<Gauges>> {
        for _ in 0..self.options.clients {
            self.workers.spawn(self.rng.u64(..))?;
        }
        (self.workers).wait_until("the clients' start", Workers::have_all_joined)?;
        let progress_period = Duration::from_secs((self.options.seconds / 20).clamp(1, 60).into());
        let (start, mut samples) = (Instant::now(), Vec::new());
        let (mut sample_at, mut progress_at) = (Duration::ZERO, progress_period);
        let mut replace_at = self.replace_delay();
        loop {
            let now = sample_at.min(replace_at).min(length);
            self.workers.wait(start + now)?;
            if now == length {
                break;
            } else if now == replace_at {
                self.workers.replace(self.rng.usize(..), self.rng.u64(..))?;
                replace_at += self.replace_delay();
                continue;
            }
            let gauges = self.workers.sample()?;
            samples.push(gauges);
            sample_at += SAMPLE_PERIOD;
            if now >= progress_at {
                progress_at += progress_period;
                let (seconds, totals) = ((self.elapsed + now).as_secs(), self.workers.totals());
                let _ = writeln!(io::stderr(), "{seconds:>5} s  {totals}; server: {gauges}");
            }
        }
        self.elapsed += length;
        self.workers.stop_clients()?;
        Ok(samples)
    }

    fn sample_at_rest(&mut self) -> Result<Gauges> {
        self.workers.wait(Instant::now() + SETTLE_TIME)?;
        self.workers.sample()
    }

    fn replace_delay(&mut self) -> Duration {
        Duration::from_millis(self.options.replace_every.into()).mul_f64(2.0 * self.rng.f64())
    }
}
