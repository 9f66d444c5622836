//! Transfers that wait for a kernel, or for whatever the user names.

use std::future::pending;
use std::sync::atomic::Ordering;

use fabric_async::{Access, Error, ErrorKind, Filter};
use futures::poll;
use tokio::sync::oneshot;

use super::Rig;
use crate::cases::memory::{assert_fails, assert_same};
use crate::cases::pattern;
use crate::harness::{Outcome, Row, cases, every_row, reliable};

cases! {
    reliable => [
        a_send_waits_for_the_kernel_that_makes_its_data,
        a_receive_waits_for_the_kernel_that_reads_its_buffer,
        a_word_releases_a_send_while_its_kernel_runs,
    ],
    every_row => [a_condition_that_fails_or_is_dropped_sends_nothing_and_holds_up_nothing],
}

async fn a_send_waits_for_the_kernel_that_makes_its_data(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let region = rig.region(1, 100, Access::empty()).await?;
    rig.device.set_busy(true);
    let mut send = rig.own.peer.send(region.clone()).start();
    round_trip(&rig).await?;
    assert!(poll!(&mut send).is_pending());
    rig.device.write(&region, &pattern(2, 100));
    rig.device.set_busy(false);
    assert_same(&rig.other.message().await?, &pattern(2, 100));
    drop((send.await?, region));
    rig.finish().await
}

async fn a_receive_waits_for_the_kernel_that_reads_its_buffer(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let region = rig.region(1, 100, Access::empty()).await?;
    rig.device.set_busy(true);
    let mut receive = rig.own.recv_matching(region.clone(), Filter::untagged());
    rig.other.peer.send(pattern(2, 100)).await?;
    round_trip(&rig).await?;
    assert!(poll!(&mut receive).is_pending());
    assert_eq!(rig.device.copies(), 0);
    rig.device.set_busy(false);
    receive.await?;
    assert_same(&rig.device.read(&region), &pattern(2, 100));
    drop(region);
    rig.finish().await
}

async fn a_word_releases_a_send_while_its_kernel_runs(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let region = rig.region(1, 100, Access::empty()).await?;
    let flag = rig.own.register(8, Access::empty()).await?;
    let watched = flag.clone();
    rig.device.set_busy(true);
    let is_set = async move { watched.wait_u64(0, 1).await.map(drop) };
    rig.own
        .peer
        .send(region.clone())
        .after(is_set)
        .try_detach()?;
    round_trip(&rig).await?;
    rig.device.write(&region, &pattern(2, 100));
    flag.atomic_u64(0)?.store(1, Ordering::Release);
    assert_same(&rig.other.message().await?, &pattern(2, 100));
    drop(region);
    rig.finish().await
}

async fn a_condition_that_fails_or_is_dropped_sends_nothing_and_holds_up_nothing(
    row: Row,
) -> Outcome {
    let (a, b) = row.pair().await?;
    let failing = async { Err(Error::new(ErrorKind::InvalidData, "no")) };
    let error = a.peer.send("failed").after(failing).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidData);
    assert_eq!(error.into_buffer(), Some("failed"));

    let panicking = async { std::panic::resume_unwind(Box::new(())) };
    assert_fails(
        a.peer.send("panicked").after(panicking).await,
        ErrorKind::Closed,
    );

    let (mut sender, never) = oneshot::channel::<()>();
    let dropped = a
        .peer
        .send("dropped")
        .after(async { never.await.or(Ok(())) })
        .start();
    let behind = a.peer.send("behind").start();
    drop(dropped);
    behind.await?;
    assert_same(&b.message().await?, b"behind");
    sender.closed().await;

    let cut_off = a.peer.send("cut off").after(pending()).start();
    a.domain().shutdown().await;
    assert_fails(cut_off.await, ErrorKind::Closed);
    Ok(())
}

/// Gives the domain's thread and the provider time for whatever they could do.
async fn round_trip(rig: &Rig) -> Outcome {
    let receive = rig.own.recv_matching(vec![0; 8], Filter::untagged());
    rig.other.peer.send("ping").await?;
    receive.await?;
    Ok(rig.own.domain().spawn(async {}).await?)
}
