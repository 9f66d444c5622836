//! With default settings, hosts reach each other whatever other interfaces and addresses they have.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, bail};
use fabric_async::job::Group;
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{Connection, Domain, Endpoint, Listener};
use futures::future::try_join_all;
use tokio::net::TcpStream;

use super::{NEVER, exercise, shm};
use crate::harness::network::{Host, with_hosts};
use crate::harness::{Child, Outcome, Row, cases, roles};

cases! {
    shm => [
        container_bridges_and_dead_links_are_not_advertised,
        an_ipv6_host_does_not_advertise_its_ipv4_bridge,
        a_dual_stack_host_advertises_the_family_that_is_asked_for,
        a_name_may_be_loopback_on_its_own_host,
        a_link_local_address_is_advertised_with_its_interface,
    ],
}

roles![
    bridges,
    ipv6_only,
    dual_stack,
    own_name,
    link_local_only,
    resident
];

/// Shell functions for a host's set-up. `dead_end NAME ADDRESS` makes a link to nowhere, and
/// `bridge NAME ADDRESS` a bridge with one running guest.
const TOOLS: &str = r#"
    dead_end() {
        ip link add $1 up type veth peer name $1-far
        ip link set $1-far up
        ip address add $2 dev $1
        await $1
    }
    bridge() {
        ip link add $1 up type bridge
        ip link add $1-port up master $1 type veth peer name $1-far
        ip link set $1-far up
        ip address add $2 dev $1
        await $1
    }
"#;

/// Two hosts on one link. Each runs `before` ahead of getting `eth0`, and then `after`. `$n` is 1 or 2.
async fn two_hosts(row: Row, before: &str, after: &str) -> anyhow::Result<[Host; 2]> {
    let (a, b) = tokio::try_join!(Host::start(row, "resident"), Host::start(row, "resident"))?;
    let hosts = [a, b];
    on_both(&hosts, before).await?;
    hosts[0].connect(&hosts[1]).await?;
    on_both(&hosts, after).await?;
    Ok(hosts)
}

async fn on_both(hosts: &[Host; 2], script: &str) -> Outcome {
    let run = async |at: usize| {
        hosts[at]
            .run(&format!("{TOOLS} n={}; {script}", at + 1))
            .await
    };
    tokio::try_join!(run(0), run(1)).map(drop)
}

async fn ask(host: &mut Host, order: &str) -> anyhow::Result<String> {
    host.0.write_line(order).await?;
    host.0.read_line().await.context(order.to_owned())
}

async fn ask_both([a, b]: &mut [Host; 2], orders: [&str; 2]) -> anyhow::Result<[String; 2]> {
    Ok(tokio::try_join!(ask(a, orders[0]), ask(b, orders[1]))?.into())
}

/// Both open an endpoint, which must be at `expected`, and send each other a message.
async fn check_endpoints(hosts: &mut [Host; 2], at: &str, expected: [&str; 2]) -> Outcome {
    let addresses = ask_both(hosts, [&format!("endpoint {at}"); 2]).await?;
    for (address, expected) in addresses.iter().zip(expected) {
        assert_eq!(
            address.parse::<SocketAddr>()?.ip().to_string(),
            expected,
            "{at}"
        );
    }
    let [first, second] = addresses.map(|address| format!("greet {address}"));
    ask_both(hosts, [&second, &first]).await.map(drop)
}

/// The second host reaches a listener and a stream listener on the first, which bind `at`, as `host`.
async fn check_listeners([a, b]: &mut [Host; 2], at: &str, host: &str) -> Outcome {
    let ports = ask(a, &format!("listen {at}")).await?;
    assert_eq!(ask(b, &format!("connect {host} {ports}")).await?, "tcp");
    Ok(())
}

/// Each host has two ranks, which meet at `place`.
async fn check_rendezvous(hosts: &mut [Host; 2], place: &str, expected: [&str; 2]) -> Outcome {
    let [first, second] = [0, 2].map(|first| format!("join_at {first} {place}"));
    let addresses = ask_both(hosts, [&first, &second]).await?;
    assert_eq!(
        addresses,
        expected.map(|ip| format!("{ip} {ip}")),
        "{place}"
    );
    Ok(())
}

/// Each host has one rank, and they have no connection that shows the way, as under `mpiexec`.
async fn check_all_gather(hosts: &mut [Host; 2], expected: [&str; 2]) -> Outcome {
    let mut said = ask_both(hosts, ["join_with 0", "join_with 1"]).await?;
    while said[0].starts_with('[') {
        let all = format!("[{}]", said.join(","));
        said = ask_both(hosts, [&all; 2]).await?;
    }
    assert_eq!(said, expected);
    Ok(())
}

