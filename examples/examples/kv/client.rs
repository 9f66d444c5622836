//! The client, which reads large values by RMA where its link has that.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use fabric_async::RemoteRegion;
use fabric_async::net::{FabricConnector, FabricStreamBuilder, Link};
use fabric_example_proto::kv::get_reply::Value;
use fabric_example_proto::kv::store_client::StoreClient;
use fabric_example_proto::kv::{ConfirmRequest, DeleteRequest, GetRequest, Location, PutRequest};
use tonic::transport::{Channel, Endpoint};

use crate::{LARGEST_MESSAGE, LARGEST_VALUE};

const REPLY_LIMIT: Duration = Duration::from_secs(60);
/// After so many reads that an update spoiled, the value is asked for by RPC, which none can spoil.
const RMA_ATTEMPTS: usize = 2;

/// Clones share the connection. Any call can be cancelled, since the server keeps nothing for a reader.
#[derive(Clone)]
pub(crate) struct Client {
    store: StoreClient<Channel>,
    connector: FabricConnector,
}

/// How a value came.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Path {
    Rpc,
    Rma,
}

impl Client {
    pub(crate) async fn connect(builder: FabricStreamBuilder, address: &str) -> Result<Self> {
        let connector = FabricConnector::from(builder);
        let endpoint = Endpoint::from_shared(fabric_examples::grpc_uri(address)?)?;
        let endpoint = endpoint.timeout(REPLY_LIMIT);
        let channel = endpoint.connect_with_connector(connector.clone()).await?;
        let store = StoreClient::new(channel).max_decoding_message_size(LARGEST_MESSAGE);
        Ok(Self { store, connector })
    }

    /// The link of the latest connection.
    pub(crate) fn link(&self) -> Link {
        self.connector.link().expect("`connect` opened a stream")
    }

    pub(crate) async fn put(&mut self, key: &str, value: Bytes) -> Result<()> {
        let key = key.to_owned();
        self.store.put(PutRequest { key, value }).await?;
        Ok(())
    }

    /// Says whether there was such a key.
    pub(crate) async fn delete(&mut self, key: &str) -> Result<bool> {
        let key = key.to_owned();
        let reply = self.store.delete(DeleteRequest { key }).await?;
        Ok(reply.get_ref().existed)
    }

    pub(crate) async fn get(&mut self, key: &str) -> Result<Option<(Bytes, Path)>> {
        for attempt in 0..=RMA_ATTEMPTS {
            let link = self.link();
            let request = GetRequest {
                key: key.to_owned(),
                link: (attempt < RMA_ATTEMPTS && link.peer().is_ok()).then(|| link.id()),
            };
            match self.store.get(request).await?.into_inner().value {
                None => return Ok(None),
                Some(Value::Inline(value)) => return Ok(Some((value, Path::Rpc))),
                Some(Value::Location(location)) => {
                    if let Some(value) = self.read(&link, key, location).await? {
                        return Ok(Some((value, Path::Rma)));
                    }
                    tracing::debug!(key, "the value changed while it was read");
                }
            }
        }
        anyhow::bail!("the server gave a location, though it was asked for the value")
    }

    /// `None` means that the value was replaced or deleted meanwhile, so the bytes may be anything.
    async fn read(&mut self, link: &Link, key: &str, location: Location) -> Result<Option<Bytes>> {
        let remote = RemoteRegion::from_bytes(&location.region)?;
        let len = remote.len();
        ensure!(
            len <= LARGEST_VALUE,
            "the server offers a value of {len} bytes"
        );
        let value = link.peer()?.read(Vec::with_capacity(len), remote).await?;

        let request = ConfirmRequest {
            key: key.to_owned(),
            version: location.version,
            link: link.id(),
        };
        let reply = self.store.confirm(request).await?;
        Ok(reply.get_ref().unchanged.then(|| value.into()))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rpc => "RPC",
            Self::Rma => "RMA",
        })
    }
}
