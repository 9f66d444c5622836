//! A job on two hosts, which are network namespaces joined by two links.

use std::env;

use anyhow::{Context, ensure};
use fabric_async::job::Group;
use tokio::process::Command;

use super::remote::{expect, obey};
use super::{LARGE, NEVER, shm, short_limit};
use crate::harness::{Child, Outcome, Row, cases, roles};

cases! {
    shm => [ranks_on_two_hosts_spread_over_interfaces_and_notice_a_cut],
}

roles![first_host, idle_host, rank_on_a_host];

fn under(wrapper: &str) -> anyhow::Result<Command> {
    let mut words = wrapper.split(' ');
    let mut command = Command::new(words.next().context("there is no wrapper")?);
    command.args(words).arg(env::current_exe()?);
    Ok(command)
}

async fn shell(prefix: &str, script: &str) -> Outcome {
    let script = format!("PATH=$PATH:/sbin:/usr/sbin {prefix} sh -ec '{script}'");
    let status = Command::new("sh").args(["-c", &script]).status().await?;
    ensure!(
        status.success(),
        "`{script}` failed; ip is in the Debian package iproute2"
    );
    Ok(())
}

async fn ranks_on_two_hosts_spread_over_interfaces_and_notice_a_cut(row: Row) -> Outcome {
    let mut command = under("unshare --user --map-root-user --net")?;
    // Nothing but the test's own links exists in there.
    command.env_remove("FI_TCP_IFACE");
    let finished = Child::start_as(command, row, "first_host")?.finish().await;
    finished.context("this needs user namespaces")
}

async fn first_host(row: Row) -> Outcome {
    let mut second = Child::start_as(under("unshare --net")?, row, "idle_host")?;
    expect(&mut second, "up").await?;
    let hosts = [
        "env".to_owned(),
        format!("nsenter --net --target {}", second.id()),
    ];
    for link in 0..2 {
        shell(
            "",
            &format!(
                "ip link add eth{link} type veth peer name eth{link} netns {}",
                second.id()
            ),
        )
        .await?;
        for (number, host) in (1..).zip(&hosts) {
            let setup = format!(
                "ip link set lo up; ip address add 10.{link}.0.{number}/24 dev eth{link}; \
                 ip link set eth{link} up; echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter"
            );
            shell(host, &setup).await?;
        }
    }

    // The carrier comes up a little later, and until then libfabric does not list the interface.
    for host in &hosts {
        let wait =
            r#"until [ $(ip link show | grep -c "eth.*state UP") = 2 ]; do sleep 0.02; done"#;
        shell(host, wait).await?;
    }

    let start = async |interfaces: &str, expected: [&str; 4]| {
        let mut ranks = Vec::new();
        for rank in 0..4 {
            let variables = format!(
                "env RANK={rank} WORLD_SIZE=4 FABRIC_ASYNC_RENDEZVOUS=10.1.0.1:7471 FABRIC_ASYNC_INTERFACES={interfaces}"
            );
            let command = under(&format!("{} {variables}", hosts[rank % 2]))?;
            ranks.push(Child::start_as(command, row, "rank_on_a_host")?);
        }
        for (rank, words) in ranks.iter_mut().zip(expected) {
            expect(rank, words).await?;
        }
        anyhow::Ok(ranks)
    };
    start("lo", ["several hosts"; 4]).await?;

    // Left to themselves, all take the interface on which they met.
    let mut ranks = start(
        "",
        [
            "0/2 at 10.1.0.1",
            "0/2 at 10.1.0.2",
            "1/2 at 10.1.0.1",
            "1/2 at 10.1.0.2",
        ],
    )
    .await?;
    order(&mut ranks, &format!("exercise {LARGE}"), "exercised").await?;
    drop(ranks);

    let mut ranks = start(
        "eth0,eth1",
        [
            "0/2 at 10.0.0.1",
            "0/2 at 10.0.0.2",
            "1/2 at 10.1.0.1",
            "1/2 at 10.1.0.2",
        ],
    )
    .await?;
    order(&mut ranks, &format!("exercise {LARGE}"), "exercised").await?;
    shell("", "ip link set eth0 down; ip link set eth1 down").await?;
    order(&mut ranks, "failed", "is frozen or cut off").await
}

async fn order(ranks: &mut [Child], order: &str, answer: &str) -> Outcome {
    for rank in &mut *ranks {
        rank.write_line(order).await?;
    }
    for rank in ranks {
        expect(rank, answer).await?;
    }
    Ok(())
}

async fn idle_host(_: Row) -> Outcome {
    println!("up");
    std::future::pending().await
}

async fn rank_on_a_host(row: Row) -> Outcome {
    let builder = Group::builder()
        .timeout(short_limit(row))
        .join_timeout(NEVER);
    let group = match builder.join().await {
        Ok(group) => group,
        Err(error) => {
            println!("{error}");
            return Ok(());
        }
    };
    let address = group.endpoint().address();
    println!("{}/{} at {address}", group.local_rank(), group.local_size());
    obey(group).await
}