async fn container_bridges_and_dead_links_are_not_advertised(row: Row) -> Outcome {
    with_hosts(row, "bridges").await
}

async fn bridges(row: Row) -> Outcome {
    let before = "bridge docker0 172.17.0.1/16
        ip link add cut up type veth peer name cut-far
        ip address add 10.0.$n.1/24 dev cut
        ip route add default via 10.0.$n.254";
    let after = "ip address add 198.18.0.$n/24 dev eth0
        for other in 10.1.$n.1 203.0.113.$n; do ip address add $other/32 dev eth0; done
        bridge private 10.2.$n.1/24
        dead_end usb0 169.254.0.$n/16";
    let mut hosts = two_hosts(row, before, after).await?;
    let expected = ["198.18.0.1", "198.18.0.2"];
    assert_eq!(ask_both(&mut hosts, ["domain"; 2]).await?, expected);
    check_endpoints(&mut hosts, "0.0.0.0:0", expected).await?;
    check_listeners(&mut hosts, "0.0.0.0:0", expected[0]).await?;
    check_all_gather(&mut hosts, expected).await?;

    // Nothing but the default route tells this one from eth0.
    let script = "dead_end eth1 10.3.$n.1/24; ip route add default via 198.18.0.254 metric 9";
    on_both(&hosts, script).await?;
    check_endpoints(&mut hosts, "[::]:0", expected).await
}

async fn an_ipv6_host_does_not_advertise_its_ipv4_bridge(row: Row) -> Outcome {
    with_hosts(row, "ipv6_only").await
}

async fn ipv6_only(row: Row) -> Outcome {
    let after = "ip address add fd00::$n/64 dev eth0
        ip address add fd00::1$n/64 dev eth0 preferred_lft 0
        dead_end eth1 fd0$n::1/64
        ip route add default via fd00::99";
    let mut hosts = two_hosts(row, "bridge docker0 172.17.0.1/16", after).await?;
    let expected = ["fd00::1", "fd00::2"];
    assert_eq!(ask_both(&mut hosts, ["domain"; 2]).await?, expected);
    check_endpoints(&mut hosts, "anywhere", expected).await?;
    check_listeners(&mut hosts, "[::]:0", expected[0]).await?;
    check_all_gather(&mut hosts, expected).await
}

async fn a_dual_stack_host_advertises_the_family_that_is_asked_for(row: Row) -> Outcome {
    with_hosts(row, "dual_stack").await
}

async fn dual_stack(row: Row) -> Outcome {
    let after = "ip address add 198.18.0.$n/24 dev eth0; ip address add fd00::$n/64 dev eth0";
    let mut hosts = two_hosts(row, "", after).await?;
    let (ipv4, ipv6) = (["198.18.0.1", "198.18.0.2"], ["fd00::1", "fd00::2"]);
    check_endpoints(&mut hosts, "anywhere", ipv4).await?;
    check_endpoints(&mut hosts, "[::]:0", ipv6).await?;
    check_listeners(&mut hosts, "[::]:0", ipv4[0]).await?;

    // Ranks take the one family that both hosts have.
    hosts[1].run("ip -4 address flush dev eth0").await?;
    check_all_gather(&mut hosts, ipv6).await?;
    // The name is of one family on its own host, and of the other elsewhere.
    hosts[0].run("echo 127.0.1.1 first >>/etc/hosts").await?;
    hosts[1].run("echo fd00::1 first >>/etc/hosts").await?;
    check_rendezvous(&mut hosts, "first:7471", ipv6).await?;

    // A second job's rank 0 could have the port on its own host, while its ranks go to the first.
    let orders = ["rank_0 first:7472", "second_rank_0 first:7472"];
    for error in ask_both(&mut hosts, orders).await? {
        assert!(
            error.contains("two processes take themselves for rank 0"),
            "{error}"
        );
    }
    Ok(())
}

async fn a_name_may_be_loopback_on_its_own_host(row: Row) -> Outcome {
    with_hosts(row, "own_name").await
}

