//! A peer that is killed, frozen or was never there gives an error in time, and holds up no other.

use std::time::{Duration, Instant};

use bytes::Bytes;
use fabric_async::raw::sys;
use fabric_async::{
    Access, Address, CompletionLevel, Endpoint, ErrorKind, Filter, Peer, ReceiveBuffers,
    RemoteRegion,
};
use futures::poll;

use super::{
    BOOK, KIB, MIB, assert_fails, assert_same, at_most, number_of, numbered, ping,
    reliable_and_connectionless,
};
use crate::harness::{
    Child, End, KeptPort, Link, Outcome, Row, cases, connected, connectionless, every_row,
    reliable, roles,
};

cases! {
    every_row => [a_send_to_a_killed_peer_gives_what_the_book_says],
    connectionless => [a_send_to_a_peer_that_never_was_gives_what_the_book_says],
    reliable_and_connectionless => [
        a_send_to_a_neighbour_that_has_closed_ends,
        a_sender_killed_within_a_large_message_holds_up_no_other,
        a_sender_killed_within_a_middling_message_holds_up_no_other,
    ],
    rxm => [
        a_sender_killed_within_a_vectored_message_spoils_no_later_receive,
        a_sender_killed_within_a_rendezvous_costs_no_place_for_a_receive,
        an_atomic_that_a_dead_peer_never_answered_fails,
        a_dead_peer_is_tried_seldom_however_busy_the_endpoint,
    ],
    endpoints_over_tcp => [
        a_send_to_a_dead_peer_never_reaches_the_ports_next_owner,
        a_removed_peer_is_left_alone_though_a_send_to_another_is_stuck,
        a_removed_peer_is_left_alone_though_a_send_to_it_is_stuck,
    ],
    reliable => [a_send_to_a_frozen_peer_times_out, sends_left_pending_go_whole, sends_pending_at_a_kill_end],
    shm => [
        a_peer_frozen_at_any_instant_blocks_no_call,
        a_close_frees_what_a_dead_peer_never_took,
        a_close_keeps_what_a_frozen_peer_may_yet_take,
    ],
    shm_with_spinlocks => [a_peer_killed_at_any_instant_hangs_nothing],
}

roles![
    echo_messages,
    stop_within_a_message,
    offer_a_vectored_message
];

const LIMIT: Duration = Duration::from_millis(150);

const LARGE: usize = 2 * MIB;

fn roomy_link(row: Row) -> fabric_async::Result<Link> {
    let mut link = Link::on(row.domain()?);
    link.receives = ReceiveBuffers::pooled(LARGE, 4);
    Ok(link)
}

/// Reaches the address that it is told, says its own, and echoes.
async fn echo_messages(row: Row) -> Outcome {
    let (link, address) = (roomy_link(row)?, Child::hear().await?);
    let end = if connected(&row) {
        End::of_connection(link.connect(address).await?)
    } else {
        let endpoint = link.endpoint().await?;
        println!("{}", endpoint.address());
        End::of_endpoint(&endpoint, &address.parse()?)?
    };
    while let Some(message) = end.recv().await? {
        end.peer.send(message).await?;
    }
    Ok(())
}

/// A second process that has echoed one message.
async fn start_echo(row: Row) -> anyhow::Result<(End, Child)> {
    start_echo_on(row, roomy_link(row)?).await
}

async fn start_echo_on(row: Row, link: Link) -> anyhow::Result<(End, Child)> {
    let mut child = Child::start(row, "echo_messages")?;
    let end = if connected(&row) {
        let listener = link.listen(row).await?;
        child.write_line(listener.local_addr()).await?;
        End::of_connection(listener.accept().await?.0)
    } else {
        let endpoint = link.endpoint().await?;
        child.write_line(endpoint.address()).await?;
        End::of_endpoint(&endpoint, &child.read_line().await?.parse()?)?
    };
    ping(&end, &end).await?;
    Ok((end, child))
}

/// Starts a send that can succeed only if the peer takes part, wherever the row has such a thing.
fn probe(row: Row, peer: &Peer) -> fabric_async::Transfer<Vec<u8>> {
    let level = match reliable(&row) {
        true => CompletionLevel::Delivered,
        false => CompletionLevel::Transmitted,
    };
    let bytes = numbered(1, at_most(row, 60 * KIB));
    peer.send(bytes).completion(level).timeout(LIMIT).start()
}

