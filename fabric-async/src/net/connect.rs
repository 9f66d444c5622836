//! Makes a stream from the client's side, or out of a connection.

use std::io;
use std::time::Duration;

use super::handshake::settings::{Options, settings_methods};
use super::{FabricStream, handshake, metrics};
use crate::host_port::{self, HostPort};
use crate::{Annotate, Connection, background};

/// The settings for outgoing [`FabricStream`]s. Create it with [`FabricStream::builder`].
///
/// One builder can open any number of streams. Most settings also have an environment variable, which applies
/// only if the program does not call the method. Invalid values are reported when you connect.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
/// use std::time::Duration;
/// use fabric_async::net::FabricStream;
///
/// let builder = FabricStream::builder().window(8 << 20).keep_alive(Duration::from_secs(5));
/// let first = builder.connect(listener.local_addr()?).await?;
/// let second = builder.connect(listener.local_addr()?).await?;
/// assert_eq!(first.peer_addr()?, second.peer_addr()?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FabricStreamBuilder {
    options: Options,
}

impl FabricStream {
    /// Connects to the [`FabricListener`](crate::net::FabricListener) at `address`, on the best transport
    /// that both sides have.
    ///
    /// This uses the default settings and the environment variables. Use [`builder`](Self::builder) to change
    /// them.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// use fabric_async::net::{FabricListener, FabricStream};
    ///
    /// let listener = FabricListener::bind("127.0.0.1:0").await?;
    /// let stream = FabricStream::connect(listener.local_addr()?).await?;
    /// assert_eq!(stream.peer_addr()?, listener.local_addr()?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - The error of the TCP connection, such as `ConnectionRefused` if nothing listens at the address. A
    ///   malformed address returns `InvalidInput`, and an unknown host name returns `AddrNotAvailable`.
    /// - `ConnectionRefused` if the settings of the two sides leave no transport that works. The message
    ///   gives the reason for each provider.
    /// - `InvalidData` or `TimedOut` if the server is not a [`FabricListener`](crate::net::FabricListener).
    /// - `NotFound` if a setting requires a provider or a device that this host lacks.
    /// - `InvalidInput` if a setting or an environment variable is invalid.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the handshake. If the handshake had already finished, the server accepts
    /// a stream that ends at once.
    pub async fn connect(address: impl HostPort) -> io::Result<Self> {
        Self::builder().connect(address).await
    }

    /// Creates a stream from a TCP socket that is already connected to a
    /// [`FabricListener`](crate::net::FabricListener). Nothing may have been sent on the socket.
    ///
    /// Unlike Tokio's function of the same name, this function is async, because it performs the handshake.
    /// It uses the default settings, and [`FabricStreamBuilder::connect_over`] does the same with your own.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let listener = fabric_async::net::FabricListener::bind("127.0.0.1:0").await?;
    /// use fabric_async::net::FabricStream;
    ///
    /// let socket = std::net::TcpStream::connect(listener.local_addr()?)?;
    /// let own_address = socket.local_addr()?;
    /// let stream = FabricStream::from_std(socket).await?;
    /// assert_eq!(stream.local_addr()?, own_address);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - `ConnectionRefused` if the settings of the two sides leave no transport that works. The message
    ///   gives the reason for each provider.
    /// - `InvalidData` or `TimedOut` if the server is not a [`FabricListener`](crate::net::FabricListener).
    /// - `NotFound` if a setting requires a provider or a device that this host lacks.
    /// - `InvalidInput` if a setting or an environment variable is invalid.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the handshake and closes the socket.
    pub async fn from_std(socket: std::net::TcpStream) -> io::Result<Self> {
        Self::builder().connect_over(socket).await
    }

    /// Converts a [`Connection`] into a byte stream. The peer must convert its end at the same time.
    ///
    /// You may exchange messages on the connection first, but you must receive all of them before this call,
    /// and must not send or receive any afterwards. This function uses the default settings, and
    /// [`FabricStreamBuilder::upgrade`] does the same with your own.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::net::FabricStream;
    /// use fabric_async::{Connection, Listener};
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// let listener = Listener::bind("127.0.0.1:0").await?;
    /// let connecting = Connection::connect(listener.local_addr());
    /// let (client, (server, _address)) = tokio::try_join!(connecting, listener.accept())?;
    ///
    /// let (mut client, mut server) = tokio::try_join!(
    ///     FabricStream::from_connection(client),
    ///     FabricStream::from_connection(server),
    /// )?;
    /// client.write_u32(7).await?;
    /// assert_eq!(server.read_u32().await?, 7);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - `InvalidInput` if a setting is invalid, or if the connection does not have
    ///   [pooled](crate::ReceiveBuffers::pooled) receive buffers of at least 256 bytes. The default receive
    ///   buffers are suitable.
    /// - `Unsupported` if the provider does not keep messages in order.
    /// - `InvalidData` or `TimedOut` if the peer does not convert its end too.
    /// - `ConnectionReset` if the connection ends during the handshake.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the connection.
    pub async fn from_connection(connection: Connection) -> io::Result<Self> {
        Self::builder().upgrade(connection).await
    }

