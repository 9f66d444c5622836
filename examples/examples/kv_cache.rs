//! A decode process has a prefill process compute the KV cache of each request, and takes it layer by layer.
//!
//! ```text
//! kv_cache                                 both sides, on loopback
//! kv_cache prefill 0.0.0.0:7471
//! kv_cache decode HOST:7471 --requests 100
//! ```

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use fabric_async::transfer::{Pool, RemoteLease, Session, SessionListener};
use fabric_examples::Transports;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

// ANCHOR: pool
const LAYERS: usize = 8;
const PAGE_SIZE: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
struct Request {
    id: usize,
    cache: RemoteLease,
}

async fn pool() -> Result<Pool> {
    Ok(Pool::builder(PAGE_SIZE, 128).layers(LAYERS).build().await?)
}

/// Stands in for the model.
fn attention(request: usize, layer: usize, page: usize) -> u8 {
    (request * 31 + layer * 7 + page) as u8
}
// ANCHOR_END: pool

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    role: Option<Role>,
    /// How many requests to decode
    #[arg(long, global = true, default_value_t = 20)]
    requests: usize,
    #[command(flatten)]
    transports: Transports,
}

#[derive(Subcommand)]
enum Role {
    /// Computes caches for whoever connects to HOST:PORT
    Prefill { address: String },
    /// Asks the prefill process at HOST:PORT for caches, and connects again if that restarts
    Decode { address: String },
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(Arguments::parse()).await)
}

async fn run(
    Arguments {
        role,
        requests,
        transports,
    }: Arguments,
) -> Result<()> {
    let listen = async |address: &str| {
        let listener = SessionListener::new([transports.listener().bind(address).await?])?;
        println!("listening on {}", listener.local_addr());
        anyhow::Ok(listener)
    };
    match role {
        Some(Role::Prefill { address }) => prefill(listen(&address).await?).await,
        Some(Role::Decode { address }) => decode_all(&address, &transports, requests).await,
        None => {
            let listener = listen("127.0.0.1:0").await?;
            let address = listener.local_addr().to_string();
            tokio::spawn(prefill(listener));
            decode_all(&address, &transports, requests).await
        }
    }
}

// ANCHOR: prefill
async fn prefill(listener: SessionListener) -> Result<()> {
    let pool = pool().await?;
    loop {
        let (session, pool) = (listener.accept().await?, pool.clone());
        tokio::spawn(async move {
            while let Some(message) = session.recv().await? {
                tokio::spawn(compute(
                    session.clone(),
                    pool.clone(),
                    serde_json::from_slice(&message)?,
                ));
            }
            anyhow::Ok(())
        });
    }
}

/// If the request is cancelled, a write fails, and this ends.
async fn compute(session: Session, pool: Pool, Request { id, cache }: Request) -> Result<()> {
    let mut pages = pool.allocate(cache.pages()).await?;
    let mut previous = None;
    for layer in 0..LAYERS {
        for page in 0..pages.len() {
            pages
                .page_mut(layer, page)?
                .fill(attention(id, layer, page));
        }
        // This layer travels while the next is computed.
        let write = session.write(&pages.layer(layer)?, cache.layer(layer)?);
        if let Some(earlier) = previous.replace(write) {
            earlier.await?;
        }
    }
    Ok(previous.context("there is no layer")?.await?)
}
// ANCHOR_END: prefill

// ANCHOR: decode
async fn decode(session: &Session, pool: &Pool, id: usize) -> Result<&'static str> {
    let lease = session.lease(pool.allocate(1 + id * 13 % 40).await?);
    let request = Request {
        id,
        cache: lease.remote()?,
    };
    session.send(&serde_json::to_vec(&request)?).await?;
    for layer in 0..LAYERS {
        let pages = lease.layer(layer).await?;
        for page in 0..pages.len() {
            let expected = [attention(id, layer, page); PAGE_SIZE];
            ensure!(
                pages.page(0, page)? == expected,
                "request {id} has a wrong page"
            );
        }
        // Every fifth user leaves early. The lease is dropped, and no late write can hit the next user of its pages.
        if id % 5 == 4 {
            return Ok("cancelled");
        }
    }
    Ok("decoded")
}
// ANCHOR_END: decode

// ANCHOR: restart
async fn decode_all(address: &str, transports: &Transports, requests: usize) -> Result<()> {
    let (pool, builder) = (
        pool().await?,
        Session::builder().rail_with(address, transports.stream()),
    );
    let (mut session, mut next) = (builder.connect().await?, 0);
    while next < requests {
        let mut outcomes = stream::iter(next..requests)
            .map(|id| decode(&session, &pool, id))
            .buffered(8);
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(outcome) => println!("request {next} {outcome}"),
                Err(error) if error.is::<fabric_async::Error>() => {
                    println!("lost the prefill process: {error}");
                    break;
                }
                Err(error) => return Err(error),
            }
            next += 1;
        }
        drop(outcomes);
        // The pool outlives the session, so only that is made anew.
        if next < requests {
            session = loop {
                match builder.connect().await {
                    Ok(new) => break new,
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            };
        }
    }
    drop(session);
    println!(
        "all {} pages are back",
        pool.allocate(pool.capacity()).await?.len()
    );
    Ok(())
}
// ANCHOR_END: restart
