//! The right to spin, and what the backstop must be told while others use the reactor.

use std::time::{Duration, Instant};

use super::Backoff;
use super::manners::Manners;
use crate::reactor::{WaitList, WaiterId};

/// How long the backstop leaves the reactor to others before it looks again. A future can stop being
/// polled without being dropped, so the lease has to run out by time.
pub(crate) const TICK: Duration = Duration::from_millis(1);

/// The most that large transfers add to a spin.
const LONGEST_EXTENSION: Duration = Duration::from_millis(4);

/// The glances that may follow a taking of the lease. They renew it, but do no chores.
const GLANCES: u8 = 4;

#[derive(Default)]
pub(crate) struct Lease {
    /// The one waiter that is spinning, and until when it may.
    spinner: Option<(WaiterId, Instant)>,
    /// Waiters that would have spun. The latest takes over when the spinner is done.
    pub(super) standby: WaitList,
    pub(super) spins: Backoff,
    /// Whether a receive may spin within its first poll, which delays its siblings in a `join!`.
    pub(super) first_bursts: Backoff,
    pub(super) manners: Manners,
    glances_left: u8,
    /// A future on the domain's thread has yielded since the backstop's last turn. Its siblings need not.
    pub(super) has_yielded_at_home: bool,
    /// The sizes of the last several transfers that were posted or received, fading with each.
    recent_size: usize,
    watch: Watch,
    /// Something was posted or completed since the backstop last went to sleep.
    is_touched: bool,
    /// The backstop is to be woken once the lock is released.
    pub(crate) must_rouse: bool,
}

/// What the backstop is doing about the reactor.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Watch {
    /// It is awake, or leaves the reactor to a spinner for a tick.
    #[default]
    Off,
    /// It sleeps on descriptors that can be trusted, for a tick at most.
    Armed,
    /// It sleeps between polls, for a tick at most.
    Polling,
    /// It may sleep for longer than a tick.
    Deep,
}

impl Lease {
    /// Something was posted. Providers need not signal that, so the backstop must look within a tick.
    #[inline]
    pub(crate) fn touch(&mut self) {
        self.is_touched = true;
        if self.watch == Watch::Deep {
            self.rouse();
        }
    }

    /// What the backstop went to sleep on is out of date.
    #[inline]
    pub(crate) fn replan(&mut self) {
        if self.watch != Watch::Off {
            self.rouse();
        }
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

    /// The backstop has the lock.
    #[inline]
    pub(crate) fn resume(&mut self) {
        (self.has_yielded_at_home, self.glances_left) = (false, 0);
        self.watch = Watch::Off;
    }

    /// The backstop is about to sleep; this says whether it must be back within a tick.
    pub(crate) fn take_touched(&mut self, now: Instant) -> bool {
        self.spinner.take_if(|(_, until)| now >= *until);
        std::mem::take(&mut self.is_touched)
    }

    pub(crate) fn sleep(&mut self, watch: Watch) {
        self.watch = watch;
    }

    /// Whether a waiter other than `id` is spinning.
    #[inline]
    pub(super) fn is_taken(&self, id: WaiterId, now: Instant) -> bool {
        self.spinner
            .is_some_and(|(holder, until)| holder != id && now < until)
    }

    #[inline]
    pub(super) fn is_free(&self) -> bool {
        self.spinner.is_none()
    }

    #[inline]
    pub(super) fn take(&mut self, id: WaiterId, until: Instant, is_pause_due: bool) {
        self.glances_left = if is_pause_due { 0 } else { GLANCES };
        self.spinner = Some((id, until));
        self.manners.end_pause();
        self.disturb();
    }

    /// Whether nobody is spinning, and a wait that began now could.
    #[inline]
    pub(super) fn invites_spinning(&self) -> bool {
        self.is_free() && self.spins.would_allow() && self.first_bursts.would_allow()
    }

    #[inline]
    pub(super) fn take_glance(&mut self) -> bool {
        let is_allowed = self.glances_left > 0;
        self.glances_left -= u8::from(is_allowed);
        is_allowed
    }

    #[inline]
    pub(super) fn glance_paid_off(&mut self) {
        self.spins.paid_off();
        self.first_bursts.paid_off();
    }

    /// Turning the reactor disarms its descriptors.
    #[inline]
    pub(crate) fn disturb(&mut self) {
        self.touch();
        self.watch = Watch::Off;
    }

    /// Says whether `id` had it.
    #[inline]
    pub(super) fn release(&mut self, id: WaiterId) -> bool {
        let had_it = self.spinner.take_if(|(holder, _)| *holder == id).is_some();
        if had_it {
            self.manners.end_pause();
        }
        had_it
    }

    /// A waiter will not spin. Says whether that leaves it to the backstop, rather than to a spinner.
    #[inline]
    pub(super) fn fall_back(&mut self) -> bool {
        if self.spinner.is_some() {
            self.touch();
            return false;
        }
        self.is_touched = true;
        if self.watch != Watch::Armed {
            self.rouse();
        }
        true
    }

    fn rouse(&mut self) {
        self.watch = Watch::Off;
        self.must_rouse = true;
    }
}
