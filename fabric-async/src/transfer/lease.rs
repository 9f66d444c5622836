//! Pages that a peer may write or read.

use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use event_listener::EventListener;

use super::ledger::{Admission, Ledger};
use super::part::{self, Part};
use super::pool::Quarantined;
use super::shared::Shared;
use super::watched::Watched;
use super::{Pages, Pool, RemoteLease, cancelled, invalid, metrics};
use crate::{Access, Annotate, Error, Result};

/// Permission for the peer of one session to write or read some pages.
/// [`Session::lease`](crate::transfer::Session::lease),
/// [`Session::lease_for_reading`](crate::transfer::Session::lease_for_reading) and
/// [`Session::read`](crate::transfer::Session::read) return a lease.
///
/// A lease is a future. It returns the pages once every layer of every page has been transferred, and no
/// chunk can access them any more. A lease has no time limit, so it waits for as long as a connected peer
/// does not use it. Use `tokio::time::timeout` if you need a limit.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
/// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
/// # let server = listener.accept().await?;
/// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
/// let mut lease = client.lease(pool.allocate(2).await?);
/// server.write(&pool.allocate(2).await?, lease.remote()?).await?;
///
/// // Awaiting a reference lets you keep the pages even if the transfer fails.
/// let pages = match (&mut lease).await {
///     Ok(pages) => pages,
///     Err(_) => lease.cancel().await.expect("a failed lease still has its pages"),
/// };
/// assert_eq!(pages.len(), 2);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Awaiting a lease returns [`Cancelled`](crate::ErrorKind::Cancelled) if the peer cancelled its transfer,
/// and the session's error if the session has ended. A lease for writing returns
/// [`WouldBlock`](crate::ErrorKind::WouldBlock) if its pages were shared when it was created. A lease also
/// fails if either side cannot register its pool or copy from or to its device, and the session then stays open.
///
/// # Cancel safety
///
/// Dropping a lease cancels the transfer. Its pages stay [quarantined](Pool::quarantined) until no chunk can
/// access them, and then return to the pool. Dropping a future that only awaits `&mut lease` does not affect
/// the lease.
#[must_use = "dropping a lease cancels it"]
pub struct Lease {
    shared: Arc<Shared>,
    record: Arc<Record>,
    listener: Option<EventListener>,
}

/// The progress of a transfer, which [`Lease::progress`] and
/// [`PagedWrite::progress`](crate::transfer::PagedWrite::progress) return.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Progress {
    /// The number of bytes that have arrived.
    pub done: usize,
    /// The number of bytes in the whole transfer.
    pub total: usize,
}

/// What a session knows of one of its leases.
pub(super) struct Record {
    pub(super) remote: RemoteLease,
    pub(super) pool: Pool,
    state: Watched<State>,
    _span: tracing::Span,
}

struct State {
    ledger: Ledger,
    quarantined: Option<Quarantined>,
    /// `None` once they have been given back.
    pages: Option<Arc<Pages>>,
    /// Kernels that were launched before the lease may still be using the pages.
    awaits_kernels: bool,
}

/// The sole right to some bytes of a lease. Drop it only with proof that they are touched no more.
pub(super) struct OpenChunk {
    pub(super) record: Arc<Record>,
    pages: Option<Arc<Pages>>,
    transfer: u64,
    part: Part,
    bytes: Range<usize>,
    pub(super) has_landed: bool,
}

impl Lease {
    pub(super) fn new(shared: &Arc<Shared>, mut pages: Pages, access: Access) -> Self {
        let (pool, part) = (pages.pool().clone(), pages.whole());
        let mut ledger = Ledger::new(pool.page_size(), part.layers, part.pages);
        let is_written = access == Access::WRITE;
        if is_written
            && let Err(error) =
                (0..pages.layers()).try_for_each(|layer| pages.check_unshared(layer))
        {
            ledger.stop(error);
        }
        let kernels = is_written.then(|| pool.kernels()).flatten();
        let remote = RemoteLease {
            owner: shared.id,
            id: shared.next_id(),
            access,
            page_size: pool.page_size(),
            part,
        };
        let state = State {
            ledger,
            quarantined: None,
            pages: Some(Arc::new(pages)),
            awaits_kernels: kernels.is_some(),
        };
        let record = Arc::new(Record {
            _span: tracing::debug_span!(parent: &shared.span, "lease", id = remote.id, pages = part.pages, ?access),
            remote,
            pool,
            state: Watched::new(state),
        });
        if let Some(kernels) = kernels {
            let record = Arc::clone(&record);
            shared.spawn(async move {
                match kernels.await {
                    Ok(()) => record.state.update(|state| state.awaits_kernels = false),
                    Err(error) => record.stop(error),
                }
            });
        }
        shared.add_lease(&record);
        Self {
            shared: Arc::clone(shared),
            record,
            listener: None,
        }
    }

