//! Either side can give a transfer up, and the session goes on.

use fabric_async::ErrorKind::{Cancelled, Closed, ConnectionLost};

use super::*;
use crate::harness::{cases, reliable};

cases! {
    reliable => [
        either_side_cancels_a_write,
        either_side_cancels_a_read,
        the_end_of_a_session_fails_what_is_pending,
    ],
    local => [a_writer_that_closes_midway_is_a_lost_peer],
}

/// Enough that a cancel at the start finds most of it unsent.
const LEN: usize = 32 * MIB;

async fn either_side_cancels_a_write(row: Row) -> Outcome {
    let (a, b) = sessions(row).await?;
    for size in PAGE_SIZES {
        let (pool, count) = (Pool::new(size, 2 * (LEN / size)).await?, LEN / size);
        let mut source = pool.allocate(count).await?;

        let lease = b.lease(pool.allocate(count).await?);
        let write = a.write(&source, lease.remote()?);
        let pages = lease.cancel().await.expect("it was not awaited");
        assert_fails(write.await, Cancelled, &[&"lease was cancelled"]);
        source.page_mut(0, 0)?;

        let mut lease = b.lease(pages);
        a.write(&source, lease.remote()?).cancel().await;
        source.page_mut(0, 0)?;
        assert_fails((&mut lease).await, Cancelled, &[&"write was cancelled"]);
        assert!(lease.progress().done < LEN / 2);
        lease.cancel().await.expect("it failed").page_mut(0, 0)?;
        assert_eq!((pool.available(), pool.quarantined()), (count, 0));
    }
    assert_works(&a, &b).await
}

async fn either_side_cancels_a_read(row: Row) -> Outcome {
    let (a, b) = sessions(row).await?;
    let (pool, count) = (Pool::new(MIB, 2 * LEN / MIB).await?, LEN / MIB);
    let mut source = pool.allocate(count).await?;

    let mut lease = b.lease_for_reading(&source);
    drop(a.read(pool.allocate(count).await?, lease.remote()?));
    assert_fails((&mut lease).await, Cancelled, &[]);
    drop(lease.cancel().await);
    source.page_mut(0, 0)?;

    let lease = b.lease_for_reading(&source);
    let read = a.read(pool.allocate(count).await?, lease.remote()?);
    drop(lease.cancel().await);
    source.page_mut(0, 0)?;
    assert_fails(read.await, Cancelled, &[]);
    drop(pool.allocate(count).await?);
    assert_works(&a, &b).await
}

async fn the_end_of_a_session_fails_what_is_pending(row: Row) -> Outcome {
    let (a, b) = sessions(row).await?;
    let (pool, count) = (Pool::new(MIB, 2 * LEN / MIB + 1).await?, LEN / MIB);
    let (idle, lease) = (
        a.lease(pool.allocate(1).await?),
        b.lease(pool.allocate(count).await?),
    );
    let (source, remote) = (pool.allocate(count).await?, lease.remote()?);
    let write = a.write(&source, remote);
    drop(a.clone());
    a.close();
    assert_fails(write.await, Closed, &[&"session was closed"]);
    assert_fails(idle.await, Closed, &[]);
    assert_fails(lease.await, ConnectionLost, &[]);
    assert_fails(a.write(&source, remote).await, Closed, &[]);
    assert_fails(a.send(b"late").await, Closed, &[]);
    assert_eq!(b.closed().await.kind(), ConnectionLost);
    assert_fails(
        b.lease(pool.allocate(1).await?).remote(),
        ConnectionLost,
        &[],
    );
    drop(source);
    pool.allocate(pool.capacity()).await?;
    assert_eq!(pool.quarantined(), 0);
    Ok(())
}

/// The writer revokes its key as it closes, and a read that this refuses can fail before the stream does.
async fn a_writer_that_closes_midway_is_a_lost_peer(row: Row) -> Outcome {
    let (size, count) = (MIB, LEN / MIB);
    let pool = Pool::new(size, 2 * count).await?;
    for round in 0..32 {
        let (a, b) = sessions(row).await?;
        let source = pool.allocate(count - 1).await?;
        let lease = b.lease(pool.allocate(count).await?);
        // The last page never comes, so the lease is pending however far the write has got.
        let _write = a.write(&source, lease.remote()?.slice(0..count - 1)?);
        while lease.progress().done < round % 8 * MIB {
            tokio::task::yield_now().await;
        }
        a.close();
        assert_fails(lease.await, ConnectionLost, &[]);
    }
    Ok(())
}
