//! A client. The server is never killed, so here every error is a failure.

use anyhow::{Context, Result};
use fabric_async::net::FabricStream;
use fabric_async::{Connection, RemoteRegion};
use futures::future::try_join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::config::{Config, Flow, Kind, ServerAddrs};
use crate::control::{ClientHello, Control, Goodbye, ServerHello};
use crate::traffic::{MemoryFlow, MessageFlow, Random, Role, SharedEndpoint};
use crate::worker::{self, Event};

/// The most rounds on one connection or stream.
const MOST_ROUNDS: u64 = 40;

pub(crate) async fn run(config: &'static Config, addrs: ServerAddrs, client: u64) -> Result<()> {
    let mut random = Random::new(client);
    let kinds = (0..config.flows).flat_map(|_| &config.kinds);
    let flows = kinds.map(|&kind| {
        let id = random.u64(..);
        Flow { id, client, kind }
    });
    let (on_endpoint, on_links): (Vec<_>, Vec<_>) =
        flows.partition(|flow| flow.kind.is_on_endpoint());

    let shared = match on_endpoint.is_empty() {
        true => None,
        false => Some(SharedEndpoint::open(config, |error| worker::fail(error)).await?),
    };
    // Before the server knows where to send.
    let receivers: Vec<_> = (shared.iter())
        .flat_map(|shared| on_endpoint.iter().map(|&flow| shared.receiver(flow)))
        .collect();
    let mut control = Control::new(TcpStream::connect(addrs.control).await?);
    let hello = ClientHello {
        client,
        endpoint: (shared.as_ref()).map(|shared| shared.endpoint.address().clone()),
        flows: on_endpoint,
    };
    control.send(&hello).await?;
    let reply: ServerHello = config
        .with_timeout("the server's hello", control.recv())
        .await?;
    worker::emit(&Event::Joined);

    let mut tasks = Vec::new();
    if let Some((shared, address)) = shared.as_ref().zip(reply.endpoint) {
        let peer = shared.endpoint.insert(&address)?;
        let mut regions = reply.regions.into_iter();
        for (flow, receiver) in hello.flows.into_iter().zip(receivers) {
            tasks.push(match receiver {
                Some(receiver) => {
                    let messages =
                        MessageFlow::between_endpoints(flow, Role::Client, &peer, receiver);
                    spawn(flow, messages.run_client(config, u64::MAX))
                }
                None => {
                    let region = regions.next().context("a flow has no region")?;
                    let memory = MemoryFlow::new(flow, peer.clone(), region)?;
                    spawn(flow, memory.run(config, u64::MAX))
                }
            });
        }
    }
    let loops = on_links
        .into_iter()
        .map(|flow| reconnect_loop(config, addrs, flow));
    tasks.extend(loops.map(tokio::spawn));
    try_join_all(tasks).await?;

    control.send(&Goodbye).await?;
    let Goodbye = config
        .with_timeout("the server's goodbye", control.recv())
        .await?;
    if let Some(shared) = shared {
        let shutdown = async { Ok(shared.endpoint.shutdown().await?) };
        config
            .with_timeout("closing the endpoint", shutdown)
            .await?;
    }
    Ok(())
}

fn spawn(
    flow: Flow,
    work: impl Future<Output = Result<()>> + Send + 'static,
) -> tokio::task::JoinHandle<()> {
    tokio::spawn(async move { exit_on_error(flow, work.await) })
}

fn exit_on_error(flow: Flow, outcome: Result<()>) {
    outcome.unwrap_or_else(|error| worker::fail(error.context(flow.label())));
}

/// Opens link after link, each for a new flow like `first`.
async fn reconnect_loop(config: &Config, addrs: ServerAddrs, first: Flow) {
    let mut random = Random::new(first.id);
    loop {
        let id = random.u64(..);
        let flow = Flow { id, ..first };
        exit_on_error(flow, run_link(config, addrs, flow, &mut random).await);
        if worker::is_stopping() {
            return;
        }
    }
}

async fn run_link(
    config: &Config,
    addrs: ServerAddrs,
    flow: Flow,
    random: &mut Random,
) -> Result<()> {
    let rounds = random.u64(1..=MOST_ROUNDS);
    if flow.kind.is_on_stream() {
        let addr = addrs.streams.context("the server takes no streams")?;
        let builder = FabricStream::builder().provider(&config.provider);
        // A machine that is merely busy must not be mistaken for a provider that does not work.
        let builder = (builder.fallback_timeout(config.stall)).handshake_timeout(config.stall);
        let connect = async {
            let mut stream = random.retry_cancelled(|| builder.connect(addr)).await?;
            stream.write_all(&flow.to_bytes()).await?;
            Ok(stream)
        };
        let stream = config.with_timeout("connecting", connect).await?;
        let messages = MessageFlow::on_stream(flow, Role::Client, stream);
        return messages.run_client(config, rounds).await;
    }
    let addr = addrs
        .connections
        .context("the server takes no connections")?;
    let builder = Connection::builder().provider(&config.provider);
    let builder = builder
        .handshake_data(flow.to_bytes())
        .connect_timeout(config.stall);
    let connection = random.retry_cancelled(|| builder.connect(addr)).await?;
    if flow.kind == Kind::Connection {
        let messages = MessageFlow::on_connection(flow, Role::Client, connection);
        return messages.run_client(config, rounds).await;
    }
    let region = RemoteRegion::from_bytes(connection.handshake_data())?;
    let memory = MemoryFlow::new(flow, connection.peer().clone(), region)?;
    memory.run(config, rounds).await?;
    let close = async {
        Ok(random
            .maybe_cancel(connection.shutdown())
            .await
            .transpose()?)
    };
    config.with_timeout("closing", close).await.map(drop)
}