    /// Returns the value that the peer needs in order to use this lease. Send it to the peer in any message
    /// or RPC.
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
    /// assert_eq!(lease.remote()?.pages(), 2);
    ///
    /// // Pages that are shared with a clone cannot be leased for writing.
    /// let pages = pool.allocate(2).await?;
    /// let refused = client.lease(pages.clone());
    /// assert_eq!(refused.remote().unwrap_err().kind(), ErrorKind::WouldBlock);
    /// # drop(server);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns the lease's error if it has already failed. That is
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock) if the lease is for writing and its pages were shared
    /// with a clone, a slice or a transfer. It is the session's error if the session has ended.
    pub fn remote(&self) -> Result<RemoteLease> {
        self.record
            .state
            .lock()
            .ledger
            .check()
            .during("lease pages")?;
        Ok(self.record.remote)
    }

    /// Waits until one layer of all the pages has been transferred, and returns that layer. You can use it
    /// while the other layers are still being transferred. In the result, the layer has the index 0.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// let pool = fabric_async::transfer::Pool::builder(4096, 16).layers(2).build().await?;
    /// let lease = client.lease(pool.allocate(3).await?);
    ///
    /// // The server writes only the first layer.
    /// let mut source = pool.allocate(3).await?;
    /// source.page_mut(0, 2)?.fill(7);
    /// server.write(&source.layer(0)?, lease.remote()?.layer(0)?).await?;
    ///
    /// let first = lease.layer(0).await?;
    /// assert_eq!(first.page(0, 2)?, [7; 4096]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such layer, or if the lease has
    ///   already returned its pages.
    /// - [`Cancelled`](crate::ErrorKind::Cancelled) if the peer cancelled its transfer.
    /// - [`WouldBlock`](crate::ErrorKind::WouldBlock) if the lease is for writing, and its pages were shared
    ///   when it was created.
    /// - The session's error if the session has ended.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. Dropping the future does not affect the lease.
    pub async fn layer(&self, layer: usize) -> Result<Pages> {
        part::index("layer", layer, self.record.remote.part.layers).during("await a layer")?;
        let take = |state: &mut State| {
            let outcome = state.ledger.outcome(Some(layer))?;
            Some(outcome.and_then(|()| state.pages.as_ref().ok_or_else(given_back)?.layer(layer)))
        };
        self.record.state.until(take).await.during("await a layer")
    }

    /// Returns how many of the lease's bytes have been transferred. On a lease for reading, each of the
    /// peer's reads is counted only once it has finished.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let mut lease = client.lease(pool.allocate(2).await?);
    /// assert_eq!((lease.progress().done, lease.progress().total), (0, 8192));
    ///
    /// server.write(&pool.allocate(2).await?, lease.remote()?).await?;
    /// (&mut lease).await?;
    /// assert_eq!(lease.progress().done, 8192);
    /// # Ok(()) }
    /// ```
    pub fn progress(&self) -> Progress {
        let total = self
            .record
            .remote
            .part
            .byte_len(self.record.remote.page_size);
        Progress {
            done: total - self.record.state.lock().ledger.missing(),
            total,
        }
    }

    /// Cancels the rest of the transfer immediately, and returns a future for the pages.
    ///
    /// The future returns the pages once no chunk can access them any more. They contain whatever had been
    /// transferred so far. It returns `None` if awaiting the lease has already returned the pages.
    ///
    /// The future waits only for the chunks that are in progress. If the peer is frozen, that lasts until the
    /// session's keep-alive time has passed, or until you [close](super::Session::close) the session.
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
    /// let remote = lease.remote()?;
    /// let pages = lease.cancel().await.unwrap();
    ///
    /// // A late write is refused, and does not change the pages.
    /// let mut source = pool.allocate(2).await?;
    /// source.page_mut(0, 0)?.fill(7);
    /// assert_eq!(server.write(&source, remote).await.unwrap_err().kind(), ErrorKind::Cancelled);
    /// assert_eq!(pages.page(0, 0)?, [0; 4096]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the transfer stays cancelled. The pages return to the pool once no chunk can
    /// access them.
    pub fn cancel(self) -> impl Future<Output = Option<Pages>> + Send + 'static {
        self.stop();
        async move {
            let take = |state: &mut State| state.ledger.is_settled().then(|| state.take());
            self.record.state.until(take).await
        }
    }

    pub(super) fn fail(&self, error: Error) {
        self.record.stop(error);
    }

    fn stop(&self) {
        if self
            .record
            .change(|ledger| ledger.stop(cancelled("the lease was cancelled, or has ended")))
        {
            metrics::count_cancel();
        }
    }
}

