//! A client and a server in network namespaces of their own, with a node that routes between them.

use std::net::SocketAddr;

use anyhow::{Context, bail};
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{Access, RemoteRegion};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use super::support::*;
use crate::harness::network::{Host, with_hosts};
use crate::harness::{Child, Outcome, Row, count_warnings, roles, tcp};

super::apart::cases_apart! {
    tcp, with_hosts => [
        a_service_address_keeps_the_fabric,
        with_one_open_port_only_the_first_stream_waits,
        a_failed_path_is_tried_again_once_the_server_requires_it,
        a_further_port_can_be_fixed_and_advertised,
        a_proxy_is_bypassed_only_if_both_sides_ask,
        a_slow_link_carries_bulk_and_small_messages_together,
        an_interface_carries_what_leaves_the_host,
    ],
}

roles![a_pod];

const SERVER: &str = "198.18.2.2:7471";
const REGION_LEN: usize = 12 * MIB;

struct Cluster {
    node: Host,
    client: Host,
    server: Host,
}

impl Cluster {
    /// Each pod's environment has the variables that are given for it.
    async fn start(row: Row, client: &[&str], server: &[&str]) -> anyhow::Result<Self> {
        let node = Host::start(row, "a_pod").await?;
        let client = Host::start_with(row, "a_pod", client).await?;
        let server = Host::start_with(row, "a_pod", server).await?;
        node.run("echo 1 >/proc/sys/net/ipv4/ip_forward").await?;
        for (n, pod) in [(1, &client), (2, &server)] {
            let id = pod.0.id();
            let link = format!("ip link add pod{n} up type veth peer name eth0 netns {id}");
            node.run(&format!(
                "{link}; ip address add 198.18.{n}.1/24 dev pod{n}"
            ))
            .await?;
            let address = format!("ip address add 198.18.{n}.2/24 dev eth0; ip link set eth0 up");
            pod.run(&format!(
                "{address}; await eth0; ip route add default via 198.18.{n}.1"
            ))
            .await?;
        }
        let mut cluster = Self {
            node,
            client,
            server,
        };
        ask(&mut cluster.server, "serve 0.0.0.0:7471").await?;
        Ok(cluster)
    }

    async fn filter(&self, chains: &str) -> Outcome {
        self.node
            .run(&format!(
                "nft flush ruleset; nft 'table ip rules {{ {chains}; }}'"
            ))
            .await
    }

    /// The transport of a stream that has carried bytes and RMA.
    async fn dial(&mut self, address: &str) -> anyhow::Result<String> {
        ask(&mut self.client, &format!("dial {address}")).await
    }
}

fn only(ports: &str) -> String {
    let rules = format!("ct state established accept; tcp dport {ports} accept; drop");
    format!("chain only {{ type filter hook forward priority 0; {rules}; }}")
}

fn translate(rules: &str) -> String {
    format!("chain service {{ type nat hook prerouting priority -100; {rules}; }}")
}

async fn ask(pod: &mut Host, command: &str) -> anyhow::Result<String> {
    pod.0.write_line(command).await?;
    pod.0.read_line().await
}

/// Answers each command with a line.
async fn a_pod(_: Row) -> Outcome {
    loop {
        let command = Child::hear().await?;
        let answer = match Vec::from_iter(command.split(' '))[..] {
            ["serve", address] => {
                tokio::spawn(serve(FabricListener::bind(address).await?));
                String::new()
            }
            ["require", provider, address] => {
                let builder = FabricListener::builder().provider(provider);
                tokio::spawn(serve(builder.bind(address).await?));
                String::new()
            }
            ["proxy", address, server] => {
                tokio::spawn(proxy(TcpListener::bind(address).await?, server.parse()?));
                String::new()
            }
            ["dial", address] => dial(address).await?,
            ["hog", address] => hog(address).await?,
            ["warnings"] => count_warnings(&[&"does not connect"]).to_string(),
            _ => bail!("there is no command {command:?}"),
        };
        println!("{answer}");
    }
}

/// Gives each client a region, and echoes its bytes.
async fn serve(listener: FabricListener) -> Outcome {
    loop {
        let (mut stream, _) = listener.accept().await?;
        let region = stream
            .link()
            .register(REGION_LEN, Access::READ_WRITE)
            .await?;
        stream.write_all(&region.remote().to_bytes()).await?;
        tokio::spawn(async move { (echo(stream).await, region).0 });
    }
}

