//! `fabric-bench load`. Its client checks every reply itself.

use crate::process::{Program, turn};
use crate::{assert_close, number};

#[test]
fn load_compares_each_transport_with_tokio_tcp() {
    let (_turn, out) = (turn(), tempfile::tempdir().unwrap());
    let args = format!(
        "load --rate 200,2000 --seconds 0.05 --json --out {}",
        out.path().display()
    );
    let rows = Program::start(&args).json();
    let transports = rows.iter().map(|row| row["transport"].as_str().unwrap());
    assert_eq!(
        Vec::from_iter(transports),
        ["tokio-tcp", "socket", "tcp", "local"].repeat(2)
    );
    for row in &rows[4..] {
        let latencies = ["p50_ns", "p99_ns", "p999_ns"].map(|name| number(row, name));
        assert!(
            latencies[0] > 0.0 && latencies.is_sorted() && number(row, "client_cpu") > 0.0,
            "{row}"
        );
        assert_close(
            number(row, "server_cpu_ratio"),
            number(row, "server_cpu") / number(&rows[4], "server_cpu"),
        );
    }
    assert!(
        std::fs::read_to_string(out.path().join("load-cost.svg"))
            .unwrap()
            .contains("calls a second")
    );
}

#[test]
fn load_refuses_bad_input() {
    Program::start("load --seconds 0").fails_with("from 1 to");
    Program::start("load --seconds nan").fails_with("no time");
    Program::start("load --size 1..8").fails_with("one size");
    Program::start("load --provider nonesuch --seconds 0.01").fails_with("no provider matches");
}
