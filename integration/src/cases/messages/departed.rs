//! Messages that outlive their sender, or its place among the peers, are never taken for another's.
//! Those that outlive their receiver are given back.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use fabric_async::{
    Capabilities, CompletionLevel, CounterEvents, Endpoint, ErrorKind, Filter, Peer,
    ReceiveBuffers, TransferError,
};
use futures::FutureExt;

use super::{BOOK, KIB, assert_fails, assert_same, filled, numbered, peek_until_found, ping, post};
use crate::cases::connections::support::block_thread_of;
use crate::harness::{Child, End, KeptPort, Link, Outcome, Row, cases, connectionless, roles};

cases! {
    names_sources => [a_removed_peer_is_not_taken_for_the_next],
    |row| connectionless(row) && (row.provider.starts_with("tcp") || rxm(row)) => [
        a_sender_that_returns_is_not_taken_for_a_later_peer,
    ],
    rxm => [
        a_removed_peer_gives_up_its_entry_once_nothing_names_it,
        what_a_dead_sender_left_keeps_its_source_or_is_dropped,
        what_a_dead_sender_left_is_dropped_where_nobody_asks_for_sources,
        a_sender_may_die_before_its_messages_are_read,
        large_sends_that_a_dead_peer_never_read_fail_and_no_others,
    ],
}

roles![send_and_stall];

/// More than rxm sends at once, so the receiver has to read it.
const LARGE: usize = 100 * KIB;

fn names_sources(row: &Row) -> bool {
    connectionless(row) && row.says_yes(BOOK, "An unknown sender has no source")
}

fn rxm(row: &Row) -> bool {
    row.provider.ends_with("ofi_rxm")
}

async fn a_removed_peer_is_not_taken_for_the_next(row: Row) -> Outcome {
    let (old, own) = row.pair().await?;
    ping(&old, &own).await?;
    own.endpoint().remove(own.peer.id())?;
    let new = Link::on(old.domain().clone()).endpoint().await?;
    let to_new = own.endpoint().insert(new.address())?;

    old.peer.send("old").await?;
    assert_eq!(own.message().await?.source(), None);
    new.insert(own.endpoint().address())?.send("new").await?;
    assert_eq!(own.message().await?.source(), Some(to_new.id()));
    Ok(())
}

