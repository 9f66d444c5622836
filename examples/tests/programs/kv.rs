//! `kv`, through its commands and through its protocol.

use std::net::SocketAddr;

use bytes::Bytes;
use fabric_async::RemoteRegion;
use fabric_async::net::Link;
use fabric_example_proto::kv::get_reply::Value;
use fabric_example_proto::kv::store_client::StoreClient;
use fabric_example_proto::kv::{ConfirmRequest, DeleteRequest, GetRequest, Location, PutRequest};
use futures::future::join_all;
use rustix::process::Signal;
use tonic::transport::Channel;

use crate::grpc::channel;
use crate::process::{Process, example, free_port, in_time, run, serve};
use crate::transports::{PATIENT, TRANSPORTS, flag, pattern};

const MIB: usize = 1 << 20;

/// A client that takes one step at a time.
struct Stepper {
    store: StoreClient<Channel>,
    link: Link,
}

impl Stepper {
    async fn connect(address: SocketAddr, transport: &str) -> Self {
        let (channel, connector) = channel(address, transport).await;
        let (store, link) = (StoreClient::new(channel), connector.link().unwrap());
        Self { store, link }
    }

    async fn put(&mut self, key: &str, value: Bytes) {
        let key = key.to_owned();
        in_time(self.store.put(PutRequest { key, value }))
            .await
            .unwrap();
    }

    async fn delete(&mut self, key: &str) {
        let key = key.to_owned();
        let reply = in_time(self.store.delete(DeleteRequest { key })).await;
        assert!(reply.unwrap().get_ref().existed);
    }

    async fn locate(&mut self, key: &str) -> Location {
        let (key, link) = (key.to_owned(), Some(self.link.id()));
        let reply = in_time(self.store.get(GetRequest { key, link })).await;
        match reply.unwrap().into_inner().value {
            Some(Value::Location(location)) => location,
            _ => panic!("no location came on {:?}", self.link),
        }
    }

    async fn read(&self, location: &Location) -> Vec<u8> {
        let remote = RemoteRegion::from_bytes(&location.region).unwrap();
        let read = self
            .link
            .peer()
            .unwrap()
            .read(Vec::with_capacity(remote.len()), remote);
        in_time(read.into_future()).await.unwrap()
    }

    async fn confirms(&mut self, key: &str, location: &Location) -> bool {
        let (key, version, link) = (key.to_owned(), location.version, self.link.id());
        let reply = in_time(self.store.confirm(ConfirmRequest { key, version, link })).await;
        reply.unwrap().get_ref().unchanged
    }
}

async fn put(address: SocketAddr, args: &str, value: &[u8]) -> Process {
    run("kv", &format!("put {address} {args}")).fed(value).await
}

/// `how` is what the client says of the way that the value came.
async fn assert_gets(address: SocketAddr, args: &str, value: &[u8], how: &str) {
    let output = run("kv", &format!("get {address} {args}")).finish().await;
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stderr.contains(how), "{stderr}");
    assert!(output.stdout == value, "the value differs {how}");
}

/// Runs `kv check` on all of `transports` at once.
async fn assert_checks(address: SocketAddr, transports: &[&str], rounds: u32) {
    let checks = transports.iter().map(async |&transport| {
        let args = format!("check {address} --rounds {rounds} {}", flag(transport));
        let output = run("kv", &args).succeeds().await;
        assert!(output.starts_with(transport), "{output}");
        assert!(!output.contains(": 0 values by RMA"), "{output}");
    });
    join_all(checks).await;
}

/// The store must be empty, so that it is known which room each value gets.
async fn assert_late_reads_are_refuted(address: SocketAddr, transport: &str) {
    let mut client = Stepper::connect(address, transport).await;
    client.put("a", pattern(1, MIB)).await;
    let first = client.locate("a").await;
    assert!(client.read(&first).await == pattern(1, MIB));
    assert!(client.confirms("a", &first).await);

    // The key's third value takes the room of its first, whose read must not break the link.
    client.put("a", pattern(2, MIB)).await;
    client.put("a", pattern(3, MIB)).await;
    assert!(client.read(&first).await == pattern(3, MIB));
    assert!(!client.confirms("a", &first).await);

    let third = client.locate("a").await;
    client.delete("a").await;
    assert!(!client.confirms("a", &third).await);
    client.put("b", pattern(4, MIB)).await;
    assert!(client.read(&third).await == pattern(4, MIB));
    client.delete("b").await;
}

#[tokio::test]
async fn without_arguments_it_tells_what_happened() {
    let output = run("kv", "").succeeds().await;
    assert!(output.starts_with("listening on 127.0.0.1:"), "{output}");
    for line in [
        "local: read 100 bytes by RPC",
        "local: read 1048576 bytes by RMA",
        "socket: read 1048576 bytes by RMA",
    ] {
        assert!(output.contains(line), "{output}");
    }
    assert_eq!(output.matches("all whole").count(), 2, "{output}");
}

