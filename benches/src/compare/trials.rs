//! What is compared with what.

use std::time::Duration;

use clap::ValueEnum;

use super::Options;
use super::stock::Stock;
use crate::case::{
    Case, EndpointKind, Memory, Mode, Op, Policy, RECEIVE_DEPTH, Setting, WINDOW, name,
};
use crate::cli::{default_endpoint, default_iters};
use crate::paths::Via::{self, *};
use crate::size;
use crate::worker::Cores;

const SMALL: usize = 64;
const MEDIUM: usize = 4 << 10;
const LARGE: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Part {
    /// Latency, rate and bandwidth on every path
    Paths,
    /// Idle links, and more and more tasks, connections and posted tags
    Growth,
    /// The default policy against the sleeping one, where spinning could hurt
    Unkind,
    /// Latency and bandwidth against size
    Plots,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Program {
    Own(Via),
    Stock(Stock),
}

#[derive(Clone)]
pub(super) struct Contender {
    pub(super) label: String,
    pub(super) program: Program,
    pub(super) case: Case,
    pub(super) cores: Cores,
    /// How many pairs of processes run it at the same time.
    pub(super) pairs: usize,
}

/// Contenders whose runs are interleaved. Each is compared with the first.
pub(super) struct Trial {
    pub(super) part: Part,
    /// Trials that follow each other under one title make one table.
    pub(super) title: String,
    /// What sets it apart from the others there.
    pub(super) label: String,
    pub(super) contenders: Vec<Contender>,
}

/// The trials of one provider.
struct Planner<'a> {
    options: &'a Options,
    provider: &'a str,
    installed: &'a [Stock],
    trials: Vec<Trial>,
}

pub(super) fn all(options: &Options, installed: &[Stock]) -> Vec<Trial> {
    let of_provider = |provider| {
        let mut planner = Planner {
            options,
            provider,
            installed,
            trials: Vec::new(),
        };
        for part in &options.only {
            match part {
                Part::Paths => planner.paths(),
                Part::Growth => planner.growth(),
                Part::Unkind => planner.unkind(),
                Part::Plots => planner.plots(),
            }
        }
        planner.trials
    };
    let providers = options.provider.iter().map(String::as_str);
    providers.flat_map(of_provider).collect()
}

