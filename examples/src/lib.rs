//! What the examples share: how they log, how they end, and where they open an endpoint.

use std::io::{IsTerminal, stderr};
use std::net::Ipv4Addr;
use std::process::ExitCode;

use fabric_async::{Capabilities, Domain, Endpoint, EndpointKind};
use tracing_subscriber::EnvFilter;

/// The flags that say where to open a connectionless endpoint.
#[derive(clap::Args, Debug)]
pub struct Place {
    /// The libfabric provider, such as tcp, shm or verbs
    #[arg(long)]
    pub provider: Option<String>,
    /// The interface or device, such as eth0 or mlx5_0 [default: loopback]
    #[arg(long)]
    pub domain: Option<String>,
}

impl Place {
    /// Opens a reliable endpoint that has `needs`, on a domain of its own.
    ///
    /// # Errors
    ///
    /// Fails if no provider matches.
    pub async fn open(&self, needs: Capabilities) -> fabric_async::Result<Endpoint> {
        let mut builder = Domain::builder()
            .endpoint_kind(EndpointKind::Reliable)
            .capabilities(needs);
        if let Some(name) = &self.provider {
            builder = builder.provider(name);
        }
        builder = match &self.domain {
            Some(name) => builder.domain_name(name),
            None => builder.address(Ipv4Addr::LOCALHOST),
        };
        Endpoint::builder().domain(&builder.build()?).open().await
    }
}

/// Logs to standard error, as `RUST_LOG` says, or else as `fallback` does.
pub fn start_logging(fallback: &str) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| fallback.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .init();
}

/// The status with which to exit. An error is printed first, on one line.
pub fn report(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
