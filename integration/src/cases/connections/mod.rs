//! Listeners, connections, the executor, and mixing with Tokio.

mod abandoned;
mod bad_input;
mod closing;
mod discovery;
mod executor;
mod handshakes;
mod idle;
mod listeners;
#[cfg(doctest)]
mod misuse;
mod mixing;
pub(super) mod support;
mod traits;

use crate::harness::{Case, Role};

pub(super) const CASES: &[&[Case]] = &[
    abandoned::CASES,
    bad_input::CASES,
    closing::CASES,
    discovery::CASES,
    executor::CASES,
    handshakes::CASES,
    idle::CASES,
    listeners::CASES,
    mixing::CASES,
];
pub(super) const ROLES: &[&[Role]] = &[closing::ROLES, listeners::ROLES];
