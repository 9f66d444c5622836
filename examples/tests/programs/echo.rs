//! `echo` in its three forms.

use std::net::SocketAddr;
use std::path::Path;

use fabric_async::{Connection, Listener, ReceiveBuffers};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::process::{Process, command, example, free_port, in_time, run, serve};

const MIB: usize = 1 << 20;

async fn server() -> (Process, SocketAddr) {
    serve("echo", "serve 127.0.0.1:0 --provider tcp").await
}

fn send(address: SocketAddr, text: &str) -> Process {
    Process::start(example("echo", &format!("send {address}")).arg(text))
}

async fn connect(address: SocketAddr) -> Connection {
    let builder = Connection::builder().receive_buffers(ReceiveBuffers::pooled(MIB, 2));
    // One case sends more than the server takes.
    let builder = builder.max_send_size(2 * MIB);
    in_time(builder.connect(address)).await.unwrap()
}

async fn assert_echoes(connection: &Connection, size: usize) {
    let message: Vec<u8> = (1..=251).cycle().take(size).collect();
    in_time(connection.send_slice(&message)).await.unwrap();
    let reply = in_time(connection.recv()).await.unwrap().unwrap();
    assert!(*reply == *message, "the echo of {size} bytes differs");
}

#[tokio::test]
async fn without_arguments_it_tells_what_happened() {
    let output = run("echo", "").succeeds().await;
    assert!(output.starts_with("listening on 127.0.0.1:"), "{output}");
    assert!(output.contains("echoes of 0 bytes"), "{output}");
    assert!(output.contains("echoes of 1048576 bytes"), "{output}");
    assert!(output.ends_with("every reply matched\n"), "{output}");
}

#[tokio::test]
async fn send_prints_the_reply() {
    let (_server, address) = server().await;
    for text in ["héllo, world", "", "-1", &"long".repeat(25_000)] {
        assert_eq!(send(address, text).succeeds().await, format!("{text}\n"));
    }
    let by_name = format!("send LocalHost:{} hi --provider TCP", address.port());
    assert_eq!(run("echo", &by_name).succeeds().await, "hi\n");
}

#[tokio::test]
async fn it_logs_only_when_asked() {
    let (_server, address) = server().await;
    assert_eq!(send(address, "hi").finish().await.stderr, b"");

    let mut verbose = example("echo", &format!("send {address} hi"));
    let output = Process::start(verbose.env("RUST_LOG", "debug"))
        .finish()
        .await;
    assert!(String::from_utf8_lossy(&output.stderr).contains("connected"));
    assert_eq!(output.stdout, b"hi\n");
}

#[tokio::test]
async fn no_client_stops_the_server() {
    let (_server, address) = server().await;
    let bystander = connect(address).await;

    let mut stranger = in_time(TcpStream::connect(address)).await.unwrap();
    in_time(stranger.write_all(&[0xff; 64])).await.unwrap();

    let greedy = connect(address).await;
    let _sending = greedy.send(vec![0; MIB + 1]).start();
    let reply = in_time(greedy.recv()).await;
    assert!(!matches!(reply, Ok(Some(_))), "{reply:?}");

    // It never reads, so the server's replies to it back up.
    let deaf = connect(address).await;
    let _flood: Vec<_> = (0..32).map(|_| deaf.send(vec![0; MIB]).start()).collect();

    for size in [0, 1, MIB] {
        assert_echoes(&bystander, size).await;
        assert_echoes(&connect(address).await, size).await;
    }
}

#[tokio::test]
async fn a_c_client_is_served_and_may_die() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/echo_client.c");
    let client = Path::new(env!("CARGO_TARGET_TMPDIR")).join("echo_client");
    let mut cc = command("cc", "-Wall -o");
    cc.arg(&client).args([source, "-lfabric"]);
    let compiled = Process::start_from("gcc", &mut cc).finish().await;
    let needs = "the C client needs the Debian package libfabric-dev";
    assert!(compiled.status.success(), "{needs}: {compiled:?}");

    let (_server, address) = server().await;
    // Each run ends by exiting in the middle of an exchange, so the second proves survival.
    for _ in 0..2 {
        let args = format!("127.0.0.1 {} 0 1 4096 {MIB}", address.port());
        let output = Process::start(&mut command(&client, &args))
            .succeeds()
            .await;
        assert_eq!(output, "0 ok\n1 ok\n4096 ok\n1048576 ok\n");
    }
}

#[tokio::test]
async fn bad_input_gets_one_line() {
    let (_server, taken) = server().await;
    for (args, reason) in [
        ("serve nonsense", "HOST:PORT"),
        ("send 127.0.0.1:99999 hi", "HOST:PORT"),
        (&format!("serve {taken}"), "in use"),
        (&format!("send 127.0.0.1:{} hi", free_port()), "refused"),
        ("--provider nonesuch", "available: "),
        (&format!("send {taken} hi --provider nonesuch"), "nonesuch"),
    ] {
        run("echo", args).fails_with(reason).await;
    }
    let mut bare = example("echo", "");
    bare.env("FABRIC_ASYNC_LIBFABRIC", "/nonexistent/libfabric.so.1");
    Process::start(&mut bare).fails_with("libfabric").await;
}

#[tokio::test]
async fn a_server_that_hangs_up_is_an_error() {
    let listener = in_time(Listener::bind("127.0.0.1:0")).await.unwrap();
    let client = send(listener.local_addr(), "hi");
    let (connection, _) = in_time(listener.accept()).await.unwrap();
    in_time(connection.recv()).await.unwrap();
    in_time(connection.shutdown()).await.unwrap();
    client.fails_with("without a reply").await;
}
