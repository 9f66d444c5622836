//! Regions, reads, writes, immediate data and atomics.

mod atomics;
mod immediates;
mod keys;
mod lifetimes;
mod model;
mod processes;
mod raw;
mod regions;
mod transfers;

use std::fmt::Debug;
use std::time::Duration;

use fabric_async::{Access, Capabilities, Error, ErrorKind, ForeignMemory, Region, RemoteRegion};
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::harness::{Case, End, Role, Row};

pub(super) const CASES: &[&[Case]] = &[
    regions::CASES,
    lifetimes::CASES,
    keys::CASES,
    transfers::CASES,
    immediates::CASES,
    atomics::CASES,
    processes::CASES,
    raw::CASES,
];
pub(super) const ROLES: &[&[Role]] = &[processes::ROLES];

pub(super) const TABLE: &str = include_str!("../../../../book/src/tables/memory.md");
const PAGE: usize = 4096;
/// The time limit of what must succeed.
const PATIENT: Duration = Duration::from_secs(30);
/// The time limit of what can never complete.
const BRIEF: Duration = Duration::from_millis(100);

fn has_atomics(row: &Row) -> bool {
    row.has(Capabilities::ATOMIC)
}

/// A time limit that is brief only if the book's `promise` says that it will run out.
fn limit_for(promise: &str, sign_of_a_hang: &str) -> Duration {
    if promise.contains(sign_of_a_hang) {
        BRIEF
    } else {
        PATIENT
    }
}

/// An initiator, a target, and `len` bytes of the target's that may be read and written.
async fn exposed(row: Row, len: usize) -> anyhow::Result<(End, End, Region)> {
    let (a, b) = row.pair().await?;
    let region = b.register(len, Access::READ_WRITE).await?;
    Ok((a, b, region))
}

/// All of `remote`, whatever the link's own time limit.
pub(super) async fn read_all(end: &End, remote: RemoteRegion) -> fabric_async::Result<Vec<u8>> {
    let read = end.peer.read(Vec::with_capacity(remote.len()), remote);
    Ok(read.timeout(PATIENT).await?)
}

/// A length that has to be split, on the providers whose largest message is within reach.
fn beyond_one_message(end: &End) -> usize {
    end.domain().provider().max_message_size().min(8 << 20) + PAGE + 3
}

/// Waits for a change in memory, which no event announces.
pub(super) async fn until(mut has_changed: impl FnMut() -> bool) {
    while !has_changed() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

#[track_caller]
pub(super) fn assert_fails<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind) {
    let error = result.map_err(Into::into).expect_err("it should fail");
    assert_eq!(error.kind(), kind, "{error}");
}

/// Like `assert_eq`, without printing megabytes.
#[track_caller]
pub(super) fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    assert!(
        found == expected,
        "of {} bytes, the first to differ is at {:?}",
        found.len(),
        found.iter().zip(expected).position(|(a, b)| a != b)
    );
}

/// Tells when the owner of some foreign memory is dropped.
struct Watch(oneshot::Receiver<()>);

impl Watch {
    fn over(mut bytes: Vec<u8>) -> (ForeignMemory, Self) {
        let (sender, receiver) = oneshot::channel();
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the owner has the only handle to the bytes, and moving it leaves them in place.
        let memory = unsafe { ForeignMemory::new(start, len, (bytes, sender)) };
        (memory, Self(receiver))
    }

    fn is_kept(&mut self) -> bool {
        self.0.try_recv() == Err(TryRecvError::Empty)
    }

    async fn dropped(self) {
        self.0.await.expect_err("nothing is ever sent");
    }
}
