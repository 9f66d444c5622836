//! Every wait ends when the rank at the other end is killed, freezes or leaves.

use std::future::pending;
use std::time::Duration;

use fabric_async::ErrorKind::{self, ConnectionLost, TimedOut};
use fabric_async::job::{Group, Halo, Origin, Ring, Window};
use fabric_async::{Access, RemoteRegion};

use super::busy_ranks::compute;
use super::{assert_fails, attempt, one_way, ring, rxm_and_shm, sample_of_protocols};
use crate::cases::groups::impatiently;
use crate::harness::{Child, NEVER, Outcome, Row, Suite, cases, grouped, roles, short_limit};

cases! {
    grouped => [every_wait_names_a_rank_that_was_killed],
    rxm_and_shm => [every_wait_names_a_rank_that_is_frozen],
    |row| grouped(row) && row.provider.starts_with("tcp") => [
        a_rank_that_is_killed_within_a_write_crashes_no_other,
        injected_writes_to_a_killed_rank_crash_no_other,
    ],
    // The guest is too slow for a brief time limit.
    |row| grouped(row) && row.suite != Suite::Verbs => [
        sends_to_a_rank_that_has_left_fail_alone,
        waits_that_keep_being_cancelled_learn_that_a_rank_has_left,
    ],
}

roles!(one_sided_victim, one_sided_writer);

/// Far more than two sockets hold.
const HUGE: usize = 64 << 20;

struct Ends {
    halo: Halo<u8>,
    rings: (
        fabric_async::job::RingSender,
        fabric_async::job::RingReceiver,
    ),
    epochs: Vec<(Window<u8>, Origin<u8>)>,
}

/// Opens one of everything in each direction.
async fn open_all(group: &Group) -> anyhow::Result<Ends> {
    let other = 1 - group.rank();
    let halo = Halo::builder(group, 0, 1 << 20)
        .send_to(other)
        .recv_from(other);
    let ring = Ring::builder(group, 0).slots(1);
    let mut ends = Ends {
        halo: halo.open().await?,
        rings: tokio::try_join!(ring.send_to(other), ring.recv_from(other))?,
        epochs: Vec::new(),
    };
    for (id, protocol) in (0..).zip(sample_of_protocols(group)) {
        let window = Window::builder(group, id, 1)
            .origins([other])
            .protocol(protocol);
        let origin = Origin::builder(group, id, other);
        ends.epochs
            .push(tokio::try_join!(window.open(), origin.open())?);
    }
    group.barrier().await?;
    Ok(ends)
}

pub(super) async fn join_as_rank_1(row: Row) -> anyhow::Result<Group> {
    let swap = async |ours: Vec<u8>| {
        println!("{}", serde_json::to_string(&ours)?);
        anyhow::Ok(vec![serde_json::from_str(&Child::hear().await?)?, ours])
    };
    // The longer of the two ranks' limits counts.
    Ok(row.rank(short_limit(row))?.join_with(1, 2, swap).await?)
}

async fn one_sided_victim(row: Row) -> Outcome {
    let group = join_as_rank_1(row).await?;
    let _ends = open_all(&group).await?;
    pending().await
}

async fn one_sided_writer(row: Row) -> Outcome {
    let group = join_as_rank_1(row).await?;
    let mut halo = Halo::<u8>::builder(&group, 0, HUGE)
        .send_to(0)
        .open()
        .await?;
    Child::hear().await?;
    halo.start_send().await?;
    println!("started");
    pending().await
}

/// Rank 0, with all its ends open, and rank 1 in another process.
async fn connect_victim(row: Row, limit: Duration) -> anyhow::Result<(Group, Ends, Child)> {
    let (group, child) = connect_pair(row, "one_sided_victim", limit).await?;
    let mut ends = open_all(&group).await?;
    ends.rings.0.send(b"it fills the ring").await?;
    Ok((group, ends, child))
}

/// Rank 0, and rank 1 in another process.
pub(super) async fn connect_pair(
    row: Row,
    role: &str,
    limit: Duration,
) -> anyhow::Result<(Group, Child)> {
    let child = tokio::sync::Mutex::new(Child::start(row, role)?);
    let swap = async |ours: Vec<u8>| {
        let mut child = child.lock().await;
        child.write_line(serde_json::to_string(&ours)?).await?;
        anyhow::Ok(vec![ours, serde_json::from_str(&child.read_line().await?)?])
    };
    let group = row.rank(limit)?.join_with(0, 2, swap).await?;
    Ok((group, child.into_inner()))
}

async fn every_wait_fails(group: &Group, ends: Ends, kind: ErrorKind, words: &str) {
    let Ends {
        mut halo,
        rings: (mut sender, mut receiver),
        epochs,
    } = ends;
    let halo = async {
        assert_fails(halo.wait_recv().await, kind, words);
        assert_fails(halo.start_send().await, kind, words);
    };
    let rings = async {
        let (sent, received) = tokio::join!(sender.send(b"no room"), receiver.recv());
        assert_fails(sent, kind, words);
        assert_fails(received, kind, words);
    };
    let epochs = epochs.into_iter().map(async |(window, mut origin)| {
        let (waited, started) = tokio::join!(window.post().wait(), origin.start());
        assert_fails(waited, kind, words);
        assert_fails(started, kind, words);
    });
    let opening = async {
        assert_fails(Ring::builder(group, 1).recv_from(1).await, kind, words);
    };
    tokio::join!(halo, rings, futures::future::join_all(epochs), opening);
}

