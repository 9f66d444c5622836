//! Remote memory access: a target exposes a region, and an initiator writes it and reads it back.
//!
//! Each side has its own domain and knows only the other's address, as if they were on two hosts.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fabric_async::{Access, Address, Capabilities, Endpoint, RemoteRegion};
use fabric_examples::Place;

const SIZE: usize = 1 << 20;
/// The immediate data by which the initiator says that the region is filled.
const FILLED: u64 = 42;

/// Writes to a peer's memory, reads it back, and checks both.
#[derive(Parser)]
#[command(name = "rma")]
struct Options {
    #[command(flatten)]
    place: Place,
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(run(Options::parse().place).await)
}

async fn run(place: Place) -> Result<()> {
    let near = place.open(Capabilities::RMA).await?;
    let far = place.open(Capabilities::RMA).await?;
    println!("provider: {}", near.domain().provider());

    tokio::try_join!(
        target(&far, near.address()),
        initiator(&near, far.address())
    )?;
    tokio::try_join!(near.shutdown(), far.shutdown())?;
    Ok(())
}

async fn target(endpoint: &Endpoint, initiator: &Address) -> Result<()> {
    let peer = endpoint.insert(initiator)?;
    let region = endpoint.register(SIZE, Access::READ_WRITE).await?;
    println!("target: exposed {SIZE} bytes");
    peer.send_slice(&region.remote().to_bytes()).await?;

    // A write involves no receive. Its immediate data arrives once every byte has landed.
    let value = endpoint.domain().arrivals().recv().await?;
    ensure!(value == FILLED, "the immediate data is {value}");
    ensure!(region.to_vec() == pattern(), "the region holds wrong bytes");
    println!("target: immediate data {value} arrived, and the bytes are right");

    // A read leaves no trace here, and dropping the region ends access. So wait to be told.
    endpoint.recv().await?.context("the endpoint closed")?;
    Ok(())
}

async fn initiator(endpoint: &Endpoint, target: &Address) -> Result<()> {
    let peer = endpoint.insert(target)?;
    let handle = endpoint.recv().await?.context("the endpoint closed")?;
    let remote = RemoteRegion::from_bytes(&handle)?;

    let written = peer.write(pattern(), remote).immediate(FILLED).await?;
    println!("initiator: wrote {} bytes", written.len());

    let read = peer.read(Vec::with_capacity(remote.len()), remote).await?;
    ensure!(read == written, "the read gave wrong bytes");
    println!("initiator: read the same bytes back");

    peer.send("done").await?;
    Ok(())
}

/// Its period is prime, so a page that lands in the wrong place shows.
fn pattern() -> Vec<u8> {
    (0..=250).cycle().take(SIZE).collect()
}
