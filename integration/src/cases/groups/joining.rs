//! Ranks that do not come, that disagree, or that meet an unknown client.

use std::net::SocketAddr;
use std::task::Poll;
use std::time::Duration;

use fabric_async::job::Group;
use fabric_async::{Domain, ErrorKind, Result};
use futures::FutureExt;
use futures::future::{join_all, poll_fn, try_join_all};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Barrier, Mutex, mpsc};

use super::{NEVER, assert_fails, exercise, rendezvous_point, shm, short_limit};
use crate::harness::{self, BRIEF_LIMIT, Child, Outcome, Row, cases, roles};

cases! {
    shm => [
        absent_ranks_are_named,
        a_stall_does_not_use_up_the_wait_for_an_answer,
        ranks_that_disagree_about_their_numbers_are_told,
        unknown_clients_at_the_rendezvous_are_ignored,
        an_unknown_client_in_place_of_rank_0_is_an_error,
        a_rank_that_gives_up_while_joining_is_named,
        a_join_that_is_dropped_leaves_no_rank_waiting_and_nothing_open,
        a_join_that_is_dropped_in_its_last_stage_is_not_taken_for_leaving,
        a_dropped_rank_0_can_listen_again_at_once,
        a_rank_that_cannot_open_its_endpoint_fails_all,
        a_rank_that_is_slow_to_join_has_the_limit_for_joining,
        bad_settings_and_bad_all_gathers_are_refused,
    ],
}

roles![drop_joins_at_every_stage];

async fn join(rank: usize, size: usize, address: SocketAddr, limit: Duration) -> Result<Group> {
    Group::builder()
        .timeout(limit)
        .join_at(rank, size, address)
        .await
}

/// Connects as soon as rank 0 listens.
pub(super) async fn connect(address: SocketAddr) -> TcpStream {
    loop {
        match TcpStream::connect(address).await {
            Ok(stream) => return stream,
            Err(_) => tokio::task::yield_now().await,
        }
    }
}

async fn absent_ranks_are_named(row: Row) -> Outcome {
    let (address, limit) = (rendezvous_point(), short_limit(row));
    let present = join_all([0, 2].map(|rank| join(rank, 4, address, limit)));
    let (present, lone) = tokio::join!(present, join(1, 2, rendezvous_point(), limit));
    for outcome in present {
        assert_fails(outcome, ErrorKind::TimedOut, "ranks 1, 3 did not come");
    }
    assert_fails(lone, ErrorKind::TimedOut, "rank 0 did not come");
    Ok(())
}

async fn a_stall_does_not_use_up_the_wait_for_an_answer(row: Row) -> Outcome {
    let (address, limit) = (rendezvous_point(), short_limit(row));
    let mute_rank_0 = TcpListener::bind(address).await?;
    let mut guest = Box::pin(join(1, 2, address, limit));
    let question = async {
        let (mut stream, _) = mute_rank_0.accept().await?;
        stream.read_u8().await.map(|_| stream)
    };
    let _stream = tokio::select! {
        stream = question => stream?,
        outcome = &mut guest => anyhow::bail!("it did not wait: {outcome:?}"),
    };
    // The stall: nothing polls the guest for longer than both of its waits.
    tokio::time::sleep(limit * 9 / 4).await;
    assert!(futures::poll!(&mut guest).is_pending());
    assert_fails(guest.await, ErrorKind::TimedOut, "its answer");
    Ok(())
}

async fn ranks_that_disagree_about_their_numbers_are_told(_: Row) -> Outcome {
    for (places, words) in [
        (
            &[(0, 3), (1, 3), (1, 3)][..],
            "two processes take themselves for rank 1",
        ),
        (
            &[(0, 2), (1, 3)],
            "rank 1 expects 3 ranks, and rank 0 expects 2",
        ),
    ] {
        let address = rendezvous_point();
        let joins = places
            .iter()
            .map(|&(rank, size)| join(rank, size, address, NEVER));
        for outcome in join_all(joins).await {
            assert_fails(outcome, ErrorKind::InvalidInput, words);
        }
    }
    Ok(())
}

