//! Delivers what was written when the process exits, as the kernel does for a TCP socket.
//!
//! Each stream's background task does the work. The exiting thread only waits, since it may be any
//! thread, and its thread-locals may be gone.

use std::cell::Cell;
use std::future::pending;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, Once, PoisonError};
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use super::Pipe;
use super::machine::Phase;

/// How long a peer that has all the data may take to acknowledge the end of the stream.
const CLOSE_LIMIT: Duration = Duration::from_millis(500);
/// How often an exit reads the domain's queues, in case the domain's own thread is the one that exits.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

static HAS_BEGUN: LazyLock<watch::Sender<bool>> = LazyLock::new(|| watch::Sender::new(false));
static STREAMS: Mutex<Streams> = Mutex::new(Streams {
    count: 0,
    longest_linger: Duration::ZERO,
});
static NONE_LEFT: Condvar = Condvar::new();

thread_local! {
    /// It has no destructor, so it outlasts the others.
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Those that an exit would wait for.
struct Streams {
    count: usize,
    longest_linger: Duration,
}

/// Holds up the exit of the process for as long as it lives.
pub(super) struct Delivery(());

impl Delivery {
    pub(super) fn new(linger: Duration) -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| fabric_rt::driver::before_exit(wait_for_streams));
        let mut streams = streams();
        streams.count += 1;
        streams.longest_linger = streams.longest_linger.max(linger);
        Self(())
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        let mut streams = streams();
        streams.count -= 1;
        if streams.count == 0 {
            NONE_LEFT.notify_all();
        }
    }
}

impl Pipe {
    /// Closes the stream once the process exits, and holds the exit up while that is of use. The linger
    /// limit and keep-alive end the stream as they would after a drop. Never returns.
    pub(super) async fn deliver_at_exit(&self, delivery: Delivery) {
        begun().await;
        self.close();
        let mut last_delivering = Instant::now();
        loop {
            self.rouse();
            let (phase, is_delivering) =
                self.update(|state| (state.machine.phase(), state.machine.is_delivering()));
            if is_delivering {
                last_delivering = Instant::now();
            }
            if phase != Phase::Lingering || last_delivering.elapsed() > CLOSE_LIMIT {
                break;
            }
            sleep(POLL_INTERVAL).await;
        }
        drop(delivery);
        pending().await
    }
}

/// Ends once the process has begun to exit.
pub(in crate::net) async fn begun() {
    // The sender is never dropped.
    let _ = HAS_BEGUN.subscribe().wait_for(|has_begun| *has_begun).await;
}

/// Other threads run on during the exit, and would fail noisily on the streams that it has closed. So
/// they wait for the end of the process. The exiting thread gets its errors, since it would wait for ever.
#[inline]
pub(super) fn hide_error<T, E>(result: Result<T, E>) -> Poll<Result<T, E>> {
    match result {
        Err(_) if *HAS_BEGUN.borrow() && !IS_EXITING_THREAD.get() => Poll::Pending,
        result => Poll::Ready(result),
    }
}

fn wait_for_streams(began: Instant) {
    IS_EXITING_THREAD.set(true);
    HAS_BEGUN.send_replace(true);
    let streams = streams();
    // Each stream keeps its own limit. This one holds even if the background runtime is stuck.
    let limit =
        (streams.longest_linger.saturating_add(CLOSE_LIMIT)).saturating_sub(began.elapsed());
    drop(NONE_LEFT.wait_timeout_while(streams, limit, |streams| streams.count > 0));
}

fn streams() -> MutexGuard<'static, Streams> {
    STREAMS.lock().unwrap_or_else(PoisonError::into_inner)
}
