//! Lets a quiet stream cost one wake-up, as a socket does.
//!
//! A parked progress thread is woken by a message, and must then wake the thread of the task that wants it. A
//! *watcher* is a task on that task's own Tokio runtime, which waits for the domain's descriptors in the progress
//! thread's place. That runtime may be blocked at any time. So a watcher is used only while little depends on
//! it, and the progress thread looks in on it at growing intervals.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};

use super::Shared;
use super::executor::{Readable, TICK};
use super::shared::State;
use crate::base::platform;
use crate::reactor::ParkPlan;

/// The longest that a blocked runtime goes unnoticed. Each look costs almost as much as a call.
const LONGEST_ABSENCE: Duration = Duration::from_millis(200);
/// The pause between one watcher and the next.
const PAUSE: Duration = Duration::from_millis(10);
/// A domain that is still busy after this many rounds is left to the progress thread.
const ROUNDS: usize = 8;

/// Decides when to look in on a watcher next, and when to take over from it.
#[derive(Debug)]
pub struct Supervision {
    absence: Duration,
}

impl Default for Supervision {
    fn default() -> Self {
        Self { absence: TICK }
    }
}

impl Supervision {
    /// Gives the time until the next look, or `None` if the watcher is stuck or has long been idle.
    /// `has_run` is about the time since the last look, and `is_behind` says that it has work now.
    pub fn look(&mut self, has_run: bool, is_behind: bool) -> Option<Duration> {
        let goes_on = has_run || !is_behind && self.absence < LONGEST_ABSENCE;
        self.absence = match goes_on && !is_behind {
            true => (self.absence * 2).min(LONGEST_ABSENCE),
            false => TICK,
        };
        goes_on.then_some(self.absence)
    }
}

/// The runtimes that were built without an I/O driver.
static WITHOUT_DRIVER: Mutex<Vec<Id>> = Mutex::new(Vec::new());

/// Whether it is worth trying to [`register`] a descriptor with this runtime.
pub fn may_have_io_driver(runtime: Id) -> bool {
    let known = WITHOUT_DRIVER
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    cfg!(panic = "unwind") && !known.contains(&runtime)
}

/// Registers a descriptor with the current runtime.
///
/// # Errors
///
/// Fails also if the runtime has no I/O driver, which only a panic of Tokio's shows.
pub fn register(file: &Arc<OwnedFd>, interest: Interest) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    // SAFETY: the value owns its descriptor, and no caller replaces it.
    let register = || unsafe { AsyncFd::register_with_interest(Arc::clone(file), interest) };
    let Ok(registered) = panic::catch_unwind(AssertUnwindSafe(register)) else {
        let mut known = WITHOUT_DRIVER
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        known.push(Handle::current().id());
        return Err(io::ErrorKind::Unsupported.into());
    };
    Ok(registered?)
}

/// Looks without waiting.
pub fn is_readable(file: &OwnedFd) -> bool {
    Readable::now(&[file.as_raw_fd()]).any()
}

/// What a domain knows of its watcher.
#[derive(Default)]
pub(super) struct Watch {
    /// The runtime that has the task, whether or not that is still in charge.
    runtime: Option<Id>,
    not_before: Option<Instant>,
    /// The descriptors that it has armed last.
    fds: Vec<RawFd>,
    has_run: bool,
    supervision: Supervision,
    next_look: Option<Instant>,
}

impl State {
    /// Whether a watcher on `runtime` serves the waiters that park there.
    #[inline]
    pub(super) fn is_watched_by(&self, runtime: Option<Id>) -> bool {
        self.reactor.core.waiters.activity.is_watched() && self.watch.runtime == runtime
    }

    /// A stream's waiter has parked. This says whether the caller must [`start`] a watcher.
    pub(super) fn wants_watcher(&mut self, runtime: Id) -> bool {
        let is_wanted = self.watch.runtime.is_none()
            && self.suits_watcher(runtime)
            && (self.watch.not_before).is_none_or(|time| platform::now() >= time)
            && may_have_io_driver(runtime);
        if is_wanted {
            self.watch.runtime = Some(runtime);
        }
        is_wanted
    }

    /// For the progress thread: how long to leave the domain to its watcher, if at all.
    pub(super) fn supervise_watcher(&mut self, now: Instant) -> Option<Duration> {
        let (watch, reactor) = (&mut self.watch, &mut self.reactor);
        let is_behind =
            !reactor.core.waiters.activity.is_watcher_armed() || Readable::now(&watch.fds).any();
        let absence = (watch.supervision).look(std::mem::take(&mut watch.has_run), is_behind)?;
        if reactor.next_deadline().is_some_and(|due| due <= now) {
            reactor.maintain(now);
        }
        let next_look =
            (reactor.next_deadline()).map_or(now + absence, |due| due.min(now + absence));
        watch.next_look = Some(next_look);
        Some(next_look.saturating_duration_since(now))
    }

