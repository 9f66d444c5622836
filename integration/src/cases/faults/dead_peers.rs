//! A peer is killed, frozen or cut off before and during each kind of transfer, and comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use fabric_async::{
    Access, Connection, Endpoint, Error, ErrorKind, Filter, Listener, Messages, Peer,
    PostedReceive, RemoteRegion,
};
use futures::future::join_all;
use futures::{StreamExt, future};
use tokio::time::{timeout, timeout_at};

use super::fate::{Fate, Victim, hear_place, idly};
use super::operation::{LEN, Operation, TAG};
use super::{PATIENT, TABLE, in_long_run, reliable_software, software};
use crate::cases::streams::apart::{alone, at_once, cases_apart};
use crate::harness::network::on_the_near_host;
use crate::harness::{End, Link, Outcome, Row, connected, roles, tcp};

cases_apart! {
    |row| software(row) && tcp(row) || in_long_run(row), on_this_host => [every_transfer_to_a_killed_peer_fails],
    // On a connection, the sends that a frozen peer leaves hold up everything behind them. On rxm, the card goes on serving RMA.
    |row| software(row) && tcp(row) || in_long_run(row) && connected(row), on_this_host => [
        every_transfer_to_a_frozen_peer_times_out,
    ],
    |row| software(row) && tcp(row), on_two_hosts => [
        every_transfer_to_a_peer_that_is_cut_off_times_out,
    ],
}

roles![take_everything];

const LIMIT: Duration = Duration::from_millis(500);
/// What a loaded machine may add to it.
const SLACK: Duration = Duration::from_secs(5);

async fn on_this_host(row: Row, case: &str) -> Outcome {
    if in_long_run(&row) {
        return alone(row, case).await;
    }
    at_once(row, reliable_software, |row| alone(row, case)).await
}

async fn on_two_hosts(row: Row, case: &str) -> Outcome {
    let is_networked =
        |row: &Row| reliable_software(row) && !["local", "shm"].contains(&row.provider);
    at_once(row, is_networked, |row| on_the_near_host(row, case)).await
}

async fn every_transfer_to_a_killed_peer_fails(row: Row) -> Outcome {
    outlive(row, Fate::Killed).await
}

async fn every_transfer_to_a_frozen_peer_times_out(row: Row) -> Outcome {
    outlive(row, Fate::Frozen).await
}

async fn every_transfer_to_a_peer_that_is_cut_off_times_out(row: Row) -> Outcome {
    outlive(row, Fate::CutOff).await
}

/// Takes whatever comes, in the background.
fn drain(messages: Messages, post: impl Fn() -> PostedReceive<Vec<u8>> + Send + 'static) {
    tokio::spawn(messages.for_each(|_| future::ready(())));
    tokio::spawn(async move { while let Ok(Some(_)) = post().await {} });
}

/// Says its address, and then the handle of its region.
async fn take_everything(row: Row) -> Outcome {
    let (place, domain, filter) = (hear_place(row).await?, row.domain()?, Filter::tag(TAG));
    let region = domain.register(LEN, Access::READ_WRITE).await?;
    if connected(&row) {
        let listener = Listener::builder().domain(&domain).bind(place).await?;
        println!("{}\n{}", listener.local_addr(), region.remote());
        loop {
            let (own, _) = listener.accept().await?;
            drain(own.messages(), move || {
                own.recv_matching(vec![0; 8], filter)
            });
        }
    }
    // shm has no ports.
    let place = match row.provider {
        "local" | "shm" => row.any_port(),
        _ => place,
    };
    let own = Endpoint::builder().domain(&domain).bind(place).await?;
    println!("{}\n{}", own.address(), region.remote());
    drain(own.messages(), move || {
        own.recv_matching(vec![0; 8], filter)
    });
    future::pending().await
}

/// The survivor's side. All its peers share a domain, and an endpoint if it has one.
struct Survivor {
    row: Row,
    link: Link,
    endpoint: Option<Endpoint>,
}

impl Survivor {
    async fn new(row: Row) -> anyhow::Result<Self> {
        let mut link = Link::on(row.domain()?);
        link.timeout = LIMIT;
        let endpoint = match connected(&row) {
            true => None,
            false => Some(link.endpoint().await?),
        };
        Ok(Self {
            row,
            link,
            endpoint,
        })
    }

    async fn reach(&self, address: &str, limit: Duration) -> fabric_async::Result<End> {
        match &self.endpoint {
            Some(endpoint) => End::of_endpoint(endpoint, &address.parse()?),
            None => {
                let builder = Connection::builder().domain(&self.link.domain);
                let builder = builder.timeout(LIMIT).connect_timeout(limit);
                Ok(End::of_connection(builder.connect(address).await?))
            }
        }
    }

    /// A healthy peer in this process, and its region.
    async fn bystander(&self) -> anyhow::Result<(Peer, fabric_async::Region)> {
        let other = Link::on(self.row.domain()?);
        let (own, other) = match &self.endpoint {
            None => self.row.join(&self.link, &other).await?,
            Some(own) => {
                let other = other.endpoint().await?;
                let to_other = End::of_endpoint(own, other.address())?;
                (to_other, End::of_endpoint(&other, own.address())?)
            }
        };
        let region = other.register(LEN, Access::READ_WRITE).await?;
        drain(other.messages(), move || {
            other.recv_matching(vec![0; 8], Filter::tag(TAG))
        });
        Ok((own.peer, region))
    }
}

