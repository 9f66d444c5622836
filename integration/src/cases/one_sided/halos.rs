//! Halo channels, alone and as opposites.

use anyhow::ensure;
use fabric_async::ErrorKind::{Closed, ConnectionLost, InvalidInput, WouldBlock};
use fabric_async::job::{Group, Halo, HaloBuilder};
use futures::future::try_join_all;

use super::{assert_fails, attempt, elements, one_way, round_trips, two_ranks};
use crate::harness::{Outcome, Row, cases, grouped, on_each};

cases! {
    grouped => [
        lone_channels_go_round_a_ring,
        opposites_serve_absent_repeated_and_own_neighbours,
        a_sender_waits_for_the_buffer_that_is_being_read,
        opposites_refuse_to_run_ahead,
        swapped_domains_give_each_neighbour_one,
        cancelled_steps_lose_nothing,
        a_dropped_channel_delivers_and_then_fails_its_neighbour,
        steps_need_no_tokio,
    ],
}

/// Injected, copied by the provider, and sent in its way for large messages.
const LENS: [usize; 3] = [1, 1000, 100_003];

type Opposites = (Halo<u32>, Halo<u32>);

fn builders(group: &Group, len: usize, [left, right]: [Option<usize>; 2]) -> [HaloBuilder<u32>; 2] {
    [
        Halo::builder(group, 0, len).send_to(right).recv_from(left),
        Halo::builder(group, 1, len).send_to(left).recv_from(right),
    ]
}

/// Runs steps on channels that receive from the given ranks, and checks all that comes.
async fn exchange(
    rank: usize,
    channels: &mut [(&mut Halo<u32>, Option<usize>)],
    steps: usize,
) -> Outcome {
    let seed = |rank: usize, channel: usize, step: usize| (step * 8 + rank) * 2 + channel;
    for step in 0..steps {
        for (halo, _) in channels.iter_mut() {
            halo.start_recv()?;
        }
        for (channel, (halo, _)) in channels.iter_mut().enumerate() {
            let buffer = halo.send_buffer()?;
            buffer.copy_from_slice(&elements(seed(rank, channel, step), buffer.len()));
            halo.start_send().await?;
        }
        for (halo, _) in channels.iter_mut() {
            halo.wait_recv().await?;
            halo.wait_send().await?;
        }
        for (channel, (halo, from)) in channels.iter_mut().enumerate() {
            let len = halo.send_buffer()?.len();
            let expected = from.map(|from| elements(seed(from, channel, step), len));
            ensure!(
                halo.received() == expected.as_deref(),
                "step {step} of {len} on {rank}"
            );
        }
    }
    Ok(())
}

async fn lone_channels_go_round_a_ring(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    on_each(&ranks, |group| async move {
        let (left, right) = ((group.rank() + 2) % 3, (group.rank() + 1) % 3);
        for len in LENS {
            let builder = Halo::builder(&group, 0, len).send_to(right).recv_from(left);
            let steps = 4 + row.repeats(if len > 1 { 20 } else { 200 });
            exchange(
                group.rank(),
                &mut [(&mut builder.open().await?, Some(left))],
                steps,
            )
            .await?;
        }
        Ok(group.leave().await?)
    })
    .await?;
    Ok(())
}

async fn opposites_serve_absent_repeated_and_own_neighbours(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    on_each(&ranks, |group| async move {
        let rank = group.rank();
        let line = [
            rank.checked_sub(1),
            Some(rank + 1).filter(|&right| right < 3),
        ];
        // Two ranks that have each other on both sides, and one that has itself.
        let circles = [Some([1, 0, 2][rank]); 2];
        for (len, [left, right]) in LENS
            .into_iter()
            .flat_map(|len| [(len, line), (len, circles)])
        {
            let [up, down] = builders(&group, len, [left, right]);
            let (mut up, mut down) = up.open_with_opposite(&down).await?;
            let steps = 4 + row.repeats(if len > 1 { 20 } else { 100 });
            exchange(rank, &mut [(&mut up, left), (&mut down, right)], steps).await?;
        }
        Ok(group.leave().await?)
    })
    .await?;
    Ok(())
}

async fn send(halo: &mut Halo<u32>, value: u32) -> Outcome {
    halo.send_buffer()?.fill(value);
    halo.start_send().await?;
    Ok(halo.wait_send().await?)
}

async fn a_sender_waits_for_the_buffer_that_is_being_read(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let (mut sender, mut receiver) = one_way(&ranks, 0, 4).await?;
    send(&mut sender, 0).await?;
    for value in 1..5 {
        send(&mut sender, value).await?;
        let held = receiver.wait_recv().await?;
        sender.send_buffer()?.fill(99);
        round_trips(&ranks).await?;
        assert!(attempt(sender.start_send()).await.is_none());
        round_trips(&ranks).await?;
        assert_eq!(held, Some(&[value - 1; 4][..]));
        receiver.start_recv()?;
        receiver.start_recv()?;
        assert_eq!(receiver.received(), None);
    }
    assert_eq!(sender.wait_recv().await?, None);
    Ok(())
}

