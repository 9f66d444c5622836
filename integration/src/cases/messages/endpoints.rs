//! Connectionless endpoints: binding, several peers, and closing.

use fabric_async::{Capabilities, Domain, Endpoint, ErrorKind, Filter, ReceiveBuffers};
use futures::poll;

use super::{
    BOOK, KIB, assert_fails, assert_same, filled, filter_for, numbered, ping, post,
    reliable_and_connectionless, send_as, tags_of,
};
use crate::harness::{End, Link, Outcome, Row, cases, connectionless, reliable};

cases! {
    connectionless => [
        binds_where_it_is_told,
        messages_name_their_source_once_it_is_inserted,
        closing_one_endpoint_leaves_its_neighbours_working,
    ],
    directed => [a_receive_from_one_peer_passes_the_others_by],
    reliable_and_connectionless => [shutting_down_or_dropping_delivers_what_was_sent, an_endpoint_that_is_not_read_holds_up_no_neighbour],
}

fn directed(row: &Row) -> bool {
    connectionless(row) && row.has(Capabilities::DIRECTED_RECV)
}

/// Both ends of the way between `a` and `b`.
fn introduce(a: &Endpoint, b: &Endpoint) -> fabric_async::Result<(End, End)> {
    Ok((
        End::of_endpoint(a, b.address())?,
        End::of_endpoint(b, a.address())?,
    ))
}

async fn binds_where_it_is_told(row: Row) -> Outcome {
    let mut builder = Endpoint::builder().provider(row.provider);
    if !reliable(&row) {
        builder = builder.datagram();
    }
    assert_fails(builder.bind("no port").await, ErrorKind::InvalidInput);
    let first = builder.bind(row.any_port()).await?;
    let provider = first.domain().provider();
    assert_eq!(
        (provider.name(), provider.endpoint_kind()),
        (row.provider, row.kind)
    );
    let anywhere = builder.open().await?;
    assert_eq!(anywhere.domain().provider().name(), row.provider);
    assert_ne!(anywhere.address(), first.address());
    let unplaced = Domain::builder().provider(row.provider);
    let unplaced = unplaced.endpoint_kind(row.kind).build()?;
    for domain in [anywhere.domain(), &unplaced] {
        let has_ip = domain.provider().address().is_some();
        assert_eq!(has_ip, provider.address().is_some());
    }

    let Some(address) = first.address().socket_addr() else {
        assert_fails(builder.bind((row.ip(), 7471)).await, ErrorKind::Unsupported);
        return Ok(());
    };
    assert_eq!(address.ip(), row.ip());
    assert_fails(builder.bind(address).await, ErrorKind::AddrInUse);
    first.shutdown().await?;
    let again = builder.bind(address).await?;
    assert_eq!(again.address(), first.address());
    let own = End::of_endpoint(&again, again.address())?;
    ping(&own, &own).await
}

async fn messages_name_their_source_once_it_is_inserted(row: Row) -> Outcome {
    let (a, hub) = row.pair().await?;
    let unknown = Link::on(a.domain().clone()).endpoint().await?;
    let unknown = End::of_endpoint(&unknown, hub.endpoint().address())?;
    let source_of = async |from: &End| {
        from.peer.send("who am I?").await?;
        anyhow::Ok(hub.message().await?.source())
    };
    assert_eq!(source_of(&a).await?, Some(hub.peer.id()));
    let source = source_of(&unknown).await?;
    assert_eq!(
        source.is_none(),
        row.says_yes(BOOK, "An unknown sender has no source")
    );

    let id = hub.endpoint().insert(unknown.endpoint().address())?.id();
    assert_eq!(source_of(&unknown).await?, Some(id));
    hub.endpoint().peer(id)?.send("you").await?;
    assert_same(&unknown.message().await?, b"you");
    assert_eq!(source_of(&a).await?, Some(hub.peer.id()));
    Ok(())
}

