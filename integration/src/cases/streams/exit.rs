//! What a write or a send reported as done arrives, however the process ends.

use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fabric_async::net::Channel;
use fabric_async::spawn_local;
use futures::executor::block_on;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::apart::address_of;
use super::support::*;
use crate::harness::{Child, Outcome, Row, cases, reliable, roles};

cases! {
    reliable => [an_exit_delivers_without_waiting_for_the_peers_program],
    each_carrier => [
        every_way_to_exit_delivers,
        an_exit_waits_for_a_peer_that_stands_still,
        an_exit_with_nothing_to_deliver_does_not_wait_for_a_frozen_peer,
        an_exit_handler_may_join_threads_that_use_streams,
    ],
    fabric => [an_exit_waits_until_a_large_message_is_received],
    |row| each_carrier(row) && fabric(row) => [an_exit_does_not_wait_for_a_dead_peer],
}

roles![
    write_and_exit,
    send_large_and_exit,
    echo_once_and_exit,
    echo_until_end_of_file,
    read_when_told,
    join_threads_at_exit
];

/// As much as can be written before anything is read, less a channel's own bytes.
const WRITTEN: usize = MIB - KIB;
/// Longer than a domain waits for its own transfers, and than an exit waits with nothing to deliver.
const PAUSE: Duration = Duration::from_millis(1600);
/// Beyond any case's deadline, so that no time limit can be what ends an exit.
const NEVER: Duration = Duration::from_secs(3600);

/// Writes to a stream, to one that it shuts down and to a channel, and then ends as it is told.
async fn write_and_exit(row: Row) -> Outcome {
    let (client, address) = (client(row)?.linger(NEVER), Child::hear().await?);
    let mut stream = client.connect(&address).await?;
    let mut shut = client.connect(&address).await?;
    let mut channel = Channel::new(client.connect(&address).await?);
    shut.write_all(&pattern(2, WRITTEN)).await?;
    shut.shutdown().await?;
    println!("connected");
    let way = Child::hear().await?;
    stream.write_all(&pattern(1, WRITTEN)).await?;
    channel.send(pattern(3, WRITTEN)).await?;
    channel.send("last").await?;
    println!("written");
    let exit = async { std::process::exit(0) };
    match &*way {
        "return" => Ok(()),
        "panic" => std::panic::resume_unwind(Box::new("on purpose")),
        "exit" => exit.await,
        "exit on a worker" => tokio::spawn(exit).await?,
        "exit on the domain's thread" => {
            let domain = stream.link().peer()?.domain().clone();
            // When the first task exits, the second is queued, and this one awaits it.
            let both = async move { (spawn_local(exit), spawn_local(async {}).await).0.await? };
            domain.spawn(both).await?
        }
        _ => bail!("no way to {way}"),
    }
}

async fn expect_all_that_was_written(listener: &fabric_async::net::FabricListener) -> Outcome {
    for seed in [1, 2] {
        let (mut stream, _) = listener.accept().await?;
        assert_same(&read_to_end(&mut stream).await?, &pattern(seed, WRITTEN));
    }
    let mut channel = Channel::new(listener.accept().await?.0);
    expect_message(&mut channel, &pattern(3, WRITTEN)).await?;
    expect_message(&mut channel, b"last").await?;
    ensure!(channel.recv().await?.is_none());
    Ok(())
}

/// Nothing is accepted until the writer's process is gone.
async fn exit_first(row: Row, way: &str) -> Outcome {
    let mut child = Child::start(row, "write_and_exit")?;
    let listener = server(row)?.bind(row.any_port()).await?;
    child.write_line(listener.local_addr()?).await?;
    child.write_line(way).await?;
    let ended = child.finish().await;
    ensure!(ended.is_ok() == (way != "panic"), "{ended:?}");
    expect_all_that_was_written(&listener).await
}

async fn an_exit_delivers_without_waiting_for_the_peers_program(row: Row) -> Outcome {
    exit_first(row, "exit").await
}

async fn every_way_to_exit_delivers(row: Row) -> Outcome {
    let on_domain = fabric(&row).then_some("exit on the domain's thread");
    for way in ["return", "panic", "exit on a worker"]
        .into_iter()
        .chain(on_domain)
    {
        exit_first(row, way).await.context(way)?;
    }
    Ok(())
}

async fn read_when_told(row: Row) -> Outcome {
    let listener = server(row)?.bind(row.any_port()).await?;
    println!("{}", listener.local_addr()?);
    Child::hear().await?;
    expect_all_that_was_written(&listener).await
}

