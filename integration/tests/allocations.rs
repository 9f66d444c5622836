//! Once warm, a small send and receive allocate nothing on Rust's heap, on any thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use fabric_async::{Connection, Domain, Listener};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(start, layout) }
    }
}

/// The allocations in the best of a few batches of round trips. A list that grows for the first time
/// may spoil any one batch, but an allocation for each message, or each window of them, spoils all.
async fn ping(connection: Connection, size: usize) -> Result<usize> {
    let (mut owned, mut fewest) = (vec![7; size], usize::MAX);
    for _ in 0..10 {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        for _ in 0..200 {
            owned = connection.send(owned).await?;
            connection.send_slice(&owned).await?;
            for _ in 0..2 {
                assert_eq!(*connection.recv().await?.context("it ended")?, owned);
            }
        }
        fewest = fewest.min(ALLOCATIONS.load(Ordering::Relaxed) - before);
        if fewest == 0 {
            break;
        }
    }
    Ok(fewest)
}

async fn echo(connection: Connection) -> Result<()> {
    while let Some(message) = connection.recv().await? {
        connection.send(message).await?;
    }
    Ok(())
}

async fn measure() -> Result<()> {
    let tcp = Domain::builder().provider("tcp").interface("lo");
    let (near, far) = (tcp.build()?, tcp.build()?);
    let listener = Listener::builder().domain(&far).bind("127.0.0.1:0").await?;
    let client = Connection::builder().domain(&near);
    let pair = async || tokio::try_join!(client.connect(listener.local_addr()), listener.accept());
    // The first is injected and received inline; the second goes through a context and the pool.
    for size in [64, 1024] {
        let (a, (b, _)) = pair().await?;
        let echoing = tokio::spawn(echo(b));
        assert_eq!(
            tokio::spawn(ping(a, size)).await??,
            0,
            "{size} B in Tokio tasks"
        );
        echoing.await??;

        let (a, (b, _)) = pair().await?;
        let echoing = far.spawn(echo(b));
        assert_eq!(
            near.spawn(ping(a, size)).await??,
            0,
            "{size} B on the domains' threads"
        );
        echoing.await??;
    }
    Ok(())
}

/// The only test here, since the count is the whole process's.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn small_messages_allocate_nothing_once_warm() -> Result<()> {
    tokio::time::timeout(Duration::from_secs(60), measure()).await?
}
