//! A server's memory, and the one-sided transfers by which the others use it.
//!
//! | Part | How many | Written by | Read by |
//! |---|---|---|---|
//! | Label | One for each slot | The server, with an atomic store | Remote atomic loads |
//! | Slot | One for each worker, and one for the velocity | The server | RMA reads |
//! | Inbox | One for each worker | That worker's RMA write | The server, once the immediate data arrives |

use std::ops::Range;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use fabric_async::{Access, Endpoint, Peer, Region, RemoteRegion, Source, Target};

use crate::messages::{Card, Plan};
use crate::schedule::Version;

/// A stamp, which is the slot's step plus one so that fresh memory holds no version, and a checksum.
const LABEL: usize = 16;
const CHECKSUM: usize = 8;

/// Where things are in one server's region.
#[derive(Clone)]
struct Layout {
    /// The server's share of the parameters.
    parameters: Range<usize>,
    workers: usize,
}

/// A shard, as its own server sees it.
pub(crate) struct LocalShard {
    layout: Layout,
    region: Region,
    has_checksums: bool,
}

/// A shard, as the workers and the coordinator see it.
pub(crate) struct RemoteShard {
    number: usize,
    layout: Layout,
    pub(crate) server: Peer,
    memory: RemoteRegion,
}

/// The slot after those that the schedule uses.
pub(crate) fn velocity_slot(plan: &Plan) -> usize {
    plan.workers
}

impl Layout {
    fn new(plan: &Plan, server: usize) -> Self {
        let edge = |server| plan.shape.parameters() * server / plan.servers;
        Self {
            parameters: edge(server)..edge(server + 1),
            workers: plan.workers,
        }
    }

    fn label(&self, slot: usize) -> usize {
        slot * LABEL
    }

    fn slot(&self, slot: usize) -> Range<usize> {
        let (labels, len) = ((self.workers + 1) * LABEL, 4 * self.parameters.len());
        labels + slot * len..labels + (slot + 1) * len
    }

    fn inbox(&self, worker: usize) -> Range<usize> {
        self.slot(self.workers + 1 + worker)
    }

    fn len(&self) -> usize {
        self.inbox(self.workers - 1).end
    }
}

impl LocalShard {
    pub(crate) async fn new(endpoint: &Endpoint, plan: &Plan, server: usize) -> Result<Self> {
        let layout = Layout::new(plan, server);
        Ok(Self {
            region: endpoint.register(layout.len(), Access::READ_WRITE).await?,
            layout,
            has_checksums: plan.verify,
        })
    }

    pub(crate) fn parameters(&self) -> usize {
        self.layout.parameters.len()
    }

    pub(crate) fn remote(&self) -> RemoteRegion {
        self.region.remote()
    }

    // ANCHOR: publish
    pub(crate) fn publish(&self, version: Version, numbers: &[f32]) -> Result<()> {
        let (label, bytes) = (self.layout.label(version.slot), cast_slice(numbers));
        let place = self.layout.slot(version.slot);
        self.region.copy_from(place.start, bytes)?;
        if self.has_checksums {
            let checksum = self.region.atomic_u64(label + CHECKSUM)?;
            checksum.store(crc32fast::hash(bytes).into(), Ordering::Relaxed);
        }
        // Last, so that whoever sees the stamp finds the rest.
        let stamp = self.region.atomic_u64(label)?;
        stamp.store(version.step + 1, Ordering::Release);
        Ok(())
    }
    // ANCHOR_END: publish

    pub(crate) fn copy_slot(&self, slot: usize, numbers: &mut [f32]) -> Result<()> {
        let place = self.layout.slot(slot);
        Ok(self.region.copy_to(place.start, cast_slice_mut(numbers))?)
    }

    pub(crate) fn copy_gradient(&self, worker: usize, numbers: &mut [f32]) -> Result<()> {
        let place = self.layout.inbox(worker);
        Ok(self.region.copy_to(place.start, cast_slice_mut(numbers))?)
    }
}

impl RemoteShard {
    pub(crate) fn all(endpoint: &Endpoint, plan: &Plan, cards: &[Card]) -> Result<Vec<Self>> {
        let reach = |(server, card): (usize, &Card)| {
            Ok(Self {
                number: server,
                layout: Layout::new(plan, server),
                server: endpoint.insert(&card.address)?,
                memory: card.memory.context("a server offered no memory")?,
            })
        };
        cards[..plan.servers]
            .iter()
            .enumerate()
            .map(reach)
            .collect()
    }

    /// The shard's place in an array of all the parameters.
    pub(crate) fn parameters(&self) -> Range<usize> {
        self.layout.parameters.clone()
    }

    /// The same, in bytes.
    pub(crate) fn bytes(&self) -> Range<usize> {
        4 * self.layout.parameters.start..4 * self.layout.parameters.end
    }

    // ANCHOR: transfers
    /// Waits until the server has published `version`, and reads it.
    pub(crate) async fn pull<B: Target>(&self, version: Version, buffer: B) -> Result<B> {
        // The server is already at work on it, and each load takes a round trip.
        while self.load(self.layout.label(version.slot)).await? <= version.step {}
        let slot = self.memory.slice(self.layout.slot(version.slot))?;
        self.blame(self.server.read(buffer, slot).await)
    }

    /// Writes to the worker's inbox. The immediate data tells the server whose gradient has landed.
    pub(crate) async fn push<B: Source>(&self, worker: usize, gradient: B) -> Result<B> {
        let inbox = self.memory.slice(self.layout.inbox(worker))?;
        let write = self.server.write(gradient, inbox);
        self.blame(write.immediate(worker as u64).await)
    }
    // ANCHOR_END: transfers

    /// Fills a slot before training starts.
    pub(crate) async fn preload(&self, slot: usize, all: &[f32]) -> Result<()> {
        let bytes: Vec<u8> = cast_slice(&all[self.parameters()]).to_vec();
        let slot = self.memory.slice(self.layout.slot(slot))?;
        self.blame(self.server.write(bytes, slot).await)?;
        Ok(())
    }

    /// Whether this shard's part of `all` is exactly what the server published as `version`.
    pub(crate) async fn verify(&self, version: Version, all: &[f32]) -> Result<bool> {
        let label = self.layout.label(version.slot);
        let found = crc32fast::hash(cast_slice(&all[self.parameters()]));
        let (checksum, stamp) = (self.load(label + CHECKSUM).await?, self.load(label).await?);
        Ok((checksum, stamp) == (found.into(), version.step + 1))
    }

    async fn load(&self, offset: usize) -> Result<u64> {
        let word = self.server.atomic::<u64>(self.memory.slice(offset..)?);
        self.blame(word.load().await)
    }

    /// Names the server in an error.
    pub(crate) fn blame<T>(&self, outcome: Result<T, impl Into<anyhow::Error>>) -> Result<T> {
        (outcome.map_err(Into::into))
            .with_context(|| format!("cannot reach server {}", self.number))
    }
}
