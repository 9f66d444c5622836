//! Ranks that die, freeze, give up, or only seem to.

use std::future::pending;
use std::time::Instant;

use fabric_async::ErrorKind;
use fabric_async::job::Reduction;
use futures::future::{join_all, try_join_all};

use super::remote::{expect, group_with_remote};
use super::{LARGE, NEVER, assert_fails, exercise, shm, short_limit};
use crate::harness::{Outcome, Row, cases, grouped};

cases! {
    grouped => [
        a_killed_rank_fails_the_others_by_number,
    ],
    // These wait out a time limit. The watch is the same on every provider.
    |row| row.provider.ends_with("rxm") => [
        a_frozen_rank_fails_the_others_by_number,
        a_rank_that_blocks_all_its_threads_is_not_dead,
    ],
    shm => [
        the_death_of_rank_0_reaches_ranks_that_await_no_collective,
        an_abort_or_a_panic_fails_every_rank,
    ],
}

/// No time limit is within reach, so it is the death itself that is noticed.
async fn a_killed_rank_fails_the_others_by_number(row: Row) -> Outcome {
    let (ranks, mut child) = group_with_remote(row, 4, 2, NEVER).await?;
    child.write_line(format!("exercise {LARGE}")).await?;
    try_join_all(ranks.iter().map(|group| exercise(group, LARGE))).await?;
    expect(&mut child, "exercised").await?;

    let reduce = async |group: &fabric_async::job::Group| {
        group
            .all_reduce(&mut vec![0_u64; LARGE], Reduction::Sum)
            .await
    };
    let (outcomes, killed) = tokio::join!(biased; join_all(ranks.iter().map(reduce)), child.kill());
    killed?;
    for (outcome, group) in outcomes.into_iter().zip(&ranks) {
        for outcome in [
            outcome,
            group.barrier().await,
            group.check(),
            group.leave().await,
        ] {
            assert_fails(outcome, ErrorKind::ConnectionLost, "rank 2 has died");
        }
    }
    Ok(())
}

async fn a_frozen_rank_fails_the_others_by_number(row: Row) -> Outcome {
    let (ranks, mut child) = group_with_remote(row, 4, 1, short_limit(row)).await?;
    child.freeze()?;
    for outcome in join_all(ranks.iter().map(|group| group.barrier())).await {
        assert_fails(outcome, ErrorKind::TimedOut, "rank 1 is frozen");
    }
    child.thaw()?;
    child.write_line("failed").await?;
    expect(&mut child, "rank 1 is frozen").await
}

async fn a_rank_that_blocks_all_its_threads_is_not_dead(row: Row) -> Outcome {
    let limit = short_limit(row);
    let (ranks, mut child) = group_with_remote(row, 2, 1, limit).await?;
    child.write_line("compute").await?;
    expect(&mut child, "computing").await?;
    let (start, mut work) = (Instant::now(), Box::pin(exercise(&ranks[0], LARGE)));
    let early = tokio::time::timeout(limit * 3 / 2, &mut work).await;
    assert!(early.is_err(), "{early:?} after {:?}", start.elapsed());
    child.write_line(format!("go on\nexercise {LARGE}")).await?;
    work.await?;
    expect(&mut child, "exercised").await
}

async fn the_death_of_rank_0_reaches_ranks_that_await_no_collective(row: Row) -> Outcome {
    let (ranks, child) = group_with_remote(row, 7, 0, NEVER).await?;
    let waits = ranks.iter().map(|group| group.wait_on(4, pending::<()>()));
    let (outcomes, killed) = tokio::join!(biased; join_all(waits), child.kill());
    for outcome in outcomes {
        assert_fails(outcome, ErrorKind::ConnectionLost, "rank 0 has died");
    }
    killed
}

async fn an_abort_or_a_panic_fails_every_rank(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    ranks[1].abort("no input");
    for group in &ranks {
        assert_fails(
            group.barrier().await,
            ErrorKind::ConnectionLost,
            "rank 1 aborted: no input",
        );
    }

    let mut ranks = row.group(3).await?;
    let last = ranks.pop();
    let unwinding = std::thread::spawn(move || {
        let _held = last;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(unwinding.join().is_err());
    for group in &ranks {
        assert_eq!(group.failed().await.to_string(), "rank 2 panicked");
    }
    Ok(())
}