/// Checks that an endpoint still serves a new peer.
async fn serves_others(endpoint: &Endpoint) -> Outcome {
    let other = Link::on(endpoint.domain().clone()).endpoint().await?;
    let (own, other) = (
        End::of_endpoint(endpoint, other.address())?,
        End::of_endpoint(&other, endpoint.address())?,
    );
    ping(&own, &other).await?;
    ping(&other, &own).await
}

async fn check_dead(row: Row, end: &End) -> Outcome {
    let probes = [(); 3].map(|()| probe(row, &end.peer));
    if connectionless(&row) {
        serves_others(end.endpoint()).await?;
    }
    for probe in probes {
        let outcome = match probe.await {
            Ok(_) => "success".to_owned(),
            Err(error) => format!("`{:?}`", error.kind()),
        };
        let promised = row.cell(BOOK, "Send to a dead peer");
        assert!(
            promised.split(" or ").any(|one| one == outcome),
            "{outcome}"
        );
    }
    Ok(())
}

async fn a_send_to_a_killed_peer_gives_what_the_book_says(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    child.kill().await?;
    if connected(&row) {
        assert!(!matches!(end.recv().await, Ok(Some(_))));
    }
    check_dead(row, &end).await
}

async fn a_send_to_a_peer_that_never_was_gives_what_the_book_says(row: Row) -> Outcome {
    let endpoint = Link::on(row.domain()?).endpoint().await?;
    // These keep the port from being anybody else's, and take no connection.
    let (stream, datagram) = (
        tokio::net::TcpSocket::new_v4()?,
        std::net::UdpSocket::bind(row.any_port())?,
    );
    stream.bind(row.any_port())?;
    let address: Address = match endpoint.address().socket_addr() {
        Some(_) if reliable(&row) => stream.local_addr()?.into(),
        Some(_) => datagram.local_addr()?.into(),
        None => format!("{}-never", endpoint.address()).parse()?,
    };
    if shm(&row) {
        assert_fails(endpoint.insert(&address), ErrorKind::ConnectionRefused);
        return serves_others(&endpoint).await;
    }
    check_dead(row, &End::of_endpoint(&endpoint, &address)?).await
}

/// Endpoints of one process share memory on shm.
async fn a_send_to_a_neighbour_that_has_closed_ends(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    ping(&a, &b).await?;
    ping(&b, &a).await?;
    b.peer.send("last words").await?;
    b.shutdown().await?;
    assert_same(&a.message().await?, b"last words");
    check_dead(row, &a).await
}

async fn a_send_to_a_frozen_peer_times_out(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    child.freeze_at_rest()?;
    // Hardware delivers without the program's help, for as long as it has receives.
    let mut delivered = 0;
    let failure = loop {
        match probe(row, &end.peer).await {
            Ok(_) => delivered += 1,
            failure => break failure,
        }
    };
    assert_fails(failure, ErrorKind::TimedOut);
    if connectionless(&row) {
        serves_others(end.endpoint()).await?;
    }

    // The send that timed out had been posted, so it goes whole.
    child.thaw()?;
    for _ in 0..=delivered {
        assert_same(&end.message().await?, &numbered(1, 60 * KIB));
    }
    ping(&end, &end).await
}

async fn sends_left_pending_go_whole(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    child.freeze_at_rest()?;
    // More than the peer has receives for, so that at least the last are pending on any provider.
    let send = |number| {
        end.peer
            .send(numbered(number, LARGE / 8))
            .completion(CompletionLevel::Delivered)
    };
    let mut posted: Vec<_> = (0..6).map(|number| send(number).start()).collect();
    assert!(poll!(&mut posted[4]).is_pending() && poll!(&mut posted[5]).is_pending());
    crate::harness::forget(posted.remove(4));
    drop(posted);
    // Had a buffer been freed, one of these would be likely to take its place.
    let _scribbles = [(); 8].map(|()| vec![0xee_u8; LARGE / 8]);

    child.thaw()?;
    for number in 0..6 {
        assert_same(&end.message().await?, &numbered(number, LARGE / 8));
    }
    // The forgotten send holds the domain.
    end.domain().shutdown().await;
    Ok(())
}

