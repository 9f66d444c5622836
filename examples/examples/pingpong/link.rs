//! The fabric side: one connection or one endpoint, behind the same few calls.

use std::net::IpAddr;

use anyhow::{Context, Result};
use fabric_async::{
    Buffer, Capabilities, Connection, Domain, Endpoint, EndpointKind, Filter, Listener, Peer,
    PostedReceive, Provider, ReceiveBuffers, Source, Transfer,
};

use crate::control::Control;
use crate::options::{Kind, Mode, Options};

/// The tag that `fi_pingpong` uses in tagged mode.
const TAG: u64 = 1234;

pub(crate) struct Link {
    end: End,
    peer: Peer,
    tag: Option<u64>,
}

enum End {
    Connected(Connection),
    Connectionless(Endpoint),
}

impl Link {
    /// Reaches the peer at the other end of `control`.
    pub(crate) async fn open(domain: &Domain, control: &mut Control, mode: Mode) -> Result<Self> {
        let (peer, end) = if domain.provider().endpoint_kind() == EndpointKind::Connected {
            let connection = connect(domain, control).await?;
            (connection.peer().clone(), End::Connected(connection))
        } else {
            let (peer, endpoint) = introduce(domain, control).await?;
            (peer, End::Connectionless(endpoint))
        };
        let tag = (mode == Mode::Tagged).then_some(TAG);
        Ok(Self { end, peer, tag })
    }

    pub(crate) fn send<B: Source>(&self, buffer: B) -> Transfer<B> {
        match self.tag {
            Some(tag) => self.peer.send(buffer).tag(tag),
            None => self.peer.send(buffer),
        }
    }

    pub(crate) fn post_receive(&self, buffer: Buffer) -> PostedReceive<Buffer> {
        let filter = self.tag.map_or(Filter::untagged(), Filter::tag);
        match &self.end {
            End::Connected(connection) => connection.recv_matching(buffer, filter),
            End::Connectionless(endpoint) => endpoint.recv_matching(buffer, filter),
        }
    }

    pub(crate) async fn shutdown(&self) -> fabric_async::Result<()> {
        match &self.end {
            End::Connected(connection) => connection.shutdown().await,
            End::Connectionless(endpoint) => endpoint.shutdown().await,
        }
    }
}

/// Opens the domain that the options name, or else the one that has the address `local`.
pub(crate) fn open_domain(options: &Options, local: IpAddr) -> Result<Domain> {
    let mut builder = Domain::builder()
        .endpoint_kind(match options.endpoint {
            Kind::Msg => EndpointKind::Connected,
            Kind::Rdm => EndpointKind::Reliable,
            Kind::Dgram => EndpointKind::Datagram,
        })
        .capabilities(match options.mode {
            Mode::Msg => Capabilities::MSG,
            Mode::Tagged => Capabilities::TAGGED,
        });
    if let Some(name) = &options.provider {
        builder = builder.provider(name);
    }
    let mut address = Some(local);
    if let Some(name) = &options.domain {
        builder = builder.domain_name(name);
        // An interface is listed once for each of its addresses.
        address = (builder.providers()?.iter())
            .filter_map(Provider::address)
            .find(|address| address.is_ipv6() == local.is_ipv6());
    }
    if let Some(address) = address {
        builder = builder.address(address);
    }
    Ok(builder.build()?)
}

async fn connect(domain: &Domain, control: &mut Control) -> Result<Connection> {
    let receives = ReceiveBuffers::caller_posted();
    if control.is_client {
        let address = control.recv_address().await?.socket_addr();
        let address = address.context("the server has no IP address")?;
        let builder = Connection::builder()
            .domain(domain)
            .receive_buffers(receives);
        return Ok(builder.connect(address).await?);
    }
    let ip = domain.provider().address().unwrap_or(control.local_ip()?);
    let builder = Listener::builder().domain(domain).receive_buffers(receives);
    let listener = builder.bind((ip, 0)).await?;
    control.send_address(&listener.local_addr().into()).await?;
    control
        .watch(async { Ok(listener.accept().await?.0) })
        .await
}

async fn introduce(domain: &Domain, control: &mut Control) -> Result<(Peer, Endpoint)> {
    let builder = Endpoint::builder().domain(domain);
    let endpoint = builder
        .receive_buffers(ReceiveBuffers::caller_posted())
        .open()
        .await?;
    // The server is meant to go first, but neither address depends on the other.
    control.send_address(endpoint.address()).await?;
    let peer = endpoint.insert(&control.recv_address().await?)?;
    Ok((peer, endpoint))
}
