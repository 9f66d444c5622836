//! Transfers, receives and waits are dropped or forgotten after each number of polls.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use anyhow::{Context, ensure};
use fabric_async::{
    Access, Cancelled, Capabilities, CompletionLevel, CounterEvents, ErrorKind, Filter,
    ReceiveBuffers, Transfer,
};
use futures::StreamExt;

use super::cut::{Cut, every_cut};
use super::{native, tags_of};
use crate::cases::messages::counters::has_counters;
use crate::cases::pattern;
use crate::harness::{End, Link, Outcome, Row, cases, reliable, rma};

cases! {
    native => [abandoned_pooled_receives_lose_nothing, abandoned_posted_receives_lose_nothing],
    |row| native(row) && reliable(row) => [sends_go_whole_or_not_at_all],
    |row| native(row) && rma(row) => [remote_memory_changes_whole_or_not_at_all, waits_lose_nothing],
}

/// Injected, and too large for that.
fn lens(row: Row) -> [usize; 2] {
    [8, if reliable(&row) { 40_000 } else { 1000 }]
}

/// Gives bytes that differ each time.
fn source() -> impl Fn(usize) -> Vec<u8> {
    let seed = Cell::new(0);
    move |len| pattern(seed.replace(seed.get() + 1), len)
}

/// Forgotten futures hold their domains.
async fn finish(ends: [End; 2]) -> Outcome {
    for end in ends {
        end.domain().shutdown().await;
    }
    Ok(())
}

async fn posted_pair(row: Row) -> anyhow::Result<(End, End)> {
    let adjust = |link: &mut Link| link.receives = ReceiveBuffers::caller_posted();
    Ok(row.pair_with(adjust).await?)
}

async fn take(end: &End, tag: Option<u64>) -> anyhow::Result<Vec<u8>> {
    let filter = tag.map_or(Filter::untagged(), Filter::tag);
    let received = end.recv_matching(Vec::with_capacity(40_000), filter);
    Ok(received.await?.context("the stream ended")?.into_buffer())
}

fn tagged<B: Send>(send: Transfer<B>, tag: Option<u64>) -> Transfer<B> {
    tag.into_iter().fold(send, Transfer::tag)
}

async fn give(end: &End, tag: Option<u64>, bytes: &[u8]) -> Outcome {
    tagged(end.peer.send(bytes.to_vec()), tag).await?;
    Ok(())
}

async fn sends_go_whole_or_not_at_all(row: Row) -> Outcome {
    let ((a, b), fresh) = (posted_pair(row).await?, source());
    let check = async |cut: &Cut, tag, bytes: &[u8], send| {
        let sending = async {
            let sent: Option<fabric_async::Result<()>> = cut.run(send).await;
            give(&a, tag, b"end").await?;
            Ok(sent.transpose()?.is_some())
        };
        let receiving = async {
            let first = take(&b, tag).await?;
            ensure!(first == b"end" || first == bytes && take(&b, tag).await? == b"end");
            Ok(first == bytes)
        };
        let (has_ended, has_come) = tokio::try_join!(sending, receiving)?;
        // Only dropping withdraws a send that has begun.
        let is_due = has_ended || cut.is_forgotten && cut.polls > 0;
        ensure!(if has_come { cut.polls > 0 } else { !is_due });
        Ok(())
    };
    for len in lens(row) {
        for tag in tags_of(row) {
            every_cut("send", async |cut| {
                let bytes = fresh(len);
                let send = tagged(a.peer.send(bytes.clone()), tag);
                check(
                    cut,
                    tag,
                    &bytes,
                    plain(send.completion(CompletionLevel::Delivered)),
                )
                .await
            })
            .await?;
        }
        every_cut("send_vectored", async |cut| {
            let bytes = fresh(len);
            let parts = bytes.chunks(len / 4).map(<[u8]>::to_vec).collect();
            check(cut, None, &bytes, plain(a.peer.send_vectored(parts))).await
        })
        .await?;
        every_cut("send_slice", async |cut| {
            let (bytes, peer) = (fresh(len), a.peer.clone());
            let copy = bytes.clone();
            let send = Box::pin(async move { peer.send_slice(&copy).await });
            check(cut, None, &bytes, send).await
        })
        .await?;
    }
    finish([a, b]).await
}

