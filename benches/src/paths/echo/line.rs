//! One task's use of a link, and the opening of all links of a kind.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use fabric_async::net::FabricStream;
use fabric_async::{Address, Buffer, Connection, Domain, Endpoint, Listener, Peer, ReceiveBuffers};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::case::{Case, EndpointKind, PAYLOAD, Role};
use crate::paths::{Side, library, service, stream};

pub(super) trait Line: Send + 'static {
    fn send(&mut self) -> impl Future<Output = Result<()>> + Send;
    fn recv(&mut self) -> impl Future<Output = Result<()>> + Send;
}

/// What carries them, and the lines.
type Lines<L> = Result<(String, Vec<L>)>;

pub(super) struct Messages {
    link: Link,
    /// `None` while it is being sent.
    message: Option<Buffer>,
    size: usize,
    injects: bool,
}

#[derive(Clone)]
enum Link {
    Connection(Connection),
    Endpoint(Endpoint, Peer),
}

pub(super) struct Bytes<S> {
    stream: S,
    message: Vec<u8>,
}

pub(super) async fn messages(domain: &Domain, case: &Case, side: &Side) -> Lines<Messages> {
    let (depth, size) = case.receive_buffers(side.role);
    let (receives, mut links) = (ReceiveBuffers::pooled(size, depth), Vec::new());
    match (case.endpoint, side.role) {
        (EndpointKind::Rdm, _) => {
            let builder = Endpoint::builder().domain(domain).receive_buffers(receives);
            let endpoint = builder.open().await?;
            let peer = endpoint.insert(&side.control.exchange::<Address>(endpoint.address())?)?;
            links.push(Link::Endpoint(endpoint, peer));
        }
        (EndpointKind::Msg, Role::Initiator) => {
            let builder = Connection::builder()
                .domain(domain)
                .receive_buffers(receives);
            let address: SocketAddr = side.control.recv()?;
            for _ in 0..case.setting.links {
                links.push(Link::Connection(builder.connect(address).await?));
            }
        }
        (EndpointKind::Msg, Role::Target) => {
            let builder = Listener::builder().domain(domain).receive_buffers(receives);
            let listener = builder.bind((side.source, 0)).await?;
            side.control.send(&listener.local_addr())?;
            for _ in 0..case.setting.links {
                links.push(Link::Connection(listener.accept().await?.0));
            }
        }
    }
    let count = match side.role {
        Role::Initiator => case.setting.tasks.max(links.len()),
        Role::Target => links.len(),
    };
    let mut lines = Vec::new();
    for link in links.into_iter().cycle().take(count) {
        let mut message = domain.buffer(size).await?;
        message.fill(PAYLOAD);
        lines.push(Messages {
            link,
            message: Some(message),
            size,
            injects: size <= domain.provider().inject_size(),
        });
    }
    Ok((library::describe(domain.provider()), lines))
}

pub(super) async fn streams(case: &Case, side: &Side) -> Lines<Bytes<FabricStream>> {
    let mut streams = Vec::new();
    if side.role == Role::Initiator {
        let (client, address) = (
            service::client(case, side)?,
            side.control.recv::<SocketAddr>()?,
        );
        for _ in 0..case.setting.links {
            streams.push(client.connect(address).await?);
        }
    } else {
        let listener = service::listen(case, side).await?;
        for _ in 0..case.setting.links {
            streams.push(listener.accept().await?.0);
        }
    }
    Ok((
        service::describe(streams[0].link()),
        Bytes::of(streams, case),
    ))
}

pub(super) async fn tcp(case: &Case, side: &Side) -> Lines<Bytes<TcpStream>> {
    let mut streams = Vec::new();
    for _ in 0..case.setting.links {
        streams.push(stream::connect(side).await?);
    }
    Ok(("kernel TCP".into(), Bytes::of(streams, case)))
}

impl Line for Messages {
    async fn send(&mut self) -> Result<()> {
        let peer = match &self.link {
            Link::Connection(connection) => connection.peer(),
            Link::Endpoint(_, peer) => peer,
        };
        match &self.message {
            Some(message) if self.injects => peer.send_slice(message).await?,
            _ => self.message = Some(peer.send(self.message.take().context("no buffer")?).await?),
        }
        Ok(())
    }

    async fn recv(&mut self) -> Result<()> {
        let message = match &self.link {
            Link::Connection(connection) => connection.recv().await?,
            Link::Endpoint(endpoint, _) => endpoint.recv().await?,
        };
        let len = message.context("the peer closed the link")?.len();
        ensure!(len == self.size, "received {len} bytes of {}", self.size);
        Ok(())
    }
}

impl<S> Bytes<S> {
    fn of(streams: Vec<S>, case: &Case) -> Vec<Self> {
        let line = |stream| Self {
            stream,
            message: vec![PAYLOAD; case.size],
        };
        streams.into_iter().map(line).collect()
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Line for Bytes<S> {
    async fn send(&mut self) -> Result<()> {
        Ok(self.stream.write_all(&self.message).await?)
    }

    async fn recv(&mut self) -> Result<()> {
        self.stream.read_exact(&mut self.message).await?;
        Ok(())
    }
}
