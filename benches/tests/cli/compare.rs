//! The whole comparison, made as short as it can be.

use std::fs;

use crate::process::{Program, turn};

#[test]
fn every_contender_is_in_the_table_and_the_plots() {
    let (_turn, out) = (turn(), tempfile::tempdir().unwrap());
    let printed = Program::start(&format!(
        "compare --provider tcp --only paths,plots --runs 1 --shorten 100000 --size 1k --out {}",
        out.path().display()
    ))
    .output();
    let read = |name| fs::read_to_string(out.path().join(name)).unwrap();
    assert_eq!(read("table.md"), printed);
    for path in ["raw", "tokio", "stream", "tokio-tcp", "ucx_perftest"] {
        assert!(printed.contains(&format!("| `{path}` |")), "{printed}");
        for plot in ["latency-tcp.svg", "bandwidth-tcp.svg"] {
            assert!(
                read(plot).lines().any(|line| line == path),
                "{plot}: {path}"
            );
        }
    }
    for text in [
        "| `fi_pingpong` |",
        "| `grpc-tcp` |",
        "coalesced",
        "1 MiB read",
    ] {
        assert!(printed.contains(text), "{printed}");
    }
}
