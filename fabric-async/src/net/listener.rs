//! The server's end of streams.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use crate::Annotate;
use futures_core::Stream;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::FabricStream;
use super::acceptor::{Acceptor, ListeningSocket, Waiting, stop_listening};
use super::handshake::settings::{Settings, settings_methods};
use super::handshake::{Arrival, Server};
use crate::background::{self, ParentOnly, Task};
use crate::host_port::{self, HostPort};
use crate::{Error, ErrorKind, Result};

/// Accepts [`FabricStream`]s at a TCP address, like Tokio's `TcpListener`.
///
/// Handshakes run in the background, and one that fails is logged rather than returned. Dropping the
/// listener frees the address, and resets the clients that wait. Streams that were accepted live on.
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
pub struct FabricListener {
    address: SocketAddr,
    queue: ParentOnly<Queue>,
}

struct Queue {
    listening: ListeningSocket,
    arrivals: Pin<Box<async_channel::Receiver<Waiting>>>,
    /// It wakes every `accept`. The channel would wake one, which may never be polled again.
    arrived: watch::Receiver<()>,
    _acceptor: Task<()>,
}

/// Configures a [`FabricListener`], and the streams that it accepts.
#[derive(Clone, Debug)]
#[must_use]
pub struct FabricListenerBuilder {
    settings: Settings,
    backlog: usize,
    plain_silence: Option<Duration>,
}

/// The streams that a [`FabricListener`] accepts, as the [`Stream`] that tonic's
/// `serve_with_incoming` takes.
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct FabricIncoming(FabricListener);

impl FabricListener {
    /// Listens at `address` with the default settings; see [`FabricListenerBuilder::bind`].
    ///
    /// # Errors
    ///
    /// As for [`FabricListenerBuilder::bind`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
    pub async fn bind(address: impl HostPort) -> io::Result<Self> {
        Self::builder().bind(address).await
    }

    /// Starts to configure a listener.
    pub fn builder() -> FabricListenerBuilder {
        FabricListenerBuilder::default()
    }

    /// Takes the next client that has finished its handshake, and gives its address too.
    ///
    /// # Errors
    ///
    /// Fails only if a [plain](FabricListenerBuilder::plain_tcp) client's socket cannot be given to the
    /// caller's runtime, after which the listener goes on, or in a forked child.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no client: the next call gets it.
    pub async fn accept(&self) -> io::Result<(FabricStream, SocketAddr)> {
        let queue = self.queue.get()?;
        let mut arrived = queue.arrived.clone();
        loop {
            arrived.mark_unchanged();
            let waiting = queue.arrivals.try_recv().ok();
            if waiting.is_none() && arrived.changed().await.is_ok() {
                continue;
            }
            if let Some(stream) = into_stream(waiting)? {
                let address = stream.link().peer_addr();
                return Ok((stream, address));
            }
        }
    }

    /// Turns the listener into a stream of what it accepts.
    pub fn into_incoming(self) -> FabricIncoming {
        FabricIncoming(self)
    }

    /// The address, with the real port if 0 was asked for.
    ///
    /// # Errors
    ///
    /// None; the type is that of Tokio's method.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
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
            settings: Settings::default(),
            backlog: 1024,
            plain_silence: None,
        }
    }
}

impl FabricListenerBuilder {
    settings_methods!();

    /// Sets how many clients may be in their handshake or waiting to be accepted, 1024 by default. Further
    /// ones wait in the kernel, and take the place of a handshake that has stalled.
    pub fn backlog(mut self, clients: usize) -> Self {
        self.backlog = clients;
        self
    }

    /// Also serves ordinary TCP clients, for a rolling upgrade. Most are known by their first byte. One
    /// that waits for the server to speak is known after `silence`, so choose more than a packet's worst
    /// delay, such as a second.
    ///
    /// Their streams are bare sockets, without keep-alive. They need Tokio's I/O driver, if they are
    /// accepted within a Tokio runtime.
    pub fn plain_tcp(mut self, silence: Duration) -> Self {
        self.plain_silence = Some(silence);
        self
    }

    /// Listens at `address`. Port 0 takes any free port.
    ///
    /// A provider's own endpoint is opened when a client first needs it, on a port that the system chooses.
    ///
    /// # Errors
    ///
    /// Those of a TCP listener. Also `InvalidInput` for a malformed address or setting, and `NotFound` if
    /// this host lacks what was forced.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
    pub async fn bind(&self, address: impl HostPort) -> io::Result<FabricListener> {
        let text = host_port::text_of(address);
        let bound = async {
            background::refuse_forked_child()?;
            let addresses = host_port::resolve(&text).await?;
            let server = Server::new(self.settings.clone(), self.plain_silence).await?;
            self.start(server, background::enter(|| listen(&addresses))??)
        };
        Ok(bound.await.during(format_args!("bind {text}"))?)
    }

    fn start(&self, server: Server, listener: TcpListener) -> Result<FabricListener> {
        let (sender, arrivals) = async_channel::unbounded();
        let (address, listening) = (listener.local_addr()?, Arc::new(Mutex::new(Some(listener))));
        let (ringer, arrived) = watch::channel(());
        let acceptor = Acceptor::new(server, self.backlog, sender, ringer);
        tracing::debug!(%address, "listening for streams");
        let queue = Queue {
            arrivals: Box::pin(arrivals),
            arrived,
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

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // An error would be given again without end, to servers that log it and go on.
        let Ok(queue) = self.0.queue.get_mut() else {
            return Poll::Ready(None);
        };
        while let Some(waiting) = ready!(queue.arrivals.as_mut().poll_next(cx)) {
            if let Some(accepted) = into_stream(Some(waiting)).transpose() {
                return Poll::Ready(Some(accepted));
            }
        }
        Poll::Ready(None)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        stop_listening(&self.listening);
    }
}

impl fmt::Debug for FabricListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FabricListener")
            .field(&self.address)
            .finish()
    }
}
