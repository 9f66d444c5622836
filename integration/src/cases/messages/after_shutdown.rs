//! What is left behind by a dropped receive, a detached send or a closed endpoint harms nothing else.

use std::time::Duration;

use fabric_async::{CompletionLevel, ErrorKind, Filter, ReceiveBuffers};

use super::{
    KIB, MIB, assert_fails, cancels, filled, pair_into, peek_until_found, peeks, ping, post,
    reliable_and_connectionless,
};
use crate::harness::{
    Child, End, Link, Outcome, Row, cases, connected, every_row, reliable, roles,
};

cases! {
    every_row => [
        a_message_of_a_dropped_receive_goes_to_the_oldest_that_is_left,
    ],
    |row| !reliable(row) && !cancels(row) => [
        an_oversized_message_is_reported_though_its_receive_was_dropped,
    ],
    |row| row.provider == "tcp;ofi_rxm" && peeks(row) => [
        a_dropped_receive_that_is_stuck_holds_up_no_other_tag,
    ],
    reliable_and_connectionless => [a_removed_peers_message_can_still_be_received],
    |row| row.provider == "shm" => [
        a_send_that_outlives_its_endpoint_leaves_the_domain_working,
        a_domain_stops_despite_a_send_that_never_ends,
        containers_with_equal_process_ids_keep_their_own_endpoints,
    ],
    |row| row.provider == "sockets" && !connected(row) => [a_detached_send_that_fails_at_once_says_so],
}
roles![send_a_large_tagged_message, namesake];

const LIMIT: Duration = Duration::from_millis(50);

async fn a_message_of_a_dropped_receive_goes_to_the_oldest_that_is_left(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    let [dropped, older] = [(); 2].map(|()| post(&b, KIB, Filter::untagged()));
    let level = if reliable(&row) {
        CompletionLevel::Delivered
    } else {
        CompletionLevel::Injected
    };
    a.peer.send("first").completion(level).await?;
    drop(dropped);
    let newer = post(&b, KIB, Filter::untagged());
    a.peer.send("second").await?;
    assert_eq!(filled(older).await?.buffer(), b"first");
    assert_eq!(filled(newer).await?.buffer(), b"second");
    Ok(())
}

async fn an_oversized_message_is_reported_though_its_receive_was_dropped(row: Row) -> Outcome {
    let (a, b) = pair_into(row, ReceiveBuffers::caller_posted()).await?;
    drop(post(&b, 16, Filter::untagged()));
    let roomy = post(&b, KIB, Filter::untagged());
    a.peer.send(vec![1; 100]).await?;
    assert_fails(roomy.await, ErrorKind::MessageTooLarge);
    Ok(())
}

/// Says its own address, and once the case has inserted it, sends and says so.
async fn send_a_large_tagged_message(row: Row) -> Outcome {
    let endpoint = Link::on(row.domain()?).endpoint().await?;
    println!("{}", endpoint.address());
    let peer = endpoint.insert(&Child::hear().await?.parse()?)?;
    peer.send("connect").await?;
    let send = peer.send(vec![7; MIB]).tag(1).start();
    println!("sent");
    send.await?;
    Child::hear().await.map(drop)
}

async fn start_large_sender(row: Row) -> anyhow::Result<(End, Child)> {
    let mut child = Child::start(row, "send_a_large_tagged_message")?;
    let endpoint = Link::on(row.domain()?).endpoint().await?;
    let end = End::of_endpoint(&endpoint, &child.read_line().await?.parse()?)?;
    child.write_line(endpoint.address()).await?;
    child.read_line().await?;
    Ok((end, child))
}

