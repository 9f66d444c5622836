//! Ranks that die, freeze, give up, or only seem to.

use std::future::pending;
use std::time::{Duration, Instant};

use fabric_async::job::{Group, Reduction};
use fabric_async::{Access, ErrorKind};
use futures::future::{join_all, try_join_all};

use super::remote::{expect, group_with_remote};
use super::{LARGE, NEVER, assert_fails, exercise, shm, short_limit};
use crate::harness::{self, Outcome, Row, cases, grouped};

cases! {
    grouped => [
        a_killed_rank_fails_the_others_by_number,
    ],
    // These wait out a time limit. The watch is the same on every provider.
    |row| row.provider.ends_with("rxm") => [
        a_frozen_rank_fails_the_others_by_number,
        a_rank_that_blocks_all_its_threads_is_not_dead,
    ],
    // A wrong key breaks their link, and they connect again.
    |row| grouped(row) && row.provider.starts_with("tcp") => [
        a_message_that_a_broken_link_loses_fails_the_group,
        a_rank_that_is_only_late_has_lost_nothing,
    ],
    shm => [
        the_death_of_rank_0_reaches_ranks_that_await_no_collective,
        an_abort_or_a_panic_fails_every_rank,
        a_collective_that_ranks_do_not_enter_names_them,
    ],
}

/// No time limit is within reach, so it is the death itself that is noticed.
async fn a_killed_rank_fails_the_others_by_number(row: Row) -> Outcome {
    let (ranks, mut child) = group_with_remote(row, 4, 2, NEVER).await?;
    child.write_line(format!("exercise {LARGE}")).await?;
    try_join_all(ranks.iter().map(|group| exercise(group, LARGE))).await?;
    expect(&mut child, "exercised").await?;

    let reduce = async |group: &Group| {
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

async fn a_collective_that_ranks_do_not_enter_names_them(row: Row) -> Outcome {
    let builder = row.rank(NEVER)?.collective_timeout(short_limit(row));
    let ranks = harness::join_all(vec![builder; 6]).await?;
    let call = async |rank: usize| ranks[rank].all_reduce(&mut [0_u8], Reduction::Max).await;
    for outcome in join_all([0, 1, 3, 4].map(call)).await {
        for words in ["all_reduce of [u8; 1] by Max", "ranks 2, 5 did not call it"] {
            assert_fails(outcome.clone(), ErrorKind::TimedOut, words);
        }
    }
    assert_eq!(ranks[2].failed().await.kind(), ErrorKind::TimedOut);
    Ok(())
}

async fn a_message_that_a_broken_link_loses_fails_the_group(row: Row) -> Outcome {
    let lose = async |is_collective: bool| {
        let [a, b] = row.impatient_pair().await?;
        let stale = b.endpoint().register(8, Access::READ_WRITE).await?.remote();
        // Rank 1 reads nothing until the message is in its socket, behind the write that breaks the link.
        let (gate, opened) = std::sync::mpsc::channel::<()>();
        let (blocks, is_blocked) = tokio::sync::oneshot::channel();
        let blocking = (b.domain()).spawn(async move { _ = (blocks.send(()), opened.recv()) });
        is_blocked.await?;
        let write = a.peer(1)?.write([0_u8; 8], stale).start();
        if is_collective {
            let mut barrier = Box::pin(a.barrier());
            assert!(futures::poll!(&mut barrier).is_pending());
        } else {
            a.send(1, 0, &[1_u8]).await?;
        }
        drop(gate);
        blocking.await?;
        assert!(write.await.is_err());
        let (outcome, cause) = match is_collective {
            // The same link may lose rank 1's message too, and either loss can be noticed first.
            true => (b.barrier().await, "was lost"),
            false => (
                b.recv(0, 0, &mut [0_u8]).await.map(drop),
                "from rank 0 to rank 1 was lost",
            ),
        };
        assert_fails(outcome, ErrorKind::ConnectionLost, cause);
        anyhow::Ok(())
    };
    tokio::try_join!(lose(false), lose(true)).map(drop)
}

/// Messages wait at both ends, and for a collective, for longer than it takes to notice a loss.
async fn a_rank_that_is_only_late_has_lost_nothing(row: Row) -> Outcome {
    let [a, b] = row.impatient_pair().await?;
    a.send(1, 0, &[1_u8]).await?;
    a.send(1, 0, &vec![2_u8; 8 * LARGE]).await?;
    let mut early = Box::pin(exercise(&a, LARGE));
    assert!(
        tokio::time::timeout(Duration::from_secs(2), &mut early)
            .await
            .is_err()
    );
    tokio::try_join!(early, exercise(&b, LARGE))?;
    for len in [1, 8 * LARGE] {
        assert_eq!(b.recv(0, 0, &mut vec![0_u8; len]).await?, len);
    }
    Ok(())
}
