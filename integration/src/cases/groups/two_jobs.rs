//! Two jobs that come to one address never form a group together.

use std::net::SocketAddr;

use fabric_async::job::Group;
use fabric_async::{ErrorKind, Result};
use futures::future::join_all;

use super::joining::connect;
use super::{NEVER, assert_fails, exercise, rendezvous_point, shm};
use crate::harness::{self, Outcome, Row, cases, short_limit};

cases! {
    shm => [
        ranks_of_another_job_are_refused_and_harm_nothing,
        a_time_out_tells_of_a_rank_that_was_refused,
        a_second_rank_0_fails_both_jobs,
        a_rank_that_was_waiting_twice_fails_the_join,
        an_all_gather_that_mixes_two_jobs_fails,
        groups_can_form_at_one_address_one_after_another,
    ],
}

/// A rank of a job of two.
async fn join(id: Option<&str>, rank: usize, address: SocketAddr) -> Result<Group> {
    let mut builder = Group::builder().timeout(NEVER);
    if let Some(id) = id {
        builder = builder.job_id(id);
    }
    builder.join_at(rank, 2, address).await
}

async fn ranks_of_another_job_are_refused_and_harm_nothing(_: Row) -> Outcome {
    let address = rendezvous_point();
    let first = tokio::spawn(join(Some("a"), 0, address));
    let refusal = r#"another job has this port: the job with id "a""#;
    for id in [Some("b"), None] {
        assert_fails(join(id, 1, address).await, ErrorKind::InvalidData, refusal);
        assert_fails(join(id, 0, address).await, ErrorKind::AddrInUse, refusal);
    }
    let second = join(Some(" a\n"), 1, address).await?;
    let first = first.await??;
    tokio::try_join!(exercise(&first, 1), exercise(&second, 1))?;
    Ok(())
}

async fn a_time_out_tells_of_a_rank_that_was_refused(row: Row) -> Outcome {
    let (address, builder) = (
        rendezvous_point(),
        Group::builder().timeout(short_limit(row)),
    );
    let (own, foreign) = tokio::join!(builder.join_at(0, 2, address), join(Some("b"), 1, address));
    assert_fails(own, ErrorKind::TimedOut, "a rank was refused");
    assert_fails(foreign, ErrorKind::InvalidData, "FABRIC_ASYNC_JOB_ID");
    Ok(())
}

async fn a_second_rank_0_fails_both_jobs(_: Row) -> Outcome {
    for id in [None, Some("copied from a manual")] {
        let address = rendezvous_point();
        let first = tokio::spawn(join(id, 0, address));
        connect(address).await;
        let words = "two processes take themselves for rank 0";
        assert_fails(join(id, 0, address).await, ErrorKind::AddrInUse, words);
        assert_fails(first.await?, ErrorKind::InvalidInput, words);
    }
    Ok(())
}

/// Either rank 1 would complete the job, and the second tries again some time after the first.
async fn a_rank_that_was_waiting_twice_fails_the_join(row: Row) -> Outcome {
    let (address, builder) = (rendezvous_point(), Group::builder().domain(&row.domain()?));
    let start = async |rank, millis| {
        tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
        builder.join_at(rank, 2, address).await
    };
    for outcome in join_all([start(1, 0), start(1, 70), start(0, 300)]).await {
        let words = "two processes take themselves for rank 1";
        assert_fails(outcome, ErrorKind::InvalidInput, words);
    }
    Ok(())
}

async fn an_all_gather_that_mixes_two_jobs_fails(_: Row) -> Outcome {
    let builders = ["a", "b"].map(|id| Group::builder().job_id(id));
    let joined = harness::join_all(builders.into()).await;
    assert_fails(joined, ErrorKind::InvalidInput, "rank 1 has another job id");
    Ok(())
}

async fn groups_can_form_at_one_address_one_after_another(_: Row) -> Outcome {
    let address = rendezvous_point();
    let twice = async |rank| {
        let groups = [
            join(None, rank, address).await?,
            join(None, rank, address).await?,
        ];
        for group in &groups {
            exercise(group, 1).await?;
        }
        anyhow::Ok(groups)
    };
    tokio::try_join!(twice(0), twice(1))?;
    Ok(())
}
