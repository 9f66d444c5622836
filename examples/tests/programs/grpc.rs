//! `grpc`, and what a tonic client does when that server goes away.

use std::net::SocketAddr;

use fabric_async::net::FabricConnector;
use fabric_example_proto::echo::Payload;
use fabric_example_proto::echo::echo_client::EchoClient;
use futures::future::join_all;
use futures::stream;
use rustix::process::Signal;
use tonic::transport::{Channel, Endpoint};

use crate::process::{Process, example, free_port, in_time, run, serve, success};
use crate::transports::{TRANSPORTS, builder, flag, pattern};

/// tonic's channel to `address`, and the connector that knows its link.
pub(crate) async fn channel(address: SocketAddr, transport: &str) -> (Channel, FabricConnector) {
    let connector = FabricConnector::from(builder(transport));
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    let channel = in_time(endpoint.connect_with_connector(connector.clone())).await;
    (channel.unwrap(), connector)
}

async fn assert_demonstrates(args: &str, transport: &str) {
    let output = run("grpc", args).succeeds().await;
    assert!(output.starts_with("listening on 127.0.0.1:"), "{output}");
    for transport in [transport, "plain"] {
        for calls in ["4 unary calls", "4 messages each way"] {
            let is_told =
                |line: &str| line.contains(&format!("over {transport}")) && line.contains(calls);
            assert!(output.lines().any(is_told), "{output}");
        }
    }
    assert!(output.ends_with("every reply matched\n"), "{output}");
}

async fn assert_echoes(client: Process, transport: &str) {
    let output = client.finish().await;
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(success(output), "one\ntwö\n");
    assert!(stderr.starts_with("the server saw 127.0.0.1:"), "{stderr}");
    assert!(stderr.contains(&format!(" over {transport}")), "{stderr}");
}

#[tokio::test]
async fn without_arguments_it_serves_local_and_plain_tcp_at_once() {
    assert_demonstrates("", "local").await;
}

#[tokio::test]
async fn one_server_takes_clients_of_every_kind() {
    let (_server, address) = serve("grpc", "serve 127.0.0.1:0").await;
    let client = async |transport| {
        for command in ["call", "chat"] {
            let args = format!("{command} {address} one twö {}", flag(transport));
            assert_echoes(run("grpc", &args), transport).await;
        }
    };
    join_all(["local", "shm", "tcp", "socket", "plain"].map(client)).await;
}

#[tokio::test]
#[ignore = "it needs a device, so `make test-verbs` runs it in an emulated guest"]
async fn verbs_is_chosen_once_shm_is_ruled_out() {
    assert_demonstrates(&flag("verbs"), "verbs").await;
}

#[tokio::test]
async fn a_server_without_libfabric_still_serves_and_logs_when_asked() {
    let mut bare = example("grpc", "serve 127.0.0.1:0");
    bare.env("FABRIC_ASYNC_LIBFABRIC", "/nonexistent/libfabric.so.1");
    let mut server = Process::start(bare.env("RUST_LOG", "info"));
    let args = format!("call {} one twö", server.address().await);
    assert_echoes(run("grpc", &args), "local").await;
    assert_echoes(run("grpc", &format!("{args} --without shm")), "socket").await;
    server.logs("stay on their TCP sockets").await;
    server.logs("a call came").await;
}

/// Also checks that the handler saw this very connection. Gives its link's id.
async fn assert_served(
    client: &mut EchoClient<Channel>,
    connector: &FabricConnector,
    transport: &str,
) -> u64 {
    let data = pattern(0, 100_000);
    let response = in_time(client.unary(Payload { data: data.clone() }))
        .await
        .unwrap();
    let link = connector.link().unwrap();
    let caller = format!("{} over {transport}", link.local_addr());
    assert_eq!(response.metadata().get("x-caller").unwrap(), &caller);
    assert!(response.into_inner().data == data);
    link.id()
}

async fn reconnects(transport: &str, signal: Signal) {
    let (server, address) = serve("grpc", "serve 127.0.0.1:0").await;
    let (channel, connector) = channel(address, transport).await;
    let mut client = EchoClient::new(channel);
    let first_link = assert_served(&mut client, &connector, transport).await;

    if signal == Signal::KILL {
        let open = in_time(client.streaming(stream::pending())).await.unwrap();
        server.stop(signal).await;
        let end = in_time(open.into_inner().message()).await;
        end.expect_err("a broken stream passed for one that had ended");
    } else {
        success(server.stop(signal).await);
    }
    let refusal = in_time(client.unary(Payload::default())).await;
    refusal.expect_err("nobody is there to answer");

    let _server = serve("grpc", &format!("serve {address}")).await;
    assert_ne!(
        assert_served(&mut client, &connector, transport).await,
        first_link
    );
}

#[tokio::test]
async fn a_client_reconnects_after_an_orderly_restart() {
    join_all(TRANSPORTS.map(|transport| reconnects(transport, Signal::TERM))).await;
}

#[tokio::test]
async fn a_client_reconnects_after_the_server_was_killed() {
    join_all(TRANSPORTS.map(|transport| reconnects(transport, Signal::KILL))).await;
}

#[tokio::test]
async fn bad_input_gets_one_line() {
    let (_server, taken) = serve("grpc", "serve 127.0.0.1:0 --without-libfabric").await;
    for (args, reason) in [
        ("serve nonsense", "HOST:PORT"),
        ("call 127.0.0.1:99999 hi", "HOST:PORT"),
        ("call 127.0.0.1 hi --plain", "HOST:PORT"),
        (&format!("serve {taken} --without-libfabric"), "in use"),
        (&format!("chat 127.0.0.1:{} hi", free_port()), "refused"),
        ("--provider nonesuch", "available: "),
        (
            &format!("call {taken} hi --provider shm"),
            "nothing connects the two sides",
        ),
    ] {
        run("grpc", args).fails_with(reason).await;
    }
}
