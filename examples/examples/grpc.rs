//! One tonic service, served over the fabric and to ordinary gRPC clients, on one port.
//!
//! ```text
//! grpc                                      a server and a client of each kind, on loopback
//! grpc serve 127.0.0.1:7471
//! grpc call 127.0.0.1:7471 hello            a unary call
//! grpc chat 127.0.0.1:7471 one two three    a two-way stream
//! grpc call 127.0.0.1:7471 hello --plain    tonic's own TCP client
//! ```

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::{Args, Parser, Subcommand};
use fabric_async::net::{FabricConnector, FabricListener, Link};
use fabric_example_proto::echo::Payload;
use fabric_example_proto::echo::echo_client::EchoClient;
use fabric_example_proto::echo::echo_server::{Echo, EchoServer};
use fabric_examples::Transports;
use futures::SinkExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

/// The header in which the server says how it sees the client.
const CALLER: &str = "x-caller";
const REPLY_LIMIT: Duration = Duration::from_secs(30);
/// How long calls may go on once the server is told to stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

/// Echoes gRPC calls. With no command, runs a server and a client of each kind on loopback.
#[derive(Parser)]
#[command(name = "grpc")]
struct Options {
    #[command(flatten)]
    transports: Transports,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serves until SIGINT or SIGTERM
    Serve {
        /// HOST:PORT; port 0 takes any free one
        address: String,
    },
    /// Makes a unary call for each text, and prints the replies
    Call(Texts),
    /// Sends each text on one two-way stream, and prints the replies
    Chat(Texts),
}

#[derive(Args)]
struct Texts {
    /// The server's HOST:PORT
    address: String,
    /// The messages
    #[arg(required = true)]
    texts: Vec<String>,
    /// Connects as any gRPC client does, over plain TCP
    #[arg(long, conflicts_with_all = ["provider", "without", "without_libfabric"])]
    plain: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    let transports = &options.transports;
    let (
        Texts {
            address,
            texts,
            plain,
        },
        is_stream,
    ) = match options.command {
        Some(Command::Serve { address }) => return serve_until_signal(transports, &address).await,
        Some(Command::Call(texts)) => (texts, false),
        Some(Command::Chat(texts)) => (texts, true),
        None => return demonstrate(transports).await,
    };
    let mut client = connect(&address, (!plain).then_some(transports)).await?;
    let messages: Vec<Bytes> = texts.into_iter().map(Bytes::from).collect();
    let (caller, replies) = match is_stream {
        true => chat(&mut client, &messages).await?,
        false => call(&mut client, &messages).await?,
    };
    eprintln!("the server saw {caller}");
    for reply in replies {
        println!("{}", String::from_utf8_lossy(&reply));
    }
    Ok(())
}

struct Echoer;

#[tonic::async_trait]
impl Echo for Echoer {
    type StreamingStream = Streaming<Payload>;

    async fn unary(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        echo(request)
    }

    async fn streaming(
        &self,
        request: Request<Streaming<Payload>>,
    ) -> Result<Response<Self::StreamingStream>, Status> {
        echo(request)
    }
}

fn echo<T>(request: Request<T>) -> Result<Response<T>, Status> {
    // It takes the place of `request.remote_addr()`, which knows only tonic's own sockets.
    let link = request.extensions().get::<Link>();
    let link = link.ok_or_else(|| Status::internal("the request came from no FabricListener"))?;
    let caller = format!("{} over {}", link.peer_addr(), link.transport());
    tracing::info!(caller, "a call came");

    let caller = caller
        .parse()
        .map_err(|error| Status::from_error(Box::new(error)))?;
    let mut response = Response::new(request.into_inner());
    response.metadata_mut().insert(CALLER, caller);
    Ok(response)
}

async fn listen(transports: &Transports, address: &str) -> Result<FabricListener> {
    let builder = transports.listener().plain_tcp(Duration::from_secs(1));
    let listener = builder.bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    Ok(listener)
}

