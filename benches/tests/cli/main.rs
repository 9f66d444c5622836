//! The binary from end to end, on loopback. Nothing here depends on how fast it runs.

mod allreduce;
mod bench;
mod check;
mod compare;
mod gpu;
mod info;
mod load;
mod one_sided;
mod pages;
mod process;

use std::io::Write;
use std::net::TcpStream;

use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::process::{Program, eventually, is_running, number, status, turn};

/// A run that outlasts any test, in little memory.
const ENDLESS: &str = "rate --provider tcp;ofi_rxm --via raw --iters 100000000";

fn assert_close(left: f64, right: f64) {
    assert!((left / right - 1.0).abs() < 1e-9, "{left} is not {right}");
}

fn check_figures(row: &Value) {
    assert!(number(row, "p50_ns") <= number(row, "p99_ns"));
    let bytes_per_s = number(row, "msgs_per_s") * number(row, "size");
    assert_close(number(row, "bytes_per_s"), bytes_per_s);
    assert!(row["initiator_cpu_ns"].is_u64() && row["target_cpu_ns"].is_u64());
}

/// The binary itself checks that the data arrived. The larger size is above every inject size.
fn check_raw(provider: &str, endpoint: &str, ops: &[&str]) {
    let _turn = turn();
    for &op in ops {
        for (mode, iters) in [("latency", 20), ("rate", 64)] {
            let (sizes, expected) = match op {
                "atomic" => ("8", &[8][..]),
                _ => ("64,100k", &[64, 102_400][..]),
            };
            let rows = Program::start(&format!(
                "{mode} --provider {provider} --endpoint {endpoint} --op {op} --via raw \
                 --size {sizes} --iters 20 --json"
            ))
            .json();
            assert_eq!(rows.len(), expected.len());
            for (row, &size) in rows.iter().zip(expected) {
                let fields = ["benchmark", "provider", "endpoint", "op", "via"];
                let labels = fields.map(|field| row[field].as_str().unwrap());
                assert_eq!(labels, [mode, provider, endpoint, op, "raw"]);
                assert_eq!([&row["size"], &row["iters"]], [size, iters]);
                let transport = row["transport"].as_str().unwrap();
                assert!(transport.starts_with(&format!("{provider} {endpoint}")));
                assert_eq!(transport.ends_with("wait fd"), provider != "shm");
                check_figures(row);
            }
        }
    }
}

/// Each of our paths, each mode and a size on either side of injection come up once for each operation.
fn check_library(provider: &str, endpoint: &str, ops: &[&str]) {
    let _turn = turn();
    for &op in ops {
        for (via, mode, size) in [("executor", "latency", "64"), ("tokio", "rate", "100k")] {
            let size = if op == "atomic" { "8" } else { size };
            let rows = Program::start(&format!(
                "{mode} --provider {provider} --endpoint {endpoint} --op {op} --via {via} \
                 --size {size} --iters 20 --json"
            ))
            .json();
            assert_eq!(rows.len(), 1);
            assert_eq!([&rows[0]["op"], &rows[0]["via"]], [op, via]);
            let transport = rows[0]["transport"].as_str().unwrap();
            assert!(transport.starts_with(&format!("{provider} {endpoint}")));
            check_figures(&rows[0]);
        }
    }
}

#[test]
fn library_on_tcp_rxm_and_shm() {
    check_library("tcp", "msg", &["send", "write", "read"]);
    for provider in ["tcp;ofi_rxm", "local", "shm"] {
        check_library(
            provider,
            "rdm",
            &["send", "tagged", "write", "read", "atomic"],
        );
    }
}

#[test]
fn services_on_tcp_shm_and_the_socket() {
    let _turn = turn();
    let carriers = [
        ("tcp", "tcp msg"),
        ("local", "local rdm"),
        ("shm", "shm rdm"),
        ("socket", "frames on kernel TCP"),
    ];
    for (provider, carrier) in carriers {
        for (mode, size) in [("latency", "64"), ("rate", "300k")] {
            let rows = Program::start(&format!(
                "{mode} --provider {provider} --via grpc-tcp,grpc,stream,channel,channel-flushed \
                 --size {size} --iters 20 --json"
            ))
            .json();
            assert_eq!(rows.len(), 5);
            assert_eq!(rows[0]["transport"], "tonic on kernel TCP");
            for row in &rows[1..] {
                assert!(
                    row["transport"].as_str().unwrap().contains(carrier),
                    "{row}"
                );
                check_figures(row);
            }
        }
    }
}

#[test]
fn an_echo_takes_more_links_than_tasks_and_more_tasks_than_links() {
    let _turn = turn();
    for (setting, paths) in [
        (
            "--links 20 --tasks 3 --size 4k",
            "raw,executor,stream,tcp-beside-fabric",
        ),
        (
            "--provider shm --tasks 30 --policy sleeping --workers 2",
            "raw,tokio",
        ),
    ] {
        let rows =
            Program::start(&format!("echo {setting} --via {paths} --iters 100 --json")).json();
        let measured: Vec<_> = rows
            .iter()
            .map(|row| row["via"].as_str().unwrap())
            .collect();
        assert_eq!(measured.join(","), paths);
        rows.iter().for_each(check_figures);
    }
    for (args, reason) in [
        ("--provider shm --links 2", "needs --endpoint msg"),
        ("--via stream --tasks 2", "a link for each task"),
        ("--via channel", "has no echo"),
        ("--tasks 0", "--tasks"),
    ] {
        Program::start(&format!("echo {args}")).fails_with(reason);
    }
}

