//! When exposed memory is let go of, and what a peer can still reach by then.

use std::sync::atomic::Ordering;
use std::sync::mpsc;

use bytes::Bytes;
use fabric_async::{Access, Capabilities, ErrorKind, JoinHandle, TransferResult};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::sync::oneshot;

use super::{BRIEF, PAGE, TABLE, Watch, assert_fails, assert_same, limit_for, read_all, until};
use crate::cases::connections::support::block_thread_of;
use crate::harness::{End, Link, Outcome, Row, cases, rma};

cases! {
    rma => [
        writes_in_flight_miss_what_replaces_a_dropped_region,
        writes_in_flight_survive_a_revocation,
        dropped_regions_are_quarantined_up_to_the_limit,
        a_released_region_is_not_quarantined,
        a_revocation_ends_when_the_domain_says,
        a_second_revocation_waits_for_the_first,
    ],
    |row| rma(row) && row.cell(TABLE, "Quarantines") == "while in use" => [
        a_region_that_is_dropped_under_a_read_is_freed_after_it,
        a_region_that_is_dropped_under_a_write_is_freed_after_it,
        a_region_that_is_dropped_under_a_transfer_is_freed_with_its_link,
    ],
    shm => [a_write_in_pieces_survives_a_revocation_between_two],
}

fn shm(row: &Row) -> bool {
    row.provider == "shm"
}

async fn writes_in_flight_miss_what_replaces_a_dropped_region(row: Row) -> Outcome {
    withdraw_under_writes(row, true).await
}

async fn writes_in_flight_survive_a_revocation(row: Row) -> Outcome {
    withdraw_under_writes(row, false).await
}

async fn withdraw_under_writes(row: Row, drops_it: bool) -> Outcome {
    let len = row.repeats(2048) * PAGE;
    let (a, b) = row.pair_with(|link| link.timeout = BRIEF).await?;
    let region = b.register(len, Access::READ_WRITE).await?;
    let remote = region.remote();
    read_all(&a, remote.slice(..1)?).await?;

    let ones = Bytes::from(vec![1; len]);
    let refusal = row.cell(TABLE, "Refused write");
    let limit = limit_for(refusal, "TimedOut");
    let write = || a.peer.write(ones.clone(), remote).timeout(limit).start();
    let mut writes = vec![write(), write(), write()];
    let first_word = region.atomic_u64(0)?;
    until(|| first_word.load(Ordering::Relaxed) != 0).await;

    let kept = (!drops_it).then(|| region.clone());
    kept.iter().for_each(|region| region.revoke());
    drop(region);
    // But for the holding back, this would get the same addresses.
    let successor = b.register(len, Access::READ_WRITE).await?;
    writes.push(write());
    let outcomes = join_all(writes).await;
    assert_eq!(outcomes[3].is_ok(), refusal.starts_with("false success"));
    assert_same(&successor.to_vec(), &vec![0; len]);
    assert!(kept.is_none_or(|region| region.to_vec()[0] == 1));
    Ok(())
}

/// With `HMEM`, as where processes may not read each other, shm moves a write through bounce buffers.
async fn a_write_in_pieces_survives_a_revocation_between_two(row: Row) -> Outcome {
    const LEN: usize = 2048 * PAGE;
    let builder = row
        .domain_builder()
        .capabilities(Capabilities::RMA | Capabilities::HMEM);
    let (a, b) = row
        .join(&Link::on(builder.build()?), &Link::on(builder.build()?))
        .await?;
    let region = b.register(LEN, Access::READ_WRITE).await?;
    let remote = region.remote();
    read_all(&a, remote.slice(..1)?).await?;

    // While the writer's thread is blocked, it sends no more pieces.
    let (go_on, gate) = std::sync::mpsc::channel::<()>();
    let write = a.domain().clone().spawn(async move {
        let write = a.peer.write(vec![1; LEN], remote).start();
        let _ = gate.recv();
        write.await
    });
    let (first, last) = (region.atomic_u64(0)?, region.atomic_u64(LEN - 8)?);
    until(|| first.load(Ordering::Relaxed) != 0).await;
    assert_eq!(last.load(Ordering::Relaxed), 0);
    region.revoke();
    // One of these takes the place of whatever the provider has freed.
    let scribbles: Vec<_> = (0..512)
        .map(|number| vec![0x5a_u8; 16 + number % 32 * 8])
        .collect();
    drop(go_on);
    write.await??;
    drop(scribbles);
    assert_same(&region.to_vec(), &vec![1; LEN]);
    Ok(())
}

async fn dropped_regions_are_quarantined_up_to_the_limit(row: Row) -> Outcome {
    let limited = Link::on(row.domain_builder().held_back_limit(PAGE).build()?);
    let (_a, b) = row.join(&Link::on(row.domain()?), &limited).await?;

    // No peer ever had a key to this.
    let (memory, mut watch) = Watch::over(vec![0; 2 * PAGE]);
    drop(b.register(memory, Access::empty()).await?);
    assert!(!watch.is_kept());

    let (memory, mut watch) = Watch::over(vec![0; 2 * PAGE]);
    let slice = b.register(memory, Access::WRITE).await?.slice(..1)?;
    slice.revoke();
    assert!(watch.is_kept());
    drop(slice);
    let is_quarantined = row.cell(TABLE, "Quarantines") == "yes";
    assert_eq!(watch.is_kept(), is_quarantined);
    if !is_quarantined {
        b.register(1, Access::WRITE).await?;
        return Ok(());
    }
    assert_fails(b.register(1, Access::WRITE).await, ErrorKind::Exhausted);
    b.register(1, Access::empty()).await?;

    // An endpoint that is opened later has no write in flight, so it holds nothing back.
    let (_c, later) = row.join(&Link::on(row.domain()?), &limited).await?;
    assert!(watch.is_kept());
    b.shutdown().await?;
    watch.dropped().await;
    later.register(1, Access::WRITE).await?;
    Ok(())
}

