//! The binary from end to end, on loopback. It checks its payloads itself.

#[path = "../../../benches/tests/cli/process.rs"]
mod process;

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::process::{Program, eventually, is_running, number, turn};

/// Starts a soak on shm and waits for traffic. Returns it, its server and its client.
fn start_soak(args: &str) -> (Program, Pid, Pid) {
    let args = format!("--provider shm --clients 1 --replace-every 4000000000 --seed 1 {args}");
    let soak = Program::start(&args);
    let progress = soak.stderr_line();
    assert!(progress.contains("checked"), "{progress}");
    let is_server = |pid: &Pid| {
        let command = fs::read_to_string(format!("/proc/{}/cmdline", pid.as_raw_nonzero()));
        command.unwrap().contains(r#""server":null"#)
    };
    let (servers, clients): (Vec<_>, Vec<_>) = soak.children().into_iter().partition(is_server);
    assert!(has_shm_files(servers[0]) && has_shm_files(clients[0]));
    (soak, servers[0], clients[0])
}

fn has_shm_files(pid: Pid) -> bool {
    let prefix = format!("{}:", pid.as_raw_nonzero());
    let mut names = (fs::read_dir("/dev/shm").unwrap()).map(|entry| entry.unwrap().file_name());
    names.any(|name| name.to_string_lossy().starts_with(&prefix))
}

fn assert_gone(workers: [Pid; 2]) {
    for pid in workers {
        eventually("a worker's exit", || (!is_running(pid)).then_some(()));
        assert!(!has_shm_files(pid));
    }
}

#[test]
fn soak_checks_every_kind_of_flow_while_clients_are_killed() {
    let _turn = turn();
    let everywhere = ["endpoint", "tags", "endpoint-memory", "stream", "channel"];
    for (provider, own) in [
        ("local", &[][..]),
        ("shm", &[]),
        ("tcp", &["connection", "connection-memory"]),
    ] {
        let rows = Program::start(&format!(
            "--provider {provider} --seconds 2 --clients 2 --pause 5 --replace-every 400 \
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
        if provider != "tcp" {
            number(row, "atomics");
        }
    }
}

#[test]
fn soak_fails_if_a_client_stalls_and_leaves_nothing_behind() {
    let (soak, server, client) = start_soak("--seconds 39 --stall 5");
    kill_process(client, Signal::STOP).unwrap();
    soak.fails_with("stalled");
    assert_gone([server, client]);
}

#[test]
fn soak_fails_if_the_server_dies() {
    let (soak, server, client) = start_soak("--seconds 39");
    kill_process(server, Signal::KILL).unwrap();
    soak.fails_with("with --seed 1");
    assert_gone([server, client]);
}

#[test]
fn a_soak_that_is_killed_leaves_nothing_behind() {
    let (soak, server, client) = start_soak("--seconds 39");
    drop(soak);
    assert_gone([server, client]);
}

#[test]
fn soak_refuses_bad_input() {
    Program::start("--seconds 0").fails_with("invalid value");
    Program::start("--provider udp --only connection").fails_with("has no connection flows");
    Program::start("--provider nonesuch").fails_with("no provider named nonesuch");
}
