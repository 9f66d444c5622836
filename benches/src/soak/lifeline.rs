//! A plain TCP connection from each client, by whose end the server knows that the client is gone.

use anyhow::{Context, Result};
use fabric_async::{Address, RemoteRegion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::plan::Flow;

/// From the client, first.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) client: u64,
    pub(super) endpoint: Option<Address>,
    /// Those between the endpoints, which last as long as the client.
    pub(super) flows: Vec<Flow>,
}

/// The answer.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Welcome {
    pub(super) endpoint: Option<Address>,
    /// One for each flow that needs one, in their order.
    pub(super) regions: Vec<RemoteRegion>,
}

/// From a client that has finished. The server repeats it once it has checked all that the client sent.
#[derive(Serialize, Deserialize)]
pub(super) struct Farewell;

pub(super) struct Lifeline(BufReader<TcpStream>);

impl Lifeline {
    pub(super) fn new(socket: TcpStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub(super) async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.write_all(line.as_bytes()).await?)
    }

    pub(super) async fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = (&mut self.0).lines().next_line().await?;
        Ok(serde_json::from_str(&line.context("the peer went away")?)?)
    }

    pub(super) async fn end(&mut self) {
        let _ = tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await;
    }
}