async fn unknown_clients_at_the_rendezvous_are_ignored(_: Row) -> Outcome {
    let address = rendezvous_point();
    let first = tokio::spawn(join(0, 2, address, NEVER));
    let _silent = connect(address).await;
    let another_job = [
        &b"FARV\x02\x24\0\0\0"[..],
        &[7; 24],
        b"\x01\0\0\0\x02\0\0\0\0\0\0\0",
    ]
    .concat();
    for junk in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"FARV\x02\xff\xff\xff\xff",
        b"FARV\x01\0\0\0\0",
        b"FA",
        &another_job,
    ] {
        let mut unknown = connect(address).await;
        unknown.write_all(junk).await?;
        unknown.shutdown().await?;
        // It ends with a reset if the junk was not read.
        let _ = unknown.read_to_end(&mut Vec::new()).await;
    }
    let second = join(1, 2, address, NEVER).await?;
    let first = first.await??;
    tokio::try_join!(exercise(&first, 1), exercise(&second, 1))?;
    Ok(())
}

async fn an_unknown_client_in_place_of_rank_0_is_an_error(_: Row) -> Outcome {
    let address = rendezvous_point();
    let unknown = TcpListener::bind(address).await?;
    assert_fails(
        join(0, 2, address, NEVER).await,
        ErrorKind::AddrInUse,
        "FABRIC_ASYNC_RENDEZVOUS",
    );
    // Rank 0 asked who has the port.
    unknown.accept().await?;
    for (answer, words) in [
        (&b"HTTP/1.1 400 Bad Request\r\n"[..], "another protocol"),
        (b"FARV\x01\0\0\0\0", "version 1 of the protocol"),
        (b"FARV\x02\xff\xff\xff\xff", "4294967295 bytes"),
        (b"FARV\x02\x02\0\0\0\0\0", "cut short"),
    ] {
        let joining = tokio::spawn(join(1, 2, address, NEVER));
        let (mut stream, _) = unknown.accept().await?;
        stream.write_all(answer).await?;
        assert_fails(joining.await?, ErrorKind::InvalidData, words);
    }
    Ok(())
}

/// It has reached the rendezvous, as a relay in between sees, when its future is dropped.
async fn a_rank_that_gives_up_while_joining_is_named(_: Row) -> Outcome {
    let (address, relay) = (
        rendezvous_point(),
        TcpListener::bind(rendezvous_point()).await?,
    );
    let first = tokio::spawn(join(0, 3, address, NEVER));
    let quitter = tokio::spawn(join(1, 3, relay.local_addr()?, NEVER));
    let (mut from_quitter, _) = relay.accept().await?;
    // Readiness alone would not show that it has introduced itself.
    from_quitter.peek(&mut [0]).await?;
    quitter.abort();
    tokio::io::copy(&mut from_quitter, &mut connect(address).await).await?;
    for outcome in [join(2, 3, address, NEVER).await, first.await?] {
        assert_fails(outcome, ErrorKind::ConnectionLost, "rank 1 has died");
    }
    Ok(())
}

async fn a_join_that_is_dropped_leaves_no_rank_waiting_and_nothing_open(row: Row) -> Outcome {
    Child::start(row, "drop_joins_at_every_stage")?
        .finish()
        .await
}

