//! Finds the other ranks through whatever started the job.

mod environment;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod identity;
mod pmi;
mod relay;
mod rendezvous;

use std::time::Duration;

use self::environment::Launch;
pub(crate) use self::identity::{JobDigest, JobIdentity};
pub(crate) use self::rendezvous::RendezvousPoint;
use super::joining::{self, Exchange};
use crate::job::{Group, GroupBuilder};
use crate::{Error, ErrorKind, Result};

/// The exchange of a group of one.
struct Alone;

pub(crate) async fn join(builder: &GroupBuilder) -> Result<Group> {
    let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
    match Launch::detect(&variable)? {
        Launch::Alone => joining::join(builder, 0, 1, &mut Alone).await,
        Launch::Rendezvous {
            rank,
            size,
            mut point,
        } => {
            point.job = JobIdentity::given(builder.job_id.as_deref())?.with(point.job);
            join_at(builder, rank, size, point).await
        }
        Launch::Pmi(server) => {
            let (rank, size, mut relay) = pmi::start(server, builder.join_limit()).await?;
            let joined = joining::join(builder, rank, size, &mut relay).await;
            // If a rank exits in mid-conversation, the launcher kills the others before they can say why.
            relay.close().await;
            joined
        }
    }
}

pub(crate) async fn join_at(
    builder: &GroupBuilder,
    rank: usize,
    size: usize,
    point: RendezvousPoint,
) -> Result<Group> {
    joining::check_place(rank, size)?;
    match (rank, size) {
        (_, 1) => joining::join(builder, 0, 1, &mut Alone).await,
        (0, _) => {
            let mut host = point.host(size, builder.join_limit()).await?;
            joining::join(builder, 0, size, &mut host).await
        }
        _ => {
            let mut client = point.visit(rank, size, builder.join_limit()).await?;
            joining::join(builder, rank, size, &mut client).await
        }
    }
}

impl Exchange for Alone {
    async fn all_gather(&mut self, own: Vec<u8>, _: Duration) -> Result<Vec<Vec<u8>>> {
        Ok(vec![own])
    }
}

fn did_not_come(ranks: &[usize], limit: Duration) -> Error {
    let (shown, rest) = ranks.split_at(ranks.len().min(8));
    let shown = Vec::from_iter(shown.iter().map(usize::to_string)).join(", ");
    let who = match (ranks.len(), rest.len()) {
        (1, _) => format!("rank {shown}"),
        (_, 0) => format!("ranks {shown}"),
        (_, more) => format!("ranks {shown} and {more} more"),
    };
    let cause = format!("{who} did not come within {limit:?}");
    Error::new(ErrorKind::TimedOut, cause)
}
