//! How the two ends of anything find each other, or fail to.

use std::time::Duration;

use fabric_async::ErrorKind::{InvalidInput, TimedOut, Unsupported};
use fabric_async::job::{
    Close, Epoch, Exposure, Halo, HaloBuilder, Landing, Origin, OriginBuilder, PreparedPut,
    Protocol, Ready, Ring, RingBuilder, RingReceiver, RingSender, Window, WindowBuilder,
};
use fabric_async::{Capabilities, Domain, EndpointKind};
use futures::future::try_join_all;

use super::{assert_fails, one_way, ring, round_trips, two_ranks};
use crate::harness::{Outcome, Row, Suite, cases, grouped};

cases! {
    grouped => [channels_are_matched_by_id, an_attempt_that_timed_out_can_be_repeated],
    rxm => [
        bad_settings_are_refused_at_once,
        both_ends_learn_of_a_mismatch,
        opposites_must_be_paired_alike,
        both_ends_learn_that_a_domain_will_not_do,
    ],
}

/// One row, for what does not depend on the provider.
fn rxm(row: &Row) -> bool {
    row.suite == Suite::Software && row.provider == "tcp;ofi_rxm"
}

const _: fn() = || {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(
        Halo<f64>,
        HaloBuilder<f64>,
        RingBuilder,
        RingSender,
        RingReceiver,
    )>();
    is_shareable::<(Window<u8>, WindowBuilder<u8>, Exposure<u8>)>();
    is_shareable::<(Origin<u8>, OriginBuilder<u8>, Epoch<'_, u8>, PreparedPut)>();
};

async fn channels_are_matched_by_id(row: Row) -> Outcome {
    let [a, b] = two_ranks(row).await?;
    let ids = [3, 0, u64::MAX, 1 << 44];
    let senders = ids.map(|id| Halo::<u64>::builder(&a, id, 1).send_to(1));
    let receivers = ids.map(|id| Halo::<u64>::builder(&b, id, 1).recv_from(0));
    let (mut senders, mut receivers) = tokio::try_join!(
        try_join_all(senders.iter().map(HaloBuilder::open)),
        try_join_all(receivers.iter().rev().map(HaloBuilder::open)),
    )?;
    for (sender, id) in senders.iter_mut().zip(ids) {
        sender.send_buffer()?[0] = id;
        sender.start_send().await?;
    }
    for (receiver, id) in receivers.iter_mut().rev().zip(ids) {
        assert_eq!(receiver.wait_recv().await?, Some(&[id][..]));
    }
    Ok(())
}

async fn an_attempt_that_timed_out_can_be_repeated(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    round_trips(&ranks).await?;
    let brief = Duration::from_millis(50);
    let receiver = Halo::<u32>::builder(&ranks[1], 4, 1)
        .recv_from(0)
        .timeout(brief);
    assert_fails(
        receiver.open().await,
        TimedOut,
        "open halo 4: rank 0 did not come",
    );
    // These calls stay unanswered, and the receiver must pass them by.
    let sender = Halo::<u32>::builder(&ranks[0], 4, 1)
        .send_to(1)
        .timeout(brief);
    for _ in 0..2 {
        assert_fails(sender.open().await, TimedOut, "rank 1 did not come");
    }
    let (mut sender, mut receiver) = one_way(&ranks, 4, 1).await?;
    for value in 0..5 {
        sender.send_buffer()?[0] = value;
        sender.start_send().await?;
        assert_eq!(receiver.wait_recv().await?, Some(&[value][..]));
        sender.wait_send().await?;
    }
    Ok(())
}

async fn bad_settings_are_refused_at_once(row: Row) -> Outcome {
    let group = &row.group(1).await?[0];
    let halo = |id, len| Halo::<u32>::builder(group, id, len);
    assert_fails(halo(0, 0).open().await, InvalidInput, "cannot be empty");
    assert_fails(
        halo(0, usize::MAX).open().await,
        InvalidInput,
        "address space",
    );
    assert_fails(
        halo(0, usize::MAX / 4).open().await,
        InvalidInput,
        "address space",
    );
    assert_fails(
        halo(0, 1).recv_from(1).open().await,
        InvalidInput,
        "no rank 1",
    );
    assert_fails(
        Halo::<()>::builder(group, 0, 1).open().await,
        InvalidInput,
        "cannot be empty",
    );
    for opposite in [halo(0, 1).recv_from(0), halo(1, 1).send_to(0)] {
        let opened = halo(0, 1).send_to(0).open_with_opposite(&opposite).await;
        assert_fails(opened, InvalidInput, "are not opposites");
    }

    let ring = || Ring::builder(group, 0);
    for (ring, reason) in [
        (ring().slots(0), "0 slots are outside"),
        (ring().slots(4097), "4097 slots are outside"),
        (ring().slot_size(usize::MAX), "address space"),
        (ring().domains([]), "0 domains are outside"),
        (ring().domains([group.domain(); 2]), "listed twice"),
    ] {
        assert_fails(ring.send_to(0).await, InvalidInput, reason);
        assert_fails(ring.recv_from(0).await, InvalidInput, reason);
    }
    assert_fails(ring().send_to(1).await, InvalidInput, "no rank 1");

    let window = |len| Window::<u32>::builder(group, 0, len);
    assert_fails(window(0).open().await, InvalidInput, "cannot be empty");
    assert_fails(
        window(1).origins([0, 0]).open().await,
        InvalidInput,
        "listed twice",
    );
    assert_fails(
        window(1).origins([2]).open().await,
        InvalidInput,
        "no rank 2",
    );
    assert_fails(
        Origin::<u32>::builder(group, 0, 1).open().await,
        InvalidInput,
        "no rank 1",
    );

    let connected = row
        .domain_builder()
        .provider("tcp")
        .endpoint_kind(EndpointKind::Connected);
    let opened = halo(0, 1).domain(&connected.build()?).open().await;
    assert_fails(opened, Unsupported, "no reliable endpoints with RMA");
    Ok(())
}

async fn both_ends_learn_of_a_mismatch(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let [a, b] = &ranks;
    macro_rules! both_fail {
        ($first:expr, $second:expr, $reason:expr) => {
            let (first, second) = (async { $first.await }, async { $second.await });
            let (first, second) = tokio::join!(first, second);
            assert_fails(first, InvalidInput, $reason);
            assert_fails(second, InvalidInput, $reason);
        };
    }
    let sender = Halo::<u32>::builder(a, 0, 4).send_to(1);
    let (longer, wider) = (Halo::<u32>::builder(b, 0, 5), Halo::<u64>::builder(b, 0, 2));
    both_fail!(
        sender.open(),
        longer.recv_from(0).open(),
        "rank 0 has 16 bytes in a slot, and its peer 20"
    );
    both_fail!(
        sender.open(),
        wider.recv_from(0).open(),
        "4 bytes in an element"
    );
    let [ours, theirs] = [a, b].map(|group| Ring::builder(group, 0));
    both_fail!(
        ours.send_to(1),
        theirs.slots(8).recv_from(0),
        "16 slots, and its peer 8"
    );
    let (window, origin) = (
        Window::<u32>::builder(a, 0, 1),
        Origin::<u8>::builder(b, 0, 0),
    );
    both_fail!(
        window.origins([1]).open(),
        origin.open(),
        "elements of 4 bytes, and the origin of 1"
    );

    // The sender would count on an opposite that the receiver does not keep in step.
    let (opposite, lone) = (Halo::<u32>::builder(a, 1, 4), Halo::<u32>::builder(b, 0, 4));
    both_fail!(
        sender.open_with_opposite(&opposite.recv_from(1)),
        lone.recv_from(0).open(),
        "only one of its ends has an opposite"
    );
    ring(&ranks, |ring| ring).await?;
    Ok(())
}

async fn opposites_must_be_paired_alike(row: Row) -> Outcome {
    let [a, b] = two_ranks(row).await?;
    let out = |group, id, to| Halo::<u8>::builder(group, id, 1).send_to(to);
    let back = |group, id, from| Halo::<u8>::builder(group, id, 1).recv_from(from);
    let pairs = [
        (out(&a, 0, 1), back(&a, 1, 1)),
        (out(&a, 2, 1), back(&a, 3, 1)),
        (back(&b, 0, 0), out(&b, 3, 0)),
        (back(&b, 2, 0), out(&b, 1, 0)),
    ];
    let opened = pairs
        .iter()
        .map(|(one, other)| one.open_with_opposite(other));
    for opened in futures::future::join_all(opened).await {
        assert_fails(opened, InvalidInput, "has other opposites");
    }
    Ok(())
}

async fn both_ends_learn_that_a_domain_will_not_do(row: Row) -> Outcome {
    let [a, b] = two_ranks(row).await?;
    let protocol = Protocol::new(Ready::Atomic, Close::Tag, Landing::Delivery)?;
    let window = Window::<u8>::builder(&a, 0, 1)
        .origins([1])
        .protocol(protocol);
    let plain = row
        .domain_builder()
        .capabilities(Capabilities::RMA | Capabilities::TAGGED);
    for (domain, kind, reason) in [
        (plain.build()?, Unsupported, "it needs atomics"),
        (
            Domain::builder().provider("shm").build()?,
            InvalidInput,
            "one end is on shm",
        ),
    ] {
        let origin = Origin::<u8>::builder(&b, 0, 0).domain(&domain);
        let (window, origin) = tokio::join!(window.open(), origin.open());
        assert_fails(window, kind, reason);
        assert_fails(origin, kind, reason);
    }
    Ok(())
}
