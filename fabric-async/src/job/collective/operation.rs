//! One call of a collective, from the call until it is over, whoever polls it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use bytemuck::allocation::BoxBytes;
use futures_util::task::{ArcWake, AtomicWaker, waker_ref};

use super::call::Call;
use super::memory::Memory;
use super::progress::Progress;
use super::run::{Position, Run};
use crate::{Error, ErrorKind, Result, background};

/// It is also the waker of all that its run waits for, so it knows when a poll is due.
pub(super) struct Operation {
    pub(super) number: u64,
    state: Mutex<State>,
    /// It is among those that run at a time.
    is_admitted: AtomicBool,
    /// It has been woken since it was last polled, or never was polled.
    is_due: AtomicBool,
    /// The background polls it, until its caller does again.
    is_detached: AtomicBool,
    /// It works on the caller's slice, which only a poll of the caller's future may touch: a future that
    /// was forgotten has ended its borrow.
    is_in_place: AtomicBool,
    /// How often the caller has polled it.
    polls: AtomicU64,
    /// That count, when the background last found it due.
    polls_when_due: AtomicU64,
    caller: AtomicWaker,
    progress: Arc<Progress>,
}

struct State {
    /// `None` once it is over.
    run: Option<Box<Run>>,
    /// `None` while it is in place.
    data: Option<BoxBytes>,
    result: Result<()>,
}

impl Operation {
    pub(super) fn new(
        run: Box<Run>,
        data: Option<BoxBytes>,
        is_admitted: bool,
        progress: &Arc<Progress>,
    ) -> Arc<Self> {
        Arc::new(Self {
            number: run.number(),
            is_admitted: AtomicBool::new(is_admitted),
            is_due: AtomicBool::new(is_admitted),
            is_detached: AtomicBool::new(false),
            is_in_place: AtomicBool::new(data.is_none()),
            polls: AtomicU64::new(0),
            polls_when_due: AtomicU64::new(u64::MAX),
            caller: AtomicWaker::new(),
            progress: Arc::clone(progress),
            state: Mutex::new(State {
                run: Some(run),
                data,
                result: Ok(()),
            }),
        })
    }

    /// Lets it run. If the one before it was left to the background, this one is too, so that a long
    /// queue does not wait out a tick for each.
    pub(super) fn admit(self: &Arc<Self>, is_detached: bool) {
        if is_detached && !self.is_in_place() {
            self.is_detached.store(true, Ordering::SeqCst);
        }
        self.is_admitted.store(true, Ordering::SeqCst);
        Self::wake_by_ref(self);
    }

    pub(super) fn is_in_place(&self) -> bool {
        self.is_in_place.load(Ordering::Relaxed)
    }

    /// `None` once it is over.
    pub(super) fn position(&self) -> Option<Position> {
        self.lock().run.as_ref().map(|run| run.position())
    }

    /// `None` once it is over.
    pub(super) fn call(&self) -> Option<Call> {
        self.lock().run.as_ref().map(|run| run.call)
    }

    /// What it waits for, unless that may have come since its last poll.
    pub(super) fn awaited(&self) -> Option<(usize, Position)> {
        let state = self.lock();
        let awaited = state.run.as_ref()?.awaited();
        awaited.filter(|_| !self.is_due.load(Ordering::SeqCst))
    }

    /// The caller's poll. It gives the data, unless that is in `in_place`.
    pub(super) fn poll(
        self: &Arc<Self>,
        cx: &Context<'_>,
        in_place: &mut Memory<'_>,
    ) -> Poll<Result<Option<BoxBytes>>> {
        let mut state = self.lock();
        // Only the lock's holder writes it.
        let polls = self.polls.load(Ordering::Relaxed);
        self.polls.store(polls + 1, Ordering::Relaxed);
        self.is_detached.store(false, Ordering::Release);
        if state.run.is_none() {
            return Poll::Ready(state.result.clone().map(|()| state.data.take()));
        }
        if let Poll::Ready(result) = self.poll_run(&mut state, in_place) {
            let data = state.data.take();
            self.finish(state, result.clone(), false);
            return Poll::Ready(result.map(|()| data));
        }
        // Only now, since most small collectives end in their first poll.
        self.caller.register(cx.waker());
        drop(state);
        if self.is_due.load(Ordering::SeqCst) {
            self.caller.wake();
        }
        Poll::Pending
    }

