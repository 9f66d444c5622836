//! What the server keeps for a client's flows between endpoints.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use fabric_async::{Access, Address, ErrorKind, Peer, Region, RemoteRegion};

use crate::config::{Config, Flow};
use crate::lock;
use crate::traffic::{MemoryFlow, SharedEndpoint};

/// An endpoint, and the regions that its former clients had, oldest first.
pub(crate) struct ServerEndpoint {
    shared: SharedEndpoint,
    spare: Mutex<VecDeque<(Instant, Region)>>,
}

/// One client's peer entry and regions on a [`ServerEndpoint`].
pub(crate) struct Session {
    pub(crate) peer: Peer,
    server: Arc<ServerEndpoint>,
    regions: Vec<Region>,
}

impl ServerEndpoint {
    pub(crate) async fn open(config: &Config) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            // A client that dies can cause an error, and a flow that loses a message shows that itself.
            shared: SharedEndpoint::open(config, drop).await?,
            spare: Mutex::default(),
        }))
    }

    /// A dropped region is quarantined for as long as the endpoint is open. So each is used again, once no
    /// write of its last client can still be on its way.
    fn reusable_region(&self, config: &Config) -> Option<Region> {
        let mut spare = lock(&self.spare);
        spare
            .front()
            .filter(|(since, _)| since.elapsed() > config.stall)?;
        spare.pop_front().map(|(_, region)| region)
    }
}

impl Session {
    /// On the `existing` endpoint, or else on a new one. `None` if the client's endpoint is gone already.
    pub(crate) async fn open(
        config: &Config,
        existing: Option<Arc<ServerEndpoint>>,
        client: &Address,
    ) -> Result<Option<Self>> {
        let server = match existing {
            Some(server) => server,
            None => ServerEndpoint::open(config).await?,
        };
        match server.shared.endpoint.insert(client) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            peer => Ok(Some(Self {
                peer: peer?,
                server,
                regions: Vec::new(),
            })),
        }
    }

    pub(crate) fn shared(&self) -> &SharedEndpoint {
        &self.server.shared
    }

    pub(crate) async fn add_region(&mut self, config: &Config) -> Result<RemoteRegion> {
        let endpoint = &self.shared().endpoint;
        let region = MemoryFlow::prepare(match self.server.reusable_region(config) {
            Some(region) => region,
            None => {
                endpoint
                    .register(MemoryFlow::LEN, Access::READ_WRITE)
                    .await?
            }
        })?;
        let remote = region.remote();
        self.regions.push(region);
        Ok(remote)
    }

    pub(crate) async fn close(self, flows: &[Flow]) -> Result<()> {
        let ServerEndpoint { shared, spare } = &*self.server;
        shared.drain(flows).await;
        let now = Instant::now();
        lock(spare).extend(self.regions.into_iter().map(|region| (now, region)));
        Ok(shared.endpoint.remove(self.peer.id())?)
    }
}
