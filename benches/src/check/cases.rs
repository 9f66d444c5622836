//! What is checked. Both sides run the same function, in step.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::transfer::{Pool, Session, SessionListener};
use fabric_async::{
    Cancelled, Capabilities, CompletionLevel, ErrorKind, Filter, Peer, ReceiveBuffers, Region,
    RemoteRegion,
};
use serde::{Deserialize, Serialize};

use super::memory::{Guarded, Memory, compare, pattern};
use super::report::Outcome;
use super::side::{Line, Side, say};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Case {
    Messages,
    Tagged,
    Writes,
    Reads,
    Unregistered,
    Atomics,
    Immediates,
    Cancellation,
    Revocation,
    Leases,
    Waking,
    KilledPeer,
}

const LARGE: usize = (1 << 20) + 1;

impl Case {
    pub(super) async fn run<M: Memory>(self, side: &mut Side) -> Result<Outcome> {
        let provider = side.domain.provider();
        let needs = match self {
            Self::Messages | Self::Leases => Capabilities::MSG,
            Self::Tagged => Capabilities::TAGGED,
            Self::Atomics => Capabilities::ATOMIC,
            _ => Capabilities::RMA,
        };
        if !provider.capabilities().contains(needs) {
            return Ok(Outcome::NotOffered(format!("it has no FI_{needs}")));
        }
        if self == Self::Immediates && provider.immediate_size() == 0 {
            return Ok(Outcome::NotOffered("it has no immediate data".into()));
        }
        if self == Self::Leases {
            return leases(side).await.map(Outcome::Passed);
        }
        // On verbs, immediate data uses up a receive.
        let receives = if self == Self::Immediates {
            ReceiveBuffers::default()
        } else {
            ReceiveBuffers::caller_posted()
        };
        let peer = &side.link(receives).await?;
        let note = match self {
            Self::Atomics => atomics(side, peer).await?,
            Self::Unregistered => unregistered(side, peer).await?,
            Self::Cancellation => cancellation::<M>(side, peer).await?,
            Self::Revocation => revocation::<M>(side, peer).await?,
            Self::Waking => waking(side, peer).await?,
            Self::KilledPeer => killed_peer(side, peer).await?,
            _ => {
                let mut note = String::new();
                for len in sizes(side).await? {
                    note = self
                        .transfer::<M>(side, peer, len)
                        .await
                        .with_context(|| format!("with {len} bytes"))?;
                }
                note
            }
        };
        Ok(Outcome::Passed(note))
    }

    /// What to try if it fails for no more specific reason.
    pub(super) fn remedy(self) -> &'static str {
        match self {
            Self::Messages | Self::Tagged => {
                "Check that the hosts' ports are up and on one network. If only large sizes fail, compare their MTUs."
            }
            Self::Writes | Self::Reads => {
                "If messages pass, check the firmware and the driver, and for a GPU the IOMMU and ACS settings."
            }
            Self::Unregistered => "A registration cache may be stale. Try FI_MR_CACHE_MAX_COUNT=0.",
            Self::Atomics => "Do not use atomics on this provider.",
            Self::Immediates => {
                "Do not use immediate data, halos or rings on this provider. cxi needs libfabric 2.5 for them."
            }
            Self::Cancellation => {
                "Choose another provider, since futures cannot be dropped safely on this one."
            }
            Self::Revocation => {
                "Keys outlive their regions, so trust every peer. Try FI_MR_CACHE_MAX_COUNT=0."
            }
            Self::Leases => "Streams also need TCP between the hosts. Check the firewall.",
            Self::Waking => "Set FABRIC_ASYNC_SPIN=busy, so that no domain sleeps.",
            Self::KilledPeer => "Choose another provider where peers may die.",
        }
    }

    /// One transfer, whose bytes and neighbours are checked.
    async fn transfer<M: Memory>(self, side: &mut Side, peer: &Peer, len: usize) -> Result<String> {
        let (data, is_source) = (
            pattern(len, len),
            side.is_initiator != (self == Self::Reads),
        );
        let own = Guarded::<M>::new(
            side,
            &if is_source {
                data.clone()
            } else {
                vec![0; len]
            },
        )
        .await?;
        let (range, tag) = (
            own.range.clone(),
            (self == Self::Tagged).then_some(len as u64),
        );
        let arrival = side.domain.assign_immediate();
        let (remote, immediate) = side.swap((range.remote(), arrival.value())).await?;
        match (self, side.is_initiator, tag) {
            (Self::Messages | Self::Tagged, true, Some(tag)) => {
                _ = peer.send(range).tag(tag).await?
            }
            (Self::Messages | Self::Tagged, true, None) => _ = peer.send(range).await?,
            (Self::Messages | Self::Tagged, false, _) => {
                let received = side
                    .recv(range, tag.map_or(Filter::untagged(), Filter::tag))
                    .await?;
                let envelope = received.context("the link has ended")?.envelope();
                ensure!(
                    (envelope.size(), envelope.tag()) == (len, tag),
                    "the message came as {envelope:?}"
                );
            }
            (Self::Writes, true, _) => {
                peer.write(range, remote)
                    .completion(CompletionLevel::Delivered)
                    .await?;
                side.tell(())?;
            }
            (Self::Writes, false, _) => side.hear().await?,
            (Self::Immediates, true, _) => {
                _ = peer.write(range, remote).immediate(immediate).await?
            }
            (Self::Immediates, false, _) => arrival.wait(1).await?,
            (Self::Reads, true, _) => _ = peer.read(range, remote).await?,
            _ => {}
        }
        if !is_source {
            own.expect(&data, matches!(self, Self::Writes | Self::Immediates))
                .await?;
        }
        side.swap(()).await?;
        ensure!(arrival.pending() == 0, "immediate data came more than once");
        Ok(own.range.note())
    }
}