/// No time limit is within reach, so it is the death itself that is noticed.
async fn every_wait_names_a_rank_that_was_killed(row: Row) -> Outcome {
    let (group, ends, child) = connect_victim(row, NEVER).await?;
    let waits = every_wait_fails(&group, ends, ConnectionLost, "rank 1 has died");
    tokio::join!(biased; waits, child.kill()).1
}

async fn a_rank_that_is_killed_within_a_write_crashes_no_other(row: Row) -> Outcome {
    let (group, mut child) = connect_pair(row, "one_sided_writer", NEVER).await?;
    let mut halo = Halo::<u8>::builder(&group, 0, HUGE)
        .recv_from(1)
        .open()
        .await?;
    let computing = compute(group.domain()).await?;
    child.write_line("go").await?;
    child.read_line().await?;
    child.kill().await?;
    drop(computing);
    assert_fails(halo.wait_recv().await, ConnectionLost, "rank 1 has died");
    // By the time that this fails, the provider has long seen the link break.
    assert_fails(group.endpoint().recv().await, ConnectionLost, "rank 1");
    Ok(())
}

async fn injected_writes_to_a_killed_rank_crash_no_other(row: Row) -> Outcome {
    let (group, child) = connect_pair(row, "one_sided_writer", NEVER).await?;
    let _halo = Halo::<u8>::builder(&group, 0, HUGE)
        .recv_from(1)
        .open()
        .await?;
    let (peer, nowhere) = (group.peer(1)?, RemoteRegion::new(1, 0, 1, Access::WRITE)?);
    let computing = compute(group.domain()).await?;
    child.kill().await?;
    // The first makes the peer's host reset the socket, and so the next fails.
    for _ in 0..4 {
        _ = peer.inject_write(b"x", nowhere, None);
    }
    drop(computing);
    assert_fails(group.endpoint().recv().await, ConnectionLost, "rank 1");
    Ok(())
}

async fn every_wait_names_a_rank_that_is_frozen(row: Row) -> Outcome {
    let (group, mut ends, child) = connect_victim(row, short_limit(row)).await?;
    child.freeze()?;
    ends.halo.start_send().await?;
    every_wait_fails(&group, ends, TimedOut, "rank 1 is frozen").await;
    Ok(())
}

/// The rank's domain goes with it, as if its process had ended, so its ends never say goodbye.
async fn sends_to_a_rank_that_has_left_fail_alone(row: Row) -> Outcome {
    const LEN: usize = 1 << 20;
    let ranks = row.impatient_pair().await?;
    let (mut halo, _halo) = one_way(&ranks, 0, LEN).await?;
    let (mut sender, _ring) = ring(&ranks, |ring| ring.slots(1)).await?;
    let protocol = sample_of_protocols(&ranks[0])[0];
    let (mut origin, window) = super::window(&ranks, protocol, LEN).await?;
    let _exposure = window.post();
    let mut epoch = origin.start().await?;
    let [group, leaver] = &ranks;
    let peer = group.peer(1)?;
    assert!(attempt(leaver.leave()).await.is_none());
    // This shows that rank 0 has heard.
    assert_fails(group.barrier().await, ConnectionLost, "rank 1 has left");
    leaver.domain().shutdown().await;

    // A provider may take a message for a peer that is gone, but not many.
    let halo = async {
        for _ in 0..3 {
            halo.start_send().await?;
            halo.wait_send().await?;
        }
        Ok(())
    };
    let ring = async {
        sender.send(b"it fills the ring").await?;
        sender.send(b"no room").await
    };
    epoch.put_slice(&vec![7; LEN], 0)?;
    let opening = async { Ring::builder(group, 1).send_to(1).await.map(drop) };
    let message = async {
        let answer = async {
            _ = peer.send(vec![7; LEN]).await;
            group.endpoint().recv().await
        };
        group.wait_on(1, answer).await.map(drop)
    };
    let outcomes = tokio::join!(halo, ring, epoch.complete(), opening, message);
    for outcome in <[_; 5]>::from(outcomes) {
        assert_fails(outcome, ConnectionLost, "rank 1 has");
    }
    Ok(group.check()?)
}

/// Rank 1 waits in `leave`, with its ends still open.
async fn waits_that_keep_being_cancelled_learn_that_a_rank_has_left(row: Row) -> Outcome {
    let [a, b] = row.impatient_pair().await?;
    let (mut ends, _theirs) = tokio::try_join!(open_all(&a), open_all(&b))?;
    assert!(futures::FutureExt::now_or_never(b.leave()).is_none());
    let halo = impatiently(async || ends.halo.wait_recv().await.map(drop)).await;
    assert_fails(halo, ConnectionLost, "rank 1 has left");
    // This caller polls each of its futures only once.
    let ring = loop {
        match futures::FutureExt::now_or_never(ends.rings.1.recv()) {
            Some(received) => break received.map(drop),
            None => tokio::task::yield_now().await,
        }
    };
    assert_fails(ring, ConnectionLost, "rank 1 has left");
    Ok(())
}
