//! `fabric-bench halo`: a step in which each of two ranks writes to the other.

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use fabric_async::job::{Group, Halo};
use serde::{Deserialize, Serialize};

use super::Common;
use super::plan::{Exercise, Plan, Timings, payload};
use super::table::{self, Table};
use crate::case::{Case, EndpointKind, Memory, Mode, Op, Setting, name};
use crate::paths::{self, Side};
use crate::size::{self, Sizes};
use crate::stats::median;

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// The paths to measure, separated by commas; each is compared with the first
    #[arg(
        long,
        default_value = "raw,opposites,lone,raw-ready",
        value_delimiter = ',',
        ignore_case = true
    )]
    via: Vec<Via>,

    /// Bytes in each write, in multiples of 4: a size, a range such as 64..1M, or a list of these
    #[arg(long, default_value = "64,4k,256k")]
    size: Sizes,

    /// Runs of each path, interleaved, each in fresh processes; the figures are their medians
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    runs: u32,

    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Via {
    /// A bare polling loop on libfabric, with one write with immediate data each way: the limit
    Raw,
    /// The same, with each write after a ready message from its target
    RawReady,
    /// A pair of opposite halo channels
    Opposites,
    /// A lone halo channel, with its credits
    Lone,
}

#[derive(Serialize)]
struct Row<'a> {
    benchmark: &'static str,
    provider: &'a str,
    via: Via,
    transport: &'a str,
    size: usize,
    runs: u32,
    /// The median over the runs of each run's median batch.
    step_ns: f64,
    baseline: Via,
    step_ratio: f64,
}

pub(super) struct Player {
    other: u32,
    channels: Channels,
}

#[allow(clippy::large_enum_variant, reason = "there is one")]
enum Channels {
    Opposites {
        outgoing: Halo<u32>,
        incoming: Halo<u32>,
    },
    Lone(Halo<u32>),
}

pub(crate) fn main(options: &Options) -> Result<()> {
    let (common, sizes) = (&options.common, options.size.as_slice());
    let plans = (options.via.iter()).map(|&via| common.plan(vec![Exercise::Halo(via)], sizes));
    let plans = plans.collect::<Result<Vec<_>>>()?;
    common.with_session(|session| {
        let mut table = Table::new(common.json);
        for &size in sizes {
            let mut runs = vec![Vec::new(); plans.len()];
            for _ in 0..options.runs {
                for ((plan, runs), &via) in plans.iter().zip(&mut runs).zip(&options.via) {
                    let plan = Plan {
                        sizes: vec![size],
                        ..plan.clone()
                    };
                    runs.push(common.run(session, &plan).with_context(|| name(via))?);
                }
            }
            let step = |runs: &[Timings]| {
                median(
                    runs.iter()
                        .map(|run| median(run.rounds[0][0].clone()))
                        .collect(),
                )
            };
            for (&via, of_path) in options.via.iter().zip(&runs) {
                table.print(&Row {
                    benchmark: "halo",
                    provider: &common.provider,
                    via,
                    transport: &of_path[0].transport,
                    size,
                    runs: options.runs,
                    step_ns: step(of_path),
                    baseline: options.via[0],
                    step_ratio: step(of_path) / step(&runs[0]),
                })?;
            }
        }
        Ok(())
    })
}

pub(super) fn run_raw(plan: &Plan, via: Via, side: &Side) -> Result<Timings> {
    let [size] = plan.sizes[..] else {
        bail!("a raw run has one size");
    };
    let case = Case {
        memory: [Memory::Host; 2],
        mode: Mode::Latency,
        provider: plan.provider.clone(),
        endpoint: EndpointKind::Rdm,
        op: Op::Write,
        size,
        iters: plan.iters(&Exercise::Halo(via), size).into(),
        warmup: 0,
        setting: Setting::default(),
    };
    let (transport, steps) = paths::raw_halo(&case, side, via == Via::RawReady, plan.batches)?;
    Ok(Timings {
        transport,
        rounds: vec![vec![steps]],
    })
}

impl Via {
    pub(super) fn is_raw(self) -> bool {
        matches!(self, Self::Raw | Self::RawReady)
    }
}

impl Player {
    pub(super) async fn open(group: &Group, via: Via, size: usize) -> Result<Self> {
        let (rank, other) = (group.rank(), 1 - group.rank());
        let builder = |id: usize| Halo::builder(group, id as u64, size / size_of::<u32>());
        let channels = match via {
            Via::Lone => Channels::Lone(builder(0).send_to(other).recv_from(other).open().await?),
            _ => {
                let (outgoing, incoming) = (
                    builder(rank).send_to(other),
                    builder(other).recv_from(other),
                );
                let (outgoing, incoming) = outgoing.open_with_opposite(&incoming).await?;
                Channels::Opposites { outgoing, incoming }
            }
        };
        Ok(Self {
            other: other as u32,
            channels,
        })
    }

    pub(super) async fn check(&mut self, seed: u32) -> Result<()> {
        let (Channels::Opposites { outgoing, .. } | Channels::Lone(outgoing)) = &mut self.channels;
        let buffer = outgoing.send_buffer()?;
        let len = buffer.len();
        let words = payload(2 * seed + 1 - self.other, 0..len);
        buffer
            .iter_mut()
            .zip(words)
            .for_each(|(to, word)| *to = word);
        self.play(1).await?;
        let (Channels::Opposites { incoming, .. } | Channels::Lone(incoming)) = &self.channels;
        let received = incoming.received().unwrap_or_default().iter().copied();
        ensure!(
            received.eq(payload(2 * seed + self.other, 0..len)),
            "a halo brought the wrong data"
        );
        Ok(())
    }

    pub(super) async fn play(&mut self, steps: u32) -> Result<()> {
        match &mut self.channels {
            Channels::Opposites { outgoing, incoming } => {
                for _ in 0..steps {
                    incoming.start_recv()?;
                    outgoing.start_send().await?;
                    outgoing.wait_send().await?;
                    incoming.wait_recv().await?;
                }
            }
            Channels::Lone(halo) => {
                for _ in 0..steps {
                    halo.start_send().await?;
                    halo.start_recv()?;
                    halo.wait_send().await?;
                    halo.wait_recv().await?;
                }
            }
        }
        Ok(())
    }
}

impl table::Row for Row<'_> {
    fn title(&self) -> String {
        format!(
            "halo steps on {}, medians of {} runs",
            self.provider, self.runs
        )
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        vec![
            ("via", name(self.via)),
            ("size", size::format(self.size)),
            ("step us", table::micros(self.step_ns)),
            ("ratio", format!("{:.3}", self.step_ratio)),
        ]
    }
}
