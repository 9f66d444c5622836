//! The process that runs one side of one case. It talks to the other side through its supervisor, in lines of JSON.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use fabric_async::cuda::Gpu;
use fabric_async::device::DeviceRegion;
use fabric_async::{
    Access, Address, Connection, Domain, Endpoint, EndpointKind, Filter, Listener, Peer, Policy,
    PostedReceive, ReceiveBuffers, Region, Registrable, Target,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::cases::Case;
use super::report::Outcome;

/// What both sides agree on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) provider: String,
    pub(super) is_connected: bool,
    pub(super) case: Case,
    pub(super) limit: Duration,
}

/// What each side chooses for itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Place {
    /// The address at which the other side has reached this one.
    pub(super) ip: IpAddr,
    pub(super) interface: Option<String>,
    pub(super) is_on_gpu: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) job: Job,
    pub(super) place: Place,
    pub(super) is_initiator: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Line {
    ToPeer(Value),
    /// The process asks to be killed, and the other side to be told of that.
    Kill,
    Done(Outcome),
}

pub(super) struct Side {
    pub(super) is_initiator: bool,
    pub(super) ip: IpAddr,
    pub(super) domain: Domain,
    pub(super) gpu: Option<Gpu>,
    /// A transfer's time limit, which leaves time to report it.
    limit: Duration,
    input: UnboundedReceiver<String>,
    /// It stays open until both sides are done.
    own: Option<Own>,
}

enum Own {
    Connection(Connection),
    Endpoint(Endpoint),
}

pub(crate) fn main(order: &str) -> Result<()> {
    let order: Order = serde_json::from_str(order)?;
    let (sender, input) = unbounded_channel();
    let reader = std::thread::spawn(move || {
        std::io::stdin()
            .lines()
            .map_while(Result::ok)
            .for_each(|line| _ = sender.send(line))
    });
    let (runtime, mut side) = (tokio::runtime::Runtime::new()?, None);
    let outcome = runtime.block_on(async {
        let side = side.insert(Side::open(&order, input)?);
        match side.gpu {
            Some(_) => order.job.case.run::<DeviceRegion>(side).await,
            None => order.job.case.run::<Region>(side).await,
        }
    });
    say(&Line::Done(
        outcome.unwrap_or_else(|error| Outcome::of(&error)),
    ))?;
    _ = reader.join();
    Ok(())
}

pub(super) fn say(line: &Line) -> Result<()> {
    println!("\n{}", serde_json::to_string(line)?);
    Ok(())
}

impl Side {
    fn open(
        Order {
            job,
            place,
            is_initiator,
        }: &Order,
        input: UnboundedReceiver<String>,
    ) -> Result<Self> {
        let kind = if job.is_connected {
            EndpointKind::Connected
        } else {
            EndpointKind::Reliable
        };
        let mut builder = Domain::builder()
            .provider(&job.provider)
            .endpoint_kind(kind);
        if job.case == Case::Waking {
            builder = builder.policy(Policy::Sleeping);
        }
        let gpu = place.is_on_gpu.then(|| Gpu::open(0)).transpose()?;
        if let Some(gpu) = &gpu {
            builder = builder.for_device(gpu.clone());
        }
        if let Some(name) = &place.interface {
            builder = builder.interface(name);
        } else if !builder
            .providers()?
            .first()
            .is_some_and(|best| best.is_hardware() || best.is_host_local())
        {
            builder = builder.address(place.ip);
        }
        Ok(Self {
            is_initiator: *is_initiator,
            ip: place.ip,
            domain: builder.build()?,
            gpu,
            limit: job.limit / 4,
            input,
            own: None,
        })
    }

    pub(super) fn tell(&self, value: impl Serialize) -> Result<()> {
        say(&Line::ToPeer(serde_json::to_value(value)?))
    }

    pub(super) async fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_str(
            &self.input.recv().await.context("the check has ended")?,
        )?)
    }

    /// Gives the other side's value once that has got here too.
    pub(super) async fn swap<T: Serialize + DeserializeOwned>(&mut self, value: T) -> Result<T> {
        self.tell(value)?;
        self.hear().await
    }

    /// Opens this side's endpoint, and gives the other side as a peer.
    pub(super) async fn link(&mut self, receives: ReceiveBuffers) -> Result<Peer> {
        macro_rules! builder {
            ($Type:ty) => {
                <$Type>::builder()
                    .domain(&self.domain)
                    .receive_buffers(receives)
                    .timeout(self.limit)
                    .max_send_size(usize::MAX)
            };
        }
        if self.domain.provider().endpoint_kind() != EndpointKind::Connected {
            let endpoint = builder!(Endpoint).open().await?;
            let peer = endpoint.insert(&self.swap::<Address>(endpoint.address().clone()).await?)?;
            self.own = Some(Own::Endpoint(endpoint));
            return Ok(peer);
        }
        let connection = if self.is_initiator {
            let address: String = self.hear().await?;
            builder!(Connection)
                .connect_timeout(self.limit)
                .connect(address)
                .await?
        } else {
            let ip = self
                .domain
                .provider()
                .address()
                .context("the card has no IP address")?;
            let listener = builder!(Listener).bind((ip, 0)).await?;
            self.tell(listener.local_addr())?;
            listener.accept().await?.0
        };
        let peer = connection.peer().clone();
        self.own = Some(Own::Connection(connection));
        Ok(peer)
    }

    pub(super) fn recv<B: Target>(&self, buffer: B, filter: Filter) -> PostedReceive<B> {
        match self.own.as_ref().expect("it is linked") {
            Own::Connection(own) => own.recv_matching(buffer, filter),
            Own::Endpoint(own) => own.recv_matching(buffer, filter),
        }
    }

    pub(super) async fn register<M: Registrable>(&self, memory: M) -> Result<M::Registered> {
        Ok(match self.own.as_ref().expect("it is linked") {
            Own::Connection(own) => own.register(memory, Access::READ_WRITE).await?,
            Own::Endpoint(own) => own.register(memory, Access::READ_WRITE).await?,
        })
    }
}
