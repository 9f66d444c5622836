//! What the processes tell each other. These are small; weights and gradients never travel in them.

use std::marker::PhantomData;

use anyhow::{Context, Result};
use fabric_async::{Address, Endpoint, Filter, Peer, Receive, RemoteRegion};
use fabric_example_model::{Optimizer, Shape};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::schedule::{Task, Update};

/// It holds an update that names every one of [`MAX_WORKERS`].
const MAX_MESSAGE: usize = 8192;
pub(crate) const MAX_WORKERS: usize = 1024;

/// What rank 0 decides, and tells the others when they meet.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) servers: usize,
    pub(crate) workers: usize,
    pub(crate) shape: Shape,
    pub(crate) optimizer: Optimizer,
    pub(crate) seed: u64,
    pub(crate) data_fingerprint: [u32; 2],
    pub(crate) verify: bool,
}

/// What each rank answers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) pid: u32,
    pub(crate) address: Address,
    /// A server's.
    pub(crate) memory: Option<RemoteRegion>,
    /// A worker's, with the path that its transfers take.
    pub(crate) device: Option<String>,
}

/// From the coordinator to the servers.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Take up the state that was written to slot 0 and to the velocity's slot.
    Start {
        step: u64,
    },
    Apply(Update),
    /// Publish the velocity too, for a checkpoint.
    PublishVelocity,
}

/// To the coordinator.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// A server has this worker's gradient.
    Landed { worker: usize },
    /// A worker's loss, summed over its images; `None` if that is not finite.
    Loss { sum: Option<f32>, images: usize },
    /// A worker has compared the weights that it pulled with the servers' checksums.
    Verified { is_whole: bool },
}

/// Each kind has a tag, because rank 0 has two roles on one endpoint.
pub(crate) trait Message: Serialize + DeserializeOwned {
    const TAG: u64;
}

impl Message for Order {
    const TAG: u64 = 1;
}

impl Message for Report {
    const TAG: u64 = 2;
}

impl Message for Task {
    const TAG: u64 = 3;
}

/// Receives the messages of one kind.
pub(crate) struct Mailbox<M> {
    endpoint: Endpoint,
    receive: Receive<Vec<u8>>,
    kind: PhantomData<M>,
}

impl<M: Message> Mailbox<M> {
    pub(crate) fn new(endpoint: &Endpoint) -> Self {
        Self {
            endpoint: endpoint.clone(),
            receive: endpoint.recv_matching(Vec::with_capacity(MAX_MESSAGE), Filter::tag(M::TAG)),
            kind: PhantomData,
        }
    }

    /// It is cancel safe, because the receive stays posted.
    pub(crate) async fn next(&mut self) -> Result<M> {
        let received = (&mut self.receive).await?.context("the endpoint closed")?;
        *self = Self::new(&self.endpoint);
        Ok(serde_json::from_slice(received.buffer())?)
    }
}

pub(crate) async fn send<M: Message>(peer: &Peer, message: &M) -> Result<()> {
    peer.send(serde_json::to_vec(message)?).tag(M::TAG).await?;
    Ok(())
}
