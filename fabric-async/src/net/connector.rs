//! Connects hyper's and tonic's clients.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use http::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;

use super::{FabricStream, FabricStreamBuilder, Link};

/// Opens a [`FabricStream`] to the host and port of a URI: the connector for hyper-util's `Client`, and for
/// tonic's `Endpoint::connect_with_connector`. Both call it again when they have lost a connection.
///
/// It adds no TLS, whatever the scheme; wrap it as you would hyper's own. hyper puts the [`Link`] in each
/// response's extensions.
#[derive(Clone, Debug, Default)]
pub struct FabricConnector {
    builder: FabricStreamBuilder,
    latest: Arc<Mutex<Option<Link>>>,
}

impl FabricConnector {
    /// A connector with the default settings. For others, convert a [`FabricStreamBuilder`].
    pub fn new() -> Self {
        Self::default()
    }

    /// The link of the last stream that this connector or a clone of it opened. It gives a tonic client,
    /// which has one connection at a time, remote memory access to its server.
    pub fn link(&self) -> Option<Link> {
        self.latest
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }
}

impl From<FabricStreamBuilder> for FabricConnector {
    fn from(builder: FabricStreamBuilder) -> Self {
        Self {
            builder,
            latest: Arc::default(),
        }
    }
}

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

impl Connection for FabricStream {
    fn connected(&self) -> Connected {
        Connected::new().extra(self.link().clone())
    }
}
