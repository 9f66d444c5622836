//! Every call takes device memory, and gives the same result on both paths.

use fabric_async::device::{DeviceMemory, Interface, Path};
use fabric_async::{Access, Capabilities, CompletionLevel, ErrorKind, Filter};

use super::{HostDevice, LEN, Rig, reaches_devices};
use crate::cases::memory::{assert_fails, assert_same, read_all};
use crate::cases::pattern;
use crate::harness::{Outcome, Row, cases, reliable, rma, tcp};

cases! {
    reliable => [the_registration_decides_the_path, messages_go_from_and_to_a_device],
    rma => [
        reads_and_writes_go_from_and_to_a_device,
        a_batch_of_device_memory_gives_one_arrival,
        peers_reach_what_is_published_and_collected,
    ],
    reaches_devices => [a_device_that_libfabric_refuses_is_staged, memory_of_another_domain_is_staged],
    tcp => [bad_memory_is_refused_with_the_reason],
}

/// One that could be injected, one of a single chunk, and one of several.
const SIZES: [usize; 3] = [7, 40_000, LEN];

async fn the_registration_decides_the_path(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let is_direct = reaches_devices(&row);
    let path = rig.region(0, 8, Access::empty()).await?.path();
    assert_eq!(
        path,
        if is_direct {
            Path::Direct
        } else {
            Path::Staged
        }
    );
    // shm and verbs grant it though their library has no CUDA, and would be the slower for it.
    let granted = rig.own.domain().provider().capabilities();
    assert_eq!(granted.contains(Capabilities::HMEM), is_direct);
    rig.finish().await
}

async fn messages_go_from_and_to_a_device(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let region = rig.region(0, LEN + 5, Access::empty()).await?;
    let mut expected = pattern(0, LEN + 5);
    for len in SIZES.into_iter().chain([0]) {
        rig.own.peer.send(region.slice(5..5 + len)?).await?;
        assert_same(&rig.other.message().await?, &expected[5..][..len]);

        let receive = rig
            .own
            .recv_matching(region.slice(3..)?, Filter::untagged());
        let (sent, received) = tokio::join!(rig.other.peer.send(pattern(len, len)), receive);
        assert_eq!(received?.expect("it is open").envelope().size(), len);
        expected[3..][..len].copy_from_slice(&sent?);
        assert_same(&rig.device.read(&region), &expected);
    }

    let parts = vec![region.slice(900..1000)?, region.slice(..50)?];
    rig.own.peer.send_vectored(parts).await?;
    let both = [&expected[900..1000], &expected[..50]].concat();
    assert_same(&rig.other.message().await?, &both);
    let too_many = rig.own.peer.send_vectored(vec![region.slice(..1)?; 9]);
    assert_fails(too_many.await, ErrorKind::Unsupported);
    drop(region);
    rig.finish().await
}

async fn reads_and_writes_go_from_and_to_a_device(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let region = rig.region(0, LEN + 5, Access::empty()).await?;
    let target = rig.other.register(LEN, Access::READ_WRITE).await?;
    let mut expected = pattern(0, LEN + 5);
    for len in SIZES {
        let write = rig
            .own
            .peer
            .write(region.slice(5..5 + len)?, target.remote());
        write.completion(CompletionLevel::Injected).await?;
        rig.own
            .peer
            .write(region.slice(5..5 + len)?, target.remote())
            .await?;
        assert_same(&target.to_vec()[..len], &expected[5..][..len]);

        target.copy_from(0, &pattern(len, len))?;
        let read = rig
            .own
            .peer
            .read(region.slice(3..)?, target.remote().slice(..len)?);
        read.await?;
        expected[3..][..len].copy_from_slice(&pattern(len, len));
        assert_same(&rig.device.read(&region), &expected);
    }
    assert_eq!(rig.device.copies() == 0, region.path() == Path::Direct);
    assert_fails(
        rig.own.peer.write(region, target.remote()).await,
        ErrorKind::InvalidInput,
    );
    rig.finish().await
}

async fn a_batch_of_device_memory_gives_one_arrival(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let region = rig.region(1, 2 * LEN, Access::empty()).await?;
    let target = rig.other.register(2 * LEN, Access::WRITE).await?;
    let arrival = rig.other.domain().assign_immediate();
    let batch = (rig.own.peer.batch())
        .write(region.slice(LEN..)?, target.remote())
        .write(region.slice(..LEN)?, target.remote().slice(LEN..)?);
    let batch = batch.build().immediate(arrival.value()).start();
    arrival.wait(1).await?;
    let mut expected = pattern(1, 2 * LEN);
    expected.rotate_left(LEN);
    assert_same(&target.to_vec(), &expected);
    drop((batch.await?, region));
    assert!(futures::poll!(std::pin::pin!(arrival.wait(1))).is_pending());
    rig.finish().await
}

async fn peers_reach_what_is_published_and_collected(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let region = rig.region(1, LEN, Access::READ_WRITE).await?;
    let (is_staged, remote) = (region.path() == Path::Staged, region.remote());
    assert_same(&read_all(&rig.other, remote).await?, &pattern(1, LEN));

    rig.device.write(&region, &pattern(2, LEN));
    let stale = read_all(&rig.other, remote).await?;
    assert_same(&stale, &pattern(if is_staged { 1 } else { 2 }, LEN));
    region.publish().await?;
    assert_same(&read_all(&rig.other, remote).await?, &pattern(2, LEN));

    let part = region.slice(100..200)?;
    rig.other.peer.write(pattern(3, 100), part.remote()).await?;
    assert_eq!(rig.device.read(&part) != pattern(3, 100), is_staged);
    part.collect().await?;
    let mut expected = pattern(2, LEN);
    expected[100..200].copy_from_slice(&pattern(3, 100));
    assert_same(&rig.device.read(&region), &expected);
    drop((part, region));
    rig.finish().await
}

async fn a_device_that_libfabric_refuses_is_staged(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    for (interface, path) in [
        (Interface::Rocm, Path::Staged),
        (Interface::LevelZero(1), Path::Direct),
    ] {
        let memory = HostDevice::new(interface).holding(b"some bytes");
        let region = rig.own.register(memory, Access::READ).await?;
        assert_eq!(region.path(), path);
        assert_same(&read_all(&rig.other, region.remote()).await?, b"some bytes");
    }
    Ok(())
}

async fn memory_of_another_domain_is_staged(row: Row) -> Outcome {
    let (home, away) = (Rig::new(row).await?, Rig::new(row).await?);
    let region = home.region(1, LEN, Access::empty()).await?;
    let target = away.other.register(LEN, Access::WRITE).await?;
    away.own.peer.write(region, target.remote()).await?;
    assert_same(&target.to_vec(), &pattern(1, LEN));
    assert!(home.device.copies() > 0);
    home.finish().await
}

async fn bad_memory_is_refused_with_the_reason(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    assert_fails(
        rig.region(0, 0, Access::empty()).await,
        ErrorKind::InvalidInput,
    );
    // SAFETY: nothing can reach it, since the device cannot copy and tcp has no `FI_HMEM`.
    let memory = unsafe { DeviceMemory::new(Interface::Rocm, 1 << 55, 8, ()) };
    let error = rig.own.register(memory, Access::READ).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let text = error.to_string();
    assert!(
        text.contains("cannot copy") && text.contains("FI_HMEM"),
        "{text}"
    );
    rig.finish().await
}
