//! What the collectives give, and what they refuse.

use std::hash::{DefaultHasher, Hasher};

use anyhow::ensure;
use fabric_async::job::{Group, Reduction};
use fabric_async::{ErrorKind, Filter};
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt};

use super::{LARGE, assert_fails, exercise, shm};
use crate::cases::messages::masks;
use crate::harness::{Outcome, Row, cases, grouped, on_each};

cases! {
    grouped => [
        groups_of_1_2_and_3,
        a_group_of_7,
        many_collectives_run_at_once,
        the_users_messages_pass_beside_collectives,
    ],
    // On rxm, which is also under the imitations, 32 endpoints take gigabytes.
    |row| grouped(row) && ["local", "shm", "sockets", "tcp"].contains(&row.provider) => [a_group_of_32],
    // It tells the senders that it has inserted from the rest.
    |row| row.provider == "tcp;ofi_rxm" => [only_the_ranks_that_are_talked_to_are_inserted],
    shm => [
        every_reduction_on_integers_and_floats,
        floats_come_out_the_same_on_every_rank_and_every_time,
        mismatched_collectives_fail_every_rank,
        a_root_cannot_run_ahead_of_a_slow_rank,
        a_rank_that_does_not_exist_is_refused_and_harms_nothing,
        a_call_that_one_rank_refuses_fails_every_rank,
        lengths_that_do_not_fit_are_refused,
        groups_work_without_tokio,
    ],
}

/// Elements of eight bytes: none, and some for each of the three ways in which data moves.
const COUNTS: &[usize] = &[0, 1, 1024, 1025, 32_769, 100_001];

async fn exercise_all(row: Row, size: usize, counts: &'static [usize]) -> Outcome {
    let ranks = row.group(size).await?;
    let places = on_each(&ranks, |group| async move {
        for &count in counts {
            exercise(&group, count).await?;
        }
        group.leave().await?;
        Ok([
            group.rank(),
            group.size(),
            group.local_rank(),
            group.local_size(),
        ])
    });
    assert_eq!(
        places.await?,
        Vec::from_iter((0..size).map(|rank| [rank, size, rank, size]))
    );
    Ok(())
}

async fn groups_of_1_2_and_3(row: Row) -> Outcome {
    for size in 1..=3 {
        exercise_all(row, size, COUNTS).await?;
    }
    Ok(())
}

async fn a_group_of_7(row: Row) -> Outcome {
    exercise_all(row, 7, &[1, 1025, LARGE]).await
}

async fn a_group_of_32(row: Row) -> Outcome {
    exercise_all(row, 32, &[1, 1025]).await
}

/// Rank 0 starts them all at once, and the others one at a time.
async fn many_collectives_run_at_once(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    let sums = on_each(&ranks, |group| async move {
        let mut sums = Vec::from_iter((0..100_u32).map(|at| [at]));
        let calls = sums
            .iter_mut()
            .map(|sum| group.all_reduce(sum, Reduction::Sum));
        let at_once = if group.rank() == 0 { 100 } else { 1 };
        let calls = futures::stream::iter(Vec::from_iter(calls)).buffered(at_once);
        calls.try_collect::<()>().await?;
        Ok(sums.concat())
    });
    assert_eq!(
        sums.await?,
        vec![Vec::from_iter((0..100).map(|at| 3 * at)); 3]
    );
    Ok(())
}

async fn the_users_messages_pass_beside_collectives(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    on_each(&ranks, |group| async move {
        let (next, previous) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);
        let any_of_ours = match masks(&row) {
            true => Filter::masked(0, Group::TAG_LIMIT - 1),
            false => Filter::tag(Group::TAG_LIMIT - 1),
        };
        let tagged = (group.endpoint()).recv_matching(Vec::with_capacity(64), any_of_ours);
        exercise(&group, 1).await?;
        let peer = group.peer(next)?;
        peer.send(vec![group.rank() as u8])
            .tag(Group::TAG_LIMIT - 1)
            .await?;
        peer.send("plain").await?;
        exercise(&group, 1).await?;
        assert_eq!(
            group.wait_on(previous, tagged).await??.unwrap().buffer(),
            &[previous as u8]
        );
        assert_eq!(group.endpoint().recv().await?.unwrap(), "plain");
        Ok(())
    })
    .await?;
    Ok(())
}

async fn only_the_ranks_that_are_talked_to_are_inserted(row: Row) -> Outcome {
    let ranks = row.group(4).await?;
    // Rank 0 has had a barrier with ranks 1 and 2.
    for (sender, is_known) in [(1, true), (3, false)] {
        ranks[sender].peer(0)?.send("who?").await?;
        let message = ranks[0].endpoint().recv().await?.unwrap();
        assert_eq!(message.source().is_some(), is_known, "rank {sender}");
    }
    Ok(())
}

