//! Connectionless endpoints, and tags.

use fabric_async::{Address, Cancelled, Endpoint, Filter, Peer, Result};

pub(crate) async fn connectionless() -> Result<()> {
    // ANCHOR: connectionless
    let alice = Endpoint::bind("127.0.0.1:0").await?;
    let bob = Endpoint::bind("127.0.0.1:0").await?;

    // An address can travel by any means, as text or as bytes.
    let address: Address = bob.address().to_string().parse()?;
    let to_bob = alice.insert(&address)?;
    let to_alice = bob.insert(alice.address())?;

    to_bob.send("who is this?").await?;
    let question = bob.recv().await?.unwrap();
    assert_eq!(question.source(), Some(to_alice.id()));

    to_alice.send("bob").await?;
    assert_eq!(alice.recv().await?.unwrap(), "bob");
    // ANCHOR_END: connectionless
    Ok(())
}

pub(crate) async fn tags() -> Result<()> {
    let (peer, endpoint) = pair().await?;
    // ANCHOR: tags
    let exact = endpoint.recv_matching(Vec::with_capacity(64), Filter::tag(7));
    // Any tag from 0x100 to 0x1ff.
    let range = endpoint.recv_matching(Vec::with_capacity(64), Filter::masked(0x100, 0xff));

    peer.send("for the range").tag(0x142).await?;
    peer.send("for seven").tag(7).await?;

    assert_eq!(exact.await?.unwrap().buffer(), b"for seven");
    assert_eq!(range.await?.unwrap().envelope().tag(), Some(0x142));
    // ANCHOR_END: tags
    Ok(())
}

pub(crate) async fn cancel() -> Result<()> {
    let (_peer, endpoint) = pair().await?;
    // ANCHOR: cancel
    let receive = endpoint.recv_matching(Vec::with_capacity(64), Filter::tag(9));
    match receive.cancel().await? {
        Cancelled::Unused(buffer) => assert_eq!(buffer.capacity(), 64),
        Cancelled::TooLate(message) => panic!("nobody sent {message:?}"),
    }
    // ANCHOR_END: cancel
    Ok(())
}

pub(crate) async fn datagrams() -> Result<()> {
    // ANCHOR: datagrams
    let builder = Endpoint::builder().datagram();
    let alice = builder.bind("127.0.0.1:0").await?;
    let bob = builder.bind("127.0.0.1:0").await?;

    // Beyond loopback, a datagram may be lost or overtaken.
    alice.insert(bob.address())?.send("ping").await?;
    assert_eq!(bob.recv().await?.unwrap(), "ping");
    // ANCHOR_END: datagrams
    Ok(())
}

/// An endpoint, and the peer through which another one reaches it.
pub(crate) async fn pair() -> Result<(Peer, Endpoint)> {
    let near = Endpoint::bind("127.0.0.1:0").await?;
    let far = Endpoint::bind("127.0.0.1:0").await?;
    Ok((near.insert(far.address())?, far))
}
