//! Decides which runtime reads a stream's socket.
//!
//! The background task can always do it, but must then wake the reader's thread. So it leaves the reading to a
//! *watcher*, a task on the reader's own Tokio runtime, and takes over when that runtime is blocked or gone.

use std::convert::Infallible;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use fabric_rt::internal::{Supervision, is_readable, may_have_io_driver, register};
use futures_util::FutureExt;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::Pipe;
use super::socket::Socket;
use crate::Result;

/// The pause before each watcher, which also spares a short-lived stream the cost of one.
const PAUSE: Duration = Duration::from_millis(10);

type Registered = AsyncFd<Arc<OwnedFd>>;

/// The task ends when this is dropped.
struct Watcher {
    task: JoinHandle<()>,
    has_run: Arc<AtomicBool>,
}

impl Socket {
    /// A half is about to wait on the calling thread.
    #[inline]
    pub(super) fn offer_runtime(&self) {
        if self.wants_runtime.load(Ordering::Relaxed)
            && let Ok(runtime) = Handle::try_current()
            && may_have_io_driver(runtime.id())
            && self.wants_runtime.swap(false, Ordering::Relaxed)
        {
            *self
                .offered_runtime
                .lock()
                .unwrap_or_else(PoisonError::into_inner) = Some(runtime);
            self.has_request.notify_one();
        }
    }

    /// Has the background task read again.
    pub(super) fn dismiss_watcher(&self) {
        if self.is_watched.swap(false, Ordering::Relaxed) {
            self.has_request.notify_one();
        }
    }

    async fn next_runtime(&self, previous: Option<&mut Watcher>) -> Handle {
        // A runtime that is not running would otherwise collect one task after another.
        if let Some(previous) = previous.filter(|previous| !previous.task.is_finished()) {
            let _ = (&mut previous.task).await;
        }
        sleep(PAUSE).await;
        self.wants_runtime.store(true, Ordering::Relaxed);
        loop {
            self.has_request.notified().await;
            let mut offered = self
                .offered_runtime
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            if let Some(runtime) = offered.take() {
                return runtime;
            }
        }
    }
}

impl Pipe {
    /// Has the socket read, and its backlog written, until it ends.
    pub(super) async fn run_socket(self: &Arc<Self>, socket: &Arc<Socket>) -> Result<Infallible> {
        let mut watcher = None;
        loop {
            let both = register(&socket.file, Interest::READABLE | Interest::WRITABLE)?;
            let runtime = tokio::select! {
                ended = self.read_frames(socket, &both, || ()) => return ended,
                never = self.write_backlog(socket, &both) => return Ok(never),
                runtime = socket.next_runtime(watcher.as_mut()) => runtime,
            };
            drop(both);
            socket.is_watched.store(true, Ordering::Relaxed);
            let watcher = watcher.insert(self.start_watcher(socket, &runtime));
            let writing = register(&socket.file, Interest::WRITABLE)?;
            tokio::select! {
                never = self.write_backlog(socket, &writing) => return Ok(never),
                () = supervise(&watcher.has_run, socket) => {}
                () = socket.has_request.notified() => {}
                _ = &mut watcher.task => {}
            }
            watcher.task.abort();
        }
    }

    fn start_watcher(self: &Arc<Self>, socket: &Arc<Socket>, runtime: &Handle) -> Watcher {
        let (pipe, socket, has_run) = (
            Arc::clone(self),
            Arc::clone(socket),
            Arc::<AtomicBool>::default(),
        );
        let flag = Arc::clone(&has_run);
        let task = runtime.spawn(async move {
            if let Ok(reading) = register(&socket.file, Interest::READABLE) {
                let note_run = || flag.store(true, Ordering::Relaxed);
                let Err(error) = pipe.read_frames(&socket, &reading, note_run).await;
                pipe.abort(error);
            }
        });
        Watcher { task, has_run }
    }

    async fn read_frames(
        &self,
        socket: &Socket,
        file: &Registered,
        note_run: impl Fn(),
    ) -> Result<Infallible> {
        loop {
            note_run();
            let mut ready = file.readable().await?;
            if socket.read(|frame| self.receive(frame))? {
                ready.clear_ready();
            } else {
                // Other streams share this thread.
                tokio::task::coop::consume_budget().await;
            }
        }
    }

    /// A new registration reports the socket as writable, so nothing is missed between two of them.
    async fn write_backlog(&self, socket: &Socket, file: &Registered) -> Infallible {
        while let Ok(mut ready) = file.writable().await {
            let _ = socket.is_backlogged.notified().now_or_never();
            self.update(|state| state.machine.use_carrier(|carrier| carrier.tidy()));
            match socket.is_backlogged.notified().now_or_never() {
                Some(()) => ready.clear_ready(),
                None => socket.is_backlogged.notified().await,
            }
        }
        pending().await
    }
}

/// Returns once the watcher is stuck, or has long been idle.
async fn supervise(has_run: &AtomicBool, socket: &Socket) {
    let (mut supervision, mut is_behind) = (Supervision::default(), false);
    let mut has_begun = false;
    while let Some(absence) = supervision.look(has_run.swap(false, Ordering::Relaxed), is_behind) {
        sleep(absence).await;
        has_begun |= has_run.load(Ordering::Relaxed);
        is_behind = !has_begun || is_readable(&socket.file);
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.task.abort();
    }
}