    /// A spinner would have the runtime woken for each message. Peers' reads and writes, and waiters elsewhere,
    /// must not wait for a runtime that is blocked.
    fn suits_watcher(&self, runtime: Id) -> bool {
        !self.policy.is_spinning_worthwhile()
            && self.reactor.can_wake_a_sleeper()
            && !self.reactor.registrations.has_exposed()
            && self.reactor.core.waiters.are_all_on(runtime)
    }
}

/// It must be called without the lock, since a runtime that has shut down drops the task at once.
pub(super) fn start(shared: &Arc<Shared>, runtime: &Handle) {
    runtime.spawn(Watcher {
        shared: Arc::clone(shared),
        runtime: runtime.id(),
        files: Vec::new(),
        plan: ParkPlan::default(),
        has_begun: false,
    });
}

struct Watcher {
    shared: Arc<Shared>,
    runtime: Id,
    files: Vec<File>,
    plan: ParkPlan,
    has_begun: bool,
}

/// A queue's descriptor. Opening a queue dismisses the watcher, so a number always means the same queue.
struct File {
    number: RawFd,
    is_for_events: bool,
    copy: AsyncFd<Arc<OwnedFd>>,
}

impl Watcher {
    /// Makes progress and arms the descriptors. It says whether it can now wait, or gives `None` to retire.
    fn round(&mut self, cx: &mut Context<'_>) -> Option<bool> {
        let mut has_events = !self.has_begun;
        for file in &self.files {
            while let Poll::Ready(ready) = file.copy.poll_read_ready(cx) {
                ready.ok()?.clear_ready();
                has_events |= file.is_for_events;
            }
        }
        self.make_progress(has_events)?;

        // The wakers have run meanwhile, and taken the messages.
        let mut locked = self.shared.lock();
        let state = locked.state();
        let activity = &mut state.reactor.core.waiters.activity;
        activity.is_watched().then_some(())?;
        if state.policy.is_token_held() {
            activity.leave_watcher(cx.waker(), false);
            // The spinner may leave without a word, and then nobody is watching.
            let soon = platform::now() + TICK;
            if state.watch.next_look.take_if(|look| *look > soon).is_some() {
                activity.unpark();
            }
            return Some(true);
        }
        let plan = &mut self.plan;
        state.reactor.plan_watch(plan, has_events);
        if plan.is_refused || state.reactor.may_be_readable() && Readable::now(&plan.fds).any() {
            return Some(false);
        }
        (!plan.must_poll).then_some(())?;
        let mut copies = Vec::new();
        for (position, &number) in plan.fds.iter().enumerate() {
            if !self.files.iter().any(|file| file.number == number) {
                // SAFETY: the lock, under which the queue was found open.
                let copy = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned();
                copies.push((number, position >= plan.completion_fds, copy.ok()?));
            }
        }
        state.watch.fds.clone_from(&plan.fds);
        if plan.until.is_some() && plan.until < state.watch.next_look {
            state.watch.next_look = None;
            state.reactor.core.waiters.activity.unpark();
        }
        let is_ready = copies.is_empty();
        if is_ready {
            (state.reactor.core.waiters.activity).leave_watcher(cx.waker(), true);
        }
        drop(locked);
        for (number, is_for_events, copy) in copies {
            self.files.push(File {
                number,
                is_for_events,
                copy: register(&Arc::new(copy), Interest::READABLE).ok()?,
            });
        }
        Some(is_ready)
    }

    fn make_progress(&mut self, has_events: bool) -> Option<()> {
        let mut locked = self.shared.lock();
        let state = locked.state();
        state.suits_watcher(self.runtime).then_some(())?;
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let waiters = &mut state.reactor.core.waiters;
        waiters.resume_watcher(is_first).then_some(())?;
        state.watch.has_run = true;
        state.reactor.note_awake();
        state.reactor.progress();
        if has_events {
            state.reactor.maintain(platform::now());
        }
        Some(())
    }
}

impl Future for Watcher {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        match (0..ROUNDS)
            .map(|_| self.round(cx))
            .find(|outcome| *outcome != Some(false))
        {
            Some(Some(_)) => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut locked = self.shared.lock();
        let state = locked.state();
        state.watch = Watch {
            not_before: Some(platform::now() + PAUSE),
            ..Watch::default()
        };
        state.reactor.core.waiters.activity.dismiss_watcher();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_grow_rare_and_end_when_the_watcher_is_stuck_or_idle() {
        let mut supervision = Supervision::default();
        let looks = Vec::from_iter((0..10).map_while(|_| supervision.look(true, false)));
        assert_eq!((looks[0], looks[9]), (2 * TICK, LONGEST_ABSENCE));
        assert_eq!(supervision.look(true, true), Some(TICK));
        assert_eq!(supervision.look(false, true), None);
        assert_eq!(
            (0..).map_while(|_| supervision.look(false, false)).count(),
            8
        );
    }
}
