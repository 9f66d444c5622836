//! The server's end of streams.

use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use futures_core::Stream;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;

use super::FabricStream;
use super::acceptor::{Acceptor, Listening};
use super::backlog::{Backlog, Waiting};
use super::handshake::settings::{Options, Settings, settings_methods};
use super::handshake::{Arrival, Server};
use crate::background::{self, ParentOnly, Task};
use crate::host_port::{self, HostPort};
use crate::{Annotate, Error, ErrorKind, Result};

/// A server that accepts [`FabricStream`]s at a TCP address, used like Tokio's `TcpListener`.
///
/// The listener runs handshakes in the background, and logs those that fail instead of returning them.
/// Dropping the listener frees the address, and resets the clients that are waiting to be accepted. Streams
/// that were already accepted keep working.
///
/// With the `axum` feature, you can pass the listener to `axum::serve`. With the `tonic` feature, you can
/// pass the result of [`into_incoming`](Self::into_incoming) to tonic's server.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// use fabric_async::net::{FabricListener, FabricStream};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// let listener = FabricListener::bind("127.0.0.1:0").await?;
/// let address = listener.local_addr()?;
/// tokio::spawn(async move {
///     while let Ok((mut stream, _address)) = listener.accept().await {
///         tokio::spawn(async move { stream.write_u32(42).await });
///     }
/// });
///
/// let mut client = FabricStream::connect(address).await?;
/// assert_eq!(client.read_u32().await?, 42);
/// # Ok(()) }
/// ```
#[doc(alias = "TcpListener")]
pub struct FabricListener {
    address: SocketAddr,
    queue: ParentOnly<Queue>,
}

struct Queue {
    listening: Arc<Listening>,
    backlog: Arc<Backlog>,
    _acceptor: Task<()>,
}

/// The settings for a [`FabricListener`] and for the streams that it accepts. Create it with
/// [`FabricListener::builder`].
///
/// Most settings also have an environment variable, which applies only if the program does not call the
/// method. Invalid values are reported when you bind.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// use fabric_async::net::{FabricListener, FabricStream, Transport};
///
/// let listener = FabricListener::builder().without_libfabric().backlog(64).bind("127.0.0.1:0").await?;
///
/// // The server's settings restrict the transport of every client.
/// let client = FabricStream::connect(listener.local_addr()?).await?;
/// assert_eq!(*client.transport(), Transport::Socket);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct FabricListenerBuilder {
    options: Options,
    backlog: usize,
    plain_silence: Option<Duration>,
}

/// A [`Stream`] of the clients that a [`FabricListener`] accepts. Create it with
/// [`FabricListener::into_incoming`].
///
/// With the `tonic` feature, you can pass it to tonic's `serve_with_incoming`. It ends only in a forked child
/// process, or if the listener's background task has ended.
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct FabricIncoming(FabricListener);

impl FabricListener {
    /// Listens at `address`. Port 0 selects any free port, which [`local_addr`](Self::local_addr) then
    /// returns.
    ///
    /// This uses the default settings and the environment variables. Use [`builder`](Self::builder) to change
    /// them.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// use fabric_async::net::FabricListener;
    ///
    /// let listener = FabricListener::bind("127.0.0.1:0").await?;
    /// assert_ne!(listener.local_addr()?.port(), 0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - The error of the TCP listener, such as `AddrInUse` if the port is taken.
    /// - `InvalidInput` if the address, a setting or an environment variable is invalid.
    /// - `NotFound` if a setting requires a provider or a device that this host lacks.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
    pub async fn bind(address: impl HostPort) -> io::Result<Self> {
        Self::builder().bind(address).await
    }

    /// Creates a listener from a TCP socket that is already listening, such as one from socket activation.
    /// The socket does not need to be non-blocking.
    ///
    /// This uses the default settings, and [`FabricListenerBuilder::listen_on`] does the same with your own.
    ///
    /// ```
    /// # fn main() -> std::io::Result<()> {
    /// let socket = std::net::TcpListener::bind("127.0.0.1:0")?;
    /// let address = socket.local_addr()?;
    /// let listener = fabric_async::net::FabricListener::from_std(socket)?;
    /// assert_eq!(listener.local_addr()?, address);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns `InvalidInput` if the socket is not listening, or if an environment variable is invalid. It also
    /// fails if a variable requires a provider that is missing.
    pub fn from_std(listener: std::net::TcpListener) -> io::Result<Self> {
        Self::builder().listen_on(listener)
    }

    /// Returns a builder, with which you can choose the transports, the backlog and the time limits of a
    /// listener.
    pub fn builder() -> FabricListenerBuilder {
        FabricListenerBuilder::default()
    }

