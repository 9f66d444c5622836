//! Makes a stream from the client's side, or out of a connection.

use std::io;
use std::time::Duration;

use super::handshake::settings::{Settings, settings_methods};
use super::{FabricStream, handshake};
use crate::host_port::{self, HostPort};
use crate::{Annotate, Connection, background};

/// Configures outgoing [`FabricStream`]s.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FabricStreamBuilder {
    settings: Settings,
}

impl FabricStream {
    /// Connects to a [`FabricListener`](super::FabricListener) with the default settings; see
    /// [`FabricStreamBuilder::connect`].
    ///
    /// # Errors
    ///
    /// As for [`FabricStreamBuilder::connect`].
    ///
    /// # Cancel safety
    ///
    /// As for [`FabricStreamBuilder::connect`].
    pub async fn connect(address: impl HostPort) -> io::Result<Self> {
        Self::builder().connect(address).await
    }

    /// Makes a stream of a connection with the default settings; see [`FabricStreamBuilder::upgrade`].
    ///
    /// # Errors
    ///
    /// As for [`FabricStreamBuilder::upgrade`].
    ///
    /// # Cancel safety
    ///
    /// As for [`FabricStreamBuilder::upgrade`].
    pub async fn from_connection(connection: Connection) -> io::Result<Self> {
        Self::builder().upgrade(connection).await
    }

    /// Starts to configure a stream.
    pub fn builder() -> FabricStreamBuilder {
        FabricStreamBuilder::default()
    }
}

impl FabricStreamBuilder {
    settings_methods!();

    /// Sets how long a provider that both sides have may take to carry a frame there and back, before
    /// the next is tried: 3 s by default. Keep it below the server's
    /// [`handshake_timeout`](Self::handshake_timeout).
    pub fn fallback_timeout(mut self, limit: Duration) -> Self {
        self.settings.attempt_limit = limit;
        self
    }

    /// Connects over TCP, and moves to the best transport that joins the two sides.
    ///
    /// # Errors
    ///
    /// Those of a TCP connection. Also `ConnectionRefused`, with the reason for each provider, if the two
    /// sides' settings leave nothing that works; `InvalidData` or `TimedOut` if the server is no
    /// [`FabricListener`](super::FabricListener); and `NotFound` if this host lacks what was forced.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the handshake. If that was complete, the server gets a stream that ends.
    pub fn connect<A: HostPort>(
        &self,
        address: A,
    ) -> impl Future<Output = io::Result<FabricStream>> + Send + use<A> {
        let (settings, text) = (self.settings.clone(), host_port::text_of(address));
        async move {
            let connected = background::spawn(handshake::connect(text.clone(), settings))?.await?;
            Ok(connected.during(format_args!("connect to {text}"))?)
        }
    }

    /// Makes a stream of a connection, whose other end must do the same. Messages may have been
    /// exchanged before, but none may be left unread, and none sent or received afterwards.
    ///
    /// # Errors
    ///
    /// `InvalidInput` unless the connection has [pooled](crate::Receives::pooled) receives of at least
    /// 256 bytes, and `InvalidData` or `TimedOut` if the peer does not do its part.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the connection.
    pub async fn upgrade(&self, connection: Connection) -> io::Result<FabricStream> {
        background::refuse_forked_child()?;
        let stream = handshake::over_connection(connection, &self.settings).await;
        Ok(stream.during("make a stream of a connection")?)
    }
}
