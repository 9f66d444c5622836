//! A peer that does nothing: it is silent, stands still, or awaits nothing.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabric_async::{Access, CompletionLevel, ErrorKind, Filter, ReceiveBuffers, RemoteRegion};
use futures::future::join_all;
use tokio::time::timeout;

use super::fate::{Fate, Victim};
use super::operation::{LEN, Operation, TAG};
use super::{PATIENT, in_long_run, native, needs_its_peer, reliable_software, tags_of};
use crate::cases::connections::support::{BRIEF, assert_fails, block_thread_of, eventually};
use crate::cases::pattern;
use crate::harness::{
    Child, End, Link, Outcome, Row, cases, connected, connectionless, rma, roles,
};

cases! {
    native => [a_close_follows_a_receive_that_timed_out],
    |row| needs_its_peer(row) && rma(row) => [a_late_read_leaves_reused_memory_alone],
    |row| reliable_software(row) && needs_its_peer(row) && connectionless(row) => [waiting_for_room_has_the_time_limit],
    |row| reliable_software(row) && needs_its_peer(row) => [a_send_is_not_delivered_to_a_peer_that_stands_still],
    reliable_software => [the_first_transfer_reaches_a_process_that_awaits_nothing],
    in_long_run => [a_card_serves_a_process_that_is_frozen],
    |row| row.provider == "shm" => [an_unknown_sender_that_came_and_went_harms_no_frozen_process],
}

roles![await_nothing];

/// With its thread blocked and no future polled, the peer's domain makes no progress at all.
async fn a_close_follows_a_receive_that_timed_out(row: Row) -> Outcome {
    for receives in [ReceiveBuffers::default(), ReceiveBuffers::caller_posted()] {
        let (a, b) = row.pair_with(|link| link.receives = receives).await?;
        b.peer.ready().await?;
        let _standing_still = block_thread_of(b.domain()).await?;
        let mut kept = Vec::new();
        for tag in tags_of(row) {
            if tag.is_none() && receives == ReceiveBuffers::default() {
                ensure!(timeout(BRIEF / 5, a.recv()).await.is_err());
                continue;
            }
            let filter = tag.map_or(Filter::untagged(), Filter::tag);
            let [dropped, mut held] = [(); 2].map(|()| a.recv_matching(vec![0; 8], filter));
            let both = async { tokio::join!(dropped, &mut held) };
            ensure!(timeout(BRIEF / 5, both).await.is_err());
            kept.push(held);
        }
        // Well within the time limit, so that the peer was not waited for.
        timeout(PATIENT / 2, a.shutdown()).await??;
        for receive in kept {
            ensure!(receive.await?.is_none());
        }
        timeout(PATIENT / 2, a.domain().shutdown()).await?;
    }
    Ok(())
}

/// One read runs into its own limit, and one into Tokio's, for a pooled buffer and for one on the heap.
async fn a_late_read_leaves_reused_memory_alone(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let region = b.register(LEN, Access::READ).await?;
    region.copy_from(0, &pattern(1, LEN))?;
    let (remote, pooled) = (region.remote(), || a.domain().try_buffer(LEN));
    a.peer.read(pooled()?, remote).await?;

    let standing_still = block_thread_of(b.domain()).await?;
    let outcomes = tokio::join!(
        a.peer.read(pooled()?, remote).timeout(BRIEF),
        a.peer.read(vec![0; LEN], remote).timeout(BRIEF),
        timeout(BRIEF, a.peer.read(pooled()?, remote)),
        timeout(BRIEF, a.peer.read(vec![0; LEN], remote)),
    );
    assert_fails(outcomes.0, ErrorKind::TimedOut, &[]);
    assert_fails(outcomes.1, ErrorKind::TimedOut, &[]);
    ensure!(outcomes.2.is_err() && outcomes.3.is_err());
    // The pool and the allocator both give out first what came back last.
    let mut successors = Vec::new();
    for _ in 0..8 {
        let mut buffer = pooled()?;
        buffer.fill(0xee);
        successors.push((buffer, vec![0xee; LEN]));
    }

    drop(standing_still);
    ensure!(a.peer.read(vec![0; LEN], remote).await? == pattern(1, LEN));
    a.shutdown().await?;
    for (pooled, on_heap) in successors {
        ensure!(*pooled == [0xee; LEN] && on_heap == [0xee; LEN]);
    }
    Ok(())
}

/// Transfers that have timed out keep their places in the window, for as long as the provider has them.
async fn waiting_for_room_has_the_time_limit(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let region = b.register(8, Access::READ).await?;
    let read = |limit| a.peer.read(vec![0; 8], region.remote()).timeout(limit);
    read(PATIENT).await?;

    let standing_still = block_thread_of(b.domain()).await?;
    let impatient = a.peer.clone().with_timeout(BRIEF);
    let (error, time) = loop {
        ensure!(
            join_all((0..256).map(|_| read(BRIEF)))
                .await
                .iter()
                .all(Result::is_err)
        );
        let _queued = read(PATIENT).start();
        let start = Instant::now();
        if let Err(error) = timeout(PATIENT / 2, impatient.ready()).await? {
            break (error, start.elapsed());
        }
    };
    assert_fails(
        Err::<(), _>(error),
        ErrorKind::TimedOut,
        &[&"ready", &"50ms"],
    );
    ensure!(time >= BRIEF);
    drop(standing_still);
    a.peer.ready().await?;
    Ok(read(PATIENT).await.map(drop)?)
}

