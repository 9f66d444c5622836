//! Sessions with several rails, some of which are slow or fail.

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::transfer::RemoteLease;

use super::*;
use crate::cases::streams::apart::cases_apart;
use crate::harness::network::{Host, with_hosts};
use crate::harness::{Child, cases, reliable, roles, short_limit, tcp};

cases! {
    reliable => [rails_of_different_transports_share_a_transfer],
    |row| tcp(row) || local(row) => [a_rail_that_is_closed_loses_no_page_and_no_message],
}

cases_apart! {
    |row| tcp(row) || socket(row), with_hosts => [rails_share_by_their_rates_and_survive_a_cut],
}

roles![a_host_with_two_links];

async fn rails_of_different_transports_share_a_transfer(row: Row) -> Outcome {
    let listeners = [
        server(row)?.bind(row.any_port()).await?,
        server(Row::SOCKET)?.bind(row.any_port()).await?,
    ];
    let builder = Session::builder().rail_with(listeners[0].local_addr()?, client(row)?);
    let builder = builder.rail_with(listeners[1].local_addr()?, client(Row::SOCKET)?);
    let listener = SessionListener::new(listeners)?;
    let (a, b, pool) = (
        builder.connect().await?,
        listener.accept().await?,
        Pool::new(32 * KIB, 128).await?,
    );
    let source = filled(scattered(&pool, 64, 1)?, 1)?;
    while a.rails().iter().any(|rail| rail.bytes_sent == 0) {
        let lease = b.lease(filled(pool.allocate(64).await?, 2)?);
        a.write(&source, lease.remote()?).await?;
        assert_holds(&lease.await?, 1);
    }
    assert_eq!((a.rails().len(), b.rails().len()), (2, 2));
    Ok(())
}

/// The first rail carries the messages, and its domain is shut down under it.
async fn a_rail_that_is_closed_loses_no_page_and_no_message(row: Row) -> Outcome {
    let (listener, domain) = (listener(row).await?, row.domain()?);
    let builder = Session::builder().rail_with(listener.local_addr(), any_client().domain(&domain));
    let a = builder
        .rail_with(listener.local_addr(), client(row)?)
        .connect()
        .await?;
    let (b, pool) = (listener.accept().await?, Pool::new(32 * KIB, 1024).await?);
    let (lease, mut source) = (
        b.lease(pool.allocate(512).await?),
        filled(pool.allocate(512).await?, 1)?,
    );
    let write = a.write(&source, lease.remote()?);
    for round in 0..200 {
        for message in 0..5 {
            a.send(&[round, message]).await?;
        }
        if round == 3 {
            let domain = domain.clone();
            tokio::spawn(async move { domain.shutdown().await });
        }
        for message in 0..5 {
            assert_eq!(b.recv().await?.as_deref(), Some(&[round, message][..]));
        }
    }
    write.await?;
    fill(&mut source, 2)?;
    assert_holds(&lease.await?, 1);
    eventually(|| a.rails().len() == 1).await;
    assert_works(&a, &b).await
}

const PAGES: usize = 384;

/// Answers each command with a line. The server sends a lease for each message, and says whether its pages came whole.
async fn a_host_with_two_links(row: Row) -> Outcome {
    let (pool, mut session, mut write) = (Pool::new(32 * KIB, PAGES).await?, None, None);
    let mut served = None;
    loop {
        let command = Child::hear().await?;
        let answer = match (&*command, &session) {
            ("serve", _) => {
                let listener = FabricListener::builder()
                    .keep_alive(short_limit(row))
                    .bind("0.0.0.0:7471")
                    .await?;
                served = Some(tokio::spawn(serve(
                    SessionListener::new([listener])?,
                    pool.clone(),
                )));
                String::new()
            }
            ("connect", _) => {
                let stream = FabricStream::builder()
                    .keep_alive(short_limit(row))
                    .handshake_timeout(short_limit(row));
                let stream = if socket(&row) {
                    stream.without_libfabric()
                } else {
                    stream.provider("tcp")
                };
                let builder = Session::builder().rail_with("198.18.1.2:7471", stream.clone());
                session
                    .insert(
                        builder
                            .rail_with("198.18.2.2:7471", stream)
                            .connect()
                            .await?,
                    )
                    .rails()
                    .len()
                    .to_string()
            }
            ("start", Some(session)) => {
                let source = filled(pool.allocate(PAGES).await?, 1)?;
                session.send(b"").await?;
                let remote = RemoteLease::from_bytes(&session.recv().await?.unwrap_or_default())?;
                let (_, started) = write.insert((Instant::now(), session.write(&source, remote)));
                eventually(|| started.progress().done > MIB).await;
                String::new()
            }
            ("finish", Some(session)) => {
                let (start, write) = write.take().context("none was started")?;
                write.await?;
                let seconds = start.elapsed().as_secs_f64();
                ensure!(session.recv().await?.as_deref() == Some(&b"whole"[..]));
                let mut rails = session.rails();
                rails.sort_by_key(|rail| rail.link.peer_addr());
                Vec::from_iter(
                    [seconds.to_string()]
                        .into_iter()
                        .chain(rails.iter().map(|rail| rail.bytes_sent.to_string())),
                )
                .join(" ")
            }
            ("close", Some(session)) => {
                session.send(b"last").await?;
                session.close();
                String::new()
            }
            ("last", _) => format!("{:?}", served.take().context("it does not serve")?.await??),
            ("rejoin", Some(session)) => {
                eventually(|| session.rails().len() == 2).await;
                String::new()
            }
            _ => bail!("there is no command {command:?}"),
        };
        println!("{answer}");
    }
}

