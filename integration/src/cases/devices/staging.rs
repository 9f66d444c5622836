//! The staged path, with copies that are late or fail.

use std::time::Duration;

use fabric_async::{Access, ErrorKind, Filter};
use futures::poll;

use super::{CHUNK, LEN, Rig};
use crate::cases::memory::{assert_fails, assert_same, read_all, until};
use crate::cases::pattern;
use crate::harness::{Outcome, Row, cases, reliable, rma};

cases! {
    rma => [
        chunks_are_written_while_later_ones_are_copied,
        a_failed_copy_fails_its_write_with_no_arrival,
        a_read_ends_only_with_its_last_copy,
        memory_outlives_a_copy_whatever_is_dropped,
        a_shutdown_gives_back_no_buffer_that_is_being_copied_to,
    ],
    reliable => [
        a_late_copy_keeps_its_place_in_the_order,
        a_copy_that_never_ends_times_its_send_out,
        a_message_that_does_not_reach_the_device_goes_to_the_next_receive,
    ],
}

async fn chunks_are_written_while_later_ones_are_copied(row: Row) -> Outcome {
    let rig = Rig::staged(row).await?;
    let region = rig.region(1, LEN, Access::empty()).await?;
    let target = rig.other.register(LEN, Access::WRITE).await?;
    let (head, expected) = (target.slice(..2 * CHUNK)?, pattern(1, LEN));
    rig.device.hold_copies_after(2);
    let mut write = rig.own.peer.write(region, target.remote()).start();
    until(|| head.to_vec() == expected[..2 * CHUNK]).await;
    rig.device.until_copies(6).await;
    assert_eq!(rig.device.copies(), 6, "four are ahead");
    assert!(poll!(&mut write).is_pending());
    assert_same(&target.to_vec()[2 * CHUNK..], &vec![0; LEN - 2 * CHUNK]);

    rig.device.release_copies();
    write.await?;
    assert_same(&target.to_vec(), &expected);
    rig.finish().await
}

async fn a_failed_copy_fails_its_write_with_no_arrival(row: Row) -> Outcome {
    let rig = Rig::staged(row).await?;
    let mut region = rig.region(1, LEN, Access::empty()).await?;
    let target = rig.other.register(LEN, Access::WRITE).await?;
    let [never, once] = [(); 2].map(|()| rig.other.domain().assign_immediate());
    for failing in [0, 3, 6] {
        rig.device.fail_copy_after(failing);
        let write = rig.own.peer.write(region, target.remote());
        let error = write.immediate(never.value()).await.unwrap_err();
        assert!(
            error.to_string().contains("the device has faulted"),
            "{error}"
        );
        assert_eq!(rig.device.copies_running(), 0);
        region = error.into_buffer().expect("nothing has it any more");
    }
    let write = rig.own.peer.write(region, target.remote());
    write.immediate(once.value()).await?;
    once.wait(1).await?;
    assert_same(&target.to_vec(), &pattern(1, LEN));
    assert!(poll!(std::pin::pin!(never.wait(1))).is_pending());
    rig.finish().await
}

async fn a_read_ends_only_with_its_last_copy(row: Row) -> Outcome {
    let rig = Rig::staged(row).await?;
    let region = rig.region(1, LEN, Access::empty()).await?;
    let source = rig.other.register(LEN, Access::READ).await?;
    source.copy_from(0, &pattern(2, LEN))?;
    rig.device.hold_copies_after(6);
    let mut read = rig.own.peer.read(region, source.remote()).start();
    rig.device.until_copies(7).await;
    // This shows that the provider is done, and that the wait holds up nothing else.
    read_all(&rig.own, source.remote()).await?;
    assert!(poll!(&mut read).is_pending());
    rig.device.release_copies();
    let mut region = read.await?;
    assert_same(&rig.device.read(&region), &pattern(2, LEN));

    for failing in [0, 6] {
        rig.device.fail_copy_after(failing);
        let error = rig
            .own
            .peer
            .read(region, source.remote())
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), rig.device.copies_running()),
            (ErrorKind::Other, 0)
        );
        region = error.into_buffer().expect("nothing has it any more");
    }
    drop(region);
    rig.finish().await
}

