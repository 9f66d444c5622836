//! The ways to move the data that `--via` chooses from.
//!
//! A path is a module with a function from a [`Case`] and a [`Side`] to [`Samples`], and a variant
//! of [`Via`]. It runs once, in a process of its own that is already pinned, and needs no time limit
//! or check on its peer. It takes its shape from [`crate::case`] and its times from a
//! [`Meter`](crate::meter::Meter), and ends with a barrier, so that neither side closes early.

mod library;
mod raw;
mod tokio_tcp;

use std::net::IpAddr;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub(crate) use self::raw::halo::run as raw_halo;
use crate::case::{Case, Op, Role, name};
use crate::control::Control;
use crate::meter::Samples;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Via {
    /// A bare polling loop on libfabric: the limit
    Raw,
    /// The same with no wait object, like fi_pingpong; no runtime could sleep on such a queue
    RawNoFd,
    /// fabric-async, in a task on the domain's thread
    Executor,
    /// fabric-async, in a task on Tokio's multi-thread runtime
    Tokio,
    /// Tokio's TcpStream, without libfabric
    TokioTcp,
}

/// One end of a run.
#[derive(Debug)]
pub(crate) struct Side {
    pub(crate) role: Role,
    /// The local address to bind. Left alone, a provider may choose any interface.
    pub(crate) source: IpAddr,
    /// The connection to the other end.
    pub(crate) control: Control,
}

impl Via {
    /// Refuses a case that this path cannot run on any host.
    pub(crate) fn check(self, case: &Case) -> Result<()> {
        ensure!(
            self != Self::TokioTcp || case.op == Op::Send,
            "--via tokio-tcp has only --op send, not {}",
            name(case.op)
        );
        case.validate()
    }

    pub(crate) fn run(self, case: Case, side: Side) -> Result<Samples> {
        match self {
            Self::Raw => raw::run(&case, &side, raw::Wait::Fd),
            Self::RawNoFd => raw::run(&case, &side, raw::Wait::None),
            Self::Executor => library::on_executor(case, side),
            Self::Tokio => library::on_tokio(case, side),
            Self::TokioTcp => tokio_tcp::run(case, side),
        }
    }
}