#[test]
fn raw_on_tcp() {
    check_raw("tcp", "msg", &["send", "write", "read"]);
}

#[test]
fn raw_on_rxm() {
    let ops = ["send", "tagged", "write", "read", "atomic"];
    check_raw("tcp;ofi_rxm", "rdm", &ops);
}

#[test]
fn raw_on_shm() {
    for provider in ["local", "shm"] {
        check_raw(
            provider,
            "rdm",
            &["send", "tagged", "write", "read", "atomic"],
        );
    }
}

#[test]
fn the_bare_ring_carries_small_and_large_messages() {
    let _turn = turn();
    for mode in ["latency", "rate"] {
        let rows = Program::start(&format!(
            "{mode} --via ring --size 64,300k --iters 64 --json"
        ))
        .json();
        assert_eq!(rows.len(), 2);
        rows.iter().for_each(check_figures);
    }
}

#[test]
fn paths_are_compared_with_the_first() {
    let _turn = turn();
    let args = "bandwidth --via tokio-tcp,raw-no-fd --size 4k --iters 100 --runs 2 --json";
    let [first, second] = &Program::start(args).json()[..] else {
        panic!("expected a line for each path");
    };
    assert_eq!([&first["via"], &second["via"]], ["tokio-tcp", "raw-no-fd"]);
    assert_eq!(second["baseline"], "tokio-tcp");
    assert_eq!(second["runs"], 2);
    assert!(second["transport"].to_string().contains("no wait object"));
    for row in [first, second] {
        check_figures(row);
        for (ratio, figure) in [("p50_ratio", "p50_ns"), ("rate_ratio", "msgs_per_s")] {
            let expected = number(row, figure) / number(first, figure);
            assert_close(number(row, ratio), expected);
        }
    }
}

#[test]
fn the_table_has_a_line_for_each_size() {
    let _turn = turn();
    let table =
        Program::start("latency --via tokio-tcp --size 512..2k --iters 20 --cores any").output();
    let lines = table.lines().skip_while(|line| !line.contains("p50 us"));
    let size = |line: &str| line.split("tokio-tcp").next().unwrap().trim().to_owned();
    let sizes: Vec<_> = lines.skip(1).map(size).collect();
    assert_eq!(sizes, ["512 B", "1 KiB", "2 KiB"], "{table}");
}

#[test]
fn a_listener_ignores_a_stranger_and_serves_a_whole_session() {
    let _turn = turn();
    let (listener, address) = Program::listen();
    let mut stranger = TcpStream::connect(&address).unwrap();
    stranger.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let args = format!("latency --connect {address} --via raw,tokio-tcp --iters 20 --json");
    let rows = Program::start(&args).json();
    assert_eq!(rows.len(), 2);
    rows.iter().for_each(check_figures);
    assert_eq!(listener.output(), "");
}

#[test]
fn bad_input_says_what_is_wrong() {
    let _turn = turn();
    for (args, reason) in [
        ("--size 4q", "whole number"),
        ("--size 64,1G", "at most 256 MiB"),
        ("--iters 0", "--iters"),
        ("--iters 9999999999", "at most 100000000"),
        ("--op atomic --size 64", "--size must be 8"),
        ("--op read --via raw,tokio-tcp", "only --op send"),
        ("--posted-tags 5", "needs --op tagged"),
        ("--memory cuda", "needs --op write"),
        ("--op read --memory cuda --via raw", "only --memory host"),
        ("--op read --memory host,host,host", "one place or two"),
        ("--op read --via copy", "needs --memory cuda"),
        ("--provider nonesuch", "providers that have it: "),
        ("--provider shm --endpoint msg", "no provider `shm`"),
        ("--connect 127.0.0.1", "HOST:PORT"),
    ] {
        Program::start(&format!("latency {args}")).fails_with(reason);
    }
    let (_listener, address) = Program::listen();
    Program::start(&format!("latency --listen {address}")).fails_with("in use");
}

#[test]
fn a_dead_worker_ends_the_run() {
    let _turn = turn();
    let bench = Program::start(ENDLESS);
    let workers = bench.workers(2);
    kill_process(workers[1], Signal::KILL).unwrap();
    bench.fails_with("SIGKILL");
    assert!(!is_running(workers[0]));
}

#[test]
fn a_killed_listener_leaves_no_worker_on_either_side() {
    let _turn = turn();
    let (listener, address) = Program::listen();
    let bench = Program::start(&format!("{ENDLESS} --connect {address}"));
    let (target, initiator) = (listener.workers(1)[0], bench.workers(1)[0]);
    drop(listener);
    bench.fails_with("the peer went away");
    assert!(!is_running(initiator));
    eventually("the orphan to end", || (!is_running(target)).then_some(()));
}

#[test]
fn a_run_has_a_time_limit() {
    let _turn = turn();
    Program::start(&format!("{ENDLESS} --timeout 1")).fails_with("raise --timeout");
}

#[test]
fn each_worker_has_a_core_of_its_own() {
    let _turn = turn();
    let bench = Program::start(ENDLESS);
    let core = |pid| status(pid, "Cpus_allowed_list").unwrap().parse().unwrap();
    let cores: Vec<usize> = bench.workers(2).into_iter().map(core).collect();
    let mask = rustix::thread::sched_getaffinity(None).unwrap();
    assert!(cores.iter().all(|&core| mask.is_set(core)));
    assert_eq!(cores[0] != cores[1], mask.count() > 1);
}
