//! Collectives that are dropped, forgotten, or polled out of order.

use std::task::Poll;

use anyhow::Context;
use fabric_async::ErrorKind;
use fabric_async::job::Reduction;
use futures::FutureExt;
use futures::future::try_join;

use super::{LARGE, assert_fails, exercise, shm};
use crate::harness::{BRIEF_LIMIT, Outcome, Row, cases, forget, grouped, on_each};

cases! {
    grouped => [
        a_dropped_collective_finishes_for_the_others,
        a_collective_takes_its_place_when_it_is_called,
        collectives_may_be_awaited_in_any_order,
        a_dropped_collective_outlives_its_group,
    ],
    shm => [
        a_forgotten_collective_finishes_for_the_others,
        a_large_collective_that_is_set_aside_fails_the_group,
        a_large_collective_may_wait_while_its_rank_computes,
        a_group_that_is_dropped_after_forgetting_a_large_collective_fails,
        dropped_collectives_are_bounded,
        a_collective_at_the_limit_of_copying_needs_no_poll,
        a_split_fails_a_group_for_a_stall_only_while_it_is_awaited,
        every_kind_of_collective_can_be_dropped,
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

async fn a_collective_takes_its_place_when_it_is_called(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    for count in [1, LARGE] {
        let [mut dropped, mut first] = [1_u64, 2].map(|value| vec![value; count]);
        drop(ranks[0].all_reduce(&mut dropped, Reduction::Sum));
        dropped.fill(1000);
        let mut second = [10_u64, 20].map(|value| vec![value; count]);
        let [ours, theirs] = &mut second;
        tokio::try_join!(ranks[0].all_reduce(ours, Reduction::Sum), async {
            ranks[1].all_reduce(&mut first, Reduction::Sum).await?;
            ranks[1].all_reduce(theirs, Reduction::Sum).await
        })?;
        assert!(first == vec![3; count] && second.concat() == vec![30; 2 * count]);
    }
    Ok(())
}

/// There are more than run at a time. Rank 0 awaits them backwards, and the first is large.
async fn collectives_may_be_awaited_in_any_order(row: Row) -> Outcome {
    on_each(&row.group(3).await?, |group| async move {
        let count = |at: u64| if at.is_multiple_of(20) { LARGE } else { 1 };
        let mut sums = Vec::from_iter((0..41).map(|at| vec![at; count(at)]));
        let calls = (sums.iter_mut()).map(|sum| group.all_reduce(sum, Reduction::Sum));
        let mut calls = Vec::from_iter(calls);
        if group.rank() == 0 {
            calls.reverse();
        }
        for call in calls {
            call.await?;
        }
        assert!(
            sums.into_iter()
                .eq((0..41).map(|at| vec![3 * at; count(at)]))
        );
        Ok(())
    })
    .await?;
    Ok(())
}

async fn a_dropped_collective_outlives_its_group(row: Row) -> Outcome {
    let mut ranks = row.group(2).await?;
    let leaver = ranks.pop().context("no second rank")?;
    drop(leaver.all_reduce(&mut vec![1_u64; LARGE], Reduction::Sum));
    drop(leaver);
    let mut sums = vec![2_u64; LARGE];
    ranks[0].all_reduce(&mut sums, Reduction::Sum).await?;
    assert!(sums == vec![3; LARGE]);
    let next = ranks[0].barrier().await;
    assert_fails(next, ErrorKind::ConnectionLost, "rank 1 has left");
    Ok(ranks[0].leave().await?)
}

/// More are forgotten than run at a time, and their data is gone before they finish.
async fn a_forgotten_collective_finishes_for_the_others(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    forget(ranks[0].all_gather(&vec![1_u64; LARGE]));
    for at in 0..20_u64 {
        let mut data = vec![at; 2000];
        let mut call = Box::pin(ranks[0].all_reduce(&mut data, Reduction::Sum));
        assert!(at % 2 == 0 || futures::poll!(&mut call).is_pending());
        forget(call);
    }
    let all = ranks[1].all_gather(&vec![2_u64; LARGE]).await?;
    assert!(all == [vec![1; LARGE], vec![2; LARGE]].concat());
    for at in 0..20_u64 {
        let mut sums = vec![100; 2000];
        ranks[1].all_reduce(&mut sums, Reduction::Sum).await?;
        assert!(sums == vec![100 + at; 2000]);
    }
    tokio::try_join!(ranks[0].leave(), ranks[1].leave())?;
    Ok(())
}

async fn a_large_collective_that_is_set_aside_fails_the_group(row: Row) -> Outcome {
    for leaves in [false, true] {
        let [a, b] = row.impatient_pair().await?;
        let (mut ours, mut theirs) = (vec![1_u64; LARGE], vec![1_u64; LARGE]);
        let _set_aside = a.all_reduce(&mut ours, Reduction::Sum);
        let later = async {
            match leaves {
                true => a.leave().await,
                false => a.barrier().await,
            }
        };
        let (later, first) = tokio::join!(later, b.all_reduce(&mut theirs, Reduction::Sum));
        for outcome in [later, first] {
            assert_fails(
                outcome,
                ErrorKind::TimedOut,
                "rank 0 has not polled a large",
            );
        }
    }
    Ok(())
}

async fn a_large_collective_may_wait_while_its_rank_computes(row: Row) -> Outcome {
    let [a, b] = row.impatient_pair().await?;
    let (mut ours, mut theirs) = (vec![1_u64; LARGE], vec![2_u64; LARGE]);
    let mut both = Box::pin(try_join(
        a.all_reduce(&mut ours, Reduction::Sum),
        a.barrier(),
    ));
    assert!(futures::poll!(&mut both).is_pending());
    let mut other = Box::pin(async {
        b.all_reduce(&mut theirs, Reduction::Sum).await?;
        b.barrier().await
    });
    assert!(
        tokio::time::timeout(2 * BRIEF_LIMIT, &mut other)
            .await
            .is_err()
    );
    tokio::try_join!(both, other)?;
    assert!(ours == vec![3; LARGE] && theirs == ours);
    Ok(())
}

async fn a_group_that_is_dropped_after_forgetting_a_large_collective_fails(row: Row) -> Outcome {
    let mut ranks = row.group(2).await?;
    let leaver = ranks.pop().context("no second rank")?;
    forget(leaver.broadcast(&mut vec![1_u64; LARGE], 1));
    drop(leaver);
    let outcome = ranks[0].broadcast(&mut vec![0_u64; LARGE], 1).await;
    assert_fails(outcome, ErrorKind::ConnectionLost, "rank 1 forgot");
    Ok(())
}

/// Rank 0 drops each call after one poll, and its data goes with it.
async fn every_kind_of_collective_can_be_dropped(row: Row) -> Outcome {
    use Reduction::Sum;
    let [a, b] = <[_; 2]>::try_from(row.group(2).await?).expect("there are two");
    for half in [1, LARGE] {
        let (ones, twos) = (|| vec![1_u64; 2 * half], vec![2_u64; 2 * half]);
        let (mixed, threes) = ([vec![1; half], vec![2; half]], vec![3; 2 * half]);
        macro_rules! dropping {
            ($ours:expr, $theirs:expr => $expected:expr) => {
                assert!($ours.now_or_never().is_none());
                assert!(
                    $theirs.await? == $expected,
                    "{} of {half}",
                    stringify!($ours)
                );
                tokio::try_join!(a.barrier(), b.barrier())?;
            };
        }
        dropping!(a.all_to_all_into(&ones(), &mut ones()), b.all_to_all(&twos) => mixed.concat());
        dropping!(a.all_gather_into(&ones()[..half], &mut ones()), b.all_gather(&twos[..half]) => mixed.concat());
        dropping!(a.reduce_scatter_into(&ones(), &mut ones()[..half], Sum), b.reduce_scatter(&twos, Sum) => threes[..half]);
        dropping!(a.reduce(&ones(), Sum, 1), b.reduce(&twos, Sum, 1) => Some(threes));
        dropping!(a.exclusive_scan(&ones(), Sum), b.exclusive_scan(&twos, Sum) => Some(ones()));
        dropping!(a.scatter(&ones(), 0), b.scatter::<u64>(&[], 0) => mixed[0]);
        dropping!(a.all_gather_uneven(&ones()[..half]), b.all_gather_uneven(&mixed[1]) => mixed);
        dropping!(a.all_to_all_uneven(&[vec![], ones()]), b.all_to_all_uneven(&mixed) => [ones(), mixed[1].clone()]);
    }
    Ok(())
}

async fn dropped_collectives_are_bounded(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    (0..2000).for_each(|_| drop(ranks[0].barrier()));
    for _ in 0..2000 {
        ranks[1].barrier().await?;
    }
    tokio::try_join!(ranks[0].barrier(), ranks[1].barrier())?;

    let mut data = vec![0_u8; 64 << 10];
    let mut abandon = |count| (0..count).for_each(|_| drop(ranks[0].broadcast(&mut data, 0)));
    abandon(1000);
    ranks[0].check()?;
    abandon(25);
    let words = "rank 0 dropped over 1024";
    assert_fails(ranks[0].check(), ErrorKind::Exhausted, words);
    assert_fails(
        Err::<(), _>(ranks[1].failed().await),
        ErrorKind::Exhausted,
        words,
    );
    Ok(())
}

/// The input and the result each have 256 KiB, and rank 0 polls nothing until rank 1 has finished.
async fn a_collective_at_the_limit_of_copying_needs_no_poll(row: Row) -> Outcome {
    let [a, b] = <[_; 2]>::try_from(row.group(2).await?).expect("there are two");
    let (ones, mut result) = (vec![1_u8; 256 << 10], vec![0; 256 << 10]);
    let call = a.all_to_all_into(&ones, &mut result);
    assert!(b.all_to_all(&ones).await? == ones);
    call.await?;
    let call = a.reduce_scatter_into(&ones, &mut result[..128 << 10], Reduction::Sum);
    assert!(b.reduce_scatter(&ones, Reduction::Sum).await? == vec![2; 128 << 10]);
    call.await?;
    assert!(result == [vec![2; 128 << 10], vec![1; 128 << 10]].concat());
    Ok(())
}

/// Only once the split is awaited can the collective before it be what the rank waits for.
async fn a_split_fails_a_group_for_a_stall_only_while_it_is_awaited(row: Row) -> Outcome {
    let [a, b] = row.impatient_pair().await?;
    let (mut ours, mut theirs) = (vec![1_u64; LARGE], vec![2_u64; LARGE]);
    let (_large, split) = (a.all_reduce(&mut ours, Reduction::Sum), a.duplicate());
    let mut other = Box::pin(b.all_reduce(&mut theirs, Reduction::Sum));
    assert!(
        tokio::time::timeout(2 * BRIEF_LIMIT, &mut other)
            .await
            .is_err()
    );
    a.check()?;
    assert_fails(
        split.await,
        ErrorKind::TimedOut,
        "has not polled a large collective",
    );
    Ok(())
}
