//! What a domain's metrics count.

use fabric_async::{Access, ErrorKind, Filter, Metrics, ReceiveBuffers};

use super::{assert_fails, at_most, deliver, numbered, pair_into, peek_until_found, peeks, post};
use crate::cases::memory::until;
use crate::harness::{Outcome, Row, Suite, cases, every_row, rma, tcp};

cases! {
    every_row => [messages_and_their_bytes_are_counted_once, a_running_domain_is_listed],
    rma => [reads_writes_and_regions_are_counted],
    peeks => [a_peek_receives_nothing],
    tcp => [a_failure_is_counted, metrics_export_by_name],
}

async fn messages_and_their_bytes_are_counted_once(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    // Enough small ones for an injected send to ask for a completion.
    let sizes = [[8; 200].as_slice(), &[0, 500, at_most(row, 50_000)]].concat();
    for &size in &sizes {
        let message = numbered(size, size);
        deliver(a.peer.send(message.clone()), &b, &message).await?;
    }
    let wanted = (sizes.len() as u64, sizes.iter().sum::<usize>() as u64);
    let (sender, receiver) = (a.domain().metrics(), b.domain().metrics());
    assert_eq!((sender.messages_sent(), sender.bytes_sent()), wanted);
    assert_eq!(
        (receiver.messages_received(), receiver.bytes_received()),
        wanted
    );
    assert_eq!(
        (sender.messages_received(), receiver.messages_sent()),
        (0, 0)
    );
    assert_eq!((sender.endpoints(), sender.errors()), (1, 0));
    until(|| {
        let now = a.domain().metrics();
        now.pending_transfers() == 0 && now.sleeps() > 0
    })
    .await;
    Ok(())
}

async fn a_running_domain_is_listed(row: Row) -> Outcome {
    let domain = row.domain()?;
    let id = domain.metrics().domain_id();
    let listed = || {
        fabric_async::metrics()
            .into_iter()
            .find(|one| one.domain_id() == id)
    };
    let provider = listed().map(|metrics| metrics.provider().to_string());
    assert_eq!(provider, Some(domain.provider().to_string()));
    domain.shutdown().await;
    assert!(listed().is_none());
    Ok(())
}

async fn reads_writes_and_regions_are_counted(row: Row) -> Outcome {
    const LEN: usize = 1 << 16;
    let (a, b) = row.pair().await?;
    let registered = || b.domain().metrics().registered_bytes();
    let before = registered();
    let region = b.register(LEN, Access::all()).await?;
    // Where local buffers need one too, a region has a second registration.
    let most = if row.suite == Suite::Software { 1 } else { 2 };
    let added = (registered() - before) as usize;
    assert!([LEN, most * LEN].contains(&added), "{added}");

    a.peer.write(vec![1; 3000], region.remote()).await?;
    a.peer
        .read(Vec::with_capacity(LEN), region.remote())
        .await?;
    let metrics = a.domain().metrics();
    assert_eq!((metrics.writes(), metrics.bytes_written()), (1, 3000));
    assert_eq!((metrics.reads(), metrics.bytes_read()), (1, LEN as u64));
    assert_eq!(metrics.messages_sent(), 0);

    drop(region);
    assert_eq!(registered(), before);
    if row.provider == "tcp" {
        assert_eq!(b.domain().metrics().held_back_bytes(), 0);
    }
    Ok(())
}

async fn a_peek_receives_nothing(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    a.peer.send("seen").tag(7).await?;
    peek_until_found(&b, Filter::tag(7)).await?;
    assert_eq!(b.domain().metrics().messages_received(), 0);
    post(&b, 16, Filter::tag(7)).await?;
    assert_eq!(b.domain().metrics().bytes_received(), 4);
    Ok(())
}

async fn a_failure_is_counted(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    let receive = post(&b, 4, Filter::untagged());
    a.peer.send("too long").await?;
    assert_fails(receive.await, ErrorKind::MessageTooLarge);
    assert_eq!(b.domain().metrics().errors(), 1);

    let (a, b) = row.pair().await?;
    let revoked = b.register(64, Access::all()).await?.remote();
    assert!(a.peer.read(Vec::with_capacity(64), revoked).await.is_err());
    assert_eq!(a.domain().metrics().errors(), 1);
    Ok(())
}

async fn metrics_export_by_name(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    deliver(a.peer.send("hello"), &b, b"hello").await?;
    let metrics: Metrics = a.domain().metrics();
    let named = |name| metrics.iter().find(|metric| metric.name() == name);
    let sent = named("bytes_sent").expect("it is listed");
    assert_eq!((sent.value(), sent.is_counter()), (5, true));
    assert_eq!(sent.description(), "Bytes in the messages sent.");
    assert_eq!(named("endpoints").map(|one| one.is_counter()), Some(false));

    let json = serde_json::to_value(&metrics)?;
    assert_eq!(
        (&json["provider"], &json["bytes_sent"]),
        (&"tcp".into(), &5.into())
    );
    Ok(())
}
