//! What the processes tell each other. These are small; weights and gradients travel as pages.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use fabric_async::transfer::{RemoteLease, Session};
use fabric_example_model::{Optimizer, Shape};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::schedule::Update;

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
pub(crate) struct RankInfo {
    pub(crate) pid: u32,
    pub(crate) address: SocketAddr,
    /// A worker's.
    pub(crate) device: Option<String>,
}

/// To a server, which answers each once it is done. With `--verify`, the answer to a pull is the shard's checksum.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Write the weights of this slot, or else the velocity.
    Pull {
        slot: Option<usize>,
        to: RemoteLease,
    },
    Push {
        inbox: usize,
        from: RemoteLease,
    },
    /// Take the weights from inbox 0, and the velocity from inbox 1.
    Start {
        step: u64,
    },
    Apply(Update),
}

/// A worker's answer to a task, once every server has its gradient.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    /// Summed over the images; `None` if that is not finite.
    pub(crate) loss: Option<f32>,
    pub(crate) images: usize,
    /// With `--verify`, whether the weights that it pulled had the servers' checksums.
    pub(crate) is_whole: Option<bool>,
}

impl Plan {
    /// The parameters in each server's shard, which is one page. The last ones are padded with zeros.
    pub(crate) fn shard_len(&self) -> usize {
        self.shape.parameters().div_ceil(self.servers)
    }
}

pub(crate) async fn send(session: &Session, message: &impl Serialize) -> Result<()> {
    Ok(session.send(&serde_json::to_vec(message)?).await?)
}

pub(crate) async fn recv<M: DeserializeOwned>(session: &Session) -> Result<M> {
    Ok(serde_json::from_slice(
        &session.recv().await?.context("the peer has gone")?,
    )?)
}