impl Future for Lease {
    type Output = Result<Pages>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Pages>> {
        let Self {
            record, listener, ..
        } = self.get_mut();
        let take = |state: &mut State| {
            Some(
                state
                    .ledger
                    .outcome(None)?
                    .and_then(|()| state.take().ok_or_else(given_back)),
            )
        };
        record
            .state
            .poll_until(listener, cx, take)
            .map(|outcome| outcome.during("await a lease"))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.stop();
        let mut state = self.record.state.lock();
        // Open chunks have handles of their own.
        let (_pages, finished) = (state.pages.take(), Vec::from_iter(state.ledger.finished()));
        drop(state);
        self.shared.remove_lease(self.record.remote.id, finished);
    }
}

impl State {
    /// No chunk may be open.
    fn take(&mut self) -> Option<Pages> {
        Arc::into_inner(self.pages.take()?)
    }
}

impl Record {
    pub(super) fn stop(&self, error: Error) {
        self.change(|ledger| ledger.stop(error));
    }

    pub(super) fn claim(&self, transfer: u64, part: Part) -> Result<()> {
        let ledger = &mut self.state.lock().ledger;
        match ledger.has_claim(transfer) {
            true => Err(invalid("the lease was used twice")),
            false => ledger.claim(transfer, part),
        }
    }

    /// Fails the lease for a transfer that was given up, unless that transfer had no right to it.
    pub(super) fn abort(&self, transfer: u64, part: Part, error: Error) {
        self.change(|ledger| {
            ledger
                .claim(transfer, part)
                .map(|()| ledger.stop(error))
                .ok()
        });
    }

    pub(super) async fn stopped(&self) -> Error {
        self.state.until(|state| state.ledger.check().err()).await
    }

    pub(super) async fn kernels_done(&self) -> Result<()> {
        let check = |state: &mut State| {
            if state.awaits_kernels {
                state.ledger.check().err().map(Err)
            } else {
                Some(Ok(()))
            }
        };
        self.state.until(check).await
    }

    /// `None` means that the chunk has landed before. If an earlier attempt at it is still open, this waits for that to end.
    pub(super) async fn open(
        self: &Arc<Self>,
        transfer: u64,
        part: Part,
        bytes: Range<usize>,
    ) -> Result<Option<OpenChunk>> {
        let admit = |state: &mut State| match state.ledger.admit(transfer, part, bytes.clone()) {
            Ok(Admission::Busy) => None,
            Ok(Admission::Landed) => Some(Ok(None)),
            Ok(Admission::Open) => Some(Ok(Some(OpenChunk {
                record: Arc::clone(self),
                pages: state.pages.clone(),
                transfer,
                part,
                bytes: bytes.clone(),
                has_landed: false,
            }))),
            Err(error) => Some(Err(error)),
        };
        self.state.until(admit).await
    }

    fn change<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        self.state.update(|state| {
            let result = change(&mut state.ledger);
            if state.ledger.is_settled() {
                state.quarantined = None;
            } else if state.quarantined.is_none() && state.ledger.check().is_err() {
                state.quarantined = state.pages.as_deref().map(Pages::quarantine);
            }
            result
        })
    }
}

impl OpenChunk {
    pub(super) fn pages(&self) -> &Pages {
        self.pages
            .as_ref()
            .expect("a lease has its pages for as long as it admits chunks")
    }

    /// Where its bytes lie in the pool.
    pub(super) fn runs(&self) -> Vec<Range<usize>> {
        self.pages().runs(self.part, self.bytes.clone())
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }
}

impl Drop for OpenChunk {
    fn drop(&mut self) {
        // Whoever sees the lease settled must find the pages unshared.
        self.pages = None;
        self.record
            .change(|ledger| ledger.close(self.transfer, self.bytes.clone(), self.has_landed));
    }
}

fn given_back() -> Error {
    invalid("the lease has given its pages back")
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("remote", &self.record.remote)
            .field("progress", &self.progress())
            .finish()
    }
}