    /// Returns a builder, with which you can choose the transport, the window and the time limits of a
    /// stream.
    pub fn builder() -> FabricStreamBuilder {
        FabricStreamBuilder::default()
    }
}

impl FabricStreamBuilder {
    settings_methods!();

    /// Sets how long the handshake tests one provider before it tries the next. The default is 3 s, or the
    /// value of `FABRIC_ASYNC_FALLBACK_TIMEOUT`.
    ///
    /// The test sends a frame to the server and back. If a provider fails the test, later streams to that
    /// server skip the provider for at least a minute. Keep this limit below the server's
    /// [`handshake_timeout`](Self::handshake_timeout).
    pub fn fallback_timeout(mut self, limit: Duration) -> Self {
        self.options.attempt_limit = Some(limit);
        self
    }

    /// Connects over TCP to the [`FabricListener`](crate::net::FabricListener) at `address`, and then
    /// switches to the best transport that the settings of both sides allow.
    ///
    /// The future does not borrow the builder, so you can spawn it.
    ///
    /// # Errors
    ///
    /// - The error of the TCP connection, such as `ConnectionRefused` if nothing listens at the address. A
    ///   malformed address returns `InvalidInput`, and an unknown host name returns `AddrNotAvailable`.
    /// - `ConnectionRefused` if the settings of the two sides leave no transport that works. The message
    ///   gives the reason for each provider.
    /// - `InvalidData` or `TimedOut` if the server is not a [`FabricListener`](crate::net::FabricListener).
    /// - `NotFound` if a setting requires a provider or a device that this host lacks.
    /// - `InvalidInput` if a setting or an environment variable is invalid.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the handshake. If the handshake had already finished, the server accepts
    /// a stream that ends at once.
    pub fn connect<A: HostPort>(
        &self,
        address: A,
    ) -> impl Future<Output = io::Result<FabricStream>> + Send + use<A> {
        let (settings, text) = (self.options.resolve(), host_port::text_of(address));
        async move {
            let connecting =
                async { background::spawn(handshake::connect(text.clone(), settings?))?.await? };
            let connected = connecting
                .await
                .inspect_err(|_| metrics::count_failed_handshake("client"));
            Ok(connected.during(format_args!("connect to {text}"))?)
        }
    }

    /// Performs the handshake on a TCP socket that you have already connected to a
    /// [`FabricListener`](crate::net::FabricListener), and returns the stream. Use this method if you need to
    /// set socket options yourself.
    ///
    /// Nothing may have been sent on the socket. This method loads libfabric, unless the settings rule
    /// libfabric out.
    ///
    /// # Errors
    ///
    /// - `ConnectionRefused` if the settings of the two sides leave no transport that works. The message
    ///   gives the reason for each provider.
    /// - `InvalidData` or `TimedOut` if the server is not a [`FabricListener`](crate::net::FabricListener).
    /// - `NotFound` if a setting requires a provider or a device that this host lacks.
    /// - `InvalidInput` if a setting or an environment variable is invalid.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the handshake and closes the socket.
    pub async fn connect_over(&self, socket: std::net::TcpStream) -> io::Result<FabricStream> {
        let connecting = async {
            background::spawn(handshake::connect_over(socket, self.options.resolve()?))?.await?
        };
        let connected = connecting
            .await
            .inspect_err(|_| metrics::count_failed_handshake("client"));
        Ok(connected.during("connect over a socket")?)
    }

    /// Converts a [`Connection`] into a byte stream with these settings. The peer must convert its end at the
    /// same time. [`FabricStream::from_connection`] has an example.
    ///
    /// You may exchange messages on the connection first, but you must receive all of them before this call,
    /// and must not send or receive any afterwards.
    ///
    /// # Errors
    ///
    /// - `InvalidInput` if a setting is invalid, or if the connection does not have
    ///   [pooled](crate::ReceiveBuffers::pooled) receive buffers of at least 256 bytes. The default receive
    ///   buffers are suitable.
    /// - `Unsupported` if the provider does not keep messages in order.
    /// - `InvalidData` or `TimedOut` if the peer does not convert its end too.
    /// - `ConnectionReset` if the connection ends during the handshake.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the connection.
    pub async fn upgrade(&self, connection: Connection) -> io::Result<FabricStream> {
        background::refuse_forked_child()?;
        let stream = handshake::over_connection(connection, &self.options.resolve()?).await;
        Ok(stream.during("make a stream of a connection")?)
    }
}