/// A region of sevens that was dropped while its peer's thread stood still in the midst of a transfer.
struct DroppedInUse {
    ends: (End, End),
    watch: Watch,
    revoked: BoxFuture<'static, ()>,
    /// Dropping it lets the peer go on.
    gate: mpsc::Sender<()>,
    transfer: JoinHandle<TransferResult<Vec<u8>>>,
}

impl DroppedInUse {
    /// More than the sockets hold.
    const LEN: usize = 6144 * PAGE;

    async fn new(row: Row, access: Access) -> anyhow::Result<Self> {
        let (a, b) = row.pair().await?;
        let (memory, mut watch) = Watch::over(vec![7; Self::LEN]);
        let region = b.register(memory, Access::READ_WRITE).await?;
        let (remote, peer) = (region.remote(), a.peer.clone());
        read_all(&a, remote.slice(..1)?).await?;
        // Nor does the target's thread run, or it would take a write as fast as it is posted.
        let target_gate = block_thread_of(b.domain()).await?;
        let ((gate, gated), (post, posted)) = (mpsc::channel(), oneshot::channel());
        let transfer = a.domain().spawn(async move {
            let transfer = match access {
                Access::READ => peer.read(vec![0; Self::LEN], remote).start(),
                _ => peer.write(vec![1; Self::LEN], remote).start(),
            };
            let _behind = (access == Access::READ).then(|| peer.send("asked").start());
            let _ = (post.send(()), gated.recv());
            transfer.await
        });
        posted.await?;
        drop(target_gate);
        if access == Access::READ {
            b.message().await?;
        } else {
            let first = region.atomic_u64(0)?;
            until(|| first.load(Ordering::Relaxed) as u8 == 1).await;
        }
        let mut revoked = region.revoke_and_wait().boxed();
        drop(region);
        assert!(watch.is_kept() && (&mut revoked).now_or_never().is_none());
        assert_eq!(b.domain().metrics().held_back_bytes(), Self::LEN as u64);

        // The peer holds up no other region.
        let (memory, mut other) = Watch::over(vec![0; PAGE]);
        drop(b.register(memory, Access::READ_WRITE).await?);
        assert!(!other.is_kept());
        Ok(Self {
            ends: (a, b),
            watch,
            revoked,
            gate,
            transfer,
        })
    }

    async fn finish(self) -> anyhow::Result<Vec<u8>> {
        drop(self.gate);
        let bytes = self.transfer.await??;
        self.revoked.await;
        self.watch.dropped().await;
        assert_eq!(self.ends.1.domain().metrics().held_back_bytes(), 0);
        Ok(bytes)
    }
}

async fn a_region_that_is_dropped_under_a_read_is_freed_after_it(row: Row) -> Outcome {
    let read = DroppedInUse::new(row, Access::READ).await?.finish().await?;
    assert_same(&read, &vec![7; DroppedInUse::LEN]);
    Ok(())
}

async fn a_region_that_is_dropped_under_a_write_is_freed_after_it(row: Row) -> Outcome {
    DroppedInUse::new(row, Access::WRITE)
        .await?
        .finish()
        .await
        .map(drop)
}

async fn a_region_that_is_dropped_under_a_transfer_is_freed_with_its_link(row: Row) -> Outcome {
    let dropped = DroppedInUse::new(row, Access::WRITE).await?;
    dropped.ends.1.shutdown().await?;
    dropped.revoked.await;
    dropped.watch.dropped().await;
    Ok(())
}

async fn a_revocation_ends_when_the_domain_says(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let region = b.register(PAGE, Access::READ).await?;
    read_all(&a, region.remote()).await?;
    let mut revoked = region.revoke_and_wait().boxed();
    if b.domain().revocation() == fabric_async::Revocation::AfterEndpoints {
        assert!((&mut revoked).now_or_never().is_none());
        b.shutdown().await?;
    }
    revoked.await;
    Ok(())
}

/// While the domain is locked, the key cannot be closed, so neither call may return.
async fn a_second_revocation_waits_for_the_first(row: Row) -> Outcome {
    let (_a, b) = row.pair().await?;
    let region = b.register(PAGE, Access::READ_WRITE).await?;
    let (done, revoked) = mpsc::channel();
    let revoke_twice = || {
        for (region, done) in [
            (region.clone(), done.clone()),
            (region.clone(), done.clone()),
        ] {
            std::thread::spawn(move || {
                region.revoke();
                done.send(())
            });
        }
        revoked.recv_timeout(BRIEF)
    };
    // SAFETY: it does not touch the objects, and this thread calls nothing of the library.
    let early = unsafe { b.domain().with_raw(|_| revoke_twice()) }?;
    assert!(early.is_err());
    (0..2).try_for_each(|_| Ok(revoked.recv()?))
}

async fn a_released_region_is_not_quarantined(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let (memory, mut watch) = Watch::over(vec![7; PAGE]);
    let region = b.register(memory, Access::READ).await?;
    assert_same(&read_all(&a, region.remote()).await?, &[7; PAGE]);
    let clone = region.clone();
    // SAFETY: the only read has completed.
    unsafe { region.release() };
    drop(region);
    assert!(watch.is_kept());
    drop(clone);
    assert!(!watch.is_kept());
    Ok(())
}