async fn sends_pending_at_a_kill_end(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    child.freeze_at_rest()?;
    let bytes = Bytes::from(vec![1; LARGE]);
    let send = |_| {
        let send = end
            .peer
            .send(bytes.clone())
            .completion(CompletionLevel::Delivered);
        // A connection must notice by itself.
        if connected(&row) {
            send
        } else {
            send.timeout(LIMIT)
        }
        .start()
    };
    let sends: Vec<_> = (0..8).map(send).collect();
    child.kill().await?;
    let last = futures::future::join_all(sends)
        .await
        .pop()
        .expect("there are eight");
    let error = last.expect_err("it had no receive");
    assert!(
        matches!(
            error.kind(),
            ErrorKind::ConnectionLost | ErrorKind::TimedOut
        ),
        "{error}"
    );
    assert!(error.to_string().contains(row.provider), "{error}");
    if connectionless(&row) {
        serves_others(end.endpoint()).await?;
    }
    Ok(())
}

async fn a_sender_killed_within_a_large_message_holds_up_no_other(row: Row) -> Outcome {
    kill_within_a_message(row, LARGE, 2).await
}

/// Left to itself, rxm sends this size in pieces.
async fn a_sender_killed_within_a_middling_message_holds_up_no_other(row: Row) -> Outcome {
    kill_within_a_message(row, 120 * KIB, 100).await
}

async fn kill_within_a_message(row: Row, len: usize, count: usize) -> Outcome {
    let mut link = Link::on(row.domain()?);
    // The book says that on rxm each must have a receive.
    link.receives = ReceiveBuffers::pooled(len, count + 2);
    let endpoint = link.endpoint().await?;
    let mut child = Child::start(row, "stop_within_a_message")?;
    child.write_line(endpoint.address()).await?;
    child.write_line(len).await?;
    child.write_line(count).await?;
    assert_eq!(child.read_line().await?, "sending");
    child.kill().await?;

    let other = Link::on(row.domain()?).endpoint().await?;
    let sender = End::of_endpoint(&other, endpoint.address())?;
    // More than the pool is deep. What the dead peer began either comes whole or not at all.
    for number in 0..count + 8 {
        let sent = sender.peer.send(numbered(number, 8)).await?;
        loop {
            let message = endpoint.recv().await?.expect("it is open");
            match message.len() {
                0 => {}
                8 => break assert_same(&message, &sent),
                _ => assert_same(&message, &numbered(9, len)),
            }
        }
    }
    // rxm walks what is left of the dead peer's link.
    Ok(endpoint.shutdown().await?)
}

/// Starts more sends than a socket takes, from a task that then blocks the domain's thread.
async fn stop_within_a_message(row: Row) -> Outcome {
    let endpoint = Link::on(row.domain()?).endpoint().await?;
    let peer = endpoint.insert(&Child::hear().await?.parse()?)?;
    let len: usize = Child::hear().await?.parse()?;
    let count: usize = Child::hear().await?.parse()?;
    peer.send("").await?;
    let sending = async move {
        let send = |_| peer.send(numbered(9, len)).start();
        let _sends: Vec<_> = (0..count).map(send).collect();
        println!("sending");
        loop {
            std::thread::park();
        }
    };
    endpoint.domain().spawn(sending).await?
}

fn rxm(row: &Row) -> bool {
    row.provider.ends_with("ofi_rxm")
}

async fn a_dead_peer_is_tried_seldom_however_busy_the_endpoint(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    ping(&a, &b).await?;
    // It keeps the port from being anybody else's, and takes no connection.
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(row.any_port())?;
    let dead = a.endpoint().insert(&socket.local_addr()?.into())?;

    let (start, before) = (Instant::now(), a.domain().metrics().retries());
    let _send = dead.send("anybody?").start();
    for _ in 0..row.repeats(1000) {
        ping(&a, &b).await?;
    }
    let retries = a.domain().metrics().retries() - before;
    // The pauses take 75 steps to grow to 20 ms.
    let allowed = 100 + start.elapsed().as_millis() / 20;
    assert!((1..allowed).contains(&retries.into()), "{retries} retries");
    Ok(())
}

/// These follow what they sent to a peer with an empty write, when it is removed.
fn endpoints_over_tcp(row: &Row) -> bool {
    connectionless(row) && row.provider.starts_with("tcp")
}

/// Whether the provider refused anything while we waited in vain for a message.
async fn keeps_trying(end: &End) -> bool {
    let before = end.domain().metrics().retries();
    assert!(tokio::time::timeout(LIMIT, end.recv()).await.is_err());
    end.domain().metrics().retries() > before
}

