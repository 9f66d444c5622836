//! A key-value store. Requests are gRPC calls, and large values are read by RMA on the same link.
//!
//! ```text
//! kv                                   a server and clients on several transports, on loopback
//! kv serve 127.0.0.1:7471
//! kv put 127.0.0.1:7471 KEY < FILE
//! kv get 127.0.0.1:7471 KEY > FILE
//! kv delete 127.0.0.1:7471 KEY
//! kv check 127.0.0.1:7471              readers against writers, with every value checked
//! ```
//!
//! A client asks where a value is, reads it, and then asks whether the key still has that version. If it
//! has, the memory was not reused meanwhile. If not, the client discards the bytes and tries again. The
//! server keeps nothing for a reader, so one that dies or stalls costs it nothing.
//!
//! A client that can read one value can read all of the store's memory.

mod arena;
mod check;
mod client;
mod server;

use std::io::{Read, Write, stdin, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::{Args, Parser, Subcommand, value_parser};
use fabric_async::net::{FabricListener, FabricStream};
use fabric_examples::Transports;
use futures::future::try_join_all;

use crate::check::check;
use crate::client::Client;
use crate::server::Service;

const LARGEST_KEY: usize = 1 << 10;
const LARGEST_VALUE: usize = 16 << 20;
const LARGEST_MESSAGE: usize = LARGEST_VALUE + 2 * LARGEST_KEY;

/// A key-value store over gRPC and RMA. With no command, runs a server and some clients on loopback.
#[derive(Parser)]
#[command(name = "kv")]
struct Options {
    #[command(flatten)]
    transports: Transports,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serves an empty store
    Serve {
        /// HOST:PORT; port 0 takes any free one
        address: String,
        /// The store's size. RDMA hardware pins all of it
        #[arg(long, value_name = "MIB", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
        memory: u32,
    },
    /// Sets a key to the standard input, of up to 16 MiB
    Put(Entry),
    /// Writes a key's value to the standard output
    Get(Entry),
    /// Removes a key
    Delete(Entry),
    /// Reads the keys `check/N` while it replaces and deletes them, and checks every value
    Check {
        /// The server's HOST:PORT
        address: String,
        /// How often each writer writes
        #[arg(long, default_value_t = 100)]
        rounds: u32,
    },
}

#[derive(Args)]
struct Entry {
    /// The server's HOST:PORT
    address: String,
    /// Text of up to 1 KiB
    key: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    let transports = &options.transports;
    let connect = async |address: &str| Client::connect(transports.stream(), address).await;
    match options.command {
        Some(Command::Serve { address, memory }) => {
            let service = Service::new((memory as usize) << 20)?;
            service.serve(listen(transports, &address).await?).await?;
        }
        Some(Command::Put(Entry { address, key })) => {
            let value = read_input()?;
            let (mut client, len) = (connect(&address).await?, value.len());
            client.put(&key, value).await?;
            eprintln!("stored {len} bytes over {}", client.link().transport());
        }
        Some(Command::Get(Entry { address, key })) => {
            let mut client = connect(&address).await?;
            let found = client.get(&key).await?;
            let (value, path) = found.with_context(|| format!("there is no key {key:?}"))?;
            stdout().write_all(&value)?;
            stdout().flush()?;
            let (len, link) = (value.len(), client.link());
            eprintln!("read {len} bytes by {path} over {}", link.transport());
        }
        Some(Command::Delete(Entry { address, key })) => {
            let existed = connect(&address).await?.delete(&key).await?;
            ensure!(existed, "there is no key {key:?}");
        }
        Some(Command::Check { address, rounds }) => {
            check(connect(&address).await?, rounds.into()).await?;
        }
        None => demonstrate(transports).await?,
    }
    Ok(())
}

fn read_input() -> Result<Bytes> {
    let mut value = Vec::new();
    stdin()
        .take(LARGEST_VALUE as u64 + 1)
        .read_to_end(&mut value)?;
    ensure!(
        value.len() <= LARGEST_VALUE,
        "a value has at most {LARGEST_VALUE} bytes"
    );
    Ok(value.into())
}

async fn listen(transports: &Transports, address: &str) -> Result<FabricListener> {
    let listener = transports.listener().bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    Ok(listener)
}

/// The server allows every transport, and the flags choose the first client's.
async fn demonstrate(transports: &Transports) -> Result<()> {
    let any = Transports {
        handshake_timeout: transports.handshake_timeout,
        ..Transports::default()
    };
    let listener = listen(&any, "127.0.0.1:0").await?;
    let address = listener.local_addr()?.to_string();
    tokio::spawn(Service::new(32 << 20)?.serve(listener));

    let builders = [
        transports.stream(),
        FabricStream::builder().without_libfabric(),
    ];
    let mut clients = try_join_all(builders.map(|one| Client::connect(one, &address))).await?;
    for (key, size) in [("small", 100), ("large", 1 << 20)] {
        let value = Bytes::from_iter((0..=250).cycle().take(size));
        clients[0].put(key, value.clone()).await?;
        for client in &mut clients {
            let (found, path) = client.get(key).await?.context("a value is missing")?;
            ensure!(found == value, "a value is wrong");
            println!("{}: read {size} bytes by {path}", client.link().transport());
        }
    }
    println!("and while the keys are replaced and deleted:");
    try_join_all(clients.into_iter().map(|client| check(client, 10))).await?;
    Ok(())
}