impl Planner<'_> {
    fn paths(&mut self) {
        let mut add = |mode, op, size, paths: &[Via]| {
            let ring = (self.provider == fabric_local::NAME && op == Op::Send).then_some(Ring);
            let paths = Vec::from_iter(paths.iter().copied().chain(ring));
            let contenders = self.field(&self.case(mode, op, size), &paths);
            let label = format!("{} {}", size::format(size), name(op));
            self.add(Part::Paths, &name(mode), &label, contenders);
        };
        let services = [Stream, TokioTcp, Grpc, GrpcTcp];
        let latency = [&[Raw, RawNoFd, Executor, Tokio][..], &services].concat();
        add(Mode::Latency, Op::Send, SMALL, &latency);
        let rate = [Raw, Executor, Tokio, Channel, ChannelFlushed];
        add(Mode::Rate, Op::Send, SMALL, &rate);
        add(
            Mode::Bandwidth,
            Op::Send,
            LARGE,
            &[Raw, Executor, Tokio, Stream],
        );
        for op in [Op::Write, Op::Read] {
            add(Mode::Bandwidth, op, LARGE, &[Raw, Executor, Tokio]);
        }
    }

    fn growth(&mut self) {
        let (plain, has_connections) = (Setting::default(), self.has_connections());
        let [few, many] = [100, 1000];
        let idle_paths = [Tokio, Stream].into_iter();
        for via in idle_paths.filter(|&via| has_connections || via == Stream) {
            let among = |idle| {
                let links = idle + 1;
                let contender = Contender::own(via, self.echo(SMALL, Setting { links, ..plain }));
                contender.labelled(&format!("{idle} idle"))
            };
            let contenders = vec![among(0), among(many)];
            self.add(Part::Growth, "idle links", &name(via), contenders);
        }
        for tasks in [1, few, 10_000] {
            let case = self.echo(SMALL, Setting { tasks, ..plain });
            let contenders = self.field(&case, &[Raw, Executor, Tokio]);
            self.add(
                Part::Growth,
                "tasks on one link",
                &tasks.to_string(),
                contenders,
            );
        }
        let counts = [1, few, many, 5000].into_iter();
        for links in counts.filter(|_| has_connections) {
            let tasks = links;
            let case = self.echo(
                MEDIUM,
                Setting {
                    links,
                    tasks,
                    ..plain
                },
            );
            let contenders = self.field(&case, &[Raw, Executor, Tokio]);
            self.add(
                Part::Growth,
                "busy connections, 4 KiB",
                &links.to_string(),
                contenders,
            );
        }
        for posted_tags in [0, few, many] {
            let mut case = self.case(Mode::Latency, Op::Tagged, SMALL);
            case.setting.posted_tags = posted_tags;
            let contenders = self.field(&case, &[Raw, Tokio]);
            self.add(
                Part::Growth,
                "posted tags",
                &posted_tags.to_string(),
                contenders,
            );
        }
    }

    fn unkind(&mut self) {
        let plain = Setting::default();
        let workers = Setting {
            workers: Some(4),
            tasks: 8,
            links: if self.has_connections() { 8 } else { 1 },
            ..plain
        };
        let silence = Setting {
            gap: Duration::from_secs(4) / self.options.shorten.max(4),
            ..plain
        };
        for (label, via, setting, cores, pairs) in [
            ("pinned", Tokio, plain, Cores::Apart, 1),
            ("unpinned", Tokio, plain, Cores::Any, 1),
            ("one core", Tokio, plain, Cores::Same, 1),
            ("four processes", Tokio, plain, Cores::Any, 2),
            ("8 tasks on 4 workers", Tokio, workers, Cores::Any, 1),
            ("after silence", Tokio, silence, Cores::Apart, 1),
            (
                "TCP beside the fabric",
                TcpBesideFabric,
                plain,
                Cores::Apart,
                1,
            ),
        ] {
            let contender = |policy| {
                let mut case = self.echo(SMALL, Setting { policy, ..setting });
                // A sleeping domain may take a hundred times as long.
                case.iters = if setting.gap.is_zero() {
                    case.iters.div_ceil(5)
                } else {
                    3
                };
                case.warmup = case.warmup.div_ceil(5);
                let contender = Contender::own(via, case).labelled(&name(policy));
                Contender {
                    cores,
                    pairs,
                    ..contender
                }
            };
            let contenders = [Policy::Sleeping, Policy::Adaptive].map(contender);
            self.add(Part::Unkind, "unkind cases", label, contenders.into());
        }
    }

    fn plots(&mut self) {
        for mode in [Mode::Latency, Mode::Bandwidth] {
            for &size in self.options.size.as_slice() {
                let case = self.case(mode, Op::Send, size);
                let contenders = self.field(&case, &[Raw, Tokio, Stream, TokioTcp]);
                self.add(Part::Plots, &name(mode), &size::format(size), contenders);
            }
        }
    }

    fn has_connections(&self) -> bool {
        default_endpoint(self.provider, Op::Send) == EndpointKind::Msg
    }

    fn case(&self, mode: Mode, op: Op, size: usize) -> Case {
        let iters =
            (default_iters(mode, size) / u64::from(self.options.shorten)).max(WINDOW as u64);
        Case {
            mode,
            provider: self.provider.into(),
            endpoint: default_endpoint(self.provider, op),
            op,
            memory: [Memory::Host; 2],
            size,
            iters,
            warmup: (iters / 10).max(RECEIVE_DEPTH as u64),
            setting: Setting::default(),
        }
    }

    fn echo(&self, size: usize, setting: Setting) -> Case {
        let (case, tasks) = (self.case(Mode::Echo, Op::Send, size), setting.tasks as u64);
        Case {
            iters: case.iters.max(10 * tasks),
            warmup: case.warmup.max(2 * tasks),
            setting,
            ..case
        }
    }

    /// These paths, and the other programs that can run the case.
    fn field(&self, case: &Case, paths: &[Via]) -> Vec<Contender> {
        let own = paths.iter().map(|&via| Contender::own(via, case.clone()));
        let stock = self.installed.iter().filter(|stock| stock.can_run(case));
        let stock = stock.map(|&stock| Contender {
            program: Program::Stock(stock),
            ..Contender::own(Raw, case.clone()).labelled(stock.program())
        });
        own.chain(stock).collect()
    }

    fn add(&mut self, part: Part, title: &str, label: &str, contenders: Vec<Contender>) {
        self.trials.push(Trial {
            part,
            title: format!("{}: {title}", self.provider),
            label: label.into(),
            contenders,
        });
    }
}

impl Contender {
    fn own(via: Via, case: Case) -> Self {
        Self {
            label: name(via),
            program: Program::Own(via),
            case,
            cores: Cores::Apart,
            pairs: 1,
        }
    }

    fn labelled(self, label: &str) -> Self {
        Self {
            label: label.into(),
            ..self
        }
    }
}

impl Trial {
    /// That of the baseline.
    pub(super) fn case(&self) -> &Case {
        &self.contenders[0].case
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::{Cli, Command};

    #[test]
    fn every_planned_case_can_run() {
        let Command::Compare(options) = Cli::parse_from(["fabric-bench", "compare"]).command else {
            panic!("another command was parsed");
        };
        let trials = all(&options, &[]);
        for part in Part::value_variants() {
            assert!(trials.iter().any(|trial| trial.part == *part));
        }
        for contender in trials.iter().flat_map(|trial| &trial.contenders) {
            let Program::Own(via) = contender.program else {
                panic!("no other program is installed");
            };
            via.check(&contender.case).expect(&contender.label);
        }
    }
}
