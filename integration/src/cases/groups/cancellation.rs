//! Collectives that are dropped.

use std::task::Poll;

use fabric_async::ErrorKind;
use fabric_async::job::Reduction;
use futures::FutureExt;

use super::{LARGE, assert_fails, exercise, shm};
use crate::harness::{Outcome, Row, cases, grouped, on_each};

cases! {
    grouped => [a_dropped_collective_finishes_for_the_others],
    shm => [
        a_collective_that_was_never_polled_does_not_count,
        dropped_collectives_are_bounded,
    ],
}

/// Each rank in turn drops its call, after more and more polls.
async fn a_dropped_collective_finishes_for_the_others(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    let drops = on_each(&ranks, |group| async move {
        let mut drops = 0;
        for round in 0..row.repeats(48).max(12) {
            let count = [1, LARGE][round % 2];
            let mut sums = vec![1_u64 << group.rank(); count];
            let mut call = Box::pin(group.all_reduce(&mut sums, Reduction::Sum));
            let mut polls_left = if round % 3 == group.rank() {
                1 + round / 6
            } else {
                usize::MAX
            };
            let outcome = std::future::poll_fn(|cx| {
                polls_left -= 1;
                match call.poll_unpin(cx) {
                    Poll::Pending if polls_left == 0 => Poll::Ready(None),
                    poll => poll.map(Some),
                }
            });
            let is_done = outcome.await.transpose()?.is_some();
            drop(call);
            assert!(!is_done || sums == vec![7; count], "round {round}");
            drops += usize::from(!is_done);
            sums.fill(u64::MAX);
        }
        exercise(&group, 1).await?;
        Ok(drops)
    });
    assert!(drops.await?.iter().sum::<usize>() > 0);
    Ok(())
}

async fn a_collective_that_was_never_polled_does_not_count(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    drop(ranks[0].barrier());
    on_each(&ranks, |group| async move { exercise(&group, 1).await }).await?;
    Ok(())
}

async fn dropped_collectives_are_bounded(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let abandon =
        |count| (0..count).for_each(|_| assert!(ranks[0].barrier().now_or_never().is_none()));
    abandon(1024);
    ranks[0].check()?;
    abandon(1);
    assert_fails(
        ranks[0].check(),
        ErrorKind::Exhausted,
        "rank 0 dropped over 1024",
    );
    assert!(
        ranks[1]
            .failed()
            .await
            .to_string()
            .contains("rank 0 dropped over 1024")
    );
    Ok(())
}
