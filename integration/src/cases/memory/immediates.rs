//! Writes with immediate data, and their arrivals at the target.

use std::pin::pin;

use fabric_async::CompletionLevel::{Delivered, Injected, Transmitted};
use fabric_async::ErrorKind::{AddrInUse, Closed, Exhausted, InvalidInput};
use fabric_async::{Access, Filter, Ordering, PostedReceive, ReceiveBuffers, Region, Transfer};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};

use super::{BRIEF, PAGE, TABLE, assert_fails, assert_same, beyond_one_message, exposed, until};
use crate::cases::pattern;
use crate::harness::{End, Outcome, Row, cases, rma};

cases! {
    rma => [
        arrivals_carry_their_value_to_the_stream_or_its_holder,
        a_small_write_is_injected_from_a_slice,
        the_librarys_own_values_are_refused,
        a_split_or_scattered_write_arrives_once_and_last,
        many_arrivals_leave_pooled_receives_intact,
        arrivals_leave_posted_receives_in_their_order,
    ],
    |row| row.provider == "local" => [arrivals_end_with_their_scope_whatever_its_error],
}

async fn arrivals_end_with_their_scope_whatever_its_error(row: Row) -> Outcome {
    let (a, _b) = row.pair().await?;
    let (endpoint, scope) = a.endpoint().restricted(1, |_| false)?;
    scope.fail(fabric_async::Error::new(Exhausted, "on purpose"));
    let mut arrivals = endpoint.domain().arrivals();
    assert_fails(arrivals.try_next().await, Exhausted);
    assert!(arrivals.next().await.is_none());
    Ok(())
}

async fn a_small_write_is_injected_from_a_slice(row: Row) -> Outcome {
    let (a, b, region) = exposed(row, 2 * PAGE).await?;
    let (remote, most) = (region.remote(), a.domain().provider().inject_size());
    let inject = |bytes: &[u8], to, immediate| a.peer.inject_write(bytes, to, immediate);
    assert_fails(inject(b"abc", remote.slice(..2)?, None), InvalidInput);
    assert!(!inject(&pattern(0, most + 1), remote, Some(1))?);

    // It is refused while the provider is still connecting, or waits for its peer's credits.
    a.peer.write("\0", remote).await?;
    if row.provider == "cxi" {
        assert!(!inject(&pattern(1, most), remote, Some(2))?);
        a.peer.write(pattern(1, most), remote).immediate(2).await?;
    } else {
        until(|| inject(&pattern(1, most), remote, Some(2)).expect("it is in range")).await;
    }
    assert_eq!(b.domain().arrivals().recv().await?, 2);
    assert_same(
        &region.to_vec()[..=most],
        &[pattern(1, most), vec![0]].concat(),
    );
    until(|| inject(b"plain", remote, None).expect("it is in range")).await;
    until(|| region.to_vec().starts_with(b"plain")).await;
    Ok(())
}

async fn arrivals_carry_their_value_to_the_stream_or_its_holder(row: Row) -> Outcome {
    let (a, b, region) = exposed(row, 32 * PAGE).await?;
    let (remote, domain, mut arrivals) = (region.remote(), b.domain(), b.domain().arrivals());
    let widest = u64::MAX >> (64 - 8 * row.immediate_size());
    for (level, value) in [(Injected, 0), (Transmitted, 7), (Delivered, widest)] {
        for len in [0, 8, region.len()] {
            let data = pattern(len % 97 + value as u8 as usize, len);
            let write = a.peer.write(data.clone(), remote).completion(level);
            let write = write.immediate(value).start();
            assert_eq!(arrivals.try_next().await?, Some(value), "{level:?}, {len}");
            assert_same(&region.slice(..len)?.to_vec(), &data);
            write.await?;
        }
    }

    let notify = |value| a.peer.write("x", remote).immediate(value);
    if let Some(too_wide) = widest.checked_add(1) {
        assert_fails(notify(too_wide).await, InvalidInput);
        assert_fails(domain.reserve_immediate(too_wide), InvalidInput);
    }
    let read = a.peer.read(vec![0], remote.slice(..1)?);
    assert_fails(read.immediate(1).await, InvalidInput);

    // Neither a plain write nor a message is an arrival, and early ones are counted.
    let assigned = domain.assign_immediate();
    a.peer.write("x", remote).await?;
    a.peer.send("x").immediate(5).await?;
    b.message().await?;
    for value in [5, assigned.value(), 5, assigned.value()] {
        notify(value).await?;
    }
    assigned.wait(2).await?;
    let five = domain.reserve_immediate(5)?;
    assert_eq!((five.pending(), assigned.pending()), (2, 0));
    assert_fails(domain.reserve_immediate(5), AddrInUse);
    assert_fails(domain.reserve_immediate(assigned.value()), AddrInUse);
    assert_ne!(domain.assign_immediate().value(), assigned.value());

    // A wait that is given up takes nothing.
    assert!(futures::poll!(pin!(five.wait(3))).is_pending());
    tokio::try_join!(five.wait(3), async { Ok(notify(5).await?) })?;
    drop(five);
    notify(5).await?;
    assert_eq!(arrivals.recv().await?, 5);

    let (last, end, ()) = tokio::join!(assigned.wait(1), arrivals.next(), domain.shutdown());
    assert_fails(last, Closed);
    assert!(end.is_none());
    Ok(())
}