async fn a_removed_peer_is_left_alone_though_a_send_to_another_is_stuck(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    child.freeze_at_rest()?;
    assert_fails(probe(row, &end.peer).await, ErrorKind::TimedOut);

    // It keeps the port from being anybody else's, and takes no connection.
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(row.any_port())?;
    let dead = end.endpoint().insert(&socket.local_addr()?.into())?;
    let send = dead.send("anybody?").start();
    end.endpoint().remove(dead.id())?;
    drop(send);
    assert!(!keeps_trying(&end).await);
    child.kill().await
}

async fn a_removed_peer_is_left_alone_though_a_send_to_it_is_stuck(row: Row) -> Outcome {
    let mut link = roomy_link(row)?;
    link.timeout = Duration::from_secs(4);
    let (end, child) = start_echo_on(row, link).await?;
    child.freeze_at_rest()?;
    let send = end.peer.send(vec![1; LARGE]).timeout(LIMIT);
    let send = send.completion(CompletionLevel::Delivered);
    assert_fails(send.await, ErrorKind::TimedOut);
    child.kill().await?;
    // The first of these may find the link still there.
    for _ in 0..2 {
        assert!(probe(row, &end.peer).await.is_err());
    }

    end.endpoint().remove(end.peer.id())?;
    while keeps_trying(&end).await {}
    Ok(())
}

/// rxm fetches each part by itself, and reports the one receive as failed for each.
async fn a_sender_killed_within_a_vectored_message_spoils_no_later_receive(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let receive = |tag| b.recv_matching(vec![0; LARGE], Filter::tag(tag));
    let mut next = receive(1);
    let mut child = Child::start(row, "offer_a_vectored_message")?;
    child.write_line(b.endpoint().address()).await?;
    receive(2).await?;
    child.kill().await?;

    // Kept, so that no later buffer has the address of an earlier one.
    let mut kept = Vec::new();
    for number in 0..8 {
        a.peer.send(numbered(number, 8)).tag(1).await?;
        loop {
            let buffer = next.await?.expect("it is open").into_buffer();
            next = receive(1);
            // Hardware may have fetched it all in time.
            let is_the_offer = buffer.len() == LARGE;
            let expected = match is_the_offer {
                true => vec![9; LARGE],
                false => numbered(number, 8),
            };
            assert_same(&buffer, &expected);
            kept.push(buffer);
            if !is_the_offer {
                break;
            }
        }
    }
    Ok(b.shutdown().await?)
}

/// rxm takes only so many receives at a time in 1.17, and one more would wait its turn.
async fn a_sender_killed_within_a_rendezvous_costs_no_place_for_a_receive(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let mut cut_off = b.recv_matching(vec![0; LARGE], Filter::tag(1));
    let mut child = Child::start(row, "offer_a_vectored_message")?;
    child.write_line(b.endpoint().address()).await?;
    b.recv_matching(vec![0; 8], Filter::tag(2)).await?;
    child.kill().await?;
    // It gets this once its fetch has failed, unless hardware had fetched it all in time.
    let send = a.peer.send("other").tag(1).start();
    if (&mut cut_off)
        .await?
        .is_some_and(|got| got.buffer().len() == LARGE)
    {
        b.recv_matching(vec![0; 8], Filter::tag(1)).await?;
    }
    send.await?;

    let depth = b.domain().provider().receive_depth() as u64;
    let receive = |tag| b.recv_matching(vec![0; 8], Filter::tag(tag));
    let mut receives = Vec::from_iter((1..=depth).map(receive));
    a.peer.send("last").tag(depth).await?;
    assert!(receives.pop().expect("there are some").await?.is_some());
    Ok(())
}

/// Left to itself, rxm never ends it, and so never gives its place in the endpoint back.
async fn an_atomic_that_a_dead_peer_never_answered_fails(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    child.freeze_at_rest()?;
    let word = end
        .peer
        .atomic::<u64>(RemoteRegion::new(1, 0, 8, Access::READ_WRITE)?);
    let mut loading = std::pin::pin!(word.load());
    assert!(poll!(&mut loading).is_pending());
    child.kill().await?;
    assert_fails(loading.await, ErrorKind::ConnectionLost);
    serves_others(end.endpoint()).await
}

