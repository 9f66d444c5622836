//! The status page: plain Tokio TCP, in the same runtime as the fabric's futures.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use axum::http::header::CONTENT_TYPE;
use axum::{Router, routing};
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::schedule::Mode;

#[derive(Serialize)]
pub(crate) struct Status {
    pub(crate) mode: Mode,
    pub(crate) step: u64,
    pub(crate) steps: u64,
    /// As on the last line of progress.
    pub(crate) loss: Option<f64>,
    /// The step of the last checkpoint.
    pub(crate) saved: Option<u64>,
    pub(crate) workers: Vec<WorkerStatus>,
}

#[derive(Serialize)]
pub(crate) struct WorkerStatus {
    pub(crate) pid: u32,
    pub(crate) device: String,
    pub(crate) alive: bool,
    /// How many of its gradients were applied.
    pub(crate) gradients: u64,
}

/// Starts to serve, and gives the address.
pub(crate) async fn serve(at: SocketAddr, status: watch::Receiver<Status>) -> Result<SocketAddr> {
    let listener = TcpListener::bind(at).await;
    let listener = listener.with_context(|| format!("cannot serve the status at {at}"))?;
    let address = listener.local_addr()?;
    let page = async move || {
        let json = serde_json::json!(*status.borrow());
        ([(CONTENT_TYPE, "application/json")], format!("{json:#}\n"))
    };
    let router = Router::new().route("/", routing::get(page));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(address)
}
