//! Fails a collective that has waited too long, and finds out which ranks it lacks.

use std::sync::Weak;
use std::time::Duration;

use super::Shared;
use super::health::{Post, TICKS};
use crate::job::wire;
use crate::{Error, ErrorKind};

/// How long the ranks that have not entered the collective get to say so.
const ROLL_CALL: Duration = Duration::from_secs(1);

/// Runs until the group fails or is gone. It counts ticks, so that a job can be stopped and continued as a whole.
pub(super) async fn detect(shared: Weak<Shared>, limit: Duration) {
    let (mut last, mut ticks) = (None, 0);
    loop {
        tokio::time::sleep(limit / TICKS).await;
        let Some(shared) = shared
            .upgrade()
            .filter(|shared| shared.health.check().is_ok())
        else {
            return;
        };
        let waiting = shared.collectives.oldest_waiting();
        ticks = if waiting == std::mem::replace(&mut last, waiting) {
            ticks + 1
        } else {
            0
        };
        let Some((call, (sender, position))) = waiting.filter(|_| ticks >= TICKS) else {
            continue;
        };
        shared
            .failure_detector
            .post(Post::ROLL_CALL, position.number.to_le_bytes().into());
        tokio::time::sleep(ROLL_CALL).await;
        let is_absent = |&rank: &usize| {
            shared
                .health
                .number_in(rank, Post::ENTERED)
                .is_some_and(|entered| entered <= position.number)
        };
        let reason = match &Vec::from_iter((0..shared.members.len()).filter(is_absent))[..] {
            [] => format!("every rank has called it, and no message comes from rank {sender}"),
            absent => format!("{} did not call it", wire::list_ranks(absent)),
        };
        let cause = format!(
            "rank {} has waited for {limit:?} in {call}, and {reason}",
            shared.rank
        );
        shared.fail(
            Error::new(ErrorKind::TimedOut, cause)
                .with_hint("FABRIC_ASYNC_COLLECTIVE_TIMEOUT allows longer"),
        );
    }
}