async fn an_exit_waits_for_a_peer_that_stands_still(row: Row) -> Outcome {
    let mut reader = Child::start(row, "read_when_told")?;
    let mut writer = Child::start(row, "write_and_exit")?;
    writer.write_line(address_of(&mut reader).await?).await?;
    writer.read_line().await?;
    reader.freeze_at_rest()?;
    writer.write_line("exit").await?;
    sleep(PAUSE).await;
    reader.thaw()?;
    writer.finish().await?;
    reader.write_line("read").await?;
    reader.finish().await
}

async fn send_large_and_exit(row: Row) -> Outcome {
    let client = client(row)?.linger(NEVER).keep_alive(NEVER);
    let mut channel = Channel::new(client.connect(Child::hear().await?).await?);
    channel.send(pattern(1, TOO_LARGE_TO_PREFETCH)).await?;
    println!("sent");
    std::process::exit(0)
}

async fn an_exit_waits_until_a_large_message_is_received(row: Row) -> Outcome {
    let mut child = Child::start(row, "send_large_and_exit")?;
    let listener = server(row)?.bind(row.any_port()).await?;
    child.write_line(listener.local_addr()?).await?;
    child.read_line().await?;
    sleep(PAUSE).await;
    let mut channel = Channel::new(listener.accept().await?.0);
    expect_message(&mut channel, &pattern(1, TOO_LARGE_TO_PREFETCH)).await?;
    ensure!(channel.recv().await?.is_none());
    child.finish().await
}

async fn an_exit_does_not_wait_for_a_dead_peer(row: Row) -> Outcome {
    let mut reader = Child::start(row, "read_when_told")?;
    let mut writer = Child::start(row, "send_large_and_exit")?;
    writer.write_line(address_of(&mut reader).await?).await?;
    writer.read_line().await?;
    reader.freeze_at_rest()?;
    reader.kill().await?;
    timeout(Duration::from_secs(10), writer.finish()).await?
}

async fn echo_once_and_exit(row: Row) -> Outcome {
    let client = client(row)?.linger(NEVER).keep_alive(NEVER);
    let mut stream = client.connect(Child::hear().await?).await?;
    expect_echo(&mut stream, 10).await?;
    println!("echoed");
    Child::hear().await?;
    std::process::exit(0)
}

async fn echo_until_end_of_file(row: Row) -> Outcome {
    let listener = server(row)?.bind(row.any_port()).await?;
    println!("{}", listener.local_addr()?);
    Ok(echo(listener.accept().await?.0).await?)
}

async fn an_exit_with_nothing_to_deliver_does_not_wait_for_a_frozen_peer(row: Row) -> Outcome {
    let mut server = Child::start(row, "echo_until_end_of_file")?;
    let mut client = Child::start(row, "echo_once_and_exit")?;
    client.write_line(address_of(&mut server).await?).await?;
    client.read_line().await?;
    server.freeze_at_rest()?;
    client.write_line("exit").await?;
    timeout(Duration::from_secs(10), client.finish()).await??;
    server.thaw()?;
    server.finish().await
}

#[allow(unsafe_code, reason = "only libc registers an exit handler")]
async fn join_threads_at_exit(row: Row) -> Outcome {
    static THREADS: Mutex<Vec<JoinHandle<bool>>> = Mutex::new(Vec::new());
    extern "C" fn join() {
        let threads = std::mem::take(&mut *THREADS.lock().unwrap());
        let have_failed = threads.into_iter().all(|thread| thread.join().unwrap());
        println!("failed: {have_failed}");
    }
    // It is registered before the first stream, so it runs after the library's handler.
    // SAFETY: the handler is a plain function, and a panic in it aborts.
    unsafe { libc::atexit(join) };

    let client = client(row)?.linger(NEVER).keep_alive(NEVER);
    let mut stream = client.connect(Child::hear().await?).await?;
    expect_echo(&mut stream, 10).await?;
    let listener = server(row)?.bind(row.any_port()).await?;
    THREADS.lock().unwrap().extend([
        thread::spawn(move || block_on(stream.read_u8()).is_err()),
        thread::spawn(move || block_on(listener.accept()).is_err()),
    ]);
    println!("echoed");
    Child::hear().await?;
    std::process::exit(0)
}

async fn an_exit_handler_may_join_threads_that_use_streams(row: Row) -> Outcome {
    // A frozen peer sends nothing that would wake the reader.
    let mut server = Child::start(row, "echo_until_end_of_file")?;
    let mut client = Child::start(row, "join_threads_at_exit")?;
    client.write_line(address_of(&mut server).await?).await?;
    client.read_line().await?;
    server.freeze_at_rest()?;
    client.write_line("exit").await?;
    let joined = timeout(Duration::from_secs(20), client.read_line()).await??;
    assert_eq!(joined, "failed: true");
    client.finish().await?;
    server.thaw()?;
    server.finish().await
}
