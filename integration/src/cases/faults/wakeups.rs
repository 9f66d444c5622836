//! With spinning off, bursts come with random gaps, and no timer has to rescue a lost wake-up.
//!
//! The proof is that the domains' threads have no timers: this program defines `ppoll`, in which they
//! sleep, and takes their time-outs away. A wake-up that is lost then stalls the case for good.

use std::cell::Cell;
use std::ptr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{Access, Capabilities, Domain, Filter, Policy};
use futures::future::try_join_all;
use tokio::time::timeout;

use super::{PATIENT, software};
use crate::cases::pattern;
use crate::cases::streams::support::{connect_pair, echo, expect_echo};
use crate::harness::{End, Link, Outcome, Row, cases, is_full_size, reliable, rma};

cases! {
    software => [sized_bursts_need_no_timer],
    |row| software(row) && reliable(row) => [sized_bursts_on_a_stream_need_no_timer],
}

thread_local! {
    /// How many time-outs this thread has been denied, if it is to have none.
    static DENIED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Takes the place of the C library's, and differs only on threads that ask for it.
#[unsafe(no_mangle)]
unsafe extern "C" fn ppoll(
    entries: *mut libc::pollfd,
    count: libc::nfds_t,
    limit: *const libc::timespec,
    mask: *const libc::sigset_t,
) -> libc::c_int {
    const KERNEL_MASK_LEN: usize = 8;
    // SAFETY: it is null or valid, as `ppoll` demands. The kernel changes the one that it is given.
    let mut limit = unsafe { limit.as_ref() }.copied();
    if let (Some(denied), Some(time)) = (DENIED.get(), limit)
        && (time.tv_sec, time.tv_nsec) != (0, 0)
    {
        DENIED.set(Some(denied + 1));
        limit = None;
    }
    let limit = limit.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
    // SAFETY: the other arguments are the caller's.
    unsafe {
        libc::syscall(
            libc::SYS_ppoll,
            entries,
            count,
            limit,
            mask,
            KERNEL_MASK_LEN,
        ) as _
    }
}

fn sleeping_domain(row: Row) -> fabric_async::Result<Domain> {
    row.domain_builder().policy(Policy::Sleeping).build()
}

/// Runs `burst` again and again, given random numbers. Providers that can wake no sleeper keep their
/// timers, since polling is all that they have.
async fn without_timers(
    row: Row,
    domains: [&Domain; 2],
    mut burst: impl AsyncFnMut(&mut fastrand::Rng) -> Outcome,
) -> Outcome {
    let seed = fastrand::u64(..);
    let mut random = fastrand::Rng::with_seed(seed);
    // A connectionless provider announces no end to its connecting, so that takes retries.
    burst(&mut random).await?;
    let has_descriptors = domains[0].provider().wakes_sleepers();
    let set = async |denied| {
        let swap = |domain: &Domain| domain.spawn(async move { DENIED.replace(denied) });
        try_join_all(domains.map(swap)).await
    };
    set(has_descriptors.then_some(0)).await?;
    let rounds = match (has_descriptors, is_full_size()) {
        (true, true) => 2000,
        (true, false) => 400,
        (false, _) => row.repeats(100).max(20),
    };
    for round in 0..rounds {
        // From nothing to 2 ms, so as to meet a thread at every point on its way to sleep.
        let end = Instant::now() + Duration::from_nanos(random.u64(..2_000_000) >> random.u8(..10));
        while Instant::now() < end {
            std::hint::spin_loop();
        }
        // Less than the period of a stream's heartbeats.
        let ran = timeout(PATIENT / 3, burst(&mut random)).await;
        ran.with_context(|| format!("round {round} of seed {seed} stalls"))??;
    }
    let denied = set(None).await?;
    ensure!(
        !has_descriptors || denied.iter().all(|count| *count > Some(0)),
        "{denied:?}"
    );
    Ok(())
}

async fn sized_bursts_need_no_timer(row: Row) -> Outcome {
    const LARGE: usize = 40_000;
    let links = [
        Link::on(sleeping_domain(row)?),
        Link::on(sleeping_domain(row)?),
    ];
    let (a, b) = row.join(&links[0], &links[1]).await?;
    let region = match rma(&row) {
        true => Some(b.register(LARGE, Access::READ_WRITE).await?),
        false => None,
    };
    // Echoes come from the domain's thread and from Tokio's, whichever gets a message.
    let echo = async |end: End| {
        while let Ok(Some(message)) = end.recv().await {
            end.peer.send(message).await?;
        }
        Outcome::Ok(())
    };
    let _echoes = (
        b.domain().spawn(echo(b.clone())),
        tokio::spawn(echo(b.clone())),
    );

    without_timers(row, [a.domain(), b.domain()], async |random| {
        let len = [8, 1000, LARGE][random.usize(..if reliable(&row) { 3 } else { 2 })];
        let (bytes, count) = (pattern(random.usize(..1000), len), random.usize(1..=6));
        try_join_all((0..count).map(|_| a.peer.send(bytes.clone()))).await?;
        for _ in 0..count {
            ensure!(*a.message().await? == bytes);
        }
        if let Some(region) = region.as_ref().filter(|_| random.bool()) {
            let remote = region.remote().slice(..len)?;
            a.peer.write(bytes.clone(), remote).await?;
            ensure!(a.peer.read(vec![0; len], remote).await? == bytes);
        }
        if row.has(Capabilities::TAGGED) && random.bool() {
            // The receive comes before its message, or after.
            let send = a.peer.send(bytes.clone()).tag(1).start();
            let (_, got) = tokio::try_join!(send, b.recv_matching(vec![0; len], Filter::tag(1)))?;
            ensure!(got.is_some_and(|got| *got.buffer() == bytes));
        }
        Ok(())
    })
    .await?;
    b.domain().shutdown().await;
    Ok(())
}

async fn sized_bursts_on_a_stream_need_no_timer(row: Row) -> Outcome {
    const DAY: Duration = Duration::from_secs(24 * 3600);
    let (near, far) = (sleeping_domain(row)?, sleeping_domain(row)?);
    let server = FabricListener::builder().domain(&far).keep_alive(DAY);
    let client = FabricStream::builder().domain(&near).keep_alive(DAY);
    let listener = server.bind(row.any_port()).await?;
    let (mut a, b) = connect_pair(&listener, &client.fallback_timeout(PATIENT)).await?;
    tokio::spawn(echo(b));
    without_timers(row, [&near, &far], async |random| {
        let len = 1 + (random.usize(..60_000) >> random.u8(..12));
        expect_echo(&mut a, len).await
    })
    .await
}
