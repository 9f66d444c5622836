//! A peer's memory: regions, writes, reads, atomics and counters.

use std::sync::atomic::Ordering;

use fabric_async::{Access, AtomicOp, CounterEvents, Endpoint, ErrorKind, RemoteRegion, Result};

use crate::endpoints::pair;

pub(crate) async fn regions() -> Result<()> {
    let (client, server) = crate::connections::pair(Default::default()).await?;
    // ANCHOR: regions
    // One side exposes its memory, and sends the handle. That could as well go over TCP, or as text.
    let region = server.register(4096, Access::READ).await?;
    region.copy_from(0, b"published")?;
    server.send(region.remote().to_bytes()).await?;

    // The other side reads it.
    let remote = RemoteRegion::from_bytes(&client.recv().await?.unwrap())?;
    let peer = client.peer();
    let bytes = peer.read(Vec::with_capacity(9), remote.slice(..9)?).await?;
    assert_eq!(bytes, b"published");

    // Bounds and rights are checked before anything is posted.
    assert!(remote.slice(4000..5000).is_err());
    let refusal = peer.write("graffiti", remote).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);

    // Access also ends when the region is dropped.
    region.revoke();
    // ANCHOR_END: regions
    Ok(())
}

pub(crate) async fn write_read() -> Result<()> {
    let (peer, target) = pair().await?;
    // ANCHOR: write_read
    let region = target.register(4096, Access::READ_WRITE).await?;
    let remote = region.remote();

    // The target's code takes no part in either.
    peer.write("hello", remote.slice(100..)?).await?;
    let buffer = Vec::with_capacity(4);
    assert_eq!(peer.read(buffer, remote.slice(101..105)?).await?, b"ello");

    // A peer may write at any time, so the target looks through copies.
    assert_eq!(region.slice(100..105)?.to_vec(), b"hello");
    // ANCHOR_END: write_read
    Ok(())
}

pub(crate) async fn immediates() -> Result<()> {
    let (peer, target) = pair().await?;
    // ANCHOR: immediates
    let region = target.register(5, Access::WRITE).await?;
    let arrivals = target.domain().arrivals();

    peer.write("hello", region.remote()).immediate(42).await?;

    // By the time the value arrives, every byte has landed.
    assert_eq!(arrivals.recv().await?, 42);
    assert_eq!(region.to_vec(), b"hello");
    // ANCHOR_END: immediates
    Ok(())
}

pub(crate) async fn count_arrivals() -> Result<()> {
    let (peer, target) = pair().await?;
    // ANCHOR: count_arrivals
    let region = target.register(6, Access::WRITE).await?;
    // A value that nothing else on the domain uses. Tell it to the writers.
    let done = target.domain().assign_immediate();

    for (offset, part) in [(0, "ab"), (2, "cd"), (4, "ef")] {
        let place = region.remote().slice(offset..)?;
        peer.write(part, place).immediate(done.value()).await?;
    }

    // Arrivals count even if they come before the wait.
    done.wait(3).await?;
    assert_eq!(region.to_vec(), b"abcdef");
    // ANCHOR_END: count_arrivals
    Ok(())
}

pub(crate) async fn batch() -> Result<()> {
    let (peer, target) = pair().await?;
    // ANCHOR: batch
    const PAGE: usize = 4096;
    let region = target.register(64 * PAGE, Access::WRITE).await?;

    let mut batch = peer.batch();
    for page in [3, 41, 17] {
        let place = region.remote().slice(page * PAGE..)?;
        batch = batch.write(vec![page as u8; PAGE], place);
    }
    // One future here, and one arrival there, for all of them.
    batch.build().immediate(1).await?;

    assert_eq!(target.domain().arrivals().recv().await?, 1);
    assert_eq!(region.slice(41 * PAGE..42 * PAGE)?.to_vec(), [41; PAGE]);
    // ANCHOR_END: batch
    Ok(())
}

pub(crate) async fn foreign() -> Result<()> {
    let (peer, target) = pair().await?;
    // ANCHOR: foreign
    let contents = b"already in memory".to_vec();
    let len = contents.len();
    let region = target.register(contents, Access::READ).await?;

    let copy = peer.read(Vec::with_capacity(len), region.remote()).await?;
    assert_eq!(copy, b"already in memory");
    // ANCHOR_END: foreign
    Ok(())
}

pub(crate) async fn atomics() -> Result<()> {
    // ANCHOR: atomics
    // Plain tcp has no atomics; rxm adds them.
    let rxm = Endpoint::builder().provider("tcp;ofi_rxm");
    let near = rxm.bind("127.0.0.1:0").await?;
    let target = rxm.bind("127.0.0.1:0").await?;
    let region = target.register(8, Access::READ_WRITE).await?;

    let peer = near.insert(target.address())?;
    let total = peer.atomic::<u64>(region.remote());
    assert_eq!(total.fetch_add(5).await?, 0);
    assert_eq!(total.compare_exchange(5, 9).await?, Ok(5));
    assert_eq!(total.compare_exchange(5, 1).await?, Err(9));
    total.apply(AtomicOp::Max, 12).await?;

    assert_eq!(region.atomic_u64(0)?.load(Ordering::Acquire), 12);
    // ANCHOR_END: atomics
    Ok(())
}

pub(crate) async fn counters() -> Result<()> {
    let target = Endpoint::bind("127.0.0.1:0").await?;
    let region = target.register(4096, Access::WRITE).await?;
    let domain = target.domain();
    // ANCHOR: counters
    let writes = domain.counter()?;
    let endpoint = Endpoint::builder()
        .domain(domain)
        .count(CounterEvents::WRITE, &writes)
        .bind("127.0.0.1:0")
        .await?;

    // Nobody awaits these writes; the counter tells when they are over.
    let peer = endpoint.insert(target.address())?;
    for offset in [0, 1024, 2048] {
        let place = region.remote().slice(offset..)?;
        peer.ready().await?;
        peer.write(vec![1; 1024], place).try_detach()?;
    }
    assert_eq!(writes.wait(3).await?, 3);
    assert_eq!(writes.errors()?, 0);
    // ANCHOR_END: counters
    Ok(())
}
