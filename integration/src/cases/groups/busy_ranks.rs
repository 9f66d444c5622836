//! A rank that computes on its domain's thread loses no message, and holds up no other rank's.

use std::time::Duration;

use anyhow::ensure;
use fabric_async::Policy;
use fabric_async::job::Group;
use tokio::time::timeout;

use super::mail::{expect, numbered};
use crate::cases::one_sided::{compute, rxm_and_shm};
use crate::harness::{BRIEF_LIMIT, Outcome, Row, cases, join_all};

cases! {
    rxm_and_shm => [
        a_sender_that_computes_has_lost_nothing,
        a_receiver_that_computes_has_lost_nothing,
        a_sender_that_computes_holds_up_no_other,
    ],
}

/// More than the time in which an impatient pair takes a message for lost.
const BEYOND_A_LOSS: Duration = Duration::from_secs(2);
/// The most that goes in a frame, and more than rxm sends without a handshake.
const LENS: [usize; 2] = [16_344, 30_000];

async fn a_sender_that_computes_has_lost_nothing(row: Row) -> Outcome {
    let [a, b] = row.impatient_pair().await?;
    tokio::try_join!(a.barrier(), b.barrier())?;
    let computing = compute(a.domain()).await?;
    for len in LENS {
        a.send(1, 0, &numbered(0, len)).await?;
    }
    let failure = timeout(BEYOND_A_LOSS, b.failed()).await;
    ensure!(failure.is_err(), "{failure:?}");
    drop(computing);
    for len in LENS {
        expect(&b, 0, 0, 0, len).await?;
    }
    Ok(())
}

/// The late rank's message and its report have come. Under this policy, no wait reads the queues itself.
async fn a_receiver_that_computes_has_lost_nothing(row: Row) -> Outcome {
    let sleeping = row.domain_builder().policy(Policy::Sleeping).build()?;
    let late = row.rank(BRIEF_LIMIT)?.domain(&sleeping);
    let ranks = join_all(vec![row.rank(BRIEF_LIMIT)?, late]).await?;
    tokio::try_join!(ranks[0].barrier(), ranks[1].barrier())?;
    let mut early = Box::pin(ranks[0].barrier());
    ensure!(timeout(2 * BRIEF_LIMIT, &mut early).await.is_err());

    let computing = compute(&sleeping).await?;
    let late = ranks[1].barrier();
    let failure = timeout(BEYOND_A_LOSS, ranks[1].failed()).await;
    ensure!(failure.is_err(), "{failure:?}");
    drop(computing);
    tokio::try_join!(early, late)?;
    Ok(())
}

async fn a_sender_that_computes_holds_up_no_other(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    let greet = async |sender: &Group| {
        sender.send(0, 1, &numbered(0, 8)).await?;
        expect(&ranks[0], sender.rank(), 1, 0, 8).await
    };
    greet(&ranks[1]).await?;
    let _computing = compute(ranks[1].domain()).await?;
    for len in LENS.repeat(12) {
        ranks[1].send(0, 0, &numbered(0, len)).await?;
    }
    for _ in 0..100 {
        timeout(Duration::from_secs(10), greet(&ranks[2])).await??;
    }
    Ok(())
}
