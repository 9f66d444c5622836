//! What the paths of a Tokio service share: its runtime, and how its two sides connect.

use std::net::SocketAddr;

use anyhow::Result;
use fabric_async::Domain;
use fabric_async::net::{FabricListener, FabricStream, FabricStreamBuilder, Link};
use tokio::runtime::Runtime;

use super::{Side, library};
use crate::case::{Case, Role};
use crate::meter::Samples;

/// Runs a measurement as a task. It gives back what must stay open until both sides are done.
pub(super) fn run<Open: Send + 'static>(
    runtime: Runtime,
    measure: impl Future<Output = Result<(Samples, Side, Open)>> + Send + 'static,
) -> Result<Samples> {
    // A spawned task runs on the worker that polls the sockets; `block_on` would add a thread hop.
    let (samples, side, _open) = runtime.block_on(runtime.spawn(measure))??;
    side.control.barrier()?;
    Ok(samples)
}

pub(super) async fn stream(case: &Case, side: &Side) -> Result<FabricStream> {
    Ok(match side.role {
        Role::Initiator => {
            client(case, side)?
                .connect(side.control.recv::<SocketAddr>()?)
                .await?
        }
        Role::Target => listen(case, side).await?.accept().await?.0,
    })
}

pub(super) fn client(case: &Case, side: &Side) -> Result<FabricStreamBuilder> {
    Ok(match domain(case, side)? {
        Some(domain) => FabricStream::builder().domain(&domain),
        None => FabricStream::builder().without_libfabric(),
    })
}

/// Listens, and tells the initiator where.
pub(super) async fn listen(case: &Case, side: &Side) -> Result<FabricListener> {
    let builder = match domain(case, side)? {
        Some(domain) => FabricListener::builder().domain(&domain),
        None => FabricListener::builder().without_libfabric(),
    };
    let listener = builder.bind((side.source, 0)).await?;
    side.control.send(&listener.local_addr()?)?;
    Ok(listener)
}

pub(super) fn describe(link: &Link) -> String {
    let provider = link.transport().provider();
    provider.map_or_else(|| "frames on kernel TCP".into(), library::describe)
}

/// A domain with the default settings, as a stream that is left to itself would have.
fn domain(case: &Case, side: &Side) -> Result<Option<Domain>> {
    let open = || library::domain_with(Domain::builder(), case, side);
    (case.provider != "socket").then(open).transpose()
}