async fn own_name(row: Row) -> Outcome {
    // The default route does not lead to the other host.
    let after = "ip address add 198.18.0.$n/24 dev eth0
        dead_end wan0 10.0.$n.15/24
        ip route add default via 10.0.$n.1";
    let mut hosts = two_hosts(row, "", after).await?;
    hosts[0].run("echo 127.0.1.1 first >>/etc/hosts").await?;
    // The name's first address is silent. The resolver prefers it, for being most like this host's own.
    let script = "ip neighbour add 198.18.0.3 lladdr 02:00:00:00:00:03 dev eth0
        for last in 3 1; do echo 198.18.0.$last first >>/etc/hosts; done";
    hosts[1].run(script).await?;
    let expected = ["198.18.0.1", "198.18.0.2"];
    check_rendezvous(&mut hosts, "first:7471", expected).await?;
    check_all_gather(&mut hosts, expected).await?;

    // A name that is also loopback binds to the address that others can reach.
    let script = "for ip in 127.0.1.1 198.18.0.$n; do echo $ip own >>/etc/hosts; done";
    on_both(&hosts, script).await?;
    check_endpoints(&mut hosts, "own:0", expected).await?;
    check_listeners(&mut hosts, "own:0", expected[0]).await
}

async fn a_link_local_address_is_advertised_with_its_interface(row: Row) -> Outcome {
    with_hosts(row, "link_local_only").await
}

/// The link has the same number on both hosts, so each can use the other's address as it is.
async fn link_local_only(row: Row) -> Outcome {
    let after = "ip address flush dev eth0; ip address add fe80::$n/64 dev eth0";
    let mut hosts = two_hosts(row, "", after).await?;
    check_endpoints(&mut hosts, "anywhere", ["fe80::1", "fe80::2"]).await
}

/// Answers each order with one line, and keeps what it has opened.
async fn resident(_: Row) -> Outcome {
    let (mut endpoint, mut groups) = (None, Vec::new());
    let ip_of = |group: &Group| {
        let address = group.endpoint().address().socket_addr();
        address.expect("tcp has IP addresses").ip()
    };
    let builder = Group::builder().timeout(NEVER);
    loop {
        let line = Child::hear().await?;
        let answer = match line.split(' ').collect::<Vec<_>>()[..] {
            ["domain"] => (Domain::new()?.provider().address().as_ref())
                .map_or_else(String::new, IpAddr::to_string),
            ["endpoint", at] => {
                let opened = match at {
                    "anywhere" => Endpoint::builder().open().await?,
                    _ => Endpoint::bind(at).await?,
                };
                endpoint.insert(opened).address().to_string()
            }
            ["greet", peer] => {
                let own = endpoint.as_ref().context("there is no endpoint")?;
                let greeting = own.address().to_string();
                own.insert(&peer.parse()?)?.send(greeting).await?;
                assert_eq!(own.recv().await?.context("it has ended")?, *peer);
                String::new()
            }
            ["listen", at] => listen(at).await?,
            ["connect", host, port, stream_port] => {
                let connection = Connection::connect((host, port.parse()?)).await?;
                assert_eq!(connection.recv().await?.context("it has ended")?, "welcome");
                let stream = FabricStream::connect((host, stream_port.parse()?)).await?;
                stream.transport().to_string()
            }
            ["join_at", first, place] => {
                let first: usize = first.parse()?;
                let joins = [first, first + 1].map(|rank| builder.join_at(rank, 4, place));
                let ranks = try_join_all(joins).await?;
                try_join_all(ranks.iter().map(|group| exercise(group, 1))).await?;
                let answer = format!("{} {}", ip_of(&ranks[0]), ip_of(&ranks[1]));
                groups.extend(ranks);
                answer
            }
            [order @ ("rank_0" | "second_rank_0"), place] => {
                while order == "second_rank_0" && TcpStream::connect(place).await.is_err() {}
                format!("{:?}", builder.join_at(0, 2, place).await)
            }
            ["join_with", rank] => {
                let all_gather = async |own: Vec<u8>| {
                    println!("{}", serde_json::to_string(&own)?);
                    anyhow::Ok(serde_json::from_str(&Child::hear().await?)?)
                };
                let group = builder.join_with(rank.parse()?, 2, all_gather).await?;
                exercise(&group, 1).await?;
                let answer = ip_of(&group).to_string();
                groups.push(group);
                answer
            }
            _ => bail!("unknown order {line:?}"),
        };
        println!("{answer}");
    }
}

/// Serves one connection and one stream, and gives their ports.
async fn listen(at: &str) -> anyhow::Result<String> {
    let (listener, streams) = (Listener::bind(at).await?, FabricListener::bind(at).await?);
    let ports = [listener.local_addr(), streams.local_addr()?].map(|address| address.port());
    tokio::spawn(async move {
        let (connection, _) = listener.accept().await?;
        connection.send("welcome").await?;
        let _stream = streams.accept().await?;
        std::future::pending::<Outcome>().await
    });
    Ok(format!("{} {}", ports[0], ports[1]))
}
