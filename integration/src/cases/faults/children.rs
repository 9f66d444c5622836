//! A process starts another program, or forks.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, ensure};
use fabric_async::{Access, Connection, Endpoint, ErrorKind, Listener};
use futures::executor::block_on;
use rustix::process::{Pid, WaitOptions, waitpid};

use super::software;
use crate::cases::connections::support::{assert_fails, eventually};
use crate::cases::streams::apart::{alone, at_once, cases_apart, descriptors};
use crate::harness::{End, Link, Outcome, Row, Suite, connected, reliable, tcp};

cases_apart! {
    |row| software(row) && tcp(row), on_every_row => [
        no_descriptor_survives_exec,
        a_forked_child_fails_at_once_and_harms_nobody,
    ],
    |row| row.suite == Suite::Verbs && connected(row), alone => [no_descriptor_of_verbs_survives_exec],
    |row| software(row) && row.provider.starts_with("tcp"), alone => [a_silent_client_goes_with_its_listener],
}

async fn on_every_row(row: Row, case: &str) -> Outcome {
    at_once(row, software, |row| alone(row, case)).await
}

async fn ping(from: &End, to: &End) -> Outcome {
    from.peer.send("ping").await?;
    ensure!(to.message().await? == "ping");
    Ok(())
}

/// The descriptors that a program would get if this process started one now.
fn inheritable() -> anyhow::Result<BTreeSet<String>> {
    let script =
        r#"for fd in /proc/$$/fd/*; do [ -e $fd ] && echo "$fd $(readlink $fd)"; done; true"#;
    let mut shell = std::process::Command::new("sh");
    let listing = String::from_utf8(shell.args(["-c", script]).output()?.stdout)?;
    let is_standard = |line: &&str| ["0 ", "1 ", "2 "].iter().any(|fd| line.starts_with(fd));
    let lines = listing
        .lines()
        .filter_map(|line| Some(line.split_once("/fd/")?.1));
    let (standard, others): (Vec<_>, Vec<_>) = lines.partition(is_standard);
    ensure!(standard.len() == 3, "{listing}");
    Ok(others.into_iter().map(str::to_owned).collect())
}

async fn no_descriptor_survives_exec(row: Row) -> Outcome {
    let before = inheritable()?;
    let (a, b) = row.pair().await?;
    let link = Link::on(b.domain().clone());
    let _listener = match connected(&row) {
        true => Some(link.listen(row).await?),
        false => None,
    };
    ping(&a, &b).await?;
    assert_eq!(inheritable()?, before);
    Ok(())
}

async fn no_descriptor_of_verbs_survives_exec(row: Row) -> Outcome {
    no_descriptor_survives_exec(row).await
}

async fn a_forked_child_fails_at_once_and_harms_nobody(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    ping(&a, &b).await?;
    let (mut verdict, mut report) = std::io::pipe()?;
    let region = b.register(4096, Access::empty()).await?;
    let mut waiting = Box::pin(b.recv());
    ensure!(futures::poll!(&mut waiting).is_pending());

    // SAFETY: the child uses only this library, which is what is being tested, and then exits.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        // SAFETY: it only sets a timer, whose signal ends a child that hangs.
        unsafe { libc::alarm(60) };
        // Tokio's workers are gone, so its budget would never be renewed.
        block_on(tokio::task::unconstrained(async {
            let (kind, words) = (ErrorKind::Unsupported, "forked");
            assert_fails(waiting.await, kind, &[&words]);
            assert_fails(a.peer.send("from the child").await, kind, &[&words]);
            assert_fails(row.domain(), kind, &[&words]);
            assert_fails(Connection::connect((row.ip(), 1)).await, kind, &[&words]);
            assert_fails(Listener::bind("localhost:0").await, kind, &[&words]);
            assert_fails(Endpoint::bind(row.any_port()).await, kind, &[&words]);
            assert!(Link::on(a.domain().clone()).endpoint().await.is_err());
            assert!(a.domain().spawn(async {}).await.is_err());
            assert!(a.shutdown().await.is_err());
            a.domain().shutdown().await;
        }));
        drop((a, b, region));
        report.write_all(b"done")?;
        std::process::exit(0);
    };
    drop(report);
    let mut said = String::new();
    verdict.read_to_string(&mut said)?;
    waitpid(Some(child), WaitOptions::empty())?;
    ensure!(said == "done", "the child did not get to its end");

    a.peer.send("from the parent").await?;
    ensure!(waiting.await?.context("it ended")? == "from the parent");
    ping(&b, &a).await?;
    if reliable(&row) {
        a.shutdown().await?;
    }
    Ok(())
}

/// The provider has accepted its socket, and waits for its request.
async fn a_silent_client_goes_with_its_listener(row: Row) -> Outcome {
    let (near, far) = (Link::on(row.domain()?), Link::on(row.domain()?));
    let sockets = || {
        descriptors()
            .iter()
            .filter(|one| one.starts_with("socket:"))
            .count()
    };
    let before = sockets();
    // A later client shows that the silent one has been accepted.
    let mut silent = if connected(&row) {
        let listener = far.listen(row).await?;
        let silent = TcpStream::connect(listener.local_addr())?;
        tokio::try_join!(near.connect(listener.local_addr()), listener.accept())?;
        silent
    } else {
        let (own, other) = (far.endpoint().await?, near.endpoint().await?);
        let silent = TcpStream::connect(own.address().socket_addr().context("it has no port")?)?;
        other.insert(own.address())?.send("hello").await?;
        own.recv().await?;
        silent
    };
    ensure!(silent.read(&mut [0])? == 0);
    drop(silent);
    eventually(|| sockets() <= before).await;
    Ok(())
}