#[tokio::test]
async fn large_values_come_by_rma_on_every_transport() {
    let mut server = Process::start(example("kv", "serve 127.0.0.1:0").env("RUST_LOG", "kv=debug"));
    let (address, largest) = (server.address().await, pattern(0, 16 * MIB));
    put(address, "large", &largest).await.succeeds().await;
    put(address, "empty", b"").await.succeeds().await;

    let client = async |transport| {
        let (flag, how) = (flag(transport), format!("by RMA over {transport}"));
        for _ in 0..2 {
            assert_gets(address, &format!("large {flag}"), &largest, &how).await;
        }
        assert_gets(address, &format!("empty {flag}"), b"", "by RPC").await;
    };
    join_all(TRANSPORTS.map(client)).await;

    run("kv", &format!("delete {address} large"))
        .succeeds()
        .await;
    run("kv", &format!("get {address} large"))
        .fails_with("no key \"large\"")
        .await;
    let log = String::from_utf8(server.stop(Signal::KILL).await.stderr).unwrap();
    assert_eq!(log.matches("registered the arena").count(), 4, "{log}");
}

#[tokio::test]
async fn readers_get_whole_values_while_writers_on_every_transport_replace_them() {
    let (_server, address) = serve("kv", "serve 127.0.0.1:0 --memory 16").await;
    assert_checks(address, &["local", "shm", "tcp", "socket"], 30).await;
}

#[tokio::test]
async fn a_read_that_comes_too_late_is_harmless_and_refuted() {
    let (_server, address) = serve("kv", "serve 127.0.0.1:0 --memory 3").await;
    for transport in TRANSPORTS {
        assert_late_reads_are_refuted(address, transport).await;
    }
}

#[tokio::test]
#[ignore = "it needs a device, so `make test-verbs` runs it in an emulated guest"]
async fn verbs_serves_values_beside_other_transports() {
    let (_server, address) = serve("kv", &format!("serve 127.0.0.1:0 --memory 16 {PATIENT}")).await;
    assert_late_reads_are_refuted(address, "verbs").await;
    assert_checks(address, &["verbs", "socket"], 6).await;
}

#[tokio::test]
async fn readers_that_die_or_stall_keep_no_memory() {
    let (_server, address) = serve("kv", "serve 127.0.0.1:0 --memory 16").await;
    for transport in ["local", "shm", "tcp"] {
        let args = format!("check {address} --rounds 1000000 {}", flag(transport));
        let mut doomed = Process::start(example("kv", &args).env("RUST_LOG", "kv=debug"));
        doomed.logs("the value changed while it was read").await;
        doomed.stop(Signal::KILL).await;
    }
    // It leaves each of the keys with a value, and shows that both transports still work.
    assert_checks(address, &["shm", "tcp"], 10).await;

    let mut stalled = Stepper::connect(address, "shm").await;
    stalled.put("held", pattern(0, MIB)).await;
    stalled.locate("held").await;
    for key in ["held", "check/0", "check/1", "check/2"] {
        stalled.delete(key).await;
    }
    let all_the_room = pattern(0, 16 * MIB - 1024);
    put(address, "all", &all_the_room).await.succeeds().await;
    put(address, "more", &[0; 1024])
        .await
        .fails_with("the store is full")
        .await;
}

#[tokio::test]
async fn behind_a_proxy_values_come_by_rpc() {
    let (_server, server) = serve("kv", "serve 127.0.0.1:0").await;
    let (_entry, entry) = serve("gateway", &format!("entry 127.0.0.1:0 {server}")).await;
    let (_exit, proxy) = serve("gateway", &format!("exit 127.0.0.1:0 {entry}")).await;
    let value = pattern(0, MIB);
    put(proxy, "key", &value).await.succeeds().await;
    assert_gets(proxy, "key", &value, "by RPC over local").await;
}

#[tokio::test]
async fn a_restarted_server_confirms_nothing_from_before() {
    let (server, address) = serve("kv", "serve 127.0.0.1:0").await;
    let mut client = Stepper::connect(address, "tcp").await;
    client.put("key", pattern(1, MIB)).await;
    let before = client.locate("key").await;
    server.stop(Signal::KILL).await;
    let refusal = in_time(client.store.get(GetRequest::default())).await;
    refusal.expect_err("nobody is there to answer");

    let _server = serve("kv", &format!("serve {address}")).await;
    let mut newcomer = Stepper::connect(address, "tcp").await;
    newcomer.put("key", pattern(2, MIB)).await;
    assert_eq!(newcomer.locate("key").await.version, before.version);
    assert!(!client.confirms("key", &before).await);
}

#[tokio::test]
async fn bad_input_gets_one_line() {
    let (_server, address) = serve("kv", "serve 127.0.0.1:0 --without-libfabric").await;
    for (args, reason) in [
        ("get nonsense key", "HOST:PORT"),
        (&format!("serve {address}"), "in use"),
        ("serve 127.0.0.1:0 --memory 4000000000", "reserve"),
        (&format!("get 127.0.0.1:{} key", free_port()), "refused"),
        (&format!("delete {address} key"), "no key"),
        (
            &format!("put {address} {}", "k".repeat(1025)),
            "at most 1024 bytes",
        ),
        ("--provider nonesuch", "available: "),
    ] {
        run("kv", args).fails_with(reason).await;
    }
    let too_large = put(address, "key", &pattern(0, 16 * MIB + 1)).await;
    too_large.fails_with("at most 16777216 bytes").await;
}
