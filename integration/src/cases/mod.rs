//! The cases, by subject.

mod connections;
#[cfg(feature = "cuda")]
mod cuda;
mod devices;
mod faults;
mod groups;
mod hardware;
mod matrix;
mod memory;
mod messages;
mod model;
mod one_sided;
mod pages;
mod streams;

use std::sync::LazyLock;

use crate::harness::{Case, Role, Row};

/// The cases that apply to `row`.
pub(crate) fn on(row: Row) -> impl Iterator<Item = &'static Case> {
    let streams = streams::CASES
        .iter()
        .chain(faults::STREAM_CASES)
        .chain(pages::CASES);
    let offered = on_fabrics()
        .filter(move |_| !row.is_socket())
        .chain(streams.copied().flatten());
    offered.filter(move |case| (case.applies)(&row))
}

fn on_fabrics() -> impl Iterator<Item = &'static Case> {
    let subjects = [
        connections::CASES,
        messages::CASES,
        memory::CASES,
        model::ALL,
        devices::CASES,
        #[cfg(feature = "cuda")]
        cuda::CASES,
        groups::CASES,
        one_sided::CASES,
        faults::CASES,
    ];
    matrix::CASES
        .iter()
        .chain(hardware::CASES)
        .chain(subjects.into_iter().flatten().copied().flatten())
}

pub(crate) fn roles() -> impl Iterator<Item = &'static Role> {
    let subjects = [
        connections::ROLES,
        messages::ROLES,
        memory::ROLES,
        #[cfg(feature = "cuda")]
        cuda::ROLES,
        streams::ROLES,
        groups::ROLES,
        one_sided::ROLES,
        pages::ROLES,
        faults::ROLES,
        &[hardware::ROLES],
    ];
    subjects.into_iter().flatten().copied().flatten()
}

/// Bytes that differ with `seed` and with their position, so that any misplacement shows.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 65_521;
    static TWO_PERIODS: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let period = (0..PERIOD).map(|at| (at.wrapping_mul(0x9E37_79B1) >> 16) as u8);
        period.collect::<Vec<_>>().repeat(2)
    });
    let period = &TWO_PERIODS[seed % PERIOD * 7919 % PERIOD..][..len.min(PERIOD)];
    let mut bytes = period.repeat(len.div_ceil(period.len().max(1)));
    bytes.truncate(len);
    bytes
}
