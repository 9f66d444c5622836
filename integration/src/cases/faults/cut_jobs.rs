//! The futures of groups, halos, rings and epochs are dropped or forgotten after each number of polls.

use std::cell::Cell;

use anyhow::{Context, ensure};
use fabric_async::job::{
    Close, Group, Halo, Landing, Origin, Protocol, Ready, Reduction, Ring, Window,
};

use super::cut::{Cut, every_cut, every_drop};
use super::native;
use crate::cases::pattern;
use crate::harness::{Outcome, Row, cases, grouped};

cases! {
    |row| native(row) && grouped(row) => [ranks_stay_in_step],
}

const LEN: usize = 12_000;

async fn ranks_stay_in_step(row: Row) -> Outcome {
    let ranks: [Group; 2] = row.group(2).await?.try_into().expect("there are two");
    let ids = Cell::new(0);
    let fresh = || ids.replace(ids.get() + 1);
    collectives(&ranks).await?;
    mail(&ranks, fresh).await?;
    halos(&ranks, fresh).await?;
    rings(&ranks, fresh).await?;
    epochs(&ranks, fresh).await?;
    openings(&ranks, fresh).await?;
    let [a, b] = &ranks;
    let other = tokio::sync::OnceCell::new();
    every_cut("leave", async |cut| {
        let leave = async { Ok(other.get_or_try_init(|| b.leave()).await.map(drop)?) };
        cut.retry(async || Ok(a.leave().await?), leave).await
    })
    .await?;
    // Forgotten futures hold their domains.
    tokio::join!(a.domain().shutdown(), b.domain().shutdown());
    Ok(())
}

async fn collective(group: &Group, name: &str, cut: Option<&Cut>) -> Outcome {
    async fn run<T>(call: impl Future<Output = T>, cut: Option<&Cut>) -> Option<T> {
        match cut {
            Some(cut) => cut.run(call).await,
            None => Some(call.await),
        }
    }
    let mut data = vec![group.rank() as u8 + 1; LEN];
    let (outcome, wanted) = match name {
        "barrier" => (run(group.barrier(), cut).await, data.clone()),
        "broadcast" => (run(group.broadcast(&mut data, 1), cut).await, vec![2; LEN]),
        "all_reduce" => (
            run(group.all_reduce(&mut data, Reduction::Sum), cut).await,
            vec![3; LEN],
        ),
        _ => {
            let all = run(group.all_gather(&data), cut).await;
            (
                all.map(|all| all.map(|all| data = all)),
                [[1; LEN], [2; LEN]].concat(),
            )
        }
    };
    ensure!(outcome.transpose()?.is_none() || data == wanted);
    Ok(())
}

async fn collectives([a, b]: &[Group; 2]) -> Outcome {
    for name in ["barrier", "broadcast", "all_gather", "all_reduce"] {
        every_cut(name, async |cut| {
            tokio::try_join!(collective(a, name, Some(cut)), collective(b, name, None)).map(drop)
        })
        .await?;
    }
    Ok(())
}