async fn a_sender_that_returns_is_not_taken_for_a_later_peer(row: Row) -> Outcome {
    let (port, domain) = (KeptPort::new(row)?, row.domain()?);
    let own = Link::on(row.domain()?).endpoint().await?;
    let visit = async || {
        let sender = Endpoint::builder().domain(&domain);
        let sender = sender.bind(port.address).await?;
        sender.insert(own.address())?.send("hello").await?;
        let source = own.recv().await?.map(|message| message.source());
        sender.shutdown().await?;
        anyhow::Ok(source)
    };
    let first = own.insert(&port.address.into())?.id();
    assert_eq!(visit().await?, Some(Some(first)));
    own.remove(first)?;
    // Nothing is ever sent to these. One gets the sender's place, if it has given that up.
    for port in 1..50 {
        own.insert(&SocketAddr::new(row.ip(), port).into())?;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    assert_eq!(visit().await?, Some(None));
    Ok(())
}

async fn a_removed_peer_gives_up_its_entry_once_nothing_names_it(row: Row) -> Outcome {
    // SAFETY: it only reads the position.
    let position = |peer: &Peer| unsafe { peer.with_raw(|raw| raw.address) };
    let (old, own) = row.pair().await?;
    let (endpoint, place) = (own.endpoint(), position(&own.peer)?);
    old.peer.send("unread").tag(1).await?;
    ping(&old, &own).await?;
    endpoint.remove(own.peer.id())?;
    old.shutdown().await?;

    // Nothing is ever sent to these.
    let mut addresses = (1..).map(|port| SocketAddr::new(row.ip(), port).into());
    let mut visit = async || {
        let peer = endpoint.insert(&addresses.next().expect("there are many"))?;
        let position = position(&peer)?;
        endpoint.remove(peer.id())?;
        tokio::time::sleep(Duration::from_millis(1)).await;
        anyhow::Ok(position)
    };
    let mut positions = BTreeSet::new();
    for _ in 0..100 {
        positions.insert(visit().await?);
    }
    assert!(
        positions.len() < 50 && !positions.contains(&place),
        "{positions:?}"
    );

    let unread = filled(post(&own, 8, Filter::tag(1))).await?;
    assert_eq!(unread.envelope().source(), None);
    while visit().await? != place {}
    Ok(())
}

/// Says its address. When told, sends a large and then a small message, with tags and without.
async fn send_and_stall(row: Row) -> Outcome {
    let endpoint = Link::on(row.domain()?).endpoint().await?;
    println!("{}", endpoint.address());
    let peer = endpoint.insert(&Child::hear().await?.parse()?)?;
    peer.send("").tag(0).await?;
    Child::hear().await?;
    let _large = [
        peer.send(numbered(1, LARGE)).start(),
        peer.send(numbered(1, LARGE)).tag(1).start(),
    ];
    peer.send(numbered(2, 8 * KIB)).await?;
    peer.send(numbered(2, 8 * KIB)).tag(1).await?;
    peer.send(numbered(3, 8 * KIB)).tag(2).await?;
    println!("sent");
    std::future::pending().await
}

/// An endpoint that takes the caller's buffers, with a link to a sender that waits for its word.
async fn connect_sender(row: Row, mut link: Link) -> anyhow::Result<(End, Child)> {
    link.receives = ReceiveBuffers::caller_posted();
    let (endpoint, mut child) = (link.endpoint().await?, Child::start(row, "send_and_stall")?);
    let own = End::of_endpoint(&endpoint, &child.read_line().await?.parse()?)?;
    child.write_line(endpoint.address()).await?;
    filled(post(&own, 8, Filter::tag(0))).await?;
    Ok((own, child))
}

/// Returns once the provider has ended the link, and refuses to make another.
async fn until_link_has_ended(dead: &Peer) {
    let probe = || dead.send("").tag(0).timeout(Duration::from_millis(100));
    let has_no_link = |error: TransferError<_>| {
        error.kind() == ErrorKind::TimedOut || error.to_string().contains("nobody listens")
    };
    while !probe().await.is_err_and(has_no_link) {}
}

/// A peer whose link takes the place of the dead one's.
async fn connect_successor(row: Row, own: &End) -> anyhow::Result<(Endpoint, Peer, Peer)> {
    let other = Link::on(row.domain()?).endpoint().await?;
    let to_own = other.insert(own.endpoint().address())?;
    let to_other = own.endpoint().insert(other.address())?;
    to_own.send("").tag(0).await?;
    filled(post(own, 8, Filter::tag(0))).await?;
    Ok((other, to_own, to_other))
}

async fn check_messages_left(row: Row, link: Link) -> Outcome {
    let has_sources = (link.domain.provider().capabilities()).contains(Capabilities::SOURCE);
    let (own, mut child) = connect_sender(row, link).await?;
    child.write_line("go").await?;
    peek_until_found(&own, Filter::tag(2)).await?;
    child.kill().await?;
    until_link_has_ended(&own.peer).await;
    let (_other, to_own, to_other) = connect_successor(row, &own).await?;

    assert!(own.peek(Filter::tag(1)).await?.is_some());
    for filter in [Filter::untagged(), Filter::tag(1)] {
        let small = filled(post(&own, LARGE, filter)).await?;
        assert_same(small.buffer(), &numbered(2, 8 * KIB));
        assert_eq!(
            small.envelope().source(),
            has_sources.then(|| own.peer.id())
        );
    }
    let receive = post(&own, LARGE, Filter::tag(1));
    to_own.send(numbered(4, LARGE)).tag(1).await?;
    let large = filled(receive).await?;
    assert_same(large.buffer(), &numbered(4, LARGE));
    assert_eq!(
        large.envelope().source(),
        has_sources.then(|| to_other.id())
    );
    Ok(())
}

async fn what_a_dead_sender_left_keeps_its_source_or_is_dropped(row: Row) -> Outcome {
    check_messages_left(row, Link::on(row.domain()?)).await
}

async fn what_a_dead_sender_left_is_dropped_where_nobody_asks_for_sources(row: Row) -> Outcome {
    let domain = row.domain_builder().capabilities(Capabilities::TAGGED);
    check_messages_left(row, Link::on(domain.build()?)).await
}

/// The provider then finds the messages and the end of their link at the same look.
async fn a_sender_may_die_before_its_messages_are_read(row: Row) -> Outcome {
    let (own, mut child) = connect_sender(row, Link::on(row.domain()?)).await?;
    let mut receive = post(&own, LARGE, Filter::tag(1));
    assert!((&mut receive).now_or_never().is_none());
    let blocker = block_thread_of(own.domain()).await?;
    child.write_line("go").await?;
    child.read_line().await?;
    child.kill().await?;
    drop(blocker);

    until_link_has_ended(&own.peer).await;
    let (_other, to_own, _) = connect_successor(row, &own).await?;
    to_own.send(numbered(2, 8 * KIB)).tag(1).await?;
    assert_same(filled(receive).await?.buffer(), &numbered(2, 8 * KIB));
    Ok(())
}

/// Left to itself, rxm never ends them.
async fn large_sends_that_a_dead_peer_never_read_fail_and_no_others(row: Row) -> Outcome {
    let mut link = Link::on(row.domain()?);
    let counter = link.domain.counter()?;
    link.counters.push((CounterEvents::SEND, counter.clone()));
    let (own, child) = connect_sender(row, link).await?;
    let (other, _, to_other) = connect_successor(row, &own).await?;
    let other = End::of_endpoint(&other, own.endpoint().address())?;

    let bytes = Bytes::from(numbered(1, LARGE));
    let whole = own.peer.send(bytes.clone()).tag(1).start();
    let parts = own.peer.send_vectored(vec![bytes.clone(); 3]);
    let parts = parts.tag(1).start();
    drop(own.peer.send(bytes.clone()).tag(1).start());
    let spared = to_other.send(numbered(2, LARGE)).tag(1).start();
    // It is behind the others, so those have left by then.
    let last = own.peer.send("").tag(0);
    last.completion(CompletionLevel::Delivered).await?;
    child.kill().await?;

    assert_fails(whole.await, ErrorKind::ConnectionLost);
    assert_fails(parts.await, ErrorKind::ConnectionLost);
    let received = filled(post(&other, LARGE, Filter::tag(1))).await?;
    assert_same(received.buffer(), &numbered(2, LARGE));
    spared.await?;
    while !bytes.is_unique() {
        tokio::task::yield_now().await;
    }
    assert_eq!(counter.errors()?, 3);
    Ok(())
}
