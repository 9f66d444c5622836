//! A job on two hosts, which are network namespaces joined by two links.

use anyhow::{Context, ensure};
use fabric_async::job::Group;

use super::remote::{REDUCED, expect, obey};
use super::{LARGE, NEVER, shm, short_limit};
use crate::harness::network::{cut_off, on_the_near_host, start_far};
use crate::harness::{Child, Outcome, Row, cases, roles};

cases! {
    shm => [ranks_on_two_hosts_spread_over_interfaces_and_notice_a_cut],
}

roles![near_host, idle_host, rank_on_a_host];

async fn ranks_on_two_hosts_spread_over_interfaces_and_notice_a_cut(row: Row) -> Outcome {
    on_the_near_host(row, "near_host").await
}

async fn near_host(row: Row) -> Outcome {
    let mut far = start_far(row, "idle_host")?;
    expect(&mut far, "up").await?;
    let hosts = [
        String::new(),
        format!("nsenter --net --target {}", far.id()),
    ];

    let start = async |interfaces: &str, expected: [&str; 4]| {
        let mut ranks = Vec::new();
        for rank in 0..4 {
            // Nothing but the test's own links exists in here.
            let launcher = format!(
                "{} env -u FI_TCP_IFACE RANK={rank} WORLD_SIZE=4 \
                 FABRIC_ASYNC_RENDEZVOUS=198.18.1.1:7471 FABRIC_ASYNC_INTERFACES={interfaces}",
                hosts[rank % 2]
            );
            let launcher = Vec::from_iter(launcher.split_whitespace());
            ranks.push(Child::launch(row, "rank_on_a_host", &launcher)?);
        }
        for (rank, words) in ranks.iter_mut().zip(expected) {
            expect(rank, words).await?;
        }
        anyhow::Ok(ranks)
    };
    start("lo", ["several hosts"; 4]).await?;

    // Left to themselves, all take the interface on which they met.
    let on_one = [
        "0/2 at 198.18.1.1",
        "0/2 at 198.18.1.2",
        "1/2 at 198.18.1.1",
        "1/2 at 198.18.1.2",
    ];
    let mut ranks = start("", on_one).await?;
    order(&mut ranks, &format!("exercise {LARGE}"), "exercised").await?;
    order(&mut ranks, "compare", "] on local").await?;
    // Between the hosts, a large all-reduce moves its data once each way, however many ranks each host has.
    let before = bytes_sent()?;
    order(&mut ranks, "reduce", "reduced").await?;
    let sent = bytes_sent()? - before;
    ensure!(
        (REDUCED..REDUCED * 5 / 4).contains(&sent),
        "{sent} bytes were sent"
    );
    drop(ranks);

    let on_both = [
        "0/2 at 198.18.0.1",
        "0/2 at 198.18.0.2",
        "1/2 at 198.18.1.1",
        "1/2 at 198.18.1.2",
    ];
    let mut ranks = start("eth0,eth1", on_both).await?;
    order(&mut ranks, &format!("exercise {LARGE}"), "exercised").await?;
    cut_off(&far).await?;
    order(&mut ranks, "failed", "is frozen or cut off").await
}

/// What this host has sent to the other.
fn bytes_sent() -> anyhow::Result<usize> {
    let table = std::fs::read_to_string("/proc/net/dev")?;
    let links = table.lines().filter(|line| line.contains("eth"));
    links
        .map(|line| {
            Ok(line
                .split_whitespace()
                .nth(9)
                .context("no count")?
                .parse::<usize>()?)
        })
        .sum()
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
