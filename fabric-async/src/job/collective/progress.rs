//! Polls the collectives whose futures are dropped, forgotten or set aside.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::job::group::Shared;

/// A collective that is due is taken over after one to two of these. A caller that awaits it is nearly
/// always sooner, and then pays for no change of thread.
const TICK: Duration = Duration::from_millis(10);

/// Rouses the background task, which sleeps while no collective is due.
#[derive(Default)]
pub(super) struct Progress {
    is_ticking: AtomicBool,
    /// Something has been due since the last tick.
    was_armed: AtomicBool,
    notify: Notify,
}

impl Progress {
    /// A collective is due, and its caller is expected to poll it.
    #[inline]
    pub(super) fn arm(&self) {
        if !self.was_armed.load(Ordering::SeqCst) {
            self.was_armed.store(true, Ordering::SeqCst);
            if !self.is_ticking.swap(true, Ordering::SeqCst) {
                self.wake();
            }
        }
    }

    /// A collective that is left to the background is due.
    pub(super) fn wake(&self) {
        self.notify.notify_one();
    }

    pub(super) async fn run(self: Arc<Self>, shared: Weak<Shared>) {
        let running = || (shared.upgrade()).map_or(Vec::new(), |it| it.collectives.running());
        let mut tick = pin!(sleep(TICK));
        loop {
            tokio::select! {
                () = self.notify.notified() => {}
                () = &mut tick, if self.is_ticking.load(Ordering::SeqCst) => {
                    tick.as_mut().reset(Instant::now() + TICK);
                    // Cleared before looking, so that whatever is missed here starts the ticks again.
                    self.is_ticking.store(false, Ordering::SeqCst);
                    let mut goes_on = self.was_armed.swap(false, Ordering::SeqCst);
                    for operation in running() {
                        goes_on |= operation.detach_if_unpolled();
                    }
                    self.is_ticking.fetch_or(goes_on, Ordering::SeqCst);
                }
            }
            for operation in running() {
                operation.poll_detached();
            }
            tokio::task::yield_now().await;
        }
    }
}
