//! Cases that need a process to themselves, and a server in yet another.

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use fabric_async::net::FabricListener;
use futures::future::join_all;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::support::*;
use crate::harness::{Child, Outcome, Row, reliable, roles};

roles![echo_streams, echo_streams_on_anything];

/// Like `cases!`, but each case is a role, which the function after the rows runs.
macro_rules! cases_apart {
    ($($applies:expr, $run:expr => [$($case:ident),* $(,)?]),* $(,)?) => {
        pub(super) const APART_CASES: &[$crate::harness::Case] = &[$($($crate::harness::Case {
            name: concat!(module_path!(), "::", stringify!($case)),
            applies: $applies,
            run: |row| Box::pin($run(row, stringify!($case))),
        }),*),*];
        pub(super) const APART_ROLES: &[$crate::harness::Role] = &[$($($crate::harness::Role {
            name: stringify!($case),
            play: |row| Box::pin($case(row)),
        }),*),*];
    };
}

pub(crate) use cases_apart;

pub(crate) async fn alone(row: Row, case: &str) -> Outcome {
    Child::start(row, case)?.finish().await
}

/// Runs a case that mostly waits on every reliable row of the suite, at the same time. List it under
/// a single row of each suite.
pub(crate) async fn on_all_rows_at_once(row: Row, case: &str) -> Outcome {
    at_once(row, reliable, |row| alone(row, case)).await
}

pub(crate) async fn at_once<F: Future<Output = Outcome>>(
    row: Row,
    applies: fn(&Row) -> bool,
    run: impl Fn(Row) -> F,
) -> Outcome {
    let rows = Row::all_with_socket(row.suite).filter(applies);
    let failure = async |row| Some(format!("{row}: {}", run(row).await.err()?));
    let failures = Vec::from_iter(join_all(rows.map(failure)).await.into_iter().flatten());
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// The address at which a child listens, which is its first line.
pub(crate) async fn address_of(child: &mut Child) -> anyhow::Result<SocketAddr> {
    Ok(child.read_line().await?.parse()?)
}

async fn echo_streams(row: Row) -> Outcome {
    serve_echo(server(row)?.bind(row.any_port()).await?).await
}

async fn echo_streams_on_anything(row: Row) -> Outcome {
    serve_echo(FabricListener::bind(row.any_port()).await?).await
}

async fn serve_echo(listener: FabricListener) -> Outcome {
    allow_many_descriptors()?;
    println!("{}", listener.local_addr()?);
    loop {
        tokio::spawn(echo(listener.accept().await?.0));
    }
}

pub(crate) fn allow_many_descriptors() -> Outcome {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// The bytes of a process that are in memory. It is named by its id, or as `self`.
pub(crate) fn resident(process: &str) -> anyhow::Result<usize> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kib = field.and_then(|field| field.trim().strip_suffix(" kB"));
    Ok(kib.context("it has no VmRSS")?.parse::<usize>()? * KIB)
}

/// What this process's descriptors refer to.
pub(crate) fn descriptors() -> Vec<String> {
    let entries = std::fs::read_dir("/proc/self/fd").expect("/proc is mounted");
    let targets = entries.flat_map(|entry| std::fs::read_link(entry?.path()));
    targets.map(|target| target.display().to_string()).collect()
}
