//! What a sender was told would go either arrives, or ends its receiver's wait with an error.

use std::time::Duration;

use anyhow::{Context, ensure};
use fabric_async::ErrorKind::{ConnectionLost, Other};
use fabric_async::job::{
    Close, Group, Landing, Origin, Protocol, Ready, Ring, RingBuilder, RingReceiver, RingSender,
    Window,
};
use fabric_async::{Access, Domain, Error};

use super::dead_ranks::{connect_pair, join_as_rank_1};
use super::{assert_fails, attempt, rxm_and_shm, two_ranks, window};
use crate::cases::pattern;
use crate::harness::{NEVER, Outcome, Row, cases, grouped, roles};

cases! {
    rxm_and_shm => [
        a_signal_that_never_arrives_fails_the_group,
        a_put_that_waits_for_long_is_not_lost,
    ],
    grouped => [
        a_put_that_fails_never_ends_an_exposure,
        a_sender_that_is_dropped_with_its_group_delivers,
        a_sender_whose_process_ends_delivers,
    ],
}

roles!(send_on_a_ring_and_return);

/// More than the time in which a rank of an impatient pair takes a signal for lost.
const BEYOND_THE_GRACE: Duration = Duration::from_millis(1700);
/// More messages than can be in flight at once.
const SLOTS: usize = 600;
const SLOT_SIZE: usize = 20_000;

/// An origin on the first rank and its window on the second, each on the domain that is given.
async fn window_on(
    ranks: &[Group; 2],
    domains: [&Domain; 2],
) -> fabric_async::Result<(Origin<u8>, Window<u8>)> {
    let origin = Origin::builder(&ranks[0], 0, 1).domain(domains[0]);
    let window = Window::builder(&ranks[1], 0, 1).origins([0]);
    let window = window.domain(domains[1]);
    tokio::try_join!(origin.open(), window.open())
}

/// The sender's domain is gone, so its signals are lost, and it never looks at their results.
async fn a_signal_that_never_arrives_fails_the_group(row: Row) -> Outcome {
    let message = async {
        let (ranks, doomed) = (row.impatient_pair().await?, row.domain()?);
        let [a, b] = [0, 1].map(|rank| Ring::builder(&ranks[rank], 0));
        let a = a.domains([&doomed]);
        let (mut sender, mut receiver) = tokio::try_join!(a.send_to(1), b.recv_from(0))?;
        sender.send(b"first").await?;
        assert_eq!(receiver.recv().await?, Some(&b"first"[..]));
        doomed.shutdown().await;
        sender.send(b"second").await?;
        let words = "what rank 0 sent on ring 0 was lost";
        assert_fails(receiver.recv().await, ConnectionLost, words);
        assert_fails(Err::<(), _>(ranks[0].failed().await), ConnectionLost, words);
        anyhow::Ok(())
    };
    let ready = async {
        let (ranks, doomed) = (row.impatient_pair().await?, row.domain()?);
        let (mut origin, window) = window_on(&ranks, [ranks[0].domain(), &doomed]).await?;
        doomed.shutdown().await;
        let _exposure = window.post();
        let words = "what rank 1 sent on window 0 was lost";
        assert_fails(origin.start().await, ConnectionLost, words);
        Ok(())
    };
    tokio::try_join!(message, ready).map(drop)
}

/// The close is started long before it can leave, on a link that the reports do not take.
async fn a_put_that_waits_for_long_is_not_lost(row: Row) -> Outcome {
    let (ranks, other) = (row.impatient_pair().await?, row.domain()?);
    let (mut origin, window) = window_on(&ranks, [&other, ranks[1].domain()]).await?;
    let put = origin.prepare(other.register(vec![7], Access::empty()).await?, 0)?;
    let exposure = window.post();
    let mut epoch = origin.start().await?;
    let kernel = tokio::spawn(tokio::time::sleep(BEYOND_THE_GRACE));
    epoch.put_prepared_after(&put, async { kernel.await.or(Ok(())) })?;
    let ((), window) = tokio::try_join!(epoch.complete(), exposure.wait())?;
    assert_eq!(*window, [7]);
    Ok(())
}

async fn a_put_that_fails_never_ends_an_exposure(row: Row) -> Outcome {
    for (close, landing) in [
        (Close::Tag, Landing::Delivery),
        (Close::Tag, Landing::Fence),
        (Close::Tag, Landing::CqData),
        (Close::CqData, Landing::Order),
    ] {
        let protocol = Protocol::new(Ready::Tag, close, landing)?;
        if protocol.check(row.domain()?.provider()).is_err() {
            continue;
        }
        let ranks = two_ranks(row).await?;
        let (mut origin, window) = window(&ranks, protocol, 1).await?;
        let source = ranks[0].endpoint().register(4, Access::empty()).await?;
        let (put, mut exposure) = (origin.prepare(source, 0)?, window.post());
        let mut epoch = origin.start().await?;
        let (fail, failed) = tokio::sync::oneshot::channel::<()>();
        let fault = |_| Error::new(Other, "the kernel faulted");
        epoch.put_prepared_after(&put, async move { failed.await.map_err(fault) })?;
        assert!(attempt(epoch.complete()).await.is_none());
        drop(fail);
        let completed = origin.start().await?.complete().await;
        assert_fails(completed, Other, "the kernel faulted");
        assert_fails(
            exposure.landed().await,
            ConnectionLost,
            "the kernel faulted",
        );
    }
    Ok(())
}

fn long_ring(group: &Group) -> RingBuilder {
    Ring::builder(group, 0).slots(SLOTS).slot_size(SLOT_SIZE)
}

async fn fill(sender: &mut RingSender) -> Outcome {
    for seed in 0..SLOTS {
        sender.send(&pattern(seed, SLOT_SIZE)).await?;
    }
    Ok(())
}

async fn empty(receiver: &mut RingReceiver) -> Outcome {
    for seed in 0..SLOTS {
        let message = receiver.recv().await.context(seed)?;
        ensure!(message == Some(&pattern(seed, SLOT_SIZE)[..]), "{seed}");
    }
    assert_eq!(receiver.recv().await?, None);
    Ok(())
}

async fn a_sender_that_is_dropped_with_its_group_delivers(row: Row) -> Outcome {
    let [a, b] = two_ranks(row).await?;
    let (sending, receiving) = (long_ring(&a), long_ring(&b));
    let (mut sender, mut receiver) = tokio::try_join!(sending.send_to(1), receiving.recv_from(0))?;
    // All the writes wait behind this one.
    let (release, released) = tokio::sync::oneshot::channel::<()>();
    let first = a.peer(1)?.send("first");
    let first = first.after(async { released.await.or(Ok(())) }).start();
    fill(&mut sender).await?;
    drop((sending, a, sender));
    assert_fails(b.barrier().await, ConnectionLost, "rank 0 has left");
    drop(release);
    first.await?;
    empty(&mut receiver).await
}

async fn send_on_a_ring_and_return(row: Row) -> Outcome {
    let group = join_as_rank_1(row).await?;
    let mut sender = long_ring(&group).send_to(0).await?;
    fill(&mut sender).await
}

async fn a_sender_whose_process_ends_delivers(row: Row) -> Outcome {
    let (group, child) = connect_pair(row, "send_on_a_ring_and_return", NEVER).await?;
    let mut receiver = long_ring(&group).recv_from(1).await?;
    child.finish().await?;
    empty(&mut receiver).await
}