async fn every_reduction_on_integers_and_floats(row: Row) -> Outcome {
    use Reduction::{Max, Min, Product, Sum};
    let ranks = row.group(3).await?;
    on_each(&ranks, |group| async move {
        let rank = group.rank();
        for (reduction, integers, float) in [
            (Sum, [4, 44], 3.5),
            (Product, [-30, 64], -5.0),
            (Min, [-3, 100], -1.0),
            (Max, [5, 100], 2.5),
        ] {
            let mut own = [[2_i8, -3, 5][rank], 100];
            group.all_reduce(&mut own, reduction).await?;
            assert_eq!(own, integers, "{reduction:?}");

            let mut own = [[2.0_f32, -1.0, 2.5][rank], 0.0, 0.0, 0.0];
            own[1 + rank] = f32::NAN;
            group.all_reduce(&mut own, reduction).await?;
            assert!(
                own[0] == float && own[1..].iter().all(|x| x.is_nan()),
                "{reduction:?}: {own:?}"
            );
        }
        Ok(())
    })
    .await?;
    Ok(())
}

async fn floats_come_out_the_same_on_every_rank_and_every_time(row: Row) -> Outcome {
    let ranks = row.group(6).await?;
    for count in [100, 2000, LARGE] {
        // So far apart that their sum depends on the order.
        let value = |rank: usize, at: usize| {
            ((rank * 31 + at) as f64).sin() * 1e3_f64.powi((rank + at) as i32 % 4)
        };
        let reduce = |group: Group| async move {
            let mut sums = Vec::from_iter((0..count).map(|at| value(group.rank(), at)));
            group.all_reduce(&mut sums, Reduction::Sum).await?;
            let expected = |at| (0..6).map(|rank| value(rank, at)).sum::<f64>();
            ensure!(
                sums.iter()
                    .enumerate()
                    .all(|(at, sum)| (sum - expected(at)).abs() < 1e-3)
            );
            let mut bits = DefaultHasher::new();
            bits.write(bytemuck::cast_slice(&sums));
            Ok(bits.finish())
        };
        let digests = [
            on_each(&ranks, reduce).await?,
            on_each(&ranks, reduce).await?,
        ]
        .concat();
        assert_eq!(digests, [digests[0]; 12], "{count}");
    }
    Ok(())
}

macro_rules! units {
    ($($Unit:ident),*) => {$(
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $Unit(f32);
        // SAFETY: it is laid out as an `f32`, for which both hold.
        unsafe impl bytemuck::Zeroable for $Unit {}
        // SAFETY: as above.
        unsafe impl bytemuck::Pod for $Unit {}
    )*};
}

units!(Metres, Seconds);

async fn mismatched_collectives_fail_every_rank(row: Row) -> Outcome {
    async fn call(group: &Group, name: &str) -> fabric_async::Result<()> {
        match name {
            "barrier" => group.barrier().await,
            "from rank 0" => group.broadcast(&mut [0_u8], 0).await,
            "from rank 3" => group.broadcast(&mut [0_u8], 3).await,
            "all_gather of 1 bytes" => group.all_gather(&[0_u8]).await.map(drop),
            "[u64; 1] by Sum" => group.all_reduce(&mut [0_u64], Reduction::Sum).await,
            "[f64; 1] by Sum" => group.all_reduce(&mut [0_f64], Reduction::Sum).await,
            "[u64; 1] by Max" => group.all_reduce(&mut [0_u64], Reduction::Max).await,
            "[u64; 40000] by Sum" => {
                group
                    .all_reduce(&mut vec![0_u64; LARGE], Reduction::Sum)
                    .await
            }
            "of f64 from" => group.broadcast(&mut [0_f64], 0).await,
            "of f32 from" => group.broadcast(&mut [0_f32; 2], 0).await,
            "of [f32; 2] from" => group.broadcast(&mut [[0_f32; 2]], 0).await,
            "bytes of i8" => group.all_gather(&[0_i8]).await.map(drop),
            "bytes of Metres" => group.all_gather(&[Metres(0.0)]).await.map(drop),
            "bytes of Seconds" => group.all_gather(&[Seconds(0.0)]).await.map(drop),
            "320000 bytes of u64" => group.broadcast(&mut vec![0_u64; LARGE], 0).await,
            "320000 bytes of f64" => group.broadcast(&mut vec![0_f64; LARGE], 0).await,
            "reduce of [u8; 1] by Sum to rank 0" => {
                group.reduce(&[0_u8], Reduction::Sum, 0).await.map(drop)
            }
            "reduce of [u8; 1] by Sum to rank 1" => {
                group.reduce(&[0_u8], Reduction::Sum, 1).await.map(drop)
            }
            "by a function" => group.all_reduce(&mut [0], u64::max).await,
            "all_to_all of 5 bytes" => group.all_to_all(&[0_u8; 5]).await.map(drop),
            "all_to_all_uneven" => group.all_to_all_uneven(&[[0_u8]; 5]).await.map(drop),
            "reduce_scatter of" => group
                .reduce_scatter(&[0_u8; 5], Reduction::Sum)
                .await
                .map(drop),
            "shares with the digest" => group
                .reduce_scatter_uneven(&[0_u8; 5], &[5, 0, 0, 0, 0], Reduction::Sum)
                .await
                .map(drop),
            "split" => group.duplicate().await.map(drop),
            _ => unreachable!(),
        }
    }
    for (usual, odd) in [
        ("barrier", "all_gather of 1 bytes"),
        ("from rank 0", "from rank 3"),
        ("of f64 from", "of f32 from"),
        ("of f64 from", "of [f32; 2] from"),
        ("all_gather of 1 bytes", "bytes of i8"),
        ("bytes of Metres", "bytes of Seconds"),
        ("320000 bytes of u64", "320000 bytes of f64"),
        ("[u64; 1] by Sum", "[f64; 1] by Sum"),
        ("[u64; 1] by Sum", "[u64; 1] by Max"),
        ("[u64; 1] by Sum", "[u64; 40000] by Sum"),
        (
            "reduce of [u8; 1] by Sum to rank 0",
            "reduce of [u8; 1] by Sum to rank 1",
        ),
        ("[u64; 1] by Max", "by a function"),
        ("all_to_all of 5 bytes", "all_to_all_uneven"),
        ("reduce_scatter of", "shares with the digest"),
        ("barrier", "split"),
    ] {
        let ranks = row.group(5).await?;
        let calls =
            (ranks.iter()).map(|group| call(group, if group.rank() == 3 { odd } else { usual }));
        for outcome in join_all(calls).await {
            for words in [usual, odd, "rank 3 called"] {
                assert_fails(outcome.clone(), ErrorKind::InvalidInput, words);
            }
        }
        assert_fails(ranks[0].barrier().await, ErrorKind::InvalidInput, odd);
    }
    Ok(())
}