async fn mail([a, b]: &[Group; 2], fresh: impl Fn() -> u64) -> Outcome {
    // The second goes by rendezvous.
    for len in [LEN, 4 * LEN] {
        every_drop("a rank's recv", async |cut| {
            let (bytes, mut room) = (pattern(fresh() as usize, len), vec![0; len]);
            let recv = async || Ok(b.recv(0, 0, &mut room).await?);
            cut.retry(recv, async { Ok(a.send(1, 0, &bytes).await?) })
                .await?;
            ensure!(room == bytes);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn halos([a, b]: &[Group; 2], fresh: impl Fn() -> u64) -> Outcome {
    let id = fresh();
    let sender = Halo::<u8>::builder(a, id, LEN).send_to(1);
    let receiver = Halo::<u8>::builder(b, id, LEN).recv_from(0);
    let (mut sender, mut receiver) = tokio::try_join!(sender.open(), receiver.open())?;
    let send = async |sender: &mut Halo<u8>, seed: u64| {
        sender
            .send_buffer()?
            .copy_from_slice(&pattern(seed as usize, LEN));
        sender.start_send().await?;
        Ok(sender.wait_send().await?)
    };
    let expect = async |receiver: &mut Halo<u8>, seed: u64| {
        ensure!(receiver.wait_recv().await? == Some(&pattern(seed as usize, LEN)[..]));
        Ok(())
    };
    every_cut("wait_recv", async |cut| {
        let seed = fresh();
        let wait = async || expect(&mut receiver, seed).await;
        cut.retry(wait, send(&mut sender, seed)).await
    })
    .await?;
    every_cut("start_send and wait_send", async |cut| {
        // The receiver holds one buffer and this fills the other, so the next send waits for credit.
        let (first, second) = (fresh(), fresh());
        send(&mut sender, first).await?;
        sender
            .send_buffer()?
            .copy_from_slice(&pattern(second as usize, LEN));
        let start = async || Ok(sender.start_send().await?);
        cut.retry(start, expect(&mut receiver, first)).await?;
        let wait = async || Ok(sender.wait_send().await?);
        cut.again().retry(wait, expect(&mut receiver, second)).await
    })
    .await
}

async fn rings([a, b]: &[Group; 2], fresh: impl Fn() -> u64) -> Outcome {
    let open = async || {
        let id = fresh();
        let [a, b] = [a, b].map(|group| Ring::builder(group, id).slots(2).slot_size(LEN));
        tokio::try_join!(a.send_to(1), b.recv_from(0))
    };
    let (mut sender, mut receiver) = open().await?;
    let message = || pattern(fresh() as usize, LEN);
    every_cut("a ring's recv", async |cut| {
        let bytes = message();
        let recv = async || Ok(receiver.recv().await?.context("it ended")?.to_vec());
        ensure!(
            cut.retry(recv, async { Ok(sender.send(&bytes).await?) })
                .await?
                == bytes
        );
        Ok(())
    })
    .await?;
    every_cut("a ring's send", async |cut| {
        let (first, second) = (message(), message());
        sender.send(&first).await?;
        let make_room = async {
            ensure!(receiver.recv().await? == Some(&first[..]));
            Ok(())
        };
        cut.retry(async || Ok(sender.send(&second).await?), make_room)
            .await?;
        ensure!(receiver.recv().await? == Some(&second[..]));
        Ok(())
    })
    .await?;
    every_drop("a ring's close", async |cut| {
        let ((mut sender, mut receiver), bytes) = (open().await?, message());
        sender.send(&bytes).await?;
        cut.run(sender.close()).await.transpose()?;
        ensure!(receiver.recv().await? == Some(&bytes[..]));
        ensure!(receiver.recv().await?.is_none());
        Ok(())
    })
    .await
}

async fn epochs([a, b]: &[Group; 2], fresh: impl Fn() -> u64) -> Outcome {
    for (ready, close, landing) in [
        (Ready::Am, Close::Am, Landing::Delivery),
        (Ready::Tag, Close::Tag, Landing::CqData),
    ] {
        let (id, protocol) = (fresh(), Protocol::new(ready, close, landing)?);
        let origin = Origin::<u8>::builder(a, id, 1);
        let window = Window::<u8>::builder(b, id, LEN)
            .origins([0])
            .protocol(protocol);
        // The first to need the endpoint for plain messages is forgotten while it opens that.
        let unmet = Window::<u8>::builder(b, fresh(), LEN)
            .origins([0])
            .protocol(protocol);
        let mut forgotten = Box::pin(unmet.open());
        ensure!(futures::poll!(&mut forgotten).is_pending());
        crate::harness::forget(forgotten);
        let (mut origin, window) = tokio::try_join!(origin.open(), window.open())?;
        let mut window = Some(window);
        every_cut("an epoch", async |cut| {
            let (bytes, mut exposure) = (pattern(fresh() as usize, LEN), None);
            let post = async {
                exposure = window.take().map(Window::post);
                Ok(())
            };
            cut.retry(async || Ok(origin.start().await.map(drop)?), post)
                .await?;
            let mut exposure = exposure.context("it was posted")?;
            origin.start().await?.put_slice(&bytes, 0)?;
            let complete = async {
                let complete = async || Ok(origin.start().await?.complete().await?);
                cut.again().retry(complete, async { Ok(()) }).await
            };
            cut.again()
                .retry(async || Ok(exposure.landed().await?), complete)
                .await?;
            ensure!(**window.insert(exposure.wait().await?) == bytes);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// An end that was met before its neighbour gave up fails, and the group goes on.
async fn openings([a, b]: &[Group; 2], fresh: impl Fn() -> u64) -> Outcome {
    for cuts_the_caller in [true, false] {
        every_cut("open", async |cut| {
            let id = fresh();
            let mut ends = [
                Halo::<u8>::builder(a, id, 1).send_to(1),
                Halo::<u8>::builder(b, id, 1).recv_from(0),
            ];
            ends.rotate_left(usize::from(!cuts_the_caller));
            let [own, other] = ends;
            let other = tokio::spawn(async move { other.open().await });
            cut.run(own.open()).await.transpose()?;
            other.abort();
            tokio::try_join!(a.barrier(), b.barrier())?;
            Ok(())
        })
        .await?;
    }
    Ok(())
}