fn plain<B: Send + Unpin>(
    transfer: Transfer<B>,
) -> futures::future::BoxFuture<'static, fabric_async::Result<()>> {
    Box::pin(async { Ok(transfer.await.map(drop)?) })
}

async fn abandoned_pooled_receives_lose_nothing(row: Row) -> Outcome {
    let ((a, b), fresh) = (row.pair().await?, source());
    for len in lens(row) {
        every_cut("recv", async |cut| {
            let bytes = fresh(len);
            let got = cut.retry(async || b.message().await, give(&a, None, &bytes));
            ensure!(*got.await? == bytes);
            Ok(())
        })
        .await?;
        every_cut("messages", async |cut| {
            let bytes = fresh(len);
            let next = async || Ok(b.messages().next().await.context("it ended")??);
            ensure!(*cut.retry(next, give(&a, None, &bytes)).await? == bytes);
            Ok(())
        })
        .await?;
    }
    finish([a, b]).await
}

async fn abandoned_posted_receives_lose_nothing(row: Row) -> Outcome {
    let ((a, b), fresh) = (posted_pair(row).await?, source());
    for (tag, len) in tags_of(row).flat_map(|tag| lens(row).map(|len| (tag, len))) {
        let filter = tag.map_or(Filter::untagged(), Filter::tag);
        every_cut("a receive", async |cut| {
            // A forgotten receive is still posted, and so takes the first message.
            let (first, second, calls) = (fresh(len), fresh(len), Cell::new(0));
            let call = async || {
                calls.set(calls.get() + 1);
                take(&b, tag).await
            };
            let second_send = Cell::new(None);
            let both = async {
                give(&a, tag, &first).await?;
                second_send.set(Some(tagged(a.peer.send(second.clone()), tag).start()));
                Ok(())
            };
            let got = cut.retry(call, both).await?;
            if cut.is_forgotten && calls.get() == 2 {
                ensure!(got == second);
            } else {
                ensure!(got == first && take(&b, tag).await? == second);
            }
            second_send.take().context("it was started")?.await?;
            Ok(())
        })
        .await?;
        every_cut("cancel", async |cut| {
            let bytes = fresh(len);
            let receive = b.recv_matching(Vec::with_capacity(len), filter);
            let cancelled = cut.run(receive.cancel()).await;
            // Forgotten before it has begun, it leaves its receive posted.
            let is_still_posted = cut.is_forgotten && cut.polls == 0;
            match cancelled {
                None | Some(Ok(Cancelled::Unused(_))) => {}
                Some(Err(error)) if error.kind() == ErrorKind::Unsupported => {}
                other => anyhow::bail!("nothing was sent, yet it gave {other:?}"),
            }
            if is_still_posted {
                give(&a, tag, &fresh(len)).await?;
            }
            ensure!(tokio::try_join!(take(&b, tag), give(&a, tag, &bytes))?.0 == bytes);
            Ok(())
        })
        .await?;
        every_cut("peek", async |cut| {
            let bytes = fresh(len);
            let send = tagged(a.peer.send(bytes.clone()), tag).start();
            cut.run(b.peek(filter)).await;
            ensure!(take(&b, tag).await? == bytes);
            Ok(send.await.map(drop)?)
        })
        .await?;
    }
    finish([a, b]).await
}

