//! Settings from the environment, and streams that spread over several domains.

use std::time::Duration;

use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{Domain, ErrorKind};

use super::support::*;
use crate::harness::{Child, Outcome, Row, cases, roles, tcp};

cases! {
    local => [the_environment_gives_settings_as_people_type_them, a_bad_value_names_its_variable],
    |row| local(row) || tcp(row) => [
        streams_take_the_shared_domains_in_turn,
        streams_on_two_domains_share_no_lock,
    ],
    local => [bad_settings_are_refused],
}

roles![tells_what_its_streams_get];

async fn answers(row: Row, variables: &[&str]) -> anyhow::Result<[String; 2]> {
    let mut child = Child::launch(
        row,
        "tells_what_its_streams_get",
        &[&["env"], variables].concat(),
    )?;
    Ok([child.read_line().await?, child.read_line().await?])
}

/// Gives the transport and the window of a stream, first by default and then with both set in code.
async fn tells_what_its_streams_get(row: Row) -> Outcome {
    for is_set in [false, true] {
        let try_it = async {
            let (mut server, mut client) = (FabricListener::builder(), any_client());
            if is_set {
                server = server.provider("local").window(8 * KIB);
                client = client.provider("local").window(8 * KIB);
            }
            let (a, _b) = connect_pair(&server.bind(row.any_port()).await?, &client).await?;
            let window: usize = std::iter::from_fn(|| a.try_write(&[0; 64 * KIB]).ok()).sum();
            anyhow::Ok(format!("{} {window}", a.transport()))
        };
        println!("{}", try_it.await.unwrap_or_else(|error| error.to_string()));
    }
    Ok(())
}

async fn the_environment_gives_settings_as_people_type_them(row: Row) -> Outcome {
    for (transport, window, expected) in [
        ("", "", "local 1048576"),
        ("Auto", "64KiB", "local 65536"),
        (" SOCKET\r", "'32 kib'", "socket 32768"),
        ("\"socket\"", "16Ki", "socket 16384"),
        ("local", "20kB", "local 20000"),
    ] {
        let variables = [
            &*format!("FABRIC_ASYNC_TRANSPORT={transport}"),
            &format!("FABRIC_ASYNC_WINDOW={window}"),
            "FABRIC_ASYNC_KEEP_ALIVE=1M 30S",
            "FABRIC_ASYNC_LINGER=500 ms",
            "FABRIC_ASYNC_SPIN=Sleeping",
            "FABRIC_ASYNC_SPIN_WINDOW=0.5ms",
        ];
        assert_eq!(answers(row, &variables).await?, [expected, "local 8192"]);
    }
    Ok(())
}

async fn a_bad_value_names_its_variable(row: Row) -> Outcome {
    for (name, value) in [
        ("TRANSPORT", "nonesuch"),
        ("INTERFACE", "nonesuch"),
        ("ADVERTISE", "10.0.0.1:80"),
        ("PORTS", "9-8"),
        ("PORTS", "70000"),
        ("SPIN", "fast"),
        ("SPIN_WINDOW", "-1s"),
        ("KEEP_ALIVE", "15"),
        ("KEEP_ALIVE", "1ms"),
        ("LINGER", "soon\nlater"),
        ("HANDSHAKE_TIMEOUT", "1e999s"),
        ("FALLBACK_TIMEOUT", "3,5s"),
        ("WINDOW", "64TiB"),
        ("DOMAINS", "0"),
        ("BYPASS_PROXIES", "maybe"),
    ] {
        let [by_default, set] = answers(row, &[&format!("FABRIC_ASYNC_{name}={value}")]).await?;
        assert!(
            by_default.contains(&format!("FABRIC_ASYNC_{name} ")),
            "{name}: {by_default}"
        );
        assert_eq!(
            set == "local 8192",
            matches!(name, "TRANSPORT" | "WINDOW"),
            "{name}: {set}"
        );
    }
    Ok(())
}

async fn bad_settings_are_refused(row: Row) -> Outcome {
    let builder = FabricListener::builder;
    for (server, kind, words) in [
        (
            builder().domain_count(0),
            ErrorKind::InvalidInput,
            "0 domains",
        ),
        (
            builder().ports(0..=5),
            ErrorKind::InvalidInput,
            "no range of ports",
        ),
        (
            builder().advertise([0, 0, 0, 0]),
            ErrorKind::InvalidInput,
            "no peer could",
        ),
        (
            builder().interface("nonesuch"),
            ErrorKind::InvalidInput,
            "there are",
        ),
        (
            builder().domains([]),
            ErrorKind::NoProvider,
            "no reliable provider",
        ),
    ] {
        assert_fails(server.bind(row.any_port()).await, kind, &[&words]);
    }
    Ok(())
}

fn domain_of(stream: &FabricStream) -> anyhow::Result<Domain> {
    Ok(stream.link().peer()?.domain().clone())
}

async fn streams_take_the_shared_domains_in_turn(row: Row) -> Outcome {
    let server = FabricListener::builder()
        .provider(row.provider)
        .domain_count(3);
    let (listener, client) = (server.bind(row.any_port()).await?, client(row)?);
    let mut domains = Vec::new();
    for _ in 0..6 {
        let (mut a, mut b) = connect_pair(&listener, &client).await?;
        exchange(&mut a, &mut b).await?;
        domains.push(domain_of(&b)?);
    }
    assert_eq!(domains[..3], domains[3..]);
    assert!(domains[0] != domains[1] && domains[1] != domains[2] && domains[2] != domains[0]);
    Ok(())
}

/// One stream carries messages while both domains of the other are locked, and the other is stuck in a write.
async fn streams_on_two_domains_share_no_lock(row: Row) -> Outcome {
    let never = Duration::from_secs(24 * 3600);
    let two = || anyhow::Ok([row.domain()?, row.domain()?]);
    let listener = server(row)?
        .domains(two()?)
        .keep_alive(never)
        .bind(row.any_port())
        .await?;
    let client = any_client().domains(two()?).keep_alive(never);
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let (mut c, mut d) = connect_pair(&listener, &client).await?;
    let mut releases = Vec::new();
    for domain in [domain_of(&a)?, domain_of(&b)?] {
        let (release, released) = std::sync::mpsc::channel::<()>();
        let (locked, is_locked) = tokio::sync::oneshot::channel();
        // SAFETY: it does not touch the objects, and waking the test's runtime calls nothing of the library.
        std::thread::spawn(move || unsafe {
            domain.with_raw(|_| (locked.send(()), released.recv()))
        });
        is_locked.await?;
        releases.push(release);
    }
    let stuck = std::thread::spawn(move || futures::executor::block_on(exchange(&mut a, &mut b)));
    let busy = std::thread::spawn(move || {
        (0..20).try_for_each(|_| futures::executor::block_on(exchange(&mut c, &mut d)))
    });
    busy.join().expect("it does not panic")?;
    assert!(!stuck.is_finished());
    drop(releases);
    stuck.join().expect("it does not panic")
}
