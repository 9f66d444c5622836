//! Whole messages, in order, whether they are gathered, copied or lent.

use std::sync::Arc;

use bytes::Bytes;
use fabric_async::ErrorKind;
use fabric_async::net::Channel;
use futures::{FutureExt, SinkExt, StreamExt, TryFutureExt, TryStreamExt, stream};

use super::mock::{Frame, Kind, Mocks};
use super::support::*;
use crate::harness::{Outcome, Row, cases, reliable, tcp};

cases! {
    reliable => [
        messages_of_every_size_keep_their_order,
        both_sides_may_send_16_mib_before_either_receives,
        cancelled_sends_and_receives_lose_nothing,
    ],
    lends_in_place => [a_large_message_is_lent_until_it_is_read],
    each_carrier => [
        the_limit_itself_passes_and_one_byte_more_does_not,
        a_dropped_channel_delivers_small_and_large_messages,
        small_messages_go_together_only_on_a_busy_link,
        a_sender_stops_while_nobody_receives,
    ],
    |row| tcp(row) || local(row) || shm(row) => [
        an_unread_rendezvous_fails_the_close,
        an_unread_rendezvous_is_withdrawn_at_the_linger_limit,
    ],
}

/// The size from which a message is lent.
const LENT: usize = 256 * KIB;

/// A message that holds a count on `owners` for as long as anybody has its bytes.
fn counted(bytes: Vec<u8>, owners: &Arc<()>) -> Bytes {
    struct Counted(
        Vec<u8>,
        #[expect(dead_code, reason = "it is only counted")] Arc<()>,
    );
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Counted(bytes, Arc::clone(owners)))
}

/// One of each size, with a small one after each.
fn messages(sizes: impl IntoIterator<Item = usize>) -> Vec<Bytes> {
    let all = sizes.into_iter().flat_map(|len| [len, len % 7]).enumerate();
    all.map(|(seed, len)| pattern(seed, len).into()).collect()
}

async fn messages_of_every_size_keep_their_order(row: Row) -> Outcome {
    let edges = [1, 2 * KIB, 4 * KIB, 32 * KIB, 64 * KIB, LENT, MIB];
    let sizes = edges.into_iter().flat_map(|edge| edge - 1..=edge + 1);
    // The last exceeds what some providers move at a time.
    let sent = messages(sizes.chain([8 * MIB + 1]));
    let (a, b) = channel_pair(row).await?;
    let (echoes, heard) = b.into_split();
    let echoing = tokio::spawn(heard.forward(echoes));

    let (sender, receiver) = a.into_split();
    let sending = stream::iter(sent.clone()).map(Ok).forward(sender);
    let ((), got) = tokio::try_join!(sending, receiver.try_collect::<Vec<_>>())?;
    assert_eq!(got.len(), sent.len());
    got.iter()
        .zip(&sent)
        .for_each(|(got, sent)| assert_same(got, sent));
    Ok(echoing.await??)
}

async fn both_sides_may_send_16_mib_before_either_receives(row: Row) -> Outcome {
    let (mut server, mut client) = (server(row)?, client(row)?);
    if socket(&row) {
        // Nothing can be lent there.
        (server, client) = (server.window(17 * MIB), client.window(17 * MIB));
    }
    let (a, b) = connect_pair(&server.bind(row.any_port()).await?, &client).await?;
    let (mut a, mut b) = (Channel::new(a), Channel::new(b));
    let [from_a, from_b] = [1, 2].map(|seed| Bytes::from(pattern(seed, 16 * MIB)));
    a.send(from_a.clone()).await?;
    b.send(from_b.clone()).await?;
    expect_message(&mut a, &from_b).await?;
    expect_message(&mut b, &from_a).await
}

async fn cancelled_sends_and_receives_lose_nothing(row: Row) -> Outcome {
    let sent = messages([100, LENT - 1, LENT, 3000].repeat(row.repeats(20).max(3)));
    let (listener, client) = service(row).await?;
    let (a, b) = connect_pair(&listener, &client.window(64 * KIB)).await?;
    let (mut a, mut b) = (Channel::new(a), Channel::new(b));
    let (mut given, mut got) = (0, Vec::new());
    // Each call is dropped when another wins, which a yield does whenever both have to wait.
    while got.len() < sent.len() {
        let sending = async {
            match sent.get(given) {
                Some(message) => a.feed(message.clone()).await,
                None => a.flush().and_then(|()| std::future::pending()).await,
            }
        };
        tokio::select! {
            taken = sending => given += taken.map(|()| 1)?,
            message = b.recv() => got.push(message?.expect("the channel has not ended")),
            () = tokio::task::yield_now() => {}
        }
    }
    got.iter()
        .zip(&sent)
        .for_each(|(got, sent)| assert_same(got, sent));
    Ok(())
}

