//! A peer that breaks the channel's protocol, written as bytes to a stream.

use fabric_async::net::{Channel, FabricListener, FabricStream, FabricStreamBuilder};
use fabric_async::{Access, ErrorKind, RemoteRegion};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::sync::oneshot;

use super::apart::address_of;
use super::mock::{Frame, Kind, Mocks};
use super::support::*;
use crate::cases::connections::support::block_thread_of;
use crate::cases::memory::TABLE as MEMORY;
use crate::harness::{Child, Outcome, Row, cases};

cases! {
    each_carrier => [each_breach_ends_its_channel_with_the_reason, an_end_within_a_message_is_an_error],
    socket => [a_rendezvous_without_a_fabric_is_refused],
    fabric => [a_rendezvous_of_nothing_ends_only_its_channel],
    over_tcp => [
        a_rendezvous_that_is_returned_in_the_midst_of_its_read_is_kept,
        a_rendezvous_to_a_peer_that_has_gone_is_freed_while_others_stay,
    ],
}

fn over_tcp(row: &Row) -> bool {
    row.provider.starts_with("tcp")
}

const PREAMBLE: &[u8] = b"FABCHN\x01\x00";
const LONG_LENGTH: [u8; 4] = (u32::MAX - 1).to_le_bytes();
const RENDEZVOUS: [u8; 4] = u32::MAX.to_le_bytes();

/// Announces memory that was never registered.
fn false_rendezvous(len: usize) -> anyhow::Result<Vec<u8>> {
    let remote = RemoteRegion::new(0x7654_3210, 4096, len, Access::READ)?;
    Ok([PREAMBLE, &RENDEZVOUS, &remote.to_bytes()].concat())
}

/// A stream that has written `words`, and the channel that is to read them.
async fn say(
    (listener, client): &(FabricListener, FabricStreamBuilder),
    words: &[u8],
) -> anyhow::Result<(FabricStream, Channel)> {
    let (mut liar, victim) = connect_pair(listener, client).await?;
    liar.write_all(words).await?;
    let mut victim = Channel::new(victim);
    victim.set_max_message_size(MIB);
    Ok((liar, victim))
}

async fn each_breach_ends_its_channel_with_the_reason(row: Row) -> Outcome {
    let service = service(row).await?;
    let (mut a, mut b) = connect_pair(&service.0, &service.1).await?;
    for (words, reason) in [
        (b"just some bytes".to_vec(), "has not made a channel"),
        (
            b"FABCHN\x02\x00".to_vec(),
            "version 2 of the channel protocol",
        ),
        (
            [PREAMBLE, &(MIB as u32 + 1).to_le_bytes()].concat(),
            "1048577 bytes, over the limit",
        ),
        (
            [PREAMBLE, &LONG_LENGTH, &[0xff; 8]].concat(),
            "over the limit",
        ),
        (false_rendezvous(1 << 40)?, "over the limit"),
        (
            [PREAMBLE, &RENDEZVOUS, &[0xff; RemoteRegion::ENCODED_LEN]].concat(),
            "remote region",
        ),
    ] {
        let (mut liar, mut channel) = say(&service, &words).await?;
        let first = channel
            .next()
            .await
            .expect("the error comes before the end");
        assert_fails(first, ErrorKind::InvalidData, &[&reason]);
        assert!(channel.next().await.is_none());
        assert_fails(channel.recv().await, ErrorKind::InvalidData, &[&reason]);
        assert_fails(channel.send("x").await, ErrorKind::InvalidData, &[&reason]);
        assert_fails(
            read_to_end(&mut liar).await,
            ErrorKind::ConnectionLost,
            &[&reason],
        );
    }
    exchange(&mut a, &mut b).await
}

