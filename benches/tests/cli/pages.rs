//! `fabric-bench pages`. Its target checks the pages itself.

use crate::number;
use crate::process::{Program, turn};

#[test]
fn pages_reports_a_rate_for_each_size() {
    let _turn = turn();
    for provider in ["tcp", "local", "socket"] {
        let args =
            format!("pages --provider {provider} --page-size 1,32k --pages 40 --iters 1 --json");
        let rows = Program::start(&args).json();
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| number(row, "page_size"))),
            [1.0, 32768.0]
        );
        assert!(number(&rows[1], "bytes_per_s") > number(&rows[0], "bytes_per_s"));
    }
}

#[test]
fn pages_refuses_bad_input() {
    Program::start("pages --page-size 0").fails_with("at least one byte");
    Program::start("pages --page-size 1GiB").fails_with("from 1 to");
    Program::start("pages --provider nonesuch --pages 1").fails_with("no provider matches");
}