    /// Waits for the next client that has finished its handshake, and returns its stream and its address.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// use fabric_async::net::{FabricListener, FabricStream};
    ///
    /// let listener = FabricListener::bind("127.0.0.1:0").await?;
    /// let client = FabricStream::connect(listener.local_addr()?).await?;
    /// let (_stream, address) = listener.accept().await?;
    /// assert_eq!(address, client.local_addr()?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// A failed handshake is logged, and is not returned as an error. The call fails only in these cases:
    ///
    /// - The socket of a [plain TCP client](FabricListenerBuilder::plain_tcp) cannot be registered with the
    ///   caller's Tokio runtime. The listener keeps working.
    /// - The caller is a forked child process, or the listener's background task has ended.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, the next call returns the client.
    pub async fn accept(&self) -> io::Result<(FabricStream, SocketAddr)> {
        let backlog = &self.queue.get()?.backlog;
        loop {
            let changed = backlog.has_changed.notified();
            match self.poll_next(None) {
                Poll::Ready(accepted) => return accepted,
                Poll::Pending => changed.await,
            }
        }
    }

    /// Polls for the next client that has finished its handshake, and returns its stream and its address.
    ///
    /// If no client is waiting, this returns `Poll::Pending`, and wakes the task when one arrives. Only the
    /// waker from the most recent call is woken.
    ///
    /// # Errors
    ///
    /// A failed handshake is logged, and is not returned as an error. The call fails only in these cases:
    ///
    /// - The socket of a [plain TCP client](FabricListenerBuilder::plain_tcp) cannot be registered with the
    ///   caller's Tokio runtime. The listener keeps working.
    /// - The caller is a forked child process, or the listener's background task has ended.
    pub fn poll_accept(
        &self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<(FabricStream, SocketAddr)>> {
        self.poll_next(Some(cx))
    }

    /// Converts the listener into a [`Stream`] of the clients that it accepts.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// use fabric_async::net::{FabricListener, FabricStream};
    /// use futures_util::StreamExt;
    ///
    /// let listener = FabricListener::bind("127.0.0.1:0").await?;
    /// let client = FabricStream::connect(listener.local_addr()?).await?;
    ///
    /// let mut incoming = listener.into_incoming();
    /// let server = incoming.next().await.unwrap()?;
    /// assert_eq!(server.peer_addr()?, client.local_addr()?);
    /// # Ok(()) }
    /// ```
    pub fn into_incoming(self) -> FabricIncoming {
        FabricIncoming(self)
    }

    /// Returns the address at which the listener listens. If you bound port 0, the address has the port that
    /// the system chose.
    ///
    /// # Errors
    ///
    /// This method never fails. It returns a `Result` to match Tokio's method.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    fn poll_next(&self, cx: Option<&Context<'_>>) -> Poll<io::Result<(FabricStream, SocketAddr)>> {
        loop {
            if let Some(stream) = into_stream(ready!(self.queue.get()?.backlog.poll_pop(cx)))? {
                let address = stream.link().peer_addr();
                return Poll::Ready(Ok((stream, address)));
            }
        }
    }
}

/// `None` stands for a plain client that has already left.
fn into_stream(waiting: Option<Waiting>) -> io::Result<Option<FabricStream>> {
    let stopped = || {
        Error::new(
            ErrorKind::Closed,
            "the listener's background task has ended",
        )
    };
    let (arrival, _place) = waiting.ok_or_else(stopped)?;
    arrival.set_waiting(false);
    match arrival {
        Arrival::Fabric(stream) => Ok(Some(*stream)),
        Arrival::Plain(socket, unread) => {
            // On the caller's own runtime it is as fast as any other socket.
            let socket = match Handle::try_current() {
                Ok(_) => TcpStream::from_std(socket.into_std()?)?,
                Err(_) => socket,
            };
            Ok(FabricStream::plain(socket, unread).ok())
        }
    }
}

impl Default for FabricListenerBuilder {
    fn default() -> Self {
        Self {
            options: Options::default(),
            backlog: 1024,
            plain_silence: None,
        }
    }
}

impl FabricListenerBuilder {
    settings_methods!();

    /// Sets how many clients can be in their handshake or waiting to be accepted. The default is 1024.
    ///
    /// Further clients wait in the kernel's queue. To make room for them, the listener drops handshakes that
    /// have stalled.
    pub fn backlog(mut self, clients: usize) -> Self {
        self.backlog = clients;
        self
    }

    /// Makes the listener also accept ordinary TCP clients, so that you can upgrade servers before their
    /// clients.
    ///
    /// The listener recognises most ordinary clients by their first byte. A client that waits for the server
    /// to speak first is treated as an ordinary client once it has sent nothing for `silence`. Choose a time
    /// that is longer than the worst delay of a packet, such as one second.
    ///
    /// The streams of these clients are plain sockets, with no keep-alive and no remote memory access. If you
    /// accept them inside a Tokio runtime, that runtime must have its I/O driver enabled.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// use std::time::Duration;
    /// use fabric_async::net::{FabricListener, Transport};
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// let builder = FabricListener::builder().plain_tcp(Duration::from_secs(1));
    /// let listener = builder.bind("127.0.0.1:0").await?;
    ///
    /// let mut old_client = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
    /// old_client.write_u32(7).await?;
    ///
    /// let (mut stream, _address) = listener.accept().await?;
    /// assert_eq!(*stream.transport(), Transport::Plain);
    /// assert_eq!(stream.read_u32().await?, 7);
    /// # Ok(()) }
    /// ```
    pub fn plain_tcp(mut self, silence: Duration) -> Self {
        self.plain_silence = Some(silence);
        self
    }

