//! A wrong lease changes no byte and breaks no session, and a stranger breaks no listener.

use fabric_async::ErrorKind::{Cancelled, InvalidData, InvalidInput, MessageTooLarge, WouldBlock};
use fabric_async::net::FabricStream;
use fabric_async::transfer::RemoteLease;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::harness::{cases, reliable};

cases! {
    reliable => [wrong_leases_change_nothing, a_peer_that_never_answers_keeps_no_other_sessions_pages],
    socket => [a_listener_outlives_strangers, a_peer_that_breaks_the_protocol_loses_its_session, a_read_that_is_repeated_is_refused, bad_settings_are_refused],
}

fn forged(lease: RemoteLease, at: usize, bytes: &[u8]) -> anyhow::Result<RemoteLease> {
    let mut encoded = lease.to_bytes();
    encoded[at..][..bytes.len()].copy_from_slice(bytes);
    Ok(RemoteLease::from_bytes(&encoded)?)
}

async fn wrong_leases_change_nothing(row: Row) -> Outcome {
    let ((a, b), (stranger, _other_end)) = (sessions(row).await?, sessions(Row::SOCKET).await?);
    for size in PAGE_SIZES {
        let (pool, halves) = (Pool::new(size, 20).await?, Pool::new(size / 2, 4).await?);
        let (right, wrong) = (
            filled(pool.allocate(4).await?, 1)?,
            filled(pool.allocate(4).await?, 2)?,
        );
        let (small, lease) = (
            halves.allocate(4).await?,
            b.lease(filled(pool.allocate(4).await?, 3)?),
        );
        let (remote, readable) = (lease.remote()?, b.lease_for_reading(&right));
        a.write(&right.slice(..2)?, remote.slice(..2)?).await?;

        let half = (size as u64 / 2).to_le_bytes();
        for (write, words) in [
            (a.write(&wrong, remote), "used twice"),
            (
                a.write(&wrong.slice(..2)?, remote.slice(1..3)?),
                "used twice",
            ),
            (stranger.write(&wrong, remote), "another session"),
            (b.write(&wrong, remote), "only the peer can use it"),
            (
                a.write(&wrong, readable.remote()?),
                "for reading, not for writing",
            ),
            (
                a.write(&wrong, forged(readable.remote()?, 1, &[2])?),
                "for reading, not for writing",
            ),
            (a.write(&wrong.slice(1..)?, remote), "3 pages do not match"),
            (
                a.write(&wrong, forged(remote, 34, &[2])?),
                "outside the lease",
            ),
            (
                a.write(&wrong, forged(remote, 26, &[1])?),
                "outside the lease",
            ),
            (a.write(&small, remote), "do not match the lease's"),
            (
                a.write(&small, forged(remote, 18, &half)?),
                "do not match the lease's",
            ),
        ] {
            assert_fails(write.await, InvalidInput, &[&words]);
        }
        assert_fails(
            remote.slice(..5).and(remote.layer(1)),
            InvalidInput,
            &[&"outside 0..4"],
        );
        assert_fails(
            a.read(pool.allocate(4).await?, remote).await,
            InvalidInput,
            &[&"not for reading"],
        );
        let beyond = forged(readable.remote()?, 34, &[1])?;
        assert_fails(
            a.read(pool.allocate(4).await?, beyond).await,
            InvalidInput,
            &[&"outside the lease"],
        );
        assert_fails(
            a.read(pool.allocate(0).await?, readable.remote()?).await,
            InvalidInput,
            &[&"0 pages do not match"],
        );
        let first = readable.remote()?.slice(..1)?;
        a.read(pool.allocate(1).await?, first).await?;
        assert_fails(
            a.read(pool.allocate(1).await?, first).await,
            InvalidInput,
            &[&"used twice"],
        );

        let pages = lease.cancel().await.expect("it was not awaited");
        assert_fails(
            a.write(&wrong.slice(2..)?, remote.slice(2..)?).await,
            Cancelled,
            &[&"has ended"],
        );
        let expected = [&pattern(1, 2 * size)[..], &pattern(3, 4 * size)[2 * size..]].concat();
        assert_same(&contents(&pages), &expected);

        let shared = b.lease(pages.clone());
        assert_fails(shared.remote(), WouldBlock, &[&"layer 0 is shared"]);
        assert_same(
            &contents(&shared.cancel().await.expect("it failed")),
            &expected,
        );
    }
    assert_fails(
        a.send(&vec![0; MIB + 1]).await,
        MessageTooLarge,
        &[&"as pages"],
    );
    assert_works(&a, &b).await
}

fn hello(version: u8, is_first: bool) -> Vec<u8> {
    [&b"FABPAGES"[..], &[version, 0, is_first.into()], &[7; 16]].concat()
}