async fn a_dropped_receive_that_is_stuck_holds_up_no_other_tag(row: Row) -> Outcome {
    let (end, child) = start_large_sender(row).await?;
    peek_until_found(&end, Filter::tag(1)).await?;
    child.freeze_at_rest()?;
    drop(post(&end, MIB, Filter::tag(1)));
    let (retry, other) = (
        post(&end, MIB, Filter::tag(1)),
        post(&end, KIB, Filter::tag(2)),
    );

    let third = Link::on(row.domain()?).endpoint().await?;
    third
        .insert(end.endpoint().address())?
        .send("other")
        .tag(2)
        .await?;
    assert_eq!(filled(other).await?.buffer(), b"other");
    child.thaw()?;
    assert_eq!(filled(retry).await?.envelope().size(), MIB);
    Ok(())
}

async fn a_removed_peers_message_can_still_be_received(row: Row) -> Outcome {
    let (end, _child) = start_large_sender(row).await?;
    assert_eq!(end.message().await?, "connect");
    end.endpoint().remove(end.peer.id())?;
    assert!(*filled(post(&end, MIB, Filter::tag(1))).await?.buffer() == vec![7; MIB]);
    Ok(())
}

/// A sender with a short time limit, and a receiver that posts nothing.
async fn deaf_pair(row: Row) -> anyhow::Result<(End, End)> {
    let (a, b) = row
        .pair_with(|link| (link.receives, link.timeout) = (ReceiveBuffers::caller_posted(), LIMIT))
        .await?;
    let connect = a.peer.send("connect").timeout(Duration::MAX);
    tokio::try_join!(
        async { Ok(connect.await?) },
        filled(post(&b, KIB, Filter::untagged()))
    )?;
    Ok((a, b))
}

async fn a_send_that_outlives_its_endpoint_leaves_the_domain_working(row: Row) -> Outcome {
    let (a, b) = deaf_pair(row).await?;
    let link = Link::on(a.domain().clone());
    let (witness, other) = row.join(&link, &link).await?;
    a.peer.send(vec![0; MIB]).timeout(6 * LIMIT).try_detach()?;
    assert_fails(a.shutdown().await, ErrorKind::TimedOut);
    drop(a);

    // When this limit has passed, so has that of the first send.
    let later = witness
        .endpoint()
        .insert(b.endpoint().address())?
        .send(vec![0; MIB]);
    assert_fails(later.timeout(6 * LIMIT).await, ErrorKind::TimedOut);
    ping(&witness, &other).await
}

async fn a_domain_stops_despite_a_send_that_never_ends(row: Row) -> Outcome {
    let (a, _b) = deaf_pair(row).await?;
    a.peer.send(vec![0; MIB]).try_detach()?;
    a.domain().shutdown().await;
    assert_fails(a.peer.send("late").await, ErrorKind::Closed);
    Ok(())
}

async fn a_detached_send_that_fails_at_once_says_so(row: Row) -> Outcome {
    // Bound and not listening, so that nobody else can take the port.
    let closed_port = tokio::net::TcpSocket::new_v4()?;
    closed_port.bind(row.any_port())?;
    let endpoint = Link::on(row.domain()?).endpoint().await?;
    let peer = endpoint.insert(&closed_port.local_addr()?.into())?;
    assert_fails(peer.try_send(vec![0; 4 * KIB]), ErrorKind::ConnectionLost);
    Ok(())
}

/// Each is process 1 of its own namespace, and they share `/dev/shm`.
async fn containers_with_equal_process_ids_keep_their_own_endpoints(row: Row) -> Outcome {
    let launcher = ["unshare", "-rpm", "--kill-child", "--mount-proc"];
    let (mut containers, mut addresses) = (Vec::new(), std::collections::HashSet::new());
    for _ in 0..3 {
        let mut container = Child::launch(row, "namesake", &launcher)?;
        assert!(addresses.insert(container.read_line().await?));
        containers.push(container);
    }
    for mut container in containers {
        container.write_line("go").await?;
        container.finish().await?;
    }
    Ok(())
}

async fn namesake(row: Row) -> Outcome {
    let link = Link::on(row.domain()?);
    let (a, b) = row.join(&link, &link).await?;
    println!("{}", a.endpoint().address());
    Child::hear().await?;
    ping(&a, &b).await
}
