//! The handle of a session.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::shared::{Shared, State};
use super::wire::{Control, MAX_MESSAGE_LEN};
use super::{Lease, PagedWrite, Pages, RemoteLease, SessionBuilder};
use crate::net::Link;
use crate::{Access, Annotate, Error, ErrorKind, Result};

/// A connection between two processes that carries pages and small messages in both directions.
///
/// A client opens a session with [`connect`](Self::connect), and a server gets one from
/// [`SessionListener::accept`](crate::transfer::SessionListener::accept). After that, both ends have the same
/// abilities. Clones refer to the same session.
///
/// A session has one or more *rails*, each of which is a [stream](crate::net::FabricStream). It spreads every
/// transfer over all of its rails. If a rail fails, the other rails resend its data, and the client
/// reconnects it in the background. The session ends when it has no rail left, when either side
/// [closes](Self::close) it, or when either side drops its last clone. Leases and writes do not keep it open.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::transfer::{Session, SessionListener};
///
/// let listener = SessionListener::bind("127.0.0.1:0").await?;
/// let client = Session::connect(listener.local_addr()).await?;
/// let server = listener.accept().await?;
///
/// client.send(b"hello").await?;
/// assert_eq!(server.recv().await?.unwrap(), "hello");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Session(Arc<Owner>);

/// Leases and writes do not keep their session open.
struct Owner(Arc<Shared>);

/// A snapshot of one rail of a session, which [`Session::rails`] returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RailStatus {
    /// The link of the rail's stream, which has its addresses and its transport.
    pub link: Link,
    /// The number of bytes of pages that this rail has delivered to the peer. Messages are not counted.
    pub bytes_sent: u64,
    /// The number of bytes of pages that this rail has received. Messages are not counted.
    pub bytes_received: u64,
}

