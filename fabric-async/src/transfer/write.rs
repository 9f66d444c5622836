//! A write of pages, and the order in which a session's writes take its rails.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use event_listener::EventListener;

use super::lease::OpenChunk;
use super::pool::Quarantined;
use super::shared::Shared;
use super::watched::Watched;
use super::{Pages, Progress, RemoteLease, cancelled, metrics};
use crate::{Access, Annotate, Error, Result};

/// It bounds the list of ranges in one chunk.
const MAX_CHUNK_PAGES: usize = 1024;

/// A write of pages to a peer's lease that is in progress.
/// [`Session::write`](crate::transfer::Session::write) returns it.
///
/// The write runs in the background, whether or not you poll it. Awaiting it returns once the peer has every
/// byte, and the write no longer shares the pages.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
/// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
/// # let server = listener.accept().await?;
/// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
/// let lease = client.lease(pool.allocate(2).await?);
/// let mut source = pool.allocate(2).await?;
///
/// let write = server.write(&source, lease.remote()?);
/// // The client gets its pages although the server has not yet awaited the write.
/// assert_eq!(lease.await?.len(), 2);
///
/// write.await?;
/// source.page_mut(0, 0)?.fill(1); // The server can now change its pages again.
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the lease is for reading, belongs to another
///   session, has a different shape from the pages, or was already used. The write has then changed nothing
///   at the peer.
/// - [`Cancelled`](crate::ErrorKind::Cancelled) if the peer cancelled the lease, or the lease has ended.
/// - The cause, if either side could not register its pool or copy from or to its device. The session stays
///   open.
/// - The session's error if the session has ended. The pages may then stay shared until no chunk can read
///   them. To wait for that, await `&mut write`, and then await [`cancel`](Self::cancel).
///
/// # Cancel safety
///
/// Dropping this future cancels the write, and the peer's lease fails. The pages stay shared until no chunk
/// can read them.
#[must_use = "dropping a write cancels it"]
pub struct PagedWrite {
    shared: Arc<Shared>,
    job: Arc<Job>,
    listener: Option<EventListener>,
}

/// What a session knows of one of its writes.
pub(super) struct Job {
    pub(super) id: u64,
    pub(super) to: RemoteLease,
    len: usize,
    state: Watched<State>,
    _span: tracing::Span,
}

struct State {
    quarantined: Option<Quarantined>,
    /// `None` once the write is over, and nothing can read them.
    pages: Option<Arc<Pages>>,
    /// The start of what no rail has had yet.
    next: usize,
    /// What failed rails had.
    retries: Vec<Range<usize>>,
    landed: usize,
    attempts: usize,
    failure: Option<Error>,
    /// Proof may take long, so the outcome does not wait for it.
    skips_proof: bool,
    /// It is closed by whoever ends the write. A task that did so later could find the session ended, and the
    /// lease failed.
    read: Option<OpenChunk>,
}

/// One chunk on one rail. Drop it only with proof that its bytes are read no more.
pub(super) struct Attempt {
    pub(super) job: Arc<Job>,
    pages: Option<Arc<Pages>>,
    pub(super) bytes: Range<usize>,
}

/// The writes that have chunks to send. Leases take turns, and the writes to one lease go in order, so that its first
/// layer arrives first.
#[derive(Default)]
pub(super) struct Schedule(VecDeque<VecDeque<Arc<Job>>>);

impl PagedWrite {
    /// `read` is the part of our own lease that the peer is reading, if that is what the write is for.
    pub(super) fn start(
        shared: &Arc<Shared>,
        pages: Pages,
        to: RemoteLease,
        read: Option<OpenChunk>,
    ) -> Self {
        let checked = to.check(shared.id ^ 1, Access::WRITE, pages.pool().page_size());
        let checked = checked.and_then(|()| to.check_shape(pages.layers(), pages.len()));
        let (id, len, kernels) = (shared.next_id(), pages.byte_len(), pages.pool().kernels());
        let state = State {
            quarantined: None,
            pages: (checked.is_ok() && len > 0).then(|| Arc::new(pages)),
            next: 0,
            retries: Vec::new(),
            landed: 0,
            attempts: 0,
            failure: checked.err(),
            skips_proof: false,
            read,
        };
        let _span =
            tracing::debug_span!(parent: &shared.span, "write", id, lease = to.id, bytes = len);
        let job = Arc::new(Job {
            id,
            to,
            len,
            state: Watched::new(state),
            _span,
        });
        match kernels {
            None => shared.schedule(&job),
            Some(kernels) => {
                let (session, job) = (Arc::clone(shared), Arc::clone(&job));
                shared.spawn(async move {
                    tokio::select! {
                        done = kernels => match done {
                            Ok(()) => session.schedule(&job),
                            Err(error) => session.abort(&job, error),
                        },
                        error = session.ended() => job.orphan(error),
                    }
                });
            }
        }
        Self {
            shared: Arc::clone(shared),
            job,
            listener: None,
        }
    }

    /// Returns how many of the write's bytes the peer has confirmed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let lease = client.lease(pool.allocate(2).await?);
    /// let mut write = server.write(&pool.allocate(2).await?, lease.remote()?);
    /// assert_eq!(write.progress().total, 8192);
    ///
    /// (&mut write).await?;
    /// assert_eq!(write.progress().done, 8192);
    /// # Ok(()) }
    /// ```
    pub fn progress(&self) -> Progress {
        Progress {
            done: self.job.state.lock().landed,
            total: self.job.len,
        }
    }

