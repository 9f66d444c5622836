//! The book's table of capabilities is true, in what it grants and in what it denies.

use fabric_async::{
    Access, AtomicOp, Capabilities, CounterEvents, Error, ErrorKind, Filter, ReceiveBuffers,
    RemoteRegion,
};

use super::pattern;
use crate::harness::{Link, Outcome, Row, cases, every_row};

cases! {
    every_row => [grants_what_the_book_says, refuses_what_the_book_denies, carries_a_message_each_way],
}

async fn grants_what_the_book_says(row: Row) -> Outcome {
    let domain = row.domain()?;
    let provider = domain.provider();
    assert_eq!(
        (provider.name(), provider.endpoint_kind()),
        (row.provider, row.kind)
    );
    assert_eq!(provider.capabilities(), row.capabilities());
    assert_eq!(provider.immediate_size(), row.immediate_size());
    Ok(())
}

async fn refuses_what_the_book_denies(row: Row) -> Outcome {
    // No call asks for these. Without them, messages have no source and device memory is staged.
    let never_refused = Capabilities::SOURCE | Capabilities::HMEM;
    let denied = Capabilities::all() - row.capabilities() - never_refused;
    let (a, _b) = row.pair().await?;
    let remote = RemoteRegion::new(1, 0, 8, Access::READ_WRITE)?;
    for capability in denied {
        let mut link = Link::on(a.domain().clone());
        let refusal: Option<Error> = match capability {
            Capabilities::RMA => a.peer.write("x", remote).await.err().map(Into::into),
            Capabilities::TAGGED => a.peer.send("x").tag(1).await.err().map(Into::into),
            Capabilities::ATOMIC => a
                .peer
                .atomic(remote)
                .apply(AtomicOp::Sum, 1_u64)
                .await
                .err(),
            Capabilities::FENCE => a.peer.send("x").fence().await.err().map(Into::into),
            Capabilities::DIRECTED_RECV => {
                let filter = Filter::untagged().from_peer(a.peer.id());
                a.recv_matching(vec![0], filter).await.err().map(Into::into)
            }
            Capabilities::MULTI_RECV => {
                link.receives = ReceiveBuffers::multi(64, 4096, 2);
                row.join(&link, &link).await.err()
            }
            Capabilities::RMA_EVENT => match a.domain().counter() {
                Ok(counter) => {
                    link.counters.push((CounterEvents::REMOTE_WRITE, counter));
                    row.join(&link, &link).await.err()
                }
                Err(error) => Some(error),
            },
            _ => panic!("nothing here tries {capability}"),
        };
        let refusal = refusal.unwrap_or_else(|| panic!("{capability} was not refused"));
        assert_eq!(refusal.kind(), ErrorKind::Unsupported, "{refusal}");
        assert!(refusal.to_string().contains(row.provider), "{refusal}");

        let demanded = row.domain_builder().capabilities(capability).build();
        let granted_instead = demanded.map(|domain| domain.provider().name().to_owned());
        assert_ne!(
            granted_instead.ok().as_deref(),
            Some(row.provider),
            "{capability}"
        );
    }
    Ok(())
}

async fn carries_a_message_each_way(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    for (from, to) in [(&a, &b), (&b, &a)] {
        let sent = from.peer.send(pattern(1, 1000)).await?;
        assert_eq!(*to.message().await?, *sent);
    }
    Ok(())
}
