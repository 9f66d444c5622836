//! What a rank has sent arrives, though it leaves or the group fails.

use std::pin::pin;
use std::time::Duration;

use anyhow::ensure;
use fabric_async::ErrorKind::ConnectionLost;
use fabric_async::job::Group;
use futures::future::try_join_all;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::mail::{expect, numbered};
use super::{NEVER, assert_fails, remote, rendezvous_point};
use crate::cases::one_sided::{compute, rxm_and_shm};
use crate::harness::{BRIEF_LIMIT, Child, Outcome, Row, cases, roles};

cases! {
    rxm_and_shm => [
        a_message_outlives_a_panic_of_its_sender,
        a_message_outlives_the_exit_of_another_rank,
        a_message_beyond_the_credit_outlives_the_groups_failure,
        a_receive_waits_for_a_slow_rank_that_has_left,
        a_rank_that_leaves_and_computes_still_delivers,
        an_exit_does_not_wait_for_ranks_that_are_dead,
    ],
}

roles![sends_as_told];

const LEN: usize = 1 << 20;
/// More than the time for which a failed group waits for messages that it knows nothing of.
const BEYOND_THE_LAST: Duration = Duration::from_millis(2500);

/// Holds back whatever `from` sends to rank 0 from now on, until the result is dropped.
fn hold_link(from: &Group) -> anyhow::Result<impl Sized + use<>> {
    let (release, released) = oneshot::channel::<()>();
    let first = from.peer(0)?.send("first").timeout(NEVER);
    let first = first.after(async { released.await.or(Ok(())) }).start();
    tokio::spawn(first);
    Ok(release)
}

/// Sends a large message, and waits until rank 0 has heard of it.
async fn announce(sender: &Group, receiver: &Group) -> Outcome {
    sender.send(0, 0, &numbered(0, LEN)).await?;
    sender.send(0, 1, &numbered(0, 8)).await?;
    expect(receiver, 1, 1, 0, 8).await
}

