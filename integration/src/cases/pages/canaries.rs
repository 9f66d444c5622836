//! Pages that come back are never touched again, whatever happens to the peer, and none is lost.

use anyhow::{Context, bail};
use fabric_async::Access;
use fabric_async::transfer::{Lease, RemoteLease};
use tokio::task::JoinSet;

use super::*;
use crate::harness::{Child, NEVER, cases, reliable, roles, short_limit, tcp};

cases! {
    reliable => [no_page_changes_after_it_has_come_back],
    |row| tcp(row) || local(row) => [the_keep_alive_frees_what_a_frozen_peer_has_pinned],
}

roles![uses_leases];

/// The bytes in each direction.
const LEN: usize = 3 * MIB;
const WRITTEN: usize = 1;
const LENT: usize = 2;
const CANARY: usize = 3;

/// Connects to each address that it hears, and writes or reads each lease that then comes. Once that session has ended, it
/// says how many reads succeeded with wrong bytes.
async fn uses_leases(row: Row) -> Outcome {
    let (client, mut sources) = (client(row)?.keep_alive(NEVER), Vec::new());
    for size in PAGE_SIZES {
        sources.push(filled(
            Pool::new(size, 2 * (LEN / size))
                .await?
                .allocate(LEN / size)
                .await?,
            WRITTEN,
        )?);
    }
    loop {
        let session = Session::builder()
            .rail_with(Child::hear().await?, client.clone())
            .connect()
            .await?;
        println!("{}", use_leases(&session, &sources).await?);
    }
}

async fn use_leases(session: &Session, sources: &[Pages]) -> anyhow::Result<usize> {
    let mut transfers = JoinSet::new();
    while let Ok(Some(message)) = session.recv().await {
        let remote = RemoteLease::from_bytes(&message)?;
        let source = sources
            .iter()
            .find(|pages| pages.pool().page_size() == remote.page_size())
            .context("no such size")?;
        if remote.access() == Access::WRITE {
            let write = session.write(source, remote);
            transfers.spawn(async { (write.await, false).1 });
        } else {
            let read = session.read(source.pool().allocate(source.len()).await?, remote);
            let is_wrong = |pages: Pages| {
                contents(&pages) != pattern(LENT, pages.len() * pages.pool().page_size())
            };
            transfers.spawn(async move { read.await.is_ok_and(is_wrong) });
        }
    }
    Ok(transfers
        .join_all()
        .await
        .into_iter()
        .filter(|&is_wrong| is_wrong)
        .count())
}

/// Starts a write and a read by the peer, and returns once `share` of the write has landed.
async fn start_both(session: &Session, pool: &Pool, share: f64) -> anyhow::Result<[Lease; 2]> {
    let count = pool.capacity() / 2;
    let lent = filled(pool.allocate(count).await?, LENT)?;
    let leases = [
        session.lease_for_reading(&lent),
        session.lease(pool.allocate(count).await?),
    ];
    for lease in &leases {
        session.send(&lease.remote()?.to_bytes()).await?;
    }
    while (leases[1].progress().done as f64) < share * leases[1].progress().total as f64 {
        tokio::task::yield_now().await;
    }
    Ok(leases)
}

async fn no_page_changes_after_it_has_come_back(row: Row) -> Outcome {
    let (listener, seed) = (listener(row).await?, fastrand::u64(..));
    let (mut random, mut peer) = (
        fastrand::Rng::with_seed(seed),
        Child::start(row, "uses_leases")?,
    );
    let mut pools = Vec::new();
    for size in PAGE_SIZES {
        pools.push(Pool::new(size, 2 * (LEN / size)).await?);
    }
    // The first rounds have pages that can be lent, and the last kills the peer.
    let rounds = row.repeats(12).max(3);
    for round in 0..rounds {
        let pool = &pools[usize::from(round < 3 || random.bool())];
        peer.write_line(listener.local_addr()).await?;
        let session = listener.accept().await?;
        let leases = start_both(&session, pool, random.f64() * 0.8).await?;
        peer.freeze_at_rest()?;
        drop(leases);
        if round + 1 == rounds {
            peer.kill().await?;
            drop(pool.allocate(pool.capacity()).await?);
            break;
        }
        // What is free at once is in use while the peer goes on.
        let early = filled(
            pool.try_allocate(pool.available())
                .or(pool.try_allocate(0))?,
            CANARY,
        )?;
        let stays_frozen = round % 2 == 0;
        match stays_frozen {
            true => session.close(),
            false => peer.thaw()?,
        }
        let late = filled(pool.allocate(pool.capacity() - early.len()).await?, CANARY)?;
        assert_eq!(pool.quarantined(), 0);
        peer.thaw()?;
        session.close();
        match &*peer.read_line().await? {
            "0" => [early, late]
                .iter()
                .for_each(|pages| assert_holds(pages, CANARY)),
            wrong => bail!("{wrong} reads got reused pages, with the seed {seed}"),
        }
    }
    assert!(pools.iter().all(|pool| pool.available() == pool.capacity()));
    Ok(())
}

async fn the_keep_alive_frees_what_a_frozen_peer_has_pinned(row: Row) -> Outcome {
    let listener = SessionListener::new([server(row)?
        .keep_alive(short_limit(row))
        .bind(row.any_port())
        .await?])?;
    let (pool, mut peer) = (
        Pool::new(32 * KIB, 2 * LEN / (32 * KIB)).await?,
        Child::start(row, "uses_leases")?,
    );
    peer.write_line(listener.local_addr()).await?;
    let session = listener.accept().await?;
    // The peer may finish before it is frozen.
    loop {
        let leases = start_both(&session, &pool, 0.01).await?;
        peer.freeze()?;
        drop(leases);
        if pool.quarantined() > 0
            && tokio::time::timeout(BRIEF, pool.allocate(pool.capacity()))
                .await
                .is_err()
        {
            break;
        }
        peer.thaw()?;
    }
    let pages = filled(pool.allocate(pool.capacity()).await?, CANARY)?;
    assert_eq!(
        session.closed().await.kind(),
        fabric_async::ErrorKind::TimedOut
    );
    peer.thaw()?;
    assert_eq!(peer.read_line().await?, "0");
    assert_holds(&pages, CANARY);
    Ok(())
}
