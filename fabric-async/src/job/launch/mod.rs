//! Finds the other ranks through whatever started the job.

mod environment;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod identity;
mod pmi;
mod relay;
mod rendezvous;

use std::time::Duration;

use self::environment::Launch;
pub(super) use self::identity::{JobDigest, JobIdentity};
pub(super) use self::rendezvous::Meeting;
use super::joining::{self, Exchange};
use super::{Group, GroupBuilder};
use crate::{Error, ErrorKind, Result};

/// The exchange of a group of one.
struct Alone;

pub(super) async fn join(builder: &GroupBuilder) -> Result<Group> {
    let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
    match Launch::detect(&variable)? {
        Launch::Alone => joining::join(builder, 0, 1, &mut Alone).await,
        Launch::Meet {
            rank,
            size,
            mut meeting,
        } => {
            meeting.job = JobIdentity::given(builder.job_id.as_deref())?.with(meeting.job);
            meet(builder, rank, size, meeting).await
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

pub(super) async fn meet(
    builder: &GroupBuilder,
    rank: usize,
    size: usize,
    meeting: Meeting,
) -> Result<Group> {
    joining::check_place(rank, size)?;
    match (rank, size) {
        (_, 1) => joining::join(builder, 0, 1, &mut Alone).await,
        (0, _) => {
            let mut host = meeting.host(size, builder.join_limit()).await?;
            joining::join(builder, 0, size, &mut host).await
        }
        _ => {
            let mut guest = meeting.visit(rank, size, builder.join_limit()).await?;
            joining::join(builder, rank, size, &mut guest).await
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