async fn remote_memory_changes_whole_or_not_at_all(row: Row) -> Outcome {
    let ((a, b), fresh) = (row.pair().await?, source());
    let (peer, mut written) = (&a.peer, Vec::new());
    for len in lens(row) {
        for form in ["write", "write_vectored", "batch"] {
            every_cut(form, async |cut| {
                let (bytes, region) = (fresh(len), b.register(len, Access::WRITE).await?);
                let (to, half) = (region.remote(), len / 2);
                let [front, back] = [&bytes[..half], &bytes[half..]].map(<[u8]>::to_vec);
                let write = match form {
                    "write" => plain(peer.write(bytes.clone(), to)),
                    "write_vectored" => plain(peer.write_vectored(vec![front, back], to)),
                    _ => plain(
                        (peer.batch().write(back, to.slice(half..)?).write(front, to)).build(),
                    ),
                };
                let has_ended = cut.run(write).await.transpose()?.is_some();
                let is_due = has_ended || cut.is_forgotten && cut.polls > 0;
                written.push((region, bytes, is_due));
                Ok(())
            })
            .await?;
        }
        let (bytes, region) = (fresh(len), b.register(len, Access::READ).await?);
        region.copy_from(0, &bytes)?;
        every_cut("read", async |cut| {
            let read = async || {
                let buffer = a.domain().buffer(len).await?;
                Ok(peer.read(buffer, region.remote()).await?)
            };
            ensure!(*cut.retry(read, async { Ok(()) }).await? == *bytes);
            Ok(())
        })
        .await?;
        written.push((region, bytes, true));
    }

    let total = b.register(8, Access::READ_WRITE).await?;
    let (mut least, mut most) = (0, 0);
    if row.has(Capabilities::ATOMIC) {
        let word = peer.atomic::<u64>(total.remote());
        every_cut("fetch_add", async |cut| {
            let has_ended = cut.run(word.fetch_add(1)).await.transpose()?.is_some();
            least += u64::from(has_ended || cut.is_forgotten && cut.polls > 0);
            most += u64::from(cut.polls > 0);
            Ok(())
        })
        .await?;
    }

    // It waits for whatever was left to go on.
    a.shutdown().await?;
    for (region, bytes, is_due) in written {
        let found = region.to_vec();
        ensure!(found == bytes || !is_due && found == vec![0; bytes.len()]);
    }
    let total = total.atomic_u64(0)?.load(Ordering::Relaxed);
    ensure!(
        (least..=most).contains(&total),
        "{total} of {least}..={most}"
    );
    finish([a, b]).await
}

async fn waits_lose_nothing(row: Row) -> Outcome {
    let (near, mut far) = (Link::on(row.domain()?), Link::on(row.domain()?));
    let counter = has_counters(&row)
        .then(|| far.domain.counter())
        .transpose()?;
    far.counters.extend(
        counter
            .clone()
            .map(|counter| (CounterEvents::RECV, counter)),
    );
    let (a, b) = row.join(&near, &far).await?;
    let region = b.register(8, Access::READ_WRITE).await?;
    let write = async |value: u64, immediate: Option<u64>| {
        let write = a.peer.write(value.to_ne_bytes().to_vec(), region.remote());
        immediate
            .into_iter()
            .fold(write, Transfer::immediate)
            .await?;
        Ok(())
    };
    let (arrivals, reserved) = (b.domain().arrivals(), b.domain().assign_immediate());
    let mut number = 0;

    every_cut("an arrival", async |cut| {
        number += 1;
        let wait = async || Ok(arrivals.recv().await?);
        ensure!(cut.retry(wait, write(0, Some(number))).await? == number);
        Ok(())
    })
    .await?;
    every_cut("a reserved arrival", async |cut| {
        let wait = async || Ok(reserved.wait(1).await?);
        cut.retry(wait, write(0, Some(reserved.value()))).await?;
        ensure!(reserved.pending() == 0);
        Ok(())
    })
    .await?;
    every_cut("a word", async |cut| {
        number += 1;
        let wait = async || Ok(region.wait_u64(0, number).await?);
        ensure!(cut.retry(wait, write(number, None)).await? >= number);
        Ok(())
    })
    .await?;
    let (Some(counter), mut count) = (counter, 0) else {
        return finish([a, b]).await;
    };
    every_cut("a counter", async |cut| {
        count += 1;
        let wait = async || Ok(counter.wait(count).await?);
        ensure!(cut.retry(wait, give(&a, None, b"count")).await? == count);
        b.message().await.map(drop)
    })
    .await?;
    finish([a, b]).await
}
