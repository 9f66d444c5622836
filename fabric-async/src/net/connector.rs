//! Connects hyper's and tonic's clients.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use http::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;

use super::{FabricStream, FabricStreamBuilder, Link};

/// A connector that makes hyper's and tonic's clients use [`FabricStream`]s. This needs the `hyper` feature,
/// which the `tonic` feature also enables.
///
/// Pass the connector to hyper-util's `Client::builder(executor).build(connector)`, or to tonic's
/// `Endpoint::connect_with_connector(connector)`. The client calls it to open a stream to the host and port
/// of a URI, and calls it again after losing a connection. hyper puts the stream's [`Link`] in the extensions
/// of each response.
///
/// The connector does not add TLS, even for an `https` URI. To use TLS, wrap it as you would wrap hyper's
/// `HttpConnector`.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use fabric_async::net::{FabricConnector, FabricListener};
/// use tower_service::Service;
///
/// let listener = FabricListener::bind("127.0.0.1:0").await?;
/// let uri: http::Uri = format!("http://{}", listener.local_addr()?).parse()?;
///
/// // hyper or tonic normally makes this call.
/// let mut connector = FabricConnector::new();
/// let _stream = connector.call(uri).await?;
/// assert_eq!(connector.link().unwrap().peer_addr(), listener.local_addr()?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct FabricConnector {
    builder: FabricStreamBuilder,
    latest: Arc<Mutex<Option<Link>>>,
}

impl FabricConnector {
    /// Creates a connector with the default settings. For other settings, pass a [`FabricStreamBuilder`] to
    /// `FabricConnector::from`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the link of the last stream that this connector or one of its clones opened, or `None` if they
    /// have not opened one yet.
    ///
    /// A tonic client has one connection at a time. Keep a clone of its connector, and use this link for
    /// remote memory access to the server.
    pub fn link(&self) -> Option<Link> {
        self.latest
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }
}

/// Creates a connector that opens its streams with the builder's settings. This needs the `hyper` feature.
impl From<FabricStreamBuilder> for FabricConnector {
    fn from(builder: FabricStreamBuilder) -> Self {
        Self {
            builder,
            latest: Arc::default(),
        }
    }
}

/// Opens a stream to the host and port of a URI. This needs the `hyper` feature.
///
/// If the URI has no port, the connector uses 443 for `https` and 80 otherwise. A URI without a host returns
/// `InvalidInput`, and a failure to connect returns the error from [`FabricStreamBuilder::connect`].
impl tower_service::Service<Uri> for FabricConnector {
    type Response = TokioIo<FabricStream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let Self { builder, latest } = self.clone();
        Box::pin(async move {
            let no_host =
                || io::Error::new(io::ErrorKind::InvalidInput, format!("{uri} names no host"));
            let usual_port = if uri.scheme_str() == Some("https") {
                443
            } else {
                80
            };
            let address = (
                uri.host().ok_or_else(no_host)?,
                uri.port_u16().unwrap_or(usual_port),
            );
            let stream = builder.connect(address).await?;
            let link = stream.link().clone();
            let _older = latest
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .replace(link);
            Ok(TokioIo::new(stream))
        })
    }
}

/// Lets hyper-util's client use the stream, and puts the [`Link`] in the extensions of each response. This
/// needs the `hyper` feature.
impl Connection for FabricStream {
    fn connected(&self) -> Connected {
        Connected::new().extra(self.link().clone())
    }
}
