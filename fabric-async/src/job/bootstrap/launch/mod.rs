//! Finds the other ranks through whatever started the job.

mod environment;
mod exit;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod identity;
mod pmi;
mod pmix;
mod relay;
mod rendezvous;
mod slurm;
mod torch_store;

use std::time::Duration;

use self::environment::Launch;
pub(crate) use self::exit::replace_job;
pub(crate) use self::identity::{JobDigest, JobIdentity};
use self::relay::Relay;
pub(crate) use self::rendezvous::{Lookup, RendezvousPoint};
use super::joining::{self, Exchange};
use crate::job::{Group, GroupBuilder, wire};
use crate::{Error, ErrorKind, Result};

/// How often a join that is waiting says so in the log.
const REMINDER: Duration = Duration::from_secs(10);

/// The exchange of a group of one.
struct Alone;

pub(crate) async fn join(builder: &GroupBuilder) -> Result<Group> {
    let limit = builder.join_limit()?;
    if environment::offers_pmix(&variable)
        && let Some(place) = pmix::start(limit).await?
    {
        return join_through_launcher(builder, place).await;
    }
    match Launch::detect(&variable)? {
        Launch::Alone => joining::join(builder, 0, 1, &mut Alone).await,
        Launch::Rendezvous {
            rank,
            size,
            mut point,
        } => {
            point.job = JobIdentity::given(builder.job_id.as_deref())?.with(point.job);
            join_at(builder, rank, size, point)
                .await
                .inspect(|_| torch_store::note_joined())
        }
        Launch::Pmi(server) => {
            join_through_launcher(builder, pmi::start(server, limit).await?).await
        }
    }
}

/// Open MPI passes on the `PMI_FD` of a launcher that it runs in, such as `srun`, but not the socket.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    let is_stale = name == "PMI_FD"
        && std::env::var_os("OMPI_COMM_WORLD_RANK").is_some()
        && !value.trim().parse().is_ok_and(pmi::is_inherited);
    (!is_stale).then_some(value)
}

async fn join_through_launcher(
    builder: &GroupBuilder,
    (rank, size, mut relay): (usize, usize, Relay),
) -> Result<Group> {
    let joined = joining::join(builder, rank, size, &mut relay).await;
    // If a rank exits in mid-conversation, the launcher kills the others before they can say why.
    relay.close().await;
    joined.inspect(exit::follow)
}

pub(crate) async fn join_at(
    builder: &GroupBuilder,
    rank: usize,
    size: usize,
    mut point: RendezvousPoint,
) -> Result<Group> {
    joining::check_place(rank, size)?;
    if point.lookup == Lookup::SlurmNode {
        point.address = slurm::resolve_node(point.address).await;
    }
    match (rank, size) {
        (_, 1) => joining::join(builder, 0, 1, &mut Alone).await,
        (0, _) => {
            let mut host = point.host(size, builder.join_limit()?).await?;
            joining::join(builder, 0, size, &mut host).await
        }
        _ => {
            let mut client = point.visit(rank, size, builder.join_limit()?).await?;
            joining::join(builder, rank, size, &mut client).await
        }
    }
}

impl Exchange for Alone {
    async fn all_gather(&mut self, own: Vec<u8>, _: Duration) -> Result<Vec<Vec<u8>>> {
        Ok(vec![own])
    }
}

pub(crate) fn did_not_come(ranks: &[usize], limit: Duration) -> Error {
    Error::new(
        ErrorKind::TimedOut,
        format!("{} did not come within {limit:?}", wire::list_ranks(ranks)),
    )
}

fn remind_of(missing: &[usize]) {
    if !missing.is_empty() {
        tracing::warn!(
            "the job is still waiting for {} to join",
            wire::list_ranks(missing)
        );
    }
}
