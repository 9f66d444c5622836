//! The same futures on every executor, and beside Tokio's own.

use std::thread;
use std::time::Duration;

use fabric_async::{Connection, Domain, Listener};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

use super::support::*;
use crate::harness::{Outcome, Row, cases, connected, tcp};

cases! {
    connected => [
        a_service_runs_in_a_multi_thread_task,
        a_service_runs_on_a_current_thread_runtime,
        a_service_runs_on_a_domains_thread,
        a_service_runs_under_the_futures_executor,
        select_against_a_short_timer_loses_nothing,
        buffered_sends_keep_their_order,
        tasks_share_a_connection,
    ],
    tcp => [
        select_and_timeout_work_beside_tokio_tcp,
        tokio_works_on_the_domains_thread_wherever_it_was_built,
        a_pending_future_may_move_to_another_executor,
        a_connection_outlives_the_runtime_that_made_it,
        a_sender_that_never_waits_still_yields,
    ],
}

/// From binding to the end of the stream, with nothing of Tokio's.
async fn serve_and_call(row: Row) -> Outcome {
    let listener = Listener::builder()
        .provider(row.provider)
        .bind(row.any_port())
        .await?;
    let serving = async {
        let (connection, _) = listener.accept().await?;
        while let Some(message) = connection.recv().await? {
            connection.send(message).await?;
        }
        Ok(())
    };
    let calling = async {
        let client = Connection::builder().domain(&row.domain()?);
        let (connection, count) = (
            client.connect(listener.local_addr()).await?,
            row.repeats(2000),
        );
        futures::try_join!(
            send_numbered(&connection, count),
            expect_numbered(&connection, count)
        )?;
        anyhow::Ok(connection.shutdown().await?)
    };
    futures::try_join!(serving, calling).map(drop)
}

/// Runs `work` on a thread that knows of no runtime.
fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().expect("it does not panic"))
}

fn on_current_thread<T: Send>(
    work: impl Future<Output = anyhow::Result<T>> + Send,
) -> anyhow::Result<T> {
    apart(|| Builder::new_current_thread().build()?.block_on(work))
}

async fn a_service_runs_in_a_multi_thread_task(row: Row) -> Outcome {
    tokio::spawn(serve_and_call(row)).await?
}

async fn a_service_runs_on_a_current_thread_runtime(row: Row) -> Outcome {
    on_current_thread(serve_and_call(row))
}

async fn a_service_runs_on_a_domains_thread(row: Row) -> Outcome {
    // The service finds the same shared domain, so one of its ends is at home and the other is not.
    let shared = Listener::builder()
        .provider(row.provider)
        .bind(row.any_port())
        .await?;
    shared.domain().spawn(serve_and_call(row)).await?
}

async fn a_service_runs_under_the_futures_executor(row: Row) -> Outcome {
    apart(|| futures::executor::block_on(serve_and_call(row)))
}

async fn select_against_a_short_timer_loses_nothing(row: Row) -> Outcome {
    let ((a, b), count) = (pair(row).await?, row.repeats(100_000));
    let (tick, mut ticks) = tokio::sync::watch::channel(());
    let writing = tokio::spawn(async move {
        for number in 0..count {
            // Now and then the timer is made to win.
            if number % count.div_ceil(50) == 0 {
                ticks.mark_unchanged();
                ticks.changed().await?;
            }
            a.send(numbered(number)).await?;
        }
        anyhow::Ok(())
    });
    let reading = tokio::spawn(async move {
        let (mut seen, mut timer) = (0, tokio::time::interval(Duration::from_micros(500)));
        loop {
            tokio::select! {
                message = b.recv() => match message? {
                    Some(message) => assert_eq!(*message, numbered(seen)),
                    None => return anyhow::Ok(seen),
                },
                _ = timer.tick() => {
                    tick.send_replace(());
                    continue;
                }
            }
            seen += 1;
        }
    });
    assert_eq!(reading.await??, count);
    writing.await?
}

async fn buffered_sends_keep_their_order(row: Row) -> Outcome {
    let ((a, b), count) = (pair(row).await?, row.repeats(10_000));
    let write = |to: Connection| async move {
        let send = |number| {
            let (to, message) = (to.clone(), numbered(number));
            async move {
                match number % 3 {
                    0 => to.send_slice(&message).await,
                    _ => Ok(to.send(message).await.map(drop)?),
                }
            }
        };
        stream::iter(0..count)
            .map(send)
            .buffered(64)
            .try_collect::<()>()
            .await
    };
    let in_tokio = tokio::spawn(write(a.clone()));
    expect_numbered(&b, count).await?;
    in_tokio.await??;
    let at_home = a.domain().spawn(write(a.clone()));
    expect_numbered(&b, count).await?;
    Ok(at_home.await??)
}

