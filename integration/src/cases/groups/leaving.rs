//! Ranks that finish before the others.

use std::future::pending;
use std::time::Duration;

use fabric_async::job::{Group, Reduction};
use fabric_async::{Access, ErrorKind};
use futures::future::{join_all, try_join_all};
use futures::{FutureExt, TryFutureExt};

use super::remote::group_with_remote;
use super::{LARGE, NEVER, assert_fails, exercise, shm};
use crate::harness::{Child, Outcome, Row, cases, forget, grouped, roles};

cases! {
    grouped => [
        a_process_that_ends_after_its_last_collective_fails_nobody,
        a_rank_that_has_left_serves_until_all_have,
        groups_that_are_dropped_with_work_left_close_everything,
    ],
    shm => [
        the_circle_closes_over_ranks_that_are_gone,
        waiting_on_a_rank_that_has_left_ends_at_the_limit,
        an_unfinished_collective_does_not_hide_that_a_rank_has_left,
        a_forked_child_neither_uses_nor_harms_its_parents_group,
    ],
}

roles![drop_groups_with_work_left, fork_with_a_group];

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

async fn an_unfinished_collective_does_not_hide_that_a_rank_has_left(row: Row) -> Outcome {
    for is_dropped in [false, true] {
        let [staying, leaving] = row.impatient_pair().await?;
        drop(leaving.barrier());
        let kept = (!is_dropped).then_some(leaving);
        assert!(kept.iter().all(|it| it.leave().now_or_never().is_none()));
        let mut room = [0_u8];
        let outcome = tokio::time::timeout(Duration::from_secs(10), staying.recv(1, 0, &mut room));
        assert_fails(outcome.await?, ErrorKind::ConnectionLost, "rank 1 has left");
        // That collective still has no time limit.
        staying.barrier().await?;
        staying.leave().await?;
    }
    Ok(())
}

async fn groups_that_are_dropped_with_work_left_close_everything(row: Row) -> Outcome {
    Child::start(row, "drop_groups_with_work_left")?
        .finish()
        .await
}

/// It has a process of its own, so that it can count descriptors.
async fn drop_groups_with_work_left(row: Row) -> Outcome {
    let open_descriptors = || std::fs::read_dir("/proc/self/fd").map(Iterator::count);
    let domain = row.domain()?;
    let join =
        || crate::harness::join_all(vec![Group::builder().domain(&domain).timeout(NEVER); 2]);
    // This starts the library's own runtime.
    let first = join().await?;
    let before = open_descriptors()?;
    for (goes_first, fails) in [(0, false), (1, false), (1, true)] {
        let mut ranks = join().await?;
        for group in &ranks {
            group.send(1 - group.rank(), 0, &[0_u8]).await?;
            group.send(1 - group.rank(), 0, &vec![0_u64; LARGE]).await?;
            drop(group.all_reduce(&mut vec![0_u64; LARGE], Reduction::Sum));
        }
        // The other rank never enters these.
        forget(ranks[0].barrier());
        drop(ranks[0].barrier());
        if fails {
            ranks[0].abort("no reason");
        }
        drop(ranks.remove(goes_first));
        drop(ranks);
        // Nothing announces the end of what goes on in the background.
        while open_descriptors()? > before {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
    drop(first);
    Ok(())
}

async fn a_forked_child_neither_uses_nor_harms_its_parents_group(row: Row) -> Outcome {
    Child::start(row, "fork_with_a_group")?.finish().await
}

async fn fork_with_a_group(row: Row) -> Outcome {
    let mut ranks = row.group(2).await?;
    let is_refused = |outcome: Option<fabric_async::Result<()>>| {
        outcome.is_some_and(|outcome| outcome.is_err_and(|it| it.kind() == ErrorKind::Unsupported))
    };
    // SAFETY: the child calls only the library, which expects this, and the C library's allocator.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let group = ranks.remove(0);
        let outcomes = [
            group.barrier().now_or_never(),
            group.send(1, 0, &[0_u8]).now_or_never(),
            group.recv(1, 0, &mut [0_u8]).map_ok(drop).now_or_never(),
            group.leave().now_or_never(),
        ];
        group.abort("it is only a child");
        drop(group);
        // SAFETY: it ends the process.
        unsafe { libc::_exit(i32::from(!outcomes.into_iter().all(is_refused))) }
    }
    let mut status = -1;
    // SAFETY: the status is writable.
    let waited = unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((waited, status), (child, 0));
    // The watch keeps order, so a notice of the child's would come before these.
    try_join_all(ranks.iter().map(|group| exercise(group, 1))).await?;
    try_join_all(ranks.iter().map(Group::leave)).await?;
    Ok(())
}
