//! Situations that have broken other libraries. `GUARANTEES.md` leads from each guarantee to its cases.

mod book;
mod children;
mod crowds;
mod cut;
mod cut_jobs;
mod cut_openings;
mod cut_streams;
mod cut_transfers;
mod dead_peers;
mod exhaustion;
mod exit;
pub(super) mod fate;
mod footprint;
mod hosts;
mod keep_alive;
mod kills;
mod operation;
mod pressure;
mod same_host;
mod silence;
mod wakeups;

use std::time::Duration;

use fabric_async::Capabilities;

use crate::harness::{Case, Role, Row, Suite, is_full_size, reliable};

pub(super) const CASES: &[&[Case]] = &[
    book::CASES,
    children::APART_CASES,
    crowds::CASES,
    cut_jobs::CASES,
    cut_openings::CASES,
    cut_transfers::CASES,
    dead_peers::APART_CASES,
    exhaustion::APART_CASES,
    exit::CASES,
    footprint::APART_CASES,
    hosts::CASES,
    keep_alive::APART_CASES,
    keep_alive::CASES,
    kills::CASES,
    pressure::CASES,
    same_host::APART_CASES,
    same_host::CASES,
    silence::CASES,
    wakeups::CASES,
];
/// These run on the bare socket too.
pub(super) const STREAM_CASES: &[&[Case]] = &[cut_streams::CASES];
pub(super) const ROLES: &[&[Role]] = &[
    children::APART_ROLES,
    dead_peers::APART_ROLES,
    dead_peers::ROLES,
    exhaustion::APART_ROLES,
    exit::ROLES,
    fate::ROLES,
    footprint::APART_ROLES,
    keep_alive::APART_ROLES,
    same_host::APART_ROLES,
    same_host::ROLES,
    silence::ROLES,
];

const TABLE: &str = include_str!("../../../../book/src/tables/faults.md");
/// The time limit of what must succeed.
const PATIENT: Duration = Duration::from_secs(20);

/// The rows that need no emulated guest, where these cases take long, and that one too in its long run.
fn native(row: &Row) -> bool {
    row.suite != Suite::Verbs || in_long_run(row)
}

/// The rows on which nothing reaches a peer that makes no progress. A card works without it.
fn needs_its_peer(row: &Row) -> bool {
    row.suite != Suite::Verbs
}

/// As in `make test-verbs-long`.
fn in_long_run(row: &Row) -> bool {
    row.suite == Suite::Verbs && is_full_size()
}

/// The rows on which a provider's own conduct shows. The imitations would only repeat rxm's.
fn software(row: &Row) -> bool {
    row.suite == Suite::Software && !row.is_socket() || in_long_run(row)
}

fn reliable_software(row: &Row) -> bool {
    software(row) && reliable(row)
}

/// No tag, and one where the row has tags.
fn tags_of(row: Row) -> impl Iterator<Item = Option<u64>> {
    let tag = row.has(Capabilities::TAGGED).then_some(Some(7));
    [None].into_iter().chain(tag)
}
