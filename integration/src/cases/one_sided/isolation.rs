//! Nothing that safe code can reach lets it send, take or learn the signals and keys that guard lent memory.

use fabric_async::ErrorKind::{ConnectionLost, InvalidInput};
use fabric_async::job::{Close, Group, Landing, Protocol, Ready};
use fabric_async::{Access, Endpoint, Error, Filter, RemoteRegion};
use futures::StreamExt;

use super::{assert_fails, attempt, one_way, round_trips, two_ranks, window};
use crate::harness::{Outcome, Row, cases, grouped};

cases! {
    grouped => [
        no_peer_of_a_group_sends_a_reserved_tag,
        no_filter_takes_a_reserved_tag,
        a_groups_endpoint_keeps_its_ranks_and_stays_open,
        another_endpoint_cannot_send_a_groups_tags,
        reserved_immediate_values_are_out_of_reach,
        a_prepared_put_does_not_show_its_key,
        the_users_waits_and_transfers_fail_with_the_group,
    ],
    // Its keys are a serial number and the low bits of the address.
    |row| grouped(row) && row.provider == "efa" => [a_guessed_key_does_not_reach_a_window],
}

/// The first of the immediate values that the library keeps, and the last.
const RESERVED: [u64; 2] = [0xFA00_0000, 0xFAFF_FFFF];

async fn no_peer_of_a_group_sends_a_reserved_tag(row: Row) -> Outcome {
    let [a, b] = two_ranks(row).await?;
    b.peer(0)?.send("who?").await?;
    let source = a.endpoint().recv().await?.unwrap().source().unwrap();
    let endpoint = a.endpoint().clone();
    let peers = [
        a.peer(1)?,
        a.peer(0)?.with_timeout(crate::harness::NEVER).clone(),
        endpoint.insert(b.endpoint().address())?,
        endpoint.peer(a.peer(1)?.id())?,
        endpoint.peer(source)?,
    ];
    for peer in peers {
        for tag in [Group::TAG_LIMIT, Group::TAG_LIMIT | 3 << 44, u64::MAX] {
            let refusals = [
                peer.send("small")
                    .tag(tag)
                    .await
                    .map(drop)
                    .map_err(Error::from),
                (peer.send_vectored(vec![vec![0; 70_000]; 2]).tag(tag).await)
                    .map(drop)
                    .map_err(Error::from),
                peer.send("x").tag(tag).try_detach().map_err(Error::from),
            ];
            for refusal in refusals {
                assert_fails(refusal, InvalidInput, "for a group is Group::TAG_LIMIT");
            }
        }
    }
    round_trips(&[a, b]).await
}

async fn no_filter_takes_a_reserved_tag(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    ranks[1].send(0, 0, b"mail").await?;
    let endpoint = ranks[0].endpoint();
    for filter in [
        Filter::tag(Group::TAG_LIMIT),
        Filter::masked(0, u64::MAX),
        Filter::masked(0, Group::TAG_LIMIT),
        Filter::masked(0, Group::TAG_LIMIT << 1),
        Filter::masked(Group::TAG_LIMIT, Group::TAG_LIMIT - 1),
        Filter::masked(0, u64::MAX).from_peer(ranks[0].peer(1)?.id()),
    ] {
        let received = endpoint.recv_matching(vec![0; 64], filter).await;
        assert_fails(received.map_err(Error::from), InvalidInput, "TAG_LIMIT");
        assert_fails(endpoint.peek(filter).await, InvalidInput, "TAG_LIMIT");
    }
    assert_eq!(ranks[0].recv(1, 0, &mut [0_u8; 4]).await?, 4);
    Ok(())
}

async fn a_groups_endpoint_keeps_its_ranks_and_stays_open(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let endpoint = ranks[0].endpoint().clone();
    for rank in &ranks {
        let peer = endpoint.insert(rank.endpoint().address())?;
        assert_fails(endpoint.remove(peer.id()), InvalidInput, "is a rank");
    }
    assert_fails(
        endpoint.shutdown().await,
        InvalidInput,
        "belongs to a group",
    );
    // Other peers are the user's.
    let other = Endpoint::builder().domain(ranks[1].domain()).open().await?;
    endpoint.remove(endpoint.insert(other.address())?.id())?;
    round_trips(&ranks).await
}

/// An ordinary endpoint has every tag, and the book tells the layout of the group's.
async fn another_endpoint_cannot_send_a_groups_tags(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let protocol = Protocol::new(Ready::Tag, Close::Tag, Landing::Delivery)?;
    let (mut origin, window) = window(&ranks, protocol, 1).await?;
    let other = Endpoint::builder().domain(ranks[1].domain()).open().await?;
    ranks[0].endpoint().insert(other.address())?;
    let peer = other.insert(ranks[0].endpoint().address())?;

    let epochs = (RESERVED[0]..RESERVED[0] + 8).map(|number| 3 << 44 | number);
    // The first step of each of the first collectives.
    let collectives = (0..8).map(|number| number << 24);
    for bits in epochs.chain(collectives) {
        peer.send([0_u8; 12]).tag(Group::TAG_LIMIT | bits).await?;
    }
    peer.send("that was all").await?;
    ranks[0].endpoint().recv().await?;
    round_trips(&ranks).await?;
    assert!(attempt(origin.start()).await.is_none(), "it is not posted");

    let exposure = window.post();
    let mut epoch = origin.start().await?;
    epoch.put_slice(&[42], 0)?;
    epoch.complete().await?;
    assert_eq!(*exposure.wait().await?, [42]);
    Ok(())
}

