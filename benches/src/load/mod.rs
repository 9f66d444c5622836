//! Latency and processor time at fixed rates of calls, as a service has them.

mod calls;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use serde::Serialize;

pub(crate) use self::calls::{Load, Plan};
use crate::chart::{self, Curve};
use crate::session::Session;
use crate::size::Sizes;
use crate::stats::median;
use crate::worker::{Cores, Host};

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// The streams' transports, separated by commas: socket or a provider. Tokio's TcpStream always runs first
    #[arg(long, default_value = "socket,tcp,local", value_delimiter = ',', value_parser = crate::cli::provider)]
    provider: Vec<String>,

    /// Calls a second, separated by commas
    #[arg(long, default_value = "100,1000,5000", value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    rate: Vec<u32>,

    /// Bytes in each request and in each reply
    #[arg(long, default_value = "64")]
    size: Sizes,

    /// The time of each run, after a warm-up that is half as long
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,

    /// Runs of each transport, interleaved, each in fresh processes; the figures are their medians
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    runs: u32,

    /// Where the two sides run
    #[arg(long, default_value = "any", ignore_case = true)]
    cores: Cores,

    /// Measure against a `fabric-bench latency --listen` in place of a second process on loopback
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,

    /// Print one JSON object a line in place of the table
    #[arg(long)]
    json: bool,

    /// Also plot latency and cost against the rate, into this folder
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

#[derive(Serialize)]
struct Row {
    transport: String,
    calls_per_s: u32,
    p50_ns: f64,
    p99_ns: f64,
    p999_ns: f64,
    /// Shares of one core.
    server_cpu: f64,
    client_cpu: f64,
    /// Against Tokio TCP.
    server_cpu_ratio: f64,
}

pub(crate) fn main(options: &Options) -> Result<()> {
    let duration = Duration::try_from_secs_f64(options.seconds).context("--seconds is no time")?;
    let &[size] = options.size.as_slice() else {
        anyhow::bail!("--size takes one size here");
    };
    let transports = [&[calls::TOKIO_TCP.to_owned()][..], &options.provider].concat();
    let plans_at = |&calls_per_s: &u32| {
        let plan = |transport: &String| Plan {
            transport: transport.clone(),
            calls_per_s,
            duration,
            size,
        };
        Vec::from_iter(transports.iter().map(plan))
    };
    let plans = Vec::from_iter(options.rate.iter().map(plans_at));
    plans.iter().flatten().try_for_each(Plan::check)?;
    if let Some(out) = &options.out {
        ensure!(options.rate.len() > 1, "a plot needs more than one --rate");
        std::fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    }
    let host = Host {
        cores: options.cores,
        source: None,
    };
    let session = match &options.connect {
        Some(address) => Session::connect(address, host)?,
        None => Session::local(host)?,
    };

    if !options.json {
        writeln!(
            stdout(),
            "transport    calls/s    p50 µs    p99 µs  p99.9 µs  client CPU  server CPU  against TCP"
        )?;
    }
    let mut rows = Vec::new();
    for plans in &plans {
        for row in measure(&session, plans, options.runs)? {
            match options.json {
                true => writeln!(stdout(), "{}", serde_json::to_string(&row)?)?,
                false => writeln!(stdout(), "{row}")?,
            }
            rows.push(row);
        }
    }
    let Some(out) = &options.out else {
        return Ok(());
    };
    type Height = fn(&Row) -> f64;
    let plots: [(_, _, Height); 3] = [
        ("latency", "median µs for a call", |row| row.p50_ns / 1e3),
        ("tail", "99th percentile, µs", |row| row.p99_ns / 1e3),
        ("cost", "% of a core at the server", |row| {
            row.server_cpu * 100.0
        }),
    ];
    for (name, unit, height) in plots {
        let curve = |transport: &String| {
            let own = rows.iter().filter(|row| row.transport == *transport);
            (
                transport.clone(),
                own.map(|row| (f64::from(row.calls_per_s).log10(), height(row)))
                    .collect(),
            )
        };
        let curves: Vec<Curve> = transports.iter().map(curve).collect();
        let axis = (
            "calls a second",
            &(|power: &f64| format!("{:.0}", 10_f64.powf(*power))) as _,
        );
        chart::draw(
            &out.join(format!("load-{name}.svg")),
            &format!("{name} against the rate"),
            axis,
            unit,
            &curves,
        )?;
    }
    Ok(())
}

/// One row for each plan. The first is the baseline.
fn measure(session: &Session, plans: &[Plan], runs: u32) -> Result<Vec<Row>> {
    let mut loads = vec![Vec::new(); plans.len()];
    for _ in 0..runs {
        for (plan, loads) in plans.iter().zip(&mut loads) {
            let limit = plan.duration.saturating_mul(10) + Duration::from_secs(60);
            loads.push(
                session
                    .load(plan, limit)
                    .with_context(|| plan.transport.clone())?,
            );
        }
    }
    let middle = |loads: &[[Load; 2]], figure: &dyn Fn(&[Load; 2]) -> f64| {
        median(loads.iter().map(figure).collect())
    };
    let baseline = middle(&loads[0], &|[_, server]| server.cpu_share);
    let row = |(plan, loads): (&Plan, &Vec<[Load; 2]>)| {
        let [p50_ns, p99_ns, p999_ns] =
            [0, 1, 2].map(|at| middle(loads, &|[client, _]| client.latency_ns[at] as f64));
        let [client_cpu, server_cpu] =
            [0, 1].map(|side| middle(loads, &|both| both[side].cpu_share));
        Row {
            transport: plan.transport.clone(),
            calls_per_s: plan.calls_per_s,
            p50_ns,
            p99_ns,
            p999_ns,
            server_cpu,
            client_cpu,
            server_cpu_ratio: server_cpu / baseline,
        }
    };
    Ok(plans.iter().zip(&loads).map(row).collect())
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:<10} {:>9}", self.transport, self.calls_per_s)?;
        for latency in [self.p50_ns, self.p99_ns, self.p999_ns] {
            write!(f, " {:>9.1}", latency / 1e3)?;
        }
        for share in [self.client_cpu, self.server_cpu] {
            write!(f, " {:>10.2}%", share * 100.0)?;
        }
        write!(f, " {:>10.2} ×", self.server_cpu_ratio)
    }
}