async fn a_receive_from_one_peer_passes_the_others_by(row: Row) -> Outcome {
    let mut link = Link::on(row.domain()?);
    link.receives = ReceiveBuffers::caller_posted();
    let hub = link.endpoint().await?;
    link.domain = row.domain()?;
    let (a, to_a) = introduce(&link.endpoint().await?, &hub)?;
    let (b, to_b) = introduce(&link.endpoint().await?, &hub)?;

    for tag in tags_of(row) {
        let any = filter_for(tag);
        let (from_a, from_b) = (any.from_peer(to_a.peer.id()), any.from_peer(to_b.peer.id()));
        if tag.is_none() && row.cell(BOOK, "Receives from one peer") == "with a tag" {
            assert_fails(post(&to_a, 8, from_a).await, ErrorKind::Unsupported);
            continue;
        }
        let expect = async |receive, number, sender: &End| {
            let received = filled::<Vec<u8>>(receive).await?;
            assert_same(received.buffer(), &numbered(number, 8));
            assert_eq!(received.envelope().source(), Some(sender.peer.id()));
            Outcome::Ok(())
        };
        let (mut only_a, anyone) = (post(&to_a, 8, from_a), post(&to_a, 8, any));
        send_as(&b, tag, numbered(1, 8)).await?;
        expect(anyone, 1, &to_b).await?;
        assert!(poll!(&mut only_a).is_pending());

        // This one finds no receive, and waits for its own.
        let early = send_as(&b, tag, numbered(2, 8)).start();
        send_as(&a, tag, numbered(3, 8)).await?;
        expect(only_a, 3, &to_a).await?;
        expect(post(&to_a, 8, from_b), 2, &to_b).await?;
        early.await?;
    }
    let unknown = Filter::tag(0).from_peer(a.peer.id());
    assert_fails(post(&to_a, 8, unknown).await, ErrorKind::InvalidInput);
    Ok(())
}

async fn shutting_down_or_dropping_delivers_what_was_sent(row: Row) -> Outcome {
    let receiver = Link::on(row.domain()?).endpoint().await?;
    let link = Link::on(row.domain()?);
    let count = row.repeats(400);
    let message = |number| numbered(number, if number % 100 == 1 { 60 * KIB } else { 8 });
    for is_awaited in [true, false] {
        let (a, b) = introduce(&link.endpoint().await?, &receiver)?;
        let sending = async move {
            for number in 0..count {
                a.peer.ready().await?;
                a.peer.try_send(message(number))?;
            }
            if is_awaited {
                a.shutdown().await?;
                assert_fails(a.peer.send("late").await, ErrorKind::Closed);
                assert_fails(
                    a.endpoint().insert(a.endpoint().address()),
                    ErrorKind::Closed,
                );
                assert!(a.recv().await?.is_none());
                a.shutdown().await?;
            }
            Outcome::Ok(())
        };
        let receiving = async {
            for number in 0..count {
                assert_same(&b.message().await?, &message(number));
            }
            Ok(())
        };
        tokio::try_join!(sending, receiving)?;
    }
    Ok(())
}

async fn closing_one_endpoint_leaves_its_neighbours_working(row: Row) -> Outcome {
    let link = Link::on(row.domain()?);
    let (a, b) = row.join(&link, &link).await?;
    for _ in 0..2 {
        let (passer, host) = introduce(&link.endpoint().await?, a.endpoint())?;
        ping(&passer, &host).await?;
        ping(&host, &passer).await?;
        passer.shutdown().await?;
        ping(&a, &b).await?;
        ping(&b, &a).await?;
        a.endpoint().remove(host.peer.id())?;
    }
    Ok(())
}

async fn an_endpoint_that_is_not_read_holds_up_no_neighbour(row: Row) -> Outcome {
    let mut link = Link::on(row.domain()?);
    link.receives = ReceiveBuffers::caller_posted();
    let (first, second) = row.join(&link, &link).await?;
    // A tagged message does not wait for a receive, so its arrival shows that the way is open.
    for (from, to) in [(&first, &second), (&second, &first)] {
        from.peer.send("open").tag(1).await?;
        filled(post(to, 8, Filter::tag(1))).await?;
    }
    for (deaf, reader) in [(&first, &second), (&second, &first)] {
        let unread = reader.peer.send("unread").start();
        let read = deaf.peer.send("read").start();
        // Reading the queue lets both messages find that they have no receive.
        for _ in 0..20 {
            assert!(poll!(post(reader, 8, Filter::tag(2))).is_pending());
            tokio::task::yield_now().await;
        }
        assert_same(
            filled(post(reader, 8, Filter::untagged())).await?.buffer(),
            b"read",
        );
        assert_same(
            filled(post(deaf, 8, Filter::untagged())).await?.buffer(),
            b"unread",
        );
        tokio::try_join!(unread, read)?;
    }
    Ok(())
}
