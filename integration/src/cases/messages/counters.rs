//! Counters: what they count, and waiting for them.

use std::pin::pin;

use fabric_async::{Access, Capabilities, Counter, CounterEvents, ErrorKind, ReceiveBuffers};
use futures::poll;

use super::{BOOK, KIB, assert_fails, deliver, numbered, ping};
use crate::harness::{Link, Outcome, Row, cases};

cases! {
    has_counters => [each_event_is_counted_once, a_failure_ends_the_wait, misuse_is_refused],
    lacks_counters => [a_counter_is_refused],
}

pub(in crate::cases) fn has_counters(row: &Row) -> bool {
    row.says_yes(BOOK, "Local counters")
}

fn lacks_counters(row: &Row) -> bool {
    !has_counters(row)
}

fn count(link: &mut Link, events: CounterEvents) -> fabric_async::Result<Counter> {
    let counter = link.domain.counter()?;
    link.counters.push((events, counter.clone()));
    Ok(counter)
}

async fn each_event_is_counted_once(row: Row) -> Outcome {
    let (mut near, mut far) = (Link::on(row.domain()?), Link::on(row.domain()?));
    let mut expected = vec![
        ("send", count(&mut near, CounterEvents::SEND)?, 6),
        ("recv", count(&mut far, CounterEvents::RECV)?, 6),
        ("write", count(&mut near, CounterEvents::WRITE)?, 3),
        ("read", count(&mut near, CounterEvents::READ)?, 2),
    ];
    if row.has(Capabilities::RMA_EVENT) {
        expected.push((
            "remote write",
            count(&mut far, CounterEvents::REMOTE_WRITE)?,
            3,
        ));
        expected.push((
            "remote read",
            count(&mut far, CounterEvents::REMOTE_READ)?,
            2,
        ));
    }
    let (a, b) = row.join(&near, &far).await?;
    let region = b.register(64 * KIB, Access::READ_WRITE).await?;
    let wait = |(_, counter, total): &(_, Counter, u64)| {
        let (counter, total) = (counter.clone(), *total);
        tokio::spawn(async move { counter.wait(total).await })
    };
    let waiters: Vec<_> = expected.iter().map(wait).collect();

    for len in [0, 8, 8, 300, 5000, 60 * KIB] {
        deliver(a.peer.send(numbered(1, len)), &b, &numbered(1, len)).await?;
    }
    for len in [8, 5000, 60 * KIB] {
        a.peer.write(vec![1; len], region.remote()).await?;
    }
    for len in [8, 60 * KIB] {
        a.peer
            .read(vec![0; len], region.remote().slice(..len)?)
            .await?;
    }
    for (waiter, (name, counter, total)) in waiters.into_iter().zip(&expected) {
        let waited = waiter.await??;
        assert_eq!((counter.count()?, counter.errors()?), (*total, 0), "{name}");
        assert_eq!(waited, *total, "{name}");
    }

    let received = &expected[1].1;
    assert_eq!(received.wait(0).await?, 6);
    let mut waiting = pin!(received.wait(100));
    assert!(poll!(&mut waiting).is_pending());
    received.set(99)?;
    ping(&a, &b).await?;
    assert_eq!(waiting.await?, 100);

    a.shutdown().await?;
    let writes = 3 + u64::from(row.says_yes(BOOK, "Closing counts as a write"));
    assert_eq!(
        (expected[0].1.count()?, expected[2].1.count()?),
        (7, writes)
    );
    Ok(())
}

async fn a_failure_ends_the_wait(row: Row) -> Outcome {
    let mut far = Link::on(row.domain()?);
    far.receives = ReceiveBuffers::pooled(8, 2);
    let counter = count(&mut far, CounterEvents::RECV)?;
    let (a, b) = row.join(&Link::on(row.domain()?), &far).await?;
    let mut waiting = pin!(counter.wait(1));
    assert!(poll!(&mut waiting).is_pending());
    let _send = a.peer.send("more than eight bytes").start();
    assert_fails(b.recv().await, ErrorKind::MessageTooLarge);
    if row.cell(BOOK, "An oversized message counts as") == "success" {
        assert_eq!((waiting.await?, counter.errors()?), (1, 0));
    } else {
        assert_fails(waiting.await, ErrorKind::Other);
        assert_eq!((counter.count()?, counter.errors()?.min(1)), (0, 1));
    }
    Ok(())
}

async fn misuse_is_refused(row: Row) -> Outcome {
    let mut link = Link::on(row.domain()?);
    let counter = count(&mut link, CounterEvents::SEND | CounterEvents::RECV)?;
    let mut elsewhere = link.clone();
    elsewhere.domain = row.domain()?;
    assert_fails(
        row.join(&elsewhere, &elsewhere).await,
        ErrorKind::InvalidInput,
    );
    count(&mut link, CounterEvents::RECV)?;
    assert_fails(row.join(&link, &link).await, ErrorKind::InvalidInput);

    let (waited, ()) = tokio::join!(counter.wait(1), link.domain.shutdown());
    assert_fails(waited, ErrorKind::Closed);
    assert_fails(counter.count(), ErrorKind::Closed);
    assert_fails(counter.set(1), ErrorKind::Closed);
    Ok(())
}

async fn a_counter_is_refused(row: Row) -> Outcome {
    let mut link = Link::on(row.domain()?);
    assert_fails(
        count(&mut link, CounterEvents::SEND),
        ErrorKind::Unsupported,
    );
    Ok(())
}
