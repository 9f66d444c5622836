//! A connection or an endpoint to the other side, with its receives.

use std::collections::VecDeque;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use fabric_async::{
    Access, Address, Buffer, Capabilities, Connection, Domain, DomainBuilder, Endpoint, Filter,
    Listener, Peer, PostedReceive, Provider, ReceiveBuffers, Registrable, Transfer,
};

use crate::case::{BLANK, Case, EndpointKind, Op, Policy, Role, TAG};
use crate::paths::Side;

pub(super) struct Link {
    pub(super) peer: Peer,
    own: Own,
    /// The tagged receives that are posted, oldest first; empty for other operations.
    tagged: VecDeque<PostedReceive<Buffer>>,
    /// The buffer of the last tagged message, which is posted again once the answer has left.
    spent: Option<Buffer>,
    is_tagged: bool,
    _unmatched: Vec<PostedReceive<Buffer>>,
}

enum Own {
    Connection(Connection),
    Endpoint(Endpoint),
}

/// A domain with just the capabilities that the case needs.
pub(in crate::paths) fn domain(case: &Case, side: &Side) -> Result<Domain> {
    let capabilities = match case.op {
        Op::Send => Capabilities::MSG,
        Op::Tagged => Capabilities::TAGGED,
        Op::Write | Op::Read => Capabilities::RMA,
        Op::Atomic => Capabilities::ATOMIC,
    };
    let mut builder = Domain::builder().capabilities(capabilities);
    if let Some(gpu) = super::device::gpu(case, side.role)? {
        builder = builder.for_device(gpu);
    }
    domain_with(builder, case, side)
}

/// A domain on the case's provider and this side's interface.
pub(in crate::paths) fn domain_with(
    builder: DomainBuilder,
    case: &Case,
    side: &Side,
) -> Result<Domain> {
    let kind = match case.endpoint {
        EndpointKind::Msg => fabric_async::EndpointKind::Connected,
        EndpointKind::Rdm => fabric_async::EndpointKind::Reliable,
    };
    let builder = builder.provider(&case.provider).endpoint_kind(kind);
    // The case has bounded its buffers already.
    let builder = builder
        .pool_limit(usize::MAX)
        .policy(match case.setting.policy {
            Policy::Adaptive => fabric_async::Policy::Adaptive,
            Policy::Busy => fabric_async::Policy::Busy,
            Policy::Sleeping => fabric_async::Policy::Sleeping,
        });
    let has_ip = builder
        .providers()?
        .iter()
        .all(|provider| provider.address().is_some());
    Ok(if has_ip {
        builder.address(side.source)
    } else {
        builder
    }
    .build()?)
}

pub(in crate::paths) fn describe(provider: &Provider) -> String {
    let (major, minor) = provider.library_version();
    let kind = match provider.endpoint_kind() {
        fabric_async::EndpointKind::Connected => "msg",
        _ => "rdm",
    };
    format!("{} {kind}, libfabric {major}.{minor}", provider.name())
}

impl Link {
    pub(super) async fn open(domain: &Domain, case: &Case, side: &Side) -> Result<Self> {
        let (depth, size) = case.receive_buffers(side.role);
        let is_tagged = case.op == Op::Tagged;
        let receives = if is_tagged {
            ReceiveBuffers::caller_posted()
        } else {
            ReceiveBuffers::pooled(size, depth)
        };
        let own = match (case.endpoint, side.role) {
            (EndpointKind::Rdm, _) => Own::Endpoint(
                Endpoint::builder()
                    .domain(domain)
                    .receive_buffers(receives)
                    .open()
                    .await?,
            ),
            (EndpointKind::Msg, Role::Initiator) => {
                let builder = Connection::builder()
                    .domain(domain)
                    .receive_buffers(receives);
                Own::Connection(builder.connect(side.control.recv::<SocketAddr>()?).await?)
            }
            (EndpointKind::Msg, Role::Target) => {
                let builder = Listener::builder().domain(domain).receive_buffers(receives);
                let listener = builder.bind((side.source, 0)).await?;
                side.control.send(&listener.local_addr())?;
                Own::Connection(listener.accept().await?.0)
            }
        };
        let peer = match &own {
            Own::Connection(connection) => connection.peer().clone(),
            Own::Endpoint(endpoint) => {
                endpoint.insert(&side.control.exchange::<Address>(endpoint.address())?)?
            }
        };
        let mut unmatched = Vec::new();
        for tag in (TAG + 1..).take(case.setting.posted_tags) {
            unmatched.push(own.post(domain.buffer(1).await?, tag));
        }
        let mut link = Self {
            _unmatched: unmatched,
            peer,
            own,
            tagged: VecDeque::new(),
            spent: None,
            is_tagged,
        };
        for _ in 0..if is_tagged { depth } else { 0 } {
            let mut buffer = domain.buffer(size).await?;
            buffer.fill(BLANK);
            link.post(buffer);
        }
        Ok(link)
    }

    pub(super) fn description(&self) -> String {
        describe(self.peer.domain().provider())
    }

    #[inline]
    pub(super) fn send(&self, buffer: Buffer) -> Transfer<Buffer> {
        let send = self.peer.send(buffer);
        if self.is_tagged { send.tag(TAG) } else { send }
    }

    /// Awaits `count` messages of `size` bytes.
    #[inline]
    pub(super) async fn receive(&mut self, count: usize, size: usize) -> Result<()> {
        const ENDED: &str = "the peer closed the link";
        for _ in 0..count {
            let received = match &self.own {
                _ if self.is_tagged => {
                    if let Some(buffer) = self.spent.take() {
                        self.post(buffer);
                    }
                    let oldest = self.tagged.front_mut().context("no receive is posted")?;
                    let received = oldest.await?.context(ENDED)?;
                    self.tagged.pop_front();
                    self.spent.insert(received.into_buffer()).len()
                }
                Own::Connection(connection) => connection.recv().await?.context(ENDED)?.len(),
                Own::Endpoint(endpoint) => endpoint.recv().await?.context(ENDED)?.len(),
            };
            ensure!(received == size, "received {received} bytes of {size}");
        }
        Ok(())
    }

    pub(super) async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        Ok(match &self.own {
            Own::Connection(connection) => connection.register(memory, access).await?,
            Own::Endpoint(endpoint) => endpoint.register(memory, access).await?,
        })
    }

    #[inline]
    fn post(&mut self, buffer: Buffer) {
        self.tagged.push_back(self.own.post(buffer, TAG));
    }
}

impl Own {
    #[inline]
    fn post(&self, buffer: Buffer, tag: u64) -> PostedReceive<Buffer> {
        match self {
            Self::Connection(connection) => connection.recv_matching(buffer, Filter::tag(tag)),
            Self::Endpoint(endpoint) => endpoint.recv_matching(buffer, Filter::tag(tag)),
        }
    }
}
