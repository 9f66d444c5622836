//! What the progress thread must be told while others use the reactor.

use std::task::Waker;
use std::time::Duration;

/// The most that large transfers add to a spin.
const LONGEST_EXTENSION: Duration = Duration::from_millis(4);

#[derive(Default)]
pub(crate) struct Activity {
    parked: Parked,
    /// Something was posted or completed since the progress thread last parked.
    is_touched: bool,
    /// The sizes of the last several transfers that were posted or received, fading with each.
    recent_size: usize,
    watcher: Watcher,
    /// Who is to be woken once the lock is released.
    wake_ups: Option<WakeUps>,
}

#[derive(Default)]
pub(crate) struct WakeUps {
    pub(crate) thread: bool,
    pub(crate) watcher: Option<Waker>,
}

/// The task that waits in the progress thread's place; see `runtime::watcher`.
#[derive(Default)]
enum Watcher {
    #[default]
    Absent,
    /// It is running, or has been woken.
    Due,
    /// It leaves the reactor to a spinner.
    Idle(Waker),
    /// It waits for descriptors that can be trusted.
    Armed(Waker),
}

/// How the progress thread is parked.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Parked {
    /// It is awake, or leaves the reactor to a spinner for a tick.
    #[default]
    No,
    /// On descriptors that can be trusted, for a tick at most.
    Armed,
    /// Between polls, for a tick at most.
    Polling,
    /// Perhaps for longer than a tick.
    Deeply,
}

impl Activity {
    /// Something was posted. Providers need not signal that, so the thread must look within a tick.
    #[inline]
    pub(crate) fn touch(&mut self) {
        self.is_touched = true;
        self.look_soon();
    }

    /// The thread's park plan is out of date.
    #[inline]
    pub(crate) fn replan(&mut self) {
        self.dismiss_watcher();
        if self.parked != Parked::No {
            self.unpark();
        }
    }

    /// Another thread has made progress, which disarms the descriptors.
    #[inline]
    pub(crate) fn disarm(&mut self) {
        self.touch();
        self.parked = Parked::No;
    }

    /// A future has parked and nobody is spinning, so the thread must watch the queues from now on.
    #[inline]
    pub(crate) fn hand_over(&mut self) {
        self.is_touched = true;
        self.dismiss_watcher();
        if self.parked != Parked::Armed {
            self.unpark();
        }
    }

    #[inline]
    pub(crate) fn set_parked(&mut self, parked: Parked) {
        self.parked = parked;
    }

    pub(crate) fn take_touched(&mut self) -> bool {
        std::mem::take(&mut self.is_touched)
    }

    #[inline]
    pub(crate) fn note_size(&mut self, size: usize) {
        self.recent_size = (self.recent_size - self.recent_size / 8).saturating_add(size);
    }

    /// How much longer to spin, since a large transfer shows no completion while it is making progress.
    /// It allows for a gigabyte a second.
    #[inline]
    pub(crate) fn spin_extension(&self) -> Duration {
        Duration::from_nanos(self.recent_size as u64).min(LONGEST_EXTENSION)
    }

    #[inline]
    pub(super) fn look_soon(&mut self) {
        if self.parked == Parked::Deeply {
            self.unpark();
        }
        if self.is_watcher_armed() {
            self.wake_watcher();
        }
    }

    pub(crate) fn unpark(&mut self) {
        self.parked = Parked::No;
        self.wake_ups.get_or_insert_default().thread = true;
    }

    #[inline]
    pub(crate) fn has_wake_ups(&self) -> bool {
        self.wake_ups.is_some()
    }

    #[inline]
    pub(crate) fn take_wake_ups(&mut self) -> Option<WakeUps> {
        self.wake_ups.take()
    }
}

/// The watcher.
impl Activity {
    #[inline]
    pub(crate) fn is_watched(&self) -> bool {
        !matches!(self.watcher, Watcher::Absent)
    }

    #[inline]
    pub(crate) fn is_watcher_armed(&self) -> bool {
        matches!(self.watcher, Watcher::Armed(_))
    }

    /// Like [`hand_over`](Self::hand_over), for a future that the watcher serves.
    #[inline]
    pub(crate) fn hand_over_to_watcher(&mut self) {
        if let Watcher::Idle(_) = self.watcher {
            self.wake_watcher();
        }
    }

    /// The watcher, which was running, begins to wait.
    pub(crate) fn leave_watcher(&mut self, waker: &Waker, is_armed: bool) {
        self.watcher = match is_armed {
            true => Watcher::Armed(waker.clone()),
            false => Watcher::Idle(waker.clone()),
        };
    }

    /// Gives the descriptors back to the progress thread.
    #[inline]
    pub(crate) fn dismiss_watcher(&mut self) {
        if self.is_watched() {
            self.wake_watcher();
            self.watcher = Watcher::Absent;
            self.unpark();
        }
    }

    /// Marks the watcher as running, and gives the waker that it had left.
    pub(super) fn take_watcher(&mut self) -> Option<Waker> {
        match std::mem::replace(&mut self.watcher, Watcher::Due) {
            Watcher::Idle(waker) | Watcher::Armed(waker) => Some(waker),
            Watcher::Absent | Watcher::Due => None,
        }
    }

    #[cold]
    fn wake_watcher(&mut self) {
        if let Some(waker) = self.take_watcher() {
            self.wake_ups.get_or_insert_default().watcher = Some(waker);
        }
    }
}
