//! A target in another process, which awaits nothing and can be stopped.

use std::pin::pin;

use fabric_async::CompletionLevel::Injected;
use fabric_async::{Access, AtomicOp, ErrorKind, RemoteRegion};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{BRIEF, PAGE, PATIENT, TABLE, Watch, assert_fails, assert_same, has_atomics, read_all};
use crate::cases::pattern;
use crate::harness::{Child, End, Link, Outcome, Row, cases, connected, rma, roles};

cases! {
    rma => [a_stopped_target_serves_reads_where_the_book_says],
    stalls => [
        abandoned_transfers_keep_their_memory_and_happen_whole,
        a_read_that_fails_never_writes_to_what_it_hands_back,
    ],
}

roles! { exposes_memory_and_idles }

const LEN: usize = 64 * PAGE;

fn stalls(row: &Row) -> bool {
    rma(row) && !row.says_yes(TABLE, "Serves while stopped")
}

async fn exposes_memory_and_idles(row: Row) -> Outcome {
    let link = Link::on(row.domain()?);
    let end = if connected(&row) {
        let listener = link.listen(row).await?;
        println!("{}", listener.local_addr());
        End::of_connection(listener.accept().await?.0)
    } else {
        let endpoint = link.endpoint().await?;
        println!("{}", endpoint.address());
        End::of_endpoint(&endpoint, &Child::hear().await?.parse()?)?
    };
    let region = end.register(LEN, Access::READ_WRITE).await?;
    region.copy_from(0, &pattern(0, LEN))?;
    let mut stream = TcpStream::connect(Child::hear().await?).await?;
    stream
        .write_all(&serde_json::to_vec(&region.remote())?)
        .await?;
    drop(stream);
    Child::hear().await?;
    // Closing reads the queues dry, so whatever had come is served by the time we exit.
    end.domain().shutdown().await;
    Ok(())
}

/// Starts a target, takes its handle over TCP, and stops it once it has served a read.
async fn stopped_target(row: Row, link: Link) -> anyhow::Result<(Child, End, RemoteRegion)> {
    let mut child = Child::start(row, "exposes_memory_and_idles")?;
    let address = child.read_line().await?;
    let end = if connected(&row) {
        End::of_connection(link.connect(address).await?)
    } else {
        let endpoint = link.endpoint().await?;
        child.write_line(endpoint.address()).await?;
        End::of_endpoint(&endpoint, &address.parse()?)?
    };
    let listener = TcpListener::bind(row.any_port()).await?;
    child.write_line(listener.local_addr()?).await?;
    let mut json = String::new();
    listener.accept().await?.0.read_to_string(&mut json).await?;
    let remote = serde_json::from_str(&json)?;
    assert_same(&read_all(&end, remote).await?, &pattern(0, LEN));
    child.freeze_at_rest()?;
    Ok((child, end, remote))
}

async fn a_stopped_target_serves_reads_where_the_book_says(row: Row) -> Outcome {
    let (_child, end, remote) = stopped_target(row, Link::on(row.domain()?)).await?;
    if stalls(&row) {
        // By default a write is not done until it has landed.
        let write = || end.peer.write("x", remote).timeout(BRIEF);
        write().completion(Injected).await?;
        assert_fails(write().await, ErrorKind::TimedOut);
        let read = end.peer.read(vec![0; LEN], remote).timeout(BRIEF);
        assert_fails(read.await, ErrorKind::TimedOut);
    } else {
        assert_same(&read_all(&end, remote).await?, &pattern(0, LEN));
    }
    Ok(())
}

async fn abandoned_transfers_keep_their_memory_and_happen_whole(row: Row) -> Outcome {
    let (child, end, remote) = stopped_target(row, Link::on(row.domain()?)).await?;
    let quarter = |at: usize| remote.slice(at * LEN / 4..(at + 1) * LEN / 4);
    let mut expected = pattern(0, LEN);

    let mut watches = Vec::new();
    let mut watched = async |data, is_forgotten| {
        let (memory, watch) = Watch::over(data);
        watches.push((watch, is_forgotten));
        end.register(memory, Access::empty()).await
    };
    // In any other order some provider holds one back, and dropping would then withdraw it.
    for (at, is_forgotten) in [(1, false), (2, true)] {
        let data = pattern(at, LEN / 4);
        expected[at * LEN / 4..][..LEN / 4].copy_from_slice(&data);
        let local = watched(data, is_forgotten).await?;
        abandon(end.peer.write(local, quarter(at)?), is_forgotten).await;
    }
    if has_atomics(&row) {
        let byte = end.peer.atomic::<u8>(remote);
        abandon(byte.fetch(AtomicOp::BitXor, 1), false).await;
        abandon(byte.fetch(AtomicOp::BitXor, 2), true).await;
        expected[0] ^= 3;
    }
    for is_forgotten in [false, true] {
        let local = watched(vec![0; LEN / 4], is_forgotten).await?;
        abandon(end.peer.read(local, quarter(3)?), is_forgotten).await;
    }
    assert!(watches.iter_mut().all(|(watch, _)| watch.is_kept()));

    child.thaw()?;
    while read_all(&end, remote).await? != expected {}
    for (mut watch, is_forgotten) in watches {
        match is_forgotten {
            true => assert!(watch.is_kept()),
            false => watch.dropped().await,
        }
    }
    Ok(())
}

async fn abandon(future: impl Future, forget: bool) {
    let mut future = Box::pin(future);
    assert!(futures::poll!(&mut future).is_pending());
    if forget {
        crate::harness::forget(future);
    }
}

async fn a_read_that_fails_never_writes_to_what_it_hands_back(row: Row) -> Outcome {
    const SIZE: usize = 2 * PAGE;
    let mut link = Link::on(row.domain()?);
    link.timeout = BRIEF;
    let (mut child, end, remote) = stopped_target(row, link).await?;
    let remote = remote.slice(..SIZE)?;
    let read = || end.peer.read(vec![0; SIZE], remote);

    // Of more than the window holds, those that were never posted give their buffers back.
    let mut handed_back = Vec::new();
    for outcome in join_all((0..300).map(|_| read())).await {
        let error = outcome.expect_err("the target is stopped");
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        handed_back.extend(error.into_buffer());
    }
    assert!((1..300).contains(&handed_back.len()));
    child.thaw()?;
    assert_same(&read_all(&end, remote).await?, &pattern(0, SIZE));

    // Closing the endpoint ends a read too, and may or may not prove that it is over.
    child.freeze_at_rest()?;
    let mut cut_off = pin!(read().timeout(PATIENT));
    assert!(futures::poll!(&mut cut_off).is_pending());
    assert_fails(end.shutdown().await, ErrorKind::TimedOut);
    handed_back.extend(cut_off.await.expect_err("it was cut off").into_buffer());
    child.thaw()?;
    child.write_line("finish").await?;
    child.finish().await?;
    (handed_back.iter()).for_each(|buffer| assert_same(buffer, &[0; SIZE]));
    Ok(())
}
