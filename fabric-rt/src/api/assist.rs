//! Spinning, for futures that the library does not define.

use std::task::{Context, Poll};

use crate::api::Domain;
use crate::runtime::{Pace, Wait};

/// Lets a future of your own read its domain's queues while it waits for a
/// [handler](crate::Messages::dispatch), which saves two changes of thread. From [`Domain::assist`].
///
/// It follows the domain's [policy](crate::Policy), and stops once the spin window is over. It is only
/// ever a short cut: after `Pending`, the future must still leave its waker for the handler.
#[derive(Debug)]
pub struct Assist {
    domain: Domain,
    wait: Wait,
}

impl Assist {
    pub(crate) fn new(domain: &Domain) -> Self {
        Self {
            domain: domain.clone(),
            wait: Wait::default(),
        }
    }

    /// Reads the queues until something comes, for some tens of microseconds at most, and then is ready
    /// if `is_done`. Otherwise it has the task polled again, for as long as it may spin.
    #[inline]
    pub fn poll_spin(&mut self, cx: &mut Context<'_>, is_done: impl Fn() -> bool) -> Poll<()> {
        (self.wait).poll_unlocked(self.domain.shared(), cx, Pace::Eager, is_done)
    }

    /// Like [`poll_spin`](Self::poll_spin), but reads the queues only once, and may go on for three
    /// windows. Use it while other tasks have to run before anything can come.
    #[inline]
    pub fn poll_once(&mut self, cx: &mut Context<'_>, is_done: impl Fn() -> bool) -> Poll<()> {
        (self.wait).poll_unlocked(self.domain.shared(), cx, Pace::Yielding, is_done)
    }

    /// Reads the queues once without waiting, and keeps the domain's thread off them for a millisecond or
    /// so. A task that moves bulk data calls it between copies, so that the two do not compete.
    #[inline]
    pub fn turn(&mut self) {
        let shared = self.domain.shared();
        shared.progress_once(&mut shared.lock());
    }

    /// Ends a wait that is over for another reason, so that the next one may spin afresh.
    #[inline]
    pub fn reset(&mut self) {
        self.wait.cancel(self.domain.shared());
    }
}

impl Drop for Assist {
    fn drop(&mut self) {
        self.reset();
    }
}
