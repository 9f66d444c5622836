//! The run queue of a domain's thread.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::task::Waker;

use slab::Slab;

use super::join::{self, JoinHandle, Supervised};
use super::unparker::Unparker;
use crate::base::error::Result;
use crate::base::platform::{self, AtomicBool, Mutex, MutexGuard};

/// Polls between two rounds of progress, so that busy tasks cannot starve the reactor.
const BATCH: usize = 64;

type Runnable = async_task::Runnable<Arc<Tasks>>;
pub(super) type Task<T> = async_task::Task<T, Arc<Tasks>>;

platform::thread_local! {
    /// The address of the `Tasks` that this thread runs, or zero.
    static CURRENT_ADDRESS: Cell<usize> = const { Cell::new(0) };
    static CURRENT: RefCell<Option<Arc<Tasks>>> = const { RefCell::new(None) };
    /// It has no destructor. If a task exits the process, that would drop the others, which wake tasks in turn.
    static QUEUE: RefCell<ManuallyDrop<VecDeque<Runnable>>> = const { RefCell::new(ManuallyDrop::new(VecDeque::new())) };
}

pub(crate) struct Tasks {
    pub(crate) unparker: Unparker,
    inner: Mutex<Inner>,
    has_remote_work: AtomicBool,
    is_stopping: AtomicBool,
}

#[derive(Default)]
struct Inner {
    /// Tasks that other threads have woken.
    remote: Vec<Runnable>,
    /// Every task whose future still exists. Only the domain's thread may drop those.
    alive: Slab<Option<Waker>>,
    is_closed: bool,
}

/// Starts a task whose future need not be `Send`, on the same domain's thread as the calling task.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use std::cell::Cell;
/// use std::rc::Rc;
///
/// # let domain = fabric_async::Domain::builder().provider("local").build()?;
/// let task = domain.spawn_with(|| async {
///     let total = Rc::new(Cell::new(40));
///     let shared = Rc::clone(&total);
///     let child = fabric_async::spawn_local(async move { shared.set(shared.get() + 2) });
///     child.await.map(|()| total.get())
/// });
/// assert_eq!(task.await??, 42);
/// # Ok(()) }
/// ```
///
/// # Panics
///
/// Panics unless it is called from a task on a domain's thread, such as one that was started by
/// [`Domain::spawn`](crate::Domain::spawn) or [`Domain::spawn_with`](crate::Domain::spawn_with).
///
/// # Cancel safety
///
/// Dropping the [`JoinHandle`] does not cancel the task. Use [`JoinHandle::abort`] for that.
#[track_caller]
pub fn spawn_local<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
    let Some(tasks) = CURRENT.with_borrow(Clone::clone) else {
        panic!("spawn_local needs a domain's thread; use Domain::spawn_with from elsewhere");
    };
    tasks.start(future, |builder, future| {
        builder.spawn_local(|_| future, schedule)
    })
}

