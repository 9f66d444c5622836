//! Descriptors and lockable memory: they are given back, and running out of them is an error.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use fabric_async::{Access, Connection, Domain, Error, ErrorKind};
use futures::FutureExt;
use rustix::mm::{MlockAllFlags, mlockall, munlockall};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::time::timeout;

use super::{PATIENT, software};
use crate::cases::connections::support::{assert_fails, eventually};
use crate::cases::pattern;
use crate::cases::streams::apart::{alone, at_once, cases_apart, descriptors};
use crate::cases::streams::support::{MIB, client, connect_pair, each_carrier, pass, server};
use crate::harness::{Child, End, Link, Outcome, Row, Suite, connected, tcp};

cases_apart! {
    |row| software(row) && connected(row), alone => [cancelled_connects_and_accepts_leak_no_descriptor],
    |row| row.suite == Suite::Software && row.provider == "tcp;ofi_rxm", alone => [
        a_large_send_that_is_left_waiting_keeps_no_domain_open,
        a_large_send_that_never_left_keeps_no_domain_open,
    ],
    |row| software(row) && tcp(row), on_every_row => [a_lack_of_descriptors_is_an_error_that_passes],
    |row| software(row) && tcp(row), on_each_carrier => [streams_outlast_a_lack_of_descriptors],
    |row| software(row) && tcp(row), without_privilege => [a_lack_of_lockable_memory_is_an_error_that_passes],
}

/// How long to wait for what a lack of descriptors may have stopped for good.
const LIMIT: Duration = Duration::from_millis(200);

async fn on_every_row(row: Row, case: &str) -> Outcome {
    at_once(row, software, |row| alone(row, case)).await
}

async fn on_each_carrier(row: Row, case: &str) -> Outcome {
    let applies = |row: &Row| row.suite == Suite::Software && each_carrier(row);
    at_once(row, applies, |row| alone(row, case)).await
}

/// The limit does not bind the machine's own root.
async fn without_privilege(row: Row, case: &str) -> Outcome {
    Child::launch(row, case, &["unshare", "--user"])?
        .finish()
        .await
}

