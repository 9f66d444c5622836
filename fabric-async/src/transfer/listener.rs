//! The server's side of a session: it sorts streams into new sessions and the further rails of old ones.

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll};

use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::rail::Rail;
use super::shared::Shared;
use super::wire::{HELLO_LIMIT, Hello, Token};
use super::{Session, invalid};
use crate::net::{FabricListener, FabricStream};
use crate::{Annotate, Error, ErrorKind, HostPort, Result};

/// The most sessions that wait to be accepted, and the most streams of one listener that have yet to say what they are.
const BACKLOG: usize = 1024;

/// A server that accepts [`Session`]s.
///
/// Keep the listener for as long as its sessions are in use. They keep working after it is dropped, but their
/// failed rails can then no longer reconnect.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::transfer::{Session, SessionListener};
///
/// let listener = SessionListener::bind("127.0.0.1:0").await?;
/// let address = listener.local_addr();
/// tokio::spawn(async move {
///     while let Ok(session) = listener.accept().await {
///         tokio::spawn(async move {
///             while let Ok(Some(message)) = session.recv().await {
///                 let _ = session.send(&message).await;
///             }
///         });
///     }
/// });
///
/// let client = Session::connect(address).await?;
/// client.send(b"echo").await?;
/// assert_eq!(client.recv().await?.unwrap(), "echo");
/// # Ok(()) }
/// ```
pub struct SessionListener {
    addresses: Vec<SocketAddr>,
    accepted: tokio::sync::Mutex<mpsc::Receiver<Result<Session>>>,
    listeners: Vec<SharedListener>,
    _tasks: JoinSet<()>,
}

/// Taking the listener out frees its port at once, which ending its task does not.
type SharedListener = Arc<Mutex<Option<FabricListener>>>;

struct Acceptor {
    sessions: Mutex<HashMap<Token, Weak<Shared>>>,
    accepted: mpsc::Sender<Result<Session>>,
}

impl SessionListener {
    /// Listens at `address`, with the default settings of a [`FabricListener`]. Port 0 selects any free port.
    /// With a wildcard address, the listener accepts rails on every network interface.
    ///
    /// # Errors
    ///
    /// - The error of the TCP listener, such as [`AddrInUse`](crate::ErrorKind::AddrInUse) if the port is
    ///   taken.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address or an environment variable is
    ///   invalid, or if this is called outside a Tokio runtime.
    /// - [`NoProvider`](crate::ErrorKind::NoProvider) or [`NoLibrary`](crate::ErrorKind::NoLibrary) if
    ///   `FABRIC_ASYNC_TRANSPORT` requires a provider that this host lacks.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing bound.
    pub async fn bind(address: impl HostPort) -> Result<Self> {
        Self::new([FabricListener::bind(address).await?])
    }

    /// Creates a session listener that accepts rails from all of these listeners. Use it to choose their
    /// settings, or to have one listener for each network card.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::net::FabricListener;
    /// use fabric_async::transfer::{Session, SessionListener};
    ///
    /// let first = FabricListener::bind("127.0.0.1:0").await?;
    /// let second = FabricListener::bind("127.0.0.1:0").await?;
    /// let builder = Session::builder().rail(first.local_addr()?).rail(second.local_addr()?);
    /// let listener = SessionListener::new([first, second])?;
    ///
    /// let _client = builder.connect().await?;
    /// assert_eq!(listener.accept().await?.rails().len(), 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `listeners` is empty, or if this is called
    /// outside a Tokio runtime.
    pub fn new(listeners: impl IntoIterator<Item = FabricListener>) -> Result<Self> {
        let runtime =
            tokio::runtime::Handle::try_current().map_err(|error| invalid(error.to_string()))?;
        let (sender, accepted) = mpsc::channel(BACKLOG);
        let acceptor = Arc::new(Acceptor {
            sessions: Mutex::default(),
            accepted: sender,
        });
        let (mut addresses, mut shared, mut _tasks) = (Vec::new(), Vec::new(), JoinSet::new());
        for listener in listeners {
            addresses.push(listener.local_addr()?);
            let listener = Arc::new(Mutex::new(Some(listener)));
            shared.push(Arc::clone(&listener));
            _tasks.spawn_on(Arc::clone(&acceptor).serve(listener), &runtime);
        }
        if addresses.is_empty() {
            return Err(invalid("there is no listener").during("listen for sessions"));
        }
        Ok(Self {
            addresses,
            accepted: accepted.into(),
            listeners: shared,
            _tasks,
        })
    }

