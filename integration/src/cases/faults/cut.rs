//! Abandons a future after each number of polls that it can take.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use anyhow::Context as _;
use futures::task::AtomicWaker;
use tokio::sync::Notify;

use crate::harness::Outcome;

/// When and how a future is abandoned.
#[derive(Debug)]
pub(super) struct Cut {
    pub(super) polls: usize,
    /// It is abandoned only once it has been woken, so that it takes the wake-up along.
    is_woken: bool,
    pub(super) is_forgotten: bool,
    /// The future ended before it could be abandoned.
    came_too_late: Cell<bool>,
}

/// Runs `scenario` with ever later cuts of each kind, until its future ends first.
pub(super) async fn every_cut(name: &str, scenario: impl AsyncFnMut(&Cut) -> Outcome) -> Outcome {
    sweep(name, &[false, true], scenario).await
}

/// The same without forgetting, for a future that others need to end.
pub(super) async fn every_drop(name: &str, scenario: impl AsyncFnMut(&Cut) -> Outcome) -> Outcome {
    sweep(name, &[false], scenario).await
}

async fn sweep(
    name: &str,
    fates: &[bool],
    mut scenario: impl AsyncFnMut(&Cut) -> Outcome,
) -> Outcome {
    for &is_forgotten in fates {
        for is_woken in [false, true] {
            for polls in usize::from(is_woken).. {
                let cut = Cut::new(polls, is_woken, is_forgotten);
                let ran = tokio::time::timeout(super::PATIENT, scenario(&cut)).await;
                (ran.context("it hangs").and_then(|outcome| outcome))
                    .with_context(|| format!("{name}, {cut:?}"))?;
                if cut.came_too_late.get() {
                    break;
                }
            }
        }
    }
    Ok(())
}

impl Cut {
    /// Gives the future's output, unless it was abandoned. The future must need nobody's help.
    pub(super) async fn run<F: IntoFuture>(&self, future: F) -> Option<F::Output> {
        self.drive(future.into_future(), &Notify::new()).await
    }

    /// Gives the output of `call`, which is made again if it was abandoned. `cause` lets it end, and is
    /// held back until a call has gone to sleep: so the second must be woken, whatever the first left.
    pub(super) async fn retry<T>(
        &self,
        mut call: impl AsyncFnMut() -> anyhow::Result<T>,
        cause: impl Future<Output = Outcome>,
    ) -> anyhow::Result<T> {
        let asleep = Notify::new();
        let calling = async {
            let mut output = self.drive(call(), &asleep).await;
            if output.is_none() {
                let uncut = Self::new(usize::MAX, false, false);
                output = uncut.drive(call(), &asleep).await;
            }
            asleep.notify_one();
            output.expect("the second call runs to its end")
        };
        let causing = async {
            asleep.notified().await;
            cause.await
        };
        Ok(tokio::try_join!(calling, causing)?.0)
    }

    /// The same cut for a further future, which has no say in when the cuts end.
    pub(super) fn again(&self) -> Self {
        Self::new(self.polls, self.is_woken, self.is_forgotten)
    }

    fn new(polls: usize, is_woken: bool, is_forgotten: bool) -> Self {
        Self {
            polls,
            is_woken,
            is_forgotten,
            came_too_late: Cell::new(false),
        }
    }

    async fn drive<F: Future>(&self, future: F, asleep: &Notify) -> Option<F::Output> {
        let mut future = Box::pin(tokio::task::unconstrained(future));
        let bell = Arc::new(Bell::default());
        let waker = Waker::from(Arc::clone(&bell));
        for poll in 1..=self.polls {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                self.came_too_late.set(true);
                return Some(output);
            }
            if poll < self.polls || self.is_woken {
                if !bell.is_rung.load(Ordering::SeqCst) {
                    asleep.notify_one();
                }
                bell.rung().await;
            }
        }
        if self.is_forgotten {
            crate::harness::forget(future);
        }
        None
    }
}

/// The waker of one future, so that only its own wake-ups lead to a poll.
#[derive(Default)]
struct Bell {
    is_rung: AtomicBool,
    listener: AtomicWaker,
}

impl Bell {
    async fn rung(&self) {
        poll_fn(|cx| {
            self.listener.register(cx.waker());
            match self.is_rung.swap(false, Ordering::SeqCst) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.is_rung.store(true, Ordering::SeqCst);
        self.listener.wake();
    }
}