async fn memory_outlives_a_copy_whatever_is_dropped(row: Row) -> Outcome {
    let rig = Rig::staged(row).await?;
    let target = rig.other.register(LEN, Access::READ_WRITE).await?;
    let (into, from) = (
        rig.region(1, 9, Access::empty()).await?,
        rig.region(1, 9, Access::empty()).await?,
    );
    let published = rig.region(1, 9, Access::empty()).await?;
    rig.device.hold_copies_after(0);
    let read = rig.own.peer.read(into, target.remote().slice(..9)?).start();
    let write = rig.own.peer.write(from, target.remote()).start();
    assert!(poll!(Box::pin(published.publish())).is_pending());
    rig.device.until_copies(3).await;

    drop((read, write, published));
    rig.own.domain().shutdown().await;
    assert_eq!(rig.device.live_ranges(), 6, "each has memory and a mirror");
    rig.device.release_copies();
    rig.finish().await
}

async fn a_shutdown_gives_back_no_buffer_that_is_being_copied_to(row: Row) -> Outcome {
    let rig = Rig::staged(row).await?;
    let source = rig.other.register(9, Access::READ).await?;
    let region = rig.region(1, 9, Access::empty()).await?;
    rig.device.hold_copies_after(0);
    let read = rig.own.peer.read(region, source.remote()).start();
    rig.device.until_copies(1).await;
    rig.own.domain().shutdown().await;
    let error = read.await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Closed);
    assert!(error.into_buffer().is_none());
    rig.device.release_copies();
    rig.finish().await
}

async fn a_late_copy_keeps_its_place_in_the_order(row: Row) -> Outcome {
    let rig = Rig::staged(row).await?;
    let region = rig.region(1, 100, Access::empty()).await?;
    rig.device.hold_copies_after(0);
    rig.own.peer.send(region).try_detach()?;
    let mut second = rig.own.peer.send("second").start();
    rig.device.until_copies(1).await;
    assert!(poll!(&mut second).is_pending());
    let mut closed = Box::pin(rig.own.shutdown());
    assert!(poll!(&mut closed).is_pending());

    rig.device.release_copies();
    assert_same(&rig.other.message().await?, &pattern(1, 100));
    assert_same(&rig.other.message().await?, b"second");
    second.await?;
    closed.await?;
    rig.finish().await
}

async fn a_copy_that_never_ends_times_its_send_out(row: Row) -> Outcome {
    let rig = Rig::staged(row).await?;
    let region = rig.region(1, 100, Access::empty()).await?;
    rig.device.hold_copies_after(0);
    let send = rig.own.peer.send(region).timeout(Duration::from_millis(50));
    let error = send.await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().contains("copy"), "{error}");
    assert!(
        error.into_buffer().is_none(),
        "the device may still have it"
    );

    rig.own.peer.send("next").await?;
    rig.device.release_copies();
    rig.own.peer.send("last").await?;
    assert_same(&rig.other.message().await?, b"next");
    assert_same(&rig.other.message().await?, b"last");
    rig.finish().await
}

async fn a_message_that_does_not_reach_the_device_goes_to_the_next_receive(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let mut regions = Vec::new();
    for _ in 0..3 {
        regions.push(rig.region(0, 100, Access::empty()).await?);
    }
    let receive = |at: usize| {
        rig.own
            .recv_matching(regions[at].clone(), Filter::untagged())
    };
    rig.device.hold_copies_after(0);
    let dropped = receive(0);
    rig.other.peer.send(pattern(1, 100)).await?;
    tokio::select! {
        _ = dropped => panic!("it ended before its copy"),
        () = rig.device.until_copies(1) => {}
    }
    rig.device.fail_copy_after(0);
    rig.device.release_copies();
    assert_fails(receive(1).await, ErrorKind::Other);
    receive(2).await?;
    assert_same(&rig.device.read(&regions[2]), &pattern(1, 100));
    drop(regions);
    rig.finish().await
}
