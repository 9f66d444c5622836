//! Messages of the library's own wait unread at a rank, and must hold up nothing behind them.

use anyhow::{Context, ensure};
use fabric_async::job::{Close, Group, Halo, Landing, Origin, Protocol, Ready, Reduction, Window};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use super::{PATIENT, software};
use crate::harness::{Outcome, Row, cases, grouped};

cases! {
    // The other providers keep any number of messages.
    |row| software(row) && grouped(row) && ["tcp", "local", "shm"].contains(&row.provider) => [
        unanswered_openings_and_unread_signals_block_nothing,
        a_collective_that_a_rank_has_yet_to_enter_holds_up_no_other,
    ],
}

/// More than tcp keeps of tagged messages by itself.
const OPENINGS: u64 = 80;
/// More than an endpoint's pool and backlog hold together.
const WINDOWS: u64 = 300;

async fn unanswered_openings_and_unread_signals_block_nothing(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let opened = timeout(PATIENT, openings(&ranks[0], &ranks[1])).await;
    opened.context("the openings hang")??;
    let signalled = timeout(PATIENT, signals(&ranks[0], &ranks[1])).await;
    signalled.context("the epochs hang")?
}

/// One rank opens all at once. The other begins later, and with the last, before it has sent anything.
async fn openings(a: &Group, b: &Group) -> Outcome {
    let call = async |id| Halo::<u8>::builder(a, id, 1).send_to(1).open().await;
    let answering = async {
        let mut halos = Vec::new();
        for id in (0..OPENINGS).rev() {
            halos.push(Halo::<u8>::builder(b, id, 1).recv_from(0).open().await?);
        }
        Ok(halos)
    };
    tokio::try_join!(try_join_all((0..OPENINGS).map(call)), answering)?;
    Ok(())
}

/// Every window is posted before any origin looks, and a put's acknowledgement comes behind them all.
async fn signals(a: &Group, b: &Group) -> Outcome {
    let protocol = Protocol::new(Ready::Am, Close::Am, Landing::Delivery)?;
    let open = async |id| {
        let origin = Origin::<u64>::builder(a, id, 1);
        let window = Window::<u64>::builder(b, id, 1)
            .origins([0])
            .protocol(protocol);
        tokio::try_join!(origin.open(), window.open())
    };
    let opened = stream::iter(0..WINDOWS).map(open).buffered(32);
    let (mut origins, windows): (Vec<_>, Vec<_>) = opened.try_collect().await?;
    let exposures = Vec::from_iter(windows.into_iter().map(Window::post));
    let put = async |(id, origin): (u64, &mut Origin<u64>)| {
        let mut epoch = origin.start().await?;
        epoch.put_slice(&[id], 0)?;
        epoch.complete().await
    };
    // The first goes alone, since an origin that waits for its signal reads those of the others.
    let mut puts = (0..).zip(&mut origins).map(put);
    puts.next().context("there are many")?.await?;
    try_join_all(puts).await?;
    for (id, exposure) in (0..).zip(exposures) {
        ensure!(*exposure.wait().await? == [id]);
    }
    Ok(())
}

/// One rank runs two at once, and the other one after the other. The second's size is about where the
/// data stops going along with the first exchange.
async fn a_collective_that_a_rank_has_yet_to_enter_holds_up_no_other(row: Row) -> Outcome {
    let ranks = row.group(2).await?;
    let sum = async |rank: usize, len| {
        let mut data = vec![1_u8; len];
        ranks[rank].all_reduce(&mut data, Reduction::Sum).await?;
        ensure!(data == vec![2; len]);
        Ok(())
    };
    for len in [4000, 4096, 8192, 8193] {
        let together = async { tokio::try_join!(biased; sum(0, 300_000), sum(0, len)) };
        let in_turn = async { sum(1, 300_000).await.and(sum(1, len).await) };
        let both = timeout(PATIENT, async { tokio::try_join!(together, in_turn) }).await;
        both.with_context(|| format!("{len} bytes hang"))??;
    }
    Ok(())
}
