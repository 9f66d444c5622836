//! What can be sent, and in which ways.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use fabric_async::{Access, CompletionLevel, ErrorKind, ReceiveBuffers};
use futures::FutureExt;

use super::{KIB, MIB, assert_fails, assert_same, at_most, deliver, pair_into, pattern, ping};
use crate::harness::{End, Outcome, Row, Suite, cases, every_row, reliable};

cases! {
    every_row => [
        every_source_and_form_arrives_whole,
        every_size_arrives_whole,
        options_take_effect_or_are_refused,
    ],
    has_a_limit => [a_message_over_the_limit_is_refused],
}

/// The others take more than could be allocated.
fn has_a_limit(row: &Row) -> bool {
    !reliable(row) || row.suite == Suite::Verbs
}

async fn every_source_and_form_arrives_whole(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    deliver(a.peer.send("str"), &b, b"str").await?;
    deliver(a.peer.send(b"array"), &b, b"array").await?;
    deliver(a.peer.send(&b"slice"[..]), &b, b"slice").await?;
    // An array moves with its transfer, here after that has started.
    let array: [u8; 1000] = pattern(3, 1000).try_into().expect("it has that length");
    deliver(a.peer.send(array).start(), &b, &array).await?;
    deliver(a.peer.send([7; 2]).start(), &b, &[7; 2]).await?;
    deliver(
        a.peer.send_vectored(vec![[1; 300], [1; 300]]),
        &b,
        &[1; 600],
    )
    .await?;
    deliver(a.peer.send(String::from("text")), &b, b"text").await?;
    for len in [1, 60, at_most(row, 40 * KIB)] {
        owned_sources(&a, &b, &pattern(len, len)).await?;
    }
    for parts in [0, 1, 2, 3, 4, 5, 40] {
        for len in [1, at_most(row, 60 * KIB) / parts.max(1)] {
            // Every third part is empty.
            let part = |at| pattern(at, if at % 3 == 1 { 0 } else { len });
            let parts: Vec<_> = (0..parts).map(part).collect();
            let back = deliver(a.peer.send_vectored(parts.clone()), &b, &parts.concat()).await?;
            assert!(back == parts);
        }
    }
    Ok(())
}

async fn owned_sources(a: &End, b: &End, bytes: &[u8]) -> Outcome {
    let vector = bytes.to_vec();
    let start = vector.as_ptr();
    let back = deliver(a.peer.send(vector), b, bytes).await?;
    assert_eq!(back.as_ptr(), start, "the very buffer comes back");
    deliver(a.peer.send(Bytes::copy_from_slice(bytes)), b, bytes).await?;
    deliver(a.peer.send(BytesMut::from(bytes)), b, bytes).await?;
    deliver(a.peer.send(Arc::<[u8]>::from(bytes)), b, bytes).await?;

    // What is registered with another domain must be treated as plain memory.
    for owner in [a, b] {
        let mut buffer = owner.domain().buffer(bytes.len()).await?;
        buffer.copy_from_slice(bytes);
        deliver(a.peer.send(buffer), b, bytes).await?;

        let region = owner.register(bytes.len() + 9, Access::empty()).await?;
        region.copy_from(9, bytes)?;
        deliver(a.peer.send(region.slice(9..)?), b, bytes).await?;
    }

    a.peer.send_slice(bytes).await?;
    let echo = b.peer.send(b.message().await?);
    let message = deliver(echo.completion(CompletionLevel::Transmitted), a, bytes).await?;
    assert_same(&Bytes::from(message), bytes);
    Ok(())
}

async fn every_size_arrives_whole(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::pooled(4 * MIB, 2)).await?;
    let provider = a.domain().provider();
    let most = provider.max_message_size().min(4 * MIB);
    // Where this library or a provider changes its method.
    let edges = [
        1,
        64,
        provider.inject_size(),
        4 * KIB,
        16 * KIB,
        128 * KIB,
        MIB,
        most,
    ];
    let sizes = edges
        .into_iter()
        .flat_map(|edge| edge.saturating_sub(1)..=edge + 1);
    for len in sizes.filter(|&len| len <= most) {
        let bytes = pattern(len, len);
        let (sent, message) = tokio::join!(a.peer.send_slice(&bytes), b.message());
        sent?;
        let message = message?;
        assert_eq!(message.envelope().size(), len);
        assert_same(&Vec::from(message), &bytes);
        deliver(a.peer.send(bytes.clone()), &b, &bytes).await?;
    }
    Ok(())
}

async fn options_take_effect_or_are_refused(row: Row) -> Outcome {
    use CompletionLevel::{Delivered, Injected, Transmitted};
    let (a, b) = row.pair().await?;
    for len in [0, 8, at_most(row, 64 * KIB)] {
        let bytes = pattern(len, len);
        let send = || a.peer.send(bytes.clone());
        for level in [Injected, Transmitted, Delivered] {
            if level == Delivered && !reliable(&row) {
                assert_fails(send().completion(level).await, ErrorKind::Unsupported);
            } else {
                deliver(send().completion(level), &b, &bytes).await?;
            }
        }

        let bits = 8 * row.immediate_size() as u32;
        if bits == 0 {
            assert_fails(send().immediate(1).await, ErrorKind::Unsupported);
            continue;
        }
        if let Some(too_wide) = 1_u64.checked_shl(bits) {
            assert_fails(send().immediate(too_wide).await, ErrorKind::InvalidInput);
        }
        for value in [Some(0), Some(u64::MAX >> (64 - bits)), None] {
            let send = value
                .into_iter()
                .fold(send(), |send, value| send.immediate(value));
            send.await?;
            let message = b.message().await?;
            assert_same(&message, &bytes);
            let envelope = message.envelope();
            assert_eq!((envelope.immediate(), envelope.tag()), (value, None));
        }
    }
    let arrival = b.domain().arrivals().recv().now_or_never();
    assert!(arrival.is_none(), "only writes give arrivals");
    Ok(())
}

async fn a_message_over_the_limit_is_refused(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let limit = a.domain().provider().max_message_size();
    let bytes = Bytes::from(vec![0; limit + 1]);

    let refusal = a.peer.send(bytes.clone()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::MessageTooLarge);
    for word in ["send", row.provider, &limit.to_string()] {
        assert!(refusal.to_string().contains(word), "{refusal}");
    }
    assert!(refusal.into_buffer().is_some());

    let halves = vec![bytes.slice(..limit / 2), bytes.slice(limit / 2..)];
    assert_fails(
        a.peer.send_vectored(halves).await,
        ErrorKind::MessageTooLarge,
    );
    assert_fails(a.peer.send_slice(&bytes).await, ErrorKind::MessageTooLarge);
    assert_fails(a.peer.try_send(bytes), ErrorKind::MessageTooLarge);
    ping(&a, &b).await
}