async fn the_librarys_own_values_are_refused(row: Row) -> Outcome {
    let (a, b, region) = exposed(row, PAGE).await?;
    let write = |value| a.peer.write("x", region.remote()).immediate(value);
    for own in [0xFA00_0000, 0xFAFF_FFFF] {
        assert_fails(write(own).await, InvalidInput);
        assert_fails(
            a.peer.inject_write(b"x", region.remote(), Some(own)),
            InvalidInput,
        );
        assert_fails(b.domain().reserve_immediate(own), InvalidInput);
    }
    for free in [0xF9FF_FFFF, 0xFB00_0000] {
        write(free).await?;
        assert_eq!(b.domain().arrivals().recv().await?, free);
    }
    Ok(())
}

async fn a_split_or_scattered_write_arrives_once_and_last(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let (pages, split) = (row.repeats(10_000), beyond_one_message(&a));
    let len = split.max(pages * PAGE);
    let source = a.register(len, Access::empty()).await?;
    let target = b.register(len, Access::WRITE).await?;
    let fill = |seed, len| {
        let data = pattern(seed, len);
        source.copy_from(0, &data).map(|()| data)
    };

    let (data, write) = (fill(0, split)?, source.slice(..split)?);
    check_arrival(&b, a.peer.write(write, target.remote()), &target, data).await?;

    // The many small batches give a reordering more chances to show at the very end.
    let counts = [pages].into_iter().chain([8].repeat(row.repeats(40)));
    for (round, count) in counts.enumerate() {
        let (data, mut batch) = (fill(round + 1, count * PAGE)?, a.peer.batch());
        for turn in 0..count {
            // 7919 is prime, so this visits each page once.
            let start = turn * 7919 % count * PAGE;
            let to = target.remote().slice(start..)?;
            batch = batch.write(source.slice(start..start + PAGE)?, to);
        }
        let level = [Injected, Delivered][round % 2];
        check_arrival(&b, batch.build().completion(level), &target, data).await?;
    }

    // With several keys, and a last part that is empty.
    let (data, other) = (fill(99, PAGE)?, b.register(1, Access::WRITE).await?);
    let batch = a.peer.batch().write(data.clone(), target.remote());
    let batch = batch.write(Vec::new(), other.remote());
    check_arrival(&b, batch.build(), &target, data).await?;

    a.peer.write("", target.remote()).immediate(2).await?;
    assert_eq!(b.domain().arrivals().recv().await?, 2, "one came twice");
    Ok(())
}

/// Runs `write` with an immediate, at whose arrival `target` must start with `expected`.
async fn check_arrival<B: Send + Sync + Unpin>(
    end: &End,
    write: Transfer<B>,
    target: &Region,
    expected: Vec<u8>,
) -> Outcome {
    let (arrivals, written) = (end.domain().arrivals(), target.slice(..expected.len())?);
    // On the domain's own thread, nothing more lands between the arrival and the copy.
    let seen = (end.domain()).spawn(async move { (arrivals.recv().await, written.to_vec()) });
    write.immediate(1).await?;
    let (value, bytes) = seen.await?;
    assert_eq!(value?, 1);
    assert_same(&bytes, &expected);
    Ok(())
}

async fn many_arrivals_leave_pooled_receives_intact(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    a.peer.send("before").await?;
    flood(&a, &b).await?;
    a.peer.send("after").await?;
    assert_eq!(*b.message().await?, *b"before");
    assert_eq!(*b.message().await?, *b"after");
    Ok(())
}

async fn arrivals_leave_posted_receives_in_their_order(row: Row) -> Outcome {
    let posted = ReceiveBuffers::caller_posted();
    let (a, b) = row.pair_with(|link| link.receives = posted).await?;
    let receive = || b.recv_matching(vec![0; 8], Filter::untagged());
    let region = b.register(1, Access::WRITE).await?;
    let mut write = a.peer.write("x", region.remote()).immediate(1).start();
    if row.says_yes(TABLE, "Arrival needs a receive") {
        assert!(tokio::time::timeout(BRIEF, &mut write).await.is_err());
    } else {
        until(|| region.to_vec() == b"x").await;
    }
    let [first, second, third] = [receive(), receive(), receive()];
    write.await?;
    assert_eq!(b.domain().arrivals().recv().await?, 1);

    // Each message goes to the oldest receive, even if an arrival has used that up meanwhile.
    let expect = async |receive: PostedReceive<Vec<u8>>, text: &'static str| {
        a.peer.send(text).await?;
        let received = receive.await?.expect("it is open");
        assert_eq!(received.buffer(), text.as_bytes());
        anyhow::Ok(())
    };
    expect(first, "first").await?;
    let fourth = receive();
    expect(second, "second").await?;
    flood(&a, &b).await?;
    expect(third, "third").await?;
    expect(fourth, "fourth").await
}

/// On verbs each arrival uses up a posted receive, and these are more than can be posted.
async fn flood(a: &End, b: &End) -> Outcome {
    const COUNT: u64 = 500;
    let region = b.register(1, Access::WRITE).await?;
    let writes = (0..COUNT).map(|value| {
        let level = [Injected, Delivered][value as usize % 2];
        let write = a.peer.write("x", region.remote());
        write.immediate(value).completion(level)
    });
    try_join_all(writes).await?;
    let arrivals = b.domain().arrivals().take(COUNT as usize);
    let mut values: Vec<_> = arrivals.try_collect().await?;
    if !(a.domain().provider().ordering()).contains(Ordering::WRITE_AFTER_WRITE) {
        values.sort_unstable();
    }
    assert_eq!(values, Vec::from_iter(0..COUNT));
    Ok(())
}
