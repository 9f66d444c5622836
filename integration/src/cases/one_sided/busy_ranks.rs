//! A rank that computes on its domain's thread takes in nothing meanwhile, and is not dead.

use std::pin::pin;
use std::sync::mpsc;

use anyhow::ensure;
use fabric_async::job::{Close, Landing, Protocol, Ready, Ring};
use fabric_async::{Domain, Policy};
use tokio::sync::oneshot;

use super::{attempt, elements, one_way, ring, rxm_and_shm, two_ranks, window};
use crate::cases::pattern;
use crate::harness::{BRIEF_LIMIT, Outcome, Row, cases};

cases! {
    rxm_and_shm => [
        writes_and_signals_wait_beyond_the_time_limit,
        an_origin_that_is_dropped_while_completing_still_closes,
        a_signal_that_waits_at_a_busy_domain_is_not_lost,
    ],
}

/// Elements that are more than a socket holds.
const LEN: usize = 3 << 20;

/// Blocks the domain's thread until the result is dropped.
pub(in crate::cases) async fn compute(domain: &Domain) -> anyhow::Result<impl Sized + use<>> {
    let ((begin, has_begun), (end, has_ended)) = (oneshot::channel(), mpsc::channel::<()>());
    let task = domain.spawn(async move { _ = (begin.send(()), has_ended.recv()) });
    has_begun.await?;
    Ok((end, task))
}

async fn writes_and_signals_wait_beyond_the_time_limit(row: Row) -> Outcome {
    let ranks = row.impatient_pair().await?;
    let (mut halo, mut halo_receiver) = one_way(&ranks, 0, LEN).await?;
    let (mut sender, mut receiver) = ring(&ranks, |ring| ring).await?;
    let protocol = Protocol::new(Ready::Atomic, Close::Tag, Landing::Delivery)?;
    let (mut origin, busy_window) = window(&ranks, protocol, 1).await?;
    let mirrored = [ranks[1].clone(), ranks[0].clone()];
    let (mut busy_origin, window) = super::window(&mirrored, protocol, 1).await?;
    let busy_exposure = busy_window.post();
    let mut epoch = origin.start().await?;
    halo.send_buffer()?.copy_from_slice(&elements(0, LEN));

    let computing = compute(ranks[1].domain()).await?;
    halo.start_send().await?;
    sender.send(&pattern(0, 65_536)).await?;
    epoch.put_slice(&[7], 0)?;
    let mut waiting = pin!(async {
        let exposure = window.post().wait();
        tokio::try_join!(halo.wait_send(), sender.close(), epoch.complete(), exposure)
    });
    let early = tokio::time::timeout(BRIEF_LIMIT * 3 / 2, &mut waiting).await;
    ensure!(early.is_err(), "{early:?}");

    drop(computing);
    let mut epoch = busy_origin.start().await?;
    epoch.put_slice(&[8], 0)?;
    let ((.., window), ()) = tokio::try_join!(waiting, epoch.complete())?;
    assert_eq!([window[0], busy_exposure.wait().await?[0]], [8, 7]);
    ensure!(halo_receiver.wait_recv().await? == Some(&elements(0, LEN)[..]));
    ensure!(receiver.recv().await? == Some(&pattern(0, 65_536)[..]));
    Ok(())
}

/// Its close has to wait for a put that cannot be delivered yet.
async fn an_origin_that_is_dropped_while_completing_still_closes(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let protocol = Protocol::new(Ready::Tag, Close::Tag, Landing::Delivery)?;
    let (mut origin, window) = window(&ranks, protocol, 1).await?;
    let exposure = window.post();
    let mut epoch = origin.start().await?;

    let computing = compute(ranks[1].domain()).await?;
    epoch.put_slice(&[7], 0)?;
    attempt(epoch.complete()).await.transpose()?;
    drop(origin);
    drop(computing);
    assert_eq!(*exposure.wait().await?, [7]);
    Ok(())
}

/// The report of the message comes through the group's domain, which is free.
async fn a_signal_that_waits_at_a_busy_domain_is_not_lost(row: Row) -> Outcome {
    let ranks = row.impatient_pair().await?;
    let busy = row.domain_builder().policy(Policy::Sleeping).build()?;
    let [a, b] = [0, 1].map(|rank| Ring::builder(&ranks[rank], 0));
    let b = b.domains([&busy]);
    let (mut sender, mut receiver) = tokio::try_join!(a.send_to(1), b.recv_from(0))?;
    sender.send(b"first").await?;
    assert_eq!(receiver.recv().await?, Some(&b"first"[..]));

    let computing = compute(&busy).await?;
    sender.send(b"second").await?;
    let finishing = async {
        let failure = tokio::time::timeout(5 * BRIEF_LIMIT, ranks[0].failed()).await;
        drop(computing);
        failure
    };
    let (received, failure) = tokio::join!(receiver.recv(), finishing);
    ensure!(failure.is_err(), "{failure:?}");
    assert_eq!(received?, Some(&b"second"[..]));
    Ok(())
}