/// Providers keep unexpected messages without a bound, so this is what bounds a slow rank's memory.
async fn a_root_cannot_run_ahead_of_a_slow_rank(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let (mut sent, mut received) = ([7_u8], [0_u8]);
    let mut broadcast = Box::pin(ranks[0].broadcast(&mut sent, 0));
    assert!(futures::poll!(&mut broadcast).is_pending());
    // What was sent before this has arrived, and still the root waits.
    ranks[0].peer(1)?.send("after").await?;
    ranks[1].endpoint().recv().await?;
    assert!(futures::poll!(&mut broadcast).is_pending());
    tokio::try_join!(broadcast, ranks[1].broadcast(&mut received, 0))?;
    assert_eq!(received, [7]);
    Ok(())
}

async fn a_rank_that_does_not_exist_is_refused_and_harms_nothing(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let words = "no rank 2 in a group of 2";
    assert_fails(ranks[0].peer(2), ErrorKind::InvalidInput, words);
    // All make the same mistake, so they stay in step.
    for group in &ranks {
        assert_fails(
            group.broadcast(&mut [0_u8], 2).await,
            ErrorKind::InvalidInput,
            words,
        );
    }
    assert_fails(
        ranks[0].wait_on(2, async {}).await,
        ErrorKind::InvalidInput,
        words,
    );
    try_join_all(ranks.iter().map(|group| exercise(group, 1))).await?;
    Ok(())
}

async fn a_call_that_one_rank_refuses_fails_every_rank(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    let refused = ranks[1].broadcast(&mut [0_u32], 9).await;
    assert_fails(refused, ErrorKind::InvalidInput, "no rank 9");
    // The others' first call must not be paired with this rank's second.
    let call = async |group: &Group| group.broadcast(&mut [7_u32], 0).await;
    for outcome in join_all(ranks.iter().map(call)).await {
        assert_fails(
            outcome,
            ErrorKind::InvalidInput,
            "rank 1 called broadcast from rank 9",
        );
    }
    Ok(())
}

async fn lengths_that_do_not_fit_are_refused(row: Row) -> Outcome {
    on_each(&row.group(2).await?, async |group| {
        let (data, invalid) = ([0_u8; 3], ErrorKind::InvalidInput);
        assert_fails(
            group.all_to_all(&data).await,
            invalid,
            "3 elements cannot be shared",
        );
        assert_fails(
            group.all_gather_into(&data, &mut [0; 5]).await,
            invalid,
            "the result has 6 bytes",
        );
        assert_fails(
            group.all_to_all_uneven(&[data]).await,
            invalid,
            "1 shares for 2 ranks",
        );
        let overflowing = group.reduce_scatter_uneven(&data, &[usize::MAX, 4], Reduction::Sum);
        assert_fails(overflowing.await, invalid, "add up to the 3");
        exercise(&group, 1).await
    })
    .await
    .map(drop)
}

async fn groups_work_without_tokio(row: Row) -> Outcome {
    let address = super::rendezvous_point();
    let run = move |rank| {
        futures::executor::block_on(async {
            let builder = Group::builder().domain(&row.domain()?);
            let group = builder.join_at(rank, 2, address).await?;
            exercise(&group, LARGE).await?;
            Ok(group.leave().await?)
        })
    };
    let threads = [0, 1].map(|rank| std::thread::spawn(move || run(rank)));
    threads
        .into_iter()
        .try_for_each(|thread| thread.join().unwrap())
}
