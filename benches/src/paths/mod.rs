//! The ways to move the data that `--via` chooses from.
//!
//! A path is a module with a function from a [`Case`] and a [`Side`] to [`Samples`], and a variant
//! of [`Via`]. It runs once, in a process of its own that is already pinned, and needs no time limit
//! or check on its peer. It takes its shape from [`crate::case`] and its times from a
//! [`Meter`](crate::meter::Meter), and ends with a barrier, so that neither side closes early.

mod channel;
mod echo;
mod grpc;
mod library;
mod raw;
mod ring;
mod service;
mod stream;

use std::net::IpAddr;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fabric_async::net::{FabricListener, FabricListenerBuilder, FabricStream, FabricStreamBuilder};
use serde::{Deserialize, Serialize};
use tokio::runtime::{self, Runtime};

use self::channel::Flush;
use self::grpc::Over;
pub(crate) use self::raw::halo::run as raw_halo;
pub(crate) use self::stream::connect as tcp_stream;
use crate::case::{Case, Memory, Mode, Op, Role, name};
use crate::control::Control;
use crate::meter::Samples;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Via {
    /// A bare polling loop on libfabric: the limit
    Raw,
    /// The same with no wait object, like fi_pingpong; no runtime could sleep on such a queue
    RawNoFd,
    /// A bare ring in shared memory, with no library: the limit on one host
    Ring,
    /// fabric-async, in a task on the domain's thread
    Executor,
    /// fabric-async, in a task on Tokio's multi-thread runtime
    Tokio,
    /// One leg of --memory cuda: tokio, with host memory on both sides
    Wire,
    /// The other leg: the copies between a GPU and pinned memory
    Copy,
    /// Tokio's TcpStream, without libfabric
    TokioTcp,
    /// A FabricStream, in the same task as tokio-tcp; --provider socket keeps it on TCP
    Stream,
    /// A Channel on such a stream, flushed once for each round, so small messages go together
    Channel,
    /// The same, flushed after each message
    ChannelFlushed,
    /// tonic's unary calls on such a stream, each of which is echoed
    Grpc,
    /// The same on TCP
    GrpcTcp,
    /// In an echo: tokio-tcp, while another task on its runtime keeps the fabric busy
    TcpBesideFabric,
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
        let is_leg = matches!(self, Self::Wire | Self::Copy);
        let takes_gpu = is_leg || matches!(self, Self::Executor | Self::Tokio);
        ensure!(
            takes_gpu || !case.has_gpu(),
            "--via {} has only --memory host",
            name(self)
        );
        ensure!(
            !is_leg || case.has_gpu(),
            "--via {} needs --memory cuda",
            name(self)
        );
        let has_every_op = takes_gpu || matches!(self, Self::Raw | Self::RawNoFd);
        ensure!(
            has_every_op || case.op == Op::Send,
            "--via {} has only --op send, not {}",
            name(self),
            name(case.op)
        );
        ensure!(
            self != Self::Ring || case.size > 0,
            "--via ring has no empty messages"
        );
        echo::check(self, case)?;
        case.validate()
    }

    pub(crate) fn run(self, case: Case, side: Side) -> Result<Samples> {
        match self {
            Self::Raw => raw::run(&case, &side, raw::Wait::Fd),
            Self::RawNoFd => raw::run(&case, &side, raw::Wait::None),
            Self::Ring => ring::run(&case, &side),
            _ if case.mode == Mode::Echo => echo::run(self, &case, &side),
            Self::TcpBesideFabric => unreachable!("the check allows it only in an echo"),
            Self::Executor => library::on_executor(case, side),
            Self::Tokio => library::on_tokio(case, side),
            Self::Wire => library::on_tokio(
                Case {
                    memory: [Memory::Host; 2],
                    ..case
                },
                side,
            ),
            Self::Copy => library::copies(case, side),
            Self::TokioTcp => service::run(runtime(&case)?, stream::over_tcp(case, side)),
            Self::Grpc => service::run(runtime(&case)?, grpc::measure(case, side, Over::Fabric)),
            Self::GrpcTcp => service::run(runtime(&case)?, grpc::measure(case, side, Over::Tcp)),
            Self::Stream => service::run(runtime(&case)?, stream::over_fabric(case, side)),
            Self::Channel => service::run(
                runtime(&case)?,
                channel::measure(case, side, Flush::EachRound),
            ),
            Self::ChannelFlushed => service::run(
                runtime(&case)?,
                channel::measure(case, side, Flush::EachMessage),
            ),
        }
    }
}

/// Tokio's default runtime, unless the case names a number of workers.
fn runtime(case: &Case) -> Result<Runtime> {
    let mut builder = runtime::Builder::new_multi_thread();
    if let Some(workers) = case.setting.workers {
        builder.worker_threads(workers.max(1));
    }
    Ok(builder.enable_all().build()?)
}

/// The default settings of a stream's two ends, but for its transport.
pub(crate) fn stream_builders(transport: &str) -> (FabricListenerBuilder, FabricStreamBuilder) {
    let (server, client) = (FabricListener::builder(), FabricStream::builder());
    match transport {
        "socket" => (server.without_libfabric(), client.without_libfabric()),
        provider => (server.provider(provider), client.provider(provider)),
    }
}
