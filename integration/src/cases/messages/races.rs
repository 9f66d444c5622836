//! Receives that lose a `select!` lose no message.

use std::sync::Arc;

use fabric_async::ReceiveBuffers;
use tokio::sync::Semaphore;
use tokio::task::yield_now;

use super::{
    KIB, assert_same, at_most, filled, filter_for, numbered, pair_into, post, send_as, tagged,
};
use crate::harness::{End, Outcome, Row, cases, every_row, is_full_size, reliable, tcp};

cases! {
    every_row => [sized_pooled_receives_lose_nothing, sized_posted_receives_lose_nothing],
    tagged => [sized_tagged_receives_lose_nothing],
}

async fn sized_pooled_receives_lose_nothing(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    race(row, a, None, async || Ok(b.message().await?.into())).await
}

async fn sized_posted_receives_lose_nothing(row: Row) -> Outcome {
    race_posted(row, None).await
}

async fn sized_tagged_receives_lose_nothing(row: Row) -> Outcome {
    race_posted(row, Some(7)).await
}

async fn race_posted(row: Row, tag: Option<u64>) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    let receive = async || {
        Ok(filled(post(&b, 40 * KIB, filter_for(tag)))
            .await?
            .into_buffer())
    };
    race(row, a, tag, receive).await
}

async fn race(
    row: Row,
    sender: End,
    tag: Option<u64>,
    receive: impl AsyncFn() -> anyhow::Result<Vec<u8>>,
) -> Outcome {
    // Each takes a quarter of a minute at full size, so one row has it for each kind of receive.
    let is_main_row = tag.map_or(tcp(&row), |_| row.provider == "tcp;ofi_rxm");
    let races = match is_full_size() && is_main_row {
        true => 100_000,
        false => row.repeats(2500),
    };
    let message = move |number| {
        numbered(
            number,
            if number % 16 == 5 {
                at_most(row, 40 * KIB)
            } else {
                8
            },
        )
    };
    // Only a lost race lets more be sent, so races are lost however fast either side is.
    let burst = if reliable(&row) { 3 } else { 1 };
    let allowed = Arc::new(Semaphore::new(0));
    let allowance = Arc::clone(&allowed);
    let peer = sender.clone();
    let sending = tokio::spawn(async move {
        for number in 0.. {
            let Ok(permit) = allowance.acquire().await else {
                break;
            };
            permit.forget();
            send_as(&peer, tag, message(number)).await?;
        }
        Outcome::Ok(())
    });

    let (mut next, mut granted, mut lost, mut streak) = (0, 0, 0, 0);
    while lost < races || next < granted {
        let rival = async {
            // A rival that never gave up would starve the sender where cores are few.
            if streak > 8 && next < granted {
                std::future::pending::<()>().await;
            }
            for _ in 0..lost % 3 {
                yield_now().await;
            }
        };
        tokio::select! {
            biased;
            bytes = receive() => {
                assert_same(&bytes?, &message(next));
                (next, streak) = (next + 1, 0);
            }
            () = rival => {
                (lost, streak) = (lost + 1, streak + 1);
                if granted < next + burst && lost < races {
                    granted += 1;
                    allowed.add_permits(1);
                }
            }
        }
    }
    assert!(next > 0);
    allowed.close();
    sending.await?
}
