//! `fabric-bench allreduce`. Its ranks check their sums themselves.

use crate::process::{Program, turn};
use crate::{assert_close, number};

#[test]
fn allreduce_runs_on_the_library_and_on_mpich() {
    let _turn = turn();
    for provider in ["local", "tcp"] {
        let args = format!("allreduce --provider {provider} --size 8,1M --iters 3 --json");
        let rows = Program::start(&args).json();
        let labels = rows
            .iter()
            .map(|row| format!("{} {}", row["size"], row["via"]));
        let expected = [
            r#"8 "mpich""#,
            r#"8 "library""#,
            r#"1048576 "mpich""#,
            r#"1048576 "library""#,
        ];
        assert_eq!(Vec::from_iter(labels), expected);
        let ratio = number(&rows[1], "mean_ns") / number(&rows[0], "mean_ns");
        assert_close(number(&rows[1], "mean_ratio"), ratio);
    }
}

#[test]
fn the_other_collectives_run_on_more_ranks_than_cores() {
    let _turn = turn();
    let names = ["broadcast", "allgather", "reduce-scatter", "alltoall"];
    let args = format!(
        "allreduce --collective {} -n 3 --size 1K --iters 2 --json",
        names.join(",")
    );
    let rows = Program::start(&args).json();
    let expected = names.into_iter().flat_map(|name| [name; 2]);
    assert!(
        rows.iter().map(|row| &row["benchmark"]).eq(expected),
        "{rows:?}"
    );
}

#[test]
fn allreduce_refuses_bad_input() {
    Program::start("allreduce --size 12").fails_with("multiple of 8");
    Program::start("allreduce --via library --provider nonesuch").fails_with("no provider matches");
}