    /// Stops the write immediately. The peer's lease fails, unless the write had already finished.
    ///
    /// The returned future completes once no chunk is in progress, and the write no longer shares the pages.
    /// If the peer is frozen, that takes until the session's keep-alive time has passed, or until you
    /// [close](super::Session::close) the session.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let listener = fabric_async::transfer::SessionListener::bind("127.0.0.1:0").await?;
    /// # let client = fabric_async::transfer::Session::connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// # let pool = fabric_async::transfer::Pool::new(4096, 16).await?;
    /// let lease = client.lease(pool.allocate(2).await?);
    /// let mut source = pool.allocate(2).await?;
    ///
    /// let write = server.write(&source, lease.remote()?);
    /// write.cancel().await;
    /// assert!(source.page_mut(0, 0).is_ok());
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the write stays cancelled. The pages stay shared until no chunk can read
    /// them.
    pub fn cancel(self) -> impl Future<Output = ()> + Send + 'static {
        let job = Arc::clone(&self.job);
        drop(self);
        async move {
            job.state
                .until(|state| state.pages.is_none().then_some(()))
                .await
        }
    }
}

impl Future for PagedWrite {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { job, listener, .. } = self.get_mut();
        let outcome = |state: &mut State| {
            (state.pages.is_none() || state.skips_proof && job.is_over(state))
                .then(|| state.failure.clone().map_or(Ok(()), Err))
        };
        job.state
            .poll_until(listener, cx, outcome)
            .map(|outcome| outcome.during("write pages"))
    }
}

impl Drop for PagedWrite {
    fn drop(&mut self) {
        if self.job.is_running() {
            metrics::count_cancel();
            self.shared
                .abort(&self.job, cancelled("the write was cancelled"));
        }
    }
}

impl Job {
    /// It says whether that cut the write short.
    pub(super) fn fail(&self, error: Error) -> bool {
        self.change(|state| {
            let is_running = !self.is_over(state);
            if is_running {
                state.failure = Some(error);
            }
            is_running
        })
    }

    pub(super) fn orphan(&self, error: Error) {
        self.fail(error);
        self.change(|state| state.skips_proof |= state.failure.is_some());
    }

    pub(super) fn skip_proof(&self) {
        self.change(|state| state.skips_proof = true);
    }

    fn is_over(&self, state: &State) -> bool {
        state.failure.is_some() || state.landed == self.len
    }

    pub(super) fn landed(&self, len: usize) {
        self.change(|state| state.landed += len);
    }

    pub(super) fn retry(&self, bytes: Range<usize>) {
        self.state.lock().retries.push(bytes);
    }

    fn is_running(&self) -> bool {
        !self.is_over(&self.state.lock())
    }

    fn next_attempt(self: &Arc<Self>, most: usize) -> Option<Attempt> {
        let mut state = self.state.lock();
        if state.pages.is_none() || state.failure.is_some() {
            return None;
        }
        let bytes = state.retries.pop().unwrap_or_else(|| {
            let len = most
                .min(self.to.page_size.saturating_mul(MAX_CHUNK_PAGES))
                .min(self.len - state.next);
            state.next += len;
            state.next - len..state.next
        });
        (!bytes.is_empty()).then(|| {
            state.attempts += 1;
            Attempt {
                job: Arc::clone(self),
                pages: state.pages.clone(),
                bytes,
            }
        })
    }

    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut read = None;
        self.state.update(|state| {
            let result = change(state);
            if state.attempts == 0 && self.is_over(state) {
                (state.quarantined, state.pages) = (None, None);
                read = state.read.take();
                if let Some(read) = &mut read {
                    read.has_landed = state.failure.is_none();
                }
            } else if (state.failure.is_some() || state.skips_proof) && state.quarantined.is_none()
            {
                state.quarantined = state.pages.as_deref().map(Pages::quarantine);
            }
            result
        })
    }
}

impl Attempt {
    pub(super) fn pages(&self) -> &Arc<Pages> {
        self.pages
            .as_ref()
            .expect("it has them until it is dropped")
    }
}

impl Clone for Attempt {
    fn clone(&self) -> Self {
        self.job.state.lock().attempts += 1;
        Self {
            job: Arc::clone(&self.job),
            pages: self.pages.clone(),
            bytes: self.bytes.clone(),
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        // Whoever sees the write over must find the pages unshared.
        self.pages = None;
        self.job.change(|state| state.attempts -= 1);
    }
}

impl Schedule {
    pub(super) fn push(&mut self, job: &Arc<Job>) {
        let same_lease = |jobs: &&mut VecDeque<Arc<Job>>| {
            jobs.front().is_some_and(|first| first.to.id == job.to.id)
        };
        match self.0.iter_mut().rev().find(same_lease) {
            Some(jobs) => jobs.insert(
                jobs.partition_point(|other| other.id < job.id),
                Arc::clone(job),
            ),
            None => self.0.push_back([Arc::clone(job)].into()),
        }
    }

    /// The next chunk, of at most `most` bytes unless it is a retry.
    pub(super) fn pop(&mut self, most: usize) -> Option<Attempt> {
        loop {
            let jobs = self.0.front_mut()?;
            match jobs.front().map(|job| job.next_attempt(most)) {
                Some(Some(attempt)) => {
                    self.0.rotate_left(1);
                    return Some(attempt);
                }
                Some(None) => drop(jobs.pop_front()),
                None => drop(self.0.pop_front()),
            }
        }
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Arc<Job>> {
        self.0.drain(..).flatten()
    }
}

impl fmt::Debug for PagedWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PagedWrite")
            .field("to", &self.job.to)
            .field("progress", &self.progress())
            .finish()
    }
}
