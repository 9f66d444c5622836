//! What opens, registers and closes is dropped or forgotten after each number of polls.

use anyhow::ensure;
use fabric_async::{Access, Connection, ErrorKind};
use tokio::sync::{mpsc, oneshot};

use super::cut::every_cut;
use super::{native, software};
use crate::cases::pattern;
use crate::harness::{End, Link, Outcome, Row, cases, connected, reliable, rma, tcp};

cases! {
    |row| software(row) && connected(row) => [connects_and_accepts_leave_the_listener_working],
    |row| software(row) && reliable(row) => [a_shutdown_that_has_begun_delivers],
    |row| native(row) && rma(row) => [buffers_and_regions_can_be_had_again],
    tcp => [tasks_and_domains_end_all_the_same],
}

async fn connects_and_accepts_leave_the_listener_working(row: Row) -> Outcome {
    let (near, far) = (Link::on(row.domain()?), Link::on(row.domain()?));
    let bind = async || Ok(far.listen(row).await?);
    every_cut("bind", async |cut| {
        cut.retry(bind, async { Ok(()) }).await.map(drop)
    })
    .await?;

    let listener = bind().await?;
    let address = listener.local_addr();
    every_cut("accept", async |cut| {
        let greet = async { Ok(near.connect(address).await?.send_slice(b"hello").await?) };
        let accept = async || Ok(listener.accept().await?.0);
        let server = cut.retry(accept, greet).await?;
        ensure!(server.recv().await?.is_some_and(|got| got == "hello"));
        Ok(())
    })
    .await?;

    let (keep, _kept) = mpsc::unbounded_channel::<Connection>();
    tokio::spawn(async move {
        while let Ok((server, _)) = listener.accept().await {
            // Its client may have been abandoned, and on verbs it may still be connecting.
            tokio::spawn(server.send("welcome"));
            _ = keep.send(server);
        }
    });
    every_cut("connect", async |cut| {
        let connect = async || Ok(near.connect(address).await?);
        let client = cut.retry(connect, async { Ok(()) }).await?;
        ensure!(client.recv().await?.is_some_and(|got| got == "welcome"));
        Ok(())
    })
    .await?;
    tokio::join!(near.domain.shutdown(), far.domain.shutdown());
    Ok(())
}

/// Opening an endpoint is cut as well, since each shutdown needs one and rxm's are costly.
async fn a_shutdown_that_has_begun_delivers(row: Row) -> Outcome {
    let (near, far) = (Link::on(row.domain()?), Link::on(row.domain()?));
    let receiver = match connected(&row) {
        true => None,
        false => Some(far.endpoint().await?),
    };
    every_cut("shutdown", async |cut| {
        let (a, b) = match &receiver {
            None => row.join(&near, &far).await?,
            Some(receiver) => {
                let open = async || Ok(near.endpoint().await?);
                let sender = cut.again().retry(open, async { Ok(()) }).await?;
                let to_receiver = End::of_endpoint(&sender, receiver.address())?;
                (to_receiver, End::of_endpoint(receiver, sender.address())?)
            }
        };
        let bytes = pattern(cut.polls, 10_000);
        let send = a.peer.send(bytes.clone()).start();
        cut.run(a.shutdown()).await.transpose()?;
        ensure!(*b.message().await? == bytes);
        if cut.polls > 0 {
            let late = a.peer.send("late").await;
            ensure!(late.is_err_and(|error| error.kind() == ErrorKind::Closed));
        }
        send.await?;
        Ok(a.shutdown().await?)
    })
    .await?;
    tokio::join!(near.domain.shutdown(), far.domain.shutdown());
    Ok(())
}

async fn buffers_and_regions_can_be_had_again(row: Row) -> Outcome {
    /// Where memory is pinned, this much is registered on another thread.
    const LEN: usize = 512 << 10;
    every_cut("buffer", async |cut| {
        let domain = row.domain_builder().pool_limit(2 * LEN).build()?;
        let all = [domain.buffer(LEN).await?, domain.buffer(LEN).await?];
        let take = async || Ok(domain.buffer(LEN).await?);
        let give_back = async {
            drop(all);
            Ok(())
        };
        let _first = cut.retry(take, give_back).await?;
        // A forgotten wait keeps its share, as a forgotten buffer does.
        if !cut.is_forgotten {
            take().await?;
        }
        domain.shutdown().await;
        Ok(())
    })
    .await?;

    let (a, b) = row.pair().await?;
    every_cut("register", async |cut| {
        let register = async || Ok(b.register(LEN, Access::WRITE).await?);
        let region = cut.retry(register, async { Ok(()) }).await?;
        a.peer.write("landed", region.remote()).await?;
        ensure!(region.slice(..6)?.to_vec() == b"landed");
        Ok(())
    })
    .await?;
    b.domain().shutdown().await;
    Ok(())
}

async fn tasks_and_domains_end_all_the_same(row: Row) -> Outcome {
    let domain = row.domain()?;
    every_cut("a task", async |cut| {
        let (answer, answered) = oneshot::channel();
        let task = domain.spawn(async {
            tokio::task::yield_now().await;
            answer.send(7)
        });
        cut.run(task).await.transpose()?;
        ensure!(answered.await? == 7);
        Ok(())
    })
    .await?;
    domain.shutdown().await;

    every_cut("a domain's shutdown", async |cut| {
        let (a, b) = row.pair().await?;
        a.peer.send("last words").await?;
        cut.run(a.domain().shutdown()).await;
        ensure!(*b.message().await? == *b"last words");
        ensure!(cut.polls == 0 || b.recv().await?.is_none());
        a.domain().shutdown().await;
        Ok(())
    })
    .await
}
