//! tonic's unary calls to an echo service, on a fabric stream or on TCP, with the same settings.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use fabric_async::net::FabricConnector;
use fabric_example_proto::echo::Payload;
use fabric_example_proto::echo::echo_client::EchoClient;
use fabric_example_proto::echo::echo_server::{Echo, EchoServer};
use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt};
use tokio::task::spawn_blocking;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

use super::{Side, service, stream};
use crate::case::{Case, PAYLOAD, Role};
use crate::meter::{Meter, Samples};

#[derive(Clone, Copy)]
pub(super) enum Over {
    Fabric,
    Tcp,
}

struct Mirror;

#[tonic::async_trait]
impl Echo for Mirror {
    type StreamingStream = BoxStream<'static, Result<Payload, Status>>;

    async fn unary(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        Ok(Response::new(request.into_inner()))
    }

    async fn streaming(
        &self,
        request: Request<Streaming<Payload>>,
    ) -> Result<Response<Self::StreamingStream>, Status> {
        Ok(Response::new(request.into_inner().boxed()))
    }
}

pub(super) async fn measure(case: Case, side: Side, over: Over) -> Result<(Samples, Side, ())> {
    let side = Arc::new(side);
    let samples = match side.role {
        Role::Initiator => call(&case, &side, over).await?,
        Role::Target => serve(&case, &side, over).await?,
    };
    let side = Arc::into_inner(side).expect("no barrier is under way");
    Ok((samples, side, ()))
}

async fn serve(case: &Case, side: &Arc<Side>, over: Over) -> Result<Samples> {
    let service = EchoServer::new(Mirror).max_decoding_message_size(usize::MAX);
    let router = Server::builder().add_service(service);
    match over {
        Over::Fabric => {
            let incoming = service::listen(case, side).await?.into_incoming();
            tokio::spawn(router.serve_with_incoming(incoming))
        }
        Over::Tcp => {
            let incoming = TcpIncoming::from(stream::listen(side).await?).with_nodelay(Some(true));
            tokio::spawn(router.serve_with_incoming(incoming))
        }
    };
    let mut meter = Meter::new(case, side.role);
    for _ in case.phases() {
        barrier(side).await?;
        meter.start();
    }
    barrier(side).await?;
    Ok(meter.finish("tonic"))
}

async fn call(case: &Case, side: &Arc<Side>, over: Over) -> Result<Samples> {
    let server = Endpoint::from_shared(format!("http://{}", side.control.recv::<SocketAddr>()?))?;
    let (channel, transport) = match over {
        Over::Fabric => {
            let connector = FabricConnector::from(service::client(case, side)?);
            let channel = server.connect_with_connector(connector.clone()).await?;
            (channel, connector.link().as_ref().map(service::describe))
        }
        Over::Tcp => (server.tcp_nodelay(true).connect().await?, None),
    };
    let client = EchoClient::new(channel).max_decoding_message_size(usize::MAX);
    let data = Bytes::from(vec![PAYLOAD; case.size]);
    let mut meter = Meter::new(case, side.role);
    for rounds in case.phases() {
        barrier(side).await?;
        meter.start();
        for _ in 0..rounds {
            let one = || echo(client.clone(), data.clone());
            match case.window() {
                1 => one().await?,
                // A task for each, as a service's requests have.
                window => {
                    let spawn = |_| tokio::spawn(one()).unwrap_or_else(|error| Err(error.into()));
                    try_join_all((0..window).map(spawn)).await?;
                }
            }
            meter.lap();
        }
    }
    let samples = meter.finish(&format!(
        "tonic on {}",
        transport.as_deref().unwrap_or("kernel TCP")
    ));
    barrier(side).await?;
    Ok(samples)
}

async fn echo(mut client: EchoClient<Channel>, data: Bytes) -> Result<()> {
    let len = data.len();
    let reply = client.unary(Payload { data }).await?.into_inner().data;
    ensure!(
        reply.len() == len && reply.last() == Some(&PAYLOAD),
        "a reply is damaged"
    );
    Ok(())
}

/// A barrier that leaves the runtime's worker to the service.
async fn barrier(side: &Arc<Side>) -> Result<()> {
    let side = Arc::clone(side);
    spawn_blocking(move || side.control.barrier()).await?
}
