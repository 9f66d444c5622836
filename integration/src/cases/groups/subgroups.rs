//! Parts and duplicates of a group, and the group of its survivors.

use anyhow::Context;
use fabric_async::job::Group;
use fabric_async::{Capabilities, ErrorKind};
use futures::future::{join_all, try_join_all};

use super::remote::group_with_remote;
use super::{LARGE, NEVER, assert_fails, exercise, short_limit};
use crate::harness::{self, Outcome, Row, cases, grouped, on_each};

cases! {
    grouped => [a_split_goes_by_colour_and_key, survivors_go_on_as_a_smaller_group],
    |row| row.provider == "local" => [
        a_duplicate_has_its_own_order_and_failure,
        a_dropped_split_does_not_hold_the_others_up,
        survivors_go_on_without_a_frozen_rank_and_a_second_death,
        half_of_a_group_does_not_go_on_without_silent_ranks,
        a_builder_chooses_capabilities,
    ],
}

/// Gives the old ranks of a new group's members.
async fn members(new: &Group, old: &Group) -> anyhow::Result<Vec<usize>> {
    exercise(new, 1).await?;
    Ok(new.all_gather(&[old.rank()]).await?)
}

async fn a_split_goes_by_colour_and_key(row: Row) -> Outcome {
    let ranks = row.group(4).await?;
    let parts = on_each(&ranks, async |group| {
        let (colour, key) =
            [(Some(7), 5), (None, 0), (Some(7), 1), (Some(u64::MAX), 0)][group.rank()];
        match group.split(colour, key).await? {
            Some(part) => members(&part, &group).await,
            None => Ok(Vec::new()),
        }
    });
    assert_eq!(parts.await?, [vec![2, 0], vec![], vec![2, 0], vec![3]]);
    Ok(())
}

async fn a_duplicate_has_its_own_order_and_failure(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let copies = try_join_all(ranks.iter().map(Group::duplicate)).await?;
    tokio::try_join!(exercise(&ranks[0], LARGE), exercise(&copies[0], 1), async {
        exercise(&copies[1], 1).await?;
        exercise(&ranks[1], LARGE).await
    })?;
    copies[0].abort("only this one");
    assert_fails(
        copies[1].barrier().await,
        ErrorKind::ConnectionLost,
        "only this one",
    );
    let hosts = try_join_all(ranks.iter().map(Group::split_by_host)).await?;
    drop(ranks);
    try_join_all(hosts.iter().map(|host| exercise(host, 1))).await?;
    assert_eq!((hosts[1].rank(), hosts[1].size()), (1, 2));
    Ok(())
}

async fn a_dropped_split_does_not_hold_the_others_up(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    drop(ranks[0].duplicate());
    let copy = ranks[1].duplicate().await?;
    assert_fails(
        copy.barrier().await,
        ErrorKind::ConnectionLost,
        "rank 0 has left",
    );
    try_join_all(ranks.iter().map(|group| exercise(group, 1)))
        .await
        .map(drop)
}

async fn shrink_all(ranks: &[Group]) -> anyhow::Result<Vec<Vec<usize>>> {
    on_each(ranks, async |group| {
        let smaller = group.shrink().await?;
        let members = members(&smaller, &group).await?;
        smaller.leave().await?;
        Ok(members)
    })
    .await
}

async fn survivors_go_on_as_a_smaller_group(row: Row) -> Outcome {
    let (ranks, child) = group_with_remote(row, 4, 0, NEVER).await?;
    let (outcomes, killed) =
        tokio::join!(biased; join_all(ranks.iter().map(Group::barrier)), child.kill());
    killed?;
    assert!(outcomes.iter().all(Result::is_err));
    assert_eq!(shrink_all(&ranks).await?, [[1, 2, 3]; 3]);
    assert_fails(
        ranks[0].shrink().await,
        ErrorKind::InvalidInput,
        "only once",
    );
    Ok(())
}

/// The others have begun to shrink when rank 4 goes.
async fn survivors_go_on_without_a_frozen_rank_and_a_second_death(row: Row) -> Outcome {
    let (mut ranks, child) = group_with_remote(row, 5, 2, short_limit(row)).await?;
    child.freeze()?;
    join_all(ranks.iter().map(Group::failed)).await;
    let last = ranks.pop().context("no last rank")?;
    let (survivors, ()) = tokio::join!(biased; shrink_all(&ranks), async { drop(last) });
    assert_eq!(survivors?, [[0, 1, 3]; 3]);
    Ok(())
}

async fn half_of_a_group_does_not_go_on_without_silent_ranks(row: Row) -> Outcome {
    let (ranks, child) = group_with_remote(row, 2, 1, short_limit(row)).await?;
    child.freeze()?;
    ranks[0].failed().await;
    assert_fails(
        ranks[0].shrink().await,
        ErrorKind::TimedOut,
        "only 1 of 2 ranks",
    );
    Ok(())
}

async fn a_builder_chooses_capabilities(row: Row) -> Outcome {
    let wanting = |capabilities| vec![Group::builder().capabilities(capabilities); 2];
    let ranks = harness::join_all(wanting(Capabilities::ATOMIC)).await?;
    assert!(
        ranks[0]
            .domain()
            .provider()
            .capabilities()
            .contains(Capabilities::ATOMIC)
    );
    let lacking = Group::builder()
        .domain(&row.domain()?)
        .capabilities(Capabilities::HMEM);
    assert_fails(
        harness::join_all(vec![lacking]).await,
        ErrorKind::Unsupported,
        "HMEM",
    );
    Ok(())
}