/// It has a process of its own, so that it can count descriptors.
async fn drop_joins_at_every_stage(row: Row) -> Outcome {
    let builder = Group::builder().domain(&row.domain()?).timeout(NEVER);
    let open_descriptors = || std::fs::read_dir("/proc/self/fd").map(Iterator::count);
    // This starts the library's own runtime.
    builder.join_at(0, 1, rendezvous_point()).await?;
    let before = open_descriptors()?;

    let drop_after = async |quitter: usize, mut polls: usize| {
        let (address, relay) = (
            rendezvous_point(),
            TcpListener::bind(rendezvous_point()).await?,
        );
        let (builder, places) = (builder.clone(), [address, relay.local_addr()?]);
        let join = move |rank: usize| {
            let builder = builder.clone();
            async move { builder.join_at(rank, 2, places[rank]).await }
        };
        let (other, mut joining) = (tokio::spawn(join(1 - quitter)), join(quitter).boxed());
        let contact = async {
            let (guest, _) = relay.accept().await?;
            guest.peek(&mut [0]).await?;
            anyhow::Ok((guest, connect(address).await))
        };
        let (mut guest, mut host) = tokio::select! {
            ends = contact => ends?,
            outcome = &mut joining => anyhow::bail!("it did not wait: {outcome:?}"),
        };
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut guest, &mut host).await });
        let cut_short = poll_fn(|cx| match polls.checked_sub(1) {
            Some(fewer) => {
                polls = fewer;
                joining.poll_unpin(cx).map(Some)
            }
            None => Poll::Ready(None),
        });
        let joined = cut_short.await.transpose()?;
        drop(joining);
        let error = match other.await? {
            other if joined.is_some() => return Ok(other.map(|_| true)?),
            Ok(group) => group.failed().await,
            Err(error) => error,
        };
        assert_eq!(error.kind(), ErrorKind::ConnectionLost, "{error}");
        anyhow::Ok(false)
    };
    for quitter in 0..2 {
        let cuts = (0..10).chain([usize::MAX]);
        let has_joined = try_join_all(cuts.map(|polls| drop_after(quitter, polls))).await?;
        assert!(!has_joined[0] && has_joined[10]);
    }
    // Closing goes on in the background, and nothing announces its end.
    while open_descriptors()? > before {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

/// Rank 2 stalls after the last all-gather, which holds the others in the last stage. Nothing shows when
/// they have linked their watches, so each attempt gives them longer.
async fn a_join_that_is_dropped_in_its_last_stage_is_not_taken_for_leaving(row: Row) -> Outcome {
    let builder = Group::builder().domain(&row.domain()?).timeout(NEVER);
    for pause in (0..10).map(|doublings| Duration::from_millis(50 << doublings)) {
        let (cards, barrier) = (&Mutex::new(vec![Vec::new(); 3]), &Barrier::new(3));
        let join = |rank: usize| {
            let mut round = 0;
            builder.join_with(rank, 3, move |own| {
                round += 1;
                async move {
                    cards.lock().await[rank] = own;
                    barrier.wait().await;
                    let all = cards.lock().await.clone();
                    barrier.wait().await;
                    if (rank, round) == (2, 2) {
                        std::future::pending::<()>().await;
                    }
                    anyhow::Ok(all)
                }
            })
        };
        let quitter = async {
            assert!(tokio::time::timeout(pause, join(0)).await.is_err());
            tokio::time::sleep(pause).await;
        };
        tokio::select! {
            outcome = join(1) => {
                let words = "rank 0 aborted: it gave up joining";
                assert_fails(outcome, ErrorKind::ConnectionLost, words);
                return Ok(());
            }
            outcome = join(2) => anyhow::bail!("it did not stall: {outcome:?}"),
            () = quitter => {}
        }
    }
    anyhow::bail!("rank 1 was never told")
}

async fn a_dropped_rank_0_can_listen_again_at_once(_: Row) -> Outcome {
    let address = rendezvous_point();
    for _ in 0..20 {
        assert!(join(0, 2, address, NEVER).now_or_never().is_none());
        drop(std::net::TcpListener::bind(address)?);
    }
    Ok(())
}

async fn a_rank_that_cannot_open_its_endpoint_fails_all(row: Row) -> Outcome {
    let connected = Domain::builder()
        .provider("tcp")
        .address(row.ip())
        .build()?;
    for (odd, words) in [
        (Group::builder().provider("nonesuch"), "no provider matches"),
        (
            Group::builder().interfaces(["nonesuch"]),
            "no provider matches",
        ),
        (
            Group::builder().domain(&connected),
            "needs reliable endpoints",
        ),
        (
            Group::builder().provider("tcp"),
            "name one provider on every rank",
        ),
    ] {
        let address = rendezvous_point();
        let (usual, odd) = tokio::join!(join(0, 2, address, NEVER), odd.join_at(1, 2, address));
        let (usual, odd) = (usual.unwrap_err().to_string(), odd.unwrap_err().to_string());
        assert!(usual.contains("rank 1") && usual.contains(words), "{usual}");
        assert!(odd.contains(words), "{odd}");
    }
    Ok(())
}

/// Rank 1 gets the result of each all-gather well after rank 0 has.
async fn a_rank_that_is_slow_to_join_has_the_limit_for_joining(row: Row) -> Outcome {
    let [(to_first, at_first), (to_second, at_second)] = [(); 2].map(|()| mpsc::channel(2));
    let join = async |rank: usize, to: mpsc::Sender<Vec<u8>>, from: mpsc::Receiver<Vec<u8>>| {
        let from = Mutex::new(from);
        let all_gather = async |own: Vec<u8>| {
            to.send(own.clone()).await?;
            let mut both = Vec::from_iter(from.lock().await.recv().await);
            both.insert(rank.min(both.len()), own);
            tokio::time::sleep(BRIEF_LIMIT * 5 / 4 * rank as u32).await;
            anyhow::Ok(both)
        };
        anyhow::Ok(
            row.rank(BRIEF_LIMIT)?
                .join_with(rank, 2, all_gather)
                .await?,
        )
    };
    let ranks = tokio::try_join!(join(0, to_second, at_first), join(1, to_first, at_second))?;
    tokio::try_join!(exercise(&ranks.0, 1), exercise(&ranks.1, 1))?;
    Ok(())
}

async fn bad_settings_and_bad_all_gathers_are_refused(_: Row) -> Outcome {
    use ErrorKind::{InvalidData, InvalidInput, Other, TimedOut};
    let address = rendezvous_point();
    assert_fails(join(2, 2, address, NEVER).await, InvalidInput, "no rank 2");
    assert_fails(join(0, 0, address, NEVER).await, InvalidInput, "not 0");
    assert_fails(
        join(0, usize::MAX, address, NEVER).await,
        InvalidInput,
        "from 1 to",
    );
    assert_fails(
        join(0, 1, address, Duration::ZERO).await,
        InvalidInput,
        "millisecond",
    );
    assert_fails(
        Group::builder().join_at(1, 2, "no port").await,
        InvalidInput,
        "HOST:PORT",
    );
    let unnamed = Group::builder().job_id(" ");
    assert_fails(
        unnamed.join_at(0, 2, address).await,
        InvalidInput,
        "job id is empty",
    );
    // A limit of any length works.
    let endless = vec![Group::builder().timeout(Duration::MAX); 2];
    assert_eq!(harness::join_all(endless).await?.len(), 2);

    type Gather = fn(Vec<u8>) -> std::result::Result<Vec<Vec<u8>>, &'static str>;
    let gathers: [(Gather, _, _); 4] = [
        (|_| Err("no network"), Other, "no network"),
        (|own| Ok(vec![own]), InvalidData, "1 entries for 2 ranks"),
        (
            |own| Ok(vec![own, b"junk".into()]),
            InvalidData,
            "rank 1: it speaks another protocol",
        ),
        (
            |own| Ok(vec![own; 2]),
            InvalidInput,
            "rank 1 of 2 takes itself for rank 0",
        ),
    ];
    let builder = Group::builder().join_timeout(Duration::from_millis(50));
    for (gather, kind, words) in gathers {
        assert_fails(
            builder
                .join_with(0, 2, |own| async move { gather(own) })
                .await,
            kind,
            words,
        );
    }
    let endless = |_| std::future::pending::<Result<_>>();
    assert_fails(
        builder.join_with(0, 2, endless).await,
        TimedOut,
        "all-gather",
    );
    Ok(())
}