    /// Returns the address of the first listener. If you bound port 0, the address has the port that the
    /// system chose.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// Waits for the next new session.
    ///
    /// This returns as soon as the session's first rail has connected, and further rails join in the
    /// background. A client that does not open a session is logged and disconnected. At most 1024 sessions
    /// can wait to be accepted, and further ones are refused.
    ///
    /// # Errors
    ///
    /// Returns the error of an underlying listener if that fails to accept a stream. Returns
    /// [`Closed`](crate::ErrorKind::Closed) if the runtime in which this listener was created has shut down.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, the next call returns the session.
    pub async fn accept(&self) -> Result<Session> {
        let stopped = || Err(Error::new(ErrorKind::Closed, "the listener has stopped"));
        self.accepted
            .lock()
            .await
            .recv()
            .await
            .unwrap_or_else(stopped)
            .during("accept a session")
    }
}

impl Drop for SessionListener {
    fn drop(&mut self) {
        for listener in &self.listeners {
            *listener.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
    }
}

impl Acceptor {
    async fn serve(self: Arc<Self>, listener: SharedListener) {
        let mut greetings = JoinSet::new();
        let accept = |cx: &mut Context<'_>| {
            let listener = listener.lock().unwrap_or_else(PoisonError::into_inner);
            (listener.as_ref()).map_or(Poll::Pending, |listener| listener.poll_accept(cx))
        };
        loop {
            tokio::select! {
                Some(_) = greetings.join_next() => {}
                accepted = poll_fn(accept), if greetings.len() < BACKLOG => match accepted {
                    Ok((stream, _)) => drop(greetings.spawn(Arc::clone(&self).greet(stream))),
                    Err(error) => drop(self.accepted.send(Err(error.into())).await),
                },
            }
        }
    }

    async fn greet(self: Arc<Self>, mut stream: FabricStream) {
        let silent = |_| {
            Err(Error::new(
                ErrorKind::TimedOut,
                "it did not say which session it belongs to",
            ))
        };
        match timeout(HELLO_LIMIT, self.admit(&mut stream))
            .await
            .unwrap_or_else(silent)
        {
            Ok((shared, rail)) => shared.spawn(rail.run(stream)),
            Err(error) => {
                tracing::warn!(%error, peer = %stream.link().peer_addr(), "refused a rail");
                stream.reset(error);
            }
        }
    }

    async fn admit(&self, stream: &mut FabricStream) -> Result<(Arc<Shared>, Rail)> {
        let hello = Hello::read(stream).await?;
        let full = |_| {
            Error::new(
                ErrorKind::Exhausted,
                "too many sessions wait to be accepted",
            )
        };
        let place = hello
            .is_first
            .then(|| self.accepted.try_reserve())
            .transpose()
            .map_err(full)?;
        let shared = {
            let mut sessions = self.sessions.lock().unwrap_or_else(PoisonError::into_inner);
            if hello.is_first {
                let shared = Shared::new(stream.link().id(), false);
                sessions.retain(|_, shared| shared.strong_count() > 0);
                sessions.insert(hello.token, Arc::downgrade(&shared));
                shared
            } else {
                let unknown = || {
                    Error::new(
                        ErrorKind::ConnectionRefused,
                        "the rail's session is not at this listener",
                    )
                };
                sessions
                    .get(&hello.token)
                    .and_then(Weak::upgrade)
                    .ok_or_else(unknown)?
            }
        };
        let rail = Rail::attach(&shared, stream)?;
        stream.write_all(&hello.encode()).await?;
        if let Some(place) = place {
            place.send(Ok(Session::new(Arc::clone(&shared))));
        }
        Ok((shared, rail))
    }
}

impl fmt::Debug for SessionListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionListener")
            .field("addresses", &self.addresses)
            .finish_non_exhaustive()
    }
}
