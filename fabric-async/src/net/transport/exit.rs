//! Delivers what was written when the process exits, as the kernel does for a TCP socket.
//!
//! Each stream's background task does the work. The exiting thread only waits, since it may be any
//! thread, and its thread-locals may be gone.

use std::cell::Cell;
use std::future::pending;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, Once, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::{sleep, sleep_until};

use super::Pipe;
use crate::background;
use crate::net::proto::machine::{Phase, closed_here};

/// How long a peer that has all the data may take to acknowledge the end of the stream.
const CLOSE_LIMIT: Duration = Duration::from_millis(500);
/// How often an exit reads the domain's queues, in case the domain's own thread is the one that exits.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long errors stay hidden after the streams have delivered. Most processes are gone by then.
const HIDE_LIMIT: Duration = Duration::from_secs(1);

static STAGE: LazyLock<watch::Sender<Stage>> = LazyLock::new(|| watch::Sender::new(Stage::Running));
static STREAMS: Mutex<Streams> = Mutex::new(Streams {
    count: 0,
    longest_linger: Duration::ZERO,
});
static NONE_LEFT: Condvar = Condvar::new();

thread_local! {
    /// It has no destructor, so it outlasts the others.
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Delivering,
    Delivered(Instant),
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
        REGISTER.call_once(|| crate::process::before_exit(wait_for_streams));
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
        // The domain has stopped by then, so no frame would end the calls that still wait.
        overdue().await;
        self.fail(closed_here());
        pending().await
    }
}

/// Ends once the process has begun to exit.
pub(in crate::net) async fn begun() {
    // The sender is never dropped.
    let _ = (STAGE.subscribe().wait_for(|stage| *stage != Stage::Running)).await;
}

/// Ends if the process outlives its streams for long, as when a later exit handler joins a thread that
/// uses one. It must run in the background.
pub(in crate::net) async fn overdue() {
    let is_delivered = |stage: &Stage| matches!(stage, Stage::Delivered(_));
    let stage = (STAGE.subscribe().wait_for(is_delivered).await).map(|stage| *stage);
    if let Ok(Stage::Delivered(when)) = stage {
        sleep_until((when + HIDE_LIMIT).into()).await;
    }
}

/// Other threads run on during the exit, and would fail noisily on the streams that it has closed. So
/// their errors wait until the exit is [`overdue`]. The exiting thread gets its own at once.
#[inline]
pub(super) fn hide_error<T, E>(cx: &Context<'_>, result: Result<T, E>) -> Poll<Result<T, E>> {
    match result {
        Err(_) if postpone(cx) => Poll::Pending,
        result => Poll::Ready(result),
    }
}

/// Says whether errors are hidden now. If so, the caller is woken when they no longer are.
#[cold]
fn postpone(cx: &Context<'_>) -> bool {
    let is_hidden = match *STAGE.borrow() {
        Stage::Running => false,
        Stage::Delivering => true,
        Stage::Delivered(when) => when.elapsed() < HIDE_LIMIT,
    };
    is_hidden && !IS_EXITING_THREAD.get() && {
        let waker = cx.waker().clone();
        let wake = async move {
            overdue().await;
            waker.wake();
        };
        background::detach(wake).is_ok()
    }
}

fn wait_for_streams(began: Instant) {
    IS_EXITING_THREAD.set(true);
    STAGE.send_replace(Stage::Delivering);
    let streams = streams();
    // Each stream keeps its own limit. This one holds even if the background runtime is stuck.
    let limit =
        (streams.longest_linger.saturating_add(CLOSE_LIMIT)).saturating_sub(began.elapsed());
    drop(NONE_LEFT.wait_timeout_while(streams, limit, |streams| streams.count > 0));
    STAGE.send_replace(Stage::Delivered(Instant::now()));
}

fn streams() -> MutexGuard<'static, Streams> {
    STREAMS.lock().unwrap_or_else(PoisonError::into_inner)
}
