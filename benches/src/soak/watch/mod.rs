//! The process that the user starts: it replaces clients, samples the server, and gives the verdict.

mod crew;
mod gauges;
mod report;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fastrand::Rng;

use self::crew::Crew;
pub(super) use self::gauges::remove_shm_files;
use self::gauges::{Gauges, Growth};
use self::report::Report;
use super::Options;
use super::plan::Plan;

/// A shorter soak is all warm-up.
const JUDGED_FROM: Duration = Duration::from_secs(60);
const SAMPLE_PERIOD: Duration = Duration::from_millis(250);
/// A stream's endpoint outlasts it by two seconds.
const SETTLING: Duration = Duration::from_secs(4);

struct Watch<'a> {
    options: &'a Options,
    crew: Crew<'a>,
    rng: Rng,
    /// The time under load before this spell.
    behind: Duration,
}

pub(super) fn run(options: &Options, plan: &Plan, seed: u64) -> Result<()> {
    let soak = || -> Result<Report> {
        let mut watch = Watch {
            options,
            crew: Crew::start(plan)?,
            rng: Rng::with_seed(seed),
            behind: Duration::ZERO,
        };
        let whole = Duration::from_secs(options.seconds.into());
        let growth = match whole >= JUDGED_FROM {
            true => watch.judge(whole)?,
            false => watch.spell(whole).map(|_| Vec::new())?,
        };
        watch.crew.disband()?;
        Ok(Report::new(options, seed, watch.crew.record(), growth))
    };
    let report = soak().with_context(|| format!("the soak failed, with --seed {seed}"))?;
    report.print(options.json)?;
    match report.growth.iter().find(|growth| !growth.is_flat) {
        Some(growth) => bail!("the soak failed, with --seed {seed}: {growth}"),
        None => Ok(()),
    }
}

impl Watch<'_> {
    /// Measures growth under load, and also at rest, where the figures have no noise.
    fn judge(&mut self, whole: Duration) -> Result<Vec<Growth>> {
        self.spell(whole / 5)?;
        let before = self.rest()?;
        let samples = self.spell(whole - whole / 5)?;
        Ok(Growth::of(&samples, before, self.rest()?))
    }

    /// Starts the clients, keeps replacing them for that long, and has them leave.
    fn spell(&mut self, length: Duration) -> Result<Vec<Gauges>> {
        for _ in 0..self.options.clients {
            self.crew.recruit(self.rng.u64(..))?;
        }
        (self.crew).wait_until("the clients' start", Crew::have_all_joined)?;
        let progress_period = Duration::from_secs((self.options.seconds / 20).clamp(1, 60).into());
        let (start, mut samples) = (Instant::now(), Vec::new());
        let (mut sample_at, mut progress_at) = (Duration::ZERO, progress_period);
        let mut replace_at = self.lifetime();
        loop {
            let now = sample_at.min(replace_at).min(length);
            self.crew.wait(start + now)?;
            if now == length {
                break;
            } else if now == replace_at {
                self.crew.replace(self.rng.usize(..), self.rng.u64(..))?;
                replace_at += self.lifetime();
                continue;
            }
            let gauges = self.crew.sample()?;
            samples.push(gauges);
            sample_at += SAMPLE_PERIOD;
            if now >= progress_at {
                progress_at += progress_period;
                let (seconds, record) = ((self.behind + now).as_secs(), self.crew.record());
                let _ = writeln!(io::stderr(), "{seconds:>5} s  {record}; server: {gauges}");
            }
        }
        self.behind += length;
        self.crew.dismiss_clients()?;
        Ok(samples)
    }

    fn rest(&mut self) -> Result<Gauges> {
        self.crew.wait(Instant::now() + SETTLING)?;
        self.crew.sample()
    }

    fn lifetime(&mut self) -> Duration {
        Duration::from_millis(self.options.replace_every.into()).mul_f64(2.0 * self.rng.f64())
    }
}
