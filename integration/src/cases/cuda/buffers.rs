//! Allocations go through the usual calls.

use fabric_async::cuda::Gpu;
use fabric_async::{Access, ErrorKind, Filter};

use super::{LEN, Rig, expected_path, open_gpu, some_rows};
use crate::cases::memory::{assert_fails, assert_same, read_all};
use crate::cases::pattern;
use crate::harness::{Child, Outcome, Row, cases, roles, tcp};

cases! {
    some_rows => [
        a_buffer_is_sent_received_written_and_read,
        a_peer_reads_and_writes_a_buffer_from_its_own_gpu,
        a_slice_of_cudarc_is_registered_with_its_pending_work,
    ],
    tcp => [parts_split_and_join, what_is_missing_is_named],
}

roles![has_no_gpu];

async fn a_buffer_is_sent_received_written_and_read(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    for len in [1, 5000, LEN] {
        let buffer = rig.buffer(1, len, Access::empty()).await?;
        assert_eq!(buffer.path(), expected_path(row));
        let buffer = rig.own.peer.send(buffer).await?;
        assert_same(&rig.other.message().await?, &pattern(1, len));

        let receive = rig.own.recv_matching(buffer, Filter::untagged());
        let (sent, received) = tokio::join!(rig.other.peer.send(pattern(2, len)), receive);
        let buffer = received?.expect("it is open").into_buffer();
        assert_same(&rig.read(&buffer)?, &sent?);

        let region = rig.other.register(len, Access::READ_WRITE).await?;
        let buffer = rig.own.peer.write(buffer, region.remote()).await?;
        assert_same(&region.to_vec(), &pattern(2, len));

        region.copy_from(0, &pattern(3, len))?;
        let buffer = rig.own.peer.read(buffer, region.remote()).await?;
        assert_same(&rig.read(&buffer)?, &pattern(3, len));
    }
    Ok(())
}

async fn a_peer_reads_and_writes_a_buffer_from_its_own_gpu(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let exposed = rig
        .buffer(1, LEN, Access::READ_WRITE)
        .await?
        .publish()
        .await?;
    let theirs = rig
        .other
        .register(rig.gpu.zeroed(LEN)?, Access::empty())
        .await?;
    assert_same(&rig.read(&theirs)?, &vec![0; LEN]);
    let mut theirs = rig.other.peer.read(theirs, exposed.remote()).await?;
    assert_same(&rig.read(&theirs)?, &pattern(1, LEN));

    (rig.gpu.stream()).memcpy_htod(&pattern(2, LEN), &mut theirs.view_mut())?;
    rig.other.peer.write(theirs, exposed.remote()).await?;
    let exposed = exposed.collect().await?;
    assert_same(&rig.read(&exposed)?, &pattern(2, LEN));
    Ok(())
}

async fn a_slice_of_cudarc_is_registered_with_its_pending_work(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let values: Vec<f32> = (0..100_000_u32).map(|value| value as f32).collect();
    let mut slice = rig.gpu.stream().alloc_zeros::<f32>(values.len())?;
    let another = rig.gpu.stream().context().new_stream()?;
    another.memcpy_htod(&values, &mut slice)?;
    let buffer = rig.own.register(slice, Access::READ).await?;
    assert_eq!(buffer.len(), values.len());
    assert_same(
        &read_all(&rig.other, buffer.remote()).await?,
        bytemuck::cast_slice(&values),
    );
    Ok(())
}

async fn parts_split_and_join(row: Row) -> Outcome {
    let rig = Rig::new(row).await?;
    let mut head = rig.buffer(1, 300, Access::empty()).await?;
    assert_fails(head.split_off(301), ErrorKind::InvalidInput);
    let tail = head.split_off(200)?;
    let middle = head.split_off(100)?;
    assert_same(&rig.read(&middle)?, &pattern(1, 300)[100..200]);

    let refused = head.unsplit(tail).expect_err("the middle is missing");
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
    head.unsplit(middle)?;
    head.unsplit(refused.into_buffer().expect("it is given back"))?;
    assert_same(&rig.read(&head)?, &pattern(1, 300));
    Ok(())
}

async fn what_is_missing_is_named(row: Row) -> Outcome {
    let gpu = open_gpu()?;
    assert_fails(Gpu::open(Gpu::count()?), ErrorKind::NoDevice);
    assert_fails(gpu.zeroed::<u8>(0), ErrorKind::InvalidInput);
    assert_fails(gpu.zeroed::<u64>(1 << 44), ErrorKind::Exhausted);
    assert!(gpu.zeroed::<u64>(usize::MAX).is_err());
    let per_thread = gpu.stream().context().per_thread_stream();
    assert_fails(Gpu::on_stream(&per_thread), ErrorKind::InvalidInput);
    let hidden = ["env", "CUDA_VISIBLE_DEVICES=none"];
    Child::launch(row, "has_no_gpu", &hidden)?.finish().await
}

/// Unless this machine has a driver, the first attempt finds none. The second finds one without a device.
async fn has_no_gpu(_: Row) -> Outcome {
    assert_fails(Gpu::open(0), ErrorKind::NoDevice);
    let error = open_gpu().expect_err("there is none");
    assert_eq!(error.kind(), ErrorKind::NoDevice);
    assert!(error.to_string().contains("there is no GPU"), "{error}");
    Ok(())
}
