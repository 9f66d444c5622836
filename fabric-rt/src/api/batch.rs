//! Reads and writes of scattered ranges, as one transfer.

use super::Peer;
use super::memory::{RemoteRegion, Source, Target};
use super::transfer::{Action, Transfer};
use crate::mem::Direction;

/// Reads and writes that are to go to one peer as one [`Transfer`].
///
/// Await it, or call [`build`](Self::build) to reach the transfer's settings. It gives the buffers
/// back in the order in which they were added. They are posted in that order too, and take effect as
/// the provider's [ordering](crate::Provider::ordering) says.
#[derive(Debug)]
#[must_use = "a batch does nothing until it is awaited"]
pub struct Batch<B> {
    peer: Peer,
    buffers: Vec<B>,
    ranges: Vec<(Direction, RemoteRegion)>,
}

impl Peer {
    /// Gathers reads and writes of scattered ranges into one future.
    pub fn batch<B: Source>(&self) -> Batch<B> {
        Batch {
            peer: self.clone(),
            buffers: Vec::new(),
            ranges: Vec::new(),
        }
    }
}

impl<B: Source> Batch<B> {
    /// Adds a write of `buffer` to the start of `to`.
    pub fn write(self, buffer: B, to: RemoteRegion) -> Self {
        self.add(buffer, Direction::Outgoing, to)
    }

    /// Adds a read of all of `from` into `buffer`.
    pub fn read(self, buffer: B, from: RemoteRegion) -> Self
    where
        B: Target,
    {
        self.add(buffer, Direction::Incoming, from)
    }

    /// The transfer. If any of its ranges is refused, none is posted.
    pub fn build(self) -> Transfer<Vec<B>> {
        Transfer::of_many(&self.peer, self.buffers, Action::Batch(self.ranges))
    }

    fn add(mut self, buffer: B, direction: Direction, range: RemoteRegion) -> Self {
        self.buffers.push(buffer);
        self.ranges.push((direction, range));
        self
    }
}

impl<B: Source> IntoFuture for Batch<B> {
    type Output = <Self::IntoFuture as Future>::Output;
    type IntoFuture = Transfer<Vec<B>>;

    fn into_future(self) -> Self::IntoFuture {
        self.build()
    }
}