async fn a_large_message_is_lent_until_it_is_read(row: Row) -> Outcome {
    let ((mut a, mut b), owners) = (channel_pair(row).await?, Arc::new(()));
    let kept = || Arc::strong_count(&owners) - 1;
    a.send(counted(pattern(0, LENT - 1), &owners)).await?;
    assert_eq!(kept(), 0, "a smaller one is copied");
    expect_message(&mut b, &pattern(0, LENT - 1)).await?;

    for seed in 0..3 {
        a.send(counted(pattern(seed, LENT), &owners)).await?;
    }
    for seed in 0..3 {
        assert_eq!(kept(), 3 - seed);
        expect_message(&mut b, &pattern(seed, LENT)).await?;
        eventually(|| kept() < 3 - seed).await;
    }
    Ok(())
}

async fn the_limit_itself_passes_and_one_byte_more_does_not(row: Row) -> Outcome {
    let (mut a, mut b) = channel_pair(row).await?;
    for limit in [None, Some(LENT), Some(1000), Some(0)] {
        if let Some(limit) = limit {
            a.set_max_message_size(limit);
            b.set_max_message_size(limit);
        }
        let limit = limit.unwrap_or(64 * MIB);
        assert_fails(
            a.send(vec![0; limit + 1]).await,
            ErrorKind::MessageTooLarge,
            &[&limit],
        );
        let message = Bytes::from(pattern(1, limit));
        let sending = async { Ok(a.send(message.clone()).await?) };
        tokio::try_join!(sending, expect_message(&mut b, &message))?;
    }
    Ok(())
}

async fn a_dropped_channel_delivers_small_and_large_messages(row: Row) -> Outcome {
    let ((mut a, mut b), sent) = (channel_pair(row).await?, messages([10, LENT, 5000]));
    for message in &sent {
        a.send(message.clone()).await?;
    }
    drop(a);
    for message in &sent {
        expect_message(&mut b, message).await?;
    }
    assert_eq!(b.recv().await?, None);
    Ok(())
}

async fn small_messages_go_together_only_on_a_busy_link(row: Row) -> Outcome {
    const COUNT: usize = 200;
    let (listener, _) = service(row).await?;
    let (mut mock, stream) = Mocks::new(row).await?.join(&listener).await?;
    let mut channel = Channel::new(stream);
    channel.send("first").await?;
    assert!(mock.next(Kind::Data).await?.payload.ends_with(b"first"));

    // The link is busy, since the mock acknowledges nothing meanwhile.
    for _ in 0..COUNT {
        channel.send("more").await?;
    }
    let (mut frames, mut bytes) = (0, Vec::new());
    while bytes.len() < COUNT * 8 {
        let frame = mock.next(Kind::Data).await?;
        let answer = Frame::new(Kind::Status, 0, &[]);
        mock.send(&Frame {
            received: frame.sequence + 1,
            ..answer
        })
        .await?;
        bytes.extend(frame.payload);
        frames += 1;
    }
    assert_same(&bytes, &b"\x04\0\0\0more".repeat(COUNT));
    assert!(frames <= COUNT / 10, "they took {frames} frames");
    Ok(())
}

async fn a_sender_stops_while_nobody_receives(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for (len, most) in [(KIB, 2 * MIB), (MIB, 40 * MIB)] {
        let (a, b) = connect_pair(&listener, &client).await?;
        let (mut a, b, message) = (
            Channel::new(a),
            Channel::new(b),
            Bytes::from(pattern(1, len)),
        );
        let mut taken = 0;
        while let Ok(fed) = tokio::time::timeout(BRIEF, a.feed(message.clone())).await {
            taken += fed.map(|()| 1)?;
            assert!(taken * len <= most, "it takes messages without bound");
        }
        let ((), got) = tokio::try_join!(a.close(), b.try_collect::<Vec<_>>())?;
        assert!(got == vec![message; taken], "{} of {taken} came", got.len());
    }
    Ok(())
}

async fn an_unread_rendezvous_fails_the_close(row: Row) -> Outcome {
    let (mut a, b) = channel_pair(row).await?;
    a.send(pattern(1, LENT)).await?;
    assert!(a.close().now_or_never().is_none());
    drop(b);
    assert_eq!(
        a.close().await.unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );
    Ok(())
}

async fn an_unread_rendezvous_is_withdrawn_at_the_linger_limit(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (a, b) = connect_pair(&listener, &client.linger(BRIEF)).await?;
    let (mut a, mut b) = (Channel::new(a), Channel::new(b));
    let (message, freed) = watched(pattern(1, TOO_LARGE_TO_PREFETCH));
    a.send(message).await?;
    drop(a);
    assert!(freed.await.is_err());
    // Sending is the way to learn of it that does not read the message.
    while !b
        .send("still there?")
        .await
        .is_err_and(|error| error.to_string().contains("gave up"))
    {
        tokio::time::sleep(BRIEF / 5).await;
    }
    assert_fails(b.recv().await, ErrorKind::ConnectionLost, &[&"within 50ms"]);
    Ok(())
}