    /// Sets the IP address at which clients are told to reach a provider's listening port. The default is the
    /// server's own address, or the value of `FABRIC_ASYNC_ADVERTISE`.
    ///
    /// Use this setting if clients can reach the server only through network address translation. Also set
    /// [`ports`](Self::ports), and forward those ports without changing their numbers.
    pub fn advertise(mut self, address: impl Into<IpAddr>) -> Self {
        self.options.advertised = Some(address.into());
        self
    }

    /// Listens at `address` with these settings. Port 0 selects any free port.
    ///
    /// The listener opens a provider's endpoint only when a client first needs it, so this method normally
    /// returns at once. If the settings rule out the socket transport, it first checks that a suitable
    /// provider exists, which can load libfabric.
    ///
    /// # Errors
    ///
    /// - The error of the TCP listener, such as `AddrInUse` if the port is taken.
    /// - `InvalidInput` if the address, a setting or an environment variable is invalid.
    /// - `NotFound` if a setting requires a provider or a device that this host lacks.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
    pub async fn bind(&self, address: impl HostPort) -> io::Result<FabricListener> {
        let text = host_port::text_of(address);
        let bound = async {
            background::refuse_forked_child()?;
            let addresses = host_port::resolve(&text).await?;
            let settings = self.options.resolve()?;
            settings.choice.check().await?;
            self.start(settings, background::enter(|| listen(&addresses))??, true)
        };
        Ok(bound.await.during(format_args!("bind {text}"))?)
    }

    /// Creates a listener with these settings from a TCP socket that is already listening. Use this method
    /// for socket activation, or to set socket options yourself. The socket does not need to be non-blocking.
    ///
    /// If the settings require a provider, this call blocks while it checks that the provider exists.
    ///
    /// # Errors
    ///
    /// Returns `InvalidInput` if the socket is not listening, or if a setting or an environment variable is
    /// invalid. It also fails if a required provider is missing.
    pub fn listen_on(&self, listener: std::net::TcpListener) -> io::Result<FabricListener> {
        let start = || {
            if !rustix::net::sockopt::socket_acceptconn(&listener).map_err(io::Error::from)? {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "the socket is not listening",
                ));
            }
            listener.set_nonblocking(true)?;
            let listener = background::enter(|| TcpListener::from_std(listener))??;
            let settings = self.options.resolve()?;
            settings.choice.check_blocking()?;
            self.start(settings, listener, false)
        };
        Ok(start().during("take over a listening socket")?)
    }

    fn start(
        &self,
        settings: Settings,
        listener: TcpListener,
        is_own: bool,
    ) -> Result<FabricListener> {
        let (address, listening) = (
            listener.local_addr()?,
            Arc::new(Listening::new(listener, is_own)),
        );
        let (server, backlog) = (Server::new(settings, self.plain_silence), Arc::default());
        let acceptor = Acceptor::new(server, self.backlog, Arc::clone(&backlog));
        tracing::debug!(%address, "listening for streams");
        let queue = Queue {
            backlog,
            _acceptor: background::spawn(acceptor.run(Arc::clone(&listening)))?,
            listening,
        };
        let queue = ParentOnly::new(queue);
        Ok(FabricListener { address, queue })
    }
}

/// Binds the first of `addresses` that works.
fn listen(addresses: &[SocketAddr]) -> io::Result<TcpListener> {
    let attempt = |address: &SocketAddr| {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(*address)?;
        socket.listen(1024)
    };
    let none = Err(io::ErrorKind::AddrNotAvailable.into());
    addresses
        .iter()
        .fold(none, |bound, address| bound.or_else(|_| attempt(address)))
}

impl Stream for FabricIncoming {
    type Item = io::Result<FabricStream>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // An error would be given again without end, to servers that log it and go on.
        let Ok(queue) = self.0.queue.get() else {
            return Poll::Ready(None);
        };
        while let Some(waiting) = ready!(queue.backlog.poll_pop(Some(cx))) {
            if let Some(accepted) = into_stream(Some(waiting)).transpose() {
                return Poll::Ready(Some(accepted));
            }
        }
        Poll::Ready(None)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.listening.stop();
        self.backlog.close();
    }
}

impl fmt::Debug for FabricListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FabricListener")
            .field(&self.address)
            .finish()
    }
}
