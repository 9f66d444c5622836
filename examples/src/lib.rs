//! What the examples share: how they log, how they end, and what carries their traffic.

use std::io::{IsTerminal, stderr};
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;

use fabric_async::net::{FabricListener, FabricListenerBuilder, FabricStream, FabricStreamBuilder};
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

/// The flags that say what may carry a stream. Without any, the two sides agree on the best.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Transports {
    /// Uses only this libfabric provider, such as shm, tcp or verbs [default: the best that connects]
    #[arg(long, global = true)]
    pub provider: Option<String>,
    /// Rules out a provider
    #[arg(long, global = true, value_name = "PROVIDER")]
    pub without: Vec<String>,
    /// Stays on the TCP socket
    #[arg(long, global = true, conflicts_with = "provider")]
    pub without_libfabric: bool,
    /// Allows each step of a handshake this long, and each provider half as long [default: 10, and 3]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = clap::value_parser!(u16).range(1..))]
    pub handshake_timeout: Option<u16>,
}

/// The two builders have these methods in common, but no trait.
macro_rules! restrict {
    ($builder:expr, $flags:expr) => {{
        let builder =
            ($flags.without.iter()).fold($builder, |all, name| all.without_provider(name));
        match &$flags.provider {
            Some(name) => builder.provider(name),
            None if $flags.without_libfabric => builder.without_libfabric(),
            None => builder,
        }
    }};
}

impl Transports {
    /// The server's side.
    pub fn listener(&self) -> FabricListenerBuilder {
        let builder = restrict!(FabricListener::builder(), self);
        match self.handshake_limit() {
            Some(limit) => builder.handshake_timeout(limit),
            None => builder,
        }
    }

    /// The client's side.
    pub fn stream(&self) -> FabricStreamBuilder {
        let builder = restrict!(FabricStream::builder(), self);
        match self.handshake_limit() {
            Some(limit) => builder.handshake_timeout(limit).fallback_timeout(limit / 2),
            None => builder,
        }
    }

    fn handshake_limit(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.handshake_timeout?.into()))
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
            eprintln!("error: {}", one_line(&error));
            ExitCode::FAILURE
        }
    }
}

/// An error with its causes. tonic's errors repeat theirs, so each is told once.
pub fn one_line(error: &anyhow::Error) -> String {
    let mut line = error.to_string();
    for cause in error.chain().map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

/// The URI by which tonic knows the server at `address`.
///
/// # Errors
///
/// Fails unless `address` ends in a port. tonic would take port 80 in place of a bad one.
pub fn grpc_uri(address: &str) -> anyhow::Result<String> {
    let address = address.trim();
    let has_port = |(host, port): (&str, &str)| !host.contains('/') && port.parse::<u16>().is_ok();
    anyhow::ensure!(
        address.rsplit_once(':').is_some_and(has_port),
        "`{address}` is not HOST:PORT"
    );
    Ok(format!("http://{address}"))
}
