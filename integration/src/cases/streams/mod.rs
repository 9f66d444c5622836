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
mod exit;
mod fallback;
mod footprint;
mod fork;
mod like_tcp;
mod mock;
mod plain;
mod pods;
mod readiness;
mod remote_memory;
mod rendezvous_buffers;
mod settings;
pub(super) mod support;
mod upgrades;
mod wakers;
mod watchers;
mod wrong_keys;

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
    exit::CASES,
    fallback::CASES,
    footprint::APART_CASES,
    fork::APART_CASES,
    like_tcp::CASES,
    rendezvous_buffers::CASES,
    plain::CASES,
    pods::APART_CASES,
    readiness::CASES,
    remote_memory::CASES,
    settings::CASES,
    upgrades::CASES,
    wakers::CASES,
    watchers::CASES,
    wrong_keys::CASES,
];
pub(super) const ROLES: &[&[Role]] = &[
    apart::ROLES,
    bytes::ROLES,
    choice::APART_ROLES,
    dead_peers::APART_ROLES,
    exit::ROLES,
    footprint::APART_ROLES,
    pods::APART_ROLES,
    pods::ROLES,
    remote_memory::ROLES,
    settings::ROLES,
    fork::APART_ROLES,
    like_tcp::ROLES,
    rendezvous_buffers::ROLES,
];