/// Those around the limits at which providers change their protocol.
async fn sizes(side: &mut Side) -> Result<Vec<usize>> {
    let (inject, most) = (
        side.domain.provider().inject_size(),
        side.domain.provider().max_message_size(),
    );
    let edges = [inject, 4096, 8928, 16 << 10, 64 << 10]
        .into_iter()
        .flat_map(|edge| [edge, edge + 1]);
    let own = Vec::from_iter(
        edges
            .chain([1, 7, LARGE, (4 << 20) + 7])
            .filter(|len| (1..=most).contains(len)),
    );
    let theirs = side.swap(own.clone()).await?;
    Ok(if side.is_initiator { own } else { theirs })
}

/// Registers `len` bytes on the host, and gives the other side's handle too.
async fn regions(side: &mut Side, len: usize) -> Result<(Region, RemoteRegion)> {
    let region = side.register(len).await?;
    let remote = side.swap(region.remote()).await?;
    Ok((region, remote))
}

/// Each buffer is freed before the next is allocated, so that they share an address and not their pages.
async fn unregistered(side: &mut Side, peer: &Peer) -> Result<String> {
    let (_region, remote) = regions(side, 2 * LARGE).await?;
    for round in (0..4).filter(|_| side.is_initiator) {
        let parts = vec![pattern(round, 2 * LARGE - 5), pattern(round, 5)];
        let expected = parts.concat();
        peer.write_vectored(parts, remote)
            .completion(CompletionLevel::Delivered)
            .await?;
        compare(&peer.read(vec![0; remote.len()], remote).await?, &expected)?;
    }
    side.swap(String::new()).await
}

async fn atomics(side: &mut Side, peer: &Peer) -> Result<String> {
    const STEP: u64 = 0x0101_0101_0101;
    let (region, remote) = regions(side, 8).await?;
    let word = peer.atomic::<u64>(remote);
    let mut seen = futures::future::try_join_all((0..50).map(|_| word.fetch_add(STEP))).await?;
    seen.sort_unstable();
    ensure!(
        seen.into_iter().eq((0..50).map(|count| count * STEP)),
        "additions were lost or repeated"
    );
    ensure!(
        word.compare_exchange(1, 2).await? == Err(50 * STEP),
        "a comparison was wrong"
    );
    ensure!(
        word.compare_exchange(50 * STEP, 7).await?.is_ok(),
        "a comparison was wrong"
    );
    side.swap(()).await?;
    compare(&region.to_vec(), &7_u64.to_ne_bytes()).map(|()| String::new())
}

async fn cancellation<M: Memory>(side: &mut Side, peer: &Peer) -> Result<String> {
    let (data, unused) = (
        pattern(1, LARGE),
        side.recv(vec![0; 64], Filter::untagged()),
    );
    let dropped = Guarded::<M>::new(side, &vec![0; LARGE]).await?;
    let last = Guarded::<M>::new(side, &vec![0; LARGE]).await?;
    match unused.cancel().await {
        Ok(Cancelled::TooLate(_)) => bail!("a receive took a message that nobody sent"),
        // Where it stays posted, its message must go to the next.
        Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error.into()),
        _ => {}
    }
    let remotes = side
        .swap([dropped.range.remote(), last.range.remote()])
        .await?;
    if side.is_initiator {
        // A write that used its buffer after that was freed would bring the next allocation's bytes.
        let _others = Vec::from_iter((0..8).map(|_| {
            drop(peer.write(data.clone(), remotes[0]).start());
            pattern(2, LARGE)
        }));
        peer.write(data.clone(), remotes[1])
            .completion(CompletionLevel::Delivered)
            .await?;
        peer.send("after").await?;
    } else {
        let received = side.recv(vec![0; 64], Filter::untagged()).await?;
        compare(received.context("the link has ended")?.buffer(), b"after")?;
        last.expect(&data, true).await?;
        let arrived = dropped.range.bytes(true).await?;
        ensure!(
            std::iter::zip(arrived, data).all(|(byte, sent)| byte == 0 || byte == sent),
            "a dropped write has brought wrong bytes"
        );
    }
    side.swap(String::new()).await
}