impl Session {
    /// The length in bytes of the longest message that [`send`](Self::send) accepts, which is 1 MiB.
    pub const MAX_MESSAGE_LEN: usize = MAX_MESSAGE_LEN;

    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self(Arc::new(Owner(shared)))
    }

    /// Opens a session with one rail to the [`SessionListener`](crate::transfer::SessionListener) at
    /// `address`, on the best transport that both sides have. Use [`builder`](Self::builder) for several
    /// rails or for other settings.
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if nothing listens at the address
    /// or no transport works, and [`InvalidData`](crate::ErrorKind::InvalidData) or
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the server is not a
    /// [`SessionListener`](crate::transfer::SessionListener). Returns
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address or an environment variable is invalid.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes anything that it has opened.
    pub async fn connect(address: impl crate::HostPort) -> Result<Self> {
        Self::builder().rail(address).connect().await
    }

    /// Returns a builder, with which you can open a session with several rails, or choose the settings of a
    /// rail's stream.
    pub fn builder() -> SessionBuilder {
        SessionBuilder::default()
    }

    /// Lets the peer [`write`](Self::write) each layer of these pages once.
    ///
    /// Send the result of [`Lease::remote`] to the peer, and then await the lease to get the pages back. The
    /// pages must not be shared with a clone, a slice or another transfer. If they are, the lease fails with
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let lease = client.lease(pool.allocate(2).await?);
    /// let remote = lease.remote()?; // A real client sends this value to the server.
    ///
    /// let mut source = pool.allocate(2).await?;
    /// source.page_mut(0, 1)?.fill(7);
    /// server.write(&source, remote).await?;
    ///
    /// let pages = lease.await?;
    /// assert_eq!(pages.page(0, 1)?, [7; 4096]);
    /// # Ok(()) }
    /// ```
    pub fn lease(&self, pages: Pages) -> Lease {
        Lease::new(self.shared(), pages, Access::WRITE)
    }

    /// Lets the peer [`read`](Self::read) each layer of these pages once.
    ///
    /// The lease shares the pages, so you can still read them but cannot change them. The same pages can be
    /// in any number of such leases, which suits weights that many peers fetch. Awaiting the lease waits
    /// until the peer has read everything.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let mut weights = pool.allocate(2).await?;
    /// let lease = server.lease_for_reading(&weights);
    /// assert!(weights.page_mut(0, 0).is_err());
    ///
    /// client.read(pool.allocate(2).await?, lease.remote()?).await?;
    /// assert_eq!(lease.await?.len(), 2);
    /// # Ok(()) }
    /// ```
    pub fn lease_for_reading(&self, pages: &Pages) -> Lease {
        Lease::new(self.shared(), pages.clone(), Access::READ)
    }

    /// Starts to write `pages` to a lease of the peer, or to a part of one.
    ///
    /// `pages` and `to` must have the same page size, and the same numbers of pages and layers. The write
    /// starts immediately, and shares `pages` until it ends. Await the returned [`PagedWrite`] for the
    /// result, or drop it to cancel the write.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let lease = client.lease(pool.allocate(4).await?);
    /// let remote = lease.remote()?;
    ///
    /// // Two writes fill the two halves of the lease at the same time.
    /// let mut source = pool.allocate(2).await?;
    /// source.page_mut(0, 0)?.fill(7);
    /// let first = server.write(&source, remote.slice(..2)?);
    /// let second = server.write(&source, remote.slice(2..)?);
    /// tokio::try_join!(first, second)?;
    ///
    /// assert_eq!(lease.await?.page(0, 2)?, [7; 4096]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The write fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the shapes differ, or if the
    /// lease is for reading, belongs to another session or was already used. It fails with
    /// [`Cancelled`](crate::ErrorKind::Cancelled) if the peer's lease was cancelled or has ended, and with
    /// the session's error if the session ends.
    ///
    /// # Cancel safety
    ///
    /// Dropping the returned future cancels the write, and the peer's lease then fails.
    pub fn write(&self, pages: &Pages, to: RemoteLease) -> PagedWrite {
        PagedWrite::start(self.shared(), pages.clone(), to, None)
    }

    /// Starts to read a lease of the peer, or a part of one, into `pages`.
    ///
    /// `pages` and `from` must have the same page size, and the same numbers of pages and layers. The read
    /// starts immediately. It returns a [`Lease`] on your own pages, so you can await all of them, await one
    /// layer, or cancel the read.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let mut weights = pool.allocate(2).await?;
    /// weights.page_mut(0, 1)?.fill(7);
    /// let lease = server.lease_for_reading(&weights);
    /// let remote = lease.remote()?; // A real server sends this value to the client.
    ///
    /// let copy = client.read(pool.allocate(remote.pages()).await?, remote).await?;
    /// assert_eq!(copy.page(0, 1)?, [7; 4096]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Awaiting the result returns:
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the shapes differ, or if `from` is for writing,
    ///   belongs to another session or was already used.
    /// - [`WouldBlock`](crate::ErrorKind::WouldBlock) if `pages` is shared with a clone, a slice or another
    ///   transfer.
    /// - [`Cancelled`](crate::ErrorKind::Cancelled) if the peer's lease was cancelled or has ended.
    /// - The cause, if either side could not register its pool or copy from or to its device.
    /// - The session's error if the session ends.
    ///
    /// # Cancel safety
    ///
    /// Dropping the returned lease cancels the read. The pages return to the pool once no chunk can access
    /// them.
    pub fn read(&self, pages: Pages, from: RemoteLease) -> Lease {
        let checked = from.check(self.shared().id ^ 1, Access::READ, pages.pool().page_size());
        let checked = checked.and_then(|()| from.check_shape(pages.layers(), pages.len()));
        let lease = self.lease(pages);
        match checked.and_then(|()| lease.remote()) {
            Ok(to) if to.pages() > 0 => self.shared().tell(Control::Read { from, to }),
            Ok(_) => {}
            Err(error) => lease.fail(error),
        }
        lease
    }

    /// Sends a message to the peer, such as a request that contains a lease.
    ///
    /// Messages arrive whole, exactly once and in order. They are sent ahead of any pages that are still
    /// queued. This method returns once the message has been written to a rail. It waits while the peer has 4
    /// MiB of unread messages.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// use fabric_async::transfer::RemoteLease;
    ///
    /// let lease = client.lease(pool.allocate(3).await?);
    /// client.send(&lease.remote()?.to_bytes()).await?;
    ///
    /// let message = server.recv().await?.unwrap();
    /// assert_eq!(RemoteLease::from_bytes(&message)?.pages(), 3);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if the message is longer than
    /// [`MAX_MESSAGE_LEN`](Self::MAX_MESSAGE_LEN). If the session has ended, returns the error that
    /// [`closed`](Self::closed) describes.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the message is sent whole or not at all.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        let (state, len) = (&self.shared().state, message.len());
        if len > MAX_MESSAGE_LEN {
            let cause =
                format!("{len} bytes exceed the limit of {MAX_MESSAGE_LEN}; write them as pages");
            return Err(Error::new(ErrorKind::MessageTooLarge, cause).during("send"));
        }
        let message = Bytes::copy_from_slice(message);
        let push = |state: &mut State| match &state.end {
            Some(error) => Some(Err(error.clone())),
            None => (state.control.has_credit_for(len))
                .then(|| Ok(state.control.push(Control::Message(message.clone())))),
        };
        let number = state.until(push).await.during("send")?;
        state.notify();
        let is_written = |state: &mut State| {
            (state.control.written > number)
                .then_some(Ok(()))
                .or(state.end.clone().map(Err))
        };
        state.until(is_written).await.during("send")
    }

    /// Waits for the peer's next message. Returns `None` once either side has closed the session and every
    /// message has been received.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// client.send(b"last").await?;
    /// client.close();
    ///
    /// assert_eq!(server.recv().await?.unwrap(), "last");
    /// assert_eq!(server.recv().await?, None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the session has failed, this first returns the messages that had already arrived, and then the
    /// error of the last rail. That is usually [`ConnectionLost`](crate::ErrorKind::ConnectionLost) or
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, the next call returns the message.
    pub async fn recv(&self) -> Result<Option<Bytes>> {
        let take = |state: &mut State| match (state.control.pop(), &state.end) {
            (None, None) => None,
            (None, Some(error)) if !state.has_peer_closed && error.kind() != ErrorKind::Closed => {
                Some(Err(error.clone()))
            }
            (message, _) => Some(Ok(message)),
        };
        let message = self.shared().state.until(take).await;
        // Credit may be due.
        self.shared().state.notify();
        message.during("recv")
    }

    /// Ends the session for all of its clones. Unfinished leases and writes fail, and their pages are
    /// released even if the peer is frozen.
    ///
    /// If chunks are in progress, this resets the rails. The peer may then receive an error instead of your
    /// last messages.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// use fabric_async::ErrorKind;
    ///
    /// let lease = client.lease(pool.allocate(2).await?);
    /// client.close();
    /// assert_eq!(lease.await.unwrap_err().kind(), ErrorKind::Closed);
    /// # drop(server);
    /// # Ok(()) }
    /// ```
    pub fn close(&self) {
        self.shared().close();
    }

    /// Waits until the session has ended, and returns the error with which its leases and writes fail.
    ///
    /// The kind is [`Closed`](crate::ErrorKind::Closed) if this side closed the session, and
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if the peer closed it. If the session failed,
    /// this returns the error of its last rail, such as [`TimedOut`](crate::ErrorKind::TimedOut) for a frozen
    /// peer.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// use fabric_async::ErrorKind;
    ///
    /// drop(client);
    /// assert_eq!(server.closed().await.kind(), ErrorKind::ConnectionLost);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. Dropping the future does not affect the session.
    pub async fn closed(&self) -> Error {
        self.shared().ended().await
    }

    /// Returns a snapshot of each rail that is currently connected, starting with the oldest.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let lease = client.lease(pool.allocate(2).await?);
    /// server.write(&pool.allocate(2).await?, lease.remote()?).await?;
    ///
    /// let rails = server.rails();
    /// assert_eq!(rails.len(), 1);
    /// assert_eq!(rails[0].bytes_sent, 2 * 4096);
    /// # Ok(()) }
    /// ```
    pub fn rails(&self) -> Vec<RailStatus> {
        self.shared()
            .state
            .lock()
            .rails
            .values()
            .map(|rail| rail.status.clone())
            .collect()
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("rails", &self.rails())
            .finish_non_exhaustive()
    }
}
