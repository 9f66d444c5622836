//! The result, as text or as JSON.

use std::fmt;
use std::io::{self, Write};

use serde::Serialize;

use super::JUDGED_FROM;
use super::gauges::Growth;
use crate::Options;
use crate::counters::Counters;

/// The field names of both are the JSON format.
#[derive(Clone, Default, Serialize)]
pub(super) struct Totals {
    #[serde(flatten)]
    pub(super) counters: Counters,
    pub(super) killed: u64,
    /// Clients that exited cleanly.
    pub(super) left: u64,
}

#[derive(Serialize)]
pub(super) struct Report {
    benchmark: &'static str,
    provider: String,
    seconds: u32,
    seed: u64,
    #[serde(flatten)]
    totals: Totals,
    /// Empty if the soak was too short to judge.
    pub(super) growth: Vec<Growth>,
}

impl Report {
    pub(super) fn new(options: &Options, seed: u64, totals: &Totals, growth: Vec<Growth>) -> Self {
        Self {
            benchmark: "soak",
            provider: options.provider.clone(),
            seconds: options.seconds,
            seed,
            totals: totals.clone(),
            growth,
        }
    }

    pub(super) fn print(&self, json: bool) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if json {
            return writeln!(out, "{}", serde_json::to_string(self)?);
        }
        let (provider, seconds, seed) = (&self.provider, self.seconds, self.seed);
        writeln!(out, "soak of {provider} for {seconds} s, seed {seed}")?;
        writeln!(out, "  {}", self.totals)?;
        let Totals { counters, left, .. } = &self.totals;
        for (kind, count) in &counters.checked {
            writeln!(out, "  {kind:>17}: {count}")?;
        }
        writeln!(
            out,
            "  {} atomics; {left} clients exited cleanly",
            counters.atomics
        )?;
        writeln!(
            out,
            "  nothing lost, repeated, reordered or corrupt, and no stall"
        )?;
        if self.growth.is_empty() {
            writeln!(out, "  growth is not judged in under {JUDGED_FROM:?}")?;
        }
        (self.growth.iter()).try_for_each(|growth| writeln!(out, "  {growth}"))
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counters {
            cancelled, links, ..
        } = self.counters;
        let checked: u64 = self.counters.checked.values().sum();
        let (gigabytes, killed) = (self.counters.bytes as f64 / 1e9, self.killed);
        write!(
            f,
            "{checked} checked, {gigabytes:.2} GB, {cancelled} cancelled, {links} links, {killed} killed"
        )
    }
}