async fn a_send_to_a_dead_peer_never_reaches_the_ports_next_owner(row: Row) -> Outcome {
    let (link, port) = (Link::on(row.domain()?), KeptPort::new(row)?);
    let peer = link.endpoint().await?.insert(&port.address.into())?;
    let (send, behind) = (peer.send("for the dead").start(), peer.send("too").start());
    for send in [send, behind] {
        let error = assert_fails(send.await, ErrorKind::ConnectionLost);
        assert!(error.to_string().contains("nobody listens"), "{error}");
    }
    let next = Endpoint::builder()
        .domain(&link.domain)
        .bind(port.address)
        .await?;
    peer.send("for the next").await?;
    assert_eq!(next.recv().await?.as_deref(), Some(&b"for the next"[..]));
    Ok(())
}

/// Offers a message with tag 1, says so with tag 2, and blocks the thread that would let it be fetched.
async fn offer_a_vectored_message(row: Row) -> Outcome {
    let endpoint = Link::on(row.domain()?).endpoint().await?;
    let peer = endpoint.insert(&Child::hear().await?.parse()?)?;
    peer.send("").await?;
    let sending = async move {
        let halves = vec![vec![9_u8; LARGE / 2]; 2];
        let _offer = peer.send_vectored(halves).tag(1).start();
        let _notice = peer.send("").tag(2).start();
        loop {
            std::thread::park();
        }
    };
    endpoint.domain().spawn(sending).await?
}

fn shm(row: &Row) -> bool {
    row.provider == "shm"
}

async fn a_close_frees_what_a_dead_peer_never_took(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    child.freeze_at_rest()?;
    let bytes = Bytes::from(vec![1; LARGE]);
    end.peer.send(bytes.clone()).try_detach()?;
    child.kill().await?;
    // Waiting for the peer would give `TimedOut`.
    assert_fails(end.shutdown().await, ErrorKind::ConnectionLost);
    end.domain().shutdown().await;
    assert!(bytes.is_unique());
    Ok(())
}

async fn a_close_keeps_what_a_frozen_peer_may_yet_take(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    child.freeze_at_rest()?;
    let bytes = Bytes::from(vec![1; LARGE]);
    let send = end.peer.send(bytes.clone()).timeout(LIMIT);
    assert_fails(send.await, ErrorKind::TimedOut);
    end.domain().shutdown().await;
    assert!(!bytes.is_unique());
    Ok(())
}

/// The book says that on 2.x a kill can leave an endpoint stuck.
fn shm_with_spinlocks(row: &Row) -> bool {
    shm(row) && sys::load().is_ok_and(|library| library.version() < sys::version(1, 18))
}

/// Sends a burst for the peer to echo, and returns once it has begun to. It is then often inside one of
/// the locks that shm 1.17 shares between processes.
async fn keep_busy(end: &End, round: usize) -> anyhow::Result<usize> {
    let (count, len) = [(8, 200 * KIB), (100, 4 * KIB)][round % 2];
    for number in 0..count {
        end.peer.send(numbered(number, len)).start().try_detach()?;
    }
    assert_eq!(number_of(&end.message().await?), 0);
    Ok(count)
}

async fn a_peer_frozen_at_any_instant_blocks_no_call(row: Row) -> Outcome {
    let (end, child) = start_echo(row).await?;
    for round in 0..200 {
        let count = keep_busy(&end, round).await?;
        child.freeze()?;
        let last = end.peer.send(numbered(count, 4)).start();
        end.peer.domain().rouse();
        child.thaw()?;
        last.await?;
        for number in 1..=count {
            assert_eq!(number_of(&end.message().await?), number);
        }
    }
    Ok(())
}

async fn a_peer_killed_at_any_instant_hangs_nothing(row: Row) -> Outcome {
    for round in 0..10 {
        let (end, child) = start_echo(row).await?;
        keep_busy(&end, round).await?;
        child.kill().await?;
        assert!(probe(row, &end.peer).await.is_err());

        // Either the endpoint still works, or it says that the peer took its lock along.
        let other = Link::on(row.domain()?).endpoint().await?;
        let heard = async {
            end.endpoint().insert(other.address())?;
            let peer = other.insert(end.endpoint().address());
            let _ping = peer.map(|peer| peer.send("ping").start());
            loop {
                match end.recv().await {
                    Ok(Some(message)) if message == "ping" => return Ok(()),
                    Err(error) if error.kind() == ErrorKind::ConnectionLost => return Err(error),
                    Ok(None) => panic!("the endpoint ended without an error"),
                    // An echo, or the failure to copy one from the dead.
                    Ok(Some(_)) | Err(_) => {}
                }
            }
        };
        if let Err(error) = heard.await {
            assert!(
                error.to_string().contains("held this endpoint's lock"),
                "{error}"
            );
        }
    }
    Ok(())
}
