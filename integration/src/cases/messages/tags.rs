//! Tagged messages: which receive gets which, and peeking at those that have none.

use fabric_async::{Domain, ErrorKind, Filter};
use futures::future::try_join_all;

use super::{
    KIB, assert_fails, assert_same, filled, masks, numbered, pattern, peek_until_found, peeks,
    ping, post, tagged,
};
use crate::harness::{Link, Outcome, Row, cases, connected};

cases! {
    tagged => [
        a_message_goes_to_the_oldest_receive_that_accepts_it,
        unexpected_messages_wait_for_their_receives,
        a_mask_applies_to_its_own_receive_alone,
    ],
    tagged_on_sockets => [
        what_dropped_receives_leave_is_bounded,
        tagged_messages_outlive_the_end_of_the_untagged_ones,
    ],
    |row| row.provider == "tcp;ofi_rxm" => [by_default_no_endpoint_sees_the_messages_of_another_in_its_domain],
    has_narrow_tags => [a_tag_that_is_too_wide_is_refused],
    peeks => [peeking_describes_a_message_and_leaves_it],
}

/// One row, since the bound is ours.
fn tagged_on_sockets(row: &Row) -> bool {
    row.provider == "sockets" && connected(row)
}

/// The bits of a tag that every provider has.
const WIDEST: u64 = (1 << 48) - 1;

async fn by_default_no_endpoint_sees_the_messages_of_another_in_its_domain(row: Row) -> Outcome {
    let domain = Domain::builder()
        .endpoint_kind(row.kind)
        .address(row.any_port().ip());
    let link = Link::on(domain.build()?);
    let (a, b) = row.join(&link, &link).await?;
    a.peer.send("for b").tag(1).await?;
    peek_until_found(&b, Filter::tag(1)).await?;
    assert!(a.peek(Filter::tag(1)).await?.is_none());
    Ok(())
}

async fn tagged_messages_outlive_the_end_of_the_untagged_ones(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    // The provider takes many reads to get past these.
    try_join_all((0..200).map(|_| a.peer.send("unread").tag(3))).await?;
    a.peer.send("last words").tag(1).await?;
    a.shutdown().await?;
    assert!(b.recv().await?.is_none());
    assert!(post(&b, KIB, Filter::tag(2)).await?.is_none());
    assert_eq!(
        filled(post(&b, KIB, Filter::tag(1))).await?.buffer(),
        b"last words"
    );
    assert!(post(&b, KIB, Filter::tag(1)).await?.is_none());
    Ok(b.shutdown().await?)
}

async fn a_message_goes_to_the_oldest_receive_that_accepts_it(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let masked = |tag, ignore, exact| match masks(&row) {
        true => Filter::masked(tag, ignore),
        false => Filter::tag(exact),
    };
    // Each filter, with the position among `tags` of the message that it must get.
    let filters = [
        (Filter::tag(WIDEST), 5),
        (masked(0x1f, 0x0f, 0x12), 1),
        (Filter::tag(0x12), 2),
        (masked(0, u64::MAX, 0x22), 0),
        (Filter::tag(0), 4),
        (Filter::tag(0x12), 3),
    ];
    let tags = [0x22, 0x12, 0x12, 0x12, 0, WIDEST];
    for len in [4, 300 * KIB] {
        let receives = filters.map(|(filter, wanted)| (post(&b, len, filter), wanted));
        // An untagged message passes them all by.
        ping(&a, &b).await?;
        for (number, tag) in tags.into_iter().enumerate() {
            let halves = vec![numbered(number, 4), numbered(number, len - 4)];
            a.peer
                .send_vectored(halves)
                .tag(tag)
                .immediate(number as u64)
                .await?;
        }
        for (receive, wanted) in receives {
            let received = filled(receive).await?;
            assert_same(received.buffer(), &numbered(wanted, len));
            assert_eq!(received.envelope().tag(), Some(tags[wanted]));
            assert_eq!(received.envelope().immediate(), Some(wanted as u64));
        }
    }
    Ok(())
}

