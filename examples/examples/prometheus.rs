//! An echo service whose metrics Prometheus can scrape.
//!
//! ```text
//! prometheus                                  one client on loopback, and then the metrics
//! prometheus 0.0.0.0:7471 0.0.0.0:9090        serves streams, and /metrics over plain HTTP
//! ```

use std::io;

use anyhow::Result;
use axum::Router;
use axum::routing::get;
use clap::Parser;
use fabric_async::net::{FabricListener, FabricStream};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

/// An echo service with a Prometheus endpoint. With no addresses, runs one client and prints the metrics.
#[derive(Parser)]
struct Arguments {
    /// Where to serve streams, as HOST:PORT
    #[arg(requires = "metrics")]
    service: Option<String>,
    /// Where to serve /metrics, as HOST:PORT
    metrics: Option<String>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    // ANCHOR: install
    // It must be installed before the first stream is opened.
    let exporter = PrometheusBuilder::new().install_recorder()?;
    // ANCHOR_END: install
    let listener =
        FabricListener::bind(arguments.service.as_deref().unwrap_or("127.0.0.1:0")).await?;
    let address = listener.local_addr()?;
    println!("listening on {address}");
    tokio::spawn(serve(listener));

    let Some(metrics_address) = arguments.metrics else {
        let mut stream = FabricStream::connect(address).await?;
        stream.write_u64(7).await?;
        stream.read_u64().await?;
        print!("{}", exporter.render());
        return Ok(());
    };
    // ANCHOR: serve
    let scrapes = TcpListener::bind(metrics_address).await?;
    println!("metrics at http://{}/metrics", scrapes.local_addr()?);
    let router = Router::new().route(
        "/metrics",
        get(move || std::future::ready(exporter.render())),
    );
    Ok(axum::serve(scrapes, router).await?)
    // ANCHOR_END: serve
}

async fn serve(listener: FabricListener) -> io::Result<()> {
    loop {
        let (mut reader, mut writer) = listener.accept().await?.0.into_split();
        tokio::spawn(async move { tokio::io::copy_buf(&mut reader, &mut writer).await });
    }
}
