//! The table and the JSON lines.

use std::io::{self, Write};

use serde::Serialize;

use crate::case::{Case, EndpointKind, Mode, Op, name};
use crate::paths::Via;
use crate::size;
use crate::stats::{self, Figures};

#[derive(Debug)]
pub(crate) struct Printer {
    json: bool,
    wrote_heading: bool,
}

/// One path at one size. The field names are the JSON format.
#[derive(Serialize)]
struct Row<'a> {
    benchmark: Mode,
    provider: &'a str,
    endpoint: EndpointKind,
    op: Op,
    via: Via,
    transport: &'a str,
    size: usize,
    iters: u64,
    runs: u32,
    p50_ns: f64,
    p99_ns: f64,
    msgs_per_s: f64,
    bytes_per_s: f64,
    elapsed_ns: u64,
    initiator_cpu_ns: u64,
    target_cpu_ns: u64,
    /// Both sides together.
    cpu_ns_per_msg: f64,
    resident_bytes: u64,
    #[serde(flatten)]
    ratios: Option<Ratios>,
}

/// A path's figures divided by those of the first path.
#[derive(Serialize)]
struct Ratios {
    baseline: Via,
    p50_ratio: f64,
    p99_ratio: f64,
    rate_ratio: f64,
}

impl Printer {
    pub(crate) fn new(json: bool) -> Self {
        Self {
            json,
            wrote_heading: false,
        }
    }

    /// Prints a line for each path that ran `case`.
    pub(crate) fn print(
        &mut self,
        out: &mut impl Write,
        case: &Case,
        runs: u32,
        paths: &[(Via, Figures)],
    ) -> io::Result<()> {
        let baseline = paths.first().filter(|_| paths.len() > 1);
        let row = |path| Row::new(case, runs, path, baseline);
        let rows: Vec<_> = paths.iter().map(row).collect();
        if !self.json && !self.wrote_heading {
            self.wrote_heading = true;
            heading(out, &rows)?;
        }
        for row in &rows {
            if self.json {
                writeln!(out, "{}", serde_json::to_string(row)?)?;
            } else {
                line(out, &row.cells().map(|(_, cell)| cell).collect::<Vec<_>>())?;
            }
        }
        out.flush()
    }
}

impl<'a> Row<'a> {
    fn new(
        case: &'a Case,
        runs: u32,
        (via, figures): &'a (Via, Figures),
        baseline: Option<&(Via, Figures)>,
    ) -> Self {
        let cpu_ns = figures.initiator_cpu_ns + figures.target_cpu_ns;
        Self {
            benchmark: case.mode,
            provider: &case.provider,
            endpoint: case.endpoint,
            op: case.op,
            via: *via,
            transport: &figures.transport,
            size: case.size,
            iters: case.rounds() * case.window() as u64,
            runs,
            p50_ns: figures.p50_ns,
            p99_ns: figures.p99_ns,
            msgs_per_s: figures.msgs_per_s,
            bytes_per_s: figures.msgs_per_s * case.size as f64,
            elapsed_ns: figures.elapsed_ns as u64,
            initiator_cpu_ns: figures.initiator_cpu_ns as u64,
            target_cpu_ns: figures.target_cpu_ns as u64,
            cpu_ns_per_msg: cpu_ns / stats::messages(case) as f64,
            resident_bytes: figures.resident_bytes as u64,
            ratios: baseline.map(|(baseline, first)| Ratios {
                baseline: *baseline,
                p50_ratio: figures.p50_ns / first.p50_ns,
                p99_ratio: figures.p99_ns / first.p99_ns,
                rate_ratio: figures.msgs_per_s / first.msgs_per_s,
            }),
        }
    }

    /// The table's columns, each with its title.
    fn cells(&self) -> impl Iterator<Item = (&'static str, String)> {
        let load = |cpu_ns| 100.0 * cpu_ns as f64 / self.elapsed_ns as f64;
        let (initiator, target) = (load(self.initiator_cpu_ns), load(self.target_cpu_ns));
        let ratio = self.ratios.as_ref().map(|ratios| match self.benchmark {
            Mode::Latency => ("p50 ratio", format!("{:.3}", ratios.p50_ratio)),
            _ => ("rate ratio", format!("{:.3}", ratios.rate_ratio)),
        });
        [
            ("size", size::format(self.size)),
            ("via", name(self.via)),
            ("p50 us", format!("{:.3}", self.p50_ns / 1e3)),
            ("p99 us", format!("{:.3}", self.p99_ns / 1e3)),
            ("msgs/s", format!("{:.0}", self.msgs_per_s)),
            ("MB/s", format!("{:.1}", self.bytes_per_s / 1e6)),
            ("CPU us/msg", format!("{:.3}", self.cpu_ns_per_msg / 1e3)),
            ("CPU % i+t", format!("{initiator:.0}+{target:.0}")),
            ("MiB i+t", format!("{}", self.resident_bytes >> 20)),
        ]
        .into_iter()
        .chain(ratio)
    }
}

fn heading(out: &mut impl Write, rows: &[Row]) -> io::Result<()> {
    let first = &rows[0];
    write!(out, "{} of {}", name(first.benchmark), name(first.op))?;
    match first.runs {
        1 => writeln!(out)?,
        runs => writeln!(out, ", medians of {runs} runs")?,
    }
    for row in rows {
        writeln!(out, "  {}: {}", name(row.via), row.transport)?;
    }
    let titles: Vec<_> = first.cells().map(|(title, _)| title.into()).collect();
    line(out, &titles)
}

fn line(out: &mut impl Write, cells: &[String]) -> io::Result<()> {
    for cell in cells {
        write!(out, " {cell:>10}")?;
    }
    writeln!(out)
}

/// A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn unless_unread(error: anyhow::Error) -> anyhow::Result<()> {
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => Ok(()),
        _ => Err(error),
    }
}
