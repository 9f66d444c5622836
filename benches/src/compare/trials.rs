//! What is compared with what.

use std::fmt;

use anyhow::Result;

use super::Options;
use super::stock::Stock;
use crate::case::{Case, Memory, Mode, Op, RECEIVE_DEPTH, WINDOW, name};
use crate::cli::{default_endpoint, default_iters};
use crate::paths::Via;
use crate::size;

const SMALL: usize = 64;
const LARGE: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Contender {
    Own(Via),
    Stock(Stock),
}

/// One case, and all who run it. Each is compared with the first.
pub(super) struct Trial {
    pub(super) case: Case,
    pub(super) contenders: Vec<Contender>,
    /// It is a point in a plot, rather than a part of the table.
    pub(super) is_plotted: bool,
}

pub(super) fn all(options: &Options, installed: &[Stock]) -> Result<Vec<Trial>> {
    use Via::*;
    let mut trials = Vec::new();
    for provider in &options.provider {
        let mut add = |mode, op, size, paths: &[Via], is_plotted| {
            let iters = (default_iters(mode, size) / options.shorten).max(WINDOW as u64);
            let case = Case {
                mode,
                provider: provider.clone(),
                endpoint: default_endpoint(provider, op),
                op,
                memory: [Memory::Host; 2],
                size,
                iters,
                warmup: (iters / 10).max(RECEIVE_DEPTH as u64),
            };
            paths.iter().try_for_each(|via| via.check(&case))?;
            let own = paths.iter().copied().map(Contender::Own);
            let stock = installed.iter().filter(|stock| stock.can_run(&case));
            let contenders = own.chain(stock.copied().map(Contender::Stock)).collect();
            trials.push(Trial {
                case,
                contenders,
                is_plotted,
            });
            anyhow::Ok(())
        };
        let services = [Stream, TokioTcp, Grpc, GrpcTcp];
        let latency = [&[Raw, RawNoFd, Executor, Tokio][..], &services].concat();
        add(Mode::Latency, Op::Send, SMALL, &latency, false)?;
        let rate = [Raw, Executor, Tokio, Channel, ChannelFlushed];
        add(Mode::Rate, Op::Send, SMALL, &rate, false)?;
        for op in [Op::Send, Op::Write, Op::Read] {
            add(Mode::Bandwidth, op, LARGE, &[Raw, Executor, Tokio], false)?;
        }
        for mode in [Mode::Latency, Mode::Bandwidth] {
            for &size in options.size.as_slice() {
                add(mode, Op::Send, size, &[Raw, Tokio, Stream, TokioTcp], true)?;
            }
        }
    }
    Ok(trials)
}

impl Trial {
    pub(super) fn title(&self) -> String {
        let Case {
            provider, mode, op, ..
        } = &self.case;
        let (size, mode, op) = (size::format(self.case.size), name(mode), name(op));
        format!("{provider}: {mode} of a {size} {op}")
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(via) => f.write_str(&name(via)),
            Self::Stock(stock) => f.write_str(stock.program()),
        }
    }
}
