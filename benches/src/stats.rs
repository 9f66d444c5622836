//! From samples to the figures that are reported.

use serde::{Deserialize, Serialize};

use crate::case::Case;
use crate::meter::Samples;

/// One side's [`Samples`], small enough to send.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    transport: String,
    round_p50_ns: u64,
    round_p99_ns: u64,
    elapsed_ns: u64,
    cpu_ns: u64,
    resident_bytes: u64,
}

/// The result of a run, or the medians of several.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Figures {
    pub(crate) transport: String,
    /// Half a round trip for latency; otherwise a window's time divided among its operations.
    pub(crate) p50_ns: f64,
    pub(crate) p99_ns: f64,
    pub(crate) msgs_per_s: f64,
    pub(crate) elapsed_ns: f64,
    pub(crate) initiator_cpu_ns: f64,
    pub(crate) target_cpu_ns: f64,
    /// Of both sides together.
    pub(crate) resident_bytes: f64,
}

impl From<Samples> for Summary {
    fn from(mut samples: Samples) -> Self {
        samples.rounds.sort_unstable();
        Self {
            transport: samples.transport,
            round_p50_ns: percentile(&samples.rounds, 500),
            round_p99_ns: percentile(&samples.rounds, 990),
            elapsed_ns: samples.elapsed.as_nanos() as u64,
            cpu_ns: samples.cpu.as_nanos() as u64,
            resident_bytes: samples.resident_bytes,
        }
    }
}

impl Figures {
    pub(crate) fn new(case: &Case, initiator: Summary, target: Summary) -> Self {
        let shares = match case.mode.is_round_trip() {
            true => 2.0,
            false => case.window() as f64,
        };
        let elapsed_ns = initiator.elapsed_ns.max(1) as f64;
        Self {
            transport: initiator.transport,
            p50_ns: initiator.round_p50_ns as f64 / shares,
            p99_ns: initiator.round_p99_ns as f64 / shares,
            msgs_per_s: messages(case) as f64 * 1e9 / elapsed_ns,
            elapsed_ns,
            initiator_cpu_ns: initiator.cpu_ns as f64,
            target_cpu_ns: target.cpu_ns as f64,
            resident_bytes: (initiator.resident_bytes + target.resident_bytes) as f64,
        }
    }

    /// The median of each figure on its own, over at least one run.
    pub(crate) fn median(runs: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(runs.iter().map(figure).collect());
        Self {
            transport: runs[0].transport.clone(),
            p50_ns: of(|run| run.p50_ns),
            p99_ns: of(|run| run.p99_ns),
            msgs_per_s: of(|run| run.msgs_per_s),
            elapsed_ns: of(|run| run.elapsed_ns),
            initiator_cpu_ns: of(|run| run.initiator_cpu_ns),
            target_cpu_ns: of(|run| run.target_cpu_ns),
            resident_bytes: of(|run| run.resident_bytes),
        }
    }
}

/// There must be at least one value.
pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Transfers of the full size in the timed phase. As in `fi_pingpong`, an echo counts too.
pub(crate) fn messages(case: &Case) -> u64 {
    let echoed = case.mode.is_round_trip() && !case.op.is_one_sided();
    case.rounds() * case.window() as u64 * if echoed { 2 } else { 1 }
}

/// The least sample that `per_mille` of them do not exceed, or 0 if there are none.
pub(crate) fn percentile(sorted: &[u64], per_mille: usize) -> u64 {
    let rank = (sorted.len() * per_mille).div_ceil(1000);
    rank.checked_sub(1).map_or(0, |index| sorted[index])
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::case::{EndpointKind, Mode, Op, Setting};

    fn figures(mode: Mode, op: Op, iters: u64, rounds: &[u64]) -> Figures {
        let case = Case {
            mode,
            provider: "tcp".into(),
            endpoint: EndpointKind::Msg,
            op,
            memory: [crate::case::Memory::Host; 2],
            size: 64,
            iters,
            warmup: 1000,
            setting: Setting::default(),
        };
        let side = |rounds: &[u64], cpu_ns| {
            Summary::from(Samples {
                transport: "tcp".into(),
                rounds: rounds.to_vec(),
                elapsed: Duration::from_nanos(rounds.iter().sum()),
                cpu: Duration::from_nanos(cpu_ns),
                resident_bytes: 1,
            })
        };
        Figures::new(&case, side(rounds, 7), side(&[], 9))
    }

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let samples: Vec<_> = (1..=200).collect();
        assert_eq!(percentile(&samples, 500), 100);
        assert_eq!(percentile(&samples, 990), 198);
        assert_eq!(percentile(&[1, 2, 3], 500), 2);
        assert_eq!(percentile(&[1, 2, 3], 990), 3);
        assert_eq!(percentile(&[5], 500), 5);
    }

    #[test]
    fn latency_is_half_the_round_trip() {
        let rounds = [5000, 1000, 2000, 2000];
        let send = figures(Mode::Latency, Op::Send, 4, &rounds);
        assert_eq!((send.p50_ns, send.p99_ns), (1000.0, 2500.0));
        assert_eq!(send.msgs_per_s, 800_000.0);
        assert_eq!((send.initiator_cpu_ns, send.target_cpu_ns), (7.0, 9.0));

        let read = figures(Mode::Latency, Op::Read, 4, &rounds);
        assert_eq!((read.p50_ns, read.msgs_per_s), (1000.0, 400_000.0));
    }

    #[test]
    fn rate_counts_whole_windows_and_no_replies() {
        let rate = figures(Mode::Rate, Op::Send, 65, &[96_000, 32_000]);
        assert_eq!((rate.p50_ns, rate.p99_ns), (500.0, 1500.0));
        assert_eq!(rate.msgs_per_s, 1e6);
    }

    #[test]
    fn medians_ignore_an_outlier() {
        let runs = [9000, 100, 400, 200].map(|ns| figures(Mode::Latency, Op::Send, 1, &[ns]));
        assert_eq!(Figures::median(&runs[..3]), runs[2]);
        assert_eq!(Figures::median(&runs).p50_ns, 150.0);
    }
}
