//! Streams, transfers and tasks wait for each other.

use std::pin::pin;

use fabric_async::{Access, ErrorKind};
use futures::poll;

use super::{Rig, imitation, open_gpu, some_rows};
use crate::cases::memory::{assert_fails, assert_same};
use crate::cases::pattern;
use crate::harness::{Outcome, Row, Suite, cases, reliable, tcp};

cases! {
    some_rows => [
        a_transfer_waits_for_its_own_kernels_and_no_others,
        a_read_waits_for_the_kernel_that_reads_its_buffer,
        a_stream_that_is_still_busy_releases_a_transfer,
    ],
    tcp => [streams_and_events_are_futures, memory_outlives_the_kernels_of_a_dropped_buffer, a_free_does_not_hold_up_the_transfer_that_a_stream_waits_for],
    |row| row.suite == Suite::Layer && reliable(row) => [a_cards_writes_are_made_visible],
}

async fn streams_and_events_are_futures(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let (stream, flag) = (rig.gpu.stream(), rig.flag().await?);
    rig.gpu.finished(stream).await?;
    flag.wait_on(stream, 1)?;
    let event = stream.record_event(None)?;
    flag.wait_on(stream, 2)?;
    let (mut first, mut second) = (
        pin!(rig.gpu.reached(&event)),
        pin!(rig.gpu.finished(stream)),
    );
    drop(rig.gpu.finished(stream));
    assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());

    flag.set(1)?;
    first.await?;
    assert!(poll!(&mut second).is_pending());
    assert_fails(flag.set(1 << 63), ErrorKind::InvalidInput);

    // Dropping it ends every wait, also one that follows a write which is still queued.
    flag.set_on(stream, 3)?;
    flag.wait_on(stream, 4)?;
    drop(flag);
    second.await?;
    Ok(rig.gpu.finished(stream).await?)
}

async fn a_transfer_waits_for_its_own_kernels_and_no_others(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let (stream, flag) = (rig.gpu.stream(), rig.flag().await?);
    let update = rig.buffer(2, 100, Access::empty()).await?;
    let mut idle = rig.buffer(1, 200, Access::empty()).await?;
    let mut busy = idle.split_off(100)?;
    flag.wait_on(stream, 1)?;
    stream.memcpy_dtod(&update.view(), &mut busy.view_mut())?;

    rig.own.peer.send(idle).await?;
    let mut send = rig.own.peer.send(busy).start();
    assert_same(&rig.other.message().await?, &pattern(1, 100));
    assert!(poll!(&mut send).is_pending());
    flag.set(1)?;
    assert_same(&rig.other.message().await?, &pattern(2, 100));
    Ok(send.await.map(drop)?)
}

async fn a_read_waits_for_the_kernel_that_reads_its_buffer(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let (stream, flag) = (rig.gpu.stream(), rig.flag().await?);
    let source = rig.other.register(100, Access::READ).await?;
    let buffer = rig.buffer(1, 100, Access::empty()).await?;
    let mut result = rig.buffer(0, 100, Access::empty()).await?;
    flag.wait_on(stream, 1)?;
    stream.memcpy_dtod(&buffer.view(), &mut result.view_mut())?;

    let read = rig.own.peer.read(buffer, source.remote()).start();
    rig.own.domain().spawn(async {}).await?;
    source.copy_from(0, &pattern(2, 100))?;
    flag.set(1)?;
    assert_same(&rig.read(&read.await?)?, &pattern(2, 100));
    assert_same(&rig.read(&result)?, &pattern(1, 100));
    Ok(())
}

async fn a_stream_that_is_still_busy_releases_a_transfer(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let (stream, go, ready) = (rig.gpu.stream(), rig.flag().await?, rig.flag().await?);
    let update = rig.buffer(2, 100, Access::empty()).await?;
    let mut buffer = rig.buffer(1, 100, Access::empty()).await?;
    go.wait_on(stream, 1)?;
    stream.memcpy_dtod(&update.view(), &mut buffer.view_mut())?;
    ready.set_on(stream, 1)?;
    go.wait_on(stream, 2)?;

    let send = rig.own.peer.send(buffer.region()).after(ready.reached(1));
    send.try_detach()?;
    go.set(1)?;
    assert_same(&rig.other.message().await?, &pattern(2, 100));
    assert!(poll!(pin!(rig.gpu.finished(stream))).is_pending());
    Ok(())
}

async fn memory_outlives_the_kernels_of_a_dropped_buffer(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let (another, flag) = (rig.gpu.stream().context().new_stream()?, rig.flag().await?);
    let source = rig.buffer(1, 100, Access::empty()).await?;
    let mut result = rig.buffer(0, 100, Access::empty()).await?;
    flag.wait_on(&another, 1)?;
    another.memcpy_dtod(&source.view(), &mut result.view_mut())?;
    drop(source);
    // Freeing waits for the GPU's own stream, and that must now wait for the other.
    assert!(poll!(pin!(rig.gpu.finished(rig.gpu.stream()))).is_pending());
    flag.set(1)?;
    assert_same(&rig.read(&result)?, &pattern(1, 100));
    Ok(())
}

async fn a_free_does_not_hold_up_the_transfer_that_a_stream_waits_for(row: Row) -> Outcome {
    let (rig, idle) = (Rig::new(row).await?, open_gpu()?);
    let (waiting, flag) = (rig.gpu.stream().context().new_stream()?, rig.flag().await?);
    let unrelated = (0..20)
        .map(|_| idle.zeroed::<u8>(100))
        .collect::<Result<Vec<_>, _>>()?;
    let mut buffer = rig.buffer(1, 100, Access::empty()).await?;
    flag.wait_on(&waiting, 1)?;
    // Each is freed on another thread, while the next transfer is being staged.
    for allocation in unrelated {
        drop(allocation);
        buffer = rig.own.peer.send(buffer).await?;
        assert_same(&rig.other.message().await?, &pattern(1, 100));
    }
    flag.set(1)?;
    Ok(rig.gpu.finished(&waiting).await?)
}

async fn a_cards_writes_are_made_visible(row: Row) -> Outcome {
    let (rig, driver) = (
        Rig::new(row).await?,
        imitation().expect("these rows have no real GPU"),
    );
    // SAFETY: the imitation has these functions, with these types.
    let (flushes, has_sync_memops) = unsafe {
        (
            driver.get::<extern "C" fn() -> usize>(b"imitated_flushes")?,
            driver.get::<extern "C" fn(u64) -> bool>(b"imitated_has_sync_memops")?,
        )
    };
    let (buffer, flag) = (rig.buffer(0, 100, Access::WRITE).await?, rig.flag().await?);
    assert!(has_sync_memops(buffer.region().address()));
    let before = flushes();
    flag.set(1)?;
    assert_eq!(flushes(), before + 1);
    Ok(())
}
