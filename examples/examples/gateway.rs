//! A pair of gateways that carry any TCP protocol over the fabric, for programs that cannot be changed.
//!
//! ```text
//! client --TCP--> gateway entry --fabric--> gateway exit --TCP--> server
//!
//! gateway                                       all four, on loopback
//! gateway exit 127.0.0.1:7471 127.0.0.1:8000    beside the server
//! gateway entry 127.0.0.1:8080 127.0.0.1:7471   beside the client
//! ```

use std::io;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand};
use fabric_async::Domain;
use fabric_async::net::{FabricListener, FabricStream, FabricStreamBuilder};
use fabric_examples::Transports;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpStream, lookup_host};

const BUFFER: usize = 64 << 10;
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// The pause after `accept` fails, as it does while descriptors have run out.
const PAUSE: Duration = Duration::from_millis(100);

/// Carries TCP connections over the fabric. With no command, runs both gateways on loopback.
#[derive(Parser)]
#[command(name = "gateway")]
struct Options {
    #[command(flatten)]
    transports: Transports,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Takes TCP connections, and carries each over the fabric to an exit
    Entry(Route),
    /// Takes fabric streams, and carries each over TCP to a server
    Exit(Route),
}

#[derive(Args)]
struct Route {
    /// The HOST:PORT to listen at; port 0 takes any free one
    address: String,
    /// The HOST:PORT to connect to
    target: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn,gateway=info");
    fabric_examples::report(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    let transports = &options.transports;
    match options.command {
        Some(Command::Entry(Route { address, target })) => {
            check_target(&target).await?;
            // Else a provider that is missing would show only when a client comes.
            if let Some(name) = &transports.provider {
                Domain::builder().provider(name).build()?;
            }
            let listener = TcpListener::bind(&address).await;
            let listener = listener.with_context(|| format!("bind HOST:PORT `{address}`"))?;
            println!("listening on {}", listener.local_addr()?);
            entry(listener, transports.stream(), target).await
        }
        Some(Command::Exit(Route { address, target })) => {
            check_target(&target).await?;
            let listener = transports.listener().bind(&address).await?;
            println!("listening on {}", listener.local_addr()?);
            exit(listener, target).await
        }
        None => demonstrate(transports).await,
    }
}

/// Finds a typing error now. The name is looked up again for each client.
async fn check_target(target: &str) -> Result<()> {
    let found = lookup_host(target).await.map(drop);
    found.with_context(|| format!("look up HOST:PORT `{target}`"))
}

async fn entry(listener: TcpListener, builder: FabricStreamBuilder, target: String) -> Result<()> {
    loop {
        let (socket, client) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "a client could not be accepted");
                tokio::time::sleep(PAUSE).await;
                continue;
            }
        };
        let (builder, target) = (builder.clone(), target.clone());
        spawn_for(client, async move {
            match builder.connect(target).await {
                Ok(stream) => relay(socket, stream, client).await,
                Err(error) => socket.set_zero_linger().and(Err(error)),
            }
        });
    }
}

async fn exit(listener: FabricListener, target: String) -> Result<()> {
    loop {
        let (stream, client) = listener.accept().await?;
        let connecting = tokio::time::timeout(CONNECT_LIMIT, TcpStream::connect(target.clone()));
        spawn_for(client, async move {
            match connecting.await.unwrap_or_else(|late| Err(late.into())) {
                Ok(socket) => relay(socket, stream, client).await,
                Err(error) => {
                    stream.reset(format_args!("the server cannot be reached: {error}"));
                    Err(error)
                }
            }
        });
    }
}

/// Gives each client a task, so that its failure is its own.
fn spawn_for(client: SocketAddr, work: impl Future<Output = io::Result<()>> + Send + 'static) {
    tokio::spawn(async move {
        if let Err(error) = work.await {
            tracing::warn!(%client, %error, "a connection failed");
        }
    });
}

/// Copies in both directions, and passes on the end of each by itself.
async fn relay(
    mut socket: TcpStream,
    mut stream: FabricStream,
    client: SocketAddr,
) -> io::Result<()> {
    tracing::info!(%client, transport = %stream.transport(), "relaying");
    // Until both directions have ended, closing resets the socket, also if this process is killed. An
    // orderly close would make a response that was cut short look complete.
    let copying = async {
        socket.set_zero_linger()?;
        socket.set_nodelay(true)?;
        copy_bidirectional_with_sizes(&mut socket, &mut stream, BUFFER, BUFFER).await
    };
    if let Err(error) = copying.await {
        stream.reset(&error);
        return Err(error);
    }
    Ok(rustix::net::sockopt::set_socket_linger(&socket, None)?)
}

async fn demonstrate(transports: &Transports) -> Result<()> {
    let server = TcpListener::bind("127.0.0.1:0").await?;
    let far = transports.listener().bind("127.0.0.1:0").await?;
    let near = TcpListener::bind("127.0.0.1:0").await?;
    let (entry_at, exit_at, server_at) =
        (near.local_addr()?, far.local_addr()?, server.local_addr()?);
    println!("entry {entry_at} -> exit {exit_at} -> server {server_at}");
    tokio::spawn(entry(near, transports.stream(), exit_at.to_string()));
    tokio::spawn(exit(far, server_at.to_string()));

    // The server answers only once the request has ended, which takes a half-close through both.
    tokio::spawn(async move {
        let (mut socket, _) = server.accept().await?;
        let mut request = Vec::new();
        socket.read_to_end(&mut request).await?;
        socket.write_all(&request).await
    });

    let request: Vec<u8> = (0..=250).cycle().take(4 << 20).collect();
    let mut reply = Vec::new();
    let exchange = async {
        let mut socket = TcpStream::connect(entry_at).await?;
        socket.write_all(&request).await?;
        socket.shutdown().await?;
        socket.read_to_end(&mut reply).await
    };
    exchange
        .await
        .context("the gateways dropped the connection")?;
    ensure!(reply == request, "the reply is wrong");
    println!(
        "{} bytes went there and back, after a half-close",
        reply.len()
    );
    Ok(())
}
