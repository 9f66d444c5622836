//! `gateway`, between curl and an HTTP server, and between bare sockets.

use std::io::ErrorKind;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use bytes::Bytes;
use futures::future::join_all;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::process::{Process, command, free_port, in_time, run, serve};
use crate::transports::{TRANSPORTS, flag, pattern};

/// Many times a stream's window.
const LARGE: usize = 24 << 20;

struct Gateways {
    entry: Process,
    exit: Process,
    address: SocketAddr,
}

impl Gateways {
    async fn to(server: SocketAddr, transport: &str) -> Self {
        let flag = flag(transport);
        let (exit, far) = serve("gateway", &format!("exit 127.0.0.1:0 {server} {flag}")).await;
        let (entry, address) = serve("gateway", &format!("entry 127.0.0.1:0 {far} {flag}")).await;
        Self {
            entry,
            exit,
            address,
        }
    }

    /// A client's socket, and the server's at the other end of both gateways.
    async fn connect(&self, server: &TcpListener) -> (TcpStream, TcpStream) {
        let client = in_time(TcpStream::connect(self.address)).await.unwrap();
        (client, in_time(server.accept()).await.unwrap().0)
    }
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn curl(args: &str, input: &[u8]) -> Vec<u8> {
    let mut curl = command("curl", &format!("--disable --noproxy * --fail -sS {args}"));
    let output = Process::start_from("curl", &mut curl)
        .fed(input)
        .await
        .finish()
        .await;
    assert!(output.status.success(), "{}", output.stderr.escape_ascii());
    output.stdout
}

async fn assert_reset(mut socket: TcpStream) {
    let end = in_time(socket.read(&mut [0])).await;
    assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

/// The reset can come before `connect` has returned.
async fn assert_turned_away(address: SocketAddr) {
    match in_time(TcpStream::connect(address)).await {
        Ok(socket) => assert_reset(socket).await,
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

#[tokio::test]
async fn without_arguments_it_tells_what_happened() {
    let mut gateway = run("gateway", "");
    gateway.logs("transport=local").await;
    let output = gateway.succeeds().await;
    assert!(
        output.contains("4194304 bytes went there and back"),
        "{output}"
    );
}

#[tokio::test]
async fn curl_reaches_an_http_server() {
    let routes = Router::new()
        .route("/small", get(async || "hello\n"))
        .route("/large", get(async || pattern(1, LARGE)))
        .route("/echo", post(async |body: Bytes| body))
        .layer(DefaultBodyLimit::max(LARGE));
    let (listener, server) = listen().await;
    tokio::spawn(axum::serve(listener, routes).into_future());

    let through = async |transport| {
        let mut gateways = Gateways::to(server, transport).await;
        let url = format!("http://{}", gateways.address);
        // curl counts the connections that it opens, so the second request kept the first one's.
        let twice = format!("--write-out %{{num_connects}} {url}/small {url}/small");
        assert_eq!(curl(&twice, b"").await, b"hello\n1hello\n0");

        let (download, upload) = (
            format!("{url}/large"),
            format!("--data-binary @- {url}/echo"),
        );
        let body = pattern(2, LARGE);
        let (downloaded, echoed) = tokio::join!(curl(&download, b""), curl(&upload, &body));
        assert!(downloaded == pattern(1, LARGE), "the download differs");
        assert!(echoed == body, "the upload differs");
        gateways.entry.logs(&format!("transport={transport}")).await;
    };
    join_all(TRANSPORTS.map(through)).await;
}

/// `first` ends its direction, and must still get all that `second` sends after seeing that.
async fn assert_half_closes(mut first: TcpStream, mut second: TcpStream) {
    let (mut question, mut answer, long) = (Vec::new(), Vec::new(), pattern(3, 4 << 20));
    first.write_all(b"question").await.unwrap();
    first.shutdown().await.unwrap();
    in_time(second.read_to_end(&mut question)).await.unwrap();
    assert_eq!(question, b"question");

    let answering = async {
        second.write_all(&long).await?;
        second.shutdown().await
    };
    in_time(async { tokio::try_join!(answering, first.read_to_end(&mut answer)) })
        .await
        .unwrap();
    assert!(answer == long, "the answer differs");
}

#[tokio::test]
async fn either_end_can_half_close() {
    let through = async |transport| {
        let (listener, address) = listen().await;
        let gateways = Gateways::to(address, transport).await;
        let (client, server) = gateways.connect(&listener).await;
        assert_half_closes(client, server).await;
        let (client, server) = gateways.connect(&listener).await;
        assert_half_closes(server, client).await;
    };
    join_all(TRANSPORTS.map(through)).await;
}

#[tokio::test]
async fn a_failure_anywhere_is_a_reset_and_no_end_of_file() {
    let through = async |transport| {
        let (listener, address) = listen().await;
        let mut gateways = Gateways::to(address, transport).await;
        let (client, server) = gateways.connect(&listener).await;
        server.set_zero_linger().unwrap();
        drop(server);
        assert_reset(client).await;

        let (mut client, mut server) = gateways.connect(&listener).await;
        client.write_u8(7).await.unwrap();
        assert_eq!(in_time(server.read_u8()).await.unwrap(), 7);

        drop(listener);
        assert_turned_away(gateways.address).await;
        gateways.entry.logs("the server cannot be reached").await;

        gateways.exit.stop(Signal::KILL).await;
        assert_reset(client).await;
        assert_reset(server).await;
        assert_turned_away(gateways.address).await;
    };
    join_all(TRANSPORTS.map(through)).await;
}

#[tokio::test]
async fn bad_input_gets_one_line() {
    let ((_listener, taken), free) = (listen().await, free_port());
    for (args, reason) in [
        (format!("entry nonsense {taken}"), "HOST:PORT `nonsense`"),
        (
            format!("exit 127.0.0.1:{free} nonsense"),
            "HOST:PORT `nonsense`",
        ),
        (format!("entry {taken} {taken}"), "in use"),
        (format!("exit {taken} {taken}"), "in use"),
        (
            format!("entry 127.0.0.1:0 {taken} --provider nonesuch"),
            "available: ",
        ),
        (
            format!("exit 127.0.0.1:0 {taken} --provider nonesuch"),
            "available: ",
        ),
    ] {
        run("gateway", &args).fails_with(reason).await;
    }
}