impl Tasks {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            unparker: Unparker::new()?,
            inner: Mutex::default(),
            has_remote_work: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        })
    }

    /// Whether the calling thread is the one that runs these tasks.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        CURRENT_ADDRESS.get() == std::ptr::from_ref(self).addr()
    }

    pub(crate) fn spawn<F>(self: &Arc<Self>, future: F) -> JoinHandle<F::Output>
    where
        F: Future + Send + 'static,
        F::Output: Send,
    {
        self.start(future, |builder, future| {
            builder.spawn(|_| future, schedule)
        })
    }

    pub(crate) fn spawn_with<F>(
        self: &Arc<Self>,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> JoinHandle<F::Output>
    where
        F: Future + 'static,
        F::Output: Send,
    {
        self.start(async move { make().await }, |builder, future| {
            // SAFETY: until its first poll the future holds only `make`, which is `Send`. From then
            // on it is polled and dropped on the domain's thread alone, which outlives it (see
            // `cancel_all`). Its output is `Send`, and nothing in it is borrowed.
            unsafe { builder.spawn_unchecked(|_| future, schedule) }
        })
    }

    pub(crate) fn request_stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.unparker.unpark();
    }

    #[inline]
    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// Makes the calling thread the one that runs these tasks, for good.
    pub(super) fn adopt_thread(self: &Arc<Self>) {
        CURRENT_ADDRESS.set(Arc::as_ptr(self).addr());
        CURRENT.set(Some(Arc::clone(self)));
    }

    #[inline]
    pub(crate) fn has_remote_work(&self) -> bool {
        self.has_remote_work.load(Ordering::Relaxed)
    }

    /// Whether any task is due. Only the domain's thread can tell.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.has_remote_work() || !QUEUE.with_borrow(|queue| queue.is_empty())
    }

    /// Polls the tasks that are due, and says whether there were any. One that wakes itself waits for
    /// the next batch.
    #[inline]
    pub(super) fn run_batch(&self) -> bool {
        self.collect_remote();
        let due = QUEUE.with_borrow(|queue| queue.len()).min(BATCH);
        for _ in 0..due {
            if let Some(runnable) = QUEUE.with_borrow_mut(|queue| queue.pop_front()) {
                runnable.run();
            }
        }
        due > 0
    }

    /// Drops every task on this thread, and refuses new ones.
    pub(super) fn cancel_all(&self) {
        let mut inner = self.inner();
        inner.is_closed = true;
        let wakers: Vec<_> = inner
            .alive
            .iter_mut()
            .filter_map(|(_, waker)| waker.take())
            .collect();
        drop(inner);
        wakers.into_iter().for_each(Waker::wake);
        loop {
            self.collect_remote();
            while let Some(runnable) = QUEUE.with_borrow_mut(|queue| queue.pop_front()) {
                drop(runnable);
            }
            if self.inner().alive.is_empty() {
                return QUEUE.with_borrow_mut(|queue| queue.shrink_to_fit());
            }
            // Another thread is in the midst of scheduling one.
            self.unparker.park(&[], Some(super::progress::TICK));
        }
    }

    /// The task's future is gone.
    pub(super) fn forget(&self, key: usize) {
        let waker = self.inner().alive.remove(key);
        drop(waker);
    }

    fn start<F: Future>(
        self: &Arc<Self>,
        future: F,
        build: impl FnOnce(
            async_task::Builder<Arc<Self>>,
            Supervised<F>,
        ) -> (Runnable, Task<join::Ending<F::Output>>),
    ) -> JoinHandle<F::Output> {
        let mut inner = self.inner();
        let key = inner.alive.insert(None);
        let future = Supervised::new(future, Arc::clone(self), key);
        let is_aborted = future.abort_flag();
        let (runnable, task) = build(
            async_task::Builder::new().metadata(Arc::clone(self)),
            future,
        );
        let waker = runnable.waker();
        inner.alive[key] = Some(waker.clone());
        let is_closed = inner.is_closed || crate::base::fork::is_forked_child();
        drop(inner);
        match is_closed {
            true => drop(runnable),
            false => runnable.schedule(),
        }
        JoinHandle::new(task, is_aborted, waker)
    }

    #[inline]
    fn collect_remote(&self) {
        if self.has_remote_work.load(Ordering::Relaxed) {
            let mut inner = self.inner();
            self.has_remote_work.store(false, Ordering::Relaxed);
            QUEUE.with_borrow_mut(|queue| queue.extend(inner.remote.drain(..)));
        }
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn schedule(runnable: Runnable) {
    if runnable.metadata().is_current() {
        return QUEUE.with_borrow_mut(|queue| queue.push_back(runnable));
    }
    let tasks = Arc::clone(runnable.metadata());
    let mut inner = tasks.inner();
    inner.remote.push(runnable);
    tasks.has_remote_work.store(true, Ordering::Relaxed);
    drop(inner);
    tasks.unparker.unpark();
}
