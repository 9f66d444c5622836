//! Reads and writes: their sizes, their local memory, their forms and their levels.

use bytes::{Bytes, BytesMut};
use fabric_async::CompletionLevel::{Delivered, Injected, Transmitted};
use fabric_async::ErrorKind::{InvalidInput, PermissionDenied};
use fabric_async::{Access, Capabilities, RemoteRegion};
use futures::future::try_join_all;

use super::{PAGE, assert_fails, assert_same, beyond_one_message, exposed, until};
use crate::cases::pattern;
use crate::harness::{Outcome, Row, cases, rma};

cases! {
    rma => [
        every_size_moves_whole_with_every_kind_of_memory,
        vectors_and_batches_put_each_part_in_its_place,
        writes_land_at_every_level_and_beyond_the_window,
    ],
    |row| row.has(Capabilities::FENCE) => [a_fenced_transfer_follows_earlier_writes, both_sides_can_fence_at_once],
}

async fn every_size_moves_whole_with_every_kind_of_memory(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let (peer, domain, largest) = (&a.peer, a.domain(), beyond_one_message(&a));
    let region = b.register(largest + 2, Access::READ_WRITE).await?;
    let local = a.register(largest, Access::empty()).await?;
    let inject = domain.provider().inject_size();

    for len in [0, 1, inject, inject + 1, 65_537, largest] {
        // An odd address, with a byte on either side that must stay as it is.
        let (framed, remote) = (region.slice(..len + 2)?, region.remote().slice(1..=len)?);
        for kind in 0..4 {
            let data = pattern(len % 97 + kind, len);
            framed.copy_from(len + 1, &[0])?;
            let read = match kind {
                0 => {
                    peer.write(data.clone(), remote).await?;
                    peer.read(vec![9; len + 5], remote).await?
                }
                1 => {
                    peer.write(Bytes::from(data.clone()), remote).await?;
                    peer.read(BytesMut::with_capacity(len), remote)
                        .await?
                        .into()
                }
                2 => {
                    let mut buffer = domain.buffer(len).await?;
                    buffer.copy_from_slice(&data);
                    let mut buffer = peer.write(buffer, remote).await?;
                    buffer.fill(9);
                    peer.read(buffer, remote).await?.to_vec()
                }
                _ => {
                    local.copy_from(0, &data)?;
                    let part = peer.write(local.slice(..len)?, remote).await?;
                    part.copy_from(0, &vec![9; len])?;
                    peer.read(part, remote).await?.to_vec()
                }
            };
            assert_same(&framed.to_vec(), &[&[0][..], &data, &[0]].concat());
            assert_same(&read, &data);
        }
    }

    let too_small = peer.read(Vec::with_capacity(8), region.remote()).await;
    let refusal = too_small.expect_err("it cannot hold the region");
    assert_eq!(refusal.kind(), InvalidInput);
    assert_eq!(refusal.into_buffer().map(|room| room.capacity()), Some(8));
    Ok(())
}

