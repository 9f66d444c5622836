//! `halo`, `epochs` and `ringpong`. The binary itself checks the payloads.

use crate::process::{Program, turn};
use crate::{assert_close, number};

const BRIEF: &str = "--iters 3 --batches 2";

#[test]
fn halo_compares_each_path_with_the_first() {
    let _turn = turn();
    for (provider, size) in [("local", "64"), ("shm", "64"), ("tcp;ofi_rxm", "100k")] {
        let rows = Program::start(&format!(
            "halo --provider {provider} --size {size} {BRIEF} --json"
        ))
        .json();
        let paths: Vec<_> = rows.iter().map(|row| &row["via"]).collect();
        assert_eq!(paths, ["raw", "opposites", "lone", "raw-ready"]);
        for row in &rows {
            assert!(row["transport"].as_str().unwrap().starts_with(provider));
            let ratio = number(row, "step_ns") / number(&rows[0], "step_ns");
            assert_close(number(row, "step_ratio"), ratio);
        }
    }
}

#[test]
fn epochs_are_compared_with_tagged_messages() {
    let _turn = turn();
    let choice = "-r atomic -d am -c counter --provider shm";
    let rows = Program::start(&format!(
        "epochs {choice} --puts 3 --size 4,8k {BRIEF} --json"
    ))
    .json();
    let protocols: Vec<_> = rows.iter().map(|row| &row["protocol"]).collect();
    assert_eq!(protocols, ["atomic/am/counter"; 2]);
    for row in &rows {
        assert_close(
            number(row, "ratio"),
            number(row, "put_ns") / number(row, "tagged_ns"),
        );
        assert!(row["put_margin_ns"].is_f64() && row["tagged_margin_ns"].is_f64());
    }
}

#[test]
fn epochs_completes_a_partial_choice() {
    let _turn = turn();
    for (choice, protocol) in [
        ("-r AM -d none", "am/none/cq_data"),
        ("-c order", "tag/cq_data/order"),
    ] {
        let table =
            Program::start(&format!("epochs {choice} --puts 128 --size 4 {BRIEF}")).output();
        let line: Vec<_> = table.lines().nth(2).unwrap().split_whitespace().collect();
        assert_eq!(line[..4], [protocol, "128", "4", "B"], "{table}");
    }
}

#[test]
fn ringpong_has_a_line_for_each_count_and_size() {
    let _turn = turn();
    let args = "ringpong --provider shm --slots 1,8 --size 4,64k --iters 20 --batches 2 --json";
    let rows = Program::start(args).json();
    let points: Vec<_> = rows
        .iter()
        .map(|row| [number(row, "slots"), number(row, "size")])
        .collect();
    assert_eq!(
        points,
        [[1.0, 4.0], [1.0, 65_536.0], [8.0, 4.0], [8.0, 65_536.0]]
    );
    for row in &rows {
        number(row, "latency_ns");
        assert_close(
            number(row, "bytes_per_s"),
            number(row, "msgs_per_s") * number(row, "size"),
        );
    }
}

#[test]
fn bad_choices_say_why() {
    let _turn = turn();
    for (args, reason) in [
        ("epochs -d tag -c order", "needs a cq_data close"),
        ("epochs -c fence", "it needs fences, which sockets has"),
        ("epochs -r fence", "there are am, tag, atomic"),
        ("epochs -d none -c delivery", "must count the puts"),
        ("epochs --puts 256", "at most 128"),
        ("epochs --size 1G", "exceed 1 GiB"),
        (
            "epochs --provider nothing",
            "there is no provider `nothing`",
        ),
        ("halo --size 6", "a multiple of 4"),
        (
            "ringpong --provider shm --slots 5000 --size 4",
            "5000 slots are outside",
        ),
    ] {
        Program::start(args).fails_with(reason);
    }
}
