//! Messages on every kind of endpoint: peers, tags, receives and counters.

mod addresses;
mod after_shutdown;
pub(super) mod counters;
mod dead_peers;
mod departed;
mod endpoints;
mod handlers;
mod layouts;
mod metrics;
mod order;
mod oversized;
mod pools;
mod posted;
mod races;
mod readers;
mod sending;
mod tags;

use anyhow::Context;
use fabric_async::{
    Capabilities, Envelope, Error, ErrorKind, Filter, PostedReceive, ReceiveBuffers, Received,
    Target, Transfer,
};

use super::pattern;
use crate::harness::{Case, End, Link, Outcome, Role, Row, connectionless, reliable};

pub(super) const CASES: &[&[Case]] = &[
    addresses::CASES,
    counters::CASES,
    dead_peers::CASES,
    departed::CASES,
    endpoints::CASES,
    handlers::CASES,
    layouts::APART_CASES,
    after_shutdown::CASES,
    metrics::CASES,
    order::CASES,
    oversized::CASES,
    pools::CASES,
    posted::CASES,
    races::CASES,
    readers::CASES,
    sending::CASES,
    tags::CASES,
];
pub(super) const ROLES: &[&[Role]] = &[
    dead_peers::ROLES,
    departed::ROLES,
    layouts::APART_ROLES,
    after_shutdown::ROLES,
];

const BOOK: &str = include_str!("../../../../book/src/tables/receives.md");
pub(super) const KIB: usize = 1024;
pub(super) const MIB: usize = 1024 * KIB;

fn tagged(row: &Row) -> bool {
    row.has(Capabilities::TAGGED)
}

fn reliable_and_connectionless(row: &Row) -> bool {
    reliable(row) && connectionless(row)
}

fn multi_receive(row: &Row) -> bool {
    row.has(Capabilities::MULTI_RECV)
}

pub(super) fn peeks(row: &Row) -> bool {
    row.says_yes(BOOK, "Peeks")
}

pub(super) fn masks(row: &Row) -> bool {
    tagged(row) && row.says_yes(BOOK, "Tag masks")
}

/// Waits until a message that `filter` accepts has come and has no receive.
async fn peek_until_found(end: &End, filter: Filter) -> anyhow::Result<Envelope> {
    loop {
        match end.peek(filter).await? {
            Some(envelope) => return Ok(envelope),
            None => tokio::task::yield_now().await,
        }
    }
}

fn cancels(row: &Row) -> bool {
    row.says_yes(BOOK, "Cancels receives")
}

/// `size`, or what fits a datagram.
fn at_most(row: Row, size: usize) -> usize {
    if reliable(&row) { size } else { size.min(KIB) }
}

/// A message that shows its number all through, and is cheaper to make than a [`pattern`].
fn numbered(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = (number as u32).to_le_bytes().repeat(len.div_ceil(4));
    bytes.truncate(len);
    bytes
}

fn number_of(bytes: &[u8]) -> usize {
    u32::from_le_bytes(*bytes.first_chunk().expect("it is numbered")) as usize
}

/// Compares without printing megabytes.
#[track_caller]
pub(super) fn assert_same(got: &[u8], wanted: &[u8]) {
    let sketch = |bytes: &[u8]| format!("{} bytes {:?}", bytes.len(), &bytes[..bytes.len().min(8)]);
    assert!(got == wanted, "got {}, not {}", sketch(got), sketch(wanted));
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl Into<Error>>, kind: ErrorKind) -> Error {
    let Err(error) = result.map_err(Into::into) else {
        panic!("it succeeded, and should have failed with {kind:?}");
    };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// A sender, and a receiver whose messages go to `receive_buffers`.
async fn pair_into(row: Row, receives: ReceiveBuffers) -> fabric_async::Result<(End, End)> {
    let mut receiver = Link::on(row.domain()?);
    receiver.receives = receives;
    row.join(&Link::on(row.domain()?), &receiver).await
}

/// Awaits a send, and checks that `to` gets `wanted` from its pool.
async fn deliver<B: Send + Unpin>(send: Transfer<B>, to: &End, wanted: &[u8]) -> anyhow::Result<B> {
    let (buffer, message) =
        tokio::try_join!(async { Ok(send.await.map_err(Error::from)?) }, to.message())?;
    assert_same(&message, wanted);
    Ok(buffer)
}

/// Checks that a message still gets from one end to the other's pool.
async fn ping(from: &End, to: &End) -> Outcome {
    deliver(from.peer.send("ping"), to, b"ping").await.map(drop)
}

/// The message of a receive, where the end of the stream would be a failure.
async fn filled<B: Target>(receive: PostedReceive<B>) -> anyhow::Result<Received<B>> {
    receive.await?.context("the stream ended")
}

/// Posts a receive of `capacity` bytes.
fn post(end: &End, capacity: usize, filter: Filter) -> PostedReceive<Vec<u8>> {
    end.recv_matching(Vec::with_capacity(capacity), filter)
}

/// A send that a receive with `tag`, or with none, accepts.
fn send_as(from: &End, tag: Option<u64>, bytes: Vec<u8>) -> Transfer<Vec<u8>> {
    tag.into_iter().fold(from.peer.send(bytes), Transfer::tag)
}

fn filter_for(tag: Option<u64>) -> Filter {
    tag.map_or(Filter::untagged(), Filter::tag)
}

/// No tag, and one where the row has tags.
fn tags_of(row: Row) -> impl Iterator<Item = Option<u64>> {
    [None].into_iter().chain(tagged(&row).then_some(Some(7)))
}