async fn proxy(listener: TcpListener, server: SocketAddr) -> Outcome {
    loop {
        let (mut near, mut far) = (
            listener.accept().await?.0,
            TcpStream::connect(server).await?,
        );
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        tokio::spawn(async move { copy_bidirectional(&mut near, &mut far).await });
    }
}

async fn open(address: &str) -> anyhow::Result<(FabricStream, RemoteRegion)> {
    let mut stream = FabricStream::builder()
        .handshake_timeout(AMPLE)
        .connect(address)
        .await?;
    let mut handle = [0; RemoteRegion::ENCODED_LEN];
    stream.read_exact(&mut handle).await?;
    Ok((stream, RemoteRegion::from_bytes(&handle)?))
}

async fn dial(address: &str) -> anyhow::Result<String> {
    let (mut stream, remote) = open(address).await?;
    expect_echo(&mut stream, 100 * KIB).await?;
    let (peer, bytes, remote) = (stream.link().peer()?, pattern(1, MIB), remote.slice(..MIB)?);
    peer.write(bytes.clone(), remote).await?;
    assert_same(&peer.read(vec![0; MIB], remote).await?, &bytes);
    Ok(stream.transport().to_string())
}

/// Writes the whole region in one transfer and reads it in another. It gives the transport, and for each of the two
/// how many small messages were echoed meanwhile.
async fn hog(address: &str) -> anyhow::Result<String> {
    let (mut stream, remote) = open(address).await?;
    let (peer, bytes) = (stream.link().peer()?.clone(), pattern(2, REGION_LEN));
    let mut answer = stream.transport().to_string();
    for transfer in [
        peer.write(bytes.clone(), remote),
        peer.read(vec![0; REGION_LEN], remote),
    ] {
        let (transfer, mut echoes) = (tokio::spawn(transfer.start()), 0);
        while !transfer.is_finished() {
            expect_echo(&mut stream, 64).await?;
            echoes += 1;
        }
        assert_same(&transfer.await??, &bytes);
        answer += &format!(" {echoes}");
    }
    Ok(answer)
}

const PATIENT: &str = "FABRIC_ASYNC_FALLBACK_TIMEOUT=50s";
const HASTY: &str = "FABRIC_ASYNC_FALLBACK_TIMEOUT=200MS";

async fn a_service_address_keeps_the_fabric(row: Row) -> Outcome {
    let mut cluster = Cluster::start(row, &[PATIENT], &[]).await?;
    let service = format!("ip daddr 198.18.9.9 tcp dport 80 dnat to {SERVER}");
    cluster.filter(&translate(&service)).await?;
    assert_eq!(cluster.dial("198.18.9.9:80").await?, "tcp");
    Ok(())
}

async fn with_one_open_port_only_the_first_stream_waits(row: Row) -> Outcome {
    let mut cluster = Cluster::start(row, &[HASTY], &[]).await?;
    cluster.filter(&only("7471")).await?;
    for _ in 0..3 {
        assert_eq!(cluster.dial(SERVER).await?, "socket");
    }
    // The server would log each attempt.
    for pod in [&mut cluster.client, &mut cluster.server] {
        assert_eq!(ask(pod, "warnings").await?, "1");
    }
    Ok(())
}

/// The Service address first leads to a server whose further port is closed, and then to one that needs its own.
async fn a_failed_path_is_tried_again_once_the_server_requires_it(row: Row) -> Outcome {
    let mut cluster = Cluster::start(row, &[], &[]).await?;
    let to = |port| {
        translate(&format!(
            "ip daddr 198.18.9.9 tcp dport 80 dnat to 198.18.2.2:{port}"
        ))
    };
    cluster
        .filter(&format!("{}; {}", to(7471), only("7471")))
        .await?;
    assert_eq!(cluster.dial("198.18.9.9:80").await?, "socket");
    ask(&mut cluster.server, "require tcp 0.0.0.0:7481").await?;
    cluster.filter(&to(7481)).await?;
    assert_eq!(cluster.dial("198.18.9.9:80").await?, "tcp");
    Ok(())
}

