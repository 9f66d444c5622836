//! Byte streams, their listeners and channels, on every reliable row and on the bare socket.

mod addresses;
pub(super) mod apart;
mod bad_channels;
mod bad_frames;
mod bad_handshakes;
mod bytes;
mod channels;
mod choice;
mod closing;
mod dead_peers;
mod executors;
mod fallback;
mod footprint;
mod mock;
mod plain;
mod remote_memory;
pub(super) mod support;
mod upgrades;

use crate::harness::{Case, Role};

pub(super) const CASES: &[&[Case]] = &[
    addresses::CASES,
    bad_channels::CASES,
    bad_frames::CASES,
    bad_handshakes::CASES,
    bytes::CASES,
    channels::CASES,
    choice::APART_CASES,
    choice::CASES,
    closing::CASES,
    dead_peers::APART_CASES,
    executors::CASES,
    fallback::CASES,
    footprint::APART_CASES,
    plain::CASES,
    remote_memory::CASES,
    upgrades::CASES,
];
pub(super) const ROLES: &[&[Role]] = &[
    apart::ROLES,
    bytes::ROLES,
    choice::APART_ROLES,
    closing::ROLES,
    dead_peers::APART_ROLES,
    footprint::APART_ROLES,
];
