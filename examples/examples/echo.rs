//! An echo server and its client. Messages travel as they are, so either side can be a C program.
//!
//! ```text
//! echo                              a server and some clients, on loopback
//! echo serve 127.0.0.1:7471
//! echo send 127.0.0.1:7471 hello
//! ```

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use fabric_async::{Connection, ErrorKind, HostPort, Listener, Message, ReceiveBuffers};
use futures::future::try_join_all;

const LARGEST_MESSAGE: usize = 1 << 20;
const REPLY_LIMIT: Duration = Duration::from_secs(10);

/// Echoes messages over libfabric. With no command, runs a server and some clients on loopback.
#[derive(Parser)]
#[command(name = "echo")]
struct Options {
    /// The libfabric provider [default: RDMA hardware if it has the address, else tcp]
    #[arg(long, global = true)]
    provider: Option<String>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Echoes every message of up to 1 MiB
    Serve {
        /// HOST:PORT; port 0 takes any free one
        address: String,
    },
    /// Sends one message, and prints the reply
    Send {
        /// The server's HOST:PORT
        address: String,
        /// The message
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    let provider = options.provider.as_deref();
    match options.command {
        Some(Command::Serve { address }) => serve(listen(provider, address).await?).await,
        Some(Command::Send { address, text }) => {
            let connection = connect(provider, address).await?;
            let reply = ask(&connection, text.as_bytes()).await?;
            stdout().write_all(&[&reply[..], b"\n"].concat())?;
            Ok(connection.shutdown().await?)
        }
        None => demonstrate(provider).await,
    }
}

async fn listen(provider: Option<&str>, address: impl HostPort) -> Result<Listener> {
    let mut builder =
        Listener::builder().receive_buffers(ReceiveBuffers::pooled(LARGEST_MESSAGE, 4));
    if let Some(name) = provider {
        builder = builder.provider(name);
    }
    let listener = builder.bind(address).await?;
    println!("listening on {}", listener.local_addr());
    Ok(listener)
}

/// Gives each client a task, so that its failure is its own.
async fn serve(listener: Listener) -> Result<()> {
    loop {
        match listener.accept().await {
            Ok((connection, client)) => {
                tokio::spawn(async move {
                    if let Err(error) = echo(connection).await {
                        eprintln!("dropped {client}: {error}");
                    }
                });
            }
            Err(error) if error.kind() == ErrorKind::Closed => return Err(error.into()),
            Err(error) => eprintln!("refused a client: {error}"),
        }
    }
}

async fn echo(connection: Connection) -> Result<()> {
    while let Some(message) = connection.recv().await? {
        connection.send(message).await?;
    }
    Ok(())
}

async fn connect(provider: Option<&str>, address: impl HostPort) -> Result<Connection> {
    let mut builder =
        Connection::builder().receive_buffers(ReceiveBuffers::pooled(LARGEST_MESSAGE, 1));
    if let Some(name) = provider {
        builder = builder.provider(name);
    }
    Ok(builder.connect(address).await?)
}

async fn ask(connection: &Connection, message: &[u8]) -> Result<Message> {
    let exchange = async {
        connection.send_slice(message).await?;
        connection.recv().await
    };
    tokio::time::timeout(REPLY_LIMIT, exchange)
        .await
        .with_context(|| format!("no reply within {REPLY_LIMIT:?}"))??
        .context("the server closed the connection without a reply")
}

async fn demonstrate(provider: Option<&str>) -> Result<()> {
    const ROUNDS: u32 = 100;

    let listener = listen(provider, "127.0.0.1:0").await?;
    let address = listener.local_addr();
    println!("provider: {}", listener.domain().provider());
    tokio::spawn(serve(listener));

    let client = async |size: usize| {
        let connection = connect(provider, address).await?;
        let message: Vec<u8> = (0..=250).cycle().take(size).collect();
        let start = Instant::now();
        for _ in 0..ROUNDS {
            let reply = ask(&connection, &message).await?;
            ensure!(*reply == *message, "a reply of {size} bytes is wrong");
        }
        let (name, time) = (connection.local_addr(), start.elapsed());
        println!("client {name}: {ROUNDS} echoes of {size} bytes in {time:.1?}");
        Ok(connection.shutdown().await?)
    };
    try_join_all([0, 64, 4096, LARGEST_MESSAGE].map(client)).await?;
    println!("every reply matched");
    Ok(())
}