async fn reserved_immediate_values_are_out_of_reach(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let (mut sender, mut receiver) = one_way(&ranks, 0, 1).await?;
    let region = ranks[1].endpoint().register(8, Access::WRITE).await?;
    let (peer, to) = (ranks[0].peer(1)?, region.remote());
    for value in RESERVED {
        let refusals = [
            ranks[1].domain().reserve_immediate(value).map(drop),
            peer.inject_write(b"x", to, Some(value)).map(drop),
            (peer.write(b"x", to).immediate(value).await)
                .map(drop)
                .map_err(Error::from),
            (peer.batch().write(b"x", to).build().immediate(value).await)
                .map(drop)
                .map_err(Error::from),
        ];
        for refusal in refusals {
            assert_fails(refusal, InvalidInput, "that the library keeps");
        }
    }
    // The second message comes for a receiver that is gone.
    sender.start_send().await?;
    receiver.wait_recv().await?;
    drop(receiver);
    _ = sender.start_send().await;
    round_trips(&ranks).await?;
    peer.write(b"x", to).immediate(7).await?;
    assert_eq!(ranks[1].domain().arrivals().recv().await?, 7);
    Ok(())
}

async fn a_prepared_put_does_not_show_its_key(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let protocol = Protocol::best(ranks[0].domain().provider())?;
    let (origin, _window) = window(&ranks, protocol, 2).await?;
    let source = ranks[0].endpoint().register(8, Access::empty()).await?;
    let shown = format!("{:?}", origin.prepare(source, 0)?);
    assert_eq!(shown, "PreparedPut { bytes: 8, .. }");
    Ok(())
}

async fn a_guessed_key_does_not_reach_a_window(row: Row) -> Outcome {
    const ADDRESS_BITS: u32 = 40;
    let ranks = two_ranks(row).await?;
    let register = async || ranks[1].endpoint().register(4, Access::WRITE).await;
    let before = register().await?;
    let protocol = Protocol::best(ranks[0].domain().provider())?;
    let (_origin, window) = window(&ranks, protocol, 1).await?;
    let after = register().await?;

    let serial = |region: &fabric_async::Region| region.remote().key() >> ADDRESS_BITS;
    let peer = ranks[0].peer(1)?;
    let write = async |serial: u64, address: usize| {
        let key = serial << ADDRESS_BITS | address as u64 & ((1 << ADDRESS_BITS) - 1);
        let guess = RemoteRegion::new(key, address as u64, 4, Access::WRITE)?;
        fabric_async::Result::Ok(peer.write([9; 4], guess).await?)
    };
    write(serial(&after), after.as_ptr().addr()).await?;
    assert_eq!(after.to_vec(), [9; 4], "the guess is right for a region");
    for serial in serial(&before) + 1..serial(&after) {
        assert!(write(serial, window.as_ptr().addr()).await.is_err());
    }
    assert_eq!(*window, [0]);
    Ok(())
}

async fn the_users_waits_and_transfers_fail_with_the_group(row: Row) -> Outcome {
    const WORDS: &str = "rank 1 aborted";
    let [group, other] = two_ranks(row).await?;
    let (endpoint, peer) = (group.endpoint(), group.peer(1)?);
    let (arrival, mut messages) = (group.domain().assign_immediate(), endpoint.messages());
    let tagged = endpoint.recv_matching(vec![0; 8], Filter::tag(1));
    let held = peer.send("never").after(std::future::pending()).start();
    let (report, mut handled) = tokio::sync::mpsc::unbounded_channel();
    let _dispatcher = (other.endpoint().messages()).dispatch(move |item| _ = report.send(item));

    other.peer(0)?.send("last words").await?;
    other.abort("no input");
    let outer = group.wait_on(1, arrival.wait(1)).await;
    assert_fails(outer, ConnectionLost, WORDS);
    let (tagged, held, arrived) = tokio::join!(tagged, held, arrival.wait(1));
    assert_fails(tagged.map_err(Error::from), ConnectionLost, WORDS);
    assert_fails(held.map_err(Error::from), ConnectionLost, WORDS);
    assert_fails(arrived, ConnectionLost, WORDS);

    assert_eq!(endpoint.recv().await?.unwrap(), "last words");
    assert_fails(endpoint.recv().await, ConnectionLost, WORDS);
    assert_fails(messages.next().await.unwrap(), ConnectionLost, WORDS);
    assert!(messages.next().await.is_none());
    assert_fails(peer.send_slice(b"late").await, ConnectionLost, WORDS);
    let handled = (handled.recv().await.unwrap(), handled.recv().await.unwrap());
    assert_fails(handled.0.unwrap(), ConnectionLost, WORDS);
    assert!(handled.1.is_none());
    Ok(())
}
