//! What the server keeps for a client's flows between endpoints.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use fabric_async::{Access, Address, ErrorKind, Peer, Region, RemoteRegion};

use super::lock;
use super::plan::{Flow, Plan};
use super::traffic::{Exchange, Memory};

/// An endpoint, and the regions that its former clients had, oldest first.
pub(super) struct Host {
    exchange: Exchange,
    spare: Mutex<VecDeque<(Instant, Region)>>,
}

/// What one client has of a [`Host`].
pub(super) struct Lodging {
    pub(super) peer: Peer,
    host: Arc<Host>,
    regions: Vec<Region>,
}

impl Host {
    pub(super) async fn open(plan: &Plan) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            // A client that dies can cause an error, and a flow that loses a message shows that itself.
            exchange: Exchange::open(plan, drop).await?,
            spare: Mutex::default(),
        }))
    }

    /// A dropped region is held back for as long as the endpoint is open. So each is used again, once no
    /// write of its last client can still be on its way.
    fn rested_region(&self, plan: &Plan) -> Option<Region> {
        let mut spare = lock(&self.spare);
        spare
            .front()
            .filter(|(since, _)| since.elapsed() > plan.stall)?;
        spare.pop_front().map(|(_, region)| region)
    }
}

impl Lodging {
    /// On the `shared` host, or else on a new one. `None` if the client's endpoint is gone already.
    pub(super) async fn take(
        plan: &Plan,
        shared: Option<Arc<Host>>,
        client: &Address,
    ) -> Result<Option<Self>> {
        let host = match shared {
            Some(host) => host,
            None => Host::open(plan).await?,
        };
        match host.exchange.endpoint.insert(client) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            peer => Ok(Some(Self {
                peer: peer?,
                host,
                regions: Vec::new(),
            })),
        }
    }

    pub(super) fn exchange(&self) -> &Exchange {
        &self.host.exchange
    }

    pub(super) async fn add_region(&mut self, plan: &Plan) -> Result<RemoteRegion> {
        let endpoint = &self.exchange().endpoint;
        let region = Memory::prepare(match self.host.rested_region(plan) {
            Some(region) => region,
            None => endpoint.register(Memory::LEN, Access::READ_WRITE).await?,
        })?;
        let remote = region.remote();
        self.regions.push(region);
        Ok(remote)
    }

    pub(super) async fn vacate(self, flows: &[Flow]) -> Result<()> {
        let Host { exchange, spare } = &*self.host;
        exchange.forget(flows).await;
        let now = Instant::now();
        lock(spare).extend(self.regions.into_iter().map(|region| (now, region)));
        Ok(exchange.endpoint.remove(self.peer.id())?)
    }
}
