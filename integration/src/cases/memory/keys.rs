//! What happens when only the target can tell that an access is wrong.

use std::time::Instant;

use fabric_async::{Access, Error, ErrorKind, Region, RemoteRegion};

use super::{BRIEF, PAGE, TABLE, has_atomics, limit_for, read_all};

use crate::harness::{End, Link, Outcome, Row, cases, connected, rma};

cases! {
    rma => [
        a_refused_read_ends_as_the_book_says,
        a_refused_write_ends_as_the_book_says,
        a_batch_that_fails_in_part_gives_no_arrival,
    ],
    has_offsets => [an_offset_that_would_wrap_at_the_target_is_refused],
    has_atomics => [a_refused_atomic_ends_as_the_book_says],
}

fn has_offsets(row: &Row) -> bool {
    rma(row) && !row.provider.starts_with("verbs") && row.provider != "efa"
}

async fn an_offset_that_would_wrap_at_the_target_is_refused(row: Row) -> Outcome {
    let (a, _b, region) = super::exposed(row, PAGE).await?;
    let start = region.as_ptr().addr() as u64;
    let wrapping = (start + 8).wrapping_neg();
    let remote = RemoteRegion::new(region.remote().key(), wrapping, 8, Access::READ_WRITE)?;
    let refused = ErrorKind::InvalidInput;
    super::assert_fails(a.peer.write("12345678", remote).await, refused);
    super::assert_fails(a.peer.inject_write(b"12345678", remote, None), refused);
    super::assert_fails(a.peer.read(vec![0; 8], remote).await, refused);
    if has_atomics(&row) {
        super::assert_fails(a.peer.atomic::<u64>(remote).load().await, refused);
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Read,
    Write,
    Atomic,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    WrongKey,
    Revoked,
    /// The key is that of a dropped region, and the address that of its successor.
    OldKey,
    OutOfBounds,
    NoReadRight,
    NoWriteRight,
}

/// The region is the first half of a page, so an access beyond it stays within our memory.
const LEN: usize = PAGE / 2;
const SECRET: u8 = 0x5e;

async fn a_refused_read_ends_as_the_book_says(row: Row) -> Outcome {
    try_every_fault(row, Call::Read, "Refused read").await
}

async fn a_refused_write_ends_as_the_book_says(row: Row) -> Outcome {
    try_every_fault(row, Call::Write, "Refused write").await
}

async fn a_refused_atomic_ends_as_the_book_says(row: Row) -> Outcome {
    try_every_fault(row, Call::Atomic, "Refused atomic").await
}

async fn a_batch_that_fails_in_part_gives_no_arrival(row: Row) -> Outcome {
    let promise = row.cell(TABLE, "Refused write");
    let (a, b) = row.pair_with(|link| link.timeout = BRIEF).await?;
    let sound = b.register(8, Access::READ_WRITE).await?;
    read_all(&a, sound.remote()).await?;

    let (_region, revoked) = forge(&b, Fault::Revoked).await?;
    let arrival = b.domain().assign_immediate();
    let batch = a.peer.batch().write("x", revoked).write("", sound.remote());
    let batch = batch.build().immediate(arrival.value());
    let outcome = batch.timeout(limit_for(promise, "TimedOut")).await;
    assert_eq!(outcome.is_ok(), promise.starts_with("false success"));
    if outcome.is_err() {
        state_of_link(row, &a, &sound, promise).await;
        assert_eq!(arrival.pending(), 0);
    }
    Ok(())
}

async fn try_every_fault(row: Row, call: Call, column: &str) -> Outcome {
    use Fault::*;
    let promise = row.cell(TABLE, column);
    let mut links = [Link::on(row.domain()?), Link::on(row.domain()?)];
    links[0].timeout = limit_for(promise, "TimedOut");

    let (mut pair, mut surprises) = (None, Vec::new());
    for fault in [
        WrongKey,
        Revoked,
        OldKey,
        OutOfBounds,
        NoWriteRight,
        NoReadRight,
    ] {
        let is_checked = match (call, fault) {
            (Call::Read, NoWriteRight) | (Call::Write, NoReadRight) => continue,
            (Call::Atomic, NoReadRight) => row.says_yes(TABLE, "Fetch checks READ"),
            _ => true,
        };
        let (a, b) = match pair.take() {
            Some(pair) => pair,
            None => row.join(&links[0], &links[1]).await?,
        };
        let sound = b.register(8, Access::READ).await?;
        read_all(&a, sound.remote()).await?;

        let (region, forged) = forge(&b, fault).await?;
        let outcome = attempt(&a, call, forged).await;
        // SAFETY: `forge` filled this page, and the call is over or was turned away.
        let page = unsafe { std::slice::from_raw_parts(region.as_ptr(), PAGE) };
        let took_effect =
            page != [SECRET; PAGE] || outcome.as_ref().is_ok_and(|seen| *seen == [SECRET; 8]);
        let ending = outcome.map_or_else(
            |error| format!("{:?}", error.kind()),
            |_| "false success".into(),
        );
        let link = state_of_link(row, &a, &sound, promise).await;
        let found = format!("{ending}, link {link}");

        if took_effect == is_checked || is_checked && found != promise {
            surprises.push(format!("{fault:?}: {found}; took effect: {took_effect}"));
        }
        pair = (link == "works").then_some((a, b));
    }
    assert!(surprises.is_empty(), "{surprises:#?}");
    Ok(())
}

/// A region, and a handle to eight bytes that passes every local check but has `fault`.
async fn forge(target: &End, fault: Fault) -> anyhow::Result<(Region, RemoteRegion)> {
    let old = target.register(LEN, Access::READ_WRITE).await?.remote();
    let access = match fault {
        Fault::NoReadRight => Access::WRITE,
        Fault::NoWriteRight => Access::READ,
        _ => Access::READ_WRITE,
    };
    let region = target.register(LEN, access).await?;
    // SAFETY: the library maps whole pages, and nobody else knows of this one yet.
    unsafe { region.as_ptr().write_bytes(SECRET, PAGE) };
    let (mut key, mut address) = (region.remote().key(), region.remote().address());
    match fault {
        Fault::WrongKey => key ^= 0x55 << 24,
        Fault::Revoked => region.slice(..1)?.revoke(),
        Fault::OldKey => key = old.key(),
        Fault::OutOfBounds => address += LEN as u64,
        Fault::NoReadRight | Fault::NoWriteRight => {}
    }
    let forged = RemoteRegion::new(key, address, 8, Access::READ_WRITE)?;
    Ok((region, forged))
}

/// Gives what the call saw of the target's memory.
async fn attempt(from: &End, call: Call, at: RemoteRegion) -> Result<Vec<u8>, Error> {
    Ok(match call {
        Call::Read => from.peer.read(vec![7; 8], at).await?,
        Call::Write => from.peer.write(vec![7; 8], at).await?,
        Call::Atomic => Vec::from(from.peer.atomic(at).fetch_add(7_u64).await?.to_ne_bytes()),
    })
}

async fn state_of_link(row: Row, from: &End, sound: &Region, promise: &str) -> &'static str {
    let (limit, patience) = (limit_for(promise, "stuck"), limit_for(promise, "closed"));
    let start = Instant::now();
    loop {
        let read = from.peer.read(vec![7; 8], sound.remote()).timeout(limit);
        match read.await {
            Ok(bytes) if bytes == [0; 8] => return "works",
            Ok(_) => return "corrupt",
            Err(error) if error.kind() == ErrorKind::TimedOut => return "stuck",
            Err(_) if connected(&row) || start.elapsed() > patience => return "closed",
            // Until the provider notices that it must reconnect, transfers go to the old link.
            Err(_) => tokio::task::yield_now().await,
        }
    }
}
