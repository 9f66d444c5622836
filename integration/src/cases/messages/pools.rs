//! An endpoint's pool of receives, and a domain's pool of buffers.

use std::pin::pin;

use fabric_async::{ErrorKind, Filter, ReceiveBuffers};
use futures::{StreamExt, poll};

use super::{KIB, assert_fails, assert_same, at_most, multi_receive, numbered, pair_into, post};
use crate::harness::{End, Link, Outcome, Row, cases, connected, every_row, reliable, tcp};

cases! {
    every_row => [bad_settings_are_refused, messages_stream_until_shutdown],
    reliable => [one_buffer_serves_a_reader_that_falls_behind],
    multi_receive => [shared_buffers_are_reused_without_loss],
    tcp => [buffers_are_charged_by_class_and_awaited_in_order, kept_messages_outlast_the_pools_limit],
}

async fn bad_settings_are_refused(row: Row) -> Outcome {
    let mut link = Link::on(row.domain()?);
    let too_deep = link.domain.provider().receive_depth() + 1;
    let mut bad = vec![
        ReceiveBuffers::pooled(KIB, 0),
        ReceiveBuffers::pooled(KIB, too_deep),
    ];
    if multi_receive(&row) {
        bad.extend(
            [(0, KIB, 2), (KIB + 1, KIB, 2), (64, KIB, 0)]
                .map(|(a, b, c)| ReceiveBuffers::multi(a, b, c)),
        );
    }
    for receives in bad {
        link.receives = receives;
        let opened = match connected(&row) {
            true => link.listen(row).await.map(drop),
            false => link.endpoint().await.map(drop),
        };
        assert_fails(opened, ErrorKind::InvalidInput);
    }
    if link.domain.provider().max_message_size() > 1 << 60 {
        link.receives = ReceiveBuffers::pooled(usize::MAX, 1);
        assert_fails(row.join(&link, &link).await, ErrorKind::Exhausted);
    }
    Ok(())
}

async fn messages_stream_until_shutdown(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let refusal = assert_fails(
        post(&b, 8, Filter::untagged()).await,
        ErrorKind::InvalidInput,
    );
    assert!(refusal.to_string().contains("caller_posted"), "{refusal}");

    let mut messages = match connected(&row) {
        true => b.connection().messages(),
        false => b.endpoint().messages(),
    };
    for number in 0..40 {
        assert!(poll!(messages.next()).is_pending());
        let sent = a
            .peer
            .send(numbered(number, at_most(row, number * 100)))
            .await?;
        assert_same(&messages.next().await.expect("there is more")?, &sent);
    }
    let (end, closed) = tokio::join!(messages.next(), b.shutdown());
    closed?;
    assert!(end.is_none() && messages.next().await.is_none());
    Ok(())
}

/// Starts all the sends before the first receive, and keeps every message until the last has come.
async fn burst(a: &End, b: &End, count: usize, len: fn(usize) -> usize) -> Outcome {
    let message = |number| numbered(number, len(number));
    let sends: Vec<_> = (0..count)
        .map(|at| a.peer.send(message(at)).start())
        .collect();
    let mut kept = Vec::new();
    for _ in 0..count {
        kept.push(b.message().await?);
    }
    for (number, kept) in kept.iter().enumerate() {
        assert_same(kept, &message(number));
    }
    futures::future::try_join_all(sends).await?;
    Ok(())
}

async fn one_buffer_serves_a_reader_that_falls_behind(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::pooled(3000, 1)).await?;
    burst(&a, &b, row.repeats(600), |_| 8).await?;
    burst(&a, &b, row.repeats(300), |number| {
        [0, 64, 65, 3000][number % 4]
    })
    .await
}

async fn shared_buffers_are_reused_without_loss(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::multi(32 * KIB, 48 * KIB, 2)).await?;
    for number in 0..row.repeats(400) {
        let sent = a.peer.send(numbered(number, number % 4 * KIB)).await?;
        assert_same(&b.message().await?, &sent);
    }
    burst(&a, &b, row.repeats(2000), |number| number * 37 % 1025).await?;
    burst(&a, &b, 40, |number| {
        [32 * KIB, 4, 0, 17 * KIB, 9][number % 5]
    })
    .await
}

async fn buffers_are_charged_by_class_and_awaited_in_order(row: Row) -> Outcome {
    let domain = row.domain_builder().pool_limit(4 * KIB).build()?;
    assert_fails(domain.buffer(4 * KIB + 1).await, ErrorKind::Exhausted);
    assert_fails(domain.try_buffer(usize::MAX), ErrorKind::Exhausted);
    assert!(domain.buffer(0).await?.is_empty());

    // Each of these takes half of the limit.
    let (mut first, second) = (domain.buffer(KIB + 1).await?, domain.try_buffer(2 * KIB)?);
    assert_fails(domain.try_buffer(1), ErrorKind::WouldBlock);
    assert_eq!((first.len(), first.capacity()), (KIB + 1, KIB + 1));
    first.truncate(3);
    assert_fails(first.set_len(KIB + 2), ErrorKind::InvalidInput);
    assert_eq!(first.len(), 3);

    let mut quitter = Box::pin(domain.buffer(4 * KIB));
    let (mut large, mut small) = (pin!(domain.buffer(4 * KIB)), pin!(domain.buffer(1)));
    assert!(poll!(&mut quitter).is_pending());
    assert!(poll!(&mut large).is_pending() && poll!(&mut small).is_pending());
    drop((second, quitter));
    assert!(
        poll!(&mut small).is_pending(),
        "it would fit, but came later"
    );
    drop(first);
    drop(large.await?);
    let _small = small.await?;
    let start = domain.try_buffer(KIB + 1)?.as_ptr();
    assert_eq!(domain.try_buffer(2 * KIB)?.as_ptr(), start, "it is reused");

    let (waited, ()) = tokio::join!(domain.buffer(4 * KIB), domain.shutdown());
    assert_fails(waited, ErrorKind::Closed);
    assert_fails(domain.try_buffer(1), ErrorKind::Closed);
    Ok(())
}

async fn kept_messages_outlast_the_pools_limit(row: Row) -> Outcome {
    let link = Link::on(row.domain_builder().pool_limit(256 * KIB).build()?);
    let (a, b) = row.join(&link, &link).await?;
    burst(&a, &b, 60, |number| [60 * KIB, 500][number % 2]).await?;
    // All of the limit is free again.
    link.domain.try_buffer(256 * KIB)?;
    Ok(())
}