async fn vectors_and_batches_put_each_part_in_its_place(row: Row) -> Outcome {
    // More parts than any provider gathers at once, some of them empty.
    const LENS: [usize; 12] = [3, 0, 1, 5000, 7, 0, 0, 70_000, 2, 64, 9, 0];
    let total = LENS.iter().sum();
    let (a, b, region) = exposed(row, total).await?;
    let (peer, remote) = (&a.peer, region.remote());

    for count in [0, 1, 3, LENS.len()] {
        let parts: Vec<_> = (0..count).map(|at| pattern(count + at, LENS[at])).collect();
        let (whole, rooms) = (parts.concat(), LENS.map(Vec::with_capacity));
        assert_eq!(peer.write_vectored(parts.clone(), remote).await?, parts);
        assert_same(&region.slice(..whole.len())?.to_vec(), &whole);
        let from = remote.slice(..whole.len())?;
        let read = peer.read_vectored(rooms.into(), from).await?;
        assert!(read[..count] == parts && read[count..].iter().all(Vec::is_empty));
    }

    let other = b.register(4, Access::READ).await?;
    other.copy_from(0, b"read")?;
    region.copy_from(0, b"0123456789")?;
    let mixed = (peer.batch())
        .write(b"ab".to_vec(), remote.slice(8..)?)
        .read(Vec::with_capacity(9), other.remote())
        .write(Vec::new(), remote)
        .read(Vec::with_capacity(3), remote.slice(4..7)?)
        .write(b"c".to_vec(), remote);
    assert_eq!(mixed.await?, [&b"ab"[..], b"read", b"", b"456", b"c"]);
    assert!(peer.batch::<Bytes>().await?.is_empty());

    // One part that is refused keeps all the others from being posted.
    let with = |to: RemoteRegion| peer.batch().write("no", remote).write("no", to);
    assert_fails(with(other.remote()).await, PermissionDenied);
    assert_fails(with(remote.slice(..1)?).await, InvalidInput);
    let overlong = peer.write_vectored(vec!["no", "no"], remote.slice(..3)?);
    assert_fails(overlong.await, InvalidInput);
    let start = peer.read(Vec::with_capacity(10), remote.slice(..10)?);
    assert_eq!(start.await?, b"c1234567ab");
    Ok(())
}

async fn writes_land_at_every_level_and_beyond_the_window(row: Row) -> Outcome {
    const COUNT: usize = 600;
    let (a, _b, region) = exposed(row, 32 * PAGE).await?;
    let (peer, remote) = (&a.peer, region.remote());
    let inject = a.domain().provider().inject_size();

    for (seed, level) in [Injected, Transmitted, Delivered].into_iter().enumerate() {
        let has_landed = async |data: &[u8]| {
            let is_there = || region.to_vec().starts_with(data);
            assert!(level != Delivered || is_there(), "{} bytes", data.len());
            until(is_there).await;
        };
        for len in [8, inject, inject + 1, region.len()] {
            let data = pattern(seed + len % 97, len);
            let write = peer.write(data.clone(), remote).completion(level);
            // The buffer is ours again at any level.
            write.await?.fill(0);
            has_landed(&data).await;
        }

        let data = pattern(seed, 8 * COUNT);
        let writes = data.chunks(8).enumerate().map(async |(at, word)| {
            let write = peer.write(word.to_vec(), remote.slice(8 * at..)?);
            anyhow::Ok(write.completion(level).await?)
        });
        try_join_all(writes).await?;
        has_landed(&data).await;
    }
    Ok(())
}

async fn a_fenced_transfer_follows_earlier_writes(row: Row) -> Outcome {
    let (a, b, region) = exposed(row, 1 << 20).await?;
    let (remote, last) = (region.remote(), region.len() - 8);
    let write = |seed| {
        let write = a.peer.write(pattern(seed, region.len()), remote);
        write.completion(Injected).start()
    };

    let _first = write(1);
    let _notice = a.peer.send("written").fence().start();
    b.message().await?;
    assert_same(&region.to_vec(), &pattern(1, region.len()));

    let _second = write(2);
    let end = a.peer.read(vec![0; 8], remote.slice(last..)?).fence();
    assert_eq!(end.await?, pattern(2, region.len())[last..]);

    let _third = write(3);
    a.peer.write("", remote).fence().await?;
    assert_same(&region.to_vec(), &pattern(3, region.len()));
    Ok(())
}

async fn both_sides_can_fence_at_once(row: Row) -> Outcome {
    let (a, b, at_b) = exposed(row, PAGE).await?;
    let at_a = a.register(PAGE, Access::WRITE).await?;
    // Both directions then share one link.
    a.peer.write("x", at_b.remote()).await?;
    for seed in 0..100 {
        let transfers = [(&a, &at_b), (&b, &at_a)].map(|(end, region)| {
            let write = |bytes| end.peer.write(bytes, region.remote());
            [
                write(vec![0; PAGE]).start(),
                write(pattern(seed, 8)).fence().start(),
            ]
        });
        try_join_all(transfers.into_iter().flatten()).await?;
        for region in [&at_a, &at_b] {
            assert_same(&region.to_vec()[..8], &pattern(seed, 8));
        }
    }
    Ok(())
}