async fn all_succeed(row: Row, peer: &Peer, remote: RemoteRegion) -> Outcome {
    for operation in Operation::all(row) {
        let outcome = operation.run(peer, remote, PATIENT).await;
        outcome.with_context(|| format!("{operation:?}"))?;
    }
    Ok(())
}

/// Repeats `operation` until it fails after the strike. Before that, only a busy machine can fail it.
async fn keep_up(
    operation: Operation,
    (peer, remote): (Peer, RemoteRegion),
    is_struck: Arc<AtomicBool>,
) -> Error {
    loop {
        match operation.run(&peer, remote, LIMIT).await {
            Err(error) if is_struck.load(Ordering::SeqCst) => return error,
            Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}"),
            Ok(()) => {}
        }
    }
}

fn check(row: Row, fate: Fate, error: &Error) -> Outcome {
    let is_right = match (fate, error.kind()) {
        (Fate::Killed, ErrorKind::ConnectionLost) => true,
        (Fate::Killed, ErrorKind::TimedOut) => !connected(&row),
        (_, kind) => kind == ErrorKind::TimedOut,
    };
    ensure!(is_right, "{error:?}");
    Ok(())
}

async fn outlive(row: Row, fate: Fate) -> Outcome {
    let mut victim = Victim::start(row, "take_everything", fate).await?;
    let mut remote: RemoteRegion = victim.read_line().await?.parse()?;
    let (mut survivor, unknown) = (Survivor::new(row).await?, Survivor::new(row).await?);
    let (bystander, its_region) = survivor.bystander().await?;
    let mut end = survivor.reach(&victim.address, PATIENT).await?;
    all_succeed(row, &end.peer, remote)
        .await
        .context("at first")?;
    all_succeed(row, &bystander, its_region.remote()).await?;

    // The book says what shm makes of a peer that stops in the midst of a call.
    if row.provider == "shm" {
        victim.pause()?;
    }
    let is_struck = Arc::new(AtomicBool::new(false));
    let keep_up = |one| keep_up(one, (end.peer.clone(), remote), Arc::clone(&is_struck));
    let under_way = Vec::from_iter(Operation::all(row).map(keep_up).map(tokio::spawn));
    tokio::time::sleep(Duration::from_millis(fastrand::u64(5..20))).await;
    is_struck.store(true, Ordering::SeqCst);
    victim.strike().await?;
    let deadline = (Instant::now() + LIMIT + SLACK).into();
    for (operation, task) in Operation::all(row).zip(under_way) {
        let checked = async { check(row, fate, &timeout_at(deadline, task).await??) };
        checked
            .await
            .with_context(|| format!("{operation:?}, under way"))?;
    }

    let start = Instant::now();
    let later = join_all(Operation::all(row).map(|one| one.run(&end.peer, remote, LIMIT)));
    let later = timeout(LIMIT + SLACK, later);
    // Under emulation, each of rxm's attempts to connect takes a good part of the time limit.
    let outcomes = match in_long_run(&row) && !connected(&row) {
        true => later.await,
        false => idly(format!("{row}, {fate:?}"), later).await?,
    };
    for outcome in outcomes.context("what came later hangs")? {
        check(row, fate, &outcome.err().context("it succeeded")?).context("later")?;
    }
    ensure!(fate == Fate::Killed || start.elapsed() >= LIMIT);

    let patient = end.peer.read(vec![0; LEN], remote).timeout(PATIENT * 2);
    let patient = patient.start();
    if row.says_yes(TABLE, "A failed peer holds up others") {
        let held_up = Operation::Read.run(&bystander, its_region.remote(), LIMIT / 5);
        ensure!(
            held_up
                .await
                .is_err_and(|error| error.kind() == ErrorKind::TimedOut)
        );
    } else {
        let served = all_succeed(row, &bystander, its_region.remote()).await;
        served.context("to another peer")?;
    }
    drop(patient);
    // The book says that sockets blocks while it connects.
    if (row.provider, fate) != ("sockets", Fate::CutOff) {
        first_contact_fails(&unknown, &victim.address, remote).await?;
    }

    victim.come_back().await?;
    if fate == Fate::Killed {
        remote = victim.read_line().await?.parse()?;
        if row.says_yes(TABLE, "A failed peer holds up others") {
            survivor = Survivor::new(row).await?;
        }
        end = survivor.reach(&victim.address, PATIENT).await?;
    }
    all_succeed(row, &end.peer, remote)
        .await
        .context("once it was back")?;
    let new = unknown.reach(&victim.address, PATIENT).await;
    if connected(&row) {
        all_succeed(row, &new?.peer, remote)
            .await
            .context("on a new link")?;
    }
    Ok(())
}

/// Connecting, or else the first transfer and the close.
async fn first_contact_fails(unknown: &Survivor, address: &str, remote: RemoteRegion) -> Outcome {
    let start = Instant::now();
    let error = match unknown.reach(address, LIMIT).await {
        Err(error) => error,
        Ok(_) if unknown.endpoint.is_none() => bail!("it connected"),
        Ok(end) => {
            let (written, _) = tokio::join!(
                biased;
                Operation::Write.run(&end.peer, remote, LIMIT),
                end.shutdown()
            );
            written.err().context("the first write succeeded")?
        }
    };
    let kinds = [
        ErrorKind::TimedOut,
        ErrorKind::ConnectionRefused,
        ErrorKind::ConnectionLost,
    ];
    ensure!(kinds.contains(&error.kind()), "{error:?}");
    let time = start.elapsed();
    ensure!(
        time < LIMIT + SLACK,
        "the first contact took {time:?}: {error}"
    );
    Ok(())
}