async fn an_end_within_a_message_is_an_error(row: Row) -> Outcome {
    let words = [PREAMBLE, &[1, 0, 0, 0], b"a", &[2, 0, 0, 0], b"b"].concat();
    let (liar, mut channel) = say(&service(row).await?, &words).await?;
    drop(liar);
    expect_message(&mut channel, b"a").await?;
    assert_fails(
        channel.recv().await,
        ErrorKind::ConnectionLost,
        &[&"in the middle of a message"],
    );
    Ok(())
}

async fn a_rendezvous_without_a_fabric_is_refused(row: Row) -> Outcome {
    let (_liar, mut channel) = say(&service(row).await?, &false_rendezvous(MIB)?).await?;
    assert_fails(
        channel.recv().await,
        ErrorKind::InvalidData,
        &[&"lent memory over a socket"],
    );
    Ok(())
}

async fn a_rendezvous_of_nothing_ends_only_its_channel(row: Row) -> Outcome {
    let mut child = Child::start(row, "echo_streams")?;
    let (listener, client) = service(row).await?;
    let mut other = client.connect(address_of(&mut child).await?).await?;
    let (victim, mut liar) = connect_pair(&listener, &client).await?;
    liar.write_all(&false_rendezvous(MIB)?).await?;
    let mut channel = Channel::new(victim);
    let size = async {
        channel
            .recv()
            .await
            .map(|message| message.map(|bytes| bytes.len()))
    };
    let meanwhile = async {
        expect_echo(&mut other, row.repeats(CLOGGING)).await?;
        if row.cell(MEMORY, "Refused read").starts_with("TimedOut") {
            // That would take half a minute.
            liar.link().peer()?.domain().shutdown().await;
        }
        anyhow::Ok(())
    };
    let (size, meanwhile) = tokio::join!(size, meanwhile);
    assert!(size.is_err(), "it gave {size:?}");
    meanwhile?;
    expect_echo(&mut other, MIB).await
}

async fn a_rendezvous_to_a_peer_that_has_gone_is_freed_while_others_stay(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let (mut mocks, (message, freed)) = (Mocks::new(row).await?, watched(vec![7; MIB]));
    let (mut borrower, lender) = mocks.join(&listener).await?;
    let mut channel = Channel::new(lender);
    channel.send(message).await?;
    borrower.next(Kind::Data).await?;

    borrower.peer().domain().shutdown().await;
    drop((borrower, mocks));
    assert!(freed.await.is_err());
    exchange(&mut a, &mut b).await
}

async fn a_rendezvous_that_is_returned_in_the_midst_of_its_read_is_kept(row: Row) -> Outcome {
    // Far more than the sockets between the two can hold.
    let len = 32 * MIB;
    let (message, mut freed) = watched(vec![7; len]);
    let (mut mocks, listener) = (Mocks::new(row).await?, service(row).await?.0);
    let (mut liar, victim) = mocks.join(&listener).await?;
    let mut channel = Channel::new(victim);
    channel.set_max_message_size(len);
    channel.send(message).await?;
    let mut told = Vec::new();
    while told.len() < PREAMBLE.len() + RENDEZVOUS.len() + RemoteRegion::ENCODED_LEN {
        told.extend(liar.next(Kind::Data).await?.payload);
    }
    let rendezvous = RemoteRegion::from_bytes(&told[PREAMBLE.len() + RENDEZVOUS.len()..])?;

    let blocker = block_thread_of(liar.peer().domain()).await?;
    let read = liar
        .peer()
        .read(Vec::with_capacity(len), rendezvous)
        .start();
    let lie = Frame {
        returned: 1,
        ..Frame::new(Kind::Data, 0, &[PREAMBLE, &[1, 0, 0, 0], b"a"].concat())
    };
    liar.send(&lie).await?;
    expect_message(&mut channel, b"a").await?;
    assert_eq!(freed.try_recv(), Err(oneshot::error::TryRecvError::Empty));

    drop(blocker);
    assert!(read.await? == vec![7; len]);
    assert!(freed.await.is_err());
    Ok(())
}