async fn a_listener_outlives_strangers(row: Row) -> Outcome {
    let (listener, client) = (listener(row).await?, client(row)?);
    let _silent = client.connect(listener.local_addr()).await?;
    for (words, reason) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "it is no session"),
        (hello(2, true), "version 2"),
        (hello(1, false), "not at this listener"),
    ] {
        let mut stream = client.connect(listener.local_addr()).await?;
        stream.write_all(&words).await?;
        let error = stream.read_u8().await.unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
    let session = Session::builder()
        .rail_with(listener.local_addr(), client)
        .connect()
        .await?;
    assert_works(&session, &listener.accept().await?).await
}

async fn a_peer_that_breaks_the_protocol_loses_its_session(row: Row) -> Outcome {
    let (listener, pool) = (listener(row).await?, Pool::new(8, 1).await?);
    let frame = |kind: u8, words: &[u64]| {
        let words = words.iter().flat_map(|word| word.to_le_bytes());
        Vec::from_iter(
            (1 + words.clone().count() as u32)
                .to_le_bytes()
                .into_iter()
                .chain([kind])
                .chain(words),
        )
    };
    for (bytes, words) in [
        (u32::MAX.to_le_bytes().to_vec(), "exceeds the limit"),
        (frame(9, &[0]), "malformed"),
        (frame(1, &[0]), "was not sent"),
        (frame(2, &[1, 0]), "more than was sent"),
        (frame(3, &[1, 0]), "skips frames"),
    ] {
        let mut stream = client(row)?.connect(listener.local_addr()).await?;
        stream.write_all(&hello(1, true)).await?;
        let session = listener.accept().await?;
        let lease = session.lease(pool.allocate(1).await?);
        stream.write_all(&bytes).await?;
        assert_fails(lease.await, InvalidData, &[&words]);
        assert_fails(session.recv().await, InvalidData, &[&words]);
    }
    Ok(())
}

/// A session whose peer only says hello, and a lease on one page of 32 KiB that this peer could have given.
async fn mute_peer(
    row: Row,
    listener: &SessionListener,
) -> anyhow::Result<(Session, FabricStream, RemoteLease)> {
    let mut stream = client(row)?.connect(listener.local_addr()).await?;
    stream.write_all(&hello(1, true)).await?;
    stream.read_exact(&mut [0; 27]).await?;
    let words = [stream.link().id() << 1 | 1, 0, 32 << 10, 1 << 32, 1 << 32].map(u64::to_le_bytes);
    let lease = RemoteLease::from_bytes(&[&[1, 2], words.as_flattened()].concat())?;
    Ok((listener.accept().await?, stream, lease))
}

/// On a card, the two sessions share one key.
async fn a_peer_that_never_answers_keeps_no_other_sessions_pages(row: Row) -> Outcome {
    let (listener, pool, mut all) = (
        listener(row).await?,
        Pool::new(32 * KIB, 2).await?,
        Vec::new(),
    );
    for _ in 0..2 {
        let (session, mut stream, lease) = mute_peer(row, &listener).await?;
        let write = session.write(&pool.allocate(1).await?, lease);
        stream.read_u8().await?;
        all.push((session, stream, write));
    }
    all[0].0.close();
    pool.allocate(1).await?;
    Ok(())
}

async fn a_read_that_is_repeated_is_refused(row: Row) -> Outcome {
    let (session, mut stream, to) = mute_peer(row, &listener(row).await?).await?;
    let lease = session.lease_for_reading(&Pool::new(32 * KIB, 1).await?.allocate(1).await?);
    for number in 0..2_u64 {
        let body = [
            &[3][..],
            &number.to_le_bytes(),
            &[2],
            &lease.remote()?.to_bytes(),
            &to.to_bytes(),
        ]
        .concat();
        stream.write_u32_le(body.len() as u32).await?;
        stream.write_all(&body).await?;
    }
    let mut seen = Vec::new();
    while !seen.windows(10).any(|words| words == b"used twice") {
        assert_ne!(stream.read_buf(&mut seen).await?, 0);
    }
    Ok(())
}

async fn bad_settings_are_refused(row: Row) -> Outcome {
    let listener = listener(row).await?;
    assert_fails(
        Session::builder().connect().await,
        InvalidInput,
        &[&"1 to 64 rails"],
    );
    let builder = Session::builder().rail_with(listener.local_addr(), client(row)?);
    assert_fails(
        builder.rail("no port").connect().await,
        InvalidInput,
        &[&"HOST:PORT"],
    );
    assert_fails(SessionListener::new([]), InvalidInput, &[&"no listener"]);
    Ok(())
}