async fn revocation<M: Memory>(side: &mut Side, peer: &Peer) -> Result<String> {
    let (own, mut note) = (Guarded::<M>::new(side, &[0; 64]).await?, String::new());
    let remote = side.swap(own.range.remote()).await?;
    let write = |seed| {
        peer.write(pattern(seed, 64), remote)
            .completion(CompletionLevel::Delivered)
    };
    if side.is_initiator {
        write(1).await?;
    }
    side.swap(()).await?;
    own.range.revoke();
    side.swap(()).await?;
    if side.is_initiator {
        let refusal = write(2)
            .await
            .err()
            .context("a write with a revoked key has succeeded")?;
        note = format!("the write failed with {:?}", refusal.kind());
    }
    side.swap(()).await?;
    if !side.is_initiator {
        own.expect(&pattern(1, 64), true)
            .await
            .context("a revoked region has changed")?;
    }
    Ok(note)
}

/// Pages go from host memory to host memory, or through a pool on the GPU and back.
async fn leases(side: &mut Side) -> Result<String> {
    const PAGE: usize = 32 << 10;
    const PAGES: usize = 64;
    let ip = side.ip;
    if !side.is_initiator {
        let listener = SessionListener::new([FabricListener::builder()
            .domain(&side.domain)
            .bind((ip, 0))
            .await?])?;
        side.tell(listener.local_addr())?;
        let (session, pool) = (listener.accept().await?, Pool::builder(PAGE, PAGES));
        let pool = side
            .gpu
            .iter()
            .fold(pool, |pool, gpu| pool.device(gpu.clone()))
            .build()
            .await?;
        let lease = session.lease(pool.try_allocate(PAGES)?);
        side.tell(lease.remote()?)?;
        let pages = lease.await?;
        session.write(&pages, side.hear().await?).await?;
        let lease = session.lease(pages);
        let stale = lease.remote()?;
        ensure!(
            lease.cancel().await.is_some(),
            "a cancelled lease kept its pages"
        );
        side.tell(stale)?;
        return side.hear().await;
    }
    let rail = FabricStream::builder().domain(&side.domain);
    let session = Session::builder()
        .rail_with(side.hear::<String>().await?, rail)
        .connect()
        .await?;
    let link = session.rails().remove(0).link;
    ensure!(
        link.transport().provider().is_some(),
        "the stream has fallen back to its TCP socket"
    );
    let pool = Pool::new(PAGE, 2 * PAGES).await?;
    let mut pages = pool.try_take((0..PAGES).rev().map(|page| 2 * page))?;
    for page in 0..PAGES {
        pages
            .page_mut(0, page)?
            .copy_from_slice(&pattern(page, PAGE));
    }
    session.write(&pages, side.hear().await?).await?;
    let lease = session.lease(pool.try_allocate(PAGES)?);
    side.tell(lease.remote()?)?;
    let back = lease.await?;
    (0..PAGES).try_for_each(|page| compare(back.page(0, page)?, &pattern(page, PAGE)))?;
    ensure!(
        session.write(&pages, side.hear().await?).await.is_err(),
        "a write to a cancelled lease has succeeded"
    );
    side.tell("").map(|()| String::new())
}

/// Both domains sleep as soon as they can. A message must wake the target's task, and a read its provider.
async fn waking(side: &mut Side, peer: &Peer) -> Result<String> {
    const SILENCE: Duration = Duration::from_millis(250);
    let (_region, remote) = regions(side, 8).await?;
    let mut took = Duration::ZERO;
    // The first round also connects.
    for _ in 0..2 {
        let receive = side.recv(vec![0; 8], Filter::untagged());
        if side.is_initiator {
            tokio::time::sleep(SILENCE).await;
            peer.read(vec![0; 8], remote).await?;
            tokio::time::sleep(SILENCE).await;
            let start = Instant::now();
            peer.send("ping").await?;
            receive.await?.context("the link has ended")?;
            took = start.elapsed();
        } else {
            receive.await?.context("the link has ended")?;
            peer.send("pong").await?;
        }
    }
    side.swap(()).await?;
    Ok(format!("a round trip after silence took {took:.1?}"))
}

async fn killed_peer(side: &mut Side, peer: &Peer) -> Result<String> {
    let (_region, remote) = regions(side, LARGE).await?;
    if !side.is_initiator {
        side.hear::<()>().await?;
        say(&Line::Kill)?;
        return std::future::pending().await;
    }
    peer.read(vec![0; LARGE], remote).await?;
    side.swap(()).await?;
    let start = Instant::now();
    let failure = peer
        .read(vec![0; LARGE], remote)
        .await
        .err()
        .context("a read from a dead process has succeeded")?;
    Ok(format!(
        "a read failed with {:?} after {:.1?}",
        failure.kind(),
        start.elapsed()
    ))
}
