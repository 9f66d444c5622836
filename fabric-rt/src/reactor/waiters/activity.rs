//! What the progress thread must be told while others use the reactor.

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
    /// The progress thread is to be unparked once the lock is released.
    pub(crate) must_unpark: bool,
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
    }

    fn unpark(&mut self) {
        (self.parked, self.must_unpark) = (Parked::No, true);
    }
}