    /// Polls it if it is left to the background and due.
    pub(super) fn poll_detached(self: &Arc<Self>) {
        let is_ours = || self.is_detached.load(Ordering::SeqCst);
        if !is_ours() || !self.is_due.load(Ordering::SeqCst) {
            return;
        }
        let mut state = self.lock();
        if is_ours()
            && let Poll::Ready(result) = self.poll_run(&mut state, &mut Memory::default())
        {
            self.finish(state, result, true);
            self.caller.wake();
        }
    }

    /// Leaves it to the background if it was due at the last call too, with no poll since. Says whether it
    /// is to be checked again.
    pub(super) fn detach_if_unpolled(&self) -> bool {
        if self.is_in_place() || !self.is_due.load(Ordering::SeqCst) {
            return false;
        }
        let polls = self.polls.load(Ordering::Relaxed);
        if self.polls_when_due.swap(polls, Ordering::Relaxed) == polls {
            self.is_detached.store(true, Ordering::SeqCst);
        }
        true
    }

    /// The caller's future is gone. It goes on with a copy of `in_place`, if that is what it worked on.
    pub(super) fn detach(self: &Arc<Self>, in_place: &Memory<'_>) -> Result<()> {
        let mut state = self.lock();
        if state.run.is_some() && state.data.is_none() {
            state.data = Some(in_place.to_owned()?);
            self.is_in_place.store(false, Ordering::Relaxed);
        }
        self.is_detached.store(true, Ordering::SeqCst);
        drop(state);
        drop(self.caller.take());
        Self::wake_by_ref(self);
        Ok(())
    }

    /// Ends it without a poll, once the group has failed or is gone.
    pub(super) fn cancel(&self, error: &Error) {
        let mut state = self.lock();
        let run = state.run.take();
        if run.is_some() {
            state.result = Err(error.clone());
        }
        drop(state);
        drop(run);
        self.caller.wake();
    }

    /// Ends once it has worked in place and been due for `limit`, with no poll. It counts ticks, so time
    /// in which the task that awaits this was blocked too does not count.
    pub(super) async fn until_stalled(self: Arc<Self>, rank: usize, limit: Duration) -> Error {
        const TICKS: u32 = 8;
        let (mut seen, mut ticks) = (u64::MAX, 0);
        while ticks <= TICKS {
            if !self.is_in_place() {
                return std::future::pending().await;
            }
            let polls = self.polls.load(Ordering::Relaxed);
            let is_stalled = self.is_due.load(Ordering::SeqCst) && polls == seen;
            (seen, ticks) = (polls, if is_stalled { ticks + 1 } else { 0 });
            match background::enter(|| tokio::time::sleep(limit / TICKS)) {
                Ok(tick) => tick.await,
                Err(error) => return error,
            }
        }
        let cause = format!(
            "rank {rank} has not polled a large collective for {limit:?}, and waits for a later call; \
             await that collective first, or drop it"
        );
        Error::new(ErrorKind::TimedOut, cause)
    }

    fn poll_run(
        self: &Arc<Self>,
        state: &mut State,
        in_place: &mut Memory<'_>,
    ) -> Poll<Result<()>> {
        self.is_due.store(false, Ordering::SeqCst);
        match &mut state.run {
            Some(run) if self.is_admitted.load(Ordering::SeqCst) => {
                let waker = waker_ref(self);
                run.poll(&mut Context::from_waker(&waker), &mut state.data, in_place)
            }
            _ => Poll::Pending,
        }
    }

    fn finish(&self, mut state: MutexGuard<'_, State>, result: Result<()>, was_detached: bool) {
        let run = state.run.take();
        state.result = result;
        self.is_in_place.store(false, Ordering::Relaxed);
        drop(state);
        if let Some((shared, spares)) = run.map(Run::end) {
            (shared.collectives).remove(&shared, self.number, spares, was_detached);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ArcWake for Operation {
    fn wake_by_ref(this: &Arc<Self>) {
        this.is_due.store(true, Ordering::SeqCst);
        if this.is_detached.load(Ordering::SeqCst) {
            return this.progress.wake();
        }
        this.progress.arm();
        this.caller.wake();
    }
}
