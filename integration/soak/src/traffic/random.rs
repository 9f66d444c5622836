//! Seeded choices, and above all when to drop a future.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;

use crate::counters;

pub(crate) struct Random(Rng);

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    pub(crate) fn one_in(&mut self, count: u32) -> bool {
        self.u32(..count) == 0
    }

    /// Each power of two is about as likely as the next.
    pub(super) fn size(&mut self, least: usize, most: usize) -> usize {
        let bits = self.u32(least.ilog2()..=most.ilog2());
        self.usize(1 << bits..2 << bits).clamp(least, most)
    }

    pub(super) async fn pause(&mut self, mean: Duration) {
        if !mean.is_zero() {
            tokio::time::sleep(mean.mul_f64(2.0 * self.f64())).await;
        }
    }

    /// Awaits `future`, or one time in four drops it after up to three polls. That is either at once, or
    /// when it has been woken, and so may hold a result that nobody has taken.
    pub(crate) async fn maybe_cancel<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        if !self.one_in(4) {
            return Some(future.await);
        }
        let (mut polls, wakes_at_once) = (self.u8(..=3), self.bool());
        let mut future = pin!(future);
        poll_fn(|cx| {
            let Some(fewer) = polls.checked_sub(1) else {
                counters::with(|counters| counters.cancelled += 1);
                return Poll::Ready(None);
            };
            polls = fewer;
            let poll = future.as_mut().poll(cx);
            if poll.is_pending() && wakes_at_once {
                cx.waker().wake_by_ref();
            }
            poll.map(Some)
        })
        .await
    }

    /// Repeats `attempt` under [`Self::maybe_cancel`], until one is not dropped.
    pub(crate) async fn retry_cancelled<F: Future>(
        &mut self,
        attempt: impl Fn() -> F,
    ) -> F::Output {
        loop {
            if let Some(output) = self.maybe_cancel(attempt()).await {
                return output;
            }
        }
    }
}

impl Deref for Random {
    type Target = Rng;

    fn deref(&self) -> &Rng {
        &self.0
    }
}

impl DerefMut for Random {
    fn deref_mut(&mut self) -> &mut Rng {
        &mut self.0
    }
}
