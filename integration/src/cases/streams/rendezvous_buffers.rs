//! The memory of a large message that is never received comes back, while other links stay open.

use std::time::Duration;

use fabric_async::net::{Channel, FabricListener};
use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::support::*;
use crate::harness::{Child, NEVER, Outcome, Row, cases, roles};

cases! {
    lends_in_place => [
        a_rendezvous_is_freed_when_its_channel_ends_in_any_way,
        a_rendezvous_is_freed_when_its_peer_is_killed,
    ],
    |row| fabric(row) && !lends_in_place(row) => [a_copy_is_lent_where_a_rendezvous_could_never_be_freed],
    |row| each_carrier(row) && fabric(row) => [a_cancelled_send_leaves_no_rendezvous_to_wait_for],
    // On shm a read can finish without its target's thread.
    |row| fabric(row) && row.provider.starts_with("tcp") => [
        a_cancelled_receive_does_not_hold_up_a_sender_that_closes,
    ],
}

roles![connect_and_idle];

/// Well below the linger time, and the time limits of an endpoint.
const SOON: Duration = Duration::from_secs(20);

async fn lend(listener: &FabricListener) -> anyhow::Result<(Channel, oneshot::Receiver<()>)> {
    let mut channel = Channel::new(listener.accept().await?.0);
    let (message, freed) = watched(pattern(1, TOO_LARGE_TO_PREFETCH));
    channel.send(message).await?;
    Ok((channel, freed))
}

/// The stream that stays is between the same two endpoints.
async fn a_rendezvous_is_freed_when_its_channel_ends_in_any_way(row: Row) -> Outcome {
    let listener = server(row)?.linger(BRIEF).bind(row.any_port()).await?;
    let client = client(row)?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    for way in ["drop", "reset", "drop within the read", "linger"] {
        let stream = client.connect(listener.local_addr()?).await?;
        let (lender, freed) = lend(&listener).await?;
        let _kept = match way {
            "drop" => (drop(stream), Some(lender), None),
            "reset" => (stream.reset("on purpose"), Some(lender), None),
            "linger" => (drop(lender), None, Some(stream)),
            _ => {
                let stream = stream;
                stream.peek(&mut [0]).await?;
                (
                    drop(Channel::new(stream).recv().now_or_never()),
                    Some(lender),
                    None,
                )
            }
        };
        assert!(
            timeout(SOON, freed).await.is_ok(),
            "it was kept after a {way}"
        );
    }
    exchange(&mut a, &mut b).await
}

async fn connect_and_idle(row: Row) -> Outcome {
    let _stream = client(row)?.connect(Child::hear().await?).await?;
    std::future::pending().await
}

async fn a_rendezvous_is_freed_when_its_peer_is_killed(row: Row) -> Outcome {
    let mut child = Child::start(row, "connect_and_idle")?;
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    child.write_line(listener.local_addr()?).await?;
    let (_lender, mut freed) = lend(&listener).await?;
    child.freeze_at_rest()?;
    assert!(
        timeout(BRIEF, &mut freed).await.is_err(),
        "the peer may yet read it"
    );
    child.kill().await?;
    assert!(timeout(SOON, freed).await.is_ok());
    exchange(&mut a, &mut b).await
}

async fn a_copy_is_lent_where_a_rendezvous_could_never_be_freed(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let mut borrower = Channel::new(client.connect(listener.local_addr()?).await?);
    let (_lender, freed) = lend(&listener).await?;
    assert!(timeout(SOON, freed).await.is_ok());
    expect_message(&mut borrower, &pattern(1, TOO_LARGE_TO_PREFETCH)).await
}

async fn a_cancelled_send_leaves_no_rendezvous_to_wait_for(row: Row) -> Outcome {
    const WINDOW: usize = 4 * KIB;
    let (listener, client) = service(row).await?;
    let (a, b) = connect_pair(&listener, &client.window(WINDOW)).await?;
    let (mut a, mut b) = (Channel::new(a), Channel::new(b));
    // With the channel's preamble and its length, it leaves no room to announce a rendezvous buffer.
    let filler = pattern(1, WINDOW - 12);
    a.send(filler.clone()).await?;
    let (message, freed) = watched(pattern(2, TOO_LARGE_TO_PREFETCH));
    assert!(timeout(BRIEF, a.send(message)).await.is_err());
    drop(a);
    assert!(timeout(SOON, freed).await.is_ok());
    expect_message(&mut b, &filler).await?;
    assert_eq!(b.recv().await?, None);
    Ok(())
}

async fn a_cancelled_receive_does_not_hold_up_a_sender_that_closes(row: Row) -> Outcome {
    let listener = server(row)?.linger(NEVER).bind(row.any_port()).await?;
    let client = client(row)?;
    for keeps_receiver in [true, false] {
        let (stream, lender) = connect_pair(&listener, &client).await?;
        let mut lender = Channel::new(lender);
        let (last, freed) = watched(pattern(2, MIB));
        lender.send(pattern(1, MIB)).await?;
        lender.send(last).await?;
        stream.peek(&mut [0]).await?;
        let (_sender, mut receiver) = Channel::new(stream).into_split();

        let blocker = block_thread_of(lender.link().peer()?.domain()).await?;
        assert!(receiver.recv().now_or_never().is_none());
        let receiver = keeps_receiver.then_some(receiver);
        drop((blocker, lender));
        assert!(timeout(SOON, freed).await.is_ok(), "the sender still waits");

        if let Some(mut receiver) = receiver {
            for seed in [1, 2] {
                assert_same(&receiver.recv().await?.unwrap(), &pattern(seed, MIB));
            }
            assert_eq!(receiver.recv().await?, None);
        }
    }
    Ok(())
}