fn panic_with(group: Group) {
    let unwinding = std::thread::spawn(move || {
        let _held = group;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(unwinding.join().is_err());
}

async fn a_message_outlives_a_panic_of_its_sender(row: Row) -> Outcome {
    let mut ranks = row.group(2).await?;
    let sender = ranks.remove(1);
    announce(&sender, &ranks[0]).await?;
    let computing = compute(sender.domain()).await?;
    sender.send(0, 0, &numbered(1, 40_000)).await?;
    panic_with(sender);
    assert_eq!(ranks[0].failed().await.to_string(), "rank 1 panicked");

    let mut receive = pin!(expect(&ranks[0], 1, 0, 0, LEN));
    let early = timeout(BEYOND_THE_LAST, &mut receive).await;
    drop(computing);
    match early {
        Ok(received) => received?,
        Err(_) => receive.await?,
    }
    expect(&ranks[0], 1, 0, 1, 40_000).await?;
    let unsent = ranks[0].recv(1, 0, &mut [0_u8]).await;
    assert_fails(unsent, ConnectionLost, "rank 1 panicked");
    Ok(())
}

/// The last two messages stay at the sender until they are asked for.
async fn a_message_beyond_the_credit_outlives_the_groups_failure(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    for number in 0..600 {
        ranks[1].send(0, 0, &numbered(number, 16_000)).await?;
    }
    for tag in [1, 2, 3] {
        ranks[1].send(0, tag, &numbered(0, 8)).await?;
    }
    expect(&ranks[0], 1, 3, 0, 8).await?;
    ranks[2].abort("no more");
    let unsent = ranks[0].recv(2, 0, &mut [0_u8]).await;
    assert_fails(unsent, ConnectionLost, "no more");

    let computing = compute(ranks[1].domain()).await?;
    let mut both =
        pin!(async { tokio::join!(expect(&ranks[0], 1, 1, 0, 8), ranks[0].recv_any::<u8>(2)) });
    let early = timeout(BRIEF_LIMIT, &mut both).await;
    drop(computing);
    let (from_one, from_any) = match early {
        Ok(received) => received,
        Err(_) => both.await,
    };
    assert_eq!(from_any?, (1, numbered(0, 8)));
    from_one
}

async fn a_receive_waits_for_a_slow_rank_that_has_left(row: Row) -> Outcome {
    let [a, b] = row.impatient_pair().await?;
    announce(&b, &a).await?;
    let held = hold_link(&b)?;
    ensure!(futures::poll!(pin!(b.leave())).is_pending());

    let mut receive = pin!(expect(&a, 1, 0, 0, LEN));
    let early = timeout(3 * BRIEF_LIMIT, &mut receive).await;
    ensure!(early.is_err(), "{early:?}");
    let unsent = a.recv(1, 2, &mut [0_u8]).await;
    assert_fails(unsent, ConnectionLost, "rank 1 has left");
    drop(held);
    receive.await
}

async fn a_rank_that_leaves_and_computes_still_delivers(row: Row) -> Outcome {
    let [a, b] = row.impatient_pair().await?;
    tokio::try_join!(a.barrier(), b.barrier())?;
    let _computing = compute(b.domain()).await?;
    b.send(0, 0, &numbered(0, LEN)).await?;
    drop(b);
    expect(&a, 1, 0, 0, LEN).await
}

async fn sends_as_told(row: Row) -> Outcome {
    let line = Child::hear().await?;
    let [rank, size, address] = line.split(' ').collect::<Vec<_>>()[..] else {
        anyhow::bail!("unknown order {line:?}");
    };
    let builder = row.rank(NEVER)?;
    let group = (builder.join_at(rank.parse()?, size.parse()?, address)).await?;
    group.barrier().await?;
    println!("joined");
    loop {
        let line = Child::hear().await?;
        match line.split_once(' ').unwrap_or((&line, "")) {
            ("send", to) => {
                group.send(to.parse()?, 0, &numbered(0, LEN)).await?;
                println!("sent");
            }
            ("failed", _) => println!("{}", group.failed().await),
            _ => std::process::exit(0),
        }
    }
}

/// Rank 0, and the processes of all the others.
async fn with_senders(row: Row, size: usize) -> anyhow::Result<(Group, Vec<Child>)> {
    let (address, mut children) = (rendezvous_point(), Vec::new());
    for rank in 1..size {
        let mut child = Child::start(row, "sends_as_told")?;
        child.write_line(format!("{rank} {size} {address}")).await?;
        children.push(child);
    }
    let group = row.rank(NEVER)?.join_at(0, size, address).await?;
    group.barrier().await?;
    try_join_all((children.iter_mut()).map(|child| remote::expect(child, "joined"))).await?;
    Ok((group, children))
}

async fn a_message_outlives_the_exit_of_another_rank(row: Row) -> Outcome {
    let (group, mut children) = with_senders(row, 3).await?;
    for child in &mut children {
        child.write_line("send 0").await?;
        remote::expect(child, "sent").await?;
    }
    for (mut child, orders) in children.into_iter().zip(["exit", "failed\nexit"]) {
        child.write_line(orders).await?;
        child.finish().await?;
    }
    for from in [1, 2] {
        expect(&group, from, 0, 0, LEN).await?;
    }
    Ok(())
}

/// Rank 1 has messages for two ranks that are killed, of which the second is not its neighbour.
async fn an_exit_does_not_wait_for_ranks_that_are_dead(row: Row) -> Outcome {
    let (_group, mut children) = with_senders(row, 4).await?;
    let mut sender = children.remove(0);
    for to in [2, 3] {
        sender.write_line(format!("send {to}")).await?;
        remote::expect(&mut sender, "sent").await?;
    }
    for child in children {
        child.kill().await?;
        sender.write_line("failed").await?;
        remote::expect(&mut sender, "rank 2 has died").await?;
    }
    sender.write_line("exit").await?;
    sender.finish().await
}
