//! `fabric-bench soak`. It checks its payloads itself.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::number;
use crate::process::{Bench, eventually, is_running, turn};

/// A soak on shm that is under way, its server and its client.
fn under_way(args: &str) -> (Bench, Pid, Pid) {
    let args =
        format!("soak --provider shm --clients 1 --replace-every 4000000000 --seed 1 {args}");
    let bench = Bench::start(&args);
    let progress = bench.remark();
    assert!(progress.contains("checked"), "{progress}");
    let is_server = |pid: &Pid| {
        let command = fs::read_to_string(format!("/proc/{}/cmdline", pid.as_raw_nonzero()));
        command.unwrap().contains(r#""server":null"#)
    };
    let (servers, clients): (Vec<_>, Vec<_>) = bench.children().into_iter().partition(is_server);
    assert!(has_shm_files(servers[0]) && has_shm_files(clients[0]));
    (bench, servers[0], clients[0])
}

fn has_shm_files(pid: Pid) -> bool {
    let prefix = format!("{}:", pid.as_raw_nonzero());
    let mut names = (fs::read_dir("/dev/shm").unwrap()).map(|entry| entry.unwrap().file_name());
    names.any(|name| name.to_string_lossy().starts_with(&prefix))
}

fn assert_gone(members: [Pid; 2]) {
    for pid in members {
        eventually("a member's end", || (!is_running(pid)).then_some(()));
        assert!(!has_shm_files(pid));
    }
}

#[test]
fn soak_checks_every_kind_of_flow_while_clients_are_killed() {
    let _turn = turn();
    let everywhere = ["endpoint", "tags", "endpoint-memory", "stream", "channel"];
    for (provider, own) in [
        ("shm", &[][..]),
        ("tcp", &["connection", "connection-memory"]),
    ] {
        let rows = Bench::start(&format!(
            "soak --provider {provider} --seconds 2 --clients 2 --pause 5 --replace-every 400 \
             --stall 30 --seed 1 --json"
        ))
        .json();
        let [row] = &rows[..] else { panic!("{rows:?}") };
        assert_eq!([&row["benchmark"], &row["provider"]], ["soak", provider]);
        for kind in everywhere.iter().chain(own) {
            number(&row["checked"], kind);
        }
        for field in ["bytes", "cancelled", "links", "killed", "left"] {
            number(row, field);
        }
        // tcp has them only through rxm, before libfabric 2.
        if provider == "shm" {
            number(row, "atomics");
        }
    }
}

#[test]
fn soak_fails_if_a_client_stalls_and_leaves_nothing_behind() {
    let (bench, server, client) = under_way("--seconds 39 --stall 5");
    kill_process(client, Signal::STOP).unwrap();
    bench.fails_with("stalled");
    assert_gone([server, client]);
}

#[test]
fn soak_fails_if_the_server_dies() {
    let (bench, server, client) = under_way("--seconds 39");
    kill_process(server, Signal::KILL).unwrap();
    bench.fails_with("with --seed 1");
    assert_gone([server, client]);
}

#[test]
fn soak_that_is_killed_leaves_nothing_behind() {
    let (bench, server, client) = under_way("--seconds 39");
    drop(bench);
    assert_gone([server, client]);
}

#[test]
fn soak_refuses_bad_input() {
    Bench::start("soak --seconds 0").fails_with("invalid value");
    Bench::start("soak --provider udp --only connection").fails_with("has no connection flows");
    Bench::start("soak --provider nonesuch").fails_with("no provider named nonesuch");
}