async fn tasks_share_a_connection(row: Row) -> Outcome {
    let ((a, b), count) = (pair(row).await?, row.repeats(2000));
    let write = |to: Connection| async move { send_numbered(&to, count).await };
    let read = || b.messages().map_ok(Vec::from).try_collect::<Vec<_>>();
    let readers = (
        tokio::spawn(read()),
        tokio::spawn(read()),
        b.domain().spawn(read()),
    );
    let writers = (
        tokio::spawn(write(a.clone())),
        a.domain().spawn(write(a.clone())),
    );
    write(a).await?;
    writers.0.await??;
    writers.1.await??;

    let mut received = [readers.0.await??, readers.1.await??, readers.2.await??].concat();
    let mut sent: Vec<_> = (0..3 * count).map(|at| numbered(at % count)).collect();
    received.sort();
    sent.sort();
    assert!(
        received == sent,
        "each message must reach exactly one reader"
    );
    Ok(())
}

async fn tcp_pair(row: Row) -> anyhow::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind(row.any_port()).await?;
    let client = TcpStream::connect(listener.local_addr()?).await?;
    client.set_nodelay(true)?;
    Ok((client, listener.accept().await?.0))
}

async fn select_and_timeout_work_beside_tokio_tcp(row: Row) -> Outcome {
    let ((a, b), (mut near, mut far)) = (pair(row).await?, tcp_pair(row).await?);
    assert!(timeout(BRIEF, b.recv()).await.is_err());
    for turn in 0..200_u8 {
        let is_by_fabric = turn % 3 == 0;
        let sending = async {
            match is_by_fabric {
                true => Ok(a.send_slice(&[turn]).await?),
                false => near.write_u8(turn).await,
            }
        };
        let receiving = async {
            tokio::select! {
                message = b.recv() => Ok((true, message?.map(|message| message[0]))),
                byte = far.read_u8() => Ok((false, Some(byte?))),
            }
        };
        assert_eq!(
            tokio::try_join!(receiving, sending)?.0,
            (is_by_fabric, Some(turn))
        );
    }
    Ok(())
}

async fn tokio_works_on_the_domains_thread_wherever_it_was_built(row: Row) -> Outcome {
    let domains: [Domain; 3] = [
        row.domain()?,
        apart(|| row.domain())?,
        on_current_thread(async { Ok(row.domain()?) })?,
    ];
    for domain in domains {
        let task = domain.spawn(async move {
            let (mut near, mut far) = tcp_pair(row).await?;
            let writing = tokio::spawn(async move {
                sleep(BRIEF / 10).await;
                near.write_u8(7).await
            });
            sleep(BRIEF / 50).await;
            let byte = far.read_u8().await?;
            writing.await??;
            anyhow::Ok(byte)
        });
        assert_eq!(task.await??, 7);
    }
    Ok(())
}

async fn a_pending_future_may_move_to_another_executor(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let domain = b.domain().clone();
    let mut reading = Box::pin(async move { expect_numbered(&b, 1).await });
    assert!(timeout(BRIEF / 10, &mut reading).await.is_err());
    let moved = domain.spawn(reading);
    // Tasks run in order, so by now it has been polled at its new home.
    domain.spawn(async {}).await?;
    send_numbered(&a, 1).await?;
    moved.await?
}

async fn a_connection_outlives_the_runtime_that_made_it(row: Row) -> Outcome {
    let (a, b) = apart(|| Builder::new_multi_thread().build()?.block_on(pair(row)))?;
    exchange(&a, &b).await?;
    a.domain()
        .clone()
        .spawn(async move { exchange(&a, &b).await })
        .await?
}

async fn a_sender_that_never_waits_still_yields(row: Row) -> Outcome {
    let (a, _b) = pair(row).await?;
    a.shutdown().await?;
    // Each send is over at once, so only the budget lets the other branch run.
    let race = async || {
        let endless = async { while a.send("x").await.is_err() {} };
        let other = std::future::ready(());
        let winner = futures::future::select(Box::pin(endless), other).await;
        assert!(matches!(winner, futures::future::Either::Right(_)));
    };
    race().await;
    apart(|| futures::executor::block_on(race()));
    Ok(())
}
