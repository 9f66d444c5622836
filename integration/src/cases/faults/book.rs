//! Checks that every test named in `integration/GUARANTEES.md` exists.

use std::collections::HashSet;

use anyhow::ensure;

use super::software;
use crate::harness::{Outcome, Row, cases, tcp};

cases! {
    |row| software(row) && tcp(row) => [every_test_that_the_guarantees_name_exists],
}

const GUARANTEES: &str = include_str!("../../../GUARANTEES.md");

async fn every_test_that_the_guarantees_name_exists(row: Row) -> Outcome {
    let cases = Row::all_with_socket(row.suite).flat_map(crate::cases::on);
    let known: HashSet<_> = cases
        .filter_map(|case| case.name.rsplit("::").next())
        .collect();
    let mut guarantees = 0;
    let tables = GUARANTEES.split("\n\n");
    for table in tables.filter(|table| table.starts_with("| Guarantee | Tests |")) {
        for line in table.lines().skip(2) {
            let tests = line.split('|').nth(2).unwrap_or_default();
            for name in tests.split(',').map(|name| name.trim().trim_matches('`')) {
                ensure!(known.contains(name), "there is no test {name:?}, in {line}");
            }
            guarantees += 1;
        }
    }
    ensure!(guarantees > 0, "the tables were not found");
    Ok(())
}