async fn serve(listener: FabricListener, stop: impl Future<Output = ()>) -> Result<()> {
    let service = EchoServer::new(Echoer);
    let incoming = listener.into_incoming();
    Ok(Server::builder()
        .serve_with_incoming_shutdown(service, incoming, stop)
        .await?)
}

async fn serve_until_signal(transports: &Transports, address: &str) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = listen(transports, address).await?;
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let mut serving = std::pin::pin!(serve(listener, async { stopped.await.unwrap_or(()) }));
    tokio::select! {
        outcome = &mut serving => return outcome,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    let _ = stop.send(());
    let drained = timeout(DRAIN_LIMIT, serving).await;
    drained.with_context(|| format!("calls were still open after {DRAIN_LIMIT:?}"))?
}

/// Without `transports`, this is an ordinary tonic client.
async fn connect(address: &str, transports: Option<&Transports>) -> Result<EchoClient<Channel>> {
    let endpoint = fabric_examples::grpc_uri(address)?;
    let endpoint = Endpoint::from_shared(endpoint)?.timeout(REPLY_LIMIT);
    let channel = match transports {
        Some(transports) => {
            let connector = FabricConnector::from(transports.stream());
            endpoint.connect_with_connector(connector).await
        }
        None => endpoint.connect().await,
    };
    Ok(EchoClient::new(channel?))
}

/// Gives how the server saw us, and its replies.
async fn call(
    client: &mut EchoClient<Channel>,
    messages: &[Bytes],
) -> Result<(String, Vec<Bytes>)> {
    let (mut caller, mut replies) = (String::new(), Vec::new());
    for data in messages.iter().cloned() {
        let response = client.unary(Payload { data }).await?;
        caller = caller_in(&response)?;
        replies.push(response.into_inner().data);
    }
    Ok((caller, replies))
}

/// Like `call`, on one stream. Each reply comes before the next message goes.
async fn chat(
    client: &mut EchoClient<Channel>,
    messages: &[Bytes],
) -> Result<(String, Vec<Bytes>)> {
    let (mut outgoing, requests) = futures::channel::mpsc::channel(1);
    let response = client.streaming(requests).await?;
    let caller = caller_in(&response)?;
    let (mut incoming, mut replies) = (response.into_inner(), Vec::new());
    for data in messages.iter().cloned() {
        outgoing.send(Payload { data }).await?;
        let reply = timeout(REPLY_LIMIT, incoming.message()).await;
        let reply = reply.with_context(|| format!("no reply within {REPLY_LIMIT:?}"))??;
        replies.push(reply.context("the server ended the stream early")?.data);
    }
    Ok((caller, replies))
}

fn caller_in<T>(response: &Response<T>) -> Result<String> {
    let caller = response.metadata().get(CALLER);
    Ok(caller
        .context("the server does not name its caller")?
        .to_str()?
        .to_owned())
}

async fn demonstrate(transports: &Transports) -> Result<()> {
    let listener = listen(transports, "127.0.0.1:0").await?;
    let address = listener.local_addr()?.to_string();
    tokio::spawn(serve(listener, std::future::pending()));

    let pattern = Bytes::from_iter((0..=250).cycle().take(1 << 20));
    let messages = [0, 64, 8 << 10, pattern.len()].map(|size| pattern.slice(..size));
    let client = async |transports| {
        let mut client = connect(&address, transports).await?;
        let (caller, replies) = call(&mut client, &messages).await?;
        ensure!(replies == messages, "a unary reply is wrong");
        println!("{caller}: {} unary calls", replies.len());
        let (caller, replies) = chat(&mut client, &messages).await?;
        ensure!(replies == messages, "a streamed reply is wrong");
        println!("{caller}: {} messages each way on a stream", replies.len());
        Ok(())
    };
    tokio::try_join!(client(Some(transports)), client(None))?;
    println!("every reply matched");
    Ok(())
}
