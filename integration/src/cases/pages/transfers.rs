//! Pages and messages arrive whole.

use fabric_async::Revocation;
use fabric_async::transfer::{Pool, Session};
use futures::FutureExt;

use super::*;
use crate::harness::{cases, reliable, tcp};

cases! {
    reliable => [
        scattered_pages_are_written_and_read,
        a_layer_can_be_awaited_while_the_rest_is_to_come,
        messages_keep_their_order_and_wait_for_credit,
        a_pool_serves_later_sessions_and_is_freed_after_them,
    ],
    |row| tcp(row) || local(row) || socket(row) => [
        a_long_list_needs_no_long_lease,
        a_large_write_starves_neither_messages_nor_other_writes,
    ],
    fabric => [large_pages_are_lent_only_where_that_can_be_revoked],
}

async fn scattered_pages_are_written_and_read(row: Row) -> Outcome {
    let (a, b) = sessions(row).await?;
    for size in PAGE_SIZES {
        let ours = Pool::builder(size, 40).layers(3).build().await?;
        let theirs = Pool::builder(size, 50)
            .layers(3)
            .strides(3 * size + 8, size)
            .build()
            .await?;
        let mut source = filled(scattered(&ours, 21, 1)?, 1)?;
        let canaries = filled(theirs.allocate(50).await?, 2)?;
        let before = contents(&canaries);
        drop(canaries);

        let lease = b.lease(scattered(&theirs, 21, 2)?);
        a.write(&source, lease.remote()?).await?;
        let landed = lease.await?;
        assert_holds(&landed, 1);
        let rest = theirs.allocate(29).await?;
        for (layer, page) in places(&rest) {
            let at = (layer * 50 + rest.indices()[page] as usize) * size;
            assert_same(rest.page(layer, page)?, &before[at..][..size]);
        }

        fill(&mut source, 3)?;
        let lease = b.lease_for_reading(&landed);
        assert_holds(&a.read(source, lease.remote()?).await?, 1);
        drop((lease.await?, landed, rest));
        assert_eq!((ours.available(), theirs.available()), (40, 50));
    }
    let empty = Pool::new(1, 1).await?.allocate(0).await?;
    let lease = b.lease_for_reading(&empty);
    assert!(
        a.read(empty.pool().allocate(0).await?, lease.remote()?)
            .await?
            .is_empty()
            && lease.await?.is_empty()
    );
    Ok(())
}

async fn a_layer_can_be_awaited_while_the_rest_is_to_come(row: Row) -> Outcome {
    let (a, b) = sessions(row).await?;
    let pool = Pool::builder(32 * KIB, 8).layers(3).build().await?;
    let (mut source, mut lease) = (
        filled(pool.allocate(4).await?, 1)?,
        b.lease(pool.allocate(4).await?),
    );
    let remote = lease.remote()?;
    let first = a.write(&source.layer(1)?, remote.layer(1)?);
    source.page_mut(2, 0)?.fill(5);
    assert_same(
        &contents(&lease.layer(1).await?),
        &contents(&source.layer(1)?),
    );
    first.await?;
    a.write(&source.layer(0)?.slice(1..)?, remote.layer(0)?.slice(1..)?)
        .await?;
    eventually(|| lease.progress().done == 7 * 32 * KIB).await;
    assert_eq!(lease.progress().total, 12 * 32 * KIB);
    assert!(lease.layer(0).now_or_never().is_none() && (&mut lease).now_or_never().is_none());

    a.write(&source.slice(..1)?.layer(0)?, remote.slice(..1)?.layer(0)?)
        .await?;
    let mut last = a.write(&source.layer(2)?, remote.layer(2)?);
    (&mut last).await?;
    assert_eq!(last.progress().done, last.progress().total);
    assert_same(&contents(&lease.await?), &contents(&source));
    Ok(())
}

async fn messages_keep_their_order_and_wait_for_credit(row: Row) -> Outcome {
    let (a, b) = sessions(row).await?;
    let large = pattern(1, Session::MAX_MESSAGE_LEN);
    for _ in 0..4 {
        a.send(&large).await?;
    }
    let rest = async {
        for len in 0..100 {
            a.send(&pattern(len, len)).await?;
        }
        anyhow::Ok(())
    };
    let mut rest = Box::pin(rest);
    // Unread messages hold up nothing else.
    tokio::select! {
        _ = &mut rest => panic!("there is no credit"),
        works = assert_works(&a, &b) => works?,
    }
    for _ in 0..4 {
        assert_same(&b.recv().await?.unwrap_or_default(), &large);
    }
    rest.await?;
    drop(a);
    for len in 0..100 {
        assert_eq!(b.recv().await?, Some(pattern(len, len).into()));
    }
    assert_eq!(b.recv().await?, None);
    Ok(())
}

async fn a_pool_serves_later_sessions_and_is_freed_after_them(row: Row) -> Outcome {
    let (mut memory, (owner, freed)) = (
        vec![0_u8; 4 * 32 * KIB],
        tokio::sync::oneshot::channel::<()>(),
    );
    // SAFETY: the owner has the only handle to the bytes.
    let memory = unsafe {
        fabric_async::ForeignMemory::new(memory.as_mut_ptr(), memory.len(), (memory, owner))
    };
    let pool = Pool::builder(32 * KIB, 4)
        .host_memory(memory)
        .build()
        .await?;
    let mut open = Vec::new();
    for seed in 0..2 {
        open = Vec::from([sessions(row).await?]);
        let (a, b) = &open[0];
        let lease = b.lease(pool.allocate(2).await?);
        a.write(&filled(pool.allocate(2).await?, seed)?, lease.remote()?)
            .await?;
        assert_holds(&lease.await?, seed);
    }
    drop(pool);
    let _ = freed.await;
    assert_works(&open[0].0, &open[0].1).await
}

async fn a_long_list_needs_no_long_lease(row: Row) -> Outcome {
    let ((a, b), count) = (sessions(row).await?, 120_000);
    let (ours, theirs) = (Pool::new(24, count).await?, Pool::new(24, count).await?);
    let lease = b.lease(scattered(&theirs, count, 1)?);
    a.write(&filled(scattered(&ours, count, 2)?, 1)?, lease.remote()?)
        .await?;
    assert_holds(&lease.await?, 1);
    Ok(())
}

async fn a_large_write_starves_neither_messages_nor_other_writes(row: Row) -> Outcome {
    let (a, b) = sessions(row).await?;
    let pool = Pool::new(32 * KIB, 8192).await?;
    let lease = b.lease(pool.allocate(4096).await?);
    let large = a.write(&pool.allocate(4096).await?, lease.remote()?);
    assert_works(&a, &b).await?;
    let progress = large.progress();
    assert!(progress.done < progress.total / 2, "{progress:?}");
    Ok(large.await?)
}

async fn large_pages_are_lent_only_where_that_can_be_revoked(row: Row) -> Outcome {
    let (a, b) = sessions(row).await?;
    let domain = b.rails()[0].link.peer()?.domain().clone();
    assert_works(&a, &b).await?;
    let expected = tcp(&row) || local(&row) || row.provider.starts_with("verbs");
    assert_eq!(domain.metrics().reads() > 0, expected);
    assert_eq!(
        domain.revocation() == Revocation::Immediate,
        expected && !tcp(&row)
    );
    assert_eq!(
        (a.rails()[0].bytes_sent, b.rails()[0].bytes_received),
        (64 << 10, 64 << 10)
    );
    Ok(())
}