async fn a_send_is_not_delivered_to_a_peer_that_stands_still(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let send = |len| {
        let send = a.peer.send(pattern(len, len)).immediate(5);
        send.completion(CompletionLevel::Delivered)
    };
    send(1).await?;
    let standing_still = block_thread_of(b.domain()).await?;
    for outcome in join_all([8, 5000].map(|len| send(len).timeout(BRIEF))).await {
        assert_fails(outcome, ErrorKind::TimedOut, &[]);
    }
    drop(standing_still);
    let first = b.message().await?;
    ensure!(*first == pattern(1, 1) && first.envelope().immediate() == Some(5));
    Ok(send(8).await.map(drop)?)
}

/// Has a link for each operation, with a tagged receive on it, and then blocks its only task for good.
async fn await_nothing(row: Row) -> Outcome {
    let link = Link::on(row.domain()?);
    let region = link.domain.register(LEN, Access::READ_WRITE).await?;
    let (buffer, filter) = (|| vec![0; 8], Filter::tag(TAG));
    let mut kept: Vec<Box<dyn Send>> = Vec::new();
    if connected(&row) {
        let listener = link.listen(row).await?;
        println!("{}\n{}", listener.local_addr(), region.remote());
        for _ in Operation::all(row) {
            let (own, _) = listener.accept().await?;
            kept.push(Box::new(own.recv_matching(buffer(), filter)));
        }
    } else {
        let own = link.endpoint().await?;
        kept.push(Box::new(own.recv_matching(buffer(), filter)));
        println!("{}\n{}", own.address(), region.remote());
    }
    println!("blocking");
    loop {
        std::thread::park();
    }
}

async fn the_first_transfer_reaches_a_process_that_awaits_nothing(row: Row) -> Outcome {
    let mut child = Child::start(row, "await_nothing")?;
    let address = child.read_line().await?;
    let remote: RemoteRegion = child.read_line().await?.parse()?;
    let (link, mut ends) = (Link::on(row.domain()?), Vec::new());
    for operation in Operation::all(row) {
        let end = match connected(&row) {
            true => End::of_connection(link.connect(&address).await?),
            false => End::of_endpoint(&link.endpoint().await?, &address.parse()?)?,
        };
        ends.push((operation, end));
    }
    ensure!(child.read_line().await? == "blocking");
    for (operation, end) in &ends {
        // Long enough for the other domain's thread to go to sleep with no timer.
        tokio::time::sleep(Duration::from_millis(30)).await;
        let outcome = operation.run(&end.peer, remote, PATIENT).await;
        outcome.with_context(|| format!("{operation:?}"))?;
    }
    Ok(())
}

async fn a_card_serves_a_process_that_is_frozen(row: Row) -> Outcome {
    let mut victim = Victim::start(row, "take_everything", Fate::Frozen).await?;
    let (remote, link): (RemoteRegion, _) =
        (victim.read_line().await?.parse()?, Link::on(row.domain()?));
    let end = match connected(&row) {
        true => End::of_connection(link.connect(&victim.address).await?),
        false => End::of_endpoint(&link.endpoint().await?, &victim.address.parse()?)?,
    };
    end.peer.read(vec![0; LEN], remote).await?;
    victim.strike().await?;
    end.peer
        .write(pattern(1, LEN), remote)
        .completion(CompletionLevel::Delivered)
        .await?;
    ensure!(end.peer.read(vec![0; LEN], remote).await? == pattern(1, LEN));
    // Sends stop once its receives are used up, and then run into their limit.
    let error = loop {
        if let Err(error) = end.peer.send(pattern(2, 4096)).timeout(PATIENT / 10).await {
            break error;
        }
    };
    assert_fails(Err::<(), _>(error), ErrorKind::TimedOut, &[]);
    victim.come_back().await?;
    Ok(end.peer.send("after").await.map(drop)?)
}

/// The unknown sender's name is in the queue of a process that cannot answer, and its file must outlast that.
async fn an_unknown_sender_that_came_and_went_harms_no_frozen_process(row: Row) -> Outcome {
    let mut child = Child::start(row, "await_nothing")?;
    let address = child.read_line().await?.parse()?;
    let remote: RemoteRegion = child.read_line().await?.parse()?;
    ensure!(child.read_line().await? == "blocking");
    child.freeze_at_rest()?;
    let link = Link::on(row.domain()?);
    let unknown = link.endpoint().await?;
    let written = Operation::Write
        .run(&unknown.insert(&address)?, remote, BRIEF)
        .await;
    assert_fails(written, ErrorKind::TimedOut, &[]);
    unknown.shutdown().await?;

    child.thaw()?;
    let peer = link.endpoint().await?.insert(&address)?;
    Operation::Read.run(&peer, remote, PATIENT).await?;
    let file = unknown
        .address()
        .to_string()
        .replace("fi_shm://", "/dev/shm/");
    eventually(|| !std::path::Path::new(&file).exists()).await;
    Ok(())
}
