//! The futures of streams and channels are dropped or forgotten after each number of polls.

use std::cell::Cell;

use anyhow::{Context, ensure};
use fabric_async::net::{Channel, FabricListener, FabricStream, FabricStreamBuilder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::cut::every_cut;
use super::native;
use crate::cases::pattern;
use crate::cases::streams::support::{
    KIB, client, connect_pair, each_carrier, pass, read_to_end, server,
};
use crate::harness::{Outcome, Row, cases, reliable};

cases! {
    |row| native(row) && reliable(row) => [reads_writes_and_messages_lose_nothing],
    |row| native(row) && each_carrier(row) => [handshakes_and_ends_lose_nothing],
}

const WINDOW: usize = 16 * KIB;

async fn narrow_service(row: Row) -> anyhow::Result<(FabricListener, FabricStreamBuilder)> {
    let listener = server(row)?.bind(row.any_port()).await?;
    Ok((listener, client(row)?.window(WINDOW)))
}

async fn reads_writes_and_messages_lose_nothing(row: Row) -> Outcome {
    let (listener, client) = narrow_service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let seed = Cell::new(0);
    let fresh = |len| pattern(seed.replace(seed.get() + 1), len);

    for peeks in [false, true] {
        every_cut("read", async |cut| {
            let (bytes, mut got) = (fresh(100), [0; 100]);
            let read = async || match peeks {
                true => Ok(b.peek(&mut got).await.map(|_| 0)?),
                false => Ok(b.read(&mut got).await?),
            };
            let count = cut
                .retry(read, async { Ok(a.write_all(&bytes).await?) })
                .await?;
            b.read_exact(&mut got[count..]).await?;
            ensure!(got == *bytes);
            Ok(())
        })
        .await?;
    }
    every_cut("write", async |cut| {
        let (bytes, mut got) = (fresh(WINDOW + 1), vec![0; WINDOW + 1]);
        // The rest waits for credit, unless some is still owed from the last round.
        let first = a.write(&bytes[..WINDOW]).await?;
        let (front, back) = got.split_at_mut(first);
        let write = async || Ok(a.write(&bytes[first..]).await?);
        let make_room = async { Ok(b.read_exact(front).await.map(drop)?) };
        let written = first + cut.retry(write, make_room).await?;
        tokio::try_join!(a.write_all(&bytes[written..]), b.read_exact(back))?;
        ensure!(got == bytes);
        Ok(())
    })
    .await?;

    let (mut a, mut b) = (Channel::new(a), Channel::new(b));
    // In one frame, beyond the window, and lent where there is RMA.
    let lent = a.link().peer().is_ok().then_some(300 * KIB);
    for len in [100, 2 * WINDOW].into_iter().chain(lent) {
        every_cut("a channel's recv", async |cut| {
            let bytes = fresh(len);
            let recv = async || b.recv().await?.context("it ended");
            ensure!(
                cut.retry(recv, async { Ok(a.send(bytes.clone()).await?) })
                    .await?
                    == bytes
            );
            Ok(())
        })
        .await?;
        every_cut("a channel's send", async |cut| {
            let bytes = fresh(len);
            let sending = async {
                let sent = cut.run(a.send(bytes.clone())).await.transpose()?;
                a.send("end").await?;
                Ok(sent.is_some())
            };
            let receiving = async {
                let mut next = async || b.recv().await?.context("it ended");
                let first = next().await?;
                ensure!(first == "end" || first == bytes && next().await? == "end");
                Ok(first == bytes)
            };
            let (has_ended, has_come) = tokio::try_join!(sending, receiving)?;
            ensure!(if has_come { cut.polls > 0 } else { !has_ended });
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn handshakes_and_ends_lose_nothing(row: Row) -> Outcome {
    let (listener, client) = narrow_service(row).await?;
    let address = listener.local_addr()?;
    every_cut("accept", async |cut| {
        let mut made = None;
        let connect = async {
            made = Some(client.connect(address).await?);
            Ok(())
        };
        let accept = async || Ok(listener.accept().await?.0);
        let mut b = cut.retry(accept, connect).await?;
        pass(&mut made.context("it connected")?, &mut b, 100).await
    })
    .await?;
    every_cut("shutdown", async |cut| {
        let (mut a, mut b) = connect_pair(&listener, &client).await?;
        a.write_all(b"last words").await?;
        cut.retry(async || Ok(a.shutdown().await?), async { Ok(()) })
            .await?;
        ensure!(read_to_end(&mut b).await? == b"last words");
        Ok(())
    })
    .await?;
    every_cut("a channel's close", async |cut| {
        let (a, b) = connect_pair(&listener, &client.clone().window(512 * KIB)).await?;
        let (mut a, mut b, bytes) = (Channel::new(a), Channel::new(b), pattern(1, 300 * KIB));
        a.send(bytes.clone()).await?;
        let receive = async {
            ensure!(b.recv().await?.is_some_and(|got| got == bytes) && b.recv().await?.is_none());
            Ok(())
        };
        cut.retry(async || Ok(a.close().await?), receive).await
    })
    .await?;
    every_cut("connect", async |cut| {
        let connect = async || Ok(client.connect(address).await?);
        let mut a = cut.retry(connect, async { Ok(()) }).await?;
        let mut b = accept_peer_of(&a, &listener).await?;
        pass(&mut a, &mut b, 100).await
    })
    .await
}

/// Passes over the clients that were abandoned.
async fn accept_peer_of(
    client: &FabricStream,
    listener: &FabricListener,
) -> anyhow::Result<FabricStream> {
    loop {
        let (server, _) = listener.accept().await?;
        if server.link().id() == client.link().id() {
            return Ok(server);
        }
    }
}
