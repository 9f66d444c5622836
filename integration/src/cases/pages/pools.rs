//! Handing pages out, with no session.

use fabric_async::ErrorKind::{Exhausted, InvalidInput, WouldBlock};
use futures::poll;

use super::*;
use crate::harness::cases;

cases! {
    socket => [callers_wait_for_pages_in_order, a_shared_layer_cannot_be_changed, impossible_pools_are_refused],
}

async fn callers_wait_for_pages_in_order(_: Row) -> Outcome {
    let pool = Pool::new(8, 4).await?;
    let (one, two) = (pool.try_take([3])?, pool.try_take([2, 0])?);
    assert_eq!(two.indices(), [2, 0]);
    assert_fails(pool.try_take([1, 3]), WouldBlock, &[&"page 3 is in use"]);
    assert_fails(pool.try_take([1, 1]), InvalidInput, &[&"twice"]);
    assert_fails(pool.try_take(0..), InvalidInput, &[&"page 4 is outside"]);
    assert_fails(
        pool.allocate(5).await,
        InvalidInput,
        &[&"exceed the pool's 4"],
    );

    let (mut large, mut small) = (Box::pin(pool.allocate(4)), Box::pin(pool.allocate(1)));
    assert!(poll!(&mut large).is_pending() && poll!(&mut small).is_pending());
    assert_fails(pool.try_allocate(1), WouldBlock, &[&"earlier callers"]);
    drop(one);
    assert!(poll!(&mut large).is_pending() && poll!(&mut small).is_pending());
    drop(large);
    assert_eq!(small.await?.indices(), [1]);
    drop(two);
    assert_eq!(pool.try_allocate(4)?.indices(), [0, 1, 2, 3]);
    Ok(())
}

async fn a_shared_layer_cannot_be_changed(_: Row) -> Outcome {
    let pool = Pool::builder(2, 2)
        .layers(2)
        .strides(4, 2)
        .host_memory(b"abcdefgh".to_vec())
        .build()
        .await?;
    let mut pages = pool.allocate(2).await?;
    assert_eq!(contents(&pages), b"abefcdgh");
    let mut corner = pages.layer(1)?.slice(1..)?;
    assert_eq!(contents(&corner), b"gh");
    assert_fails(pages.page_mut(1, 0), WouldBlock, &[&"layer 1 is shared"]);
    assert_fails(corner.page_mut(0, 0), WouldBlock, &[&"shared"]);
    assert_fails(
        corner.page(0, 1),
        InvalidInput,
        &[&"page 1 is outside 0..1"],
    );
    assert_fails(
        corner.page_mut(1, 0),
        InvalidInput,
        &[&"layer 1 is outside 0..1"],
    );
    pages.page_mut(0, 1)?;
    drop(pages);
    corner.page_mut(0, 0)?;
    assert_eq!(pool.available(), 0);
    Ok(())
}

async fn impossible_pools_are_refused(_: Row) -> Outcome {
    for (builder, words) in [
        (Pool::builder(0, 1), "0 bytes"),
        (Pool::builder(1, 0), "0 pages"),
        (Pool::builder(1, usize::MAX), "a pool has 1 to"),
        (Pool::builder(1, 1).layers(0), "0 layers"),
        (Pool::builder(usize::MAX / 2, 3), "address space"),
        (Pool::builder(8, 2).layers(2).strides(8, 8), "overlap"),
        (
            Pool::builder(8, 2).host_memory(vec![0; 15]),
            "need 16 bytes",
        ),
    ] {
        assert_fails(builder.build().await, InvalidInput, &[&words]);
    }
    assert_fails(Pool::new(1 << 50, 1000).await, Exhausted, &[]);
    Ok(())
}