async fn open_opposites(builders: [[HaloBuilder<u32>; 2]; 2]) -> anyhow::Result<[Opposites; 2]> {
    let opened = try_join_all(
        builders
            .iter()
            .map(|[up, down]| up.open_with_opposite(down)),
    );
    Ok(opened.await?.try_into().expect("there are two"))
}

async fn opposites_refuse_to_run_ahead(row: Row) -> Outcome {
    let [a, b] = two_ranks(row).await?;
    let line = [
        builders(&a, 4, [None, Some(1)]),
        builders(&b, 4, [Some(0), None]),
    ];
    let [(mut a_up, mut a_down), (mut b_up, mut b_down)] = open_opposites(line).await?;

    send(&mut a_up, 1).await?;
    assert_fails(a_up.start_send().await, InvalidInput, "needs a lone halo");
    send(&mut b_down, 2).await?;
    // Having the answer is not enough: the next message would tell the peer that it was released.
    let held = a_down.wait_recv().await?;
    assert_fails(a_up.start_send().await, InvalidInput, "start_recv");
    assert_eq!(held, Some(&[2; 4][..]));
    a_down.start_recv()?;
    send(&mut a_up, 3).await?;
    for value in [1, 3] {
        assert_eq!(b_up.wait_recv().await?, Some(&[value; 4][..]));
    }
    Ok(())
}

async fn swapped_domains_give_each_neighbour_one(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let others = [row.domain()?, row.domain()?];
    // Rank 0 has only a right neighbour, so it needs nothing but its second domain; and rank 1 nothing
    // but its first.
    let line = [[None, Some(1)], [Some(0), None]];
    let builders = [0, 1].map(|rank| {
        let [mut up, down] = builders(&ranks[rank], 1000, line[rank]);
        let mut down = down.domain(&others[rank]);
        up.swap_sending_domains(&mut down);
        [up, down]
    });
    let [mut a, mut b] = open_opposites(builders).await?;
    others[1].shutdown().await;
    let mut at_a = [(&mut a.0, None), (&mut a.1, Some(1))];
    let mut at_b = [(&mut b.0, Some(0)), (&mut b.1, None)];
    tokio::try_join!(exchange(0, &mut at_a, 5), exchange(1, &mut at_b, 5))?;

    others[0].shutdown().await;
    assert_fails(a.1.wait_recv().await, Closed, "shut down");
    a.0.start_send().await?;
    assert_fails(a.0.wait_send().await, Closed, "shut down");
    assert_fails(a.0.send_buffer(), Closed, "shut down");
    Ok(())
}

async fn cancelled_steps_lose_nothing(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    for len in LENS {
        let (mut sender, mut receiver) = one_way(&ranks, 0, len).await?;
        for step in 0..4 + row.repeats(30) {
            assert!(attempt(receiver.wait_recv()).await.is_none());
            sender.send_buffer()?.copy_from_slice(&elements(step, len));
            while attempt(sender.start_send()).await.transpose()?.is_none() {}
            crate::harness::forget(sender.wait_send());
            assert_fails(sender.send_buffer(), WouldBlock, "being sent");
            while attempt(sender.wait_send()).await.transpose()?.is_none() {}
            while attempt(receiver.wait_recv()).await.transpose()?.is_none() {}
            assert!(receiver.received() == Some(&elements(step, len)[..]));
        }
    }
    Ok(())
}

async fn a_dropped_channel_delivers_and_then_fails_its_neighbour(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let len = LENS[2];
    let (mut sender, mut receiver) = one_way(&ranks, 7, len).await?;
    for value in [1, 2] {
        sender.wait_send().await?;
        sender.send_buffer()?.fill(value);
        sender.start_send().await?;
    }
    drop(sender);
    for value in [1, 2] {
        assert!(receiver.wait_recv().await? == Some(&vec![value; len][..]));
    }
    let dropped = "has dropped its end of halo 7";
    assert_fails(receiver.wait_recv().await, ConnectionLost, dropped);

    // These writes meet a channel that is gone, and must not break the link that the group shares.
    let (mut sender, receiver) = one_way(&ranks, 7, len).await?;
    drop(receiver);
    let mut sent = 0;
    while sender.start_send().await.is_ok() {
        sent += 1;
    }
    assert!(sent <= 2);
    assert_fails(sender.start_send().await, ConnectionLost, dropped);
    round_trips(&ranks).await
}

async fn steps_need_no_tokio(row: Row) -> Outcome {
    let threads = row.group(2).await?.into_iter().map(|group| {
        std::thread::spawn(move || {
            futures::executor::block_on(async {
                let other = 1 - group.rank();
                let builder = Halo::builder(&group, 0, 9).send_to(other).recv_from(other);
                exchange(
                    group.rank(),
                    &mut [(&mut builder.open().await?, Some(other))],
                    20,
                )
                .await?;
                Ok(group.leave().await?)
            })
        })
    });
    let threads: Vec<_> = threads.collect();
    (threads.into_iter()).try_for_each(|thread| thread.join().expect("it does not panic"))
}
