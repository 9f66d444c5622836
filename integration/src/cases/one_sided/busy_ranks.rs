//! A rank that computes on its domain's thread takes in nothing meanwhile, and is not dead.

use std::pin::pin;
use std::sync::mpsc;

use anyhow::ensure;
use fabric_async::Domain;
use fabric_async::job::{Close, Landing, Protocol, Ready};
use tokio::sync::oneshot;

use super::{attempt, elements, one_way, ring, rxm_and_shm, two_ranks, window};
use crate::cases::pattern;
use crate::harness::{BRIEF_LIMIT, Outcome, Row, cases};

cases! {
    rxm_and_shm => [
        writes_and_signals_wait_beyond_the_time_limit,
        an_origin_that_is_dropped_while_completing_still_closes,
    ],
}

/// Elements that are more than a socket holds.
const LEN: usize = 3 << 20;

/// Blocks the domain's thread until the result is dropped.
pub(super) async fn compute(domain: &Domain) -> anyhow::Result<impl Sized + use<>> {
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
