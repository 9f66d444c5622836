//! Addresses of connectionless endpoints, and the table of peers.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use fabric_async::{Address, ErrorKind};
use rustix::time::{ClockId, clock_gettime};

use super::{BOOK, KIB, assert_fails, assert_same, at_most, numbered, ping};
use crate::harness::{End, Link, Outcome, Row, cases, connectionless, reliable};

cases! {
    connectionless => [
        an_address_survives_every_encoding_and_a_foreign_one_is_refused,
        a_removed_peer_gets_what_was_started_and_can_come_back,
    ],
    takes_any_number => [peers_are_inserted_in_linear_time],
    takes_few => [the_number_of_peers_has_the_limit_in_the_book],
}

fn takes_any_number(row: &Row) -> bool {
    row.cell(BOOK, "Most peers") == "any"
}

fn takes_few(row: &Row) -> bool {
    connectionless(row) && !takes_any_number(row)
}

async fn an_address_survives_every_encoding_and_a_foreign_one_is_refused(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let address = b.endpoint().address();
    let (format, native) = address.to_native();
    let copies: [Address; 4] = [
        format!(" {address}\n").parse()?,
        Address::from_bytes(&address.to_bytes())?,
        Address::from_native(format, &native)?,
        serde_json::from_str(&serde_json::to_string(address)?)?,
    ];
    for copy in copies {
        assert_eq!(copy, *address);
        assert_eq!(a.endpoint().insert(&copy)?.id(), a.peer.id());
    }
    assert_eq!(a.peer.address()?, *address);
    assert!(serde_json::from_str::<Address>("\"nowhere\"").is_err());

    let mut foreign = vec!["fi1:99:00", "[::1]:9", "127.0.0.1:0", "0.0.0.0:9"];
    foreign.push(match address.socket_addr() {
        Some(_) => "fi_shm://name",
        None => "127.0.0.1:9",
    });
    for text in foreign {
        let error = assert_fails(a.endpoint().insert(&text.parse()?), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(text), "{error}");
    }
    assert_fails(a.endpoint().peer(b.peer.id()), ErrorKind::InvalidInput);
    assert_fails(a.endpoint().remove(b.peer.id()), ErrorKind::InvalidInput);
    ping(&a, &b).await
}

async fn a_removed_peer_gets_what_was_started_and_can_come_back(row: Row) -> Outcome {
    let (mut a, b) = row.pair().await?;
    let count = if reliable(&row) { 12 } else { 1 };
    let message = |number| numbered(number, [8, at_most(row, 60 * KIB)][number % 2]);
    for in_flight in [count, 0, count, 1, 1] {
        let old = a.peer.clone();
        let sends: Vec<_> = (0..in_flight)
            .map(|at| old.send(message(at)).start())
            .collect();
        a.endpoint().remove(old.id())?;
        assert_fails(a.endpoint().remove(old.id()), ErrorKind::InvalidInput);
        assert_fails(old.address(), ErrorKind::InvalidInput);
        assert_fails(old.ready().await, ErrorKind::InvalidInput);
        for (number, send) in sends.into_iter().enumerate() {
            send.await?;
            assert_same(&b.message().await?, &message(number));
        }

        a = End::of_endpoint(a.endpoint(), b.endpoint().address())?;
        assert_ne!(a.peer.id(), old.id());
        assert_fails(old.send("stale").await, ErrorKind::InvalidInput);
        ping(&a, &b).await?;
        ping(&b, &a).await?;
    }
    Ok(())
}

async fn the_number_of_peers_has_the_limit_in_the_book(row: Row) -> Outcome {
    let endpoint = Link::on(row.domain()?).endpoint().await?;
    let own = endpoint.address().to_string();
    // Only shm has one. A second name for the endpoint's file costs less than a second endpoint.
    let name = format!("link-{}", own.trim_start_matches("fi_shm://"));
    let file = own.replace("fi_shm://", "/dev/shm/");
    let insert = |number| {
        std::fs::hard_link(&file, format!("/dev/shm/{name}-{number}"))?;
        let peer = endpoint.insert(&format!("fi_shm://{name}-{number}").parse()?);
        std::fs::remove_file(format!("/dev/shm/{name}-{number}"))?;
        peer
    };
    let most: usize = row.cell(BOOK, "Most peers").parse()?;
    (0..most).try_for_each(|number| insert(number).map(drop))?;
    assert_fails(insert(most), ErrorKind::InvalidInput);
    Ok(())
}

async fn peers_are_inserted_in_linear_time(row: Row) -> Outcome {
    let link = Link::on(row.domain()?);
    let endpoint = link.endpoint().await?;
    // Nothing is ever sent to these.
    let unused = |number| SocketAddr::from((Ipv4Addr::from_bits(0x7f01_0000 + number as u32), 9));
    let insert = |number| match endpoint.address().socket_addr() {
        Some(_) => endpoint.insert(&unused(number).into()),
        None => endpoint.insert(&format!("{}-{number}", endpoint.address()).parse()?),
    };

    // Processor time does not grow with the machine's load, and the cheapest of several batches
    // leaves out those in which a table was doubled.
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let (batch, mut costs) = (row.repeats(100_000) / 100, Vec::new());
    for first in (0..100).map(|at| at * batch) {
        let start = cpu_time()?;
        (first..first + batch).try_for_each(|number| insert(number).map(drop))?;
        costs.push(cpu_time()? - start);
    }
    let (early, late) = (costs[..5].iter().max(), costs[90..].iter().min());
    assert!(
        late.copied() < early.map(|cost| *cost * 4),
        "{early:?} grew to {late:?}"
    );

    let other = End::of_endpoint(&link.endpoint().await?, endpoint.address())?;
    ping(
        &End::of_endpoint(&endpoint, other.endpoint().address())?,
        &other,
    )
    .await
}