/// Only the node's address can be reached, and it forwards two ports.
async fn a_further_port_can_be_fixed_and_advertised(row: Row) -> Outcome {
    let settings = [
        "FABRIC_ASYNC_PORTS= 7472 - 7473",
        "FABRIC_ASYNC_ADVERTISE=\"198.18.1.1\"",
    ];
    let mut cluster = Cluster::start(row, &[PATIENT], &settings).await?;
    ask(&mut cluster.server, &format!("proxy 0.0.0.0:7472 {SERVER}")).await?;
    let forward = translate("ip daddr 198.18.1.1 tcp dport { 7471, 7473 } dnat to 198.18.2.2");
    let closed =
        "chain closed { type filter hook forward priority 0; ct status dnat accept; drop; }";
    cluster.filter(&format!("{forward}; {closed}")).await?;
    assert_eq!(cluster.dial("198.18.1.1:7471").await?, "tcp");
    Ok(())
}

async fn a_proxy_is_bypassed_only_if_both_sides_ask(row: Row) -> Outcome {
    const ASKS: &[&str] = &[PATIENT, "FABRIC_ASYNC_BYPASS_PROXIES=True"];
    for (client, server, expected) in [
        // The last stream has the server's pod at both ends.
        (
            &[PATIENT][..],
            ASKS,
            ["socket", "socket", "socket", "local"],
        ),
        (ASKS, &[][..], ["socket"; 4]),
        (ASKS, ASKS, ["tcp", "tcp", "tcp", "local"]),
    ] {
        let mut cluster = Cluster::start(row, client, server).await?;
        ask(&mut cluster.node, &format!("proxy 198.18.1.1:80 {SERVER}")).await?;
        ask(&mut cluster.client, &format!("proxy 127.0.0.1:80 {SERVER}")).await?;
        ask(&mut cluster.server, &format!("proxy 0.0.0.0:80 {SERVER}")).await?;
        let transports = [
            cluster.dial("198.18.1.1:80").await?,
            cluster.dial("127.0.0.1:80").await?,
            cluster.dial("198.18.2.2:80").await?,
            ask(&mut cluster.server, "dial 127.0.0.1:80").await?,
        ];
        assert_eq!(transports, expected);
    }
    Ok(())
}

/// Each transfer takes 2.5 s, which is longer than the keep-alive.
async fn a_slow_link_carries_bulk_and_small_messages_together(row: Row) -> Outcome {
    let slowly = async |transport: &str| {
        let forced = format!("FABRIC_ASYNC_TRANSPORT={}", transport.to_uppercase());
        let mut cluster =
            Cluster::start(row, &[PATIENT, &forced], &["FABRIC_ASYNC_KEEP_ALIVE=2s"]).await?;
        for device in ["pod1", "pod2"] {
            let limit =
                format!("tc qdisc add dev {device} root tbf rate 40mbit burst 64k latency 20ms");
            cluster.node.run(&limit).await?;
        }
        let answer = ask(&mut cluster.client, &format!("hog {SERVER}")).await?;
        let echoes = answer
            .strip_prefix(transport)
            .context("it took another transport")?;
        for count in echoes.split_whitespace() {
            assert!(count.parse::<usize>()? >= 5, "{answer}");
        }
        anyhow::Ok(())
    };
    tokio::try_join!(slowly("tcp"), slowly("socket")).map(drop)
}

/// The pods meet through the node, which lets only the first port pass, and have a link of their own too.
async fn an_interface_carries_what_leaves_the_host(row: Row) -> Outcome {
    let mut cluster = Cluster::start(row, &[PATIENT], &[]).await?;
    cluster.filter(&only("7471")).await?;
    let far = Host::start_with(row, "a_pod", &["FABRIC_ASYNC_INTERFACE=fast"]).await?;
    let (id, client) = (far.0.id(), &cluster.client);
    cluster
        .node
        .run(&format!(
            "ip link add pod3 up type veth peer name eth0 netns {id}"
        ))
        .await?;
    cluster
        .node
        .run("ip address add 198.18.3.1/24 dev pod3")
        .await?;
    client
        .run(&format!(
            "ip link add fast up type veth peer name fast netns {id}"
        ))
        .await?;
    client.run("ip address add 198.18.4.1/24 dev fast").await?;
    for (device, address) in [("eth0", "198.18.3.2"), ("fast", "198.18.4.2")] {
        let up = format!("ip link set {device} up; await {device}");
        far.run(&format!("ip address add {address}/24 dev {device}; {up}"))
            .await?;
    }
    far.run("ip route add default via 198.18.3.1").await?;
    cluster.server = far;
    ask(&mut cluster.server, "serve 0.0.0.0:7471").await?;
    assert_eq!(cluster.dial("198.18.3.2:7471").await?, "tcp");
    assert_eq!(
        ask(&mut cluster.server, "dial 127.0.0.1:7471").await?,
        "local"
    );
    Ok(())
}