async fn unexpected_messages_wait_for_their_receives(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let len = |number| [4, 20 * KIB, 300 * KIB][number % 3];
    let send = |number| {
        a.peer
            .send(numbered(number, len(number)))
            .tag(number as u64 % 2)
    };
    let sends: Vec<_> = (0..12).map(|number| send(number).start()).collect();
    ping(&a, &b).await?;
    if !peeks(&row) {
        assert_fails(b.peek(Filter::tag(0)).await, ErrorKind::Unsupported);
    }
    for number in (1..12).step_by(2).chain((0..12).step_by(2)) {
        let received = filled(post(&b, len(number), Filter::tag(number as u64 % 2))).await?;
        assert_same(received.buffer(), &numbered(number, len(number)));
    }
    try_join_all(sends).await?;
    Ok(())
}

fn has_narrow_tags(row: &Row) -> bool {
    row.provider == "cxi"
}

async fn a_tag_that_is_too_wide_is_refused(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let refusal = assert_fails(
        a.peer.send("x").tag(WIDEST + 1).await,
        ErrorKind::InvalidInput,
    );
    assert!(refusal.to_string().contains("48 bits"), "{refusal}");
    assert_fails(
        post(&b, 4, Filter::tag(WIDEST + 1)).await,
        ErrorKind::InvalidInput,
    );
    Ok(())
}

async fn a_mask_applies_to_its_own_receive_alone(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let any = Filter::masked(0, u64::MAX);
    let tag_of = async |receive| anyhow::Ok(filled(receive).await?.envelope().tag());
    if masks(&row) {
        let early = post(&b, 4, any);
        a.peer.send("9").tag(9).await?;
        assert_eq!(tag_of(early).await?, Some(9));
    } else {
        assert_fails(post(&b, 4, any).await, ErrorKind::Unsupported);
    }

    // These come before their receives.
    let sends = [1, 2, 3].map(|tag| a.peer.send("late").tag(tag).start());
    ping(&a, &b).await?;
    assert_eq!(tag_of(post(&b, 4, Filter::tag(3))).await?, Some(3));
    for tag in [1, 2] {
        let filter = if masks(&row) { any } else { Filter::tag(tag) };
        assert_eq!(tag_of(post(&b, 4, filter)).await?, Some(tag));
    }
    try_join_all(sends).await?;
    Ok(())
}

async fn peeking_describes_a_message_and_leaves_it(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let any = Filter::masked(0, u64::MAX);
    assert_fails(b.peek(Filter::untagged()).await, ErrorKind::InvalidInput);
    assert_eq!(b.peek(any).await?, None);

    let messages = [(1, 10), (2, 0), (1, 3000), (3, 300 * KIB), (4, 7)];
    let sends = messages.map(|(tag, len)| a.peer.send(pattern(len, len)).tag(tag).start());
    peek_until_found(&b, Filter::tag(4)).await?;
    ping(&a, &b).await?;
    assert_eq!(b.peek(Filter::tag(5)).await?, None);

    for (filter, position) in [(Filter::tag(3), 3), (Filter::tag(1), 0), (any, 1), (any, 2)] {
        let (tag, len) = messages[position];
        for _twice in 0..2 {
            let envelope = b.peek(filter).await?.expect("it has come");
            assert_eq!((envelope.tag(), envelope.size()), (Some(tag), len));
        }
        let received = filled(post(&b, len, filter)).await?;
        assert_same(received.buffer(), &pattern(len, len));
        assert_eq!(received.envelope().tag(), Some(tag));
    }

    // What a dropped receive took can be peeked at too.
    drop(post(&b, 64, any));
    assert_eq!(peek_until_found(&b, any).await?.size(), 7);
    assert_same(filled(post(&b, 7, any)).await?.buffer(), &pattern(7, 7));
    assert_eq!(b.peek(any).await?, None);
    try_join_all(sends).await?;
    Ok(())
}

async fn what_dropped_receives_leave_is_bounded(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let receives: Vec<_> = (0..1024).map(|_| post(&b, 4, Filter::tag(1))).collect();
    try_join_all((0..1024).map(|number| a.peer.send(numbered(number, 4)).tag(1))).await?;
    ping(&a, &b).await?;
    drop(receives);

    assert_fails(post(&b, 4, Filter::tag(2)).await, ErrorKind::Exhausted);
    assert_fails(
        post(&b, 3, Filter::tag(1)).await,
        ErrorKind::MessageTooLarge,
    );
    for number in 1..1024 {
        let received = filled(post(&b, 4, Filter::tag(1))).await?;
        assert_same(received.buffer(), &numbered(number, 4));
    }
    Ok(())
}
