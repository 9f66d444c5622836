//! Many messages at once: their order, and the window that bounds them.

use fabric_async::{ErrorKind, Filter, ReceiveBuffers};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::{KIB, assert_same, filled, number_of, numbered, pair_into, ping, post};
use crate::cases::connections::support::block_thread_of;
use crate::harness::{End, Link, Outcome, Row, cases, reliable};

cases! {
    reliable => [
        large_and_small_sends_in_flight_keep_their_order,
        tasks_share_a_link_in_both_directions,
        a_full_window_refuses_try_send_until_ready,
    ],
    // Hardware fetches a message without its sender's help.
    |row| row.provider == "tcp;ofi_rxm" => [a_slow_message_is_passed_only_by_those_of_other_senders],
}

async fn a_slow_message_is_passed_only_by_those_of_other_senders(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let other = Link::on(row.domain()?).endpoint().await?;
    let c = End::of_endpoint(&other, b.endpoint().address())?;
    ping(&a, &b).await?;

    // The large one cannot be fetched while the sender's thread stands still.
    let ((gate, gated), peer) = (std::sync::mpsc::channel::<()>(), a.peer.clone());
    let sending = a.domain().spawn(async move {
        let sends =
            [(0, 60 * KIB), (1, 8)].map(|(number, len)| peer.send(numbered(number, len)).start());
        let _notice = peer.send("").tag(1).start();
        let _ = gated.recv();
        futures::future::try_join_all(sends).await
    });
    filled(post(&b, 8, Filter::tag(1))).await?;
    // More than the pool is deep.
    for _ in 0..40 {
        ping(&c, &b).await?;
    }
    drop(gate);
    for sent in sending.await?? {
        assert_same(&b.message().await?, &sent);
    }
    ping(&a, &b).await
}

async fn large_and_small_sends_in_flight_keep_their_order(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::pooled(512 * KIB, 8)).await?;
    let message = |number: usize| {
        let len = match number % 50 {
            0 => 300 * KIB,
            7 | 8 => 20 * KIB,
            other => 4 + other * other % 7 * 90,
        };
        numbered(number, len)
    };
    let count = row.repeats(2000);
    let sends = stream::iter(0..count).map(|number| a.peer.send(message(number)));
    let sending = async { Ok(sends.buffered(64).try_for_each(async |_| Ok(())).await?) };
    let receiving = async {
        for number in 0..count {
            assert_same(&b.message().await?, &message(number));
        }
        Outcome::Ok(())
    };
    tokio::try_join!(sending, receiving)?;

    // The order is that of starting, whichever is awaited first. One that never starts never goes.
    let (unstarted, late) = (a.peer.send(message(0)), a.peer.send(message(3)));
    let started = [1, 2].map(|number| a.peer.send(message(number)).start());
    drop(unstarted);
    late.await?;
    for send in started.into_iter().rev() {
        send.await?;
    }
    for number in 1..=3 {
        assert_same(&b.message().await?, &message(number));
    }
    Ok(())
}

async fn tasks_share_a_link_in_both_directions(row: Row) -> Outcome {
    const TASKS: usize = 3;
    async fn write(end: End, numbers: impl Iterator<Item = usize>) -> Outcome {
        for number in numbers {
            end.peer
                .send_slice(&numbered(number, 4 + number % 500))
                .await?;
        }
        Ok(())
    }
    async fn read(end: End, count: usize) -> anyhow::Result<Vec<usize>> {
        let mut numbers = Vec::new();
        for _ in 0..count {
            let message = end.message().await?;
            let number = number_of(&message);
            assert_same(&message, &numbered(number, 4 + number % 500));
            numbers.push(number);
        }
        Ok(numbers)
    }

    let (a, b) = row.pair().await?;
    let each = row.repeats(600);
    let (mut writers, mut readers) = (Vec::new(), Vec::new());
    for end in [&a, &b] {
        for task in 0..TASKS {
            writers.push(tokio::spawn(write(
                end.clone(),
                task * each..(task + 1) * each,
            )));
            readers.push(end.domain().spawn(read(end.clone(), each)));
        }
    }
    for writer in writers {
        writer.await??;
    }
    let mut all = Vec::new();
    for reader in readers {
        let numbers = reader.await??;
        for task in 0..TASKS {
            assert!(
                numbers
                    .iter()
                    .filter(|&number| number / each == task)
                    .is_sorted()
            );
        }
        all.extend(numbers);
    }
    all.sort_unstable();
    assert!(
        all.into_iter()
            .eq((0..TASKS * each).flat_map(|number| [number; 2]))
    );
    Ok(())
}

async fn a_full_window_refuses_try_send_until_ready(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    ping(&a, &b).await?;
    let message = |number| numbered(number, 5000);

    // A receiver at work can make the provider refuse for a moment, which is not the window.
    let receiver_is_still = block_thread_of(b.domain()).await?;
    // A task on the domain's thread that never yields lets nobody read a completion.
    let peer = a.peer.clone();
    let filling = a.domain().spawn(async move {
        let mut refusals =
            (0..=1000).filter_map(|at| Some((at, peer.try_send(message(at)).err()?)));
        let (accepted, refusal) = refusals.next().expect("the window has a bound");
        assert_eq!(refusal.kind(), ErrorKind::WouldBlock, "{refusal}");
        assert_eq!(refusal.into_buffer(), Some(message(accepted)));
        // This one is dropped while it waits for its turn, so it never goes.
        assert!(peer.send("withdrawn").now_or_never().is_none());
        accepted
    });
    let accepted = filling.await?;
    drop(receiver_is_still);
    assert!((1..=257).contains(&accepted), "{accepted}");

    let total = accepted + 300;
    let sending = async {
        for number in accepted..total {
            a.peer.ready().await?;
            a.peer.try_send(message(number))?;
        }
        Outcome::Ok(())
    };
    let receiving = async {
        for number in 0..total {
            assert_same(&b.message().await?, &message(number));
        }
        Ok(())
    };
    tokio::try_join!(sending, receiving).map(drop)
}
