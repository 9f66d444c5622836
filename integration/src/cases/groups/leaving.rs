//! Ranks that finish before the others.

use std::future::pending;

use fabric_async::job::Group;
use fabric_async::{Access, ErrorKind};
use futures::future::{join_all, try_join_all};

use super::remote::group_with_remote;
use super::{LARGE, NEVER, assert_fails, exercise, shm};
use crate::harness::{Outcome, Row, cases, grouped};

cases! {
    grouped => [
        a_process_that_ends_after_its_last_collective_fails_nobody,
        a_rank_that_has_left_serves_until_all_have,
    ],
    shm => [
        the_circle_closes_over_ranks_that_are_gone,
        waiting_on_a_rank_that_has_left_ends_at_the_limit,
    ],
}

async fn a_process_that_ends_after_its_last_collective_fails_nobody(row: Row) -> Outcome {
    for count in [1, LARGE] {
        let (ranks, mut child) = group_with_remote(row, 3, 0, NEVER).await?;
        child
            .write_line(format!("exercise {count}\nreturn"))
            .await?;
        try_join_all(ranks.iter().map(|group| exercise(group, count))).await?;
        child.finish().await?;

        // Only what needs that rank fails.
        for outcome in join_all(ranks.iter().map(Group::barrier)).await {
            assert_fails(outcome, ErrorKind::ConnectionLost, "rank 0 has left");
        }
        ranks[0].peer(2)?.send("still here").await?;
        assert_eq!(ranks[1].endpoint().recv().await?.unwrap(), "still here");
        try_join_all(ranks.iter().map(Group::leave)).await?;
        ranks.iter().try_for_each(Group::check)?;
    }
    Ok(())
}

async fn a_rank_that_has_left_serves_until_all_have(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let region = ranks[0].endpoint().register(4, Access::READ_WRITE).await?;
    let mut leaving = Box::pin(ranks[0].leave());
    assert!(futures::poll!(&mut leaving).is_pending());
    assert_fails(
        ranks[0].barrier().await,
        ErrorKind::Closed,
        "this rank has left",
    );

    let peer = ranks[1].peer(0)?;
    peer.write("last", region.remote()).await?;
    assert_eq!(
        peer.read(Vec::with_capacity(4), region.remote()).await?,
        b"last"
    );
    assert!(futures::poll!(&mut leaving).is_pending());
    tokio::try_join!(leaving, ranks[1].leave())?;
    Ok(())
}

/// The two that stay were never neighbours.
async fn the_circle_closes_over_ranks_that_are_gone(row: Row) -> Outcome {
    let mut ranks = row.group(8).await?;
    ranks.retain(|group| group.rank() % 4 == 0);
    try_join_all(ranks.iter().map(Group::leave)).await?;
    Ok(ranks.iter().try_for_each(Group::check)?)
}

async fn waiting_on_a_rank_that_has_left_ends_at_the_limit(row: Row) -> Outcome {
    let [staying, leaving] = row.impatient_pair().await?;
    drop(leaving);
    let outcome = staying.wait_on(1, pending::<()>()).await;
    assert_fails(outcome, ErrorKind::ConnectionLost, "rank 1 has left");
    Ok(staying.check()?)
}