/// Gives the first message that asks for no lease.
async fn serve(listener: SessionListener, pool: Pool) -> anyhow::Result<Option<bytes::Bytes>> {
    let session = listener.accept().await?;
    let mut pages = filled(pool.allocate(PAGES).await?, 2)?;
    loop {
        let message = session.recv().await?;
        if message.as_ref().is_none_or(|bytes| !bytes.is_empty()) {
            return Ok(message);
        }
        // What the cut link had held must not land late.
        assert_holds(&pages, 2);
        let lease = session.lease(pages);
        session.send(&lease.remote()?.to_bytes()).await?;
        pages = lease.await?;
        let is_whole = contents(&pages) == pattern(1, PAGES * 32 * KIB);
        fill(&mut pages, 2)?;
        session
            .send(if is_whole { b"whole" } else { b"torn" })
            .await?;
    }
}

async fn ask(host: &mut Host, command: &str) -> anyhow::Result<String> {
    host.0.write_line(command).await?;
    host.0.read_line().await
}

/// The seconds that the write took, and the bytes that each rail has carried so far.
async fn finish(client: &mut Host) -> anyhow::Result<Vec<f64>> {
    Ok(ask(client, "finish")
        .await?
        .split(' ')
        .map(str::parse)
        .collect::<Result<_, _>>()?)
}

async fn rails_share_by_their_rates_and_survive_a_cut(row: Row) -> Outcome {
    let role = "a_host_with_two_links";
    let (mut client, mut server) = (Host::start(row, role).await?, Host::start(row, role).await?);
    let limit = |link, rate| {
        format!("tc qdisc replace dev rail{link} root tbf rate {rate}mbit burst 64k latency 50ms")
    };
    for link in [1, 2] {
        let (name, id) = (format!("rail{link}"), server.0.id());
        client
            .run(&format!(
                "ip link add {name} up type veth peer name {name} netns {id}; {}",
                limit(link, 40)
            ))
            .await?;
        for (end, host) in [(2, &server), (1, &client)] {
            host.run(&format!("ip address add 198.18.{link}.{end}/24 dev {name}; ip link set {name} up; await {name}")).await?;
        }
    }
    ask(&mut server, "serve").await?;
    assert_eq!(ask(&mut client, "connect").await?, "2");
    ask(&mut client, "start").await?;
    let even = finish(&mut client).await?;
    let len = (PAGES * 32 * KIB) as f64;
    assert!((0.4..0.6).contains(&(even[1] / len)), "{even:?}");
    eprintln!(
        "two rails carried {:.2} times the limit of one",
        len * 8.0 / even[0] / 40e6
    );

    client.run(&[limit(1, 10), limit(2, 90)].join(";")).await?;
    ask(&mut client, "start").await?;
    let uneven = finish(&mut client).await?;
    assert!((uneven[1] - even[1]) / len < 0.3, "{even:?} {uneven:?}");

    // The cut holds what is under way, and the first rail has the messages too.
    ask(&mut client, "start").await?;
    server.run("nft 'table ip cut { chain input { type filter hook input priority 0; iifname rail1 drop; }; }'").await?;
    assert_eq!(finish(&mut client).await?.len(), 2);
    server.run("nft flush ruleset").await?;
    ask(&mut client, "rejoin").await?;
    ask(&mut client, "start").await?;
    assert!(finish(&mut client).await?[1] > 0.0);

    // The second rail is now the older, and has the messages.
    server.run("nft 'table ip cut { chain input { type filter hook input priority 0; iifname rail2 drop; }; }'").await?;
    ask(&mut client, "close").await?;
    assert_eq!(ask(&mut server, "last").await?, r#"Some(b"last")"#);
    Ok(())
}
