//! Pools, leases and paged transfers, on every reliable row and on the bare socket.

mod bad_input;
mod canaries;
mod cancels;
mod devices;
mod endings;
mod pools;
mod rails;
mod transfers;

use fabric_async::transfer::{Pages, Pool, Session, SessionListener};

use super::streams::support::*;
use crate::harness::{Case, Outcome, Role, Row};

pub(super) const CASES: &[&[Case]] = &[
    bad_input::CASES,
    canaries::CASES,
    cancels::CASES,
    devices::CASES,
    endings::CASES,
    pools::CASES,
    rails::APART_CASES,
    rails::CASES,
    transfers::CASES,
];
pub(super) const ROLES: &[&[Role]] = &[canaries::ROLES, rails::APART_ROLES, rails::ROLES];

/// Every transport packs pages of the first size, and those that can lend pages lend those of the second.
const PAGE_SIZES: [usize; 2] = [1000, 32 * KIB];

async fn listener(row: Row) -> anyhow::Result<SessionListener> {
    Ok(SessionListener::new([server(row)?
        .bind(row.any_port())
        .await?])?)
}

/// The client's end and the server's.
async fn sessions(row: Row) -> anyhow::Result<(Session, Session)> {
    let listener = listener(row).await?;
    let builder = Session::builder().rail_with(listener.local_addr(), client(row)?);
    Ok((builder.connect().await?, listener.accept().await?))
}

/// `count` pages that lie in no order, though some are neighbours.
fn scattered(pool: &Pool, count: usize, seed: u64) -> anyhow::Result<Pages> {
    let all = Vec::from_iter(0..pool.capacity());
    let mut runs = Vec::from_iter(all.chunks(7).flat_map(|some| some.chunks(3)));
    fastrand::Rng::with_seed(seed).shuffle(&mut runs);
    Ok(pool.try_take(runs.concat().into_iter().take(count))?)
}

fn places(pages: &Pages) -> impl Iterator<Item = (usize, usize)> + use<> {
    let len = pages.len();
    (0..pages.layers()).flat_map(move |layer| (0..len).map(move |page| (layer, page)))
}

fn fill(pages: &mut Pages, seed: usize) -> Outcome {
    let size = pages.pool().page_size();
    let bytes = pattern(seed, pages.layers() * pages.len() * size);
    for ((layer, page), bytes) in places(pages).zip(bytes.chunks(size)) {
        pages.page_mut(layer, page)?.copy_from_slice(bytes);
    }
    Ok(())
}

fn filled(mut pages: Pages, seed: usize) -> anyhow::Result<Pages> {
    fill(&mut pages, seed).map(|()| pages)
}

fn contents(pages: &Pages) -> Vec<u8> {
    let page = |(layer, page)| pages.page(layer, page).expect("it is in range");
    Vec::from_iter(places(pages).map(page)).concat()
}

#[track_caller]
fn assert_holds(pages: &Pages, seed: usize) {
    let found = contents(pages);
    assert_same(&found, &pattern(seed, found.len()));
}

/// Checks that a message and a transfer pass.
async fn assert_works(from: &Session, to: &Session) -> Outcome {
    let pool = Pool::new(32 * KIB, 4).await?;
    let lease = to.lease(pool.allocate(2).await?);
    to.send(&lease.remote()?.to_bytes()).await?;
    let remote =
        fabric_async::transfer::RemoteLease::from_bytes(&from.recv().await?.unwrap_or_default())?;
    from.write(&filled(pool.allocate(2).await?, 77)?, remote)
        .await?;
    assert_holds(&lease.await?, 77);
    Ok(())
}