#[track_caller]
fn assert_exhausted<T>(result: fabric_async::Result<T>, words: &str) {
    let error = result.err().expect("it should fail");
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn lower_limit(resource: Resource, to: u64) -> Outcome {
    let mut limit = getrlimit(resource);
    limit.current = Some(limit.current.map_or(to, |current| current.min(to)));
    Ok(setrlimit(resource, limit)?)
}

/// Takes all descriptors but `spare`, until the result is dropped.
fn hoard(spare: usize) -> anyhow::Result<Vec<File>> {
    lower_limit(Resource::Nofile, 512)?;
    let mut files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    files.truncate(files.len().checked_sub(spare).context("too few are left")?);
    Ok(files)
}

async fn ping(from: &End, to: &End, limit: Duration) -> fabric_async::Result<()> {
    let bytes = pattern(1, 1000);
    let late = |_| Error::new(ErrorKind::TimedOut, "the message did not come");
    let sending = async { Ok(from.peer.send(bytes.clone()).await?) };
    let both = timeout(limit, async { tokio::try_join!(sending, to.recv()) });
    let (_, got) = both.await.map_err(late)??;
    let got = got.ok_or_else(|| Error::new(ErrorKind::ConnectionLost, "the stream ended"))?;
    assert_eq!(*got, bytes);
    Ok(())
}

async fn cancelled_connects_and_accepts_leak_no_descriptor(row: Row) -> Outcome {
    // It polls by hand, so its budget would never be renewed.
    tokio::task::unconstrained(cancel_in_a_loop(row)).await
}

async fn cancel_in_a_loop(row: Row) -> Outcome {
    let (near, far) = (Link::on(row.domain()?), Link::on(row.domain()?));
    let listener = far.listen(row).await?;
    let (a, b) = row.join(&near, &far).await?;
    ping(&a, &b, PATIENT).await?;
    let (address, before) = (listener.local_addr(), descriptors().len());
    let (mut accepted, mut answers) = (Vec::new(), [0; 2]);
    // One accept in three is cancelled after it has its request, which refuses that client.
    let mut turn = 0;
    let mut serve = |accepted: &mut Vec<Connection>| {
        turn += 1;
        match turn % 3 {
            0 => drop(listener.request().now_or_never()),
            _ => accepted.extend(
                listener
                    .accept()
                    .now_or_never()
                    .transpose()?
                    .map(|(own, _)| own),
            ),
        }
        Outcome::Ok(())
    };
    // Each connect is dropped a little later than the last, until enough have had their answer.
    let mut patience = Duration::from_micros(20);
    while answers.iter().any(|&count| count < row.repeats(40)) {
        let (start, mut connecting) = (Instant::now(), Box::pin(near.connect(address)));
        let answer = loop {
            serve(&mut accepted)?;
            match connecting.as_mut().now_or_never() {
                None if start.elapsed() < patience => std::thread::yield_now(),
                answer => break answer,
            }
        };
        match answer {
            None => patience = patience.mul_f32(1.05),
            Some(Ok(client)) => {
                let is_its_peer = |own: &&Connection| own.peer_addr() == client.local_addr();
                let server = accepted.iter().rfind(is_its_peer).or(accepted.last());
                let server = End::of_connection(server.context("nobody accepted it")?.clone());
                ping(&End::of_connection(client), &server, PATIENT).await?;
                answers[0] += 1;
            }
            Some(refusal) => {
                assert_fails(refusal, ErrorKind::ConnectionRefused, &[]);
                answers[1] += 1;
            }
        }
        accepted.clear();
    }
    let settled = eventually(|| {
        drop(listener.accept().now_or_never());
        descriptors().len() <= before
    });
    (timeout(PATIENT, settled).await)
        .with_context(|| format!("{before}, then {:?}", descriptors()))?;
    Ok(ping(&a, &b, PATIENT).await?)
}

async fn a_large_send_that_is_left_waiting_keeps_no_domain_open(row: Row) -> Outcome {
    check_domain_closes(row, async |end, child| {
        let _send = end.peer.send(pattern(1, MIB)).tag(1).start();
        ping(&end, &end, PATIENT).await?;
        end.domain().shutdown().await;
        child.kill().await
    })
    .await
}

async fn a_large_send_that_never_left_keeps_no_domain_open(row: Row) -> Outcome {
    check_domain_closes(row, async |end, child| {
        child.freeze_at_rest()?;
        // They are more than the sockets hold, and each is small enough to be sent unasked.
        let filler = Bytes::from(pattern(1, 16_000));
        let _ahead = Vec::from_iter((0..600).map(|_| end.peer.send(filler.clone()).start()));
        let send = end.peer.send(pattern(1, MIB)).start();
        child.kill().await?;
        assert!(send.await.is_err());
        end.domain().shutdown().await;
        Ok(())
    })
    .await
}

/// rxm registers a large message itself. If that were left behind, the peer's key would reach freed
/// memory, and the core's domain would stay open, which with 2.x shows in the descriptors.
async fn check_domain_closes(row: Row, play: impl AsyncFn(End, Child) -> Outcome) -> Outcome {
    let round = async || {
        let mut link = Link::on(row.domain()?);
        link.timeout = 10 * LIMIT;
        let (endpoint, mut child) = (link.endpoint().await?, Child::start(row, "echo_messages")?);
        child.write_line(endpoint.address()).await?;
        let mut end = End::of_endpoint(&endpoint, &child.read_line().await?.parse()?)?;
        end.peer = end.peer.with_timeout(PATIENT);
        ping(&end, &end, PATIENT).await?;
        play(end, child).await
    };
    round().await?;
    let before = descriptors().len();
    round().await?;
    (timeout(PATIENT, eventually(|| descriptors().len() <= before)).await)
        .with_context(|| format!("{before}, then {:?}", descriptors()))
}

/// Opens a domain, and exchanges messages between it and `far`, which has its endpoint or listener.
async fn join(
    row: Row,
    far: &Far,
    limit: Duration,
    opened: &mut Option<Domain>,
) -> fabric_async::Result<()> {
    let mut near = Link::on(opened.insert(row.domain()?).clone());
    near.timeout = limit;
    let (a, b) = match far {
        Far::Listener(listener) => {
            let client = Connection::builder()
                .domain(&near.domain)
                .connect_timeout(limit);
            let (a, (b, _)) =
                tokio::try_join!(client.connect(listener.local_addr()), listener.accept())?;
            (End::of_connection(a), End::of_connection(b))
        }
        Far::Endpoint(far) => {
            let near = near.endpoint().await?;
            (
                End::of_endpoint(&near, far.address())?,
                End::of_endpoint(far, near.address())?,
            )
        }
    };
    ping(&a, &b, limit).await?;
    ping(&b, &a, limit).await
}

enum Far {
    Listener(fabric_async::Listener),
    Endpoint(fabric_async::Endpoint),
}

async fn a_lack_of_descriptors_is_an_error_that_passes(row: Row) -> Outcome {
    // A link that is open needs none, to work or to close.
    let (a, b) = row.pair().await?;
    ping(&a, &b, PATIENT).await?;
    ping(&b, &a, PATIENT).await?;
    let hoarded = hoard(0)?;
    ping(&a, &b, PATIENT).await?;
    assert_exhausted(row.domain(), "descriptors");
    b.peer.send("last words").await?;
    b.shutdown().await?;
    ensure!(*a.message().await? == *b"last words");
    _ = a.peer.send(pattern(1, 1000)).timeout(LIMIT).await;
    drop(hoarded);
    tokio::join!(a.domain().shutdown(), b.domain().shutdown());

    // Each descriptor that opening takes is, in its turn, the one too many.
    let link = Link::on(row.domain()?);
    let far = match connected(&row) {
        true => Far::Listener(link.listen(row).await?),
        false => Far::Endpoint(link.endpoint().await?),
    };
    for spare in 0.. {
        let (hoarded, mut opened) = (hoard(spare)?, None);
        let outcome = join(row, &far, LIMIT, &mut opened).await;
        drop(hoarded);
        if let Some(domain) = opened {
            domain.shutdown().await;
        }
        // Whoever had to wait is served now, and is gone.
        if let Far::Listener(listener) = &far {
            while timeout(LIMIT / 20, listener.accept()).await.is_ok() {}
        }
        let Err(error) = outcome else { break };
        // A peer that cannot accept looks like one that is gone.
        let kinds = [
            ErrorKind::Exhausted,
            ErrorKind::TimedOut,
            ErrorKind::ConnectionLost,
            ErrorKind::ConnectionRefused,
        ];
        ensure!(
            kinds.contains(&error.kind()),
            "with {spare} left: {error:?}"
        );
    }
    Ok(join(row, &far, PATIENT, &mut None).await?)
}

async fn streams_outlast_a_lack_of_descriptors(row: Row) -> Outcome {
    let listener = server(row)?.bind(row.any_port()).await?;
    let (client, address) = (client(row)?, listener.local_addr()?);
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let impatient = client
        .clone()
        .handshake_timeout(LIMIT)
        .fallback_timeout(LIMIT);
    for spare in 0.. {
        let _hoarded = hoard(spare)?;
        let outcome = timeout(PATIENT, impatient.connect(address)).await?;
        pass(&mut a, &mut b, 100_000).await?;
        if outcome.is_ok() {
            ensure!(spare > 0);
            break;
        }
    }
    let mut c = client.connect(address).await?;
    loop {
        let (mut d, _) = listener.accept().await?;
        if d.link().id() == c.link().id() {
            return pass(&mut c, &mut d, 100_000).await;
        }
    }
}

/// Software providers pin nothing, so this process has all its new memory locked, as real-time ones do.
async fn a_lack_of_lockable_memory_is_an_error_that_passes(row: Row) -> Outcome {
    const LEN: usize = 64 * MIB;
    let (a, b) = row.pair().await?;
    ping(&a, &b, PATIENT).await?;
    lower_limit(Resource::Memlock, LEN as u64 / 2)?;
    mlockall(MlockAllFlags::FUTURE)?;
    let (region, buffer) = (
        b.register(LEN, Access::WRITE).await,
        b.domain().buffer(LEN).await,
    );
    munlockall()?;
    assert_exhausted(region, "ulimit -l");
    assert_exhausted(buffer, "ulimit -l");
    b.domain().buffer(LEN).await?;
    let region = b.register(LEN, Access::WRITE).await?;
    Ok(a.peer
        .write("room again", region.remote())
        .await
        .map(drop)?)
}
