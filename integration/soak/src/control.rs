//! The control connection: plain TCP from each client. Its closing tells the server that the client is gone.

use anyhow::{Context, Result};
use fabric_async::{Address, RemoteRegion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::config::Flow;

/// The first message.
#[derive(Serialize, Deserialize)]
pub(crate) struct ClientHello {
    pub(crate) client: u64,
    pub(crate) endpoint: Option<Address>,
    /// The flows between the endpoints, which last as long as the client.
    pub(crate) flows: Vec<Flow>,
}

/// The reply to a [`ClientHello`].
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ServerHello {
    pub(crate) endpoint: Option<Address>,
    /// One for each flow that needs one, in their order.
    pub(crate) regions: Vec<RemoteRegion>,
}

/// From a client that has finished. The server repeats it once it has checked all that the client sent.
#[derive(Serialize, Deserialize)]
pub(crate) struct Goodbye;

pub(crate) struct Control(BufReader<TcpStream>);

impl Control {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.write_all(line.as_bytes()).await?)
    }

    pub(crate) async fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = (&mut self.0).lines().next_line().await?;
        Ok(serde_json::from_str(&line.context("the peer went away")?)?)
    }

    pub(crate) async fn closed(&mut self) {
        let _ = tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await;
    }
}
